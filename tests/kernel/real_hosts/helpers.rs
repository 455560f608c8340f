//! Transfers that open a second connection, with real clients and servers.

use crate::harness::*;

fn downloads(node: &Node, flags_and_url: &str, seconds: u32) -> bool {
    let run = node.run(&format!("curl --silent --show-error --max-time {seconds} {flags_and_url}"));
    run.code == Some(0) && run.stdout == read("files/file")
}

fn urls(scheme: &str, Address { v4, v6, .. }: Address, port: u16) -> [String; 2] {
    [format!("{scheme}://{v4}:{port}/file"), format!("{scheme}://[{v6}]:{port}/file")]
}

#[track_caller]
fn assert_downloads(node: &Node, urls: &[String]) {
    urls.iter().for_each(|url| assert!(downloads(node, url, 60), "{url}"));
}

#[test]
fn ftp_and_tftp_carry_a_transfer_from_this_host() {
    scenario(|host| {
        file_servers(host, 21);
        let (outside, urls) =
            (&host.network.outside, [urls("ftp", HOST, 21), urls("tftp", HOST, 69)]);
        host.deploy(Source::sealed().allow("files", "service: [ftp, tftp]"));
        assert_downloads(outside, urls.as_flattened());
        assert_downloads(outside, &[format!("--disable-epsv {}", urls[0][0])]);

        host.commit(Source::sealed().allow("files", "protocol: [tcp, udp], port: [21, 69]"));
        let report = host.sync();
        assert_downloads(outside, urls.as_flattened());
        host.approve(&report);
        assert!(urls.iter().all(|urls| !downloads(outside, &urls[0], 1)));

        host.fwagent("rollback").exits(0);
        assert_downloads(outside, urls.as_flattened());
        host.reboot();
        host.fwagent("restore").exits(0);
        assert_downloads(outside, urls.as_flattened());
    });
}

#[test]
fn ftp_and_tftp_carry_a_transfer_to_this_host_and_through_it() {
    scenario(|host| {
        file_servers(&host.network.outside, 21);
        let urls = [urls("ftp", CLIENT, 21), urls("tftp", CLIENT, 69)];
        host.deploy(Source::sealed());
        host.commit(
            Source::sealed().allow("files", "direction: [outbound, forward], service: [ftp, tftp]"),
        );
        host.sync().settled();
        assert_downloads(host, urls.as_flattened());
        assert_downloads(&host.network.inside, urls.as_flattened());
    });
}

#[test]
fn a_service_of_the_source_can_have_a_helper() {
    scenario(|host| {
        file_servers(host, 2121);
        let (outside, urls) = (&host.network.outside, urls("ftp", HOST, 2121));
        let source = Source::closed().allow("files", "service: files");
        let with = |helper| format!("{source}\nservices: {{ files: {{ port: 2121{helper} }} }}\n");
        host.deploy(with(""));
        assert!(!downloads(outside, &urls[0], 1));
        host.commit(with(", helper: ftp"));
        host.sync().settled();
        assert_downloads(outside, &urls);
    });
}

#[test]
fn a_transfer_is_cut_with_its_control_connection_and_not_otherwise() {
    scenario(|host| {
        file_servers(host, 21);
        // More than the sockets' buffers hold, so that the server is still sending.
        std::fs::File::create("files/large").unwrap().set_len(1 << 30).unwrap();
        let ftp = Source::closed().allow("files", "service: ftp");
        host.deploy(ftp.allow("high", "port: 1024-65535"));
        let open = || host.run("ss -Htn state established").stdout.lines().count();
        let download =
            format!("curl -s -m 60 --limit-rate 1k -o /dev/null ftp://{}/large", HOST.v4);
        host.network.outside.start(&download);
        eventually("the transfer runs", || open() == 2);

        for (source, name, cut) in [(ftp, "high", 0), (Source::closed(), "files", 2)] {
            host.commit(source);
            let report = host.sync();
            assert_eq!(report.item(name).evidence["connections"], cut);
            host.fwagent(&format!("approve {} --cut-connections", report.plan_id())).exits(0);
            assert_eq!(open(), 2 - cut);
        }
    });
}

#[test]
fn a_helper_waits_with_the_deny_that_keeps_it_from_a_client() {
    scenario(|host| {
        file_servers(host, 21);
        let (outside, [url, _]) = (&host.network.outside, urls("ftp", HOST, 21));
        host.deploy(Source::closed().allow("old", "port: 21"));
        let ftp = Source::closed().allow("old", "port: 21").allow("files", "service: ftp");
        host.commit(ftp.deny("ban", &format!("from: [{CLIENT}]")));
        assert_eq!(host.sync().items().len(), 1);
        assert!(!downloads(outside, &url, 1));
        host.commit(ftp);
        host.sync().settled();
        assert_downloads(outside, &[url]);

        host.nft("insert rule inet fwagent helpers_input accept");
        host.fwagent("sync").says("may keep it from its helper");
    });
}
