//! The catalog: what the bucket has of each partition, and which objects a restore needs.
//!
//! A leader acts only on what a stored catalog confirms. So the bucket never deletes or compacts a
//! record that the last complete backup needs, and no replica drops a record that the coordinator
//! does not know to be in the bucket.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use bytes::Bytes;
use millrace_ids::{MetadataSequence, PartitionId, Timestamp};
use millrace_metadata::ClusterState;
use millrace_metadata::object_storage::{BackupObjectId, RestorePoint};

use crate::envelope::{self, FormatError};
use crate::proto::partition_backup::Milestone;
use crate::proto::{
    BackupObject, Cut, CutReport, Directive, PartitionBackup, PartitionProgress, StoredCatalog,
};
use crate::{keys, partition_id};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Catalog {
    /// The time of the last complete backup when the catalog was stored. An idle cluster stores no new
    /// catalog, so the owner record may have a later time.
    pub changed_at_ms: Option<i64>,
    /// The metadata snapshot of the last complete backup, if there is one.
    metadata: Option<(BackupObjectId, MetadataSequence)>,
    partitions: BTreeMap<PartitionId, PartitionBackup>,
    /// The backup objects that have records of some partition's tail, the oldest first.
    objects: Vec<BackupObject>,
}

/// The bounds on the backup objects that are kept. A tail that exceeds them becomes a remote segment.
#[derive(Clone, Copy, Debug)]
pub struct TailLimits {
    pub max_age: Duration,
    pub max_objects: usize,
}

/// A round whose objects all exist.
#[derive(Debug)]
pub struct CompletedRound<'a> {
    pub round: u64,
    /// The cluster state after the cut, and the snapshot that holds it.
    pub state: &'a ClusterState,
    pub metadata: BackupObjectId,
    pub cuts: Vec<CutReport>,
    pub objects: Vec<BackupObject>,
}

impl TailLimits {
    pub const DEFAULT: TailLimits =
        TailLimits { max_age: Duration::from_hours(6), max_objects: 20_000 };
}

impl Catalog {
    pub fn encode(&self) -> Bytes {
        envelope::CATALOG.encode(&StoredCatalog {
            metadata: self.metadata.map(|(id, _)| id),
            metadata_sequence: self.metadata.map_or(0, |(_, sequence)| sequence.0),
            partitions: self.partitions.values().copied().collect(),
            objects: self.objects.clone(),
            backup_time_ms: self.changed_at_ms,
        })
    }

    pub fn decode(bytes: &[u8]) -> Result<Catalog, FormatError> {
        let stored: StoredCatalog = envelope::CATALOG.decode(bytes)?;
        let partitions =
            stored.partitions.into_iter().map(|backup| (partition_id(backup.partition), backup));
        Ok(Catalog {
            metadata: stored.metadata.map(|id| (id, MetadataSequence(stored.metadata_sequence))),
            partitions: partitions.collect(),
            objects: stored.objects,
            changed_at_ms: stored.backup_time_ms,
        })
    }

    /// Returns the metadata snapshot of the last complete backup, and its sequence number.
    pub fn metadata(&self) -> Option<(BackupObjectId, MetadataSequence)> {
        self.metadata
    }

    pub fn objects(&self) -> &[BackupObject] {
        &self.objects
    }

    pub fn cut(&self, partition: PartitionId) -> Option<Cut> {
        self.partitions.get(&partition)?.cut
    }

    /// Whether the backups lack a partition because of its topic's present or earlier settings.
    pub fn was_excluded(&self, partition: PartitionId) -> bool {
        self.partitions.get(&partition).is_some_and(|backup| backup.was_excluded)
    }

    /// Returns the size of all remote segments.
    pub fn history_bytes(&self) -> u64 {
        self.partitions.values().filter_map(|backup| Some(backup.remote?.size_bytes)).sum()
    }

    /// Returns the keys of the objects that the catalog names.
    pub fn referenced_keys(&self, generation: u64) -> BTreeSet<String> {
        let objects = self.objects.iter().filter_map(|object| object.id);
        let metadata = self.metadata.map(|(id, _)| keys::metadata(generation, id));
        objects.map(|id| keys::backup_object(generation, id)).chain(metadata).collect()
    }

    /// Returns the newest round whose backup objects exceed the limits.
    pub fn overdue_round(&self, limits: TailLimits, now: Timestamp) -> Option<u64> {
        let oldest_allowed_ms = now.0.saturating_sub(limits.max_age.as_millis() as i64);
        let too_old = self.objects.iter().rposition(|object| object.time_ms < oldest_allowed_ms);
        let too_many = self.objects.len().checked_sub(limits.max_objects + 1);
        Some(self.objects[too_old.max(too_many)?].id?.round)
    }

