//! An entry of `nat` as kernel rules.
//!
//! The entry's match jumps to a chain of its own, which has its exceptions and the translation. For
//! `dnat` and `redirect` that chain first asks the inbound deny rules, which would otherwise never
//! see the connection as it was dialled. Allow rules then admit what has been translated.

use super::cases::{Case, View, cases};
use super::condition::{self, Key};
use super::names::{HAIRPIN_SLOT, NAT_PREFIX, nat_chain, plain_chain, rule_chain, slug};
use super::{Draft, LOOPBACK, rule};
use crate::policy::{Action, Match, NatAction, NatKind, Rule, Service, Translation};
use crate::render::InWords;
use crate::ruleset::{Expr, Hash, Nat, Role, Source, Verdict, bytes};
use crate::traffic::{Direction, Family, Span};

/// The conditions of one kernel rule, and what it then does.
type Step = (Vec<Expr>, Vec<Expr>);

const RETURN: Expr = Expr::Verdict(Verdict::Return);

/// Its chains are named after its content, so that two versions can be live together.
pub fn compile(rule: &Rule, action: &NatAction) -> Draft {
    let unnamed = Entry { rule, action, chain: String::new() }.draft();
    let content = Hash::<5>::of([unnamed.version()]);
    let chain = format!("{NAT_PREFIX}{}_{content}", slug(rule.name.as_str()));
    Entry { rule, action, chain }.draft()
}

struct Entry<'a> {
    rule: &'a Rule,
    action: &'a NatAction,
    chain: String,
}

