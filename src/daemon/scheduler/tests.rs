//! The scheduler on its own. Clients are numbers, and time is whatever a test says.

use super::*;

const MINUTE: Duration = Duration::from_secs(60);

struct Rig {
    scheduler: Scheduler<usize>,
    now: Moment,
    readings: u64,
}

impl Rig {
    /// A daemon that has fetched commit `a`, made its pass, and has nothing to do.
    fn idle() -> Self {
        let scheduler = Scheduler::new(MINUTE, Wanted::only(&[]), fastrand::Rng::with_seed(1));
        let mut rig = Self { scheduler, now: Moment::ZERO, readings: 0 };
        assert_eq!(rig.on(Event::Tick), ["fetch", "probe", "pass"]);
        rig.on(Event::Probed);
        assert_eq!(rig.fetched("a"), ["pass a"]);
        rig.passed(PassKind::Sync, Aftermath::default());
        rig
    }

    fn on(&mut self, event: Event<usize>) -> Vec<String> {
        let at =
            |wanted: &Wanted| wanted.commit.as_ref().map_or(String::new(), |id| format!(" {id}"));
        let in_words = |action| match action {
            Action::Pull { needs: Needs::Fetch, .. } => "fetch".into(),
            Action::Pull { .. } => "read".into(),
            Action::Pass(wanted) => format!("pass{}", at(&wanted)),
            Action::Serve(client, wanted) => {
                format!("serve {client}{}", wanted.as_ref().map(at).unwrap_or_default())
            }
            Action::TurnAway(client) => format!("turn away {client}"),
            Action::Probe => "probe".into(),
            Action::LookUp => "look up".into(),
            Action::Verify(_) => "verify".into(),
            Action::Conclude(_) => "conclude".into(),
        };
        self.scheduler.on(event, self.now).into_iter().map(in_words).collect()
    }

    fn reading(&mut self, commit: &str, fetch: Fetch) -> Pull {
        self.readings += 1;
        let wanted = Wanted { commit: Some(commit.into()), fetch, ..Wanted::only(&[]) };
        Pull { wanted, order: self.readings }
    }

    fn fetched(&mut self, commit: &str) -> Vec<String> {
        let pull = self.reading(commit, Fetch::Done { forced: None });
        self.on(Event::Pulled(Needs::Fetch, pull))
    }

    fn passed(&mut self, kind: PassKind, aftermath: Aftermath) -> Vec<String> {
        self.on(Event::Passed(pass(kind, aftermath)))
    }

    fn until_pass(&self) -> Duration {
        self.scheduler.next_pass.saturating_sub(self.now)
    }

    /// Lets the next scheduled fetch end as `fetch`, and gives the seconds until the one after it.
    fn pause_after(&mut self, fetch: Fetch) -> u64 {
        self.now = self.scheduler.next_fetch.unwrap();
        assert_eq!(self.on(Event::Tick)[0], "fetch");
        let pull = self.reading("a", fetch);
        self.on(Event::Pulled(Needs::Fetch, pull));
        (self.scheduler.next_fetch.unwrap() - self.now).as_secs()
    }
}

fn pass(kind: PassKind, aftermath: Aftermath) -> Pass {
    Pass { kind, aftermath, took: Duration::from_millis(5), answers_an_edit: false, deadline: None }
}

fn changed(probes: &[&str]) -> Aftermath {
    let probes = probes.iter().map(|name| name.to_string()).collect();
    Aftermath { has_changed: true, probes, ..Aftermath::default() }
}

fn verified(result: Result<(), String>) -> Event<usize> {
    Event::Verified([("db".into(), result)].into())
}

#[test]
fn failed_fetches_back_off_and_one_success_ends_that() {
    let mut rig = Rig::idle();
    for minutes in [2, 4, 8, 8] {
        let pause = rig.pause_after(Fetch::Failed("down".into()));
        assert!((minutes * 54..=minutes * 66).contains(&pause), "{pause}");
    }
    assert!((54..=66).contains(&rig.pause_after(Fetch::Done { forced: None })));
}

#[test]
fn a_hung_fetch_delays_no_pass_and_starts_no_other() {
    let mut rig = Rig::idle();
    rig.on(Event::FetchAsked);
    for _ in 0..3 {
        rig.now += MINUTE;
        let actions = rig.on(Event::Tick);
        assert!(actions.contains(&"pass a".into()) && !actions.contains(&"fetch".into()));
        rig.passed(PassKind::Sync, Aftermath::default());
    }
    assert_eq!(rig.on(Event::Called(1, Needs::Nothing)), ["serve 1"]);
    assert_eq!(rig.on(Event::ApprovalsChanged), ["read"]);
}

#[test]
fn those_who_ask_during_a_fetch_share_the_next() {
    let mut rig = Rig::idle();
    assert_eq!(rig.on(Event::Called(1, Needs::Fetch)), ["fetch"]);
    for event in [Event::Called(2, Needs::Fetch), Event::FetchAsked, Event::Called(3, Needs::Fetch)]
    {
        assert!(rig.on(event).is_empty());
    }
    assert_eq!(rig.fetched("b"), ["fetch", "serve 1 b"]);
    assert_eq!(rig.fetched("c"), ["serve 2 c", "serve 3 c", "pass c"]);
}

