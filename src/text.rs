//! Counts, lists and names, as every message writes them.

use std::sync::atomic::{AtomicBool, Ordering};

/// Set once, before any work, by `--full`. It changes wording only, and never an id or a decision.
static SHOWS_EVERYTHING: AtomicBool = AtomicBool::new(false);

/// From now on, this process cuts no list short.
pub fn show_everything() {
    SHOWS_EVERYTHING.store(true, Ordering::Relaxed);
}

pub fn is_everything_shown() -> bool {
    SHOWS_EVERYTHING.load(Ordering::Relaxed)
}

/// How many entries of a list to show, where `usual` are enough for most readers.
pub fn at_most(usual: usize) -> usize {
    if is_everything_shown() { usize::MAX } else { usual }
}

/// Whether `text` has a list that ends in `and more` or `and 3 more`.
pub fn is_cut(text: &str) -> bool {
    text.match_indices(" more").any(|(at, _)| {
        let before = &text[..at];
        let uncounted = before.trim_end_matches(|c: char| c.is_ascii_digit());
        before.ends_with("; and") || (uncounted.len() < before.len() && uncounted.ends_with("and "))
    })
}

/// `a, b, c`. A long list ends with how many it leaves out.
pub fn listing(mut entries: impl ExactSizeIterator<Item = String>) -> String {
    let most = at_most(8);
    let hidden = entries.len().saturating_sub(most);
    let shown = entries.by_ref().take(most).collect::<Vec<_>>().join(", ");
    if hidden == 0 { shown } else { format!("{shown} and {hidden} more") }
}

/// `1 rule`, `2 rules`.
pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// `wish`, or else that with the lowest number that makes it free.
pub fn free_name(wish: String, is_taken: impl Fn(&String) -> bool) -> String {
    let numbered = (2..).map(|number| format!("{wish}-{number}"));
    [wish.clone()].into_iter().chain(numbered).find(|name| !is_taken(name)).unwrap_or_default()
}

/// Someone else's `text` as one line of at most `most` characters, which cannot steer a terminal.
pub fn printable(text: &str, most: usize) -> String {
    let reorders = |c| matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    let mut line = String::new();
    for c in text.chars().take(most) {
        match c.is_control() || reorders(c) {
            true => line.extend(c.escape_default()),
            false => line.push(c),
        }
    }
    if text.chars().nth(most).is_some() { line + "..." } else { line }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_list_that_leaves_something_out_counts_as_cut() {
        let list = |len| listing((0..len).map(|number: u8| number.to_string()));
        assert!(is_cut(&list(9)) && is_cut("tcp 80; and more"));
        assert!(!is_cut(&list(8)) && !is_cut("Lets more senders in, and more than 3 more often"));
    }

    #[test]
    fn foreign_text_keeps_its_letters_and_loses_its_controls() {
        assert_eq!(printable("Zoë O'Neil", 10), "Zoë O'Neil");
        assert_eq!(printable("a\r\u{9b}\u{202e}bc", 5), r"a\r\u{9b}\u{202e}b...");
    }
}
