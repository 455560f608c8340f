//! A large ruleset in pieces, so that saving it writes only the chains and sets that have changed.
//!
//! Each folder has a current pack, to which pieces are only ever added. A saved ruleset lists its
//! pieces, and has a hard link of its own to their pack. So it needs no other saved ruleset.

use std::fs::{self, File};
use std::io::Write;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::{StoreError, files};
use crate::ruleset::wire::Piece;
use crate::ruleset::{Digest, Hash};

/// A pack starts with this and its id. Then each piece has its key, its checksum, and its length.
const MAGIC: &[u8] = b"fwagent-pieces 2\n";
const EXTENSION: &str = "pieces";

type PackId = Hash<8>;

/// Where the pieces of one ruleset are.
#[derive(Serialize, Deserialize)]
pub struct Manifest {
    pack: PackId,
    /// Each holds whole pieces, in their order.
    runs: Vec<Range<usize>>,
    /// Of the pieces' own checksums.
    checksum: Digest,
}

/// The current pack of one folder.
pub struct Shelf {
    pub path: PathBuf,
    /// Kept so that the daemon need not read the pack for each change.
    index: Mutex<Option<Index>>,
}

struct Index {
    id: PackId,
    /// The pack's inode, length and time, when these pieces were known to be sound.
    stamp: (u64, u64, i64, i64),
    len: usize,
    pieces: FxHashMap<Digest, (Range<usize>, Digest)>,
}

impl Shelf {
    pub fn in_folder(folder: &Path) -> Self {
        Self { path: folder.join("current").with_extension(EXTENSION), index: Mutex::default() }
    }

    /// Adds those of `pieces` that the pack lacks, and links it for the ruleset at `owner`.
    pub fn put(&self, pieces: &[Piece<'_>], owner: &Path) -> Result<Manifest, StoreError> {
        let keys = Vec::from_iter(pieces.iter().map(Piece::key));
        let mut known = self.index();
        let current = known.take().filter(|index| Some(index.stamp) == stamp(&self.path));
        let current = current.or_else(|| Index::read(&self.path));
        let (mut index, mut added) = match current.filter(|index| index.is_mostly_in(&keys)) {
            Some(index) => (index, Vec::new()),
            None => Index::of_a_new_pack(),
        };
        let start = index.len - added.len();
        let (mut runs, mut checksums) = (Vec::<Range<usize>>::new(), Vec::new());
        for (key, piece) in keys.into_iter().zip(pieces) {
            let (range, checksum) = index.pieces.entry(key).or_insert_with(|| {
                let (at, checksum) = (start + added.len(), append(&mut added, key, &piece.store()));
                (at..start + added.len(), checksum)
            });
            match runs.last_mut().filter(|run| run.end == range.start) {
                Some(run) => run.end = range.end,
                None => runs.push(range.clone()),
            }
            checksums.push(*checksum);
        }
        self.write(start, &added)?;
        let manifest = Manifest { pack: index.id, runs, checksum: Digest::of(checksums) };
        link(&self.path, &manifest.pack_of(owner))?;
        *known = stamp(&self.path).map(|stamp| Index { stamp, len: start + added.len(), ..index });
        Ok(manifest)
    }

    /// Starts this shelf with a copy of `other`'s pack, unless it has one. A link would not do,
    /// since one bad sector would then spoil both.
    pub fn start_like(&self, other: &Self) -> Result<(), StoreError> {
        let pack = if self.path.exists() { None } else { files::read_if_there(&other.path)? };
        pack.map_or(Ok(()), |pack| self.write(0, &pack))
    }

    /// Has the pack checked again before anything more relies on it.
    pub fn doubt(&self) {
        *self.index() = None;
    }

    fn index(&self) -> MutexGuard<'_, Option<Index>> {
        self.index.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn write(&self, start: usize, bytes: &[u8]) -> Result<(), StoreError> {
        if start == 0 {
            return files::write_atomically(&self.path, 0o600, &[bytes]);
        }
        let append = || {
            let mut pack = File::options().append(true).open(&self.path)?;
            pack.write_all(bytes)?;
            pack.sync_data()
        };
        if bytes.is_empty() { Ok(()) } else { append().map_err(StoreError::writing(&self.path)) }
    }
}

impl Index {
    /// `None` unless all of the pack is sound.
    fn read(path: &Path) -> Option<Self> {
        let (stamp, pack) = (stamp(path)?, fs::read(path).ok()?);
        let (id, mut rest) = pack.strip_prefix(MAGIC)?.split_first_chunk()?;
        let mut pieces = FxHashMap::default();
        while !rest.is_empty() {
            let start = pack.len() - rest.len();
            let (key, checksum, _) = take(&mut rest)?;
            pieces.insert(key, (start..pack.len() - rest.len(), checksum));
        }
        Some(Self { id: Hash(*id), stamp, len: pack.len(), pieces })
    }

