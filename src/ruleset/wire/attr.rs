//! Netlink messages and attributes. Reading never fails: what is cut short is not there.

use crate::ruleset::Raw;

const NESTED: u16 = 0x8000;
const TYPE_MASK: u16 = 0x3fff;
const HEADER: usize = 16;

/// The attributes in a byte string, as (type, payload).
#[derive(Clone, Copy, Default)]
pub struct Attrs<'a>(pub &'a [u8]);

impl<'a> Iterator for Attrs<'a> {
    type Item = (u16, &'a [u8]);

    fn next(&mut self) -> Option<Self::Item> {
        let &[a, b, c, d] = self.0.first_chunk()?;
        let len = usize::from(u16::from_ne_bytes([a, b]));
        let payload = self.0.get(4..len)?;
        self.0 = self.0.get(len.next_multiple_of(4)..).unwrap_or_default();
        Some((u16::from_ne_bytes([c, d]) & TYPE_MASK, payload))
    }
}

impl<'a> Attrs<'a> {
    pub fn get(mut self, kind: u16) -> Option<&'a [u8]> {
        self.find(|(found, _)| *found == kind).map(|(_, payload)| payload)
    }

    pub fn nested(self, kind: u16) -> Self {
        Self(self.get(kind).unwrap_or_default())
    }

    pub fn u8(self, kind: u16) -> Option<u8> {
        self.get(kind)?.first().copied()
    }

    pub fn u16(self, kind: u16) -> Option<u16> {
        self.get(kind)?.try_into().ok().map(u16::from_be_bytes)
    }

    pub fn u32(self, kind: u16) -> Option<u32> {
        self.get(kind)?.try_into().ok().map(u32::from_be_bytes)
    }

    pub fn u64(self, kind: u16) -> Option<u64> {
        self.get(kind)?.try_into().ok().map(u64::from_be_bytes)
    }

    pub fn text(self, kind: u16) -> Option<String> {
        self.get(kind).map(text)
    }

    pub fn has_only(mut self, known: &[u16]) -> bool {
        self.all(|(kind, _)| known.contains(&kind))
    }

    /// A copy of the attributes that `keep` accepts, byte for byte.
    pub fn keeping(mut self, keep: impl Fn(u16, &[u8]) -> bool) -> Raw {
        let mut kept = Vec::new();
        let mut start = self.0;
        while let Some((kind, payload)) = self.next() {
            if keep(kind, payload) {
                kept.extend(&start[..4 + payload.len()]);
                kept.resize(kept.len().next_multiple_of(4), 0);
            }
            start = self.0;
        }
        kept.into()
    }

    pub fn without(self, unwanted: &[u16]) -> Raw {
        self.keeping(|kind, _| !unwanted.contains(&kind))
    }
}

/// A string that may end in a zero byte.
pub fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes.split(|byte| *byte == 0).next().unwrap_or_default()).into_owned()
}

#[derive(Clone, Copy)]
pub struct Message<'a> {
    pub kind: u16,
    pub flags: u16,
    pub sequence: u32,
    pub payload: &'a [u8],
}

impl<'a> Message<'a> {
    pub fn all_in(mut bytes: &'a [u8]) -> impl Iterator<Item = Self> {
        std::iter::from_fn(move || {
            let header: &[u8; HEADER] = bytes.first_chunk()?;
            let word = |at: usize| {
                u32::from_ne_bytes([header[at], header[at + 1], header[at + 2], header[at + 3]])
            };
            let half = |at: usize| u16::from_ne_bytes([header[at], header[at + 1]]);
            let len = word(0) as usize;
            let payload = bytes.get(HEADER..len)?;
            bytes = bytes.get(len.next_multiple_of(4)..).unwrap_or_default();
            Some(Self { kind: half(4), flags: half(6), sequence: word(8), payload })
        })
    }

    /// The address family of a netfilter message.
    pub fn family(&self) -> u8 {
        self.payload.first().copied().unwrap_or_default()
    }

    /// The attributes of a netfilter message.
    pub fn attrs(&self) -> Attrs<'a> {
        Attrs(self.payload.get(4..).unwrap_or_default())
    }
}

/// Builds netfilter messages and their attributes.
#[derive(Default)]
pub struct Writer {
    pub bytes: Vec<u8>,
}

impl Writer {
    /// Attributes alone, outside any message.
    pub fn attrs(fill: impl FnOnce(&mut Self)) -> Raw {
        let mut writer = Self::default();
        fill(&mut writer);
        writer.bytes.into()
    }

    pub fn message(
        &mut self,
        kind: u16,
        flags: u16,
        family: u8,
        resource: u16,
        fill: impl FnOnce(&mut Self),
    ) {
        let start = self.bytes.len();
        self.bytes.extend_from_slice(&[0; 4]);
        self.bytes.extend_from_slice(&kind.to_ne_bytes());
        self.bytes.extend_from_slice(&flags.to_ne_bytes());
        // The offset serves as the sequence number, so that an error leads back to its message.
        self.bytes.extend_from_slice(&(start as u32).to_ne_bytes());
        self.bytes.extend_from_slice(&[0, 0, 0, 0, family, 0]);
        self.bytes.extend_from_slice(&resource.to_be_bytes());
        fill(self);
        let len = (self.bytes.len() - start) as u32;
        self.bytes[start..start + 4].copy_from_slice(&len.to_ne_bytes());
    }

    #[inline]
    pub fn nest(&mut self, kind: u16, fill: impl FnOnce(&mut Self)) {
        let start = self.bytes.len();
        self.bytes.extend_from_slice(&[0; 4]);
        fill(self);
        let header = header(kind | NESTED, self.bytes.len() - start);
        self.bytes[start..start + 4].copy_from_slice(&header);
        self.pad();
    }

    #[inline]
    pub fn put(&mut self, kind: u16, payload: &[u8]) {
        self.bytes.extend_from_slice(&header(kind, 4 + payload.len()));
        self.bytes.extend_from_slice(payload);
        self.pad();
    }

    #[inline]
    pub fn u32(&mut self, kind: u16, value: u32) {
        self.bytes.extend_from_slice([header(kind, 8), value.to_be_bytes()].as_flattened());
    }

    pub fn u64(&mut self, kind: u16, value: u64) {
        self.put(kind, &value.to_be_bytes());
    }

    #[inline]
    pub fn text(&mut self, kind: u16, text: &str) {
        self.bytes.extend_from_slice(&header(kind, 4 + text.len() + 1));
        self.bytes.extend_from_slice(text.as_bytes());
        self.bytes.push(0);
        self.pad();
    }

    /// An nf_tables data attribute that holds a plain value.
    #[inline]
    pub fn value(&mut self, kind: u16, value: &[u8]) {
        self.nest(kind, |out| out.put(super::abi::data::VALUE, value));
    }

    pub fn raw(&mut self, attrs: &[u8]) {
        self.bytes.extend_from_slice(attrs);
    }

    #[inline]
    fn pad(&mut self) {
        while !self.bytes.len().is_multiple_of(4) {
            self.bytes.push(0);
        }
    }
}

#[inline]
fn header(kind: u16, len: usize) -> [u8; 4] {
    let ([a, b], [c, d]) = ((len as u16).to_ne_bytes(), kind.to_ne_bytes());
    [a, b, c, d]
}
