//! Reads what `iptables-save` and `ip6tables-save` print, and what people write for the restorers.

mod modules;
mod netdb;
mod options;
mod rule;
mod table;
pub mod ufw;
mod values;

use std::collections::BTreeMap;

use super::firewall::{Firewall, Origin, Place};
use super::{FORMS, MOST_RULES, too_many_rules};
use crate::input::{File, Problem};
use crate::traffic::Family;
use options::Word;
use table::Builder;

const REPLACED: &str = "as for iptables-restore, this table replaces the earlier one of its name; \
    if the two are IPv4 and IPv6, give them as two files";
const UNLISTED: &str =
    "iptables could not list a table; import the live host, or `nft -j list ruleset`";
const LEGACY: &str =
    "the tables of iptables-legacy are missing; also give the output of iptables-legacy-save";

/// `family` is guessed if it is not known.
pub fn read(file: &File, family: Option<Family>) -> Result<Firewall, Problem> {
    let mut reader = Reader::default();
    reader.file(file, family.or_else(|| guess_family(file)).unwrap_or(Family::V4))?;
    Ok(reader.finish())
}

#[derive(Default)]
struct Reader {
    /// Whether a table goes on from the earlier one of its name, as with `--noflush`.
    is_adding: bool,
    /// The table that has not had its `COMMIT` yet.
    open: Option<Builder>,
    committed: BTreeMap<(Family, String), Builder>,
    commands: usize,
    firewall: Firewall,
}

impl Reader {
    fn adding() -> Self {
        Self { is_adding: true, ..Self::default() }
    }

    fn finish(self) -> Firewall {
        Firewall {
            tables: self.committed.into_values().map(Builder::finish).collect(),
            ..self.firewall
        }
    }

    fn file(&mut self, file: &File, mut family: Family) -> Result<(), Problem> {
        let mut last = 0;
        for (line, text) in (1..).zip(file.text().lines()) {
            let place =
                Place { file: Some(file.name().into()), line: Some(line), ..Place::default() };
            family = announced_family(text).unwrap_or(family);
            self.line(text.trim(), place, family).map_err(|problem| file.locate(line, problem))?;
            last = line;
        }
        if let Some(table) = &self.open {
            let problem = Problem::new(format!("table `{}` has no COMMIT", table.name));
            return Err(file.locate(last, problem.hint("the file may have been cut short")));
        }
        self.firewall.families.insert(family);
        Ok(())
    }

    /// Runs lines for the `filter` table that stand in no file, but follow from the one of this `name`.
    fn script(&mut self, name: &str, lines: &str, family: Family) -> Result<(), Problem> {
        let place = Place { file: Some(name.into()), ..Place::default() };
        let mut lines = ["*filter"].into_iter().chain(lines.lines()).chain(["COMMIT"]);
        lines.try_for_each(|line| self.line(line, place.clone(), family))
    }

    fn line(&mut self, text: &str, place: Place, family: Family) -> Result<(), Problem> {
        if text.is_empty() || text.starts_with('#') {
            self.firewall.unread.extend(omission(text).map(|reason| (place, reason.into())));
            return Ok(());
        }
        if let Some(name) = text.strip_prefix('*') {
            return self.begin(name.trim(), place, family);
        }
        let origin = &Origin { place, text: Some(text.into()) };
        let table = self
            .open
            .as_mut()
            .ok_or_else(|| Problem::new("expected a table, such as `*filter`").hint(FORMS))?;
        if text == "COMMIT" {
            self.firewall.families.insert(family);
            self.committed
                .extend(self.open.take().map(|table| ((table.family, table.name.clone()), table)));
            Ok(())
        } else if let Some(declaration) = text.strip_prefix(':') {
            let mut words = declaration.split_whitespace();
            table.declare(words.next().unwrap_or_default(), words.next(), origin)
        } else {
            // Some rules may be left out later, so this only bounds the work.
            self.commands += 1;
            if self.commands > 10 * MOST_RULES {
                return Err(too_many_rules());
            }
            let mut words = options::words(text)?;
            // Counters, as `iptables-save -c` prints them.
            if words.first().is_some_and(Word::is_counters) {
                words.remove(0);
            }
            table.command(options::parse(words)?, origin)
        }
    }

    fn begin(&mut self, name: &str, place: Place, family: Family) -> Result<(), Problem> {
        if let Some(table) = &self.open {
            return Err(Problem::new(format!("table `{}` has no COMMIT", table.name)));
        }
        if !table::NAMES.contains(&name) {
            return Err(Problem::new(format!("unknown table `{name}`")).choices(name, table::NAMES));
        }
        let earlier = self.committed.remove(&(family, name.into()));
        if earlier.is_some() && !self.is_adding {
            self.firewall.unread.push((place, REPLACED.into()));
        }
        self.open =
            Some(earlier.filter(|_| self.is_adding).unwrap_or_else(|| Builder::new(name, family)));
        Ok(())
    }
}

/// What a comment of `iptables-save` says that its output lacks.
fn omission(comment: &str) -> Option<&'static str> {
    if comment.starts_with("# Table `") && comment.contains("incompatible") {
        Some(UNLISTED)
    } else {
        (comment.starts_with("# Warning: ip") && comment.contains("legacy tables present"))
            .then_some(LEGACY)
    }
}

/// From the line `# Generated by ip6tables-save ...`.
fn announced_family(line: &str) -> Option<Family> {
    let tool = line.strip_prefix("# Generated by ")?;
    [("iptables", Family::V4), ("ip6tables", Family::V6)]
        .into_iter()
        .find_map(|(name, family)| tool.starts_with(name).then_some(family))
}

/// By what the rules name, or else by the file's name.
fn guess_family(file: &File) -> Option<Family> {
    let rules = file.text().lines().filter(|line| !line.trim_start().starts_with('#'));
    let options =
        rules.filter_map(|line| options::parse(options::words(line).ok()?).ok()).flatten();
    let named =
        options.into_iter().find_map(|option| match (&*option.name, option.values.first()?) {
            ("-s" | "--source" | "-d" | "--destination", address) if address.contains(':') => {
                Some(Family::V6)
            }
            ("-s" | "--source" | "-d" | "--destination", address) => {
                (address.starts_with(|c: char| c.is_ascii_digit()) && address.contains('.'))
                    .then_some(Family::V4)
            }
            ("--icmpv6-type", _) => Some(Family::V6),
            ("--icmp-type", _) => Some(Family::V4),
            ("--reject-with", kind) if kind.starts_with("icmp6") => Some(Family::V6),
            _ => None,
        });
    let name = file.name().rsplit('/').next().unwrap_or_default().to_ascii_lowercase();
    named.or_else(|| {
        ["v6", "ip6", "6.rules"].iter().any(|hint| name.contains(hint)).then_some(Family::V6)
    })
}
