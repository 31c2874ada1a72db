//! Which replicas this broker runs: opening, updating, deleting and closing them.

use std::collections::BTreeMap;
use std::panic::resume_unwind;
use std::sync::Arc;
use std::thread;

use futures::{StreamExt, stream};
use millrace_cluster::settings::TopicSettings;
use millrace_cluster::{BrokerEpoch, ClusterState, Offset};
use millrace_log::{Log, LogError, SyncDepth};
use millrace_replica::{Brokers, Replica, View};
use parking_lot::Mutex;

use crate::Error;
use crate::hosted::Hosted;
use crate::node::Node;
use crate::volume::{CleanShutdown, ReplicaFolder};

/// Syncs overlap, since most of each is a wait for the device.
const CONCURRENT_CLOSES: usize = 32;
const CONCURRENT_OPENS: usize = 8;

/// Starts to act on `state`, the first that holds this process. Until then no log was touched, so
/// a volume that the coordinator refuses stays as it was. Blocks.
pub(crate) fn begin(
    node: &Arc<Node>,
    state: &ClusterState,
    clean: Option<CleanShutdown>,
) -> Result<(), Error> {
    node.volume.remove_clean_shutdown()?;
    for folder in node.volume.replica_folders()? {
        if folder.is_deleted(state, node.id) {
            let node = node.clone();
            node.clone().spawn(async move { delete(&node, folder).await });
        }
    }
    let promised_ends = clean.map(|marker| marker.ends).unwrap_or_default();
    host(node, &ClusterState::default(), state, &promised_ends)
}

/// Brings the replicas from `before` to `state`. Blocks.
pub(crate) fn update(
    node: &Arc<Node>,
    before: &ClusterState,
    state: &ClusterState,
) -> Result<(), Error> {
    let is_ours = |folder: &ReplicaFolder| {
        let assignment = state.partition(folder.partition).and_then(|p| p.assignment(node.id));
        assignment.is_some_and(|assignment| assignment.since == folder.assignment)
    };
    let gone: Vec<_> = node.replicas.write().extract_if(|_, h| !is_ours(&h.folder)).collect();
    for (_, hosted) in gone {
        // Its role ends now, before a later assignment of the same partition can take one.
        _ = hosted.with(node, |replica| replica.poll_close(node.clock.now()));
        let (node, is_deleted) = (node.clone(), hosted.folder.is_deleted(state, node.id));
        node.clone().spawn(async move {
            hosted.close(&node).await;
            if is_deleted {
                delete(&node, hosted.folder).await;
            }
        });
    }
    node.metrics.topics.forget_deleted(state);
    host(node, before, state, &BTreeMap::new())
}

fn host(
    node: &Arc<Node>,
    before: &ClusterState,
    state: &ClusterState,
    promised_ends: &BTreeMap<ReplicaFolder, Offset>,
) -> Result<(), Error> {
    let mut unopened = Vec::new();
    let brokers: Brokers = Arc::new(state.brokers().map(|b| (b.id, b.clone())).collect());
    let affects_all = before.spec() != state.spec() || before.brokers().ne(state.brokers());
    for topic in state.topics() {
        let old = before.topic(topic.id).filter(|old| {
            !affects_all && (&old.config, &old.mirrored) == (&topic.config, &topic.mirrored)
        });
        if old.is_some_and(|old| Arc::ptr_eq(old, topic)) {
            continue;
        }
        let mut by_factor = BTreeMap::new();
        for (id, partition) in topic.partitions_by_id() {
            let Some(assignment) = partition.assignment(node.id) else { continue };
            if old.and_then(|old| old.partition(id.index)) == Some(partition) {
                continue;
            }
            let settings = *by_factor.entry(partition.factor()).or_insert_with_key(|&factor| {
                TopicSettings::resolve(&state.spec().config, &topic.config, factor)
            });
            let (brokers, is_mirrored) = (brokers.clone(), topic.held().is_some());
            let view = View { partition: partition.clone(), settings, brokers, is_mirrored };
            if let Some(hosted) = node.replica(id) {
                hosted.with(node, |replica| replica.handle_view(view, node.clock.now()));
            } else {
                let folder = ReplicaFolder { partition: id, assignment: assignment.since };
                unopened.push((folder, view));
            }
        }
    }
    let thread_count = unopened.len().min(CONCURRENT_OPENS);
    let unopened = Mutex::new(unopened);
    let open_some = || {
        let next = || unopened.lock().pop();
        while let Some((folder, view)) = next() {
            open(node, folder, view, promised_ends.get(&folder).copied())?;
        }
        Ok(())
    };
    thread::scope(|scope| {
        let threads: Vec<_> = (0..thread_count).map(|_| scope.spawn(open_some)).collect();
        threads
            .into_iter()
            .try_for_each(|it| it.join().unwrap_or_else(|panic| resume_unwind(panic)))
    })
}

