//! A source's guards: what must happen to every connection that they match, on all of their hosts.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::Arc;

use super::chain::{Chain, Decider, Link, pinned};
use super::ends::{at, member};
use super::entries::Entry;
use super::{Fleet, nat};
use crate::input::Problem;
use crate::policy::{Action, Pin, Rule};
use crate::render::InWords;
use crate::render::prose::{self, Heading};
use crate::ruleset::openings;
use crate::source::{Scoped, Setting};
use crate::traffic::{Direction, Family, Field, Protocol, Span, Traffic};

/// Senders from the ranges for documentation, which make the plainest examples.
const STRANGERS: [IpAddr; 2] = [
    IpAddr::V4(Ipv4Addr::new(203, 0, 113, 1)),
    IpAddr::V6(Ipv6Addr::new(0x2001, 0xdb8, 0xffff, 0, 0, 0, 0, 1)),
];

impl<'s> Fleet<'s> {
    /// An error for each guard that is broken. Pins and the baseline do not count, as in tests.
    pub(super) fn broken_guards(&self, rules: &[Entry<'s>]) -> Vec<Problem> {
        let (chain, guards) = (Chain::of_source(self, rules), self.entries(&self.source.guards));
        let by_guard = guards.chunk_by(|a, b| std::ptr::eq(a.rule, b.rule));
        let exposed = exposed(&chain, rules, &self.own(Field::to));
        let first_breach = |guard: &Entry<'_>| {
            let guarded = &guarded(guard) & &guard.hosts;
            let exposed = exposed.iter().map(|(link, traffic)| (*link, traffic & &guarded));
            let mut fates =
                chain.fates(guarded.clone()).chain(exposed.filter(|it| !it.1.is_empty()));
            let (link, part) = fates.find(|(link, _)| !guard.rule.action.is_met_by(link.action))?;
            Some(self.breach(guard, link, &part))
        };
        by_guard.filter_map(|entries| entries.iter().find_map(first_breach)).collect()
    }

    /// A warning for each guard that expects a refusal of what a pin lets in.
    pub(super) fn overridden_guards(&self, pins: &[Pin]) -> Vec<Problem> {
        let (pinned, guards) = (pinned(pins), self.entries(&self.source.guards));
        let refusing = guards.iter().filter(|guard| guard.rule.action != Action::Allow);
        let warnings = refusing.filter_map(|guard| {
            let (pin, traffic) = pinned.iter().find(|(_, it)| it.overlaps(&guarded(guard)))?;
            let (name, open) = (&guard.rule.name, (traffic & &guard.traffic).in_words());
            let message = format!("guard `{name}` is overridden: pin `{pin}` lets in {open}");
            Some(self.source.problem(&guard.rule.place, message).hint(PIN_HINT))
        });
        warnings.collect()
    }

    /// A warning for each guard that goes, changes or covers less in `new`, as it may by a set or a
    /// label. That need change no host, but it frees the next commit.
    pub(super) fn weakened_guards(&self, new: &Fleet<'_>) -> Vec<Problem> {
        let stated = |Scoped { hosts, item }: &Scoped<Arc<Rule>>| {
            (hosts.clone(), item.action, item.matches.clone(), item.except.clone())
        };
        let kept = Vec::from_iter(new.source.guards.iter().map(stated));
        let warnings = self.source.guards.iter().filter_map(|guard| {
            let about = format!("guard `{}`, at {},", guard.item.name, guard.item.place);
            let own = stated(guard);
            let Some(twin) = kept.iter().position(|it| *it == own) else {
                return Some(format!("{about} is removed or changed"));
            };
            let lost = &self.covered_by(guard) - &new.covered_by(&new.source.guards[twin]);
            (!lost.is_empty()).then(|| {
                let (hosts, words) =
                    (self.population.whom(&lost.hosts()), lost.packets().in_words());
                format!("{about} covers less on {}: it no longer guards {words}", hosts.description)
            })
        });
        warnings.map(Problem::new).collect()
    }

    /// The connections that `guard` is about, on each of its hosts.
    fn covered_by(&self, guard: &'s Scoped<Arc<Rule>>) -> Traffic {
        let entries = self.entries(std::slice::from_ref(guard));
        Traffic::union_of(entries.iter().map(|it| &(&it.traffic & &openings()) & &it.hosts))
    }

