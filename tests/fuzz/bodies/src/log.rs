//! Fuzzes opening a log whose files are corrupt, and then using it.

use std::path::Path;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use millrace_disk::{Disk, MemoryDisk};
use millrace_ids::{LeaderEpoch, Offset, Timestamp};
use millrace_kafka_wire::batch::{
    BatchBuilder, CheckedBatch, Codec, TransactionMarker, batches, verify_crc,
};
use millrace_log::*;
use millrace_metadata::settings::CompactionSettings;

use crate::script::Script;

const DIR: &str = "/topic/log";
const NOW: Timestamp = Timestamp(1_000_000);
const END: Offset = Offset(i64::MAX);
const CONFIG: LogConfig = LogConfig { segment_bytes: 400, segment_age: Duration::MAX };
/// Files that a crash may leave behind, and files that only look like those.
const STRAY_FILES: [&str; 5] = [
    "cutting",
    "checkpoint.next",
    "00000000000000000009.restart",
    "-0000000000000000009.restart",
    "00000000000000000009.7.log",
];

/// A file's name, and its batches, index entries or sections.
type File = (String, Vec<Vec<u8>>);

static SAMPLE_FILES: LazyLock<Vec<File>> =
    LazyLock::new(|| sample_files().expect("the disk in memory does not fail"));

/// Returns whether the log opened and met no corruption.
pub fn run(input: &[u8]) -> bool {
    let mut script = Script(input);
    let choice = script.byte();
    let argument = script.byte();
    let fixes_checksums = choice & 3 != 0;
    let mut files = SAMPLE_FILES.clone();
    match choice >> 2 {
        61 => _ = files.remove(script.below(files.len())),
        62 => files.push((STRAY_FILES[script.below(STRAY_FILES.len())].into(), Vec::new())),
        _ => {}
    }
    script.edit(&mut Vec::from_iter(files.iter_mut().flat_map(|(_, parts)| parts)));

    let disk = Arc::new(MemoryDisk::new());
    disk.create_dir(DIR.as_ref()).expect("the disk in memory does not fail");
    for (name, parts) in files {
        let path = Path::new(DIR).join(&name);
        let bytes =
            if fixes_checksums { join_with_checksums(&name, parts) } else { parts.concat() };
        disk.create(&path)
            .and_then(|()| disk.write(&path, 0, &bytes))
            .expect("the disk in memory does not fail");
    }
    exercise(&disk, fixes_checksums, argument).is_ok()
}

fn exercise(disk: &Arc<MemoryDisk>, fixes_checksums: bool, argument: u8) -> Result<(), LogError> {
    let mut log = Log::open(disk.clone(), DIR.into(), CONFIG)?;
    let mut read = Ok(());
    let stored_offsets = log.first_stored_offset()..log.end_offset();
    for from in (0..24).map(Offset).filter(|offset| stored_offsets.contains(offset)) {
        match log.plan_read(from, END, 200, true).run() {
            Ok(chunk) => {
                assert!(chunk.end_offset > from, "a reader would never get past offset {from}");
                assert!(
                    fixes_checksums
                        || batches(&chunk.bytes).flatten().all(|(_, batch)| was_written(batch))
                );
            }
            Err(error) => read = Err(error),
        }
    }
    for search in
        [TimestampQuery::MaxTimestamp, TimestampQuery::AtOrAfter(Timestamp(argument.into()))]
    {
        _ = log.plan_search(search, Offset(argument.into())).run();
    }
    _ = log.aborted_between(log.log_start_offset(), log.last_stable_offset(log.end_offset()));
    assert!(log.producers().all(|producer| log.knows_producer(producer.id)));

    log.truncate(Offset((argument % 32).into()))?;
    let epoch = log.last_epoch().unwrap_or_default();
    let much_later = Timestamp(NOW.0 + i64::from(argument >> 7) * 1_000_000_000);
    _ = log.append(CheckedBatch::from_builder(record("z", 1).producer(1, 0, 1)), epoch, much_later);
    compact(&mut log)?;
    if let Some(job) = log.plan_retention(None, Some(1000), END, much_later) {
        job.run()?;
    }
    checkpoint(&mut log)?;
    let extent = |log: &Log| (log.log_start_offset(), log.end_offset(), log.size_bytes());
    let reopened = Log::open(disk.clone(), DIR.into(), CONFIG);
    assert!(fixes_checksums || reopened.is_ok(), "the log cannot open what it wrote: {reopened:?}");
    assert_eq!(extent(&reopened?), extent(&log));
    read
}

/// Returns whether `batch` is one of the sample's. The checksum is ignored, because it may be
/// masked.
fn was_written(batch: &[u8]) -> bool {
    SAMPLE_FILES
        .iter()
        .flat_map(|(_, parts)| parts)
        .any(|part| part.get(..17) == batch.get(..17) && part.get(21..) == batch.get(21..))
}

