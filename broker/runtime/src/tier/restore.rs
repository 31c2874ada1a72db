//! Loads the partitions that this broker must restore from the bucket before it leads them.
//!
//! Many partitions share each backup object, so those of one catalog are loaded together.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::future::join_all;
use futures::{StreamExt, stream};
use millrace_backup::envelope::FormatError;
use millrace_backup::proto::BackupObject;
use millrace_backup::{Catalog, keys};
use millrace_ids::PartitionId;
use millrace_metadata::object_storage::{
    BackupObjectId, ObjectStorageProblem, ProblemReason, RestorePoint,
};
use millrace_rpc::proto::ReportRestoredRequest;
use millrace_rpc::proto::report_restored_request::Restored;
use millrace_tier::{Chunk, decode_backup_index};

use super::access::BucketAccess;
use super::error::TierError;
use super::restored_log::{RestoreContext, RestoredLog};
use crate::coordinator::CoordinatorClient;
use crate::replica::Replicas;
use crate::tier_status::Activity;

const CONCURRENT_DOWNLOADS: usize = 16;
/// This much of a backup object is downloaded together with its index.
const HEAD_BYTES: u64 = 256 << 10;
const RETRY_PAUSE: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub(crate) struct Restorer {
    pub(crate) context: Arc<RestoreContext>,
    pub(crate) replicas: Arc<Replicas>,
}

/// Logs that have the same catalog. One that fails leaves the group, and is tried again later.
struct Group<'a> {
    restorer: &'a Restorer,
    generation: u64,
    loading: BTreeMap<PartitionId, RestoredLog>,
    failed: Vec<RestoredLog>,
    /// The first damage that was found outside the partitions' own directories.
    shared_damage: Option<String>,
}

impl Restorer {
    pub(crate) async fn run(self) {
        let access = self.access();
        let mut images = access.metadata.subscribe();
        let mut unfinished = Vec::new();
        loop {
            images.mark_unchanged();
            let groups = self.pending_groups(std::mem::take(&mut unfinished));
            if groups.is_empty() {
                _ = images.changed().await;
                continue;
            }
            unfinished =
                join_all(groups.into_iter().map(Group::load)).await.into_iter().flatten().collect();
            if !unfinished.is_empty() {
                access.runtime.sleep(RETRY_PAUSE).await;
            }
        }
    }

    fn access(&self) -> &BucketAccess {
        &self.context.reader.access
    }

    /// Groups the logs that must be loaded. Those in `unfinished` continue where they stopped.
    fn pending_groups(&self, unfinished: Vec<RestoredLog>) -> Vec<Group<'_>> {
        let image = self.access().metadata.image();
        if image.bucket().is_none() {
            return Vec::new();
        }
        let mut unfinished =
            BTreeMap::from_iter(unfinished.into_iter().map(|log| (log.replica.id(), log)));
        let mut groups = BTreeMap::<_, Group<'_>>::new();
        let partitions = image.topics().flat_map(|topic| topic.partitions_by_id());
        for (id, _) in partitions.filter(|(_, partition)| partition.restore_point.is_some()) {
            let replica = self.replicas.get(id);
            let Some(mut log) =
                replica.and_then(|replica| RestoredLog::new(self.context.clone(), replica))
            else {
                continue;
            };
            let point = log.point;
            let is_same = |earlier: &RestoredLog| {
                let may_skip_damage = point.may_skip_damage;
                earlier.epoch == log.epoch
                    && RestorePoint { may_skip_damage, ..earlier.point } == point
            };
            if let Some(earlier) = unfinished.remove(&id).filter(is_same) {
                log = earlier;
                log.point = point;
            }
            // A large compacted topic must not keep the other topics waiting.
            let catalog = point.catalog.map(|id| (id.round, id.suffix));
            let group =
                groups.entry((point.generation, catalog, log.is_compacted)).or_insert_with(|| {
                    let (loading, failed, shared_damage) = Default::default();
                    Group {
                        restorer: self,
                        generation: point.generation,
                        loading,
                        failed,
                        shared_damage,
                    }
                });
            group.loading.insert(id, log);
        }
        for &id in unfinished.keys() {
            self.access().status.clear_problem(id, Activity::Restore);
        }
        groups.into_values().collect()
    }
}

