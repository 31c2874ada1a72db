//! The data folder: whose it is, where each replica lives, and how it was last left.

use std::collections::BTreeMap;
use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use millrace_disk::FileDisk;
use millrace_ids::{
    BrokerEpoch, BrokerId, MetadataSequence, Offset, PartitionId, TopicId, VolumeId,
};
use millrace_journal::{
    Journal, LockedDirectory, create_directory_durably, read_checksummed, remove_durably,
    write_checksummed,
};
use millrace_metadata::{ClusterState, proto};
use prost::Message;

use crate::Error;

const FORMAT_VERSION: u32 = 1;
const IDENTITY_FILE: &str = "volume";
/// A second copy, from which a corrupt identity is restored. Release 0.1 ignores it.
const SPARE_IDENTITY_FILE: &str = "volume.spare";
const CLEAN_SHUTDOWN_FILE: &str = "clean-shutdown";
const STATE_FOLDER: &str = "state";
/// Where a corrupt copy of the state is kept until its replacement is stored.
const CORRUPT_STATE_FOLDER: &str = "state.corrupt";
const LOGS_FOLDER: &str = "logs";

#[derive(Debug)]
pub(crate) struct Volume {
    folder: LockedDirectory,
    pub(crate) id: VolumeId,
    /// The volume belonged to a cluster, and had no readable copy of its state when it was opened.
    /// It must not pass for empty, which would let it join another cluster or found one.
    pub(crate) has_lost_copy: bool,
}

/// Names a replica's folder. No name that a user chose is part of a path.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct ReplicaFolder {
    pub(crate) partition: PartitionId,
    pub(crate) assignment: MetadataSequence,
}

/// The promise of a process that synced everything before it ended.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct CleanShutdown {
    pub(crate) epoch: BrokerEpoch,
    /// Where each log that holds anything ended, so that a folder lost since is noticed.
    pub(crate) ends: BTreeMap<ReplicaFolder, Offset>,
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
    ends: Vec<StoredEnd>,
}

#[derive(Message)]
struct StoredEnd {
    #[prost(message, required, tag = "1")]
    topic: proto::Uuid,
    #[prost(int32, tag = "2")]
    index: i32,
    #[prost(uint64, tag = "3")]
    assignment: u64,
    #[prost(int64, tag = "4")]
    end: i64,
}

impl Volume {
    /// Locks the folder and reads the broker's copy of the cluster state.
    pub(crate) fn open(
        path: &Path,
        id: BrokerId,
    ) -> Result<(Volume, Journal, ClusterState), Error> {
        let folder = LockedDirectory::acquire(path)?;
        let mut volume = Volume { folder, id: open_identity(path, id)?, has_lost_copy: false };
        let (journal, state) = open_state(path)?;
        volume.has_lost_copy = state.id().is_none()
            && (path.join(CORRUPT_STATE_FOLDER).exists() || !volume.replica_folders()?.is_empty());
        create_directory_durably(&FileDisk::new(1), &path.join(LOGS_FOLDER))?;
        Ok((volume, journal, state))
    }

    /// Called once a sound copy of the state is stored.
    pub(crate) fn discard_corrupt_state(&self) {
        _ = fs::remove_dir_all(self.path().join(CORRUPT_STATE_FOLDER));
    }

    pub(crate) fn path(&self) -> &Path {
        self.folder.path()
    }

    pub(crate) fn path_of(&self, replica: ReplicaFolder) -> PathBuf {
        let ReplicaFolder { partition: PartitionId { topic, index }, assignment } = replica;
        self.folder.path().join(format!("{LOGS_FOLDER}/{topic}/{index}.{assignment}"))
    }

    /// Anything that is not named like one of ours is left alone.
    pub(crate) fn replica_folders(&self) -> Result<Vec<ReplicaFolder>, Error> {
        self.replica_folders_of(|_| true)
    }

    pub(crate) fn has_deleted_topics(&self, state: &ClusterState) -> Result<bool, Error> {
        Ok(!self.replica_folders_of(|topic| state.is_topic_deleted(topic))?.is_empty())
    }

    fn replica_folders_of(
        &self,
        is_wanted: impl Fn(TopicId) -> bool,
    ) -> Result<Vec<ReplicaFolder>, Error> {
        let logs = self.folder.path().join(LOGS_FOLDER);
        let mut replicas = Vec::new();
        for name in names_in(&logs)? {
            let Some(topic) = name.parse().ok().filter(|&topic| is_wanted(topic)) else { continue };
            replicas.extend(names_in(&logs.join(name))?.iter().filter_map(|name| {
                let (index, assignment) = name.split_once('.')?;
                let partition = PartitionId { topic, index: index.parse().ok()? };
                Some(ReplicaFolder {
                    partition,
                    assignment: MetadataSequence(assignment.parse().ok()?),
                })
            }));
        }
        Ok(replicas)
    }

