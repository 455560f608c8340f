//! The rule evaluator: runs one rule's expressions on all packets at once, register by register.

mod load;

pub use load::{shared_bytes, shared_field};

use super::xt::{self, Target};
use super::{Evaluator, Step};
use crate::policy::Action;
use crate::ruleset::wire::{self, Attrs, abi};
use crate::ruleset::{
    Comparison, Element, Expr, Register, Rule, Set, SetRef, VERDICT_REGISTER, Verdict, number,
};
use crate::traffic::{Byte, Family, Field, Span, Traffic, largest};

/// Expressions that never end a rule early and never decide a packet's fate.
const HARMLESS: &[&str] = &["log", "last", "notrack", "dup", "meta", "ct", "flow_offload"];
/// Expressions that may end a rule early or change a register, but never decide a packet's fate.
#[rustfmt::skip]
const TESTS: &[&str] = &[
    "bitwise", "byteorder", "connlimit", "exthdr", "hash", "immediate", "inner", "match", "numgen",
    "osf", "quota", "rt", "socket", "tproxy", "tunnel", "xfrm",
];

pub struct Machine<'a, 't> {
    evaluator: &'a Evaluator<'t>,
    rule: &'a Rule,
    /// Which expression is running.
    position: usize,
    /// What has been written, and at which address. Later writes cover earlier ones.
    registers: Vec<(usize, Vec<Byte>)>,
    /// The last expression that may have overwritten registers.
    clobbered_at: usize,
    family: Option<Family>,
    /// Comparisons that are not yet part of `matching`. They are collected first, because a diagram
    /// is quickest to build from its last field up.
    comparisons: Vec<(Vec<Byte>, Span)>,
    /// The packets that have got this far in the rule.
    pub matching: Traffic,
    /// Disjoint parts of the traffic, and what the rule does with each.
    pub branches: Vec<(Traffic, Step)>,
}

impl<'a, 't> Machine<'a, 't> {
    pub fn run(evaluator: &'a Evaluator<'t>, rule: &'a Rule) -> Self {
        let stand_in = rule.unit().and_then(|unit| evaluator.cache.stand_ins.get(&unit.name));
        let mut machine = Self {
            evaluator,
            rule,
            position: 0,
            registers: Vec::new(),
            comparisons: Vec::new(),
            clobbered_at: 0,
            family: evaluator.family(),
            matching: stand_in.cloned().unwrap_or(Traffic::EVERYTHING),
            branches: Vec::new(),
        };
        let (timing, end) = rule.test_of_time().unzip();
        if let Some(end) = end.filter(|_| !evaluator.cache.is_of_the_moment) {
            machine.require(&Traffic::until(end));
        }
        let timing = timing.unwrap_or_default();
        for (position, expr) in rule.exprs().iter().enumerate().filter(|it| !timing.contains(&it.0))
        {
            machine.position = position;
            if let Some(step) = machine.execute(expr) {
                machine.apply_comparisons();
                machine.branches.push((machine.matching.clone(), step));
                break;
            }
        }
        machine.apply_comparisons();
        machine
    }

    /// Takes the comparisons so far into `matching`.
    fn apply_comparisons(&mut self) {
        self.comparisons.sort_unstable();
        while let Some((bytes, span)) = self.comparisons.pop() {
            self.matching = self.matching.with_reading(&bytes, &[span]);
        }
    }

