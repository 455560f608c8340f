//! A wall clock that only fwagent sees, through libfaketime. The time since boot runs on as usual.

use super::host::Host;
use super::run::{run, write};
use super::sandbox::LAB;

pub struct Clock(());

impl Host {
    /// For every command and daemon that starts from now on.
    pub fn fake_clock(&self) -> Clock {
        // libfaketime names files there after process ids, which repeat from test to test.
        run("mount -t tmpfs tmpfs /dev/shm");
        let library = run("faketime -m -f +0 printenv LD_PRELOAD");
        let settings = "FAKETIME_NO_CACHE=1 FAKETIME_DONT_FAKE_MONOTONIC=1 NO_FAKE_STAT=1";
        let wrapper = format!(
            "env LD_PRELOAD={} FAKETIME_TIMESTAMP_FILE={LAB}/clock {settings}",
            library.trim()
        );
        self.wrapper.set(wrapper).unwrap();
        let clock = Clock(());
        clock.set("+0");
        clock
    }
}

impl Clock {
    /// How far it is from the real time: `+2h`, `-365d`.
    pub fn set(&self, offset: &str) {
        eprintln!("# clock {offset}");
        write(format!("{LAB}/clock"), format!("{offset}\n"));
    }
}
