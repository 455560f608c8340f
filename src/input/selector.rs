//! Reads `hosts`, which says what hosts something is for, and `labels`.

use super::{Entry, Node, Problem};
use crate::policy::hosts::{Condition, Labels, Selector};

/// A file's labels are copied into each of its rules.
const MAX_LABELS: usize = 32;

pub fn selector(node: &Node) -> Result<Selector, Problem> {
    let entries = node.entries().unwrap_or_default();
    if entries.is_empty() {
        return Err(node
            .problem("`hosts` takes labels and their values")
            .hint("write `hosts: { role: web }` or `hosts: { name: web-* }`"));
    }
    if let Some(excess) = entries.get(MAX_LABELS) {
        return Err(excess.problem(format!("`hosts` has more than {MAX_LABELS} labels")));
    }
    entries.iter().map(condition).collect()
}

pub fn labels(node: &Node) -> Result<Labels, Problem> {
    node.entries()?.iter().map(|label| Ok((label.lowercase_key(), label.value.string()?))).collect()
}

fn condition(entry: &Entry) -> Result<Condition, Problem> {
    if entry.is("not") && entry.value.is_map() {
        return Err(entry
            .problem("`not` goes under a label")
            .hint("write `hosts: { site: { not: lab } }`"));
    }
    let mut condition = Condition { label: entry.lowercase_key(), ..Condition::default() };
    entry.value.each(|item| {
        if item.is_map() {
            let excluded = item.fields(&["not"])?.required("not", |not| not.each(pattern))?;
            condition.excluded.extend(excluded);
        } else {
            condition.patterns.push(pattern(item)?);
        }
        Ok(())
    })?;
    Ok(condition)
}

/// Refuses syntax from other tools, which here would quietly select no host.
fn pattern(node: &Node) -> Result<String, Problem> {
    let text = node.text()?;
    let hint = if text.starts_with(['!', '^']) {
        "`*` and `?` are the only wildcards; to leave a value out, write `{ not: value }`"
    } else if text.contains(['[', '{', '|', ',']) {
        "`*` and `?` are the only wildcards; alternatives go in a list"
    } else {
        return Ok(text.to_ascii_lowercase());
    };
    Err(node.problem(format!("`{text}` is not a pattern that `hosts` understands")).hint(hint))
}
