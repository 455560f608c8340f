//! What the daemon keeps from one turn for the next, so that it need not read everything again.

use crate::kernel::{Generation, Known};
use crate::ruleset::{POLICY_TABLE, Role};
use crate::store::{Seen, Stamp};

/// The last seen tables, which were also the kernel's at this generation.
pub struct Recent {
    pub seen: Seen,
    pub generation: Generation,
    /// Of the file that has them, in case another command has written it since.
    pub stamp: Stamp,
}

impl Recent {
    pub fn known(&self) -> Option<Known<'_>> {
        let table = self.seen.ruleset.table(POLICY_TABLE)?;
        // Hand rules can hold state, such as a quota, and count-only rules are there to be read.
        let with_rules =
            table.rules().all(|(_, rule)| rule.role().is_some_and(|role| role != Role::Counting));
        Some(Known { generation: self.generation, table, with_rules })
    }
}
