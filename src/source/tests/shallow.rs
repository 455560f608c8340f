use super::*;

/// A repository, a mirror of it, and a host that fetches from the mirror.
struct Chain {
    upstream: Project,
    mirror: Project,
    state: Project,
    origin: Origin,
}

impl Chain {
    fn new() -> Self {
        let [upstream, mirror, state] = [(); 3].map(|()| Project::with(&[]));
        mirror.git(&["init", "--bare", "--initial-branch=trunk"]);
        let origin = Origin::new(&mirror.as_url(), state.path());
        Self { upstream, mirror, state, origin }
    }

    /// Refreshes the mirror with this option of `git fetch`, and then the host. Gives what the host
    /// reports as force-pushed away.
    fn refresh(&self, option: &str) -> Option<String> {
        let url = format!("file://{}", self.upstream.path().display());
        self.mirror.git(&["fetch", option, &url, "+trunk:trunk"]);
        let forced = self.origin.fetch().unwrap().forced;
        assert_eq!(self.origin.head().unwrap(), Some(self.upstream.git(&["rev-parse", "HEAD"])));
        forced
    }

    /// The inode of each pack in the host's clone.
    fn packs(&self) -> Vec<u64> {
        let files = seal::files_below(self.state.path()).unwrap();
        let packs = files.iter().filter(|file| file.extension().is_some_and(|end| end == "pack"));
        packs.map(|pack| std::os::unix::fs::MetadataExt::ino(&pack.metadata().unwrap())).collect()
    }
}

#[test]
fn a_mirror_of_depth_1_is_followed_and_the_host_remembers_what_it_has_passed() {
    let chain = Chain::new();
    let [oldest, parent, first] = ["a", "b", "c"].map(|name| chain.upstream.publish(name));
    assert_eq!((chain.refresh("--depth=1"), loaded(&chain.origin)), (None, "c".into()));
    for name in ["d", "e"] {
        chain.upstream.publish(name);
        assert_eq!((chain.refresh("--depth=1"), loaded(&chain.origin)), (None, name.into()));
    }
    assert!(has_reached(&chain.origin, &first) && has_reached(&chain.origin, &parent[..7]));
    assert_fails(reaches(&chain.origin, &oldest), "the history is shallow");

    let packs = chain.packs();
    chain.origin.fetch().unwrap();
    assert_eq!(chain.packs(), packs, "a fetch of nothing new downloaded something");
}

#[test]
fn a_mirror_that_turns_shallow_is_no_force_push_and_its_gap_closes_when_it_turns_back() {
    let chain = Chain::new();
    let first = chain.upstream.publish("a");
    chain.refresh("--quiet");
    let [skipped, ..] = ["b", "c", "d"].map(|name| chain.upstream.publish(name));
    assert_eq!((chain.refresh("--depth=1"), loaded(&chain.origin)), (None, "d".into()));
    assert_fails(reaches(&chain.origin, &skipped), "the history is shallow");

    assert_eq!(chain.refresh("--unshallow"), None);
    assert!(has_reached(&chain.origin, &first) && has_reached(&chain.origin, &skipped));
    assert!(!has_reached(&chain.origin, &"1".repeat(40)));
}

#[test]
fn a_force_push_that_a_shallow_history_proves_is_reported() {
    let chain = Chain::new();
    let [.., amended] = ["a", "b", "c"].map(|name| chain.upstream.publish(name));
    chain.refresh("--depth=1");
    chain.upstream.git(&["commit", "--amend", "--message=reworded"]);
    assert_eq!(chain.refresh("--depth=1"), Some(amended.clone()));
    assert!(!has_reached(&chain.origin, &amended));

    let dropped = chain.upstream.publish("d");
    assert_eq!(chain.refresh("--depth=1"), None);
    chain.upstream.git(&["reset", "--hard", "HEAD~"]);
    assert_eq!(chain.refresh("--depth=1"), Some(dropped));
}

#[test]
fn a_shallow_clone_is_compacted_and_healed_without_a_false_force_push() {
    let chain = Chain::new();
    for round in 0..mirror::MAX_PACKS + 3 {
        chain.upstream.publish(&format!("r{round}"));
        assert_eq!(chain.refresh("--depth=1"), None);
    }
    assert!(chain.packs().len() < 5);

    let files = seal::files_below(chain.state.path()).unwrap();
    fs::remove_file(files.iter().find(|file| file.ends_with("shallow")).unwrap()).unwrap();
    chain.upstream.publish("skipped");
    chain.upstream.publish("skipped-too");
    chain.upstream.publish("last");
    assert_eq!((chain.refresh("--depth=1"), loaded(&chain.origin)), (None, "last".into()));
}

#[test]
fn a_shallow_checkout_says_when_it_cannot_tell() {
    let (upstream, checkout) = (Project::with(&[]), Project::with(&[]));
    let [oldest, parent, _] = ["a", "b", "c"].map(|name| upstream.publish(name));
    checkout.git(&["clone", "--depth=1", &format!("file://{}", upstream.path().display()), "."]);
    let origin = Origin::new(&checkout.as_path(), checkout.path());
    assert!(loaded(&origin) == "c" && has_reached(&origin, &parent));
    assert_fails(reaches(&origin, &oldest), "the history is shallow");
}
