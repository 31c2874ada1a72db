//! Grows the brokers' claims, which a StatefulSet does not do.

use k8s_openapi::api::apps::v1::StatefulSet;
use k8s_openapi::api::core::v1::PersistentVolumeClaim as Claim;
use kube::ResourceExt;
use kube::api::{ListParams, Patch, PatchParams};
use millrace_crds::{Size, Storage, StreamCluster};
use serde_json::json;

use crate::condition::{Condition, ReconcileError};
use crate::context::Context;
use crate::objects::stateful_set::{Volume, claim_name};
use crate::objects::{Component, OPERATOR_NAME};

pub(super) const RESIZING: &str = "ResizingVolumes";

/// On a claim: the size that the operator asked for. It distinguishes a lowered `storage.size` from
/// a claim that somebody else has enlarged.
const GROWN_TO: &str = "millrace.dev/grown-to";

#[derive(Debug, PartialEq)]
pub(super) enum Step<'a> {
    Done,
    Report(Condition),
    Grow(Vec<&'a Claim>),
}

/// The claims that exist for the declared brokers.
pub(super) async fn list(cluster: &StreamCluster, context: &Context) -> kube::Result<Vec<Claim>> {
    let api = context.api_beside::<Claim>(cluster);
    let ours = ListParams::default().labels(&Component::Broker.selector_text(cluster));
    let (mut labelled, mut claims) = (api.list(&ours).await?.items, Vec::new());
    for id in 0..cluster.spec.replicas {
        let name = claim_name(&Component::Broker.name(cluster), id);
        match labelled.iter().position(|claim| claim.name_any() == name) {
            Some(at) => claims.push(labelled.swap_remove(at)),
            // A claim that was created by hand, for example from a snapshot, may lack the labels.
            None => claims.extend(api.get_opt(&name).await?),
        }
    }
    Ok(claims)
}

/// A user's copy of a claim may carry its labels, so the name decides.
pub(super) fn is_brokers_claim(cluster: &StreamCluster, claim: &Claim) -> bool {
    let name = claim.name_any();
    let id = name.rsplit_once('-').and_then(|(_, id)| id.parse().ok());
    id.is_some_and(|id| claim_name(&Component::Broker.name(cluster), id) == name)
}

/// Returns where the resize stands, or `None` if the volumes are as declared.
pub(super) async fn apply(
    cluster: &StreamCluster,
    context: &Context,
    step: Step<'_>,
) -> kube::Result<Option<Condition>> {
    let (api, size) = (context.api_beside::<Claim>(cluster), &cluster.spec.storage.size);
    let small = match step {
        Step::Done => return Ok(None),
        Step::Report(condition) => return Ok(Some(condition)),
        Step::Grow(small) => small,
    };
    let params = PatchParams { field_manager: Some(OPERATOR_NAME.into()), ..Default::default() };
    for claim in &small {
        let patch = Patch::Merge(json!({
            "metadata": { "resourceVersion": claim.resource_version(), "annotations": { GROWN_TO: size.0.0 } },
            "spec": { "resources": { "requests": { "storage": size } } },
        }));
        match api.patch(&claim.name_any(), &params, &patch).await.map_err(ReconcileError::from) {
            Ok(_) => {}
            Err(ReconcileError::Kubernetes(error)) => return Err(*error),
            Err(ReconcileError::Condition(Condition { reason, message, .. })) => {
                let message = format!(
                    "The claim {} cannot grow to {}. Its StorageClass needs allowVolumeExpansion. {message}.",
                    claim.name_any(),
                    size.0.0
                );
                return Ok(Some(Condition::stalled(reason, message)));
            }
        }
    }
    Ok(Some(Condition::waiting(
        RESIZING,
        format!("Growing {} claims to {}.", small.len(), size.0.0),
    )))
}

