//! DeleteRecords, compaction across replicas, and fetching from followers.

use std::sync::Arc;
use std::time::Duration;

use millrace_disk::MemoryDisk;
use millrace_ids::*;
use millrace_kafka_wire::batch::batches;
use millrace_log::{RangeCopy, RepairPatch, RepairRange, SalvageSearch};
use millrace_replica::{Effect, Follow, FromLeader, Outgoing, Replica, ReplicaError};

use crate::cluster::*;

const EAGER_COMPACTION: [(&str, &str); 4] = [
    ("cleanup.policy", "compact"),
    ("segment.ms", "1"),
    ("delete.retention.ms", "0"),
    ("min.cleanable.dirty.ratio", "0"),
];

fn log_start_offsets(cluster: &TestCluster) -> Vec<i64> {
    cluster.replicas.iter().map(|replica| replica.log().unwrap().log_start_offset().0).collect()
}

#[test]
fn delete_records_completes_once_it_is_durable_on_the_whole_isr() {
    let mut cluster = TestCluster::new(&[]);
    ["a", "b", "c"].into_iter().for_each(|value| _ = cluster.produce(0, value));
    cluster.take_responses();
    let (now, deadline) = (cluster.now, cluster.now + Duration::from_secs(30));
    let beyond =
        cluster.replicas[0].handle_delete_records(Some(Offset(4)), "beyond", deadline, now);
    assert!(matches!(beyond, Err(ReplicaError::OffsetOutOfRange(_))));

    cluster.slow_disks.insert(2);
    cluster.replicas[0].handle_delete_records(Some(Offset(2)), "delete", deadline, now).unwrap();
    cluster.run_until_idle();
    assert_eq!((log_start_offsets(&cluster), cluster.take_responses()), (vec![2; 3], vec![]));
    cluster.heal();
    assert_eq!(cluster.take_responses(), ["delete: ok"]);
    cluster.disks[2].crash(0);
    assert_eq!(cluster.open(2).unwrap().log_start_offset(), Offset(2));
}

#[test]
fn a_deletion_reaches_an_absent_replica_through_a_leader_that_never_held_those_records() {
    let mut cluster = TestCluster::new(&[("retention.ms", "1")]);
    ["a", "b", "c"].into_iter().for_each(|value| _ = cluster.produce(0, value));
    cluster.isolated.insert(2);
    cluster.set_leader_and_isr(0, &[0, 1]);
    cluster.replicas[1].handle_high_watermark(LeaderEpoch(0), Offset(3));
    cluster.replicas[1].handle_retention_due(Timestamp(i64::MAX));
    cluster.run_until_idle();
    cluster.take_responses();
    let (now, deadline) = (cluster.now, cluster.now + Duration::from_secs(30));
    cluster.replicas[0].handle_delete_records(Some(Offset(2)), "delete", deadline, now).unwrap();
    cluster.run_until_idle();
    assert_eq!(
        (log_start_offsets(&cluster), cluster.take_responses()),
        (vec![2, 3, 0], vec!["delete: ok".into()])
    );

    cluster.set_leader_and_isr(1, &[0, 1]);
    cluster.heal();
    assert_eq!(
        (log_start_offsets(&cluster), cluster.pending_isr(1)),
        (vec![2, 3, 3], Some(vec![0, 1, 2]))
    );
}

/// Runs the compaction passes that are due at `second`, and returns each replica's number of
/// records.
fn compact(cluster: &mut TestCluster, replicas: &[usize], second: i64) -> Vec<i32> {
    for round in 0..4 {
        let wall_time = Timestamp(second * 1000 + round * 10);
        for &index in replicas {
            let mut next = cluster.replicas[index].poll_compaction(wall_time);
            while let Some(job) = next {
                next = cluster.replicas[index].handle_compacted(
                    job.run(u64::MAX),
                    cluster.now,
                    wall_time,
                );
            }
            cluster.run_until_idle();
        }
    }
    let count = |index: usize| {
        let log = cluster.replicas[index].log().unwrap();
        let (mut next, mut count) = (log.first_stored_offset(), 0);
        while next < log.end_offset() {
            let read = log.plan_read(next, log.end_offset(), 1 << 20, true).run().unwrap();
            count += batches(&read.bytes).map(|batch| batch.unwrap().0.record_count).sum::<i32>();
            next = read.end_offset;
        }
        count
    };
    (0..3).map(count).collect()
}

/// A replica that missed the tombstone would bring the value back.
#[test]
fn a_tombstone_stays_until_every_assigned_replica_has_compacted_past_it() {
    let mut cluster = TestCluster::new(&EAGER_COMPACTION);
    cluster.put("k", Some("v"));
    cluster.isolated.insert(2);
    cluster.set_leader_and_isr(0, &[0, 1]);
    cluster.put("k", None);
    cluster.put("other", Some("v"));
    cluster.put("other", Some("w"));
    assert_eq!(compact(&mut cluster, &[0], 1), [2, 4, 1]);
    cluster.heal();
    cluster.set_leader_and_isr(0, &[0, 1, 2]);
    cluster.put("other", Some("x"));
    (1..3)
        .for_each(|index| cluster.replicas[index].handle_high_watermark(LeaderEpoch(0), Offset(5)));
    assert_eq!(compact(&mut cluster, &[0, 1], 2), [2, 2, 4]);
    assert_eq!(compact(&mut cluster, &[0, 1, 2], 3), [1; 3]);
}

