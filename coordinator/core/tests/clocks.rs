//! The cluster's time, when machines' clocks differ.

use std::time::Duration;

use millrace_coordinator_core::*;
use millrace_ids::*;
use millrace_metadata::*;

use crate::harness::*;

/// Each reading is a machine and its time. The first is the coordinator's, and the rest the brokers'.
fn agree(readings: &[(u64, i64)]) -> (i64, i64, TimeBasis) {
    let reading = |&(machine, time)| ClockReading { machine_id: machine, time: Timestamp(time) };
    let mut clocks = Clocks::new(INTERVAL);
    for (id, broker) in (0..).zip(&readings[1..]) {
        clocks.handle_reading(Moment::default(), BrokerId(id), reading(broker));
    }
    let agreed = clocks.agreed_time(
        Moment::default(),
        reading(&readings[0]),
        &TestCluster::three_replicas().stored,
    );
    (agreed.time.earliest.0, agreed.time.latest.0, agreed.basis)
}

#[test]
fn one_machine_is_outvoted_however_many_processes_it_runs() {
    for wrong in [0, 999] {
        assert_eq!(
            agree(&[(1, wrong), (2, 5), (3, 5), (4, 5)]),
            (5, 5, TimeBasis::SeveralMachines)
        );
        assert_eq!(
            agree(&[(1, wrong), (1, wrong), (2, 5), (3, 5)]),
            (5, 5, TimeBasis::SeveralMachines)
        );
    }
}

#[test]
fn two_machines_that_differ_give_the_two_bounds() {
    assert_eq!(
        agree(&[(1, 999), (1, 999), (1, 999), (2, 5)]),
        (5, 999, TimeBasis::SeveralMachines)
    );
}

#[test]
fn a_machine_is_the_only_one_once_every_broker_is_known_to_run_on_it() {
    assert_eq!(agree(&[(1, 5), (1, 5), (1, 5)]), (5, 5, TimeBasis::Unconfirmed));
    assert_eq!(agree(&[(1, 5), (1, 5), (1, 999), (1, 5)]), (5, 5, TimeBasis::OnlyMachine));
}

#[test]
fn a_silent_machine_loses_its_vote_and_still_counts_as_another_machine() {
    let (mut clocks, state) = (Clocks::new(INTERVAL), TestCluster::bootstrapped(1).stored);
    clocks.handle_reading(
        Moment::default(),
        BrokerId(0),
        ClockReading { machine_id: 2, time: Timestamp(0) },
    );
    let own = ClockReading { machine_id: 1, time: Timestamp(999_999) };
    let after = |seconds| clocks.agreed_time(Moment(Duration::from_secs(seconds)), own, &state);
    assert_eq!(
        (after(1).time.earliest, after(1).basis),
        (Timestamp(1000), TimeBasis::SeveralMachines)
    );
    assert_eq!(after(60).basis, TimeBasis::Unconfirmed);
}

#[test]
fn a_skewed_clock_is_named_in_the_warnings() {
    let mut cluster = TestCluster::three_replicas();
    for (id, skew_ms) in [(0, 900), (1, -3_600_000)] {
        cluster
            .report(id, BrokerReport { clock_skew_ms: Some(skew_ms), ..BrokerReport::default() });
    }
    let [warning] = &cluster.describe().warnings[..] else { panic!("expected one warning") };
    assert!(warning.starts_with("the clock of broker 1 is more than 30 s behind"), "{warning}");
}
