//! A review as a comment on a pull request.

use super::{PlanReport, Review, place};
use crate::cli::effect;
use crate::fleet::Effect;
use crate::plan::Line;
use crate::text::{at_most, count, printable};

/// GitHub takes 65,536 characters. The rest is for whoever posts it.
const MOST_BYTES: usize = 60_000;
/// What the remarks, the warnings and the last lines may need of that.
const RESERVED: usize = 10_000;
const MOST_ROWS: usize = 30;
const LONGEST_CELL: usize = 1000;

/// Text that takes as many of its blocks as there is room for.
struct Comment {
    text: String,
    room: usize,
}

/// What opens gets the room first.
pub fn of(review: &Review) -> String {
    let mut comment = Comment { text: String::new(), room: at_most(MOST_BYTES - RESERVED) };
    for (heading, effects) in [("Opens", &review.opens), ("Closes", &review.closes)] {
        if !effects.is_empty() {
            comment.text += &format!("### {heading}\n\n| Hosts | Connections |\n|---|---|\n");
            let row = |it: &Effect| {
                format!("| {} | {} |\n", escaped(&place(it)), escaped(&it.connections))
            };
            comment.add(effects.iter().map(row), |hidden| format!("| and {hidden} more | |\n"));
            comment.text += "\n";
        }
    }
    comment
        .add(review.plans.iter().map(plan), |hidden| format!("... and {hidden} more plans.\n\n"));

    comment.room = comment.room.saturating_add(RESERVED / 2);
    let warnings = review.summary.warnings.iter().map(|warning| format!("Warning: {warning}"));
    let remarks = Vec::from_iter(review.remarks().into_iter().chain(warnings));
    comment.add(remarks.iter().map(|it| escaped(it) + "\n\n"), |hidden| {
        format!("... and {hidden} more.\n")
    });
    comment.text.trim_end().to_owned() + "\n"
}

impl Comment {
    /// `rest` words how many of `blocks` had no room.
    fn add(
        &mut self,
        mut blocks: impl ExactSizeIterator<Item = String>,
        rest: impl Fn(usize) -> String,
    ) {
        while let Some(block) = blocks.next() {
            let Some(room) = self.room.checked_sub(block.len()) else {
                return self.text += &rest(blocks.len() + 1);
            };
            self.room = room;
            self.text += &block;
        }
    }
}

fn plan(plan: &PlanReport) -> String {
    let cells = |line: &Line| {
        format!(
            "{} | {}",
            escaped(line.name.as_deref().unwrap_or_default()),
            escaped(&line.summary)
        )
    };
    let mut text = format!("### {}\n\n", escaped(&plan.title()));
    if !plan.additions.is_empty() {
        text += "**Applies by itself**\n\n| Name | Change |\n|---|---|\n";
        text += &rows(plan.additions.iter().map(cells));
    }
    let Some(staged) = &plan.staged else { return text };
    text += &format!("**Waits for approval: {}**\n\n", count(staged.removals, "removal"));
    if staged.suspect {
        text += &format!("**Suspect:** more than {}.\n\n", count(staged.threshold, "removal"));
    }
    text.extend(
        effect::of_plan(staged).filter(|_| staged.is_described).map(|it| escaped(&it) + "\n\n"),
    );
    text += "| Kind | Name | Change | Effect | Item |\n|---|---|---|---|---|\n";
    text + &rows(staged.items.iter().map(|item| {
        let effect = if item.is_described { effect::of_item(item) } else { effect::VARIES.into() };
        format!("{} | {} | {} | `{}`", item.kind, cells(&item.line), escaped(&effect), item.id)
    }))
}

fn rows(rows: impl ExactSizeIterator<Item = String>) -> String {
    let mut table = Comment { text: String::new(), room: at_most(MOST_BYTES / 4) };
    let all = rows.len();
    let shown = rows.take(at_most(MOST_ROWS)).map(|row| format!("| {row} |\n"));
    table.add(shown, |_| String::new());
    let hidden = all - table.text.lines().count();
    table.text + &if hidden > 0 { format!("| and {hidden} more |\n\n") } else { "\n".into() }
}

fn escaped(text: &str) -> String {
    let text = printable(text, at_most(LONGEST_CELL));
    text.chars()
        .flat_map(|c| "\\`*_[]<>|&~@#!$".contains(c).then_some('\\').into_iter().chain([c]))
        .collect()
}
