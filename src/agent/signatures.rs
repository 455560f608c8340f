//! Checks who has signed the approval files of the source.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::io::Write;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use jiff::Timestamp;

use crate::config::Signers;
use crate::plan::{Approval, ApprovalFile, Signature, SignedFile, Wanted, Warrant};
use crate::process;
use crate::store::approvals;
use crate::text::{count, printable};

/// Keeps a signature that was made for anything else, such as a commit, from counting here.
const NAMESPACE: &str = "fwagent-approval";
const TIMEOUT: Duration = Duration::from_secs(10);
/// Each takes two runs of `ssh-keygen`, in every pass.
const MOST_CHECKED: usize = 200;

/// One person, as far as the list of signers tells: one who has several keys or names is still one.
#[derive(Default)]
struct Person {
    names: BTreeSet<String>,
    keys: BTreeSet<String>,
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
    approvals::trust_list(&signers.file)?;
    let (mut people, mut fault) = (Vec::<Person>::new(), None);
    for (name, signature) in signatures {
        match signer(bytes, signature, &signers.file) {
            Ok(mut person) => {
                let is_same = |other: &mut Person| {
                    !other.names.is_disjoint(&person.names) || !other.keys.is_disjoint(&person.keys)
                };
                for same in Vec::from_iter(people.extract_if(.., is_same)) {
                    person.names.extend(same.names);
                    person.keys.extend(same.keys);
                }
                people.push(person);
            }
            Err(why) => fault = fault.or(Some(format!("{} {why}", printable(name, 200)))),
        }
    }
    let names = Vec::from_iter(people.iter().filter_map(|person| person.names.first().cloned()));
    if names.len() >= signers.needed {
        return Ok(Warrant::Signed(names));
    }
    let so_far = if names.is_empty() { "nobody".into() } else { names.join(" and ") };
    let needed = count(signers.needed, "different signer");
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
    let keys = good.split_whitespace().next_back().map(String::from).into_iter().collect();
    Ok(Person { names: names.lines().map(|name| printable(name, 200)).collect(), keys })
}
