//! An alert reaches its receiver, or `status` says that it did not.

use std::fs;
use std::time::Duration;

use nix::sys::signal::Signal;

use super::*;

const LOST: &str = "did not reach the alert";
const FAILING: &str = "still being tried";
const RECORD: &str = "/run/lab/state/alerts/undelivered.json";

fn webhook(host: &Host, answers: &[(u16, &'static str)]) -> Webhook {
    host.deploy(with_web());
    let webhook = Webhook::answering(&host.network.outside, answers);
    host.configure("alerts.webhook", format!("{}/s3cret", webhook.url));
    webhook
}

#[test]
fn a_redirected_webhook_gets_the_same_post() {
    scenario(|host| {
        let redirects = [301, 302, 303, 307, 308].map(|status| (status, "Location: /moved"));
        let webhook = webhook(host, &redirects);
        host.fwagent("hold").exits(0).never_says(LOST);
        let requests = webhook.requests();
        assert_eq!((requests.len(), &requests[0].body["kind"]), (6, &json!("held")));
        for request in &requests[1..] {
            assert_eq!((&*request.line, &request.body), ("POST /moved", &requests[0].body));
        }
    });
}

#[test]
fn a_redirect_without_end_or_without_a_target_is_reported() {
    scenario(|host| {
        let answers = [&[(307, "Location: /s3cret"); 6][..], &[(302, "")]].concat();
        let _webhook = webhook(host, &answers);
        host.fwagent("hold").exits(0).says("too many redirects").never_says("s3cret");
        host.fwagent("resume").exits(0).says("2 alerts did not reach").says("status 302");
    });
}

#[test]
fn a_refused_alert_is_not_retried_and_shows_until_the_webhook_works_again() {
    scenario(|host| {
        let webhook = webhook(host, &[(404, "")]);
        host.fwagent("hold").exits(0).says(LOST);
        assert_eq!(webhook.requests().len(), 1);
        for _ in 0..2 {
            host.fwagent("status").says("status 404").says("held firing").never_says("s3cret");
        }
        host.fwagent("resume").exits(0);
        assert!(!warns(&host.status(), LOST));
    });
}

#[test]
fn a_timeout_and_a_rate_limit_are_retried_no_sooner_than_the_webhook_asks() {
    scenario(|host| {
        let webhook = webhook(host, &[(429, "Retry-After: 2"), (408, "")]);
        let _daemon = host.start_daemon();
        host.fwagent("hold").exits(0);
        eventually("the alert arrives", || !webhook.answered(200).is_empty());
        let requests = webhook.requests();
        assert!(requests[1].arrived - requests[0].arrived >= Duration::from_secs(2));
        status_when(host, "nothing is left on record", |status| !warns(status, "alert"));
    });
}

#[test]
fn a_loss_that_nobody_has_seen_outlasts_a_later_delivery_and_is_a_metric() {
    scenario(|host| {
        let webhook = webhook(host, &[(410, "")]);
        host.configure("metrics.listen", METRICS);
        let daemon = run_with(host, &with_web());
        host.drop_approval("bad.yaml", "plan: [");
        let series = "fwagent_undelivered_alerts{receiver=\"webhook\"}";
        eventually("the loss is counted", || value(&scrape(host), series) == Some(1.0));
        fs::remove_file(format!("{APPROVALS}/bad.yaml")).unwrap();
        eventually("a later alert arrives", || !webhook.answered(200).is_empty());

        daemon.stop(Signal::SIGTERM);
        host.fwagent("status").exits(0).says(LOST).says("approval-rejected firing");
    });
}

#[test]
fn alerts_that_still_wait_show_as_failing_and_are_lost_when_the_daemon_stops() {
    scenario(|host| {
        let _webhook = webhook(host, &[(503, "Retry-After: 300")]);
        let daemon = host.start_daemon();
        host.fwagent("hold").exits(0);
        status_when(host, "the webhook is failing", |status| warns(status, FAILING));
        host.fwagent("resume").exits(0).says(FAILING);

        assert!(daemon.stop(Signal::SIGTERM).success());
        host.fwagent("status").says("2 alerts did not reach").says("503").never_says(FAILING);
    });
}

#[test]
fn a_single_command_says_which_alerts_it_leaves_behind() {
    scenario(|host| {
        host.deploy(with_web());
        let nobody_listens = format!("http://{}:8000/s3cret", CLIENT.v4);
        host.configure("alerts", json!({ "webhook": nobody_listens, "command": ["false"] }));
        host.fwagent("hold")
            .exits(0)
            .says("alert webhook")
            .says("alert command")
            .never_says("s3cret");
        host.fwagent("status").says("exited first").says("exit status: 1");
        assert!(!read(RECORD).contains("s3cret"));
    });
}

#[test]
fn reloads_cost_no_thread_and_waiting_alerts_go_to_the_corrected_url() {
    scenario(|host| {
        let webhook = webhook(host, &[]);
        let daemon = host.start_daemon();
        for round in 0..12 {
            host.configure("alerts.webhook", format!("http://{}:8001/{round}", CLIENT.v4));
            host.fwagent(["hold", "resume"][round % 2]).exits(0);
        }
        assert!(daemon.threads() < 12);

        host.configure("alerts.webhook", &*webhook.url);
        daemon.signal(Signal::SIGHUP);
        eventually("all alerts arrive", || webhook.answered(200).len() == 12);
        assert!(!warns(&host.status(), "alert"));
    });
}

#[test]
fn alerts_beyond_a_full_queue_are_counted_in_a_small_record() {
    scenario(|host| {
        let _webhook = webhook(host, &[(503, "Retry-After: 300")]);
        (0..300).for_each(|file| write(format!("{APPROVALS}/{file}.yaml"), "plan: ["));
        let _daemon = host.start_daemon();
        status_when(host, "the overflow shows", |status| warns(status, "44 alerts did not reach"));
        assert!(read(RECORD).len() < 2000);
    });
}

#[test]
fn a_loss_is_recorded_on_a_full_disk_and_a_bad_record_is_reported() {
    scenario(|host| {
        let disk = SmallDisk::mount(STATE);
        let _webhook = webhook(host, &[(404, "")]);
        disk.fill();
        host.fwagent("hold").says(LOST);
        assert!(warns(&host.status(), LOST));

        disk.free();
        host.reboot();
        write(RECORD, "{");
        host.fwagent("status").says("undelivered.json is damaged");
        host.fwagent("status").never_says("undelivered.json");
        write(RECORD, r#"{"version":2}"#);
        host.fwagent("status").says("later fwagent");
        assert_eq!(read(RECORD), r#"{"version":2}"#);
    });
}
