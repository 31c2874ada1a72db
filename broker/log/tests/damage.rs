//! Bits that rot, and files that go missing.

mod repair;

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

/// Batches that follow the one before, that begin an epoch, and that come after a gap.
fn fill_with_turns(log: &mut Log) -> Vec<u8> {
    let places = [(0, 0), (1, 0), (2, 2), (3, 2), (8, 2), (9, 2), (20, 3)];
    let batches =
        places.map(|(base, epoch)| records(&[5], 1).build_at(Offset(base), LeaderEpoch(epoch)));
    log.append_replicated(&batches.concat(), NOW).unwrap();
    batches.concat()
}

#[test]
fn no_flipped_bit_passes_for_a_gap_or_a_new_epoch() {
    let path = file(DIR, 0, "log");
    let size_bytes = fill_with_turns(&mut memory_log(ONE_SEGMENT).1).len() as u64;
    for bit in 0..8 * size_bytes {
        let (disk, mut log) = memory_log(ONE_SEGMENT);
        let written = fill_with_turns(&mut log);
        assert_eq!(read_all(&log).unwrap(), written);
        disk.flip_bit(&path, bit).unwrap();
        assert_corrupt(read_all(&log), FIRST_SEGMENT);
        drop(log);
        let (mut log, mut peer) = (reopen(&disk).unwrap(), memory_log(ONE_SEGMENT).1);
        fill_with_turns(&mut peer);
        if log.needs_repair() {
            assert_eq!(Vec::from_iter(log.epoch_ends()), Vec::from_iter(peer.epoch_ends()));
            assert_eq!(repair(&mut log, &[&peer]), [], "bit {bit}");
            assert_eq!(read_all(&log).unwrap(), written, "bit {bit}");
        } else {
            // Only the last batch, or one that now ends in zeros, may pass for a torn write.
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
    sync(&mut log, FlushDepth::Checkpoint).unwrap();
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
    for (base, size_bytes) in [(1, None), (1, Some(10)), (3, None), (3, Some(10))] {
        let (disk, mut log) = memory_log(SEGMENT_A_BATCH);
        let batches = fill(&mut log, 4, 4);
        log.plan_retention(None, Some(0), Offset(1), NOW).unwrap().run().unwrap();
        let path = file(DIR, base, "log");
        size_bytes.map_or_else(|| disk.remove(&path), |size| disk.resize(&path, size)).unwrap();

        let mut log = reopen(&disk).unwrap();
        assert_eq!(read_one(&log, 2).unwrap(), batches[2]);
        let appended = fill(&mut log, 1, 4);
        assert_eq!(repair_alone(&mut log), [(base, base + 1)]);
        assert_eq!(read_one(&log, 4).unwrap(), appended[0]);
    }
}

#[test]
fn segments_that_cannot_rebuild_the_checkpoint_stop_the_open_and_nothing_is_modified() {
    let (disk, mut log) = memory_log(SEGMENT_A_BATCH);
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
fn a_newer_format_stops_the_open_and_nothing_is_modified() {
    for (name, hex) in [
        ("checkpoint", "4d524350 0002"),
        ("checkpoint", "4d524350 0001 7000 00000001 00"),
        ("00000000000000000001.producers", "4d525053 0002"),
        ("00000000000000000001.producers", "4d525053 0001 0004 00000000 7000 00000000"),
    ] {
        let (disk, mut log) = memory_log(SEGMENT_A_BATCH);
        fill(&mut log, 2, 4);
        disk.write(&file(DIR, 1, "log"), 72, b"a torn tail").unwrap();
        let path = Path::new(DIR).join(name);
        disk.create(&path).and_then(|()| disk.write(&path, 0, &sealed(hex))).unwrap();

        let before = contents(&*disk, DIR);
        assert!(matches!(reopen(&disk), Err(LogError::NewerFormat { .. })), "{hex}");
        assert_eq!(contents(&*disk, DIR), before);
    }
}

#[test]
fn a_checkpoint_that_contradicts_itself_is_rebuilt() {
    let (disk, mut log) = memory_log(SEGMENT_A_BATCH);
    let batches = fill(&mut log, 2, 4).concat();
    sync(&mut log, FlushDepth::Checkpoint).unwrap();
    let (_, intact) = contents(&*disk, DIR).pop().unwrap();
    // The log's start and end; then the first segment's size, end and number of index entries.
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
fn an_index_entry_that_leads_past_the_records_is_no_empty_read() {
    let (disk, mut log) = memory_log(ONE_SEGMENT);
    fill(&mut log, 1, 32_768);
    fill(&mut log, 1, 4);
    sync(&mut log, FlushDepth::Checkpoint).unwrap();
    let entry = sealed(&format!("{:032} {:016x} {:016x} {:016x}", 0, log.size_bytes(), 1, 0));
    disk.write(&file(DIR, 0, "index"), 0, &entry[16..]).unwrap();
    assert_corrupt(read_one(&log, 1), FIRST_SEGMENT);
}

#[test]
fn a_file_named_by_a_negative_offset_is_not_the_logs() {
    let (disk, mut log) = memory_log(ONE_SEGMENT);
    fill(&mut log, 2, 4);
    disk.create(&file(DIR, -9, "restart")).unwrap();
    assert_eq!(reopen(&disk).unwrap().end_offset(), Offset(2));
}

/// Stored formats are promised for ever: these bytes change only with a new version.
#[test]
fn the_formats_are_as_documented() {
    let (disk, mut log) = memory_log(SEGMENT_A_BATCH);
    let batch = checked(records(&[5], 32_768).producer(7, 1, 3));
    log.append(batch, LeaderEpoch(2), NOW).unwrap();
    log.append(checked(&records(&[6], 0)), LeaderEpoch(2), NOW).unwrap();
    sync(&mut log, FlushDepth::Checkpoint).unwrap();

    let mark = "0000000000008048 0000000000000001 0000000000000005";
    let producers = "0004 0000003b  0000000000000007 0001 0000000000000001 00000000000f4240 01
        00000003 00000003 0000000000000000 0000000000000001 0000000000000005";
    let checkpoint = format!(
        "4d524350 0001
        0001 00000010  0000000000000000 0000000000000002
        0002 00000072
        0000000000000000 {mark} 0000000000000001 00000000000f4240 00000000000f4240 00
        0000000000000001 0000000000000044 0000000000000002 0000000000000006
                                0000000000000000 00000000000f4240 00000000000f4240 02
        0003 0000000c  00000002 0000000000000000
        {producers}"
    );
    let mut files = contents(&*disk, DIR);
    let turn = &files.iter().find(|(name, _)| name == FIRST_SEGMENT).unwrap().1;
    let mask = crc_fast::crc32_iscsi(&[0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 2]);
    assert_eq!(turn[17..21], (crc_fast::crc32_iscsi(&turn[21..]) ^ mask).to_be_bytes());
    files.retain(|(name, _)| !name.ends_with(".log"));
    let expected = [
        ("00000000000000000000.index", sealed(&format!("{:032}{mark}", 0))[16..].to_vec()),
        ("00000000000000000001.producers", sealed(&format!("4d525053 0001 {producers}"))),
        ("checkpoint", sealed(&checkpoint)),
    ];
    assert_eq!(files, expected.map(|(name, bytes)| (name.to_owned(), bytes)));

    let later = sealed("4d524350 0002");
    disk.resize(CHECKPOINT.as_ref(), 0).unwrap();
    disk.write(CHECKPOINT.as_ref(), 0, &later).unwrap();
    assert!(reopen(&disk).unwrap_err().to_string().contains("format version 2"));
}

fn sealed(hex: &str) -> Vec<u8> {
    let digits: String = hex.split_whitespace().collect();
    let byte = |at| u8::from_str_radix(&digits[at..at + 2], 16).unwrap();
    let mut bytes: Vec<u8> = (0..digits.len()).step_by(2).map(byte).collect();
    bytes.extend(crc_fast::crc32_iscsi(&bytes).to_be_bytes());
    bytes
}
