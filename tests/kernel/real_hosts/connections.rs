//! `limit.connections`.

use crate::harness::*;

const MAIL: Flow = inbound(25).over(Family::V4);

fn at_most(limit: &str) -> Source {
    Source::closed().rule("smtp", &format!("match: {{ port: 25 }}, limit: {{ {limit} }}"))
}

#[test]
fn a_source_gets_no_more_connections_until_one_closes() {
    scenario(|host| {
        host.assert_open(&[inbound(25)]);
        host.deploy(at_most("connections: 2, per: source"));
        let mut open = vec![host.connect(inbound(25)), host.connect(inbound(25))];
        host.assert_closed(&[inbound(25)]);
        host.assert_open(&[inbound(25).from(OFFICE)]);
        host.assert_untouched(|| host.sync().settled());
        open.iter().flatten().for_each(|connection| connection.echo().unwrap());
        open.pop();
        eventually("there is room again", || host.reaches(inbound(25)));
    });
}

#[test]
fn a_shared_cap_counts_every_source_and_a_lower_one_waits() {
    scenario(|host| {
        host.assert_open(&[MAIL.from(STRANGER)]);
        host.deploy(at_most("connections: 2, rate: 100/second"));
        host.commit(at_most("connections: 1, rate: 100/second"));
        assert!(host.sync().staged.is_some());
        let warnings = host.assert_untouched(|| host.sync()).warnings;
        assert_eq!(warnings, [""; 0]);
        host.deploy(at_most("connections: 2, rate: 100/second"));
        let _open = [CLIENT, OFFICE].map(|client| host.connect(MAIL.from(client)));
        host.assert_closed(&[MAIL.from(STRANGER)]);
    });
}
