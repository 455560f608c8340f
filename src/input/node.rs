//! One YAML value that knows its line, and the ways to read it.

use std::borrow::Cow;
use std::fmt::Display;
use std::rc::Rc;
use std::str::FromStr;
use std::time::Duration;

use jiff::Timestamp;

use super::{Fields, File, Problem};
use crate::policy::Place;

/// A value in a [`File`]. Cloning shares its lists and maps.
#[derive(Clone)]
pub struct Node<'a> {
    pub(super) file: &'a File,
    pub(super) line: usize,
    pub(super) value: Value<'a>,
}

#[derive(Clone)]
pub(super) enum Value<'a> {
    Null,
    Text(Cow<'a, str>),
    List(Rc<[Node<'a>]>),
    Map(Rc<[Entry<'a>]>),
}

/// A key of a map, with its value.
#[derive(Clone)]
pub struct Entry<'a> {
    key: Cow<'a, str>,
    pub(super) line: usize,
    pub value: Node<'a>,
}

impl<'a> Node<'a> {
    pub fn place(&self) -> Place {
        self.file.place(self.line)
    }

    pub fn problem(&self, message: impl Into<String>) -> Problem {
        self.locate(Problem::new(message))
    }

    /// Puts `problem` on this node's line.
    pub fn locate(&self, problem: Problem) -> Problem {
        self.file.locate(self.line, problem)
    }

    pub fn is_null(&self) -> bool {
        matches!(self.value, Value::Null)
    }

    pub fn is_list(&self) -> bool {
        matches!(self.value, Value::List(_))
    }

    pub fn is_map(&self) -> bool {
        matches!(self.value, Value::Map(_))
    }

    /// The text exactly as written.
    pub fn verbatim(&self) -> Result<&str, Problem> {
        match &self.value {
            Value::Text(text) => Ok(text),
            _ => Err(self.expected("a single value")),
        }
    }

    /// The text without spaces around it. It is never empty.
    pub fn text(&self) -> Result<&str, Problem> {
        match self.verbatim()?.trim() {
            "" => Err(self.problem("expected a value, but found empty text")),
            text => Ok(text),
        }
    }

    pub fn string(&self) -> Result<String, Problem> {
        self.text().map(str::to_owned)
    }

    pub fn parse<T: FromStr<Err: Display>>(&self) -> Result<T, Problem> {
        let text = self.text()?;
        text.parse().map_err(|why| self.problem(format!("`{text}` is not valid: {why}")))
    }

    /// Reads the text with `parse`, and puts what that refuses on this node's line.
    pub fn parse_with<T>(
        &self,
        parse: impl FnOnce(&str) -> Result<T, Problem>,
    ) -> Result<T, Problem> {
        parse(self.text()?).map_err(|problem| self.locate(problem))
    }

    /// A whole number in decimal.
    pub fn number<T: TryFrom<u64>>(&self) -> Result<T, Problem> {
        self.parse_with(whole_number)
    }

    pub fn boolean(&self) -> Result<bool, Problem> {
        let (yes, no) = (["true", "yes", "on"], ["false", "no", "off"]);
        self.parse_with(|text| match text.to_ascii_lowercase().as_str() {
            word if yes.contains(&word) => Ok(true),
            word if no.contains(&word) => Ok(false),
            _ => Err(Problem::new(format!("expected `true` or `false`, but found `{text}`"))),
        })
    }

    /// A length of time such as `90s` or `1h 30m`: more than zero, and safe to add to a clock.
    pub fn duration(&self) -> Result<Duration, Problem> {
        const TEN_YEARS: Duration = Duration::from_secs(10 * 366 * 86400);
        let text = self.text()?;
        match humantime::parse_duration(&text.to_ascii_lowercase()) {
            Ok(time) if !time.is_zero() && time <= TEN_YEARS => Ok(time),
            Ok(_) => Err(self.problem(format!("`{text}` must be above zero and below ten years"))),
            Err(_) => Err(self
                .problem(format!("`{text}` is not a length of time"))
                .hint("give a number and a unit, such as `30s`, `5m` or `24h`")),
        }
    }

    /// A time with its offset from UTC, so that it means the same on every host.
    pub fn time(&self) -> Result<Timestamp, Problem> {
        let text = self.text()?;
        text.parse().map_err(|_| {
            self.problem(format!("`{text}` is not a time"))
                .hint("write it as in 2027-01-31T00:00:00Z, or with an offset such as +01:00")
        })
    }

    /// The meaning of one of `words`, in any case. `what` names the kind of word in an error.
    pub fn keyword<T: Copy>(&self, what: &str, words: &[(&str, T)]) -> Result<T, Problem> {
        let text = self.text()?;
        let found = words.iter().find(|(word, _)| word.eq_ignore_ascii_case(text));
        found.map(|(_, meaning)| *meaning).ok_or_else(|| {
            let known = words.iter().map(|(word, _)| *word);
            self.problem(format!("unknown {what} `{text}`")).choices(text, known)
        })
    }

    /// The items of a list. A lone value is a list of one.
    pub fn list(&self) -> Result<&[Self], Problem> {
        match &self.value {
            Value::Null => Err(self.expected("a value or a list")),
            Value::List(items) => Ok(items),
            _ => Ok(std::slice::from_ref(self)),
        }
    }

    /// Reads one value or each of a list, which may not be empty.
    pub fn each<T>(
        &self,
        mut read: impl FnMut(&Self) -> Result<T, Problem>,
    ) -> Result<Vec<T>, Problem> {
        match self.list()? {
            [] => {
                Err(self.problem("this list is empty").hint("give it a value, or remove the key"))
            }
            // Most lists hold one item, and `collect` would make room for four.
            [only] => Ok(vec![read(only)?]),
            items => items.iter().map(read).collect(),
        }
    }

    /// The entries of a map whose keys are the user's own names.
    pub fn entries(&self) -> Result<&[Entry<'a>], Problem> {
        match &self.value {
            Value::Map(entries) => Ok(entries),
            Value::Text(text) if text.contains(':') => {
                Err(self.expected("keys and values").hint("put a space after the colon"))
            }
            _ => Err(self.expected("keys and values")),
        }
    }

    /// A map whose keys must all be among `known`.
    pub fn fields(&self, known: &[&str]) -> Result<Fields<'_>, Problem> {
        Fields::new(self, known)
    }

    fn expected(&self, wanted: &str) -> Problem {
        let found = match &self.value {
            Value::Null => "nothing".into(),
            Value::Text(text) => format!("`{text}`"),
            Value::List(_) => "a list".into(),
            Value::Map(_) => "keys and values".into(),
        };
        self.problem(format!("expected {wanted}, but found {found}"))
    }
}

impl<'a> Entry<'a> {
    pub(super) fn new(key: Cow<'a, str>, line: usize, value: Node<'a>) -> Self {
        let key = if key.trim().len() < key.len() { key.trim().to_owned().into() } else { key };
        Self { key, line, value }
    }

    pub fn key(&self) -> &str {
        &self.key
    }

    pub fn lowercase_key(&self) -> String {
        self.key().to_ascii_lowercase()
    }

    /// Whether the key is `key`, in any case.
    pub fn is(&self, key: &str) -> bool {
        self.key().eq_ignore_ascii_case(key)
    }

    pub fn place(&self) -> Place {
        self.value.file.place(self.line)
    }

    /// A problem on the key's line.
    pub fn problem(&self, message: impl Into<String>) -> Problem {
        self.value.file.locate(self.line, Problem::new(message))
    }
}

pub fn whole_number<T: TryFrom<u64>>(text: &str) -> Result<T, Problem> {
    if text.is_empty() || !text.bytes().all(|byte| byte.is_ascii_digit()) {
        return Err(Problem::new(format!("`{text}` is not a whole number")));
    }
    if text.len() > 1 && text.starts_with('0') {
        return Err(Problem::new(format!("`{text}` is ambiguous: a leading zero can mean octal"))
            .hint("write the number in decimal, without leading zeros"));
    }
    let number = text.parse::<u64>().ok().and_then(|number| number.try_into().ok());
    number.ok_or_else(|| Problem::new(format!("`{text}` is too large")))
}
