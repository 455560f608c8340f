//! A source in a git commit, read without a work tree.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Component, Path, PathBuf};

use super::git::Git;
use super::tree::{self, Kind, Tree};
use super::{SourceError, signed};
use crate::input::Problem;
use crate::ruleset::Digest;

/// Which files are lists is unknown until the YAML is parsed. Reading this many bytes of other
/// files in case they are lists is cheaper than starting git again.
const READ_AHEAD_BYTES: u64 = 4 << 20;

pub struct Commit<'a> {
    git: &'a Git,
    description: String,
    objects: BTreeMap<PathBuf, Object>,
    /// Contents by object id, kept because each miss costs a run of git.
    blobs: RefCell<HashMap<String, Vec<u8>>>,
}

struct Object {
    kind: Kind,
    id: String,
    size: u64,
}

impl<'a> Commit<'a> {
    pub fn open(git: &'a Git, id: &str, directory: &Path) -> Result<Self, SourceError> {
        let directory: PathBuf =
            directory.components().filter(|part| *part != Component::CurDir).collect();
        let short = format!("commit {id:.7}");
        let at_top = directory.as_os_str().is_empty();
        let mut command = git.command(["ls-tree", "-r", "-l", "-z", id, "--"]);
        command.args((!at_top).then_some(&directory));
        let listing = git.stdout(&format!("list {short}"), command, None)?;

        let mut objects = BTreeMap::new();
        for row in listing.split(|&byte| byte == 0).filter(|row| !row.is_empty()) {
            let (path, object) = parse_row(row).ok_or_else(|| garbled(&short, row))?;
            let Ok(path) = path.strip_prefix(&directory) else { continue };
            for folder in path.ancestors().skip(1) {
                let implied = Object { kind: Kind::Folder, id: String::new(), size: 0 };
                objects.entry(folder.to_owned()).or_insert(implied);
            }
            objects.insert(path.to_owned(), object);
        }
        if !at_top && objects.get(Path::new("")).is_none_or(|top| top.kind != Kind::Folder) {
            let problem = Problem::new(format!("{short} has no folder `{}`", directory.display()));
            return Err(problem
                .hint("`directory` must be a folder, not a link or a submodule")
                .into());
        }
        let description =
            if at_top { short } else { format!("{} in {short}", directory.display()) };
        Ok(Self { git, description, objects, blobs: RefCell::default() })
    }

    pub fn bytes_read(&self) -> usize {
        self.blobs.borrow().values().map(Vec::len).sum()
    }

    fn read_blobs(&self, mut ids: BTreeSet<&str>) -> Result<(), SourceError> {
        ids.retain(|id| !self.blobs.borrow().contains_key(*id));
        if ids.is_empty() {
            return Ok(());
        }
        let request: String = ids.iter().flat_map(|id| [id, "\n"]).collect();
        let command = self.git.command(["cat-file", "--batch", "--buffer"]);
        let action = format!("read {}", self.description);
        let output = self.git.stdout(&action, command, Some(request.as_bytes()))?;
        let mut rest = &output[..];
        for id in ids {
            let content = take_blob(&mut rest).ok_or_else(|| garbled(&self.description, rest))?;
            self.blobs.borrow_mut().insert(id.into(), content.into());
        }
        Ok(())
    }

    fn object(&self, path: &Path) -> Result<&Object, Problem> {
        let missing = || Problem::in_file(&path.to_string_lossy(), "this is not in the commit");
        self.objects.get(path).ok_or_else(missing)
    }
}

