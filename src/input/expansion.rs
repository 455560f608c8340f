//! How far the lists of a match multiply, so that a few lines cannot stand for millions of rules.

use super::{Fault, Problem};
use crate::policy::{Endpoint, Match, Rule, Service};
use crate::traffic::{Direction, Family};

const MAX_COMBINATIONS: u64 = 1_000_000;
const MAX_ENTRIES: u64 = 10_000_000;

/// The totals of the matches so far.
#[derive(Clone, Debug, Default)]
pub struct Expansion {
    /// Each becomes one kernel rule.
    combinations: u64,
    /// The addresses and ports that those rules list, at most.
    entries: u64,
}

impl Expansion {
    /// Marks `problem` as one of matches that are too large, and says what to do about it.
    pub fn refusal(problem: Problem) -> Problem {
        let hint =
            "a match's lists combine each with each; name one set, a range or `eth*` instead";
        problem.fault(Fault::TooLarge).hint(hint)
    }

    /// Checks `matches` by itself, and counts only what it lists. A whole source is read this way,
    /// because only one host's matches are ever compiled together.
    pub(super) fn add_unmultiplied(&mut self, matches: &Match) -> Result<(), String> {
        Self::default().add(matches)?;
        let ports = matches.services.iter().flat_map(spans).sum::<usize>() as u64;
        self.entries = self.entries.saturating_add(entries(matches).max(ports));
        self.check()
    }

    /// An entry of `nat` also takes rules that admit its connections, for its hairpin too, and one for
    /// each port that it shifts.
    pub fn add_rule(&mut self, rule: &Rule) -> Result<(), String> {
        [&rule.matches].into_iter().chain(&rule.except).try_for_each(|one| self.add(one))?;
        let Some(nat) = rule.nat.as_ref().filter(|it| it.kind.rewrites_destination()) else {
            return Ok(());
        };
        let shifted = nat.ports.map_or(0, |ports| (ports.last - ports.first) as u64);
        self.combinations +=
            shifted * each_with_each([nat.addresses.len(), rule.matches.services.len()]);
        let dialled = Match { directions: vec![Direction::Published; 2], ..rule.matches.clone() };
        self.add(&dialled)?;
        nat.hairpin
            .iter()
            .try_for_each(|from| self.add(&Match { from: Some(from.clone()), ..dialled.clone() }))
    }

    fn add(&mut self, matches: &Match) -> Result<(), String> {
        let combinations = combinations(matches);
        self.combinations = self.combinations.saturating_add(combinations);
        self.entries = self.entries.saturating_add(combinations.saturating_mul(entries(matches)));
        self.check()
    }

    fn check(&self) -> Result<(), String> {
        let excess = if self.combinations > MAX_COMBINATIONS {
            format!("{MAX_COMBINATIONS} kernel rules")
        } else if self.entries > MAX_ENTRIES {
            format!("{MAX_ENTRIES} addresses and ports")
        } else {
            return Ok(());
        };
        Err(format!("the matches up to here multiply to more than {excess}"))
    }
}

fn combinations(matches: &Match) -> u64 {
    let ways = |direction: &Direction| match direction {
        // A published rule takes a kernel rule for each port and each range.
        Direction::Published => {
            matches.services.iter().map(|one| each_with_each(spans(one))).sum::<u64>().max(1)
        }
        _ => each_with_each([matches.services.len()]),
    };
    let ways: u64 = matches.directions.iter().map(ways).sum();
    let interfaces = each_with_each([matches.interfaces.len(), matches.out_interfaces.len()]);
    let owners = each_with_each([matches.users.len(), matches.groups.len()]);
    [interfaces, owners, address_pairs(matches)].into_iter().fold(ways, u64::saturating_mul)
}

/// Each set and each name counts by itself, and each family's addresses count together.
fn address_pairs(matches: &Match) -> u64 {
    if ends(matches).next().is_none() {
        return 1;
    }
    let pairs = |family| {
        let choices = |end: &Endpoint| {
            end.sets.len() + end.names.len() + end.addresses.of(family).len().min(1)
        };
        ends(matches).map(|end| choices(end) as u64).product::<u64>()
    };
    let is_wanted = |family: &Family| matches.family.is_none_or(|only| only == *family);
    Family::ALL.into_iter().filter(is_wanted).map(pairs).sum()
}

/// The most that one combination lists.
fn entries(matches: &Match) -> u64 {
    let addresses = ends(matches).map(|end| end.addresses.v4.len() + end.addresses.v6.len());
    let ports = matches.services.iter().map(|one| spans(one).iter().sum::<usize>()).max();
    addresses.chain(ports).sum::<usize>() as u64
}

fn ends(matches: &Match) -> impl Iterator<Item = &Endpoint> {
    matches.from.iter().chain(&matches.to)
}

fn spans(service: &Service) -> [usize; 3] {
    [service.ports.len(), service.source_ports.len(), service.icmp_types.len()]
}

/// An empty list asks for nothing, which is one way to match.
fn each_with_each(lengths: impl IntoIterator<Item = usize>) -> u64 {
    lengths.into_iter().map(|length| length.max(1) as u64).product()
}
