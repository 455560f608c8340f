//! Rules that do less than they say, on some host.

use super::chain::pinned;
use super::entries::{Entry, share_of};
use super::population::by_hosts;
use super::{Fleet, Hosts};
use crate::input::Problem;
use crate::policy::{Action, Pin};
use crate::ruleset::openings;
use crate::text::listing;
use crate::traffic::{Direction, Overlap, Traffic, fold_balanced};

/// Naming the rules that cover another takes a look at every rule, so only this many findings do.
const MOST_NAMED: usize = 100;

const NEVER_MATCHES: &str =
    "never matches: its sets are empty, or its `except` takes out everything";

/// An entry, and the new connections that it matches.
type Member<'e> = (&'e Entry<'e>, Traffic);

/// What the allow rules, the deny rules or the open defaults match.
struct Cover {
    /// For each selection of hosts, by the rules that have just that one.
    groups: Vec<(Hosts, Overlap)>,
    /// As if one host had them all. What that leaves out is covered on no host.
    whole: Overlap,
}

impl Fleet<'_> {
    pub(super) fn lint(&self, entries: &[Entry<'_>], pins: &[Pin]) -> Vec<Problem> {
        let (new, pinned) = (openings(), pinned(pins));
        let (translating, entries): (Vec<_>, Vec<_>) =
            entries.iter().partition(|it| it.rule.nat.is_some());
        let members = entries.into_iter().map(|entry| (entry, &entry.traffic & &new));
        let (allows, denies): (Vec<_>, Vec<_>) =
            members.partition(|it| it.0.rule.action == Action::Allow);
        let [allowed, denied] = [&allows, &denies].map(|group| {
            Cover::of(group.iter().map(|(entry, it)| (entry.hosts.clone(), it.clone())))
        });
        let open =
            Direction::NAMED.map(|way| (self.with_default(way, Action::Allow), share_of(way)));
        let open = Cover::of(open.into_iter());

        let mut findings = Vec::new();
        for (group, own) in [(&allows, &allowed), (&denies, &denied)] {
            for member @ (entry, traffic) in group {
                let (rule, hosts) = (entry.rule, &entry.hosts);
                let by = |on: Hosts, words: &str, among: &[Member<'_>], traffic: &Traffic| {
                    let (host, _) = self.population.first(&on);
                    let among = if findings.len() < MOST_NAMED { among } else { &[] };
                    (format!("{words} {}", names(among, entry, traffic, &host)), on)
                };
                let excess = &traffic.ignoring_limits() - traffic;
                let refused = if rule.action == Action::Allow { &excess } else { traffic };
                let all_denied = || {
                    (rule.action == Action::Allow)
                        .then(|| denied.holds(traffic, hosts, None))
                        .flatten()
                };
                let finding = if traffic.is_empty() {
                    Some((NEVER_MATCHES.into(), hosts.clone()))
                } else if let Some(on) = all_denied() {
                    Some(by(on, "never matches: all of its traffic is denied by", &denies, traffic))
                } else if let Some(on) = open.holds(&excess, hosts, None) {
                    let words = "has a limit that does nothing: the excess falls to the default, which allows it";
                    Some((words.into(), on))
                } else if let Some(on) = own.holds(&excess, hosts, None) {
                    Some(by(
                        on,
                        "has a limit that does nothing: the excess is allowed by",
                        group,
                        &excess,
                    ))
                } else if let Some(on) = own
                    .holds(traffic, hosts, Some(member))
                    .filter(|_| rule.matches.helped.is_empty())
                {
                    Some(by(on, "is covered by", group, traffic))
                } else {
                    // A broad deny is meant to spare the pins. One that lies wholly within them is not.
                    let pin =
                        pinned.iter().find(|(_, it)| !refused.is_empty() && refused.is_within(it));
                    pin.map(|(pin, _)| {
                        (format!("has no effect: pin `{pin}` overrides it"), hosts.clone())
                    })
                };
                findings.extend(finding.map(|(words, on)| (rule, words, on)));
            }
        }
        for entry in translating {
            let taken = &entry.translations.touched() & &new;
            let words = match pinned.iter().find(|(_, it)| taken.is_within(it)) {
                _ if taken.is_empty() => NEVER_MATCHES.into(),
                Some((pin, _)) if !entry.translations.diverted.is_empty() => {
                    format!("has no effect: pin `{pin}` overrides it")
                }
                _ => continue,
            };
            findings.push((entry.rule, words, entry.hosts.clone()));
        }
        findings.dedup_by(|a, b| (&a.0.place, &a.1) == (&b.0.place, &b.1));
        let warnings = findings.into_iter().map(|(rule, words, on)| {
            let on = if on == Traffic::EVERYTHING {
                String::new()
            } else {
                self.population.on_one_of(&on)
            };
            self.source.problem(&rule.place, format!("{} {words}{on}", rule.title()))
        });
        warnings.collect()
    }
}

/// The rules of `host`, apart from that of `entry`, that match some of `traffic`.
fn names(among: &[Member<'_>], entry: &Entry<'_>, traffic: &Traffic, host: &Hosts) -> String {
    let overlapping = among.iter().filter(|(other, theirs)| {
        other.rule.name != entry.rule.name && other.hosts.overlaps(host) && theirs.overlaps(traffic)
    });
    let names = Vec::from_iter(overlapping.map(|(other, _)| format!("`{}`", other.rule.name)));
    if names.is_empty() { "other rules".into() } else { listing(names.into_iter()) }
}

impl Cover {
    fn of(rules: impl Iterator<Item = (Hosts, Traffic)>) -> Self {
        let groups = by_hosts(rules).into_iter().map(|(hosts, all)| (hosts, Overlap::of(all)));
        let groups = Vec::from_iter(groups);
        Self {
            whole: fold_balanced(groups.iter().map(|(_, it)| it.clone()), Overlap::join),
            groups,
        }
    }

    /// Some of `hosts` on which all of `traffic` is covered, if there are any. With `own`, it is
    /// the traffic of that member, which does not count.
    fn holds(&self, traffic: &Traffic, hosts: &Hosts, own: Option<&Member<'_>>) -> Option<Hosts> {
        if traffic.is_empty() || !traffic.is_within(of_others(&self.whole, own.is_some())) {
            return None;
        }
        let groups = self.groups.iter().filter(|(theirs, _)| theirs.overlaps(hosts));
        let groups =
            groups.map(|(theirs, it)| (theirs, of_others(it, own.is_some() && theirs == hosts)));
        let (shared, partial): (Vec<_>, Vec<_>) =
            groups.partition(|(theirs, _)| hosts.is_within(theirs));
        let rest = shared.iter().fold(traffic.clone(), |rest, (_, covered)| &rest - covered);
        if rest.is_empty() {
            return Some(hosts.clone());
        }
        if let Some((theirs, _)) = partial.iter().find(|(_, covered)| rest.is_within(covered)) {
            return Some(hosts & *theirs);
        }
        let covered = partial.iter().map(|(theirs, covered)| &(&rest & *covered) & *theirs);
        let uncovered = &rest - &Traffic::union_of(covered);
        Some(hosts - &uncovered.hosts()).filter(|on| !on.is_empty())
    }
}

/// Within a rule's `own` traffic, what two rules match is what the others match.
fn of_others(overlap: &Overlap, own: bool) -> &Traffic {
    if own { &overlap.twice } else { &overlap.once }
}