    /// `None` unless the last process left a marker, and every log that it names is still there.
    pub(crate) fn read_clean_shutdown(&self) -> Option<CleanShutdown> {
        let stored = read::<StoredShutdown>(self.folder.path(), CLEAN_SHUTDOWN_FILE)
            .inspect_err(|error| tracing::warn!(%error, "taking the last shutdown for unclean"))
            .ok()??;
        let ends = stored.ends.into_iter().map(|log| {
            let partition = PartitionId { topic: log.topic.into(), index: log.index };
            (
                ReplicaFolder { partition, assignment: MetadataSequence(log.assignment) },
                Offset(log.end),
            )
        });
        let marker = CleanShutdown { epoch: BrokerEpoch(stored.epoch), ends: ends.collect() };
        if let Some(lost) = marker.ends.keys().map(|&log| self.path_of(log)).find(|at| !at.is_dir())
        {
            tracing::warn!(?lost, "a log is gone: taking the last shutdown for unclean");
            return None;
        }
        Some(marker)
    }

    pub(crate) fn remove_clean_shutdown(&self) -> Result<(), Error> {
        Ok(remove_durably(&FileDisk::new(1), &self.folder.path().join(CLEAN_SHUTDOWN_FILE))?)
    }

    pub(crate) fn write_clean_shutdown(&self, marker: &CleanShutdown) -> Result<(), Error> {
        let ends = marker.ends.iter().map(|(folder, end)| StoredEnd {
            topic: folder.partition.topic.into(),
            index: folder.partition.index,
            assignment: folder.assignment.0,
            end: end.0,
        });
        let stored = StoredShutdown { epoch: marker.epoch.0, ends: ends.collect() };
        let path = self.folder.path().join(CLEAN_SHUTDOWN_FILE);
        Ok(write_checksummed(&FileDisk::new(1), &path, FORMAT_VERSION, &stored.encode_to_vec())?)
    }
}

impl ReplicaFolder {
    /// Whether `state` shows that the topic, or this assignment, was deleted. Absence shows nothing.
    pub(crate) fn is_deleted(self, state: &ClusterState, me: BrokerId) -> bool {
        let is_reassigned = state.partition(self.partition).is_some_and(|partition| {
            self.assignment <= state.position().sequence
                && partition.assignment(me).is_none_or(|now| now.assigned_at > self.assignment)
        });
        is_reassigned || state.is_topic_deleted(self.partition.topic)
    }
}

/// Reads the volume's id, or mints one, and rewrites whichever of its two files lacks it.
fn open_identity(path: &Path, id: BrokerId) -> Result<VolumeId, Error> {
    let spare = read::<StoredIdentity>(path, SPARE_IDENTITY_FILE).ok().flatten();
    let stored = match read::<StoredIdentity>(path, IDENTITY_FILE) {
        Err(Error::Journal(error)) if error.is_corruption() && spare.is_some() => {
            tracing::warn!(%error, "restoring the volume's identity from its spare copy");
            None
        }
        stored => stored?,
    };
    let identity = stored.or(spare).unwrap_or_else(|| StoredIdentity {
        volume: VolumeId(millrace_runtime::random_uuid()).into(),
        broker: id.0,
    });
    if identity.broker != id.0 {
        return Err(Error::OtherBroker { path: path.into(), owner: BrokerId(identity.broker), id });
    }
    let write = |name| {
        write_checksummed(
            &FileDisk::new(1),
            &path.join(name),
            FORMAT_VERSION,
            &identity.encode_to_vec(),
        )
    };
    if stored.is_none() {
        write(IDENTITY_FILE)?;
    }
    // A full volume must still open.
    if spare != Some(identity)
        && let Err(error) = write(SPARE_IDENTITY_FILE)
    {
        tracing::warn!(%error, "the volume's identity has no spare copy until the next start");
    }
    Ok(identity.volume.into())
}

/// Sets a corrupt copy of the state aside, so that the broker fetches a new one.
fn open_state(path: &Path) -> Result<(Journal, ClusterState), Error> {
    let (state, aside) = (path.join(STATE_FOLDER), path.join(CORRUPT_STATE_FOLDER));
    match Journal::open(Arc::new(FileDisk::new(4)), &state) {
        Err(error) if error.is_corruption() => {
            tracing::warn!(%error, "the broker will fetch the cluster state again");
            _ = fs::remove_dir_all(&aside);
            fs::rename(&state, &aside).map_err(Error::io(format!("set {state:?} aside")))?;
            Ok(Journal::open(Arc::new(FileDisk::new(4)), &state)?)
        }
        opened => Ok(opened?),
    }
}

