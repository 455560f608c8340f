//! Expressions, from the kernel's attributes.

use super::abi::{self, *};
use super::{Attrs, Writer, read_nat};
use crate::ruleset::names::{STAGED_PREFIX, is_for_nat};
use crate::ruleset::nat::{in_usual_form, operand};
use crate::ruleset::{
    ChainRef, Comparison, Expr, RateLimit, Raw, SetRef, SetUpdate, Source, Verdict,
};
use crate::traffic::Family;

/// Reads a list of expressions. Sets and chains are all by name, even anonymous ones.
/// `family` is that of their table, if it has only one.
pub fn exprs(list: Attrs<'_>, family: Option<Family>) -> Vec<Expr> {
    let mut exprs = Vec::new();
    for (_, item) in list {
        exprs.push(expr(Attrs(item), &exprs, family));
    }
    exprs
}

fn expr(item: Attrs<'_>, before: &[Expr], family: Option<Family>) -> Expr {
    let (name, attrs) = (item.get(expr::NAME).unwrap_or_default(), item.nested(expr::DATA));
    understood(name.strip_suffix(&[0]).unwrap_or(name), attrs).unwrap_or_else(|| {
        let name = super::text(name);
        match read_nat::read(&name, attrs, before, family) {
            Some(nat) => Expr::Nat(Box::new(nat)),
            None => Expr::Other { attrs: replayable(&name, attrs), name },
        }
    })
}

/// The typed form, if it would lose nothing.
fn understood(name: &[u8], attrs: Attrs<'_>) -> Option<Expr> {
    let value = |kind| attrs.nested(kind).get(data::VALUE).map(Raw::from);
    let named = |kind| attrs.text(kind).map(SetRef::Named);
    let load = |source, into| Some(Expr::Load { source, into: attrs.u32(into)? });
    match name {
        b"meta" if attrs.has_only(&[meta::INTO, meta::KEY]) => {
            load(Source::Meta(attrs.u32(meta::KEY)?), meta::INTO)
        }
        b"payload" => {
            let (base, offset) = (attrs.u32(payload::BASE)?, attrs.u32(payload::OFFSET)?);
            load(Source::Payload { base, offset, len: attrs.u32(payload::LEN)? }, payload::INTO)
        }
        b"ct" => load(
            Source::Conntrack { key: attrs.u32(ct::KEY)?, direction: attrs.u8(ct::DIRECTION) },
            ct::INTO,
        ),
        b"fib" => load(
            Source::Fib { result: attrs.u32(fib::RESULT)?, flags: attrs.u32(fib::FLAGS)? },
            fib::INTO,
        ),
        b"bitwise" if attrs.u32(bitwise::OP).unwrap_or(0) == 0 => Some(Expr::Mask {
            from: attrs.u32(bitwise::FROM)?,
            into: attrs.u32(bitwise::INTO)?,
            mask: value(bitwise::MASK)?,
            xor: value(bitwise::XOR)?,
        }),
        b"cmp" => {
            use Comparison::*;
            let (all, number) =
                ([Equal, NotEqual, Less, AtMost, Greater, AtLeast], attrs.u32(cmp::OP)?);
            let op = all.into_iter().find(|op| *op as u32 == number)?;
            Some(Expr::Compare {
                register: attrs.u32(cmp::REGISTER)?,
                op,
                value: value(cmp::DATA)?,
            })
        }
        b"range" => Some(Expr::Range {
            register: attrs.u32(range::REGISTER)?,
            negated: attrs.u32(range::OP)? == 1,
            first: value(range::FIRST)?,
            last: value(range::LAST)?,
        }),
        b"lookup" => Some(Expr::Lookup {
            register: attrs.u32(lookup::REGISTER)?,
            set: named(lookup::SET)?,
            negated: attrs.u32(lookup::FLAGS).unwrap_or(0) & 1 != 0,
            into: attrs.u32(lookup::INTO),
        }),
        b"dynset" => Some(Expr::SetUpdate(Box::new(SetUpdate {
            set: named(dynset::SET)?,
            op: attrs.u32(dynset::OP)?,
            key: attrs.u32(dynset::KEY)?,
            negated: attrs.u32(dynset::FLAGS).unwrap_or(0) & 1 != 0,
            exprs: match attrs.get(dynset::EXPRESSION) {
                Some(single) => vec![expr(Attrs(single), &[], None)],
                None => exprs(attrs.nested(dynset::EXPRESSIONS), None),
            },
            // The kernel lists a time-out of 0, but refuses one for a set without time-outs.
            attrs: attrs.keeping(|kind, value| {
                kind == dynset::DATA || (kind == dynset::TIMEOUT && !is_zero(value))
            }),
        }))),
        b"objref" => match named(objref::SET) {
            Some(set) => Some(Expr::ObjectMap { register: attrs.u32(objref::REGISTER)?, set }),
            None => Some(Expr::Object {
                kind: attrs.u32(objref::TYPE)?,
                name: attrs.text(objref::NAME)?,
            }),
        },
        b"counter" => Some(Expr::Counter {
            packets: attrs.u64(counter::PACKETS).unwrap_or(0),
            bytes: attrs.u64(counter::BYTES).unwrap_or(0),
        }),
        b"limit" => Some(Expr::Limit(RateLimit {
            count: attrs.u64(limit::COUNT)?,
            seconds: attrs.u64(limit::SECONDS)?,
            burst: attrs.u32(limit::BURST)?,
            kind: attrs.u32(limit::TYPE)?,
            flags: attrs.u32(limit::FLAGS)?,
        })),
        b"log" if attrs.has_only(&[log::PREFIX, log::LEVEL]) => {
            let prefix = str::from_utf8(attrs.get(log::PREFIX)?.strip_suffix(&[0])?).ok()?.into();
            (attrs.u32(log::LEVEL).unwrap_or(LOG_LEVEL_DEFAULT) == LOG_LEVEL_DEFAULT)
                .then_some(Expr::Log { prefix })
        }
        b"reject" => {
            Some(Expr::Reject { kind: attrs.u32(reject::TYPE)?, code: attrs.u8(reject::CODE) })
        }
        b"immediate" => verdict(attrs.nested(immediate::DATA)).map(Expr::Verdict),
        _ => None,
    }
}

