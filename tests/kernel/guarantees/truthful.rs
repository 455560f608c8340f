//! G13: a command says what it has changed, and what it offers does what it says.

use nix::sys::signal::Signal;

use crate::harness::*;

fn with_web() -> Source {
    Source::closed().allow("web", "port: 80")
}

fn with_db() -> Source {
    with_web().allow("db", "port: 5432")
}

fn from(Address { v4, v6, .. }: Address) -> String {
    format!("--from {v4},{v6}")
}

#[test]
fn g13_nothing_was_changed_is_true_wherever_the_disk_fills() {
    scenario(|host| {
        let disk = SmallDisk::mount(STATE);
        host.deploy(with_db());
        host.commit(with_web().allow("api", "port: 81"));
        host.fwagent("hold").exits(0);
        run(&format!("cp -a {STATE} held"));
        host.fwagent("resume").exits(0);
        run(&format!("cp -a {STATE} waiting"));
        let approve = format!("approve {}", host.status().plan_id());

        let mut denials = 0;
        for (state, command) in [
            ("held", "resume"),
            ("waiting", &approve),
            ("waiting", "disable"),
            ("waiting", "block --port 80"),
        ] {
            for chosen in 0.. {
                run(&format!("find {STATE} {APPROVALS} -mindepth 1 -delete"));
                run(&format!("cp -a {state}/. {STATE}"));
                host.reboot();
                host.fwagent("restore").exits(0);
                let mut steps = 0..;
                let said = host.truthfully(|| {
                    host.fwagent_stepwise(command, |step| {
                        if step != Step::Draft && steps.next() == Some(chosen) {
                            disk.fill();
                        }
                        Then::Continue
                    })
                });
                denials += usize::from(said.stderr.contains("Nothing was changed"));
                if steps.start <= chosen {
                    break;
                }
                disk.free();
            }
        }
        assert!(denials > 0, "no command failed");
    });
}

#[test]
fn g13_an_approve_that_fails_takes_its_file_back() {
    scenario(|host| {
        host.deploy(with_db());
        let Some(daemon) = host.start_locking_daemon() else { return };
        host.commit(with_web());
        let approve = format!("approve {}", host.sync().plan_id());

        daemon.freeze();
        host.truthfully(|| host.fwagent(&approve)).exits(1).says("Nothing was changed");
        daemon.signal(Signal::SIGCONT);
        host.sync().waits(&["remove"]);
        host.assert_open(&[inbound(5432)]);
    });
}

#[test]
fn g13_a_confirm_that_cannot_be_saved_confirms_nothing() {
    scenario(|host| {
        let disk = SmallDisk::mount(STATE);
        host.deploy(with_db());
        let _daemon = host.start_daemon();
        host.commit(with_web());
        host.fwagent(&format!("approve {} --confirm-within 1h", host.sync().plan_id())).exits(0);

        disk.fill();
        host.fwagent("confirm").exits(1).says("Nothing was changed");
        disk.free();
        host.fwagent("sync").exits(3).says("undoes itself");
    });
}

#[test]
fn g13_a_resume_that_cannot_apply_says_that_the_hold_has_ended() {
    scenario(|host| {
        let disk = SmallDisk::mount(STATE);
        host.deploy(with_web());
        host.fwagent("hold").exits(0);
        host.commit(with_db());
        host.sync();

        disk.fill();
        host.fwagent("resume")
            .exits(1)
            .says("The hold has ended, so")
            .never_says("Nothing was changed");
    });
}

#[test]
fn g13_an_allow_and_a_block_can_each_be_undone_alone() {
    scenario(|host| {
        let (blocked, allowed) = (inbound(80).from(STRANGER), inbound(9000));
        host.assert_open(&[blocked, allowed, inbound(9001)]);
        host.deploy(with_web());
        let before = host.contents();
        std::fs::rename(REPO, "gone").unwrap();

        for undoes_the_block_first in [true, false] {
            let block = host.fwagent(&format!("block {}", from(STRANGER))).exits(0).stdout;
            host.fwagent("allow --port 9000").exits(0);
            let allow = host.fwagent("status").stdout;
            let [first, second] =
                if undoes_the_block_first { [block, allow] } else { [allow, block] };

            host.paste(&first, "Undo it").exits(0).never_says("held");
            if undoes_the_block_first {
                host.assert_open(&[blocked, allowed]);
            } else {
                host.assert_closed(&[blocked, allowed]);
            }
            host.paste(&second, "Undo it").exits(0);
            host.assert_contents(&before);
        }
    });
}