    /// Gives the step that the rule takes, if `expr` ends it.
    fn execute(&mut self, expr: &Expr) -> Option<Step> {
        let is_for_import = self.evaluator.cache.is_for_import;
        match expr {
            Expr::Load { source, into } => {
                let bytes = self.load(*source);
                self.write(*into, bytes);
            }
            Expr::Mask { from, into, mask, xor } => {
                let bytes =
                    self.read(*from, mask.len()).into_iter().zip(mask.iter().zip(xor.iter()));
                self.write(
                    *into,
                    bytes.map(|(byte, (mask, xor))| byte.masked(*mask, *xor)).collect(),
                );
            }
            Expr::Compare { register, op, value } => self.compare(*register, *op, value),
            Expr::Range { register, negated, first, last } => {
                let (bytes, span) =
                    (self.read(*register, first.len()), Span::new(number(first), number(last)));
                let inside = self
                    .reading(&bytes, &Vec::from_iter((span.first <= span.last).then_some(span)));
                self.require(&if *negated { !&inside } else { inside });
            }
            Expr::Lookup { register, set, negated, into } => {
                return self.lookup(*register, set, *negated, *into);
            }
            Expr::Limit(_) => self.limit(expr, false),
            _ if expr.cap().is_some() && self.rule.is_compiled_here() => self.limit(expr, false),
            Expr::Other { attrs, .. }
                if expr.loads_ipsec_route() && (self.rule.is_compiled_here() || is_for_import) =>
            {
                let into = Attrs(attrs).u32(abi::rt::INTO).unwrap_or_default();
                self.write(into, Field::OUT_IPSEC.bytes().collect());
            }
            Expr::Other { name, attrs } if name == "byteorder" && is_for_import => {
                self.swap_bytes(Attrs(attrs))
            }
            _ if expr.helper().is_some() => {}
            Expr::SetUpdate(update) => match &update.exprs[..] {
                [limit] if limit.limits() && !update.negated => self.limit(limit, true),
                _ => self.require(&self.undecided(0)),
            },
            Expr::Object { kind: abi::COUNTER_OBJECT, .. }
            | Expr::Counter { .. }
            | Expr::Log { .. } => {}
            Expr::Object { kind: abi::SYNPROXY_OBJECT, .. } => self.do_anything(),
            Expr::Object { .. } => self.require(&self.undecided(0)),
            Expr::ObjectMap { set, .. } => {
                let kind = self
                    .evaluator
                    .set(set)
                    .and_then(|set| Attrs(&set.attrs).u32(abi::set::OBJECT_TYPE));
                if kind == Some(abi::SYNPROXY_OBJECT) {
                    self.do_anything()
                } else {
                    self.require(&self.undecided(0))
                }
            }
            Expr::Reject { .. } => return Some(Step::Decide(Action::Reject)),
            Expr::Verdict(verdict) => return Some(verdict.into()),
            Expr::Nat(nat) => {
                self.require(&nat.family.map_or(Traffic::EVERYTHING, Traffic::of_family));
                return Some(Step::Translate(nat.translation));
            }
            Expr::Other { name, attrs } => match expr.iptables_target() {
                Some(Target::Reject) => return Some(Step::Decide(Action::Reject)),
                Some(Target::Harmless | Target::StopsTracking) => {}
                Some(Target::Unknown) | None => self.other(name, attrs),
            },
        }
        None
    }

    fn other(&mut self, name: &str, attrs: &[u8]) {
        if let Some(matching) =
            (name == "match").then(|| xt::matching(attrs, self.family)).flatten()
        {
            return self.require(&matching);
        }
        if HARMLESS.contains(&name) {
            return;
        }
        match name {
            // Loading the operands of NAT cannot fail.
            "immediate" if self.rule.translation().is_some() => {}
            _ if TESTS.contains(&name) => self.require(&self.undecided(0)),
            _ => self.do_anything(),
        }
        self.registers.clear();
        self.clobbered_at = self.position;
    }

    /// Turns numbers from the host's byte order to the network's, or back.
    fn swap_bytes(&mut self, attrs: Attrs<'_>) {
        use abi::byteorder::{FROM, INTO, LEN, SIZE};
        let [from, into, len, size] = [FROM, INTO, LEN, SIZE].map(|it| attrs.u32(it).unwrap_or(1));
        let mut bytes = self.read(from, len as usize);
        if cfg!(target_endian = "little") {
            bytes.chunks_mut(size.max(1) as usize).for_each(<[Byte]>::reverse);
        }
        self.write(into, bytes);
    }

