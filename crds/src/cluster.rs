//! StreamCluster: a set of brokers and their coordinators.

use std::collections::BTreeMap;
use std::fmt::Display;

use k8s_openapi::api::core::v1::{Affinity, PodTemplateSpec, ResourceRequirements, Toleration};
use kube::CustomResource;
use millrace_metadata::object_storage::ObjectStorageSpec;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::status::CommonStatus;
use crate::{
    AllowedNamespace, Balancing, Certificates, CertificatesStatus, ClientQuota, DeletionPolicy,
    Embedded, Listener, ListenerStatus, LossStatus, MovesStatus, NetworkPolicySpec, ObjectStorage,
    ObjectStorageStatus, RawConfig, Recovery, Restore, Size, Upgrade, VersionsStatus,
};

/// The desired state of the cluster.
#[derive(CustomResource, JsonSchema, Serialize, Deserialize, Clone, Debug, PartialEq)]
#[kube(
    group = "millrace.dev",
    version = "v1",
    kind = "StreamCluster",
    namespaced,
    category = "millrace",
    status = "StreamClusterStatus",
    derive = "PartialEq",
    doc = "A Millrace cluster: brokers that speak the Kafka protocol, and their coordinators.",
    scale(
        spec_replicas_path = ".spec.replicas",
        status_replicas_path = ".status.replicas",
        label_selector_path = ".status.selector"
    ),
    validation = Rule::new("self.metadata.name.matches('^[a-z]([-a-z0-9]{0,38}[a-z0-9])?$')")
        .message(StreamCluster::NAME_RULE),
    validation = Rule::new(
        "!has(self.spec.allowedNamespaces) || size(self.spec.allowedNamespaces) == 0 || \
         (has(self.spec.listeners) && size(self.spec.listeners) > 0 && \
         self.spec.listeners.all(listener, has(listener.authentication) && \
         listener.authentication.type != 'None'))"
    )
    .message("allowedNamespaces needs listeners that all authenticate")
    .field_path(".spec.allowedNamespaces"),
    validation = Rule::new("!has(self.spec.restore) || has(self.spec.objectStorage)")
        .message("restore needs objectStorage, which names the bucket to restore from")
        .field_path(".spec.restore"),
    printcolumn(
        name = "Ready",
        type_ = "string",
        json_path = ".status.conditions[?(@.type==\"Ready\")].status"
    ),
    printcolumn(name = "Brokers", type_ = "integer", json_path = ".spec.replicas"),
    printcolumn(name = "Available", type_ = "integer", json_path = ".status.readyReplicas"),
    printcolumn(
        name = "Bootstrap",
        type_ = "string",
        json_path = ".status.listeners[0].bootstrapServers"
    ),
    printcolumn(
        name = "Reason",
        type_ = "string",
        json_path = ".status.conditions[?(@.type==\"Ready\")].reason"
    ),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"),
    printcolumn(
        name = "Message",
        type_ = "string",
        json_path = ".status.conditions[?(@.type==\"Ready\")].message",
        priority = "1"
    )
)]
#[serde(rename_all = "camelCase", default)]
pub struct StreamClusterSpec {
    /// The number of brokers. A broker is drained before it is removed, so the number cannot fall
    /// below any topic's replication factor.
    #[schemars(range(min = 1, max = 1000))]
    pub replicas: i32,
    /// The image of the brokers and coordinators. Defaults to the operator's own image. A change
    /// causes a rolling restart of the brokers. An image that is too old for the format level is
    /// rejected.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(regex(pattern = "^[!-~]+$"))]
    pub image: Option<String>,
    /// When an upgrade to a new release is finalized.
    pub upgrade: Upgrade,
    /// The volume of each broker.
    pub storage: Storage,
    /// The bucket that holds the topics' history and a continuous backup. Adding it needs no
    /// restart. Deleting the StreamCluster leaves the bucket alone.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub object_storage: Option<ObjectStorage>,
    /// Starts a new cluster from the last complete backup in `objectStorage.url`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub restore: Option<Restore>,
    /// Cluster settings under Kafka's names, as strings, numbers or booleans. A change needs no
    /// restart.
    #[serde(skip_serializing_if = "RawConfig::is_empty")]
    pub config: RawConfig,
    /// The listeners to which clients connect. The default is one internal listener named `plain`,
    /// on port 9092, without TLS or authentication. Adding or removing a listener causes a rolling
    /// restart of the brokers.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 16), extend(
        "x-kubernetes-list-type" = "map",
        "x-kubernetes-list-map-keys" = ["name"],
        "x-kubernetes-validations" = [{
            "rule": "self.all(a, self.exists_one(b, a.port == b.port))",
            "message": "each listener needs a port of its own"
        }]
    ))]
    pub listeners: Vec<Listener>,
    /// The users to whom ACLs do not apply, without the `User:` prefix. `ANONYMOUS` stands for
    /// every client that has not authenticated.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 100), inner(regex(pattern = "^[^:*]{1,255}$")))]
    pub super_users: Vec<String>,
    /// Byte-rate quotas by `client.id`. A user's own quota takes precedence.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 1000))]
    pub client_quotas: Vec<ClientQuota>,
    /// The other namespaces whose StreamTopics and StreamUsers may use this cluster, and the names
    /// that they may use. Every listener must require authentication. Removing an entry revokes the
    /// namespace's users and deletes nothing.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 1000), extend(
        "x-kubernetes-list-type" = "map",
        "x-kubernetes-list-map-keys" = ["name"]
    ))]
    pub allowed_namespaces: Vec<AllowedNamespace>,
    /// How the certificates that clients hold are rotated.
    pub certificates: Certificates,
    /// Which pods may reach the listeners and the metrics. The internal ports admit only the
    /// cluster's own pods and the operator.
    pub network_policy: NetworkPolicySpec,
    /// How brokers are grouped into racks. A partition's replicas go to different racks.
    pub rack: Rack,
    /// Whether replicas are reassigned to balance the brokers, and the throttle for all
    /// reassignments.
    pub balancing: Balancing,
    /// The coordinators, which do the job of Kafka's controller: they monitor the brokers and elect
    /// leaders.
    pub coordinator: CoordinatorSpec,
    /// Administrator overrides, which give up volumes or records so that the cluster can stop
    /// waiting for them. `status.recovery` shows what to write here. An entry that has taken effect
    /// has no further effect, and may stay.
    #[serde(skip_serializing_if = "Recovery::is_empty")]
    pub recovery: Recovery,
    /// The compute resources of each broker. By default a broker requests 250m CPU and 512Mi of
    /// memory, and has no limit.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub resources: Option<ResourceRequirements>,
    /// The labels that a node must have to run a broker or a coordinator.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub node_selector: BTreeMap<String, String>,
    /// The taints that brokers and coordinators tolerate.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub tolerations: Vec<Toleration>,
    /// The brokers' affinity, as in `kubectl explain pod.spec.affinity`. Without a
    /// `podAntiAffinity` here, brokers prefer different nodes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub affinity: Option<Embedded<Affinity>>,
    /// Overrides that are merged last into the brokers' pod template, as in `kubectl explain
    /// statefulset.spec.template`. Containers and volumes merge by name, and the broker's container
    /// is `broker`. Coordinators also get the template's `imagePullSecrets` and
    /// `priorityClassName`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pod_template: Option<Embedded<PodTemplateSpec>>,
}

