//! Releases topics whose resource went without the operator seeing it go. Their data stays.

use kube::ResourceExt;
use kube::runtime::reflector::ObjectRef;
use millrace_crds::{StreamCluster, StreamTopic};
use millrace_rpc::proto::{DescribeResponse, ReleaseTopicRequest};

use crate::context::Context;
use crate::link::Link;
use crate::topic::is_attached;

pub(super) async fn sweep(
    cluster: &StreamCluster,
    context: &Context,
    link: &Link,
    described: &DescribeResponse,
) -> kube::Result<()> {
    for owned in &described.owned_topics {
        let Some(owner) = &owned.owner else { continue };
        // Whatever its uid: a resource made anew under the same name succeeds the owner.
        let claims = |it: &StreamTopic| is_attached(it, cluster) && it.topic_name() == owned.name;
        let cached = context.topics.get(&ObjectRef::new(&owner.name).within(&owner.namespace));
        if cached.is_some_and(|it| claims(&it))
            || context.api_beside(cluster).get_opt(&owner.name).await?.is_some_and(|it| claims(&it))
        {
            continue;
        }
        let request =
            ReleaseTopicRequest { id: owned.id, owner: owned.owner.clone(), delete: false };
        if !link.release_topic(request).await.is_ok_and(|result| result.refusal.is_none()) {
            // The next pass finds it again, and the coordinator's health is reported elsewhere.
            break;
        }
        let (namespace, cluster) = (cluster.namespace(), cluster.name_any());
        tracing::info!(
            namespace,
            cluster,
            topic = owned.name,
            "released a topic whose resource is gone"
        );
    }
    Ok(())
}
