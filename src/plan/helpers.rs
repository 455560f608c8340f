//! A rule's conntrack helpers are a unit of their own, but to a person they are part of the rule.

use super::change::Change;
use crate::ruleset::Role;

/// Makes each change of helpers part of its rule's change, if that goes or waits as it does. The
/// rule's change keeps its key, so its id is the same with helpers and without.
pub fn join_their_rules(changes: Vec<Change>) -> Vec<Change> {
    let (helpers, mut all): (Vec<_>, Vec<_>) =
        changes.into_iter().partition(|change| change.role == Some(Role::Helper));
    for helper in helpers {
        let helper = Change { helped: helper.scope.opens.clone(), ..helper };
        let is_its_rule = |rule: &&mut Change| {
            (rule.role, &rule.line.name) == (Some(Role::Rule), &helper.line.name)
                && rule.waits_as.is_some() == helper.waits_as.is_some()
        };
        match all.iter_mut().find(is_its_rule) {
            Some(rule) => {
                rule.edits.extend(helper.edits);
                rule.unhelped = &rule.unhelped | &helper.unhelped;
                rule.helped = &rule.helped | &helper.helped;
            }
            None => all.push(helper),
        }
    }
    all
}