impl Entry<'_> {
    fn draft(&self) -> Draft {
        let Self { rule, action, .. } = *self;
        let mut draft =
            Draft::new(Role::Nat, rule.name.to_string(), Action::Allow, rule.in_words());
        self.fill(&mut draft, &self.chain, self.steps());
        self.enter(&mut draft, &rule.matches, &self.chain);
        if action.kind.rewrites_destination() {
            self.admit(&mut draft, &rule.matches);
        }
        if action.hairpin.is_some() {
            self.hairpin(&mut draft);
        }
        draft
    }

    /// The rules of its own chain.
    fn steps(&self) -> Vec<Step> {
        let exceptions = self.rule.except.iter().flat_map(|exception| self.conditions(exception));
        let mut steps = Vec::from_iter(exceptions.map(|exprs| (exprs, vec![RETURN])));
        if self.action.kind.rewrites_destination() {
            let denies = rule_chain(Direction::Inbound, Action::Deny).name;
            steps.push((condition::is_local(Source::TO_TYPE), vec![Expr::jump(&denies)]));
        }
        if self.rule.log {
            let (limit, log) = rule::logging(self.rule.name.as_str());
            steps.push((limit, vec![log]));
        }
        steps.extend(self.action.translations().into_iter().flat_map(|it| self.translating(it)));
        steps
    }

    /// `nft` reads a new port back only behind a test for a protocol.
    fn translating(&self, translation: Translation) -> Vec<Step> {
        let Some(ports) = translation.ports else {
            return vec![(Vec::new(), Nat::statement(translation))];
        };
        let mut services = Vec::from_iter(&self.rule.matches.services);
        services.dedup_by_key(|service| service.protocol);
        let each = services.into_iter().flat_map(|Service { protocol, ports: dialled, .. }| {
            let is_it = condition::equals(Source::PROTOCOL, &[protocol.0]);
            let shifted = dialled.first().filter(|_| translation.kind.rewrites_destination());
            let Some(dialled) = shifted.filter(|_| !ports.is_single()) else {
                return vec![(is_it, Nat::statement(translation))];
            };
            // Given a range, the kernel would send every port to any port of it.
            let one = |(from, to): (u128, u128)| {
                let test = condition::equals(Source::PORT, &bytes(from, 2));
                let to = Translation { ports: Some(Span::one(to)), ..translation };
                ([is_it.clone(), test].concat(), Nat::statement(to))
            };
            (dialled.first..=dialled.last).zip(ports.first..=ports.last).map(one).collect()
        });
        each.collect()
    }

    fn fill(&self, draft: &mut Draft, chain: &str, steps: Vec<Step>) {
        for (slot, (exprs, then)) in (0..).zip(steps) {
            draft.add(plain_chain(chain.into()), slot, exprs, then, self.rule.name.as_str());
        }
    }

    /// Sends `matches` from the base chain to `chain`.
    fn enter(&self, draft: &mut Draft, matches: &Match, chain: &str) {
        let kind = self.action.kind;
        let remote = match kind.rewrites_destination() {
            true => Vec::new(),
            false => condition::differs(Source::OUT_INTERFACE, &LOOPBACK),
        };
        for exprs in self.conditions(matches) {
            let exprs = [exprs, remote.clone(), condition::until(self.rule.expires)].concat();
            draft.add(nat_chain(kind), 0, exprs, [Expr::jump(chain)], self.rule.name.as_str());
        }
    }

    /// Accepts the connections of `matches` that have been sent to the target. That may be one of
    /// this host's own addresses, which only the host knows.
    fn admit(&self, draft: &mut Draft, matches: &Match) {
        let published = (self.action.kind == NatKind::Dnat).then_some(Direction::Published);
        for exprs in self.translated(matches) {
            for direction in published.into_iter().chain([Direction::Inbound]) {
                let (chain, name) = (rule_chain(direction, Action::Allow), self.rule.name.as_str());
                draft.add(chain, 0, exprs.clone(), [Expr::ACCEPT], name);
            }
        }
    }

    /// Serves the clients beside the target, whatever `from` and `interface` say.
    fn hairpin(&self, draft: &mut Draft) {
        let (stated, name) = (&self.rule.matches, self.rule.name.as_str());
        let from = self.action.hairpin.clone();
        let matches = Match { from: from.clone(), interfaces: Vec::new(), ..stated.clone() };
        if !stated.interfaces.is_empty() && stated.to.is_none() {
            // What they dial on their own network is a service of this host, such as its own site.
            let (chain, near) =
                (format!("{}_hairpin", self.chain), Match { to: from, ..Match::default() });
            let near = cases(&near, Direction::Inbound, View::Request).into_iter();
            let steps = near.map(|case| (case.exprs, vec![RETURN]));
            self.fill(
                draft,
                &chain,
                steps.chain([(Vec::new(), vec![Expr::jump(&self.chain)])]).collect(),
            );
            self.enter(draft, &matches, &chain);
        } else if !stated.interfaces.is_empty() || stated.from.is_some() {
            self.enter(draft, &matches, &self.chain);
        }
        if !stated.interfaces.is_empty() || stated.from.is_some() {
            self.admit(draft, &matches);
        }
        let masquerade = Translation::new(NatKind::Masquerade, None, None);
        for exprs in self.translated(&Match { ipsec: None, ..matches }) {
            let chain = nat_chain(masquerade.kind);
            draft.add(chain, HAIRPIN_SLOT, exprs, Nat::statement(masquerade), name);
        }
    }

    /// The conditions of each kernel rule for `matches`, where its translation happens.
    fn conditions(&self, matches: &Match) -> Vec<Vec<Expr>> {
        let kind = self.action.kind;
        // Behind routing, IPsec is about how a packet leaves.
        let leaving = matches.ipsec.filter(|_| !kind.rewrites_destination());
        let arriving = Match { ipsec: matches.ipsec.xor(leaving), ..matches.clone() };
        let leaving = leaving.map(|is_set| condition::ipsec(true, is_set)).unwrap_or_default();
        let cases = cases(&arriving, Direction::Forward, View::Request);
        let each = shares(kind, &matches.directions).into_iter().flat_map(|share| {
            Vec::from_iter(cases.iter().map(|case| [&case.exprs[..], &share, &leaving].concat()))
        });
        each.collect()
    }

    /// The conditions of each kernel rule for the connections of `matches` after their DNAT.
    fn translated(&self, matches: &Match) -> Vec<Vec<Expr>> {
        let to = |translation: Translation| {
            let matches =
                Match { family: translation.family().or(matches.family), ..matches.clone() };
            let address = translation.address.map(Family::split).map(|(family, number)| {
                let (_, to) = View::Request.addresses(family);
                condition::equals(to, &bytes(number, family.address_bytes()))
            });
            let port = condition::among(Source::PORT, Key::PORT, translation.ports.as_slice());
            let end = [address.unwrap_or_default(), condition::until(self.rule.expires)].concat();
            let whole = move |case: Case| {
                [condition::after_dnat(), case.with_protocol_test(&port), end.clone()].concat()
            };
            cases(&matches, Direction::Published, View::Request).into_iter().map(whole)
        };
        self.action.translations().into_iter().flat_map(to).collect()
    }
}

/// The tests that between them pick the packets of `directions` from those that NAT of `kind` gets.
pub(super) fn shares(kind: NatKind, directions: &[Direction]) -> Vec<Vec<Expr>> {
    let has = |direction| directions.contains(&direction);
    if kind.directions().iter().copied().all(has) {
        return vec![Vec::new()];
    }
    let shares = match kind.rewrites_destination() {
        true => [
            has(Direction::Inbound).then(|| condition::is_local(Source::TO_TYPE)),
            has(Direction::Forward).then(|| condition::is_remote(Source::TO_TYPE)),
        ],
        false => {
            let forwarded = match (has(Direction::Forward), has(Direction::Published)) {
                (true, true) => Some(Vec::new()),
                (true, false) => Some(condition::without_dnat()),
                (false, true) => Some(condition::after_dnat()),
                (false, false) => None,
            };
            [
                has(Direction::Outbound).then(|| condition::has_arrived(false)),
                forwarded.map(|status| [condition::has_arrived(true), status].concat()),
            ]
        }
    };
    shares.into_iter().flatten().collect()
}
