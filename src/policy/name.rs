//! Names that are safe to write into the kernel and to read back with `nft`.

use std::fmt;
use std::str::FromStr;

/// The name of a rule or a pin. It becomes a kernel comment, which `nft` prints between quotes.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RuleName(String);

/// The name of an address set. It becomes part of an `nft` identifier.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SetName(String);

impl RuleName {
    /// A name that no source can give to a rule.
    pub fn reserved(text: &str) -> Self {
        Self(format!("${text}"))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl SetName {
    /// A valid name that is close to `text`, and leaves room for a number behind it.
    pub fn like(text: &str) -> String {
        let plain = |c: char| if c.is_ascii_alphanumeric() { c.to_ascii_lowercase() } else { '-' };
        let name = String::from_iter(text.chars().map(plain).take(50));
        if name.parse::<Self>().is_ok() { name } else { format!("hosts-{name}") }
    }
}

impl FromStr for RuleName {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if text.is_empty() || text.len() > 100 {
            Err("a name has 1 to 100 bytes")
        } else if text.chars().any(|c| c.is_control() || matches!(c, '"' | '\\' | '$')) {
            Err("a name cannot hold control characters, `\"`, `\\` or `$`")
        } else {
            Ok(Self(text.to_owned()))
        }
    }
}

impl FromStr for SetName {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let plain = |c: char| c.is_ascii_alphanumeric() || matches!(c, '-' | '_' | '.');
        if text.len() <= 64
            && text.starts_with(|c: char| c.is_ascii_alphabetic())
            && text.chars().all(plain)
        {
            Ok(Self(text.to_owned()))
        } else {
            Err(
                "a set's name starts with a letter and has at most 64 letters, digits, `-`, `_` or `.`",
            )
        }
    }
}

impl fmt::Display for RuleName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

impl fmt::Display for SetName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}
