//! The options of one iptables rule, as what it matches and what it does.

use super::options::Opt;
use super::values::{self, any_of};
use crate::import::facts;
use crate::import::firewall::{Origin, Rule, Table, nat};
use crate::input::Problem;
use crate::policy::{Action, Limit};
use crate::render::Key;
use crate::ruleset::{NatKind, Source, Step, TCP_SYN};
use crate::traffic::{Family, Field, Traffic};

/// Modules that test nothing beyond their options, all of which are known here.
const KNOWN: &[&str] = &[
    "tcp",
    "udp",
    "udplite",
    "icmp",
    "icmp6",
    "icmpv6",
    "multiport",
    "state",
    "comment",
    "iprange",
    "limit",
    "pkttype",
];
/// Modules that test nothing beyond their options, some of which are known here.
const PARTLY_KNOWN: &[&str] =
    &["conntrack", "addrtype", "sctp", "dccp", "recent", "hashlimit", "connlimit"];
/// Targets that change something and let the packet go on.
#[rustfmt::skip]
const PASSING: &[&str] = &[
    "AUDIT", "CHECKSUM", "CLASSIFY", "CONNMARK", "CONNSECMARK", "CT", "DSCP", "ECN", "HL", "HMARK",
    "IDLETIMER", "LED", "MARK", "NOTRACK", "RATEEST", "SECMARK", "SET", "TCPMSS", "TCPOPTSTRIP",
    "TEE", "TOS", "TRACE", "TTL",
];
/// Options that only tune a test, or have no bearing on a verdict.
#[rustfmt::skip]
const SETTINGS: &[&str] = &[
    "-c", "--set-counters", "--name", "--mask", "--rsource", "--rdest", "--seconds", "--hitcount",
    "--reap", "--rttl", "--connlimit-mask", "--connlimit-saddr", "--connlimit-daddr",
    "--limit-burst",
];

/// One rule, or two for a target whose verdict could be either.
pub fn read(options: &[Opt], table: &Table, origin: &Origin) -> Result<Vec<Rule>, Problem> {
    let mut reader = Reader {
        options,
        family: table.family.unwrap_or(Family::V4),
        rule: Rule::new(origin.clone()),
        owner: Owner::Nobody,
        target: None,
    };
    options.iter().try_for_each(|option| reader.option(option))?;
    let Reader { mut rule, target, .. } = reader;
    let Some((option, target)) = target else { return Ok(vec![rule.finished()]) };

    let is_chain = table.chains.iter().any(|chain| chain.name == target && chain.base.is_none());
    rule.then = match target {
        _ if is_chain && matches!(option, "-g" | "--goto") => Step::Goto(target.into()),
        _ if is_chain => Step::Jump(target.into()),
        "ACCEPT" => Step::Decide(Action::Allow),
        "DROP" => Step::Decide(Action::Deny),
        "REJECT" => Step::Decide(Action::Reject),
        "RETURN" => Step::Return,
        "LOG" | "NFLOG" | "ULOG" => return Ok(vec![Rule { logs: true, ..rule }.finished()]),
        _ if PASSING.contains(&target) => {
            rule.side_effect = Some(format!("`-j {target}`"));
            rule.stops_tracking =
                target == "NOTRACK" || options.iter().any(|option| option.name == "--notrack");
            Step::Continue
        }
        "NFQUEUE" | "QUEUE" | "SYNPROXY" | "TPROXY" | "TARPIT" | "CLUSTERIP" | "DELUDE"
        | "CHAOS" | "SNPT" | "DNPT" | "FLOWOFFLOAD" => {
            return Ok(rule.with_any_verdict(&format!("what `-j {target}` decides")));
        }
        _ => NatKind::of_iptables(target).map(nat).ok_or_else(|| {
            Problem::new(format!("`{target}` is neither a chain of this table nor a known target"))
        })?,
    };
    Ok(vec![rule.finished()])
}

/// What an option that we do not know belongs to.
#[derive(PartialEq, Eq)]
enum Owner {
    Nobody,
    PartlyKnownModule,
    /// An unknown module, which is reported as a whole, or the target.
    Accounted,
}

struct Reader<'a> {
    options: &'a [Opt],
    family: Family,
    rule: Rule,
    owner: Owner,
    /// With the option that named it.
    target: Option<(&'a str, &'a str)>,
}

impl<'a> Reader<'a> {
    fn option(&mut self, option: &'a Opt) -> Result<(), Problem> {
        let name = option.name.as_str();
        match name {
            "-m" | "--match" => self.module(option.value()?),
            "-j" | "--jump" | "-g" | "--goto" => {
                let target = option.value()?;
                if self.target.replace((name, target)).is_some() {
                    return Err(Problem::new("the rule has two targets"));
                }
                if !["ACCEPT", "DROP", "RETURN"].contains(&target)
                    && !target.contains(char::is_lowercase)
                {
                    self.owner = Owner::Accounted;
                }
            }
            "--comment" => self.rule.comment = Some(comment(option.value()?)),
            "--limit" if !option.negated => self.limit(option, "--limit-burst", false)?,
            "--hashlimit" | "--hashlimit-upto"
                if !option.negated && self.counts_each_sender(option) =>
            {
                self.limit(option, "--hashlimit-burst", true)?;
            }
            "--limit" | "--hashlimit" | "--hashlimit-upto" | "--connlimit-upto" => {
                self.rule.require_excess(&format!("`{name}`"), !option.negated);
            }
            "--hashlimit-above" | "--connlimit-above" => {
                self.rule.require_excess(&format!("`{name}`"), option.negated);
            }
            "--rcheck" | "--update" | "--remove" => {
                self.rule.require_excess("`-m recent`", option.negated)
            }
            _ if SETTINGS.contains(&name) || name.starts_with("--hashlimit-") => {}
            _ => match self.test(option)? {
                Some(test) => self.rule.require(&test, option.negated),
                None => self.rule.require_unknown(&format!("`{name} {}`", option.values.join(" "))),
            },
        }
        Ok(())
    }

