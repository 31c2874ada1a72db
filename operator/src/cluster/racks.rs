//! Where the brokers run. They cannot ask Kubernetes, so the operator tells the coordinator.

use std::collections::BTreeMap;

use k8s_openapi::api::apps::v1::StatefulSet;
use k8s_openapi::api::core::v1::Node;
use kube::{Api, ResourceExt};
use millrace_crds::StreamCluster;
use millrace_metadata::proto::broker_registration::Status;
use millrace_rpc::proto::DescribeResponse;

use super::pods::{self, Pods};
use crate::context::Context;

/// On the StatefulSet: what the coordinator was last told, so that a broker which is between pods
/// keeps its rack even if the operator restarts meanwhile.
const ANNOTATION: &str = "millrace.dev/racks";

pub(super) const BLIND: &str =
    "the operator may not read nodes, so replicas are placed without regard to racks";

/// By broker id. `None` is a node without the label; a broker never scheduled has no entry.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Racks(pub BTreeMap<i32, Option<String>>);

impl Racks {
    pub(super) fn recorded(brokers: &StatefulSet) -> Self {
        let text = brokers.annotations().get(ANNOTATION);
        Self(text.and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default())
    }

    pub(super) fn record(&self, brokers: &mut StatefulSet) {
        let text = serde_json::to_string(&self.0).expect("integers and strings are JSON");
        brokers.annotations_mut().insert(ANNOTATION.to_owned(), text);
    }

    /// These racks, updated from the nodes that the pods are on now.
    pub(super) async fn located(
        &self,
        cluster: &StreamCluster,
        pods: &Pods,
        context: &Context,
    ) -> kube::Result<Self> {
        let nodes = Api::<Node>::all(context.client.clone());
        let mut racks = self.0.clone();
        for (id, pod) in &pods.brokers {
            let Some(name) = pods::node(pod) else { continue };
            let node = nodes.get_metadata_opt(name).await;
            let is_denied = matches!(&node, Err(kube::Error::Api(status)) if status.code == 403);
            context.memory(cluster).lock().is_denied_nodes = is_denied;
            if is_denied {
                racks.entry(*id).or_default();
            } else if let Some(node) = node? {
                let rack = node.labels().get(&cluster.spec.rack.topology_key);
                racks.insert(*id, rack.filter(|rack| !rack.is_empty()).cloned());
            }
        }
        racks.retain(|id, _| *id < cluster.spec.replicas);
        Ok(Self(racks))
    }

    pub(super) fn known(&self) -> impl Iterator<Item = (i32, String)> {
        self.0.iter().filter_map(|(id, rack)| Some((*id, rack.clone()?)))
    }

    /// Whether the cluster is founded, and each broker that could be given a replica is located.
    pub(super) fn cover(&self, described: &DescribeResponse) -> bool {
        let mut brokers = described.brokers.iter().filter_map(|it| it.broker.as_ref());
        described.cluster_id.is_some()
            && brokers.all(|broker| {
                self.0.contains_key(&broker.id)
                    || broker.id.unsigned_abs() >= described.broker_count
                    || broker.status() == Status::Dead
            })
    }

    /// Placements that survive less than the replication factor suggests.
    pub(super) fn warnings(&self, cluster: &StreamCluster, pods: &Pods) -> Vec<String> {
        let mut warnings = Vec::new();
        let unlabelled = self.0.iter().find(|(_, rack)| rack.is_none());
        if let (Some((id, _)), Some(_)) = (unlabelled, self.known().next()) {
            let key = &cluster.spec.rack.topology_key;
            warnings
                .push(format!("broker {id} has no rack, since its node lacks the label {key:?}"));
        }
        let mut first_on = BTreeMap::new();
        warnings.extend(pods.brokers.iter().find_map(|(id, pod)| {
            let node = pods::node(pod)?;
            let other = first_on.insert(node, id)?;
            Some(format!(
                "brokers {other} and {id} share the node {node:?}, and would fail together"
            ))
        }));
        warnings
    }
}