    pub fn directive(&self, partition: PartitionId, overdue_round: Option<u64>) -> Directive {
        let confirmed = self.partitions.get(&partition).copied();
        let first_round = confirmed.and_then(|backup| backup.first_round);
        Directive {
            partition: Some(partition.into()),
            confirmed,
            must_upload: first_round.is_some_and(|round| Some(round) <= overdue_round),
        }
    }

    /// Records what a leader has uploaded. This needs no complete round.
    pub fn record_progress(&mut self, progress: PartitionProgress) {
        let backup = self.entry(partition_id(progress.partition));
        backup.remote = progress.remote.or(backup.remote);
        if backup.cut.is_none() {
            backup.log_start_offset = progress.log_start_offset;
        }
    }

    /// Makes a round the last complete backup. A partition that it does not report keeps its cut.
    pub fn record_backup(&mut self, completed: CompletedRound<'_>) {
        let CompletedRound { round, state, metadata, cuts, objects } = completed;
        for report in cuts {
            let id = partition_id(report.partition);
            let is_excluded =
                state.topic(id.topic).is_some_and(|topic| state.tiering(topic).is_opted_out());
            let backup = self.entry(id);
            backup.was_excluded = report.cut.is_none() && (is_excluded || backup.was_excluded);
            backup.record_cut(round, report);
        }
        self.partitions.retain(|&id, _| state.partition(id).is_some());
        self.metadata = Some((metadata, state.position().sequence));
        self.objects.extend(objects);
        let first_round = self.partitions.values().filter_map(|backup| backup.first_round).min();
        self.objects.retain(|object| {
            object.id.zip(first_round).is_some_and(|(id, first_round)| id.round >= first_round)
        });
    }

    /// Returns what the last complete backup has of a partition. Of one that it lacks, the remote
    /// segments remain. The caller fills in the generation and the catalog's id.
    pub fn backed_up_records(&self, partition: PartitionId) -> Option<RestorePoint> {
        let backup = self.partitions.get(&partition)?;
        backup.point_at_cut().or(backup.point_at_remote_end())
    }

    /// Returns all that the bucket has of a partition, which can be more than the last complete
    /// backup. The caller fills in the generation and the catalog's id.
    pub fn latest_records(&self, partition: PartitionId) -> Option<RestorePoint> {
        let backup = self.partitions.get(&partition)?;
        let points = backup.point_at_remote_end().into_iter().chain(backup.point_at_cut());
        points.max_by_key(|point| (point.last_epoch, point.end_offset))
    }

    fn entry(&mut self, id: PartitionId) -> &mut PartitionBackup {
        let new = PartitionBackup { partition: Some(id.into()), ..PartitionBackup::default() };
        self.partitions.entry(id).or_insert(new)
    }
}

impl PartitionBackup {
    fn record_cut(&mut self, round: u64, report: CutReport) {
        let previous = self.cut.filter(|_| !report.is_restarted);
        self.remote = report.remote.or(self.remote);
        self.log_start_offset = report.log_start_offset;
        self.cut = report.cut;
        let Some(cut) = report.cut.filter(|cut| cut.tail_offset < cut.end_offset) else {
            (self.first_round, self.milestone) = (None, None);
            return;
        };
        let Some(previous) = previous.filter(|previous| cut.tail_offset < previous.end_offset)
        else {
            (self.first_round, self.milestone) = (Some(round), None);
            return;
        };
        if let Some(passed) = self.milestone.take_if(|mark| mark.end_offset <= cut.tail_offset) {
            self.first_round = Some(passed.round);
        }
        if self.milestone.is_none() && previous.end_offset < cut.end_offset {
            self.milestone = Some(Milestone { round, end_offset: previous.end_offset });
        }
    }

    fn point_at_cut(&self) -> Option<RestorePoint> {
        let Cut { tail_offset, end_offset, last_epoch } = self.cut?;
        Some(RestorePoint {
            first_round: self.first_round,
            log_start_offset: self.log_start_offset,
            tail_offset,
            end_offset,
            last_epoch,
            ..RestorePoint::default()
        })
    }

    fn point_at_remote_end(&self) -> Option<RestorePoint> {
        let remote = self.remote.filter(|remote| remote.end_offset > self.log_start_offset)?;
        Some(RestorePoint {
            log_start_offset: self.log_start_offset,
            tail_offset: remote.end_offset,
            end_offset: remote.end_offset,
            last_epoch: remote.last_epoch,
            ..RestorePoint::default()
        })
    }
}