    /// Also gives the bytes that it starts with.
    fn of_a_new_pack() -> (Self, Vec<u8>) {
        let id = Hash(fastrand::u64(..).to_be_bytes());
        let start = [MAGIC, &id.0].concat();
        let (stamp, pieces) = Default::default();
        (Self { id, stamp, len: start.len(), pieces }, start)
    }

    /// Whether at least two thirds of the pack are pieces with these `keys`.
    fn is_mostly_in(&self, keys: &[Digest]) -> bool {
        let used = keys.iter().filter_map(|key| self.pieces.get(key)).map(|(range, _)| range.len());
        3 * used.sum::<usize>() >= 2 * self.len
    }
}

impl Manifest {
    /// Hands each piece of the ruleset at `owner` to `each`.
    pub fn read(&self, owner: &Path, mut each: impl FnMut(&[u8])) -> Result<(), StoreError> {
        let path = self.pack_of(owner);
        let damaged = |why| StoreError::damaged(owner, format!("{} {why}", path.display()));
        let pack = files::read_if_there(&path)?.ok_or_else(|| damaged("is missing"))?;
        let mut checksums = Vec::new();
        for run in &self.runs {
            let mut rest = pack.get(run.clone()).ok_or_else(|| damaged("is cut short"))?;
            while !rest.is_empty() {
                let (_, checksum, piece) = take(&mut rest).ok_or_else(|| damaged("is spoiled"))?;
                checksums.push(checksum);
                each(piece);
            }
        }
        (Digest::of(checksums) == self.checksum).then_some(()).ok_or_else(|| damaged("is another"))
    }

    /// The link to its pack that the ruleset at `owner` has.
    pub fn pack_of(&self, owner: &Path) -> PathBuf {
        owner.with_extension(format!("{}.{EXTENSION}", self.pack))
    }
}

/// Gives `pack` the second name `path`, which says which pack it is.
pub fn link(pack: &Path, path: &Path) -> Result<(), StoreError> {
    let inode = |path| stamp(path).map(|stamp| stamp.0);
    if inode(path) == inode(pack) {
        return Ok(());
    }
    files::link_atomically(pack, path)?;
    files::sync_folder_of(path)
}

/// Removes the links of the ruleset at `owner`, apart from one that it `needs`.
pub fn unlink(owner: &Path, needs: Option<&Manifest>) {
    let (stem, needed) = (owner.with_extension(""), needs.map(|it| it.pack_of(owner)));
    let entries = owner.parent().into_iter().flat_map(fs::read_dir).flatten().flatten();
    for path in entries.map(|entry| entry.path()).filter(|path| Some(path) != needed.as_ref()) {
        let is_pack = path.extension().is_some_and(|it| it == EXTENSION);
        if is_pack && path.with_extension("").with_extension("") == stem {
            // One that stays only takes space.
            let _ = fs::remove_file(path);
        }
    }
}

/// Goes by the time of the last write, which a new hard link leaves alone.
fn stamp(path: &Path) -> Option<(u64, u64, i64, i64)> {
    let file = fs::metadata(path).ok()?;
    Some((file.ino(), file.len(), file.mtime(), file.mtime_nsec()))
}

/// Gives the piece's checksum.
fn append(pack: &mut Vec<u8>, key: Digest, piece: &[u8]) -> Digest {
    let checksum = Digest::of([&key.0, piece]);
    for part in [&key.0[..], &checksum.0, &(piece.len() as u64).to_be_bytes(), piece] {
        pack.extend_from_slice(part);
    }
    checksum
}

/// Takes a sound piece off the front of `pack`, with its key and its checksum.
fn take<'p>(pack: &mut &'p [u8]) -> Option<(Digest, Digest, &'p [u8])> {
    let (key, rest) = pack.split_first_chunk()?;
    let (checksum, rest) = rest.split_first_chunk()?;
    let (len, rest) = rest.split_first_chunk()?;
    let (piece, rest) = rest.split_at_checked(u64::from_be_bytes(*len).try_into().ok()?)?;
    *pack = rest;
    (Digest::of([key, piece]) == Hash(*checksum)).then_some((Hash(*key), Hash(*checksum), piece))
}
