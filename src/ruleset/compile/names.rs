//! The names and the order of what the agent puts in its tables.

use std::net::{IpAddr, Ipv6Addr};

use crate::policy::{Action, NatKind, SetName};
use crate::ruleset::{Chain, Hash, Hook, Rule, Set};
use crate::traffic::{Direction, Family};

/// The sections of a base chain. Rules stand in the order of these numbers, which are stored with them.
#[derive(Clone, Copy)]
pub enum Slot {
    Pin = 0,
    Guard = 1,
    Baseline = 2,
    Invalid = 3,
    PublishedDenies = 4,
    PublishedAllows = 5,
    PublishedDefault = 6,
    Denies = 7,
    /// Also that part of the baseline which a deny rule overrides.
    Allows = 8,
    Default = 9,
}

/// Starts the comment of every rule of a pin.
pub const PIN_COMMENT: &str = "pin: ";
/// The comments of the counting rules: those of the recorder, and those that staged items add to it.
pub const RECORDER_COMMENT: &str = "records flows";
pub const STAGED_COMMENT: &str = "count only, for a staged change";
/// These start the names of their chains and sets. No name in a source starts with an underscore.
pub const RECORDER_PREFIX: &str = "_flows_";
pub const STAGED_PREFIX: &str = "_trial_";

/// The comment of the jumps that dispatch a long chain, and the start of their targets' names.
pub const DISPATCH_COMMENT: &str = "dispatch";
pub const BRANCH_PREFIX: &str = "_rules_";
/// Starts the name of the chain that each entry of `nat` has to itself.
pub const NAT_PREFIX: &str = "_nat_";
const DESTINATION_NAT: &str = "nat_destination";
const SOURCE_NAT: &str = "nat_source";
/// The masquerading of a hairpin yields to every entry that gives its packets a sender.
pub const HAIRPIN_SLOT: u32 = 1;

pub fn base_chain(direction: Direction) -> Chain {
    let (number, direction) = match direction {
        Direction::Inbound => (Hook::INPUT, direction),
        Direction::Outbound => (Hook::OUTPUT, direction),
        Direction::Forward | Direction::Published => (Hook::FORWARD, Direction::Forward),
    };
    let name = format!("hook_{}", stem(direction));
    Chain { hook: Some(Hook::filter(number, 0)), ..plain_chain(name) }
}

/// The chain that holds a direction's rules with `action`.
pub fn rule_chain(direction: Direction, action: Action) -> Chain {
    plain_chain(format!(
        "{}{}",
        stem(direction),
        if action == Action::Allow { "" } else { "_deny" }
    ))
}

/// The base chain in which the connections that the policy has allowed get their helpers.
pub fn helper_chain(direction: Direction) -> Chain {
    let hook = base_chain(direction).hook.map(|hook| Hook { priority: 1, ..hook });
    Chain { hook, ..plain_chain(format!("helpers_{}", stem(direction.route()))) }
}

/// The base chain for NAT of this `kind`. It runs behind those of other programs, since the planner
/// cannot see what it would take from them. A NAT chain's priority orders it only among NAT chains.
pub fn nat_chain(kind: NatKind) -> Chain {
    let (name, number) = match kind.rewrites_destination() {
        true => (DESTINATION_NAT, Hook::PREROUTING),
        false => (SOURCE_NAT, Hook::POSTROUTING),
    };
    let hook = Hook { kind: "nat".into(), ..Hook::filter(number, i32::MAX) };
    Chain { hook: Some(hook), ..plain_chain(name.into()) }
}

/// Whether it is one of the two that [`nat_chain`] gives.
pub fn is_nat_chain(chain: &Chain) -> bool {
    let is_named_so = [DESTINATION_NAT, SOURCE_NAT].contains(&&*chain.name);
    is_named_so && chain.ours && chain.hook.as_ref().is_some_and(Hook::is_nat)
}

/// Whether the agent compiles NAT into a chain with this name.
pub fn is_for_nat(chain: &str) -> bool {
    [DESTINATION_NAT, SOURCE_NAT].contains(&chain) || chain.starts_with(NAT_PREFIX)
}

/// Whether `rule` masquerades the clients of a hairpin.
pub fn is_hairpin(chain: &Chain, rule: &Rule) -> bool {
    chain.name == SOURCE_NAT && rule.slot() == Some(HAIRPIN_SLOT)
}

