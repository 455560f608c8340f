//! Fetching from a `url` that is a repository on this host.

use std::path::{self, Path, PathBuf};
use std::process::Command;
use std::{fs, io};

use super::account::belongs_to_root;

const TRUSTING_CONFIG: &str = "[safe]\n\tdirectory = *\n";

/// Tells a `fetch` or `ls-remote` how to run the git that serves `repository`. `home` is a folder
/// of ours, to keep a git config in.
pub fn serve(repository: &Path, home: &Path, command: &mut Command) {
    let (mut environment, mut trust) = ("", "");
    if is_wholly_roots(repository) {
        trust = "-c 'safe.directory=*'";
        // Before 2.38, git takes `safe.directory` only from the system's or the user's config.
        if let Ok(home) = trusting_home(home) {
            command.env("FWAGENT_GIT_HOME", home);
            environment = r#"unset GIT_CONFIG_GLOBAL; export HOME="$FWAGENT_GIT_HOME";"#;
        }
    }
    // Nothing crosses a network, and compressing a large list takes longer than all the rest.
    let quick = "-c pack.compression=0 -c pack.window=0";
    command.arg(format!("--upload-pack={environment} exec git {trust} {quick} upload-pack"));
}

/// Git tries the path with each of these endings, so every one that exists must belong to root.
fn is_wholly_roots(repository: &Path) -> bool {
    let bare = repository.components().as_path().display();
    let candidates = ["", "/.git", ".git", ".git/.git"].map(|end| format!("{bare}{end}"));
    let present = Vec::from_iter(candidates.iter().map(Path::new).filter(|path| path.exists()));
    !present.is_empty() && present.into_iter().all(belongs_to_root)
}

fn trusting_home(folder: &Path) -> io::Result<PathBuf> {
    let file = folder.join(".gitconfig");
    if !fs::read(&file).is_ok_and(|present| present == TRUSTING_CONFIG.as_bytes()) {
        let draft = tempfile::NamedTempFile::new_in(folder)?;
        fs::write(&draft, TRUSTING_CONFIG)?;
        draft.persist(file)?;
    }
    path::absolute(folder)
}
