//! The log on the real file system.

use std::path::Path;
use std::sync::Arc;
use std::{fs, thread};

use millrace_disk::{Disk, FileDisk};
use millrace_ids::{Offset, Timestamp};
use millrace_log::{FlushDepth, Log, LogError, TimestampQuery};
use parking_lot::Mutex;
use tempfile::tempdir;

use crate::fixture::*;

fn open(dir: &Path) -> Log {
    Log::open(Arc::new(FileDisk::new(8)), dir.into(), config(ONE_SEGMENT)).unwrap()
}

#[test]
fn a_torn_write_is_truncated_and_appends_continue() {
    // Each case gives the number of bytes that remain of the last batch, and of zeros after them.
    for (kept_bytes, zeros) in [(1, 0), (60, 0), (61, 0), (77, 0), (0, 4096), (70, 8)] {
        let dir = tempdir().unwrap();
        let mut log = open(dir.path());
        let mut batches = fill(&mut log, 2, 10);
        flush(&mut log, FlushDepth::Checkpoint).unwrap();
        batches.extend(fill(&mut log, 1, 10));
        let torn = fill(&mut log, 1, 10).remove(0);
        let (path, whole) = (file(&dir, 0, "log"), batches.concat());
        fs::write(&path, [&whole, &torn[..kept_bytes], &vec![0; zeros]].concat()).unwrap();

        let mut log = open(dir.path());
        assert_eq!((log.flushed_offset(), log.end_offset()), (Offset(2), Offset(3)));
        assert_eq!(fs::read(&path).unwrap(), whole);
        batches.extend(fill(&mut log, 1, 20));
        assert_eq!(read_all(&open(dir.path())).unwrap(), batches.concat());
    }
}

#[test]
fn a_corrupt_index_gives_correct_results_and_is_rebuilt() {
    let corruptions: [fn(&Path, &[u8]); 5] = [
        |path, _| fs::remove_file(path).unwrap(),
        |path, bytes| fs::write(path, &bytes[..40]).unwrap(),
        |path, bytes| fs::write(path, vec![0; bytes.len()]).unwrap(),
        |path, bytes| fs::write(path, [&bytes[28..], &bytes[..28]].concat()).unwrap(),
        |path, bytes| fs::write(path, [&bytes[..63], &[0xff], &bytes[64..]].concat()).unwrap(),
    ];
    for corrupt in corruptions {
        let dir = tempdir().unwrap();
        let mut log = open(dir.path());
        let batches = fill(&mut log, 30, 8_000);
        flush(&mut log, FlushDepth::Checkpoint).unwrap();
        let path = file(&dir, 0, "index");
        let index = fs::read(&path).unwrap();
        corrupt(&path, &index);

        let mut log = open(dir.path());
        for (offset, batch) in (0..).zip(&batches) {
            assert_eq!(read_one(&log, offset).unwrap(), batch);
            let found =
                log.plan_search(TimestampQuery::AtOrAfter(Timestamp(offset)), END).run().unwrap();
            assert_eq!(found.unwrap().offset, Offset(offset));
        }
        assert!(log.wants_checkpoint());
        flush(&mut log, FlushDepth::Checkpoint).unwrap();
        assert!(!log.wants_checkpoint());
        assert_eq!(fs::read(&path).unwrap(), index);

        corrupt(&path, &index);
        let mut log = open(dir.path());
        log.truncate(Offset(20)).unwrap();
        fill(&mut log, 10, 8_000);
        for (offset, batch) in (0..).zip(&batches) {
            assert_eq!(read_one(&log, offset).unwrap(), batch);
        }
        flush(&mut log, FlushDepth::Checkpoint).unwrap();
        assert_eq!(fs::read(&path).unwrap(), index);
    }
}