/// The protected table's chain that sees packets before every other table does.
pub fn before_chain(direction: Direction) -> Chain {
    let number = match direction {
        Direction::Inbound => Hook::PREROUTING,
        Direction::Outbound => Hook::OUTPUT,
        Direction::Forward | Direction::Published => Hook::FORWARD,
    };
    Chain {
        hook: Some(Hook::filter(number, -i32::MAX)),
        ..plain_chain(format!("before_{}", stem(direction)))
    }
}

/// The protected table's chain that sees packets after every other table has.
pub fn after_chain(direction: Direction) -> Chain {
    let hook = base_chain(direction).hook.map(|hook| Hook { priority: i32::MAX - 1, ..hook });
    Chain { hook, ..plain_chain(format!("after_{}", stem(direction))) }
}

/// The chain that picks out the packets that staged items may be about.
pub fn staged_chain(direction: Direction) -> Chain {
    plain_chain(format!("{STAGED_PREFIX}{}", Hash::<8>::of([direction.name()])))
}

pub fn is_for_counting(chain_or_set: &str) -> bool {
    [RECORDER_PREFIX, STAGED_PREFIX].iter().any(|prefix| chain_or_set.starts_with(prefix))
}

/// The direction of a base chain or a rule chain, which are always in the policy table.
pub fn frame_direction(chain: &str) -> Option<Direction> {
    direction_of(chain.strip_prefix("hook_").or(chain.strip_suffix("_deny")).unwrap_or(chain))
}

/// Whether it is the [`rule_chain`] of some direction's deny rules.
pub fn holds_denies(chain: &str) -> bool {
    chain.strip_suffix("_deny").and_then(direction_of).is_some()
}

/// Whether it is the [`before_chain`] of some direction.
pub fn is_before_chain(chain: &str) -> bool {
    chain.strip_prefix("before_").and_then(direction_of).is_some()
}

pub fn plain_chain(name: String) -> Chain {
    Chain { name, ours: true, ..Chain::default() }
}

pub fn set_name(set: &SetName, family: Family) -> String {
    format!("{set}_{}", suffix(family))
}

/// The source's name for a kernel set made by [`set_name`].
pub fn source_set_name(kernel_name: &str) -> &str {
    kernel_name.rsplit_once('_').map_or(kernel_name, |(name, _)| name)
}

/// The family that the name of one of our sets ends in.
pub fn set_family(kernel_name: &str) -> Option<Family> {
    let (_, end) = kernel_name.rsplit_once('_')?;
    Family::ALL.into_iter().find(|family| end == suffix(*family))
}

/// The name of the part of `whole` that starts at `first`. `nft` allows no colon in a name.
pub fn part_name(whole: &Set, first: u128) -> String {
    format!("{}-{}", whole.name, dotted(whole.family(), first))
}

/// For the set `listed_v4-192.0.2.0`, the name `listed_v4` and that address.
pub fn parse_part_name(part: &Set) -> Option<(&str, u128)> {
    let (whole, text) = part.name.rsplit_once('-')?;
    let (family, first) = Family::split(undotted(text)?);
    (family == part.family()).then_some((whole, first))
}

/// The inverse of [`dotted`].
pub fn undotted(text: &str) -> Option<IpAddr> {
    let address = text.parse().or_else(|_| text.replace('.', ":").parse()).ok()?;
    let (family, number) = Family::split(address);
    (dotted(family, number) == text).then_some(address)
}

/// An address as it can stand in a name.
pub fn dotted(family: Family, address: u128) -> String {
    match family {
        Family::V4 => family.address(address).to_string(),
        Family::V6 => Ipv6Addr::from_bits(address).segments().map(|s| format!("{s:x}")).join("."),
    }
}

pub fn suffix(family: Family) -> &'static str {
    if family == Family::V4 { "v4" } else { "v6" }
}

/// A rule's name, cut down to what `nft` accepts in an identifier.
pub fn slug(name: &str) -> String {
    name.chars()
        .take(40)
        .map(|c| if c.is_ascii_alphanumeric() || c == '-' { c } else { '_' })
        .collect()
}

fn stem(direction: Direction) -> &'static str {
    match direction {
        Direction::Inbound => "input",
        Direction::Outbound => "output",
        Direction::Forward => "forward",
        Direction::Published => "published",
    }
}

fn direction_of(name: &str) -> Option<Direction> {
    Direction::NAMED.into_iter().find(|direction| stem(*direction) == name)
}

pub fn default_slot(direction: Direction) -> Slot {
    if direction == Direction::Published { Slot::PublishedDefault } else { Slot::Default }
}

/// The direction in which replies pass.
pub fn opposite(direction: Direction) -> Direction {
    match direction {
        Direction::Inbound => Direction::Outbound,
        Direction::Outbound => Direction::Inbound,
        other => other,
    }
}
