//! Who has been changing our tables, and since when nobody has, as the kernel reports it.

use std::os::fd::{AsFd, BorrowedFd};

use super::monitor::{Event, Monitor, Touched};
use super::{Generation, KernelError};

/// A commit can be read a moment before it is reported. This is how many milliseconds to wait.
const LAG: u16 = 500;

pub struct Watch {
    monitor: Monitor,
    own_commit: Option<Generation>,
    /// The last commit that was heard of.
    latest: Option<Generation>,
    /// No commit heard of after this one has touched our tables. `None` if some were missed.
    steady_since: Option<Generation>,
    /// All that has been touched after this generation. `None` if some of it was missed.
    touched: Option<(Generation, Touched)>,
    /// The last edit by someone else that no pass has dealt with.
    edit: Option<Edit>,
}

struct Edit {
    /// `None` if events were lost.
    by: Option<(Generation, String)>,
}

impl Watch {
    pub(super) fn open() -> Result<Self, KernelError> {
        let monitor = Monitor::open()?;
        Ok(Self {
            monitor,
            own_commit: None,
            latest: None,
            steady_since: None,
            touched: None,
            edit: None,
        })
    }

    pub fn has_unseen_edit(&mut self) -> bool {
        self.listen();
        self.edit.is_some()
    }

    /// Who made the last edit in tables that were read at `generation`.
    pub fn culprit(&mut self, generation: Generation) -> Option<String> {
        self.listen();
        let is_behind = self.latest.is_some_and(|latest| latest.is_before(generation));
        if is_behind && self.monitor.wait(20) {
            self.listen();
        }
        Some(self.edit.as_ref()?.by.as_ref()?.1.clone())
    }

    /// A pass has dealt with everything up to `generation`.
    pub fn settle(&mut self, generation: Generation) {
        self.edit
            .take_if(|edit| edit.by.as_ref().is_none_or(|(made, _)| !generation.is_before(*made)));
    }

    pub(super) fn committed(&mut self, generation: Generation) {
        self.own_commit = Some(generation);
        // A large commit of our own can bring more events than the socket holds.
        self.take_events();
    }

    /// Whether anything at all has been committed since this began.
    pub(super) fn has_heard_any(&mut self) -> bool {
        self.listen();
        self.latest.is_some() || self.edit.is_some()
    }

    pub(super) fn is_steady(&self) -> bool {
        self.steady_since.is_some()
    }

    /// Starts afresh from a generation that was read after the last [`Watch::listen`].
    pub(super) fn start_at(&mut self, generation: Generation) {
        self.steady_since = Some(generation);
        self.forget_touched();
    }

    /// Our tables have been read as they are, so earlier edits need not be listed again.
    pub(super) fn forget_touched(&mut self) {
        self.touched = self.steady_since.map(|since| (since, Touched::default()));
    }

    /// Whether an edit after `then` has been heard of.
    pub(super) fn has_heard_edit_since(&mut self, then: Generation) -> bool {
        self.listen();
        self.steady_since.is_some_and(|since| then.is_before(since))
    }

    /// Whether our tables are known to be at `now` as they were at `then`.
    pub(super) fn vouches(&mut self, then: Generation, now: Generation) -> bool {
        let is_steady = |watch: &Self| watch.steady_since.is_some_and(|it| !then.is_before(it));
        then == now || self.holds_up_to(now, is_steady)
    }

    /// The most that differs in the policy table between `then` and `now`, if that is known.
    pub(super) fn touched_between(&mut self, then: Generation, now: Generation) -> Option<Touched> {
        if self.vouches(then, now) {
            return Some(Touched::default());
        }
        let is_known = |watch: &Self| {
            watch
                .touched
                .as_ref()
                .is_some_and(|(since, it)| !then.is_before(*since) && !it.is_boundless)
        };
        self.holds_up_to(now, is_known).then(|| self.touched.clone())?.map(|(_, touched)| touched)
    }

    /// Whether `condition` holds once the commit that made `now` has been heard of.
    fn holds_up_to(&mut self, now: Generation, condition: impl Fn(&Self) -> bool) -> bool {
        loop {
            self.listen();
            let has_caught_up = self.latest.is_some_and(|latest| !latest.is_before(now));
            if !condition(self) || has_caught_up || !self.monitor.wait(LAG) {
                return condition(self) && has_caught_up;
            }
        }
    }

    pub(super) fn listen(&mut self) {
        if !self.take_events() {
            tracing::warn!("some of the kernel's events were lost; comparing the tables in full");
        }
    }

    /// Says whether none was lost.
    fn take_events(&mut self) -> bool {
        let mut is_whole = true;
        for event in self.monitor.drain().unwrap_or_else(|_| vec![Event::Overflow]) {
            let Event::Commit { generation, touched, by } = event else {
                is_whole = false;
                (self.latest, self.steady_since, self.touched) = (None, None, None);
                self.edit.get_or_insert(Edit { by: None });
                continue;
            };
            self.latest = Some(generation);
            if let Some(touched) = touched {
                if let Some((_, all)) =
                    self.touched.as_mut().filter(|it| it.0.is_before(generation))
                {
                    all.absorb(touched);
                }
                if self.steady_since.is_some_and(|since| since.is_before(generation)) {
                    self.steady_since = Some(generation);
                }
                if self.own_commit != Some(generation) {
                    self.edit = Some(Edit { by: Some((generation, by)) });
                }
            }
        }
        is_whole
    }
}

impl AsFd for Watch {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.monitor.as_fd()
    }
}
