use millrace_crds::ConnectorState::{self, Paused, Running, Stopped};
use millrace_crds::WorkState;

use serde_json::Value;

use super::runtime_state::RuntimeState;
use super::*;
use crate::connect::tests::{PASSWORD, connect, workers};
use crate::fixtures::parse;

/// The connector's state comes first, and then its tasks'.
fn runtime_state(states: &[&str]) -> RuntimeState {
    let entry = |id, state| json!({ "id": id, "state": state, "worker_id": "127.0.0.1:8083" });
    let tasks: Vec<_> =
        states[1..].iter().enumerate().map(|(id, state)| entry(id, state)).collect();
    let reported = parse(json!({ "connector": entry(0, &states[0]), "tasks": tasks }));
    RuntimeState::new(&reported, tasks.len(), &workers(&[true]))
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
        (Running, &["STOPPED"], Some(Step::SetState), "AwaitingTasks"),
        (Paused, &["RUNNING", "FAILED"], Some(Step::SetState), "TaskFailed"),
        (Paused, &["PAUSED", "RUNNING"], None, "AwaitingTasks"),
        (Paused, &["UNASSIGNED"], None, "AwaitingTasks"),
        (Stopped, &["FAILED"], Some(Step::SetState), "ConnectorFailed"),
        (Stopped, &["STOPPED"], None, "Ready"),
    ];
    for (wanted, states, step, reason) in cases {
        let runtime_state = runtime_state(states);
        let condition = runtime_state.condition(wanted, Duration::MAX);
        let outcome = (runtime_state.next_step(wanted, &mut None, at(0)), condition.reason);
        assert_eq!(outcome, (step, reason), "{wanted:?} {states:?}");
    }
}

#[test]
fn a_running_connector_gets_a_while_to_make_tasks() {
    let after =
        |seconds| runtime_state(&["RUNNING"]).condition(Running, Duration::from_secs(seconds));
    assert_eq!([after(3).reason, after(20).reason], ["AwaitingTasks", "Ready"]);
}

#[test]
fn restarts_slow_down_and_the_backoff_resets_after_ten_good_minutes() {
    let (failed, mut backoff) = (runtime_state(&["RUNNING", "FAILED"]), None);
    let restarts: Vec<_> = (0..1000)
        .filter(|&second| {
            failed.next_step(Running, &mut backoff, at(second)) == Some(Step::RestartFailed)
        })
        .collect();
    assert_eq!(restarts, [10, 30, 70, 150, 310, 610, 910]);

    let recovered = runtime_state(&["RUNNING", "RUNNING"]);
    assert_eq!(recovered.next_step(Running, &mut backoff, at(1509)), None);
    assert_eq!(backoff.as_ref().unwrap().restarts, 7);
    let step = runtime_state(&["FAILED"]).next_step(Paused, &mut backoff.clone(), at(1509));
    assert_eq!(step, Some(Step::SetStateAndRestart));
    recovered.next_step(Running, &mut backoff, at(1510));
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
    let RuntimeState { tasks, .. } = RuntimeState::new(&reported, 4, &workers(&[true, false]));
    let expected = format!("Outer: {long}[hi... Caused by: Inner: [hidden] is wrong");
    assert_eq!((&tasks[0].cause, &tasks[0].worker), (&Some(expected), &Some("worker-1".into())));
    assert!(tasks[1].cause.as_ref().unwrap().starts_with("(not shown until"));
    // The third one's worker is gone, and the fourth has never had one.
    for task in &tasks[2..] {
        assert_eq!((task.state, &task.cause), (WorkState::Unassigned, &None));
    }
    assert_eq!(tasks.len(), 4);
}

/// A connector whose password is this key of this Secret.
fn connector(secret: &str, key: &str) -> StreamConnector {
    let sources = json!({ "password": { "name": secret, "key": key } });
    let spec =
        json!({ "connectRef": { "name": "pipes" }, "class": "Tap", "secretConfig": sources });
    parse(json!({ "metadata": { "name": "tap" }, "spec": spec }))
}

/// Connect has the connector with these settings, if any, and reports this state for it.
fn observed(config: Option<Value>, state: &str) -> Observed {
    let entry = json!({ "state": state, "worker_id": "127.0.0.1:8083" });
    Observed {
        stored: Ok(config.map(|config| parse(json!({ "config": config, "tasks": [] })))),
        reported: Ok(parse(json!({ "connector": entry, "tasks": [] }))),
        since_change: Duration::MAX,
        rejection: None,
        now: at(0),
    }
}

