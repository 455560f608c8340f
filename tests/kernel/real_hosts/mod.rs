//! Rules that depend on more than a packet's headers: the time, the DNS, its sender, its connection.

mod connections;
mod expiry;
mod helpers;
mod ipsec;
mod names;
mod users;
