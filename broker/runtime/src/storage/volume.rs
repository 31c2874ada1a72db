//! The data directory: which broker it belongs to, where each replica is, and how it was last left.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use millrace_disk::Disk;
use millrace_ids::{
    BrokerEpoch, BrokerId, MetadataSequence, Offset, PartitionId, TopicId, VolumeId,
};
use millrace_journal::{
    Journal, LockedDirectory, create_directory_durably, read_checksummed, remove_durably,
    write_checksummed,
};
use millrace_metadata::{ClusterState, proto};
use prost::Message;

use super::directory_lock::DirectoryLock;
use super::reserve::Reserve;
use crate::error::Error;

/// The version of the small files at the top of the data directory.
const FORMAT_VERSION: u32 = 1;
const IDENTITY_FILE: &str = "volume";
/// A second copy, from which a corrupt identity is restored. Release 0.1 ignores it.
const SPARE_IDENTITY_FILE: &str = "volume.spare";
const CLEAN_SHUTDOWN_FILE: &str = "clean-shutdown";
const METADATA_DIRECTORY: &str = "state";
/// A corrupt metadata image is kept here until its replacement is stored.
const CORRUPT_METADATA_DIRECTORY: &str = "state.corrupt";
const LOGS_DIRECTORY: &str = "logs";

/// All methods that touch files block.
#[derive(Debug)]
pub struct Volume {
    disk: Arc<dyn Disk>,
    path: PathBuf,
    id: VolumeId,
    /// The volume belonged to a cluster, and had no readable metadata image when it was opened.
    /// It must not pass for an empty volume, which could join another cluster or bootstrap one.
    has_lost_image: bool,
    lock: DirectoryLock,
}

/// A volume, with the metadata image that was stored on it.
#[derive(Debug)]
pub struct OpenedVolume {
    pub(crate) volume: Volume,
    pub(crate) journal: Journal,
    pub(crate) image: ClusterState,
}

/// Names a replica's directory. No name that a user chose is part of a path.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct ReplicaDirectory {
    pub(crate) partition: PartitionId,
    /// The metadata change that assigned the partition to this broker.
    pub(crate) assigned_at: MetadataSequence,
}

/// The marker that a process leaves when it has flushed every log before it ends.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct CleanShutdown {
    pub(crate) epoch: BrokerEpoch,
    /// The end offset of each log that is not empty, so that a later loss of its files is noticed.
    pub(crate) end_offsets: BTreeMap<ReplicaDirectory, Offset>,
}

#[derive(Clone, Copy, PartialEq, Message)]
struct StoredIdentity {
    #[prost(message, required, tag = "1")]
    volume: proto::Uuid,
    #[prost(int32, tag = "2")]
    broker: i32,
}

#[derive(Message)]
struct StoredShutdown {
    #[prost(int64, tag = "1")]
    epoch: i64,
    #[prost(message, repeated, tag = "2")]
    logs: Vec<StoredLogEnd>,
}

#[derive(Message)]
struct StoredLogEnd {
    #[prost(message, required, tag = "1")]
    topic: proto::Uuid,
    #[prost(int32, tag = "2")]
    index: i32,
    #[prost(uint64, tag = "3")]
    assigned_at: u64,
    #[prost(int64, tag = "4")]
    end_offset: i64,
}

impl Volume {
    /// Reads the volume's identity and its metadata image. An empty volume gets `new_id`.
    ///
    /// `journal_disk` must serve no other file. A disk closes its files when descriptors run out,
    /// and the metadata journal must stay open.
    ///
    /// `lock` keeps other processes out of the directory. A simulated disk needs none.
    pub fn open(
        disk: Arc<dyn Disk>,
        journal_disk: Arc<dyn Disk>,
        path: &Path,
        lock: Option<LockedDirectory>,
        broker: BrokerId,
        new_id: VolumeId,
    ) -> Result<OpenedVolume, Error> {
        create_directory_durably(&*disk, path)?;
        let lock = lock.map(Arc::new);
        let reserve = Reserve::new(disk.clone(), path, None);
        loop {
            let (disk, journal_disk) = (disk.clone(), journal_disk.clone());
            match Volume::open_files(disk, journal_disk, path, lock.clone(), broker, new_id) {
                // Replacing a corrupt file takes space, and only a broker that runs can free any.
                Err(error) if error.is_volume_full() && reserve.release() => {}
                opened => return opened,
            }
        }
    }

