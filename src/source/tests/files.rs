use super::*;

/// Reads `fw` as a folder, and again from a commit.
fn both_ways(project: &Project) -> [Result<Source, SourceError>; 2] {
    let folder = Source::read(&project.path().join("fw"));
    [folder, Source::at_revision(project.path(), &project.commit(), Path::new("./fw/"))]
}

#[test]
fn each_yaml_file_is_read_once_and_dot_names_only_through_links() {
    let project = Project::with(&[
        ("fw/a.yaml", &one_rule("a")),
        ("fw/team one/b.YML", &one_rule("b")),
        ("fw/.data/c", &one_rule("c")),
        ("fw/.hidden.yaml", "["),
        ("fw/a.yaml.orig", "["),
        ("fw2/other.yaml", "["),
    ]);
    project.link("fw/c.yaml", ".data/c");
    project.link("fw/again.yaml", "team one/../a.yaml");
    project.link("fw/team one/up", "..");
    project.link("fw/README.md", "../README.md");
    for source in both_ways(&project) {
        assert_eq!(names(source.unwrap().rules()), "a b c");
    }
}

#[test]
fn a_link_that_might_hide_rules_is_an_error() {
    for (name, target, words) in [
        ("fw/b.yaml", "gone.yaml", "does not exist"),
        ("fw/b.yaml", "../outside/b.yaml", "outside the source"),
        ("fw/b.yaml", "b.yaml", "loop"),
        ("fw/rules.d", "../outside", "outside the source"),
        ("fw/rules.d", "/nonexistent", "outside the source"),
    ] {
        let project = Project::with(&[("fw/a.yaml", "rules: []"), ("outside/b.yaml", "rules: []")]);
        project.link(name, target);
        both_ways(&project).into_iter().for_each(|source| assert_fails(source, words));
    }
}

#[test]
fn a_list_file_stays_inside_the_source() {
    for (file, words) in [
        ("../secret", "outside the source"),
        ("/nonexistent", "outside the source"),
        (".link", "outside the source"),
        ("gone", "does not exist"),
        (".", "is not a file"),
    ] {
        let text = format!("rules: []\nsets: {{ a: {{ file: {file} }} }}");
        let project = Project::with(&[("fw/a.yaml", &text), ("secret", "192.0.2.1")]);
        project.link("fw/.link", "../secret");
        both_ways(&project).into_iter().for_each(|source| assert_fails(source, words));
    }
}

#[test]
fn a_list_too_large_to_read_ahead_is_still_read() {
    let list = format!("#{}\n192.0.2.1\n", " ".repeat(5 << 20));
    let project =
        Project::with(&[("fw/a.yaml", "rules: []\nsets: { a: { file: l } }"), ("fw/l", &list)]);
    for source in both_ways(&project) {
        assert_eq!(
            source.unwrap().sets.values().next().unwrap().members_on(&Labels::new()).v4.len(),
            1
        );
    }
}

#[test]
fn a_missing_or_empty_directory_is_an_error() {
    let [folder, commit] = both_ways(&Project::with(&[("a.yaml", "rules: []")]));
    assert_fails(folder, "cannot read the source at");
    assert_fails(commit, "has no folder `fw`");
    for source in both_ways(&Project::with(&[("fw/notes.txt", "")])) {
        assert_fails(source, "no *.yaml or *.yml files");
    }
}

#[test]
fn a_pipe_is_refused_unread() {
    let project = Project::with(&[]);
    let path = project.path().join("a.yaml");
    nix::unistd::mkfifo(&path, nix::sys::stat::Mode::S_IRWXU).unwrap();
    assert_fails(Source::read(project.path()), "not a regular file");
}

#[test]
fn a_submodule_is_an_error_only_below_the_directory() {
    let project = Project::with(&[("fw/a.yaml", "rules: []")]);
    let entry = format!("160000,{},vendor", project.commit());
    project.git(&["update-index", "--add", "--cacheinfo", &entry]);
    project.git(&["commit", "--message=submodule"]);
    let read = |directory| Source::at_revision(project.path(), "HEAD", Path::new(directory));
    assert_fails(read("."), "vendor: this is a git submodule");
    assert_fails(read("vendor"), "has no folder");
    assert_eq!(read("fw").unwrap().files(), 1);
}

#[test]
fn any_revision_can_be_read_from_any_folder_of_a_repository() {
    let project = Project::with(&[("fw/a.yaml", &one_rule("old"))]);
    project.commit();
    project.write("fw/a.yaml", &one_rule("new"));
    project.commit();
    let read = |revision| Source::at_revision(&project.path().join("fw"), revision, Path::new("."));
    assert_eq!(names(read("HEAD~1").unwrap().rules()), "old");
    assert_fails(read("nope"), "no such commit");
    assert_fails(read("--all"), "no such commit");
}
