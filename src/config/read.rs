//! From the config file's YAML to a [`Config`].

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Duration;

use super::{
    AlertFormat, Alerts, Base, Config, Flows, Metrics, Paths, Probe, Signers, SourceConfig, Target,
};
use crate::flows::LEAST_WATCH;
use crate::input::{self, Fields, File, Node, Problem, Scope};
use crate::plan::Routing;
use crate::plan::records::AlertKind;
use crate::policy::hosts::{Labels, NAME};
use crate::policy::{Pin, RuleName, SetName};
use crate::traffic::Direction;

const DEFAULT_PINS: &str = "
- { name: management-access, match: { port: 22 } }
- { name: health-check, match: { port: 8080 } }
";

pub fn config(file: &File, base: &Base) -> Result<Config, Problem> {
    let root = file.document()?;
    let root = root.fields(&[
        "source",
        "host",
        "reconcile",
        "verify",
        "alerts",
        "metrics",
        "flows",
        "paths",
    ])?;
    let reconcile =
        root.section("reconcile", &["auto_apply", "prune", "protect", "snapshot", "lock"])?;
    let auto_apply = reconcile.section("auto_apply", &["additions", "removals", "feeds"])?;
    let prune = reconcile.section(
        "prune",
        &[
            "require_approval",
            "dry_run_first",
            "alert_threshold",
            "approval_ttl",
            "signers",
            "signatures",
        ],
    )?;
    let snapshot = reconcile.section("snapshot", &["before_apply", "retain"])?;

    guarantee(&auto_apply, "removals", false, "nothing is ever removed without approval")?;
    guarantee(&prune, "require_approval", true, "nothing is ever removed without approval")?;
    guarantee(
        &prune,
        "dry_run_first",
        true,
        "an approval counts only for a plan that was checked",
    )?;
    guarantee(&snapshot, "before_apply", true, "every apply can be rolled back")?;

    let host = root.section("host", &["labels"])?;
    let stated_labels = host.filled("labels").map(input::labels).transpose()?.unwrap_or_default();
    let mut scope = Scope::default();
    let day = Duration::from_secs(24 * 3600);
    Ok(Config {
        source: root
            .required("source", |node| SourceConfig::read(node, base, &mut scope.warnings))?,
        is_named_by_machine: !stated_labels.contains_key(NAME),
        labels: with_name(stated_labels, &host)?,
        additions: auto_apply.optional("additions", Node::boolean)?.unwrap_or(true),
        feeds: feeds(&auto_apply)?,
        alert_threshold: prune.optional("alert_threshold", Node::number)?.unwrap_or(5),
        approval_ttl: prune.optional("approval_ttl", Node::duration)?.unwrap_or(day),
        signers: signers(&prune, base)?,
        pins: match reconcile.get("protect") {
            Some(stated) => pins(stated, &mut scope)?,
            None => pins(&File::new("", DEFAULT_PINS).document()?, &mut scope)?,
        },
        retain: snapshot.optional("retain", retain)?.unwrap_or(10),
        lock: reconcile.optional("lock", Node::boolean)?.unwrap_or(false),
        verify: root.filled("verify").map_or(Ok(Vec::new()), |node| probes(node, base))?,
        alerts: alerts(
            &root.section("alerts", &["webhook", "command", "format", "kinds", "after"])?,
            base,
        )?,
        metrics: metrics(&root.section("metrics", &["listen", "textfile"])?, base)?,
        flows: flows(&root.section("flows", &["record", "keep"])?)?,
        paths: Paths::read(&root, base)?,
        warnings: scope.warnings.finish(),
    })
}

/// A key that states a promise, and so has one possible value.
fn guarantee(fields: &Fields, key: &str, only: bool, promise: &str) -> Result<(), Problem> {
    if fields.optional(key, Node::boolean)?.is_none_or(|value| value == only) {
        return Ok(());
    }
    Err(fields
        .problem_at(key, format!("`{key}` must be {only}: fwagent guarantees that {promise}"))
        .hint(format!("set it to {only}, or leave it out")))
}

