//! Traffic seen through only some of its fields, and the values that those have in it.

use rustc_hash::{FxHashMap, FxHashSet};

use super::diagram::Variable;
use super::field::{HOSTS, LOAD, UNNAMED, groups};
use super::translated::dialled_fields;
use super::{Direction, Family, Field, Span, Traffic, largest};

/// The bytes of one packet of some traffic, as far as they matter there.
pub struct Sample(Vec<(Variable, u8)>);

impl Sample {
    /// `None` if no byte of `field` matters. Those that do not are 0.
    pub fn value(&self, field: Field) -> Option<u128> {
        let bytes = self.0.iter().filter_map(|&(variable, byte)| {
            Some(
                u128::from(byte)
                    << (8 * (usize::from(field.len) - 1 - field.position(variable)?)),
            )
        });
        bytes.reduce(|all, byte| all | byte)
    }
}

impl Traffic {
    /// The packets that are here if their sender is slow enough.
    pub fn ignoring_limits(&self) -> Self {
        self.for_any_from(LOAD)
    }

    /// The packets here that would not be here if their sender were slower than any limit.
    pub fn beyond_limits(&self) -> Self {
        match self.tests(&Field::LOADS) {
            true => self - &self.within_limits().for_any(&Field::LOADS),
            false => Self::NOTHING,
        }
    }

    /// The packets that may be here, judging by the named fields alone.
    pub fn possibly(&self) -> Self {
        self.for_any_from(UNNAMED)
    }

    /// The same for those that are also in `other`.
    pub fn possibly_among(&self, other: &Self) -> Self {
        self.for_any_among(other, UNNAMED)
    }

    /// The same for those whose destination has not been rewritten.
    pub fn possibly_without_dnat(&self) -> Self {
        self.possibly_among(&!&Self::after_dnat())
    }

    /// The published packets here, as inbound ones with the address and port that the client dialled.
    pub fn as_dialled(&self) -> Self {
        let rewritten = [Field::DIRECTION, Field::STATUS, Field::OUT_INTERFACE];
        &(self & &Self::going(Direction::Published)).moved(dialled_fields(), &rewritten)
            & &Self::going(Direction::Inbound)
    }

    /// The packets that may be here on some interface.
    pub fn for_any_interface(&self) -> Self {
        self.for_any(&[Field::IN_INTERFACE, Field::OUT_INTERFACE])
    }

    /// The packets that may be here with some value of `fields`.
    pub fn for_any(&self, fields: &[Field]) -> Self {
        let is_kept = |variable| fields.iter().all(|field| field.position(variable).is_none());
        self.renamed(
            groups(fields),
            &|variable| is_kept(variable).then_some(variable),
            &mut FxHashMap::default(),
        )
    }

    /// What is left to test once `fields` are known to be as in `facts`.
    pub fn given(&self, facts: &Self, fields: &[Field]) -> Self {
        if self.tests(fields) { (self & facts).for_any(fields) } else { self.clone() }
    }

    /// The same tests, with the first field of each pair read from the second.
    pub fn read_from(&self, pairs: &[(Field, Field)]) -> Self {
        let rename = |variable| {
            let moved =
                |(from, to): &(Field, Field)| Some(to.first + from.position(variable)? as Variable);
            pairs.iter().find_map(moved).or(Some(variable))
        };
        self.renamed(groups(pairs.iter().map(|(from, _)| from)), &rename, &mut FxHashMap::default())
    }

    /// Whether any of `fields` matters here.
    pub fn tests(&self, fields: &[Field]) -> bool {
        let (mut left, mut seen) = (vec![self], FxHashSet::default());
        let groups = groups(fields);
        while let Some(traffic) = left.pop() {
            let variable = traffic.variable();
            if fields.iter().any(|field| field.position(variable).is_some()) {
                return true;
            } else if traffic.groups() & groups != 0 && seen.insert(traffic) {
                left.extend(traffic.edges(variable).into_iter().flatten().map(|(_, then)| then));
            }
        }
        false
    }

