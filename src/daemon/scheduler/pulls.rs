//! Who waits for which reading of the source.
//!
//! One fetch runs at a time, and beside it one read of the last fetched commit, which a hung git
//! server must not delay. Whoever asks meanwhile shares the next one.

use crate::plan::Needs;

/// How many clients may wait for the same thing. Each of them costs a descriptor.
pub const MOST_WAITING: usize = 32;

pub struct Pulls<C> {
    fetches: Lane<C>,
    reads: Lane<C>,
}

pub struct Lane<C> {
    running: Option<Askers<C>>,
    /// Whether the config has changed since the running pull began.
    is_outdated: bool,
    /// These asked after the running pull began, so it may miss what they are after.
    next: Option<Askers<C>>,
}

/// Who waits for one pull.
pub struct Askers<C> {
    /// Whether the daemon makes a pass of its own, if the pull brings news.
    pub daemon: bool,
    /// Whether the end of this pull sets the time of the next fetch.
    pub schedule: bool,
    pub clients: Vec<C>,
}

impl<C> Pulls<C> {
    pub fn new() -> Self {
        let lane = || Lane { running: None, is_outdated: false, next: None };
        Self { fetches: lane(), reads: lane() }
    }

    pub fn lane(&mut self, needs: Needs) -> &mut Lane<C> {
        if needs == Needs::Fetch { &mut self.fetches } else { &mut self.reads }
    }

    pub fn outdate(&mut self) {
        (self.fetches.is_outdated, self.reads.is_outdated) = (true, true);
    }

    /// Takes out every client that waits.
    pub fn dismiss(self) -> impl Iterator<Item = C> {
        let askers =
            [self.fetches, self.reads].into_iter().flat_map(|lane| [lane.running, lane.next]);
        askers.flatten().flat_map(|askers| askers.clients)
    }
}

impl<C> Lane<C> {
    /// Those who wait for the next pull. Asking for them is what makes it due.
    pub fn next(&mut self) -> &mut Askers<C> {
        self.next.get_or_insert(Askers { daemon: false, schedule: false, clients: Vec::new() })
    }

    pub fn make_room(&mut self, has_left: impl Fn(&C) -> bool) {
        if let Some(next) = self.next.as_mut().filter(|next| next.clients.len() >= MOST_WAITING) {
            next.clients.retain(|client| !has_left(client));
        }
    }

    /// Takes out the clients that there is no room for.
    pub fn overflow(&mut self) -> Vec<C> {
        let clients = self.next.as_mut().map(|next| &mut next.clients);
        clients.map_or_else(Vec::new, |all| all.split_off(all.len().min(MOST_WAITING)))
    }

    /// Says whether a pull is to start now.
    pub fn start(&mut self) -> bool {
        let is_due = self.running.is_none() && self.next.is_some();
        if is_due {
            (self.running, self.is_outdated) = (self.next.take(), false);
        }
        is_due
    }

    /// Gives those who waited for the pull that has ended. If it is outdated, they wait for another.
    pub fn finish(&mut self) -> Option<Askers<C>> {
        let askers = self.running.take()?;
        if !self.is_outdated {
            return Some(askers);
        }
        let next = self.next();
        next.daemon |= askers.daemon;
        next.schedule |= askers.schedule;
        next.clients.splice(..0, askers.clients);
        None
    }
}
