//! Root works in the service's clone as the service's user, never as itself.
//!
//! So whatever root fetches stays usable by the service, and neither a setting nor a link that the
//! service put in the clone gets root's powers.

use std::env;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use nix::unistd::{Gid, Uid, User, geteuid, setfsgid, setfsuid};

#[derive(Clone, Copy)]
pub struct Account {
    uid: Uid,
    gid: Gid,
}

/// Until this is dropped, the thread opens and creates files as an [`Account`].
pub struct Acting {
    before: Account,
}

impl Account {
    /// The owner of `folder`, if we are root and that is someone else.
    pub fn owning(folder: &Path) -> Option<Self> {
        let found =
            folder.metadata().ok().filter(|found| geteuid().is_root() && found.uid() != 0)?;
        Some(Self { uid: found.uid().into(), gid: found.gid().into() })
    }

    pub fn act(self) -> Acting {
        Acting { before: self.take_over_files() }
    }

    /// Makes `command` run as this user, with none of root's groups, agents or secrets.
    pub fn adopt(self, command: &mut Command) {
        let describes_the_host = |name: &str| {
            name == "PATH"
                || name.starts_with("SSL_CERT_")
                || name.to_lowercase().ends_with("_proxy")
        };
        let kept = env::vars_os().filter(|(name, _)| describes_the_host(&name.to_string_lossy()));
        let home = self.user().map(|user| ("HOME", user.dir));
        command.env_clear().envs(kept).envs(home).current_dir("/");
        command.uid(self.uid.as_raw()).gid(self.gid.as_raw());
    }

    pub fn name(self) -> String {
        self.user().map_or_else(|| self.uid.to_string(), |user| user.name)
    }

    fn user(self) -> Option<User> {
        User::from_uid(self.uid).ok().flatten()
    }

    /// Gives the account that the thread had before.
    fn take_over_files(self) -> Self {
        Self { gid: setfsgid(self.gid), uid: setfsuid(self.uid) }
    }
}

impl Drop for Acting {
    fn drop(&mut self) {
        self.before.take_over_files();
    }
}

/// Git distrusts every other user's repository, but root's can do a user no new harm.
pub fn belongs_to_root(path: &Path) -> bool {
    path.metadata().is_ok_and(|found| found.uid() == 0)
}
