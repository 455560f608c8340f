//! Conntrack helpers, which read a connection and let in the data connections that it announces.

use super::wire::{Writer, abi};
use super::{Expr, INET, Object, ObjectKind, Rule};
use crate::policy::Helper;

const PREFIX: &str = "_helper_";

/// The statement that gives a new connection this helper.
pub fn assign(helper: Helper) -> Expr {
    Expr::Object { kind: abi::HELPER_OBJECT, name: format!("{PREFIX}{helper}") }
}

/// The helper of the agent's object with this name.
pub fn named(name: &str) -> Option<Helper> {
    Helper::ALL.into_iter().find(|helper| name.strip_prefix(PREFIX) == Some(helper.name()))
}

/// The attributes stand as the kernel lists them, or the object would seem to have changed.
pub fn object(helper: Helper) -> Object {
    let attrs = Writer::attrs(|out| {
        out.nest(abi::object::DATA, |out| {
            out.text(abi::helper::NAME, helper.name());
            out.put(abi::helper::PROTOCOL, &[helper.protocol().0]);
            out.put(abi::helper::FAMILY, &u16::from(INET).to_be_bytes());
        });
    });
    let kind = ObjectKind::Stateful(abi::HELPER_OBJECT);
    Object { kind, name: format!("{PREFIX}{helper}"), attrs }
}

impl Object {
    /// The agent makes no objects but these.
    pub fn helper(&self) -> Option<Helper> {
        named(&self.name).filter(|_| self.kind == ObjectKind::Stateful(abi::HELPER_OBJECT))
    }
}

impl Expr {
    /// The helper that it assigns, if it uses one of the agent's objects.
    pub fn helper(&self) -> Option<Helper> {
        if let Self::Object { kind: abi::HELPER_OBJECT, name } = self { named(name) } else { None }
    }
}

impl Rule {
    pub fn helper(&self) -> Option<Helper> {
        self.exprs().iter().find_map(Expr::helper)
    }
}