/// The verdict in a data attribute, if it holds one.
pub fn verdict(data: Attrs<'_>) -> Option<Verdict> {
    let attrs = data.nested(data::VERDICT);
    let chain = || attrs.text(verdict::CHAIN).map(ChainRef::Named);
    match attrs.u32(verdict::CODE)? as i32 {
        abi::ACCEPT => Some(Verdict::Accept),
        abi::DROP => Some(Verdict::Drop),
        abi::CONTINUE => Some(Verdict::Continue),
        abi::RETURN => Some(Verdict::Return),
        abi::JUMP => chain().map(Verdict::Jump),
        abi::GOTO => chain().map(Verdict::Goto),
        _ => None,
    }
}

/// Kernels differ in the order of attributes, and in whether they list one that is zero. What the agent
/// has compiled must read back as it was written, while a hand rule keeps its form, and so its id.
pub fn restore_compiled(exprs: &mut [Expr], chain: &str) {
    use byteorder::{FROM, INTO, LEN, OP, SIZE};
    for expr in exprs {
        if let Expr::SetUpdate(update) = expr {
            restore_compiled(&mut update.exprs, chain);
        }
        if is_for_nat(chain) {
            restore_nat(expr);
        }
        let Expr::Other { name, attrs } = expr else { continue };
        let listed = Attrs(attrs);
        let is_ours = |kind| listed.u32(kind) == Some(OWN_REGISTER);
        let order: &[u16] = match name.as_str() {
            "byteorder" if is_ours(FROM) => &[FROM, INTO, OP, LEN, SIZE],
            "rt" if is_ours(rt::INTO) => &[rt::KEY, rt::INTO],
            "connlimit" if ["rule_", STAGED_PREFIX].iter().any(|it| chain.starts_with(it)) => {
                &[connlimit::COUNT, connlimit::FLAGS]
            }
            _ => continue,
        };
        if listed.has_only(order) {
            *attrs = Writer::attrs(|out| {
                order.iter().for_each(|kind| out.u32(*kind, listed.u32(*kind).unwrap_or(0)));
            });
        }
    }
}

fn restore_nat(expr: &mut Expr) {
    match expr {
        Expr::Nat(statement) if statement.name != "target" => {
            let values =
                (1..=nat::FLAGS).map(|kind| Attrs(&statement.attrs).u32(kind).unwrap_or(0));
            statement.attrs = in_usual_form(&statement.name, values.collect());
        }
        Expr::Other { name, attrs } if name == "immediate" => {
            let value = Attrs(attrs).nested(immediate::DATA).get(data::VALUE);
            if let Some((register, value)) = Attrs(attrs).u32(immediate::INTO).zip(value) {
                *attrs = operand(register, value);
            }
        }
        _ => {}
    }
}

/// The kernel lists some attributes that it refuses as input.
fn replayable(name: &str, attrs: Attrs<'_>) -> Raw {
    match name {
        "osf" => attrs.keeping(|kind, value| kind != osf::FLAGS || !is_zero(value)),
        "quota" => replayable_quota(attrs),
        "exthdr" if attrs.get(exthdr::FROM).is_some() => attrs.without(&[exthdr::FLAGS]),
        "exthdr" if attrs.get(exthdr::INTO).is_none() => {
            attrs.without(&[exthdr::FLAGS, exthdr::OFFSET, exthdr::LEN])
        }
        _ => attrs.0.into(),
    }
}

pub fn replayable_quota(attrs: Attrs<'_>) -> Raw {
    Writer::attrs(|out| {
        out.raw(&attrs.without(&[quota::FLAGS]));
        out.u32(quota::FLAGS, attrs.u32(quota::FLAGS).unwrap_or(0) & !QUOTA_IS_DEPLETED);
    })
}

fn is_zero(value: &[u8]) -> bool {
    value.iter().all(|byte| *byte == 0)
}
