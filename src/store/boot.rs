//! Which boot this is, and when it began.

use std::fs;

use jiff::{SignedDuration, Timestamp};

use crate::plan::records::Boot;

pub fn current() -> Option<Boot> {
    let uptime = fs::read_to_string("/proc/uptime").ok()?;
    let uptime = SignedDuration::try_from_secs_f64(uptime.split(' ').next()?.parse().ok()?);
    Some(Boot { id: id(), time: Timestamp::now().checked_sub(uptime.ok()?).ok()? })
}

pub fn id() -> String {
    fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default().trim().to_owned()
}
