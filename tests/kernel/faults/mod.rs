//! Kills, bad disks, damaged files, clock jumps and lost events. See docs/faults.md.

mod answers;
mod change;
mod clock;
mod damage;
mod disk;
mod events;
mod kills;
mod traffic;

use crate::harness::*;

fn without_admin() -> Source {
    let source = Source::closed().set("staff", &[CLIENT]).allow("db", "port: 5432, from: staff");
    source.allow("web", "port: 80")
}

fn with_admin() -> Source {
    without_admin().allow("admin", "port: 81")
}

/// Leaves port 81 staged for removal and port 9000 added by hand. Gives the removal's id.
fn leave_things_waiting(host: &Host) -> String {
    host.deploy(with_admin());
    run(&format!("find {APPROVALS} -type f -delete"));
    host.add_by_hand("input tcp dport 9000 accept");
    host.commit(without_admin());
    host.sync().waits(&["drift", "remove"]).item_id("admin")
}

fn approve_by_file(host: &Host, item: &str) {
    host.drop_approval("change.yaml", format!("items: [\"{item}\"]"));
}

fn kill_right_after_the_commit(host: &Host, command: &str) {
    let generation = host.generation();
    let run = host.fwagent_stepwise(command, |_| {
        if host.generation() == generation { Then::Continue } else { Then::Kill }
    });
    assert_eq!(run.code, None);
}
