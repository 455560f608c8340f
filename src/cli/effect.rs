//! What approving an item or a whole plan does, and which commit asked for it, in sentences.

use crate::agent::report::{ItemReport, StagedReport};
use crate::plan::records::Blame;
use crate::plan::{Besides, Kind};

/// For a plan that several hosts share.
pub const VARIES: &str =
    "Not the same on all of these hosts, or not worked out: see what opens and closes, above.";

pub fn of_item(item: &ItemReport) -> String {
    match (sentences([&item.closes, &item.opens], &item.besides), item.besides.is_share) {
        (Some(effect), false) => effect,
        (Some(effect), true) => format!("As part of the whole plan: {effect}"),
        (None, false) => "Changes no verdict: another rule or the default covers it.".into(),
        (None, true) => "No effect as part of the whole plan. Its effect alone is unknown.".into(),
    }
}

/// `None` for a plan of one item, which says the same itself.
pub fn of_plan(staged: &StagedReport) -> Option<String> {
    let effect = match sentences([&staged.closes, &staged.opens], &staged.besides) {
        _ if !staged.is_described => "Its effect is unknown.".into(),
        Some(effect) => effect,
        None => "Every packet keeps its verdict.".into(),
    };
    let items = staged.items.iter().filter(|item| item.kind != Kind::Unpin);
    (items.count() > 1).then(|| format!("The plan as a whole: {effect}"))
}

pub fn cause(kind: Kind, blame: &Blame) -> Option<String> {
    let (did, had) = match kind {
        Kind::Remove => ("Removed in", "Already gone in"),
        _ => ("Asked for in", "Already asked for in"),
    };
    let Some(commit) = &blame.commit else {
        let oldest = blame.no_later_than.as_ref()?;
        return Some(format!("{had} {oldest:.7}; the commit that did it is unknown."));
    };
    Some(match blame.author.as_ref().zip(blame.subject.as_ref()) {
        Some((author, subject)) => format!("{did} {commit:.7} by {author}: {subject}"),
        None => format!("{did} {commit:.7}."),
    })
}

/// `None` if there is no effect.
fn sentences([closes, opens]: [&Option<String>; 2], besides: &Besides) -> Option<String> {
    let parts = [
        ("Closes", closes),
        ("Opens", opens),
        ("Together with other items, closes", &besides.closes_together),
        ("Together with other items, opens", &besides.opens_together),
        ("Drops these packets, even of allowed flows:", &besides.drops),
        ("Lets these packets pass:", &besides.passes),
        ("Closes the data connections that a helper lets in for", &besides.unhelps),
    ];
    let parts =
        parts.into_iter().filter_map(|(verb, what)| Some(format!("{verb} {}.", what.as_ref()?)));
    let crowding = "Lets more senders use up a shared limit, which can shut out its present users.";
    parts
        .chain(besides.crowds_a_limit.then(|| crowding.into()))
        .reduce(|all, next| all + " " + &next)
}
