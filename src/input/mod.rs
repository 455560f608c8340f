//! What people write, read into types: YAML files, matches and command-line flags.
//!
//! A [`File`] yields a tree of [`Node`]s. Scalars stay text until a field says what they are, so
//! `name: no` is a name and `port: 022` is refused. Every failure is a [`Problem`] with its line.

mod address;
mod expansion;
mod fields;
mod file;
mod flags;
mod matching;
mod node;
mod packet;
mod problem;
mod selector;
mod service;
mod yaml;

#[cfg(test)]
mod tests;

pub use expansion::Expansion;
pub use fields::Fields;
pub use file::File;
pub use flags::{match_from_flags, packet_from_flags, services_from_flags};
pub use node::{Entry, Node};
pub use problem::{Fault, Problem};

pub(crate) use address::Members;
pub(crate) use matching::{MATCH_KEYS, NameSet, Scope};
pub(crate) use node::whole_number;
pub(crate) use problem::{Warnings, without_credentials};
pub(crate) use selector::{labels, selector};
pub(crate) use service::{port as read_port, read_definition as read_service};
pub(crate) use yaml::documents;
