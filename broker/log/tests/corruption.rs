//! Flipped bits and missing files.

mod repair;
mod salvage;

use std::path::Path;

use millrace_disk::Disk;
use millrace_ids::{LeaderEpoch, Offset};
use millrace_log::{FlushDepth, Log, LogError};
use repair::{repair, repair_alone};

use crate::fixture::*;

const FIRST_SEGMENT: &str = "00000000000000000000.log";

#[test]
fn no_flipped_bit_of_a_segment_is_ever_served() {
    let path = file(DIR, 0, "log");
    for bit in 0..8 * 3 * 72 {
        let (disk, mut log) = memory_log(ONE_SEGMENT);
        let batches = fill(&mut log, 3, 4);
        disk.flip_bit(&path, bit).unwrap();
        assert_corrupt(read_all(&log), FIRST_SEGMENT);
        for (offset, batch) in (0..).zip(&batches) {
            assert!(read_one(&log, offset).ok().is_none_or(|read| read == batch), "bit {bit}");
        }
    }
}

/// Appends batches that continue the previous one, that begin an epoch, and that follow a gap.
fn fill_with_masked_batches(log: &mut Log) -> Vec<u8> {
    let places = [(0, 0), (1, 0), (2, 2), (3, 2), (8, 2), (9, 2), (20, 3)];
    let batches = places.map(|(base_offset, epoch)| {
        records(&[5], 1).build_at(Offset(base_offset), LeaderEpoch(epoch))
    });
    log.append_replicated(&batches.concat(), NOW).unwrap();
    batches.concat()
}

#[test]
fn no_flipped_bit_is_mistaken_for_a_gap_or_a_new_epoch() {
    let path = file(DIR, 0, "log");
    let size_bytes = fill_with_masked_batches(&mut memory_log(ONE_SEGMENT).1).len() as u64;
    for bit in 0..8 * size_bytes {
        let (disk, mut log) = memory_log(ONE_SEGMENT);
        let written = fill_with_masked_batches(&mut log);
        assert_eq!(read_all(&log).unwrap(), written);
        disk.flip_bit(&path, bit).unwrap();
        assert_corrupt(read_all(&log), FIRST_SEGMENT);
        drop(log);
        let (mut log, mut peer) = (reopen(&disk).unwrap(), memory_log(ONE_SEGMENT).1);
        fill_with_masked_batches(&mut peer);
        if log.needs_repair() {
            assert_eq!(Vec::from_iter(log.epoch_ends()), Vec::from_iter(peer.epoch_ends()));
            assert_eq!(repair(&mut log, &[&peer]), [], "bit {bit}");
            assert_eq!(read_all(&log).unwrap(), written, "bit {bit}");
        } else {
            // Only the last batch, or a batch that now ends in zeros, may be mistaken for a torn
            // write.
            let kept = read_all(&log).unwrap();
            assert!(written.starts_with(&kept) && kept.len() as u64 <= bit / 8, "bit {bit}");
            assert!(bit / 8 / 69 == 6 || bit / 8 % 69 == 67, "bit {bit}");
        }
    }
}

#[test]
fn after_any_flipped_bit_the_checkpoint_is_rebuilt() {
    let (disk, mut log) = memory_log(ONE_SEGMENT);
    let batches = fill(&mut log, 3, 4).concat();
    log.advance_log_start_offset(Offset(2));
    flush(&mut log, FlushDepth::Checkpoint).unwrap();
    let path = Path::new(CHECKPOINT);
    for bit in 0..8 * disk.size_bytes(path).unwrap() {
        disk.flip_bit(path, bit).unwrap();
        let log = reopen(&disk).unwrap();
        assert!(log.wants_checkpoint());
        assert_eq!((log.log_start_offset(), read_all(&log).unwrap()), (Offset(2), batches.clone()));
        disk.flip_bit(path, bit).unwrap();
    }
}

#[test]
fn a_log_without_segments_keeps_its_end_when_its_checkpoint_is_lost() {
    let (disk, mut log) = memory_log(ONE_SEGMENT);
    fill(&mut log, 3, 4);
    log.plan_retention(None, Some(0), END, NOW).unwrap().run().unwrap();
    disk.remove(CHECKPOINT.as_ref()).unwrap();
    let log = reopen(&disk).unwrap();
    assert_eq!((log.first_stored_offset(), log.end_offset()), (Offset(3), Offset(3)));
}

