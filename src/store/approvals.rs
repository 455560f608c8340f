//! The folder of approval files. The agent reads them, and never edits or deletes one.
//! Only an `approve` that fails takes back the file that it has just written.

use std::fs::{self, DirBuilder, Metadata, OpenOptions};
use std::io::Read;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use nix::libc;

use super::{StoreError, files};
use crate::input::{self, File, Node, Problem};
use crate::plan::{Approval, ApprovalFile, Commits, Target};
use crate::render::yaml::{self, quoted};

const KEYS: &[&str] = &[
    "plan",
    "items",
    "hosts",
    "commits",
    "not_before",
    "max_removals",
    "approver",
    "reason",
    "expires",
    "nonce",
    "confirm_within",
    "cut_connections",
];

/// Every `*.yaml` and `*.yml` in `folder`, by name.
pub fn read_all(folder: &Path) -> Vec<ApprovalFile> {
    let entries = match fs::read_dir(folder) {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => return Vec::new(),
        Err(error) => {
            let content = Err(format!("cannot be read: {error}"));
            return vec![ApprovalFile::local(folder.display().to_string(), content)];
        }
        Ok(entries) => entries,
    };
    let is_approval = |path: &PathBuf| {
        let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
        !name.starts_with('.') && (name.ends_with(".yaml") || name.ends_with(".yml"))
    };
    let mut paths: Vec<_> =
        entries.flatten().map(|entry| entry.path()).filter(is_approval).collect();
    paths.sort();
    let folder_trust = fs::symlink_metadata(folder)
        .map_err(|error| error.to_string())
        .and_then(|found| trust("its folder", &found));
    let read = |path: PathBuf| {
        ApprovalFile::local(label(&path), folder_trust.clone().and_then(|()| read(&path)))
    };
    paths.into_iter().map(read).collect()
}

/// How reports and the log name an approval file.
pub fn label(path: &Path) -> String {
    path.display().to_string().escape_debug().to_string()
}

pub fn write(folder: &Path, approval: &Approval) -> Result<PathBuf, StoreError> {
    DirBuilder::new()
        .recursive(true)
        .mode(0o755)
        .create(folder)
        .map_err(StoreError::writing(folder))?;
    let path = folder.join(format!("approve-{:.12}.yaml", approval.content()));
    // The write can fail after the file has its name.
    let written = files::write_atomically(&path, 0o644, &[to_yaml(approval).as_bytes()]);
    written.inspect_err(|_| drop(withdraw(&path))).map(|()| path)
}

/// Removes a file that [`write`] made.
pub fn withdraw(path: &Path) -> Result<(), StoreError> {
    files::remove_if_there(path)
}

pub fn to_yaml(approval: &Approval) -> String {
    let lines = [
        Some(match &approval.target {
            Target::Plan(id) => format!("plan: \"{id}\""),
            Target::Items(ids) => {
                ids.iter().fold("items:".into(), |list, id| format!("{list}\n  - \"{id}\""))
            }
        }),
        (!approval.hosts.is_empty()).then(|| {
            let lines = approval.hosts.iter().map(|it| format!("\n  - {}", yaml::selector(it)));
            format!("hosts:{}", String::from_iter(lines))
        }),
        (approval.commits.as_ref())
            .map(|it| format!("commits:\n  from: \"{}\"\n  to: \"{}\"", it.from, it.to)),
        approval.max_removals.map(|most| format!("max_removals: {most}")),
        approval.approver.as_ref().map(|approver| format!("approver: {}", quoted(approver))),
        approval.reason.as_ref().map(|reason| format!("reason: {}", quoted(reason))),
        approval
            .confirm_within
            .map(|within| format!("confirm_within: {}", humantime::format_duration(within))),
        approval.cut_connections.then(|| "cut_connections: true".into()),
        approval.not_before.map(|start| format!("not_before: {start:.0}")),
        approval.expires.map(|expires| format!("expires: {expires:.0}")),
        approval.nonce.as_ref().map(|nonce| format!("nonce: {}", quoted(nonce))),
    ];
    lines.into_iter().flatten().map(|line| line + "\n").collect()
}

fn read(path: &Path) -> Result<Approval, String> {
    // Checked on the open file, so that it cannot be swapped in between. A pipe must not block.
    let file =
        OpenOptions::new().read(true).custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK).open(path);
    let file = file.map_err(|error| match error.raw_os_error() {
        Some(libc::ELOOP) => "it is a symlink".into(),
        _ => format!("it cannot be read: {error}"),
    })?;
    let found = file.metadata().map_err(|error| error.to_string())?;
    if !found.is_file() {
        return Err("it is not a regular file".into());
    }
    trust("it", &found)?;
    let mut bytes = Vec::new();
    file.take(ApprovalFile::LARGEST + 1)
        .read_to_end(&mut bytes)
        .map_err(|error| format!("it cannot be read: {error}"))?;
    if bytes.len() as u64 > ApprovalFile::LARGEST {
        return Err("it is larger than 1 MiB".into());
    }
    parse(&path.display().to_string(), &bytes).map_err(|problem| problem.to_string())
}

/// Whoever can edit the list of signers can approve, so it must be as safe as the folder.
pub fn read_signers(list: &Path) -> Result<String, String> {
    let what = format!("the list of signers, {},", list.display());
    let unreadable = |error| format!("{what} cannot be read: {error}");
    trust(&what, &fs::metadata(list).map_err(unreadable)?)?;
    Ok(String::from_utf8_lossy(&fs::read(list).map_err(unreadable)?).into_owned())
}

