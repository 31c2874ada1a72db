//! Changes of leader: fencing, truncation, and what clients see meanwhile.

use millrace_ids::{LeaderEpoch, Offset, Timestamp};
use millrace_kafka_wire::batch::BatchBuilder;
use millrace_replica::{Acks, ReplicaError};

use crate::trio::Trio;

fn produce_unreplicated(trio: &mut Trio, leader: usize, value: &'static str) {
    trio.produce_as(leader, Acks::None, BatchBuilder::new(), value).unwrap();
}

/// KIP-101, scenario 1: the high watermark is no point to truncate to.
#[test]
fn a_follower_keeps_committed_records_above_its_own_high_watermark() {
    let mut trio = Trio::new(&[]);
    trio.produce(0, "a").unwrap();
    trio.cut_off.insert(1);
    trio.decide(1, &[1, 2]);
    trio.decide(2, &[2]);
    assert_eq!((trio.log(2).as_str(), trio.high_watermark(2)), ("a@0", 0));
}

#[test]
fn a_deposed_leader_fails_its_producers_and_drops_what_was_never_committed() {
    let mut trio = Trio::new(&[]);
    trio.produce(0, "a").unwrap();
    trio.cut_off.insert(0);
    trio.produce(0, "x").unwrap();
    trio.decide(1, &[1, 2]);
    trio.produce(1, "b").unwrap();
    trio.heal();
    assert_eq!(trio.answers(), ["a: ok", "b: ok", "x: NotLeader"]);
    assert_eq!([0, 1, 2].map(|n| trio.log(n)), ["a@0 b@1"; 3]);
}

/// KIP-279: after quick changes of leader, one round of asking is not enough.
#[test]
fn a_follower_asks_until_the_epochs_agree() {
    let mut trio = Trio::new(&[]);
    trio.produce(0, "a").unwrap();
    for (leader, value) in [(0, "b"), (1, "c"), (0, "d"), (1, "e")] {
        trio.cut_off = (0..3).filter(|&n| n != leader).collect();
        trio.decide(leader, &[leader as i32]);
        produce_unreplicated(&mut trio, leader, value);
    }
    assert_eq!([trio.log(0), trio.log(1)], ["a@0 b@0 d@2", "a@0 c@1 e@3"]);
    trio.heal();
    assert_eq!([0, 1, 2].map(|n| trio.log(n)), ["a@0 c@1 e@3"; 3]);
}

#[test]
fn a_follower_behind_the_leaders_start_starts_over() {
    let mut trio = Trio::new(&[("retention.ms", "1000")]);
    trio.produce(0, "a").unwrap();
    trio.cut_off.insert(2);
    trio.decide(0, &[0, 1]);
    trio.produce(0, "b").unwrap();
    trio.replicas[0].handle_retention_due(Timestamp(5000));
    trio.settle();
    trio.produce(0, "c").unwrap();
    trio.heal();
    assert_eq!([trio.log(0), trio.log(2)], ["c@0"; 2]);
    assert_eq!(trio.replicas[2].log().unwrap().first_stored_offset(), Offset(2));
}

#[test]
fn retention_spares_what_is_not_committed() {
    let mut trio = Trio::new(&[("retention.ms", "1000")]);
    trio.cut_off.insert(2);
    trio.produce(0, "a").unwrap();
    trio.replicas[0].handle_retention_due(Timestamp(5000));
    trio.settle();
    assert_eq!(trio.log(0), "a@0");
}

/// KIP-207: offsets that a client has seen never go backwards.
#[test]
fn a_new_leader_names_no_latest_offset_until_it_is_sure() {
    let mut trio = Trio::new(&[]);
    trio.produce(0, "a").unwrap();
    trio.cut_off.insert(0);
    trio.decide(1, &[0, 1, 2]);
    let latest = |trio: &Trio| trio.replicas[1].serving(None).unwrap().latest_offset();
    assert!(matches!(latest(&trio), Err(ReplicaError::OffsetNotAvailable)));
    trio.heal();
    assert_eq!(latest(&trio).unwrap(), Offset(1));
}

/// KIP-320.
#[test]
fn clients_are_fenced_by_leader_epoch_and_can_find_where_one_ended() {
    let mut trio = Trio::new(&[]);
    trio.produce(0, "a").unwrap();
    trio.decide(1, &[0, 1, 2]);
    trio.decide(2, &[0, 1, 2]);
    let serving = |n: usize, epoch| trio.replicas[n].serving(Some(LeaderEpoch(epoch)));
    assert!(matches!(serving(2, 1), Err(ReplicaError::FencedLeaderEpoch)));
    assert!(matches!(serving(2, 3), Err(ReplicaError::UnknownLeaderEpoch)));
    assert!(matches!(serving(1, 2), Err(ReplicaError::NotLeader)));
    let end_of = |epoch| serving(2, 2).unwrap().end_offset_for_epoch(LeaderEpoch(epoch));
    let ends = [-1, 0, 1, 2, 3].map(|epoch| end_of(epoch).map(|(epoch, end)| (epoch.0, end.0)));
    assert_eq!(ends, [None, Some((0, 1)), Some((0, 1)), Some((2, 1)), None]);
}

#[test]
fn a_leader_steps_down_when_a_peer_shows_it_a_higher_epoch() {
    let mut trio = Trio::new(&[]);
    let mut view = trio.view.clone();
    (view.partition.leader, view.partition.leader_epoch) = (None, LeaderEpoch(1));
    trio.replicas[1].handle_view(view, trio.now);
    trio.settle();
    assert!(matches!(trio.produce(0, "a"), Err(ReplicaError::NotLeader)));
    trio.publish();
    assert!(trio.replicas[0].serving(None).is_err(), "a stale view does not reinstate it");
}

#[test]
fn a_leader_stops_serving_only_when_cut_off_from_the_coordinator_and_all_rivals() {
    let mut trio = Trio::new(&[]);
    trio.replicas[0].handle_coordinator_lost(true);
    for (follower, is_serving) in [(1, true), (2, false)] {
        trio.hang_up(follower);
        assert_eq!(trio.replicas[0].serving(None).is_ok(), is_serving);
    }
    trio.replicas[0].handle_coordinator_lost(false);
    assert!(trio.replicas[0].serving(None).is_ok());
}
