//! Real servers for the agent to talk to. They end with the test's PID namespace.

use std::net::TcpStream;
use std::process::Stdio;
use std::sync::{Arc, Mutex};
use std::thread;

use serde_json::Value;

use super::eventually;
use super::network::CLIENT;
use super::node::Node;
use super::run::{Run, command, read, spawn, write};
use super::sandbox::LAB;

/// Serves the repo on port 9418 of the outside node, and returns its URL.
pub fn git_daemon(outside: &Node) -> String {
    start(outside, 9418, &format!("git daemon --export-all --reuseaddr --base-path={LAB}"));
    format!("git://{}/repo", CLIENT.v4)
}

/// Starts OpenSSH. User `git` logs in with the key `deploy_key`; `known_hosts` has the host key.
pub fn sshd(node: &Node, port: u16) {
    ssh_keygen("host_key");
    ssh_keygen("deploy_key");
    write("known_hosts", format!("* {}", read("host_key.pub")));
    let settings = format!("HostKey {LAB}/host_key\nAuthorizedKeysFile {LAB}/deploy_key.pub");
    write("/etc/ssh/sshd_config", format!("{settings}\nStrictModes no\nPidFile none\n"));
    // As root, sshd would switch to a user that this user namespace does not have.
    let as_git = "unshare --user --map-user=1000 --map-group=1000";
    start(node, port, &format!("{as_git} /usr/sbin/sshd -D -e -p {port}"));
}

pub fn ssh_keygen(file: &str) {
    let mut keygen = command(&format!("ssh-keygen -q -t ed25519 -f {file} -N"));
    Run::of(spawn(keygen.arg(""))).exits(0);
}

fn start(node: &Node, port: u16, line: &str) {
    let mut server = node.spawn(command(line).stdout(Stdio::null()).stderr(Stdio::inherit()));
    eventually("the server listens", || {
        assert!(server.try_wait().unwrap().is_none(), "`{line}` exited");
        node.enter(|| TcpStream::connect(("127.0.0.1", port)).is_ok())
    });
}

/// An HTTP server on port 8000 of the outside node.
pub struct Webhook {
    pub url: String,
    requests: Arc<Mutex<Vec<(u16, Value)>>>,
}

impl Webhook {
    /// Answers its first `failures` requests with status 503.
    pub fn start(outside: &Node, failures: usize) -> Self {
        let server = outside.enter(|| tiny_http::Server::http((CLIENT.v4, 8000)).unwrap());
        let requests = Arc::<Mutex<Vec<_>>>::default();
        let inbox = Arc::clone(&requests);
        thread::spawn(move || {
            for (index, mut request) in server.incoming_requests().enumerate() {
                let status = if index < failures { 503 } else { 200 };
                let body = serde_json::from_reader(request.as_reader()).unwrap_or_default();
                inbox.lock().unwrap().push((status, body));
                let _ = request.respond(tiny_http::Response::empty(status));
            }
        });
        Self { url: format!("http://{}:8000/hook", CLIENT.v4), requests }
    }

    /// The bodies of the requests that were answered with `status`.
    pub fn answered(&self, status: u16) -> Vec<Value> {
        let requests = self.requests.lock().unwrap();
        requests.iter().filter(|(code, _)| *code == status).map(|(_, body)| body.clone()).collect()
    }
}
