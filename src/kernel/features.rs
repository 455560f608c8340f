//! The parts of nf_tables that a kernel may have been built without, and what needs each.

use nix::errno::Errno;

use crate::ruleset::wire::abi::{self, chain, dynset, expr, message, object, rule};
use crate::ruleset::wire::{Attrs, Message};

/// The kernel's name for an expression or a type of chain, what needs it, and its module.
#[rustfmt::skip]
const OPTIONAL: [(&str, &str, &str); 11] = [
    ("connlimit", "`limit.connections`", "nft_connlimit"),
    ("limit", "`limit.rate` and `log`", "nft_limit"),
    ("log", "`log` and host names", "nft_log"),
    ("reject", "`reject`", "nft_reject_inet"),
    ("objref", "helpers", "nft_objref"),
    ("nat", "`dnat` and `snat`", "nft_nat"),
    ("masq", "`masquerade`", "nft_masq"),
    ("redir", "`redirect`", "nft_redir"),
    ("fib", "`nat`", "nft_fib_inet"),
    ("socket", "the recorder of flows", "nft_socket"),
    ("ct", "every policy", "nft_ct"),
];

/// What the kernel may lack if it has answered `request` with `errno`, as the end of a message.
pub fn lacking(errno: Errno, request: Message<'_>) -> Option<String> {
    matches!(errno, Errno::ENOENT | Errno::EOPNOTSUPP).then_some(())?;
    let (attrs, mut names) = (request.attrs(), Vec::new());
    let needs = match request.kind {
        message::NEW_RULE => {
            attrs.nested(rule::EXPRESSIONS).for_each(|(_, it)| name_all(Attrs(it), &mut names));
            let used = OPTIONAL.iter().filter(|(name, ..)| names.iter().any(|it| it == name));
            used.map(|(_, feature, module)| format!("{module}, for {feature}")).collect()
        }
        message::NEW_CHAIN if attrs.text(chain::TYPE)? == "nat" => {
            vec!["nft_chain_nat, for `nat`".into()]
        }
        message::NEW_OBJECT if attrs.u32(object::TYPE)? == abi::HELPER_OBJECT => {
            let helper = attrs.nested(object::DATA).text(abi::helper::NAME)?;
            vec![format!("nf_conntrack_{0}, for the {0} helper", helper.escape_debug())]
        }
        _ => Vec::new(),
    };
    (!needs.is_empty()).then(|| format!("; it seems to lack the module {}", needs.join(", or ")))
}

/// Adds the name of `expression`, and of those that it puts in a set.
fn name_all(expression: Attrs<'_>, names: &mut Vec<String>) {
    let (name, data) = (expression.text(expr::NAME), expression.nested(expr::DATA));
    if name.as_deref() == Some("dynset") {
        let several = data.nested(dynset::EXPRESSIONS).map(|(_, it)| Attrs(it));
        names.extend(
            several.chain([data.nested(dynset::EXPRESSION)]).flat_map(|it| it.text(expr::NAME)),
        );
    }
    names.extend(name);
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ruleset::{Ruleset, Transaction, compile};
    use crate::source::Source;

    /// All that a kernel could be said to lack for the source `text`.
    fn lacks(text: &str, errno: Errno) -> String {
        let source = Source::from_files(&[("a.yaml", text.as_bytes())]).unwrap();
        let ruleset = compile(Some(&source.policy_for(&Default::default()).unwrap()), &[]);
        let transaction = Transaction::between(&Ruleset::default(), &ruleset);
        Message::all_in(transaction.messages()).filter_map(|it| lacking(errno, it)).collect()
    }

    #[test]
    fn each_optional_feature_is_named_with_its_module() {
        let rule = |keys| format!("rules: [{{ name: a, {keys} }}]");
        let nat =
            "rules: []\nnat: [{ name: a, action: masquerade, match: { out_interface: eth0 } }]";
        let cases = [
            (
                rule("match: { port: 1 }, limit: { connections: 2, per: source }"),
                "nft_connlimit, for",
            ),
            (rule("match: { port: 1 }, log: true"), "nft_log, for `log`"),
            (rule("match: { port: 1 }, action: reject"), "nft_reject_inet, for `reject`"),
            (rule("match: { service: ftp }"), "nf_conntrack_ftp, for the ftp helper"),
            (nat.into(), "nft_chain_nat, for `nat`"),
            (nat.into(), "nft_masq, for `masquerade`"),
        ];
        for (text, words) in cases {
            assert!(lacks(&text, Errno::ENOENT).contains(words), "{text}");
            assert!(!lacks("rules: []", Errno::ENOENT).contains(words), "{text}");
            assert_eq!(lacks(&text, Errno::EBUSY), "");
        }
    }
}