fn read<T: Message + Default>(folder: &Path, name: &str) -> Result<Option<T>, Error> {
    let Some(bytes) = read_checksummed(&FileDisk::new(1), &folder.join(name), FORMAT_VERSION)?
    else {
        return Ok(None);
    };
    let damaged =
        |error| Error::Corrupt { path: folder.into(), reason: format!("{name}: {error}") };
    T::decode(bytes.as_slice()).map(Some).map_err(damaged)
}

fn names_in(folder: &Path) -> Result<Vec<String>, Error> {
    let name = |entry: fs::DirEntry| entry.file_name().to_string_lossy().into_owned();
    match fs::read_dir(folder).and_then(|entries| entries.map(|entry| entry.map(name)).collect()) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(Vec::new()),
        listed => listed.map_err(Error::io(format!("list {folder:?}"))),
    }
}

#[cfg(test)]
mod tests {
    use millrace_metadata::{Change, Delta, Partition, ReplicaAssignment, Topic};

    use super::*;

    const ME: BrokerId = BrokerId(1);
    const FOLDER: ReplicaFolder = ReplicaFolder {
        partition: PartitionId { topic: TopicId(u128::MAX - 5), index: 0 },
        assignment: MetadataSequence(1),
    };

    #[test]
    fn a_volume_keeps_its_id_and_its_broker() {
        let dir = tempfile::tempdir().unwrap();
        let id = Volume::open(dir.path(), ME).unwrap().0.id;
        assert_eq!(Volume::open(dir.path(), ME).unwrap().0.id, id);
        let error = Volume::open(dir.path(), BrokerId(2)).unwrap_err();
        assert!(error.to_string().ends_with("belongs to broker 1, not to broker 2"), "{error}");
    }

    #[test]
    fn a_clean_shutdown_counts_only_while_its_logs_are_there() {
        let dir = tempfile::tempdir().unwrap();
        let (volume, ..) = Volume::open(dir.path(), ME).unwrap();
        let marker = CleanShutdown { epoch: BrokerEpoch(7), ends: [(FOLDER, Offset(9))].into() };
        volume.write_clean_shutdown(&marker).unwrap();
        assert_eq!(volume.read_clean_shutdown(), None);

        fs::create_dir_all(volume.path_of(FOLDER)).unwrap();
        assert_eq!(volume.read_clean_shutdown(), Some(marker));
        assert_eq!(volume.replica_folders().unwrap(), [FOLDER]);
        volume.remove_clean_shutdown().unwrap();
        assert_eq!(volume.read_clean_shutdown(), None);
    }

    #[test]
    fn logs_without_a_state_do_not_pass_for_an_empty_volume() {
        let dir = tempfile::tempdir().unwrap();
        fs::create_dir_all(Volume::open(dir.path(), ME).unwrap().0.path_of(FOLDER)).unwrap();
        assert!(Volume::open(dir.path(), ME).unwrap().0.has_lost_copy);
    }

    #[test]
    fn a_corrupt_state_is_set_aside_and_the_volume_never_passes_for_empty() {
        let dir = tempfile::tempdir().unwrap();
        assert!(!Volume::open(dir.path(), ME).unwrap().0.has_lost_copy);
        fs::write(dir.path().join("state/snapshot"), "corrupt").unwrap();
        for _ in 0..2 {
            assert!(Volume::open(dir.path(), ME).unwrap().0.has_lost_copy);
        }
        assert_eq!(fs::read(dir.path().join("state.corrupt/snapshot")).unwrap(), b"corrupt");
    }

    #[test]
    fn either_identity_file_restores_the_other() {
        let dir = tempfile::tempdir().unwrap();
        let id = Volume::open(dir.path(), ME).unwrap().0.id;
        for name in [IDENTITY_FILE, SPARE_IDENTITY_FILE, IDENTITY_FILE] {
            fs::write(dir.path().join(name), "corrupt").unwrap();
            assert_eq!(Volume::open(dir.path(), ME).unwrap().0.id, id);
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
        let (id, empty) = (FOLDER.partition, ClusterState::default());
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
        assert!(!FOLDER.is_deleted(&empty, ME));
        assert!(!FOLDER.is_deleted(&created, ME));
        assert!(FOLDER.is_deleted(&step(&created, Change::DeleteTopic(id.topic)), ME));
        assert!(FOLDER.is_deleted(&step(&created, Change::SetPartition(id, on(ME, 2))), ME));

        let moved = step(&created, Change::SetPartition(id, on(BrokerId(2), 2)));
        assert!(FOLDER.is_deleted(&moved, ME));
        let from_the_future = ReplicaFolder { assignment: MetadataSequence(3), ..FOLDER };
        assert!(!from_the_future.is_deleted(&moved, ME));
    }
}
