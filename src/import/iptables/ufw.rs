//! Reads ufw's own files. They fill chains that ufw's start script makes and calls, so this stands in
//! for that script.

use super::Reader;
use crate::import::firewall::{Firewall, Place};
use crate::input::{File, Problem};
use crate::traffic::Family;

/// In the order in which they are loaded.
const PARTS: [&str; 3] = ["before", "after", "user"];
const WAYS: [(&str, &str); 3] = [("INPUT", "DROP"), ("OUTPUT", "ACCEPT"), ("FORWARD", "DROP")];
const DEFAULTS: &str = "/etc/default/ufw";

pub fn file_names() -> impl Iterator<Item = String> {
    Family::ALL.into_iter().flat_map(|family| PARTS.map(|part| file_name(part, family)))
}

pub fn is_its_file(file: &File) -> bool {
    part_of(file).is_some() || setting(file, "DEFAULT_INPUT_POLICY").is_some()
}

pub fn read(files: &[&File]) -> Result<Firewall, Problem> {
    let Some(first) = files.first() else { return Ok(Firewall::default()) };
    let defaults = files.iter().copied().find(|file| part_of(file).is_none());
    let setting = |key: &str| setting(defaults?, key);
    let policy = |(way, usual): (&str, &'static str)| {
        setting(&format!("DEFAULT_{way}_POLICY")).unwrap_or(usual)
    };
    let policies = WAYS.map(policy);
    let name = defaults.map_or(DEFAULTS, File::name);
    if let Some(odd) = policies.iter().find(|it| !["ACCEPT", "DROP", "REJECT"].contains(it)) {
        return Err(Problem::in_file(name, format!("`{odd}` is not ACCEPT, DROP or REJECT")));
    }

    let mut missing = Vec::from_iter(defaults.is_none().then(|| DEFAULTS.to_owned()));
    let mut reader = Reader::adding();
    for family in Family::ALL {
        let file = |part| files.iter().find(|file| part_of(file) == Some((part, family)));
        let mut script = |text: String| reader.script(name, &text, family);
        if family == Family::V6
            && defaults.is_some()
            && !setting("IPV6").is_some_and(|it| it.eq_ignore_ascii_case("yes"))
        {
            script(String::from_iter(WAYS.map(|(way, _)| format!(":{way} DROP\n"))))?;
            continue;
        } else if PARTS.iter().all(|part| file(part).is_none())
            && (defaults.is_none() || family == Family::V6)
        {
            continue;
        }
        let stem = stem(family);
        script(String::from_iter(
            WAYS.iter().zip(policies).map(|((way, _), it)| frame(stem, way, it)),
        ))?;
        for part in PARTS {
            match file(part) {
                Some(file) => reader.file(file, family)?,
                None => missing.push(file_name(part, family)),
            }
        }
        let calls = WAYS.map(|(way, _)| {
            format!("-A {stem}-before-{0} -j {stem}-user-{0}\n", way.to_lowercase())
        });
        reader.script(name, &calls.concat(), family)?;
    }
    let mut firewall = reader.finish();
    if !missing.is_empty() {
        let reason = format!(
            "ufw also loads {}; give its whole folder, as in `fwagent import /etc/ufw`",
            missing.join(", ")
        );
        firewall
            .unread
            .push((Place { file: Some(first.name().into()), ..Place::default() }, reason));
    }
    Ok(firewall)
}

/// The chains of one direction, and its `policy`.
fn frame(stem: &str, way: &str, policy: &str) -> String {
    const CALLED: [&str; 5] = ["before-logging", "before", "after", "after-logging", "reject"];
    let chain = |kind: &str| format!("{stem}-{kind}-{}", way.to_lowercase());
    let mut lines = vec![format!(":{way} {}", if policy == "ACCEPT" { policy } else { "DROP" })];
    let others = ["skip-to-policy", "user", "user-logging"].map(chain);
    let shared = ["logging-deny", "logging-allow", "user-limit", "user-limit-accept"]
        .map(|it| format!("{stem}-{it}"));
    lines.extend(
        CALLED.map(chain).iter().chain(&others).chain(&shared).map(|name| format!(":{name} -")),
    );
    lines.extend(CALLED.map(|kind| format!("-A {way} -j {}", chain(kind))));
    lines.push(format!("-A {} -j {policy}", chain("skip-to-policy")));
    lines.extend((policy == "REJECT").then(|| format!("-A {} -j REJECT", chain("reject"))));
    lines.join("\n") + "\n"
}

/// Each of them declares the input chain that it is named after. Only a saved ruleset also calls that.
fn part_of(file: &File) -> Option<(&'static str, Family)> {
    let has_line = |start: &str| file.text().lines().any(|line| line.starts_with(start));
    let all = Family::ALL.into_iter().flat_map(|family| PARTS.map(|part| (part, family)));
    let mut declared =
        all.filter(|(part, family)| has_line(&format!(":{}-{part}-input ", stem(*family))));
    declared.next().filter(|_| !has_line("-A INPUT -j ufw") && declared.next().is_none())
}

fn setting<'f>(file: &'f File, key: &str) -> Option<&'f str> {
    let mut values =
        file.text().lines().filter_map(|line| line.trim().strip_prefix(key)?.strip_prefix('='));
    Some(values.next_back()?.split_whitespace().next()?.trim_matches(['"', '\'']))
}

fn stem(family: Family) -> &'static str {
    if family == Family::V4 { "ufw" } else { "ufw6" }
}

fn file_name(part: &str, family: Family) -> String {
    format!("{part}{}.rules", &stem(family)[3..])
}
