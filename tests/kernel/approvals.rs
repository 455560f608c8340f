//! Approval files and the `approve` command.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::time::Duration;

use crate::harness::*;

fn with_web() -> Source {
    Source::closed().allow("web", "port: 80")
}

fn stage_removal_of_web(host: &Host) -> Report {
    host.deploy(with_web());
    host.assert_open(&[inbound(80)]);
    host.commit(Source::closed());
    host.sync().waits(&["remove"])
}

#[test]
fn a_file_approves_its_plan_and_is_left_as_it_was() {
    scenario(|host| {
        let plan = stage_removal_of_web(host).plan_id();
        let content = format!("plan: {plan}\napprover: netops\nreason: CHG-1042\n");
        host.drop_approval("any name.yaml", &content);
        let path = format!("{APPROVALS}/any name.yaml");
        let written = fs::metadata(&path).unwrap().modified().unwrap();

        assert_eq!(host.sync().settled().removed[0].name.as_deref(), Some("web"));
        host.assert_closed(&[inbound(80)]);

        let later = host.sync();
        assert_eq!(later.approval("any name.yaml").state, "spent");
        assert!(later.alerts.is_empty());
        assert_eq!(read(&path), content);
        assert_eq!(fs::metadata(&path).unwrap().modified().unwrap(), written);
        host.fwagent("log").exits(0).says("netops").says("CHG-1042").says("web");
    });
}

#[test]
fn a_fleet_file_approves_the_items_that_this_host_has() {
    scenario(|host| {
        host.deploy(with_web().allow("api", "port: 81"));
        host.assert_open(&[inbound(80)]);
        host.commit(Source::closed());
        let web = host.sync().item_id("web");

        // The first id belongs to some other host, and looks like a number to YAML.
        host.drop_approval("fleet.yaml", format!("items: [12345678e9012345, {web}]"));
        host.sync().waits(&["remove"]);
        host.assert_closed(&[inbound(80)]);
        host.assert_open(&[inbound(81)]);
    });
}

#[test]
fn ids_do_not_depend_on_the_host_the_commit_handles_or_counters() {
    scenario(|host| {
        let ids = || {
            host.add_by_hand("input tcp dport { 9000, 9001 } counter accept");
            let report = host.sync();
            (report.plan_id(), report.item_id("web"), report.item_id("9000"))
        };
        stage_removal_of_web(host);
        let first = ids();
        host.assert_open(&[inbound(80), inbound(9000)]);
        assert_eq!(host.sync().plan_id(), first.0);

        host.reboot();
        fs::remove_dir_all(STATE).unwrap();
        nix::unistd::sethostname("web-04").unwrap();
        host.deploy(Source::closed().allow_each(1000..1003));
        stage_removal_of_web(host);
        assert_eq!(ids(), first);
    });
}

#[test]
fn an_unrelated_commit_does_not_void_an_approval() {
    scenario(|host| {
        let plan = stage_removal_of_web(host).plan_id();
        host.commit(Source::closed().allow("metrics", "port: 9100"));
        host.drop_approval("change.yaml", format!("plan: {plan}"));

        host.sync().settled();
        host.assert_open(&[inbound(9100)]);
        host.assert_closed(&[inbound(80)]);
    });
}

#[test]
fn a_new_nonce_makes_a_new_approval() {
    scenario(|host| {
        for nonce in ["first", "second"] {
            let plan = stage_removal_of_web(host).plan_id();
            host.drop_approval("change.yaml", format!("plan: {plan}\nnonce: {nonce}"));
            host.sync().settled();
            host.assert_closed(&[inbound(80)]);
        }
    });
}

/// Learns the id that removing `web` will have, and leaves the rule in the source.
fn foresee_removal_of_web(host: &Host) -> String {
    let plan = stage_removal_of_web(host).plan_id();
    host.deploy(with_web());
    plan
}

#[test]
fn a_file_may_arrive_before_its_plan() {
    scenario(|host| {
        host.drop_approval("early.yaml", format!("plan: {}", foresee_removal_of_web(host)));
        assert_eq!(host.sync().settled().approval("early.yaml").state, "waiting");

        host.commit(Source::closed());
        host.sync().settled();
        host.assert_closed(&[inbound(80)]);
    });
}