    fn breach(&self, guard: &Entry<'_>, link: &Link<'_>, part: &Traffic) -> Problem {
        let (host, _) = self.population.first(&part.hosts());
        let stated_at = match link.by {
            Decider::Default(direction) => self.source.defaults().find(|it| {
                (it.item.direction, it.item.setting) == (direction, Setting::Action(link.action))
                    && self.population.select(&it.hosts).overlaps(&host)
            }),
            _ => None,
        };
        let stated_at = stated_at.map_or(String::new(), |it| format!(" at {}", it.item.place));
        let verb = match link.action {
            Action::Allow => "allows",
            Action::Deny => "denies",
            Action::Reject => "rejects",
        };
        let on_host = Some(self.population.on_one_of(&host)).filter(|it| !it.is_empty());
        let message = format!(
            "guard `{}` is broken{}: {}{stated_at} {verb} {}",
            guard.rule.name,
            on_host.unwrap_or(" (on a host with no labels)".into()),
            link.by,
            one_packet(&(part & &host).packets())
        );
        self.source.problem(&guard.rule.place, message)
    }
}

/// What each entry of `nat` lets through to its target, as if that had been dialled. A target
/// among a host's `own` addresses gets it as inbound traffic, unless a deny rule stops that.
fn exposed<'c, 's>(
    chain: &'c Chain<'s>,
    entries: &[Entry<'s>],
    own: &Traffic,
) -> Vec<(&'c Link<'s>, Traffic)> {
    let with_own = |arriving: Traffic| {
        let local =
            &(&arriving & own).for_any(&[Field::DIRECTION]) & &Traffic::going(Direction::Inbound);
        let is_spared = |link: &Link<'_>| {
            link.action == Action::Allow || matches!(link.by, Decider::Default(_))
        };
        let spared = chain.fates(local).filter(|(link, _)| is_spared(link)).map(|(_, part)| part);
        Traffic::union_of(spared.chain([&arriving - own]))
    };
    let each = entries.iter().filter(|it| !it.translations.diverted.is_empty()).flat_map(|entry| {
        let dialled = &(&entry.translations.diverted.for_any_nat() & &openings()) & &entry.hosts;
        let passing = chain.fates(dialled).filter(|(link, _)| link.action == Action::Allow);
        passing.map(|(link, part)| (link, with_own(nat::as_arriving(entry, &part))))
    });
    each.collect()
}

pub const PIN_HINT: &str = "a pin holds whatever the source says; narrow it in `reconcile.protect`, and check with `--config`";

/// The connections that `guard` is about: those of other machines, within any limit.
fn guarded(guard: &Entry<'_>) -> Traffic {
    let own = [(Family::V4, Span::prefix(Family::V4, 127 << 24, 8)), (Family::V6, Span::one(1u8))];
    (&(&guard.traffic & &openings()) - &at(Field::from, own)).without_loopback().within_limits()
}

/// One packet of `traffic`, with its port and its sender, and only what else matters. A published
/// one is given as it was dialled.
fn one_packet(traffic: &Traffic) -> String {
    let is_published = !traffic.overlaps(&!&Traffic::after_dnat());
    let mut rest =
        if is_published { traffic.as_dialled() } else { traffic - &Traffic::after_dnat() };
    let strangers = STRANGERS.map(|stranger| at(Field::from, [member(&stranger)]));
    let ordinary = [Field::PROTOCOL.is(Protocol::TCP.0), Field::PROTOCOL.is(Protocol::UDP.0)];
    for plain in ordinary.into_iter().chain([!&Field::PORT.is(0u8)]).chain(strangers) {
        rest = Some(&rest & &plain).filter(|it| !it.is_empty()).unwrap_or(rest);
    }
    let (sample, remote) = (rest.sample(), Traffic::EVERYTHING.without_loopback());
    let value = |field| sample.value(field).unwrap_or(0);
    let family = Family::numbered(value(Field::FAMILY)).unwrap_or(Family::V4);
    let interfaces = [Field::IN_INTERFACE, Field::OUT_INTERFACE];
    let needs_interface = &rest.for_any(&interfaces) & &remote != rest;
    let has_ports = Protocol(value(Field::PROTOCOL) as u8).has_ports();
    let always =
        [Field::DIRECTION, Field::STATE, Field::FAMILY, Field::PROTOCOL, Field::from(family)];
    let optional = [Field::SOURCE_PORT, Field::to(family)].into_iter();
    let optional = optional.filter(|field| sample.value(*field).is_some());
    let fields = always.into_iter().chain(has_ports.then_some(Field::PORT)).chain(optional);
    let packet = Traffic::all_of(fields.map(|field| field.is(value(field))));
    let packet =
        if needs_interface { &packet & &(&rest & &packet).in_fields(&interfaces) } else { packet };
    let circumstances = (&rest & &packet).in_fields(&Field::CIRCUMSTANCES);
    prose::headed(
        &(&packet & &circumstances),
        if is_published {
            Heading::Direction(Direction::Published)
        } else {
            Heading::OwnDirections
        },
    )
}
