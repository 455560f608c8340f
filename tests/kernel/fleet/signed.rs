//! Approval files in the source, which count only by their signatures.

use super::*;

const FOLDER: &str = "/run/lab/repo/.approvals";

/// A host where the removal of port 8443 waits, and the approval for that. Alice has two keys, and
/// her first stands under another name too.
fn waiting(host: &Host, signatures: u32) -> String {
    ["alice", "alice2", "bob", "mallory"].into_iter().for_each(ssh_keygen);
    let names = [("admin", "alice"), ("Alice", "alice"), ("alice", "alice2"), ("bob", "bob")];
    write(
        "signers",
        names.map(|(name, key)| format!("{name} {}", read(format!("{key}.pub")))).concat(),
    );
    host.configure(
        "reconcile.prune",
        json!({ "signers": format!("{LAB}/signers"), "signatures": signatures }),
    );
    host.deploy(Source::closed().allow_each([8443]));
    host.assert_open(&[inbound(8443)]);
    host.commit(Source::closed());
    printed_approval(host, "")
}

/// Makes `text` the only approval in the source, with one signature by each key.
fn push(host: &Host, text: &str, keys: &[&str], namespace: &str) {
    let _ = std::fs::remove_dir_all(FOLDER);
    write(format!("{FOLDER}/change.yaml"), text);
    for (at, key) in keys.iter().enumerate() {
        run(&format!("ssh-keygen -Y sign -n {namespace} -f {key} {FOLDER}/change.yaml"));
        run(&format!("mv {FOLDER}/change.yaml.sig {FOLDER}/change.yaml.{at}.sig"));
    }
    host.commit_work_tree();
}

#[track_caller]
fn assert_does_nothing(host: &Host, state: &str, reason: &str) {
    let report = host.sync().waits(&["remove"]);
    let ruling = report.approval("change.yaml");
    assert!(
        ruling.state == state && ruling.reason.as_ref().unwrap().contains(reason),
        "{ruling:?}"
    );
    host.assert_open(&[inbound(8443)]);
}

#[test]
fn a_signed_approval_counts_once_and_only_as_two_people_signed_it() {
    scenario(|host| {
        let approval = waiting(host, 2);
        let sign = |text: &str, keys: &[&str]| push(host, text, keys, "fwagent-approval");
        for keys in [&[][..], &["alice"], &["alice", "alice"], &["alice", "alice2"]] {
            sign(&approval, keys);
            assert_does_nothing(host, "waiting", "it needs 2 different signers");
        }
        sign(&approval, &["alice", "mallory"]);
        assert_does_nothing(host, "rejected", "is not a signature by a key in");
        push(host, &approval, &["alice", "bob"], "git");
        assert_does_nothing(host, "rejected", "was not signed with `-n fwagent-approval`");

        let (before, after) = approval.split_once("expires: ").unwrap();
        let rest = after.split_once('\n').unwrap().1;
        sign(&format!("{before}expires: 2001-01-01T00:00:00Z\n{rest}"), &["alice", "bob"]);
        assert_does_nothing(host, "expired", "2001");
        write(format!("{FOLDER}/change.yaml"), &approval);
        host.commit_work_tree();
        assert_does_nothing(host, "rejected", "has been edited");
        sign(&format!("{before}{rest}"), &["alice", "bob"]);
        assert_does_nothing(host, "rejected", "must have `expires`");

        sign(&approval, &["mallory", "alice2", "bob"]);
        host.sync().settled();
        host.assert_closed(&[inbound(8443)]);
        host.fwagent("log").says("alice, bob");

        run(&format!("rm -r {FOLDER}"));
        host.deploy(Source::closed().allow_each([8443]));
        host.commit(Source::closed());
        sign(&format!("# Once more\n{approval}"), &["alice", "bob"]);
        assert_does_nothing(host, "spent", "spent on 1 item");
        std::fs::remove_file(format!("{STATE}/state.json")).unwrap();
        assert_does_nothing(host, "expired", "the record of what it was spent on is lost");
    });
}

#[test]
fn a_signed_approval_needs_a_host_that_takes_them_and_covers_no_hand_edit_or_pin() {
    scenario(|host| {
        let approval = waiting(host, 1);
        push(host, &approval, &["bob"], "fwagent-approval");
        run("chmod o+w signers");
        assert_does_nothing(host, "rejected", "writable by others");
        run("chmod o-w signers");
        let prune = serde_json::from_str::<serde_json::Value>(&read(CONFIG)).unwrap()["reconcile"]
            ["prune"]
            .take();
        host.configure("reconcile.prune", json!({}));
        let unread = host.sync().waits(&["remove"]);
        assert!(unread.approvals.iter().all(|it| it.file.starts_with(APPROVALS)));

        host.add_by_hand("input tcp dport 9000 accept");
        host.pin(&[22]);
        let ids = Vec::from_iter(host.sync().items().iter().map(|item| format!("'{}'", item.id)));
        host.configure("reconcile.prune", prune);
        push(
            host,
            &format!("items: [{}]\nexpires: 2999-01-01T00:00:00Z", ids.join(", ")),
            &["bob"],
            "fwagent-approval",
        );
        host.sync().waits(&["drift", "unpin"]);
        host.assert_open(&[inbound(9000), inbound(8080)]);
        host.assert_closed(&[inbound(8443)]);
    });
}
