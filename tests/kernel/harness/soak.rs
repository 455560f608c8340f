//! The long versions of the tests, which `make soak` runs.

use std::io::{self, Write};

const FIGURE: &str = "figure: ";

/// How many kills, or applies, a soak asks for.
pub fn soak_size() -> Option<usize> {
    let size = std::env::var("FWAGENT_TEST_SOAK").ok()?;
    Some(size.parse().expect("FWAGENT_TEST_SOAK is a whole number"))
}

/// A result for the soak to print.
pub fn figure(text: &str) {
    eprintln!("{FIGURE}{text}");
}

/// Prints the figures among a test's output, past the capture that hides the rest.
pub(super) fn show_figures(test: &str, output: &str) {
    for text in output.lines().filter_map(|line| line.strip_prefix(FIGURE)) {
        writeln!(io::stdout().lock(), "{test}: {text}").unwrap();
    }
}
