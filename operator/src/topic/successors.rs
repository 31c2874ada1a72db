//! Finds the StreamTopic that takes over the topic of a deleted one, as after a rename.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use kube::ResourceExt;
use millrace_crds::{StreamCluster, StreamTopic};
use tokio::sync::Mutex;

use crate::attachment::is_attached;
use crate::context::Context;
use crate::sharing;

/// Thousands of topics may be deleted together, and one list serves all of them for this long.
const LIST_LIFE: Duration = Duration::from_secs(10);

/// For each namespace, the StreamTopics that the API server last listed, and the time of that list.
#[derive(Default)]
pub(crate) struct Lists(Mutex<BTreeMap<String, (Instant, Vec<StreamTopic>)>>);

pub(crate) fn is_successor(
    other: &StreamTopic,
    deleted: &StreamTopic,
    cluster: &StreamCluster,
) -> bool {
    share_name(other, deleted)
        && other.metadata.uid != deleted.metadata.uid
        && other.metadata.deletion_timestamp.is_none()
        && is_attached(other, cluster)
        && sharing::may_keep_topic(
            cluster,
            &other.namespace().unwrap_or_default(),
            &other.topic_name(),
        )
}

pub(crate) fn share_name(one: &StreamTopic, other: &StreamTopic) -> bool {
    fn name(topic: &StreamTopic) -> Option<&String> {
        topic.spec.topic_name.as_ref().or(topic.metadata.name.as_ref())
    }
    name(one) == name(other)
}

/// Asks the API server, in case the cache misses a successor because its watch has stalled.
pub(crate) async fn is_listed(
    deleted: &StreamTopic,
    cluster: &StreamCluster,
    context: &Context,
) -> kube::Result<bool> {
    let allowed = cluster.spec.allowed_namespaces.iter().map(|entry| entry.name.clone());
    let mut namespaces = BTreeSet::from_iter(allowed.chain(cluster.namespace()));
    namespaces.retain(|namespace| {
        context.topics.covers(namespace)
            && sharing::may_keep_topic(cluster, namespace, &deleted.topic_name())
    });
    let mut lists = context.topic_lists.0.lock().await;
    lists.retain(|_, (listed, _)| listed.elapsed() < LIST_LIFE);
    for namespace in namespaces {
        if !lists.contains_key(&namespace) {
            let listed =
                context.api_in::<StreamTopic>(&namespace).list(&Default::default()).await?;
            lists.insert(namespace.clone(), (Instant::now(), listed.items));
        }
        for other in
            lists[&namespace].1.iter().filter(|other| is_successor(other, deleted, cluster))
        {
            // The resource may have been deleted since it was listed.
            let now = context.api_beside::<StreamTopic>(other).get_opt(&other.name_any()).await?;
            if now.is_some_and(|other| is_successor(&other, deleted, cluster)) {
                return Ok(true);
            }
        }
    }
    Ok(false)
}
