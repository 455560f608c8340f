//! Addresses, prefixes and ranges, as people write them.

use std::net::IpAddr;

use super::{Node, Problem, Warnings, whole_number};
use crate::policy::Addresses;
use crate::traffic::{Family, Span};

/// Gathers the entries of a set or of a list of addresses.
#[derive(Default)]
pub struct Members {
    v4: Vec<Span>,
    v6: Vec<Span>,
}

struct Member {
    family: Family,
    span: Span,
    /// Whether a prefix was written with bits set beyond its length.
    host_bits: bool,
}

impl Members {
    pub fn read(&mut self, node: &Node, warnings: &mut Warnings) -> Result<(), Problem> {
        self.parse(node.text()?, warnings, |problem| node.locate(problem))
    }

    /// `locate` gives an error or a warning its place.
    pub fn parse(
        &mut self,
        text: &str,
        warnings: &mut Warnings,
        locate: impl Fn(Problem) -> Problem,
    ) -> Result<(), Problem> {
        let Member { family, span, host_bits } = Member::from_text(text).map_err(&locate)?;
        if host_bits {
            warnings.add(|| {
                let block = family.describe(span);
                let message = format!("`{text}` has host bits set, and is read as {block}");
                locate(Problem::new(message).hint("for the one address, leave out the length"))
            });
        }
        self.extend([(family, span)]);
        Ok(())
    }

    pub fn extend(&mut self, members: impl IntoIterator<Item = (Family, Span)>) {
        members.into_iter().for_each(|(family, span)| match family {
            Family::V4 => self.v4.push(span),
            Family::V6 => self.v6.push(span),
        });
    }

    pub fn finish(self) -> Addresses {
        let [v4, v6] = [self.v4, self.v6].map(|spans| {
            let mut spans = Span::disjoint(spans);
            spans.shrink_to_fit();
            spans
        });
        Addresses { v4, v6 }
    }
}

impl Member {
    fn from_text(text: &str) -> Result<Self, Problem> {
        if let Some((base, length)) = text.split_once('/') {
            Self::prefix(text, base, length.trim())
        } else if let Some((first, last)) = text.split_once('-')
            && first.trim().parse::<IpAddr>().is_ok()
        {
            Self::range(text, first, last)
        } else {
            let (family, number) = address(text)?;
            Ok(Self { family, span: Span::one(number), host_bits: false })
        }
    }

    fn prefix(text: &str, base: &str, length: &str) -> Result<Self, Problem> {
        let (family, number) = address(base)?;
        let bits = 8 * family.address_bytes() as u32;
        let Some(length) = whole_number::<u32>(length).ok().filter(|length| *length <= bits) else {
            return Err(Problem::new(format!("`{text}` has no valid prefix length"))
                .hint(format!("after the `/` comes a number from 0 to {bits}")));
        };
        let span = Span::prefix(family, number, length);
        Ok(Self { family, span, host_bits: span.first != number })
    }

    fn range(text: &str, first: &str, last: &str) -> Result<Self, Problem> {
        let ((family, first), (last_family, last)) = (address(first)?, address(last)?);
        if family != last_family {
            Err(Problem::new(format!("the range `{text}` mixes IPv4 and IPv6")))
        } else if first > last {
            Err(Problem::new(format!("the range `{text}` runs backwards")))
        } else {
            Ok(Self { family, span: Span::new(first, last), host_bits: false })
        }
    }
}

fn address(text: &str) -> Result<(Family, u128), Problem> {
    let text = text.trim();
    text.parse().map(Family::split).map_err(|_| {
        let dotted = text.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.');
        if dotted && text.split('.').any(|part| part.len() > 1 && part.starts_with('0')) {
            return Problem::new(format!("`{text}` is ambiguous: a leading zero can mean octal"))
                .hint("write each part in decimal, without leading zeros");
        }
        Problem::new(format!("`{text}` is not an IP address")).hint(if text.contains(',') {
            "several values go in brackets, as in `[192.0.2.1, 192.0.2.2]`"
        } else {
            "write 192.0.2.1, 2001:db8::/32 or 192.0.2.10-192.0.2.20; a host name goes in a set, under `dns`"
        })
    })
}
