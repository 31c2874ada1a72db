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

/// The user that the owner wants.
#[derive(CustomResource, JsonSchema, Serialize, Deserialize, Clone, Debug, PartialEq)]
#[kube(
    group = "millrace.dev",
    version = "v1",
    kind = "StreamUser",
    namespaced,
    category = "millrace",
    status = "StreamUserStatus",
    derive = "PartialEq",
    doc = "A user of a StreamCluster. It yields a Secret of the same name, ready to mount.",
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
    /// The name that the cluster knows it by; by default, the resource's name. Immutable.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 255), regex(pattern = "^[A-Za-z0-9._@-]+$"))]
    pub user_name: Option<String>,
    /// How it proves who it is.
    #[serde(default)]
    pub authentication: UserAuthentication,
    /// What it may do. All else is denied.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 1000))]
    pub acls: Vec<UserAcl>,
    /// The rates that all its clients share.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub quotas: Option<Rates>,
    /// The listener that its Secret's settings are for; by default, the first with its type of
    /// authentication. Its credentials work on all of those.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(regex(pattern = LISTENER_NAME))]
    pub listener: Option<String>,
    /// Where its Secret will be mounted, since `librdkafka.conf` must name certificates by file. By
    /// default it looks for them in the working directory.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 255), regex(pattern = "^[!-~]+$"))]
    pub mount_path: Option<String>,
}

#[derive(JsonSchema, Serialize, Deserialize, Clone, Debug, Default, PartialEq, Eq)]
#[serde(rename_all = "camelCase", default)]
#[schemars(extend("x-kubernetes-validations" = [
    {"rule": "self.type == 'Scram' || !has(self.passwordSecretRef)", "message": PASSWORD_RULE}
]))]
pub struct UserAuthentication {
    /// `Scram` is a password, and `MutualTls` a certificate that the operator issues and renews.
    #[serde(rename = "type")]
    pub type_: UserAuthenticationType,
    /// Where the password is. By default the operator makes one up.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub password_secret_ref: Option<PasswordRef>,
}

const PASSWORD_RULE: &str = "passwordSecretRef goes only with the type Scram";
const NAMED_RULE: &str = "a resource needs a name, unless its type is Cluster";

#[derive(JsonSchema, Serialize, Deserialize, Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum UserAuthenticationType {
    #[default]
    Scram,
    MutualTls,
}

impl From<UserAuthenticationType> for Authentication {
    fn from(proof: UserAuthenticationType) -> Self {
        match proof {
            UserAuthenticationType::Scram => Self::Scram,
            UserAuthenticationType::MutualTls => Self::MutualTls,
        }
    }
}

#[derive(JsonSchema, Serialize, Deserialize, Clone, Debug, PartialEq, Eq)]
pub struct PasswordRef {
    /// A Secret in this resource's namespace, other than the one that it yields.
    #[schemars(regex(pattern = OBJECT_NAME))]
    pub name: String,
    /// The key in that Secret.
    #[serde(default = "password_key")]
    #[schemars(regex(pattern = "^[-A-Za-z0-9._]{1,253}$"))]
    pub key: String,
}

fn password_key() -> String {
    "password".to_owned()
}

#[derive(JsonSchema, Serialize, Deserialize, Clone, Debug, PartialEq, Eq)]
pub struct UserAcl {
    /// What the rule is about.
    pub resource: AclResource,
    /// As in Kafka: `Read`, `Write`, `Delete` and `Alter` each allow `Describe` too.
    #[schemars(length(min = 1, max = 16))]
    pub operations: Vec<Operation>,
    /// By default `Allow`. `Deny` wins over any `Allow`.
    // It has no default in the schema, so that the operator can tell when it is omitted.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub effect: Option<Effect>,
    /// The client's IP address, as the broker sees it; by default, any.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(regex(pattern = r"^(\*|[0-9A-Fa-f:.]{2,45})$"))]
    pub host: Option<String>,
}

#[derive(JsonSchema, Serialize, Deserialize, Clone, Debug, PartialEq, Eq)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [
    {"rule": "self.type == 'Cluster' || has(self.name)", "message": NAMED_RULE}
]))]
pub struct AclResource {
    /// The kind of resource.
    #[serde(rename = "type")]
    pub type_: ResourceKind,
    /// Its name, or the start of it. The literal `*` is every name. `Cluster` needs none.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 255))]
    pub name: Option<String>,
    /// Whether `name` is the whole name, or the start of it.
    #[serde(default)]
    pub pattern_type: PatternKind,
}

/// Those variants of the cluster's enum of the same name that a resource may use.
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

/// A StreamUser's rights, in the coordinator's terms.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DeclaredUser {
    pub name: String,
    pub rules: BTreeSet<access::AclRule>,
    pub quota: Quota,
}

impl StreamUser {
    /// The name that the cluster knows it by.
    pub fn user_name(&self) -> String {
        self.spec.user_name.clone().unwrap_or_else(|| self.name_any())
    }

    /// Repeats the CEL rules, and checks what they cannot. The error starts with the field.
    pub fn declared(&self) -> Result<DeclaredUser, String> {
        let (name, spec) = (self.user_name(), &self.spec);
        check_user_name(&name).map_err(|cause| format!("spec.userName: {cause}"))?;
        let UserAuthentication { type_, password_secret_ref } = &spec.authentication;
        if *type_ != UserAuthenticationType::Scram && password_secret_ref.is_some() {
            return Err(format!("spec.authentication: {PASSWORD_RULE}"));
        }
        if password_secret_ref.as_ref().is_some_and(|it| it.name == self.name_any()) {
            let cause = "names the Secret that this user yields: give yours another name";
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
        let implied = (*type_ == ResourceKind::Cluster).then_some(CLUSTER_RESOURCE_NAME);
        let name = name.as_deref().or(implied).ok_or(NAMED_RULE)?;
        let host = self.host.as_deref().unwrap_or(WILDCARD);
        if host != WILDCARD && host.parse::<IpAddr>().is_err() {
            return Err(format!("the host must be an IP address or \"*\", not {host:?}"));
        }
        let is_literal_wildcard = (name, *pattern_type) == (WILDCARD, PatternKind::Literal);
        if *type_ == ResourceKind::Topic && name.contains('*') && !is_literal_wildcard {
            return Err(format!("{name:?} fits no topic: use patternType Prefixed, without '*'"));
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

/// What the operator last saw.
#[derive(JsonSchema, Serialize, Deserialize, Clone, Debug, Default, PartialEq)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("default" = {"observedGeneration": -1}))]
pub struct StreamUserStatus {
    #[serde(flatten)]
    pub progress: CommonStatus,
    /// How ACLs and the brokers' logs name the user. Absent until the cluster has known it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub principal: Option<String>,
    /// The ACLs in effect that deny or that name a host, which an omission must not lift.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 2000))]
    pub restrictions: Vec<UserAcl>,
    /// The generation of the spec in which those last changed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub restrictions_generation: Option<i64>,
    /// The listener that the Secret's settings are for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub listener: Option<String>,
}
