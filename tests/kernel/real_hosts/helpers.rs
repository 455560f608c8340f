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
