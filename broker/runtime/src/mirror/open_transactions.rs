//! Aborts the transactions that the source left open in a promoted partition.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use millrace_ids::{BrokerId, LeaderEpoch, PartitionId};
use millrace_metadata::ClusterState;
use millrace_runtime::Runtime;

use crate::clock::BrokerClock;
use crate::metadata_cache::MetadataCache;
use crate::replica::Replicas;

const RETRY_PAUSE: Duration = Duration::from_secs(1);

/// Handles each promoted partition once in each leader epoch in which this broker leads it.
pub(crate) async fn abort_transactions_after_promotion(
    runtime: Arc<dyn Runtime>,
    clock: Arc<BrokerClock>,
    metadata: Arc<MetadataCache>,
    replicas: Arc<Replicas>,
) {
    let abort = |partition| {
        let replica = replicas.get(partition)?;
        replica.with(|replica| replica.handle_promoted(clock.now(), clock.timestamp())).ok()
    };
    let mut images = metadata.subscribe();
    let mut handled = BTreeSet::new();
    loop {
        let image = images.borrow_and_update().clone();
        let leaderships = promoted_leaderships(&image, metadata.broker_id());
        handled.retain(|leadership| leaderships.contains(leadership));
        for &leadership @ (partition, _) in &leaderships {
            if !handled.contains(&leadership)
                && let Some(count) = abort(partition)
            {
                if count > 0 {
                    tracing::info!(%partition, count, "aborted the source's open transactions");
                }
                handled.insert(leadership);
            }
            tokio::task::consume_budget().await;
        }
        tokio::select! {
            biased;
            _ = images.changed() => {}
            () = runtime.sleep(RETRY_PAUSE), if handled.len() < leaderships.len() => {}
        }
    }
}

fn promoted_leaderships(
    image: &ClusterState,
    broker_id: BrokerId,
) -> BTreeSet<(PartitionId, LeaderEpoch)> {
    image
        .topics()
        .filter(|topic| topic.mirror_origin.is_some() && topic.active_mirror().is_none())
        .flat_map(|topic| topic.partitions_by_id())
        .filter(|(_, partition)| partition.leader == Some(broker_id))
        .map(|(id, partition)| (id, partition.leader_epoch))
        .collect()
}