#[test]
fn too_many_clients_are_turned_away_unless_some_have_left() {
    let mut rig = Rig::idle();
    (0..=MOST_WAITING).for_each(|client| drop(rig.on(Event::Called(client, Needs::Fetch))));
    assert_eq!(rig.on(Event::Called(100, Needs::Fetch)), ["turn away 100"]);
    rig.scheduler.make_room(Needs::Fetch, |client| *client == 5);
    assert!(rig.on(Event::Called(101, Needs::Fetch)).is_empty());
    assert_eq!(rig.scheduler.dismiss().count(), MOST_WAITING + 1);
}

#[test]
fn a_slow_reading_never_replaces_a_later_one() {
    let mut rig = Rig::idle();
    rig.on(Event::Called(1, Needs::LastFetched));
    let slow = rig.reading("a", Fetch::NotTried);
    rig.on(Event::FetchAsked);
    rig.fetched("b");
    assert_eq!(rig.on(Event::Pulled(Needs::LastFetched, slow)), ["serve 1 b"]);
}

#[test]
fn a_pull_from_before_a_new_config_is_made_again() {
    let mut rig = Rig::idle();
    rig.on(Event::Called(1, Needs::Fetch));
    assert_eq!(rig.on(Event::Reconfigured { interval: MINUTE, pins: Wanted::only(&[]) }), ["read"]);
    assert_eq!(rig.until_pass(), Duration::ZERO);
    assert_eq!(rig.fetched("old labels"), ["fetch"]);
    assert_eq!(rig.fetched("b"), ["serve 1 b"]);
}

#[test]
fn an_approval_waits_only_briefly_for_the_source_to_be_read_again() {
    let mut rig = Rig::idle();
    assert_eq!(rig.on(Event::ApprovalsChanged), ["read"]);
    assert_eq!(rig.until_pass(), REREAD);
    let unchanged = Pull { wanted: rig.scheduler.wanted.0.clone(), order: 9 };
    assert_eq!(rig.on(Event::Pulled(Needs::LastFetched, unchanged)), ["pass a"]);
}

#[test]
fn an_edit_is_answered_at_once_and_a_fight_ever_more_slowly() {
    let (mut rig, mut waits) = (Rig::idle(), Vec::new());
    for _ in 0..14 {
        rig.on(Event::Edited);
        waits.push(rig.until_pass().as_millis());
        rig.now += rig.until_pass();
        rig.on(Event::Passed(Pass { answers_an_edit: true, ..pass(PassKind::Sync, changed(&[])) }));
    }
    assert_eq!(waits, [0, 5, 5, 5, 5, 5, 500, 1000, 2000, 4000, 8000, 16_000, 30_000, 30_000]);
    assert!(rig.scheduler.is_fought());
    rig.now += Duration::from_secs(40);
    rig.on(Event::Edited);
    assert!(rig.until_pass().is_zero() && !rig.scheduler.is_fought());
}

#[test]
fn the_next_pass_comes_at_a_deadline_and_at_once_after_a_rescue() {
    let (mut rig, deadline) = (Rig::idle(), Some(Duration::from_secs(7)));
    assert_eq!(rig.until_pass(), MINUTE);
    rig.on(Event::Passed(Pass { deadline, ..pass(PassKind::Sync, changed(&[])) }));
    rig.passed(PassKind::Aside, Aftermath::default());
    assert_eq!(Some(rig.until_pass()), deadline);
    rig.passed(PassKind::Rescue, changed(&[]));
    assert_eq!(rig.on(Event::Tick), ["pass a"]);
}

#[test]
fn probes_that_passed_run_again_if_the_rules_have_changed_meanwhile() {
    for (result, next) in [(Ok(()), "verify"), (Err("refused".into()), "conclude")] {
        let mut rig = Rig::idle();
        assert_eq!(rig.passed(PassKind::Sync, changed(&["db"])), ["verify"]);
        assert!(rig.passed(PassKind::Sync, changed(&["db"])).is_empty());
        assert_eq!(rig.on(verified(result)), [next]);
    }
}

#[test]
fn an_undo_that_fails_is_retried_after_a_pause() {
    let mut rig = Rig::idle();
    rig.passed(PassKind::Sync, changed(&["db"]));
    assert_eq!(rig.on(verified(Err("refused".into()))), ["conclude"]);
    let failed = Aftermath { is_aborted: true, has_failed: true, ..Aftermath::default() };
    assert!(rig.passed(PassKind::Verdict, failed).is_empty());
    assert_eq!(rig.until_pass(), RETRY);
    let still_due = Aftermath { has_changed: false, ..changed(&["db"]) };
    assert_eq!(rig.passed(PassKind::Sync, still_due), ["verify"]);
}

#[test]
fn names_are_looked_up_one_round_at_a_time_with_a_pause_between() {
    let mut rig = Rig::idle();
    let pause = Duration::from_secs(5);
    rig.passed(PassKind::Sync, Aftermath { lookup_pause: Some(pause), ..Aftermath::default() });
    let mut looks_up_after = |wait, event| {
        rig.now += wait;
        rig.on(event).contains(&"look up".into())
    };
    assert!(looks_up_after(pause, Event::Tick));
    assert!(!looks_up_after(pause * 2, Event::Tick));
    assert!(!looks_up_after(Duration::ZERO, Event::LookedUp));
    assert!(!looks_up_after(pause / 2, Event::Tick));
    assert!(looks_up_after(pause / 2, Event::Tick));
}