#[test]
fn many_logs_share_few_descriptors() {
    let dir = tempdir().unwrap();
    let disk = Arc::new(FileDisk::new(8));
    let new = |n: u32| Log::empty(disk.clone(), dir.path().join(n.to_string()), config(200));
    let mut logs: Vec<_> = (0..200).map(|n| (new(n), Vec::new())).collect();
    for _ in 0..3 {
        for (log, batches) in &mut logs {
            batches.extend(fill(log, 1, 10));
        }
    }
    for (log, batches) in &logs {
        assert_eq!(read_all(log).unwrap(), batches.concat());
    }
    assert_eq!(disk.open_files(), 8);
    if cfg!(target_os = "linux") {
        let descriptors = fs::read_dir("/proc/self/fd").unwrap();
        let targets = descriptors.filter_map(|entry| fs::read_link(entry.ok()?.path()).ok());
        let dir = dir.path().canonicalize().unwrap();
        assert_eq!(targets.filter(|target| target.starts_with(&dir)).count(), 8);
    }
}

#[test]
fn a_write_that_was_lost_while_its_file_was_closed_fails_the_flush() {
    for lost in [false, true] {
        let dir = tempdir().unwrap();
        let disk = Arc::new(FileDisk::new(1));
        let mut log = Log::empty(disk.clone(), dir.path().into(), config(ONE_SEGMENT));
        let size_bytes = fill(&mut log, 2, 10).concat().len();
        disk.create(&dir.path().join("takes the only descriptor")).unwrap();
        if lost {
            fs::write(file(&dir, 0, "log"), vec![0; size_bytes]).unwrap();
        }
        assert_eq!(flush(&mut log, FlushDepth::Records).is_err_and(|error| error.is_fatal()), lost);
        assert_eq!(log.flushed_offset(), Offset(if lost { 0 } else { 2 }));
    }
}

#[test]
fn a_recreated_directory_does_not_reuse_its_old_open_files() {
    let root = tempdir().unwrap();
    let (disk, dir) = (Arc::new(FileDisk::new(8)), root.path().join("log"));
    for value_bytes in [100, 10] {
        let mut log = Log::empty(disk.clone(), dir.clone(), config(ONE_SEGMENT));
        let (batch, stored) = (fill(&mut log, 1, value_bytes).concat(), file(&dir, 0, "log"));
        assert_eq!(fs::read(stored).unwrap()[21..], batch[21..]);
        Log::destroy(&*disk, &dir).unwrap();
        assert_eq!(disk.open_files(), 0);
    }
}

#[test]
fn other_files_in_the_directory_are_ignored() {
    let dir = tempdir().unwrap();
    let names = ["0.log", "00000000000000000009.notes", "assignment"];
    names.iter().for_each(|name| fs::write(dir.path().join(name), "mine").unwrap());
    let mut log = open(dir.path());
    fill(&mut log, 2, 10);
    log.truncate(Offset(1)).unwrap();
    log.truncate_fully_and_start_at(Offset(9)).unwrap();
    assert_eq!(open(dir.path()).first_stored_offset(), Offset(9));
    names.iter().for_each(|name| assert_eq!(fs::read(dir.path().join(name)).unwrap(), b"mine"));
}

#[test]
fn readers_racing_with_changes_see_the_right_batch_or_none() {
    let dir = tempdir().unwrap();
    let disk = Arc::new(FileDisk::new(3));
    let log = Mutex::new(Log::empty(disk, dir.path().into(), config(50_000)));
    let expected = fill(&mut memory_log(ONE_SEGMENT).1, 100, 10_000);
    thread::scope(|scope| {
        let writer = scope.spawn(|| {
            for _ in 0..20 {
                fill(&mut log.lock(), 7, 10_000);
                let to = log.lock().end_offset() + -3;
                log.lock().truncate(to).unwrap();
                let job = log.lock().plan_retention(None, Some(80_000), END, NOW);
                job.into_iter().for_each(|job| job.run().unwrap());
            }
        });
        while !writer.is_finished() {
            let plan = |log: &Log, from| (from, log.plan_read(Offset(from), END, 0, true));
            let jobs: Vec<_> = {
                let log = log.lock();
                (log.first_stored_offset().0..log.end_offset().0)
                    .map(|from| plan(&log, from))
                    .collect()
            };
            for (from, job) in jobs {
                match job.run() {
                    Ok(outcome) => assert!(outcome.bytes == expected[from as usize]),
                    Err(error) => assert!(matches!(error, LogError::Stale), "{error}"),
                }
            }
        }
    });
    assert_eq!(open(dir.path()).end_offset(), Offset(80));
}