fn open(
    node: &Arc<Node>,
    folder: ReplicaFolder,
    view: View,
    promised_end: Option<Offset>,
) -> Result<(), Error> {
    let path = node.volume.path_of(folder);
    let log = Log::open(node.disk.files.clone(), path.clone(), view.log_config());
    // The log is sound, and must not be taken for failed and discarded.
    let log = match log {
        Err(error) if !error.is_fatal() => return Err(Error::Unopened(error)),
        log => log,
    };
    // The coordinator took the marker's word that this replica holds what it acknowledged.
    let log = log.and_then(|log| match promised_end.filter(|&end| end > log.end_offset()) {
        Some(end) => Err(LogError::Corrupt {
            path,
            reason: format!("it ends at {}, and ended at {end} at shutdown", log.end_offset()),
        }),
        None => Ok(log),
    });
    let replica = Replica::new(folder.partition, node.id, log, view, node.clock.now());
    let hosted = Hosted::new(folder, replica, node.metrics.topics.traffic(folder.partition.topic));
    // Its first effects bring messages that look it up.
    node.replicas.write().insert(folder.partition, hosted.clone());
    hosted.with(node, |replica| replica.handle_coordinator_lost(node.contact.is_declared_lost()));
    Ok(())
}

async fn delete(node: &Node, folder: ReplicaFolder) {
    let (files, path) = (node.disk.files.clone(), node.volume.path_of(folder));
    let removed = node.disk.write(move || {
        Log::destroy(&*files, &path)?;
        // The topic's folder goes with its last replica.
        _ = path.parent().map(std::fs::remove_dir);
        Ok::<_, LogError>(())
    });
    if let Err(error) = removed.await {
        tracing::warn!(%error, "a deleted replica's files stay until the next start");
    }
}

/// Replaces a failed log with an empty one, which then fills from the leader.
pub(crate) async fn rebuild(node: Arc<Node>, hosted: Arc<Hosted>) {
    tracing::warn!(partition = %hosted.id(), "discarding the failed replica to copy the leader's");
    let (files, path) = (node.disk.files.clone(), node.volume.path_of(hosted.folder));
    let config = hosted.with(&node, |replica| replica.view().log_config());
    let empty = move || Log::destroy(&*files, &path).and_then(|()| Log::open(files, path, config));
    let log = node.disk.write(empty).await;
    hosted.with(&node, |replica| replica.handle_rebuilt(log, node.clock.now()));
}

/// Closes and syncs every replica, and leaves the clean-shutdown marker if all of them are whole.
pub(crate) async fn end(node: &Arc<Node>, epoch: BrokerEpoch) -> Result<(), Error> {
    let closes = stream::iter(node.all_replicas()).map(|hosted| {
        let node = node.clone();
        async move {
            let Some(mut log) = hosted.close(&node).await else { return Ok(None) };
            if let Some(job) = log.plan_sync(SyncDepth::Checkpoint) {
                log.finish_sync(node.disk.write(|| job.run()).await?);
            }
            Ok(Some((hosted.folder, log.end_offset())))
        }
    });
    let closed: Vec<Result<_, LogError>> =
        closes.buffer_unordered(CONCURRENT_CLOSES).collect().await;
    let closed = closed.into_iter().collect::<Result<Option<BTreeMap<_, _>>, _>>();
    let Some(mut ends) = closed.map_err(Error::Unsynced)? else {
        tracing::warn!("a replica has failed, so this shutdown does not count as clean");
        return Ok(());
    };
    ends.retain(|_, end| *end > Offset(0));
    let (writer, marker) = (node.clone(), CleanShutdown { epoch, ends });
    node.disk.write(move || writer.volume.write_clean_shutdown(&marker)).await
}