#[test]
fn a_file_stops_waiting_after_the_ttl_unless_it_states_its_own_end() {
    scenario(|host| {
        let plan = foresee_removal_of_web(host);
        host.configure("reconcile.prune.approval_ttl", "1s");
        host.drop_approval("plain.yaml", format!("plan: {plan}"));
        eventually("it expires", || host.sync().approval("plain.yaml").state == "expired");

        // Writing it again does not restart the clock.
        host.drop_approval("plain.yaml", format!("plan: {plan}"));
        host.commit(Source::closed());
        host.sync().waits(&["remove"]);

        host.deploy(with_web());
        host.drop_approval("dated.yaml", format!("plan: {plan}\nexpires: 2999-01-01T00:00:00Z"));
        host.sync();
        std::thread::sleep(Duration::from_secs(2));
        host.commit(Source::closed());
        host.sync().settled();
    });
}

#[test]
fn an_expired_file_approves_nothing() {
    scenario(|host| {
        let plan = stage_removal_of_web(host).plan_id();
        host.drop_approval("late.yaml", format!("plan: {plan}\nexpires: 2020-01-31T00:00:00Z"));
        assert_eq!(host.sync().waits(&["remove"]).approval("late.yaml").state, "expired");
    });
}

#[test]
fn this_mornings_approval_does_not_remove_tonights_emergency_rule() {
    scenario(|host| {
        let emergency = "input tcp dport 9000 accept comment emergency";
        host.deploy(Source::closed());
        host.add_by_hand(emergency);
        let report = host.sync();
        let (plan, item) = (report.plan_id(), report.item_id("9000"));
        host.delete_rules_named("emergency");
        host.sync().settled();

        host.drop_approval("seen.yaml", format!("plan: {plan}"));
        host.sync().settled();
        host.drop_approval("not-yet-seen.yaml", format!("items: [{item}]"));
        host.add_by_hand(emergency);
        for _ in 0..2 {
            assert_eq!(host.sync().plan_id(), plan);
        }
        host.assert_open(&[inbound(9000)]);

        host.drop_approval("afterwards.yaml", format!("plan: {plan}\nreason: reviewed"));
        host.sync().settled();
        host.assert_closed(&[inbound(9000)]);
    });
}

#[test]
fn drift_that_plan_has_shown_can_be_approved_by_file() {
    scenario(|host| {
        host.deploy(Source::closed());
        host.add_by_hand("input tcp dport 9000 accept");
        host.drop_approval("change.yaml", format!("plan: {}", host.plan().plan_id()));
        assert_eq!(host.sync().settled().removed.len(), 1);
    });
}

#[test]
fn five_removals_are_ordinary_and_six_are_suspect() {
    scenario(|host| {
        host.deploy(Source::closed().allow_each(81..=86));
        host.assert_open(&[inbound(86)]);
        host.commit(Source::closed().allow_each([86]));
        let report = host.sync();
        assert!(!report.staged().suspect && report.alert("prune-threshold").is_none());

        host.commit(Source::closed());
        let report = host.sync().alerts("prune-threshold");
        assert!(report.staged().suspect && report.staged().removals == 6);

        let plan = report.plan_id();
        let items = Vec::from_iter(report.items().iter().map(|item| item.id.clone())).join(", ");
        host.drop_approval("ordinary.yaml", format!("plan: {plan}"));
        host.drop_approval("too-few.yaml", format!("plan: {plan}\nmax_removals: 5"));
        host.drop_approval("by-item.yaml", format!("items: [{items}]"));
        let report = host.assert_untouched(|| host.sync().alerts("approval-rejected"));
        assert!(report.approval("ordinary.yaml").reason.as_ref().unwrap().contains("max_removals"));
        host.fwagent(&format!("approve {plan}")).exits(1).says("--max-removals");

        host.drop_approval("deliberate.yaml", format!("plan: {plan}\nmax_removals: 6"));
        host.sync().settled();
        host.assert_closed(&[inbound(86)]);
    });
}

#[test]
fn set_members_count_towards_the_threshold() {
    scenario(|host| {
        host.configure("reconcile.prune.alert_threshold", 2);
        let source = Source::closed().allow("web", "port: 80, from: staff");
        host.deploy(source.set("staff", &["192.0.2.1", "192.0.2.2", "192.0.2.3", "192.0.2.4"]));

        host.commit(source.set("staff", &["192.0.2.1"]));
        let report = host.sync().alerts("prune-threshold");
        assert!(report.staged().suspect && report.staged().removals == 3);
    });
}

