//! DeleteRecords, compaction across replicas, and reading from followers.

use std::time::Duration;

use millrace_ids::*;
use millrace_kafka_wire::batch::batches;
use millrace_replica::{Replica, ReplicaError};

use crate::trio::*;

fn floors(trio: &Trio) -> Vec<i64> {
    trio.replicas.iter().map(|replica| replica.log().unwrap().log_start_offset().0).collect()
}

#[test]
fn a_deletion_is_answered_once_it_is_durable_on_every_in_sync_replica() {
    let mut trio = Trio::new(&[]);
    ["a", "b", "c"].into_iter().for_each(|value| _ = trio.produce(0, value));
    trio.answers();
    let (now, deadline) = (trio.now, trio.now + Duration::from_secs(30));
    let beyond = trio.replicas[0].handle_delete_records(Some(Offset(4)), "beyond", deadline, now);
    assert!(matches!(beyond, Err(ReplicaError::OffsetOutOfRange(_))));

    trio.slow_disks.insert(2);
    trio.replicas[0].handle_delete_records(Some(Offset(2)), "delete", deadline, now).unwrap();
    trio.settle();
    assert_eq!((floors(&trio), trio.answers()), (vec![2; 3], vec![]));
    trio.heal();
    assert_eq!(trio.answers(), ["delete: ok"]);
    trio.disks[2].crash(0);
    assert_eq!(trio.open(2).unwrap().log_start_offset(), Offset(2));
}

#[test]
fn a_deletion_reaches_an_absent_replica_through_a_leader_that_never_held_those_records() {
    let mut trio = Trio::new(&[("retention.ms", "1")]);
    ["a", "b", "c"].into_iter().for_each(|value| _ = trio.produce(0, value));
    trio.cut_off.insert(2);
    trio.decide(0, &[0, 1]);
    trio.replicas[1].handle_high_watermark(LeaderEpoch(0), Offset(3));
    trio.replicas[1].handle_retention_due(Timestamp(i64::MAX));
    trio.settle();
    trio.answers();
    let (now, deadline) = (trio.now, trio.now + Duration::from_secs(30));
    trio.replicas[0].handle_delete_records(Some(Offset(2)), "delete", deadline, now).unwrap();
    trio.settle();
    assert_eq!((floors(&trio), trio.answers()), (vec![2, 3, 0], vec!["delete: ok".into()]));

    trio.decide(1, &[0, 1]);
    trio.heal();
    assert_eq!((floors(&trio), trio.proposed(1)), (vec![2, 3, 3], Some(vec![0, 1, 2])));
}

/// Runs the passes that are due by `second`, and returns how many records each replica then has.
fn compact(trio: &mut Trio, replicas: &[usize], second: i64) -> Vec<i32> {
    for round in 0..4 {
        let wall = Timestamp(second * 1000 + round * 10);
        for &n in replicas {
            let mut next = trio.replicas[n].poll_compaction(wall);
            while let Some(job) = next {
                next = trio.replicas[n].handle_compacted(job.run(u64::MAX), trio.now, wall);
            }
            trio.settle();
        }
    }
    let count = |n: usize| {
        let log = trio.replicas[n].log().unwrap();
        let (mut next, mut count) = (log.first_stored_offset(), 0);
        while next < log.end_offset() {
            let chunk = log.plan_read(next, log.end_offset(), 1 << 20, true).run().unwrap();
            count += batches(&chunk.bytes).map(|batch| batch.unwrap().0.record_count).sum::<i32>();
            next = chunk.end_offset;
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
    let mut trio = Trio::new(&config);
    trio.put("k", Some("v"));
    trio.cut_off.insert(2);
    trio.decide(0, &[0, 1]);
    trio.put("k", None);
    trio.put("other", Some("v"));
    trio.put("other", Some("w"));
    assert_eq!(compact(&mut trio, &[0], 1), [2, 4, 1]);
    trio.heal();
    trio.decide(0, &[0, 1, 2]);
    trio.put("other", Some("x"));
    (1..3).for_each(|n| trio.replicas[n].handle_high_watermark(LeaderEpoch(0), Offset(5)));
    assert_eq!(compact(&mut trio, &[0, 1], 2), [2, 2, 4]);
    assert_eq!(compact(&mut trio, &[0, 1, 2], 3), [1; 3]);
}

/// KIP-392.
#[test]
fn a_follower_serves_what_is_committed_while_it_is_in_sync() {
    let mut trio = Trio::new(&[]);
    let committed = |trio: &mut Trio, offset| {
        let shown = trio.replicas[1]
            .serving_consumer(None, Offset(offset))
            .map(|it| it.high_watermark.0)
            .ok();
        trio.settle();
        shown
    };
    assert_eq!(committed(&mut trio, 0), Some(0));
    trio.produce(0, "a").unwrap();
    assert_eq!(committed(&mut trio, 0), Some(1), "with readers, it hears of a commit at once");
    trio.cut_off.insert(2);
    trio.produce(0, "b").unwrap();
    assert_eq!([2, 3].map(|offset| committed(&mut trio, offset)), [Some(1), None]);
    assert_eq!(trio.replicas[0].read_replica_candidates(Offset(2)), ids(&[1]));
    trio.decide(0, &[0, 2]);
    assert_eq!(committed(&mut trio, 0), None);
}

#[test]
fn a_restarted_leader_knows_that_what_it_deleted_was_committed() {
    let mut trio = Trio::new(&[]);
    trio.produce(0, "a").unwrap();
    trio.replicas[0].handle_delete_records(None, "delete", trio.now, trio.now).unwrap();
    trio.settle();
    let id = PartitionId { topic: TopicId(1), index: 0 };
    let restarted = Replica::<()>::new(id, BrokerId(0), trio.open(0), trio.view.clone(), trio.now);
    assert_eq!(restarted.serving(None).unwrap().high_watermark, Offset(1));
}
