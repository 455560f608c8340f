# Rewrites a page of docs/ as Markdown that suits a terminal: no title, no links, and each table
# row as a term with its text below it.

NR == 1 { next }
/^```/ { in_code = !in_code }
in_code { print; next }

{
    while (match($0, /\[[^][]*\]\([^)]*\)/)) {
        text = substr($0, RSTART + 1)
        $0 = substr($0, 1, RSTART - 1) substr(text, 1, index(text, "](") - 1) substr($0, RSTART + RLENGTH)
    }
}

!/^\|/ { row = 0; print; next }

{
    gsub(/\\\|/, "\\&#124;")
    last = split($0, cell, / *\| */) - 1
    if (++row == 1) split($0, heading, / *\| */)
    if (row <= 2) next
    printf "%s\n: %s", cell[2], cell[last]
    for (i = 3; i < last; i++) if (cell[i] != "") printf " (%s: %s)", heading[i], cell[i]
    printf "\n\n"
}