#[test]
fn a_lost_or_short_segment_costs_only_its_records() {
    for (base_offset, size_bytes) in [(1, None), (1, Some(10)), (3, None), (3, Some(10))] {
        let (disk, mut log) = memory_log(ONE_BATCH_PER_SEGMENT);
        let batches = fill(&mut log, 4, 4);
        log.plan_retention(None, Some(0), Offset(1), NOW).unwrap().run().unwrap();
        let path = file(DIR, base_offset, "log");
        size_bytes.map_or_else(|| disk.remove(&path), |size| disk.resize(&path, size)).unwrap();

        let mut log = reopen(&disk).unwrap();
        assert_eq!(read_one(&log, 2).unwrap(), batches[2]);
        let appended = fill(&mut log, 1, 4);
        assert_eq!(repair_alone(&mut log), [(base_offset, base_offset + 1)]);
        assert_eq!(read_one(&log, 4).unwrap(), appended[0]);
    }
}

#[test]
fn segments_that_cannot_rebuild_the_checkpoint_stop_the_open_and_nothing_is_modified() {
    let (disk, mut log) = memory_log(ONE_BATCH_PER_SEGMENT);
    fill(&mut log, 4, 4);
    log.plan_retention(None, Some(0), Offset(1), NOW).unwrap().run().unwrap();
    disk.write(&file(DIR, 3, "log"), 72, b"a torn tail").unwrap();
    disk.remove(CHECKPOINT.as_ref()).unwrap();
    disk.remove(&file(DIR, 2, "log")).unwrap();

    let before = contents(&*disk, DIR);
    assert_corrupt(reopen(&disk), "checkpoint");
    assert_eq!(contents(&*disk, DIR), before);
}

#[test]
fn a_torn_segment_before_a_roll_does_not_prevent_rebuilding_the_checkpoint() {
    for (has_producer, is_roll_checkpointed, keeps_last_batch, opens) in [
        (true, false, true, true),
        (false, false, false, true),
        (true, true, true, false),
        (false, false, true, false),
    ] {
        let (disk, mut log) = memory_log(150);
        for sequence in 0..3 {
            let mut batch = records(&[5], 4);
            if has_producer {
                batch.producer(7, 0, sequence);
            }
            log.append(checked(&batch), LeaderEpoch(1), NOW).unwrap();
            if sequence == 0 || is_roll_checkpointed {
                flush(&mut log, FlushDepth::Checkpoint).unwrap();
            }
        }
        disk.resize(&file(DIR, 0, "log"), 72).unwrap();
        disk.resize(&file(DIR, 2, "log"), if keeps_last_batch { 72 } else { 0 }).unwrap();
        disk.flip_bit(CHECKPOINT.as_ref(), 100).unwrap();

        if !opens {
            assert_corrupt(reopen(&disk), "checkpoint");
            continue;
        }
        let mut log = reopen(&disk).unwrap();
        assert_eq!((log.end_offset(), log.has_salvage()), (Offset(1), true));
        fill(&mut log, 1, 4);
        assert_eq!(reopen(&disk).unwrap().end_offset(), Offset(2));
    }
}

#[test]
fn a_wrong_offset_or_epoch_is_noticed_although_the_previous_batch_is_corrupt_too() {
    let path = file(DIR, 0, "log");
    for count in [3, 4] {
        let mut peer = memory_log(ONE_SEGMENT).1;
        let written = fill(&mut peer, count, 4).concat();
        let offset_and_epoch_bits = (0..64).chain(96..128);
        for (first, second) in [7, 9, 15, 26, 46]
            .into_iter()
            .flat_map(|byte| offset_and_epoch_bits.clone().map(move |bit| (8 * byte + 5, bit)))
        {
            let (disk, mut log) = memory_log(ONE_SEGMENT);
            fill(&mut log, count, 4);
            disk.flip_bit(&path, 8 * 72 + first).unwrap();
            disk.flip_bit(&path, 8 * 144 + second).unwrap();
            let mut log = reopen(&disk).unwrap();
            let case = format!("{count} batches, bits {first} and {second}");
            assert!(log.end_offset() <= peer.end_offset(), "{case}");
            assert_eq!(log.epoch_ends().count(), 1, "{case}");
            assert_eq!(repair(&mut log, &[&peer]), [], "{case}");
            assert!(written.starts_with(&read_all(&log).unwrap()), "{case}");
        }
    }
}

