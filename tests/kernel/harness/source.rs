//! Writes a source in a line or two.

use std::collections::BTreeMap;
use std::fmt;

/// Naming a rule or a set again replaces it.
#[derive(Clone)]
pub struct Source {
    defaults: String,
    sets: BTreeMap<String, String>,
    rules: BTreeMap<String, String>,
    nat: BTreeMap<String, String>,
}

impl Source {
    pub fn with_defaults(defaults: &str) -> Self {
        let (sets, rules, nat) = Default::default();
        Self { defaults: defaults.into(), sets, rules, nat }
    }

    /// Everything is allowed by default.
    pub fn open() -> Self {
        Self::with_defaults("inbound: allow")
    }

    /// Inbound traffic is denied by default.
    pub fn closed() -> Self {
        Self::with_defaults("inbound: deny")
    }

    /// All three directions are denied by default.
    pub fn sealed() -> Self {
        Self::with_defaults("inbound: deny, outbound: deny, forward: deny")
    }

    pub fn allow(&self, name: &str, matching: &str) -> Self {
        self.rule(name, &format!("match: {{ {matching} }}"))
    }

    pub fn deny(&self, name: &str, matching: &str) -> Self {
        self.rule(name, &format!("action: deny, match: {{ {matching} }}"))
    }

    /// One allow rule for each port, named `port-N`.
    pub fn allow_each(&self, ports: impl IntoIterator<Item = u16>) -> Self {
        ports.into_iter().fold(self.clone(), |source, port| {
            source.allow(&format!("port-{port}"), &format!("port: {port}"))
        })
    }

    pub fn rule(&self, name: &str, keys: &str) -> Self {
        let mut source = self.clone();
        source.rules.insert(name.into(), keys.into());
        source
    }

    pub fn nat(&self, name: &str, keys: &str) -> Self {
        let mut source = self.clone();
        source.nat.insert(name.into(), keys.into());
        source
    }

    pub fn set(&self, name: &str, members: &[impl ToString]) -> Self {
        let members: Vec<_> = members.iter().map(ToString::to_string).collect();
        let mut source = self.clone();
        source.sets.insert(name.into(), members.join(", "));
        source
    }

    /// A set of host names, from the `keys` of its one entry.
    pub fn names(&self, name: &str, keys: &str) -> Self {
        self.set(name, &[format!("{{ {keys} }}")])
    }

    pub fn without(&self, name: &str) -> Self {
        let mut source = self.clone();
        source.rules.remove(name).or_else(|| source.nat.remove(name)).expect("no such rule");
        source
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "defaults: {{ {} }}", self.defaults)?;
        if !self.sets.is_empty() {
            writeln!(f, "sets:")?;
        }
        for (name, members) in &self.sets {
            writeln!(f, "  {name}: [{members}]")?;
        }
        writeln!(f, "rules:{}", if self.rules.is_empty() { " []" } else { "" })?;
        let entry = |(name, keys)| format!("  - {{ name: {name}, {keys} }}\n");
        f.write_str(&String::from_iter(self.rules.iter().map(entry)))?;
        if self.nat.is_empty() {
            return Ok(());
        }
        write!(f, "nat:\n{}", String::from_iter(self.nat.iter().map(entry)))
    }
}
