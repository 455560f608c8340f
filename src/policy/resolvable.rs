//! What a rule names, and only the host that gets it can turn into numbers.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// For how long a name keeps an address that has not been seen again, unless the source says.
pub const USUAL_KEEP: Duration = Duration::from_secs(3600);

/// A name in the DNS, in lower case and without a final dot.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct HostName(String);

/// A user or a group, by its name or its id.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Account(String);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Resolvable {
    Name(HostName),
    User(Account),
    Group(Account),
    /// The network of this host that has this address.
    Network(IpAddr),
}

impl HostName {
    /// It becomes part of a set's name, of which the kernel takes 255 bytes.
    const LONGEST: usize = 240;

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl Account {
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// The id, if that is what it is.
    pub fn id(&self) -> Option<u32> {
        self.0.parse().ok()
    }
}

impl Resolvable {
    pub fn is_name(&self) -> bool {
        matches!(self, Self::Name(_))
    }
}

impl FromStr for HostName {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let name = text.strip_suffix('.').unwrap_or(text).to_ascii_lowercase();
        let is_plain = |c: char| c.is_ascii_alphanumeric() || matches!(c, '-' | '_');
        let is_label = |label: &str| (1..=63).contains(&label.len()) && label.chars().all(is_plain);
        // The resolver would read such a name as an address, in decimal, octal or hex.
        let is_number = |label: &str| {
            label.bytes().all(|byte| byte.is_ascii_digit()) || label.starts_with("0x")
        };
        if name.contains('*') {
            Err("a wildcard cannot be looked up; list each name")
        } else if !name.is_ascii() {
            Err("write an international name in its `xn--` form")
        } else if name.parse::<ipnet::IpNet>().is_ok() || name.parse::<IpAddr>().is_ok() {
            Err("this is an address, so it goes in the set itself")
        } else if name.len() > Self::LONGEST {
            Err("a host name has at most 240 characters")
        } else if !name.split('.').all(is_label) || name.rsplit('.').next().is_some_and(is_number) {
            Err("a host name is written like `api.example.com`, with no scheme, port or path")
        } else {
            Ok(Self(name))
        }
    }
}

impl TryFrom<String> for HostName {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}

impl FromStr for Account {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_.@$\\ ".contains(c);
        if !(1..=64).contains(&text.len()) || !text.chars().all(is_plain) || text.starts_with('-') {
            return Err("a user or a group is a name of at most 64 characters, or an id");
        }
        let is_id = text.parse::<u32>().is_ok_and(|id| id < u32::MAX && id.to_string() == text);
        if text.bytes().all(|byte| byte.is_ascii_digit()) && !is_id {
            return Err("an id is a number below 4294967295, with no leading zero");
        }
        Ok(Self(text.into()))
    }
}

impl fmt::Display for HostName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

impl fmt::Display for Account {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

/// `api.example.com`, `user shop`
impl fmt::Display for Resolvable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Name(name) => name.fmt(f),
            Self::User(user) => write!(f, "user {user}"),
            Self::Group(group) => write!(f, "group {group}"),
            Self::Network(address) => write!(f, "the network of {address}"),
        }
    }
}
