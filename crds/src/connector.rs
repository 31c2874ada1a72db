//! StreamConnector: one connector on the workers of a StreamConnect.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::{CustomResource, ResourceExt};
use millrace_metadata::Config;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::listener::OBJECT_NAME;
use crate::status::CommonStatus;
use crate::{RawConfig, StreamConnect};

/// The desired state of the connector.
#[derive(CustomResource, JsonSchema, Serialize, Deserialize, Clone, Debug, PartialEq)]
#[kube(
    group = "millrace.dev",
    version = "v1",
    kind = "StreamConnector",
    namespaced,
    category = "millrace",
    status = "StreamConnectorStatus",
    derive = "PartialEq",
    doc = "A connector of a StreamConnect. The operator creates a connector with this name, or adopts an existing one.",
    printcolumn(
        name = "Ready",
        type_ = "string",
        json_path = ".status.conditions[?(@.type==\"Ready\")].status"
    ),
    printcolumn(name = "Connect", type_ = "string", json_path = ".spec.connectRef.name"),
    printcolumn(name = "State", type_ = "string", json_path = ".status.connector.state"),
    printcolumn(name = "Restarts", type_ = "integer", json_path = ".status.backoff.restarts"),
    printcolumn(
        name = "Reason",
        type_ = "string",
        json_path = ".status.conditions[?(@.type==\"Ready\")].reason"
    ),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"),
    printcolumn(name = "Class", type_ = "string", json_path = ".spec.class", priority = "1"),
    printcolumn(
        name = "Message",
        type_ = "string",
        json_path = ".status.conditions[?(@.type==\"Ready\")].message",
        priority = "1"
    )
)]
#[serde(rename_all = "camelCase")]
pub struct StreamConnectorSpec {
    /// The StreamConnect whose workers run the connector. Immutable.
    #[schemars(extend("x-kubernetes-validations" = [
        {"rule": "self == oldSelf", "message": "connectRef is immutable"}
    ]))]
    pub connect_ref: ConnectRef,
    /// The connector's Java class, which must be in the workers' image.
    #[schemars(length(max = 1000), regex(pattern = "^[!-~]+$"))]
    pub class: String,
    /// The maximum number of tasks that the connector may start.
    #[serde(default = "default_tasks_max")]
    #[schemars(range(min = 1, max = 1000))]
    pub tasks_max: i32,
    /// The connector's settings, as strings, numbers or booleans.
    #[serde(default, skip_serializing_if = "RawConfig::is_empty")]
    pub config: RawConfig,
    /// Settings whose values come from Secrets, keyed by the setting's name. Connect stores only a
    /// reference to each value.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub secret_config: BTreeMap<String, SecretKeyRef>,
    /// The target state. `Paused` keeps the tasks and their connections, and `Stopped` shuts them
    /// down. Both keep the connector's offsets.
    #[serde(default)]
    pub state: ConnectorState,
}

fn default_tasks_max() -> i32 {
    1
}

#[derive(JsonSchema, Serialize, Deserialize, Clone, Debug, PartialEq, Eq)]
pub struct ConnectRef {
    /// The StreamConnect's name, in this resource's namespace.
    #[schemars(length(max = 40), regex(pattern = "^[a-z]([-a-z0-9]*[a-z0-9])?$"))]
    pub name: String,
}

#[derive(JsonSchema, Serialize, Deserialize, Clone, Debug, PartialEq, Eq)]
pub struct SecretKeyRef {
    /// The name of a Secret that the StreamConnect lists in `spec.secrets`.
    #[schemars(regex(pattern = OBJECT_NAME))]
    pub name: String,
    /// The key in that Secret.
    #[schemars(regex(pattern = "^[-A-Za-z0-9._]{1,253}$"))]
    pub key: String,
}

#[derive(JsonSchema, Serialize, Deserialize, Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ConnectorState {
    #[default]
    Running,
    Paused,
    Stopped,
}

impl StreamConnector {
    /// The setting that marks a connector as owned by a StreamConnector. The operator deletes a
    /// marked connector when its resource is gone.
    pub const OWNER_SETTING: &str = "millrace.resource";

