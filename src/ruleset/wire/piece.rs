//! A ruleset as pieces that are stored one by one: each table, chain and set.

use super::{Encoder, Purpose, load};
use crate::ruleset::{Chain, Digest, Rule, Ruleset, Set, Table};

pub struct Piece<'a> {
    table: &'a Table,
    content: Content<'a>,
}

enum Content<'a> {
    /// The table itself, with its objects.
    Head,
    Chain(&'a Chain),
    Set(&'a Set),
}

impl<'a> Piece<'a> {
    pub fn all_of(ruleset: &'a Ruleset) -> Vec<Self> {
        let of_table = |table: &'a Table| {
            let chains = table.chains.iter().map(Content::Chain);
            let all = [Content::Head]
                .into_iter()
                .chain(chains)
                .chain(table.sets.iter().map(Content::Set));
            all.map(move |content| Self { table, content })
        };
        ruleset.tables.iter().flat_map(of_table).collect()
    }

    /// The same for pieces that differ at most in the counters of our own rules. For those and for
    /// our sets, it takes much less work than [`Self::store`].
    pub fn key(&self) -> Digest {
        let mut key = encoded(&Table::new(&self.table.name));
        match self.content {
            Content::Chain(chain) if !chain.rules.iter().any(Rule::is_by_hand) => {
                key.chain(chain);
                for (rule, owner) in
                    chain.rules.iter().filter_map(|it| Some((it, it.owner.as_ref()?)))
                {
                    key.out.raw([rule.fingerprint().0, owner.unit.version.0].as_flattened());
                    key.out.raw(&rule.handle.unwrap_or(0).to_be_bytes());
                    key.out.raw(&owner.slot.to_be_bytes());
                }
            }
            Content::Set(set) if set.elements.iter().all(|it| it.ours && it.attrs().is_empty()) => {
                key.set(&Set { elements: Default::default(), ..set.clone() });
                let unused = 16usize.saturating_sub(set.key_len as usize);
                for end in set.our_spans().flat_map(|span| [span.first, span.last]) {
                    key.out.raw(&end.to_be_bytes()[unused..]);
                }
            }
            _ => return Digest::of([b"whole", &self.store()[..]]),
        }
        Digest::of([key.out.bytes])
    }

    /// The messages of a ruleset that has only this.
    pub fn store(&self) -> Vec<u8> {
        let table = self.table;
        let (chains, sets) = match self.content {
            Content::Head => {
                let (userdata, objects) = (table.userdata.clone(), table.objects.clone());
                let (flags, handle) = (table.flags, table.handle);
                let head = Table { flags, handle, userdata, objects, ..Table::new(&table.name) };
                return encoded(&head).out.bytes;
            }
            Content::Chain(chain) => (vec![chain.clone()], Vec::new()),
            Content::Set(set) => (Vec::new(), vec![set.clone()]),
        };
        encoded(&Table { chains, sets, ..Table::new(&table.name) }).out.bytes
    }

    /// Adds the piece that was stored as `bytes` to the pieces before it.
    pub fn load_into(ruleset: &mut Ruleset, bytes: &[u8]) {
        for mut piece in load(bytes).tables {
            match ruleset.table_mut(&piece.name) {
                Some(table) => {
                    table.chains.append(&mut piece.chains);
                    table.sets.append(&mut piece.sets);
                }
                None => ruleset.tables.push(piece),
            }
        }
    }
}

fn encoded(table: &Table) -> Encoder {
    let mut encoder = Encoder::new(Purpose::Storage);
    encoder.table(table);
    encoder
}