pub(super) fn plan<'a>(storage: &Storage, brokers: &StatefulSet, claims: &'a [Claim]) -> Step<'a> {
    let Some(first) = Volume::of(brokers) else { return Step::Done };
    let is_less =
        |size: &Size, than: &Size| size.bytes().zip(than.bytes()).is_some_and(|(a, b)| a < b);
    let grown = claims.iter().map(|claim| {
        let (asked, capacity) = (grown_to(claim)?, capacity(claim)?);
        Some(if is_less(&capacity, &asked) { capacity } else { asked })
    });
    let grown = grown.min_by_key(|size| size.as_ref().map(Size::bytes)).flatten();
    let reached = grown.filter(|size| is_less(&first.size, size)).unwrap_or(first.size);
    if is_less(&storage.size, &reached) {
        return unsupported("shrink", &format!("set spec.storage.size back to {}", reached.0.0));
    } else if storage.storage_class_name != first.class {
        let remedy =
            first.class.map_or("remove spec.storage.storageClassName".to_owned(), |class| {
                format!("set spec.storage.storageClassName back to {class:?}")
            });
        return unsupported("change their class", &remedy);
    }

    // Kubernetes takes a new size only for a claim that is bound.
    let bound = claims.iter().filter(|claim| {
        claim.status.as_ref().is_some_and(|status| status.phase.as_deref() == Some("Bound"))
    });
    let is_short = |size: Option<Size>| size.is_some_and(|size| is_less(&size, &storage.size));
    // A size that the operator requested and the driver has not reached can still be lowered, down
    // to just above the current capacity.
    let is_excessive = |claim: &Claim| {
        let ours = grown_to(claim)
            .filter(|grown| grown.bytes() == requested(claim).and_then(|size| size.bytes()));
        ours.is_some_and(|size| is_less(&storage.size, &size))
    };
    let small: Vec<_> = bound
        .clone()
        .filter(|claim| {
            is_short(capacity(claim)) && (is_short(requested(claim)) || is_excessive(claim))
        })
        .collect();
    if !small.is_empty() {
        return Step::Grow(small);
    }
    let growing: Vec<_> =
        bound.filter(|claim| grown_to(claim).is_some() && is_short(capacity(claim))).collect();
    let Some(next) = growing.first() else { return Step::Done };
    let mut conditions = next.status.iter().flat_map(|status| status.conditions.iter().flatten());
    let cause = conditions
        .find_map(|condition| condition.message.as_deref())
        .unwrap_or("its Events say more");
    let message = format!(
        "Waiting for the storage driver to grow {} of {} volumes to {}. The claim {}: {cause}",
        growing.len(),
        claims.len(),
        storage.size.0.0,
        next.name_any()
    );
    Step::Report(Condition::waiting(RESIZING, message))
}

fn unsupported(what: &str, remedy: &str) -> Step<'static> {
    Step::Report(Condition::stalled(
        "StorageChangeUnsupported",
        format!("Volumes cannot {what}: {remedy}."),
    ))
}

fn grown_to(claim: &Claim) -> Option<Size> {
    claim.annotations().get(GROWN_TO).map(|text| Size::from(text.as_str()))
}

fn requested(claim: &Claim) -> Option<Size> {
    claim.spec.as_ref()?.resources.as_ref()?.requests.as_ref()?.get("storage").cloned().map(Size)
}

fn capacity(claim: &Claim) -> Option<Size> {
    claim.status.as_ref()?.capacity.as_ref()?.get("storage").cloned().map(Size)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::{cluster, parse, validate};
    use crate::objects::stateful_set;

    /// Each claim as `requested/capacity`, with a `+` if we grew it.
    #[test]
    fn claims_grow_and_never_shrink() {
        let first = cluster(json!({ "storage": { "size": "1Gi" } }));
        let brokers = stateful_set::build(&validate(&first).unwrap(), 2, None);
        let claim = |word: &str| {
            let (requested, capacity) = word.trim_end_matches('+').split_once('/').unwrap();
            let annotations = word.ends_with('+').then(|| json!({ GROWN_TO: requested }));
            parse(json!({
                "metadata": { "name": word, "annotations": annotations },
                "spec": { "resources": { "requests": { "storage": requested } } },
                "status": { "phase": if capacity.is_empty() { "Pending" } else { "Bound" }, "capacity": { "storage": capacity } },
            }))
        };
        for (size, class, claims, expected) in [
            ("1024Mi", None, "1Gi/1Gi 1Gi/1Gi", "done"),
            ("1Gi", None, "5Gi/5Gi 9Gi/1Gi", "done"),
            ("2Gi", None, "1Gi/1Gi 5Gi/5Gi 1Gi/", r#"grow ["1Gi/1Gi"]"#),
            ("2Gi", None, "2Gi/1Gi+ 2Gi/2Gi+", "to grow 1 of 2 volumes"),
            ("1.2Gi", None, "1288490188800m/2Gi+", "done"),
            ("1Gi", None, "2Gi/2Gi+ 1Gi/1Gi", "done"),
            ("1Gi", None, "2Gi/2Gi+ 3Gi/3Gi+", "set spec.storage.size back to 2Gi"),
            ("2Gi", None, "9Ti/1Gi+", r#"grow ["9Ti/1Gi+"]"#),
            ("1Gi", None, "9Ti/1Gi+", "done"),
            ("5Gi", None, "1Gi/10Gi", "done"),
            ("512Mi", None, "1Gi/1Gi", "set spec.storage.size back to 1Gi"),
            ("2Gi", Some("fast"), "1Gi/1Gi", "remove spec.storage.storageClassName"),
        ] {
            let storage = parse(json!({ "size": size, "storageClassName": class }));
            let found: Vec<Claim> = claims.split(' ').map(claim).collect();
            let step = match plan(&storage, &brokers, &found) {
                Step::Done => "done".to_owned(),
                Step::Report(condition) => condition.message,
                Step::Grow(small) => {
                    format!("grow {:?}", Vec::from_iter(small.iter().map(|claim| claim.name_any())))
                }
            };
            assert!(step.contains(expected), "{size} over {claims}: {step}");
        }
    }
}
