//! `generate`: the man pages and shell completions that the packages ship.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;

use clap::{Command, CommandFactory};
use clap_complete::Shell;
use clap_mangen::Man;
use clap_mangen::roff::{Roff, bold, roman};

use super::args::Cli;
use super::output::{Failure, Output};

const FILES: &[(&str, &str)] = &[
    (crate::agent::Setup::DEFAULT_CONFIG, "The host's config."),
    ("/etc/fwagent/approvals/", "Approval files. Only root may write here."),
    ("/var/lib/fwagent/", "The last seen rules, snapshots, the log and the clone of the source."),
    ("/run/fwagent/", "The daemon's socket."),
];

pub fn run(dir: &Path) -> Result<Output, Failure> {
    write_all(dir)
        .map_err(|error| Failure(format!("cannot write in {}: {error}", dir.display())))?;
    Ok(Output::new(String::new(), &()))
}

fn write_all(dir: &Path) -> io::Result<()> {
    fs::create_dir_all(dir)?;
    for shell in [Shell::Bash, Shell::Zsh, Shell::Fish] {
        clap_complete::generate_to(shell, &mut public_commands(), "fwagent", dir)?;
    }
    let mut root = public_commands().disable_help_subcommand(true);
    root.build();
    root.get_subcommands().chain([&root]).try_for_each(|command| write_page(command, dir))
}

/// Completions would offer the hidden commands too.
fn public_commands() -> Command {
    let all = Cli::command();
    Command::new("fwagent")
        .version(env!("CARGO_PKG_VERSION"))
        .about("sync nftables rules from git, and never remove one without approval")
        .long_about(all.get_about().cloned().unwrap_or_default())
        .after_help(all.get_after_help().cloned().unwrap_or_default())
        .subcommand_required(true)
        .args(all.get_arguments())
        .subcommands(all.get_subcommands().filter(|command| !command.is_hide_set()))
}

fn write_page(command: &Command, dir: &Path) -> io::Result<()> {
    let name = command.get_display_name().unwrap_or(command.get_name());
    // Left to itself, `Man` would run the lines of the examples together.
    let mut shown = command.clone().after_help(None);
    // It would also write a required group of flags as one word, which is wider than a page.
    for group in command.get_groups() {
        shown = shown.mut_group(group.get_id(), |group| group.required(false));
    }
    let man = Man::new(shown)
        .title(name.to_uppercase())
        .section("8")
        .source(concat!("fwagent ", env!("CARGO_PKG_VERSION")))
        .manual("System Manager's Manual");
    let mut page = Vec::new();
    man.render(&mut page)?;

    let mut rest = Roff::new();
    if let Some(notes) = command.get_after_help() {
        rest.control("SH", ["NOTES"]);
        for line in notes.to_string().lines() {
            rest.text([roman(line)]).control("br", []);
        }
    }
    if command.has_subcommands() {
        rest.control("SH", ["FILES"]);
        for (path, purpose) in FILES {
            rest.control("TP", []).text([bold(*path)]).text([roman(*purpose)]);
        }
    }
    let first = if command.has_subcommands() { "nft(8)" } else { "fwagent(8)" };
    rest.control("SH", ["SEE ALSO"]);
    rest.text([roman(format!("{first}, fwagent-config(5), fwagent-source(5)"))]);
    rest.to_writer(&mut page)?;
    File::create(dir.join(format!("{name}.8")))?.write_all(&page)
}