    /// The packets that may be here, judging by `fields` alone.
    pub fn in_fields(&self, fields: &[Field]) -> Self {
        let is_kept = |variable| fields.iter().any(|field| field.position(variable).is_some());
        self.renamed(
            u64::MAX,
            &|variable| is_kept(variable).then_some(variable),
            &mut FxHashMap::default(),
        )
    }

    /// The hosts that some packet here meets.
    pub fn hosts(&self) -> Self {
        self.renamed(
            u64::MAX,
            &|variable| (variable >= HOSTS).then_some(variable),
            &mut FxHashMap::default(),
        )
    }

    /// The packets that are here for some host.
    pub fn packets(&self) -> Self {
        self.for_any_from(HOSTS)
    }

    /// The lowest packet here.
    pub fn sample(&self) -> Sample {
        let (mut bytes, mut rest) = (Vec::new(), self);
        while let Some(edges) = rest.edges(rest.variable())
            && let Some(at) = edges.iter().position(|(_, then)| !then.is_empty())
        {
            bytes.push((rest.variable(), at.checked_sub(1).map_or(0, |it| edges[it].0 + 1)));
            rest = &edges[at].1;
        }
        Sample(bytes)
    }

    /// The packets that may be here, judging by their direction, protocol and ports alone.
    pub fn by_service(&self) -> Self {
        self.for_any_from(Field::IN_INTERFACE.first)
    }

    /// The packets that may be here if someone else sent them.
    pub fn for_any_sender(&self) -> Self {
        self.for_any_from(Field::from(Family::V6).first)
    }

    /// The packets that are here whatever their unnamed fields hold.
    pub fn surely(&self) -> Self {
        !&(!self).possibly()
    }

    /// Groups the values of `field` by what remains to be tested. No earlier field may matter.
    pub fn split(&self, field: Field) -> Vec<(Vec<Span>, Traffic)> {
        let mut pieces = Vec::new();
        self.pieces(field.first, field.end(), 0, &mut pieces);
        let mut groups: FxHashMap<Traffic, Vec<Span>> = FxHashMap::default();
        for (span, rest) in pieces {
            groups.entry(rest).or_default().push(span);
        }
        let mut groups: Vec<_> =
            groups.into_iter().map(|(rest, spans)| (Span::merged(spans), rest)).collect();
        groups.sort_by_key(|(spans, _)| spans.first().copied());
        groups
    }

    fn pieces(
        &self,
        variable: Variable,
        end: Variable,
        base: u128,
        out: &mut Vec<(Span, Traffic)>,
    ) {
        // A mask on only the low bits of an address has more spans than anyone could list.
        const ENOUGH: usize = 4_000_000;
        let width = (end - variable) as usize;
        if self.is_empty() || out.len() > ENOUGH {
            return;
        }
        if self.variable() >= end {
            return out.push((Span::new(base, base + largest(width)), self.clone()));
        }
        let (shift, whole) = (8 * (width - 1), [(255, self.clone())]);
        let mut first = 0u128;
        for (last, then) in self.edges(variable).unwrap_or(&whole) {
            let last = u128::from(*last);
            if then.variable() < end {
                (first..=last)
                    .for_each(|value| then.pieces(variable + 1, end, base + (value << shift), out));
            } else if !then.is_empty() {
                let span =
                    Span::new(base + (first << shift), base + (last << shift) + largest(width - 1));
                out.push((span, then.clone()));
            }
            first = last + 1;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn splitting_gives_back_the_spans_that_went_in() {
        let mut rng = fastrand::Rng::with_seed(4);
        for family in Family::ALL.repeat(100) {
            let top = largest(family.address_bytes());
            let spans = (0..rng.usize(1..6)).map(|_| {
                let first = if rng.u8(..8) == 0 { 0 } else { rng.u128(..=top) };
                Span::new(first, first.saturating_add(rng.u128(..=top) >> rng.u32(..128)).min(top))
            });
            let spans = Span::merged(spans.collect());
            let field = Field::from(family);
            assert_eq!(field.within(&spans).split(field), [(spans, Traffic::EVERYTHING)]);
        }
    }
}
