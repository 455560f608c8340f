//! Text as YAML scalars, flow collections and comments.

use crate::policy::hosts::{Condition, Selector};

/// Quoted unless every YAML reader takes it as it stands.
pub fn scalar(text: &str) -> String {
    const KEYWORDS: &[&str] = &["null", "true", "false", "yes", "no", "on", "off", "y", "n"];
    let is_plain = text.starts_with(|c: char| c.is_ascii_alphanumeric())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "._/- ".contains(c))
        && !text.ends_with(' ')
        && !KEYWORDS.contains(&text.to_ascii_lowercase().as_str());
    if is_plain { text.into() } else { quoted(text) }
}

pub fn quoted(text: &str) -> String {
    let escaped = text.chars().map(|c| match c {
        '"' | '\\' => format!("\\{c}"),
        _ if is_unprintable(c) => format!("\\u{:04x}", u32::from(c)),
        _ => c.into(),
    });
    format!("\"{}\"", String::from_iter(escaped))
}

/// One scalar as it is, or several in brackets.
pub fn one_or_list(scalars: impl IntoIterator<Item = String>) -> String {
    match &Vec::from_iter(scalars)[..] {
        [only] => only.clone(),
        several => format!("[{}]", several.join(", ")),
    }
}

/// `key: value`. YAML wants a `?` before a long key, and its colon then comes after `gap`.
pub fn entry(key: &str, gap: &str, value: &str) -> String {
    const LONG_KEY: usize = 1024;
    if key.len() < LONG_KEY { format!("{key}: {value}") } else { format!("? {key}{gap}: {value}") }
}

/// `{ key: value, key: [value, value] }`
pub fn map<'k>(entries: impl IntoIterator<Item = (&'k str, Vec<String>)>) -> String {
    let entries = entries.into_iter().map(|(key, values)| {
        // No other key takes a boolean.
        let word = |value: &String| if key == "ipsec" { value.clone() } else { scalar(value) };
        format!("{key}: {}", one_or_list(values.iter().map(word)))
    });
    format!("{{ {} }}", Vec::from_iter(entries).join(", "))
}

/// `{ role: web, site: { not: lab } }`. No label may stand in two of its conditions.
pub fn selector(selector: &Selector) -> String {
    let entries = selector.conditions().map(|Condition { label, patterns, excluded }| {
        let not = (!excluded.is_empty()).then(|| map([("not", excluded.clone())]));
        let values = patterns.iter().map(|pattern| scalar(pattern)).chain(not);
        entry(&scalar(label), " ", &one_or_list(values))
    });
    format!("{{ {} }}", Vec::from_iter(entries).join(", "))
}

pub fn comment(text: &str) -> String {
    text.lines().map(|line| format!("# {}", printable(line)).trim_end().to_owned() + "\n").collect()
}

/// Someone's text on one line, fit for a terminal and for a comment.
pub fn printable(text: &str) -> String {
    text.chars().map(|c| if is_unprintable(c) { '\u{fffd}' } else { c }).collect()
}

/// Control characters, what YAML takes for a line break, and what reorders text on screen.
fn is_unprintable(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}' | '\u{feff}' | '\u{fffe}' | '\u{ffff}')
}
