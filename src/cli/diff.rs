//! `diff`: the plan of every host between two versions of a source, made without a kernel.

mod markdown;
mod text;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::Args;
use jiff::Timestamp;
use serde::Serialize;

use super::args::Labels;
use super::offline::config_or_defaults;
use super::output::{Exit, Failure, Output};
use super::{approve, full};
use crate::agent::report::StagedReport;
use crate::agent::{Report, Setup};
use crate::config::Config;
use crate::fleet::{self, Difference, Effect, Group, Terms, View, Whom};
use crate::plan::{Approval, Commits, Feeds, Line, Staged, Target, Unattended};
use crate::policy::hosts::{self, NAME, Selector};
use crate::source::Source;

#[derive(Args)]
pub struct Diff {
    /// A git revision, or a folder
    old: String,
    /// Likewise
    new: String,
    #[command(flatten)]
    labels: Labels,
    /// The repository that holds the revisions
    #[arg(long, value_name = "DIR", default_value = ".")]
    repo: PathBuf,
    /// Where the YAML files are, within it
    #[arg(long, value_name = "DIR", default_value = ".")]
    directory: PathBuf,
    /// Print Markdown, for a pull request
    #[arg(long, conflicts_with = "print_approval")]
    markdown: bool,
    /// Print one approval file for all that waits, on the hosts that are shown
    #[arg(long)]
    print_approval: bool,
    #[command(flatten)]
    approval: ApprovalFlags,
}

#[derive(Args)]
#[command(next_help_heading = "For the approval file")]
struct ApprovalFlags {
    /// Logged with the change
    #[arg(long, requires = "print_approval")]
    reason: Option<String>,
    /// When it starts to count, such as 2027-01-31T22:00:00Z
    #[arg(long, value_name = "WHEN", requires = "print_approval")]
    not_before: Option<Timestamp>,
    /// How long it counts
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration, default_value = "7days")]
    valid_for: Duration,
    /// Each host undoes the change unless `fwagent confirm` follows there in this time
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration, requires = "print_approval")]
    confirm_within: Option<Duration>,
    /// Also end the open connections that it would no longer admit, sparing pins
    #[arg(long, requires = "print_approval")]
    cut_connections: bool,
}

/// With `--json`, this is the output.
#[derive(Serialize)]
struct Review {
    /// The plan of the one host that the labels describe, or else all plans taken together.
    #[serde(flatten)]
    summary: Report,
    opens: Vec<Effect>,
    closes: Vec<Effect>,
    plans: Vec<PlanReport>,
    other_hosts: Option<Whom>,
    unknown_hosts: Option<Whom>,
}

#[derive(Serialize)]
struct PlanReport {
    hosts: Whom,
    is_exact: bool,
    additions: Vec<Line>,
    staged: Option<StagedReport>,
}

pub fn run(setup: &Setup, args: Diff) -> Result<Output, Failure> {
    let config = config_or_defaults(setup)?;
    let (old, new) = (read(&args.old, &args)?, read(&args.new, &args)?);
    let terms = Terms {
        pins: &config.pins,
        feeds: Feeds::new(&config.feeds, []),
        unattended: Unattended::with_additions(config.additions),
        now: jiff::Timestamp::now(),
    };
    let difference = fleet::diff(&old, &new, &view(&config, args.labels), &terms)?;
    let mut warnings = Vec::from_iter(difference.warnings.iter().map(ToString::to_string));
    let commits = old.commit.zip(new.commit).map(|(from, to)| Commits { from, to });
    if commits.as_ref().is_some_and(|it| Source::has_diverged(&args.repo, &it.from, &it.to)) {
        warnings.push(format!(
            "{} has commits that {} lacks, so what they add shows as removed; for what a merge would do, compare with the merge",
            args.old, args.new
        ));
    }
    if difference.leans_on_pins && !setup.names_a_config() {
        warnings.push("this takes ports 22 and 8080 to be pinned; if the hosts have other pins, pass their config with `--config`".into());
    }
    if args.print_approval {
        return printed(difference, commits, args.approval, warnings);
    }

    let review = Review::new(difference, config.alert_threshold, &warnings);
    let is_same = review.plans.is_empty() && review.unknown_hosts.is_none();
    let mut text = if args.markdown { markdown::of(&review) } else { text::of(&review) };
    text += &if args.markdown { full::after_markdown(&text) } else { full::after(&text) };
    let exit = if is_same { Exit::Done } else { Exit::PersonNeeded };
    Ok(Output { exit, warnings, ..Output::new(text, &review) })
}

/// Whoever can add a folder to the repository must not be able to stand in for a revision.
fn read(version: &str, args: &Diff) -> Result<Source, Failure> {
    if !Path::new(version).is_dir() {
        return Ok(Source::at_revision(&args.repo, version, &args.directory)?);
    }
    if Source::is_revision(&args.repo, version) {
        return Err(Failure(format!(
            "{version} is both a folder and a revision; write ./{version} for the one, or a commit's id for the other"
        )));
    }
    Ok(Source::read(&Path::new(version).join(&args.directory))?)
}

