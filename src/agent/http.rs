//! The HTTP clients for webhooks and probes.
//!
//! Each use gets a new one, because a kept connection would outlive the rule that let it out.

use std::time::Duration;

use ureq::config::ConfigBuilder;
use ureq::tls::{RootCerts, TlsConfig};
use ureq::typestate::AgentScope;

/// Ignores the proxy variables: a probe is to test this host's own way to its target.
pub fn for_probe(timeout: Duration) -> ureq::Agent {
    config(timeout).proxy(None).build().into()
}

/// Hands every answer to the caller, since ureq would follow a redirect without the body.
pub fn for_webhook(timeout: Duration) -> ureq::Agent {
    config(timeout).max_redirects(0).http_status_as_error(false).build().into()
}

fn config(timeout: Duration) -> ConfigBuilder<AgentScope> {
    ureq::Agent::config_builder()
        .timeout_global(Some(timeout))
        .tls_config(TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build())
        .user_agent(concat!("fwagent/", env!("CARGO_PKG_VERSION")))
}
