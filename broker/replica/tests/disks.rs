//! Full and hung disks.

use std::time::Duration;

use bytes::Bytes;
use millrace_disk::InjectedFault;
use millrace_ids::*;
use millrace_metadata::*;
use millrace_replica::*;

use crate::trio::*;

#[test]
fn a_full_follower_that_has_restarted_learns_what_it_may_delete() {
    let mut trio = Trio::new(&[("retention.ms", "1000")]);
    trio.produce(0, "a").unwrap();
    let id = PartitionId { topic: TopicId(1), index: 0 };
    let mut follower =
        Replica::<()>::new(id, BrokerId(2), trio.open(2), trio.view.clone(), trio.now);
    let Some(Effect::Follow(_, _, follow)) = follower.poll_effect() else { panic!() };
    let marks = LeaderWatermarks { high_watermark: Offset(9), ..LeaderWatermarks::default() };
    let message = FromLeader::Records { watermarks: marks, batches: Bytes::from("too many") };
    follower.handle_disk_full(follow.session, message, trio.now);
    follower.handle_cluster_time(ClusterTime::exactly(Timestamp(0)));
    follower.handle_retention_due(Timestamp(5000));
    assert_eq!(follower.log().unwrap().size_bytes(), 0);
}

#[test]
fn a_follower_whose_append_fails_still_hears_of_commits() {
    let mut trio = Trio::new(&[("retention.ms", "1000")]);
    trio.produce(0, "a").unwrap();
    trio.disks[2].inject(InjectedFault::Full, 0);
    trio.produce(0, "b").unwrap();
    trio.replicas[2].handle_retention_due(Timestamp(5000));
    assert_eq!(trio.log(2), "");
}

#[test]
fn only_a_full_leader_below_the_minimum_expires_what_is_not_committed() {
    let mut trio = Trio::new(&[("retention.ms", "1000")]);
    trio.cut_off.extend([1, 2]);
    trio.decide(0, &[0]);
    trio.put("k", Some("v"));
    for (condition, start) in [(DiskCondition::Healthy, 0), (DiskCondition::Full, 1)] {
        trio.replicas[0].handle_disk_condition(condition, trio.now);
        trio.replicas[0].handle_retention_due(Timestamp(5000));
        trio.settle();
        let log_start = trio.replicas[0].log().unwrap().first_stored_offset().0;
        assert_eq!((log_start, trio.high_watermark(0)), (start, 0));
    }
}

#[test]
fn clients_pass_expired_records_only_once_their_offsets_are_committed() {
    let mut trio = Trio::new(&[("retention.ms", "1000")]);
    trio.cut_off.extend([1, 2]);
    trio.decide(0, &[0]);
    let accepts_zero = |trio: &Trio| {
        let serving = trio.replicas[0].serving(None).unwrap();
        (serving.earliest_offset().ok(), serving.check_offset(Offset(0)).is_ok())
    };
    trio.put("k", Some("v"));
    trio.replicas[0].handle_disk_condition(DiskCondition::Full, trio.now);
    trio.replicas[0].handle_retention_due(Timestamp(5000));
    trio.settle();
    assert_eq!(accepts_zero(&trio), (Some(Offset(0)), true));

    // In a new leader epoch, the replica cannot tell whether the expired records were committed.
    trio.decide(1, &[1]);
    trio.decide(0, &[0]);
    assert_eq!((accepts_zero(&trio), trio.high_watermark(0)), ((None, true), 0));

    trio.heal();
    trio.decide(0, &[0, 1]);
    assert_eq!(accepts_zero(&trio), (Some(Offset(1)), false));
}

#[test]
fn an_unhealthy_follower_rejoins_only_when_it_recovers_or_is_needed() {
    let mut trio = Trio::new(&[]);
    trio.replicas[2].handle_disk_condition(DiskCondition::Slow, trio.now);
    trio.decide(0, &[0, 1]);
    trio.produce(0, "a").unwrap();
    assert_eq!((trio.log(2).as_str(), trio.proposed(0)), ("a@0", None));

    trio.cut_off.insert(1);
    trio.decide(0, &[0]);
    assert_eq!(trio.proposed(0), Some(vec![0, 2]));

    trio.heal();
    trio.decide(0, &[0, 1]);
    assert_eq!(trio.proposed(0), None);
    trio.replicas[2].handle_disk_condition(DiskCondition::Healthy, trio.now);
    trio.settle();
    assert_eq!(trio.proposed(0), Some(vec![0, 1, 2]));
}

#[test]
fn the_time_for_which_a_leader_hung_is_not_its_followers_lag() {
    let mut trio = Trio::new(&[]);
    trio.cut_off.extend([1, 2]);
    trio.produce(0, "a").unwrap();
    trio.now = trio.now + Duration::from_secs(20);
    trio.replicas[0].handle_timer(trio.now);
    trio.cut_off.remove(&1);
    trio.settle();
    assert_eq!(trio.proposed(0), None);

    // The harness would fire the timers that were due during the hang at their own times.
    for _ in 0..10 {
        trio.now = trio.now + Duration::from_secs(1);
        trio.replicas[0].handle_timer(trio.now);
    }
    assert_eq!(trio.proposed(0), Some(vec![0, 1]), "one that really lags is still dropped");
}
