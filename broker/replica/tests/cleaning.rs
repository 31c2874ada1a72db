//! DeleteRecords, compaction across replicas, and fetching from followers.

use std::time::Duration;

use millrace_ids::*;
use millrace_kafka_wire::batch::batches;
use millrace_replica::{Replica, ReplicaError};

use crate::cluster::*;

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
    let config = [
        ("cleanup.policy", "compact"),
        ("segment.ms", "1"),
        ("delete.retention.ms", "0"),
        ("min.cleanable.dirty.ratio", "0"),
    ];
    let mut cluster = TestCluster::new(&config);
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