#[test]
fn g13_revoke_leaves_what_an_apply_would_tidy_away() {
    scenario(|host| {
        let web = format!("match: {{ port: 80 }}, except: {{ from: [{STRANGER}] }}");
        let source = Source::closed().allow("api", "port: 81");
        host.deploy(source.rule("web", &web));
        host.commit(source);
        // This leaves the chain of the rule's exceptions empty and unused.
        host.delete_rules_named("web");
        host.sync();

        let before = host.contents();
        let allow = host.fwagent("allow --port 9000").exits(0).stdout;
        host.paste(&allow, "Undo it").exits(0);
        host.assert_contents(&before);
    });
}

#[test]
fn revoking_a_block_of_one_direction_leaves_the_same_block_of_another_whole() {
    scenario(|host| {
        host.deploy(Source::open());
        let block = |way| {
            host.fwagent(&format!("block --direction {way} --port 25 --reason spam")).exits(0)
        };
        block("inbound");
        block("published");
        let before = host.contents();
        for way in ["outbound", "forward"] {
            host.paste(&block(way).stdout, "Undo it").exits(0);
            host.assert_contents(&before);
        }
    });
}

#[test]
fn revoke_lists_the_emergency_rules_and_takes_no_other() {
    scenario(|host| {
        host.deploy(with_web());
        host.add_by_hand("input tcp dport 9001 accept");
        host.fwagent("allow --port 9000").exits(0);
        let status = host.status();

        let refused = |arguments| host.truthfully(|| host.fwagent(arguments)).exits(1);
        refused("revoke").says(&status.item_id("9000")).never_says("9001");
        refused(&format!("revoke {}", status.item_id("9001"))).says("no rule of `allow`");
    });
}

#[test]
fn a_plain_rollback_does_not_revive_a_revoked_block() {
    scenario(|host| {
        host.deploy(with_web());
        let block = host.fwagent(&format!("block {}", from(STRANGER))).exits(0).stdout;
        host.commit(with_db());
        host.sync();
        host.paste(&block, "Undo it").exits(0);

        host.fwagent("rollback").exits(0);
        assert!(host.rules_named("db").is_empty());
        host.assert_open(&[inbound(80).from(STRANGER)]);
    });
}

#[test]
fn g13_undoing_a_rollback_takes_out_the_hand_rules_that_it_brought_back_and_no_others() {
    scenario(|host| {
        host.assert_open(&[inbound(9000)]);
        host.deploy(with_web());
        host.add_by_hand("input tcp dport 9000 accept");
        host.approve(&host.sync());
        let rollback = host.fwagent("rollback").exits(0).stdout;
        host.add_by_hand("input tcp dport 9001 accept");

        host.paste(&rollback, "Undo this").exits(0);
        host.assert_closed(&[inbound(9000)]);
        host.assert_open(&[inbound(9001)]);
    });
}

#[test]
fn g13_status_offers_no_undo_that_would_do_something_else() {
    scenario(|host| {
        host.deploy(with_web());
        let before = host.contents();
        host.fwagent("disable").exits(0);
        host.paste(&host.fwagent("status").stdout, "Undo it").exits(0);
        host.assert_contents(&before);
        host.fwagent("status").never_says("Undo it");

        host.fwagent("disable").exits(0);
        host.fwagent("resume").exits(0);
        host.fwagent("status").exits(0).never_says("Undo it");
    });
}

#[test]
fn g13_an_automatic_undo_claims_no_approval_and_offers_no_way_back() {
    scenario(|host| {
        host.assert_open(&[outbound(5432)]);
        let database = format!("{}:5432", CLIENT.v4);
        host.deploy(Source::open());
        host.configure("verify", json!([{ "name": "db", "tcp": database, "timeout": "1s" }]));
        host.commit(Source::open().deny("no-db", "direction: outbound, port: 5432"));

        let approve = host.fwagent(&format!("approve {}", host.sync().plan_id())).exits(1);
        approve.says("Taken out").never_says("with approval").never_says("Nothing was changed");
        host.fwagent("status").says("so it was undone").never_says("Undo it");
    });
}

