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

/// Returns the source's segment that has the records, and none of the markers.
fn segment(source: [bool; 3]) -> (Entry, SegmentIndex) {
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
    (entry, SegmentIndex::decode(parts.last().unwrap()).unwrap())
}

fn agreed_end(source: [bool; 3], local: [bool; 3]) -> Offset {
    let ((entry, index), local) = (segment(source), log(local));
    assert_eq!(end_of_same_records(&local, entry), local.end_offset());
    end_of_same_outcomes(&local, entry, Some(&index)).unwrap()
}

#[test]
fn a_segment_agrees_up_to_the_first_transaction_with_another_outcome() {
    assert_eq!(agreed_end([true, false, true], [true, false, true]), SEGMENT_END);
    assert_eq!(agreed_end([false, true, true], [false, true, false]), Offset(2));
    assert_eq!(agreed_end([true, true, true], [true, false, false]), Offset(1));
    assert_eq!(agreed_end([false, true, true], [true, true, false]), Offset(0));
}

#[test]
fn without_its_index_a_segment_agrees_up_to_the_first_aborted_transaction() {
    let (entry, _) = segment([true, false, true]);
    let end_offset = |local| end_of_same_outcomes(&log(local), entry, None).unwrap();
    assert_eq!((end_offset([true, false, true]), end_offset([true; 3])), (Offset(1), SEGMENT_END));
}

#[test]
fn a_log_need_not_know_the_aborted_transactions_before_its_start() {
    let (entry, index) = segment([false, true, true]);
    let mut local = log([false, true, true]);
    local.truncate_fully_and_start_at(Offset(1)).unwrap();
    assert_eq!(end_of_same_outcomes(&local, entry, Some(&index)).unwrap(), SEGMENT_END);
}
