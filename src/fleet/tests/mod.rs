//! Sources for many hosts, without a kernel.

mod agreement;
mod circumstances;
mod findings;
mod nat;
pub mod random;
mod reach;

use super::*;
use crate::plan::{Feeds, Unattended};
use crate::policy::hosts::Labels;

fn read(text: &str) -> Source {
    Source::from_files(&[("a.yaml", text.as_bytes())]).unwrap()
}

/// For hosts without pins.
pub fn terms() -> Terms<'static> {
    Terms { pins: &[], feeds: Feeds::default(), unattended: Unattended::Additions, now: now() }
}

fn now() -> jiff::Timestamp {
    "2030-01-01T00:00:00Z".parse().unwrap()
}

/// About nothing yet.
fn question() -> super::reach::Question {
    let (services, labels) = Default::default();
    super::reach::Question {
        services,
        family: None,
        from: None,
        to: None,
        labels,
        user: None,
        now: now(),
    }
}