impl Default for StreamClusterSpec {
    fn default() -> Self {
        Self {
            replicas: 3,
            image: None,
            upgrade: Upgrade::default(),
            storage: Storage::default(),
            object_storage: None,
            restore: None,
            config: RawConfig::default(),
            listeners: Vec::new(),
            super_users: Vec::new(),
            client_quotas: Vec::new(),
            allowed_namespaces: Vec::new(),
            certificates: Certificates::default(),
            network_policy: NetworkPolicySpec::default(),
            rack: Rack::default(),
            balancing: Balancing::default(),
            coordinator: CoordinatorSpec::default(),
            recovery: Recovery::default(),
            resources: None,
            node_selector: BTreeMap::new(),
            tolerations: Vec::new(),
            affinity: None,
            pod_template: None,
        }
    }
}

impl StreamClusterSpec {
    /// Checks what the schema and the CEL rules cannot check, except for the settings in `config`.
    /// An error starts with the path of the field.
    pub fn check(&self) -> Result<(), String> {
        fn at<E: Display>(field: &str) -> impl Fn(E) -> String {
            move |cause| format!("spec.{field}: {cause}")
        }
        if self.storage.size.bytes() == Some(0) {
            return Err(at("storage.size")("the size must be more than zero"));
        }
        self.balancing.declared().map_err(at("balancing.throttle"))?;
        if let Some(affinity) = &self.affinity {
            affinity.parse().map_err(at("affinity"))?;
        }
        if let Some(template) = &self.pod_template {
            template.parse().map_err(at("podTemplate"))?;
        }
        self.coordinator.template().map_err(at("coordinator.podTemplate"))?;
        self.declared_object_storage().map_err(at("objectStorage"))?;
        self.network_policy.client_peers().map_err(at("networkPolicy.clients"))?;
        self.network_policy.metrics_peers().map_err(at("networkPolicy.metrics"))?;
        self.check_access()
    }

