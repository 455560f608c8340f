//! A large ruleset is stored in pieces, and a change adds only its own.

use std::collections::BTreeMap;
use std::fs;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use crate::harness::*;

const PORTS: Range<u16> = 20_000..23_000;

/// A source with one rule for each of `ports`.
pub fn many(ports: Range<u16>) -> String {
    let rule = |port| format!("- {{ name: port-{port}, match: {{ port: {port} }} }}\n");
    format!("rules:\n{}", String::from_iter(ports.map(rule)))
}

/// The files of the state folder and of its snapshots.
fn files() -> Vec<PathBuf> {
    let folders = [STATE.into(), format!("{STATE}/snapshots")].map(|it| fs::read_dir(it).unwrap());
    let paths = folders.into_iter().flatten().map(|entry| entry.unwrap().path());
    paths.filter(|path| path.is_file()).collect()
}

/// The bytes that `work` adds to those files, or writes to new ones.
fn written(work: impl FnOnce()) -> u64 {
    // An open file keeps its inode from being used again.
    let open = Vec::from_iter(files().iter().map(|path| fs::File::open(path).unwrap()));
    let size = |file: fs::Metadata| (file.ino(), file.len());
    let before = BTreeMap::from_iter(open.iter().map(|file| size(file.metadata().unwrap())));
    work();
    let after = BTreeMap::from_iter(files().iter().map(|path| size(path.metadata().unwrap())));
    after.iter().map(|(inode, len)| len - before.get(inode).unwrap_or(&0)).sum()
}

fn add(host: &Host, port: u16) {
    write(
        format!("{REPO}/more-{port}.yaml"),
        format!("rules: [{{ name: more-{port}, match: {{ port: {port} }} }}]"),
    );
    host.commit_work_tree();
    host.sync().settled();
}

#[test]
#[ignore = "needs root, or net.core.wmem_max of 16 MiB"]
fn a_pass_writes_in_proportion_to_its_change() {
    scenario_with(Privilege::RootIfPossible, |host| {
        host.deploy(many(PORTS));
        let whole = fs::metadata(format!("{STATE}/current.pieces")).unwrap().len();
        assert!(written(|| add(host, 80)) < whole / 8);
        host.assert_open(&[inbound(80), inbound(20_001)]);
        assert!(written(|| drop(host.sync().settled())) < 4096);
    });
}

#[test]
#[ignore = "needs root, or net.core.wmem_max of 16 MiB"]
fn any_one_snapshot_restores_by_itself() {
    scenario_with(Privilege::RootIfPossible, |host| {
        host.assert_open(&[inbound(81), inbound(82)]);
        host.deploy(many(PORTS));
        add(host, 80);
        let expected = host.contents();
        add(host, 81);
        let id = host.snapshots().remove(0);
        add(host, 82);

        let is_other = |path: &PathBuf| !path.to_str().unwrap().contains(&format!("/{id:0>6}."));
        files().into_iter().filter(is_other).for_each(|path| fs::remove_file(path).unwrap());
        host.reboot();
        host.fwagent(&format!("rollback --to {id}")).exits(0);
        host.assert_contents(&expected);
        host.assert_open(&[inbound(80), inbound(22_999)]);
        host.assert_closed(&[inbound(81), inbound(82)]);
    });
}

#[test]
#[ignore = "needs root, or net.core.wmem_max of 16 MiB"]
fn a_spoiled_pack_is_never_loaded_and_the_next_snapshot_does_without_it() {
    scenario_with(Privilege::RootIfPossible, |host| {
        host.assert_open(&[inbound(81)]);
        host.deploy(many(PORTS));
        add(host, 80);
        let path = format!("{STATE}/snapshots/current.pieces");
        let mut pack = fs::read(&path).unwrap();
        let middle = pack.len() / 2;
        pack[middle] ^= 1;
        fs::write(&path, pack).unwrap();
        let id = host.snapshots().remove(0);
        host.assert_untouched(|| {
            host.fwagent(&format!("rollback --to {id}")).exits(1).says("spoiled")
        });

        add(host, 81);
        host.fwagent("rollback").exits(0);
        host.assert_open(&[inbound(80), inbound(21_500)]);
        host.assert_closed(&[inbound(81)]);
    });
}

#[test]
#[ignore = "needs root, or net.core.wmem_max of 16 MiB"]
fn a_sync_through_the_daemon_replaces_a_lost_pack() {
    scenario_with(Privilege::RootIfPossible, |host| {
        host.assert_open(&[inbound(81)]);
        host.configure("source.interval", "1h");
        host.deploy(many(PORTS));
        let daemon = host.start_daemon();
        add(host, 80);
        let is_pack = |path: &PathBuf| {
            path.to_str().unwrap().contains("/last-seen.") && path.extension().unwrap() == "pieces"
        };
        fs::remove_file(files().into_iter().find(is_pack).unwrap()).unwrap();
        host.sync();
        daemon.stop(nix::sys::signal::Signal::SIGTERM);

        host.reboot();
        host.fwagent("restore").exits(0);
        host.assert_open(&[inbound(80)]);
        host.assert_closed(&[inbound(81)]);
    });
}

/// The archive, which keeps the hard links, was written by 0.2.0 and is never regenerated.
#[test]
#[ignore = "needs root, or net.core.wmem_max of 16 MiB"]
fn a_state_folder_of_format_2_is_restored_understood_and_rolled_back() {
    let saved = include_bytes!("../formats/2/state.tar.gz");
    scenario_with(Privilege::RootIfPossible, |host| {
        host.assert_open(&[inbound(81)]);
        write("state.tar.gz", saved);
        fs::create_dir_all(STATE).unwrap();
        run(&format!("tar --extract --no-same-owner --file state.tar.gz --directory {STATE}"));
        host.commit(Source::closed().allow_each(20_000..21_100).allow("more-80", "port: 80"));

        host.fwagent("restore").exits(0);
        host.assert_open(&[inbound(22), inbound(80), inbound(9000), inbound(21_099)]);
        host.assert_closed(&[inbound(81)]);
        assert_eq!(host.status().waits(&["drift"]).item_id("9000"), "9d9d45f1bfd452cf");
        assert!(!host.sync().changed);

        host.fwagent("rollback --to 2").exits(0);
        host.assert_open(&[inbound(9000), inbound(20_000)]);
        host.assert_closed(&[inbound(80)]);
    });
}
