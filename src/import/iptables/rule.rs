//! The options of one iptables rule, as what it matches and what it does.

use super::modules::{self, Resolved};
use super::options::Opt;
use super::table::Builder;
use super::values::{self, any_of};
use crate::import::facts;
use crate::import::firewall::Origin;
use crate::import::rule::{Bounds, Rule};
use crate::input::Problem;
use crate::policy::{Action, Limit};
use crate::render::Key;
use crate::ruleset::{Nat, Source, Step, TCP_SYN};
use crate::traffic::{Family, Field, State, Traffic};

/// Targets that change something and let the packet go on.
#[rustfmt::skip]
const PASSING: &[&str] = &[
    "AUDIT", "CHECKSUM", "CLASSIFY", "CONNMARK", "CONNSECMARK", "CT", "DSCP", "ECN", "HL", "HMARK",
    "IDLETIMER", "LED", "MARK", "NOTRACK", "RATEEST", "SECMARK", "SET", "TCPMSS", "TCPOPTSTRIP",
    "TEE", "TOS", "TRACE", "TTL",
];

/// One rule, or two for a target whose verdict could be either.
pub fn read(options: &[Resolved], table: &Builder, origin: &Origin) -> Result<Vec<Rule>, Problem> {
    let mut reader =
        Reader { options, family: table.family, rule: Rule::new(origin.clone()), target: None };
    for Resolved { module, option } in options {
        module.map_or(Ok(()), |module| reader.option(module, option))?;
    }
    let Some((way, target)) = reader.target else { return Ok(vec![reader.rule.finished()]) };
    let then = match target {
        _ if table.has_chain(target) && way == "goto" => Step::Goto(target.into()),
        _ if table.has_chain(target) => Step::Jump(target.into()),
        "ACCEPT" => Step::Decide(Action::Allow),
        "DROP" => Step::Decide(Action::Deny),
        "REJECT" => Step::Decide(Action::Reject),
        "RETURN" => Step::Return,
        "LOG" | "NFLOG" | "ULOG" => return Ok(vec![Rule { logs: true, ..reader.rule }.finished()]),
        _ if PASSING.contains(&target) => reader.pass(target),
        "NFQUEUE" | "QUEUE" | "SYNPROXY" | "TPROXY" | "TARPIT" | "CLUSTERIP" | "DELUDE"
        | "CHAOS" | "SNPT" | "DNPT" | "FLOWOFFLOAD" => {
            return Ok(reader.rule.with_any_verdict(&format!("what `-j {target}` decides")));
        }
        _ => match Nat::kind_of_target(target) {
            Some(kind) if table.name == "nat" => {
                let to = options
                    .iter()
                    .find(|it| it.module.is_some() && it.option.name.starts_with("to-"));
                Step::Translate(values::translation(
                    kind,
                    to.map(|it| it.option.value()).transpose()?,
                    table.family,
                ))
            }
            Some(_) => return Err(Problem::new(format!("`{target}` belongs in the `nat` table"))),
            None => {
                return Err(Problem::new(format!(
                    "`{target}` is neither a chain of this table nor a known target"
                )));
            }
        },
    };
    Ok(vec![Rule { then, ..reader.rule }.finished()])
}

struct Reader<'a> {
    options: &'a [Resolved],
    family: Family,
    rule: Rule,
    /// With the option that named it.
    target: Option<(&'a str, &'a str)>,
}

impl<'a> Reader<'a> {
    fn option(&mut self, module: &str, option: &'a Opt) -> Result<(), Problem> {
        let (name, negated) = (option.name.as_str(), option.negated);
        match (module, name) {
            ("", "match") => self.module(option.value()?)?,
            ("", "jump" | "goto") => {
                if self.target.replace((name, option.value()?)).is_some() {
                    return Err(Problem::new("the rule has two targets"));
                }
            }
            ("comment", _) => self.rule.comment = Some(comment(option.value()?)),
            ("mac", _) => self.rule.mac = Some(negated),
            ("recent", "set") => self.rule.require(&Traffic::EVERYTHING, negated),
            ("recent", "rcheck" | "update" | "remove") => {
                self.rule.require_unusual("`-m recent`", negated)
            }
            ("hashlimit", "hashlimit-upto" | "hashlimit-above") => self.hashlimit(option)?,
            ("connlimit", "connlimit-upto" | "connlimit-above") => self.connlimit(option)?,
            // These only tune a test, or belong to a target.
            ("recent" | "hashlimit" | "connlimit" | "limit", _) | ("policy", "dir" | "pol") => {}
            _ if module.starts_with(char::is_uppercase) => {}
            ("policy", _) => self.rule.require_unusual("which IPsec policy applies", true),
            _ => match self.test(option)? {
                Some(test) if module == "conntrack" && name != "ctstate" => {
                    self.of_connection(&test, negated)
                }
                Some(test) => self.rule.require(&test, negated),
                None => self.rule.require_unknown(&format!(
                    "`{}`",
                    format!("--{name} {}", option.values.join(" ")).trim()
                )),
            },
        }
        Ok(())
    }

