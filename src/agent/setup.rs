//! Finding the config and the folders.

use std::path::PathBuf;

use crate::config::{Config, Paths};
use crate::input::Problem;

/// Where the config is, and what the command line overrides.
#[derive(Clone)]
pub struct Setup {
    pub config: PathBuf,
    pub state_dir: Option<PathBuf>,
}

impl Setup {
    pub fn load(&self) -> Result<Config, Problem> {
        let config = Config::load(&self.config)?;
        Ok(Config { paths: self.overriding(config.paths.clone()), ..config })
    }

    /// The folders, even if the config is missing or broken.
    pub fn paths(&self) -> Paths {
        self.overriding(Paths::salvage(&self.config))
    }

    fn overriding(&self, paths: Paths) -> Paths {
        let state = self
            .state_dir
            .as_ref()
            .map(|dir| std::path::absolute(dir).unwrap_or_else(|_| dir.clone()));
        Paths { state: state.unwrap_or(paths.state), ..paths }
    }
}
