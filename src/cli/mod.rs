//! Arguments and output.

mod approve;
mod args;
mod diff;
mod evidence;
mod generate;
mod host;
mod import;
mod init;
mod logging;
mod offline;
mod output;
mod packet;
mod records;
mod show;

use std::process::ExitCode;

use clap::Parser;

use crate::agent::Setup;
use crate::daemon;
use crate::plan::Request;
use crate::policy::Action;
use crate::progress;
use args::{Cli, Command};
use output::{Failure, Output};

/// Runs the command that the process's arguments name.
pub fn main() -> ExitCode {
    let Cli { command, config, state_dir, json } = Cli::parse();
    match command {
        Command::Run => logging::for_daemon(),
        _ => {
            logging::for_command();
            progress::show();
        }
    }
    let output = run(command, Setup { config, state_dir }).unwrap_or_else(Output::failure);
    progress::hide();
    output.print(json)
}

fn run(command: Command, setup: Setup) -> Result<Output, Failure> {
    let on_host = |request| Ok(host::run(&setup, request));
    match command {
        Command::Init(args) => init::run(&setup, args),
        Command::Check { dir } => offline::check(&setup, &dir),
        Command::Plan => on_host(Request::Plan),
        Command::Sync { provision, require_commit } => {
            on_host(Request::Sync { provision, require_commit })
        }
        Command::Run => Ok(daemon::run(setup).map(|()| Output::new(String::new(), &()))?),
        Command::Status => on_host(Request::Status),
        Command::Approve(args) => approve::run(&setup, args),
        Command::Confirm => on_host(Request::Confirm),
        Command::Rollback { to, exact, dry_run } => {
            on_host(Request::Rollback { to, exact, dry_run })
        }
        Command::Hold { reason } => on_host(Request::Hold { reason }),
        Command::Resume { dry_run } => on_host(Request::Resume { dry_run }),
        Command::Allow(args) => Ok(packet::add_by_hand(&setup, Action::Allow, args)),
        Command::Block(args) => Ok(packet::add_by_hand(&setup, Action::Deny, args)),
        Command::Revoke { items, reason } => on_host(Request::Revoke { items, reason }),
        Command::Explain(flags) => packet::explain(&setup, flags),
        Command::Diff(args) => diff::run(&setup, args),
        Command::Generate { dir } => generate::run(&dir),
        Command::Snapshots => records::snapshots(&setup),
        Command::Log { last } => records::log(&setup, last),
        Command::Restore => on_host(Request::Restore),
        Command::Disable => on_host(Request::Disable),
        Command::Adopt => import::adopt(&setup),
        Command::Import(args) => import::import(&args),
        Command::Render { dir, labels } => offline::render(&setup, dir.as_deref(), labels),
    }
}
