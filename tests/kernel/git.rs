//! Where the source comes from.

use std::fs;
use std::net::TcpListener;
use std::path::Path;

use crate::harness::*;

fn with_web() -> Source {
    Source::closed().allow("web", "port: 80")
}

fn pull_by_url(host: &Host) {
    host.configure("source", json!({ "url": format!("file://{REPO}") }));
}

#[test]
fn a_url_is_followed_on_its_branch_and_in_its_directory() {
    scenario(|host| {
        host.commit("not: a source");
        host.git("switch --quiet --create production");
        write(
            format!("{REPO}/firewall/web.yaml"),
            Source::open().allow("web", "port: 80").to_string(),
        );
        host.commit_work_tree();
        let commit = host.git("rev-parse HEAD");
        host.git("switch --quiet main");

        let url = git_daemon(&host.network.outside);
        host.configure(
            "source",
            json!({ "url": url, "branch": "production", "directory": "firewall" }),
        );
        let report = host.sync();
        assert!(report.added("web"));
        assert_eq!(report.commit, Some(commit));
    });
}

#[test]
fn uncommitted_edits_are_ignored_with_a_warning() {
    scenario(|host| {
        host.deploy(Source::closed());
        write(format!("{REPO}/policy.yaml"), with_web().to_string());
        host.assert_untouched(|| host.fwagent("sync").exits(0).says("uncommitted"));
    });
}

#[test]
fn a_force_push_is_followed_and_logged_and_its_removals_wait() {
    scenario(|host| {
        pull_by_url(host);
        host.deploy(Source::closed());
        host.deploy(with_web());
        host.git("reset --quiet --hard HEAD~");
        host.commit(Source::closed().allow("api", "port: 81"));

        host.fwagent("sync").exits(3).says("force");
        host.status().waits(&["remove"]);
        host.assert_open(&[inbound(80), inbound(81)]);
    });
}

#[test]
fn a_folder_that_git_refuses_is_an_error_in_gits_words() {
    scenario(|host| {
        host.deploy(with_web());
        // A user namespace has only one user to own files.
        host.before_git("export GIT_TEST_ASSUME_DIFFERENT_OWNER=1");
        host.assert_untouched(|| host.fwagent("sync").exits(1).says("dubious ownership"));
    });
}

#[test]
fn roots_repository_is_fetched_by_a_git_that_ignores_safe_directory_on_its_command_line() {
    scenario(|host| {
        pull_by_url(host);
        host.commit(with_web());
        // Git puts its own folder first on PATH, so that is where the server's git is found.
        let real = run("git --exec-path");
        let as_before_2_38 = r#"
            for word; do
                shift
                case $word in safe.directory=*) word=ignored.key=1 ;; esac
                set -- "$@" "$word"
            done
            export GIT_TEST_ASSUME_DIFFERENT_OWNER=1
            case " $* " in *' upload-pack '*) touch /run/lab/served ;; esac"#;
        let real = real.trim();
        write_script("old/git", &format!("{as_before_2_38}\nexec {real}/git \"$@\""));

        host.fwagent_under(&format!("env GIT_EXEC_PATH={LAB}/old"), "sync").exits(3);
        assert!(Path::new("served").exists() && !host.rules_named("web").is_empty());
    });
}

#[test]
fn g11_a_fetch_that_exits_0_without_moving_the_ref_is_an_error() {
    scenario(|host| {
        pull_by_url(host);
        host.deploy(Source::closed());
        let old = host.git("rev-parse HEAD");
        host.commit(with_web());

        let git = "PATH=${PATH#*:} git";
        let put_back = format!("{git} \"$@\"; {git} update-ref refs/heads/source {old}");
        for (fetch, words) in [("true", "did not fetch"), (&put_back, "did not store")] {
            host.before_git(&format!("case \" $* \" in *' fetch '*) {fetch}; exit 0 ;; esac"));
            host.assert_untouched(|| host.fwagent("sync").exits(1).says(words));
            assert_eq!(host.status().alerts("source-error").commit.as_ref(), Some(&old));
        }
        host.before_git("");
        assert!(host.sync().settled().added("web"));
    });
}

#[test]
fn an_annotated_tag_is_followed_on_a_server_that_is_shallow() {
    scenario(|host| {
        host.commit(Source::open());
        host.commit(Source::open().allow("web", "port: 80"));
        host.git("tag --annotate --message=Release v3");
        run(&format!("git clone --quiet --bare --depth=1 file://{REPO} {REPO}-mirror"));
        let url = git_daemon(&host.network.outside) + "-mirror";
        host.configure("source", json!({ "url": url, "branch": "v3" }));
        host.fwagent("sync").exits(1).says("write `branch: refs/tags/v3`");

        host.configure("source.branch", "refs/tags/v3");
        assert!(host.sync().added("web"));
        host.fwagent(&format!("sync --require-commit {}", host.git("rev-parse HEAD~"))).exits(0);
    });
}

#[test]
fn a_missing_git_is_named() {
    scenario(|host| {
        host.deploy(with_web());
        host.assert_untouched(|| {
            host.fwagent_under("env PATH=/nowhere", "sync").exits(1).says("git")
        });
    });
}

