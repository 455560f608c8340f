//! Builds trees of nodes from the YAML parser's events.

use std::borrow::Cow;
use std::collections::{HashMap, HashSet};

use granit_parser::{Event, Parser, ScalarStyle, ScanError, StrInput, Tag};

use super::node::{Entry, Value};
use super::{File, Node, Problem};

const MAX_NESTING: usize = 32;
/// In all files that are read together, with each alias written out.
const MAX_VALUES: usize = 5_000_000;

/// The documents of `file` that are not empty. `values` counts those of all files so far.
pub fn documents<'a>(file: &'a File, values: &mut usize) -> Result<Vec<Node<'a>>, Problem> {
    let parser = Parser::new_from_str(file.text());
    let anchors = HashMap::new();
    let mut builder = Builder { file, parser, anchors, values: *values, deepest: 0 };
    let roots = std::iter::from_fn(|| builder.next_node(0).transpose());
    let filled = roots.filter(|root| !root.as_ref().is_ok_and(Node::is_null));
    let documents = refuse_nul(file).and_then(|()| filled.collect());
    *values = builder.values;
    documents
}

/// Parsers take a NUL for the end of the text, which would drop the rest unseen.
fn refuse_nul(file: &File) -> Result<(), Problem> {
    let Some((before, _)) = file.text().split_once('\0') else { return Ok(()) };
    let problem = Problem::new("the file holds a NUL byte").hint("save it as UTF-8 text");
    Err(file.locate(before.split('\n').count(), problem))
}

struct Builder<'a> {
    file: &'a File,
    parser: Parser<'a, StrInput<'a>>,
    anchors: HashMap<usize, Anchored<'a>>,
    /// Values so far, as if every alias were written out. Long text counts as several.
    values: usize,
    /// The greatest depth reached inside the node being built.
    deepest: usize,
}

#[derive(Clone)]
struct Anchored<'a> {
    node: Node<'a>,
    values: usize,
    height: usize,
}