fn changes(connector: &StreamConnector, observed: &Observed) -> Result<Changes, &'static str> {
    let connect = connect(json!({ "secrets": [{ "name": "db" }] }));
    let plan = plan::plan(connector, &connect, &workers(&[true]), observed);
    plan.changes.map_err(|condition| condition.reason)
}

#[test]
fn connect_is_told_where_a_secret_is_and_only_of_one_that_the_workers_have() {
    let password = |secret, key| {
        let changes = changes(&connector(secret, key), &observed(None, "UNASSIGNED"));
        changes.map(|changes| changes.config.unwrap()["password"].clone())
    };
    assert_eq!(
        password("db", "pass_word").unwrap(),
        "${secret:/etc/millrace/secrets/db:pass_word}"
    );
    assert_eq!(password("db", "other"), Err("SecretKeyNotFound"));
    assert_eq!(password("admin", "password"), Err("SecretNotAllowed"));
}

#[test]
fn settings_are_sent_once_and_nothing_is_sent_right_after_a_change() {
    let connector = connector("db", "pass_word");
    let first = changes(&connector, &observed(None, "UNASSIGNED")).unwrap();
    assert!(!first.exists && first.handover_config == first.config);
    let running = observed(Some(json!(first.config)), "RUNNING");
    let second = changes(&connector, &running).unwrap();
    assert_eq!((second.config, second.step, second.condition.reason), (None, None, "Ready"));
    let just_changed = Observed { since_change: Duration::ZERO, ..running };
    assert_eq!(changes(&connector, &just_changed).err(), Some("AwaitingTasks"));
}

#[test]
fn only_a_managed_connector_is_resumed_while_its_settings_are_rejected() {
    let rejected = |config| {
        let rejection = Some(Condition::stalled("InvalidConfig", ""));
        changes(
            &connector("db", "pass_word"),
            &Observed { rejection, ..observed(Some(config), "PAUSED") },
        )
    };
    let managed = rejected(json!({ StreamConnector::OWNER_SETTING: "pipes" })).unwrap();
    assert_eq!(
        (managed.config, managed.step, managed.condition.reason),
        (None, Some(Step::SetState), "InvalidConfig")
    );
    assert_eq!(rejected(json!({})).err(), Some("InvalidConfig"));
}

#[test]
fn a_fault_in_the_spec_is_reported_ahead_of_unavailable_workers() {
    let stored = Err(Condition::waiting("AwaitingWorkers", ""));
    let unavailable = Observed { stored, ..observed(None, "UNASSIGNED") };
    assert_eq!(
        changes(&connector("admin", "password"), &unavailable).err(),
        Some("SecretNotAllowed")
    );
    assert_eq!(changes(&connector("db", "pass_word"), &unavailable).err(), Some("AwaitingWorkers"));
}

#[test]
fn offsets_are_taken_over_only_from_a_stopped_connector_whose_resource_is_gone() {
    use handover::{Plan, PredecessorState};

    let plan =
        |state| handover::plan("old", state, &Config::new()).map_err(|condition| condition.reason);
    assert_eq!(plan(PredecessorState::Found { has_resource: true }), Err("ChangeNotConfirmed"));
    let marked = Config::from([("millrace.predecessor".to_owned(), "old".to_owned())]);
    assert_eq!(
        plan(PredecessorState::Found { has_resource: false }),
        Ok(Plan::CreateStopped(marked))
    );
    assert_eq!(plan(PredecessorState::HasTasks), Ok(Plan::StopPredecessor));
    assert_eq!(
        plan(PredecessorState::Stopped(Some(json!(1)))),
        Ok(Plan::Finish { offsets: Some(json!(1)) })
    );
}

#[test]
fn a_connector_is_only_stopped_during_the_grace_period_and_for_a_successor() {
    let plan = |grace_period_end, successor| {
        deletion::plan(deletion::Observed { has_tasks: true, grace_period_end, successor })
    };
    assert!(matches!(plan(Some(at(9)), None), deletion::Plan::Keep { stop: true, .. }));
    assert!(matches!(plan(None, Some("new".into())), deletion::Plan::Keep { stop: true, .. }));
    assert_eq!(plan(None, None), deletion::Plan::Delete);
}
