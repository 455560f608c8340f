//! Parsing the command line, with the commands in `--help` grouped by who uses them.

use std::ffi::OsString;

use clap::error::{ContextKind, ErrorKind};
use clap::{Command, CommandFactory, Error, FromArgMatches};

use super::args::Cli;

/// Every command that is not hidden stands in exactly one of these.
#[rustfmt::skip]
const GROUPS: &[(&str, &[&str])] = &[
    ("Seeing what goes on", &["status", "rules", "flows", "explain", "log", "snapshots"]),
    ("On call", &["rollback", "allow", "block", "revoke", "hold", "resume", "disable"]),
    ("Approving changes", &["plan", "approve", "confirm"]),
    ("Writing rules", &["check", "diff", "reach", "learn", "adopt", "import", "render"]),
    ("Setting up a host", &["init", "sync", "run", "restore"]),
];

/// Commands that other tools have, and what does their job here.
const INSTEAD: &[(&str, &str)] = &[
    ("undo", "`fwagent rollback` undoes the last change, and `--dry-run` shows how"),
    ("list", "`fwagent rules` lists the live rules, and `fwagent snapshots` what can be restored"),
    ("show", "`fwagent status` shows the state of the host, and `fwagent rules` its live rules"),
];

pub fn parse(arguments: &[OsString]) -> Result<Cli, Error> {
    let mut command = grouped(Cli::command());
    let matches = command.try_get_matches_from_mut(arguments);
    Cli::from_arg_matches(&matches.map_err(|error| redirected(error, &mut command))?)
}

/// clap has one heading for all commands, so each group is rendered as a command of its own.
fn grouped(root: Command) -> Command {
    let header = *root.get_styles().get_header();
    let section = |(heading, names): &(&str, &[&str])| {
        let members = names.iter().filter_map(|name| root.find_subcommand(name)).cloned();
        let ordered = members.enumerate().map(|(at, command)| command.display_order(at));
        let list = Command::new("group")
            .disable_help_subcommand(true)
            .subcommands(ordered)
            .help_template("{subcommands}")
            .render_help();
        format!("{header}{heading}:{header:#}\n{}\n", list.ansi())
    };
    let groups: String = GROUPS.iter().map(section).collect();
    root.help_template(format!(
        "{{about-with-newline}}\n{{usage-heading}} {{usage}}\n\n{groups}{header}Options:{header:#}\n{{options}}{{after-help}}"
    ))
}

fn redirected(error: Error, command: &mut Command) -> Error {
    let typed = error.get(ContextKind::InvalidSubcommand).map(ToString::to_string);
    match INSTEAD.iter().find(|(name, _)| Some(*name) == typed.as_deref()) {
        Some((name, advice)) => command.error(
            ErrorKind::InvalidSubcommand,
            format!("there is no command '{name}'\n\n  tip: {advice}"),
        ),
        None => error,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn refusal(line: &str) -> Error {
        parse(&Vec::from_iter(line.split(' ').map(OsString::from))).err().unwrap()
    }

    #[test]
    fn every_visible_command_is_in_exactly_one_group() {
        let root = Cli::command();
        let visible = root.get_subcommands().filter(|command| !command.is_hide_set());
        let mut visible: Vec<_> = visible.map(Command::get_name).collect();
        let mut grouped: Vec<_> = GROUPS.iter().flat_map(|(_, names)| *names).copied().collect();
        visible.sort_unstable();
        grouped.sort_unstable();
        assert_eq!(grouped, visible);
    }

    #[test]
    fn help_lists_each_command_under_its_heading() {
        let help = refusal("fwagent --help").to_string();
        for (heading, names) in GROUPS {
            let section = help.split("\n\n").find(|it| it.starts_with(heading)).unwrap();
            let rows = section.lines().skip(1).filter(|row| !row.starts_with("   "));
            assert_eq!(
                Vec::from_iter(rows.filter_map(|row| row.split_whitespace().next())),
                *names
            );
        }
        assert!(help.contains("--state-dir") && help.contains("Exit codes"));
    }

    #[test]
    fn another_tools_command_is_a_usage_error_that_names_ours() {
        for (line, ours) in [
            ("fwagent undo --to 3", "fwagent rollback"),
            ("fwagent --json list", "fwagent snapshots"),
            ("fwagent show rules", "fwagent rules"),
        ] {
            let error = refusal(line);
            assert_eq!(error.exit_code(), 2);
            assert!(error.to_string().contains(ours), "{error}");
        }
    }
}
