use super::*;

/// Runs `story` on a host that follows `branch` by URL, and on one that reads it from a checkout.
fn both_ways(branch: &str, story: impl Fn(&Project, &Project, SourceConfig)) {
    for locate in [Project::as_url, Project::as_path] {
        let (upstream, host) = (Project::with(&[]), Project::with(&[]));
        upstream.publish("first");
        story(&upstream, &host, SourceConfig { branch: Some(branch.into()), ..locate(&upstream) });
    }
}

fn annotate(project: &Project, name: &str, target: &str) {
    project.git(&["tag", "--force", "--annotate", "--message=release", name, target]);
}

fn pull(origin: &Origin) -> Result<String, SourceError> {
    origin.fetch()?;
    Ok(names(origin.load()?.source.rules()))
}

#[test]
fn light_annotated_and_nested_tags_are_followed_as_they_move() {
    both_ways("refs/tags/live", |upstream, host, config| {
        let origin = Origin::new(&config, host.path());
        upstream.git(&["tag", "live"]);
        let second = upstream.publish("second");
        assert_eq!(pulled(&origin), "first");

        annotate(upstream, "live", "HEAD");
        assert_eq!(origin.fetch().unwrap().forced, None);
        assert_eq!(origin.load().unwrap().commit, Some(second.clone()));

        let third = upstream.publish("third");
        annotate(upstream, "inner", "HEAD");
        annotate(upstream, "live", "inner");
        assert_eq!((pulled(&origin).as_str(), origin.head().unwrap()), ("third", Some(third)));
        assert!(has_reached(&origin, &second));
    });
}

#[test]
fn a_tag_that_moves_back_is_reported_as_forced_and_one_made_again_is_not() {
    let (upstream, host) = (Project::with(&[]), Project::with(&[]));
    let config = SourceConfig { branch: Some("refs/tags/live".into()), ..upstream.as_url() };
    let origin = Origin::new(&config, host.path());
    upstream.publish("first");
    let second = upstream.publish("second");
    annotate(&upstream, "live", "HEAD");
    origin.fetch().unwrap();

    upstream.git(&["tag", "--force", "--message=reworded", "live"]);
    assert_eq!(origin.fetch().unwrap().forced, None);
    annotate(&upstream, "live", "HEAD~");
    assert_eq!((origin.fetch().unwrap().forced, loaded(&origin)), (Some(second), "first".into()));
}

#[test]
fn a_tag_of_a_tree_or_a_blob_is_an_error_until_it_names_a_commit_again() {
    both_ways("refs/tags/live", |upstream, host, config| {
        let origin = Origin::new(&config, host.path());
        for (object, kind) in [("HEAD^{tree}", "tree"), ("HEAD:rules.yaml", "blob")] {
            annotate(upstream, "live", object);
            assert_fails(pull(&origin), &format!("it names a {kind}, not a commit"));
            upstream.git(&["tag", "--force", "live", object]);
            assert_fails(pull(&origin), &format!("it names a {kind}, not a commit"));
            annotate(upstream, "live", "HEAD");
            assert_eq!(pulled(&origin), "first");
        }
    });
}

#[test]
fn no_tag_stands_in_for_a_branch() {
    both_ways("live", |upstream, host, config| {
        let origin = Origin::new(&config, host.path());
        upstream.git(&["tag", "live"]);
        assert_fails(pull(&origin), "if `live` is a tag, write `branch: refs/tags/live`");
        upstream.git(&["tag", "refs/heads/live"]);
        assert_fails(pull(&origin), "refs/heads/live");

        upstream.publish("second");
        upstream.git(&["branch", "live"]);
        assert_eq!(pulled(&origin), "second");
    });
}

#[test]
fn a_signed_tag_vouches_for_its_commit_under_its_own_name_only() {
    both_ways("refs/tags/live", |upstream, host, config| {
        let (trusted, stranger) = (host.key("trusted"), host.key("stranger"));
        let public = fs::read_to_string(format!("{trusted}.pub")).unwrap();
        host.write("signers", &format!("ops {public}"));
        let config = SourceConfig { allowed_signers: Some(host.path().join("signers")), ..config };
        let origin = Origin::new(&config, host.path());
        let sign = |name, key| {
            upstream.git(&["-c", "gpg.format=ssh", "tag", "--force", "-mx", "-u", key, name])
        };

        annotate(upstream, "live", "HEAD");
        assert_fails(pull(&origin), "nor is its tag `live`");
        sign("live", &stranger);
        assert_fails(pull(&origin), "nor is its tag `live`");
        sign("staging", &trusted);
        upstream.git(&["update-ref", "refs/tags/live", "refs/tags/staging"]);
        assert_fails(pull(&origin), "signed under the name `staging`");
        sign("live", &trusted);
        assert_eq!(pulled(&origin), "first");

        // Only the outermost tag counts, but a signed commit needs no signed tag.
        annotate(upstream, "live", "live");
        assert_fails(pull(&origin), "nor is its tag `live`");
        let signed = format!("-S{trusted}");
        upstream.git(&["-c", "gpg.format=ssh", "commit", "--allow-empty", "-mx", &signed]);
        annotate(upstream, "live", "HEAD");
        assert_eq!(pulled(&origin), "first");
    });
}
