use std::os::unix::fs::PermissionsExt;

use super::*;

/// A repository, and a host that has fetched its rule `first`.
fn fetched() -> (Project, Project, Origin) {
    let (upstream, state) = (Project::with(&[]), Project::with(&[]));
    upstream.publish("first");
    let origin = Origin::new(&upstream.as_url(), state.path());
    assert_fails(origin.load(), "nothing has been fetched");
    assert_eq!(pulled(&origin), "first");
    (upstream, state, origin)
}

fn with_extension(folder: &Path, extension: &str) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    paths.filter(|path| path.extension().is_some_and(|found| found == extension)).collect()
}

fn clone_in(state: &Project) -> PathBuf {
    let [only] = with_extension(&state.path().join("source"), "git").try_into().unwrap();
    only
}

fn packs(clone: &Path) -> Vec<PathBuf> {
    with_extension(&clone.join("objects/pack"), "pack")
}

/// Zeroes a file, as a failing disk would: its size and age stay.
fn rot(file: &Path) {
    let before = file.metadata().unwrap();
    fs::remove_file(file).unwrap();
    fs::write(file, vec![0; before.len() as usize]).unwrap();
    fs::File::open(file).unwrap().set_modified(before.modified().unwrap()).unwrap();
}

#[test]
fn only_a_fetch_moves_the_head() {
    let (upstream, _state, origin) = fetched();
    let first = origin.head().unwrap().unwrap();
    let second = upstream.publish("second");
    origin.reachable().unwrap();
    assert_eq!((loaded(&origin).as_str(), has_reached(&origin, &second)), ("first", false));
    assert_eq!(origin.fetch().unwrap().forced, None);
    assert_eq!(origin.load().unwrap().commit, Some(second.clone()));
    assert!(has_reached(&origin, &first[..8]) && has_reached(&origin, &second));
}

#[test]
fn a_force_push_is_followed_and_reported_once() {
    let (upstream, _state, origin) = fetched();
    let dropped = upstream.publish("dropped");
    origin.fetch().unwrap();
    upstream.git(&["reset", "--hard", "HEAD~1"]);
    assert_eq!(origin.fetch().unwrap().forced, Some(dropped.clone()));
    assert_eq!((loaded(&origin).as_str(), has_reached(&origin, &dropped)), ("first", false));
    assert_eq!(origin.fetch().unwrap().forced, None);
}

#[test]
fn an_unrelated_history_is_reported_as_forced_with_or_without_a_new_clone() {
    let (upstream, state, origin) = fetched();
    for (branch, is_damaged) in [("second", false), ("third", true)] {
        let before = origin.head().unwrap();
        upstream.git(&["checkout", "--orphan", branch]);
        upstream.publish(branch);
        if is_damaged {
            fs::write(clone_in(&state).join("stranger"), "").unwrap();
        }
        assert_eq!((origin.fetch().unwrap().forced, loaded(&origin)), (before, branch.into()));
    }
}

#[test]
fn another_url_or_branch_never_gets_the_old_commit() {
    let (upstream, state, _) = fetched();
    let on = |branch: &str| {
        Origin::new(
            &SourceConfig { branch: Some(branch.into()), ..upstream.as_url() },
            state.path(),
        )
    };
    assert_fails(on("next").fetch(), "couldn't find remote ref refs/heads/next");
    assert_fails(on("next").load(), "nothing has been fetched");
    assert_fails(Origin::new(&state.as_url(), state.path()).head(), "nothing has been fetched");
    upstream.git(&["checkout", "-b", "next"]);
    upstream.publish("next");
    assert_eq!((pulled(&on("trunk")), pulled(&on("next"))), ("first".into(), "next".into()));
    assert!(clone_in(&state).is_dir());
}

#[test]
fn urls_and_branches_never_act_as_options_or_commands() {
    let (upstream, state, _) = fetched();
    let marker = state.path().join("ran");
    let option = format!("--upload-pack=touch {}", marker.display());
    for config in [
        SourceConfig::at(Location::Url(option.clone())),
        SourceConfig::at(Location::Url(format!("ext::touch {}", marker.display()))),
        SourceConfig { branch: Some(option), ..upstream.as_url() },
    ] {
        let origin = Origin::new(&config, state.path());
        let _ = origin.reachable();
        assert!(origin.fetch().is_err() && !marker.exists());
    }
}

#[test]
fn a_killed_fetchs_litter_is_swept_without_a_new_clone() {
    let (upstream, state, origin) = fetched();
    let clone = clone_in(&state);
    for litter in ["refs/heads/source.lock", "packed-refs.lock", "objects/pack/tmp_pack_x"] {
        fs::write(clone.join(litter), "").unwrap();
    }
    upstream.publish("second");
    assert_eq!((pulled(&origin).as_str(), packs(&clone).len()), ("second", 2));
}

#[test]
fn a_damaged_clone_heals_in_one_fetch() {
    let (_upstream, state, origin) = fetched();
    let damages: [fn(&Path); 6] = [
        |clone| fs::remove_dir_all(clone.join("objects")).unwrap(),
        |clone| fs::remove_dir_all(clone.join("refs")).unwrap(),
        |clone| fs::remove_file(&packs(clone)[0]).unwrap(),
        |clone| fs::write(clone.join("config"), "[").unwrap(),
        |clone| rot(&clone.join("HEAD")),
        |clone| rot(&clone.join("fwagent-seal")),
    ];
    for damage in damages {
        damage(&clone_in(&state));
        assert_eq!(origin.fetch().unwrap().forced, None);
        assert_eq!(loaded(&origin), "first");
    }
}

