use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;

use super::*;

const PASSWORD: &str = "s3cr@t";
/// `oauth2:s3cr@t`
const AUTHORIZATION: &str = "Basic b2F1dGgyOnMzY3JAdA==";

/// Serves a repository on loopback, as plain files, to those who know the password.
fn private_server(project: &Project) -> String {
    project.git(&["update-server-info"]);
    let (server, root) = (TcpListener::bind("127.0.0.1:0").unwrap(), project.path().join(".git"));
    let address = server.local_addr().unwrap().to_string();
    std::thread::spawn(move || {
        for mut client in server.incoming().flatten() {
            let lines = BufReader::new(&client).lines().map_while(Result::ok);
            let head = Vec::from_iter(lines.take_while(|line| !line.is_empty()));
            let Some(path) = head.first().and_then(|line| line.split([' ', '?']).nth(1)) else {
                continue;
            };
            let known = head.iter().any(|line| line.ends_with(AUTHORIZATION));
            let (status, body) = match fs::read(root.join(&path[1..])) {
                _ if !known => (401, Vec::new()),
                Ok(body) => (200, body),
                Err(_) => (404, Vec::new()),
            };
            let head = format!(
                "HTTP/1.1 {status} Test\r\nWWW-Authenticate: Basic realm=\"git\"\r\n\
                 Content-Length: {}\r\nConnection: close\r\n\r\n",
                body.len()
            );
            let _ = client.write_all(&[head.as_bytes(), &body].concat());
        }
    });
    address
}

#[test]
fn a_token_or_a_password_opens_a_private_repository_and_is_never_kept_or_shown() {
    let upstream = Project::with(&[]);
    upstream.publish("private");
    let address = private_server(&upstream);
    let pull = |login: &str, token: Option<&str>| {
        let host = Project::with(&[("token", token.unwrap_or_default())]);
        let config = SourceConfig {
            token_file: token.map(|_| host.path().join("token")),
            ..SourceConfig::at(Location::Url(format!("http://{login}{address}/")))
        };
        let origin = Origin::new(&config, host.path());
        assert_eq!(origin.describe(), format!("http://{address}/"));
        let result = origin.reachable().and_then(|()| origin.fetch()).map(|_| loaded(&origin));
        assert!(!format!("{result:?}").contains("s3cr"), "{result:?}");
        let search =
            Command::new("grep").args(["-rq", "--exclude=token", "s3cr"]).arg(host.path()).status();
        assert_eq!(search.unwrap().code(), Some(1));
        result
    };
    assert_eq!(pull("", Some(&format!("{PASSWORD}\r\n"))).unwrap(), "private");
    assert_eq!(pull("", Some(&format!("oauth2:{PASSWORD}"))).unwrap(), "private");
    assert_eq!(pull("oauth2:s3cr%40t@", None).unwrap(), "private");
    assert_fails(pull("", None), "terminal prompts disabled");
    assert_fails(pull("", Some("s3cr-wrong")), "Authentication failed");
    assert_fails(pull("me:s3cr-wrong@", None), "Authentication failed");
    assert_fails(pull("", Some("\n")), "must hold one line");
}

#[test]
fn a_hung_server_times_out_and_no_connection_outlives_the_fetch() {
    for scheme in ["http", "ssh"] {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let host = Project::with(&[("it's a key 100%", ""), ("known hosts", "")]);
        let url = format!("{scheme}://{}/r.git", listener.local_addr().unwrap());
        let config = SourceConfig {
            timeout: Duration::from_secs(2),
            ssh_key: Some(host.path().join("it's a key 100%")),
            known_hosts: Some(host.path().join("known hosts")),
            ..SourceConfig::at(Location::Url(url))
        };
        assert_fails(Origin::new(&config, host.path()).fetch(), "timed out after 2s");
        listener.set_nonblocking(true).unwrap();
        assert!(listener.accept().unwrap().0.read_to_end(&mut Vec::new()).unwrap() > 0);
    }
}

#[test]
fn a_missing_credential_file_is_named() {
    let host = Project::with(&[]);
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let base =
        SourceConfig::at(Location::Url(format!("http://{}/", listener.local_addr().unwrap())));
    let gone = Some(host.path().join("gone"));
    for (config, key) in [
        (SourceConfig { ssh_key: gone.clone(), ..base.clone() }, "`ssh_key`"),
        (SourceConfig { known_hosts: gone.clone(), ..base.clone() }, "`known_hosts`"),
        (SourceConfig { token_file: gone.clone(), ..base.clone() }, "`token_file`"),
        (SourceConfig { ca_file: gone.clone(), ..base.clone() }, "`ca_file`"),
    ] {
        assert_fails(Origin::new(&config, host.path()).fetch(), key);
    }
}