/// Returns the files of a log that has every kind of file and section, and batches after its
/// checkpoint.
fn sample_files() -> Result<Vec<File>, AppendError> {
    let disk = Arc::new(MemoryDisk::new());
    let mut log = Log::empty(disk.clone(), DIR.into(), CONFIG);
    for round in 0..3 {
        let epoch = LeaderEpoch(round);
        let abort = TransactionMarker {
            producer_id: 2,
            producer_epoch: 0,
            is_commit: false,
            coordinator_epoch: 1,
        };
        for batch in [
            CheckedBatch::from_builder(record("a", 100).producer(1, 0, round)),
            CheckedBatch::from_builder(record("b", 1).producer(2, 0, round).transactional()),
            CheckedBatch::from_builder(
                record("a", 100).record(NOW, Some(b"c"), None).codec(Codec::Lz4),
            ),
            abort.to_batch(NOW),
            CheckedBatch::from_builder(&record("d", if round == 1 { 33_000 } else { 1 })),
        ] {
            log.append(batch, epoch, NOW)?;
        }
        match round {
            0 => compact(&mut log)?,
            1 => {
                let open =
                    CheckedBatch::from_builder(record("e", 1).producer(3, 0, 0).transactional());
                log.append(open, epoch, NOW)?;
                log.advance_log_start_offset(Offset(1));
                checkpoint(&mut log)?;
            }
            _ => {}
        }
    }
    let load = |name: String| {
        let path = Path::new(DIR).join(&name);
        let bytes = disk.read(&path, 0, disk.size_bytes(&path)? as usize)?;
        let parts = split(&name, &bytes);
        let rejoined = split(&name, &join_with_checksums(&name, parts.clone()));
        let mut pairs = parts.iter().zip(&rejoined);
        assert!(
            pairs.all(|(ours, recomputed)| ours == recomputed || verify_crc(ours).is_ok()),
            "{name}"
        );
        Ok((name, parts))
    };
    let files: std::io::Result<_> =
        disk.list(DIR.as_ref()).and_then(|names| names.into_iter().map(load).collect());
    Ok(files.expect("the disk in memory does not fail"))
}

fn split(name: &str, bytes: &[u8]) -> Vec<Vec<u8>> {
    if bytes.is_empty() {
        return Vec::new();
    }
    if name.ends_with(".log") {
        return batches(bytes).flatten().map(|(_, batch)| batch.to_vec()).collect();
    } else if name.ends_with(".index") {
        return bytes.chunks(28).map(Vec::from).collect();
    }
    let mut parts = vec![bytes[..6].to_vec()];
    let mut rest = &bytes[6..];
    while let [_, _, a, b, c, d, ..] = *rest {
        let (section, after) = rest.split_at(6 + u32::from_be_bytes([a, b, c, d]) as usize);
        parts.push(section.to_vec());
        rest = after;
    }
    parts.push(rest.to_vec());
    parts
}

/// Joins the parts, with correct lengths and checksums, as if the log had written them that way.
fn join_with_checksums(name: &str, mut parts: Vec<Vec<u8>>) -> Vec<u8> {
    let put = |part: &mut [u8], position: usize, number: u32| {
        part[position..position + 4].copy_from_slice(&number.to_be_bytes());
    };
    let is_envelope = !name.ends_with(".log") && !name.ends_with(".index");
    for (number, part) in (0_u64..).zip(&mut parts) {
        let size_bytes = part.len() as u32;
        if name.ends_with(".log") && size_bytes >= 21 {
            // Any batch may have a masked checksum. One that follows a gap or begins an epoch must.
            let mask = crc_fast::crc32_iscsi(&[&part[..8], &part[12..16]].concat()).max(1);
            let crc = crc_fast::crc32_iscsi(&part[21..]) ^ mask;
            put(part, 8, size_bytes - 12);
            put(part, 17, crc);
        } else if name.ends_with(".index") && size_bytes == 28 {
            let base: i64 = name[..20].parse().expect("an index is named by its offset");
            let covered = [&base.to_be_bytes(), &number.to_be_bytes(), &part[..24]].concat();
            put(part, 24, crc_fast::crc32_iscsi(&covered));
        } else if is_envelope && number > 0 && size_bytes >= 6 {
            put(part, 2, size_bytes - 6);
        }
    }
    if is_envelope && parts.pop().is_some() {
        parts.push(crc_fast::crc32_iscsi(&parts.concat()).to_be_bytes().into());
    }
    parts.concat()
}

fn record(key: &str, value_bytes: usize) -> BatchBuilder {
    let mut builder = BatchBuilder::new();
    builder.record(
        Timestamp(value_bytes as i64),
        Some(key.as_bytes()),
        Some(&vec![1; value_bytes]),
    );
    builder
}

fn checkpoint(log: &mut Log) -> Result<(), LogError> {
    if let Some(job) = log.plan_flush(FlushDepth::Checkpoint) {
        log.finish_flush(job.run()?);
    }
    Ok(())
}

fn compact(log: &mut Log) -> Result<(), LogError> {
    let settings = CompactionSettings {
        min_dirty_ratio: 0.0,
        min_lag: Duration::ZERO,
        max_lag: Duration::MAX,
        delete_retention: Duration::ZERO,
    };
    let parameters = CompactionParameters {
        settings,
        retention_age: None,
        below: END,
        tombstones_below: END,
        max_keys: 100,
        space: millrace_log::SpaceLimits::NONE,
    };
    checkpoint(log)?;
    let mut next = log.plan_compaction(parameters, NOW)?;
    while let Some(job) = next {
        next = log.finish_compaction(job.run(u64::MAX)?, NOW);
        checkpoint(log)?;
    }
    Ok(())
}

#[test]
fn seeded() {
    crate::script::run_seeded(500, 16, run);
}
