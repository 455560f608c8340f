//! Checks who has signed the approval files of the source.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::io::Write;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use jiff::Timestamp;

use crate::config::Signers;
use crate::plan::{Approval, ApprovalFile, Signature, SignedFile, Wanted, Warrant};
use crate::policy::hosts::fits;
use crate::process;
use crate::store::approvals;
use crate::text::{count, printable};

/// Keeps a signature that was made for anything else, such as a commit, from counting here.
const NAMESPACE: &str = "fwagent-approval";
const TIMEOUT: Duration = Duration::from_secs(10);
/// Each takes two runs of `ssh-keygen`, in every pass.
const MOST_CHECKED: usize = 200;

/// Who has made a signature, as far as the list of signers tells.
struct Person {
    shown: String,
    /// In lower case. One who has several names or keys is still one.
    names: BTreeSet<String>,
    key: String,
}

pub fn verified(wanted: &Wanted, signers: &Signers, now: Timestamp) -> Vec<ApprovalFile> {
    let mut room = MOST_CHECKED;
    let mut verify = |SignedFile { path, content }: &SignedFile| {
        let (bytes, signatures) = content.as_ref().map_err(String::clone)?;
        let approval = parse(path, bytes)?;
        // Old files pile up in git, and these can approve nothing whoever has signed them.
        if !approval.is_for(&wanted.labels) || approval.expires.is_some_and(|end| end <= now) {
            return Ok((approval, Warrant::Lacking("its signatures were not checked".into())));
        }
        let full = || format!("more than {MOST_CHECKED} signatures are in force for this host");
        room = room.checked_sub(signatures.len()).ok_or_else(full)?;
        Ok((approval, warrant(bytes, signatures, signers)?))
    };
    let files = wanted.signed.iter().map(|file| {
        let path = approvals::label(Path::new(&file.path));
        match verify(file) {
            Ok((approval, warrant)) => ApprovalFile { path, content: Ok(approval), warrant },
            Err(reason) => ApprovalFile::local(path, Err(reason)),
        }
    });
    files.collect()
}

/// An approval file as the source may hold it.
pub fn parse(path: &str, bytes: &[u8]) -> Result<Approval, String> {
    let approval = approvals::parse(path, bytes).map_err(|problem| problem.to_string())?;
    match approval.expires {
        Some(_) => Ok(approval),
        None => Err("a signed approval must have `expires`, since git keeps it for ever".into()),
    }
}

/// A signature that does not hold is an error only if those that do are too few.
fn warrant(bytes: &[u8], signatures: &[Signature], signers: &Signers) -> Result<Warrant, String> {
    let aliases = aliases(&approvals::read_signers(&signers.file)?);
    let (mut people, mut fault) = (Vec::<Person>::new(), None);
    for (name, signature) in signatures {
        match signer(bytes, signature, &signers.file) {
            Ok(mut person) => {
                while let Some(more) = aliases
                    .iter()
                    .find(|it| meet(it, &person.names) && !it.is_subset(&person.names))
                {
                    person.names.extend(more.iter().cloned());
                }
                let is_same = |it: &Person| meet(&it.names, &person.names) || it.key == person.key;
                people.extend((!people.iter().any(is_same)).then_some(person));
            }
            Err(why) => fault = fault.or(Some(format!("{} {why}", printable(name, 200)))),
        }
    }
    let names = Vec::from_iter(people.into_iter().map(|person| person.shown));
    if names.len() >= signers.needed {
        return Ok(Warrant::Signed(names));
    }
    let so_far = if names.is_empty() { "nobody".into() } else { names.join(" and ") };
    let needed =
        count(signers.needed, if signers.needed > 1 { "different signer" } else { "signer" });
    fault.map_or(Ok(Warrant::Lacking(format!("it needs {needed}, and is signed by {so_far}"))), Err)
}

fn signer(bytes: &[u8], signature: &[u8], list: &Path) -> Result<Person, String> {
    let unchecked = |error: std::io::Error| format!("cannot be checked with ssh-keygen: {error}");
    let mut file = tempfile::NamedTempFile::new().map_err(unchecked)?;
    file.write_all(signature).map_err(unchecked)?;
    let ask = |arguments: &[&str], input| {
        let mut command = Command::new("ssh-keygen");
        command.arg("-Y").args(arguments);
        command.args([OsStr::new("-f"), list.as_ref(), OsStr::new("-s"), file.path().as_ref()]);
        let output = process::run(&mut command, Some(input), TIMEOUT).map_err(unchecked)?;
        let answer = String::from_utf8_lossy(&output.stdout).into_owned();
        Ok::<_, String>(output.status.success().then_some(answer))
    };
    let stranger = || format!("is not a signature by a key in {}", list.display());
    let names = ask(&["find-principals"], &[])?.ok_or_else(stranger)?;
    let first = names.lines().next().ok_or_else(stranger)?;
    let good = ask(&["verify", "-n", NAMESPACE, "-I", first], bytes)?.ok_or_else(|| {
        format!(
            "does not fit the file: that has been edited, or was not signed with `-n {NAMESPACE}`"
        )
    })?;
    // The answer ends with the key's fingerprint.
    let key = good.split_whitespace().next_back().unwrap_or_default().into();
    Ok(Person {
        shown: printable(first, 200),
        names: names.lines().map(str::to_lowercase).collect(),
        key,
    })
}

/// For each key of `list`, all its names. `ssh-keygen` gives only those of the first line.
fn aliases(list: &str) -> Vec<BTreeSet<String>> {
    let mut names = BTreeMap::<&str, BTreeSet<String>>::new();
    // The people behind a certificate authority are told apart by their certificates.
    let plain = list
        .lines()
        .filter(|it| !it.trim_start().starts_with('#') && !it.contains("cert-authority"));
    for mut words in plain.map(str::split_whitespace) {
        let own =
            words.next().unwrap_or_default().trim_matches('"').split(',').map(str::to_lowercase);
        words
            .find(|word| word.starts_with("AAAA"))
            .into_iter()
            .for_each(|key| names.entry(key).or_default().extend(own.clone()));
    }
    names.into_values().collect()
}

/// Whether two lists have a name in common. A name may be a pattern.
fn meet(these: &BTreeSet<String>, those: &BTreeSet<String>) -> bool {
    these.iter().any(|one| those.iter().any(|other| fits(one, other) || fits(other, one)))
}
