//! Taking a changed config into use, as far as a running daemon can.

use std::ffi::OsStr;
use std::sync::Arc;

use super::scheduler::Event;
use super::{Daemon, start};
use crate::config::Config;
use crate::input::Problem;
use crate::plan::Wanted;

impl Daemon {
    pub(super) fn reload_on_signal(&mut self) {
        self.supervisor.reloading();
        if self.reload().is_ok() {
            self.handle(Event::FetchAsked);
        }
        self.supervisor.ready();
    }

    /// The hostname is the label `name`, which selects rules, unless the config sets that label.
    pub(super) fn follow_hostname(&mut self, old: &OsStr) {
        if self.config.labels.get("name").is_some_and(|name| *name == old.to_string_lossy()) {
            tracing::info!("the hostname has changed");
            // A failure is among the daemon's warnings.
            let _ = self.reload();
        }
    }

    /// Fails only if the file is no valid config. What cannot be applied becomes a warning.
    pub(super) fn reload(&mut self) -> Result<(), Problem> {
        let mut config = self.agent.setup.load().inspect_err(|problem| {
            self.unapplied = vec![format!(
                "the config was not reloaded, and the old one stays in use: {problem}"
            )];
        })?;
        self.unapplied = self.hold_back(&mut config);
        if config != *self.config {
            self.switch_to(Arc::new(config));
        }
        Ok(())
    }

    /// Puts the running values in place of those that cannot be applied, and says which they are.
    fn hold_back(&mut self, new: &mut Config) -> Vec<String> {
        let (old, mut warnings) = (&self.config, Vec::new());
        for (key, new, old) in [
            ("state", &mut new.paths.state, &old.paths.state),
            ("run", &mut new.paths.run, &old.paths.run),
        ] {
            if new != old {
                new.clone_from(old);
                warnings.push(format!(
                    "`paths.{key}` has changed, which takes a restart of the daemon; it still uses {}",
                    old.display()
                ));
            }
        }
        if !old.lock
            && let Err(error) = start::check_lock(&mut self.agent.kernel, new)
        {
            new.lock = false;
            warnings.push(format!("the tables stay unlocked: {error}"));
        }
        warnings
    }

    fn switch_to(&mut self, config: Arc<Config>) {
        self.agent.reconfigure(config.clone());
        self.inputs.move_approvals(&config.paths.approvals);
        self.metrics.keep_serving(config.metrics.listen);
        let (interval, pins) = (config.source.interval, Wanted::only(&config.pins));
        (self.config, self.reader) = (config, Default::default());
        self.handle(Event::Reconfigured { interval, pins });
        tracing::info!("the config was reloaded");
    }
}
