//! The HTTP client for webhooks and probes.

use std::time::Duration;

use ureq::tls::{RootCerts, TlsConfig};

/// A new client each time, because a kept connection would outlive the rule that let it out.
pub fn client(timeout: Duration) -> ureq::Agent {
    let tls = TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build();
    let config = ureq::Agent::config_builder().timeout_global(Some(timeout)).tls_config(tls);
    config.user_agent(concat!("fwagent/", env!("CARGO_PKG_VERSION"))).build().into()
}
