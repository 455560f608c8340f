//! A list file that is one JSON value, or one on each line.

use serde_json::{Deserializer, Map, Value};

use super::{Each, Format, is_member, key, readable, table};
use crate::input::{File, Problem};

/// The field that stands for a document which is itself a list of addresses.
const WHOLE: &str = ".";

/// Looks for the wanted fields in every object of a file.
struct Search<'a, 'e> {
    file: &'a File,
    fields: &'a [String],
    each: Each<'e>,
    /// The line and the byte at which the value in hand starts.
    start: (usize, usize),
    has_found_any: bool,
    /// An address of a record that lacks the fields, though its neighbours have them.
    left_out: Option<String>,
}

/// Gives a warning if some records have their address in another field.
pub fn entries(file: &File, fields: &[String], each: Each<'_>) -> Result<Option<Problem>, Problem> {
    let mut search =
        Search { file, fields, each, start: (1, 0), has_found_any: false, left_out: None };
    let (mut values, mut is_empty) = (Deserializer::from_str(file.text()).into_iter(), None);
    while let Some(value) = values.next() {
        let value: Value = value.map_err(|error| not_json(file, &error))?;
        *is_empty.get_or_insert(true) &= value.as_array().is_some_and(Vec::is_empty);
        if fields == [WHOLE] {
            search.take(&value)?;
        } else {
            search.among(std::slice::from_ref(&value), true)?;
        }
        let ((line, start), end) = (search.start, values.byte_offset());
        search.start = (line + file.text()[start..end].matches('\n').count(), end);
    }
    let named = key("field", fields);
    if !search.has_found_any && is_empty != Some(true) {
        let problem = file.locate(1, Problem::new(format!("no record has `{named}`")));
        return Err(Format::Lines.advised(problem, file));
    }
    Ok(search.left_out.map(|address| {
        let message = format!("`{named}` leaves out records, such as the one with `{address}`");
        let problem = Problem::new(message).hint("name the file once more, with their field");
        file.locate(1 + lines_before(file.text(), &address), problem)
    }))
}

/// The `field` key that would read the first address of `file`, if that is JSON.
pub fn key_for(file: &File) -> Option<String> {
    let values = Deserializer::from_str(file.text()).into_iter::<Value>().map_while(Result::ok);
    let mut documents = values.take_while(|value| value.is_object() || value.is_array());
    let fields = documents.find_map(|value| match first_text(&value).is_some_and(is_member) {
        true => Some(vec![WHOLE.into()]),
        false => fields_in(&value),
    });
    fields.map(|fields| key("field", &fields))
}

impl Search<'_, '_> {
    /// `records` are neighbours: the items of one list or, if `is_top`, one of the file's values.
    fn among(&mut self, records: &[Value], is_top: bool) -> Result<(), Problem> {
        let has_field = |record: &Value| record.get(&self.fields[0]).is_some();
        let is_expected = is_top || records.iter().any(has_field);
        for record in records {
            match record {
                Value::Object(object) => self.within(object, is_expected)?,
                Value::Array(items) => self.among(items, false)?,
                _ => {}
            }
        }
        Ok(())
    }

    fn within(&mut self, object: &Map<String, Value>, is_expected: bool) -> Result<(), Problem> {
        match Vec::from_iter(self.fields.iter().filter_map(|field| object.get(field)))[..] {
            [] => {
                let mut texts = object.values().filter_map(Value::as_str);
                if is_expected && self.left_out.is_none() {
                    self.left_out = texts.find(|text| is_member(text)).map(String::from);
                }
                object.values().try_for_each(|it| self.among(std::slice::from_ref(it), false))
            }
            [only] if self.fields.len() == 1 => self.take(only),
            [Value::String(first), Value::String(last)] => {
                self.add(&format!("{first}-{last}"), first)
            }
            ref found => {
                let message = "this record lacks its first or its last address";
                let near = found.iter().find_map(|value| value.as_str()).unwrap_or_default();
                Err(self.file.locate(self.line_of(near), Problem::new(message)))
            }
        }
    }

    /// A field's value is one entry, or a list of them.
    fn take(&mut self, value: &Value) -> Result<(), Problem> {
        self.has_found_any = true;
        match value {
            Value::String(text) => self.add(text, text),
            Value::Array(items) => items.iter().try_for_each(|item| self.take(item)),
            other => self.add(&format!("{:.60}", other.to_string()), ""),
        }
    }

    /// `written` is a part of the entry that stands so in the file.
    fn add(&mut self, entry: &str, written: &str) -> Result<(), Problem> {
        self.has_found_any = true;
        // The parser keeps no lines, and searching for each would be slow, so only an error gets its own.
        let line = if is_member(entry) { self.start.0 } else { self.line_of(written) };
        let starts_later = self.file.text()[self.start.1..].starts_with(['\n', '\r']);
        (self.each)(line.max(self.start.0 + usize::from(starts_later)), entry.trim())
    }

    fn line_of(&self, written: &str) -> usize {
        self.start.0 + lines_before(&self.file.text()[self.start.1..], written)
    }
}

/// How many line ends come before the string `written` in `text`, or else before its first value.
fn lines_before(text: &str, written: &str) -> usize {
    let at = text.find(&format!("\"{written}\"")).unwrap_or(text.len() - text.trim_start().len());
    text[..at].matches('\n').count()
}

fn not_json(file: &File, error: &serde_json::Error) -> Problem {
    let why = error.to_string();
    let why = why.split(" at line ").next().unwrap_or_default();
    let line = error.line().max(1);
    let hint = match table::key_for(file, line) {
        _ if error.is_eof() => "the file ends too soon; was its download cut short?".into(),
        Some(key) => format!("to read a table, write `{key}` instead of `field`"),
        None => "a file with one entry a line needs no `field`".into(),
    };
    file.locate(line, Problem::new(format!("this is not JSON: {why}")).hint(hint))
}

/// The fields of the first object, at any depth, that has an address.
fn fields_in(value: &Value) -> Option<Vec<String>> {
    let Value::Object(object) = value else { return value.as_array()?.iter().find_map(fields_in) };
    let texts =
        object.iter().filter_map(|(field, value)| Some((field.clone(), first_text(value)?)));
    let own = readable(&Vec::from_iter(texts));
    if own.is_empty() { object.values().find_map(fields_in) } else { Some(own) }
}

fn first_text(value: &Value) -> Option<&str> {
    value.as_str().or_else(|| value.get(0)?.as_str())
}
