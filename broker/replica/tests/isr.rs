//! How the ISR shrinks and expands.

use millrace_ids::{BrokerEpoch, BrokerId, MetadataSequence, Offset, PartitionId, TopicId};
use millrace_metadata::{BrokerStatus, OngoingReassignment};
use millrace_replica::{Effect, Replica};

use crate::cluster::{TestCluster, ids};

/// Broker 2 is outside the ISR, is isolated, and lacks the committed record `a`.
fn cluster_with_one_replica_out_of_isr() -> TestCluster {
    let mut cluster = TestCluster::new(&[]);
    cluster.isolated.insert(2);
    cluster.set_leader_and_isr(0, &[0, 1]);
    cluster.produce(0, "a").unwrap();
    assert_eq!(cluster.take_responses(), ["a: ok"]);
    cluster
}

/// KIP-497: only the coordinator changes the ISR.
#[test]
fn a_lagging_follower_is_waited_for_until_the_coordinator_drops_it() {
    let mut cluster = TestCluster::new(&[]);
    cluster.isolated.insert(2);
    cluster.advance_ms(60_000);
    assert_eq!(cluster.pending_isr(0), None, "the follower is silent, but lacks no record");
    cluster.produce(0, "a").unwrap();
    cluster.advance_ms(9_999);
    assert_eq!(cluster.pending_isr(0), None);
    cluster.advance_ms(1);
    assert_eq!(cluster.pending_isr(0), Some(vec![0, 1]));
    assert!(cluster.take_responses().is_empty());
    cluster.set_leader_and_isr(0, &[0, 1]);
    assert_eq!((cluster.take_responses(), cluster.pending_isr(0)), (vec!["a: ok".into()], None));
}

#[test]
fn the_high_watermark_waits_for_a_follower_in_a_pending_isr_change() {
    let mut cluster = cluster_with_one_replica_out_of_isr();
    cluster.heal();
    assert_eq!(cluster.pending_isr(0), Some(vec![0, 1, 2]));
    cluster.isolated.insert(2);
    cluster.produce(0, "b").unwrap();
    cluster.advance_ms(20_000);
    assert!(
        cluster.take_responses().is_empty(),
        "an ISR change that timed out may still be applied"
    );
    cluster.set_leader_and_isr(0, &[0, 1]);
    assert_eq!((cluster.take_responses(), cluster.pending_isr(0)), (vec!["b: ok".into()], None));
}

/// KIP-841 and KIP-903.
#[test]
fn only_a_live_broker_joins_the_isr_and_only_in_its_current_broker_epoch() {
    let mut cluster = cluster_with_one_replica_out_of_isr();
    cluster.broker_mut(2).status = BrokerStatus::Stopping;
    cluster.heal();
    assert_eq!((cluster.log(2).as_str(), cluster.pending_isr(0)), ("a@0", None));

    *cluster.broker_mut(2) = millrace_metadata::BrokerRegistration {
        status: BrokerStatus::Live,
        epoch: BrokerEpoch(9),
        ..cluster.broker_mut(2).clone()
    };
    cluster.publish_view();
    assert_eq!(cluster.pending_isr(0), None, "the acknowledgement came from an earlier process");
}

#[test]
fn a_removed_follower_needs_a_new_session_to_rejoin_the_isr() {
    let mut cluster = TestCluster::new(&[]);
    cluster.produce(0, "a").unwrap();
    cluster.isolated.insert(2);
    cluster.set_leader_and_isr(0, &[0, 1]);
    assert_eq!(cluster.pending_isr(0), None);
    cluster.heal();
    assert_eq!(cluster.pending_isr(0), Some(vec![0, 1, 2]));
}

/// A new leader's high watermark may lie below what its predecessor committed.
#[test]
fn to_join_a_follower_must_reach_the_start_of_the_leaders_epoch() {
    let mut cluster = cluster_with_one_replica_out_of_isr();
    cluster.isolated = [0].into();
    cluster.slow_disks.insert(2);
    cluster.view.settings.flush_every_write = true;
    cluster.set_leader_and_isr(1, &[0, 1]);
    assert_eq!((cluster.high_watermark(1), cluster.log(2).as_str()), (0, "a@0"));
    assert_eq!(
        cluster.pending_isr(1),
        None,
        "the follower acknowledges offset 0, but the epoch starts at 1"
    );
    cluster.slow_disks.clear();
    cluster.run_until_idle();
    assert_eq!(cluster.pending_isr(1), Some(vec![0, 1, 2]));
}

#[test]
fn the_new_replica_of_a_reassignment_joins_the_isr_only_after_a_flush() {
    let mut cluster = TestCluster::new(&[]);
    cluster.isolated.insert(2);
    cluster.view.partition.reassignment = Some(Box::new(OngoingReassignment {
        original_replicas: ids(&[0, 1]),
        target_replicas: ids(&[0, 2]),
    }));
    cluster.set_leader_and_isr(0, &[0, 1]);
    cluster.produce(0, "old").unwrap();
    cluster.slow_disks.insert(2);
    cluster.isolated.clear();
    cluster.publish_view();
    assert_eq!(cluster.replicas[2].log().unwrap().end_offset(), Offset(1));
    assert!(
        cluster.replicas[0].pending_isr_change().is_none()
            && !cluster.replicas[0].is_in_maximal_isr(BrokerId(2))
    );
    cluster.heal();
    assert!(
        cluster.replicas[0].pending_isr_change().is_some()
            && cluster.replicas[0].is_in_maximal_isr(BrokerId(2))
    );
}

#[test]
fn a_session_of_a_new_assignment_is_accepted_only_once_the_leader_knows_the_assignment() {
    let mut cluster = cluster_with_one_replica_out_of_isr();
    let mut view = cluster.view.clone();
    view.partition.replicas[2].assigned_at = MetadataSequence(9);
    let id = PartitionId { topic: TopicId(1), index: 0 };
    let mut again = Replica::<()>::new(id, BrokerId(2), cluster.open(2), view.clone(), cluster.now);
    let Some(Effect::Follow(_, _, follow)) = again.poll_effect() else { panic!() };

    let (leader, from) = (&mut cluster.replicas[0], (BrokerId(2), BrokerEpoch(2)));
    assert!(!leader.handle_follow(from, follow, cluster.now));
    leader.handle_view(view, cluster.now);
    assert!(leader.handle_follow(from, follow, cluster.now));
}