    fn open_files(
        disk: Arc<dyn Disk>,
        journal_disk: Arc<dyn Disk>,
        path: &Path,
        lock: DirectoryLock,
        broker: BrokerId,
        new_id: VolumeId,
    ) -> Result<OpenedVolume, Error> {
        let mut volume =
            Volume { disk, path: path.to_owned(), id: new_id, has_lost_image: false, lock };
        volume.id = volume.open_identity(broker, new_id)?;
        let (journal, image) = volume.open_journal(journal_disk)?;
        volume.has_lost_image = image.id().is_none()
            && (volume.disk.is_dir(&path.join(CORRUPT_METADATA_DIRECTORY))
                || !volume.replica_directories()?.is_empty());
        create_directory_durably(&*volume.disk, &path.join(LOGS_DIRECTORY))?;
        Ok(OpenedVolume { volume, journal, image })
    }

    pub fn id(&self) -> VolumeId {
        self.id
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub(crate) fn lock(&self) -> DirectoryLock {
        self.lock.clone()
    }

    pub(crate) fn has_lost_image(&self) -> bool {
        self.has_lost_image
    }

    /// Must be called only after a sound metadata image is stored.
    pub(crate) fn discard_corrupt_image(&self) {
        _ = self.disk.remove_dir(&self.path.join(CORRUPT_METADATA_DIRECTORY));
    }

    pub(crate) fn path_of(&self, replica: ReplicaDirectory) -> PathBuf {
        let ReplicaDirectory { partition: PartitionId { topic, index }, assigned_at } = replica;
        self.path.join(format!("{LOGS_DIRECTORY}/{topic}/{index}.{assigned_at}"))
    }

    /// Ignores anything that is not named like a replica's directory.
    pub(crate) fn replica_directories(&self) -> Result<Vec<ReplicaDirectory>, Error> {
        self.replica_directories_of(|_| true)
    }

    pub(crate) fn has_deleted_topics(&self, image: &ClusterState) -> Result<bool, Error> {
        Ok(!self.replica_directories_of(|topic| image.is_topic_deleted(topic))?.is_empty())
    }

    /// Returns `None` unless the last process left a marker, and every log that it names still exists.
    pub(crate) fn read_clean_shutdown(&self) -> Option<CleanShutdown> {
        let stored = match self.read_file::<StoredShutdown>(CLEAN_SHUTDOWN_FILE) {
            Ok(stored) => stored?,
            Err(error) => {
                tracing::warn!(%error, "treating the last shutdown as unclean");
                return None;
            }
        };
        let mut end_offsets = BTreeMap::new();
        for log in stored.logs {
            let partition = PartitionId { topic: log.topic.into(), index: log.index };
            let directory =
                ReplicaDirectory { partition, assigned_at: MetadataSequence(log.assigned_at) };
            let path = self.path_of(directory);
            if !self.disk.is_dir(&path) {
                tracing::warn!(
                    ?path,
                    "a log is missing, so the last shutdown is treated as unclean"
                );
                return None;
            }
            end_offsets.insert(directory, Offset(log.end_offset));
        }
        Some(CleanShutdown { epoch: BrokerEpoch(stored.epoch), end_offsets })
    }

    pub(crate) fn remove_clean_shutdown(&self) -> Result<(), Error> {
        Ok(remove_durably(&*self.disk, &self.path.join(CLEAN_SHUTDOWN_FILE))?)
    }

    pub(crate) fn write_clean_shutdown(&self, marker: &CleanShutdown) -> Result<(), Error> {
        let logs = marker.end_offsets.iter().map(|(directory, end_offset)| StoredLogEnd {
            topic: directory.partition.topic.into(),
            index: directory.partition.index,
            assigned_at: directory.assigned_at.0,
            end_offset: end_offset.0,
        });
        self.write_file(
            CLEAN_SHUTDOWN_FILE,
            &StoredShutdown { epoch: marker.epoch.0, logs: logs.collect() },
        )
    }

    /// Reads a small file at the top of the data directory. Returns `None` if it does not exist.
    pub(crate) fn read_file<T: Message + Default>(&self, name: &str) -> Result<Option<T>, Error> {
        let Some(bytes) = read_checksummed(&*self.disk, &self.path.join(name), FORMAT_VERSION)?
        else {
            return Ok(None);
        };
        let corrupt =
            |error| Error::Corrupt { path: self.path.clone(), reason: format!("{name}: {error}") };
        T::decode(bytes.as_slice()).map(Some).map_err(corrupt)
    }

    /// Atomically replaces a small file at the top of the data directory.
    pub(crate) fn write_file(&self, name: &str, content: &impl Message) -> Result<(), Error> {
        let path = self.path.join(name);
        Ok(write_checksummed(&*self.disk, &path, FORMAT_VERSION, &content.encode_to_vec())?)
    }

    /// Reads the volume's id, or stores `new_id`, and rewrites whichever of the two files lacks it.
    fn open_identity(&self, broker: BrokerId, new_id: VolumeId) -> Result<VolumeId, Error> {
        let spare = self.read_file::<StoredIdentity>(SPARE_IDENTITY_FILE).ok().flatten();
        let stored = match self.read_file::<StoredIdentity>(IDENTITY_FILE) {
            Err(Error::Journal(error)) if error.is_corruption() && spare.is_some() => {
                tracing::warn!(%error, "restoring the volume's identity from its spare copy");
                None
            }
            stored => stored?,
        };
        let identity =
            stored.or(spare).unwrap_or(StoredIdentity { volume: new_id.into(), broker: broker.0 });
        if identity.broker != broker.0 {
            let owner = BrokerId(identity.broker);
            return Err(Error::OtherBroker { path: self.path.clone(), owner, id: broker });
        }
        if stored.is_none() {
            self.write_file(IDENTITY_FILE, &identity)?;
        }
        // A full volume must still open.
        if spare != Some(identity)
            && let Err(error) = self.write_file(SPARE_IDENTITY_FILE, &identity)
        {
            tracing::warn!(%error, "the volume's identity has no spare copy until the next start");
        }
        Ok(identity.volume.into())
    }

    /// Moves a corrupt metadata image aside, so that the broker fetches a new one.
    fn open_journal(&self, journal_disk: Arc<dyn Disk>) -> Result<(Journal, ClusterState), Error> {
        let directory = self.path.join(METADATA_DIRECTORY);
        match Journal::open(journal_disk.clone(), &directory) {
            Err(error) if error.is_corruption() => {
                tracing::warn!(%error, "the broker will fetch the cluster state again");
                self.discard_corrupt_image();
                let moved =
                    journal_disk.rename(&directory, &self.path.join(CORRUPT_METADATA_DIRECTORY));
                moved.map_err(Error::io(format!("move {directory:?} aside")))?;
                Ok(Journal::open(journal_disk, &directory)?)
            }
            opened => Ok(opened?),
        }
    }

    fn replica_directories_of(
        &self,
        is_wanted: impl Fn(TopicId) -> bool,
    ) -> Result<Vec<ReplicaDirectory>, Error> {
        let logs = self.path.join(LOGS_DIRECTORY);
        let mut replicas = Vec::new();
        for topic_name in self.list(&logs)? {
            let Some(topic) = topic_name.parse().ok().filter(|&topic| is_wanted(topic)) else {
                continue;
            };
            let names = self.list(&logs.join(topic_name))?;
            replicas.extend(names.iter().filter_map(|name| ReplicaDirectory::parse(topic, name)));
        }
        Ok(replicas)
    }

    fn list(&self, directory: &Path) -> Result<Vec<String>, Error> {
        match self.disk.list(directory) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(Vec::new()),
            listed => listed.map_err(Error::io(format!("list {directory:?}"))),
        }
    }
}

