//! Decides which partitions this broker copies, and runs one fetcher for each source broker that leads any.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use millrace_ids::{LeaderEpoch, PartitionId};
use millrace_kafka_client::raw::FetchTarget;
use millrace_kafka_client::{Client, Metadata, TopicPartition};
use millrace_metadata::ClusterState;
use millrace_metadata::mirror::{Kind, MirrorOrigin, Problem};
use millrace_runtime::TaskScope;
use tokio::sync::Notify;
use tokio_util::sync::DropGuard;

use super::fetcher::{Destination, Fetcher};
use super::gaps::GapFiller;
use super::revision::MirrorRevision;
use super::source::{FetchAssignment, SourceBroker, source_problem};
use super::source_states::SourceState;
use crate::metadata_cache::MetadataCache;

/// A refresh finds a source leader that has stopped responding sooner than a fetch would time out.
const REFRESH_INTERVAL: Duration = Duration::from_secs(5);
/// This interval applies while some partition has no fetcher.
const RETRY_INTERVAL: Duration = Duration::from_millis(800);
const MIN_PAUSE: Duration = Duration::from_millis(200);

pub(super) struct FetcherManager {
    pub(super) tasks: TaskScope,
    pub(super) metadata: Arc<MetadataCache>,
    pub(super) revision: Arc<MirrorRevision>,
    pub(super) destination: Arc<Destination>,
    pub(super) gap_filler: Arc<GapFiller>,
    pub(super) metadata_refresh: Arc<Notify>,
}

/// A mirrored partition that this broker leads.
struct LedPartition {
    id: PartitionId,
    leader_epoch: LeaderEpoch,
    name: TopicPartition,
    origin: MirrorOrigin,
}

/// The source's metadata, with the client that read it.
#[derive(Clone)]
struct SourceCluster {
    client: Arc<Client>,
    metadata: Arc<Metadata>,
}

struct RunningFetcher {
    assignments: Vec<FetchAssignment>,
    client: Arc<Client>,
    _cancellation: DropGuard,
}

impl FetcherManager {
    pub(super) async fn run(self) {
        let runtime = self.tasks.runtime();
        let mut images = self.metadata.subscribe();
        // The key is the address of the source broker.
        let mut fetchers = BTreeMap::<String, RunningFetcher>::new();
        let mut last_known = None;
        loop {
            let led = self.led_partitions(&images.borrow_and_update().clone());
            let led_ids = BTreeSet::from_iter(led.iter().map(|partition| partition.id));
            self.revision.source_states.retain(&led_ids);
            self.gap_filler.retain(&led_ids);
            if led.is_empty() {
                fetchers.clear();
                _ = images.changed().await;
                continue;
            }
            match self.describe_source(&led).await {
                Ok(cluster) => {
                    self.update_fetchers(&mut fetchers, &led, last_known.insert(cluster), None);
                }
                Err(problem) => match &last_known {
                    Some(cluster) => {
                        self.update_fetchers(&mut fetchers, &led, cluster, Some(&problem));
                    }
                    None => led_ids.iter().for_each(|&id| self.set_problem(id, problem.clone())),
                },
            }
            runtime.sleep(MIN_PAUSE).await;
            let assigned_count: usize =
                fetchers.values().map(|fetcher| fetcher.assignments.len()).sum();
            let pause = if assigned_count == led.len() { REFRESH_INTERVAL } else { RETRY_INTERVAL };
            tokio::select! {
                biased;
                () = self.metadata_refresh.notified() => {}
                _ = images.changed() => {}
                () = runtime.sleep(pause) => {}
            }
        }
    }

    fn led_partitions(&self, image: &ClusterState) -> Vec<LedPartition> {
        let mut led = Vec::new();
        for (topic, origin) in image.topics_mirrored_by(&self.revision.mirror.name) {
            if origin.stop_reason.is_some() || !self.revision.topics.matches(&topic.name) {
                continue;
            }
            for (id, partition) in topic.partitions_by_id() {
                if partition.leader == Some(self.metadata.broker_id()) {
                    led.push(LedPartition {
                        id,
                        leader_epoch: partition.leader_epoch,
                        name: TopicPartition { topic: topic.name.clone(), index: id.index },
                        origin: origin.clone(),
                    });
                }
            }
        }
        led
    }

