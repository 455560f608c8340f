//! The command line. `help.rs` says under which heading `--help` lists each command.

use std::path::PathBuf;

use clap::{Args, Parser, Subcommand};

use crate::agent::Setup;

/// Syncs this host's nftables rules from git. Additions apply by themselves; removals, and anything
/// else that cuts traffic, wait for approval.
#[derive(Parser)]
#[command(
    name = "fwagent",
    version,
    // The commands that fwagent offers carry `--config`, and so may the script that runs them.
    args_override_self = true,
    after_help = "\
Examples:
  fwagent init --source https://git.example.org/ops/firewall.git
  fwagent sync        Apply what is safe, and stage the rest
  fwagent status      See what waits, and how to approve it
  fwagent rollback    Undo the last change, and hold the host

Exit codes: 0 done and nothing waits, 1 failed, 2 usage, 3 a person is needed."
)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,

    /// The host's config
    #[arg(long, global = true, value_name = "FILE", default_value = Setup::DEFAULT_CONFIG, display_order = 100)]
    pub config: PathBuf,

    /// Where snapshots and state are kept, instead of `paths.state`
    #[arg(long, global = true, value_name = "DIR", display_order = 100)]
    pub state_dir: Option<PathBuf>,

    /// Print the result as JSON
    #[arg(long, global = true, display_order = 100)]
    pub json: bool,

    /// Cut no list short; for commands that only look
    #[arg(long, global = true, display_order = 100)]
    pub full: bool,
}

#[derive(Subcommand)]
pub enum Command {
    /// Write the config, with pins for the ports that sshd listens on
    #[command(after_help = "\
Examples:
  fwagent init --source git@git.example.org:ops/firewall.git --label role=web
  fwagent init --source /srv/firewall --health-port 9000 --pin-from 198.51.100.0/24")]
    Init(Init),

    /// Validate a source for every host, and run its tests and guards; needs no root and no config
    #[command(after_help = "Example:\n  fwagent check ./firewall")]
    Check {
        /// The folder that holds the YAML files
        #[arg(default_value = ".")]
        dir: PathBuf,
    },

    /// Fetch the source and show what a sync would do, changing no rule
    #[command(after_help = "Example:\n  fwagent plan --json | jq .staged")]
    Plan,

    /// Fetch the source, apply what is safe or approved, and stage the rest
    #[command(after_help = "\
Examples:
  fwagent sync
  fwagent sync --provision --require-commit 4be1f09")]
    Sync {
        /// For a new host: also apply denies and closed defaults, but remove nothing
        #[arg(long)]
        provision: bool,
        /// Fail unless the host gets this commit, or a later one
        #[arg(long, value_name = "SHA")]
        require_commit: Option<String>,
    },

    /// Run as a daemon: sync on a timer, repair at once, and act on approval files
    #[command(
        after_help = "SIGHUP reloads the config. SIGTERM exits and leaves the rules in force."
    )]
    Run,

    /// Show the last change, and what is waiting, drifted or held; uses no network
    #[command(after_help = "\
Examples:
  fwagent status --json | jq .alerts
  fwagent status --max-age 15m --nagios")]
    Status(super::status::Status),

    /// List the live rules, with their use and origin; uses no network
    #[command(after_help = "\
Examples:
  fwagent rules --port 5432 --from 192.0.2.12
  fwagent rules --unused 30d
  fwagent rules --snapshot 12")]
    Rules(super::rules::Rules),

    /// List the new connections that were dropped, or would be once what waits is approved
    #[command(after_help = "\
Examples:
  fwagent flows --since 1h
  fwagent flows --follow --port 5432")]
    Flows(super::flows::Flows),

    /// Print a source file for this host that allows the flows that a default drops, or would
    #[command(after_help = "\
Examples:
  fwagent learn > web-03.yaml
  fwagent learn --since 1d --direction outbound")]
    Learn(super::flows::Choice),

    /// Write an approval file for staged changes, and apply it
    #[command(after_help = "\
Examples:
  fwagent approve 3fa9c1d2e4b5a6c7 --reason CHG-1042
  fwagent approve --item 51c07aa9e2d3b864 --confirm-within 60s
  fwagent approve 3fa9c1d2e4b5a6c7 --print > approval.yaml")]
    Approve(super::approve::Approve),

    /// Keep a change that was approved with --confirm-within
    #[command(after_help = "Run it from a new login, which shows that logging in still works.")]
    Confirm,

    /// Undo the last apply and hold the host; needs no git, daemon or valid config
    #[command(after_help = "\
