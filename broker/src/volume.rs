//! The data folder: whose it is, where each replica lives, and how it was last left.

use std::collections::BTreeMap;
use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use millrace_cluster::{
    BrokerEpoch, BrokerId, ClusterState, Offset, PartitionId, Sequence, VolumeId, proto,
};
use millrace_journal::{
    Journal, LockedFolder, create_folder_durably, read_sealed, remove_durably, write_sealed,
};
use prost::Message;

use crate::Error;

const FORMAT_VERSION: u32 = 1;
const IDENTITY_FILE: &str = "volume";
const CLEAN_SHUTDOWN_FILE: &str = "clean-shutdown";
const STATE_FOLDER: &str = "state";
const LOGS_FOLDER: &str = "logs";

#[derive(Debug)]
pub(crate) struct Volume {
    folder: LockedFolder,
    pub(crate) id: VolumeId,
}

/// Names a replica's folder. No name that a user chose is part of a path.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct ReplicaFolder {
    pub(crate) partition: PartitionId,
    pub(crate) assignment: Sequence,
}

/// The promise of a process that synced everything before it ended.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct CleanShutdown {
    pub(crate) epoch: BrokerEpoch,
    /// Where each log that holds anything ended, so that a folder lost since is noticed.
    pub(crate) ends: BTreeMap<ReplicaFolder, Offset>,
}

#[derive(Message)]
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
        let folder = LockedFolder::acquire(path)?;
        let identity = match read::<StoredIdentity>(path, IDENTITY_FILE)? {
            Some(stored) if stored.broker == id.0 => stored,
            Some(StoredIdentity { broker, .. }) => {
                return Err(Error::OtherBroker { path: path.into(), owner: BrokerId(broker), id });
            }
            None => {
                let volume = VolumeId(millrace_rpc::random_u128()).into();
                let identity = StoredIdentity { volume, broker: id.0 };
                write_sealed(path.join(IDENTITY_FILE), FORMAT_VERSION, &identity.encode_to_vec())?;
                identity
            }
        };
        let volume = Volume { folder, id: identity.volume.into() };
        let (journal, state) = Journal::open(path.join(STATE_FOLDER))?;
        if state.id().is_none() && !volume.replica_folders()?.is_empty() {
            // It must not pass for empty, which would let a new cluster be founded over it.
            let reason = "it holds logs, but not the cluster state that says whose they are".into();
            return Err(Error::Damaged { path: path.into(), reason });
        }
        create_folder_durably(path.join(LOGS_FOLDER))?;
        Ok((volume, journal, state))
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
        let logs = self.folder.path().join(LOGS_FOLDER);
        let mut replicas = Vec::new();
        for name in names_in(&logs)? {
            let Ok(topic) = name.parse() else { continue };
            replicas.extend(names_in(&logs.join(name))?.iter().filter_map(|name| {
                let (index, assignment) = name.split_once('.')?;
                let partition = PartitionId { topic, index: index.parse().ok()? };
                Some(ReplicaFolder { partition, assignment: Sequence(assignment.parse().ok()?) })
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
            (ReplicaFolder { partition, assignment: Sequence(log.assignment) }, Offset(log.end))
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
        Ok(remove_durably(self.folder.path().join(CLEAN_SHUTDOWN_FILE))?)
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
        Ok(write_sealed(path, FORMAT_VERSION, &stored.encode_to_vec())?)
    }
}

impl ReplicaFolder {
    /// Whether `state` shows that the topic, or this assignment, was deleted. Absence shows nothing.
    pub(crate) fn is_deleted(self, state: &ClusterState, me: BrokerId) -> bool {
        let is_reassigned = state.partition(self.partition).is_some_and(|partition| {
            self.assignment <= state.position().sequence
                && partition.assignment(me).is_none_or(|now| now.since > self.assignment)
        });
        is_reassigned || state.is_deleted(self.partition.topic)
    }
}

fn read<T: Message + Default>(folder: &Path, name: &str) -> Result<Option<T>, Error> {
    let Some(bytes) = read_sealed(folder.join(name), FORMAT_VERSION)? else { return Ok(None) };
    let damaged =
        |error| Error::Damaged { path: folder.into(), reason: format!("{name}: {error}") };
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
    use millrace_cluster::{Assignment, Change, Delta, Partition, Topic, TopicId};

    use super::*;

    const ME: BrokerId = BrokerId(1);
    const FOLDER: ReplicaFolder = ReplicaFolder {
        partition: PartitionId { topic: TopicId(u128::MAX - 5), index: 0 },
        assignment: Sequence(1),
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
        assert!(matches!(Volume::open(dir.path(), ME), Err(Error::Damaged { .. })));
    }

    #[test]
    fn only_an_explicit_deletion_deletes() {
        let step = |state: &ClusterState, change| {
            let at = state.position();
            state.apply(&Delta::new(at, at.term, at.holder, vec![change])).unwrap()
        };
        let on = |broker, since| Partition {
            replicas: vec![Assignment { broker, since: Sequence(since) }],
            ..Partition::default()
        };
        let (id, empty) = (FOLDER.partition, ClusterState::default());
        let (config, partitions) = (BTreeMap::new(), vec![on(ME, 1)]);
        let topic = Topic {
            id: id.topic,
            name: "t".into(),
            config,
            owner: None,
            mirrored: None,
            partitions,
        };
        let created = step(&empty, Change::CreateTopic(topic));
        assert!(!FOLDER.is_deleted(&empty, ME));
        assert!(!FOLDER.is_deleted(&created, ME));
        assert!(FOLDER.is_deleted(&step(&created, Change::DeleteTopic(id.topic)), ME));
        assert!(FOLDER.is_deleted(&step(&created, Change::SetPartition(id, on(ME, 2))), ME));

        let moved = step(&created, Change::SetPartition(id, on(BrokerId(2), 2)));
        assert!(FOLDER.is_deleted(&moved, ME));
        let from_the_future = ReplicaFolder { assignment: Sequence(3), ..FOLDER };
        assert!(!from_the_future.is_deleted(&moved, ME));
    }
}
