//! A transaction that the kernel does not answer, whether or not it has made it.

use super::*;

/// Runs `command`, with `fault` for the first transaction that it sends.
fn with_one(fault: fn() -> Then, host: &Host, command: &str) -> Run {
    let mut faults = Some(fault());
    let run = host.fwagent_stepwise(command, |step| {
        faults.take_if(|_| step == Step::Transaction).unwrap_or(Then::Continue)
    });
    assert!(faults.is_none(), "no transaction was sent");
    run
}

#[test]
fn g13_a_command_whose_transaction_gets_no_answer_does_its_work_once_and_says_so() {
    scenario(|host| {
        for fault in [|| Then::LoseAnswer, || Then::LoseRequest] {
            host.deploy(without_admin());
            let without = host.contents();
            let once = |command, says| {
                let made = host.transactions(|| with_one(fault, host, command).exits(0).says(says));
                assert_eq!(made, 1, "{command}");
            };
            host.commit(with_admin());
            once("sync", "+ admin");
            once("rollback", "Rolled back");
            host.assert_untouched(|| assert!(host.sync().held));
            host.assert_contents(&without);

            once("disable", "DISABLED");
            assert_eq!(host.ruleset(), "");
            once("rollback", "Both tables are back");
            host.assert_contents(&without);
            host.commit(without_admin());
            host.sync().settled();
        }
    });
}

#[test]
fn an_undo_whose_answer_is_lost_keeps_its_hold() {
    scenario(|host| {
        let has_no_admin = "! nft list chain inet fwagent input | grep -q admin";
        host.deploy(without_admin());
        host.configure(
            "verify",
            json!([{ "name": "plain", "command": ["sh", "-c", has_no_admin] }]),
        );
        let before = host.contents();

        host.commit(with_admin());
        let lose = |step| if step == Step::Transaction { Then::LoseAnswer } else { Then::Continue };
        host.fwagent_stepwise("sync", lose).exits(1).says("so it was undone");
        host.assert_untouched(|| assert!(host.sync().held));
        host.assert_contents(&before);
    });
}

#[test]
fn g13_a_rollback_that_never_reaches_the_kernel_leaves_no_hold() {
    scenario(|host| {
        host.deploy(with_admin());
        let lose =
            |step| if step == Step::Transaction { Then::LoseRequest } else { Then::Continue };
        let run = host.truthfully(|| host.fwagent_stepwise("rollback", lose));
        run.exits(1).says("Nothing was changed");
    });
}
