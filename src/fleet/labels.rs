//! Selectors that pick no host, which is most often a slip in a label or a value.

use super::Fleet;
use crate::input::Problem;
use crate::policy::Place;
use crate::policy::hosts::{Condition, Selector};
use crate::source::Scoped;

impl Fleet<'_> {
    pub(super) fn idle_selectors(&self) -> Vec<Problem> {
        let source = self.source;
        let tests =
            source.tests.iter().map(|it| (it.place.clone(), Selector::of_labels(&it.labels)));
        let mut warnings = Vec::new();
        for (place, selector) in source.selectors.iter().cloned().chain(tests) {
            warnings.extend(selector.conditions().flat_map(|it| self.slips(it, &place)));
        }
        for (name, set) in &source.sets {
            for label in set.depends_on() {
                let lacking =
                    self.population.listed.iter().filter(|host| !host.labels.contains_key(label));
                let users = source
                    .rules
                    .iter()
                    .chain(&source.guards)
                    .filter(|it| it.item.sets().any(|used| used == name));
                let users = Vec::from_iter(users.map(|it| &it.hosts));
                let mut lacking =
                    lacking.filter(|host| users.iter().any(|it| it.selects(&host.labels)));
                warnings.extend(lacking.next().map(|host| {
                    let message = format!("`{}` has no label `{label}`, so there set `{name}` has none of the hosts with the same one", host.name);
                    source.problem(&set.place, message).suggest(label, host.labels.keys().map(String::as_str))
                }));
            }
        }

        let lists = [("rule", &source.rules), ("guard", &source.guards)];
        for (what, Scoped { hosts, item }) in
            lists.iter().flat_map(|(what, all)| all.iter().map(move |it| (what, it)))
        {
            let has_slip = || hosts.conditions().any(|it| !self.slips(it, &item.place).is_empty());
            if self.population.select(hosts).is_empty() && !has_slip() {
                let message = format!("{what} `{}` selects no host: none has {hosts}", item.name);
                warnings.push(source.problem(&item.place, message));
            }
        }
        warnings
    }

    /// What `condition` names and no host of the inventory has.
    fn slips(&self, condition: &Condition, place: &Place) -> Vec<Problem> {
        let (label, population) = (&condition.label, &self.population);
        let warning =
            |what| self.source.problem(place, format!("no host of the inventory has {what}"));
        match population.values(label) {
            _ if !population.is_listed() => Vec::new(),
            None => {
                vec![warning(format!("the label `{label}`")).suggest(label, population.labels())]
            }
            Some(values) => {
                let is_idle =
                    |pattern: &&str| population.fitting(label, &[pattern.to_string()]).is_empty();
                let slip = |pattern| {
                    warning(format!("`{label}: {pattern}`")).suggest(pattern, values.clone())
                };
                condition.all_patterns().filter(is_idle).map(slip).collect()
            }
        }
    }
}
