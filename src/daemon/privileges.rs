//! Keeping only the capability that the firewall needs, and passing none on.

use caps::errors::CapsError;
use caps::{CapSet, Capability, CapsHashSet};

/// Capabilities belong to a thread, so this comes before any is started.
pub fn keep_only_net_admin() -> Result<(), CapsError> {
    // A program that root runs gets the bounding set. Without SETPCAP we are not such a root.
    if caps::has_cap(None, CapSet::Effective, Capability::CAP_SETPCAP)? {
        caps::clear(None, CapSet::Bounding)?;
    }
    caps::clear(None, CapSet::Ambient)?;
    caps::clear(None, CapSet::Inheritable)?;
    let needed =
        &CapsHashSet::from([Capability::CAP_NET_ADMIN]) & &caps::read(None, CapSet::Permitted)?;
    caps::set(None, CapSet::Effective, &needed)?;
    caps::set(None, CapSet::Permitted, &needed)?;
    nix::sys::prctl::set_no_new_privs()
        .map_err(|errno| CapsError::from(format!("no_new_privs: {errno}")))
}
