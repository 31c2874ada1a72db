//! Which replicas this broker runs: opening, updating, deleting and closing them.

use std::collections::BTreeMap;
use std::panic::resume_unwind;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use futures::{StreamExt, stream};
use millrace_disk::DiskFault;
use millrace_ids::{BrokerEpoch, Offset};
use millrace_journal::Error as JournalError;
use millrace_log::{FlushDepth, Log, LogConfig, LogError};
use millrace_metadata::ClusterState;
use millrace_metadata::settings::TopicSettings;
use millrace_replica::{Brokers, PartitionView, Replica};
use parking_lot::Mutex;

use crate::hosted::Hosted;
use crate::node::Node;
use crate::volume::{CleanShutdown, ReplicaFolder};
use crate::{Error, disk_health};

/// Syncs overlap, since most of each is a wait for the device.
const CONCURRENT_CLOSES: usize = 32;
const CONCURRENT_OPENS: usize = 8;
/// The pause after work that found no file descriptor or no space.
const RETRY_PAUSE: Duration = Duration::from_millis(500);

/// Starts to act on `state`, the first that holds this process. Until then no log was touched, so
/// a volume that the coordinator refuses stays as it was. Blocks.
pub(crate) fn begin(
    node: &Arc<Node>,
    state: &ClusterState,
    clean: Option<CleanShutdown>,
) -> Result<(), Error> {
    let folders = until_descriptors_suffice(node, || node.volume.replica_folders())?;
    for &folder in folders.iter().filter(|folder| !folder.is_deleted(state, node.id)) {
        // Any other error recurs when the log is opened.
        if let Err(error @ LogError::NewerFormat { .. }) =
            Log::check_format(node.disk.files.clone(), node.volume.path_of(folder))
        {
            return Err(Error::NewerFormat(error.to_string()));
        }
    }
    until_descriptors_suffice(node, || node.volume.remove_clean_shutdown())?;
    for folder in folders {
        if folder.is_deleted(state, node.id) {
            let node = node.clone();
            node.clone().spawn(async move { delete(&node, folder).await });
        }
    }
    let promised_ends = clean.map(|marker| marker.ends).unwrap_or_default();
    host(node, &ClusterState::default(), state, &promised_ends)
}

/// Repeats blocking work for as long as it fails for want of a file descriptor.
fn until_descriptors_suffice<T>(
    node: &Node,
    work: impl Fn() -> Result<T, Error>,
) -> Result<T, Error> {
    loop {
        let outcome = work();
        let (Err(Error::Io { cause, .. }) | Err(Error::Journal(JournalError::Io { cause, .. }))) =
            &outcome
        else {
            return outcome;
        };
        if DiskFault::classify(cause) != Some(DiskFault::OutOfDescriptors)
            || node.halt.is_cancelled()
        {
            return outcome;
        }
        thread::sleep(RETRY_PAUSE);
    }
}

