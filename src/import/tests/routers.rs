//! A router that is large enough to be compared in two parts.

use super::*;
use crate::ruleset::{Cache, Translations, compile};
use crate::traffic::Traffic;

const FORWARDED: &str = "-A PREROUTING -p tcp --dport 8443 -j DNAT --to 10.1.0.1:81";

/// `padding` rules do nothing.
fn router(padding: usize, reject: &str) -> Import {
    let mut lines = vec!["-A FORWARD -s 10.9.0.9 -o vlan1 -j ACCEPT".to_owned()];
    lines.extend((0..3).map(|it| format!("-A FORWARD -i vlan{it} ! -s 10.{it}.0.0/16 -j DROP")));
    lines.extend([
        "-A FORWARD -j sub".into(),
        format!("-A FORWARD -p tcp --dport 113 {reject} -j REJECT"),
    ]);
    lines.extend((0..40).map(|it| {
        format!("-A sub -o vlan{} -d 10.1.0.{it} -p tcp --dport {} -j ACCEPT", it % 3, 80 + it % 5)
    }));
    lines.extend(vec!["-A sub".to_owned(); padding]);
    import(&[(
        "rules.v4",
        &format!(
            "*nat\n{FORWARDED}\nCOMMIT\n*filter\n:FORWARD DROP\n:sub -\n{}\nCOMMIT\n",
            lines.join("\n")
        ),
    )])
    .unwrap()
}

#[test]
fn two_parts_allow_just_what_one_does() {
    let allowed = |import: Import| {
        assert!(import.differences.is_empty(), "{}", import.source);
        let policy = readback::policy(&import.source, &BTreeMap::new()).unwrap();
        let (compiled, cache) = (compile(Some(&policy), &[]), Cache::default());
        let delivered =
            Translations::of(&compiled.tables, &cache).delivered(&cache.allowed(&compiled));
        let scope =
            facts::Scopes::new(&read(&[File::new("rules.v4", &filter("DROP", ""))]).unwrap())
                .forward;
        &(&delivered - &Traffic::after_dnat()) & &scope.checked
    };
    assert_ne!(router(0, "").source, router(500, "").source);
    assert!(allowed(router(0, "")) == allowed(router(500, "")));
}

#[test]
fn a_reject_that_would_win_over_the_screen_by_its_name_is_listed() {
    let import = router(500, "-m comment --comment auth");
    assert_eq!(
        Vec::from_iter(import.differences.iter().map(|it| it.effect)),
        [Effect::RefusedDifferently]
    );
}
