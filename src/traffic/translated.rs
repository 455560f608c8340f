//! What NAT makes of a packet, as more fields of that packet.
//!
//! A connection that is sent elsewhere, or gets another sender, is then not the same traffic as
//! before. So the comparisons that find what a change closes and opens find that too.

use rustc_hash::FxHashMap;

use super::diagram::Variable;
use super::{Family, Field, Span, Traffic};

/// The values of [`Field::NAT`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Translated {
    Not = 0,
    Sender = 1,
    Destination = 2,
    /// The destination, and then the sender too.
    Hairpin = 3,
}

impl Translated {
    pub const ALL: [Self; 4] = [Self::Destination, Self::Hairpin, Self::Sender, Self::Not];

    pub fn mark(self) -> Traffic {
        Field::NAT.is(self as u8)
    }
}

impl Traffic {
    /// The packets that are marked as sent to another address or port.
    pub fn diverted() -> Self {
        Field::NAT.within(&[Span::new(Translated::Destination as u8, Translated::Hairpin as u8)])
    }

    /// The packets here, whatever NAT makes of them.
    pub fn for_any_nat(&self) -> Self {
        self.for_any(&[Field::NAT, Field::NAT_TARGET])
    }

    /// Whether it makes a difference here what NAT makes of a packet.
    pub fn depends_on_nat(&self) -> bool {
        self.tests(&[Field::NAT, Field::NAT_TARGET])
    }

    /// The same packets with any other NAT, or with none.
    pub fn with_other_nat(&self) -> Self {
        &self.for_any_nat() - self
    }

    /// Narrows the marks of the diverted packets here: just those of `clients` get a hairpin.
    pub fn with_hairpin(&self, clients: &Self) -> Self {
        let wrong =
            &(clients & &Translated::Destination.mark()) | &(&Translated::Hairpin.mark() - clients);
        self - &wrong
    }

    /// The packets here, sent anywhere by DNAT. Their address and port become the dialled ones.
    pub fn past_dnat(&self) -> Self {
        let moves = dialled_fields().map(|(dialled, header)| (header, dialled));
        &self.moved(moves, &[Field::DIRECTION, Field::STATUS]) & &Self::after_dnat()
    }

    /// The packets that DNAT may turn into one of these, as they were dialled, in any direction.
    pub fn before_dnat(&self) -> Self {
        (self & &Self::after_dnat()).moved(dialled_fields(), &[Field::DIRECTION, Field::STATUS])
    }

    /// The same tests, with what was dialled read from the header.
    pub fn dialled_as_header(&self) -> Self {
        self.read_from(&dialled_fields())
    }

    /// Gives the second field of each pair the tests of the first, and forgets the `dropped` ones.
    pub(super) fn moved(&self, moves: [(Field, Field); 2], dropped: &[Field]) -> Self {
        let rename = |variable| {
            let moved = moves
                .iter()
                .find_map(|(from, to)| Some(to.first + from.position(variable)? as Variable));
            let mut gone = dropped.iter().chain(moves.iter().map(|(_, to)| to));
            moved.or_else(|| gone.all(|it| it.position(variable).is_none()).then_some(variable))
        };
        self.renamed(u64::MAX, &rename, &mut FxHashMap::default())
    }
}

/// What the client has dialled, each with its field in the header.
pub(super) fn dialled_fields() -> [(Field, Field); 2] {
    [(Field::DIALLED_PORT, Field::PORT), (Field::dialled(Family::V6), Field::to(Family::V6))]
}
