//! `import` and `adopt`, which print a source file and change nothing.

use std::io::Read;
use std::path::{Path, PathBuf};

use clap::Args;

use super::output::{Exit, Failure, Output};
use crate::agent::{Setup, origin};
use crate::import::adopt::{Adoption, Host};
use crate::import::{self, Import};
use crate::input::{File, Problem};
use crate::kernel::Kernel;
use crate::plan::{Desired, Observation};
use crate::store::Store;

const LARGEST_FILE: u64 = 256 << 20;

#[derive(Args)]
#[command(after_help = "\
Examples:
  fwagent import > host.yaml
  fwagent import /etc/iptables/rules.v4 /etc/iptables/rules.v6 > host.yaml
  nft -j list ruleset | fwagent import -

Whatever differs or cannot be expressed is listed, and the exit code is then 3.")]
pub struct ImportArgs {
    /// Output of iptables-save, ip6tables-save or `nft -j list ruleset`; with none, the live host
    #[arg(value_name = "FILE")]
    pub files: Vec<PathBuf>,
}

pub fn import(args: &ImportArgs) -> Result<Output, Failure> {
    let files: Vec<_> = args.files.iter().map(|path| read(path)).collect::<Result<_, _>>()?;
    let firewall = if files.is_empty() { import::live::read()? } else { import::read(&files)? };
    let import = Import::new(&firewall)?;
    let exit = if import.differences.is_empty() { Exit::Done } else { Exit::PersonNeeded };
    Ok(Output { warnings: import.remarks(), exit, ..Output::new(import.source.clone(), &import) })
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

/// `-` is the standard input.
fn read(path: &Path) -> Result<File, Problem> {
    let is_stdin = path == Path::new("-");
    let name = if is_stdin { "stdin".into() } else { path.to_string_lossy() };
    let mut bytes = Vec::new();
    let problem = |message| Problem::in_file(&name, message);
    let mut fill = |input: &mut dyn Read| input.take(LARGEST_FILE + 1).read_to_end(&mut bytes);
    let length = match is_stdin {
        true => {
            crate::progress::hide();
            fill(&mut std::io::stdin())
        }
        false => std::fs::File::open(path).and_then(|mut file| fill(&mut file)),
    };
    let length = length.map_err(|error| problem(format!("cannot read the file: {error}")))?;
    if length as u64 > LARGEST_FILE {
        return Err(problem(format!("the file is larger than {} MiB", LARGEST_FILE >> 20)));
    }
    File::decode(&name, bytes)
}
