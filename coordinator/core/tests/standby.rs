//! When a standby takes over.

use std::time::Duration;

use millrace_coordinator_core::*;
use millrace_ids::*;
use millrace_metadata::*;

use crate::harness::*;

/// How the active coordinator responds to the standby, given its response when it is healthy.
type Holder = fn(CoordinatorStatus) -> Option<CheckOutcome<CoordinatorStatus>>;

/// After how many milliseconds a standby takes over, if it does within a minute. It reaches one
/// broker for each of `lost`, which says whether that broker has lost the active coordinator.
fn takeover(holder: Holder, lost: &[bool]) -> Option<u64> {
    let stored = TestCluster::three_replicas().stored;
    let MetadataPosition { term, holder: holder_id, .. } = stored.position();
    let healthy = CoordinatorStatus {
        term,
        holder: holder_id,
        is_active: true,
        reachable_brokers: 3,
        store_reachable: true,
    };
    let info = |(id, &coordinator_lost): (i32, &bool)| BrokerInfo {
        coordinator_lost,
        since_last_check: INTERVAL * if coordinator_lost { 3 } else { 0 },
        ..broker_info(id, Some(&stored))
    };
    let mut standby = StandbyCoordinator::new(Moment::default(), address(101), INTERVAL);
    for ms in (0..60_000).step_by(10) {
        let now = Moment(Duration::from_millis(ms));
        let mut has_read_since_survey = false;
        while let Some(effect) = standby.poll(now) {
            match effect {
                StandbyEffect::Read => {
                    has_read_since_survey = true;
                    standby.handle_read(now, Some(stored.clone()));
                }
                StandbyEffect::Check(address, number) => {
                    if let Some(outcome) = holder(healthy) {
                        standby.handle_check(now, address, number, outcome);
                    }
                }
                StandbyEffect::InspectBrokers(_) => {
                    has_read_since_survey = false;
                    standby.handle_broker_infos(now, (0..).zip(lost).map(info).collect());
                }
                StandbyEffect::TakeOver(..) => {
                    assert!(has_read_since_survey);
                    return Some(ms);
                }
            }
        }
    }
    None
}

#[test]
fn a_holder_is_replaced_only_if_the_brokers_have_lost_it_too() {
    assert_eq!(takeover(|_| Some(CheckOutcome::Refused), &[true; 3]), Some(80));
    assert_eq!(takeover(|_| None, &[true, true, false]), Some(1500));
    assert_eq!(takeover(|_| None, &[true, false, false]), None);
    assert_eq!(takeover(|healthy| Some(CheckOutcome::Responded(healthy)), &[false; 3]), None);
}

#[test]
fn a_standby_that_is_itself_cut_off_waits() {
    assert_eq!(takeover(|_| None, &[]), None);
    assert_eq!(takeover(|_| None, &[true]), Some(8500));
}

#[test]
fn a_holder_that_responds_gives_way_to_a_better_connected_standby() {
    let without_store: Holder = |healthy| {
        Some(CheckOutcome::Responded(CoordinatorStatus { store_reachable: false, ..healthy }))
    };
    let missing_a_broker: Holder = |healthy| {
        Some(CheckOutcome::Responded(CoordinatorStatus { reachable_brokers: 2, ..healthy }))
    };
    assert_eq!(takeover(without_store, &[false; 3]), Some(1500));
    assert_eq!(takeover(missing_a_broker, &[true, false, false]), Some(1500));
    assert_eq!(takeover(missing_a_broker, &[false, false]), None);
}
