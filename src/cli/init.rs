//! `init`: a first config.

use std::fs::{self, DirBuilder, Permissions};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt, chown};
use std::path::Path;

use nix::unistd::Group;
use serde_json::json;

use super::args::Init;
use super::output::{Failure, Output};
use crate::agent::Setup;
use crate::config::init::{NewConfig, ssh_ports};
use crate::config::{Config, Paths};
use crate::input::without_credentials;
use crate::kernel::sockets;
use crate::render::InWords;
use crate::store::write_atomically;

pub fn run(setup: &Setup, args: Init) -> Result<Output, Failure> {
    let file = std::path::absolute(&setup.config)?;
    if file.exists() && !args.force {
        return Err(Failure(format!(
            "{} exists already; edit it, or replace it with --force",
            file.display()
        )));
    }
    // A URL may hold a password.
    let mode = if without_credentials(&args.source) == args.source { 0o644 } else { 0o600 };
    let new = NewConfig {
        source: args.source,
        labels: args.labels.pairs,
        ssh_ports: ssh_ports(sockets::tcp_listeners),
        health_port: (!args.no_health_pin).then(|| args.health_port.unwrap_or(8080)),
        pin_from: args.pin_from,
        paths: Some(paths(&file, setup.state_dir.as_deref()))
            .filter(|paths| *paths != Paths::default()),
    };
    let yaml = new.to_yaml();
    let config = Config::parse(&file.display().to_string(), &yaml)?;

    for folder in file.parent().into_iter().chain([config.paths.approvals.as_path()]) {
        let created = DirBuilder::new().recursive(true).mode(0o755).create(folder);
        created.map_err(|error| {
            Failure(format!("cannot create {}: {error}; run this as root", folder.display()))
        })?;
    }
    // Once the file is in its place, what else goes wrong must not say that nothing was changed.
    let mut warnings: Vec<_> = config.warnings.iter().map(ToString::to_string).collect();
    match write_atomically(&file, mode, &[yaml.as_bytes()]) {
        Err(error) if fs::read(&file).is_ok_and(|found| found == yaml.as_bytes()) => {
            warnings.push(error.to_string())
        }
        written => written?,
    }
    if mode == 0o600
        && let Err(error) = share_with_the_service(&file)
    {
        warnings.push(format!("the service cannot read {}: {error}", file.display()));
    }

    let pins: Vec<_> = config
        .pins
        .iter()
        .map(|pin| json!({ "name": pin.name.as_str(), "summary": pin.matches.in_words() }))
        .collect();
    let listed: String = config
        .pins
        .iter()
        .map(|pin| format!("  {:18} {}\n", pin.name, pin.matches.in_words()))
        .collect();
    let text = format!(
        "Wrote {}, with these pins:\n{listed}\nNo rule has changed yet.\n\
         See what a sync would do:  {}\nApply what is safe:        {}\n",
        file.display(),
        setup.command("plan"),
        setup.command("sync"),
    );
    Ok(Output {
        warnings,
        ..Output::new(text, &json!({ "config": file.display().to_string(), "pins": pins }))
    })
}

/// Lets the packaged service read a private config. Only root can, and only root needs to.
fn share_with_the_service(file: &Path) -> std::io::Result<()> {
    match Group::from_name("fwagent") {
        Ok(Some(group)) if chown(file, None, Some(group.gid.as_raw())).is_ok() => {
            fs::set_permissions(file, Permissions::from_mode(0o640))
        }
        _ => Ok(()),
    }
}

/// A config away from `/etc/fwagent` keeps its other files away from the system's too.
fn paths(file: &Path, state_dir: Option<&Path>) -> Paths {
    let usual = Paths::default();
    Paths {
        approvals: file.with_file_name("approvals"),
        state: state_dir.map_or(usual.state.clone(), Path::to_owned),
        run: state_dir.filter(|dir| *dir != usual.state).map_or(usual.run, |dir| dir.join("run")),
    }
}
