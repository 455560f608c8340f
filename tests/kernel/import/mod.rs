//! `import`: the old firewall and its import are given the same packets.

mod files;
mod nat;
mod peers;
mod random;
mod scripts;

use std::{fs, thread};

use serde::Deserialize;

use crate::harness::*;

/// What `import --json` prints.
#[derive(Deserialize)]
struct Import {
    source: String,
    differences: Vec<Difference>,
}

#[derive(Debug, Deserialize)]
struct Difference {
    table: Option<String>,
    handle: Option<u64>,
    effect: String,
    reason: String,
    summary: String,
}

impl Import {
    /// Every call also checks that it writes nothing, and that exit 0 means no difference.
    #[track_caller]
    fn of(host: &Host, files: &str) -> Self {
        let run = host.assert_untouched(|| host.fwagent(&format!("import --json {files}")));
        let import: Self = run.json();
        run.exits(if import.differences.is_empty() { 0 } else { 3 });
        import
    }

    #[track_caller]
    fn exact(self) -> Self {
        assert!(self.differences.is_empty(), "{}", self.source);
        self
    }

    /// The source without its comments.
    fn body(&self) -> &str {
        &self.source[self.source.find("\ndefaults:").unwrap()..]
    }

    #[track_caller]
    fn difference(&self, about: &str) -> &Difference {
        let found = self.differences.iter().find(|difference| difference.reason.contains(about));
        found.unwrap_or_else(|| panic!("nothing about {about} is listed:\n{}", self.source))
    }

    /// Moves to the import as the docs say, with `retire` taking the old firewall away. What got
    /// through before must do so beside it and after it, and nothing else may.
    #[track_caller]
    fn takes_over(&self, host: &Host, flows: &[Flow], retire: impl FnOnce()) -> Vec<Flow> {
        let open = getting_through(host, flows);
        host.commit(&self.source);
        host.fwagent("sync --provision").exits(0);
        host.assert_open(&open);
        retire();
        host.assert_open(&open);
        assert_eq!(getting_through(host, flows), open, "the import is more open:\n{}", self.source);
        open
    }

    /// The same for a gateway: each of `flows` must arrive where it did, and from the same sender.
    #[track_caller]
    fn takes_over_nat(
        &self,
        host: &Host,
        arrivals: &Arrivals<'_>,
        flows: &[Flow],
        retire: impl FnOnce(),
    ) {
        let flows = Vec::from_iter(flows.iter().flat_map(|flow| flow.each_family()));
        let before = arrivals.of(&flows);
        host.commit(&self.source);
        host.fwagent("sync --provision").exits(0);
        let beside = arrivals.of(&flows);
        retire();
        for (((flow, before), beside), after) in
            flows.iter().zip(before).zip(beside).zip(arrivals.of(&flows))
        {
            // An import leaves out a redirect to the same port, which only picks another of the host's addresses.
            let [second, own] = [SECOND, HOST].map(|it| it.ip(flow.family.unwrap()));
            let alike = |it: Arrival| {
                if (it.to, it.port) == (second, flow.port) { Arrival { to: own, ..it } } else { it }
            };
            let [before, beside, after] = [before, beside, after].map(|it| it.map(alike));
            assert_eq!([beside, after], [before; 2], "{flow:?}\n{}", self.source);
        }
    }
}

/// Each port between the outside, the host and the LAN.
fn crossings(ports: &[u16]) -> Vec<Flow> {
    let ends = [
        (CLIENT, HOST),
        (OFFICE, HOST),
        (NEIGHBOUR, HOST),
        (CLIENT, CONTAINER),
        (CONTAINER, CLIENT),
        (HOST, CLIENT),
    ];
    ends.iter()
        .flat_map(|&(from, to)| ports.iter().map(move |port| inbound(*port).from(from).to(to)))
        .collect()
}

/// Those of `flows` that are answered. An echo server may be slow, so each has three tries.
fn getting_through(host: &Host, flows: &[Flow]) -> Vec<Flow> {
    thread::scope(|scope| {
        let start = |flow| (flow, scope.spawn(move || (0..3).any(|_| host.reaches(flow))));
        let tries = Vec::from_iter(flows.iter().flat_map(|flow| flow.each_family()).map(start));
        tries
            .into_iter()
            .filter_map(|(flow, tried)| tried.join().unwrap().then_some(flow))
            .collect()
    })
}

/// Each port from each outside address, with a few flows of every other kind.
fn survey(ports: &[u16]) -> Vec<Flow> {
    let mut flows = vec![outbound(0).ping(), forwarded(0).ping()];
    for sender in [CLIENT, OFFICE, STRANGER, CONTAINER] {
        flows.extend(ports.iter().map(|port| inbound(*port).from(sender)));
        flows.extend([inbound(ports[0]).from(sender).udp(), inbound(0).from(sender).ping()]);
    }
    for &port in ports {
        flows.extend([outbound(port), forwarded(port), forwarded(port).from(OFFICE)]);
        flows.push(forwarded(port).from(CONTAINER).to(CLIENT));
    }
    flows
}

/// Makes the host new again.
fn forget(host: &Host) {
    host.reboot();
    fs::remove_dir_all(STATE).unwrap();
}
