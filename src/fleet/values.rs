//! The values of a label that some patterns tell apart.

use std::collections::{BTreeSet, VecDeque};

use crate::policy::hosts::is_glob;

/// Globs such as `*a*` can meet in ways that double with each one.
const MOST_STATES: usize = 50_000;

/// How far each glob that can still match has got: its index, and the characters behind it.
type State = BTreeSet<(usize, usize)>;

/// Each literal, and one other value for each choice of globs that some value fits. The flag says
/// whether those are all.
pub fn distinct(patterns: &BTreeSet<&str>) -> (Vec<String>, bool) {
    let (globs, literals): (Vec<&str>, Vec<&str>) = patterns.iter().partition(|it| is_glob(it));
    let globs = Vec::from_iter(globs.iter().map(|glob| Vec::from_iter(glob.chars())));
    // It stands for every character that no pattern has, and keeps a value from being a literal.
    let used = BTreeSet::from_iter(patterns.iter().flat_map(|pattern| pattern.chars()));
    let filler = "xzq_".chars().chain('à'..).find(|it| !used.contains(it)).unwrap_or('x');

    let mut values = Vec::from_iter(literals.iter().map(|literal| literal.to_string()));
    let start = closure((0..globs.len()).map(|glob| (glob, 0)), &globs);
    let mut waiting = VecDeque::from([(start, String::new())]);
    // A value that fits no glob is as good as none.
    let (mut seen, mut choices) = (BTreeSet::new(), BTreeSet::from([Vec::new()]));
    while let Some((state, text)) = waiting.pop_front() {
        let ahead = state.iter().filter_map(|&(glob, at)| globs[glob].get(at).copied());
        let letters = BTreeSet::from_iter(ahead.filter(|it| !matches!(it, '*' | '?')));
        for letter in [filler].into_iter().chain(letters) {
            let (next, text) = (advance(&state, letter, &globs), format!("{text}{letter}"));
            if next.is_empty() || !seen.insert((next.clone(), text.contains(filler))) {
                continue;
            }
            if seen.len() > MOST_STATES {
                return (values, false);
            }
            let fitted = next.iter().filter(|&&(glob, at)| at == globs[glob].len());
            if !patterns.contains(&*text) && choices.insert(Vec::from_iter(fitted.map(|it| it.0))) {
                values.push(text.clone());
            }
            waiting.push_back((next, text));
        }
    }
    (values, true)
}

fn advance(state: &State, letter: char, globs: &[Vec<char>]) -> State {
    let moved = state.iter().filter_map(|&(glob, at)| match *globs[glob].get(at)? {
        '*' => Some((glob, at)),
        wanted => (wanted == '?' || wanted == letter).then_some((glob, at + 1)),
    });
    closure(moved, globs)
}

/// A `*` may also match nothing.
fn closure(places: impl Iterator<Item = (usize, usize)>, globs: &[Vec<char>]) -> State {
    let skipping = |(glob, at): (usize, usize)| {
        let stars = globs[glob][at..].iter().take_while(|it| **it == '*').count();
        (at..=at + stars).map(move |at| (glob, at))
    };
    places.flat_map(skipping).collect()
}
