//! A list file whose lines are the rows of a table.

use std::fmt;

use csv_core::{ReadFieldResult, Reader, ReaderBuilder};

use super::{Each, Format, is_member, key, readable};
use crate::input::{File, Node, Problem};

pub enum Column {
    /// The first is 1.
    Numbered(usize),
    /// By its heading.
    Named(String),
}

struct Row {
    line: usize,
    cells: Vec<String>,
}

impl Column {
    pub fn stated(node: &Node) -> Result<Self, Problem> {
        if !node.text()?.bytes().all(|byte| byte.is_ascii_digit()) {
            return node.string().map(Self::Named);
        }
        match node.number()? {
            0 => Err(node.problem("there is no column 0").hint("the first column is 1")),
            number => Ok(Self::Numbered(number)),
        }
    }

    fn position(&self, headings: &[String]) -> Option<usize> {
        match self {
            Self::Numbered(number) => Some(number - 1),
            Self::Named(name) => headings.iter().position(|it| it.eq_ignore_ascii_case(name)),
        }
    }
}

impl fmt::Display for Column {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Numbered(number) => number.fmt(f),
            Self::Named(name) => f.write_str(name),
        }
    }
}

pub fn entries(file: &File, columns: &[Column], each: Each<'_>) -> Result<(), Problem> {
    let mut rows = rows(file).peekable();
    let Some(first) = rows.peek().map(|row| row.line) else { return Ok(()) };
    let headings = rows.next_if(Row::is_headings).map(|row| row.cells).unwrap_or_default();
    let lacking = |column: &Column, line, example| {
        let problem = Problem::new(format!("there is no column `{column}`"));
        let advised = Format::Lines.advised(file.locate(example, problem.clone()), file);
        file.locate(line, Problem { hint: advised.hint, ..problem })
    };
    // An error page of one line would pass for the headings of an empty table.
    if rows.peek().is_none() && matches!(columns, [Column::Numbered(_), ..]) {
        let problem = Problem::new("this line has no address, and no row follows it");
        return Err(file.locate(
            first,
            problem.hint("for a table that may be empty, name the column by its heading"),
        ));
    }
    let example = rows.peek().map_or(first, |row| row.line);
    let position = |it: &Column| it.position(&headings).ok_or_else(|| lacking(it, first, example));
    let positions: Vec<_> = columns.iter().map(position).collect::<Result<_, _>>()?;
    for Row { line, cells } in rows {
        let cell = |(at, column): (&usize, _)| {
            cells.get(*at).map(String::as_str).ok_or_else(|| lacking(column, line, line))
        };
        let ends: Vec<_> = positions.iter().zip(columns).map(cell).collect::<Result<_, _>>()?;
        each(line, &ends.join("-"))?;
    }
    Ok(())
}

/// The `column` key that would read the row on this `line`, or the one under it if that has headings.
pub fn key_for(file: &File, line: usize) -> Option<String> {
    let mut rows = rows(file).peekable();
    rows.next_if(Row::is_headings);
    let row = rows.find(|row| row.line >= line).filter(|row| row.cells.len() > 1)?;
    let columns = readable(&Vec::from_iter((1..).zip(row.cells.iter().map(String::as_str))));
    (!columns.is_empty()).then(|| key("column", &columns))
}

impl Row {
    /// A mistyped address must not pass for a heading, so a heading starts with no digit.
    fn is_headings(&self) -> bool {
        let is_heading =
            |cell: &String| !cell.starts_with(|c: char| c.is_ascii_digit()) && !cell.contains("::");
        self.cells.iter().all(|cell| is_heading(cell) && !is_member(cell))
    }
}

/// The first row says how cells are separated.
fn rows(file: &File) -> impl Iterator<Item = Row> {
    let mut lines = file.text().lines().map(str::trim_start);
    let first = lines.find(|line| has_cells(line)).unwrap_or_default();
    let separates = |byte: &u8| first.split('"').step_by(2).any(|it| it.as_bytes().contains(byte));
    let separator = b"\t,;|".iter().copied().find(separates).unwrap_or(b' ');
    let mut parser = ReaderBuilder::new().delimiter(separator).build();
    let lines = (1..).zip(file.text().lines()).filter(|(_, line)| has_cells(line.trim_start()));
    lines.map(move |(line, text)| {
        let mut cells = cells(&mut parser, text);
        cells.retain(|cell| separator != b' ' || !cell.is_empty());
        Row { line, cells }
    })
}

/// Each line is parsed by itself, so that an open quote cannot swallow the entries that follow it.
fn cells(parser: &mut Reader, line: &str) -> Vec<String> {
    let (mut input, mut cell, mut filled) = (line.as_bytes(), vec![0; line.len() + 1], 0);
    let mut cells = Vec::new();
    parser.reset();
    loop {
        let (result, read, written) = parser.read_field(input, &mut cell[filled..]);
        (input, filled) = (&input[read..], filled + written);
        match result {
            ReadFieldResult::InputEmpty => {}
            ReadFieldResult::Field { .. } => {
                let text = String::from_utf8_lossy(&cell[..std::mem::take(&mut filled)]);
                cells.push(text.trim().trim_matches('"').into());
            }
            ReadFieldResult::End | ReadFieldResult::OutputFull => return cells,
        }
    }
}

fn has_cells(line: &str) -> bool {
    !line.starts_with(['#', ';']) && !line.trim_matches([',', ' ', '\t', '|']).is_empty()
}
