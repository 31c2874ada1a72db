//! StreamUser: one principal of a cluster, with its credentials, ACLs and quota.

use std::collections::BTreeSet;
use std::net::IpAddr;

use kube::{CustomResource, ResourceExt};
use millrace_metadata::access::{
    self, Acl, CLUSTER_RESOURCE_NAME, Quota, WILDCARD, check_user_name,
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::listener::{LISTENER_NAME, OBJECT_NAME};
use crate::status::CommonStatus;
use crate::{Authentication, ClusterRef, Rates};

/// The desired state of the user.
#[derive(CustomResource, JsonSchema, Serialize, Deserialize, Clone, Debug, PartialEq)]
#[kube(
    group = "millrace.dev",
    version = "v1",
    kind = "StreamUser",
    namespaced,
    category = "millrace",
    status = "StreamUserStatus",
    derive = "PartialEq",
    doc = "A user of a StreamCluster. The operator creates a Secret of the same name, ready to mount.",
    validation = Rule::new(
        "(has(self.spec.userName) ? self.spec.userName : self.metadata.name) == \
         (has(oldSelf.spec.userName) ? oldSelf.spec.userName : oldSelf.metadata.name)"
    )
    .message("userName is immutable")
    .field_path(".spec.userName"),
    printcolumn(
        name = "Ready",
        type_ = "string",
        json_path = ".status.conditions[?(@.type==\"Ready\")].status"
    ),
    printcolumn(name = "Cluster", type_ = "string", json_path = ".spec.clusterRef.name"),
    printcolumn(name = "Authentication", type_ = "string", json_path = ".spec.authentication.type"),
    printcolumn(name = "Listener", type_ = "string", json_path = ".status.listener"),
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
#[serde(rename_all = "camelCase")]
pub struct StreamUserSpec {
    /// The StreamCluster that the user may use. Immutable.
    #[schemars(extend("x-kubernetes-validations" = [
        {"rule": "self == oldSelf", "message": "clusterRef is immutable"}
    ]))]
    pub cluster_ref: ClusterRef,
    /// The user's name in Kafka. Defaults to the resource's name. Immutable.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 255), regex(pattern = "^[A-Za-z0-9._@-]+$"))]
    pub user_name: Option<String>,
    /// How the user authenticates.
    #[serde(default)]
    pub authentication: UserAuthentication,
    /// The user's ACLs. Anything that they do not allow is denied.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 1000))]
    pub acls: Vec<UserAcl>,
    /// The byte-rate quotas, which all of the user's clients share.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub quotas: Option<Rates>,
    /// The listener for which the settings in the user's Secret are written. Defaults to the first
    /// listener with the user's type of authentication. The credentials work on every listener of
    /// that type.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(regex(pattern = LISTENER_NAME))]
    pub listener: Option<String>,
    /// The path at which the user's Secret will be mounted, which `librdkafka.conf` needs because
    /// it refers to certificates by file name. By default the names are relative to the working
    /// directory.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 255), regex(pattern = "^[!-~]+$"))]
    pub mount_path: Option<String>,
}

#[derive(JsonSchema, Serialize, Deserialize, Clone, Debug, Default, PartialEq, Eq)]
#[serde(rename_all = "camelCase", default)]
#[schemars(extend("x-kubernetes-validations" = [
    {
        "rule": "self.type == 'Scram' || !has(self.passwordSecretRef)",
        "message": "passwordSecretRef goes only with the type Scram"
    }
]))]
pub struct UserAuthentication {
    /// `Scram` uses a password. `MutualTls` uses a client certificate that the operator issues and
    /// renews.
    #[serde(rename = "type")]
    pub type_: UserAuthenticationType,
    /// The Secret that holds the password. By default the operator generates a password.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub password_secret_ref: Option<PasswordRef>,
}

#[derive(JsonSchema, Serialize, Deserialize, Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum UserAuthenticationType {
    #[default]
    Scram,
    MutualTls,
}

impl From<UserAuthenticationType> for Authentication {
    fn from(type_: UserAuthenticationType) -> Self {
        match type_ {
            UserAuthenticationType::Scram => Self::Scram,
            UserAuthenticationType::MutualTls => Self::MutualTls,
        }
    }
}

#[derive(JsonSchema, Serialize, Deserialize, Clone, Debug, PartialEq, Eq)]
pub struct PasswordRef {
    /// The name of a Secret in this resource's namespace, other than the Secret that the operator
    /// creates for the user.
    #[schemars(regex(pattern = OBJECT_NAME))]
    pub name: String,
    /// The key in that Secret.
    #[serde(default = "default_password_key")]
    #[schemars(regex(pattern = "^[-A-Za-z0-9._]{1,253}$"))]
    pub key: String,
}

fn default_password_key() -> String {
    "password".to_owned()
}

#[derive(JsonSchema, Serialize, Deserialize, Clone, Debug, PartialEq, Eq)]
pub struct UserAcl {
    /// The resource to which the ACL applies.
    pub resource: AclResource,
    /// The operations to allow or deny. As in Kafka, allowing `Read`, `Write`, `Delete` or `Alter`
    /// also allows `Describe`.
    #[schemars(length(min = 1, max = 16))]
    pub operations: Vec<Operation>,
    /// Defaults to `Allow`. `Deny` takes precedence over any `Allow`.
    // The field has no default in the schema, so that the operator can tell when it is omitted.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub effect: Option<Effect>,
    /// The client's IP address, as the broker sees it. By default the ACL applies to every address.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(regex(pattern = r"^(\*|[0-9A-Fa-f:.]{2,45})$"))]
    pub host: Option<String>,
}