fn flows(fields: &Fields) -> Result<Flows, Problem> {
    let keep = fields.optional("keep", Node::duration)?.unwrap_or(7 * LEAST_WATCH);
    if keep < LEAST_WATCH {
        return Err(fields
            .problem_at(
                "keep",
                "`keep` must be at least 1d: an item is unused only after a day without a flow",
            )
            .hint("to keep no flows at all, set `record: false`"));
    }
    Ok(Flows { record: fields.optional("record", Node::boolean)?.unwrap_or(true), keep })
}

fn feeds(auto_apply: &Fields) -> Result<Vec<SetName>, Problem> {
    auto_apply
        .filled("feeds")
        .map_or(Ok(Vec::new()), |feeds| feeds.list()?.iter().map(Node::parse).collect())
}

fn signers(prune: &Fields, base: &Base) -> Result<Option<Signers>, Problem> {
    let needed = prune.optional("signatures", Node::number)?;
    match (prune.optional("signers", |node| base.path(node))?, needed) {
        (_, Some(0)) => Err(prune.problem_at("signatures", "`signatures` must be at least 1")),
        (None, Some(_)) => Err(prune
            .problem_at("signatures", "`signatures` needs `signers`")
            .hint("name the file that lists who may sign")),
        (file, needed) => Ok(file.map(|file| Signers { file, needed: needed.unwrap_or(1) })),
    }
}

fn with_name(mut labels: Labels, host: &Fields) -> Result<Labels, Problem> {
    if !labels.contains_key(NAME) {
        let name = nix::unistd::gethostname().map_err(|error| {
            host.problem(format!("cannot read the hostname: {error}")).hint("set the label `name`")
        })?;
        labels.insert(NAME.into(), name.to_string_lossy().into_owned());
    }
    Ok(labels)
}

fn pins(node: &Node, scope: &mut Scope) -> Result<Vec<Pin>, Problem> {
    let items = node.list().unwrap_or_default();
    if items.is_empty() {
        return Err(node
            .problem("`protect` is empty: with no pin, one bad change can lock everyone out")
            .hint("pin at least the port that you manage this host through"));
    }
    let mut pins = BTreeMap::new();
    for item in items {
        let fields = item.fields(&["name", "description", "match"])?;
        let name: RuleName = fields.required("name", Node::parse)?;
        let matches = fields.required("match", |node| scope.read_match(node))?;
        if matches.directions.contains(&Direction::Published) {
            return Err(item
                .problem("a pin cannot be `published`")
                .hint("an `inbound` pin holds through DNAT too"));
        }
        if matches.has_owner() || matches.ipsec.is_some() {
            return Err(item
                .problem("a pin cannot have `user`, `group` or `ipsec`")
                .hint("a pin must hold whatever else has failed; use a rule of the source"));
        }
        if let Some((first, _)) = pins.insert(name.clone(), (item.place(), matches)) {
            return Err(item.problem(format!("duplicate pin `{name}`; the first is at {first}")));
        }
    }
    Ok(pins.into_iter().map(|(name, (_, matches))| Pin { name, matches }).collect())
}

fn retain(node: &Node) -> Result<usize, Problem> {
    match node.number()? {
        0 => Err(node.problem("`retain` must be at least 1: a rollback needs a snapshot")),
        count => Ok(count),
    }
}

fn probes(node: &Node, base: &Base) -> Result<Vec<Probe>, Problem> {
    let mut probes = Vec::<Probe>::new();
    for item in node.list()? {
        let probe = probe(item, base)?;
        if probes.iter().any(|earlier| earlier.name == probe.name) {
            return Err(item.problem(format!("duplicate probe `{}`", probe.name)));
        }
        probes.push(probe);
    }
    Ok(probes)
}

fn probe(node: &Node, base: &Base) -> Result<Probe, Problem> {
    let fields = node.fields(&["name", "tcp", "http", "command", "timeout"])?;
    let targets = [
        fields.optional("tcp", host_and_port)?.map(Target::Tcp),
        fields.optional("http", http_url)?.map(Target::Http),
        fields.optional("command", |node| command(node, base))?.map(Target::Command),
    ];
    let mut targets = targets.into_iter().flatten();
    let (Some(target), None) = (targets.next(), targets.next()) else {
        return Err(node.problem("a probe takes exactly one of `tcp`, `http` and `command`"));
    };
    Ok(Probe {
        name: fields.required("name", Node::string)?,
        target,
        timeout: fields.optional("timeout", Node::duration)?.unwrap_or(Duration::from_secs(5)),
    })
}

