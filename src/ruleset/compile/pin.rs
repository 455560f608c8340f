//! A pin as kernel rules: accepts at the head of the policy, and counters around every table.

use super::cases::{Case, View, cases};
use super::condition;
use super::names::{PIN_COMMENT, Slot, after_chain, base_chain, before_chain, opposite};
use super::senders::unanswered;
use super::{Draft, LOOPBACK};
use crate::policy::{Action, Pin};
use crate::render::InWords;
use crate::ruleset::{Chain, Expr, Role, SetUpdate, Source};
use crate::traffic::{Direction, Family, Protocol, State};

pub fn compile(pin: &Pin) -> Draft {
    let mut draft = Draft::new(
        Role::Pin,
        pin.name.to_string(),
        Action::Allow,
        format!("pin {}", pin.matches.in_words()),
    );
    for &direction in &pin.matches.directions {
        accepts(&mut draft, pin, direction);
        counters(&mut draft, pin, direction);
    }
    draft
}

fn accepts(draft: &mut Draft, pin: &Pin, direction: Direction) {
    let comment = format!("{PIN_COMMENT}{}", pin.name);
    let mut accept = |direction, exprs| {
        draft.add(base_chain(direction), Slot::Pin as u32, exprs, [Expr::ACCEPT], &comment)
    };

    cases(&pin.matches, direction, View::Request)
        .into_iter()
        .for_each(|case| accept(direction, case.exprs));
    for case in cases(&pin.matches, direction, View::Reply) {
        // Replies pass without conntrack, but a pinned source port must not open anything new.
        let not_opening = match case.protocol {
            Some(Protocol::TCP) => condition::opens_tcp(false),
            _ => condition::in_states(&[
                State::Invalid,
                State::Established,
                State::Related,
                State::Untracked,
            ]),
        };
        accept(opposite(direction), [case.exprs, not_opening].concat());
    }
    for passing in after_nat(direction) {
        dialled(pin, direction, View::DialledRequest)
            .into_iter()
            .for_each(|case| accept(passing, case.exprs));
        dialled(pin, direction, View::DialledReply)
            .into_iter()
            .for_each(|case| accept(opposite(passing), case.exprs));
    }
}

fn counters(draft: &mut Draft, pin: &Pin, direction: Direction) {
    let requests = cases(&pin.matches, direction, View::Request);
    // Loopback is not counted: a local health check would hide that everyone else is dropped.
    let remote = match direction {
        Direction::Outbound => condition::differs(Source::OUT_INTERFACE, &LOOPBACK),
        _ => condition::differs(Source::IN_INTERFACE, &LOOPBACK),
    };
    let mut count = |chain: Chain, case: &Case, extra: &[Expr], op| {
        let opening = if case.protocol == Some(Protocol::TCP) {
            condition::opens_tcp(true)
        } else {
            Vec::new()
        };
        let comment = format!("{PIN_COMMENT}{}", pin.name);
        for family in
            Family::ALL.into_iter().filter(|family| case.family.is_none_or(|only| only == *family))
        {
            let in_family =
                if case.family.is_none() { condition::family(family) } else { Vec::new() };
            let exprs = [&remote, &in_family, &case.with_protocol_test(&opening), extra].concat();
            // The sender is noted after the counter, because a full set ends the rule.
            let noted = condition::note_sender(
                family,
                &unanswered(pin.name.as_str(), family),
                op,
                Vec::new(),
            );
            draft.add_protected(chain.clone(), exprs, noted, &comment);
        }
    };

    let for_us = if direction == Direction::Inbound {
        condition::is_local(Source::TO_TYPE)
    } else {
        Vec::new()
    };
    for case in &requests {
        count(before_chain(direction), case, &for_us, SetUpdate::UPDATE);
        count(after_chain(direction), case, &[], SetUpdate::DELETE);
    }
    for passing in after_nat(direction) {
        for case in dialled(pin, direction, View::DialledRequest) {
            count(after_chain(passing), &case, &[], SetUpdate::DELETE);
        }
    }
}

/// The cases for connections whose destination was rewritten.
fn dialled(pin: &Pin, direction: Direction, view: View) -> Vec<Case> {
    let is_reply = u8::from(view == View::DialledReply);
    let rewritten =
        [condition::after_dnat(), condition::equals(Source::CT_DIRECTION, &[is_reply])].concat();
    let cases = cases(&pin.matches, direction, view).into_iter();
    cases.map(|case| Case { exprs: [rewritten.clone(), case.exprs].concat(), ..case }).collect()
}

/// A connection to this host is forwarded once DNAT sends it to a container.
fn after_nat(direction: Direction) -> Vec<Direction> {
    if direction == Direction::Inbound {
        vec![direction, Direction::Forward]
    } else {
        vec![direction]
    }
}
