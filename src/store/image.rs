//! A ruleset on disk: a line with the format and a checksum, a line of JSON, then netlink messages.

use std::io::{BufRead, BufReader, Read};
use std::path::Path;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{StoreError, files};
use crate::ruleset::{Hash, Ruleset, wire};

const MAGIC: &str = "fwagent-ruleset";
const VERSION: u32 = 1;

/// A file's content, ready to be written.
pub struct Image {
    /// The first two lines.
    head: serde_json::Result<String>,
    body: Vec<u8>,
}

impl Image {
    pub fn new(header: &impl Serialize, ruleset: &Ruleset) -> Self {
        let body = wire::store(ruleset);
        let head = serde_json::to_string(header).map(|header| {
            format!("{MAGIC} {VERSION} {}\n{header}\n", Hash::<32>::of([header.as_bytes(), &body]))
        });
        Self { head, body }
    }

    pub(super) fn write(self, path: &Path) -> Result<(), StoreError> {
        let head = self.head.map_err(|error| StoreError::writing(path)(error.into()))?;
        files::write_atomically(path, 0o600, &[head.as_bytes(), &self.body])
    }
}

pub fn read<H: DeserializeOwned>(path: &Path) -> Result<Option<(H, Ruleset)>, StoreError> {
    files::read_if_there(path)?.map(|bytes| decode(path, &bytes)).transpose()
}

pub fn decode<H: DeserializeOwned>(path: &Path, bytes: &[u8]) -> Result<(H, Ruleset), StoreError> {
    let mut lines = bytes.splitn(3, |byte| *byte == b'\n');
    let [first, header, body] = std::array::from_fn(|_| lines.next().unwrap_or_default());
    if checksum(path, first)? != Hash::of([header, body]) {
        return Err(StoreError::damaged(path, "its checksum is wrong"));
    }
    Ok((parse(path, header)?, wire::load(body)))
}

/// The header alone, unchecked.
pub fn read_header<H: DeserializeOwned>(path: &Path) -> Result<H, StoreError> {
    let file = std::fs::File::open(path).map_err(StoreError::reading(path))?;
    let mut lines = BufReader::new(file.take(1 << 20)).split(b'\n').map_while(Result::ok);
    checksum(path, &lines.next().unwrap_or_default())?;
    parse(path, &lines.next().unwrap_or_default())
}

fn checksum(path: &Path, first_line: &[u8]) -> Result<Hash<32>, StoreError> {
    let words: Vec<_> = str::from_utf8(first_line).unwrap_or_default().split(' ').collect();
    let unreadable = || StoreError::damaged(path, "it does not start as a saved ruleset does");
    let [MAGIC, version, checksum] = words[..] else { return Err(unreadable()) };
    StoreError::check_version(path, version.parse().map_err(|_| unreadable())?, VERSION)?;
    checksum.parse().map_err(|_| unreadable())
}

fn parse<H: DeserializeOwned>(path: &Path, header: &[u8]) -> Result<H, StoreError> {
    serde_json::from_slice(header).map_err(|error| StoreError::damaged(path, error))
}
