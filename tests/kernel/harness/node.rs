//! One network namespace, and its firewall as `nft` and the kernel show it.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::fd::AsRawFd;
use std::process::{Child, Command};
use std::thread;

use nix::libc;
use nix::sched::{CloneFlags, setns, unshare};
use serde_json::Value;
use socket2::{Socket, Type};

use super::flow::Family;
use super::run::{Run, command, spawn, write};
use super::sandbox::Sandbox;

pub struct Node {
    namespace: File,
}

impl Node {
    pub(super) fn new(_: Sandbox) -> Self {
        let make = || {
            unshare(CloneFlags::CLONE_NEWNET).unwrap();
            File::open("/proc/thread-self/ns/net").unwrap()
        };
        Self { namespace: thread::spawn(make).join().unwrap() }
    }

    /// The namespace, as `ip link ... netns` takes it.
    pub fn path(&self) -> String {
        format!("/proc/1/fd/{}", self.namespace.as_raw_fd())
    }

    /// Sockets, threads and processes that `work` makes belong to this node for good.
    pub fn enter<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        let inside = || {
            setns(&self.namespace, CloneFlags::CLONE_NEWNET).unwrap();
            work()
        };
        thread::scope(|scope| scope.spawn(inside).join().unwrap())
    }

    pub(super) fn spawn(&self, command: &mut Command) -> Child {
        self.enter(|| spawn(command))
    }

    pub fn run(&self, line: &str) -> Run {
        Run::of(self.spawn(&mut command(line)))
    }

    /// Starts a program that ends with the test at the latest.
    pub fn start(&self, line: &str) {
        let mut child = self.spawn(&mut command(line));
        thread::spawn(move || child.wait());
    }

    pub fn sysctl(&self, key: &str, value: &str) {
        self.enter(|| fs::write(format!("/proc/sys/net/{key}"), value).unwrap());
    }

    /// Loads `script` as one transaction.
    #[track_caller]
    pub fn nft(&self, script: &str) {
        self.try_nft(script).exits(0);
    }

    pub fn try_nft(&self, script: &str) -> Run {
        eprintln!("# {script:.2000}");
        write("script.nft", script);
        self.run("nft -f script.nft")
    }

    /// Adds `rules`, as `iptables-save` writes them, to a table of iptables-nft.
    #[track_caller]
    pub fn iptables(&self, family: Family, table: &str, rules: &str) {
        eprintln!("# {rules}");
        let lines: String = rules.lines().map(|line| format!("{}\n", line.trim())).collect();
        write("iptables.rules", format!("*{table}\n{lines}COMMIT\n"));
        let tool = if family == Family::V4 { "iptables" } else { "ip6tables" };
        self.run(&format!("{tool}-nft-restore --noflush iptables.rules")).exits(0);
    }

    /// The whole ruleset, without the values of counters or what packets have put in fwagent's sets.
    pub fn ruleset(&self) -> String {
        self.list("ruleset")
    }

    #[track_caller]
    pub fn list(&self, what: &str) -> String {
        let listing = self.run(&format!("nft --stateless list {what}")).exits(0).stdout;
        without_traffic(&without_counts(&listing))
    }

    /// Every table's chains, sets and objects, sorted, since their order has no effect. The recorder
    /// is left out: it follows what is staged, and decides nothing.
    pub fn contents(&self) -> Vec<String> {
        let mut blocks = Vec::new();
        for table in self.ruleset().split_terminator("\n}\n") {
            let (head, body) = table.split_once('\n').unwrap_or((table, ""));
            let bodies = body.split("\n\n").filter_map(without_recorder);
            blocks.extend(bodies.map(|block| format!("{head}\n{block}")));
        }
        blocks.sort();
        blocks
    }

    /// Fails with just the blocks that differ from an earlier [`Self::contents`].
    #[track_caller]
    pub fn assert_contents(&self, expected: &[String]) {
        let actual = self.contents();
        let only = |these: &[String], those: &[String]| {
            Vec::from_iter(these.iter().filter(|block| !those.contains(block)).cloned()).join("\n")
        };
        let (missing, extra) = (only(expected, &actual), only(&actual, expected));
        assert!(actual == expected, "expected:\n{missing}\n\nbut the kernel has:\n{extra}");
    }

    /// All tables, chains, sets and rules, as libnftables JSON.
    pub fn objects(&self) -> Vec<Value> {
        let mut listing: Value = self.run("nft --json --numeric-protocol list ruleset").json();
        serde_json::from_value(listing["nftables"].take()).unwrap()
    }

    /// The rules of `inet fwagent` that carry this comment.
    pub fn rules_named(&self, name: &str) -> Vec<Value> {
        let rules = self.objects().into_iter().filter_map(|object| object.get("rule").cloned());
        rules.filter(|rule| rule["table"] == "fwagent" && rule["comment"] == name).collect()
    }

    #[track_caller]
    pub fn delete_rules_named(&self, name: &str) {
        let delete = |rule: &Value| {
            let chain = rule["chain"].as_str().unwrap();
            format!("delete rule inet fwagent {chain} handle {}\n", rule["handle"])
        };
        let script: String = self.rules_named(name).iter().map(delete).collect();
        assert!(!script.is_empty(), "no rule is named {name}");
        self.nft(&script);
    }

    /// How many transactions the kernel committed during `work`.
    pub fn transactions<T>(&self, work: impl FnOnce() -> T) -> u32 {
        let before = self.generation();
        work();
        self.generation() - before
    }

    #[track_caller]
    pub fn assert_untouched<T>(&self, work: impl FnOnce() -> T) -> T {
        let before = self.generation();
        let result = work();
        assert_eq!(self.generation(), before, "the kernel's ruleset was written to");
        result
    }

    /// Like [`Self::assert_untouched`], but the recorder may be brought up to date.
    #[track_caller]
    pub fn assert_only_watched<T>(&self, work: impl FnOnce() -> T) -> T {
        let handles = || {
            let rules = self.objects().into_iter().filter_map(|object| object.get("rule").cloned());
            let deciding =
                rules.filter(|rule| RECORDER_COMMENTS.iter().all(|it| rule["comment"] != *it));
            Vec::from_iter(deciding.map(|rule| rule["handle"].clone()))
        };
        let (contents, before) = (self.contents(), handles());
        let result = work();
        self.assert_contents(&contents);
        assert_eq!(handles(), before, "rules were written again");
        result
    }

    /// The number that nf_tables raises with each commit. `nft` cannot print it.
    pub fn generation(&self) -> u32 {
        let open = || {
            Socket::new(libc::AF_NETLINK.into(), Type::DGRAM, Some(libc::NETLINK_NETFILTER.into()))
        };
        let mut socket = self.enter(open).unwrap();
        let kind = (libc::NFNL_SUBSYS_NFTABLES << 8 | libc::NFT_MSG_GETGEN) as u16;
        let flags = libc::NLM_F_REQUEST as u16;
        let request =
            [&20u32.to_ne_bytes()[..], &kind.to_ne_bytes(), &flags.to_ne_bytes(), &[0; 12]];
        socket.write_all(&request.concat()).unwrap();

        // The id is the first attribute: it follows 16 + 4 bytes of headers and 4 of its own.
        let mut reply = [0; 28];
        socket.read_exact(&mut reply).unwrap();
        assert_eq!(reply[4..6], (kind - 1).to_ne_bytes(), "the reply is no NFT_MSG_NEWGEN");
        u32::from_be_bytes(reply[24..].try_into().unwrap())
    }
}

