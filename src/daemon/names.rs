//! Following the DNS: the daemon's own lookups, and the replies that this host's programs get.

use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use super::Daemon;
use super::background::Done;
use crate::agent::{Agent, lookup};
use crate::dns::Exchanges;
use crate::kernel::Tap;

/// On a busy host, replies are shared with other commands this often, and go to disk this often.
const SHARING: Duration = Duration::from_millis(500);
const SAVING: Duration = Duration::from_secs(10);
/// With a dead resolver, a round of lookups ends after this long.
const PATIENCE: Duration = Duration::from_secs(60);

pub struct Names {
    tap: nix::Result<Tap>,
    exchanges: Exchanges,
    sharing: Chore,
    saving: Chore,
}

/// Something that is done at once when it is due, but not again before a pause is over.
struct Chore {
    is_due: bool,
    not_before: Instant,
    pause: Duration,
}

impl Names {
    pub fn open() -> Self {
        let chore = |pause| Chore { is_due: false, not_before: Instant::now(), pause };
        let (sharing, saving) = (chore(SHARING), chore(SAVING));
        Self { tap: Tap::open(), exchanges: Exchanges::default(), sharing, saving }
    }

    pub fn tap(&self) -> Option<BorrowedFd<'_>> {
        self.tap.as_ref().ok().map(AsFd::as_fd)
    }

    /// Reads the replies that are waiting.
    pub fn hear(&mut self, agent: &mut Agent) {
        let packets = self.tap.as_mut().map(Tap::drain).unwrap_or_default();
        if packets.is_empty() {
            return;
        }
        let resolvers = lookup::resolvers();
        let read = packets.iter().flat_map(|(way, it)| self.exchanges.read(*way, it, &resolvers));
        if agent.take_replies(&Vec::from_iter(read)) {
            (self.sharing.is_due, self.saving.is_due) = (true, true);
        }
    }

    /// Writes what is due, and says when there is more to write.
    pub fn write(&mut self, agent: &mut Agent) -> Option<Instant> {
        let shared = self.sharing.begin().then(|| agent.share_lookups());
        let saved = self.saving.begin().then(|| agent.save_resolved());
        for error in shared.into_iter().chain(saved).filter_map(Result::err) {
            tracing::debug!("what was looked up is not on disk: {error}");
        }
        [&self.sharing, &self.saving].iter().filter(|it| it.is_due).map(|it| it.not_before).min()
    }

    pub fn warning(&self, agent: &Agent) -> Option<String> {
        let errno = self.tap.as_ref().err().filter(|_| agent.resolved.pause().is_some())?;
        Some(format!(
            "DNS replies cannot be read ({}), so a name has only the addresses that the daemon's own lookups give",
            errno.desc()
        ))
    }
}

impl Chore {
    fn begin(&mut self) -> bool {
        let begins = self.is_due && Instant::now() >= self.not_before;
        if begins {
            (self.is_due, self.not_before) = (false, Instant::now() + self.pause);
        }
        begins
    }
}

impl Daemon {
    pub(super) fn look_up(&self) {
        let names = self.agent.resolved.needed().filter(|it| it.is_name()).cloned().collect();
        self.inputs.in_background(
            move || Done::LookedUp(lookup::all(names, PATIENCE)),
            |_| Done::LookedUp(lookup::Answers::new()),
        );
    }

    pub(super) fn take_answers(&mut self, answers: lookup::Answers) {
        self.agent.take_answers(answers);
        self.names.saving.is_due = true;
    }
}
