//! Expressions, as the kernel's attributes.

use super::abi::{self, *};
use super::write::{Binding, Purpose};
use super::{Attrs, Writer};
use crate::ruleset::{ChainRef, Expr, SetRef, SetUpdate, Source, VERDICT_REGISTER, Verdict};

/// Writes `expr` as a list item. `binding` names its anonymous set or chain, which was sent before.
pub fn item(out: &mut Writer, expr: &Expr, binding: Option<&Binding>, purpose: Purpose) {
    out.nest(any::LIST_ITEM, |out| contents(out, expr, binding, purpose));
}

fn contents(out: &mut Writer, expr: &Expr, binding: Option<&Binding>, purpose: Purpose) {
    out.text(expr::NAME, name(expr));
    out.nest(expr::DATA, |out| attributes(out, expr, binding, purpose));
}

/// The kernel's name for the expression's type.
fn name(expr: &Expr) -> &str {
    match expr {
        Expr::Load { source: Source::Meta(_), .. } => "meta",
        Expr::Load { source: Source::Payload { .. }, .. } => "payload",
        Expr::Load { source: Source::Conntrack { .. }, .. } => "ct",
        Expr::Load { source: Source::Fib { .. }, .. } => "fib",
        Expr::Mask { .. } => "bitwise",
        Expr::Compare { .. } => "cmp",
        Expr::Range { .. } => "range",
        Expr::Lookup { .. } => "lookup",
        Expr::SetUpdate(_) => "dynset",
        Expr::Object { .. } | Expr::ObjectMap { .. } => "objref",
        Expr::Counter { .. } => "counter",
        Expr::Limit(_) => "limit",
        Expr::Log { .. } => "log",
        Expr::Reject { .. } => "reject",
        Expr::Verdict(_) => "immediate",
        Expr::Nat(nat) => &nat.name,
        Expr::Other { name, .. } => name,
    }
}

fn attributes(out: &mut Writer, expr: &Expr, binding: Option<&Binding>, purpose: Purpose) {
    let identity = purpose == Purpose::Identity;
    match expr {
        Expr::Load { source, into } => load(out, *source, *into),
        Expr::Mask { from, into, mask, xor } => {
            out.u32(bitwise::FROM, *from);
            out.u32(bitwise::INTO, *into);
            out.u32(bitwise::LEN, mask.len() as u32);
            out.value(bitwise::MASK, mask);
            out.value(bitwise::XOR, xor);
        }
        Expr::Compare { register, op, value } => {
            out.u32(cmp::REGISTER, *register);
            out.u32(cmp::OP, *op as u32);
            out.value(cmp::DATA, value);
        }
        Expr::Range { register, negated, first, last } => {
            out.u32(range::REGISTER, *register);
            out.u32(range::OP, (*negated).into());
            out.value(range::FIRST, first);
            out.value(range::LAST, last);
        }
        Expr::Lookup { register, set, negated, into } => {
            set_name(out, set, binding, lookup::SET, lookup::SET_ID);
            out.u32(lookup::REGISTER, *register);
            out.u32(lookup::FLAGS, (*negated).into());
            if let Some(into) = into {
                out.u32(lookup::INTO, *into);
            }
        }
        Expr::SetUpdate(update) => set_update(out, update, binding, purpose),
        Expr::Object { kind, name } => {
            out.u32(objref::TYPE, *kind);
            out.text(objref::NAME, name);
        }
        Expr::ObjectMap { register, set } => {
            out.u32(objref::REGISTER, *register);
            set_name(out, set, binding, objref::SET, objref::SET_ID);
        }
        Expr::Counter { packets, bytes } if *packets > 0 && !identity => {
            out.u64(counter::BYTES, *bytes);
            out.u64(counter::PACKETS, *packets);
        }
        Expr::Counter { .. } => {}
        Expr::Limit(rate) => {
            out.u64(limit::COUNT, rate.count);
            out.u64(limit::SECONDS, rate.seconds);
            out.u32(limit::BURST, rate.burst);
            out.u32(limit::TYPE, rate.kind);
            out.u32(limit::FLAGS, rate.flags);
        }
        Expr::Log { prefix } => out.text(log::PREFIX, prefix),
        Expr::Reject { kind, code } => {
            out.u32(reject::TYPE, *kind);
            if let Some(code) = code {
                out.put(reject::CODE, &[*code]);
            }
        }
        Expr::Verdict(given) => {
            out.u32(immediate::INTO, VERDICT_REGISTER);
            out.nest(immediate::DATA, |out| {
                out.nest(data::VERDICT, |out| verdict(out, given, binding))
            });
        }
        Expr::Nat(nat) => out.raw(&nat.attrs),
        Expr::Other { name, attrs } => match name.as_str() {
            "quota" if identity => out.raw(&Attrs(attrs).without(&[quota::CONSUMED])),
            "last" if identity => {}
            _ => out.raw(attrs),
        },
    }
}

fn load(out: &mut Writer, source: Source, into: u32) {
    // The destination register is attribute 1 of all four.
    out.u32(meta::INTO, into);
    match source {
        Source::Meta(key) => out.u32(meta::KEY, key),
        Source::Payload { base, offset, len } => {
            out.u32(payload::BASE, base);
            out.u32(payload::OFFSET, offset);
            out.u32(payload::LEN, len);
        }
        Source::Conntrack { key, direction } => {
            out.u32(ct::KEY, key);
            if let Some(direction) = direction {
                out.put(ct::DIRECTION, &[direction]);
            }
        }
        Source::Fib { result, flags } => {
            out.u32(fib::RESULT, result);
            out.u32(fib::FLAGS, flags);
        }
    }
}

fn set_update(out: &mut Writer, update: &SetUpdate, binding: Option<&Binding>, purpose: Purpose) {
    set_name(out, &update.set, binding, dynset::SET, dynset::SET_ID);
    out.u32(dynset::OP, update.op);
    out.u32(dynset::KEY, update.key);
    out.raw(&update.attrs);
    let mut flags = u32::from(update.negated);
    match &update.exprs[..] {
        [] => {}
        [single] => out.nest(dynset::EXPRESSION, |out| contents(out, single, None, purpose)),
        several => {
            flags |= DYNSET_HAS_EXPRESSIONS;
            out.nest(dynset::EXPRESSIONS, |out| {
                several.iter().for_each(|expr| item(out, expr, None, purpose))
            });
        }
    }
    out.u32(dynset::FLAGS, flags);
}

fn set_name(
    out: &mut Writer,
    set: &SetRef,
    binding: Option<&Binding>,
    name_attr: u16,
    id_attr: u16,
) {
    match (set, binding) {
        (SetRef::Named(name), _) => out.text(name_attr, name),
        (SetRef::Inline(_), Some(binding)) => binding.write(out, name_attr, id_attr),
        (SetRef::Inline(_), None) => {}
    }
}

fn verdict(out: &mut Writer, given: &Verdict, binding: Option<&Binding>) {
    let code = match given {
        Verdict::Accept => abi::ACCEPT,
        Verdict::Drop => abi::DROP,
        Verdict::Continue => abi::CONTINUE,
        Verdict::Return => abi::RETURN,
        Verdict::Jump(_) => abi::JUMP,
        Verdict::Goto(_) => abi::GOTO,
    };
    out.u32(verdict::CODE, code as u32);
    match (given.chain(), binding) {
        (Some(ChainRef::Named(name)), _) => out.text(verdict::CHAIN, name),
        (Some(ChainRef::Inline(_)), Some(binding)) => {
            binding.write(out, verdict::CHAIN, verdict::CHAIN_ID)
        }
        _ => {}
    }
}
