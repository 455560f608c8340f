//! List files as their publishers give them: one entry a line, JSON, or a table.

mod json;
mod table;

use crate::input::{Fields, File, Members, Node, Problem, Warnings};
use table::Column;

/// Where a file has its entries. Two fields or columns are the first and the last address.
pub enum Format {
    Lines,
    Json(Vec<String>),
    Table(Vec<Column>),
}

/// Takes an entry, with its line.
type Each<'a> = &'a mut dyn FnMut(usize, &str) -> Result<(), Problem>;

impl Format {
    /// Reads the keys `field` and `column`.
    pub fn stated(keys: &Fields) -> Result<Self, Problem> {
        let fields = keys.optional("field", |node| one_or_two(node, Node::string))?;
        let columns = keys.optional("column", |node| one_or_two(node, Column::stated))?;
        match (fields, columns) {
            (None, None) => Ok(Self::Lines),
            (Some(fields), None) => Ok(Self::Json(fields)),
            (None, Some(columns)) => Ok(Self::Table(columns)),
            (Some(_), Some(_)) => Err(keys
                .problem("a list file has a `field` or a `column`, not both")
                .hint("`field` reads JSON, and `column` reads a table")),
        }
    }

    /// Adds the entries of `file` to `members`. `count` is told of each, and may refuse it.
    pub fn read(
        &self,
        file: &File,
        members: &mut Members,
        warnings: &mut Warnings,
        mut count: impl FnMut() -> Result<(), Problem>,
    ) -> Result<(), Problem> {
        let mut add = |line, text: &str| {
            count().map_err(|problem| file.locate(line, problem))?;
            let locate = |problem| file.locate(line, problem);
            members.parse(text, warnings, locate).map_err(|it| self.advised(it, file))
        };
        let left_out = match self {
            Self::Lines => lines(file, &mut add).map(|()| None),
            Self::Json(fields) => json::entries(file, fields, &mut add),
            Self::Table(columns) => table::entries(file, columns, &mut add).map(|()| None),
        };
        left_out?.into_iter().for_each(|warning| warnings.add(|| warning));
        Ok(())
    }

    /// `problem` with the key that would read its line, if another than this one would.
    fn advised(&self, problem: Problem, file: &File) -> Problem {
        let key = json::key_for(file).or_else(|| table::key_for(file, problem.line));
        match key.filter(|key| Some(key) != self.key().as_ref()) {
            Some(key) => problem.hint(format!("to read this file, write `{key}` beside `file`")),
            None => problem,
        }
    }

    /// As a source states it.
    fn key(&self) -> Option<String> {
        match self {
            Self::Lines => None,
            Self::Json(fields) => Some(key("field", fields)),
            Self::Table(columns) => Some(key("column", columns)),
        }
    }
}

fn one_or_two<'a, T>(
    node: &Node<'a>,
    read: impl FnMut(&Node<'a>) -> Result<T, Problem>,
) -> Result<Vec<T>, Problem> {
    if node.list()?.len() > 2 {
        return Err(node
            .problem("this takes one value, or two for the first and the last address")
            .hint("to read several, name the file once for each"));
    }
    node.each(read)
}

fn lines(file: &File, each: Each<'_>) -> Result<(), Problem> {
    for (number, line) in (1..).zip(file.text().lines()) {
        let text = line.split(['#', ';']).next().unwrap_or_default().trim();
        if !text.is_empty() {
            each(number, text)?;
        }
    }
    Ok(())
}

fn is_member(text: &str) -> bool {
    Members::default().parse(text.trim(), &mut Warnings::default(), |it| it).is_ok()
}

/// Of one record's `values`, those that would be read: a first and a last address, or else the first
/// that is a member.
fn readable<K: Clone>(values: &[(K, &str)]) -> Vec<K> {
    let members = Vec::from_iter(values.iter().filter(|(_, text)| is_member(text)));
    match members[..] {
        [(a, first), (b, last), ..] if is_member(&format!("{first}-{last}")) => {
            vec![a.clone(), b.clone()]
        }
        [(b, last), (a, first)] if is_member(&format!("{first}-{last}")) => {
            vec![a.clone(), b.clone()]
        }
        _ => members.iter().take(1).map(|(key, _)| key.clone()).collect(),
    }
}

/// `column: 1`, `field: [start, end]`
fn key(name: &str, values: &[impl ToString]) -> String {
    let values = values.iter().map(|value| crate::render::yaml::scalar(&value.to_string()));
    format!("{name}: {}", crate::render::yaml::one_or_list(values))
}