#[test]
fn a_newer_format_stops_the_open_and_nothing_is_modified() {
    for (name, hex) in [
        ("checkpoint", "4d524350 0002"),
        ("checkpoint", "4d524350 0001 7000 00000001 00"),
        ("00000000000000000001.producers", "4d525053 0002"),
        ("00000000000000000001.producers", "4d525053 0001 0004 00000000 7000 00000000"),
    ] {
        let (disk, mut log) = memory_log(ONE_BATCH_PER_SEGMENT);
        fill(&mut log, 2, 4);
        disk.write(&file(DIR, 1, "log"), 72, b"a torn tail").unwrap();
        let path = Path::new(DIR).join(name);
        disk.create(&path).and_then(|()| disk.write(&path, 0, &with_checksum(hex))).unwrap();

        let before = contents(&*disk, DIR);
        assert!(matches!(reopen(&disk), Err(LogError::NewerFormat { .. })), "{hex}");
        assert_eq!(contents(&*disk, DIR), before);
    }
}

#[test]
fn a_checkpoint_that_contradicts_itself_is_rebuilt() {
    let (disk, mut log) = memory_log(ONE_BATCH_PER_SEGMENT);
    let batches = fill(&mut log, 2, 4).concat();
    flush(&mut log, FlushDepth::Checkpoint).unwrap();
    let (_, intact) = contents(&*disk, DIR).pop().unwrap();
    // These positions hold the log's start and end offsets, and then the first segment's size, end
    // offset and number of index entries.
    for (at, value) in [(12, -1), (12, 1), (20, 3), (42, 0), (50, 0), (50, 2), (66, -1_i64)] {
        let mut bytes = intact.clone();
        bytes[at..at + 8].copy_from_slice(&value.to_be_bytes());
        let (covered, crc) = bytes.split_last_chunk_mut().unwrap();
        *crc = crc_fast::crc32_iscsi(covered).to_be_bytes();
        disk.write(CHECKPOINT.as_ref(), 0, &bytes).unwrap();
        let log = reopen(&disk).unwrap();
        assert!(log.wants_checkpoint());
        assert_eq!(read_all(&log).unwrap(), batches);
    }
}

#[test]
fn a_checkpoint_whose_log_start_offset_is_beyond_its_end_is_rebuilt() {
    let (disk, mut log) = memory_log(ONE_SEGMENT);
    fill(&mut log, 3, 4);
    log.advance_log_start_offset(Offset(2));
    flush(&mut log, FlushDepth::Checkpoint).unwrap();
    let (_, mut bytes) = contents(&*disk, DIR).pop().unwrap();
    let section = [0, 5, 0, 0, 0, 8, 0, 0, 0, 0, 0, 0, 0, 2];
    let position = bytes.windows(section.len()).position(|window| window == section).unwrap();
    bytes[position + section.len() - 1] = 9;
    let (covered, crc) = bytes.split_last_chunk_mut().unwrap();
    *crc = crc_fast::crc32_iscsi(covered).to_be_bytes();
    disk.write(CHECKPOINT.as_ref(), 0, &bytes).unwrap();

    let log = reopen(&disk).unwrap();
    assert_eq!((log.log_start_offset(), log.end_offset()), (Offset(2), Offset(3)));
}

#[test]
fn a_truncation_ignores_an_index_entry_from_before_the_segment() {
    let (disk, mut log) = memory_log(ONE_SEGMENT);
    let first = fill(&mut log, 1, 32_768).remove(0);
    let after_gap = records(&[5], 1).build_at(Offset(5), LeaderEpoch(1));
    log.append_replicated(&after_gap, NOW).unwrap();
    flush(&mut log, FlushDepth::Checkpoint).unwrap();
    let entry =
        with_checksum(&format!("{:032} {:016x} {:016x} {:016x}", 0, first.len(), -5_i64, 0));
    disk.write(&file(DIR, 0, "index"), 0, &entry[16..]).unwrap();

    log.truncate(Offset(1)).unwrap();
    assert_eq!((log.end_offset(), read_all(&log).unwrap()), (Offset(1), first.to_vec()));
}

