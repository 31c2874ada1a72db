use std::time::Duration;

use millrace_coordinator_core::*;
use millrace_ids::*;
use millrace_metadata::*;

use crate::world::*;

/// How the active coordinator answers the standby, given what it says when all is well.
type Holder = fn(CoordinatorStatus) -> Option<CheckOutcome<CoordinatorStatus>>;

/// After how many milliseconds a standby takes over, if it does within a minute. It reaches one
/// broker for each of `lost`, which says whether that broker has lost the active coordinator.
fn takeover(holder: Holder, lost: &[bool]) -> Option<u64> {
    let stored = World::trio().stored;
    let MetadataPosition { term, holder: mark, .. } = stored.position();
    let well = CoordinatorStatus {
        term,
        holder: mark,
        is_active: true,
        reachable_brokers: 3,
        store_reachable: true,
    };
    let seen = |(id, &coordinator_lost): (i32, &bool)| BrokerInfo {
        coordinator_lost,
        since_last_check: INTERVAL * if coordinator_lost { 3 } else { 0 },
        ..sighting(id, Some(&stored))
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
                    if let Some(outcome) = holder(well) {
                        standby.handle_check(now, address, number, outcome);
                    }
                }
                StandbyEffect::InspectBrokers(_) => {
                    has_read_since_survey = false;
                    standby.handle_broker_infos(now, (0..).zip(lost).map(seen).collect());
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
    assert_eq!(takeover(|well| Some(CheckOutcome::Responded(well)), &[false; 3]), None);
}

#[test]
fn a_standby_that_is_itself_cut_off_waits() {
    assert_eq!(takeover(|_| None, &[]), None);
    assert_eq!(takeover(|_| None, &[true]), Some(8500));
}

#[test]
fn a_holder_that_answers_gives_way_to_one_better_placed() {
    let without_store: Holder =
        |well| Some(CheckOutcome::Responded(CoordinatorStatus { store_reachable: false, ..well }));
    let half_blind: Holder =
        |well| Some(CheckOutcome::Responded(CoordinatorStatus { reachable_brokers: 2, ..well }));
    assert_eq!(takeover(without_store, &[false; 3]), Some(1500));
    assert_eq!(takeover(half_blind, &[true, false, false]), Some(1500));
    assert_eq!(takeover(half_blind, &[false, false]), None);
}
