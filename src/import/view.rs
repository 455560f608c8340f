//! How a rule's tests read at one point of a packet's way, in terms of the packet as it was dialled.
//!
//! DNAT is followed by changing the tests and not the packets. So a packet keeps its identity, and a
//! port that DNAT leaves alone stays tied to the dialled one.

use super::facts;
use crate::policy::Translation;
use crate::ruleset::{AddressType, Hook, Source, shared_field};
use crate::traffic::{Direction, Family, Field, STATUS_DNAT, Traffic};

/// What has happened to a packet's destination by now.
#[derive(Clone, Copy)]
pub enum History {
    AsDialled,
    /// DNAT has done this. If the translation is not known, some other program's has.
    Diverted(Translation),
    /// It has had DNAT, and goes by its new address and port.
    Published,
}

pub struct View {
    /// What is known of `known`.
    facts: Traffic,
    known: Vec<Field>,
    /// The fields that a source cannot test here, each with an unnamed one to read in its place.
    hidden: Vec<(Field, Field)>,
}

impl View {
    /// `direction` is the one in which the packet goes by now.
    pub fn new(direction: Direction, history: History) -> Self {
        let mut view = Self { facts: Traffic::EVERYTHING, known: Vec::new(), hidden: Vec::new() };
        if direction == Direction::Outbound {
            view.know(Field::IN_IPSEC, &Field::IN_IPSEC.is(0u8));
        } else {
            view.known.extend(facts::OWNER.into_iter().chain([facts::has_socket()]));
            view.facts = facts::ownerless();
        }
        let is_by_others = matches!(history, History::Diverted(it) if !it.is_known);
        let status = if matches!(history, History::AsDialled) { 0 } else { STATUS_DNAT };
        view.know(facts::is_diverted_by_others(), &facts::is_diverted_by_others().is(is_by_others));
        view.know(Field::STATUS, &Field::STATUS.is(status));
        match history {
            History::AsDialled => {}
            History::Diverted(translation) => view.divert(direction, translation),
            History::Published => {
                view.hide(Field::DIALLED_PORT);
                view.hide(Field::dialled(Family::V6));
            }
        }
        view
    }

    /// The same in the chains of `hook`.
    pub fn at(hook: &Hook, direction: Direction, history: History) -> Self {
        let mut view = Self::new(direction, history);
        if hook.is_before_routing() {
            view.know(Field::OUT_INTERFACE, &Field::OUT_INTERFACE.is(0u8));
        }
        // An entry of `nat` tells local addresses from others just as the original does.
        if hook.is_nat() && hook.is_before_routing() {
            view.know_target(direction);
        }
        match hook.is_nat() && hook.number == Hook::POSTROUTING {
            _ if direction == Direction::Outbound => {}
            true => view.hide(Field::IN_IPSEC),
            false => view.hide(Field::OUT_IPSEC),
        }
        view
    }

    /// The same behind source NAT, which is not followed.
    pub fn with_any_sender(mut self) -> Self {
        [Field::from(Family::V6), Field::SOURCE_PORT, Field::STATUS]
            .into_iter()
            .for_each(|it| self.hide(it));
        self
    }

    pub fn read(&self, test: &Traffic) -> Traffic {
        test.read_from(&self.hidden).given(&self.facts, &self.known).dialled_as_header()
    }

    /// Whether `test` reads a field that a source cannot test here.
    pub fn hides(&self, test: &Traffic) -> bool {
        self.hidden.iter().any(|(field, _)| test.tests(&[*field]))
    }

    fn divert(&mut self, direction: Direction, translation: Translation) {
        self.know(Field::DIRECTION, &Field::DIRECTION.is(direction as u8));
        self.know_target(direction);
        if direction == Direction::Inbound {
            self.know(Field::OUT_INTERFACE, &Field::OUT_INTERFACE.is(0u8));
        }
        match translation.address.map(Family::split) {
            Some((family, number)) => {
                self.know(Field::to(Family::V6), &Field::to(family).is(number));
                self.facts = &self.facts & &Traffic::of_family(family);
            }
            None => self.hide(Field::to(Family::V6)),
        }
        match translation.ports {
            Some(ports) => self.know(Field::PORT, &Field::PORT.within(&[ports])),
            None if translation.is_known => {}
            None => self.hide(Field::PORT),
        }
    }

    fn know_target(&mut self, direction: Direction) {
        let kind =
            if direction == Direction::Inbound { AddressType::Local } else { AddressType::Unicast };
        self.know(shared_field(Source::TO_TYPE), &Source::TO_TYPE.is_type(kind));
    }

    fn know(&mut self, field: Field, value: &Traffic) {
        self.known.push(field);
        self.facts = &self.facts & value;
    }

    fn hide(&mut self, field: Field) {
        self.hidden.push((field, field.unnamed_twin()));
    }
}
