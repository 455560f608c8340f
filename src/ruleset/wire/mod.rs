//! Rulesets as nf_tables netlink messages.
//!
//! One encoding serves the kernel, the disk and fingerprints. It is the kernel's own and stable, and
//! it holds whatever `nft` can make, whether we understand that or not.

pub mod abi;
mod attr;
mod piece;
mod read;
mod read_expr;
mod read_nat;
mod write;
mod write_expr;

pub use attr::{Attrs, Message, Writer, text};
pub use piece::Piece;
pub use read::{Reader, SetReader};
pub use write::{Binding, Encoder, Purpose};

use super::{Digest, Element, Expr, Ruleset, Verdict};

/// A ruleset with its handles and owners, for the disk.
pub fn store(ruleset: &Ruleset) -> Vec<u8> {
    let mut encoder = Encoder::new(Purpose::Storage);
    ruleset.tables.iter().for_each(|table| encoder.table(table));
    encoder.out.bytes
}

/// The inverse of [`store`].
pub fn load(bytes: &[u8]) -> Ruleset {
    let mut reader = Reader::default();
    Message::all_in(bytes).for_each(|message| reader.add(message));
    reader.finish()
}

/// A hash of whatever `write` encodes, which is the same on every host that has the same thing.
pub fn fingerprint(write: impl FnOnce(&mut Encoder)) -> Digest {
    let mut encoder = Encoder::new(Purpose::Identity);
    encoder.out.bytes.reserve(1024);
    write(&mut encoder);
    Digest::of([encoder.out.bytes])
}

pub(super) fn rule_fingerprint(exprs: &[Expr], userdata: &[u8]) -> Digest {
    fingerprint(|encoder| {
        encoder.rule_message(&Binding::numbered(0), exprs, userdata, 0, |_, _| {})
    })
}

/// What an element of a verdict map leads to.
pub fn element_verdict(element: &Element) -> Option<Verdict> {
    read_expr::verdict(Attrs(element.attrs()).nested(abi::element::DATA))
}

/// An element's attributes without those that packets and time change.
pub fn element_settings(element: &Element) -> super::Raw {
    use abi::element::{EXPIRATION, EXPRESSION, EXPRESSIONS};
    Attrs(element.attrs()).without(&[EXPIRATION, EXPRESSION, EXPRESSIONS])
}
