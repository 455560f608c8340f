//! Some hosts of a population, in words.

use serde::Serialize;

use super::{Hosts, Population};
use crate::policy::hosts::{Labels, Selector};
use crate::text::{at_most, count, listing, printable};
use crate::traffic::Traffic;

/// The most characters that are shown of a name or a selector.
const LONGEST_TEXT: usize = 200;

/// Some hosts, for people and for scripts.
#[derive(Clone, Default, Serialize)]
pub struct Whom {
    pub description: String,
    /// Empty without an inventory.
    pub names: Vec<String>,
}

impl Population {
    /// ` (on db-01)`, for one of `hosts`. It is empty if a host without any label is among them.
    pub fn on_one_of(&self, hosts: &Hosts) -> String {
        match self.first(hosts) {
            (_, labels) if labels.is_empty() => String::new(),
            (host, _) if self.is_listed() => format!(" (on {})", self.whom(&host).description),
            (_, labels) => format!(" (on a host with {})", Selector::of_labels(&labels)),
        }
    }

    pub fn whom(&self, hosts: &Hosts) -> Whom {
        let shown = |text: &dyn ToString| printable(&text.to_string(), at_most(LONGEST_TEXT));
        let members = self.members(hosts);
        let names = Vec::from_iter(members.iter().map(|host| host.name.clone()));
        let listed = || listing(names.iter().map(|name| shown(name)));
        let description = match (names.len(), *hosts == Traffic::EVERYTHING) {
            (1, _) => listed(),
            (0, true) => "every host".into(),
            (0, false) => {
                let kinds =
                    self.selectors(hosts).into_iter().map(|kind| format!("({})", shown(&kind)));
                match &Vec::from_iter(kinds)[..] {
                    [only] => format!("hosts with {}", &only[1..only.len() - 1]),
                    kinds => format!("hosts with one of {}", listing(kinds.iter().cloned())),
                }
            }
            (all, true) => format!("all {all} hosts"),
            (some, false) => {
                let with = self.shared_labels(hosts, &members[0].labels);
                let with = with.map_or(String::new(), |labels| format!(" with {}", shown(&labels)));
                format!("{}{with} ({})", count(some, "host"), listed())
            }
        };
        Whom { description, names }
    }

    /// A few of the `labels` of one of `hosts` that select just those, if any do.
    fn shared_labels(&self, hosts: &Hosts, labels: &Labels) -> Option<Selector> {
        let mut shared = labels.clone();
        shared.retain(|label, value| {
            hosts.is_within(&self.having(&[(label.clone(), value.clone())].into()))
        });
        for label in labels.keys().rev() {
            let mut fewer = shared.clone();
            fewer.remove(label);
            if self.having(&fewer) == *hosts {
                shared = fewer;
            }
        }
        (self.having(&shared) == *hosts).then(|| Selector::of_labels(&shared))
    }
}
