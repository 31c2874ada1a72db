//! Which objects the catalog keeps, and how it is stored.

use std::time::Duration;

use millrace_backup::envelope::FormatError;
use millrace_backup::proto::{BackupObject, Cut, CutReport, PartitionProgress, RemoteProgress};
use millrace_backup::{Catalog, CompletedRound, TailLimits, keys};
use millrace_ids::{PartitionId, Timestamp};
use millrace_metadata::object_storage::BackupObjectId;

use crate::fixture::*;

/// Records a round with one object, in which each partition has this tail.
pub(crate) fn back_up(catalog: &mut Catalog, round: u64, tails: &[(PartitionId, i64, i64)]) {
    let id = BackupObjectId { round, suffix: 9 };
    let cuts = tails.iter().map(|&(partition, tail_offset, end_offset)| CutReport {
        partition: Some(partition.into()),
        cut: Some(Cut { tail_offset, end_offset, last_epoch: 0 }),
        ..CutReport::default()
    });
    let objects =
        vec![BackupObject { id: Some(id), time_ms: round as i64, ..BackupObject::default() }];
    catalog.record_backup(CompletedRound {
        round,
        state: &cluster(),
        metadata: id,
        cuts: cuts.collect(),
        objects,
    });
}

fn rounds(catalog: &Catalog) -> Vec<u64> {
    catalog.objects().iter().map(|object| object.id.unwrap().round).collect()
}

#[test]
fn the_objects_of_a_tail_that_never_empties_are_all_kept_and_stay_few() {
    let mut catalog = Catalog::default();
    for round in 1..100 {
        // Each round adds ten records, and the tail is those of the last three rounds.
        back_up(&mut catalog, round as u64, &[(DATA, (round - 3).max(0) * 10, round * 10)]);
        let kept = rounds(&catalog);
        assert!(kept[0] as i64 <= (round - 2).max(1) && kept.len() <= 6, "{round}: {kept:?}");
    }
    back_up(&mut catalog, 100, &[(DATA, 990, 990)]);
    assert!(rounds(&catalog).is_empty());
}

#[test]
fn only_a_partition_that_keeps_old_objects_must_upload_its_tail() {
    let mut catalog = Catalog::default();
    back_up(&mut catalog, 1, &[(DATA, 0, 1)]);
    back_up(&mut catalog, 2, &[(TRANSACTIONS, 0, 1)]);
    let must_upload = |max_age_ms, max_objects| {
        let limits = TailLimits { max_age: Duration::from_millis(max_age_ms), max_objects };
        let overdue = catalog.overdue_round(limits, Timestamp(10));
        [DATA, TRANSACTIONS].map(|id| catalog.directive(id, overdue).must_upload)
    };
    assert_eq!(
        [must_upload(9, 2), must_upload(8, 2), must_upload(9, 1)],
        [[false, false], [true, false], [true, false]]
    );
}

#[test]
fn progress_without_a_backup_changes_nothing_that_a_restore_uses() {
    let mut catalog = Catalog::default();
    back_up(&mut catalog, 1, &[(DATA, 0, 5)]);
    let before = catalog.backed_up_records(DATA);
    let remote = Some(RemoteProgress { end_offset: 9, ..RemoteProgress::default() });
    catalog.record_progress(PartitionProgress {
        partition: Some(DATA.into()),
        leader_epoch: 0,
        log_start_offset: 7,
        remote,
    });
    assert_eq!(catalog.backed_up_records(DATA), before);
    assert_eq!(catalog.latest_records(DATA).unwrap().end_offset, 9);
}

#[test]
fn any_damage_to_a_stored_catalog_is_noticed() {
    let mut catalog = Catalog::default();
    back_up(&mut catalog, 1, &[(DATA, 0, 5)]);
    let stored = catalog.encode();
    assert_eq!(Catalog::decode(&stored), Ok(catalog));
    for position in 0..stored.len() {
        let mut flipped = stored.to_vec();
        flipped[position] ^= 1;
        assert_eq!(
            [Catalog::decode(&flipped), Catalog::decode(&stored[..position])],
            [const { Err(FormatError::Corrupt) }; 2]
        );
    }
}

#[test]
fn only_its_own_keys_count_as_backups() {
    let key = keys::catalog(2, BackupObjectId { round: 3, suffix: 0xab });
    assert_eq!(
        (&*key, keys::generation_and_round(&key)),
        ("backups/2-0000000003-00000000000000ab.catalog", Some((2, 3)))
    );
    for foreign in ["backups/notes.txt", "backups/2-3-ab.catalog", &format!("{key}.bak")] {
        assert_eq!(keys::generation_and_round(foreign), None);
    }
}
