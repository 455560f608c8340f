//! Leaves out the rules that another program manages, and goes on managing.
//!
//! Its drops, NAT and marks go. Its accepts stay, since a closed default of ours would otherwise cut
//! what it lets through.

use std::collections::BTreeSet;

use clap::ValueEnum;

use super::facts;
use super::firewall::{Chain, Firewall, Rule, Table};
use crate::policy::{Action, NatKind};
use crate::render::{Key, Pattern};
use crate::ruleset::{Hook, Step};
use crate::traffic::Direction;

/// Docker makes this chain, and leaves its rules to the administrator.
const DOCKER_USER: &str = "DOCKER-USER";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, ValueEnum)]
pub enum Manager {
    Docker,
    Kubernetes,
    Libvirt,
    Fail2ban,
}

impl Manager {
    pub fn name(self) -> &'static str {
        match self {
            Self::Docker => "docker",
            Self::Kubernetes => "kubernetes",
            Self::Libvirt => "libvirt",
            Self::Fail2ban => "fail2ban",
        }
    }

    /// Those that have a table or a chain in `firewall`.
    pub fn all_in(firewall: &Firewall) -> BTreeSet<Self> {
        let is_in = |manager: &Self| {
            let has = |table: &Table| {
                manager.owns_table(table)
                    || table.chains.iter().any(|it| manager.owns_chain(&it.name))
            };
            firewall.tables.iter().any(has)
        };
        Self::value_variants().iter().copied().filter(is_in).collect()
    }

    fn owns_table(self, table: &Table) -> bool {
        let names: &[&str] = match self {
            Self::Docker => &["docker-bridges"],
            Self::Kubernetes => {
                &["kube-proxy", "calico", "flannel-ipv4", "flannel-ipv6", "cni_hostport"]
            }
            Self::Libvirt => &["libvirt_network"],
            Self::Fail2ban => &["f2b-table"],
        };
        names.contains(&&*table.name)
    }

    fn owns_chain(self, name: &str) -> bool {
        let prefixes: &[&str] = match self {
            Self::Docker => &["DOCKER"],
            Self::Kubernetes => &["KUBE-", "CNI-", "FLANNEL-", "cali-", "CILIUM_"],
            Self::Libvirt => &["LIBVIRT_"],
            Self::Fail2ban => &["f2b-", "fail2ban-"],
        };
        name != DOCKER_USER && prefixes.iter().any(|prefix| name.starts_with(prefix))
    }

    /// Whether it has put `rule` in a built-in chain of `hook`.
    fn owns_rule(self, hook: &Hook, rule: &Rule) -> bool {
        let text = rule.origin.text.as_deref().unwrap_or_default();
        let mut words = text.split(|c: char| !c.is_alphanumeric() && !"-_".contains(c));
        match self {
            Self::Docker
                if rule.then.translation().is_some_and(|it| it.kind == NatKind::Masquerade) =>
            {
                words.any(is_docker_bridge) || is_to_itself(rule)
            }
            Self::Docker => hook.is_before_conntrack() && words.any(is_docker_bridge),
            Self::Fail2ban => words.any(|word| self.owns_chain(word)),
            Self::Kubernetes | Self::Libvirt => false,
        }
    }

    /// Whether it forwards ports by DNAT, now or once a container asks for that.
    fn publishes(self) -> bool {
        matches!(self, Self::Docker | Self::Kubernetes)
    }

    pub fn leave_out(self, firewall: &mut Firewall) {
        if !Self::all_in(firewall).contains(&self) && self != Self::Fail2ban {
            return;
        }
        firewall.left_out.insert(self);
        firewall.tables.retain(|table| !self.owns_table(table));
        for table in &mut firewall.tables {
            let is_nat = table.name == "nat";
            for chain in &mut table.chains {
                match &chain.base {
                    Some((hook, _)) => chain.rules.retain(|rule| !self.owns_rule(hook, rule)),
                    // These two accept what has been published, one port or one mark at a time.
                    None if ["DOCKER", "KUBE-FORWARD"].contains(&&*chain.name)
                        && self.owns_chain(&chain.name) =>
                    {
                        chain.rules.clear();
                    }
                    None if self.owns_chain(&chain.name) => {
                        chain.rules.retain(|it| !is_nat && only_admits(it))
                    }
                    None => {}
                }
                if self.publishes() {
                    self.admit_published(chain);
                }
            }
        }
    }

    /// Accepts all that it publishes, at the place where its own rules begin in a forward chain.
    fn admit_published(self, chain: &mut Chain) {
        let is_forward = chain.base.as_ref().is_some_and(|(hook, _)| hook.number == Hook::FORWARD);
        let calls_it = |rule: &Rule| rule.then.target().is_some_and(|name| self.owns_chain(name));
        if let Some(at) = chain.rules.iter().position(calls_it).filter(|_| is_forward) {
            let (matches, then) =
                (facts::is_diverted_by_others().is(true), Step::Decide(Action::Allow));
            chain
                .rules
                .insert(at, Rule { matches, then, ..Rule::new(chain.rules[at].origin.clone()) });
        }
    }
}

impl Firewall {
    /// Whether some DNAT stays in the hands of others.
    pub fn has_other_dnat(&self) -> bool {
        let mut translations = self.rules().filter_map(|rule| rule.then.translation());
        self.left_out.iter().any(|it| it.publishes())
            || translations.any(|it| it.kind.rewrites_destination() && !it.is_known)
    }
}

fn only_admits(rule: &Rule) -> bool {
    let goes_on = matches!(
        rule.then,
        Step::Decide(Action::Allow) | Step::Jump(_) | Step::Goto(_) | Step::Return
    );
    goes_on && rule.side_effect.is_none()
}

/// A network that a user makes has a bridge such as `br-1f0e3dad9990`.
fn is_docker_bridge(name: &str) -> bool {
    let is_id = |id: &str| id.len() == 12 && id.chars().all(|c| c.is_ascii_hexdigit());
    ["docker0", "docker_gwbridge"].contains(&name) || name.strip_prefix("br-").is_some_and(is_id)
}

/// Docker masquerades a container that dials its own published port.
fn is_to_itself(rule: &Rule) -> bool {
    Pattern::all_of(&rule.matches, Direction::Forward).iter().all(|pattern| {
        matches!(pattern.values(Key::From), [(_, only)] if only.is_single())
            && pattern.values(Key::From) == pattern.values(Key::To)
    })
}
