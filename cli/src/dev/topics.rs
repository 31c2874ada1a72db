//! Does for the manifests' topics what the operator does for resources.

use std::time::Duration;

use millrace_rpc::proto::{ApplyTopicRequest, NewTopic, ReleaseTopicRequest};
use tokio::time::{Instant, sleep};

use super::plan::PlannedTopic;
use crate::failure::Failure;
use crate::link::Link;

const RETRY_PAUSE: Duration = Duration::from_millis(20);
const PATIENCE: Duration = Duration::from_secs(10);

/// Also releases the topics whose resources are no longer given. It never deletes one.
pub(super) async fn apply(link: &Link, topics: &[PlannedTopic]) -> Result<(), Failure> {
    for owned in link.describe().await?.owned_topics {
        let is_declared = |PlannedTopic { declared, owner, .. }: &PlannedTopic| {
            let stored = owned.owner.as_ref().map(|stored| (&stored.namespace, &stored.name));
            declared.name == owned.name && stored == Some((&owner.namespace, &owner.name))
        };
        if !topics.iter().any(is_declared) {
            let request = &ReleaseTopicRequest { id: owned.id, owner: owned.owner, delete: false };
            link.release_topic(request).await?;
        }
    }
    for topic in topics {
        let declared = topic.declared.clone();
        let request = &ApplyTopicRequest {
            topic: Some(NewTopic {
                name: declared.name,
                partitions: declared.partitions,
                replication_factor: declared.replication_factor,
                config: declared.config,
                assignments: Vec::new(),
            }),
            owner: Some(topic.owner.clone().into()),
        };
        link.apply_topic(request, &topic.origin).await?;
    }
    Ok(())
}

/// After a crash, elections by log follow the brokers' registrations. A partition that cannot get
/// a leader must not keep the rest from being used.
pub(super) async fn await_leaders(link: &Link) -> Result<(), Failure> {
    let deadline = Instant::now() + PATIENCE;
    loop {
        match link.describe().await?.offline_partitions {
            0 => return Ok(()),
            partitions if Instant::now() >= deadline => {
                tracing::warn!(partitions, "some partitions have no leader");
                return Ok(());
            }
            _ => sleep(RETRY_PAUSE).await,
        }
    }
}
