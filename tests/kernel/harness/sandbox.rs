//! Runs a test again in namespaces of its own.
//!
//! The user namespace leaves it no power over the machine's firewall, even when root started it.
//! The PID namespace ends every process with the test, and the mount namespace every file.

use std::io::Read;
use std::path::Path;
use std::process::{self, Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use std::{env, fs, io, thread};

use super::run::{run, write};
use super::soak::{show_figures, soak_size};

/// The test's working directory, on a private tmpfs.
pub const LAB: &str = "/run/lab";

/// Tells the second run which namespaces the first was in.
const OUTER: &str = "FWAGENT_TEST_OUTER_NAMESPACES";
/// How many times longer than usual a test may wait, for an emulated machine.
const SLOWNESS: &str = "FWAGENT_TEST_SLOWNESS";
const TIME_LIMIT: Duration = Duration::from_secs(300);

static HAS_PROGRESSED: AtomicBool = AtomicBool::new(true);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Privilege {
    UserNamespace,
    /// Keeps real root where there is one, as only that can force a large netlink buffer.
    #[allow(dead_code, reason = "only tests/scale and tests/upgrade need it")]
    RootIfPossible,
}

/// Proof that this process is isolated. Nothing can run `nft` or `fwagent` without it.
#[derive(Clone, Copy)]
pub struct Sandbox(());

pub fn isolate(privilege: Privilege, test: impl FnOnce(Sandbox)) {
    match env::var(OUTER) {
        Ok(outer) => test(Sandbox::enter(&outer)),
        Err(_) => run_again(privilege),
    }
}

pub fn patiently(usual: Duration) -> Duration {
    usual * env::var(SLOWNESS).map_or(1, |factor| factor.parse().expect("a whole number"))
}

/// Renews the time limit, so that a test of many rounds does not count as hung on a slow machine.
pub(super) fn note_progress() {
    HAS_PROGRESSED.store(true, Ordering::Relaxed);
}

fn run_again(privilege: Privilege) {
    let name = thread::current().name().expect("a test's thread bears its name").to_owned();
    let mut unshare = Command::new("unshare");
    if privilege == Privilege::UserNamespace || !nix::unistd::geteuid().is_root() {
        unshare.args(["--user", "--map-root-user"]);
    }
    let mut child = unshare
        .args(["--net", "--mount", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc"])
        .arg(env::current_exe().unwrap())
        .args(["--exact", &name, "--include-ignored", "--nocapture"])
        .env_clear()
        .envs(
            env::vars()
                .filter(|(key, _)| key.starts_with("FWAGENT_TEST_") || key == "LLVM_PROFILE_FILE"),
        )
        .env(OUTER, namespaces().join(" "))
        .env("PATH", format!("{LAB}/bin:{}:/usr/sbin:/sbin", env::var("PATH").unwrap()))
        .envs([("HOME", LAB), ("TMPDIR", LAB), ("LC_ALL", "C"), ("GIT_CONFIG_NOSYSTEM", "1")])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .expect("`unshare` is missing; `make test` installs what the tests need");
    let _lifeline = child.stdin.take();
    let output = child.wait_with_output().unwrap();

    let log = String::from_utf8_lossy(&output.stderr);
    eprint!("{log}");
    if soak_size().is_some() {
        show_figures(&name, &log);
    }
    let passed = String::from_utf8_lossy(&output.stdout).contains("ok. 1 passed");
    // A daemon's log comes after the cause, and pushes it out of an output that is cut short.
    let cause = log.lines().skip_while(|line| !line.contains("panicked at")).take(5);
    let cause = Vec::from_iter(cause).join("\n");
    assert!(output.status.success() && passed, "{name} failed in its namespaces:\n{cause}");
}

fn namespaces() -> [String; 3] {
    ["net", "mnt", "pid"]
        .map(|kind| fs::read_link(format!("/proc/self/ns/{kind}")).unwrap().display().to_string())
}

impl Sandbox {
    fn enter(outer: &str) -> Self {
        assert_eq!(process::id(), 1, "{OUTER} is set, but this is no new PID namespace");
        for namespace in namespaces() {
            assert!(!outer.contains(&namespace), "{namespace} is still the machine's own");
        }
        exit_when_abandoned();
        hide_the_machine();
        Self(())
    }
}

/// PID 1 ignores Ctrl-C, so it watches for the first run to close its stdin instead.
fn exit_when_abandoned() {
    thread::spawn(|| {
        let _ = io::stdin().read_to_end(&mut Vec::new());
        process::exit(1);
    });
    thread::spawn(|| {
        let soaking = Duration::from_secs(5 * soak_size().unwrap_or(0) as u64);
        while HAS_PROGRESSED.swap(false, Ordering::Relaxed) {
            thread::sleep(patiently(TIME_LIMIT + soaking));
        }
        eprintln!("the test hung");
        process::exit(1);
    });
}

fn hide_the_machine() {
    for folder in ["/run", "/etc/ssh", "/etc/fwagent", "/var/lib/fwagent"] {
        if Path::new(folder).exists() {
            run(&format!("mount -t tmpfs -o mode=755 tmpfs {folder}"));
        }
    }
    nix::sys::stat::umask(nix::sys::stat::Mode::from_bits_truncate(0o022));
    nix::unistd::sethostname("web-03").unwrap();
    fs::create_dir(LAB).unwrap();
    env::set_current_dir(LAB).unwrap();

    // ssh finds keys through the password file, not through $HOME.
    write("passwd", format!("root:x:0:0::{LAB}:/bin/sh\ngit:x:1000:1000::{LAB}:/bin/sh\n"));
    run("mount --bind passwd /etc/passwd");
    write(".gitconfig", "[user]\nname = Test\nemail = test@example.org\n");
}
