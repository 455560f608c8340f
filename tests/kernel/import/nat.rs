//! Random gateways, whose NAT and filter rules depend on each other.

use fastrand::Rng;

use super::{Import, crossings, forget};
use crate::harness::*;

const PORTS: &[u16] = &[80, 443, 8443];

#[test]
fn random_gateways_import_exactly_from_every_form() {
    scenario(|host| {
        let (arrivals, flows) = (Arrivals::on(host, PORTS), crossings(PORTS));
        let mut entries = 0;
        for seed in seeds(10..15) {
            eprintln!("# seed {seed}");
            for (family, file, tool) in
                [(Family::V4, "rules.v4", "iptables"), (Family::V6, "rules.v6", "ip6tables")]
            {
                eprintln!("{}", ruleset(seed, family));
                write(file, ruleset(seed, family));
                host.run(&format!("{tool}-nft-restore {file}")).exits(0);
            }
            let import = Import::of(host, "").exact();
            assert_eq!(Import::of(host, "rules.v4 rules.v6").body(), import.body());
            entries += import.body().matches("address:").count();
            import.takes_over_nat(host, &arrivals, &flows, || {
                host.nft("delete table ip filter; delete table ip6 filter; delete table ip nat; delete table ip6 nat");
            });
            forget(host);

            let translated =
                |tool: &str, file| host.run(&format!("{tool}-restore-translate -f {file}")).stdout;
            write(
                "rules.nft",
                translated("iptables", "rules.v4") + &translated("ip6tables", "rules.v6"),
            );
            assert_eq!(Import::of(host, "rules.nft").body(), import.body());
            host.nft(&read("rules.nft"));
            assert_eq!(Import::of(host, "").exact().body(), import.body());
            host.nft("flush ruleset");
        }
        assert!(entries > 0, "no NAT was imported");
    });
}

fn ruleset(seed: u64, family: Family) -> String {
    let mut rng = Rng::with_seed(seed);
    let [office, container, second] = [OFFICE, CONTAINER, SECOND].map(|it| it.ip(family));
    let target =
        if family == Family::V4 { container.to_string() } else { format!("[{container}]") };
    let mut some = |chain: &str, tests: &[&str], targets: &[&str]| {
        let mut rule = |_| {
            let port = rng
                .choice(["", "--dport 80", "--dport 443", "--dport 8443", "! --dport 80"])
                .unwrap();
            format!(
                "-A {chain} -p tcp {port} {} -j {}\n",
                rng.choice(tests).unwrap(),
                rng.choice(targets).unwrap()
            )
        };
        String::from_iter((0..4).map(&mut rule))
    };
    let (from_office, to_container) = (format!("-s {office}"), format!("-d {container}"));
    let dnat = [
        format!("DNAT --to-destination {target}:443"),
        format!("DNAT --to-destination {container}"),
    ];
    let nat = [
        some(
            "PREROUTING",
            &["-i eth0", "-i eth0 -m addrtype --dst-type LOCAL", &from_office],
            &[&dnat[0], &dnat[1], "REDIRECT --to-ports 8443", "RETURN"],
        ),
        some(
            "POSTROUTING",
            &["-o eth0"],
            &["MASQUERADE", &format!("SNAT --to-source {second}"), "ACCEPT"],
        ),
        some("POSTROUTING", &["-o lan0", &from_office], &["MASQUERADE", "ACCEPT"]),
    ];
    let verdicts = ["ACCEPT", "ACCEPT", "ACCEPT", "DROP"];
    let filter = [
        some("INPUT", &["", "-i eth0", &from_office], &verdicts),
        some(
            "FORWARD",
            &["-i lan0", "-o lan0", &to_container, &from_office, "-m conntrack --ctstate DNAT"],
            &verdicts,
        ),
    ];
    let replies =
        |chain| format!("-A {chain} -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT\n");
    let (input, forward) = (replies("INPUT"), replies("FORWARD"));
    format!(
        "*nat\n:PREROUTING ACCEPT [0:0]\n:POSTROUTING ACCEPT [0:0]\n{}COMMIT\n\
         *filter\n:INPUT DROP [0:0]\n:FORWARD DROP [0:0]\n{input}{forward}-A INPUT -p 58 -j ACCEPT\n{}COMMIT\n",
        nat.concat(),
        filter.concat()
    )
}
