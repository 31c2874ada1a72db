#![allow(clippy::unwrap_used, reason = "helpers of tests")]

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use millrace_disk::FileDisk;
use millrace_ids::{Incarnation, Term};
use millrace_journal::*;
use millrace_metadata::{Change, ClusterSpec, ClusterState, Delta};
use tempfile::tempdir;

fn open(directory: &Path) -> Result<(Journal, ClusterState), Error> {
    Journal::open(Arc::new(FileDisk::new(4)), directory)
}

fn step(state: &ClusterState, holder: u64, padding_bytes: usize) -> (Delta, ClusterState) {
    let config = [("padding".to_owned(), "x".repeat(padding_bytes))].into();
    let change = Change::SetSpec(ClusterSpec { config, ..ClusterSpec::default() });
    let delta = Delta::new(state.position(), Term(1), Incarnation(holder), vec![change]);
    let after = state.apply(&delta).unwrap();
    (delta, after)
}

/// Opens the journal and appends `count` deltas, one at a time.
fn grow(directory: &Path, count: usize, padding_bytes: usize) -> ClusterState {
    let (mut journal, mut state) = open(directory).unwrap();
    for _ in 0..count {
        let (delta, after) = step(&state, 1, padding_bytes);
        journal.append(&[delta], &after).unwrap();
        state = after;
    }
    state
}

fn stored(directory: &Path) -> ClusterState {
    open(directory).unwrap().1
}

fn log(directory: &Path) -> PathBuf {
    let paths = fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path());
    let logs: Vec<_> = paths.filter(|path| path.to_str().unwrap().contains("deltas-")).collect();
    assert_eq!(logs.len(), 1, "{logs:?}");
    logs[0].clone()
}

#[test]
fn what_was_appended_is_there_after_a_restart() {
    let root = tempdir().unwrap();
    let directory = root.path().join("not/yet/there");
    assert_eq!(stored(&directory), ClusterState::default());
    for _ in 0..3 {
        assert_eq!(grow(&directory, 2, 10), stored(&directory));
    }
    assert_eq!(stored(&directory).position().sequence.0, 6);
}

#[test]
fn a_long_delta_log_is_replaced_by_a_snapshot() {
    let directory = tempdir().unwrap();
    let state = grow(directory.path(), 40, 10_000);
    assert!(fs::metadata(log(directory.path())).unwrap().len() <= 64 << 10);
    assert_eq!(stored(directory.path()), state);
}

#[test]
fn an_append_torn_anywhere_is_dropped_whole() {
    let directory = tempdir().unwrap();
    let directory = directory.path();
    let before = grow(directory, 3, 1);
    let intact = fs::read(log(directory)).unwrap().len();
    let (first, between) = step(&before, 1, 1);
    let (second, after) = step(&between, 1, 1);
    open(directory).unwrap().0.append(&[first, second], &after).unwrap();
    let whole = fs::read(log(directory)).unwrap();
    assert_eq!(stored(directory), after);

    for length in intact..whole.len() {
        // A file system may have extended the file without its contents, or written them in any order.
        let (mut end_unwritten, mut start_unwritten) = (whole.clone(), whole.clone());
        end_unwritten[length..].fill(0);
        start_unwritten[intact..=length].fill(0);
        for torn in [&whole[..length], &end_unwritten, &start_unwritten] {
            fs::write(log(directory), torn).unwrap();
            assert_eq!(
                &stored(directory),
                if torn == whole { &after } else { &before },
                "{length}"
            );
        }
    }
    assert_eq!(grow(directory, 1, 1), stored(directory));
}

#[test]
fn corruption_before_the_last_append_is_an_error_and_changes_nothing() {
    let directory = tempdir().unwrap();
    let directory = directory.path();
    grow(directory, 3, 1);
    let before_last = fs::read(log(directory)).unwrap().len();
    grow(directory, 1, 1);
    let snapshot = directory.join("snapshot");
    let snapshot_bytes = fs::read(&snapshot).unwrap().len();
    for (path, length) in [(log(directory), before_last), (snapshot, snapshot_bytes)] {
        let whole = fs::read(&path).unwrap();
        for position in 0..length {
            let mut corrupt = whole.clone();
            corrupt[position] ^= 0x40;
            fs::write(&path, &corrupt).unwrap();
            assert!(matches!(open(directory), Err(Error::Corrupt { .. })), "{path:?} {position}");
            assert_eq!(fs::read(&path).unwrap(), corrupt);
        }
        fs::write(&path, whole).unwrap();
    }
}

