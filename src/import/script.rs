//! Lets `nft` load a script in a network namespace of its own, and list the result.

use std::collections::BTreeSet;
use std::io::ErrorKind;
use std::path::Path;
use std::process::{Command, Output};
use std::time::Duration;

use crate::input::{File, Problem};
use crate::process;

const TIMEOUT: Duration = Duration::from_secs(120);
/// `nft` stops at its tenth error, so a script with many interfaces takes several rounds.
const MOST_ROUNDS: usize = 100;

/// `iif` and `oif` need their interfaces to exist. The arguments are a folder for includes, and those.
const LOAD: &str = r#"PATH=$PATH:/usr/sbin:/sbin
folder=$1; shift
for name; do ip link add name "$name" type dummy || ip link add name "$name" type bridge || ip link add name "$name" type veth; done 2>/dev/null
nft --includepath "$folder" --file - >/dev/null && nft --json list ruleset"#;

/// Whether `file` is in `nft`'s own language, as `/etc/nftables.conf` is.
pub fn is_script(file: &File) -> bool {
    const COMMANDS: [&str; 8] =
        ["table", "flush", "add", "create", "include", "define", "delete", "destroy"];
    let mut lines =
        file.text().lines().map(str::trim).filter(|it| !it.is_empty() && !it.starts_with('#'));
    lines
        .next()
        .and_then(|line| line.split_whitespace().next())
        .is_some_and(|it| COMMANDS.contains(&it))
}

/// What `nft -j list ruleset` prints once `file` is loaded. It keeps the script's name.
pub fn listing(file: &File, folder: &Path) -> Result<File, Problem> {
    let mut interfaces = BTreeSet::new();
    let mut errors = String::new();
    for _ in 0..MOST_ROUNDS {
        let output = load(file, folder, &interfaces)?;
        if output.status.success() {
            return Ok(File::new(file.name(), &String::from_utf8_lossy(&output.stdout)));
        }
        errors = String::from_utf8_lossy(&output.stderr).into();
        let known = interfaces.len();
        let own = super::live::interfaces()
            .into_iter()
            .map(|(_, name)| String::from_utf8_lossy(&name).into());
        interfaces.extend(missing_interfaces(&errors).into_iter().chain(own));
        if interfaces.len() == known {
            break;
        }
    }
    Err(problem(file, &errors))
}

/// Without the right to make a network namespace, a user namespace gives it.
fn load(file: &File, folder: &Path, interfaces: &BTreeSet<String>) -> Result<Output, Problem> {
    let unshare = |flags: &[&str]| {
        let mut command = Command::new("unshare");
        command.args(flags).args(["--", "sh", "-c", LOAD, "sh"]).arg(folder).args(interfaces);
        process::run(command.env("LC_ALL", "C"), Some(file.text().as_bytes()), TIMEOUT).map_err(
            |error| {
                let why = match error.kind() {
                    ErrorKind::NotFound => "`unshare`, of util-linux, is missing".into(),
                    _ => error.to_string(),
                };
                unloaded(file, &why)
            },
        )
    };
    match unshare(&["--net"])? {
        refused if refused.stderr.starts_with(b"unshare:") => {
            unshare(&["--user", "--map-root-user", "--net"])
        }
        output => Ok(output),
    }
}

/// An error is three lines: the message, the script's line, and marks below what is meant.
fn missing_interfaces(errors: &str) -> Vec<String> {
    let lines = Vec::from_iter(errors.lines());
    let named = lines
        .windows(3)
        .filter(|it| it[0].ends_with("Interface does not exist"))
        .filter_map(|it| {
            let name = it[1].get(it[2].find('^')?..=it[2].rfind('^')?)?;
            Some(name.trim_matches('"').to_owned())
        });
    named.collect()
}

fn problem(file: &File, errors: &str) -> Problem {
    let located = errors.lines().find_map(|line| {
        let (place, message) = line.split_once(": Error: ")?;
        let mut parts = place.rsplitn(3, ':').skip(1);
        let (line, name) = (parts.next()?.parse().ok()?, parts.next()?);
        let message = format!("`nft` refuses this: {message}");
        Some(match name {
            "/dev/stdin" | "-" => file.locate(line, Problem::new(message)),
            included => Problem { line, ..Problem::in_file(included, message) },
        })
    });
    located.unwrap_or_else(|| unloaded(file, errors.lines().next().unwrap_or("`nft` has failed")))
}

fn unloaded(file: &File, why: &str) -> Problem {
    Problem::in_file(file.name(), format!("cannot load this nft script in a private namespace: {why}"))
        .hint("it takes `nft`, and root or user namespaces; or else run `nft -f` on a spare host, and give its `nft -j list ruleset`")
}
