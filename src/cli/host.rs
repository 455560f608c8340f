//! The commands that act on this host, through the daemon if there is one.

use std::collections::BTreeSet;

use nix::unistd::{User, getuid};

use super::output::{Exit, Output};
use super::show::{self, Headings};
use crate::agent::report::Effect;
use crate::agent::{Agent, Report, Setup};
use crate::daemon::control::{Call, Contact, contact};
use crate::daemon::warnings;
use crate::plan::{Needs, Request};

pub fn run(setup: &Setup, request: Request) -> Output {
    output(setup, &request, submit(setup, &request))
}

pub fn submit(setup: &Setup, request: &Request) -> Report {
    let mut report = send(setup, request);
    if let Some(staged) = &mut report.staged {
        staged.finish();
    }
    report
}

fn send(setup: &Setup, request: &Request) -> Report {
    let paths = setup.paths();
    let daemon = if request.is_dry() { Contact::NoDaemon } else { contact(&paths) };
    match daemon {
        Contact::Ready(connection) => {
            crate::progress::step("waiting for the daemon");
            return connection.call(&Call { by: user(), request: request.clone() });
        }
        Contact::Silent => tracing::warn!(
            "the daemon did not answer in 5 seconds; going on without it. To stop it: systemctl stop fwagent"
        ),
        Contact::NoDaemon => {}
    }
    Agent::open(setup).map_or_else(Report::failure, |mut agent| {
        let mut report = agent.run_alone(request, &user());
        // If the request fails for its config, the daemon's warnings would only say the same again.
        if agent.config.is_ok() || request.needs() == Needs::Nothing {
            report.warnings.extend(warnings::of_running_daemon(&paths));
        }
        report
    })
}

pub fn output(setup: &Setup, request: &Request, mut report: Report) -> Output {
    let headings = |added, removed, idle| Headings { added, removed, idle, shows_history: false };
    let headings = match request {
        Request::Status => Headings {
            shows_history: true,
            ..headings("The next sync applies", "", "Nothing waits, and nothing has drifted.")
        },
        Request::Rollback { dry_run: true, .. } => {
            headings("Would bring back", "Would take out", "")
        }
        Request::Rollback { .. } => headings("Brought back", "Taken out", ""),
        _ if report.effects.contains(&Effect::Undone) => headings("Brought back", "Taken out", ""),
        Request::Emergency { .. } | Request::Revoke { .. } => headings("Added", "Taken out", ""),
        request if request.is_dry() => headings("Would apply", "Would remove", "No differences."),
        _ => headings("Applied", "Removed, with approval", "Nothing to do."),
    };
    let exit = match request {
        _ if report.error.is_some() => Exit::Failed,
        Request::Plan if report.changed || report.staged.is_some() || report.held => {
            Exit::PersonNeeded
        }
        Request::Sync { .. } | Request::Status if report.needs_a_person() => Exit::PersonNeeded,
        _ => Exit::Done,
    };
    let was_changed = report.changed && !request.is_dry();
    report.changed &= !matches!(request, Request::Status);
    let error = report.error.as_ref().map(|error| {
        std::iter::once(error.as_str())
            .chain(aftermath(&report.effects, was_changed))
            .collect::<Vec<_>>()
            .join("\n")
    });
    let mut text =
        if report.host.is_empty() { String::new() } else { show::report(&report, headings, setup) };
    text += &super::full::after_report(&text, request, &report, setup);
    Output { warnings: report.warnings.clone(), error, exit, ..Output::new(text, &report) }
}

/// What a command that failed has done all the same.
fn aftermath(effects: &BTreeSet<Effect>, was_changed: bool) -> Vec<&'static str> {
    let has = |effect| effects.contains(&effect);
    if has(Effect::Unknown) {
        return vec![
            "It is not known whether this was carried out; `fwagent status` shows the last change.",
        ];
    }
    // The error of an undo says all that there is to say.
    if has(Effect::Undone) {
        return Vec::new();
    }
    // A daemon of version 0.1.0 says only whether it changed anything.
    let rules = match (has(Effect::RulesChanged) || effects.is_empty(), was_changed) {
        (true, true) => Some("Some rules were changed all the same; `fwagent log` lists them."),
        (false, true) => Some("The pins and the tables were put right, and no other rule changed."),
        (_, false) => None,
    };
    let hold = match (has(Effect::HoldSet), has(Effect::HoldEnded)) {
        (true, _) => Some("The host is held."),
        (false, true) => Some("The hold has ended, so the next sync tries again."),
        (false, false) => None,
    };
    let ended = has(Effect::RulesEnded).then_some("Rules that had ended were taken out.");
    let sentences: Vec<_> = [rules, ended, hold].into_iter().flatten().collect();
    if sentences.is_empty() { vec!["Nothing was changed."] } else { sentences }
}

/// Who is typing, for the audit log.
pub fn user() -> String {
    let name = User::from_uid(getuid())
        .ok()
        .flatten()
        .map_or_else(|| format!("uid {}", getuid()), |user| user.name);
    match std::env::var("SUDO_USER") {
        Ok(person) if person != name => format!("{} (as {name})", person.escape_debug()),
        _ => name,
    }
}
