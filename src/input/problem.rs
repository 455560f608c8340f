//! Something wrong with an input, and where.

use std::fmt;
use std::num::NonZeroU32;
use std::sync::Arc;

/// An error or a warning, which prints like a compiler's.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Problem {
    /// Empty for the command line.
    pub file: Arc<str>,
    /// Counted from 1, or 0 if the whole file is meant.
    pub line: usize,
    /// The text of that line.
    pub excerpt: String,
    pub message: String,
    pub hint: Option<String>,
    /// The line with a no-break space that is the likely cause.
    pub no_break_space: Option<NonZeroU32>,
    pub fault: Fault,
}

/// What a reader that goes on after an error needs to know of it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Fault {
    #[default]
    Other,
    /// No set or service has that name.
    UnknownName,
    /// The matches so far multiply beyond a limit.
    TooLarge,
}

impl Problem {
    /// A problem that has no place yet.
    pub fn new(message: impl Into<String>) -> Self {
        Self { message: message.into(), ..Self::default() }
    }

    /// A problem with a whole file.
    pub fn in_file(file: &str, message: impl Into<String>) -> Self {
        Self { file: file.into(), ..Self::new(message) }
    }

    #[must_use]
    pub fn fault(self, fault: Fault) -> Self {
        Self { fault, ..self }
    }

    #[must_use]
    pub fn hint(self, hint: impl Into<String>) -> Self {
        Self { hint: Some(hint.into()), ..self }
    }

    /// Hints at the one of `known` that `typed` is a likely slip for. If none is, the hint stays.
    #[must_use]
    pub fn suggest<'a>(self, typed: &str, known: impl IntoIterator<Item = &'a str>) -> Self {
        let typed: String = typed.to_lowercase().chars().take(100).collect();
        let slips = |word: &str| strsim::osa_distance(&typed, &word.to_lowercase());
        let nearest = known.into_iter().map(|word| (slips(word), word)).min_by_key(|found| found.0);
        match nearest {
            Some((slips, word)) if slips <= (typed.len().max(word.len()) / 3).max(1) => {
                self.hint(format!("did you mean `{word}`?"))
            }
            _ => self,
        }
    }

    /// Hints at the nearest of `known`, or else lists them all.
    #[must_use]
    pub fn choices<'a>(self, typed: &str, known: impl IntoIterator<Item = &'a str>) -> Self {
        let known = Vec::from_iter(known);
        self.hint(format!("use one of: {}", known.join(", "))).suggest(typed, known)
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (printable(&self.file).as_str(), self.line) {
            ("", _) => {}
            (file, 0) => write!(f, "{file}: ")?,
            (file, line) => write!(f, "{file}:{line}: ")?,
        }
        f.write_str(&printable(&self.message))?;
        if !self.excerpt.is_empty() {
            write!(f, "\n{:>5} | {}", self.line, printable(&self.excerpt))?;
        }
        if let Some(line) = self.no_break_space {
            write!(
                f,
                "\n      = cause: line {line} has a no-break space; type a plain space in its place"
            )?;
        }
        if let Some(hint) = &self.hint {
            write!(f, "\n      = hint: {}", printable(hint))?;
        }
        Ok(())
    }
}

impl std::error::Error for Problem {}

/// Text from a file, made fit for a terminal or a log.
pub(super) fn printable(text: &str) -> String {
    const LONGEST: usize = 300;
    let text = without_credentials(text);
    let visible = |c: char| if c.is_control() && c != '\t' { '\u{fffd}' } else { c };
    let mut shown: String = text.chars().take(LONGEST).map(visible).collect();
    if text.chars().nth(LONGEST).is_some() {
        shown.push_str("...");
    }
    shown
}

/// `text` without the `user:password@` of any URL in it. An SSH user name is no secret, and stays.
pub fn without_credentials(text: &str) -> String {
    let mut clean = String::new();
    let mut rest = text;
    while let Some((before, after)) = rest.split_once("://") {
        clean.extend([before, "://"]);
        rest = after;
        let url = after.split(char::is_whitespace).next().unwrap_or_default();
        let authority = url.split('/').next().unwrap_or_default();
        // Something that is no port after the colon is a password with a bare `/` in it.
        let cut_short = !authority.contains(['@', '['])
            && authority.split_once(':').is_some_and(|(_, port)| port.parse::<u16>().is_err());
        if let Some(at) = if cut_short { url } else { authority }.rfind('@')
            && (!before.ends_with("ssh") || url[..at].contains(':'))
        {
            rest = &after[at + 1..];
        }
    }
    clean + rest
}

/// Collects warnings, but not a hundred thousand from one sloppy list.
#[derive(Default)]
pub struct Warnings {
    kept: Vec<Problem>,
    dropped: usize,
}

impl Warnings {
    const MOST: usize = 50;

    pub fn add(&mut self, warning: impl FnOnce() -> Problem) {
        if self.kept.len() < crate::text::at_most(Self::MOST) {
            self.kept.push(Problem { no_break_space: None, ..warning() });
        } else {
            self.dropped += 1;
        }
    }

    pub fn finish(mut self) -> Vec<Problem> {
        // An alias repeats its anchor's warnings.
        self.kept.dedup();
        if self.dropped > 0 {
            self.kept
                .push(Problem::new(format!("and {} more warnings are not shown", self.dropped)));
        }
        self.kept
    }
}