impl Tree for Commit<'_> {
    fn describe(&self) -> String {
        self.description.clone()
    }

    fn kind(&self, path: &Path) -> Result<Option<Kind>, SourceError> {
        Ok(self.objects.get(path).map(|object| object.kind))
    }

    fn children(&self, folder: &Path) -> Result<Vec<OsString>, SourceError> {
        let paths = self.objects.range(folder.to_owned()..).map(|(path, _)| path);
        let below = paths.take_while(|path| path.starts_with(folder));
        let children = below.filter(|path| path.parent() == Some(folder));
        Ok(children.filter_map(|path| path.file_name()).map(OsStr::to_owned).collect())
    }

    fn size(&self, file: &Path) -> Result<u64, SourceError> {
        Ok(self.object(file)?.size)
    }

    fn read(&self, file: &Path) -> Result<Vec<u8>, SourceError> {
        let id = self.object(file)?.id.as_str();
        self.read_blobs([id].into())?;
        Ok(self.blobs.borrow()[id].clone())
    }

    fn link_target(&self, link: &Path) -> Result<PathBuf, SourceError> {
        tree::Allowance::default().admit(self, link)?;
        Ok(OsString::from_vec(self.read(link)?).into())
    }

    /// Takes the YAML files, the links and the small other files.
    fn read_ahead(&self, needed: impl Fn(&Path) -> bool) -> Result<(), SourceError> {
        let (mut yaml_room, mut other_room) = (tree::MAX_FILE_BYTES, READ_AHEAD_BYTES);
        let fits = |(path, object): &(&PathBuf, &Object)| {
            let room = match object.kind {
                _ if !needed(path) => return false,
                Kind::File if !tree::is_yaml(path) => &mut other_room,
                Kind::File | Kind::Link => &mut yaml_room,
                _ => return false,
            };
            room.checked_sub(object.size).map(|left| *room = left).is_some()
        };
        self.read_blobs(self.objects.iter().filter(fits).map(|(_, it)| it.id.as_str()).collect())
    }

    fn version(&self, file: &Path) -> Option<String> {
        self.objects.get(file).filter(|it| it.kind == Kind::File).map(|it| it.id.clone())
    }

    /// Of any other file, only the name can matter, and only if a link may lead there.
    fn content(&self, inputs: &BTreeSet<PathBuf>) -> Option<Digest> {
        let has_links = self.objects.values().any(|object| object.kind == Kind::Link);
        let parts = self.objects.iter().filter_map(|(path, Object { kind, id, .. })| {
            let is_read =
                inputs.contains(path) || tree::is_yaml(path) || path.starts_with(signed::FOLDER);
            let id = if is_read || *kind != Kind::File { id } else { has_links.then_some("")? };
            Some([path.as_os_str().as_bytes(), &[0, *kind as u8], id.as_bytes()].concat())
        });
        Some(Digest::of(parts))
    }
}

/// Reads `<mode> <type> <id> <size>\t<path>`.
fn parse_row(row: &[u8]) -> Option<(&Path, Object)> {
    let tab = row.iter().position(|&byte| byte == b'\t')?;
    let columns = Vec::from_iter(str::from_utf8(&row[..tab]).ok()?.split_whitespace());
    let [mode, _, id, size] = columns[..] else { return None };
    let (kind, size) = match mode {
        "160000" => (Kind::Submodule, 0),
        "120000" => (Kind::Link, size.parse().ok()?),
        _ => (Kind::File, size.parse().ok()?),
    };
    Some((Path::new(OsStr::from_bytes(&row[tab + 1..])), Object { kind, id: id.into(), size }))
}

/// Takes `<id> blob <size>\n<content>\n` off the front of `output`.
fn take_blob<'a>(output: &mut &'a [u8]) -> Option<&'a [u8]> {
    let (header, rest) = output.split_at(output.iter().position(|&byte| byte == b'\n')?);
    let (_, size) = str::from_utf8(header).ok()?.split_once(" blob ")?;
    let (content, rest) = rest[1..].split_at_checked(size.parse().ok()?)?;
    *output = rest.strip_prefix(b"\n")?;
    Some(content)
}

/// Git reports a missing object in its output, and still exits with 0.
fn garbled(what: &str, output: &[u8]) -> SourceError {
    let line = output.split(|&byte| byte == b'\n').next().unwrap_or_default();
    let words = format!("the repository is damaged: {:.200}", String::from_utf8_lossy(line));
    SourceError::Git { action: format!("read {what}"), words }
}
