//! Changes of leader: fencing, truncation, and what clients see meanwhile.

use millrace_ids::{LeaderEpoch, Offset, Timestamp};
use millrace_kafka_wire::batch::BatchBuilder;
use millrace_replica::{Acks, ReplicaError};

use crate::cluster::TestCluster;

fn produce_unreplicated(cluster: &mut TestCluster, leader: usize, value: &'static str) {
    cluster.produce_as(leader, Acks::None, BatchBuilder::new(), value).unwrap();
}

/// KIP-101, scenario 1: a follower must not truncate to its high watermark.
#[test]
fn a_follower_keeps_committed_records_above_its_own_high_watermark() {
    let mut cluster = TestCluster::new(&[]);
    cluster.produce(0, "a").unwrap();
    cluster.isolated.insert(1);
    cluster.set_leader_and_isr(1, &[1, 2]);
    cluster.set_leader_and_isr(2, &[2]);
    assert_eq!((cluster.log(2).as_str(), cluster.high_watermark(2)), ("a@0", 0));
}

#[test]
fn a_deposed_leader_fails_its_producers_and_drops_what_was_never_committed() {
    let mut cluster = TestCluster::new(&[]);
    cluster.produce(0, "a").unwrap();
    cluster.isolated.insert(0);
    cluster.produce(0, "x").unwrap();
    cluster.set_leader_and_isr(1, &[1, 2]);
    cluster.produce(1, "b").unwrap();
    cluster.heal();
    assert_eq!(cluster.take_responses(), ["a: ok", "b: ok", "x: NotLeader"]);
    assert_eq!([0, 1, 2].map(|index| cluster.log(index)), ["a@0 b@1"; 3]);
}

/// KIP-279: after several quick leader changes, one divergence check is not enough.
#[test]
fn a_follower_truncates_repeatedly_until_the_epochs_agree() {
    let mut cluster = TestCluster::new(&[]);
    cluster.produce(0, "a").unwrap();
    for (leader, value) in [(0, "b"), (1, "c"), (0, "d"), (1, "e")] {
        cluster.isolated = (0..3).filter(|&index| index != leader).collect();
        cluster.set_leader_and_isr(leader, &[leader as i32]);
        produce_unreplicated(&mut cluster, leader, value);
    }
    assert_eq!([cluster.log(0), cluster.log(1)], ["a@0 b@0 d@2", "a@0 c@1 e@3"]);
    cluster.heal();
    assert_eq!([0, 1, 2].map(|index| cluster.log(index)), ["a@0 c@1 e@3"; 3]);
}

#[test]
fn a_follower_behind_the_leaders_start_starts_over() {
    let mut cluster = TestCluster::new(&[("retention.ms", "1000")]);
    cluster.produce(0, "a").unwrap();
    cluster.isolated.insert(2);
    cluster.set_leader_and_isr(0, &[0, 1]);
    cluster.produce(0, "b").unwrap();
    cluster.replicas[0].handle_retention_due(Timestamp(5000));
    cluster.run_until_idle();
    cluster.produce(0, "c").unwrap();
    cluster.heal();
    assert_eq!([cluster.log(0), cluster.log(2)], ["c@0"; 2]);
    assert_eq!(cluster.replicas[2].log().unwrap().first_stored_offset(), Offset(2));
}

#[test]
fn retention_spares_what_is_not_committed() {
    let mut cluster = TestCluster::new(&[("retention.ms", "1000")]);
    cluster.isolated.insert(2);
    cluster.produce(0, "a").unwrap();
    cluster.replicas[0].handle_retention_due(Timestamp(5000));
    cluster.run_until_idle();
    assert_eq!(cluster.log(0), "a@0");
}

/// KIP-207: offsets that a client has seen never go backwards.
#[test]
fn a_new_leader_reports_no_latest_offset_until_its_high_watermark_catches_up() {
    let mut cluster = TestCluster::new(&[]);
    cluster.produce(0, "a").unwrap();
    cluster.isolated.insert(0);
    cluster.set_leader_and_isr(1, &[0, 1, 2]);
    let latest = |cluster: &TestCluster| cluster.replicas[1].serving(None).unwrap().latest_offset();
    assert!(matches!(latest(&cluster), Err(ReplicaError::OffsetNotAvailable)));
    cluster.heal();
    assert_eq!(latest(&cluster).unwrap(), Offset(1));
}

/// KIP-320.
#[test]
fn clients_are_fenced_by_leader_epoch_and_can_find_where_one_ended() {
    let mut cluster = TestCluster::new(&[]);
    cluster.produce(0, "a").unwrap();
    cluster.set_leader_and_isr(1, &[0, 1, 2]);
    cluster.set_leader_and_isr(2, &[0, 1, 2]);
    let serving = |index: usize, epoch| cluster.replicas[index].serving(Some(LeaderEpoch(epoch)));
    assert!(matches!(serving(2, 1), Err(ReplicaError::FencedLeaderEpoch)));
    assert!(matches!(serving(2, 3), Err(ReplicaError::UnknownLeaderEpoch)));
    assert!(matches!(serving(1, 2), Err(ReplicaError::NotLeader)));
    let end_of = |epoch| serving(2, 2).unwrap().end_offset_for_epoch(LeaderEpoch(epoch));
    let ends = [-1, 0, 1, 2, 3].map(|epoch| end_of(epoch).map(|(epoch, end)| (epoch.0, end.0)));
    assert_eq!(ends, [None, Some((0, 1)), Some((0, 1)), Some((2, 1)), None]);
}

#[test]
fn a_leader_steps_down_when_a_peer_shows_it_a_higher_epoch() {
    let mut cluster = TestCluster::new(&[]);
    let mut view = cluster.view.clone();
    (view.partition.leader, view.partition.leader_epoch) = (None, LeaderEpoch(1));
    cluster.replicas[1].handle_view(view, cluster.now);
    cluster.run_until_idle();
    assert!(matches!(cluster.produce(0, "a"), Err(ReplicaError::NotLeader)));
    cluster.publish_view();
    assert!(cluster.replicas[0].serving(None).is_err(), "a stale view does not reinstate it");
}

#[test]
fn a_leader_stops_serving_only_when_isolated_from_the_coordinator_and_all_electable_replicas() {
    let mut cluster = TestCluster::new(&[]);
    cluster.replicas[0].handle_coordinator_lost(true);
    for (follower, is_serving) in [(1, true), (2, false)] {
        cluster.break_stream(follower);
        assert_eq!(cluster.replicas[0].serving(None).is_ok(), is_serving);
    }
    cluster.replicas[0].handle_coordinator_lost(false);
    assert!(cluster.replicas[0].serving(None).is_ok());
}