/// Returns a cluster whose logs end at offset 4 and hold two records, and a snapshot of broker 2's
/// disk. The snapshot holds a key whose tombstone every replica has removed since.
fn cluster_with_purged_tombstone() -> (TestCluster, Arc<MemoryDisk>) {
    let mut cluster = TestCluster::new(&EAGER_COMPACTION);
    cluster.put("deleted", Some("v"));
    let snapshot = Arc::new(cluster.disks[2].duplicate());
    cluster.put("deleted", None);
    cluster.put("a", Some("v"));
    cluster.put("b", Some("v"));
    for follower in &mut cluster.replicas[1..] {
        follower.handle_high_watermark(LeaderEpoch(0), Offset(4));
    }
    compact(&mut cluster, &[0, 1, 2], 1);
    assert_eq!(compact(&mut cluster, &[0, 1, 2], 2), [2; 3]);
    (cluster, snapshot)
}

/// Restarts broker 2 on this disk, outside the ISR, and returns the request that it would send.
fn restart_follower(cluster: &mut TestCluster, disk: Arc<MemoryDisk>) -> Follow {
    cluster.set_leader_and_isr(0, &[0, 1]);
    cluster.restart_on(2, disk);
    cluster.replicas[0].handle_view(cluster.view.clone(), cluster.now);
    let mut effects = std::iter::from_fn(|| cluster.replicas[2].poll_effect());
    let follow = effects.find_map(|effect| match effect {
        Effect::Follow(_, _, follow) => Some(follow),
        _ => None,
    });
    follow.unwrap()
}

/// Passes broker 2's request to the leader, and returns the leader's first message.
fn first_message(cluster: &mut TestCluster, follow: Follow) -> Outgoing {
    let follower = (BrokerId(2), BrokerEpoch(2));
    assert!(cluster.replicas[0].handle_follow(follower, follow, cluster.now));
    cluster.replicas[0].poll_send(follower, follow.session).unwrap()
}

#[test]
fn a_replica_that_is_restored_from_before_a_removed_tombstone_copies_the_log_again() {
    let (mut cluster, snapshot) = cluster_with_purged_tombstone();
    cluster.set_leader_and_isr(0, &[0, 1]);
    cluster.restart_on(2, snapshot);
    assert_eq!(cluster.replicas[2].log().unwrap().end_offset(), Offset(1));
    cluster.publish_view();
    assert_eq!(compact(&mut cluster, &[], 3), [2; 3]);
    assert_eq!(cluster.pending_isr(0), Some(vec![0, 1, 2]));

    cluster.disks[2].crash(0);
    assert_eq!(cluster.open(2).unwrap().purged_offset(), Offset(4), "the copy may lead later");
}

/// The leader's copy of any batch may be corrupt.
#[test]
fn a_restored_replica_keeps_its_old_segments_while_it_copies_the_log_again() {
    let (mut cluster, snapshot) = cluster_with_purged_tombstone();
    cluster.set_leader_and_isr(0, &[0, 1]);
    cluster.restart_on(2, snapshot.clone());
    cluster.publish_view();
    assert_eq!(cluster.replicas[2].log().unwrap().end_offset(), Offset(4));
    let range = RepairRange { start: Offset(0), end: Offset(1), epoch: LeaderEpoch(0) };
    let copy = SalvageSearch::default().find(snapshot, "/log".into(), false, range).unwrap();
    assert!(matches!(copy, RangeCopy::Intact { .. }), "{copy:?}");
}

#[test]
fn a_copy_that_could_bring_a_deleted_key_back_is_the_last_resort_of_a_repair() {
    let (mut cluster, snapshot) = cluster_with_purged_tombstone();
    cluster.isolated.insert(2);
    cluster.restart_on(2, snapshot);
    let range = RepairRange { start: Offset(0), end: Offset(3), epoch: LeaderEpoch(0) };
    let purged_offset = cluster.replicas[0].log().unwrap().purged_offset();
    let [compacted, restored] = [1, 2].map(|index| {
        let log = cluster.replicas[index].log().unwrap();
        let copy = log.plan_copy(range).run().unwrap();
        let copy = copy.check_compacted(range, purged_offset, log.applied_tombstones_offset());
        (BrokerId(index as i32), copy)
    });
    let missing = (BrokerId(1), RangeCopy::Missing { end: range.end });
    let mut copied_up_to =
        |responses: &[_]| match cluster.replicas[0].decide_patch(range, responses) {
            RepairPatch::Copied { end, .. } => Some(end.0),
            _ => None,
        };
    assert_eq!(copied_up_to(std::slice::from_ref(&restored)), None);
    assert_eq!(copied_up_to(&[restored.clone(), compacted]), Some(3));
    assert_eq!(copied_up_to(&[restored, missing]), Some(1));
}