    /// Converts `objectStorage` and `restore` to the coordinator's type.
    pub fn declared_object_storage(&self) -> Result<Option<ObjectStorageSpec>, String> {
        self.object_storage.as_ref().map(|storage| storage.declared(self.restore)).transpose()
    }
}

impl StreamCluster {
    /// The message of the CEL rule on the name. The name is a prefix of the names of Services and
    /// pods, which are DNS labels of at most 63 characters.
    pub(crate) const NAME_RULE: &str = "metadata.name must have at most 40 characters, all \
        lowercase letters, digits or '-', start with a letter and not end with '-'";
}

#[derive(JsonSchema, Serialize, Deserialize, Clone, Debug, PartialEq)]
#[serde(rename_all = "camelCase", default)]
pub struct Storage {
    /// The size of each volume, such as `100Gi`. The size can be increased if the StorageClass
    /// allows volume expansion.
    pub size: Size,
    /// The StorageClass of the volumes. Defaults to the Kubernetes cluster's default class. It
    /// cannot change once the cluster exists.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub storage_class_name: Option<String>,
    /// Whether deleting the StreamCluster keeps the PersistentVolumeClaims and the CAs (`Retain`),
    /// or deletes them after a grace period (`Delete`). A new StreamCluster of the same name adopts
    /// what was kept.
    pub deletion_policy: DeletionPolicy,
}

impl Default for Storage {
    fn default() -> Self {
        Self {
            size: Size::from("10Gi"),
            storage_class_name: None,
            deletion_policy: DeletionPolicy::Retain,
        }
    }
}

#[derive(JsonSchema, Serialize, Deserialize, Clone, Debug, PartialEq, Eq)]
#[serde(rename_all = "camelCase", default)]
pub struct Rack {
    /// The node label whose value is a broker's rack.
    #[schemars(regex(
        pattern = r"^([a-z0-9]([-a-z0-9.]{0,251}[a-z0-9])?/)?[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?$"
    ))]
    pub topology_key: String,
}

impl Default for Rack {
    fn default() -> Self {
        Self { topology_key: "topology.kubernetes.io/zone".to_owned() }
    }
}

