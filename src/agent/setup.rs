//! Finding the config and the folders.

use std::path::{Path, PathBuf};

use jiff::Timestamp;

use crate::config::{Config, Paths};
use crate::input::Problem;
use crate::plan::CommandLine;
use crate::ruleset::names::slug;

/// Where the config is, and what the command line overrides.
#[derive(Clone)]
pub struct Setup {
    pub config: PathBuf,
    pub state_dir: Option<PathBuf>,
}

impl Setup {
    pub const DEFAULT_CONFIG: &str = "/etc/fwagent/config.yaml";

    /// The command line that does `arguments` to this same host, wherever it is pasted.
    pub fn command(&self, arguments: &str) -> String {
        self.command_line().of(arguments)
    }

    pub fn command_line(&self) -> CommandLine {
        let config = Some(&self.config).filter(|config| *config != Path::new(Self::DEFAULT_CONFIG));
        let mut line = String::new();
        for (option, path) in [("--config", config), ("--state-dir", self.state_dir.as_ref())] {
            let Some(path) = path.map(|path| absolute(path)) else { continue };
            line += &format!(
                " {option} {}",
                shlex::try_quote(&path.to_string_lossy()).unwrap_or_default()
            );
        }
        CommandLine(line)
    }

    /// The file's name is new each time, or pasting this would overwrite the rules adopted before.
    pub fn adopt_command(&self, host: &str) -> String {
        let time = Timestamp::now().strftime("%Y%m%d-%H%M%S");
        format!("{} > {}-{time}.yaml  # then commit that file", self.command("adopt"), slug(host))
    }

    /// Whether `--config` names another file than the host's own.
    pub fn names_a_config(&self) -> bool {
        self.config != std::path::Path::new(Self::DEFAULT_CONFIG)
    }

    pub fn load(&self) -> Result<Config, Problem> {
        let config = Config::load(&self.config)?;
        Ok(Config { paths: self.overriding(config.paths.clone()), ..config })
    }

    /// The folders, even if the config is missing or broken.
    pub fn paths(&self) -> Paths {
        self.overriding(Paths::salvage(&self.config))
    }

    fn overriding(&self, paths: Paths) -> Paths {
        let state = self.state_dir.as_deref().map(absolute);
        Paths { state: state.unwrap_or(paths.state), ..paths }
    }
}

fn absolute(path: &Path) -> PathBuf {
    std::path::absolute(path).unwrap_or_else(|_| path.to_owned())
}
