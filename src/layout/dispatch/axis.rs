//! The fields that rules are dispatched by, and which of their values a rule can match.

use crate::ruleset::condition::{self, Key};
use crate::ruleset::{Comparison, Digest, Expr, Rule, SetRef, Source, number};
use crate::traffic::{Family, Span, largest};

/// The numbers are hashed into the names of chains.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Axis {
    Port = 0,
    DialledPort = 1,
    From = 2,
    To = 3,
    DialledTo = 4,
    SourcePort = 5,
}

/// Some ports of one protocol, or some addresses of one family.
#[derive(Clone, Copy)]
pub struct Cell {
    axis: Axis,
    /// The number of the protocol or the family.
    pub kind: u8,
    pub span: Span,
}

impl Axis {
    /// Rules that one of these does not tell apart are dispatched by the next.
    pub const ALL: [Self; 6] =
        [Self::Port, Self::DialledPort, Self::From, Self::To, Self::DialledTo, Self::SourcePort];

    /// A cell with all that one of our rules can match, unless it takes any protocol or family.
    pub fn cell_of(self, rule: &Rule) -> Option<Cell> {
        let kind = tested(rule, self.kind_source()).filter(|kinds| kinds.is_single())?.first as u8;
        let whole = self.whole(kind);
        Some(whole.with(tested(rule, self.field(kind).0).unwrap_or(whole.span)))
    }

    pub fn whole(self, kind: u8) -> Cell {
        Cell { axis: self, kind, span: self.field(kind).1.all() }
    }

    fn kind_source(self) -> Source {
        match self {
            Self::Port | Self::DialledPort | Self::SourcePort => Source::PROTOCOL,
            Self::From | Self::To | Self::DialledTo => Source::FAMILY,
        }
    }

    fn field(self, kind: u8) -> (Source, Key) {
        let address = |v4, v6| match Family::numbered(kind) {
            Some(Family::V4) => (v4, Key::address(Family::V4)),
            _ => (v6, Key::address(Family::V6)),
        };
        match self {
            Self::Port => (Source::PORT, Key::PORT),
            Self::DialledPort => (Source::DIALLED_PORT, Key::PORT),
            Self::SourcePort => (Source::SOURCE_PORT, Key::PORT),
            Self::From => address(Source::FROM_V4, Source::FROM_V6),
            Self::To => address(Source::TO_V4, Source::TO_V6),
            Self::DialledTo => address(Source::DIALLED_TO_V4, Source::DIALLED_TO_V6),
        }
    }
}

impl Cell {
    pub fn with(self, span: Span) -> Self {
        Self { span, ..self }
    }

    /// A whole cell does not load its field, which a later fragment or an ICMP packet lacks.
    pub fn tests(self) -> Vec<Expr> {
        let (source, key) = self.axis.field(self.kind);
        let spans = Vec::from_iter((self.span != key.all()).then_some(self.span));
        let kind = condition::equals(self.axis.kind_source(), &[self.kind]);
        [kind, condition::among(source, key, &spans)].concat()
    }

    /// Stands for this cell among the rules that `context` stands for.
    pub fn key(self, context: Digest) -> Digest {
        let [first, last] = [self.span.first, self.span.last].map(u128::to_be_bytes);
        Digest::of([&context.0[..], &[self.axis as u8, self.kind], &first, &last])
    }
}

/// The lowest and the highest value of `source` that `rule` lets by, from a test that
/// [`condition::among`] has made. The members of a named set can change, so it tells nothing.
fn tested(rule: &Rule, source: Source) -> Option<Span> {
    use Comparison::{AtLeast, AtMost, Equal};
    let is_load = |expr: &Expr| matches!(expr, Expr::Load { source: it, .. } if *it == source);
    match &rule.exprs()[rule.exprs().iter().position(is_load)? + 1..] {
        [Expr::Compare { op: Equal, value, .. }, ..] => Some(Span::one(number(value))),
        [Expr::Mask { mask, .. }, Expr::Compare { op: Equal, value, .. }, ..] => {
            Some(Span::new(number(value), number(value) | (largest(mask.len()) ^ number(mask))))
        }
        [
            Expr::Compare { op: AtLeast, value: first, .. },
            Expr::Compare { op: AtMost, value: last, .. },
            ..,
        ] => Some(Span::new(number(first), number(last))),
        [Expr::Lookup { set: SetRef::Inline(set), negated: false, .. }, ..] => {
            Some(Span::new(set.elements.first()?.span()?.first, set.elements.last()?.span()?.last))
        }
        _ => None,
    }
}
