//! Helpers that build batches and logs for the tests.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use millrace_disk::{Disk, MemoryDisk};
use millrace_ids::{LeaderEpoch, Offset, Timestamp};
use millrace_kafka_wire::batch::{BatchBuilder, BatchLimits, CheckedBatch};
use millrace_log::{FlushDepth, Log, LogConfig, LogError};

pub(crate) const NOW: Timestamp = Timestamp(1_000_000);
pub(crate) const END: Offset = Offset(i64::MAX);
pub(crate) const DIR: &str = "/topic/log";
pub(crate) const CHECKPOINT: &str = "/topic/log/checkpoint";
pub(crate) const ONE_SEGMENT: u64 = 1 << 30;
pub(crate) const ONE_BATCH_PER_SEGMENT: u64 = 1;

pub(crate) fn config(segment_bytes: u64) -> LogConfig {
    LogConfig { segment_bytes, segment_age: Duration::MAX }
}

pub(crate) fn memory_log(segment_bytes: u64) -> (Arc<MemoryDisk>, Log) {
    let disk = Arc::new(MemoryDisk::new());
    (disk.clone(), Log::empty(disk, DIR.into(), config(segment_bytes)))
}

pub(crate) fn reopen(disk: &Arc<MemoryDisk>) -> Result<Log, LogError> {
    Log::open(disk.clone(), DIR.into(), config(ONE_SEGMENT))
}

pub(crate) fn file(dir: impl AsRef<Path>, base_offset: i64, extension: &str) -> PathBuf {
    dir.as_ref().join(format!("{base_offset:020}.{extension}"))
}

/// Returns the name and the contents of each file in a directory.
pub(crate) fn contents(disk: &dyn Disk, dir: impl AsRef<Path>) -> Vec<(String, Vec<u8>)> {
    let load = |name: String| {
        let path = dir.as_ref().join(&name);
        (name, disk.read(&path, 0, disk.size_bytes(&path).unwrap() as usize).unwrap())
    };
    disk.list(dir.as_ref()).unwrap().into_iter().map(load).collect()
}

/// Builds a batch with one record for each timestamp.
pub(crate) fn records(timestamps: &[i64], value_bytes: usize) -> BatchBuilder {
    let mut builder = BatchBuilder::new();
    for &timestamp in timestamps {
        let value = vec![timestamp as u8 | 1; value_bytes];
        builder.record(Timestamp(timestamp), None, Some(&value));
    }
    builder
}

pub(crate) fn checked(builder: &BatchBuilder) -> CheckedBatch {
    CheckedBatch::check(builder.build(), &BatchLimits::NONE).unwrap()
}

/// Appends batches of one record each. Each record's timestamp equals its offset.
pub(crate) fn fill(log: &mut Log, count: usize, value_bytes: usize) -> Vec<Bytes> {
    let append = |_| {
        let batch = checked(&records(&[log.end_offset().0], value_bytes));
        log.append(batch, LeaderEpoch(1), NOW).unwrap().bytes.unwrap()
    };
    (0..count).map(append).collect()
}

pub(crate) fn flush(log: &mut Log, depth: FlushDepth) -> Result<(), LogError> {
    if let Some(job) = log.plan_flush(depth) {
        log.finish_flush(job.run()?);
    }
    Ok(())
}

pub(crate) fn read_one(log: &Log, offset: i64) -> Result<Bytes, LogError> {
    Ok(log.plan_read(Offset(offset), END, 0, true).run()?.bytes)
}

pub(crate) fn read_all(log: &Log) -> Result<Vec<u8>, LogError> {
    let (mut bytes, mut from) = (Vec::new(), log.first_stored_offset());
    while from < log.end_offset() {
        let outcome = log.plan_read(from, END, usize::MAX, false).run()?;
        assert!(outcome.end_offset > from);
        bytes.extend_from_slice(&outcome.bytes);
        from = outcome.end_offset;
    }
    Ok(bytes)
}

#[track_caller]
pub(crate) fn assert_corrupt<T>(result: Result<T, LogError>, file_name: &str) {
    match result {
        Err(LogError::Corrupt { path, .. } | LogError::CorruptRange { path, .. }) => {
            assert!(path.ends_with(file_name), "{path:?}")
        }
        Err(error) => panic!("expected corruption in {file_name}, got {error:?}"),
        Ok(_) => panic!("the corruption in {file_name} went unnoticed"),
    }
}
