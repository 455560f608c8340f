//! `import` and `adopt`, which print a source file and change nothing.

use std::io::{stderr, stdout};
use std::path::PathBuf;

use clap::Args;
use nix::sys::stat::fstat;

use super::output::{Exit, Failure, Output};
use crate::agent::{Setup, origin};
use crate::import::adopt::{Adoption, Host};
use crate::import::{self, Import, Manager};

use crate::kernel::Kernel;
use crate::plan::{Desired, Observation};
use crate::store::Store;

#[derive(Args)]
#[command(after_help = "\
Examples:
  fwagent import > host.yaml
  fwagent import /etc/iptables/rules.v4 /etc/iptables/rules.v6 > host.yaml
  fwagent import /etc/nftables.conf > host.yaml
  fwagent import /etc/ufw > host.yaml
  fwagent import --without docker,fail2ban > host.yaml
  nft -j list ruleset | fwagent import -

Whatever differs or cannot be expressed is listed, and the exit code is then 3.")]
pub struct ImportArgs {
    /// Output of iptables-save or `nft -j list ruleset`, an nft script, or ufw's folder; with none, the live host
    #[arg(value_name = "FILE")]
    pub files: Vec<PathBuf>,
    /// Leave out the rules that these programs manage
    #[arg(long, value_name = "PROGRAM", value_delimiter = ',')]
    pub without: Vec<Manager>,
}

pub fn import(args: &ImportArgs) -> Result<Output, Failure> {
    let files = import::files::gather(&args.files)?;
    let firewall = if files.is_empty() { import::live::read()? } else { import::read(&files)? };
    let import = Import::new(firewall, &args.without)?;
    let exit = if import.differences.is_empty() { Exit::Done } else { Exit::PersonNeeded };
    let warnings = if is_one_stream() { Vec::new() } else { import.remarks() };
    Ok(Output { warnings, exit, ..Output::new(import.source.clone(), &import) })
}

/// Whether both streams go to one place, as on a terminal. The file's header then says it all.
fn is_one_stream() -> bool {
    let [out, err] =
        [fstat(stdout()), fstat(stderr())].map(|it| it.map(|file| (file.st_dev, file.st_ino)));
    out.is_ok() && out == err
}

pub fn adopt(setup: &Setup) -> Result<Output, Failure> {
    let config = setup.load()?;
    let store = Store::new(&config.paths);
    let mut kernel = Kernel::open()?;
    let source = origin(&config).load_or_fetch()?.source;
    let policy = source.policy_for(&config.labels)?;

    let (seen, live) = {
        let _lock = store.lock(None)?;
        (store.seen()?, kernel.read(None)?.ruleset)
    };
    let live =
        Observation::new(live, seen.as_ref(), &Desired::new(Some(&policy), &config.pins).ruleset)
            .base;
    let (pins, labels, now) = (&config.pins, &config.labels, jiff::Timestamp::now());
    let live = live.without_ended(now).unresolved();
    let adoption =
        Adoption::new(&Host { live: &live, source: &source, policy: &policy, pins, labels, now })?;

    let mut warnings = Vec::from_iter(adoption.left.iter().map(ToString::to_string));
    let exit = if warnings.is_empty() { Exit::Done } else { Exit::PersonNeeded };
    if adoption.adopted.is_empty() {
        warnings.push("there is no hand-added rule to adopt".into());
    } else if !config.additions {
        warnings
            .push("with `auto_apply.additions: false`, these rules will wait for approval".into());
    }
    Ok(Output { warnings, exit, ..Output::new(adoption.source.clone(), &adoption) })
}
