//! The text of one input file.

use std::num::NonZeroU32;
use std::sync::{Arc, OnceLock};

use encoding_rs::UTF_8;

use super::problem::printable;
use super::{Node, Problem, yaml};
use crate::policy::Place;

/// How many lines lie between two of a file's `bookmarks`.
const LINES_PER_BOOKMARK: usize = 64;

/// They come with text that is pasted from a web page or a chat, and look like plain spaces.
const NO_BREAK_SPACES: [char; 3] = ['\u{a0}', '\u{2007}', '\u{202f}'];

/// A named text, whatever editor saved it: no byte order mark, and `\n` ends every line.
#[derive(Debug, Default)]
pub struct File {
    name: Arc<str>,
    text: String,
    /// Where some lines start, so that quoting many of them does not take quadratic time.
    bookmarks: OnceLock<Vec<usize>>,
    /// The first line in which a no-break space stands where YAML needs a plain one.
    first_misspaced: OnceLock<Option<usize>>,
}

impl File {
    pub fn new(name: &str, text: &str) -> Self {
        let mut text = text.trim_start_matches('\u{feff}').to_owned();
        if text.contains('\r') {
            text = text.replace("\r\n", "\n").replace('\r', "\n");
        }
        Self { name: name.into(), text, ..Self::default() }
    }

    /// Takes UTF-8, or UTF-16 that starts with a byte order mark.
    pub fn decode(name: &str, bytes: impl AsRef<[u8]>) -> Result<Self, Problem> {
        let (file, damage) = Self::decode_lossy(name, bytes.as_ref());
        damage.map_or(Ok(file), Err)
    }

    /// The text with U+FFFD for whatever is malformed, and the problem if anything is.
    pub fn decode_lossy(name: &str, bytes: &[u8]) -> (Self, Option<Problem>) {
        let (text, encoding, is_malformed) = UTF_8.decode(bytes);
        let damage = is_malformed.then(|| {
            // The decoder does not say where, and a U+FFFD in the text may be the file's own.
            let mut lines = bytes.split(|byte| *byte == b'\n');
            let first_bad = lines.position(|line| str::from_utf8(line).is_err());
            let line = first_bad.filter(|_| encoding == UTF_8).map_or(0, |index| index + 1);
            let problem = Problem::in_file(name, "this is not UTF-8 text");
            Problem { line, ..problem.hint("save the file as UTF-8") }
        });
        (Self::new(name, &text), damage)
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn text(&self) -> &str {
        &self.text
    }

    /// Every YAML document in the file that is not empty.
    pub fn documents(&self) -> Result<Vec<Node<'_>>, Problem> {
        yaml::documents(self, &mut 0)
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
        let no_break_space = self.misspaced_line(line);
        Problem { file: self.name.clone(), line, excerpt, no_break_space, ..problem }
    }

    pub(super) fn is_oddly_indented(&self, line: usize) -> bool {
        self.line(line)
            .is_some_and(|text| text.trim_start_matches(' ').starts_with(NO_BREAK_SPACES))
    }

    /// The line whose no-break space may have caused a problem on `line`. It need not be that one.
    fn misspaced_line(&self, line: usize) -> Option<NonZeroU32> {
        fn code(line: &str) -> &str {
            line.split(" #")
                .next()
                .filter(|it| !it.trim_start().starts_with('#'))
                .unwrap_or_default()
        }
        let is_misspaced = |line: &str| {
            let Some((before, _)) = code(line).split_once(NO_BREAK_SPACES) else { return false };
            let before = before.trim_start_matches([' ', '-']);
            before.is_empty() || before.strip_suffix(':').is_some_and(|key| !key.contains(' '))
        };
        let found = match self.line(line).is_some_and(|text| code(text).contains(NO_BREAK_SPACES)) {
            true => line,
            false => {
                (*self.first_misspaced.get_or_init(|| self.text.lines().position(is_misspaced)))?
                    + 1
            }
        };
        NonZeroU32::new(found.try_into().ok()?)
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