impl<'a> Builder<'a> {
    /// The next node, or `None` at the end of the enclosing list, map or file.
    fn next_node(&mut self, depth: usize) -> Result<Option<Node<'a>>, Problem> {
        while let Some(event) = self.parser.next() {
            let (event, span) = event.map_err(|error| self.syntax_error(&error))?;
            match event {
                Event::SequenceEnd { .. } | Event::MappingEnd { .. } => break,
                event if event.is_node() => {
                    return self.node(event, span.start.line(), depth).map(Some);
                }
                _ => {}
            }
        }
        Ok(None)
    }

    fn node(&mut self, event: Event<'a>, line: usize, depth: usize) -> Result<Node<'a>, Problem> {
        let (anchor, tag) = (event.anchor_id(), event.tag());
        let untagged = tag.is_none();
        if let Some(tag) = tag {
            self.check_tag(tag, line)?;
        }
        let values_before = self.values;
        let deepest_outside = std::mem::replace(&mut self.deepest, depth);
        self.count(1, line)?;
        let value = match event {
            Event::Scalar { value, style, .. } => {
                self.count(value.len() / 64, line)?;
                scalar(value, untagged && matches!(style, ScalarStyle::Plain { .. }))
            }
            Event::SequenceStart { .. } => self.list(self.descend(depth + 1, line)?)?,
            Event::MappingStart { .. } => self.map(self.descend(depth + 1, line)?)?,
            alias => self.alias(alias.alias_id(), line, depth)?,
        };
        let node = Node { file: self.file, line, value };
        if let Some(anchor) = anchor {
            let (values, height) = (self.values - values_before, self.deepest - depth);
            self.anchors.insert(anchor, Anchored { node: node.clone(), values, height });
        }
        self.deepest = self.deepest.max(deepest_outside);
        Ok(node)
    }

    fn list(&mut self, depth: usize) -> Result<Value<'a>, Problem> {
        self.deepest = depth;
        let mut items = Vec::new();
        while let Some(item) = self.next_node(depth)? {
            items.push(item);
        }
        Ok(Value::List(items.into()))
    }

    fn map(&mut self, depth: usize) -> Result<Value<'a>, Problem> {
        self.deepest = depth;
        let mut entries = Vec::new();
        while let Some(key) = self.next_node(depth)? {
            // A key counts as part of its value.
            self.values -= 1;
            let line = key.line;
            let Value::Text(key) = key.value else {
                return Err(self
                    .problem(line, "a key must be plain text")
                    .hint("if `{{ ... }}` is meant for a template engine, render the file first"));
            };
            // The key would be read as if it stood further left, and so belong to something else.
            if key.starts_with(char::is_whitespace) && self.file.is_oddly_indented(line) {
                return Err(self.problem(line, "this line is not indented with plain spaces"));
            }
            let Some(mut value) = self.next_node(depth)? else { break };
            if value.is_null() {
                // The parser places a missing value at whatever comes next.
                value.line = line;
            }
            entries.push(Entry::new(key, line, value));
        }
        refuse_duplicates(&entries)?;
        Ok(Value::Map(merge(entries)?.into()))
    }

    fn alias(
        &mut self,
        id: Option<usize>,
        line: usize,
        depth: usize,
    ) -> Result<Value<'a>, Problem> {
        let Some(anchored) = id.and_then(|id| self.anchors.get(&id)).cloned() else {
            return Err(self.problem(line, "this alias refers to a value that contains it"));
        };
        self.deepest = self.descend(depth + anchored.height, line)?;
        // The alias itself has been counted as one.
        self.count(anchored.values - 1, line)?;
        Ok(anchored.node.value)
    }

    fn count(&mut self, values: usize, line: usize) -> Result<(), Problem> {
        self.values += values;
        if self.values > MAX_VALUES {
            let message =
                format!("the YAML has more than {MAX_VALUES} values, with aliases written out");
            return Err(self
                .problem(line, message)
                .hint("put long lists of addresses in list files, and name their sets"));
        }
        Ok(())
    }

    fn descend(&self, depth: usize, line: usize) -> Result<usize, Problem> {
        if depth > MAX_NESTING {
            return Err(self.problem(line, format!("nested more than {MAX_NESTING} levels deep")));
        }
        Ok(depth)
    }

    /// Ignoring a tag would read `from: ! 10.0.0.0/8` as the opposite of what was meant.
    fn check_tag(&self, tag: &Tag, line: usize) -> Result<(), Problem> {
        if matches!(tag.core_suffix(), Some("str" | "int" | "bool" | "seq" | "map")) {
            return Ok(());
        }
        Err(self
            .problem(line, "`!` starts a YAML tag, and tags are not supported")
            .hint("to leave traffic out of a rule, use `except`; to keep the `!`, use quotes"))
    }

    fn syntax_error(&self, error: &ScanError) -> Problem {
        let line = error.marker().line().clamp(1, self.file.text().lines().count().max(1));
        let problem = self.problem(line, format!("invalid YAML: {}", error.info()));
        let text = &problem.excerpt;
        let conflict = |line: &str| line.starts_with("<<<<<<< ");
        if self.file.text().lines().any(conflict) {
            problem.hint("the file holds an unresolved merge conflict")
        } else if text.contains('\t') {
            problem.hint("indent with spaces, not tabs")
        } else if text.contains('*') || text.contains("::") {
            problem.hint("put quotes around globs and IPv6 addresses")
        } else {
            problem
        }
    }

    fn problem(&self, line: usize, message: impl Into<String>) -> Problem {
        self.file.locate(line, Problem::new(message))
    }
}

fn scalar(text: Cow<'_, str>, plain: bool) -> Value<'_> {
    match &*text {
        "" | "~" | "null" | "Null" | "NULL" if plain => Value::Null,
        _ => Value::Text(text),
    }
}

fn refuse_duplicates(entries: &[Entry]) -> Result<(), Problem> {
    // Nearly every map is tiny, and comparing beats hashing there.
    let repeat = if entries.len() <= 16 {
        entries.iter().enumerate().find_map(|(index, entry)| {
            Some((entries[..index].iter().find(|earlier| earlier.is(entry.key()))?, entry))
        })
    } else {
        let mut seen = HashMap::new();
        entries.iter().find_map(|entry| Some((seen.insert(entry.lowercase_key(), entry)?, entry)))
    };
    let Some((first, second)) = repeat else { return Ok(()) };
    let problem = match (first.line, second.line) {
        (a, b) if a == b => format!("duplicate key `{}`, twice on line {a}", second.key()),
        (a, b) => format!("duplicate key `{}`, on line {a} and line {b}", second.key()),
    };
    Err(second.problem(problem).hint("keep one of them; several values go in one list"))
}

/// Replaces `<<` with the entries of the maps that it names. The map's own keys win.
fn merge(mut entries: Vec<Entry<'_>>) -> Result<Vec<Entry<'_>>, Problem> {
    let Some(index) = entries.iter().position(|entry| entry.is("<<")) else { return Ok(entries) };
    let bases = entries.remove(index).value;
    let mut taken: HashSet<_> = entries.iter().map(Entry::lowercase_key).collect();
    for base in bases.list()? {
        let inherited = base.entries()?.iter().filter(|entry| taken.insert(entry.lowercase_key()));
        entries.extend(inherited.cloned());
    }
    Ok(entries)
}
