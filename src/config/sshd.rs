//! Finds the ports on which sshd can be reached from other hosts.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::net::{IpAddr, SocketAddr};
use std::path::{Path, PathBuf};

use wildmatch::WildMatch;

/// Where systemd looks for units, strongest first.
const UNIT_FOLDERS: [&str; 5] = [
    "etc/systemd/system",
    "run/systemd/system",
    "run/systemd/generator",
    "usr/lib/systemd/system",
    "lib/systemd/system",
];

pub const PROGRAMS: &[&str] = &["sshd", "dropbear"];

/// Where sshd is `listening` counts for more than its config. `root` is `/`, except in tests.
pub fn ports(root: &Path, listening: &[SocketAddr]) -> Vec<u16> {
    // What sshd opens on loopback is an X11 or port forward.
    let reachable = listening.iter().filter(|address| !address.ip().is_loopback());
    let mut ports: BTreeSet<_> = reachable.map(SocketAddr::port).collect();
    ports.extend(["ssh.socket", "sshd.socket"].iter().flat_map(|unit| socket_unit(root, unit)));
    if ports.is_empty() {
        ports = configured(root);
    }
    if ports.is_empty() { vec![22] } else { ports.into_iter().collect() }
}

/// The ports of a socket unit that is enabled or active.
fn socket_unit(root: &Path, unit: &str) -> Vec<u16> {
    let folders = UNIT_FOLDERS.map(|folder| root.join(folder));
    let enabled = folders.iter().map(|folder| folder.join("sockets.target.wants").join(unit));
    let active = root.join(format!("run/systemd/units/invocation:{unit}"));
    if !enabled.chain([active]).any(|link| link.symlink_metadata().is_ok()) {
        return Vec::new();
    }
    let main = folders.iter().map(|folder| folder.join(unit)).find(|path| path.exists());
    // A masked unit is an empty file, or a link to /dev/null.
    let Some(main) = main.filter(|path| !text(path).is_empty()) else { return Vec::new() };
    let drop_ins: BTreeMap<_, _> = (folders.iter().rev())
        .flat_map(|folder| children(&folder.join(format!("{unit}.d"))))
        .filter(|path| path.extension().is_some_and(|extension| extension == "conf"))
        .filter_map(|path| Some((path.file_name()?.to_owned(), path)))
        .collect();

    let mut ports = Vec::new();
    for file in std::iter::once(main).chain(drop_ins.into_values()) {
        for (key, value) in text(&file).lines().filter_map(|line| line.split_once('=')) {
            match (key.trim(), value.trim()) {
                ("ListenStream", "") => ports.clear(),
                ("ListenStream", value) => match split_listener(value) {
                    (host, Some(port)) if !is_loopback(host) => ports.push(port),
                    _ => ports.extend(value.parse::<u16>()),
                },
                _ => {}
            }
        }
    }
    ports
}

/// The ports in `sshd_config`. `Port` applies to each `ListenAddress` that has none of its own.
fn configured(root: &Path) -> BTreeSet<u16> {
    let settings = settings(root, &root.join("etc/ssh/sshd_config"), 0);
    let values = |key| settings.iter().filter(move |setting| setting.0 == key).map(|s| &*s.1);
    let mut general: BTreeSet<u16> = values("port").filter_map(|port| port.parse().ok()).collect();
    if values("listenaddress").next().is_none() {
        return general;
    }
    if general.is_empty() {
        general.insert(22);
    }
    let reachable =
        values("listenaddress").map(split_listener).filter(|(host, _)| !is_loopback(host));
    reachable.flat_map(|(_, own)| own.map_or(general.clone(), |port| [port].into())).collect()
}

/// The lower-case keywords of a file, each with its first argument, and with includes followed.
fn settings(root: &Path, file: &Path, depth: usize) -> Vec<(String, String)> {
    let mut found = Vec::new();
    for line in text(file).lines() {
        let mut words = line.split([' ', '\t', '=', '"']).filter(|word| !word.is_empty());
        match words.next().map(str::to_ascii_lowercase) {
            Some(key) if key == "include" && depth < 4 => {
                for included in words.flat_map(|pattern| included(root, pattern)) {
                    found.extend(settings(root, &included, depth + 1));
                }
            }
            key => found.extend(key.zip(words.next().map(str::to_owned))),
        }
    }
    found
}

fn included(root: &Path, pattern: &str) -> Vec<PathBuf> {
    let pattern = Path::new("/etc/ssh").join(pattern);
    pattern.iter().skip(1).fold(vec![root.to_owned()], |folders, part| {
        let glob = WildMatch::new(&part.to_string_lossy());
        let fits =
            |path: &PathBuf| path.file_name().is_some_and(|n| glob.matches(&n.to_string_lossy()));
        folders.iter().flat_map(|folder| children(folder)).filter(fits).collect()
    })
}

/// Splits `host`, `host:port`, `[host]:port` or a bare IPv6 address.
fn split_listener(listener: &str) -> (&str, Option<u16>) {
    let (host, port) = match listener.rsplit_once(':') {
        Some((host, port)) if host.ends_with(']') || !host.contains(':') => {
            (host, port.parse().ok())
        }
        _ => (listener, None),
    };
    (host.trim_matches(['[', ']']), port)
}

fn is_loopback(host: &str) -> bool {
    host == "localhost" || host.parse::<IpAddr>().is_ok_and(|address| address.is_loopback())
}

/// A file that cannot be read counts as empty, so that the next source of ports is tried.
fn text(file: &Path) -> String {
    String::from_utf8_lossy(&fs::read(file).unwrap_or_default()).into_owned()
}

fn children(folder: &Path) -> Vec<PathBuf> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path()).collect()
}
