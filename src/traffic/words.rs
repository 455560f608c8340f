//! Traffic in plain words.

use super::Span;

/// A comma-separated list, cut short after a few entries.
pub fn listing(mut entries: impl ExactSizeIterator<Item = String>) -> String {
    const SHOWN: usize = 6;
    let hidden = entries.len().saturating_sub(SHOWN);
    let shown = entries.by_ref().take(SHOWN).collect::<Vec<_>>().join(", ");
    if hidden == 0 { shown } else { format!("{shown} and {hidden} more") }
}

/// Ports or ICMP types: `80, 8000-8100`.
pub fn numbers(spans: &[Span]) -> String {
    listing(spans.iter().map(|span| match span.is_single() {
        true => span.first.to_string(),
        false => format!("{}-{}", span.first, span.last),
    }))
}