    /// `None` for a test that cannot be worked out.
    fn test(&mut self, option: &Opt) -> Result<Option<Traffic>, Problem> {
        let (name, value, family) = (option.name.as_str(), || option.value(), self.family);
        let ports = |field| values::ports(field, value()?);
        let test = match name {
            "protocol" | "ctproto" => values::protocol(value()?)?,
            "source" | "src-range" | "ctorigsrc" => {
                return values::addresses(Key::From, value()?, family);
            }
            "destination" | "dst-range" => return values::addresses(Key::To, value()?, family),
            "ctorigdst" => {
                let as_dialled =
                    |it: Traffic| it.read_from(&[(Field::to(family), Field::dialled(family))]);
                return Ok(values::addresses(Key::To, value()?, family)?.map(as_dialled));
            }
            "in-interface" => values::interface(Field::IN_INTERFACE, value()?)?,
            "out-interface" => values::interface(Field::OUT_INTERFACE, value()?)?,
            "dport" | "dports" => ports(Field::PORT)?,
            "sport" | "sports" | "ctorigsrcport" => ports(Field::SOURCE_PORT)?,
            "ports" => &ports(Field::PORT)? | &ports(Field::SOURCE_PORT)?,
            "ctorigdstport" => ports(Field::DIALLED_PORT)?,
            "ctdir" => {
                Field::unnamed(Source::CT_DIRECTION).flag(value()?.eq_ignore_ascii_case("reply"))
            }
            "icmp-type" | "icmpv6-type" => return Ok(values::icmp_type(value()?, family)),
            "state" | "ctstate" => any_of(value()?, values::connection)?,
            "syn" => self.tcp_flags("FIN,SYN,RST,ACK", TCP_SYN)?,
            "tcp-flags" => match &option.values[..] {
                [mask, set] => self.tcp_flags(mask, values::tcp_flags(set)?)?,
                _ => return Err(Problem::new("`--tcp-flags` takes two values")),
            },
            "src-type" | "dst-type" | "pkt-type" => {
                self.rule.note_unstatable("which addresses are broadcasts");
                let kind = |kind| match name {
                    "src-type" => facts::address_type_named(Source::FROM_TYPE, kind),
                    "dst-type" => facts::address_type_named(Source::TO_TYPE, kind),
                    _ => facts::packet_type(kind),
                };
                let kinds: Option<Vec<_>> = value()?.split(',').map(kind).collect();
                let is_plain =
                    ["limit-iface-in", "limit-iface-out"].iter().all(|it| self.find(it).is_none());
                return Ok(kinds.filter(|_| is_plain).map(Traffic::union_of));
            }
            "limit-iface-in" | "limit-iface-out" => Traffic::EVERYTHING,
            "uid-owner" => return Ok(values::owners(Field::USER, value()?)),
            "gid-owner" if self.find("suppl-groups").is_none() => {
                return Ok(values::owners(Field::GROUP, value()?));
            }
            "suppl-groups" => Traffic::EVERYTHING,
            "socket-exists" => {
                self.rule.note_unstatable(facts::SOCKETLESS);
                facts::has_socket().is(true)
            }
            // Only a related connection has been announced by a helper.
            "helper" if !option.negated => {
                self.rule.require(&Traffic::in_states(&[State::New]), true);
                return Ok(None);
            }
            // Only a later fragment matches, and a connection starts with a first.
            "fragments" => Traffic::NOTHING,
            _ => return Ok(None),
        };
        Ok(Some(test))
    }

