//! What a table has only because its rules name it: the resolved sets, and the helpers' objects.

use std::collections::BTreeSet;

use super::{Name, ObjectKind, Table, helper, resolved};

impl Table {
    /// Adds those that some rule needs, and drops those that none does.
    pub fn supply(&mut self) {
        let is_supplied = |name: &Name| match name {
            Name::Set(name) | Name::Object(_, name) => name.starts_with('_'),
            Name::Chain(_) => false,
        };
        let used = self.rules().flat_map(|(_, rule)| rule.references());
        let used = used.chain(self.sets.iter().flat_map(|set| set.references()));
        let mut missing = BTreeSet::from_iter(used.filter(is_supplied));
        self.sets.retain(|set| {
            let is_spare = set.ours && set.elements.is_empty() && set.subject().is_some();
            missing.remove(&set.as_name()) || !is_spare
        });
        self.objects.retain(|object| {
            let name = Name::Object(object.kind, object.name.clone());
            missing.remove(&name) || object.helper().is_none()
        });
        for name in missing {
            match name {
                Name::Set(name) => self.sets.extend(resolved::set(&name)),
                Name::Object(ObjectKind::Stateful(_), name) => {
                    self.objects.extend(helper::named(&name).map(helper::object))
                }
                _ => {}
            }
        }
    }
}
