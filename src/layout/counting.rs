//! Where the counting rules stand. They are the rules of the recorder of flows, and of the DNS tap.
//!
//! They decide nothing, so they are taken out before planning and put back before the commit.

use rustc_hash::FxHashSet;

use super::recorder;
use crate::ruleset::names::{RECORDER_COMMENT, STAGED_COMMENT, is_for_counting};
use crate::ruleset::tally::Page;
use crate::ruleset::{Chain, Digest, Name, Role, Rule, Set, Table, dns_tap, pair};

/// The counting rules of the policy table with their chains and sets, as a table of their own.
#[derive(Clone, Default)]
pub struct Counting(pub(super) Table);

/// A counting set that a hand rule uses must stay, so it becomes drift along with that rule.
pub fn disown_sets_used_by_hand(table: &mut Table) {
    let users = table.rules().filter(|(_, rule)| rule.is_by_hand() && !is_counting(rule));
    let used: Vec<_> = users.flat_map(|(_, rule)| rule.references()).collect();
    for set in table.sets.iter_mut().filter(|set| is_for_counting(&set.name)) {
        set.ours &= !used.contains(&set.as_name());
    }
}

impl Counting {
    /// Takes them out of `table`. Any that are not on record as ours are only dropped, but for pages:
    /// those keep their notes, and the kernel could redefine one only along with its whole table.
    ///
    /// What a hand edit depends on stays, so that the planner judges the edit as the kernel runs it.
    pub fn take(table: &mut Table) -> Self {
        let mut taken = Table::default();
        for chain in &mut table.chains {
            // In a base chain of version 0.1.0, the accepts keep replies and the pins from a hand-added drop.
            let keeps_accepts = chain.hook.is_some() && is_edited(chain);
            let goes =
                |rule: &mut Rule| is_counting(rule) && !(keeps_accepts && rule.target().is_none());
            let rules: Vec<_> =
                chain.rules.extract_if(.., goes).filter(|rule| !rule.is_by_hand()).collect();
            taken.chains.extend((!rules.is_empty()).then(|| Chain { rules, ..chain.emptied() }));
        }
        let used = table.used_by_hand();
        table.chains.retain(|chain| {
            !is_for_counting(&chain.name) || is_edited(chain) || used.contains(&chain.as_name())
        });
        let pages = FxHashSet::from_iter(Page::all_in(table).into_iter().map(|(_, name)| name));
        let unused = table
            .sets
            .extract_if(.., |set| is_for_counting(&set.name) && !used.contains(&set.as_name()));
        let known = unused.filter(|set| set.ours || pages.contains(&set.name));
        taken.sets = known.map(|set| Set { ours: true, ..set }).collect();
        Self(taken)
    }

    /// Puts these in `table`. No rule is added to a counting chain that has a hand edit, and none
    /// that jumps to one, because counting would then decide a packet's fate.
    pub fn add_to(&self, table: &mut Table) {
        // An approval may just have removed the hand edit for whose sake some were left in.
        Self::take(table);
        let new_sets = self.0.sets.iter().filter(|set| table.set(&set.name).is_none());
        table.sets.extend(new_sets.cloned().collect::<Vec<_>>());
        let edited = table.chains.iter().filter(|chain| is_edited(chain));
        let edited: Vec<_> = edited.map(|chain| chain.name.clone()).collect();
        let is_intact = |chain: &str| edited.iter().all(|edited| edited != chain);
        // The kernel would refuse a rule that names a set which has been tidied away, or a chain
        // which has gone with the last of its rules.
        let sets = FxHashSet::from_iter(table.sets.iter().map(|set| set.name.clone()));
        let is_there = |used: &Name| match used {
            Name::Set(set) => sets.contains(set),
            Name::Chain(chain) => is_intact(chain) && self.0.chain(chain).is_some(),
            Name::Object(..) => true,
        };
        for own in self.0.chains.iter().filter(|own| is_intact(&own.name)) {
            let rules = own.rules.iter().filter(|rule| rule.references().iter().all(is_there));
            let Some(chain) = table.chains.iter_mut().find(|chain| chain.name == own.name) else {
                let new = || Chain { rules: rules.cloned().collect(), ..own.emptied() };
                table.chains.extend(is_for_counting(&own.name).then(new));
                continue;
            };
            for rule in rules {
                chain.rules.insert(recorder::place(rule.slot().unwrap_or(0), chain), rule.clone());
            }
        }
    }

    /// The `wanted` rules and sets, of which those that are among these keep their counts.
    pub fn renewed(&self, mut wanted: Table) -> Self {
        for chain in &mut wanted.chains {
            let old = self.0.chain(&chain.name).map_or(&[][..], |chain| &chain.rules);
            for (twin, rule) in pair(&chain.rules, old).into_iter().zip(&mut chain.rules) {
                if let Some(twin) = twin {
                    *rule = old[twin].clone();
                }
            }
        }
        for set in &mut wanted.sets {
            let old = self.0.set(&set.name);
            if let Some(old) = old.filter(|old| old.is_volatile() || old.spans() == set.spans()) {
                *set = old.clone();
            }
        }
        Self(wanted)
    }

    /// The same for equal rules of the recorder, in whichever order their chains are listed.
    pub fn fingerprint(&self) -> Digest {
        let rules = self
            .0
            .rules()
            .filter(|(chain, _)| !dns_tap::is_its_chain(&chain.name))
            .map(|(chain, rule)| Digest::of([chain.name.as_bytes(), &rule.fingerprint().0]));
        Digest::of(std::collections::BTreeSet::from_iter(rules))
    }
}

/// Without a record of its owner, a counting rule is known by its comment.
fn is_counting(rule: &Rule) -> bool {
    match rule.role() {
        Some(role) => role == Role::Counting,
        None => rule.comment().is_some_and(|it| [RECORDER_COMMENT, STAGED_COMMENT].contains(&&*it)),
    }
}

/// Whether it is a counting chain that someone has changed by hand.
pub fn is_edited(chain: &Chain) -> bool {
    is_for_counting(&chain.name)
        && (chain.drops_by_policy
            || chain.rules.iter().any(|rule| rule.is_by_hand() && !is_counting(rule)))
}
