//! Applies the StreamTopics in the manifests, as the operator would.

use std::time::Duration;

use millrace_rpc::proto::{ApplyTopicRequest, NewTopic, ReleaseTopicRequest};
use tokio::time::{Instant, sleep};

use super::plan::PlannedTopic;
use crate::admin::AdminClient;
use crate::failure::Failure;

const POLL_INTERVAL: Duration = Duration::from_millis(20);
const ELECTION_TIMEOUT: Duration = Duration::from_secs(10);

/// Applies the topics, and releases those that are no longer in the manifests. No topic is deleted.
pub(super) async fn apply(admin: &AdminClient, topics: &[PlannedTopic]) -> Result<(), Failure> {
    for owned in admin.describe().await?.owned_topics {
        let is_declared = |PlannedTopic { declared, owner, .. }: &PlannedTopic| {
            let stored = owned.owner.as_ref().map(|stored| (&stored.namespace, &stored.name));
            declared.name == owned.name && stored == Some((&owner.namespace, &owner.name))
        };
        if !topics.iter().any(is_declared) {
            let request = &ReleaseTopicRequest { id: owned.id, owner: owned.owner, delete: false };
            admin.release_topic(request).await?;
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
        admin.apply_topic(request, &topic.origin).await?;
    }
    Ok(())
}

/// Waits until every partition has a leader, because after a crash the elections happen only once
/// the brokers have registered. The wait is limited, so that one offline partition does not block
/// the use of the others.
pub(super) async fn await_leaders(admin: &AdminClient) -> Result<(), Failure> {
    let deadline = Instant::now() + ELECTION_TIMEOUT;
    loop {
        match admin.describe().await?.offline_partitions {
            0 => return Ok(()),
            partitions if Instant::now() >= deadline => {
                tracing::warn!(partitions, "some partitions have no leader");
                return Ok(());
            }
            _ => sleep(POLL_INTERVAL).await,
        }
    }
}
