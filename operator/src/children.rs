//! Reads and applies the objects that a resource owns.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::hash::{DefaultHasher, Hash, Hasher};

use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::api::{
    ApiResource, DeleteParams, DynamicObject, ListParams, Patch, PatchParams, PostParams,
    Preconditions,
};
use kube::{Api, Client, Resource, ResourceExt};
use millrace_crds::{CLUSTER_LABEL, StreamCluster};
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::condition::{Condition, ReconcileError};
use crate::context::Memory;
use crate::objects::OPERATOR_NAME;
use crate::quota;

pub(crate) struct Children<'a, P: Parent = StreamCluster> {
    pub client: &'a Client,
    pub parent: &'a P,
    pub memory: &'a Mutex<P::Memory>,
}

/// A kind whose resources own objects.
pub(crate) trait Parent: Resource<DynamicType = ()> {
    /// The label by which a child names its parent.
    const LABEL: &str;
    /// What messages call a resource of this kind.
    const NOUN: &str;
    type Memory;

    fn applied(memory: &mut Self::Memory) -> &mut Applied;
}

impl Parent for StreamCluster {
    const LABEL: &str = CLUSTER_LABEL;
    const NOUN: &str = "cluster";
    type Memory = Memory;

    fn applied(memory: &mut Memory) -> &mut Applied {
        &mut memory.applied
    }
}

/// The last request for each child, so that a pass in which nothing changed sends none.
pub(crate) type Applied = BTreeMap<(String, String, Mode), Fingerprint>;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Mode {
    DryRun,
    Real,
}

/// A hash of the desired object, and of the live object that resulted from it.
#[derive(PartialEq, Eq)]
pub(crate) struct Fingerprint(u64);

pub(crate) trait Child: Resource<DynamicType = ()> + Serialize + DeserializeOwned {}
impl<K: Resource<DynamicType = ()> + Serialize + DeserializeOwned> Child for K {}

