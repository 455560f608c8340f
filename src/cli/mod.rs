//! Arguments and output.

mod approve;
mod args;
mod check;
mod diff;
mod effect;
mod evidence;
mod explain;
mod flows;
mod full;
mod generate;
mod help;
mod host;
mod import;
mod init;
mod logging;
mod nagios;
mod offline;
mod output;
mod packet;
mod prefix;
mod reach;
mod records;
mod revoke;
mod rules;
mod show;
mod status;

#[cfg(test)]
mod schema_tests;

use std::process::ExitCode;

use crate::agent::Setup;
use crate::daemon;
use crate::plan::Request;
use crate::policy::Action;
use crate::progress;
use args::{Cli, Command};
use output::{Failure, Output};

/// Runs the command that the process's arguments name.
pub fn main() -> ExitCode {
    let arguments = Vec::from_iter(std::env::args_os());
    let Cli { command, config, state_dir, json, full } = match help::parse(&arguments) {
        Ok(cli) => cli,
        Err(error) => {
            return nagios::misused(&arguments, &error)
                .unwrap_or_else(|| error.exit())
                .print(false);
        }
    };
    match command {
        Command::Run => logging::for_daemon(),
        _ => {
            logging::for_command();
            progress::show();
        }
    }
    let setup = Setup { config, state_dir };
    let in_full = full::command_for(&command, &setup);
    let enabled = if full { full::enable(&command, &setup) } else { Ok(()) };
    let output = enabled.and_then(|()| run(command, setup, json)).unwrap_or_else(Output::failure);
    progress::hide();
    full::complete(output, json, &in_full).print(json)
}

fn run(command: Command, setup: Setup, as_json: bool) -> Result<Output, Failure> {
    let on_host = |request| Ok(host::run(&setup, request));
    match command {
        Command::Init(args) => init::run(&setup, args),
        Command::Check { dir } => check::run(&setup, &dir),
        Command::Plan => on_host(Request::Plan),
        Command::Sync { provision, require_commit } => {
            on_host(Request::Sync { provision, require_commit })
        }
        Command::Run => Ok(daemon::run(setup).map(|()| Output::new(String::new(), &()))?),
        Command::Status(args) => Ok(status::run(&setup, &args)),
        Command::Rules(args) => rules::run(&setup, args),
        Command::Flows(args) => flows::flows(&setup, args, as_json),
        Command::Learn(choice) => flows::learn(&setup, choice),
        Command::Approve(args) => approve::run(&setup, args),
        Command::Confirm => on_host(Request::Confirm),
        Command::Rollback { to, exact, dry_run } => {
            on_host(Request::Rollback { to, exact, dry_run })
        }
        Command::Hold { reason } => on_host(Request::Hold { reason }),
        Command::Resume { dry_run } => on_host(Request::Resume { dry_run }),
        Command::Allow(args) => Ok(packet::add_by_hand(&setup, Action::Allow, args)),
        Command::Block(args) => Ok(packet::add_by_hand(&setup, Action::Deny, args)),
        Command::Revoke(args) => revoke::run(&setup, args),
        Command::Explain(flags) => explain::run(&setup, flags),
        Command::Diff(args) => diff::run(&setup, args),
        Command::Reach(flags) => reach::run(&setup, flags, as_json),
        Command::Generate { dir } => generate::run(&dir),
        Command::Snapshots => records::snapshots(&setup),
        Command::Log(args) => records::log(&setup, &args),
        Command::Restore => on_host(Request::Restore),
        Command::Disable => on_host(Request::Disable),
        Command::Adopt => import::adopt(&setup),
        Command::Import(args) => import::import(&args),
        Command::Render { dir, labels } => offline::render(&setup, dir.as_deref(), labels),
    }
}
