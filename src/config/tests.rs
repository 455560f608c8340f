use tempfile::{TempDir, tempdir};

use super::init::NewConfig;
use super::*;

const MINIMAL: &str = "source: { url: 'https://git.example.org/ops/firewall.git', branch: main }\n";

fn parse(text: &str) -> Result<Config, Problem> {
    Config::parse("/etc/fwagent/config.yaml", text)
}

fn with(extra: &str) -> Result<Config, Problem> {
    parse(&format!("{MINIMAL}{extra}"))
}

fn folder_with(files: &[(&str, &str)]) -> TempDir {
    let root = tempdir().unwrap();
    for (name, text) in files {
        let path = root.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }
    root
}

#[test]
fn the_manuals_full_config_shows_the_defaults() {
    let manual = include_str!("../../docs/config.md");
    let block = manual.split("```yaml\n").nth(1).unwrap().split("```").next().unwrap();
    assert_eq!(parse(block).unwrap(), with("host: { labels: { Role: web } }").unwrap());
}

#[test]
fn the_example_loads_without_warnings() {
    let config = Config::load(Path::new("examples/config.yaml")).unwrap();
    assert_eq!(config.warnings, []);
    assert_eq!(config.verify[0].target, Target::Tcp("192.0.2.10:5432".into()));
    assert_eq!(Vec::from_iter(config.verify.iter().map(|probe| probe.timeout.as_secs())), [5, 2]);
    assert_eq!(config.metrics.listen, "127.0.0.1:9750".parse().ok());
}

#[test]
fn the_name_is_the_hostname_unless_stated() {
    assert_eq!(*with("").unwrap().labels["name"], nix::unistd::gethostname().unwrap());
    assert_eq!(with("host: { labels: { name: no } }").unwrap().labels["name"], "no");
}

#[test]
fn sections_that_are_commented_out_are_empty() {
    assert_eq!(with("host:\nreconcile:\nverify:\nalerts:\n  # webhook: x\npaths:\n"), with(""));
    assert_eq!(with("alerts: { format: json, after: 0s }"), with(""));
}

#[test]
fn relative_paths_start_at_the_configs_folder() {
    let text = "source: { url: repo.git, ssh_key: ./key }\npaths: { state: state }\n\
                alerts: { command: [bin/tell, ' a/b '] }";
    let config = parse(text).unwrap();
    assert_eq!(config.source.location, Location::Url("/etc/fwagent/repo.git".into()));
    assert_eq!(config.source.ssh_key, Some("/etc/fwagent/key".into()));
    assert_eq!(config.paths, Paths { state: "/etc/fwagent/state".into(), ..Paths::default() });
    assert_eq!(config.alerts.command.unwrap(), ["/etc/fwagent/bin/tell", " a/b "]);
}

#[test]
fn a_key_that_does_nothing_gets_a_warning() {
    let config = parse("source: { path: /srv, token_file: t }").unwrap();
    assert!(config.warnings[0].message.contains("`token_file` has no effect"));
}