#[test]
fn silent_rot_is_an_error_and_then_heals() {
    let (_upstream, state, origin) = fetched();
    rot(&packs(&clone_in(&state))[0]);
    assert_fails(origin.load(), "cannot list commit");
    assert_eq!(pulled(&origin), "first");
}

#[test]
fn an_unreachable_server_leaves_the_clone_readable() {
    let (upstream, state, origin) = fetched();
    drop(upstream);
    assert_fails(origin.reachable(), "does not appear to be a git repository");
    assert_fails(origin.fetch(), "does not appear to be a git repository");
    fs::write(clone_in(&state).join("stranger"), "").unwrap();
    assert!(origin.fetch().is_err());
    assert_eq!(loaded(&origin), "first");
}

#[test]
fn the_clone_stays_small_and_readable_while_others_fetch() {
    let (upstream, state, origin) = fetched();
    for round in 0..mirror::MAX_PACKS + 3 {
        let name = format!("r{round}");
        upstream.publish(&name);
        std::thread::scope(|threads| {
            threads.spawn(|| assert_eq!(pulled(&origin), name));
            threads.spawn(|| origin.fetch().unwrap());
            assert_ne!(loaded(&origin), "");
        });
    }
    assert!(packs(&clone_in(&state)).len() < 5);
}

#[test]
fn a_checkout_is_read_from_its_commit_and_runs_none_of_its_programs() {
    let project =
        Project::with(&[(".gitattributes", "* filter=spy"), (".spy", "#!/bin/sh\n>.ran")]);
    let commit = project.publish("committed");
    fs::set_permissions(project.path().join(".spy"), fs::Permissions::from_mode(0o755)).unwrap();
    project.git(&["config", "core.fsmonitor", "./.spy"]);
    project.git(&["config", "filter.spy.clean", "./.spy"]);
    let origin = Origin::new(&project.as_path(), Path::new("/nonexistent"));
    assert_eq!(origin.load().unwrap().warnings, [""; 0]);

    project.write("rules.yaml", &one_rule("edited"));
    project.write("new.yaml", "[");
    assert_eq!((pulled(&origin).as_str(), origin.head().unwrap()), ("committed", Some(commit)));
    assert!(origin.load().unwrap().warnings[0].ends_with("ignored: new.yaml, rules.yaml"));
    assert!(!project.path().join(".ran").exists());
}

#[test]
fn a_broken_checkout_is_neither_a_plain_folder_nor_its_parent() {
    let parent = Project::with(&[("inner/a.yaml", "rules: []")]);
    parent.publish("outer");
    fs::create_dir(parent.path().join("inner/.git")).unwrap();
    let config = SourceConfig::at(Location::Path(parent.path().join("inner")));
    assert_fails(Origin::new(&config, parent.path()).load(), "not a git repository");
}

#[test]
fn dubious_ownership_is_an_error_in_gits_words() {
    let project = Project::with(&[]);
    project.publish("a");
    let git = git::Git::checkout(project.path(), Duration::from_secs(60));
    let mut command = git.command(["rev-parse", "HEAD"]);
    // Git's own switch for this, since only root could really give the folder away.
    command.env("GIT_TEST_ASSUME_DIFFERENT_OWNER", "1");
    command.env("GIT_CONFIG_GLOBAL", "/dev/null").env("GIT_CONFIG_NOSYSTEM", "1");
    assert_fails(git.stdout("read", command, None), "safe.directory");
}

#[test]
fn a_plain_folder_has_no_commit_to_require_or_verify() {
    let project = Project::with(&[("a.yaml", &one_rule("a"))]);
    let origin = Origin::new(&project.as_path(), project.path());
    assert_eq!((pulled(&origin).as_str(), origin.head().unwrap()), ("a", None));
    assert_fails(origin.descends_from("abc", "abc"), "is a plain folder");
    let signed = SourceConfig { allowed_signers: Some("signers".into()), ..project.as_path() };
    assert_fails(Origin::new(&signed, project.path()).load(), "is a plain folder");
}

#[test]
fn only_a_commit_signed_by_an_allowed_key_is_read() {
    let (upstream, host, _) = fetched();
    let key = |name: &str| host.path().join(name).display().to_string();
    host.key("trusted");
    host.key("stranger");
    let config = SourceConfig { allowed_signers: Some(key("signers").into()), ..upstream.as_url() };
    let origin = Origin::new(&config, host.path());
    assert_fails(origin.load(), "cannot read `allowed_signers`");
    host.write("signers", &format!("ops {}", fs::read_to_string(key("trusted.pub")).unwrap()));
    assert_fails(origin.load(), "it has no SSH signature");

    let sign_with = |name| {
        upstream.git(&[
            "-c",
            "gpg.format=ssh",
            "commit",
            "--allow-empty",
            "-mx",
            &format!("-S{}", key(name)),
        ]);
        origin.fetch().unwrap();
    };
    sign_with("stranger");
    assert_fails(origin.load(), "is not signed by a key in");
    sign_with("trusted");
    assert_eq!(loaded(&origin), "first");
}

/// As when the agent is started from a git hook. Only a new process can be given an environment.
#[test]
fn a_callers_git_variables_are_not_inherited() {
    let mut rerun = Command::new(std::env::current_exe().unwrap());
    for name in ["GIT_DIR", "GIT_OBJECT_DIRECTORY", "GIT_WORK_TREE", "GIT_CONFIG_COUNT"] {
        rerun.env(name, "/nonexistent");
    }
    let output = rerun.args(["only_a_fetch_moves", "a_checkout_is_read"]).output().unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    assert!(report.contains("ok. 2 passed"), "{report}");
}