    /// `None` for a test that cannot be worked out.
    fn test(&mut self, option: &Opt) -> Result<Option<Traffic>, Problem> {
        let (name, value) = (option.name.as_str(), || option.value());
        let test = match name {
            "-p" | "--protocol" | "--proto" | "--ctproto" => values::protocol(value()?)?,
            "-s" | "--source" | "--src" | "--src-range" | "--ctorigsrc" => {
                return values::addresses(Key::From, value()?, self.family);
            }
            "-d" | "--destination" | "--dst" | "--dst-range" | "--ctorigdst" => {
                return values::addresses(Key::To, value()?, self.family);
            }
            "-i" | "--in-interface" => values::interface(Field::IN_INTERFACE, value()?)?,
            "-o" | "--out-interface" => values::interface(Field::OUT_INTERFACE, value()?)?,
            "--dport"
            | "--destination-port"
            | "--dports"
            | "--destination-ports"
            | "--ctorigdstport" => self.ports(Field::PORT, option)?,
            "--sport" | "--source-port" | "--sports" | "--source-ports" | "--ctorigsrcport" => {
                self.ports(Field::SOURCE_PORT, option)?
            }
            "--ports" => {
                &self.ports(Field::PORT, option)? | &self.ports(Field::SOURCE_PORT, option)?
            }
            "--icmp-type" | "--icmpv6-type" => return Ok(values::icmp_type(value()?, self.family)),
            "--state" | "--ctstate" => {
                if value()?.contains("NAT") {
                    self.rule.note_unstatable("whether a connection went through NAT");
                }
                let unknown =
                    |state: &str| Problem::new(format!("`{state}` is not a connection state"));
                any_of(value()?, |state| facts::connection(state).ok_or_else(|| unknown(state)))?
            }
            "--syn" => Field::TCP_FLAGS.masked_is(values::tcp_flags("FIN,SYN,RST,ACK")?, TCP_SYN),
            "--tcp-flags" => match &option.values[..] {
                [mask, set] => {
                    Field::TCP_FLAGS.masked_is(values::tcp_flags(mask)?, values::tcp_flags(set)?)
                }
                _ => return Err(Problem::new("`--tcp-flags` takes two values")),
            },
            "--src-type" | "--dst-type" | "--pkt-type" => {
                self.rule.note_unstatable("which addresses are broadcasts");
                let kind = |kind| match name {
                    "--src-type" => facts::address_type_named(Source::FROM_TYPE, kind),
                    "--dst-type" => facts::address_type_named(Source::TO_TYPE, kind),
                    _ => facts::packet_type(kind),
                };
                let kinds: Option<Vec<_>> = value()?.split(',').map(kind).collect();
                return Ok(kinds.map(Traffic::union_of));
            }
            // Only a later fragment matches, and a connection starts with a first.
            "-f" | "--fragment" => Traffic::NOTHING,
            "--set" => Traffic::EVERYTHING,
            "--tcp-option" => return Ok(None),
            _ => match self.owner {
                Owner::Nobody => return Err(Problem::new(format!("unknown option `{name}`"))),
                Owner::PartlyKnownModule => return Ok(None),
                Owner::Accounted if option.negated => Traffic::NOTHING,
                Owner::Accounted => Traffic::EVERYTHING,
            },
        };
        Ok(Some(test))
    }

    fn module(&mut self, name: &str) {
        self.owner = if KNOWN.contains(&name) {
            Owner::Nobody
        } else if PARTLY_KNOWN.contains(&name) {
            Owner::PartlyKnownModule
        } else {
            self.rule.require_unknown(&format!("`-m {name}`"));
            Owner::Accounted
        };
        if name == "limit" && self.find("--limit").is_none() {
            self.rule.limit = values::rate("3/hour").ok();
        }
    }

    fn ports(&self, field: Field, option: &Opt) -> Result<Traffic, Problem> {
        if ["-p", "--protocol", "--proto", "--ctproto"].iter().all(|name| self.find(name).is_none())
            && !option.name.starts_with("--ct")
        {
            return Err(Problem::new(format!(
                "`{}` needs a protocol, such as `-p tcp`",
                option.name
            )));
        }
        values::ports(field, option.value()?)
    }

    fn limit(&mut self, rate: &Opt, burst: &str, per_source: bool) -> Result<(), Problem> {
        let limit = values::rate(rate.value()?)?;
        let burst = self.find(burst).map(|option| values::positive(option.value()?)).transpose()?;
        let limit = Limit { burst: burst.unwrap_or(limit.burst), per_source, ..limit };
        if self.rule.limit.replace(limit).is_some() {
            self.rule.require_excess("two limits in one rule", true);
        }
        Ok(())
    }

    /// Whether a `hashlimit` is a source's `per: source`.
    fn counts_each_sender(&self, rate: &Opt) -> bool {
        self.find("--hashlimit-mode").is_some_and(|mode| mode.values == ["srcip"])
            && self.find("--hashlimit-srcmask").is_none()
            && rate.value().and_then(values::rate).is_ok()
    }

    fn find(&self, name: &str) -> Option<&'a Opt> {
        self.options.iter().find(|option| option.name == name)
    }
}

/// ufw notes an application's name as `'dapp_Nginx%20Full'`.
fn comment(text: &str) -> String {
    match text.trim_matches('\'').strip_prefix("dapp_") {
        Some(application) => application.replace("%20", " "),
        None => text.into(),
    }
}
