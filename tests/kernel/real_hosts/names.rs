//! Rules for host names, with a real resolver.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr, TcpStream, ToSocketAddrs, UdpSocket};
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use simple_dns::{CLASS, Name, Packet, Question, TYPE};

use crate::harness::*;

const CALL: Flow = outbound(443).to(OFFICE);

fn with_dns() -> Source {
    Source::sealed().allow("dns", "direction: outbound, service: dns")
}

fn by_name(keep: &str) -> Source {
    with_dns()
        .names("payments", &format!("dns: [{API}], keep: {keep}"))
        .allow("pay", "direction: outbound, to: payments, port: 443")
}

fn connects(host: &Host, address: IpAddr, wait: Duration) -> bool {
    host.enter(|| TcpStream::connect_timeout(&SocketAddr::new(address, 443), wait).is_ok())
}

fn stays_closed(host: &Host, address: IpAddr) -> bool {
    !connects(host, address, Duration::from_millis(300))
}

/// As a program does it, through the C library.
fn look_up(host: &Host) -> Vec<IpAddr> {
    host.enter(|| (API, 443).to_socket_addrs().unwrap().map(|it| it.ip()).collect())
}

#[test]
fn two_hundred_connections_by_name_succeed_though_every_answer_is_new() {
    scenario(|host| {
        host.start_resolver(Zone::Rotating(1));
        let server = host.network.outside.listen(443);
        let unnamed = Family::ALL.map(|family| pooled(family, 60_000));
        assert!(unnamed.iter().all(|address| connects(host, *address, ANSWER)));
        host.deploy(by_name("1h"));
        let (_daemon, snapshots) = (host.start_daemon(), host.snapshots());
        host.sync().settled();

        let asking = std::sync::Mutex::new(());
        // Callers side by side keep the test short even if every first packet is lost.
        let caller = |index: usize| {
            Vec::from_iter((0..25).map(|_| {
                let is_ipv4 = index.is_multiple_of(2);
                // dnsmasq would give two queries that overlap the same answer.
                let turn = asking.lock().unwrap();
                let address = look_up(host).into_iter().find(|it| it.is_ipv4() == is_ipv4).unwrap();
                drop(turn);
                let started = Instant::now();
                assert!(connects(host, address, ANSWER), "{address} is closed");
                let delay = started.elapsed();
                server.accept().unwrap();
                (delay, address)
            }))
        };
        let mut calls = std::thread::scope(|scope| {
            let callers = Vec::from_iter((0..8).map(|index| scope.spawn(move || caller(index))));
            Vec::from_iter(callers.into_iter().flat_map(|it| it.join().unwrap()))
        });
        calls.sort();
        let late = calls.iter().filter(|(delay, _)| delay.as_millis() > 500).count();
        eprintln!("# delay: median {:?}, most {:?}; {late} late", calls[100].0, calls[199].0);

        assert_eq!(BTreeSet::from_iter(calls.iter().map(|call| call.1)).len(), 200);
        assert!(unnamed.iter().all(|address| stays_closed(host, *address)));
        host.sync().settled();
        assert_eq!(host.snapshots(), snapshots);
    });
}

#[test]
fn a_dead_resolver_nxdomain_and_a_reboot_without_dns_close_nothing() {
    scenario(|host| {
        let resolver = host.start_resolver(Zone::Fixed(OFFICE));
        host.assert_open(&[CALL.to(STRANGER)]);
        host.deploy(by_name("1s"));
        for zone in [Zone::NoSuchName, Zone::Dead] {
            resolver.answer(zone);
            let daemon = host.start_daemon();
            std::thread::sleep(Duration::from_millis(1500));
            host.sync().settled();
            host.assert_open(&[CALL]);
            daemon.stop(Signal::SIGKILL);
            host.sync().settled().warns(API);
            host.assert_open(&[CALL]);
        }
        host.reboot();
        host.fwagent("restore").exits(0);
        host.assert_open(&[CALL]);
        host.assert_closed(&[CALL.to(STRANGER)]);

        resolver.answer(Zone::Fixed(STRANGER));
        host.sync().settled();
        host.assert_open(&[CALL.to(STRANGER)]);
        host.assert_closed(&[CALL]);
    });
}

#[test]
fn a_forged_reply_opens_nothing() {
    scenario(|host| {
        host.start_resolver(Zone::Rotating(1));
        let (outside, _server) = (&host.network.outside, host.network.outside.listen(443));
        // Every datagram arrives, so only the daemon's judgement stands in the way.
        host.deploy(by_name("1h").allow("any", "protocol: udp"));
        let _daemon = host.start_daemon();
        host.sync().settled();

        let query = |id, name| {
            let mut query = Packet::new_query(id);
            let name = Name::new(name).unwrap();
            query.questions.push(Question::new(name, TYPE::A.into(), CLASS::IN.into(), false));
            query
        };
        let [resolver, stranger] = [CLIENT, STRANGER].map(|it| outside.udp(it.v4, 53));
        let [asking, idle] =
            [(); 2].map(|()| host.enter(|| UdpSocket::bind((HOST.v4, 0)).unwrap()));
        // The resolver's own address is taken over, so that the queries stay unanswered.
        for (server, id) in [(CLIENT, 1), (STRANGER, 2)] {
            asking.send_to(&query(id, API).build_bytes_vec().unwrap(), (server.v4, 53)).unwrap();
        }
        let other = query(3, "other.example.com").build_bytes_vec().unwrap();
        asking.send_to(&other, (CLIENT.v4, 53)).unwrap();

        let mut numbers = 50_000..;
        let mut answer = |from: &socket2::Socket, to: &UdpSocket, id| {
            let address = pooled(Family::V4, numbers.next().unwrap());
            let reply = dns_reply(&query(id, API), Some(address));
            from.send_to(&reply, &to.local_addr().unwrap().into()).unwrap();
            to.set_read_timeout(Some(ANSWER)).unwrap();
            assert_eq!(to.recv(&mut [0; 512]).unwrap(), reply.len());
            address
        };
        let mut forged = vec![
            answer(&stranger, &asking, 1),
            answer(&stranger, &asking, 2),
            answer(&resolver, &idle, 1),
            answer(&resolver, &asking, 9),
            answer(&resolver, &asking, 3),
        ];
        let real = answer(&resolver, &asking, 1);
        forged.push(answer(&resolver, &asking, 1));
        assert!(connects(host, real, ANSWER));
        assert!(forged.iter().all(|address| stays_closed(host, *address)));
    });
}

