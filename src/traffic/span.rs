//! Inclusive ranges of ports, addresses and other numbers, and sorted lists of them.

use super::Family;

/// Every number from `first` to `last`, both included.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Span {
    pub first: u128,
    pub last: u128,
}

impl Span {
    pub fn new(first: impl Into<u128>, last: impl Into<u128>) -> Self {
        Self { first: first.into(), last: last.into() }
    }

    pub fn one(value: impl Into<u128>) -> Self {
        let value = value.into();
        Self::new(value, value)
    }

    /// Every value that fits in `bytes` bytes.
    pub fn all(bytes: usize) -> Self {
        Self::new(0u8, largest(bytes))
    }

    /// The values of an interface field for one whole name, or for all names that start so.
    pub fn interfaces(name: &[u8], is_prefix: bool) -> Self {
        let first = u128::from_be_bytes(std::array::from_fn(|at| *name.get(at).unwrap_or(&0)));
        let free = if is_prefix { largest(16usize.saturating_sub(name.len())) } else { 0 };
        Self::new(first, first + free)
    }

    /// The block of `family` that holds `address` and has this prefix length.
    pub fn prefix(family: Family, address: u128, length: u32) -> Self {
        let free = largest(family.address_bytes()).checked_shr(length).unwrap_or(0);
        Self::new(address & !free, address | free)
    }

    pub fn is_single(self) -> bool {
        self.first == self.last
    }

    /// How many low bits are free, if the span is a CIDR block.
    pub fn host_bits(self) -> Option<u32> {
        let free = self.first ^ self.last;
        (free & free.wrapping_add(1) == 0 && self.first & free == 0).then(|| free.count_ones())
    }

    /// Sorts `spans` and joins those that overlap or touch.
    pub fn merged(spans: Vec<Span>) -> Vec<Span> {
        join(spans, |kept, next| next.first <= kept.last.saturating_add(1))
    }

    /// Sorts `spans` and joins only those that overlap, so that neighbours still count one by one.
    pub fn disjoint(spans: Vec<Span>) -> Vec<Span> {
        join(spans, |kept, next| next.first <= kept.last)
    }

    /// The parts of this span that lie outside `cover`, which is sorted and disjoint.
    pub fn without(self, cover: &[Span]) -> Vec<Span> {
        let mut parts = Vec::new();
        let mut first = self.first;
        for hole in self.overlaps(cover) {
            if hole.first > first {
                parts.push(Span::new(first, hole.first - 1));
            }
            if hole.last >= self.last {
                return parts;
            }
            first = hole.last + 1;
        }
        parts.push(Span::new(first, self.last));
        parts
    }

    /// What this span has in common with `other`.
    pub fn within(self, other: Span) -> Option<Span> {
        let common = Span::new(self.first.max(other.first), self.last.min(other.last));
        (common.first <= common.last).then_some(common)
    }

    /// The run of `sorted` that overlaps this span.
    pub fn overlaps(self, sorted: &[Span]) -> &[Span] {
        let from = &sorted[sorted.partition_point(|span| span.last < self.first)..];
        &from[..from.partition_point(|span| span.first <= self.last)]
    }
}

/// The largest value that fits in `bytes` bytes.
pub fn largest(bytes: usize) -> u128 {
    if bytes >= 16 { u128::MAX } else { (1 << (8 * bytes)) - 1 }
}

fn join(mut spans: Vec<Span>, belongs: impl Fn(&Span, &Span) -> bool) -> Vec<Span> {
    spans.sort_unstable();
    spans.dedup_by(|next, kept| {
        let joined = belongs(kept, next);
        if joined {
            kept.last = kept.last.max(next.last);
        }
        joined
    });
    spans
}

#[cfg(test)]
mod tests {
    use super::*;

    fn spans(pairs: &[(u8, u8)]) -> Vec<Span> {
        pairs.iter().map(|&(first, last)| Span::new(first, last)).collect()
    }

    #[test]
    fn neighbours_merge_but_stay_apart_when_only_disjoint() {
        let input = spans(&[(5, 6), (1, 2), (3, 3), (6, 9)]);
        assert_eq!(Span::merged(input.clone()), spans(&[(1, 3), (5, 9)]));
        assert_eq!(Span::disjoint(input), spans(&[(1, 2), (3, 3), (5, 9)]));
    }

    #[test]
    fn without_leaves_the_gaps() {
        let cover = spans(&[(0, 2), (5, 6), (20, 30)]);
        assert_eq!(Span::new(1u8, 9u8).without(&cover), spans(&[(3, 4), (7, 9)]));
        assert_eq!(Span::all(16).without(&[Span::all(16)]), []);
    }

    #[test]
    fn only_aligned_blocks_have_host_bits() {
        assert_eq!(Span::new(8u8, 15u8).host_bits(), Some(3));
        assert_eq!(Span::new(4u8, 11u8).host_bits(), None);
        assert_eq!(Span::all(16).host_bits(), Some(128));
    }
}