#[test]
fn a_symlink_or_a_file_that_others_can_write_is_rejected() {
    scenario(|host| {
        let content = format!("plan: {}", stage_removal_of_web(host).plan_id());
        write("elsewhere.yaml", &content);
        symlink(format!("{LAB}/elsewhere.yaml"), format!("{APPROVALS}/link.yaml")).unwrap();
        for (file, mode) in [("group.yaml", 0o664), ("world.yaml", 0o646)] {
            write("loose.yaml", &content);
            fs::set_permissions("loose.yaml", fs::Permissions::from_mode(mode)).unwrap();
            fs::rename("loose.yaml", format!("{APPROVALS}/{file}")).unwrap();
        }

        let report = host.sync().waits(&["remove"]).alerts("approval-rejected");
        for file in ["link.yaml", "group.yaml", "world.yaml"] {
            assert_eq!(report.approval(file).state, "rejected");
            assert!(report.approval(file).reason.is_some());
        }
    });
}

#[test]
fn a_folder_that_others_can_write_approves_nothing() {
    scenario(|host| {
        let plan = stage_removal_of_web(host).plan_id();
        host.drop_approval("change.yaml", format!("plan: {plan}"));
        fs::set_permissions(APPROVALS, fs::Permissions::from_mode(0o1777)).unwrap();
        host.sync().waits(&["remove"]).alerts("approval-rejected");
    });
}

#[test]
fn bad_files_are_reported_and_block_nothing() {
    scenario(|host| {
        let plan = stage_removal_of_web(host).plan_id();
        let bad = [
            ("empty.yaml", String::new()),
            ("syntax.yaml", "plan: [".into()),
            ("typo.yaml", format!("plan: {plan}\nexpire: 2020-01-01T00:00:00Z")),
            ("wildcard.yaml", "plan: \"*\"".into()),
            ("prefix.yaml", format!("plan: \"{plan:.8}\"")),
            ("both.yaml", format!("plan: {plan}\nitems: [{plan}]")),
            ("huge.yaml", format!("plan: {plan}\n{}", "# padding\n".repeat(120_000))),
        ];
        for (file, content) in &bad {
            write(format!("{APPROVALS}/{file}"), content);
        }
        nix::unistd::mkfifo(&*format!("{APPROVALS}/pipe.yaml"), nix::sys::stat::Mode::S_IRWXU)
            .unwrap();
        host.drop_approval("not-yaml.txt", format!("plan: {plan}"));

        let report = host.sync().waits(&["remove"]).alerts("approval-rejected");
        for file in bad.iter().map(|(file, _)| *file).chain(["pipe.yaml"]) {
            assert_eq!(report.approval(file).state, "rejected", "{file}");
        }
        assert!(report.approval("typo.yaml").reason.as_ref().unwrap().contains("expires"));

        host.drop_approval("good.yaml", format!("\u{feff}plan:  {plan} \r\n"));
        host.sync().settled();
    });
}

#[test]
fn approve_leaves_a_file_that_only_root_can_write_and_logs_the_reason() {
    scenario(|host| {
        let plan = stage_removal_of_web(host).plan_id();
        host.fwagent(&format!("approve {plan} --reason CHG-7")).exits(0).says("web");
        host.assert_closed(&[inbound(80)]);

        let files = fs::read_dir(APPROVALS).unwrap().map(|entry| entry.unwrap().path());
        let file = files.into_iter().find(|file| read(file).contains("CHG-7")).unwrap();
        assert_eq!(fs::metadata(file).unwrap().mode() & 0o022, 0);
        host.fwagent("log").exits(0).says("CHG-7");
    });
}

#[test]
fn approve_can_print_the_file_instead() {
    scenario(|host| {
        let plan = stage_removal_of_web(host).plan_id();
        let print = || host.fwagent(&format!("approve {plan} --print")).exits(0).says("nonce");
        let printed = host.assert_untouched(print).says("expires");
        host.sync().waits(&["remove"]);

        host.drop_approval("printed.yaml", printed.stdout);
        host.sync().settled();
    });
}

#[test]
fn approve_refuses_an_id_that_is_not_waiting_and_leaves_no_file() {
    scenario(|host| {
        let plan = stage_removal_of_web(host).plan_id();
        let files = || fs::read_dir(APPROVALS).unwrap().count();
        let before = files();
        host.assert_untouched(|| {
            host.fwagent("approve 0123456789abcdef").exits(1).says(&plan);
            host.fwagent("approve --item 0123456789abcdef").exits(1).says("0123456789abcdef");
            host.fwagent("approve").exits(2);
        });
        assert_eq!(files(), before);
    });
}

#[test]
fn approve_applies_what_was_shown_without_fetching() {
    scenario(|host| {
        host.configure("source", json!({ "url": format!("file://{REPO}") }));
        host.assert_open(&[inbound(81)]);
        let report = stage_removal_of_web(host);
        host.commit(Source::closed().allow("unseen", "port: 81"));

        host.approve(&report);
        host.assert_closed(&[inbound(80), inbound(81)]);
    });
}
