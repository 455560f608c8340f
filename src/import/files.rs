//! Gathers the files that the command line names.

use std::io::Read;
use std::path::{Path, PathBuf};

use super::iptables::ufw;
use super::script;
use crate::input::{File, Problem};

const LARGEST_FILE: u64 = 256 << 20;

/// A folder stands for ufw's files, and an nft script for its listing. `-` is the standard input.
pub fn gather(paths: &[PathBuf]) -> Result<Vec<File>, Problem> {
    let mut files = Vec::new();
    for path in paths {
        if path.is_dir() {
            files.extend(of_ufw(path)?);
            continue;
        }
        let file = read(path)?;
        let folder =
            path.parent().filter(|it| !it.as_os_str().is_empty()).unwrap_or(Path::new("."));
        files.push(if script::is_script(&file) { script::listing(&file, folder)? } else { file });
    }
    Ok(files)
}

fn of_ufw(folder: &Path) -> Result<Vec<File>, Problem> {
    let mut paths =
        Vec::from_iter(ufw::file_names().map(|name| folder.join(name)).filter(|it| it.exists()));
    if paths.is_empty() {
        return Err(Problem::in_file(&folder.to_string_lossy(), "this is a folder, and not ufw's")
            .hint("name the files in it"));
    }
    paths.extend(Some(folder.join("../default/ufw")).filter(|it| it.exists()));
    paths.iter().map(|path| read(path)).collect()
}

fn read(path: &Path) -> Result<File, Problem> {
    let is_stdin = path == Path::new("-");
    let name = if is_stdin { "stdin".into() } else { path.to_string_lossy() };
    let mut bytes = Vec::new();
    let problem = |message| Problem::in_file(&name, message);
    let mut fill = |input: &mut dyn Read| input.take(LARGEST_FILE + 1).read_to_end(&mut bytes);
    let length = match is_stdin {
        true => {
            crate::progress::hide();
            fill(&mut std::io::stdin())
        }
        false => std::fs::File::open(path).and_then(|mut file| fill(&mut file)),
    };
    let length = length.map_err(|error| problem(format!("cannot read the file: {error}")))?;
    if length as u64 > LARGEST_FILE {
        return Err(problem(format!("the file is larger than {} MiB", LARGEST_FILE >> 20)));
    }
    File::decode(&name, bytes)
}
