//! The coordinators' access to their store. Brokers have no access to anything.

use std::collections::BTreeSet;

use k8s_openapi::api::core::v1::{PodSpec, ServiceAccount};
use k8s_openapi::api::rbac::v1::{PolicyRule, Role, RoleBinding, RoleRef, Subject};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::{Resource, ResourceExt};
use millrace_crds::{StreamCluster, StreamState};

use super::Component::Coordinator;

pub(crate) fn account(cluster: &StreamCluster) -> ServiceAccount {
    ServiceAccount { metadata: metadata(cluster), ..Default::default() }
}

pub(crate) fn role(cluster: &StreamCluster) -> Role {
    // The names of chunks are not known in advance, so this rule cannot be narrowed to one cluster.
    let store = rule::<StreamState>(&["get", "list", "create", "update", "delete"]);
    let own = PolicyRule {
        resource_names: Some(vec![cluster.name_any()]),
        ..rule::<StreamCluster>(&["get"])
    };
    Role { metadata: metadata(cluster), rules: Some(vec![store, own]) }
}

/// `running` are the specs of the coordinators' pods and of their Deployment. Their service accounts
/// keep the role until an edit of `coordinator.podTemplate` has replaced them.
pub(crate) fn binding(cluster: &StreamCluster, running: &[&PodSpec]) -> RoleBinding {
    let name = Coordinator.name(cluster);
    let declared = cluster.spec.coordinator.template().ok().and_then(|template| template.spec);
    let pods = running.iter().copied().chain(&declared);
    let mut accounts = BTreeSet::from_iter(pods.filter_map(|pod| pod.service_account_name.clone()));
    accounts.retain(|account| !account.is_empty());
    accounts.insert(name.clone());
    let subject = |account| Subject {
        api_group: None,
        kind: "ServiceAccount".into(),
        name: account,
        namespace: cluster.namespace(),
    };
    let api_group = "rbac.authorization.k8s.io".to_owned();
    let role_ref = RoleRef { api_group, kind: "Role".into(), name };
    let subjects = Some(accounts.into_iter().map(subject).collect());
    RoleBinding { metadata: metadata(cluster), role_ref, subjects }
}

fn metadata(cluster: &StreamCluster) -> ObjectMeta {
    Coordinator.metadata(cluster, Coordinator.name(cluster))
}

fn rule<K: Resource<DynamicType = ()>>(verbs: &[&str]) -> PolicyRule {
    PolicyRule {
        api_groups: Some(vec![K::group(&()).into()]),
        resources: Some(vec![K::plural(&()).into()]),
        verbs: verbs.iter().map(ToString::to_string).collect(),
        ..Default::default()
    }
}