pub const RECORDER_COMMENTS: [&str; 2] = ["records flows", "count only, for a staged change"];

/// A chain or a set of a listing. `None` if it is all the recorder's.
fn without_recorder(block: &str) -> Option<String> {
    let is_recorder = |line: &&str| {
        RECORDER_COMMENTS.iter().any(|it| line.ends_with(&format!("comment \"{it}\"")))
    };
    let lines = Vec::from_iter(block.lines().filter(|line| !is_recorder(line)));
    let own_lines = if block.trim_start().starts_with("chain _flows_dns_") { 3 } else { 2 };
    let (kind, name) = block.trim_start().split_once(' ').unwrap_or_default();
    let is_named_so = name.starts_with("_flows_") || name.starts_with("_trial_");
    (!is_named_so || (kind == "chain" && lines.len() > own_lines)).then(|| lines.join("\n"))
}

/// Leaves out the elements that packets put in fwagent's own sets: the senders of a pin or a limit,
/// and the recorded flows. They come and time out with no change to the rules.
fn without_traffic(listing: &str) -> String {
    let stems = ["arrived_", "passed_", "rule_", "_trial_", "_flows_"];
    let (mut is_ours, mut is_dynamic, mut is_element) = (false, false, false);
    let mut lines = Vec::from_iter(listing.split_inclusive('\n'));
    lines.retain(|line| {
        if let Some(set) = line.strip_prefix("\tset ") {
            is_ours = stems.iter().any(|stem| set.starts_with(stem));
        }
        is_ours &= *line != "\t}\n";
        is_dynamic = is_ours && (is_dynamic || line.starts_with("\t\tflags dynamic"));
        is_element = is_dynamic && (is_element || line.starts_with("\t\telements"));
        !is_element
    });
    lines.concat()
}

/// After some hand rules, nft 0.9.8 prints what counters have counted, though asked not to.
fn without_counts(listing: &str) -> String {
    let mut parts = listing.split("counter packets ");
    let first = parts.next().unwrap_or_default().to_owned();
    parts.fold(first, |all, part| {
        let (_, bytes) = part.split_once(" bytes ").unwrap();
        all + "counter" + bytes.trim_start_matches(|it: char| it.is_ascii_digit())
    })
}
