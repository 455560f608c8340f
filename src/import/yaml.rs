//! Writes rules as a source file.

use std::fmt::Write;

use super::clause::Clause;
use super::names::{Names, name_for, slug};
use super::words::{self, Entries};
use crate::policy::{Action, Limit};
use crate::traffic::{Direction, Key, Pattern, Value};

/// A rule that has no name yet.
#[derive(Clone)]
pub struct Draft {
    pub directions: Vec<Direction>,
    pub action: Action,
    pub clause: Clause,
    pub comment: Option<String>,
    pub limit: Option<Limit>,
    pub log: bool,
}

/// Sets by name. A list of exactly a set's members is written as its name.
pub type Sets = Vec<(String, Vec<Value>)>;

impl Draft {
    pub fn new(direction: Direction, action: Action, clause: Clause) -> Self {
        Self { directions: vec![direction], action, clause, comment: None, limit: None, log: false }
    }

    /// From its comment, or else from what it matches.
    pub fn name(&self, names: &mut Names) -> String {
        let from_comment = self.comment.as_deref().map(slug).filter(|slug| !slug.is_empty());
        let from_match = || name_for(self.action, &self.directions, &self.clause.pattern);
        names.unique(&from_comment.unwrap_or_else(from_match))
    }

    /// One entry of `rules`.
    pub fn written(&self, name: &str, sets: &Sets) -> String {
        let mut lines = vec![format!("- name: {}", scalar(name))];
        let description =
            self.comment.as_deref().filter(|text| !text.trim().is_empty() && *text != name);
        lines.extend(description.map(|text| format!("  description: {}", scalar(text))));
        lines.extend((self.action != Action::Allow).then(|| format!("  action: {}", self.action)));

        let mut matches = self.entries(&self.clause.pattern, None, sets);
        if self.directions != [Direction::Inbound] || matches.is_empty() {
            matches.insert(
                0,
                ("direction", self.directions.iter().map(Direction::to_string).collect()),
            );
        }
        lines.push(format!("  match: {}", map(&matches)));
        let exception = |pattern| map(&self.entries(pattern, Some(&self.clause.pattern), sets));
        match &self.clause.except[..] {
            [] => {}
            [only] => lines.push(format!("  except: {}", exception(only))),
            many => {
                lines.push("  except:".into());
                lines.extend(many.iter().map(|pattern| format!("    - {}", exception(pattern))));
            }
        }
        lines.extend(self.limit.map(|limit| format!("  limit: {}", map(&limit_entries(limit)))));
        lines.extend(self.log.then(|| "  log: true".into()));
        lines.iter().map(|line| format!("  {line}\n")).collect()
    }

    fn entries(&self, pattern: &Pattern, rule: Option<&Pattern>, sets: &Sets) -> Entries {
        let direction = self.directions.first().copied().unwrap_or(Direction::Inbound);
        let mut entries = words::entries(pattern, direction, rule);
        for (word, values) in &mut entries {
            let key = match *word {
                "from" => Key::From,
                "to" => Key::To,
                _ => continue,
            };
            if let Some((name, _)) = sets.iter().find(|(_, members)| members == pattern.values(key))
            {
                *values = vec![name.clone()];
            }
        }
        entries
    }
}

/// The `rules` key, with the entries that [`Draft::written`] made.
pub fn rules(entries: &[String]) -> String {
    if entries.is_empty() { "rules: []\n".into() } else { format!("rules:\n{}", entries.concat()) }
}

/// A set for each list of addresses that is too long to read within a rule.
pub fn long_lists<'a>(rules: impl IntoIterator<Item = (&'a String, &'a Draft)>) -> Sets {
    const LONGEST_INLINE: usize = 6;
    let (mut sets, mut names) = (Sets::new(), Names::default());
    for (rule, draft) in rules {
        for pattern in std::iter::once(&draft.clause.pattern).chain(&draft.clause.except) {
            for members in [Key::From, Key::To].map(|key| pattern.values(key)) {
                if members.len() > LONGEST_INLINE && sets.iter().all(|(_, known)| known != members)
                {
                    let is_fit = rule.is_ascii() && rule.starts_with(char::is_alphabetic);
                    // An exception's addresses get the opposite of what the rule does.
                    let is_allowed = (draft.action == Action::Allow)
                        == std::ptr::eq(pattern, &draft.clause.pattern);
                    let stem = match (is_fit && draft.comment.is_some(), is_allowed) {
                        (true, _) => rule,
                        (_, true) => "allowed",
                        _ => "blocked",
                    };
                    sets.push((names.unique(&format!("{stem}-addresses")), members.into()));
                }
            }
        }
    }
    sets
}

/// The `sets` key, or nothing if there are none.
pub fn sets(sets: &Sets) -> String {
    let mut text = String::from(if sets.is_empty() { "" } else { "sets:\n" });
    for (name, members) in sets {
        let _ = writeln!(text, "  {name}:");
        for member in
            members.iter().filter_map(|(family, span)| Some(family.as_ref()?.describe(*span)))
        {
            let _ = writeln!(text, "    - {}", scalar(&member));
        }
    }
    text
}

pub fn comment(text: &str) -> String {
    text.lines().map(|line| format!("# {}", printable(line)).trim_end().to_owned() + "\n").collect()
}

/// Someone's text on one line, fit for a terminal and for a comment.
pub fn printable(text: &str) -> String {
    text.chars().map(|c| if is_unprintable(c) { '\u{fffd}' } else { c }).collect()
}

/// Quoted unless every YAML reader takes it as it stands.
pub fn scalar(text: &str) -> String {
    const KEYWORDS: &[&str] = &["null", "true", "false", "yes", "no", "on", "off", "y", "n"];
    let is_plain = text.starts_with(|c: char| c.is_ascii_alphanumeric())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "._/- ".contains(c))
        && !text.ends_with(' ')
        && !KEYWORDS.contains(&text.to_ascii_lowercase().as_str());
    if is_plain {
        return text.into();
    }
    let escaped = text.chars().map(|c| match c {
        '"' | '\\' => format!("\\{c}"),
        _ if is_unprintable(c) => format!("\\u{:04x}", u32::from(c)),
        _ => c.into(),
    });
    format!("\"{}\"", String::from_iter(escaped))
}

/// Besides controls: what YAML takes for a line break, and what reorders text on screen.
fn is_unprintable(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}' | '\u{feff}' | '\u{fffe}' | '\u{ffff}')
}

fn map(entries: &Entries) -> String {
    let entries = entries.iter().map(|(key, values)| match &values[..] {
        [only] => format!("{key}: {}", scalar(only)),
        many => {
            format!("{key}: [{}]", Vec::from_iter(many.iter().map(|one| scalar(one))).join(", "))
        }
    });
    format!("{{ {} }}", Vec::from_iter(entries).join(", "))
}

fn limit_entries(limit: Limit) -> Entries {
    let mut entries = vec![("rate", vec![format!("{}/{}", limit.count, limit.period.name())])];
    entries.extend(limit.per_source.then(|| ("per", vec!["source".into()])));
    entries.extend((limit.burst != limit.count).then(|| ("burst", vec![limit.burst.to_string()])));
    entries
}