    /// For an expression that may accept or drop a packet, or rewrite it for the rules that follow.
    fn do_anything(&mut self) {
        self.apply_comparisons();
        let (decides, accepts) = (&self.matching & &self.undecided(0), self.undecided(1));
        self.branches.push((&decides & &accepts, Step::Decide(Action::Allow)));
        self.branches.push((&decides - &accepts, Step::Decide(Action::Deny)));
        self.matching = &self.matching - &decides;
    }

    fn compare(&mut self, register: Register, op: Comparison, value: &[u8]) {
        let (bytes, value) = (self.read(register, value.len()), number(value));
        if op == Comparison::Equal && Field::FAMILY.bytes().eq(bytes.iter().copied()) {
            self.family = Family::numbered(value);
        }
        let flags = [Field::IN_IPSEC, Field::OUT_IPSEC];
        if let Some(flag) = flags.iter().find(|it| it.bytes().eq(bytes.iter().copied()))
            && op == Comparison::Equal
        {
            return self.require(&flag.flag(value != 0));
        }
        let (span, negated) = match op {
            Comparison::Equal | Comparison::NotEqual => {
                (Span::one(value), op == Comparison::NotEqual)
            }
            Comparison::AtMost | Comparison::Greater => {
                (Span::new(0u8, value), op == Comparison::Greater)
            }
            Comparison::AtLeast | Comparison::Less => {
                (Span::new(value, largest(bytes.len())), op == Comparison::Less)
            }
        };
        if !negated && bytes.len() <= 16 {
            return self.comparisons.push((bytes, span));
        }
        let inside = self.reading(&bytes, &[span]);
        self.require(&if negated { !&inside } else { inside });
    }

    fn lookup(
        &mut self,
        register: Register,
        set: &SetRef,
        negated: bool,
        into: Option<Register>,
    ) -> Option<Step> {
        let Some(found) = self.evaluator.set(set) else {
            self.do_anything();
            return None;
        };
        let key = self.read(register, found.key_len as usize);
        let subject = found.subject();
        let is_steady = (self.evaluator.cache.is_of_the_moment || !found.is_volatile())
            && (subject.is_none() || self.rule.is_compiled_here());
        if into == Some(VERDICT_REGISTER) {
            self.verdict_map(found, is_steady.then_some(&key));
            return Some(Step::Continue);
        }
        let inside = match set {
            _ if !is_steady => self.undecided(0),
            SetRef::Named(_) if found.elements.iter().all(|element| element.span().is_some()) => {
                let resolved =
                    subject.map(|subject| self.evaluator.resolved(&subject, found, &key));
                &self.evaluator.members(found, key) | &resolved.unwrap_or_default()
            }
            _ => {
                self.among(found, &key, found.elements.iter()).unwrap_or_else(|| self.undecided(0))
            }
        };
        self.require(&if negated { !&inside } else { inside });
        if let Some(into) = into {
            self.write(into, self.unknown(64));
        }
        None
    }

    fn verdict_map(&mut self, map: &Set, key: Option<&Vec<Byte>>) {
        self.apply_comparisons();
        let mut groups: Vec<(&[u8], Verdict, Vec<&Element>)> = Vec::new();
        for element in map.elements.iter() {
            let data = Attrs(element.attrs()).get(abi::element::DATA).unwrap_or_default();
            match groups.iter_mut().find(|(known, ..)| *known == data) {
                Some((.., elements)) => elements.push(element),
                None => groups.extend(
                    wire::element_verdict(element).map(|verdict| (data, verdict, vec![element])),
                ),
            }
        }
        let chosen = |(.., elements): &(_, _, Vec<&Element>)| {
            self.among(map, key?, elements.iter().copied())
        };
        let all: Option<Vec<_>> = groups.iter().map(chosen).collect();
        for (index, (_, verdict, _)) in groups.into_iter().enumerate() {
            let chosen =
                all.as_ref().map_or_else(|| self.undecided(index), |all| all[index].clone());
            self.branches.push((&self.matching & &chosen, Step::from(&verdict)));
            self.matching = &self.matching - &chosen;
        }
    }