impl Group<'_> {
    /// Returns the logs that are not finished.
    async fn load(mut self) -> Vec<RestoredLog> {
        if let Err(error) = self.load_records().await {
            for log in std::mem::take(&mut self.loading).into_values() {
                self.fail(log, &error);
            }
        }
        self.for_each_log(|mut log| async move { (log.complete().await, log) }).await;
        self.for_each_log(|log| async move { (log.wait_until_flushed().await, log) }).await;
        if !self.loading.is_empty() && !self.report().await {
            self.failed.extend(self.loading.into_values());
        }
        self.failed
    }

    async fn for_each_log<F: Future<Output = (Result<(), TierError>, RestoredLog)>>(
        &mut self,
        step: impl Fn(RestoredLog) -> F,
    ) {
        let steps = Vec::from_iter(std::mem::take(&mut self.loading).into_values().map(step));
        let mut outcomes = stream::iter(steps).buffer_unordered(CONCURRENT_DOWNLOADS);
        while let Some((outcome, log)) = outcomes.next().await {
            match outcome {
                Ok(()) => _ = self.loading.insert(log.replica.id(), log),
                Err(error) => self.fail(log, &error),
            }
        }
    }

    /// Returns the backup objects that the tails need, the oldest first.
    async fn list_objects(&mut self) -> Result<Vec<(BackupObjectId, BackupObject)>, TierError> {
        let points = self.loading.values().map(|log| log.point);
        let Some((first_round, catalog_id)) = points
            .filter_map(|point| point.first_round.zip(point.catalog))
            .min_by_key(|(round, _)| *round)
        else {
            return Ok(Vec::new());
        };
        let key = keys::catalog(self.generation, catalog_id);
        let catalog =
            self.restorer.access().read(&key, None, |bytes| Catalog::decode(&bytes)).await;
        let catalog = self.unless_damaged(catalog)?.unwrap_or_default();
        let objects = catalog.objects().iter().filter_map(|object| Some((object.id?, *object)));
        Ok(objects.filter(|(id, _)| id.round >= first_round).collect())
    }

    /// Loads the history, and then the tails. A damaged backup object shows as a gap in a log, which
    /// remote segments may still fill.
    async fn load_records(&mut self) -> Result<(), TierError> {
        // The cluster beside a drill deletes the catalog within minutes, and the history can take longer.
        let objects = self.list_objects().await?;
        self.for_each_log(|mut log| async move { (log.load_history().await, log) }).await;
        if self.loading.is_empty() {
            return Ok(());
        }
        let (access, generation) = (self.restorer.access(), self.generation);
        let downloads = Vec::from_iter(
            objects.into_iter().map(|(id, object)| read_head(access, generation, id, object)),
        );
        let mut heads = stream::iter(downloads).buffered(CONCURRENT_DOWNLOADS);
        while let Some(head) = heads.next().await {
            if let Some(head) = self.unless_damaged(head)? {
                self.load_object(head).await?;
            }
        }
        Ok(())
    }

    async fn load_object(
        &mut self,
        Head { id, mut bytes, mut chunks }: Head,
    ) -> Result<(), TierError> {
        chunks.retain(|chunk| {
            let log = self.loading.get(&chunk.partition);
            log.is_some_and(|log| {
                log.point.first_round.is_some_and(|round| round <= id.round)
                    && log.needs(&chunk.offsets)
            })
        });
        let (key, mut start) = (keys::backup_object(self.generation, id), 0);
        let end = chunks.last().map_or(0, |last| last.positions.end);
        for chunk in chunks {
            if !chunk.positions.is_empty() && chunk.positions.end > start + bytes.len() as u64 {
                start = chunk.positions.start;
                let rest = self.restorer.access().read(&key, Some(start..end), Ok).await;
                let Some(rest) = self.unless_damaged(rest)? else { return Ok(()) };
                bytes = rest;
            }
            let batches =
                chunk.batches(&bytes, start).map_err(|error| TierError::of_format(&key, error));
            let Some(batches) = self.unless_damaged(batches)? else { continue };
            let Some(mut log) = self.loading.remove(&chunk.partition) else { continue };
            match log.load_chunk(chunk.offsets, &batches).await {
                Ok(()) => _ = self.loading.insert(chunk.partition, log),
                Err(error) => self.fail(log, &error),
            }
            tokio::task::consume_budget().await;
        }
        Ok(())
    }

    fn unless_damaged<T>(&mut self, outcome: Result<T, TierError>) -> Result<Option<T>, TierError> {
        match outcome {
            Err(TierError::Damaged { cause, .. }) => {
                self.shared_damage.get_or_insert(cause);
                Ok(None)
            }
            outcome => outcome.map(Some),
        }
    }

    /// Tells the coordinator that the remaining logs are complete, and returns whether it has stored that.
    async fn report(&self) -> bool {
        let access = self.restorer.access();
        let restored = self.loading.iter().map(|(&id, log)| {
            access.status.clear_problem(id, Activity::Restore);
            Restored { partition: Some(id.into()), leader_epoch: log.epoch.0 }
        });
        let request = ReportRestoredRequest {
            from: access.metadata.identity(),
            partitions: restored.collect(),
        };
        let call = |mut client: CoordinatorClient, request| async move {
            client.report_restored(request).await
        };
        self.restorer.context.coordinator.change_metadata(request, call).await
    }

    fn fail(&mut self, log: RestoredLog, error: &TierError) {
        let (access, id) = (self.restorer.access(), log.replica.id());
        if error.is_final() {
            let also =
                self.shared_damage.as_ref().map_or(String::new(), |cause| format!("{cause}, and "));
            let message = format!("cannot restore {}: {also}{error}", access.label(id));
            let problem = ObjectStorageProblem::new(ProblemReason::RestoreDamaged, message);
            access.status.set_problem(id, Activity::Restore, problem, access.runtime.now());
        } else {
            access.record_outcome(id, Activity::Restore, "restore", Some(error));
        }
        self.failed.push(log);
    }
}

/// The start of a backup object.
struct Head {
    id: BackupObjectId,
    bytes: Bytes,
    chunks: Vec<Chunk>,
}

async fn read_head(
    access: &BucketAccess,
    generation: u64,
    id: BackupObjectId,
    object: BackupObject,
) -> Result<Head, TierError> {
    let range = 0..object.size_bytes.min(u64::from(object.index_bytes) + HEAD_BYTES);
    let decode = |bytes: Bytes| {
        let index = bytes.get(..object.index_bytes as usize).ok_or(FormatError::Corrupt)?;
        Ok(Head { id, chunks: decode_backup_index(index)?, bytes })
    };
    access.read(&keys::backup_object(generation, id), Some(range), decode).await
}
