//! Input past a limit is refused in plain words, by a process that has little memory.

#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::PathBuf;
use std::process::{Command, Output};

use tempfile::TempDir;

const MIB: u64 = 1 << 20;
const ADDRESS_SPACE: u64 = 400 * MIB;
const CONFIG: &str = "
source: { path: source }
paths: { state: state, approvals: approvals, run: run }
";

/// A config, beside the folder `source` that it names.
struct Host(TempDir);

impl Host {
    fn with_source(yaml: &str) -> Self {
        let host = Self(tempfile::tempdir().unwrap());
        fs::create_dir(host.path("source")).unwrap();
        host.write("config.yaml", CONFIG);
        host.write("source/a.yaml", yaml);
        host
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn write(&self, name: &str, text: &str) {
        fs::write(self.path(name), text).unwrap();
    }

    /// A file of zeros, which takes no room on the disk.
    fn write_sparse(&self, name: &str, bytes: u64) {
        File::create(self.path(name)).unwrap().set_len(bytes).unwrap();
    }

    /// From now on, the source is read through git.
    fn commit(&self) {
        for arguments in ["init", "add --all", "commit --message=change"] {
            let mut git = Command::new("git");
            git.env_clear().env("PATH", std::env::var_os("PATH").unwrap());
            git.args(["-c", "user.name=Test", "-c", "user.email=test@example.org"]);
            let output = git.args(arguments.split(' ')).current_dir(self.path("source")).output();
            assert!(output.as_ref().unwrap().status.success(), "{output:?}");
        }
    }

    /// Runs in a network namespace of its own.
    fn fwagent(&self, command: &str) -> Output {
        Command::new("unshare")
            .args(["--map-root-user", "--net", "prlimit", &format!("--as={ADDRESS_SPACE}")])
            .args([env!("CARGO_BIN_EXE_fwagent"), "--config", "config.yaml", command])
            .current_dir(self.0.path())
            .output()
            .unwrap()
    }

    #[track_caller]
    fn assert_refused(&self, words: &str) {
        let output = self.fwagent("render");
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(
            output.status.code() == Some(1) && said.contains(words),
            "{}: {said}",
            output.status
        );
    }

    #[track_caller]
    fn assert_refused_in_folder_and_git(&self, words: &str) {
        self.assert_refused(words);
        self.commit();
        self.assert_refused(words);
    }
}

/// The inside of a YAML list or map.
fn items(count: usize, item: impl Fn(usize) -> String) -> String {
    Vec::from_iter((1..=count).map(item)).join(", ")
}

/// No two are neighbours, so none can be merged.
fn ports(count: usize) -> String {
    items(count, |n| (2 * n).to_string())
}

/// Keys whose aliases each stand for ten of the one before.
fn alias_bomb(levels: usize) -> String {
    let level = |n| format!("a{n}: &a{n} [{}]\n", items(10, |_| format!("*a{}", n - 1)));
    "a0: &a0 x\n".to_owned() + &String::from_iter((1..=levels).map(level))
}

#[test]
fn rules_are_counted_across_files() {
    let host = Host::with_source("rules: [{ name: a, match: { port: 1 } }]");
    let first = "rules:\n- &r { name: b, match: { port: 1 } }\n";
    host.write("source/b.yaml", &(first.to_owned() + &"- *r\n".repeat(99_999)));
    host.assert_refused("b.yaml:100001: the source has more than 100000 rules");
}

#[test]
fn a_lists_members_count_for_each_set_that_names_it() {
    let host = Host::with_source(&format!(
        "sets: {{ {} }}",
        items(5000, |n| format!("s{n}: {{ file: l }}"))
    ));
    host.write("source/l", &"::\n".repeat(30_000));
    host.assert_refused("l:20001: the sets have more than 2000000 members");
}

#[test]
fn a_lists_bytes_count_for_each_set_that_names_it() {
    let host = Host::with_source(&format!(
        "sets: {{ {} }}",
        items(5000, |n| format!("s{n}: {{ file: l }}"))
    ));
    host.write("source/l", &format!("#{}", "x".repeat(5 << 20)));
    host.assert_refused_in_folder_and_git("l: with this file, the source is larger than 256 MiB");
}

#[test]
fn a_huge_file_is_refused_unread() {
    for name in ["b.yaml", "list"] {
        let host = Host::with_source("sets: { a: { file: list } }");
        let words = format!("{name}: the file is larger than 64 MiB");
        host.write_sparse(&format!("source/{name}"), 2 * ADDRESS_SPACE);
        host.assert_refused(&words);
        host.write_sparse(&format!("source/{name}"), 64 * MIB + 1);
        host.assert_refused_in_folder_and_git(&words);
    }
}

#[test]
fn many_files_that_each_fit_are_refused_unread() {
    let host = Host::with_source("rules: []");
    for number in 1..=9 {
        host.write_sparse(&format!("source/b{number}.yaml"), 64 * MIB);
    }
    host.assert_refused("b4.yaml: with this file, the source is larger than 256 MiB");
}

#[test]
fn deep_nesting_is_refused() {
    Host::with_source(&"- ".repeat(1_000_000))
        .assert_refused("a.yaml:1: nested more than 32 levels");
}

#[test]
fn an_alias_bomb_is_refused_whole_or_spread_over_files() {
    let words = "the YAML has more than 5000000 values";
    Host::with_source(&alias_bomb(30)).assert_refused(&format!("a.yaml:8: {words}"));

    let host = Host::with_source("rules: []");
    for number in 1..=9 {
        host.write(&format!("source/b{number}.yaml"), &alias_bomb(6));
    }
    host.assert_refused(&format!("b5.yaml:6: {words}"));
}

#[test]
fn a_large_service_in_many_rules_is_refused() {
    let rules = items(5000, |n| format!("{{ name: r{n}, match: {{ service: big }} }}"));
    Host::with_source(&format!(
        "services: {{ big: {{ port: [{}] }} }}\nrules: [{rules}]",
        ports(20_000)
    ))
    .assert_refused("a.yaml:2: the matches up to here multiply to more than 10000000 addresses");
}

#[test]
fn a_service_that_one_match_repeats_is_read_once() {
    let rule = format!("{{ name: a, match: {{ service: [{}] }} }}", items(5000, |_| "big".into()));
    let yaml = format!("services: {{ big: {{ port: [{}] }} }}\nrules: [{rule}]", ports(5000));
    let output = Host::with_source(&yaml).fwagent("render");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}

#[test]
fn lists_that_multiply_in_one_match_are_refused() {
    let (names, ports) = (items(1001, |n| format!("n{n}")), ports(1001));
    let sets = items(1001, |n| format!("n{n}: []"));
    for keys in [
        format!("direction: forward, interface: [{names}], out_interface: [{names}]"),
        format!("direction: published, port: [{ports}], source_port: [{ports}]"),
        format!("from: [{names}], to: [{names}]"),
    ] {
        Host::with_source(&format!(
            "sets: {{ {sets} }}\nrules: [{{ name: a, match: {{ {keys} }} }}]"
        ))
        .assert_refused("a.yaml:2: the matches up to here multiply to more than 1000000 kernel");
    }
}

#[test]
fn a_files_labels_are_few_since_each_rule_gets_them() {
    Host::with_source(&format!("hosts: {{ {} }}\nrules: []", items(33, |n| format!("l{n}: x"))))
        .assert_refused("a.yaml:1: `hosts` has more than 32 labels");
}

#[test]
fn a_list_outside_the_source_is_refused_unread() {
    for file in ["../endless", "/dev/zero", ".link", ".up/endless"] {
        let host = Host::with_source(&format!("rules: []\nsets: {{ a: {{ file: {file} }} }}"));
        symlink("/dev/zero", host.path("endless")).unwrap();
        symlink("/dev/zero", host.path("source/.link")).unwrap();
        symlink("..", host.path("source/.up")).unwrap();
        host.assert_refused_in_folder_and_git(&format!("a.yaml:2: list file `{file}` is outside"));
    }
}

#[test]
fn an_approval_past_a_limit_is_rejected() {
    let host = Host::with_source("rules: []");
    fs::create_dir(host.path("approvals")).unwrap();
    host.write_sparse("approvals/huge.yaml", 2 * ADDRESS_SPACE);
    host.write("approvals/bomb.yaml", &alias_bomb(30));
    for name in ["approvals", "approvals/huge.yaml", "approvals/bomb.yaml"] {
        fs::set_permissions(host.path(name), Permissions::from_mode(0o700)).unwrap();
    }
    let output = host.fwagent("plan");
    let said = String::from_utf8_lossy(&output.stdout) + String::from_utf8_lossy(&output.stderr);
    assert_eq!(output.status.code(), Some(3), "{said}");
    assert!(said.contains("larger than 1 MiB") && said.contains("5000000 values"), "{said}");
}

#[test]
fn kernel_rules_are_counted_for_each_host_and_not_for_the_fleet() {
    let names = items(100, |n| format!("n{n}"));
    let matching =
        format!("match: {{ direction: forward, interface: [{names}], out_interface: [{names}] }}");
    let source = |hosts: &dyn Fn(usize) -> String| {
        let rules = items(101, |n| format!("{{ name: r{n}, {matching}, {} }}", hosts(n)));
        Host::with_source(&format!("rules: [{rules}]"))
    };
    assert!(
        source(&|n| format!("hosts: {{ name: other-{n} }}")).fwagent("render").status.success()
    );
    source(&|_| String::new()).assert_refused("a.yaml:1: the matches up to here multiply");
}