impl ReplicaDirectory {
    fn parse(topic: TopicId, name: &str) -> Option<ReplicaDirectory> {
        let (index, assigned_at) = name.split_once('.')?;
        let partition = PartitionId { topic, index: index.parse().ok()? };
        Some(ReplicaDirectory {
            partition,
            assigned_at: MetadataSequence(assigned_at.parse().ok()?),
        })
    }

    /// Returns whether `image` shows that the topic, or this assignment, was deleted. An image that
    /// merely lacks the topic shows nothing.
    pub(crate) fn is_deleted(self, image: &ClusterState, broker: BrokerId) -> bool {
        let is_reassigned = image.partition(self.partition).is_some_and(|partition| {
            let current = partition.assignment(broker);
            self.assigned_at <= image.position().sequence
                && current.is_none_or(|current| current.assigned_at > self.assigned_at)
        });
        is_reassigned || image.is_topic_deleted(self.partition.topic)
    }
}

#[cfg(test)]
mod tests {
    use millrace_metadata::{Change, Delta, Partition, ReplicaAssignment, Topic};

    use std::fs;

    use millrace_disk::FileDisk;

    use super::*;

    const ME: BrokerId = BrokerId(1);
    const DIRECTORY: ReplicaDirectory = ReplicaDirectory {
        partition: PartitionId { topic: TopicId(u128::MAX - 5), index: 0 },
        assigned_at: MetadataSequence(1),
    };

