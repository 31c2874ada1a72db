use millrace_crds::ConnectorState::{self, Paused, Running, Stopped};
use millrace_crds::WorkState;

use super::*;
use crate::connect::tests::{PASSWORD, connect, workers};
use crate::fixtures::parse;

/// The connector's state comes first, and then its tasks'.
fn course(states: &[&str]) -> Course {
    let entry = |id, state| json!({ "id": id, "state": state, "worker_id": "127.0.0.1:8083" });
    let tasks: Vec<_> = states[1..].iter().enumerate().map(|(id, it)| entry(id, it)).collect();
    let reported = parse(json!({ "connector": entry(0, &states[0]), "tasks": tasks }));
    Course::new(&reported, tasks.len(), &workers(&[true]))
}

fn at(second: i64) -> Timestamp {
    Timestamp::from_second(second).unwrap()
}

#[test]
fn a_connector_is_ready_only_when_all_its_parts_are_as_wanted() {
    let cases: [(ConnectorState, &[&str], Option<Step>, &str); 10] = [
        (Running, &["RUNNING", "RUNNING"], None, "Ready"),
        (Running, &["RUNNING", "RUNNING", "UNASSIGNED"], None, "AwaitingTasks"),
        (Running, &["RUNNING", "RUNNING", "FAILED"], None, "TaskFailed"),
        (Running, &["FAILED"], None, "ConnectorFailed"),
        (Running, &["STOPPED"], Some(Step::Steer), "AwaitingTasks"),
        (Paused, &["RUNNING", "FAILED"], Some(Step::Steer), "TaskFailed"),
        (Paused, &["PAUSED", "RUNNING"], None, "AwaitingTasks"),
        (Paused, &["UNASSIGNED"], None, "AwaitingTasks"),
        (Stopped, &["FAILED"], Some(Step::Steer), "ConnectorFailed"),
        (Stopped, &["STOPPED"], None, "Ready"),
    ];
    for (wanted, states, step, reason) in cases {
        let course = course(states);
        let verdict = course.verdict(wanted, Duration::MAX);
        let outcome = (course.next_step(wanted, &mut None, at(0)), verdict.reason);
        assert_eq!(outcome, (step, reason), "{wanted:?} {states:?}");
    }
}

#[test]
fn a_running_connector_gets_a_while_to_make_tasks() {
    let after = |seconds| course(&["RUNNING"]).verdict(Running, Duration::from_secs(seconds));
    assert_eq!([after(3).reason, after(20).reason], ["AwaitingTasks", "Ready"]);
}

#[test]
fn restarts_slow_down_and_ten_good_minutes_forgive_them() {
    let (failed, mut backoff) = (course(&["RUNNING", "FAILED"]), None);
    let restarts: Vec<_> = (0..1000)
        .filter(|&it| failed.next_step(Running, &mut backoff, at(it)) == Some(Step::RestartFailed))
        .collect();
    assert_eq!(restarts, [10, 30, 70, 150, 310, 610, 910]);

    let mended = course(&["RUNNING", "RUNNING"]);
    assert_eq!(mended.next_step(Running, &mut backoff, at(1509)), None);
    assert_eq!(backoff.as_ref().unwrap().restarts, 7);
    let step = course(&["FAILED"]).next_step(Paused, &mut backoff.clone(), at(1509));
    assert_eq!(step, Some(Step::SteerAndRestart));
    mended.next_step(Running, &mut backoff, at(1510));
    assert_eq!(backoff, None);
}

#[test]
fn a_cause_is_short_and_shows_no_secret_of_any_worker() {
    let long = "é".repeat(170);
    let trace = format!(
        "Outer: {long}{PASSWORD}{long}\n\tat a.B\nCaused by: Middle\n\tat c.D\n\
         Caused by: Inner: {PASSWORD} is wrong\n\t... 9 more\n"
    );
    let task = |id: u8| {
        let worker = format!("127.0.0.{}:8083", id + 1);
        json!({ "id": id, "state": "FAILED", "worker_id": worker, "trace": trace })
    };
    let reported = parse(json!({ "tasks": [task(0), task(1), task(2), task(4)] }));
    let Course { tasks, .. } = Course::new(&reported, 4, &workers(&[true, false]));
    let expected = format!("Outer: {long}[hi... Caused by: Inner: [hidden] is wrong");
    assert_eq!((&tasks[0].cause, &tasks[0].worker), (&Some(expected), &Some("worker-1".into())));
    assert!(tasks[1].cause.as_ref().unwrap().starts_with("(not shown until"));
    // The third one's worker is gone, and the fourth has never had one.
    for task in &tasks[2..] {
        assert_eq!((task.state, &task.cause), (WorkState::Unassigned, &None));
    }
    assert_eq!(tasks.len(), 4);
}

#[test]
fn connect_is_told_where_a_secret_is_and_only_of_one_that_the_workers_have() {
    let connect = connect(json!({ "secrets": [{ "name": "db" }] }));
    let (workers, attempts) = (workers(&[true]), Attempts::default());
    let password = |name: &str, key: &str| {
        let sources = json!({ "password": { "name": name, "key": key } });
        let spec =
            json!({ "connectRef": { "name": "pipes" }, "class": "Tap", "secretConfig": sources });
        let connector = parse(json!({ "metadata": { "name": "tap" }, "spec": spec }));
        let pass = Pass {
            connector: &connector,
            connect: &connect,
            workers: &workers,
            attempts: &attempts,
        };
        let config = pass.config().and_then(|it| pass.check_files().map(|()| it));
        config.map(|it| it["password"].clone()).map_err(|it| it.reason)
    };
    assert_eq!(
        password("db", "pass_word").unwrap(),
        "${secret:/etc/millrace/secrets/db:pass_word}"
    );
    assert_eq!(password("db", "other"), Err("SecretKeyNotFound"));
    assert_eq!(password("admin", "password"), Err("SecretNotAllowed"));
}
