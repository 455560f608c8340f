//! Counts and lists, as every message writes them.

/// `a, b, c`. A long list ends with how many it leaves out.
pub fn listing(mut entries: impl ExactSizeIterator<Item = String>) -> String {
    const SHOWN: usize = 8;
    let hidden = entries.len().saturating_sub(SHOWN);
    let shown = entries.by_ref().take(SHOWN).collect::<Vec<_>>().join(", ");
    if hidden == 0 { shown } else { format!("{shown} and {hidden} more") }
}

/// `1 rule`, `2 rules`.
pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}