#[derive(JsonSchema, Serialize, Deserialize, Clone, Debug, PartialEq)]
#[serde(rename_all = "camelCase", default)]
pub struct CoordinatorSpec {
    /// The number of coordinators. One is active and the others are standbys.
    #[schemars(range(min = 1, max = 5))]
    pub replicas: i32,
    /// The time between health checks, from `100ms` to `9999ms` or from `1s` to `60s`. A broker
    /// that misses three in a row is declared dead.
    #[schemars(regex(pattern = "^([1-9][0-9]{2,3}ms|[1-9]s|[1-5][0-9]s|60s)$"))]
    pub health_check_interval: String,
    /// The compute resources of each coordinator. By default a coordinator requests 100m CPU and
    /// 128Mi of memory, and has no limit.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub resources: Option<ResourceRequirements>,
    /// Overrides that are merged last into the coordinators' pod template, as `podTemplate` is for
    /// brokers. The container is `coordinator`, and its image cannot be set here. A
    /// `serviceAccountName` is granted the coordinators' access to StreamStates.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pod_template: Option<Embedded<PodTemplateSpec>>,
}

impl CoordinatorSpec {
    /// Parses `podTemplate`. The result is empty if the field is absent.
    pub fn template(&self) -> Result<PodTemplateSpec, String> {
        let Some(embedded) = &self.pod_template else { return Ok(PodTemplateSpec::default()) };
        let template = embedded.parse().map_err(|error| error.to_string())?;
        // The operator reads the cluster's image from this container.
        let mut containers = template.spec.iter().flat_map(|pod| &pod.containers);
        if containers.any(|container| container.name == "coordinator" && container.image.is_some())
        {
            return Err("the coordinators' image is set by spec.image".to_owned());
        }
        Ok(template)
    }
}

impl Default for CoordinatorSpec {
    fn default() -> Self {
        Self {
            replicas: 2,
            health_check_interval: "500ms".to_owned(),
            resources: None,
            pod_template: None,
        }
    }
}

/// The state of the cluster, as the operator last observed it.
#[derive(JsonSchema, Serialize, Deserialize, Clone, Debug, Default, PartialEq)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("default" = {"observedGeneration": -1}))]
pub struct StreamClusterStatus {
    #[serde(flatten)]
    pub progress: CommonStatus,
    /// The cluster id, which clients see and to which the volumes are bound.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cluster_id: Option<String>,
    /// The id that the cluster had before it lost its data. Present until that loss is confirmed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub previous_cluster_id: Option<String>,
    /// Present from the start of a rolling restart that an operator upgrade caused, until the
    /// cluster is ready on the new version. Meanwhile, other clusters wait for their turn.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub operator_rollout: Option<String>,
    /// The address and the security settings of each listener.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub listeners: Vec<ListenerStatus>,
    /// The CA that clients must trust, and the rotations that are in progress.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub certificates: Option<CertificatesStatus>,
    /// The pod of the active coordinator. Absent while no active coordinator responds.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub active_coordinator: Option<String>,
    /// The entries for `spec.recovery` that would end the cluster's current waits. A volume is
    /// listed as soon as it is missing, so copy only the volumes that are permanently lost.
    #[serde(default, skip_serializing_if = "Recovery::is_empty")]
    pub recovery: Recovery,
    /// The losses of committed records that `spec.recovery.acknowledgedLosses` does not list,
    /// oldest first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub losses: Vec<LossStatus>,
    /// The releases that are running, the format level, and whether a rollback is possible.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub versions: Option<VersionsStatus>,
    /// The progress of replica reassignments. Absent unless a reassignment is in progress.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub moves: Option<MovesStatus>,
    /// The bucket, its last backup and the progress of a restore. Absent without object storage.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub object_storage: Option<ObjectStorageStatus>,
    /// The number of broker pods.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub replicas: Option<i32>,
    /// The number of broker pods that are ready.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ready_replicas: Option<i32>,
    /// The label selector of the broker pods.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub selector: Option<String>,
}