Examples:
  fwagent rollback
  fwagent rollback --to 12 --dry-run")]
    Rollback {
        /// Go back to this snapshot instead
        #[arg(long, value_name = "ID")]
        to: Option<String>,
        /// Also drop what was added by hand since the snapshot
        #[arg(long)]
        exact: bool,
        /// Show what would change, and change nothing
        #[arg(long)]
        dry_run: bool,
    },

    /// Stop applying changes until `resume`; pins and lost tables are still repaired
    #[command(after_help = "Example:\n  fwagent hold --reason 'release freeze'")]
    Hold {
        /// Shown in `status`, and logged
        #[arg(long)]
        reason: Option<String>,
    },

    /// End a hold or a `disable`, and sync
    #[command(after_help = "Example:\n  fwagent resume --dry-run")]
    Resume {
        /// Show what would change, and change nothing
        #[arg(long)]
        dry_run: bool,
    },

    /// Allow traffic now, as a hand rule; needs no git, and works while held
    #[command(after_help = "\
Examples:
  fwagent allow --port 9000 --from 198.51.100.7 --for 2h --reason INC-204
  fwagent allow --direction outbound --port 5432 --to 192.0.2.10")]
    Allow(super::packet::Emergency),

    /// Drop traffic now, open connections included, as a hand rule; pins stay open
    #[command(
        after_help = "Example:\n  fwagent block --from 203.0.113.0/24 --reason 'password guessing'"
    )]
    Block(super::packet::Emergency),

    /// Take out a rule of `allow` or `block`, and nothing else; needs no git, and works while held
    #[command(after_help = "\
Examples:
  fwagent revoke 51c07aa9e2d3b864
  fwagent revoke                     Lists the ids")]
    Revoke(super::revoke::Revoke),

    /// Follow one packet through every table on this host, to its verdict
    #[command(after_help = "\
Examples:
  fwagent explain --from 198.51.100.7 --port 5432
  fwagent explain --direction outbound --to 192.0.2.53 --protocol udp --port 53")]
    Explain(super::packet::MatchFlags),

    /// Show the plan between two revisions or folders of a source; needs no root
    #[command(after_help = "\
Examples:
  fwagent diff origin/main HEAD --markdown
  fwagent diff HEAD~ HEAD --label env=staging --print-approval > CHG-1042.yaml")]
    Diff(super::diff::Diff),

    /// Show who may connect to a port, by the source alone; needs no root
    #[command(after_help = "\
Examples:
  fwagent reach --port 5432 --label env=prod
  fwagent reach --from web-01 --to db-01 --port 5432")]
    Reach(super::reach::Flags),

    /// List what `rollback --to` can restore, newest first
    Snapshots,

    /// Show who changed what, when and why, oldest first
    #[command(after_help = "\
Examples:
  fwagent log -n 5
  fwagent log --since 2h")]
    Log(super::records::Log),

    /// Load the last seen rules from disk, as at boot
    Restore,

    /// Snapshot and remove both tables; nothing is written until `resume` or `rollback`
    Disable,

    /// Print the hand-added rules as a new source file for this host
    #[command(after_help = "Example:\n  fwagent adopt > web-03.yaml")]
    Adopt,

    /// Print another firewall as a source file: iptables, nftables, ufw or firewalld
    Import(super::import::ImportArgs),

    /// Print the compiled source as libnftables JSON
    #[command(after_help = "\
Examples:
  fwagent render | nft --check --json --file -
  fwagent render ./firewall --label role=web")]
    Render {
        /// A folder to compile instead of the host's source
        dir: Option<PathBuf>,
        #[command(flatten)]
        labels: Labels,
    },

    /// Write the man pages and shell completions, for packaging
    #[command(hide = true)]
    Generate { dir: PathBuf },
}

#[derive(Args)]
pub struct Init {
    /// A git URL, or a folder
    #[arg(long, value_name = "URL|DIR")]
    pub source: String,
    #[command(flatten)]
    pub labels: Labels,
    /// The health check's port, which is pinned too [default: 8080]
    #[arg(long, value_name = "PORT")]
    pub health_port: Option<u16>,
    /// Pin only SSH, for a host that has no health check
    #[arg(long, conflicts_with = "health_port")]
    pub no_health_pin: bool,
    /// Pin the ports only for these addresses
    #[arg(long, value_name = "ADDRESS")]
    pub pin_from: Vec<String>,
    /// Replace a config that exists
    #[arg(long)]
    pub force: bool,
}

#[derive(Args)]
pub struct Labels {
    /// A label of the host, such as role=web
    #[arg(long = "label", value_name = "KEY=VALUE", value_parser = label)]
    pub pairs: Vec<(String, String)>,
}

fn label(text: &str) -> Result<(String, String), &'static str> {
    let (key, value) = text
        .split_once('=')
        .filter(|(key, _)| !key.trim().is_empty())
        .ok_or("a label is written as KEY=VALUE")?;
    Ok((key.trim().to_lowercase(), value.trim().into()))
}
