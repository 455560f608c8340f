//! The text of one input file.

use std::borrow::Cow;
use std::sync::{Arc, OnceLock};

use super::problem::printable;
use super::{Node, Problem, yaml};
use crate::policy::Place;

/// How many lines lie between two of a file's `bookmarks`.
const LINES_PER_BOOKMARK: usize = 64;

/// A named text, whatever editor saved it: no byte order mark, and `\n` ends every line.
#[derive(Debug, Default)]
pub struct File {
    name: Arc<str>,
    text: String,
    /// Where some lines start, so that quoting many of them does not take quadratic time.
    bookmarks: OnceLock<Vec<usize>>,
}

impl File {
    pub fn new(name: &str, text: &str) -> Self {
        Self::owning(name, text.to_owned())
    }

    /// Takes UTF-8, or UTF-16 that starts with a byte order mark.
    pub fn decode<'b>(name: &str, bytes: impl Into<Cow<'b, [u8]>>) -> Result<Self, Problem> {
        let bytes = bytes.into();
        let text = match *bytes {
            [0xff, 0xfe, ..] => from_utf16(&bytes, u16::from_le_bytes).ok_or(0),
            [0xfe, 0xff, ..] => from_utf16(&bytes, u16::from_be_bytes).ok_or(0),
            _ => String::from_utf8(bytes.into_owned()).map_err(|error| {
                let valid = &error.as_bytes()[..error.utf8_error().valid_up_to()];
                valid.split(|&byte| byte == b'\n').count()
            }),
        };
        text.map(|text| Self::owning(name, text)).map_err(|line| Problem {
            line,
            ..Problem::in_file(name, "this is not UTF-8 text").hint("save the file as UTF-8")
        })
    }

    fn owning(name: &str, mut text: String) -> Self {
        text.drain(..text.len() - text.trim_start_matches('\u{feff}').len());
        if text.contains('\r') {
            text = text.replace("\r\n", "\n").replace('\r', "\n");
        }
        Self { name: name.into(), text, bookmarks: OnceLock::new() }
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn text(&self) -> &str {
        &self.text
    }

    /// Every YAML document in the file that is not empty.
    pub fn documents(&self) -> Result<Vec<Node<'_>>, Problem> {
        yaml::documents(std::slice::from_ref(self))
    }

    /// The file's only YAML document.
    pub fn document(&self) -> Result<Node<'_>, Problem> {
        let mut documents = self.documents()?.into_iter();
        match (documents.next(), documents.next()) {
            (Some(only), None) => Ok(only),
            (None, _) => Err(Problem::in_file(&self.name, "the file is empty")),
            (_, Some(second)) => Err(second
                .problem("a second YAML document starts here, but this file takes only one")
                .hint("remove the `---` above this line")),
        }
    }

    pub fn place(&self, line: usize) -> Place {
        Place { file: self.name.clone(), line }
    }

    /// Puts `problem` on a line of this file.
    pub fn locate(&self, line: usize, problem: Problem) -> Problem {
        let excerpt = printable(self.line(line).unwrap_or_default().trim_end());
        Problem { file: self.name.clone(), line, excerpt, ..problem }
    }

    fn line(&self, number: usize) -> Option<&str> {
        let bookmarks = self.bookmarks.get_or_init(|| {
            let later_starts = self.text.match_indices('\n').map(|(end, _)| end + 1);
            std::iter::once(0).chain(later_starts).step_by(LINES_PER_BOOKMARK).collect()
        });
        let index = number.checked_sub(1)?;
        let start = *bookmarks.get(index / LINES_PER_BOOKMARK)?;
        self.text[start..].lines().nth(index % LINES_PER_BOOKMARK)
    }
}

fn from_utf16(bytes: &[u8], unit: fn([u8; 2]) -> u16) -> Option<String> {
    let (pairs, []) = bytes.as_chunks() else { return None };
    char::decode_utf16(pairs.iter().copied().map(unit)).collect::<Result<_, _>>().ok()
}
