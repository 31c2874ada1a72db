//! Flips bits in the files of a volume.

use std::ops::Range;
use std::path::{Path, PathBuf};

use millrace_disk::{Disk, MemoryDisk};
use millrace_ids::{BrokerId, LeaderEpoch, Offset, PartitionId};
use millrace_kafka_wire::batch::batches;

use crate::cluster::{BrokerHost, Cluster, CorruptBatch};
use crate::environment::disk::DATA_DIRECTORY;
use crate::random;
use crate::topics::PERMANENT;

/// A batch in a segment file.
struct StoredBatch {
    path: PathBuf,
    bytes: Range<u64>,
    offsets: Range<Offset>,
    /// These offsets become unreadable with the batch. They include the offset gaps next to it.
    extent: Range<Offset>,
    leader_epoch: LeaderEpoch,
}

/// The offsets that have been corrupted on each replica. They count as corrupt even after their repair.
#[derive(Default)]
pub(super) struct CorruptBatches(Vec<(BrokerId, PartitionId, Range<Offset>)>);

impl CorruptBatches {
    /// Corrupts a batch of which at least `spare_copies` other replicas have an intact copy. Where the
    /// budget allows any number of power cuts, only flushed copies count.
    pub(super) fn corrupt_redundant_batch(
        &mut self,
        cluster: &Cluster,
        broker: &BrokerHost,
        spare_copies: usize,
        needs_flushed_copies: bool,
    ) -> Option<()> {
        let (id, batch) = choose_batch(cluster, broker)?;
        let is_intact = |broker: BrokerId| {
            !self.0.iter().any(|(other, partition, offsets)| {
                (*other, *partition) == (broker, id) && overlap(offsets, &batch.extent)
            })
        };
        let has_batch = |broker: BrokerId| {
            let check = |log: &millrace_log::Log| {
                let end_offset =
                    if needs_flushed_copies { log.flushed_offset() } else { log.end_offset() };
                end_offset >= batch.offsets.end
                    && log.first_stored_offset() <= batch.offsets.start
                    && log.epoch_at(batch.offsets.start) == Some(batch.leader_epoch)
            };
            cluster.broker(broker).with_log(id, check) == Some(true)
        };
        let state = cluster.state();
        let others = state.partition(id)?.brokers().filter(|&other| other != broker.id);
        let copies = others.filter(|&other| is_intact(other) && has_batch(other)).count();
        if !is_intact(broker.id) || copies < spare_copies {
            return None;
        }
        corrupt(broker, &batch);
        self.0.push((broker.id, id, batch.extent));
        Some(())
    }
}

pub(super) fn corrupt_any_batch(cluster: &Cluster, broker: &BrokerHost) -> Option<()> {
    let (_, batch) = choose_batch(cluster, broker)?;
    corrupt(broker, &batch);
    Some(())
}

pub(super) fn corrupt_batch_on_every_replica(cluster: &Cluster, broker: &BrokerHost) -> Option<()> {
    let (id, chosen) = choose_batch(cluster, broker)?;
    for broker in &cluster.brokers {
        let mut batches = stored_batches(cluster, broker, id).into_iter();
        if let Some(batch) = batches.find(|batch| overlap(&batch.offsets, &chosen.offsets)) {
            corrupt(broker, &batch);
        }
    }
    Some(())
}

/// Corrupts a file that holds no records, such as a checkpoint, an index or the metadata image.
pub(super) fn corrupt_metadata(broker: &BrokerHost) -> Option<()> {
    let files = &broker.device().files;
    let is_metadata = |path: &PathBuf| {
        // The spare identity stays intact, since a volume without either copy needs an administrator.
        let is_spared =
            ["log", "salvage", "spare"].map(|name| Some(name.as_ref())).contains(&path.extension());
        !is_spared && !path.ends_with("reserve") && size_of_file(files, path) > 0
    };
    let mut paths = files.files_below(Path::new(DATA_DIRECTORY));
    paths.retain(is_metadata);
    let path = choose(paths)?;
    if path.ends_with("volume") && files.size_bytes(&path.with_extension("spare")).is_err() {
        return None;
    }
    flip_bit(broker, &path, 0..size_of_file(files, &path));
    Some(())
}

fn choose_batch(cluster: &Cluster, broker: &BrokerHost) -> Option<(PartitionId, StoredBatch)> {
    let id = random::pick(&PERMANENT).id(&cluster.state())?;
    Some((id, choose(stored_batches(cluster, broker, id))?))
}

/// Returns the batches of each segment, up to the first whose header is corrupt.
fn stored_batches(cluster: &Cluster, broker: &BrokerHost, id: PartitionId) -> Vec<StoredBatch> {
    let files = &broker.device().files;
    let directory = broker.log_directory(&cluster.state(), id);
    let paths = directory.map(|directory| files.files_below(&directory)).unwrap_or_default();
    let mut found = Vec::<StoredBatch>::new();
    for path in paths.iter().filter(|path| path.extension() == Some("log".as_ref())) {
        let content = files.read(path, 0, size_of_file(files, path) as usize).unwrap_or_default();
        let mut position = 0;
        for (header, batch) in batches(&content).map_while(Result::ok) {
            let bytes = position..position + batch.len() as u64;
            position = bytes.end;
            let offsets = header.base_offset..header.end_offset();
            let mut extent = offsets.clone();
            if let Some(previous) = found.last_mut().filter(|previous| previous.path == *path) {
                previous.extent.end = previous.extent.end.max(offsets.start);
                extent.start = extent.start.min(previous.offsets.end);
            } else if let Some(base_offset) = base_offset_of(path) {
                extent.start = extent.start.min(base_offset);
            }
            found.push(StoredBatch {
                path: path.clone(),
                bytes,
                offsets,
                extent,
                leader_epoch: header.leader_epoch,
            });
        }
    }
    found
}

fn base_offset_of(segment: &Path) -> Option<Offset> {
    let (digits, _) = segment.file_name()?.to_str()?.split_once('.')?;
    digits.parse().ok().map(Offset)
}

fn corrupt(broker: &BrokerHost, batch: &StoredBatch) {
    let (path, Range { start: position, end }) = (batch.path.clone(), batch.bytes.clone());
    let files = &broker.device().files;
    flip_bit(broker, &path, position..end);
    let bytes = files.read(&path, position, (end - position) as usize).expect("the batch is there");
    let mut known = broker.corrupt_batches.borrow_mut();
    // A second flip may undo the first.
    if known.iter().all(|other| (&other.path, other.position) != (&path, position)) {
        known.push(CorruptBatch { path, position, bytes });
    }
}

fn flip_bit(broker: &BrokerHost, path: &Path, bytes: Range<u64>) {
    let bit = bytes.start * 8 + random::any() % ((bytes.end - bytes.start) * 8);
    tracing::info!(broker = %broker.id, ?path, ?bytes, byte = bit / 8, "a bit flips");
    broker.device().files.flip_bit(path, bit).expect("the bit is in the file");
}

fn choose<T>(mut choices: Vec<T>) -> Option<T> {
    (!choices.is_empty()).then(|| choices.swap_remove(random::below(choices.len())))
}

fn overlap(one: &Range<Offset>, other: &Range<Offset>) -> bool {
    one.start < other.end && other.start < one.end
}

fn size_of_file(files: &MemoryDisk, path: &Path) -> u64 {
    files.size_bytes(path).expect("the file was listed")
}