impl<P: Parent> Children<'_, P> {
    /// Fails if an object of that name exists and does not belong to this parent.
    pub(crate) async fn get<K: Child>(&self, name: &str) -> Result<Option<K>, ReconcileError> {
        self.get_any(&ApiResource::erase::<K>(&()), name).await?.map(typed).transpose()
    }

    /// Returns the object as it is afterwards. Sends no write if nothing has changed since the last
    /// one.
    pub(crate) async fn apply<K: Child>(&self, desired: &K) -> Result<K, ReconcileError> {
        typed(self.apply_any(&ApiResource::erase::<K>(&()), untyped(desired)).await?)
    }

    /// Deletes the object of this name, if it exists and the parent controls it.
    pub(crate) async fn discard_named<K: Child + Clone + Debug>(
        &self,
        api: &Api<K>,
        name: &str,
    ) -> kube::Result<()> {
        match api.get_opt(name).await? {
            Some(live) => self.discard(&live).await,
            None => Ok(()),
        }
    }

    /// Deletes the selected objects that the parent controls, except for those named in `kept`.
    pub(crate) async fn prune<K: Child + Clone + Debug>(
        &self,
        api: &Api<K>,
        selector: &ListParams,
        kept: &[String],
    ) -> kube::Result<()> {
        for live in api.list(selector).await? {
            if !kept.contains(&live.name_any()) {
                self.discard(&live).await?;
            }
        }
        Ok(())
    }

    /// Deletes the object only if the parent controls it, since a user's copy may carry our labels.
    async fn discard<K: Child>(&self, live: &K) -> kube::Result<()> {
        let mut owners = live.owner_references().iter();
        if live.meta().deletion_timestamp.is_none()
            && owners.any(|owner| {
                owner.controller == Some(true)
                    && Some(&owner.uid) == self.parent.meta().uid.as_ref()
            })
        {
            let (kind, name) = (ApiResource::erase::<K>(&()), live.name_any());
            let this_one = Preconditions { uid: live.uid(), resource_version: None };
            self.api(&kind).delete(&name, &DeleteParams::default().preconditions(this_one)).await?;
            self.applied().remove(&(kind.kind, name, Mode::Real));
        }
        Ok(())
    }

    /// Asks whether Kubernetes would accept the object, and changes nothing.
    pub(crate) async fn dry_run<K: Child>(&self, desired: &K) -> Result<(), ReconcileError> {
        let (kind, name) = (ApiResource::erase::<K>(&()), desired.name_any());
        let (key, desired) = ((kind.kind.clone(), name.clone(), Mode::DryRun), untyped(desired));
        let fingerprint = Fingerprint::of(&desired, &ObjectMeta::default());
        if self.applied().get(&key) != Some(&fingerprint) {
            let params = PatchParams::apply(OPERATOR_NAME).force().dry_run();
            self.api(&kind).patch(&name, &params, &Patch::Apply(&desired)).await?;
            self.applied().insert(key, fingerprint);
        }
        Ok(())
    }

    /// Kubernetes accepts a StatefulSet whose template gives no valid pod. Without this check, a
    /// rolling restart would find that out only after it has stopped a broker.
    pub(crate) async fn dry_run_pod(&self, pod: &Pod) -> Result<(), ReconcileError> {
        let key = ("Pod".to_owned(), String::new(), Mode::DryRun);
        let fingerprint = Fingerprint::of(&untyped(pod), &ObjectMeta::default());
        if self.applied().get(&key) != Some(&fingerprint) {
            self.check_admission(pod, None).await?;
            self.applied().insert(key, fingerprint);
        }
        Ok(())
    }

    /// Asks whether Kubernetes would admit the pod now. Quotas count only if the pod replaces
    /// another.
    pub(crate) async fn check_admission(
        &self,
        pod: &Pod,
        replaced: Option<&Pod>,
    ) -> Result<(), ReconcileError> {
        let params = PostParams { dry_run: true, field_manager: Some(OPERATOR_NAME.into()) };
        let pods = self.api(&ApiResource::erase::<Pod>(&()));
        let pod = serde_json::from_value(untyped(pod)).map_err(kube::Error::SerdeError)?;
        match pods.create(&params, &pod).await {
            Err(kube::Error::Api(status))
                if is_dry_run_artifact(status.code, &status.message, replaced) =>
            {
                Ok(())
            }
            outcome => Ok(outcome.map(drop)?),
        }
    }

    async fn get_any(
        &self,
        kind: &ApiResource,
        name: &str,
    ) -> Result<Option<DynamicObject>, ReconcileError> {
        let live = self.api(kind).get_opt(name).await?;
        if let Some(live) = &live {
            check_ownership(self.parent, &kind.kind, &live.metadata)?;
        }
        Ok(live)
    }

    async fn apply_any(
        &self,
        kind: &ApiResource,
        desired: Value,
    ) -> Result<DynamicObject, ReconcileError> {
        let name = desired["metadata"]["name"].as_str().expect("every builder sets a name");
        let key = (kind.kind.clone(), name.to_owned(), Mode::Real);
        if let Some(live) = self.get_any(kind, name).await?
            && self.applied().get(&key) == Some(&Fingerprint::of(&desired, &live.metadata))
        {
            return Ok(live);
        }
        let params = PatchParams::apply(OPERATOR_NAME).force();
        let live = self.api(kind).patch(name, &params, &Patch::Apply(&desired)).await?;
        self.applied().insert(key, Fingerprint::of(&desired, &live.metadata));
        Ok(live)
    }

    fn applied(&self) -> MappedMutexGuard<'_, Applied> {
        MutexGuard::map(self.memory.lock(), P::applied)
    }

    fn api(&self, kind: &ApiResource) -> Api<DynamicObject> {
        let namespace = self.parent.namespace().unwrap_or_default();
        Api::namespaced_with(self.client.clone(), &namespace, kind)
    }
}

