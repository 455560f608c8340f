use super::*;
use crate::traffic::Family;

/// The members and the warnings of a set that reads `content` with these `keys`.
fn read(keys: &str, content: &str) -> Result<(String, String), SourceError> {
    let yaml = format!("{{ rules: [], sets: {{ a: {{ file: list, {keys} }} }} }}");
    let source = Source::from_files(&[("a.yaml", yaml.as_bytes()), ("list", content.as_bytes())])?;
    let members = source.sets_for(&Labels::new()).into_values().next().unwrap();
    let words = members.members().map(|(family, span)| Family::describe(family, span));
    let warnings = String::from_iter(source.warnings.iter().map(ToString::to_string));
    Ok((Vec::from_iter(words).join(" "), warnings))
}

/// Each holds 192.0.2.0/24 and 2001:db8::1, under the key that its error names.
const PUBLISHED: &[(&str, &str)] = &[
    (
        "field: cidr",
        r#"{"cidr":"192.0.2.0/24","id":"A1"}
{"cidr":"2001:db8::1","id":"A2"}
{"type":"metadata","records":2}
"#,
    ),
    (
        "field: ip_prefix",
        r#"{
  "syncToken": "1",
  "prefixes": [
    { "ip_prefix": "192.0.2.0/24", "region": "eu" },
    { "ip_prefix": "2001:db8::1", "region": "eu" }
  ]
}"#,
    ),
    ("field: hooks", r#"{"verifiable":true,"hooks":["192.0.2.0\/24","2001:db8::1"]}"#),
    ("field: \".\"", r#"["192.0.2.0/24", "2001:db8::1"]"#),
    (
        "field: [start, end]",
        r#"[{"start":"192.0.2.0","end":"192.0.2.255"},{"start":"2001:db8::1","end":"2001:db8::1"}]"#,
    ),
    (
        "column: 2",
        "# Made today\n\"seen\",\"address\",\"why\"\n\"2027-01-01\",\"192.0.2.0/24\",\"a, \"\"b\"\n2027-01-02, 2001:db8::1 ,\"open\n,,\n",
    ),
    ("column: 2", "name;network\nbad;192.0.2.0/24\n\nworse;2001:db8::1\n"),
    ("column: 1", "192.0.2.0/24   17  scans\n  2001:db8::1 3 scans\n"),
    (
        "column: [1, 2]",
        "#  Top blocks\n#\nStart\tEnd\tNetblock\n192.0.2.0\t192.0.2.255\t24\tA, Inc.\n2001:db8::1\t2001:db8::1\t128\t\n",
    ),
];

#[test]
fn each_published_form_is_read_by_the_key_that_its_error_names() {
    for (key, content) in PUBLISHED {
        for saved in [content.to_string(), format!("\u{feff}{}", content.replace('\n', "\r\n"))] {
            assert_fails(read("", &saved), &format!("write `{key}` beside `file`"));
            let expected = ("192.0.2.0/24 2001:db8::1".into(), String::new());
            assert_eq!(read(key, &saved).unwrap(), expected, "{key}");
        }
    }
}

#[test]
fn a_column_can_go_by_its_heading() {
    let table = "id,Network\n1,192.0.2.0/24\n";
    assert_eq!(read("column: network", table).unwrap().0, "192.0.2.0/24");
    assert_fails(read("column: cidr", table), "there is no column `cidr`");
    assert_fails(read("column: cidr", table), "write `column: 2`");
}

#[test]
fn a_wrong_key_gets_the_right_one() {
    let (json, table) = (PUBLISHED[0].1, PUBLISHED[6].1);
    assert_fails(read("field: network", json), "write `field: cidr`");
    assert_fails(read("field: id", json), "write `field: cidr`");
    assert_fails(read("column: 1", json), "write `field: cidr`");
    assert_fails(read("column: 1", table), "write `column: 2`");
    assert_fails(read("column: 3", table), "write `column: 2`");
    assert_fails(read("field: network", table), "write `column: 2` instead");
    assert_fails(read("column: 0", table), "the first column is 1");
    assert_fails(read("column: 1, field: a", table), "not both");
}

#[test]
fn a_damaged_entry_is_an_error_on_its_own_line() {
    let damaged = |at: usize| PUBLISHED[at].1.replace("2001:db8::1", "2001:db8::x");
    for (at, line) in [(0, 2), (1, 5), (5, 4), (8, 5)] {
        assert_fails(read(PUBLISHED[at].0, &damaged(at)), &format!("list:{line}"));
    }
    assert_fails(read("column: 1", "192.0.2.300,a\n192.0.2.1,b\n"), "list:1");
    assert_fails(read("field: a", "{\"a\":\"192.0.2.1\"}\n{\"a\":null}"), "list:2");
    assert_fails(read("field: ip_prefix", &PUBLISHED[1].1[..80]), "cut short");
    assert_fails(read("field: ip", "\n"), "no record has");
    assert_fails(read("column: 1", "Rate limit exceeded\n"), "no row follows");
    assert_fails(read("field: [a, b]", r#"{"a":"192.0.2.1"}"#), "lacks its first or its last");
}

#[test]
fn records_with_their_address_in_another_field_get_a_warning() {
    let list = r#"{"prefixes":[{"ipv4Prefix":"192.0.2.0/24"},{"ipv6Prefix":"2001:db8::/32"}]}"#;
    let (members, warning) = read("field: ipv4Prefix", list).unwrap();
    assert_eq!(members, "192.0.2.0/24");
    assert!(warning.contains("such as the one with `2001:db8::/32`"), "{warning}");
    assert_eq!(read("field: cidr", "[]\n").unwrap(), Default::default());
}
