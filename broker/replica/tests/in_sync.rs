//! How the in-sync set shrinks and grows.

use millrace_ids::{BrokerEpoch, BrokerId, MetadataSequence, Offset, PartitionId, TopicId};
use millrace_metadata::{BrokerStatus, OngoingReassignment};
use millrace_replica::{Effect, Replica};

use crate::trio::{Trio, ids};

/// Broker 2 is out of the set, cut off, and lacks the committed record `a`.
fn with_one_out() -> Trio {
    let mut trio = Trio::new(&[]);
    trio.cut_off.insert(2);
    trio.decide(0, &[0, 1]);
    trio.produce(0, "a").unwrap();
    assert_eq!(trio.answers(), ["a: ok"]);
    trio
}

/// KIP-497: only the coordinator changes the set.
#[test]
fn a_lagging_follower_is_waited_for_until_the_coordinator_drops_it() {
    let mut trio = Trio::new(&[]);
    trio.cut_off.insert(2);
    trio.pass_ms(60_000);
    assert_eq!(trio.proposed(0), None, "silent, but it lacks nothing");
    trio.produce(0, "a").unwrap();
    trio.pass_ms(9_999);
    assert_eq!(trio.proposed(0), None);
    trio.pass_ms(1);
    assert_eq!(trio.proposed(0), Some(vec![0, 1]));
    assert!(trio.answers().is_empty());
    trio.decide(0, &[0, 1]);
    assert_eq!((trio.answers(), trio.proposed(0)), (vec!["a: ok".into()], None));
}

#[test]
fn a_proposed_member_is_waited_for_until_the_state_says_otherwise() {
    let mut trio = with_one_out();
    trio.heal();
    assert_eq!(trio.proposed(0), Some(vec![0, 1, 2]));
    trio.cut_off.insert(2);
    trio.produce(0, "b").unwrap();
    trio.pass_ms(20_000);
    assert!(trio.answers().is_empty(), "a timeout is not a refusal");
    trio.decide(0, &[0, 1]);
    assert_eq!((trio.answers(), trio.proposed(0)), (vec!["b: ok".into()], None));
}

/// KIP-841 and KIP-903.
#[test]
fn only_a_live_broker_joins_and_only_on_its_own_word() {
    let mut trio = with_one_out();
    trio.broker_mut(2).status = BrokerStatus::Stopping;
    trio.heal();
    assert_eq!((trio.log(2).as_str(), trio.proposed(0)), ("a@0", None));

    *trio.broker_mut(2) = millrace_metadata::BrokerRegistration {
        status: BrokerStatus::Live,
        epoch: BrokerEpoch(9),
        ..trio.broker_mut(2).clone()
    };
    trio.publish();
    assert_eq!(trio.proposed(0), None, "what it acknowledged, an earlier process did");
}

#[test]
fn a_dropped_follower_is_not_readmitted_on_what_it_said_before() {
    let mut trio = Trio::new(&[]);
    trio.produce(0, "a").unwrap();
    trio.cut_off.insert(2);
    trio.decide(0, &[0, 1]);
    assert_eq!(trio.proposed(0), None);
    trio.heal();
    assert_eq!(trio.proposed(0), Some(vec![0, 1, 2]));
}

/// A new leader's high watermark may lie below what its predecessor committed.
#[test]
fn to_join_a_follower_must_reach_the_start_of_the_leaders_epoch() {
    let mut trio = with_one_out();
    trio.cut_off = [0].into();
    trio.slow_disks.insert(2);
    trio.view.settings.flush_every_write = true;
    trio.decide(1, &[0, 1]);
    assert_eq!((trio.high_watermark(1), trio.log(2).as_str()), (0, "a@0"));
    assert_eq!(trio.proposed(1), None, "it vouches for offset 0, and the epoch starts at 1");
    trio.slow_disks.clear();
    trio.settle();
    assert_eq!(trio.proposed(1), Some(vec![0, 1, 2]));
}

#[test]
fn a_replica_that_is_moved_in_joins_only_once_its_copy_is_on_disk() {
    let mut trio = Trio::new(&[]);
    trio.cut_off.insert(2);
    trio.view.partition.reassignment = Some(Box::new(OngoingReassignment {
        original_replicas: ids(&[0, 1]),
        target_replicas: ids(&[0, 2]),
    }));
    trio.decide(0, &[0, 1]);
    trio.produce(0, "old").unwrap();
    trio.slow_disks.insert(2);
    trio.cut_off.clear();
    trio.publish();
    assert_eq!(trio.replicas[2].log().unwrap().end_offset(), Offset(1));
    assert!(
        trio.replicas[0].pending_isr_change().is_none()
            && !trio.replicas[0].is_in_maximal_isr(BrokerId(2))
    );
    trio.heal();
    assert!(
        trio.replicas[0].pending_isr_change().is_some()
            && trio.replicas[0].is_in_maximal_isr(BrokerId(2))
    );
}

#[test]
fn a_follower_that_was_dropped_and_added_again_is_heard_only_once_the_leader_knows() {
    let mut trio = with_one_out();
    let mut view = trio.view.clone();
    view.partition.replicas[2].assigned_at = MetadataSequence(9);
    let id = PartitionId { topic: TopicId(1), index: 0 };
    let mut again = Replica::<()>::new(id, BrokerId(2), trio.open(2), view.clone(), trio.now);
    let Some(Effect::Follow(_, _, follow)) = again.poll_effect() else { panic!() };

    let (leader, from) = (&mut trio.replicas[0], (BrokerId(2), BrokerEpoch(2)));
    assert!(!leader.handle_follow(from, follow, trio.now));
    leader.handle_view(view, trio.now);
    assert!(leader.handle_follow(from, follow, trio.now));
}