fn trust(what: &str, found: &Metadata) -> Result<(), String> {
    // In a user namespace, the user who made it is root.
    if found.is_symlink() {
        Err(format!("{what} is a symlink"))
    } else if found.uid() != 0 {
        Err(format!("{what} belongs to user {}, not to root", found.uid()))
    } else if found.mode() & 0o022 != 0 {
        Err(format!("{what} is writable by others than root (mode {:o})", found.mode() & 0o777))
    } else {
        Ok(())
    }
}

pub fn parse(name: &str, bytes: &[u8]) -> Result<Approval, Problem> {
    let file = File::decode(name, bytes)?;
    let root = file.document()?;
    let fields = root.fields(KEYS)?;
    let plan = fields.optional("plan", Node::parse)?;
    let items = fields.optional("items", |items| items.each(Node::parse))?;
    let target = match (plan, items) {
        (Some(plan), None) => Target::Plan(plan),
        (None, Some(items)) => Target::Items(items.into_iter().collect()),
        _ => {
            return Err(fields
                .problem("an approval names either a `plan` or some `items`")
                .hint("`fwagent status` shows the ids"));
        }
    };
    let (not_before, expires) =
        (fields.optional("not_before", Node::time)?, fields.optional("expires", Node::time)?);
    if not_before.zip(expires).is_some_and(|(start, end)| start >= end) {
        return Err(fields.problem_at("not_before", "`not_before` must come before `expires`"));
    }
    Ok(Approval {
        target,
        hosts: fields.optional("hosts", |hosts| hosts.each(input::selector))?.unwrap_or_default(),
        commits: fields.optional("commits", commits)?,
        not_before,
        expires,
        max_removals: fields.optional("max_removals", Node::number)?,
        approver: fields.optional("approver", Node::string)?,
        reason: fields.optional("reason", Node::string)?,
        nonce: fields.optional("nonce", Node::string)?,
        confirm_within: fields.optional("confirm_within", Node::duration)?,
        cut_connections: fields.optional("cut_connections", Node::boolean)?.unwrap_or(false),
    })
}

fn commits(node: &Node) -> Result<Commits, Problem> {
    let id = |node: &Node| match node.text()? {
        id if (7..=64).contains(&id.len()) && id.bytes().all(|it| it.is_ascii_hexdigit()) => {
            Ok(id.to_ascii_lowercase())
        }
        other => Err(node
            .problem(format!("`{other}` is not the id of a commit"))
            .hint("a branch or a tag can move; `git rev-parse` gives the id")),
    };
    let fields = node.fields(&["from", "to"])?;
    Ok(Commits { from: fields.required("from", id)?, to: fields.required("to", id)? })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_written_reads_back_whatever_the_text() {
        let approval = Approval {
            max_removals: Some(12),
            approver: Some("no".into()),
            reason: Some("a: \"b\"\nplan: 0000000000000000 # \u{85}\u{7f}é".into()),
            expires: "2027-01-31T00:00:00Z".parse().ok(),
            not_before: "2027-01-30T22:00:00Z".parse().ok(),
            commits: Some(Commits { from: "1234567".into(), to: "12e4567".into() }),
            hosts: parse("", br#"{ plan: 3fa9c1d2e4b5a6c7, hosts: [{ "a: b": ["*-eu", no, { not: "1" }] }, { c: { not: [d, e] } }] }"#).unwrap().hosts,
            nonce: Some("010".into()),
            confirm_within: Some(std::time::Duration::from_secs(90)),
            ..Approval::of(Target::Items(["12345678e9012345".parse().unwrap()].into()))
        };
        assert_eq!(parse("a.yaml", to_yaml(&approval).as_bytes()).unwrap(), approval);
    }

    #[test]
    fn a_label_reads_back_however_long_its_name_is_once_written() {
        // A tab is written as six characters.
        let names = (1015..1030).map(|length| "a".repeat(length));
        for name in names.chain([format!("a{}b", "\t".repeat(200)), "é".repeat(600)]) {
            let text = format!("plan: 3fa9c1d2e4b5a6c7\nhosts: {{ ? '{name}' : web, env: prod }}");
            let approval = parse("a.yaml", text.as_bytes()).unwrap();
            assert_eq!(parse("a.yaml", to_yaml(&approval).as_bytes()).unwrap(), approval);
        }
    }

    #[test]
    fn the_way_a_file_is_saved_does_not_change_its_content() {
        let clean = parse("a.yaml", b"plan: 3fa9c1d2e4b5a6c7\nmax_removals: 7\n").unwrap();
        let messy = parse(
            "a.yaml",
            b"\xef\xbb\xbf# managed\r\nMAX_REMOVALS: '7'\r\nplan: \" 3FA9C1D2E4B5A6C7\"  \r\n",
        )
        .unwrap();
        assert_eq!(clean.content(), messy.content());
    }

    #[test]
    fn an_approval_that_leaves_doubt_about_what_it_covers_is_refused() {
        for text in [
            "reason: x",
            "plan: 3fa9c1d2e4b5a6c7\nitems: [3fa9c1d2e4b5a6c7]",
            "items: []",
            "plan: 3fa9",
            "plan: 3fa9c1d2e4b5a6c7\nhosts: []",
            "plan: 3fa9c1d2e4b5a6c7\ncommits: { from: main, to: 1234567 }",
            "plan: 3fa9c1d2e4b5a6c7\nnot_before: 2027-01-02T00:00:00Z\nexpires: 2027-01-01T00:00:00Z",
        ] {
            assert!(parse("a.yaml", text.as_bytes()).is_err(), "{text}");
        }
    }
}
