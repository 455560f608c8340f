//! Reads what `iptables-save` and `ip6tables-save` print, and what people write for the restorers.

mod options;
mod rule;
mod values;

use super::firewall::{Chain, Firewall, Origin, Place, Table};
use crate::input::{File, Problem};
use crate::ruleset::Hook;
use crate::traffic::Family;
use options::{Opt, Word};

/// `family` is guessed if it is not known.
pub fn read(file: &File, family: Option<Family>) -> Result<Firewall, Problem> {
    let mut reader = Reader {
        family: family.or_else(|| guess_family(file)).unwrap_or(Family::V4),
        open: None,
        firewall: Firewall::default(),
    };
    let mut last = 0;
    for (line, text) in (1..).zip(file.text().lines()) {
        let place = Place { file: Some(file.name().into()), line: Some(line), ..Place::default() };
        reader.line(text.trim(), place).map_err(|problem| file.locate(line, problem))?;
        last = line;
    }
    if let Some(table) = reader.open {
        let problem = Problem::new(format!("table `{}` has no COMMIT", table.name));
        return Err(file.locate(last, problem.hint("the file may have been cut short")));
    }
    reader.firewall.families.insert(reader.family);
    Ok(reader.firewall)
}

struct Reader {
    family: Family,
    /// The table that has not had its `COMMIT` yet.
    open: Option<Table>,
    firewall: Firewall,
}

impl Reader {
    fn line(&mut self, text: &str, place: Place) -> Result<(), Problem> {
        let origin = &Origin { place, text: Some(text.into()) };
        if text.is_empty() || text.starts_with('#') {
            self.family = announced_family(text).unwrap_or(self.family);
            return Ok(());
        }
        if let Some(name) = text.strip_prefix('*') {
            return self.begin(name.trim());
        }
        let Some(table) = &mut self.open else {
            return Err(Problem::new("expected a table, such as `*filter`").hint(
                "give the output of iptables-save, ip6tables-save or `nft -j list ruleset`",
            ));
        };
        if text == "COMMIT" {
            self.firewall.families.insert(self.family);
            self.firewall.tables.extend(self.open.take());
        } else if let Some(declaration) = text.strip_prefix(':') {
            let mut words = declaration.split_whitespace();
            declare(table, words.next().unwrap_or_default(), words.next(), origin)?;
        } else {
            let mut words = options::words(text)?;
            // Counters, as `iptables-save -c` prints them.
            if words.first().is_some_and(Word::is_counters) {
                words.remove(0);
            }
            command(table, options::parse(words)?, origin)?;
        }
        Ok(())
    }

    fn begin(&mut self, name: &str) -> Result<(), Problem> {
        if let Some(table) = &self.open {
            return Err(Problem::new(format!("table `{}` has no COMMIT", table.name)));
        }
        let family = Some(self.family);
        if self.firewall.tables.iter().any(|table| table.name == name && table.family == family) {
            return Err(Problem::new(format!("table `{name}` appears twice"))
                .hint("give IPv4 and IPv6 as two files"));
        }
        let tables = ["raw", "mangle", "nat", "filter", "security"];
        if !tables.contains(&name) {
            return Err(Problem::new(format!("unknown table `{name}`")).choices(name, tables));
        }
        self.open = Some(Table { name: name.into(), family, chains: Vec::new() });
        Ok(())
    }
}

fn command(table: &mut Table, mut options: Vec<Opt>, origin: &Origin) -> Result<(), Problem> {
    let foreign =
        if table.family == Some(Family::V4) { ["-6", "--ipv6"] } else { ["-4", "--ipv4"] };
    if options.iter().any(|option| foreign.contains(&&*option.name)) {
        return Ok(());
    }
    options.retain(|option| !["-4", "-6", "--ipv4", "--ipv6"].contains(&&*option.name));
    let not_a_rule = || Problem::new("expected a rule, such as `-A INPUT ...`");
    let (first, rest) = options.split_first().ok_or_else(not_a_rule)?;
    let (name, position) = match (first.name.as_str(), &first.values[..]) {
        ("-A" | "--append", [name]) => (name, None),
        ("-I" | "--insert", [name]) => (name, Some(1)),
        ("-I" | "--insert", [name, position]) => (name, Some(position.parse().unwrap_or(0))),
        ("-N" | "--new-chain", [name]) => return declare(table, name, None, origin),
        ("-P" | "--policy", [name, policy]) => return declare(table, name, Some(policy), origin),
        ("-F" | "--flush", names) => {
            let flushed = |chain: &&mut Chain| names.is_empty() || names.contains(&chain.name);
            table.chains.iter_mut().filter(flushed).for_each(|chain| chain.rules.clear());
            return Ok(());
        }
        ("-X" | "--delete-chain" | "-Z" | "--zero", _) => return Ok(()),
        _ => return Err(not_a_rule()),
    };
    if hook(table, name).is_some() && table.chains.iter().all(|chain| chain.name != *name) {
        declare(table, name, None, origin)?;
    }
    let rules = rule::read(rest, table, origin)?;
    let chain = table.chains.iter_mut().find(|chain| chain.name == *name);
    let chain = chain.ok_or_else(|| Problem::new(format!("there is no chain `{name}`")))?;
    let at = match position {
        None => chain.rules.len(),
        Some(position) if (1..=chain.rules.len() + 1).contains(&position) => position - 1,
        Some(_) => return Err(Problem::new(format!("chain `{name}` has no such position"))),
    };
    chain.rules.splice(at..at, rules);
    Ok(())
}

fn declare(
    table: &mut Table,
    name: &str,
    policy: Option<&str>,
    origin: &Origin,
) -> Result<(), Problem> {
    let place = origin.place.clone();
    let chain = match (hook(table, name), policy) {
        _ if name.is_empty() => return Err(Problem::new("the chain has no name")),
        (Some(hook), None | Some("-" | "ACCEPT")) => Chain::base(name, hook, false, place),
        (Some(hook), Some("DROP")) => Chain::base(name, hook, true, place),
        (None, None | Some("-")) => Chain::plain(name),
        (Some(_), _) => return Err(Problem::new("a policy is ACCEPT or DROP")),
        (None, _) => {
            return Err(Problem::new(format!("`{name}` is not built in, so it has no policy")));
        }
    };
    match table.chains.iter_mut().find(|known| known.name == name) {
        Some(known) => known.base = chain.base,
        None => table.chains.push(chain),
    }
    Ok(())
}

fn hook(table: &Table, chain: &str) -> Option<Hook> {
    let names = ["PREROUTING", "INPUT", "FORWARD", "OUTPUT", "POSTROUTING"];
    let (number, _) = (Hook::PREROUTING..).zip(names).find(|(_, name)| *name == chain)?;
    let priority = match (table.name.as_str(), number) {
        ("raw", Hook::PREROUTING | Hook::OUTPUT) => -300,
        ("mangle", _) => -150,
        ("nat", Hook::PREROUTING | Hook::OUTPUT) => -100,
        ("nat", Hook::INPUT | Hook::POSTROUTING) => 100,
        ("filter", Hook::INPUT..=Hook::OUTPUT) => 0,
        ("security", Hook::INPUT..=Hook::OUTPUT) => 50,
        _ => return None,
    };
    let hook = Hook::filter(number, priority);
    Some(if table.name == "nat" { Hook { kind: "nat".into(), ..hook } } else { hook })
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
            ("-s" | "--source" | "-d" | "--destination", address) => {
                Some(if address.contains(':') { Family::V6 } else { Family::V4 })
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
