//! Checks that an allowed key has signed the commit, or the tag that is followed.

use std::fs::File;
use std::path::Path;

use super::SourceError;
use super::git::{Git, setting, words};
use super::reference::{Reference, Tip};

/// Passes only an SSH signature by a key in `signers`.
pub fn verify(
    git: &Git,
    reference: &Reference,
    tip: &Tip,
    signers: &Path,
) -> Result<(), SourceError> {
    File::open(signers).map_err(SourceError::io("read `allowed_signers` at", signers))?;
    let check = Check { git, signers };
    let Some(mut words) = check.objection("verify-commit", &tip.commit)? else { return Ok(()) };
    if let (Some(name), Some(tag)) = (reference.tag_name(), &tip.tag) {
        let Some(more) = check.objection_to_tag(name, tag, &tip.commit)? else { return Ok(()) };
        words += &format!("\n  nor is its tag `{name}`: {more}");
    }
    Err(SourceError::Unsigned { commit: tip.commit.clone(), signers: signers.into(), words })
}

struct Check<'a> {
    git: &'a Git,
    signers: &'a Path,
}

impl Check<'_> {
    /// What is wrong with the signature of `object`, if anything.
    fn objection(&self, verb: &str, object: &str) -> Result<Option<String>, SourceError> {
        let mut command = self.git.command(setting("gpg.ssh.allowedSignersFile", self.signers));
        // Otherwise any key in root's GnuPG keyring would do as well.
        command.args(["-c", "gpg.openpgp.program=false", "-c", "gpg.x509.program=false"]);
        command.args(["-c", "gpg.ssh.program=ssh-keygen", "-c", "gpg.minTrustLevel=fully"]);
        command.args([verb, object]);
        let output = self.git.output("verify a signature", command, None)?;
        Ok(match (output.status.success(), output.stderr.is_empty()) {
            (true, _) => None,
            (false, true) => Some("it has no SSH signature".into()),
            (false, false) => Some(words(&output)),
        })
    }

    /// The name inside the tag must match: otherwise whoever can push could serve a tag that was
    /// signed for `staging` as `production`.
    fn objection_to_tag(
        &self,
        name: &str,
        tag: &str,
        commit: &str,
    ) -> Result<Option<String>, SourceError> {
        if let Some(objection) = self.objection("verify-tag", tag)? {
            return Ok(Some(objection));
        }
        let text =
            self.git.stdout("read a tag", self.git.command(["cat-file", "tag", tag]), None)?;
        let text = String::from_utf8_lossy(&text);
        let signed_as = text.lines().find_map(|line| line.strip_prefix("tag ")).unwrap_or_default();
        if signed_as != name {
            let signed_as = signed_as.escape_debug().to_string();
            return Ok(Some(format!("it was signed under the name `{signed_as:.100}`")));
        }
        // Both ids may come from a clone's seal, which nobody has signed.
        let leads_there = self.git.find(tag)?.is_some_and(|target| target == commit);
        Ok((!leads_there).then(|| "it names another commit".into()))
    }
}
