//! A staged item shows what it would break.

mod counting;
mod usage;