#[test]
fn a_missing_file_is_not_an_empty_state() {
    for name in ["snapshot", "deltas-0"] {
        let directory = tempdir().unwrap();
        grow(directory.path(), 3, 1);
        fs::remove_file(directory.path().join(name)).unwrap();
        assert!(open(directory.path()).is_err(), "{name}");
    }
}

#[test]
fn a_crash_during_replace_leaves_one_history_or_the_other() {
    let directory = tempdir().unwrap();
    let directory = directory.path();
    fs::write(directory.join("deltas-0"), "").unwrap();
    assert_eq!(stored(directory), ClusterState::default());
    let old = grow(directory, 4, 1);
    let old_log = fs::read(log(directory)).unwrap();
    let (_, new) = step(&ClusterState::default(), 2, 5);

    // This is a crash before the snapshot's rename.
    fs::write(directory.join("deltas-1"), "").unwrap();
    fs::write(directory.join("snapshot.tmp"), "half").unwrap();
    assert_eq!(stored(directory), old);

    // This is a crash after the rename, but before the old log is removed.
    open(directory).unwrap().0.replace(&new).unwrap();
    fs::write(directory.join("deltas-0"), old_log).unwrap();
    assert_eq!(stored(directory), new);
    assert_eq!(grow(directory, 1, 1), stored(directory));
}

#[test]
fn deltas_that_are_out_of_order_are_rejected_and_change_nothing() {
    let directory = tempdir().unwrap();
    let state = grow(directory.path(), 2, 1);
    let (mut journal, _) = open(directory.path()).unwrap();
    let (first, between) = step(&state, 1, 1);
    let (second, after) = step(&between, 1, 1);
    let both = [first, second];
    for wrong in [&both[1..], &both[..1], &[]] {
        assert!(matches!(journal.append(wrong, &after), Err(Error::OutOfOrder(_))));
    }
    journal.append(&both, &after).unwrap();
    assert_eq!(stored(directory.path()), after);
}

#[test]
fn after_a_failed_write_every_write_is_rejected() {
    let directory = tempdir().unwrap();
    let state = grow(directory.path(), 2, 1);
    let (mut journal, _) = open(directory.path()).unwrap();
    let (delta, after) = step(&state, 1, 1);
    let obstacle = directory.path().join("snapshot.tmp");
    fs::create_dir(&obstacle).unwrap();
    assert!(matches!(journal.replace(&after), Err(Error::Io { .. })));
    fs::remove_dir(&obstacle).unwrap();
    assert!(matches!(journal.replace(&after), Err(Error::Failed(_))));
    assert!(matches!(journal.append(&[delta], &after), Err(Error::Failed(_))));
    assert_eq!(stored(directory.path()), state);
}

#[test]
fn a_directory_can_be_locked_only_once() {
    let root = tempdir().unwrap();
    let path = root.path().join("a/b");
    let held = LockedDirectory::acquire(&path).unwrap();
    assert_eq!(held.path(), path);
    assert_eq!(
        LockedDirectory::acquire(&path).unwrap_err().to_string(),
        format!("the data directory {path:?} is locked: another process is using it")
    );
    drop(held);
    LockedDirectory::acquire(&path).unwrap();
}

#[test]
fn a_checksummed_file_detects_truncation_and_another_version() {
    let directory = tempdir().unwrap();
    let path = directory.path().join("marker");
    assert_eq!(read_checksummed(&FileDisk::new(1), &path, 1).unwrap(), None);
    write_checksummed(&FileDisk::new(1), &path, 1, b"a longer one").unwrap();
    write_checksummed(&FileDisk::new(1), &path, 1, b"hi").unwrap();
    assert_eq!(read_checksummed(&FileDisk::new(1), &path, 1).unwrap().unwrap(), b"hi");
    assert!(matches!(
        read_checksummed(&FileDisk::new(1), &path, 2),
        Err(Error::Version { found: 1, supported: 2, .. })
    ));

    let whole = fs::read(&path).unwrap();
    assert_eq!(whole, b"MLRC\0\0\0\x01hi\xa8\x4c\xdf\x78");
    for length in 0..whole.len() {
        write_atomically(&FileDisk::new(1), &path, &whole[..length]).unwrap();
        assert!(
            matches!(read_checksummed(&FileDisk::new(1), &path, 1), Err(Error::Corrupt { .. })),
            "{length}"
        );
    }
    remove_durably(&FileDisk::new(1), &path).unwrap();
    remove_durably(&FileDisk::new(1), &path).unwrap();
    assert_eq!(fs::read_dir(directory.path()).unwrap().count(), 0);
}