#[test]
fn a_damaged_clone_heals_by_itself() {
    scenario(|host| {
        pull_by_url(host);
        host.deploy(Source::closed());
        let objects = run(&format!("find {STATE} -type d -name objects"));
        let clone = Path::new(objects.trim()).parent().unwrap();

        let damages: [&dyn Fn(); 3] = [
            &|| fs::remove_dir_all(clone.join("objects")).unwrap(),
            &|| write(clone.join("HEAD"), "garbage"),
            // What a killed fetch leaves behind.
            &|| {
                let refs = run(&format!("find {}/refs -type f", clone.display()));
                refs.lines().for_each(|name| write(format!("{name}.lock"), ""));
                write(clone.join("shallow.lock"), "");
            },
        ];
        for (damage, port) in damages.into_iter().zip(80..) {
            damage();
            host.commit(Source::closed().allow_each(80..=port));
            assert!(host.sync().added(&format!("port-{port}")));
        }
    });
}

#[test]
fn a_server_that_never_answers_times_out() {
    scenario(|host| {
        host.deploy(with_web());
        let _silent = host.network.outside.enter(|| TcpListener::bind((CLIENT.v4, 9418)).unwrap());
        host.configure(
            "source",
            json!({ "url": format!("git://{}/repo", CLIENT.v4), "timeout": "1s" }),
        );
        host.assert_untouched(|| host.fwagent("sync").exits(1).says("1s"));
    });
}

#[test]
fn a_password_in_the_url_is_never_shown() {
    scenario(|host| {
        host.configure("source", json!({ "url": format!("http://ci:hunter2@{}/repo", CLIENT.v4) }));
        for command in ["sync", "sync --json", "status", "log"] {
            assert!(!host.fwagent(command).output().contains("hunter2"), "{command}");
        }
    });
}

#[test]
fn an_ssh_server_with_an_unknown_key_is_refused_without_a_prompt() {
    scenario(|host| {
        host.commit(with_web());
        sshd(&host.network.outside, 22);
        write("no_known_hosts", "");
        host.configure(
            "source",
            json!({
                "url": format!("ssh://git@{}{REPO}", CLIENT.v4),
                "ssh_key": format!("{LAB}/deploy_key"),
                "known_hosts": format!("{LAB}/no_known_hosts"),
            }),
        );
        host.fwagent("sync").exits(1).says("host key");
        assert!(host.rules_named("web").is_empty());
    });
}

#[test]
fn with_allowed_signers_only_their_commits_count() {
    scenario(|host| {
        let sign_with = |key| {
            host.git(&format!("-c gpg.format=ssh commit --quiet --amend --no-edit -S{LAB}/{key}"))
        };
        ssh_keygen("netops");
        ssh_keygen("intern");
        write("allowed_signers", format!("test@example.org {}", read("netops.pub")));
        pull_by_url(host);
        host.deploy(Source::closed());
        host.configure("source.allowed_signers", format!("{LAB}/allowed_signers"));

        host.commit(with_web());
        host.assert_untouched(|| host.fwagent("sync").exits(1).says("sign"));
        sign_with("intern");
        host.assert_untouched(|| host.fwagent("sync").exits(1).says("sign"));
        sign_with("netops");
        assert!(host.sync().added("web"));
    });
}

#[test]
fn require_commit_fails_until_the_source_has_reached_it() {
    scenario(|host| {
        pull_by_url(host);
        host.deploy(Source::closed());
        host.git("switch --quiet --create review");
        host.commit(with_web());
        let sync = format!("sync --require-commit {}", host.git("rev-parse HEAD"));
        host.git("switch --quiet main");
        host.fwagent(&sync).exits(1);

        host.git("merge --quiet review");
        host.commit(with_web().allow("later", "port: 81"));
        host.fwagent(&sync).exits(0);
    });
}

#[test]
fn a_slow_command_shows_progress_on_a_terminal_and_nowhere_else() {
    scenario(|host| {
        host.configure("source", json!({ "url": format!("file://{REPO}") }));
        host.deploy(Source::open());
        host.before_git("case \" $* \" in *' fetch '*) sleep 2 ;; esac");
        write("terminal", r#"TERM=xterm script -qec "$*" /dev/null"#);

        host.fwagent_under("sh terminal", "sync").exits(0).says("fetching the source... 1 s");
        host.fwagent("sync").exits(0).never_says("fetching");
    });
}

#[test]
fn a_fetch_that_loses_a_race_with_a_killed_commands_git_still_succeeds() {
    scenario(|host| {
        pull_by_url(host);
        host.deploy(Source::closed());
        host.commit(Source::closed().allow_each([80]));
        let race = format!("mkdir {LAB}/raced && PATH=${{PATH#*:}} git \"$@\" && exit 1");
        host.before_git(&format!("case \" $* \" in *' fetch '*) {race} ;; esac"));

        assert!(host.sync().settled().added("port-80"));
        assert!(Path::new("raced").exists());
    });
}
