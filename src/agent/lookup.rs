//! Asking the system for the addresses of a name, the id of a user or a group, and an address's network.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::{Arc, Mutex, PoisonError, mpsc};
use std::time::{Duration, Instant};

use dns_lookup::{AddrFamily, AddrInfoHints, LookupError, LookupErrorKind, SockType, getaddrinfo};
use nix::unistd::{Group, User};

use crate::kernel::{routes, sockets};
use crate::plan::records::Answer;
use crate::policy::{Account, HostName, Resolvable};
use crate::traffic::Family;

/// The second has the servers behind systemd-resolved, which programs can ask without a packet.
const RESOLVER_FILES: [&str; 2] = ["/etc/resolv.conf", "/run/systemd/resolve/resolv.conf"];
const THREADS: usize = 16;

pub type Answers = BTreeMap<Resolvable, Answer>;

/// Looks up several at once. One that is not done within `patience` has failed.
pub fn all(subjects: Vec<Resolvable>, patience: Duration) -> Answers {
    let (deadline, (answered, answers)) = (Instant::now() + patience, mpsc::channel());
    // Users and groups are taken first, since a dead resolver would keep every thread.
    let queue = Arc::new(Mutex::new(subjects.clone()));
    for _ in 0..THREADS.min(subjects.len()) {
        let (queue, answered) = (queue.clone(), answered.clone());
        let next = move || queue.lock().unwrap_or_else(PoisonError::into_inner).pop();
        // The system's calls cannot be interrupted, so a thread that is late ends by itself.
        let _ = std::thread::Builder::new().spawn(move || {
            while let Some(subject) = next().filter(|_| Instant::now() < deadline) {
                let _ = answered.send((one(&subject), subject));
            }
        });
    }
    drop(answered);
    let late = |subject| (subject, Answer::Failed("no answer in time".into()));
    let mut all = Answers::from_iter(subjects.into_iter().map(late));
    while let Ok((answer, subject)) =
        answers.recv_timeout(deadline.saturating_duration_since(Instant::now()))
    {
        all.insert(subject, answer);
    }
    all
}

pub fn one(subject: &Resolvable) -> Answer {
    let id = |account: &Account, by_name: fn(&str) -> nix::Result<Option<u32>>| {
        let id = account.id().map_or_else(|| by_name(account.as_str()), |id| Ok(Some(id)));
        id.map_or_else(|errno| Answer::Failed(errno.desc().to_lowercase()), Answer::Id)
    };
    match subject {
        Resolvable::Name(name) => addresses(name),
        Resolvable::Network(address) => network_of(*address),
        Resolvable::User(user) => id(user, |it| Ok(User::from_name(it)?.map(|it| it.uid.as_raw()))),
        Resolvable::Group(group) => {
            id(group, |it| Ok(Group::from_name(it)?.map(|it| it.gid.as_raw())))
        }
    }
}

/// Finding none is a failure, so that a link which is down for a while changes nothing.
fn network_of(address: IpAddr) -> Answer {
    let all = sockets::networks().into_iter().chain(routes::neighbours().unwrap_or_default());
    let around = all.filter(|it| it.contains(&address) && it.prefix_len() < it.max_prefix_len());
    let narrowest = around.map(|network| network.prefix_len()).max();
    let why = "it is on no link of this host; list the clients under `hairpin`";
    narrowest.map_or_else(|| Answer::Failed(why.into()), Answer::PrefixLen)
}

/// Each family is asked for by itself, because a lookup of both hides that one of them has failed.
fn addresses(name: &HostName) -> Answer {
    let found = Family::ALL.map(|family| (family, addresses_of(name, family)));
    if let [(_, Err(one)), (_, Err(other))] = &found {
        return Answer::Failed(
            match (one.kind(), other.kind()) {
                (LookupErrorKind::NoName, _) => "no such name",
                (LookupErrorKind::NoData, LookupErrorKind::NoData) => "it has no address",
                _ => "the resolver gave no answer",
            }
            .into(),
        );
    }
    let answered = found.into_iter().filter_map(|(family, result)| match result {
        Ok(addresses) => Some((family, addresses)),
        Err(error) => matches!(error.kind(), LookupErrorKind::NoData).then(|| (family, Vec::new())),
    });
    Answer::Addresses(answered.collect())
}

fn addresses_of(name: &HostName, family: Family) -> Result<Vec<IpAddr>, LookupError> {
    let address = if family == Family::V4 { AddrFamily::Inet } else { AddrFamily::Inet6 };
    let (address, socktype) = (address.into(), SockType::Stream.into());
    let hints = AddrInfoHints { address, socktype, ..AddrInfoHints::default() };
    let entries = getaddrinfo(Some(name.as_str()), None, Some(hints))?;
    Ok(entries.flatten().map(|entry| entry.sockaddr.ip()).collect())
}

/// The name of the user with this id, or else the id.
pub fn user_name(id: u32) -> String {
    User::from_uid(id.into()).ok().flatten().map_or(id.to_string(), |user| user.name)
}

/// The servers that this host's programs ask. With none named, they ask the host itself.
pub fn resolvers() -> Vec<IpAddr> {
    let files = RESOLVER_FILES.iter().filter_map(|path| std::fs::read(path).ok());
    let servers =
        files.flat_map(|text| resolv_conf::Config::parse_with_errors(&text).0.nameservers);
    let servers = Vec::from_iter(servers.map(|server| IpAddr::from(server).to_canonical()));
    if servers.is_empty() { vec![Ipv4Addr::LOCALHOST.into()] } else { servers }
}
