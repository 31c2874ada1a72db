//! What is written can be read, and damage to it is noticed.

use bytes::Bytes;
use millrace_ids::{LeaderEpoch, Offset, PartitionId, Timestamp, TopicId};
use millrace_kafka_wire::batch::{BatchBuilder, BatchLimits, CheckedBatch};
use millrace_log::{Log, LogConfig};
use millrace_tier::*;

const PARTITION: PartitionId = PartitionId { topic: TopicId(1), index: 2 };

/// Returns batches of one record each. Each record's timestamp equals its offset.
fn batches(count: i64) -> Vec<Bytes> {
    let config = LogConfig { segment_bytes: 1 << 30, segment_age: std::time::Duration::MAX };
    let mut log = Log::empty(
        std::sync::Arc::new(millrace_disk::MemoryDisk::new()),
        "/topic/log".into(),
        config,
    );
    let append = |offset| {
        let batch = BatchBuilder::new().record(Timestamp(offset), None, Some(b"value")).build();
        let batch = CheckedBatch::check(batch, &BatchLimits::NONE).unwrap();
        log.append(batch, LeaderEpoch(1), Timestamp(0)).unwrap().bytes.unwrap()
    };
    (0..count).map(append).collect()
}

fn object_id(base_offset: i64, kind: ObjectKind) -> ObjectId {
    ObjectId {
        base_offset: Offset(base_offset),
        generation: 3,
        leader_epoch: LeaderEpoch(1),
        suffix: 0xab,
        kind,
    }
}

/// Returns a remote segment with two batches in each block.
fn segment(start: usize, end: usize) -> (Entry, Bytes) {
    let batches = batches(end as i64).split_off(start);
    let block_bytes = 2 * batches[0].len() as u64;
    let segment = NewSegment {
        object: object_id(start as i64, ObjectKind::Segment),
        end_offset: Offset(end as i64),
        last_epoch: LeaderEpoch(1),
        batches,
        aborted: Vec::new(),
        state: Bytes::from_static(b"state"),
        uploaded_at: Timestamp(9),
    };
    let (entry, parts) = segment.encode(block_bytes);
    (entry, parts.concat().into())
}

fn slice(object: &Bytes, range: std::ops::Range<u64>) -> Bytes {
    object.slice(range.start as usize..range.end as usize)
}

#[test]
fn a_remote_segment_gives_back_each_batch() {
    let (entry, object) = segment(0, 5);
    let index = SegmentIndex::decode(&slice(&object, entry.index_range())).unwrap();
    assert_eq!(decode_state(&slice(&object, entry.state_range())).unwrap(), "state");
    assert_eq!((entry.max_timestamp, index.blocks_after(Offset(0)).count()), (Timestamp(4), 3));
    for (offset, batch) in (0..).zip(batches(5)) {
        let block = index.blocks_after(Offset(offset)).next().unwrap();
        let bytes = slice(&object, block.positions.clone());
        block.verify(&bytes).unwrap();
        assert_eq!(
            batches_between(&bytes, Offset(offset)..Offset(5), 1),
            (batch, Offset(offset + 1))
        );
    }
}

#[test]
fn every_byte_of_a_remote_segment_is_covered_by_a_checksum() {
    let (entry, object) = segment(0, 3);
    for position in 0..object.len() {
        let mut flipped = object.to_vec();
        flipped[position] ^= 1;
        let flipped = Bytes::from(flipped);
        let is_accepted =
            SegmentIndex::decode(&slice(&flipped, entry.index_range())).is_ok_and(|index| {
                index
                    .blocks_after(Offset(0))
                    .all(|block| block.verify(&slice(&flipped, block.positions.clone())).is_ok())
            });
        assert!(
            !is_accepted || decode_state(&slice(&flipped, entry.state_range())).is_err(),
            "{position}"
        );
    }
}

#[test]
fn a_backup_object_has_its_smallest_chunks_first() {
    let (all, other) = (batches(3), PartitionId { index: 3, ..PARTITION });
    let mut builder = BackupObjectBuilder::default();
    builder.add(PARTITION, Offset(0)..Offset(2), all[..2].to_vec());
    builder.add(other, Offset(2)..Offset(3), all[2..].to_vec());
    let parts = builder.finish();
    let (chunks, object) = (decode_backup_index(&parts[0]).unwrap(), Bytes::from(parts.concat()));
    let read = Vec::from_iter(
        chunks.iter().map(|chunk| (chunk.partition, chunk.batches(&object, 0).unwrap())),
    );
    assert_eq!(read, [(other, all[2].clone()), (PARTITION, all[..2].concat().into())]);
    chunks[1].batches(&object.slice(..object.len() - 1), 0).unwrap_err();
}

#[test]
fn a_manifest_survives_packing_and_rejects_another_page_or_a_gap() {
    let entries = [segment(0, 2).0, segment(2, 4).0, segment(4, 5).0];
    let mut manifest = Manifest::default();
    entries.into_iter().for_each(|entry| manifest.append(entry));
    let (page, progress) =
        (Entry::for_page(object_id(0, ObjectKind::Page), &entries[..2]), manifest.progress());
    manifest.pack(0..2, page);
    let mut manifest = Manifest::decode(&manifest.encode()).unwrap();
    assert_eq!((manifest.progress(), manifest.entries.len()), (progress, 2));
    decode_page(page, &encode_page(&entries[1..])).unwrap_err();
    manifest.unpack(page, decode_page(page, &encode_page(&entries[..2])).unwrap());
    assert_eq!((&manifest.entries[..], &manifest.unlisted[..]), (&entries[..], &[page.object][..]));
    manifest.entries.remove(1);
    Manifest::decode(&manifest.encode()).unwrap_err();
}

#[test]
fn only_a_partitions_own_keys_are_recognized() {
    let id = object_id(5, ObjectKind::Segment);
    let key = id.key(PARTITION);
    assert!(key.ends_with("/2/00000000000000000005-3-1-00000000000000ab.segment"), "{key}");
    assert_eq!(ObjectId::parse(PARTITION, &key), Some(id));
    assert_eq!(ObjectId::parse(PartitionId { index: 3, ..PARTITION }, &key), None);
    assert_eq!(ObjectId::parse(PARTITION, &format!("{key}.bak")), None);
    assert_eq!(
        [manifest_key(PARTITION, 3), key].map(|key| manifest_generation(PARTITION, &key)),
        [Some(3), None]
    );
}
