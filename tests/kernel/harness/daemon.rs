//! `fwagent run`, started the way systemd would start it.

use std::fmt::Display;
use std::fs::{self, File};
use std::os::unix::net::UnixDatagram;
use std::process::{Child, ExitStatus};
use std::sync::{Arc, Mutex};
use std::thread;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::{Value, json};

use super::eventually;
use super::host::{Host, STATE};
use super::run::{read, run, write};
use super::sandbox::LAB;

/// Dropping it is a SIGKILL.
pub struct Daemon {
    process: Child,
    notifications: Arc<Mutex<Vec<String>>>,
}

impl Host {
    /// Returns once the daemon has said that it is ready.
    #[track_caller]
    pub fn start_daemon(&self) -> Daemon {
        self.start_daemon_under("")
    }

    /// The wrapper must leave its process id to the daemon.
    #[track_caller]
    pub fn start_daemon_under(&self, wrapper: &str) -> Daemon {
        let socket_path = format!("{LAB}/notify.sock");
        let _ = fs::remove_file(&socket_path);
        let socket = UnixDatagram::bind(&socket_path).unwrap();
        let notifications = Arc::<Mutex<Vec<_>>>::default();
        let inbox = Arc::clone(&notifications);
        thread::spawn(move || {
            let mut buffer = [0; 4096];
            while let Ok(length) = socket.recv(&mut buffer) {
                let text = String::from_utf8_lossy(&buffer[..length]);
                inbox.lock().unwrap().extend(text.lines().map(String::from));
            }
        });

        // systemd names the process that the watchdog is for, and only the shell knows its id.
        write("supervise", "export WATCHDOG_PID=$$ WATCHDOG_USEC=400000; exec \"$@\"");
        let log = File::create("daemon.log").unwrap();
        let mut command = self.fwagent_command(&format!("sh supervise {wrapper}"), "run");
        command.env("NOTIFY_SOCKET", socket_path).stdout(log.try_clone().unwrap()).stderr(log);
        let mut daemon = Daemon { process: self.spawn(&mut command), notifications };
        eventually("the daemon is ready", || {
            assert!(daemon.is_running(), "the daemon exited");
            !daemon.notified("READY=1").is_empty()
        });
        daemon
    }

    /// For a daemon that `wrapper` keeps from saying that it is ready. Returns once it listens.
    #[track_caller]
    pub fn start_unheard_daemon(&self, wrapper: &str) -> Daemon {
        let log = File::create("daemon.log").unwrap();
        let mut command = self.fwagent_command(wrapper, "run");
        let process = self.spawn(command.stdout(log.try_clone().unwrap()).stderr(log));
        eventually("the daemon listens", || fs::exists("/run/fwagent/control.sock").unwrap());
        Daemon { process, notifications: Arc::default() }
    }

    /// Locking came with Linux 6.9. On an older kernel this checks the refusal, and gives no daemon.
    pub fn start_locking_daemon(&self) -> Option<Daemon> {
        self.configure("reconcile.lock", true);
        if !self.can_lock() {
            self.fwagent_under("timeout 20", "run").exits(1).says("6.9");
            return None;
        }
        Some(self.start_daemon())
    }

    pub fn can_lock(&self) -> bool {
        let release = read("/proc/sys/kernel/osrelease");
        release.split('.').take(2).map(|part| part.parse::<u32>().unwrap()).ge([6, 9])
    }

    /// Makes `alerts.command` keep what it is sent.
    pub fn record_alerts(&self) -> Alerts {
        write("alerts.json", "");
        let append = format!("printf '%s\\n' \"$(cat)\" >> {LAB}/alerts.json");
        self.configure("alerts.command", json!(["sh", "-c", append]));
        Alerts(())
    }
}

impl Daemon {
    pub fn pid(&self) -> u32 {
        self.process.id()
    }

    pub fn is_running(&mut self) -> bool {
        self.process.try_wait().unwrap().is_none()
    }

    pub fn threads(&self) -> usize {
        fs::read_dir(format!("/proc/{}/task", self.pid())).unwrap().count()
    }

    pub fn descriptors(&self) -> usize {
        fs::read_dir(format!("/proc/{}/fd", self.pid())).unwrap().count()
    }

    /// Sets a soft limit, by `prlimit`'s name for it.
    pub fn limit(&self, resource: &str, value: impl Display) {
        run(&format!("prlimit --pid {} --{resource}={value}:", self.pid()));
    }

    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.pid().try_into().unwrap()), signal).unwrap();
    }

    /// A SIGSTOP between passes. During one, it would keep every command out of the state folder.
    pub fn freeze(&self) {
        let state = File::open(STATE).unwrap();
        state.lock().unwrap();
        self.signal(Signal::SIGSTOP);
        let status = format!("/proc/{}/status", self.pid());
        eventually("the daemon is stopped", || read(&status).contains("T (stopped)"));
    }

    pub fn stop(mut self, signal: Signal) -> ExitStatus {
        self.signal(signal);
        eventually("the daemon exits", || !self.is_running());
        self.process.wait().unwrap()
    }

    pub fn log(&self) -> String {
        read("daemon.log")
    }

    #[track_caller]
    pub fn wait_for_log(&self, text: &str) {
        eventually(&format!("the daemon logs {text:?}"), || self.log().contains(text));
    }

    /// The lines sent to systemd that start with `prefix`, oldest first.
    pub fn notified(&self, prefix: &str) -> Vec<String> {
        let lines = self.notifications.lock().unwrap();
        lines.iter().filter(|line| line.starts_with(prefix)).cloned().collect()
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
        eprintln!("# the daemon logged:\n{:.20000}", self.log());
    }
}

/// What `alerts.command` has received.
pub struct Alerts(());

impl Alerts {
    pub fn all(&self) -> Vec<Value> {
        let text = read("alerts.json");
        serde_json::Deserializer::from_str(&text).into_iter().map_while(Result::ok).collect()
    }

    /// `firing` or `resolved`, for each time that this kind was sent.
    pub fn states(&self, kind: &str) -> Vec<String> {
        let of_kind = self.all().into_iter().filter(|alert| alert["kind"] == kind);
        of_kind.map(|alert| alert["state"].as_str().unwrap().to_owned()).collect()
    }

    #[track_caller]
    pub fn wait_for(&self, kind: &str, state: &str) -> Value {
        let fits = |alert: &Value| alert["kind"] == kind && alert["state"] == state;
        eventually(&format!("{kind} is {state}"), || self.all().iter().any(fits));
        self.all().into_iter().rfind(fits).unwrap()
    }
}