#[test]
fn the_name_is_what_is_approved_and_shown() {
    scenario(|host| {
        let resolver = host.start_resolver(Zone::Fixed(OFFICE));
        host.deploy(by_name("1h"));
        let connections = host.connect(CALL);
        host.assert_open(&[CALL]);
        host.fwagent("rules").says(API).says(OFFICE.v4).says(OFFICE.v6);
        for to in [OFFICE.v4, API] {
            let explain = format!("explain --direction outbound --port 443 --to {to}");
            host.fwagent(&explain).exits(0).says("pay").says(API);
        }

        host.commit(with_dns());
        let report = host.sync().waits(&["remove"]);
        let item = report.item("pay");
        assert_eq!(item.closes, Some(format!("outbound tcp 443 to {API}")));
        assert_eq!(item.evidence["connections"], connections.len());
        resolver.answer(Zone::Fixed(STRANGER));
        assert_eq!(host.sync().plan_id(), report.plan_id());
        host.assert_open(&[CALL.to(STRANGER)]);

        host.approve(&report);
        host.assert_closed(&[CALL, CALL.to(STRANGER)]);
        resolver.answer(Zone::Dead);
        host.fwagent("rollback").exits(0);
        host.assert_open(&[CALL, CALL.to(STRANGER)]);
    });
}

#[test]
fn a_name_and_its_address_do_not_stand_in_for_each_other() {
    scenario(|host| {
        host.start_resolver(Zone::Fixed(OFFICE));
        let fixed = format!("direction: outbound, to: [{OFFICE}], port: 443");
        host.deploy(with_dns().allow("pay", &fixed));
        host.commit(by_name("1h"));
        assert!(host.sync().staged().closes.as_ref().unwrap().contains(OFFICE.v4));
    });
}

#[test]
fn an_address_that_is_added_to_a_name_by_hand_is_drift() {
    scenario(|host| {
        host.start_resolver(Zone::Fixed(OFFICE));
        host.deploy(by_name("1h"));
        host.nft(&format!("add element inet fwagent _dns_{API}_v4 {{ {} }}", STRANGER.v4));
        let (report, by_hand) = (host.sync().waits(&["drift"]), CALL.to(STRANGER).over(Family::V4));
        host.assert_open(&[by_hand]);
        host.approve(&report);
        host.assert_closed(&[by_hand]);
        host.assert_open(&[CALL]);
    });
}

#[test]
fn flows_and_learn_give_the_name_that_was_looked_up_and_the_user() {
    scenario(|host| {
        host.start_resolver(Zone::Fixed(OFFICE));
        host.deploy(Source::open());
        host.commit(Source::sealed());
        let _daemon = host.start_daemon();
        host.sync();
        look_up(host);
        host.assert_open(&[CALL]);
        host.sync();
        eventually("the name is known", || host.fwagent("flows").stdout.contains(API));
        let listing: serde_json::Value = host.fwagent("flows --json").json();
        let flow =
            listing["flows"].as_array().unwrap().iter().find(|it| it["port"] == 443).unwrap();
        assert_eq!((&flow["user"], &flow["uid"]), (&json!("root"), &json!(0)));

        let learnt = host.fwagent("learn").exits(0).says(API).says("root").never_says(OFFICE.v4);
        write(format!("{REPO}/learnt.yaml"), learnt.stdout);
        host.assert_open(&[CALL.to(STRANGER)]);
        host.deploy(Source::sealed());
        host.assert_open(&[CALL]);
        host.assert_closed(&[CALL.to(STRANGER)]);
    });
}

#[test]
fn an_emergency_rule_for_a_name_is_adopted_without_a_gap() {
    scenario(|host| {
        host.start_resolver(Zone::Fixed(OFFICE));
        host.deploy(with_dns());
        host.fwagent(&format!("block --to {API}")).exits(1).says("Nothing was changed");
        host.fwagent(&format!("allow --user root --to {API} --port 443 --for 2h")).exits(0);
        host.assert_open(&[CALL]);
        let adopted = host.fwagent("adopt").exits(0).says(API).says("user: root");
        write(format!("{REPO}/adopted.yaml"), adopted.stdout);
        host.commit_work_tree();
        host.sync().settled();
        host.assert_open(&[CALL]);
    });
}
