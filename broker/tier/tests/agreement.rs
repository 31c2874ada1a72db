//! A segment of the source generation may hold the log's records with other outcomes.

use std::sync::Arc;
use std::time::Duration;

use millrace_disk::MemoryDisk;
use millrace_ids::{LeaderEpoch, Offset, Timestamp};
use millrace_kafka_wire::batch::{BatchBuilder, CheckedBatch, TransactionMarker};
use millrace_log::{Log, LogConfig};
use millrace_tier::*;

const NOW: Timestamp = Timestamp(0);
const EPOCH: LeaderEpoch = LeaderEpoch(1);
const SEGMENT_END: Offset = Offset(3);

/// Returns a log in which the producers 0 to 2 write the offsets 0 to 2, and then end their transactions.
fn log(commits: [bool; 3]) -> Log {
    let config = LogConfig { segment_bytes: 1 << 30, segment_age: Duration::MAX };
    let mut log = Log::empty(Arc::new(MemoryDisk::new()), "/topic/log".into(), config);
    for producer_id in 0..3 {
        let mut batch = BatchBuilder::new();
        batch.record(NOW, None, Some(b"value")).producer(producer_id, 0, 0).transactional();
        log.append(CheckedBatch::from_builder(&batch), EPOCH, NOW).unwrap();
    }
    for (producer_id, is_commit) in (0..).zip(commits) {
        let marker =
            TransactionMarker { producer_id, producer_epoch: 0, is_commit, coordinator_epoch: 0 };
        log.append(marker.to_batch(NOW), EPOCH, NOW).unwrap();
    }
    log
}

/// Compares a log with the source's segment that has the records, and none of the markers.
fn agreed_end(source: [bool; 3], local: [bool; 3]) -> Offset {
    let (source, base_offset, kind) = (log(source), Offset(0), ObjectKind::Segment);
    let read = source.plan_read(base_offset, SEGMENT_END, usize::MAX, true).run().unwrap();
    let segment = NewSegment {
        object: ObjectId { base_offset, generation: 1, leader_epoch: EPOCH, suffix: 0, kind },
        end_offset: SEGMENT_END,
        last_epoch: EPOCH,
        batches: vec![read.bytes],
        aborted: source.aborted_between(base_offset, SEGMENT_END).unwrap(),
        state: Default::default(),
        uploaded_at: NOW,
    };
    let (entry, parts) = segment.encode(100);
    let index = SegmentIndex::decode(parts.last().unwrap()).unwrap();
    let local = log(local);
    assert_eq!(end_of_same_records(&local, entry), local.end_offset());
    end_of_same_outcomes(&local, entry, &index).unwrap()
}

#[test]
fn a_segment_agrees_up_to_the_first_transaction_with_another_outcome() {
    assert_eq!(agreed_end([true, false, true], [true, false, true]), SEGMENT_END);
    assert_eq!(agreed_end([false, true, true], [false, true, false]), Offset(2));
    assert_eq!(agreed_end([true, true, true], [true, false, false]), Offset(1));
    assert_eq!(agreed_end([false, true, true], [true, true, false]), Offset(0));
}