/// Brings the replicas from `before` to `state`. Blocks.
pub(crate) fn update(
    node: &Arc<Node>,
    before: &ClusterState,
    state: &ClusterState,
) -> Result<(), Error> {
    let is_ours = |folder: &ReplicaFolder| {
        let assignment = state.partition(folder.partition).and_then(|p| p.assignment(node.id));
        assignment.is_some_and(|assignment| assignment.assigned_at == folder.assignment)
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
            !affects_all
                && (&old.config, &old.mirror_origin) == (&topic.config, &topic.mirror_origin)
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
            let settings =
                *by_factor.entry(partition.replication_factor()).or_insert_with_key(|&factor| {
                    TopicSettings::resolve(&state.spec().config, &topic.config, factor)
                });
            let (brokers, is_mirrored) = (brokers.clone(), topic.active_mirror().is_some());
            let view =
                PartitionView { partition: partition.clone(), settings, brokers, is_mirrored };
            if let Some(hosted) = node.replica(id) {
                hosted.with(node, |replica| replica.handle_view(view, node.clock.now()));
            } else {
                let folder = ReplicaFolder { partition: id, assignment: assignment.assigned_at };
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
    view: PartitionView,
    promised_end: Option<Offset>,
) -> Result<(), Error> {
    let log = open_log(node, folder, view.log_config(), promised_end);
    if let Err(error @ LogError::NewerFormat { .. }) = &log {
        return Err(Error::NewerFormat(error.to_string()));
    }
    let is_unopened = log.as_ref().is_err_and(|error| !error.is_fatal());
    let replica = Replica::new(folder.partition, node.id, log, view, node.clock.now());
    let hosted = Hosted::new(folder, replica, node.metrics.topics.traffic(folder.partition.topic));
    // Its first effects bring messages that look it up.
    node.replicas.write().insert(folder.partition, hosted.clone());
    hosted.with(node, |replica| replica.handle_coordinator_lost(node.contact.is_declared_lost()));
    if is_unopened {
        node.spawn(reopen(node.clone(), hosted, promised_end));
    }
    Ok(())
}

fn open_log(
    node: &Node,
    folder: ReplicaFolder,
    config: LogConfig,
    promised_end: Option<Offset>,
) -> Result<Log, LogError> {
    let (files, path) = (node.disk.files.clone(), node.volume.path_of(folder));
    let log =
        Log::open_with_memory(files, path.clone(), config, node.pools.producer_state.clone())?;
    // The coordinator took the marker's word that this replica holds what it acknowledged.
    match promised_end.filter(|&end| end > log.end_offset()) {
        Some(end) => Err(LogError::Corrupt {
            path,
            reason: format!("it ends at {}, and ended at {end} at shutdown", log.end_offset()),
        }),
        None => Ok(log),
    }
}

/// Opens a sound log that could not be opened or changed for want of file descriptors or space.
pub(crate) async fn reopen(node: Arc<Node>, hosted: Arc<Hosted>, promised_end: Option<Offset>) {
    tokio::time::sleep(RETRY_PAUSE).await;
    let open = move |node: &Node, folder, config| open_log(node, folder, config, promised_end);
    provide_log(&node, &hosted, open).await;
}

/// Replaces a failed log with an empty one, which then fills from the leader. The failed log's
/// segments stay until it has, in case the leader's copy is corrupt.
pub(crate) async fn rebuild(node: Arc<Node>, hosted: Arc<Hosted>) {
    tracing::warn!(partition = %hosted.id(), "setting the failed replica aside to copy the leader's");
    let set_aside = |node: &Node, folder, config| {
        let (files, path) = (node.disk.files.clone(), node.volume.path_of(folder));
        Log::move_to_salvage(files, path, config, node.pools.producer_state.clone())
    };
    provide_log(&node, &hosted, set_aside).await;
}

/// Gives a replica the log that it waits for, and tries again after each error that is not fatal.
async fn provide_log(
    node: &Arc<Node>,
    hosted: &Arc<Hosted>,
    open: impl Fn(&Node, ReplicaFolder, LogConfig) -> Result<Log, LogError> + Copy + Send + 'static,
) {
    while let Some(config) =
        hosted.with(node, |replica| (!replica.is_closed()).then(|| replica.view().log_config()))
    {
        let (opener, folder) = (node.clone(), hosted.folder);
        let log = node.disk.write(move || open(&opener, folder, config)).await;
        if let Err(error @ LogError::NewerFormat { .. }) = &log {
            return node.fail(Error::NewerFormat(error.to_string()));
        }
        let is_final = log.as_ref().err().is_none_or(LogError::is_fatal);
        hosted.with(node, |replica| replica.handle_rebuilt(log, node.clock.now()));
        if is_final {
            return;
        }
        tokio::time::sleep(RETRY_PAUSE).await;
    }
}

async fn delete(node: &Node, folder: ReplicaFolder) {
    loop {
        let (files, path) = (node.disk.files.clone(), node.volume.path_of(folder));
        let removed = node.disk.write(move || {
            Log::destroy(&*files, &path)?;
            // The topic's folder goes with its last replica.
            _ = path.parent().map(std::fs::remove_dir);
            Ok::<_, LogError>(())
        });
        match removed.await {
            Ok(()) => return,
            Err(LogError::OutOfDescriptors(_)) => tokio::time::sleep(RETRY_PAUSE).await,
            Err(error) => {
                return tracing::warn!(%error, "a deleted replica's files stay until the next start");
            }
        }
    }
}

/// Closes and syncs every replica, and leaves the clean-shutdown marker if all of them are whole.
pub(crate) async fn end(node: &Arc<Node>, epoch: BrokerEpoch) -> Result<(), Error> {
    let closes = stream::iter(node.all_replicas()).map(|hosted| {
        let node = node.clone();
        async move {
            let Some(mut log) = hosted.close(&node).await else { return Ok(None) };
            if let Some(job) = log.plan_flush(FlushDepth::Checkpoint) {
                log.finish_flush(node.disk.write(|| job.run()).await?);
            }
            Ok(Some((hosted.folder, log.end_offset())))
        }
    });
    let closed: Vec<Result<_, LogError>> =
        closes.buffer_unordered(CONCURRENT_CLOSES).collect().await;
    let closed = closed.into_iter().collect::<Result<Option<BTreeMap<_, _>>, _>>();
    let Some(mut ends) = closed.map_err(Error::Unflushed)? else {
        tracing::warn!("a replica has failed, so this shutdown does not count as clean");
        return Ok(());
    };
    ends.retain(|_, end| *end > Offset(0));
    let (writer, marker) = (node.clone(), CleanShutdown { epoch, ends });
    let write_marker = move || match writer.volume.write_clean_shutdown(&marker) {
        Err(Error::Journal(error)) if error.is_out_of_space() => {
            disk_health::release_reserve(&writer);
            writer.volume.write_clean_shutdown(&marker)
        }
        written => written,
    };
    node.disk.write(write_marker).await
}
