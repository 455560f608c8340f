//! Who has been changing our tables, as the daemon hears it from the kernel.

use std::os::fd::{AsFd, BorrowedFd};

use crate::kernel::{Event, Generation, Monitor};

pub struct Witness {
    monitor: Monitor,
    own_commit: Option<Generation>,
    /// The last commit that was heard of, if none has been missed since.
    latest: Option<Generation>,
    /// The last edit by someone else that no pass has dealt with.
    edit: Option<Edit>,
}

struct Edit {
    /// `None` if events were lost.
    by: Option<(Generation, String)>,
}

impl Witness {
    pub fn new(monitor: Monitor) -> Self {
        Self { monitor, own_commit: None, latest: None, edit: None }
    }

    pub fn listen(&mut self) {
        for event in self.monitor.drain().unwrap_or_else(|_| vec![Event::Overflow]) {
            match event {
                Event::Commit { generation, touched_ours, by } => {
                    self.latest = Some(generation);
                    if touched_ours && self.own_commit != Some(generation) {
                        self.edit = Some(Edit { by: Some((generation, by)) });
                    }
                }
                Event::Overflow => {
                    tracing::warn!(
                        "some of the kernel's events were lost; comparing the tables in full"
                    );
                    (self.latest, self.edit) = (None, self.edit.take().or(Some(Edit { by: None })))
                }
            }
        }
    }

    pub fn has_unseen_edit(&self) -> bool {
        self.edit.is_some()
    }

    /// Who made the last edit in tables that were read at `generation`.
    pub fn culprit(&mut self, generation: Generation) -> Option<String> {
        self.listen();
        // A commit can be read a moment before it is reported.
        if self.latest.is_none_or(|latest| latest.is_before(generation))
            && self.monitor.wait(self.latest.map_or(0, |_| 20))
        {
            self.listen();
        }
        Some(self.edit.as_ref()?.by.as_ref()?.1.clone())
    }

    /// A pass has dealt with everything up to `generation`.
    pub fn settle(&mut self, generation: Generation) {
        self.edit
            .take_if(|edit| edit.by.as_ref().is_none_or(|(made, _)| !generation.is_before(*made)));
    }

    pub fn committed(&mut self, generation: Generation) {
        self.own_commit = Some(generation);
        self.listen();
    }
}

impl AsFd for Witness {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.monitor.as_fd()
    }
}
