//! What a released version has stored must open whole in every later one.
//!
//! Each folder in `tests/formats` was written by the version that introduced its format, on a
//! little-endian host. They are never regenerated.

use crate::harness::*;

#[test]
fn a_state_folder_of_format_1_is_restored_understood_and_rolled_back() {
    let saved = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/formats/1");
    scenario(|host| {
        host.assert_open(&[inbound(81)]);
        copy(format!("{saved}/state").as_ref(), STATE.as_ref());
        copy(format!("{saved}/approvals").as_ref(), APPROVALS.as_ref());
        host.commit(read(format!("{saved}/policy.yaml")));

        host.fwagent("restore").exits(0);
        host.assert_open(&[inbound(22), inbound(80), inbound(9000)]);
        host.assert_closed(&[inbound(81)]);
        host.fwagent("log").says("CHG-1");

        let status = host.status().waits(&["drift"]);
        assert!(status.held);
        assert_eq!(status.item_id("9000"), "c25d7a9b90f373b7");
        assert_eq!(status.approval("change.yaml").state, "spent");

        host.fwagent("rollback").exits(0);
        host.fwagent("resume").exits(0);
        host.sync().waits(&["drift", "remove"]);
        host.assert_open(&[inbound(81)]);
    });
}

fn copy(from: &std::path::Path, to: &std::path::Path) {
    if from.is_file() {
        return write(to, std::fs::read(from).unwrap());
    }
    for entry in std::fs::read_dir(from).unwrap().map(Result::unwrap) {
        copy(&entry.path(), &to.join(entry.file_name()));
    }
}
