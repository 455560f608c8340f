//! Questions about all hosts of a source at once: `check`, `diff`, `reach` and the guards.
//!
//! Compiling a policy for each host would take too long, and without an inventory the kinds of host
//! multiply beyond counting. So each rule is evaluated once, and which host a packet meets is one
//! more field of the packet.

mod admit;
mod axis;
mod chain;
mod changes;
mod check;
mod clashes;
mod diff;
mod ends;
mod entries;
mod expectations;
mod groups;
mod guards;
mod labels;
mod lint;
mod nat;
mod population;
pub mod reach;
mod roster;
mod slice;
mod values;
mod whom;

#[cfg(test)]
pub mod tests;

pub use admit::{admit, misfits};
pub use check::{Findings, check};
pub use diff::{Difference, Terms, View, diff};
pub use groups::{Effect, Group};
pub use whom::Whom;

use crate::policy::{Action, Defaults};
use crate::source::{Setting, Source};
use crate::traffic::{Direction, Traffic};
use entries::Meanings;
use population::{Hosts, Population};

/// A source, and the hosts that it is asked about.
struct Fleet<'s> {
    source: &'s Source,
    population: Population,
    meanings: Meanings,
}

impl<'s> Fleet<'s> {
    fn new(source: &'s Source, population: Population) -> Self {
        Self { source, population, meanings: Meanings::default() }
    }

    /// The hosts to which a document gives this `setting`.
    fn stating(&self, direction: Direction, setting: Setting) -> Hosts {
        let stated = self.source.defaults();
        let stated =
            stated.filter(|it| (it.item.direction, it.item.setting) == (direction, setting));
        Traffic::union_of(stated.map(|it| self.population.select(&it.hosts)))
    }

    /// The hosts whose default is `action`, stated or not.
    fn with_default(&self, direction: Direction, action: Action) -> Hosts {
        if Defaults::default().of(direction) != action {
            return self.stating(direction, Setting::Action(action));
        }
        let others = Action::ALL.into_iter().filter(|other| *other != action);
        !&Traffic::union_of(others.map(|other| self.stating(direction, Setting::Action(other))))
    }
}