/// Whether the rejection of a pod's dry run does not apply to the real pod.
fn is_dry_run_artifact(code: u16, message: &str, replaced: Option<&Pod>) -> bool {
    match code {
        // The name is taken. The API server checks that only after admission.
        409 => true,
        // Quotas are checked after every other policy.
        403 if message.contains("exceeded quota:") => {
            replaced.is_none_or(|old| quota::fits_as_replacement(message, old))
        }
        // A new namespace gets its ServiceAccount in a moment.
        403 => message.contains(r#"serviceaccount "default" not found"#),
        _ => false,
    }
}

impl Fingerprint {
    fn of(desired: &Value, live: &ObjectMeta) -> Self {
        let mut hasher = DefaultHasher::new();
        (desired.to_string(), &live.uid, &live.labels, &live.annotations).hash(&mut hasher);
        live.owner_references.as_ref().map(Vec::len).hash(&mut hasher);
        // The resource version also changes with the status, so the generation is preferred.
        match live.generation {
            Some(generation) => generation.hash(&mut hasher),
            None => live.resource_version.hash(&mut hasher),
        }
        Self(hasher.finish())
    }
}

/// An object is ours if we control it, or if nobody does and it bears our label, as it does after
/// a restore or `kubectl delete --cascade=orphan`.
fn check_ownership<P: Parent>(parent: &P, kind: &str, live: &ObjectMeta) -> Result<(), Condition> {
    let name = live.name.as_deref().unwrap_or_default();
    let controller =
        live.owner_references.iter().flatten().find(|owner| owner.controller == Some(true));
    let label = live.labels.as_ref().and_then(|labels| labels.get(P::LABEL));
    let is_leaving = match controller {
        Some(owner) if Some(&owner.uid) == parent.meta().uid.as_ref() => false,
        // An earlier resource of this name left it to the garbage collector.
        Some(owner) if owner.kind == P::kind(&()) && owner.name == parent.name_any() => true,
        None if label == parent.meta().name.as_ref() => false,
        _ => {
            let noun = P::NOUN;
            let message = format!(
                "The {kind} {name:?} exists and does not belong to this {noun}. Delete it, or \
                 give the {noun} another name."
            );
            return Err(Condition::stalled("NameTaken", message));
        }
    };
    if is_leaving || live.deletion_timestamp.is_some() {
        let message = format!("Waiting for the old {kind} {name:?} to be deleted.");
        return Err(Condition::waiting("AwaitingDeletion", message));
    }
    Ok(())
}

fn untyped(object: &impl Serialize) -> Value {
    serde_json::to_value(object).expect("Kubernetes' types are JSON")
}

fn typed<K: Child>(object: DynamicObject) -> Result<K, ReconcileError> {
    Ok(serde_json::from_value(untyped(&object)).map_err(kube::Error::SerdeError)?)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::fixtures::{cluster, parse};

    #[test]
    fn only_our_own_objects_and_orphans_are_claimed() {
        let owned = |kind: &str, uid: &str| {
            json!({ "labels": { CLUSTER_LABEL: "events" }, "ownerReferences": [
                { "apiVersion": "v1", "kind": kind, "name": "events", "uid": uid, "controller": true }
            ]})
        };
        for (metadata, rejection) in [
            (owned("StreamCluster", "cluster-uid"), None),
            (json!({ "labels": { CLUSTER_LABEL: "events" } }), None),
            (owned("StreamCluster", "earlier"), Some("AwaitingDeletion")),
            (owned("Kafka", "other"), Some("NameTaken")),
            (json!({ "labels": { CLUSTER_LABEL: "other" } }), Some("NameTaken")),
            (json!({}), Some("NameTaken")),
        ] {
            let outcome = check_ownership(&cluster(json!({})), "Secret", &parse(metadata.clone()));
            assert_eq!(outcome.err().map(|condition| condition.reason), rejection, "{metadata}");
        }
    }

    #[test]
    fn every_admission_policy_can_reject_a_pod() {
        for (code, message, passes) in [
            (409, r#"pods "events-broker-0" already exists"#, true),
            (403, "exceeded quota: all, requested: pods=1", true),
            (403, "failed quota: all: must specify limits.memory", false),
            (403, r#"admission webhook "gatekeeper" denied the request"#, false),
            (403, r#"no PriorityClass with name high was found"#, false),
        ] {
            assert_eq!(is_dry_run_artifact(code, message, None), passes, "{message}");
        }
    }

    #[test]
    fn an_edit_is_noticed_and_a_status_update_is_not() {
        let of = |metadata| Fingerprint::of(&json!({}), &parse(metadata));
        let applied = of(json!({ "generation": 1, "resourceVersion": "1" }));
        assert!(applied == of(json!({ "generation": 1, "resourceVersion": "2" })));
        assert!(applied != of(json!({ "generation": 2, "resourceVersion": "2" })));
        assert!(applied != of(json!({ "generation": 1, "labels": { "a": "b" } })));
        assert!(of(json!({ "resourceVersion": "1" })) != of(json!({ "resourceVersion": "2" })));
    }
}
