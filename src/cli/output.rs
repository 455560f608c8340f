//! What a command ends with, and how text is styled.

use std::fmt::Display;
use std::io::Write;
use std::process::ExitCode;

use anstyle::{AnsiColor, Style};
use jiff::Timestamp;
use serde::Serialize;

use crate::agent::Report;
use crate::policy::Verdict;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Exit {
    #[default]
    Done,
    Failed,
    PersonNeeded,
    /// A code of the monitoring plugins' convention, which has its own meanings.
    Plugin(u8),
}

/// A command's result, in both forms.
#[derive(Default)]
pub struct Output {
    pub text: String,
    pub json: String,
    pub warnings: Vec<String>,
    pub error: Option<String>,
    pub exit: Exit,
}

/// Why a command could not do its work. Nothing was changed.
pub struct Failure(pub String);

impl<E: std::error::Error> From<E> for Failure {
    fn from(error: E) -> Self {
        Self(error.to_string())
    }
}

impl Output {
    pub fn new(text: String, json: &impl Serialize) -> Self {
        Self {
            text,
            json: serde_json::to_string_pretty(json).unwrap_or_default(),
            ..Self::default()
        }
    }

    pub fn failure(Failure(error): Failure) -> Self {
        let told = Some(format!("{error}\nNothing was changed."));
        Self {
            error: told,
            exit: Exit::Failed,
            ..Self::new(String::new(), &Report::failure(error))
        }
    }

    /// A closed pipe is the reader's choice, and no failure of the command.
    pub fn print(self, as_json: bool) -> ExitCode {
        warn(&self.warnings);
        let (mut out, mut err) = (anstream::stdout().lock(), anstream::stderr().lock());
        let _ = if as_json { writeln!(out, "{}", self.json) } else { write!(out, "{}", self.text) };
        let _ = out.flush();
        if let Some(error) = self.error {
            let _ = writeln!(err, "{} {error}", red("error:"));
        }
        ExitCode::from(match self.exit {
            Exit::Done => 0,
            Exit::Failed => 1,
            Exit::PersonNeeded => 3,
            Exit::Plugin(code) => code,
        })
    }
}

pub fn warn(warnings: &[String]) {
    let mut err = anstream::stderr().lock();
    for warning in warnings {
        let _ = writeln!(err, "{} {warning}", yellow("warning:"));
    }
}

pub fn bold(text: impl Display) -> String {
    styled(Style::new().bold(), text)
}

pub fn dim(text: impl Display) -> String {
    styled(Style::new().dimmed(), text)
}

pub fn green(text: impl Display) -> String {
    styled(AnsiColor::Green.on_default(), text)
}

pub fn yellow(text: impl Display) -> String {
    styled(AnsiColor::Yellow.on_default(), text)
}

pub fn red(text: impl Display) -> String {
    styled(AnsiColor::Red.on_default().bold(), text)
}

/// The verdict's word, padded to `width`.
pub fn coloured(verdict: Verdict, width: usize) -> String {
    let padded = |word: &str| format!("{word:width$}");
    match verdict {
        Verdict::Allow => green(padded("allow")),
        Verdict::Deny => red(padded("deny")),
        Verdict::Reject => red(padded("reject")),
        Verdict::Unknown => yellow(padded("unknown")),
    }
}

fn styled(style: Style, text: impl Display) -> String {
    format!("{style}{text}{style:#}")
}

/// `3 s`, `41 days`: only the largest unit.
pub fn roughly(seconds: u64) -> String {
    match seconds {
        0..120 => format!("{seconds} s"),
        120..7200 => format!("{} min", seconds / 60),
        7200..172_800 => format!("{} h", seconds / 3600),
        _ => format!("{} days", seconds / 86400),
    }
}

pub fn since(time: Timestamp) -> String {
    roughly(Timestamp::now().duration_since(time).as_secs().try_into().unwrap_or(0))
}