#[test]
fn bad_configs_are_refused_with_the_reason() {
    let whole = [
        ("host: {}", "`source` is missing"),
        ("source: https://host/r", "needs a `url` or a `path`"),
        ("source: { branch: main }", "needs a `url` or a `path`"),
        ("source: { url: a, path: b }", "not both"),
        ("source: { url: --upload-pack=x }", "not a git URL"),
        ("source: { url: a, branch: --all }", "not a branch name"),
        ("source: { url: a, branch: 'a:b' }", "not a branch name"),
        ("source: { url: a, directory: ../b }", "inside the source"),
        ("source: { url: a, directory: /b }", "inside the source"),
        ("source: { url: a, interval: 60 }", "a number and a unit"),
        ("source: { url: a, timeout: 0s }", "above zero"),
        ("source: { url: a, allowed_signers: }", "`allowed_signers` has no value"),
        ("source: { url: a, ssh_key: ~/key }", "not expanded"),
        ("source: { url: 'https://me:hunter2@host', brnch: a }", "did you mean `branch`?"),
    ];
    let added = [
        ("reconcile: { auto_apply: { removals: true } }", "removed without approval"),
        ("reconcile: { prune: { require_approval: no } }", "removed without approval"),
        ("reconcile: { prune: { dry_run_first: false } }", "plan that was checked"),
        ("reconcile: { snapshot: { before_apply: false } }", "can be rolled back"),
        ("reconcile: { auto_apply: { feeds: [1a] } }", "starts with a letter"),
        ("reconcile: { snapshot: { retain: 0 } }", "at least 1"),
        ("reconcile: { prune: { alert_threshold: -1 } }", "not a whole number"),
        ("reconcile: { lock: maybe }", "`true` or `false`"),
        ("reconcile: { protect: [] }", "`protect` is empty"),
        ("reconcile: { protect: }", "`protect` is empty"),
        ("reconcile: { protect: [{ name: a, match: { from: office } }] }", "unknown set"),
        ("reconcile: { protect: [&p { name: a, match: { port: 1 } }, *p] }", "duplicate pin"),
        ("verify: [{ name: a }]", "exactly one"),
        ("verify: [{ name: a, tcp: 'h:1', command: [b] }]", "exactly one"),
        ("verify: [{ name: a, tcp: host }]", "not a host and a port"),
        ("verify: [&p { name: a, tcp: 'h:1' }, *p]", "duplicate probe"),
        ("alerts: { webhook: example.org }", "starts with `http://`"),
        ("alerts: { command: [] }", "empty"),
        ("alerts: { kinds: [] }", "empty"),
        ("alerts: { kinds: [drift, pin-bloked] }", "pin-blocked"),
        ("alerts: { after: 10 }", "a number and a unit"),
        ("alerts: { format: googlechat }", "google-chat"),
        ("alerts: { command: mail root }", "list of words"),
        ("metrics: { listen: 9750 }", "not an address and a port"),
    ];
    let whole = whole.map(|(text, words)| (parse(text), words));
    for (result, words) in whole.into_iter().chain(added.map(|(text, words)| (with(text), words))) {
        let shown = result.unwrap_err().to_string();
        assert!(shown.contains(words) && !shown.contains("hunter2"), "`{words}` in:\n{shown}");
    }
    let missing = Config::load(Path::new("/nonexistent/config.yaml")).unwrap_err();
    assert!(missing.to_string().contains("fwagent init"));
}

#[test]
fn paths_are_salvaged_from_a_broken_config() {
    let expected = Paths { state: "/s".into(), run: "/r".into(), ..Paths::default() };
    for text in [
        "sauce: 1\npaths: { state: /s, run: /r, aprovals: /a }",
        "source: [\npaths:\n  state: /s # here\n\n  run: '/r'\nverify: {{",
        "paths:\n  state: /s\n  approvals: [\n\trun: /r\nsource: {}",
        "paths: { state: /s, run: /r\nsource: {}",
        "a: &s /s\r\nPaths: { state: *s, run: /r }\r\n",
        "{ \"paths\": { \"state\": \"/s\", \"run\": \"/r\" } }",
    ] {
        let folder = folder_with(&[("config.yaml", text)]);
        assert_eq!(Paths::salvage(&folder.path().join("config.yaml")), expected, "{text}");
    }
    assert_eq!(Paths::salvage(Path::new("/nonexistent/config.yaml")), Paths::default());
}

#[test]
fn a_new_config_loads_with_a_label_of_any_length() {
    for name in (1020..1030).map(|length| "a".repeat(length)) {
        let labels = vec![(name.clone(), "web".into()), ("env".into(), "prod".into())];
        let new = NewConfig { source: "git@host:fw.git".into(), labels, ..NewConfig::default() };
        let labels = parse(&new.to_yaml()).unwrap().labels;
        assert_eq!((&*labels[&name], &*labels["env"]), ("web", "prod"));
    }
}