#[test]
fn g13_a_dry_run_shows_the_hold_that_there_is() {
    scenario(|host| {
        let staff = |members: &[Address]| {
            Source::closed().set("staff", members).allow("db", "port: 5432, from: staff")
        };
        host.deploy(staff(&[CLIENT, OFFICE]));
        host.deploy(staff(&[CLIENT]));
        let dry =
            host.fwagent("rollback --dry-run").exits(0).says(OFFICE.v4).never_says("HELD since");
        host.assert_untouched(|| host.paste(&dry.stdout, "Go further back").exits(0));

        host.fwagent("rollback").exits(0);
        host.fwagent("resume --dry-run").exits(0).says("HELD since").never_says("fwagent approve");
    });
}

#[test]
fn g13_the_commands_under_a_plan_work_as_printed() {
    scenario(|host| {
        host.deploy(with_db());
        host.add_by_hand("input tcp dport 9000 accept");
        host.commit(with_web());
        let printed = host.fwagent("sync").exits(3).stdout;

        host.paste(&printed, "Keep what was added").exits(0);
        assert!(read(run("find . -name web-03-*.yaml").trim()).contains("9000"));
        host.paste(&printed, "Approve all of it").exits(0);
        host.sync().settled();
    });
}

#[test]
fn g13_the_command_for_a_dead_hand_rule_opens_exactly_what_that_would() {
    scenario(|host| {
        let [v4, v6] = [Family::V4, Family::V6].map(|family| inbound(9000).over(family));
        host.assert_open(&[v4, v6]);
        host.deploy(with_web());
        let advice = |rule: &str| {
            host.add_by_hand(&format!("hook_input {rule} accept"));
            host.status().warns("never matches").warnings.join("\n")
        };
        for (family, open, closed) in [("ipv4", v4, v6), ("ipv6", v6, v4)] {
            host.paste(
                &advice(&format!("meta nfproto {family} tcp dport 9000")),
                "this would work",
            )
            .exits(0);
            host.assert_open(&[open]);
            host.assert_closed(&[closed]);
            host.approve(&host.sync());
        }
        for beyond_flags in [
            "meta mark 1 tcp dport 9000",
            "tcp dport 9000 limit rate 1/hour",
            "tcp sport 7 tcp dport 9000",
            "meta l4proto 40-50",
        ] {
            let advice = advice(beyond_flags);
            assert!(
                advice.contains("head of chain input") && !advice.contains("fwagent allow"),
                "{advice}"
            );
            host.approve(&host.sync());
        }
    });
}

#[test]
fn require_commit_fails_on_a_host_that_is_held_before_that_commit() {
    scenario(|host| {
        host.deploy(with_web());
        let applied = host.git("rev-parse HEAD");
        host.fwagent("hold").exits(0);
        host.commit(with_db());

        host.fwagent(&format!("sync --require-commit {applied}")).exits(3);
        let newer = format!("sync --require-commit {}", host.git("rev-parse HEAD"));
        host.fwagent(&newer).exits(1).says("the host is held at");
    });
}

#[test]
fn require_commit_tests_the_commit_that_was_read_though_the_head_moves() {
    scenario(|host| {
        host.commit(with_web());
        host.commit(with_db());
        let newer = host.git("rev-parse HEAD");
        host.git("reset --quiet --hard HEAD~");

        // The command reads the source, and then waits for this lock.
        std::fs::create_dir(STATE).unwrap();
        let state = std::fs::File::open(STATE).unwrap();
        state.lock().unwrap();
        let sync = std::thread::scope(|scope| {
            let sync = scope.spawn(|| host.fwagent(&format!("sync --require-commit {newer}")));
            eventually("the command waits", || read("/proc/locks").contains("->"));
            host.git(&format!("reset --quiet --hard {newer}"));
            state.unlock().unwrap();
            sync.join().unwrap()
        });
        sync.exits(1).says("has not reached");
        assert_eq!(host.ruleset(), "");
    });
}
