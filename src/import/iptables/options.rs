//! Splits a line into options and their values.

use crate::input::Problem;

/// Their value is free text, which may look like an option.
const TEXTS: &[&str] =
    &["--comment", "--log-prefix", "--nflog-prefix", "--ulog-prefix", "--string"];

pub struct Word {
    text: String,
    is_quoted: bool,
}

#[derive(Clone, PartialEq)]
pub struct Opt {
    pub name: String,
    pub negated: bool,
    pub values: Vec<String>,
}

impl Word {
    pub fn is_counters(&self) -> bool {
        self.text.starts_with('[') && self.text.ends_with(']')
    }

    fn is_option(&self) -> bool {
        !self.is_quoted && self.text.starts_with('-') && self.text.len() > 1
    }

    fn is_negation(&self) -> bool {
        !self.is_quoted && self.text == "!"
    }
}

impl Opt {
    pub fn value(&self) -> Result<&str, Problem> {
        match &self.values[..] {
            [only] => Ok(only),
            _ => Err(Problem::new(format!("`--{}` takes one value", self.name))),
        }
    }
}

/// As a shell would, except that an apostrophe within a word is just that.
pub fn words(line: &str) -> Result<Vec<Word>, Problem> {
    let (mut words, mut chars) = (Vec::new(), line.chars().peekable());
    loop {
        while chars.next_if(char::is_ascii_whitespace).is_some() {}
        if chars.peek().is_none() {
            return Ok(words);
        }
        let mut word = Word { text: String::new(), is_quoted: false };
        let mut quote = None;
        while let Some(c) = chars.next_if(|c| quote.is_some() || !c.is_ascii_whitespace()) {
            match (quote, c) {
                (Some(open), _) if open == c => quote = None,
                (Some('"') | None, '\\') => word.text.extend(chars.next()),
                (None, '"') => (quote, word.is_quoted) = (Some(c), true),
                (None, '\'') if word.text.is_empty() || word.is_quoted => {
                    (quote, word.is_quoted) = (Some(c), true);
                }
                _ => word.text.push(c),
            }
        }
        if quote.is_some() {
            return Err(Problem::new("a quote is never closed"));
        }
        words.push(word);
    }
}

/// Takes both `! -s ADDRESS` and the older `-s ! ADDRESS`.
pub fn parse(words: Vec<Word>) -> Result<Vec<Opt>, Problem> {
    let (mut options, mut words) = (Vec::<Opt>::new(), words.into_iter().peekable());
    let mut negated = false;
    while let Some(word) = words.next() {
        let awaiting = options.last_mut().filter(|option| option.values.is_empty());
        match awaiting {
            Some(option) if TEXTS.contains(&&*option.name) => option.values.push(word.text),
            Some(option)
                if word.is_negation() && words.peek().is_some_and(|next| !next.is_option()) =>
            {
                option.negated = true;
            }
            _ if word.is_negation() && !negated => negated = true,
            _ if word.is_option() => {
                // A short option's value may follow at once, as in `-jACCEPT`.
                let (name, value) = match word.text.starts_with("--") {
                    true => word.text.split_once('=').unzip(),
                    false => {
                        word.text.split_at_checked(2).filter(|(_, value)| !value.is_empty()).unzip()
                    }
                };
                let (name, values) =
                    (name.unwrap_or(&word.text).into(), Vec::from_iter(value.map(String::from)));
                options.push(Opt { name, negated: std::mem::take(&mut negated), values });
            }
            _ => match options.last_mut().filter(|_| !negated) {
                Some(option) => option.values.push(word.text),
                None => {
                    return Err(Problem::new(format!("expected an option, not `{}`", word.text)));
                }
            },
        }
    }
    if negated { Err(Problem::new("nothing follows the `!`")) } else { Ok(options) }
}
