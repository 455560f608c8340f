//! Sources for many hosts, without a kernel.

mod agreement;
mod findings;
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
    Terms { pins: &[], feeds: Feeds::default(), unattended: Unattended::Additions }
}
