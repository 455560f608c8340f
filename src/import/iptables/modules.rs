//! Which module each option of a rule belongs to. iptables takes any unambiguous start of a name, and
//! one name can mean different things: `--proto` is `--protocol`, except behind `-m policy`.

use super::options::Opt;
use crate::input::Problem;

/// The owner of the options that need no module.
const CORE: &str = "";

/// A module, by its names, and its options. The first of an option's names is the one that we use.
type Module = (&'static str, &'static str);

#[rustfmt::skip]
const MODULES: &[Module] = &[
    (CORE, "append|A delete|D insert|I replace|R check|C list|L list-rules|S flush|F zero|Z new-chain|N \
            delete-chain|X rename-chain|E policy|P source|src|s destination|dst|d protocol|p in-interface|i \
            out-interface|o jump|j goto|g match|m fragments|f set-counters|c ipv4|4 ipv6|6 verbose|v numeric|n"),
    ("tcp", "dport|destination-port sport|source-port syn tcp-flags tcp-option"),
    ("udp|udplite", "dport|destination-port sport|source-port"),
    ("sctp", "dport|destination-port sport|source-port chunk-types"),
    ("dccp", "dport|destination-port sport|source-port dccp-types dccp-option"),
    ("icmp", "icmp-type"),
    ("icmp6|icmpv6|ipv6-icmp", "icmpv6-type"),
    ("esp", "espspi"),
    ("ah", "ahspi ahlen ahres"),
    ("mh|ipv6-mh", "mh-type"),
    ("multiport", "dports|destination-ports sports|source-ports ports"),
    ("state", "state"),
    ("conntrack", "ctstate ctproto ctorigsrc ctorigdst ctreplsrc ctrepldst ctorigsrcport ctorigdstport \
                   ctreplsrcport ctrepldstport ctstatus ctexpire ctdir"),
    ("comment", "comment"),
    ("iprange", "src-range dst-range"),
    ("pkttype", "pkt-type"),
    ("addrtype", "src-type dst-type limit-iface-in limit-iface-out"),
    ("mac", "mac-source"),
    ("helper", "helper"),
    ("owner", "uid-owner gid-owner socket-exists suppl-groups"),
    ("policy", "dir pol strict reqid spi proto mode tunnel-src tunnel-dst next"),
    ("limit", "limit limit-burst"),
    ("connlimit", "connlimit-upto connlimit-above connlimit-mask connlimit-saddr connlimit-daddr"),
    ("hashlimit", "hashlimit-upto|hashlimit hashlimit-above hashlimit-burst hashlimit-mode hashlimit-name \
                   hashlimit-srcmask hashlimit-dstmask hashlimit-htable-size hashlimit-htable-max \
                   hashlimit-htable-expire hashlimit-htable-gcinterval hashlimit-rate-match hashlimit-rate-interval"),
    ("recent", "set rcheck update remove seconds reap hitcount rttl name rsource rdest mask"),
    ("ACCEPT|DROP|RETURN|NOTRACK", ""),
    ("REJECT", "reject-with"),
    ("LOG", "log-level log-prefix log-tcp-sequence log-tcp-options log-ip-options log-uid log-macdecode"),
    ("CT", "notrack helper ctevents expevents zone zone-orig zone-reply timeout"),
    ("DNAT", "to-destination random persistent"),
    ("SNAT", "to-source random random-fully persistent"),
    ("MASQUERADE", "to-ports random random-fully"),
    ("REDIRECT", "to-ports random"),
];

/// An option under its usual name, without dashes.
#[derive(Clone)]
pub struct Resolved {
    /// The first name of its module. `None` if we do not know that module's options.
    pub module: Option<&'static str>,
    pub option: Opt,
}

pub fn is_known(name: &str) -> bool {
    module(name).is_some()
}

/// `is_chain` tells the targets that have no options.
pub fn resolve(
    options: Vec<Opt>,
    is_chain: impl Fn(&str) -> bool,
) -> Result<Vec<Resolved>, Problem> {
    // The latest comes first. `-p` loads its module only for an option that no other has.
    let (mut loaded, mut of_protocol, mut has_others) = (vec![&MODULES[0]], None, false);
    let mut resolved = Vec::new();
    for mut option in options {
        let is_long = option.name.starts_with("--");
        let typed = option.name.trim_start_matches('-').to_owned();
        let exact = |name: &str| name == typed && is_long == (name.len() > 1);
        let shortened = |name: &str| is_long && name.starts_with(&typed) && !has_others;
        let found: [&dyn Fn() -> Vec<_>; 4] = [
            &|| candidates(&loaded, exact).first().copied().into_iter().collect(),
            &|| candidates(of_protocol.as_slice(), exact),
            &|| candidates(&loaded, shortened),
            &|| candidates(of_protocol.as_slice(), shortened),
        ];
        let (owner, name) = match found.iter().map(|it| it()).find(|all| !all.is_empty()).as_deref()
        {
            Some([(owner, name)]) => (Some(*owner), *name),
            Some(_) => return Err(Problem::new(format!("`{}` is ambiguous", option.name))),
            None if has_others => (None, &*typed),
            None => return Err(unknown(&option.name, &typed)),
        };
        option.name = name.into();
        match (owner, name, option.values.first()) {
            (Some(CORE), "protocol", Some(name)) => of_protocol = protocol_module(name),
            (Some(CORE), "jump" | "goto", Some(name)) if is_chain(name) => {}
            (Some(CORE), "match" | "jump", Some(name)) => match module(name) {
                Some(known) => loaded.insert(0, known),
                None => has_others = true,
            },
            _ => {}
        }
        resolved.push(Resolved { module: owner, option });
    }
    Ok(resolved)
}

/// Each option of `modules` that has a name that `fits`, with its module.
fn candidates(
    modules: &[&'static Module],
    fits: impl Fn(&str) -> bool,
) -> Vec<(&'static str, &'static str)> {
    let first = |names: &'static str| names.split('|').next().unwrap_or_default();
    let each = modules
        .iter()
        .flat_map(|(module, options)| options.split(' ').map(move |it| (first(module), it)));
    let mut found = Vec::from_iter(
        each.filter(|(_, names)| names.split('|').any(&fits)).map(|(of, it)| (of, first(it))),
    );
    found.dedup();
    found
}

fn module(name: &str) -> Option<&'static Module> {
    MODULES[1..].iter().find(|(names, _)| names.split('|').any(|known| known == name))
}

fn protocol_module(text: &str) -> Option<&'static Module> {
    let numbered = || super::values::protocol_number(text)?.name();
    module(&text.to_ascii_lowercase()).or_else(|| module(numbered()?))
}

fn unknown(option: &str, typed: &str) -> Problem {
    let all = Vec::from_iter(MODULES);
    match candidates(&all, |name| name == typed).first() {
        Some(("tcp", _)) => Problem::new(format!("`{option}` needs a protocol, such as `-p tcp`")),
        Some((module, _)) if module.starts_with(char::is_lowercase) => {
            Problem::new(format!("`{option}` needs `-m {module}` ahead of it"))
        }
        _ => Problem::new(format!("unknown option `{option}`")),
    }
}
