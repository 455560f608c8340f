use super::*;
use crate::policy::{Match, SetName, catalog};
use crate::traffic::{Direction, Protocol, Span};

fn office() -> SetName {
    "office".parse().unwrap()
}

fn read(text: &str) -> Result<Match, Problem> {
    let mut scope = Scope { sets: [office()].into(), ..Scope::default() };
    scope.read_match(&File::new("a.yaml", text).document()?)
}

fn exception(rule: &str, except: &str) -> Result<Match, Problem> {
    let (rule, file) = (read(rule).unwrap(), File::new("a.yaml", except));
    Scope::default().read_exception(&file.document()?, &rule)
}

/// The services of a match, as `6:22-22 1:8-8`: numbers, so that no wording is assumed.
fn services(matches: Result<Match, Problem>) -> String {
    let each = matches.unwrap().services.into_iter().map(|service| {
        let spans = service.ports.iter().chain(&service.icmp_types);
        let spans: String = spans.map(|span| format!(":{}-{}", span.first, span.last)).collect();
        format!("{}{spans}", service.protocol.0)
    });
    Vec::from_iter(each).join(" ")
}

fn flags<'a>(pairs: &[(&'a str, &str)]) -> Vec<(&'a str, String)> {
    pairs.iter().map(|(key, value)| (*key, value.to_string())).collect()
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(result: Result<T, Problem>, words: &str) {
    let shown = result.unwrap_err().to_string();
    assert!(shown.contains(words), "expected `{words}` in:\n{shown}");
}

#[test]
fn a_problem_shows_its_file_line_text_and_hint() {
    assert_eq!(
        read("from: office\nprot: 22\n").unwrap_err().to_string(),
        "a.yaml:2: unknown key `prot`\n    2 | prot: 22\n      = hint: did you mean `port`?"
    );
}

#[test]
fn a_quoted_line_has_no_password_escape_code_or_endless_tail() {
    let line = format!("url: https://me:hunter2@host/r \u{1b}[2J {}", "x".repeat(9000));
    let shown = File::new("a", &line).locate(1, Problem::new("bad")).to_string();
    assert!(shown.contains("https://host/r") && !shown.contains('\u{1b}') && shown.len() < 400);
}

#[test]
fn every_line_of_a_long_file_is_quoted_as_it_is() {
    let file = File::new("a", &String::from_iter((1..=192).map(|line| format!("é{line}\n"))));
    let quoted = |line| file.locate(line, Problem::new("bad")).excerpt;
    assert!((1..=192).all(|line| quoted(line) == format!("é{line}")));
    assert_eq!([0, 193, 999].map(quoted), ["", "", ""]);
}

#[test]
fn credentials_are_cut_from_urls() {
    for (url, clean) in [
        ("https://token@host/r.git", "https://host/r.git"),
        ("https://me:p@ss@host:8443/r@1", "https://host:8443/r@1"),
        ("https://me:pa/ss@host/r", "https://host/r"),
        ("ssh://me:secret@host/r", "ssh://host/r"),
        ("ssh://git@host:22/r", "ssh://git@host:22/r"),
        ("http://[::1]:80/a@b", "http://[::1]:80/a@b"),
        ("git@host:r.git", "git@host:r.git"),
    ] {
        assert_eq!(without_credentials(url), clean);
    }
}

#[test]
fn the_way_a_file_was_saved_makes_no_difference() {
    let clean = read("protocol: udp\nport: [53, 80-90]\ndirection: outbound\n").unwrap();
    let messy = "\u{feff}Protocol : UDP  \r\nPORT: ['80 - 90', \" 53\"]\r\ndirection: OutBound\r\n";
    let utf16 = |order: fn(u16) -> [u8; 2]| Vec::from_iter(messy.encode_utf16().flat_map(order));
    for bytes in [messy.into(), utf16(u16::to_le_bytes), utf16(u16::to_be_bytes)] {
        let file = File::decode("a.yaml", &bytes).unwrap();
        assert_eq!(Scope::default().read_match(&file.document().unwrap()).unwrap(), clean);
    }
}

#[test]
fn a_replacement_character_is_text_and_does_not_hide_the_line_of_a_bad_byte() {
    assert_eq!(File::decode("a", "\u{fffd}").unwrap().text(), "\u{fffd}");
    assert_refused(File::decode("a", b"\xef\xbf\xbd\n\n\xe9"), "a:3: this is not UTF-8");
    assert_refused(File::decode("a", b"\xff\xfe\n\0\0\xd8"), "a: this is not UTF-8");
}

#[test]
fn bytes_that_are_not_text_are_refused() {
    assert_refused(File::decode("a", b"a: 1\nb: \xe9\n"), "a:2: this is not UTF-8");
    assert_refused(File::decode("a", b"\xff\xfea\0b"), "not UTF-8");
    assert_refused(read("port: 22\n\0from: office"), "a.yaml:2: the file holds a NUL");
}

#[test]
fn aliases_and_merges_work_and_own_keys_win() {
    let merged = read("<<: [{ Port: 1, from: &a 192.0.2.1 }, { port: 2, to: *a }]\nport: 22");
    assert_eq!(merged, read("{ port: 22, from: 192.0.2.1, to: 192.0.2.1 }"));
}

#[test]
fn bombs_of_aliases_and_of_nesting_are_refused() {
    let chain = |copies: usize, levels: usize| {
        let level = |n| format!("a{n}: &a{n} [{}]\n", format!("*a{}, ", n - 1).repeat(copies));
        "a0: &a0 x\n".to_owned() + &(1..levels).map(level).collect::<String>()
    };
    assert_refused(read(&chain(9, 20)), "more than 5000000 values");
    assert_refused(read(&chain(1, 40)), "more than 32 levels");
    assert_refused(read("port: &a [*a]"), "a value that contains it");
    let nested = |depth| File::new("a", &("[".repeat(depth) + &"]".repeat(depth)));
    assert!(nested(32).document().is_ok());
    assert_refused(nested(33).document().map(drop), "more than 32 levels");
    assert!(nested(100_000).document().is_err());
}

#[test]
fn a_repeated_key_names_both_lines_in_maps_of_any_size() {
    assert_refused(read("port: 1\nfrom: office\nPort: 2"), "on line 1 and line 3");
    let large: String = (1..=40).map(|n| format!("key{}: x\n", n % 39)).collect();
    assert_refused(read(&large), "on line 1 and line 40");
}

#[test]
fn bad_matches_are_refused_by_name() {
    for (text, words) in [
        ("", "the file is empty"),
        ("port: 1\n---\nport: 2", "a.yaml:3: a second YAML document"),
        ("port: [22", "invalid YAML"),
        ("port: 1\n<<<<<<< HEAD\nfrom: a\n", "merge conflict"),
        ("port: {{ item }}", "template"),
        ("port:22", "space after the colon"),
        ("{ port: 80,443 }", "go in brackets"),
        ("from: ! 192.0.2.1", "use `except`"),
        ("from: !office", "use `except`"),
        ("{}", "nothing to match on"),
        ("from:\nport: 22", "a.yaml:1: `from` has no value"),
        ("from: []", "`from` is an empty list"),
        ("from: [~]", "found nothing"),
        ("from: ''", "empty text"),
        ("from: ofice", "did you mean `office`?"),
        ("from: any", "leave the key out"),
        ("from: example.org", "a host name goes in a set"),
        ("from: 192.0.2.012", "`192.0.2.012` is ambiguous"),
        ("from: 192.0.2", "not an IP address"),
        ("from: 192.0.2.0/33", "0 to 32"),
        ("from: 192.0.2.0/255.255.255.0", "prefix length"),
        ("from: 192.0.2.9-192.0.2.1", "backwards"),
        ("from: 192.0.2.9-::1", "mixes IPv4 and IPv6"),
        ("port: 022", "`022` is ambiguous"),
        ("port: 9022:22", "`9022:22` is not a port"),
        ("port: 0", "port 0 is out of range"),
        ("port: 65536", "out of range"),
        ("port: 0x16", "not a whole number"),
        ("port: -1", "not a port"),
        ("port: 90-80", "backwards"),
        ("port: 53/udp", "its own key"),
        ("port: ssh", "`service: ssh`"),
        ("protocol: tpc", "did you mean `tcp`?"),
        ("protocol: 256", "0 to 255"),
        ("{ protocol: [tcp, gre], port: 1 }", "gre, which has no ports"),
        ("{ protocol: icmp, source_port: 1 }", "has no ports"),
        ("service: htps", "did you mean `https`?"),
        ("{ service: ssh, port: 2222 }", "cannot be in one match"),
        ("{ service: ssh, protocol: udp }", "does not use this `protocol`"),
        ("{ icmp_type: ping, port: 1 }", "cannot be in one match"),
        ("{ protocol: tcp, icmp_type: 8 }", "cannot apply to tcp"),
        ("icmp_type: 8", "differs between ICMP and ICMPv6"),
        ("icmp_type: echo-reqest", "did you mean `echo-request`?"),
        ("{ protocol: icmp, icmp_type: packet-too-big }", "other version"),
        ("{ from: 192.0.2.1, to: '::1' }", "can never match"),
        ("{ family: ipv6, from: 0.0.0.0/0 }", "can never match"),
        ("{ protocol: icmpv6, from: 192.0.2.1 }", "can never match"),
        ("out_interface: eth0", "needs `direction: forward`"),
        ("interface: a-name-that-is-too-long", "at most 15"),
        ("direction: input", "inbound, outbound, forward"),
    ] {
        assert_refused(read(text), words);
    }
}

#[test]
fn protocols_ports_and_services_resolve_to_one_sorted_list() {
    for (text, expected) in [
        ("port: [443, 80, 80, 81]", "6:80-81:443-443"),
        ("{ protocol: [udp, 6], port: 53 }", "6:53-53 17:53-53"),
        ("service: [https, DNS, http]", "6:53-53:80-80:443-443 17:53-53"),
        ("{ service: dns, protocol: udp }", "17:53-53"),
        ("protocol: [vrrp, 47]", "47 112"),
        ("from: office", ""),
        ("icmp_type: echo-request", "1:8-8 58:128-128"),
        ("service: ping", "1:8-8 58:128-128"),
        ("{ service: ping, from: 192.0.2.1 }", "1:8-8"),
        ("icmp_type: packet-too-big", "58:2-2"),
        ("{ icmp_type: 8, family: ipv4 }", "1:8-8"),
        ("protocol: icmp", "1"),
        ("{ protocol: icmp, family: ipv6 }", "58"),
        ("{ protocol: icmp, from: '::1', icmp_type: ping }", "58:128-128"),
        ("{ protocol: icmp, from: ['::1', 192.0.2.1] }", "1 58"),
        ("{ protocol: icmp, from: office }", "1 58"),
        ("{ protocol: icmp, from: office, icmp_type: [0, 8] }", "1:0-0:8-8"),
    ] {
        assert_eq!(services(read(text)), expected, "{text}");
    }
}

#[test]
fn every_built_in_service_resolves() {
    for name in catalog::service_names() {
        assert_ne!(services(read(&format!("service: {name}"))), "", "{name}");
    }
}

#[test]
fn an_exception_inherits_directions_and_protocols() {
    let rule = "{ direction: forward, protocol: [udp, gre, icmp] }";
    assert_eq!(exception(rule, "out_interface: eth0").unwrap().directions, [Direction::Forward]);
    assert_eq!(services(exception(rule, "port: 53")), "17:53-53");
    assert_eq!(services(exception(rule, "icmp_type: 8")), "1:8-8");
    assert_eq!(services(exception(rule, "from: 192.0.2.1")), "");
    assert_eq!(services(exception("from: office", "port: 53")), "6:53-53");
    assert_eq!(services(exception("family: ipv6", "protocol: icmp")), "58");
    assert_refused(exception(rule, "direction: inbound"), "shares no direction");
}

#[test]
fn a_zero_length_prefix_stays_in_its_family() {
    let v4 = read("from: 0.0.0.0/0").unwrap().from.unwrap().addresses;
    assert_eq!((v4.v4, v4.v6), (vec![Span::all(4)], vec![]));
    let v6 = read("from: ::/0").unwrap().from.unwrap().addresses;
    assert_eq!((v6.v4, v6.v6), (vec![], vec![Span::all(16)]));
}

#[test]
fn host_bits_are_cleared_with_a_warning() {
    let (mut scope, file) = (Scope::default(), File::new("a", "to: [192.0.2.7/24, '::1/128']"));
    assert_eq!(scope.read_match(&file.document().unwrap()), read("to: [192.0.2.0/24, '::1']"));
    let [warning] = &scope.warnings.finish()[..] else { panic!("expected one warning") };
    assert!(warning.message.contains("read as 192.0.2.0/24"));
}

#[test]
fn flags_read_like_a_file() {
    let given =
        flags(&[("port", "80, 443"), ("source-port", "9"), ("from", "office"), ("from", "::1")]);
    let file = read("{ port: [80, 443], source_port: 9, from: [office, '::1'] }");
    assert_eq!(match_from_flags(&given, [&office()]), file);
    assert_refused(match_from_flags(&given, []), "unknown set `office`");
    assert_refused(match_from_flags(&[], []), "nothing to match on");
    assert_refused(match_from_flags(&flags(&[("from", "")]), []), "empty text");
}

#[test]
fn a_packet_has_one_value_for_each_key() {
    let packet = |pairs| packet_from_flags(&flags(pairs));
    let ssh = packet(&[("from", "192.0.2.1"), ("service", "ssh")]).unwrap();
    assert_eq!(
        (ssh.direction, ssh.protocol, ssh.port),
        (Direction::Inbound, Protocol::TCP, Some(22))
    );
    assert_eq!((ssh.from, ssh.to, ssh.ipv6), ("192.0.2.1".parse().ok(), None, None));
    let ping = packet(&[("family", "ipv6"), ("icmp_type", "ping")]).unwrap();
    assert_eq!(
        (ping.protocol, ping.icmp_type, ping.ipv6),
        (Protocol::ICMPV6, Some(128), Some(true))
    );

    assert_refused(packet(&[("port", "1,2")]), "a single value");
    assert_refused(packet(&[("port", "1-2")]), "a single value");
    assert_refused(packet(&[("from", "192.0.2.0/24")]), "not one IP address");
    assert_refused(packet(&[("interface", "eth*")]), "a whole name");
    assert_refused(packet(&[("from", "::1"), ("to", "192.0.2.1")]), "can never match");
}

#[test]
fn mangled_text_is_read_or_refused_with_a_line_that_exists() {
    let seed = "<<: &a { port: [1-2, '3'] }\nfrom: ['::/0', 192.0.2.1-192.0.2.2]\nto: *a # é\n";
    let (seed, mut random) = (Vec::from_iter(seed.chars()), fastrand::Rng::with_seed(1));
    for _ in 0..5000 {
        let mut text = seed.clone();
        for _ in 0..3 {
            text[random.usize(..seed.len())] = seed[random.usize(..seed.len())];
        }
        let text = String::from_iter(text);
        let line = read(&text).err().map_or(0, |problem| problem.line);
        assert!(line <= text.lines().count(), "{text}");
    }
}
