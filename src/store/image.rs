//! A ruleset on disk: a line with the format and a checksum, a line of JSON, and then its netlink
//! messages or, if it is large, the manifest of its [pieces](super::pieces).

use std::io::{BufRead, BufReader, Read};
use std::path::Path;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::pieces::{self, Manifest, Shelf};
use super::{StoreError, files};
use crate::ruleset::wire::{self, Piece};
use crate::ruleset::{Hash, Ruleset};

const MAGIC: &str = "fwagent-ruleset";
/// The two versions of the format.
const WHOLE: u32 = 1;
const IN_PIECES: u32 = 2;

/// A ruleset with more rules than this, or ten times as many members, is saved in pieces.
const MOST_RULES_WHOLE: usize = 1000;

/// What follows a file's header.
enum Body<'a> {
    Messages(&'a [u8]),
    Pieces(Manifest),
}

/// Without a `shelf`, even a large ruleset is one file.
pub fn write(
    path: &Path,
    header: &impl Serialize,
    ruleset: &Ruleset,
    shelf: Option<&Shelf>,
) -> Result<(), StoreError> {
    let shelf = shelf.filter(|_| is_large(ruleset));
    let manifest = shelf.map(|shelf| shelf.put(&Piece::all_of(ruleset), path)).transpose()?;
    let (version, body) = match &manifest {
        Some(manifest) => (IN_PIECES, json(path, manifest)?.into()),
        None => (WHOLE, wire::store(ruleset)),
    };
    let header = json(path, header)?;
    let checksum = Hash::<32>::of([header.as_bytes(), &body]);
    let head = format!("{MAGIC} {version} {checksum}\n{header}\n");
    files::write_atomically(path, 0o600, &[head.as_bytes(), &body])?;
    pieces::unlink(path, manifest.as_ref());
    Ok(())
}

pub fn is_large(ruleset: &Ruleset) -> bool {
    let members = ruleset.tables.iter().flat_map(|table| &table.sets).map(|set| set.elements.len());
    ruleset.rule_count() + members.sum::<usize>() / 10 > MOST_RULES_WHOLE
}

pub fn read<H: DeserializeOwned>(path: &Path) -> Result<Option<(H, Ruleset)>, StoreError> {
    files::read_if_there(path)?.map(|bytes| decode(path, &bytes)).transpose()
}

pub fn decode<H: DeserializeOwned>(path: &Path, bytes: &[u8]) -> Result<(H, Ruleset), StoreError> {
    let ((header, body), mut ruleset) = (split(path, bytes)?, Ruleset::default());
    match body {
        Body::Messages(messages) => ruleset = wire::load(messages),
        Body::Pieces(manifest) => manifest.read(path, |it| Piece::load_into(&mut ruleset, it))?,
    }
    Ok((parse(path, header)?, ruleset))
}

/// Whether it is there, and all of its checksums are right.
pub fn is_sound(path: &Path) -> bool {
    std::fs::read(path).is_ok_and(|bytes| match split(path, &bytes) {
        Ok((_, Body::Pieces(manifest))) => manifest.read(path, |_| {}).is_ok(),
        other => other.is_ok(),
    })
}

/// Gives the ruleset at `original` the second name `path`, which takes no space.
pub fn link(original: &Path, path: &Path) -> Result<(), StoreError> {
    let bytes = std::fs::read(original).map_err(StoreError::reading(original))?;
    if let (_, Body::Pieces(manifest)) = split(original, &bytes)? {
        pieces::link(&manifest.pack_of(original), &manifest.pack_of(path))?;
    }
    files::link_atomically(original, path)
}

pub fn remove(path: &Path) -> Result<(), StoreError> {
    files::remove_if_there(path)?;
    pieces::unlink(path, None);
    Ok(())
}

/// The header alone, unchecked.
pub fn read_header<H: DeserializeOwned>(path: &Path) -> Result<H, StoreError> {
    let file = std::fs::File::open(path).map_err(StoreError::reading(path))?;
    let mut lines = BufReader::new(file.take(1 << 20)).split(b'\n').map_while(Result::ok);
    version_and_checksum(path, &lines.next().unwrap_or_default())?;
    parse(path, &lines.next().unwrap_or_default())
}

/// The header and the body, if their checksum is right.
fn split<'a>(path: &Path, bytes: &'a [u8]) -> Result<(&'a [u8], Body<'a>), StoreError> {
    let mut lines = bytes.splitn(3, |byte| *byte == b'\n');
    let [first, header, body] = std::array::from_fn(|_| lines.next().unwrap_or_default());
    let (version, checksum) = version_and_checksum(path, first)?;
    if checksum != Hash::of([header, body]) {
        return Err(StoreError::damaged(path, "its checksum is wrong"));
    }
    // The checksum leaves the version out, and a manifest must never pass for a table with no rules.
    match version == IN_PIECES || body.starts_with(br#"{"pack":"#) {
        true => Ok((header, Body::Pieces(parse(path, body)?))),
        false => Ok((header, Body::Messages(body))),
    }
}

fn version_and_checksum(path: &Path, first_line: &[u8]) -> Result<(u32, Hash<32>), StoreError> {
    let words: Vec<_> = str::from_utf8(first_line).unwrap_or_default().split(' ').collect();
    let unreadable = || StoreError::damaged(path, "it does not start as a saved ruleset does");
    let [MAGIC, version, checksum] = words[..] else { return Err(unreadable()) };
    let version = version.parse().map_err(|_| unreadable())?;
    StoreError::check_version(path, version, IN_PIECES)?;
    Ok((version, checksum.parse().map_err(|_| unreadable())?))
}

fn json(path: &Path, value: &impl Serialize) -> Result<String, StoreError> {
    serde_json::to_string(value).map_err(|error| StoreError::writing(path)(error.into()))
}

fn parse<T: DeserializeOwned>(path: &Path, json: &[u8]) -> Result<T, StoreError> {
    serde_json::from_slice(json).map_err(|error| StoreError::damaged(path, error))
}