    fn module(&mut self, name: &str) -> Result<(), Problem> {
        match name {
            "limit" => {
                let rate = self.find("limit").map_or(Ok("3/hour"), Opt::value)?;
                let limit = self.limit(rate, "limit-burst")?;
                self.rule.require_bounds(Bounds::rate(limit, false));
            }
            "policy" => {
                let is = |name, value: &str| self.find(name).is_some_and(|it| it.values == [value]);
                let field = if is("dir", "in") { Field::IN_IPSEC } else { Field::OUT_IPSEC };
                self.rule.require(&field.flag(!is("pol", "none")), false);
            }
            _ if modules::is_known(name) => {}
            _ => self.rule.require_unknown(&format!("`-m {name}`")),
        }
        Ok(())
    }

    /// Without a connection, `-m conntrack` goes by `--ctstate` alone, and fails if there is none.
    fn of_connection(&mut self, test: &Traffic, negated: bool) {
        let tracked = Traffic::in_states(&State::TRACKED);
        let passing = if negated { &tracked - test } else { &tracked & test };
        let by_state = self.find("ctstate").map_or(Traffic::NOTHING, |_| !&tracked);
        self.rule.require(&(&passing | &by_state), false);
    }

    fn tcp_flags(&self, mask: &str, set: u8) -> Result<Traffic, Problem> {
        Ok(Field::TCP_FLAGS.masked_is(values::tcp_flags(mask)?, set))
    }

    fn limit(&self, rate: &str, burst: &str) -> Result<Limit, Problem> {
        let limit = values::rate(rate)?;
        let burst = self.find(burst).map(|option| values::positive(option.value()?)).transpose()?;
        Ok(Limit { burst: burst.unwrap_or(limit.burst), ..limit })
    }

    /// A source counts each sender, or all together.
    fn hashlimit(&mut self, rate: &Opt) -> Result<(), Problem> {
        let is_over = (rate.name == "hashlimit-above") != rate.negated;
        let mode = self.find("hashlimit-mode").map(Opt::value).transpose()?;
        let is_statable = mode.is_none_or(|it| it == "srcip")
            && self.is_whole_address("hashlimit-srcmask")
            && self.find("hashlimit-rate-match").is_none();
        let limit = self.limit(rate.value()?, "hashlimit-burst").ok().filter(|_| is_statable);
        let limit = limit.map(|limit| Limit { per_source: mode.is_some(), ..limit });
        self.rule.require_bounds(Bounds { limit, cap: None, is_over });
        Ok(())
    }

    fn connlimit(&mut self, count: &Opt) -> Result<(), Problem> {
        let is_over = (count.name == "connlimit-above") != count.negated;
        let is_shared = self.find("connlimit-mask").is_some_and(|mask| mask.values == ["0"]);
        let per_source =
            self.is_whole_address("connlimit-mask") && self.find("connlimit-daddr").is_none();
        let connections = values::number(count.value()?).filter(|_| is_shared || per_source);
        self.rule.require_bounds(Bounds::open(connections.unwrap_or(0), per_source, is_over));
        Ok(())
    }

    fn is_whole_address(&self, mask: &str) -> bool {
        self.find(mask)
            .is_none_or(|mask| mask.values == [(8 * self.family.address_bytes()).to_string()])
    }

    /// Notes what a target of [`PASSING`] does.
    fn pass(&mut self, target: &str) -> Step {
        let own = Vec::from_iter(
            self.options.iter().filter(|it| it.module == Some("CT")).map(|it| &it.option),
        );
        match own[..] {
            [only] if only.name == "helper" => self.rule.assign_helper(&only.values.concat()),
            _ => self.rule.side_effect = Some(format!("`-j {target}`")),
        }
        self.rule.stops_tracking = target == "NOTRACK" || self.find("notrack").is_some();
        Step::Continue
    }

    fn find(&self, name: &str) -> Option<&'a Opt> {
        let known = self.options.iter().filter(|it| it.module.is_some());
        known.map(|it| &it.option).find(|option| option.name == name)
    }
}

/// ufw notes an application's name as `'dapp_Nginx%20Full'`.
fn comment(text: &str) -> String {
    match text.trim_matches('\'').strip_prefix("dapp_") {
        Some(application) => application.replace("%20", " "),
        None => text.into(),
    }
}
