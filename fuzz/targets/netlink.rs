//! Changing a value's size breaks every length around it, so half of the mutations repair those.

#![no_main]

use std::ops::Range;

use fastrand::Rng;
use libfuzzer_sys::{fuzz_mutator, fuzz_target, fuzzer_mutate};

/// How messages or attributes are laid out: a header that starts with the length, then a payload.
#[derive(Clone, Copy)]
struct Framing {
    header: usize,
    /// Where the low 16 bits of the length are.
    length_at: usize,
}

const MESSAGE: Framing =
    Framing { header: 20, length_at: if cfg!(target_endian = "big") { 2 } else { 0 } };
const ATTRIBUTE: Framing = Framing { header: 4, length_at: 0 };

fuzz_target!(|bytes: &[u8]| fwagent::fuzzing::netlink(bytes));

fuzz_mutator!(|buffer: &mut [u8], size: usize, max_size: usize, seed: u32| {
    let mut random = Rng::with_seed(seed.into());
    let mutated = random.bool().then(|| mutate_one(&buffer[..size], MESSAGE, &mut random));
    match mutated.flatten().filter(|bytes| bytes.len() <= max_size) {
        Some(bytes) => {
            buffer[..bytes.len()].copy_from_slice(&bytes);
            bytes.len()
        }
        None => fuzzer_mutate(buffer, size, max_size),
    }
});

/// Drops, repeats or changes one of the records in `bytes`. `None` if there are none.
fn mutate_one(bytes: &[u8], framing: Framing, random: &mut Rng) -> Option<Vec<u8>> {
    let chosen = random.choice(records(bytes, framing)?)?;
    let (header, payload) = bytes[chosen.clone()].split_at(framing.header);
    let replacement = match random.u8(..16) {
        0 => Vec::new(),
        1 => record(header, payload, framing).repeat(2),
        _ => {
            let nested = mutate_one(payload, ATTRIBUTE, random);
            record(header, &nested.unwrap_or_else(|| mutate_value(payload)), framing)
        }
    };
    let after = bytes.get(chosen.end.next_multiple_of(4)..).unwrap_or_default();
    Some([&bytes[..chosen.start], &replacement, after].concat())
}

fn mutate_value(value: &[u8]) -> Vec<u8> {
    let room = value.len() + 32;
    let mut buffer = value.to_vec();
    buffer.resize(room, 0);
    let size = fuzzer_mutate(&mut buffer, value.len(), room);
    buffer.truncate(size);
    buffer
}

/// `None` unless `bytes` holds nothing but records.
fn records(bytes: &[u8], framing: Framing) -> Option<Vec<Range<usize>>> {
    let (mut records, mut start) = (Vec::new(), 0);
    while start < bytes.len() {
        let length = u16::from_ne_bytes(*bytes.get(start + framing.length_at..)?.first_chunk()?);
        let end = start + usize::from(length);
        bytes.get(start + framing.header..end)?;
        records.push(start..end);
        start = end.next_multiple_of(4);
    }
    Some(records)
}

fn record(header: &[u8], payload: &[u8], framing: Framing) -> Vec<u8> {
    let mut record = [header, payload].concat();
    let length = record.len() as u16;
    record[framing.length_at..][..2].copy_from_slice(&length.to_ne_bytes());
    record.resize(record.len().next_multiple_of(4), 0);
    record
}