    async fn describe_source(&self, led: &[LedPartition]) -> Result<SourceCluster, Problem> {
        let client = self.revision.source.client().await?;
        let mut topics = Vec::from_iter(led.iter().map(|led| led.name.topic.to_string()));
        topics.dedup();
        let metadata =
            client.metadata(Some(&topics), false).await.map_err(|error| source_problem(&error))?;
        Ok(SourceCluster { client, metadata: Arc::new(metadata) })
    }

    /// Restarts each fetcher whose partitions or client have changed. If `cluster` is outdated because of
    /// `refresh_problem`, that problem is reported for the partitions that cannot be assigned.
    fn update_fetchers(
        &self,
        fetchers: &mut BTreeMap<String, RunningFetcher>,
        led: &[LedPartition],
        cluster: &SourceCluster,
        refresh_problem: Option<&Problem>,
    ) {
        let mut wanted = BTreeMap::<String, Vec<FetchAssignment>>::new();
        for partition in led {
            match assign(&cluster.metadata, partition) {
                Ok((address, assignment)) => wanted.entry(address).or_default().push(assignment),
                Err(problem) => {
                    self.set_problem(partition.id, refresh_problem.cloned().unwrap_or(problem));
                }
            }
        }
        fetchers.retain(|address, fetcher| {
            wanted.get(address) == Some(&fetcher.assignments)
                && Arc::ptr_eq(&fetcher.client, &cluster.client)
        });
        for (address, assignments) in wanted {
            fetchers
                .entry(address)
                .or_insert_with_key(|address| self.start_fetcher(cluster, address, assignments));
        }
    }

    fn start_fetcher(
        &self,
        cluster: &SourceCluster,
        address: &str,
        assignments: Vec<FetchAssignment>,
    ) -> RunningFetcher {
        let fetcher = Fetcher {
            runtime: self.tasks.runtime().clone(),
            source: SourceBroker {
                address: address.to_owned(),
                client: cluster.client.clone(),
                metadata: cluster.metadata.clone(),
                throttle: self.revision.throttle.clone(),
                metadata_refresh: self.metadata_refresh.clone(),
            },
            destination: self.destination.clone(),
            source_states: self.revision.source_states.clone(),
            gap_filler: self.gap_filler.clone(),
        };
        let scope = self.tasks.child();
        scope.spawn(fetcher.run(assignments.clone()));
        let client = cluster.client.clone();
        RunningFetcher { assignments, client, _cancellation: scope.cancel_on_drop() }
    }

    fn set_problem(&self, partition: PartitionId, problem: Problem) {
        self.revision.source_states.set(partition, SourceState::Problem(problem));
    }
}

/// Returns the address of the partition's leader in the source, and what to fetch from it.
fn assign(metadata: &Metadata, led: &LedPartition) -> Result<(String, FetchAssignment), Problem> {
    let address = metadata.leader(&led.name).map_err(|error| source_problem(&error))?;
    let topic = metadata.topic(&led.name.topic).map_err(|error| source_problem(&error))?;
    let topic_id = topic.id.map(|id| id.to_string()).unwrap_or_default();
    // The mirror supervisor reports which of the two has changed.
    if metadata.cluster_id.as_deref().unwrap_or_default() != led.origin.source_cluster_id
        || led.origin.is_recreated(&topic_id)
    {
        let message = format!("the source's cluster id or topic id has changed for {}", led.name);
        return Err(Kind::Passing.with_message(message));
    }
    let source = FetchTarget {
        partition: led.name.clone(),
        topic_id: topic.id,
        leader_epoch: topic.partitions[led.name.index as usize].leader_epoch,
    };
    Ok((address.to_owned(), FetchAssignment { id: led.id, leader_epoch: led.leader_epoch, source }))
}