#[derive(JsonSchema, Serialize, Deserialize, Clone, Debug, PartialEq, Eq)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [
    {
        "rule": "self.type == 'Cluster' || has(self.name)",
        "message": "a resource needs a name, unless its type is Cluster"
    }
]))]
pub struct AclResource {
    /// The resource type.
    #[serde(rename = "type")]
    pub type_: ResourceKind,
    /// The resource's name or prefix. The literal `*` matches every name. The type `Cluster` needs
    /// no name.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 255))]
    pub name: Option<String>,
    /// Whether `name` is a whole name (`Literal`) or a prefix (`Prefixed`).
    #[serde(default)]
    pub pattern_type: PatternKind,
}

/// Declares an enum with the variants that a resource may use from the `access` enum of the same
/// name.
macro_rules! subset {
    ($(#[$outer:meta])* $name:ident { $($(#[$inner:meta])* $variant:ident),* }) => {
        #[derive(JsonSchema, Serialize, Deserialize, Clone, Copy, Debug, PartialEq, Eq)]
        $(#[$outer])*
        pub enum $name {
            $($(#[$inner])* $variant,)*
        }

        impl From<$name> for access::$name {
            fn from(value: $name) -> Self {
                match value {
                    $($name::$variant => Self::$variant,)*
                }
            }
        }
    };
}

subset! { ResourceKind { Topic, Group, TransactionalId, Cluster } }
subset! { #[derive(Default)] PatternKind { #[default] Literal, Prefixed } }
subset! { #[derive(Default)] Effect { #[default] Allow, Deny } }
subset! {
    Operation {
        All, Read, Write, Create, Delete, Alter, Describe, ClusterAction, DescribeConfigs,
        AlterConfigs, IdempotentWrite
    }
}

/// The ACLs and the quota that a StreamUser requests from the coordinator.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DeclaredUser {
    pub name: String,
    pub rules: BTreeSet<access::AclRule>,
    pub quota: Quota,
}

impl StreamUser {
    /// The user's name in Kafka.
    pub fn user_name(&self) -> String {
        self.spec.user_name.clone().unwrap_or_else(|| self.name_any())
    }

    /// Converts the resource to a request for the coordinator, and checks what the schema and the
    /// CEL rules cannot check. An error starts with the path of the field.
    pub fn declared(&self) -> Result<DeclaredUser, String> {
        let name = self.user_name();
        let spec = &self.spec;
        check_user_name(&name).map_err(|cause| format!("spec.userName: {cause}"))?;
        let password_ref = spec.authentication.password_secret_ref.as_ref();
        if password_ref.is_some_and(|secret| secret.name == self.name_any()) {
            let cause =
                "names the Secret that the operator creates for this user: rename your Secret";
            return Err(format!("spec.authentication.passwordSecretRef {cause}"));
        }
        let mut rules = BTreeSet::new();
        for (index, acl) in spec.acls.iter().enumerate() {
            rules.extend(acl.rules(&name).map_err(|cause| format!("spec.acls[{index}]: {cause}"))?);
        }
        let quota = spec.quotas.clone().unwrap_or_default().declared();
        let quota = quota.map_err(|cause| format!("spec.quotas: {cause}"))?;
        Ok(DeclaredUser { name, rules, quota })
    }
}

impl UserAcl {
    pub fn is_denial(&self) -> bool {
        self.effect == Some(Effect::Deny)
    }

    fn rules(&self, user: &str) -> Result<Vec<access::AclRule>, String> {
        let AclResource { type_, name, pattern_type } = &self.resource;
        let default_name = if *type_ == ResourceKind::Cluster { CLUSTER_RESOURCE_NAME } else { "" };
        let name = name.as_deref().unwrap_or(default_name);
        let host = self.host.as_deref().unwrap_or(WILDCARD);
        if host != WILDCARD && host.parse::<IpAddr>().is_err() {
            return Err(format!("the host must be an IP address or \"*\", not {host:?}"));
        }
        let is_literal_wildcard = (name, *pattern_type) == (WILDCARD, PatternKind::Literal);
        if *type_ == ResourceKind::Topic && name.contains('*') && !is_literal_wildcard {
            return Err(format!(
                "{name:?} matches no topic: use patternType Prefixed, without '*'"
            ));
        }
        let rule = |&operation: &Operation| {
            let rule = access::AclRule {
                kind: (*type_).into(),
                name: name.to_owned(),
                pattern: (*pattern_type).into(),
                operation: operation.into(),
                effect: self.effect.unwrap_or_default().into(),
                host: host.to_owned(),
            };
            let acl = Acl { principal: access::principal(user), rule };
            acl.check().map(|()| acl.rule)
        };
        self.operations.iter().map(rule).collect()
    }
}

/// The state of the user, as the operator last observed it.
#[derive(JsonSchema, Serialize, Deserialize, Clone, Debug, Default, PartialEq)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("default" = {"observedGeneration": -1}))]
pub struct StreamUserStatus {
    #[serde(flatten)]
    pub progress: CommonStatus,
    /// The principal by which ACLs and the brokers' logs name the user. Absent until the user has
    /// been created in the cluster.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub principal: Option<String>,
    /// The ACLs in effect that deny access or name a host. The operator records them so that
    /// omitting a field cannot lift a restriction.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 2000))]
    pub restrictions: Vec<UserAcl>,
    /// The generation of the spec in which `restrictions` last changed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub restrictions_generation: Option<i64>,
    /// The listener for which the settings in the user's Secret are written.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub listener: Option<String>,
}