    /// The value of [`Self::OWNER_SETTING`]. It includes the StreamConnect's name, because two
    /// StreamConnects may share one worker group and its connectors.
    pub fn owner_value(connect: &str, connector: &str) -> String {
        format!("{connect}/{connector}")
    }

    /// Returns the connector's config for Connect, without the settings that come from Secrets. An
    /// error starts with the path of the field.
    pub fn declared(&self) -> Result<Config, String> {
        let spec = &self.spec;
        let mut config =
            spec.config.to_config().map_err(|cause| format!("spec.config: {cause}"))?;
        if let Some(key) = spec.secret_config.keys().find(|key| config.contains_key(*key)) {
            return Err(format!("spec.secretConfig: {key:?} is in spec.config too"));
        }
        for (key, source, value) in [
            ("name", "metadata.name", self.name_any()),
            (
                Self::OWNER_SETTING,
                "metadata.name",
                Self::owner_value(&self.spec.connect_ref.name, &self.name_any()),
            ),
            ("connector.class", "spec.class", spec.class.clone()),
            ("tasks.max", "spec.tasksMax", spec.tasks_max.to_string()),
        ] {
            let is_secret = spec.secret_config.contains_key(key);
            if config.insert(key.to_owned(), value).is_some() || is_secret {
                let field = if is_secret { "secretConfig" } else { "config" };
                return Err(format!(
                    "spec.{field}: {key:?} follows from {source}: set that field instead"
                ));
            }
        }
        Ok(config)
    }

    /// Checks that the connector uses only Secrets that its StreamConnect lists. An error starts
    /// with the path of the field.
    pub fn check_secrets(&self, connect: &StreamConnect) -> Result<(), String> {
        let is_listed =
            |name: &String| connect.spec.secrets.iter().any(|listed| listed.name == *name);
        match self.spec.secret_config.values().find(|secret| !is_listed(&secret.name)) {
            Some(SecretKeyRef { name, .. }) => Err(format!(
                "spec.secretConfig: the StreamConnect {:?} does not list the Secret {name:?} in \
                 spec.secrets",
                connect.name_any()
            )),
            None => Ok(()),
        }
    }
}

/// The state of the connector, as the operator last observed it.
#[derive(JsonSchema, Serialize, Deserialize, Clone, Debug, Default, PartialEq)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("default" = {"observedGeneration": -1}))]
pub struct StreamConnectorStatus {
    #[serde(flatten)]
    pub progress: CommonStatus,
    /// The status of the connector instance, which divides the work among the tasks. Absent while
    /// no worker responds.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub connector: Option<WorkStatus>,
    /// The status of each task, in the order of the task ids, which start at 0.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub tasks: Vec<WorkStatus>,
    /// The backoff of automatic restarts. Present from a failure until ten minutes after the last
    /// restart, or until the spec is edited.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub backoff: Option<Backoff>,
}

#[derive(JsonSchema, Serialize, Deserialize, Clone, Debug, Default, PartialEq, Eq)]
pub struct WorkStatus {
    /// The state that Connect reports. `Unassigned` means that no worker runs the connector or
    /// task.
    pub state: WorkState,
    /// The pod of the worker that runs the connector or task.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub worker: Option<String>,
    /// The cause of the failure, with the values of Secrets removed. The worker's log has the stack
    /// trace.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cause: Option<String>,
}

#[derive(JsonSchema, Serialize, Deserialize, Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum WorkState {
    #[default]
    Unassigned,
    Running,
    Paused,
    Stopped,
    Restarting,
    Failed,
}

impl From<ConnectorState> for WorkState {
    fn from(state: ConnectorState) -> Self {
        match state {
            ConnectorState::Running => Self::Running,
            ConnectorState::Paused => Self::Paused,
            ConnectorState::Stopped => Self::Stopped,
        }
    }
}

#[derive(JsonSchema, Serialize, Deserialize, Clone, Debug, PartialEq)]
pub struct Backoff {
    /// How many times the operator has restarted the failed connector or tasks. Each restart
    /// doubles the delay before the next.
    pub restarts: i32,
    /// The time of the last restart. Before the first restart, the time at which the operator saw
    /// the failure.
    pub since: Time,
}
