//! The brokers' racks. Brokers cannot ask Kubernetes, so the operator tells the coordinator.

use std::collections::BTreeMap;

use k8s_openapi::api::apps::v1::StatefulSet;
use k8s_openapi::api::core::v1::Node;
use kube::{Api, ResourceExt};
use millrace_crds::StreamCluster;
use millrace_metadata::proto::broker_registration::Status;
use millrace_rpc::proto::DescribeResponse;

use super::pods::{self, Pods};
use crate::context::Context;

/// On the StatefulSet. It keeps the racks that the coordinator was last told, so that a broker
/// whose pod is being replaced keeps its rack even if the operator restarts meanwhile.
const ANNOTATION: &str = "millrace.dev/racks";

pub(super) const NODES_FORBIDDEN_WARNING: &str =
    "the operator may not read nodes, so replicas are placed without regard to racks";

/// The racks by broker id. `None` means a node without the label. A broker that was never scheduled
/// has no entry.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Racks(pub BTreeMap<i32, Option<String>>);

/// What the node of one broker says about its rack.
#[derive(PartialEq, Eq)]
pub(super) enum NodeRack {
    /// The operator may not read nodes.
    Forbidden,
    NodeGone,
    Label(Option<String>),
}

/// Reads the node of each broker that is scheduled. The keys are broker ids.
pub(super) async fn observe(
    cluster: &StreamCluster,
    context: &Context,
    pods: &Pods,
) -> kube::Result<BTreeMap<i32, NodeRack>> {
    let nodes = Api::<Node>::all(context.client.clone());
    let mut racks = BTreeMap::new();
    for (&id, pod) in &pods.brokers {
        let Some(name) = pods::node(pod) else { continue };
        let rack = match nodes.get_metadata_opt(name).await {
            Ok(Some(node)) => {
                let label = node.labels().get(&cluster.spec.rack.topology_key);
                NodeRack::Label(label.filter(|rack| !rack.is_empty()).cloned())
            }
            Ok(None) => NodeRack::NodeGone,
            Err(kube::Error::Api(status)) if status.code == 403 => NodeRack::Forbidden,
            Err(error) => return Err(error),
        };
        racks.insert(id, rack);
    }
    Ok(racks)
}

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
    pub(super) fn updated(&self, nodes: &BTreeMap<i32, NodeRack>, broker_count: i32) -> Self {
        let mut racks = self.0.clone();
        for (&id, node) in nodes {
            match node {
                NodeRack::Forbidden => _ = racks.entry(id).or_default(),
                NodeRack::NodeGone => {}
                NodeRack::Label(rack) => _ = racks.insert(id, rack.clone()),
            }
        }
        racks.retain(|id, _| *id < broker_count);
        Self(racks)
    }

    pub(super) fn known(&self) -> impl Iterator<Item = (i32, String)> {
        self.0.iter().filter_map(|(id, rack)| Some((*id, rack.clone()?)))
    }

    /// Whether the cluster is bootstrapped, and the rack is known for each broker that could get a
    /// replica.
    pub(super) fn cover(&self, described: &DescribeResponse) -> bool {
        let mut brokers = described.brokers.iter().filter_map(|entry| entry.broker.as_ref());
        described.cluster_id.is_some()
            && brokers.all(|broker| {
                self.0.contains_key(&broker.id)
                    || broker.id.unsigned_abs() >= described.broker_count
                    || broker.status() == Status::Dead
            })
    }

    /// Warns of placements that survive fewer failures than the replication factor suggests.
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
