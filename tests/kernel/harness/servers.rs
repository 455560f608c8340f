//! Real servers for the agent to talk to. They end with the test's PID namespace.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Stdio;
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Instant;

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

/// Serves `files/file` by FTP on this port, and by TFTP.
pub fn file_servers(node: &Node, ftp_port: u16) {
    write("files/file", "Several blocks of TFTP.\n".repeat(200));
    let ftp = "/usr/bin/python3 -m pyftpdlib --interface :: --directory files";
    start(node, ftp_port, &format!("{ftp} --port {ftp_port}"));
    let tftp = format!("--enable-tftp --tftp-root={LAB}/files");
    start(
        node,
        53,
        &format!("dnsmasq --no-daemon --user=root --conf-file=/dev/null --no-resolv {tftp}"),
    );
}

pub fn ssh_keygen(file: &str) {
    let mut keygen = command(&format!("ssh-keygen -q -t ed25519 -f {file} -N"));
    Run::of(spawn(keygen.arg(""))).exits(0);
}

pub(super) fn start(node: &Node, port: u16, line: &str) {
    let mut server = node.spawn(command(line).stdout(Stdio::null()).stderr(Stdio::inherit()));
    eventually("the server listens", || {
        assert!(server.try_wait().unwrap().is_none(), "`{line}` exited");
        node.enter(|| TcpStream::connect(("127.0.0.1", port)).is_ok())
    });
}

/// An HTTP server on port 8000 of the outside node.
pub struct Webhook {
    pub url: String,
    requests: Arc<Mutex<Vec<Request>>>,
}

#[derive(Clone)]
pub struct Request {
    /// The method and the path, as in `POST /hook`.
    pub line: String,
    pub body: Value,
    pub arrived: Instant,
    /// The status that it was answered with.
    pub status: u16,
}

impl Webhook {
    /// Answers its first `failures` requests with status 503.
    pub fn start(outside: &Node, failures: usize) -> Self {
        Self::answering(outside, &vec![(503, ""); failures])
    }

    /// Gives these answers in turn, each a status and perhaps a header, and then status 200.
    pub fn answering(outside: &Node, answers: &[(u16, &'static str)]) -> Self {
        let listener = outside.enter(|| TcpListener::bind((CLIENT.v4, 8000)).unwrap());
        let requests = Arc::<Mutex<Vec<_>>>::default();
        let (inbox, mut answers) = (Arc::clone(&requests), Vec::from(answers).into_iter());
        thread::spawn(move || {
            for mut client in listener.incoming().flatten() {
                let Some((line, body)) = read_request(&mut client) else { continue };
                let (status, header) = answers.next().unwrap_or((200, ""));
                inbox.lock().unwrap().push(Request { line, body, arrived: Instant::now(), status });
                let head = format!("HTTP/1.1 {status} Test\r\nContent-Length: 0\r\n{header}");
                let _ = write!(client, "{}\r\nConnection: close\r\n\r\n", head.trim_end());
            }
        });
        Self { url: format!("http://{}:8000/hook", CLIENT.v4), requests }
    }

    pub fn requests(&self) -> Vec<Request> {
        self.requests.lock().unwrap().clone()
    }

    /// The bodies of the requests that were answered with `status`.
    pub fn answered(&self, status: u16) -> Vec<Value> {
        let requests = self.requests().into_iter();
        requests.filter(|request| request.status == status).map(|request| request.body).collect()
    }
}

fn read_request(client: &mut TcpStream) -> Option<(String, Value)> {
    let (mut reader, mut head) = (BufReader::new(client), String::new());
    while !head.ends_with("\r\n\r\n") {
        reader.read_line(&mut head).ok().filter(|length| *length > 0)?;
    }
    let mut headers = [httparse::EMPTY_HEADER; 32];
    let mut request = httparse::Request::new(&mut headers);
    request.parse(head.as_bytes()).ok()?;
    let length = request.headers.iter().find(|it| it.name.eq_ignore_ascii_case("content-length"));
    let length = length.map_or(0, |it| String::from_utf8_lossy(it.value).parse().unwrap());
    let body = serde_json::from_reader(reader.take(length)).unwrap_or_default();
    Some((format!("{} {}", request.method?, request.path?), body))
}
