#!/bin/bash
# Sourced by benches/compare: fwagent's part.
# shellcheck disable=SC2034,SC2154 # The variables are those of benches/compare.

# Any other list's new member would cut traffic, and wait for approval.
echo 'reconcile: { auto_apply: { feeds: [listed] } }' >>config.yaml

bench_fwagent() {
    write_source
    measure fwagent.load first_load
    figures["$work fwagent.peak"]=$(mebibytes <peak)
    fwagent sync --provision >/dev/null
    measure fwagent.alone sync_unchanged

    rm -rf run
    start "$binary" --config config.yaml run
    until [ -S run/control.sock ]; do sleep 0.1; done
    await_rest
    measure_writes fwagent.idle sync_unchanged
    measure fwagent.readme edit_readme
    measure_writes fwagent.add add_one
    await_rest
    figures["$work fwagent.rest"]=$(awk '/VmRSS/ { print $2 }' "/proc/${started[0]}/status" | mebibytes)
    measure fwagent.repair repair

    start sh -c 'exec nft --interactive <churn'
    start churn
    measure fwagent.churn add_one
    stop_all
    measure fwagent.rollback roll_back
}

# Also notes the KiB that the daemon and its git write in a round, on average.
measure_writes() {
    local before
    before=$(written)
    measure "$@"
    figures["$work $1_bytes"]=$((($(written) - before) / rounds / 1024))
}

written() {
    awk '/^write_bytes/ { print $2 }' "/proc/${started[0]}/io"
}

write_source() {
    rm -rf repo churn
    git init --quiet repo
    mkfifo churn
    case $kind in
    rules) rules "$count" | into_files ;;
    prefixes)
        cp work.txt repo/list.txt
        cat >repo/policy.yaml <<EOF
sets: { listed: { file: list.txt } }
rules:
- { name: listed, action: deny, match: { from: listed } }
- { name: web, match: { port: 443 } }
EOF
        ;;
    esac
    commit
    additions=0
}

first_load() {
    nft flush ruleset
    rm -rf state
    # The closed default waits, which is exit code 3.
    weighed sh -c '"$@"; [ $? = 3 ]' - "$binary" --config config.yaml sync
}

sync_unchanged() {
    timed fwagent sync
}

edit_readme() {
    echo "Edit $1" >>repo/README.md
    commit
    timed fwagent sync
}

# From the deletion of the pins' rules in one chain until the daemon has put them back.
repair() {
    await_rest
    sleep 2
    local never
    exec {never}<> <(:)
    rm -f state/audit.jsonl
    nft flush chain inet fwagent_protected before_input
    local start=${EPOCHREALTIME/./}
    until grep -qs '"repair"' state/audit.jsonl; do read -r -t 0.002 -u "$never" || true; done
    echo $(((${EPOCHREALTIME/./} - start) / 1000))
}

# A source has at most 100,000 rules, so at that size one of them gains a port instead.
add_rule() {
    additions=$((additions + 1))
    if [ "$work" = rules:100000 ]; then
        sed -i "$((additions + 1))s/port: \([0-9]*\)/port: [\1, 1000]/" repo/policy.yaml
    else
        echo "- { name: extra-$additions, match: { from: 203.0.113.0/24, port: $((1000 + additions)) } }" >>repo/policy.yaml
    fi
}

add_prefix() {
    additions=$((additions + 1))
    echo "203.0.113.$((additions * 2))" >>repo/list.txt
}

add_one() {
    if [ "$kind" = rules ]; then add_rule; else add_prefix; fi
    commit
    timed fwagent sync && fwagent log -n 1 --json | grep -q "$(git -C repo rev-parse HEAD)"
}

# A rollback does not undo the update of a feed, so this always undoes a rule.
roll_back() {
    add_rule
    commit
    fwagent resume >/dev/null && timed fwagent rollback
}

await_rest() {
    local before=
    until [ "$before" = "$(cut -d' ' -f14,15 "/proc/${started[0]}/stat")" ]; do
        before=$(cut -d' ' -f14,15 "/proc/${started[0]}/stat")
        sleep 0.5
    done
}

# 100 commits a second to another table, for ten minutes at most.
churn() {
    local i never
    exec {never}<> <(:)
    for ((i = 0; i < 30000; i++)); do
        for command in add delete; do
            echo "$command table inet other"
            read -r -t 0.01 -u "$never" || true
        done
    done >churn
}
