//! The text of one input file.

use std::sync::Arc;

use super::problem::printable;
use super::{Node, Problem, yaml};
use crate::policy::Place;

/// A named text, whatever editor saved it: no byte order mark, and `\n` ends every line.
#[derive(Debug, Default)]
pub struct File {
    name: Arc<str>,
    text: String,
}

impl File {
    pub fn new(name: &str, text: &str) -> Self {
        let text = text.trim_start_matches('\u{feff}');
        let text = if text.contains('\r') {
            text.replace("\r\n", "\n").replace('\r', "\n")
        } else {
            text.to_owned()
        };
        Self { name: name.into(), text }
    }

    /// Takes UTF-8, or UTF-16 that starts with a byte order mark.
    pub fn decode(name: &str, bytes: &[u8]) -> Result<Self, Problem> {
        let unreadable = |line| Problem {
            line,
            ..Problem::in_file(name, "this is not UTF-8 text").hint("save the file as UTF-8")
        };
        let utf16 = |unit: fn([u8; 2]) -> u16| {
            let (pairs, odd_byte) = bytes.as_chunks();
            let units = Vec::from_iter(pairs.iter().copied().map(unit));
            let text = String::from_utf16(&units).ok().filter(|_| odd_byte.is_empty());
            text.map(|text| Self::new(name, &text)).ok_or_else(|| unreadable(0))
        };
        match bytes {
            [0xff, 0xfe, ..] => utf16(u16::from_le_bytes),
            [0xfe, 0xff, ..] => utf16(u16::from_be_bytes),
            _ => str::from_utf8(bytes).map(|text| Self::new(name, text)).map_err(|error| {
                unreadable(bytes[..error.valid_up_to()].split(|&byte| byte == b'\n').count())
            }),
        }
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn text(&self) -> &str {
        &self.text
    }

    /// Every YAML document in the file that is not empty.
    pub fn documents(&self) -> Result<Vec<Node<'_>>, Problem> {
        yaml::documents(self)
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
        let text = line.checked_sub(1).and_then(|index| self.text.lines().nth(index));
        let excerpt = printable(text.unwrap_or_default().trim_end());
        Problem { file: self.name.clone(), line, excerpt, ..problem }
    }
}