fn alerts(fields: &Fields, base: &Base) -> Result<Alerts, Problem> {
    let usual = Routing::default();
    Ok(Alerts {
        webhook: fields.optional("webhook", http_url)?,
        command: fields.optional("command", |node| command(node, base))?,
        format: fields.optional("format", alert_format)?.unwrap_or_default(),
        routing: Routing {
            kinds: fields.optional("kinds", |node| node.each(alert_kind))?.unwrap_or(usual.kinds),
            after: fields.optional("after", delay)?.unwrap_or(usual.after),
        },
    })
}

fn alert_format(node: &Node) -> Result<AlertFormat, Problem> {
    let formats = [
        ("json", AlertFormat::Json),
        ("slack", AlertFormat::Slack),
        ("mattermost", AlertFormat::Mattermost),
        ("discord", AlertFormat::Discord),
        ("google-chat", AlertFormat::GoogleChat),
    ];
    node.keyword("format", &formats)
}

fn alert_kind(node: &Node) -> Result<AlertKind, Problem> {
    let names = AlertKind::ALL.map(|kind| kind.to_string());
    let kinds = names.iter().map(String::as_str).zip(AlertKind::ALL);
    node.keyword("kind of alert", &Vec::from_iter(kinds))
}

/// A length of time that may also be zero.
fn delay(node: &Node) -> Result<Duration, Problem> {
    match humantime::parse_duration(node.text()?) {
        Ok(Duration::ZERO) => Ok(Duration::ZERO),
        _ => node.duration(),
    }
}

fn metrics(fields: &Fields, base: &Base) -> Result<Metrics, Problem> {
    Ok(Metrics {
        listen: fields.optional("listen", listen_address)?,
        textfile: fields.optional("textfile", |node| base.path(node))?,
    })
}

fn host_and_port(node: &Node) -> Result<String, Problem> {
    let text = node.text()?;
    let is_name = |host: &str| !host.is_empty() && !host.contains([':', '/', ' ']);
    let valid = text.rsplit_once(':').is_some_and(|(host, port)| {
        port.parse::<u16>().is_ok_and(|port| port != 0)
            && (is_name(host) || text.parse::<SocketAddr>().is_ok())
    });
    if !valid {
        return Err(node
            .problem(format!("`{text}` is not a host and a port"))
            .hint("write `db.example.org:5432`, or `\"[2001:db8::1]:5432\"`"));
    }
    Ok(text.to_owned())
}

fn listen_address(node: &Node) -> Result<SocketAddr, Problem> {
    let text = node.text()?;
    text.replacen("localhost:", "127.0.0.1:", 1).parse().map_err(|_| {
        node.problem(format!("`{text}` is not an address and a port"))
            .hint("write `127.0.0.1:9750`, or `\"[::]:9750\"` for every address")
    })
}

fn http_url(node: &Node) -> Result<String, Problem> {
    let (scheme, rest) = node.text()?.split_once("://").unwrap_or_default();
    let scheme = scheme.to_ascii_lowercase();
    if !matches!(&*scheme, "http" | "https")
        || rest.is_empty()
        || rest.contains(char::is_whitespace)
    {
        return Err(node.problem("expected a URL that starts with `http://` or `https://`"));
    }
    Ok(format!("{scheme}://{rest}"))
}

fn command(node: &Node, base: &Base) -> Result<Vec<String>, Problem> {
    if node.text().is_ok_and(|text| text.contains(char::is_whitespace)) {
        return Err(node
            .problem("a command is a list of words, and no shell splits it")
            .hint("write `[program, argument, ...]`, or `[sh, -c, \"...\"]`"));
    }
    let mut words = node.each(|word| word.verbatim().map(str::to_owned))?;
    if let (Some(word), Some(program)) = (words.first_mut(), node.list()?.first()) {
        *word = match program.text()? {
            path if path.contains('/') => base.path(program)?.to_string_lossy().into_owned(),
            name => name.to_owned(),
        };
    }
    Ok(words)
}
