//! A review for a terminal.

use super::{Review, place};
use crate::cli::output::{bold, red, yellow};
use crate::cli::show;
use crate::fleet::Effect;

pub fn of(review: &Review) -> String {
    let effects = |heading: String, effects: &[Effect]| {
        let lines =
            effects.iter().map(|it| vec![format!("  on {}: {}", place(it), it.connections)]);
        show::section(heading, lines)
    };
    let mut sections =
        vec![effects(red("Opens"), &review.opens), effects(yellow(bold("Closes")), &review.closes)];
    let plans = review.plans.iter().map(|plan| {
        let lines = show::difference(&plan.additions, plan.staged.as_ref());
        let indented = lines.iter().flat_map(|line| line.lines()).map(|line| format!("  {line}"));
        [String::new(), bold(plan.title())].into_iter().chain(indented).collect()
    });
    // Each plan starts with the empty line that parts it from what stands above.
    sections.push(show::section(String::new(), plans).into_iter().skip(2).collect());
    sections.push(review.remarks());
    show::joined(sections)
}
