//! The approval files in a source, with their signatures. Nothing here is trusted yet.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use super::SourceError;
use super::tree::{self, Kind, Tree};
use crate::plan::{ApprovalFile, SignedFile};

pub const FOLDER: &str = ".approvals";

const MAX_SIGNATURES: usize = 16;
const MAX_TOTAL_BYTES: u64 = 32 << 20;

/// What is wrong here never makes the source invalid: the file then only approves nothing.
pub fn read_all(tree: &impl Tree) -> Vec<SignedFile> {
    let names = match names(tree) {
        Ok(names) => names,
        Err(error) => {
            return vec![SignedFile { path: FOLDER.into(), content: Err(error.to_string()) }];
        }
    };
    let mut room = MAX_TOTAL_BYTES;
    let mut read = |name: &str| {
        let path = Path::new(FOLDER).join(name);
        let failed = |error: SourceError| error.to_string();
        if tree.kind(&path).map_err(failed)? != Some(Kind::File) {
            return Err(format!("{name} is not a regular file"));
        }
        let size = tree.size(&path).map_err(failed)?;
        if size > ApprovalFile::LARGEST {
            return Err(format!("{name} is larger than 1 MiB"));
        }
        let full =
            || format!("{FOLDER} holds more than {} MiB; delete old files", MAX_TOTAL_BYTES >> 20);
        room = room.checked_sub(size).ok_or_else(full)?;
        tree.read(&path).map_err(failed)
    };
    let approvals =
        names.iter().filter(|name| !name.starts_with('.') && tree::is_yaml(Path::new(name)));
    let files = approvals.map(|name| {
        let stem = format!("{name}.");
        let beside = names.range(stem.clone()..).take_while(|other| other.starts_with(&stem));
        let signatures = Vec::from_iter(beside.filter(|other| other.ends_with(".sig")));
        let mut content = || {
            if signatures.len() > MAX_SIGNATURES {
                return Err(format!("it has more than {MAX_SIGNATURES} signatures"));
            }
            let signatures = signatures.iter().map(|name| Ok(((*name).clone(), read(name)?)));
            let signatures = signatures.collect::<Result<_, String>>()?;
            Ok((read(name)?, signatures))
        };
        SignedFile { path: format!("{FOLDER}/{name}"), content: content() }
    });
    files.collect()
}

fn names(tree: &impl Tree) -> Result<BTreeSet<String>, SourceError> {
    let folder = PathBuf::from(FOLDER);
    let children = match tree.kind(&folder)? {
        Some(Kind::Folder) => tree.children(&folder)?,
        _ => Vec::new(),
    };
    Ok(children.iter().map(|name| name.to_string_lossy().into_owned()).collect())
}
