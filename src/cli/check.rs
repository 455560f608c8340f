//! `check`: every error and warning of a source, for all of its hosts.

use std::path::Path;

use jiff::Timestamp;
use serde_json::json;

use super::offline::config_or_defaults;
use super::output::{Exit, Failure, Output, green, red};
use crate::agent::{Report, Setup, signatures};
use crate::fleet::{self, Findings};
use crate::input::Problem;
use crate::source::{Errors, Source, SourceError};
use crate::text::{at_most, count};

const MOST_ERRORS: usize = 50;

pub fn run(setup: &Setup, dir: &Path) -> Result<Output, Failure> {
    let config = config_or_defaults(setup)?;
    let mut unread = Errors::up_to(at_most(MOST_ERRORS));
    let source = match Source::read_noting(dir, &mut unread) {
        Ok(source) => source,
        Err(SourceError::Invalid(last)) => {
            let is_cut = unread.is_full();
            let more =
                is_cut.then(|| Problem::new("and more errors may follow; `--full` shows them all"));
            return Ok(failed(
                unread.found.into_iter().chain([last]).chain(more).collect(),
                Vec::new(),
            ));
        }
        Err(error) => return Err(error.into()),
    };
    let host = setup.names_a_config().then_some(&config);
    let Findings { errors, mut failures, mut warnings } =
        fleet::check(&source, &config.pins, host, Timestamp::now());
    if unread.any() {
        // Most warnings would be about what could not be read.
        warnings.clone_from(&source.warnings);
        let hint = "this may follow from the errors above";
        failures.iter_mut().for_each(|failure| failure.hint = Some(hint.into()));
    }
    let warnings =
        warnings.iter().map(ToString::to_string).chain(unusable_approvals(&source)).collect();
    let errors = [unread.found, errors, failures].concat();
    if !errors.is_empty() {
        return Ok(failed(errors, warnings));
    }

    let (rules, files, tests) = (source.rules.len(), source.files(), source.tests.len());
    let (hosts, guards) = (source.inventory.hosts().len(), source.guards.len());
    let if_any = |number, noun, words: &dyn Fn(String) -> String| match number {
        0 => String::new(),
        _ => words(count(number, noun)),
    };
    let text = format!(
        "{} {} in {}{}, {}{} passed\n",
        green("ok:"),
        count(rules, "rule"),
        count(files, "file"),
        if_any(hosts, "host", &|hosts| format!(" for {hosts}")),
        count(tests, "test"),
        if_any(guards, "guard", &|guards| format!(" and {guards}")),
    );
    let json = json!({
        "rules": rules, "files": files, "tests": tests, "hosts": hosts, "guards": guards,
        "errors": [], "warnings": warnings,
    });
    Ok(Output { warnings, ..Output::new(text, &json) })
}

fn failed(errors: Vec<Problem>, warnings: Vec<String>) -> Output {
    let errors = Vec::from_iter(errors.iter().map(ToString::to_string));
    let report = Report { warnings: warnings.clone(), ..Report::failure(errors.join("\n")) };
    let mut json = json!(report);
    json["errors"] = json!(errors);
    let tally = if errors.len() > 1 {
        format!("\nThat is {} errors.", errors.len())
    } else {
        String::new()
    };
    let error =
        Some(errors.join(&format!("\n{} ", red("error:"))) + &tally + "\nNothing was changed.");
    Output { warnings, error, exit: Exit::Failed, ..Output::new(String::new(), &json) }
}

/// Whose signatures count is for each host to say, so they are not checked here.
fn unusable_approvals(source: &Source) -> impl Iterator<Item = String> {
    source.approvals.iter().filter_map(|file| {
        let content = file.content.as_ref().map_err(String::clone);
        let why = match content
            .and_then(|(bytes, signed)| signatures::parse(&file.path, bytes).map(|_| signed))
        {
            Ok(signatures) if signatures.is_empty() => "it has no signature".into(),
            Ok(_) => return None,
            Err(why) => why,
        };
        Some(format!("{} approves nothing: {why}", file.path.escape_debug()))
    })
}
