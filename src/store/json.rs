//! A record on disk: one JSON object, with its version first and a checksum last.

use std::path::Path;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::{StoreError, files};
use crate::ruleset::Hash;

const VERSION: u32 = 1;

#[derive(Serialize)]
struct Versioned<T> {
    version: u32,
    #[serde(flatten)]
    content: T,
}

#[derive(Deserialize)]
struct Envelope {
    version: u32,
    /// Of all that comes before it. A file may be without.
    sha256: Option<String>,
}

pub fn write(path: &Path, content: &impl Serialize) -> Result<(), StoreError> {
    let mut body = serde_json::to_vec(&Versioned { version: VERSION, content })
        .map_err(|error| StoreError::writing(path)(error.into()))?;
    body.pop();
    let end = ending(&Hash::<32>::of([&body]).to_string());
    files::write_atomically(path, 0o600, &[&body, end.as_bytes()])
}

pub fn read<T: DeserializeOwned>(path: &Path) -> Result<Option<T>, StoreError> {
    let Some(bytes) = files::read_if_there(path)? else { return Ok(None) };
    let damaged = |error| StoreError::damaged(path, error);
    let Envelope { version, sha256 } = serde_json::from_slice(&bytes).map_err(damaged)?;
    // Before the version, or one spoiled digit would pass for a later format and stop a rollback.
    if let Some(sum) = sha256
        && let Some(body) = bytes.strip_suffix(ending(&sum).as_bytes())
        && Hash::<32>::of([body]).to_string() != sum
    {
        return Err(StoreError::damaged(path, "its checksum is wrong"));
    }
    StoreError::check_version(path, version, VERSION)?;
    serde_json::from_slice(&bytes).map(Some).map_err(damaged)
}

fn ending(checksum: &str) -> String {
    format!(",\"sha256\":\"{checksum}\"}}\n")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::plan::records::State;

    #[test]
    fn a_flipped_bit_is_noticed_or_changes_nothing() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let state = State { commit: Some("4be1f09".into()), ..State::default() };
        write(file.path(), &state).unwrap();
        let sound = std::fs::read(file.path()).unwrap();
        for (at, bit) in (0..sound.len()).flat_map(|at| (0..8).map(move |bit| (at, bit))) {
            let mut bytes = sound.clone();
            bytes[at] ^= 1 << bit;
            std::fs::write(file.path(), bytes).unwrap();
            match read::<State>(file.path()) {
                Err(StoreError::Damaged { .. }) => {}
                other => assert_eq!(other.unwrap().as_ref(), Some(&state), "byte {at}"),
            }
        }
    }

    #[test]
    fn a_later_version_is_not_taken_for_damage() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(file.path(), r#"{"version":2}"#).unwrap();
        assert!(matches!(read::<State>(file.path()), Err(StoreError::TooNew { .. })));
    }
}
