//! The host's rules, each with its use and its place in the source. Nothing is written.

use jiff::Timestamp;

use super::{Agent, AgentError, lookup, wanted};
use crate::input::{Problem, match_from_flags};
use crate::layout;
use crate::plan::listing::{self, Filter, Listed};
use crate::plan::records::Resolved;
use crate::plan::{Emergency, Id, Line, Order, counters, hand_edits};
use crate::policy::{Action, Endpoint, Match, Place};
use crate::ruleset::{POLICY_TABLE, Ruleset, Table};
use crate::store::{Usage, Used};
use crate::traffic::{Field, Traffic};

pub struct Rules {
    pub rows: Vec<Row>,
    /// `false` if there is no policy table to list.
    pub has_table: bool,
    pub warnings: Vec<String>,
    pub now: Timestamp,
}

pub struct Row {
    pub rule: Listed,
    pub packets: Option<u64>,
    /// `None` if no counter is watched for it.
    pub used: Option<Used>,
    /// Whether its last packet came at some unknown time since the last pass.
    pub is_newly_used: bool,
    /// `None` unless the source states this very version of it.
    pub place: Option<Place>,
}

impl Agent {
    /// The rules that are live, or those of a `snapshot`. `flags` are the keys of a match, or none.
    pub fn rules(
        &mut self,
        snapshot: Option<&str>,
        flags: &[(&str, String)],
    ) -> Result<Rules, AgentError> {
        self.store.check_readable()?;
        let wanted = self.last_fetched();
        let problem = self.config.as_ref().err().map(ToString::to_string);
        let unplaced = |why| format!("no rule's file and line are known: {why}");
        let mut warnings = Vec::from_iter(problem.or(wanted.error.clone()).map(unplaced));

        let (tables, known, usage) = match snapshot {
            Some(id) => {
                let (tables, _) = layout::up(self.store.snapshots.load(id)?.1);
                (tables, Usage::default(), Usage::default())
            }
            None => {
                // The record is read first: a later one would make the counters seem to have fallen.
                let known = self.store.usage();
                let (tables, _) = self.all_tables(&wanted)?;
                let usage = known.updated(&counters(&tables), Timestamp::now());
                (tables, known, usage)
            }
        };
        let filter = (!flags.is_empty()).then(|| filter(&tables, flags)).transpose()?;
        let (filter, gaps) = filter.unzip();
        warnings.extend(gaps.into_iter().flatten());
        let places = wanted.desired.places();
        let row = |rule: Listed| {
            let total = |usage: &Usage| {
                rule.keys.iter().filter_map(|key| usage.of(*key)).reduce(Used::with)
            };
            let (before, used) = (total(&known), total(&usage));
            let packets = |used: Option<Used>| used.map(|used| used.packets);
            Row {
                packets: packets(used).or(rule.counter.filter(|_| snapshot.is_none())),
                is_newly_used: packets(used).unwrap_or(0) > packets(before).unwrap_or(0),
                place: rule.keys.first().and_then(|key| places.get(key)).copied().cloned(),
                used,
                rule,
            }
        };
        let rows = listing::list(&tables, filter.as_ref()).into_iter().map(row);
        let table = tables.table(POLICY_TABLE);
        if table.is_some_and(Table::is_dormant) {
            warnings.push("the table is switched off (dormant), so these rules do nothing".into());
        }
        Ok(Rules {
            rows: rows.collect(),
            has_table: table.is_some(),
            warnings,
            now: Timestamp::now(),
        })
    }

    /// The live rules of `allow` and `block`.
    pub fn emergency_rules(&mut self) -> Result<Vec<(Id, Line)>, AgentError> {
        let (tables, _) = self.all_tables(&wanted::pins_only(self.config.as_deref().ok()))?;
        Ok(hand_edits::emergency_rules(&tables))
    }
}

/// The rules for the connections that `flags` name, and a warning for each set that is lacking.
fn filter(tables: &Ruleset, flags: &[(&str, String)]) -> Result<(Filter, Vec<String>), Problem> {
    let (matches, block) = asked_about(tables, flags)?;
    // An end that is given has no names but its own, or every rule with a name would fit.
    let named = |field: Field, end: &Option<Endpoint>| match end {
        None => Traffic::EVERYTHING,
        Some(end) => {
            let symbols = end.names.iter().map(|name| field.symbol(name.as_str()));
            Traffic::union_of(symbols.chain([0]).map(|symbol| field.is(symbol)))
        }
    };
    let ends = [named(Field::FROM_NAME, &matches.from), named(Field::TO_NAME, &matches.to)];
    let traffic = &block.traffic & &Traffic::all_of(ends);
    Ok((Filter { directions: matches.directions, traffic }, block.gaps()))
}

/// The match that `flags` state, and what `block` would make of it.
pub(super) fn asked_about(
    tables: &Ruleset,
    flags: &[(&str, String)],
) -> Result<(Match, Emergency), Problem> {
    let matches = match_from_flags(flags, &Emergency::set_names(tables))?;
    let mut accounts = Resolved::default();
    for account in matches.resolvables().filter(|it| !it.is_name()) {
        accounts.take(account.clone(), lookup::one(&account), Timestamp::now());
    }
    let order = Order { matches: &matches, action: Action::Deny, reason: "", end: None };
    let block = Emergency::new(tables, &order, &accounts);
    Ok((matches, block))
}