#[test]
fn a_new_config_loads_with_awkward_text_intact() {
    let awkward = "a: \"b\" #c\\\n- 'é'";
    let paths = Paths { state: "/my state/#1".into(), ..Paths::default() };
    let new = NewConfig {
        source: "git@host:ops/fw.git".into(),
        labels: vec![("note".into(), awkward.into()), ("role".into(), "null".into())],
        ssh_ports: vec![22, 2222],
        health_port: Some(8080),
        pin_from: vec!["192.0.2.0/24,::1".into()],
        paths: Some(paths.clone()),
    };
    let config = parse(&new.to_yaml()).unwrap();
    assert_eq!(config.source.location, Location::Url(new.source));
    assert_eq!((&*config.labels["note"], &*config.labels["role"]), (awkward, "null"));
    assert_eq!(config.paths, paths);
    let pins = "reconcile: { protect: [
        { name: management-access, match: { port: [22, 2222], from: &a [192.0.2.0/24, '::1'] } },
        { name: health-check, match: { port: 8080, from: *a } }] }";
    assert_eq!(config.pins, with(pins).unwrap().pins);
}

#[test]
fn a_folder_becomes_a_path_and_a_bare_repository_a_url() {
    let location = |source: &str| {
        let new = NewConfig { source: source.into(), ..NewConfig::default() };
        parse(&new.to_yaml()).unwrap().source.location
    };
    assert_eq!(location("examples/"), Location::Path(std::path::absolute("examples").unwrap()));
    let bare = folder_with(&[("HEAD", ""), ("objects/x", "")]);
    let bare = bare.path().to_str().unwrap();
    assert_eq!(location(bare), Location::Url(bare.into()));
}

#[test]
fn only_what_sshd_listens_on_beyond_loopback_is_found() {
    let listeners = ["0.0.0.0:2222", "127.0.0.1:6010", "[::]:2223"].map(|one| one.parse().unwrap());
    let root = folder_with(&[("etc/ssh/sshd_config", "Port 99\n")]);
    assert_eq!(sshd::ports(root.path(), &listeners), [2222, 2223]);
}

#[test]
fn a_socket_unit_counts_only_when_enabled_or_active() {
    let drop_in =
        "ListenStream=\nListenStream=[::]:2200\nListenStream=127.0.0.1:9\nListenStream=2201";
    let ports = |switch| {
        let root = folder_with(&[
            ("usr/lib/systemd/system/ssh.socket", "[Socket]\nListenStream=22\n"),
            ("etc/systemd/system/ssh.socket.d/port.conf", drop_in),
            ("etc/ssh/sshd_config", "Port 99\n"),
            (switch, ""),
        ]);
        sshd::ports(root.path(), &[])
    };
    assert_eq!(ports("etc/systemd/system/sockets.target.wants/ssh.socket"), [2200, 2201]);
    assert_eq!(ports("run/systemd/units/invocation:ssh.socket"), [2200, 2201]);
    assert_eq!(ports("unrelated"), [99]);
}

#[test]
fn sshd_config_is_read_with_its_includes() {
    let ports = |main| {
        let root = folder_with(&[
            ("etc/ssh/sshd_config", main),
            ("etc/ssh/conf.d/a.conf", "port=2022\n"),
            ("etc/ssh/conf.d/a.conf.old", "Port 1\n"),
        ]);
        sshd::ports(root.path(), &[])
    };
    assert_eq!(ports("#Port 5\nInclude /etc/ssh/conf.d/*.conf\nPort 23"), [23, 2022]);
    assert_eq!(ports("Include conf.d/*.conf sshd_config"), [2022]);
    assert_eq!(ports("Port 23\nListenAddress [2001:db8::1]:24\nListenAddress ::1"), [24]);
    assert_eq!(ports("ListenAddress 192.0.2.1:24\nListenAddress ::"), [22, 24]);
    assert_eq!(ports(""), [22]);
}