    /// A limit on what is accepted can be compared with another. Any other may hold or fail.
    fn limit(&mut self, limit: &Expr, per_source: bool) {
        let mut later = self.rule.exprs()[self.position + 1..]
            .iter()
            .filter(|expr| !matches!(expr, Expr::Counter { .. }));
        // One of our own caps may have a rate behind it.
        let is_cap = limit.cap().is_some();
        let next = if is_cap { later.next_back() } else { later.next() };
        let accepts = matches!(next, Some(Expr::Verdict(Verdict::Accept)));
        let within = match limit {
            Expr::Limit(rate) if rate.is_plain() => {
                Some(Traffic::below_limit(rate.count, rate.seconds, rate.burst, per_source))
            }
            _ if self.rule.is_compiled_here() => {
                limit.cap().map(|it| Traffic::below_cap(it, per_source))
            }
            _ => None,
        };
        self.require(&within.filter(|_| accepts).unwrap_or_else(|| self.undecided(0)));
    }

    fn write(&mut self, register: Register, mut bytes: Vec<Byte>) {
        bytes.resize(bytes.len().next_multiple_of(4), Byte::constant(0));
        self.registers.push((address(register), bytes));
    }

    fn read(&self, register: Register, len: usize) -> Vec<Byte> {
        let unknown = |at| {
            Field::unnamed((self.rule.fingerprint(), self.clobbered_at, "register", at))
                .bytes()
                .next()
        };
        let written = |at: usize| {
            let mut writes = self.registers.iter().rev();
            writes.find_map(|(start, bytes)| bytes.get(at.checked_sub(*start)?)).copied()
        };
        (address(register)..)
            .take(len.min(64))
            .filter_map(|at| written(at).or_else(|| unknown(at)))
            .collect()
    }

    fn reading(&self, bytes: &[Byte], spans: &[Span]) -> Traffic {
        if bytes.len() <= 16 { Traffic::reading(bytes, spans) } else { self.undecided(0) }
    }

    /// The packets whose `key` is that of one of `elements`, if each can be read.
    fn among<'e>(
        &self,
        set: &Set,
        key: &[Byte],
        elements: impl IntoIterator<Item = &'e Element>,
    ) -> Option<Traffic> {
        let elements = Vec::from_iter(elements);
        if let Some(spans) = elements.iter().map(|it| it.span()).collect::<Option<Vec<_>>>() {
            return Some(self.reading(key, &spans));
        }
        let joined = |element: &&Element| {
            let parts = set.joined_key(element).filter(|_| self.evaluator.cache.is_for_import)?;
            let each =
                parts.into_iter().map(|(at, span)| Some(self.reading(key.get(at)?, &[span])));
            each.collect::<Option<Vec<_>>>().map(Traffic::all_of)
        };
        elements.iter().map(joined).collect::<Option<Vec<_>>>().map(Traffic::union_of)
    }

    /// Bytes that only this expression sees, since another rule may change them.
    fn unknown(&self, len: usize) -> Vec<Byte> {
        (0..len)
            .flat_map(|index| {
                Field::unnamed((self.rule.fingerprint(), self.position, "byte", index)).bytes()
            })
            .collect()
    }

    fn undecided(&self, which: usize) -> Traffic {
        Traffic::undecided((self.rule.fingerprint(), self.position, which))
    }

    fn require(&mut self, condition: &Traffic) {
        self.matching = &self.matching & condition;
    }
}

/// Registers 1 to 4 are 16 bytes wide. From 8 on they name the same memory in steps of 4.
fn address(register: Register) -> usize {
    let register = register as usize;
    if register < 8 { 16 * register } else { 4 * (register - 4) }
}