#[test]
fn a_replica_that_has_lost_power_keeps_its_compacted_log() {
    let (mut cluster, _) = cluster_with_purged_tombstone();
    cluster.put("c", Some("v"));
    let disk = Arc::new(cluster.disks[2].duplicate());
    disk.crash(0);
    let follow = restart_follower(&mut cluster, disk);
    let follow = Follow { purged_offset: Some(Offset(0)), ..follow };
    let message = first_message(&mut cluster, follow);
    assert!(matches!(message, Outgoing::Records { from, .. } if from >= Offset(4)), "{message:?}");
}

#[test]
fn only_a_follower_that_reports_a_lower_purged_offset_is_told_to_copy_again() {
    for (purged_offset, must_restart) in [(Some(Offset(0)), true), (None, false)] {
        let (mut cluster, snapshot) = cluster_with_purged_tombstone();
        let follow = restart_follower(&mut cluster, snapshot);
        let message = first_message(&mut cluster, Follow { purged_offset, ..follow });
        assert_eq!(
            message == Outgoing::Final(FromLeader::TruncateFullyAndStartAt(Offset(0))),
            must_restart
        );
    }
}

/// Gives broker 2 an empty disk, and lets it copy only the leader's first batch.
fn copy_first_batch(cluster: &mut TestCluster) {
    let follow = restart_follower(cluster, Arc::new(MemoryDisk::new()));
    let Outgoing::Records { from, below, watermarks } = first_message(cluster, follow) else {
        panic!("an empty follower has nothing to truncate");
    };
    let read = cluster.replicas[0].log().unwrap().plan_read(from, below, 1, true).run().unwrap();
    assert!(read.end_offset < watermarks.purged_offset);
    let message = FromLeader::Records { watermarks, batches: read.bytes };
    cluster.replicas[2].handle_leader_message(follow.session, message, cluster.now, Timestamp(0));
}

#[test]
fn an_unfinished_copy_continues_after_a_restart() {
    let (mut cluster, _) = cluster_with_purged_tombstone();
    copy_first_batch(&mut cluster);
    let disk = Arc::new(cluster.disks[2].duplicate());
    cluster.isolated.insert(2);
    let follow = restart_follower(&mut cluster, disk);
    let message = first_message(&mut cluster, follow);
    assert!(matches!(message, Outgoing::Records { from, .. } if from > Offset(0)), "{message:?}");
}

/// Its followers would otherwise empty their logs while they are in the ISR.
#[test]
fn an_unfinished_copy_that_is_elected_lowers_its_purged_offset() {
    let (mut cluster, _) = cluster_with_purged_tombstone();
    copy_first_batch(&mut cluster);
    cluster.isolated.extend([0, 1]);
    cluster.set_leader_and_isr(2, &[2]);
    let log = cluster.replicas[2].log().unwrap();
    assert_eq!(log.purged_offset(), log.end_offset());
}

/// KIP-392.
#[test]
fn a_follower_serves_what_is_committed_while_it_is_in_sync() {
    let mut cluster = TestCluster::new(&[]);
    let committed = |cluster: &mut TestCluster, offset| {
        let shown = cluster.replicas[1]
            .serving_consumer(None, Offset(offset))
            .map(|serving| serving.high_watermark.0)
            .ok();
        cluster.run_until_idle();
        shown
    };
    assert_eq!(committed(&mut cluster, 0), Some(0));
    cluster.produce(0, "a").unwrap();
    assert_eq!(
        committed(&mut cluster, 0),
        Some(1),
        "a follower with consumers learns of a commit at once"
    );
    cluster.isolated.insert(2);
    cluster.produce(0, "b").unwrap();
    assert_eq!([2, 3].map(|offset| committed(&mut cluster, offset)), [Some(1), None]);
    assert_eq!(cluster.replicas[0].read_replica_candidates(Offset(2)), ids(&[1]));
    cluster.set_leader_and_isr(0, &[0, 2]);
    assert_eq!(committed(&mut cluster, 0), None);
}

#[test]
fn a_restarted_leader_knows_that_what_it_deleted_was_committed() {
    let mut cluster = TestCluster::new(&[]);
    cluster.produce(0, "a").unwrap();
    cluster.replicas[0].handle_delete_records(None, "delete", cluster.now, cluster.now).unwrap();
    cluster.run_until_idle();
    let id = PartitionId { topic: TopicId(1), index: 0 };
    let restarted =
        Replica::<()>::new(id, BrokerId(0), cluster.open(0), cluster.view.clone(), cluster.now);
    assert_eq!(restarted.serving(None).unwrap().high_watermark, Offset(1));
}