    #[expect(clippy::disallowed_methods, reason = "each call must offer another id")]
    fn open(path: &Path, broker: BrokerId) -> Result<Volume, Error> {
        let new_id = VolumeId(millrace_runtime::random_uuid());
        let disk = || Arc::new(FileDisk::new(4));
        Ok(Volume::open(disk(), disk(), path, None, broker, new_id)?.volume)
    }

    #[test]
    fn a_volume_keeps_its_id_and_its_broker() {
        let dir = tempfile::tempdir().unwrap();
        let id = open(dir.path(), ME).unwrap().id;
        assert_eq!(open(dir.path(), ME).unwrap().id, id);
        let error = open(dir.path(), BrokerId(2)).unwrap_err();
        assert!(error.to_string().ends_with("belongs to broker 1, not to broker 2"), "{error}");
    }

    #[test]
    fn a_clean_shutdown_counts_only_while_its_logs_are_there() {
        let dir = tempfile::tempdir().unwrap();
        let volume = open(dir.path(), ME).unwrap();
        let marker =
            CleanShutdown { epoch: BrokerEpoch(7), end_offsets: [(DIRECTORY, Offset(9))].into() };
        volume.write_clean_shutdown(&marker).unwrap();
        assert_eq!(volume.read_clean_shutdown(), None);

        fs::create_dir_all(volume.path_of(DIRECTORY)).unwrap();
        assert_eq!(volume.read_clean_shutdown(), Some(marker));
        assert_eq!(volume.replica_directories().unwrap(), [DIRECTORY]);
        volume.remove_clean_shutdown().unwrap();
        assert_eq!(volume.read_clean_shutdown(), None);
    }

    #[test]
    fn logs_without_a_state_do_not_pass_for_an_empty_volume() {
        let dir = tempfile::tempdir().unwrap();
        fs::create_dir_all(open(dir.path(), ME).unwrap().path_of(DIRECTORY)).unwrap();
        assert!(open(dir.path(), ME).unwrap().has_lost_image);
    }

    #[test]
    fn a_corrupt_state_is_set_aside_and_the_volume_never_passes_for_empty() {
        let dir = tempfile::tempdir().unwrap();
        assert!(!open(dir.path(), ME).unwrap().has_lost_image);
        fs::write(dir.path().join("state/snapshot"), "corrupt").unwrap();
        for _ in 0..2 {
            assert!(open(dir.path(), ME).unwrap().has_lost_image);
        }
        assert_eq!(fs::read(dir.path().join("state.corrupt/snapshot")).unwrap(), b"corrupt");
    }

    #[test]
    fn either_identity_file_restores_the_other() {
        let dir = tempfile::tempdir().unwrap();
        let id = open(dir.path(), ME).unwrap().id;
        for name in [IDENTITY_FILE, SPARE_IDENTITY_FILE, IDENTITY_FILE] {
            fs::write(dir.path().join(name), "corrupt").unwrap();
            assert_eq!(open(dir.path(), ME).unwrap().id, id);
        }
    }

    #[test]
    fn only_an_explicit_deletion_deletes() {
        let step = |state: &ClusterState, change| {
            let at = state.position();
            state.apply(&Delta::new(at, at.term, at.holder, vec![change])).unwrap()
        };
        let on = |broker, since| Partition {
            replicas: vec![ReplicaAssignment { broker, assigned_at: MetadataSequence(since) }],
            ..Partition::default()
        };
        let (id, empty) = (DIRECTORY.partition, ClusterState::default());
        let (config, partitions) = (BTreeMap::new(), vec![on(ME, 1)]);
        let topic = Topic {
            id: id.topic,
            name: "t".into(),
            config,
            owner: None,
            mirror_origin: None,
            partitions,
        };
        let created = step(&empty, Change::CreateTopic(topic));
        assert!(!DIRECTORY.is_deleted(&empty, ME));
        assert!(!DIRECTORY.is_deleted(&created, ME));
        assert!(DIRECTORY.is_deleted(&step(&created, Change::DeleteTopic(id.topic)), ME));
        assert!(DIRECTORY.is_deleted(&step(&created, Change::SetPartition(id, on(ME, 2))), ME));

        let moved = step(&created, Change::SetPartition(id, on(BrokerId(2), 2)));
        assert!(DIRECTORY.is_deleted(&moved, ME));
        let from_the_future = ReplicaDirectory { assigned_at: MetadataSequence(3), ..DIRECTORY };
        assert!(!from_the_future.is_deleted(&moved, ME));
    }
}
