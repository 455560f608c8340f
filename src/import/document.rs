//! The source file that an import writes.

use std::fmt;

use rustc_hash::FxHashSet;

use super::facts::{Scope, Scopes};
use super::invalid;
use super::names::{self, Names};
use super::nat::{self, Share};
use super::translate::{self, Filtering};
use super::walk::Ways;
use crate::input::Problem;
use crate::policy::{Action, Policy};
use crate::render::source::{self, Draft};
use crate::traffic::Direction;

#[derive(Default)]
pub struct Document {
    defaults: Vec<(Direction, Action)>,
    /// The directions whose default logs.
    logged: Vec<Direction>,
    /// The directions whose closed default leaves invalid packets to the rules.
    pub invalid: Vec<Direction>,
    /// The rules, and then the entries of `nat`.
    pub drafts: Vec<Draft>,
    /// How many of them, at the start, are the screen's.
    screening: usize,
}

impl Document {
    pub fn new(ways: &Ways<'_>, scopes: &Scopes) -> Result<Self, Problem> {
        let (mut document, mut walks) = (Self::default(), Vec::new());
        for scope in scopes.dialled() {
            let walk = ways.walk(scope.direction, &scope.all, &|_, test| scope.assumed(test))?;
            let Filtering { default, logs, rules } = Filtering::new(ways, scope, &walk)?;
            document.defaults.push((scope.direction, default));
            document.logged.extend(logs.then_some(scope.direction));
            if default != Action::Allow && invalid::passes(ways, scope.direction)? {
                document.invalid.push(scope.direction);
            }
            document.drafts.extend(rules);
            walks.push((scope, walk.diversions));
        }
        document.drafts = translate::across_directions(document.drafts);

        let diversions = Vec::from_iter(walks.iter().flat_map(|(_, diversions)| diversions));
        document.drafts.extend(nat::published_denies(ways, &scopes.published, &diversions)?);
        let mut arriving =
            Vec::from_iter(walks.iter().map(|(scope, all)| Share::arriving(scope, all)));
        arriving.retain(|share| share.heading() != Direction::Outbound);
        let leaving = scopes.leaving().into_iter().map(|scope| Share::leaving(ways, scope));
        document.drafts.extend(nat::entries(&mut arriving));
        document.drafts.extend(nat::entries(&mut leaving.collect::<Result<Vec<_>, _>>()?));
        Ok(document)
    }

    /// Adds the deny rules for a [screen](super::screen).
    pub fn put_first(&mut self, screen: &Ways<'_>, scope: &Scope) -> Result<(), Problem> {
        let walk = screen.walk(scope.direction, &scope.all, &|_, test| scope.assumed(test))?;
        let denies = Filtering::new(screen, scope, &walk)?.rules;
        self.screening = denies.len();
        self.drafts.splice(..0, denies);
        Ok(())
    }

    /// Takes the `policy` that this reads back as apart, into what stands for the screen and the rest.
    pub fn parts_of(&self, mut policy: Policy) -> [Policy; 2] {
        let names = FxHashSet::from_iter(self.names().into_iter().take(self.screening));
        let rules =
            policy.rules.extract_if(.., |rule| names.contains(rule.name.as_str())).collect();
        [Policy { rules, sets: policy.sets.clone(), ..Policy::default() }, policy]
    }

    fn names(&self) -> Vec<String> {
        let mut taken = Names::default();
        self.drafts.iter().map(|draft| taken.for_rule(draft)).collect()
    }

    pub fn len(&self) -> usize {
        self.drafts.len()
    }
}

impl fmt::Display for Document {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let each = |directions: &[Direction], suffix| {
            let all = Vec::from_iter(directions.iter().map(|it| format!("{it}{suffix}")));
            (!all.is_empty()).then(|| all.join(", "))
        };
        let mut defaults =
            Vec::from_iter(self.defaults.iter().map(|(way, action)| format!("{way}: {action}")));
        defaults.extend(each(&self.logged, "").map(|all| format!("log: [{all}]")));
        defaults.extend(each(&self.invalid, ": rules").map(|all| format!("invalid: {{ {all} }}")));
        writeln!(f, "defaults: {{ {} }}", defaults.join(", "))?;

        let names = self.names();
        let sets = names::long_lists(names.iter().zip(&self.drafts));
        let written = names
            .iter()
            .zip(&self.drafts)
            .map(|(name, draft)| (draft.written(name, &sets), draft.clone()));
        write!(f, "{}{}", source::sets(&sets), source::entries(&Vec::from_iter(written)))
    }
}