/// The name of the machine that reviews a source says nothing about the hosts that it is for.
fn view(config: &Config, flags: Labels) -> View {
    let mut stated = config.labels.clone();
    stated.retain(|label, _| label != NAME || !config.is_named_by_machine);
    stated.extend(flags.pairs);
    let host = hosts::Labels::from_iter(config.labels.clone().into_iter().chain(stated.clone()));
    View { labels: stated, host: Some(host).filter(|labels| !labels.is_empty()) }
}

fn printed(
    difference: Difference,
    commits: Option<Commits>,
    flags: ApprovalFlags,
    mut warnings: Vec<String>,
) -> Result<Output, Failure> {
    let uncovered = [&difference.others, &difference.unknown].into_iter().flatten();
    warnings.extend(
        uncovered.map(|it| format!("these hosts change too, and are left out: {}", it.description)),
    );
    let staged =
        difference.groups.iter().map(|group| &group.plan.staged).filter(|it| !it.is_empty());
    let Some(most) = staged.clone().map(Staged::removals).max() else {
        let there =
            if difference.others.is_some() { " on the hosts with these labels" } else { "" };
        let failure = Failure(format!("nothing in this change needs approval{there}"));
        return Ok(Output { warnings, ..Output::failure(failure) });
    };
    let fresh = approve::fresh(
        Target::Items(staged.flat_map(|it| &it.items).map(|item| item.id).collect()),
        flags.valid_for,
    );
    let expires =
        flags.not_before.map_or(fresh.expires, |start| start.checked_add(flags.valid_for).ok());
    let expires = expires.ok_or(Failure("--valid-for is too long".into()))?;
    warnings
        .extend((expires <= Timestamp::now()).then(|| "this approval has expired already".into()));
    warnings.extend(commits.is_none().then(|| {
        "a folder has no commit, so this approval covers its items whenever they are staged, whatever they then close".into()
    }));

    let everyone = || Selector::of_labels(&[(NAME.into(), "*".into())].into());
    let hosts = difference
        .waiting
        .into_iter()
        .map(|it| if it == Selector::default() { everyone() } else { it });
    let approval = Approval {
        hosts: hosts.collect(),
        commits,
        max_removals: Some(most),
        reason: flags.reason,
        not_before: flags.not_before,
        expires: Some(expires),
        confirm_within: flags.confirm_within,
        cut_connections: flags.cut_connections,
        ..fresh
    };
    Ok(Output { warnings, ..approve::printed(&approval) })
}

impl Review {
    fn new(difference: Difference, threshold: usize, warnings: &[String]) -> Self {
        let Difference { opens, closes, groups, others, unknown, .. } = difference;
        let one =
            groups.iter().position(|group| group.has_the_host).or((groups.len() == 1).then_some(0));
        let mut all = Staged::default();
        all.items.extend(groups.iter().flat_map(|group| &group.plan.staged.items).cloned());
        let mut seen = BTreeSet::new();
        all.items.retain(|item| seen.insert(item.id));

        let plans =
            Vec::from_iter(groups.into_iter().map(|group| PlanReport::new(group, threshold)));
        let (additions, staged) = match one.map(|at| &plans[at]) {
            Some(plan) => (plan.additions.clone(), plan.staged.clone()),
            None => {
                let mut seen = BTreeSet::new();
                let lines = plans.iter().flat_map(|plan| &plan.additions);
                let lines = lines.filter(|line| seen.insert((&line.name, &line.summary)));
                (lines.cloned().collect(), StagedReport::of(&all, threshold, |_| None))
            }
        };
        let (changed, warnings) = (!additions.is_empty(), warnings.into());
        let summary = Report { changed, additions, staged, warnings, ..Report::default() };
        Self { summary, opens, closes, plans, other_hosts: others, unknown_hosts: unknown }
    }

    /// The sentences about hosts that have no plan here.
    fn remarks(&self) -> Vec<String> {
        let remarks = [
            (self.plans.is_empty() && self.unknown_hosts.is_none()).then(|| {
                match self.other_hosts {
                    Some(_) => "Nothing changes on the hosts with these labels.".into(),
                    None => "No differences.".into(),
                }
            }),
            self.unknown_hosts.as_ref().map(|hosts| {
                format!(
                    "There is no plan for {}: one of the versions is invalid there.",
                    hosts.description
                )
            }),
            self.other_hosts.as_ref().map(|hosts| {
                format!("Other hosts change too, and are not shown: {}.", hosts.description)
            }),
        ];
        remarks.into_iter().flatten().collect()
    }
}

impl PlanReport {
    fn new(Group { hosts, is_exact, plan, impacts, .. }: Group, threshold: usize) -> Self {
        let mut staged = StagedReport::of(&plan.staged, threshold, |_| None);
        if let Some((staged, impacts)) = staged.as_mut().zip(impacts) {
            staged.describe(&impacts);
        }
        Self { hosts, is_exact, additions: plan.additions, staged }
    }

    fn title(&self) -> String {
        let some = if self.is_exact { "" } else { "some of " };
        format!("On {some}{}", self.hosts.description)
    }
}

/// What an effect is on, for the start of its line.
fn place(effect: &Effect) -> String {
    let at_most = if effect.is_exact { "" } else { ", at most" };
    format!("{}{at_most}", effect.hosts.description)
}
