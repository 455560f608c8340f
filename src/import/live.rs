//! Gathers the firewall of this host, apart from the agent's own tables.

use std::io::ErrorKind;
use std::process::Command;
use std::time::Duration;

use ipnet::IpNet;

use super::firewall::{Firewall, Place, Table};
use super::{iptables, kernel};
use crate::input::{File, Problem};
use crate::kernel::{Kernel, sockets};
use crate::process;
use crate::ruleset;
use crate::traffic::Family;

const TIMEOUT: Duration = Duration::from_secs(60);

pub fn read() -> Result<Firewall, Problem> {
    let read =
        Kernel::open().and_then(|mut kernel| Ok((kernel.read_others()?, kernel.read_below_ip()?)));
    let (ruleset, below_ip) = read.map_err(|error| Problem::new(error.to_string()))?;
    let (families, addresses) =
        (Family::ALL.into(), Some(sockets::networks().iter().map(IpNet::addr).collect()));
    let mut firewall = Firewall { families, addresses, ..Firewall::default() };
    for table in below_ip.tables.iter().filter(|table| !table.is_dormant()) {
        let filtering = table.chains.iter().filter(|chain| kernel::may_filter(chain));
        let place = |chain: &ruleset::Chain| Place::in_chain(&table.title(), &chain.name, None);
        firewall.unread.extend(filtering.map(|chain| (place(chain), kernel::BELOW_IP.into())));
    }

    // iptables knows its own extensions best, so its tables are taken from it where possible.
    let mut saved = Vec::new();
    for (family, tool, names) in [(Family::V4, "iptables", "ip"), (Family::V6, "ip6tables", "ip6")]
    {
        if ruleset.tables.iter().any(|table| table.family == family as u8) {
            let found = save(&format!("{tool}-nft-save"), family).ok().flatten();
            saved.extend(found.into_iter().flat_map(|found| found.tables));
        }
        firewall.add(legacy(&format!("{tool}-legacy-save"), family, names)?);
    }
    let interfaces = interfaces();
    for table in ruleset.tables.iter().filter(|table| !table.is_dormant()) {
        match saved.iter().position(|saved| is_same(saved, table)) {
            Some(at) => firewall.tables.push(with_handles(saved.swap_remove(at), table)),
            None => firewall.add(kernel::read(table, &interfaces)),
        }
    }
    Ok(firewall)
}

/// The tables of iptables-legacy, which nf_tables knows nothing of.
fn legacy(program: &str, family: Family, prefix: &str) -> Result<Firewall, Problem> {
    let loaded = std::fs::read_to_string(format!("/proc/net/{prefix}_tables_names"));
    if loaded.as_ref().is_ok_and(String::is_empty)
        || loaded.is_err_and(|error| error.kind() == ErrorKind::NotFound)
    {
        return Ok(Firewall::default());
    }
    Ok(save(program, family)?.unwrap_or_else(|| {
        let place = Place { file: Some(program.into()), ..Place::default() };
        let reason = "legacy tables are loaded, but this program is missing, so they were not read";
        Firewall { unread: vec![(place, reason.into())], ..Firewall::default() }
    }))
}

/// `None` if the program is not installed.
fn save(program: &str, family: Family) -> Result<Option<Firewall>, Problem> {
    for folder in ["", "/usr/sbin/", "/sbin/"] {
        let why = match process::run(&mut Command::new(format!("{folder}{program}")), None, TIMEOUT)
        {
            Err(error) if error.kind() == ErrorKind::NotFound => continue,
            Err(error) => error.to_string(),
            Ok(output) if !output.status.success() => {
                String::from_utf8_lossy(&output.stderr).trim().into()
            }
            Ok(output) => {
                let file = File::new(program, &String::from_utf8_lossy(&output.stdout));
                return iptables::read(&file, Some(family)).map(Some);
            }
        };
        return Err(Problem::new(format!("{program} failed: {why}")));
    }
    Ok(None)
}

/// Whether iptables showed all that the kernel holds. It skips what `nft` added to its tables.
fn is_same(saved: &Table, table: &ruleset::Table) -> bool {
    let has_all_of = |chain: &ruleset::Chain| {
        saved.chains.iter().find(|saved| saved.name == chain.name).is_some_and(|saved| {
            let lines = saved.rules.chunk_by(|a, b| a.origin == b.origin).count();
            lines == chain.rules.len() && saved.base.is_some() == chain.hook.is_some()
        })
    };
    saved.name == table.name
        && saved.family.map(|family| family as u8) == Some(table.family)
        && table.chains.iter().all(has_all_of)
}

fn with_handles(mut saved: Table, table: &ruleset::Table) -> Table {
    for chain in &mut saved.chains {
        let place = |handle| Place::in_chain(&table.title(), &chain.name, handle);
        let held = table.chain(&chain.name).into_iter().flat_map(|chain| &chain.rules);
        for (line, held) in chain.rules.chunk_by_mut(|a, b| a.origin == b.origin).zip(held) {
            line.iter_mut().for_each(|rule| rule.origin.place = place(held.handle));
        }
        if let Some((_, policy)) = &mut chain.base {
            policy.origin.place = place(None);
        }
    }
    saved
}

pub fn interfaces() -> Vec<(u32, Vec<u8>)> {
    let Ok(all) = nix::net::if_::if_nameindex() else { return Vec::new() };
    all.iter().map(|interface| (interface.index(), interface.name().to_bytes().into())).collect()
}
