//! The salvaged segments of a failed log, as a source for repairs.

use std::ops::Range;
use std::sync::Arc;

use millrace_disk::*;
use millrace_ids::*;
use millrace_kafka_wire::batch::batches;
use millrace_log::*;

use super::repair::*;
use crate::fixture::*;

#[test]
fn a_failed_log_is_a_source_until_its_replacement_is_safe() {
    let [(disk, mut leader), (failed_disk, failed)] = [0; 2].map(|_| filled(6, 4));
    let whole = read_all(&failed).unwrap();
    flip_batch(&disk, 4);
    flip_batch(&failed_disk, 1);
    drop(failed);
    let memory = ProducerStateMemory::default();
    let rebuilt =
        Log::move_to_salvage(failed_disk.clone(), DIR.into(), config(ONE_SEGMENT), memory).unwrap();
    assert_eq!(rebuilt.end_offset(), Offset(0));
    let rebuilt = reopen(&failed_disk).unwrap();
    assert!(rebuilt.has_salvage());

    isolate(&mut leader);
    let salvage = |wanted| match SalvageSearch::default().find(
        failed_disk.clone(),
        DIR.into(),
        false,
        wanted,
    ) {
        Ok(RangeCopy::Intact { batches, end }) => RepairPatch::Copied { batches, end },
        other => panic!("{other:?}"),
    };
    assert_eq!(repair_with(&mut leader, salvage), []);
    assert_eq!(read_all(&leader).unwrap(), whole);

    assert!(rebuilt.plan_salvage_removal(Some(Offset(5))).run().unwrap());
    assert!(!rebuilt.plan_salvage_removal(None).run().unwrap());
    assert!(!reopen(&failed_disk).unwrap().has_salvage());
}

#[test]
fn a_second_failure_keeps_the_records_since_the_first() {
    let (disk, _) = filled(2, 4);
    let move_to_salvage = || {
        Log::move_to_salvage(
            disk.clone(),
            DIR.into(),
            config(ONE_SEGMENT),
            ProducerStateMemory::default(),
        )
    };
    let batches = fill(&mut move_to_salvage().unwrap(), 3, 4);
    move_to_salvage().unwrap();
    let wanted = RepairRange { start: Offset(2), end: Offset(3), epoch: LeaderEpoch(1) };
    let copy = SalvageSearch::default().find(disk.clone(), DIR.into(), false, wanted).unwrap();
    assert_eq!(copy, RangeCopy::Intact { batches: batches[2].clone(), end: Offset(3) });
}

fn salvaged(count: usize, value_bytes: usize) -> Arc<MemoryDisk> {
    let (disk, _) = filled(count, value_bytes);
    let memory = ProducerStateMemory::default();
    Log::move_to_salvage(disk.clone(), DIR.into(), config(ONE_SEGMENT), memory).unwrap();
    disk
}

fn find_salvaged(search: &SalvageSearch, disk: &Arc<MemoryDisk>, offsets: Range<i64>) -> RangeCopy {
    let (start, end) = (Offset(offsets.start), Offset(offsets.end));
    let wanted = RepairRange { start, end, epoch: LeaderEpoch(1) };
    search.find(disk.clone(), DIR.into(), false, wanted).unwrap()
}

#[test]
fn two_repairs_that_copy_a_salvaged_segment_in_pieces_read_it_about_once_each() {
    let disk = salvaged(320, 100_000);
    let (search, read_before) = (SalvageSearch::default(), disk.counts().read_bytes);
    let (mut positions, mut copied_bytes) = ([0, 160], 0);
    while positions != [320, 320] {
        for position in positions.iter_mut().filter(|position| **position < 320) {
            let copy = find_salvaged(&search, &disk, *position..320);
            let RangeCopy::Intact { batches: piece, end } = copy else { panic!("{copy:?}") };
            let offsets = batches(&piece).map(|batch| batch.unwrap().0.base_offset.0);
            assert_eq!(Vec::from_iter(offsets), Vec::from_iter(*position..end.0));
            (*position, copied_bytes) = (end.0, copied_bytes + piece.len() as u64);
        }
    }
    let read_bytes = disk.counts().read_bytes - read_before;
    assert!(read_bytes < 3 * copied_bytes, "{read_bytes} bytes were read to copy {copied_bytes}");
}

#[test]
fn a_search_does_not_resume_in_another_file_of_the_same_name() {
    for value_bytes in [0, 4, 40, 400] {
        let search = SalvageSearch::default();
        find_salvaged(&search, &salvaged(8, 40), 0..4);
        let other = salvaged(8, value_bytes);
        let expected = find_salvaged(&SalvageSearch::default(), &other, 4..8);
        assert!(matches!(expected, RangeCopy::Intact { end: Offset(8), .. }));
        assert_eq!(find_salvaged(&search, &other, 4..8), expected);
    }
}

#[test]
fn intact_batches_after_garbage_that_may_hide_a_marker_are_salvaged() {
    let (disk, mut log) = memory_log(400);
    append_data(&mut log, 7, 0);
    flush(&mut log, FlushDepth::Checkpoint).unwrap();
    let garbage_at = log.size_bytes();
    let batches = fill(&mut log, 8, 4);
    flush(&mut log, FlushDepth::Records).unwrap();
    disk.write(&file(DIR, 0, "log"), garbage_at, &[0xab; 100]).unwrap();

    let log = reopen(&disk).unwrap();
    assert_eq!((log.end_offset(), log.has_salvage()), (Offset(1), true));
    disk.crash(0);
    for offset in 3..9 {
        let (batches, end) = (batches[offset as usize - 1].clone(), Offset(offset + 1));
        let copy = find_salvaged(&SalvageSearch::default(), &disk, offset..offset + 1);
        assert_eq!(copy, RangeCopy::Intact { batches, end });
    }
}

#[test]
fn a_log_opens_if_the_volume_has_no_space_to_salvage_its_intact_batches() {
    let (disk, mut log) = memory_log(ONE_SEGMENT);
    append_data(&mut log, 7, 0);
    let garbage_at = log.size_bytes();
    fill(&mut log, 3, 1 << 20);
    disk.write(&file(DIR, 0, "log"), garbage_at, &[0xab; 100]).unwrap();
    disk.set_capacity(log.size_bytes() + (3 << 19));

    let mut log = reopen(&disk).unwrap();
    assert_eq!(log.end_offset(), Offset(1));
    assert!(disk.list(DIR.as_ref()).unwrap().iter().all(|name| !name.ends_with("salvage")));
    fill(&mut log, 1, 4);
}
