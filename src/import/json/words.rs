//! nft's JSON, roughly as `nft` would print it.

use serde_json::Value;

use super::{only_entry, text};
use crate::text::listing;

pub fn brief(value: &Value) -> String {
    let list = |items: &Value| match items {
        Value::Array(items) => listing(items.iter().map(brief)),
        other => brief(other),
    };
    let between = |items: &[Value], mark: &str| Vec::from_iter(items.iter().map(brief)).join(mark);
    match (value, only_entry(value)) {
        (_, Some(("match", test))) => {
            let operator = Some(text(&test["op"])).filter(|it| !["==", "in"].contains(it));
            sentence([
                brief(&test["left"]),
                operator.unwrap_or_default().into(),
                brief(&test["right"]),
            ])
        }
        (_, Some(("payload", field))) if field["field"].is_string() => {
            format!("{} {}", brief(&field["protocol"]), brief(&field["field"]))
        }
        (_, Some(("payload", raw))) => {
            format!("@{},{},{}", text(&raw["base"]), raw["offset"], raw["len"])
        }
        (_, Some(("prefix", prefix))) => format!("{}/{}", brief(&prefix["addr"]), prefix["len"]),
        (_, Some(("set", members))) if !members.is_object() => format!("{{ {} }}", list(members)),
        (_, Some(("range", Value::Array(ends)))) => between(ends, "-"),
        (_, Some(("concat", Value::Array(parts)))) => between(parts, " . "),
        (_, Some((mark @ ("&" | "|" | "^"), Value::Array(parts)))) => {
            between(parts, &format!(" {mark} "))
        }
        (_, Some(("vmap", map))) => format!("{} vmap {}", brief(&map["key"]), brief(&map["data"])),
        (_, Some(("mangle", change))) => {
            format!("{} set {}", brief(&change["key"]), brief(&change["value"]))
        }
        (_, Some(("limit", limit))) if limit.is_object() => {
            let over = if limit["inv"] == true { "over " } else { "" };
            format!("limit rate {over}{}/{}", limit["rate"], text(&limit["per"]))
        }
        (_, Some((kind, Value::Object(body)))) => {
            let word = |(key, value): (&String, &Value)| {
                if key == "inv" { "over".into() } else { brief(value) }
            };
            sentence(std::iter::once(kind.into()).chain(body.iter().map(word)))
        }
        (Value::Object(entries), _) => {
            sentence(entries.iter().flat_map(|(key, body)| [key.clone(), brief(body)]))
        }
        (Value::Array(_), _) => list(value),
        (Value::String(text), _) => sentence(text.split_whitespace().map(String::from)),
        (Value::Bool(exists), _) => if *exists { "exists" } else { "missing" }.into(),
        (Value::Null, _) => String::new(),
        (Value::Number(number), _) => number.to_string(),
    }
}

fn sentence(words: impl IntoIterator<Item = String>) -> String {
    Vec::from_iter(words.into_iter().filter(|word| !word.is_empty())).join(" ")
}