#[test]
fn an_index_entry_that_points_past_the_records_fails_the_read() {
    let (disk, mut log) = memory_log(ONE_SEGMENT);
    fill(&mut log, 1, 32_768);
    fill(&mut log, 1, 4);
    flush(&mut log, FlushDepth::Checkpoint).unwrap();
    let entry =
        with_checksum(&format!("{:032} {:016x} {:016x} {:016x}", 0, log.size_bytes(), 1, 0));
    disk.write(&file(DIR, 0, "index"), 0, &entry[16..]).unwrap();
    assert_corrupt(read_one(&log, 1), FIRST_SEGMENT);
}

#[test]
fn a_file_that_is_named_after_a_negative_offset_is_ignored() {
    let (disk, mut log) = memory_log(ONE_SEGMENT);
    fill(&mut log, 2, 4);
    disk.create(&file(DIR, -9, "restart")).unwrap();
    assert_eq!(reopen(&disk).unwrap().end_offset(), Offset(2));
}

/// Stored formats must stay readable for ever, so these bytes may change only with a new version.
#[test]
fn the_formats_are_as_documented() {
    let (disk, mut log) = memory_log(ONE_BATCH_PER_SEGMENT);
    let batch = checked(records(&[5], 32_768).producer(7, 1, 3));
    log.append(batch, LeaderEpoch(2), NOW).unwrap();
    log.append(checked(&records(&[6], 0)), LeaderEpoch(2), NOW).unwrap();
    flush(&mut log, FlushDepth::Checkpoint).unwrap();

    let boundary = "0000000000008048 0000000000000001 0000000000000005";
    let producers = "0004 0000003b  0000000000000007 0001 0000000000000001 00000000000f4240 01
        00000003 00000003 0000000000000000 0000000000000001 0000000000000005";
    let checkpoint = format!(
        "4d524350 0001
        0001 00000010  0000000000000000 0000000000000002
        0002 00000072
        0000000000000000 {boundary} 0000000000000001 00000000000f4240 00000000000f4240 00
        0000000000000001 0000000000000044 0000000000000002 0000000000000006
                                0000000000000000 00000000000f4240 00000000000f4240 02
        0003 0000000c  00000002 0000000000000000
        {producers}"
    );
    let mut files = contents(&*disk, DIR);
    let masked_batch = &files.iter().find(|(name, _)| name == FIRST_SEGMENT).unwrap().1;
    let mask = crc_fast::crc32_iscsi(&[0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 2]);
    assert_eq!(
        masked_batch[17..21],
        (crc_fast::crc32_iscsi(&masked_batch[21..]) ^ mask).to_be_bytes()
    );
    files.retain(|(name, _)| !name.ends_with(".log"));
    let expected = [
        (
            "00000000000000000000.index",
            with_checksum(&format!("{:032}{boundary}", 0))[16..].to_vec(),
        ),
        ("00000000000000000001.producers", with_checksum(&format!("4d525053 0001 {producers}"))),
        ("checkpoint", with_checksum(&checkpoint)),
    ];
    assert_eq!(files, expected.map(|(name, bytes)| (name.to_owned(), bytes)));

    let later = with_checksum("4d524350 0002");
    disk.resize(CHECKPOINT.as_ref(), 0).unwrap();
    disk.write(CHECKPOINT.as_ref(), 0, &later).unwrap();
    assert!(reopen(&disk).unwrap_err().to_string().contains("format version 2"));
}

fn with_checksum(hex: &str) -> Vec<u8> {
    let digits: String = hex.split_whitespace().collect();
    let byte = |at| u8::from_str_radix(&digits[at..at + 2], 16).unwrap();
    let mut bytes: Vec<u8> = (0..digits.len()).step_by(2).map(byte).collect();
    bytes.extend(crc_fast::crc32_iscsi(&bytes).to_be_bytes());
    bytes
}
