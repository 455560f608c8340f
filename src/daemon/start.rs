//! What must be in place before the daemon's loop begins.

use std::fs::File;
use std::os::unix::fs::MetadataExt;

use nix::unistd::geteuid;

use crate::agent::AgentError;
use crate::config::Config;
use crate::kernel::{Kernel, KernelError};
use crate::ruleset::{Ruleset, Table, Transaction};
use crate::store::create_private_dir;

/// Held for as long as the daemon runs.
pub fn claim_host(config: &Config) -> Result<File, AgentError> {
    create_private_dir(&config.paths.state)?;
    // The daemon gives up root's right to use other users' files.
    if std::fs::metadata(&config.paths.state).is_ok_and(|folder| folder.uid() != geteuid().as_raw())
    {
        let folder = config.paths.state.display();
        return Err(AgentError::Refused(format!(
            "{folder} belongs to another user; run the daemon as that user, with `systemctl start fwagent`"
        )));
    }
    create_private_dir(&config.paths.run)?;
    let run = config.paths.run.display();
    let options = File::options().create(true).append(true).clone();
    let lock = options
        .open(config.paths.run.join("daemon.lock"))
        .map_err(|error| AgentError::Refused(format!("cannot write in {run}: {error}")))?;
    lock.try_lock().map_err(|_| {
        AgentError::Refused(format!("another fwagent daemon is already running with {run}"))
    })?;
    Ok(lock)
}

/// Asks the kernel whether it could lock a table, without making one.
pub fn check_lock(kernel: &mut Kernel, config: &Config) -> Result<(), AgentError> {
    let locked = Ruleset {
        tables: vec![Table { flags: Table::LOCKED, ..Table::new("fwagent_lock_check") }],
    };
    match config.lock.then(|| kernel.check(&Transaction::between(&Ruleset::default(), &locked))) {
        Some(Err(KernelError::Refused { .. })) => Err(AgentError::Refused(
            "`lock: true` needs Linux 6.9 or later: this kernel has no `persist` tables, and would delete the rules \
             whenever the daemon stopped. Set `lock: false`"
                .into(),
        )),
        other => Ok(other.transpose().map(drop)?),
    }
}
