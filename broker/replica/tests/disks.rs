//! Full and hung disks.

use std::time::Duration;

use bytes::Bytes;
use millrace_disk::InjectedFault;
use millrace_ids::*;
use millrace_metadata::*;
use millrace_replica::*;

use crate::cluster::*;

#[test]
fn a_full_follower_that_has_restarted_learns_what_it_may_delete() {
    let mut cluster = TestCluster::new(&[("retention.ms", "1000")]);
    cluster.produce(0, "a").unwrap();
    let id = PartitionId { topic: TopicId(1), index: 0 };
    let mut follower =
        Replica::<()>::new(id, BrokerId(2), cluster.open(2), cluster.view.clone(), cluster.now);
    let Some(Effect::Follow(_, _, follow)) = follower.poll_effect() else { panic!() };
    let watermarks = LeaderWatermarks { high_watermark: Offset(9), ..LeaderWatermarks::default() };
    let message = FromLeader::Records { watermarks, batches: Bytes::from("too many") };
    follower.handle_disk_full(follow.session, message, cluster.now);
    follower.handle_cluster_time(ClusterTime::exactly(Timestamp(0)));
    follower.handle_retention_due(Timestamp(5000));
    assert_eq!(follower.log().unwrap().size_bytes(), 0);
}

#[test]
fn a_follower_whose_append_fails_still_hears_of_commits() {
    let mut cluster = TestCluster::new(&[("retention.ms", "1000")]);
    cluster.produce(0, "a").unwrap();
    cluster.disks[2].inject(InjectedFault::Full, 0);
    cluster.produce(0, "b").unwrap();
    cluster.replicas[2].handle_retention_due(Timestamp(5000));
    assert_eq!(cluster.log(2), "");
}

#[test]
fn only_a_full_leader_below_min_isr_expires_uncommitted_records() {
    let mut cluster = TestCluster::new(&[("retention.ms", "1000")]);
    cluster.isolated.extend([1, 2]);
    cluster.set_leader_and_isr(0, &[0]);
    cluster.put("k", Some("v"));
    for (condition, start) in [(DiskCondition::Healthy, 0), (DiskCondition::Full, 1)] {
        cluster.replicas[0].handle_disk_condition(condition, cluster.now);
        cluster.replicas[0].handle_retention_due(Timestamp(5000));
        cluster.run_until_idle();
        let log_start = cluster.replicas[0].log().unwrap().first_stored_offset().0;
        assert_eq!((log_start, cluster.high_watermark(0)), (start, 0));
    }
}

#[test]
fn clients_pass_expired_records_only_once_their_offsets_are_committed() {
    let mut cluster = TestCluster::new(&[("retention.ms", "1000")]);
    cluster.isolated.extend([1, 2]);
    cluster.set_leader_and_isr(0, &[0]);
    let accepts_zero = |cluster: &TestCluster| {
        let serving = cluster.replicas[0].serving(None).unwrap();
        (serving.earliest_offset().ok(), serving.check_offset(Offset(0)).is_ok())
    };
    cluster.put("k", Some("v"));
    cluster.replicas[0].handle_disk_condition(DiskCondition::Full, cluster.now);
    cluster.replicas[0].handle_retention_due(Timestamp(5000));
    cluster.run_until_idle();
    assert_eq!(accepts_zero(&cluster), (Some(Offset(0)), true));

    // In a new leader epoch, the replica cannot tell whether the expired records were committed.
    cluster.set_leader_and_isr(1, &[1]);
    cluster.set_leader_and_isr(0, &[0]);
    assert_eq!((accepts_zero(&cluster), cluster.high_watermark(0)), ((None, true), 0));

    cluster.heal();
    cluster.set_leader_and_isr(0, &[0, 1]);
    assert_eq!(accepts_zero(&cluster), (Some(Offset(1)), false));
}

#[test]
fn an_unhealthy_follower_rejoins_only_when_it_recovers_or_is_needed() {
    let mut cluster = TestCluster::new(&[]);
    cluster.replicas[2].handle_disk_condition(DiskCondition::Slow, cluster.now);
    cluster.set_leader_and_isr(0, &[0, 1]);
    cluster.produce(0, "a").unwrap();
    assert_eq!((cluster.log(2).as_str(), cluster.pending_isr(0)), ("a@0", None));

    cluster.isolated.insert(1);
    cluster.set_leader_and_isr(0, &[0]);
    assert_eq!(cluster.pending_isr(0), Some(vec![0, 2]));

    cluster.heal();
    cluster.set_leader_and_isr(0, &[0, 1]);
    assert_eq!(cluster.pending_isr(0), None);
    cluster.replicas[2].handle_disk_condition(DiskCondition::Healthy, cluster.now);
    cluster.run_until_idle();
    assert_eq!(cluster.pending_isr(0), Some(vec![0, 1, 2]));
}

#[test]
fn the_time_for_which_a_leader_hung_is_not_its_followers_lag() {
    let mut cluster = TestCluster::new(&[]);
    cluster.isolated.extend([1, 2]);
    cluster.produce(0, "a").unwrap();
    cluster.now = cluster.now + Duration::from_secs(20);
    cluster.replicas[0].handle_timer(cluster.now);
    cluster.isolated.remove(&1);
    cluster.run_until_idle();
    assert_eq!(cluster.pending_isr(0), None);

    // The test calls the timer itself, because `advance_ms` would fire the timers that were due during
    // the hang at their original times.
    for _ in 0..10 {
        cluster.now = cluster.now + Duration::from_secs(1);
        cluster.replicas[0].handle_timer(cluster.now);
    }
    assert_eq!(
        cluster.pending_isr(0),
        Some(vec![0, 1]),
        "a follower that really lags is still removed"
    );
}
