//! Tells whether a pod that a ResourceQuota rejects would fit in the place of the pod that it replaces.

use k8s_openapi::api::core::v1::Pod;
use millrace_crds::Size;

/// `message` is the API server's, which ends like `requested: pods=1, used: pods=5, limited: pods=5`.
pub(crate) fn fits_as_replacement(message: &str, replaced: &Pod) -> bool {
    let fits = |(resource, requested): (&str, u128)| {
        let stated =
            |list| amounts(message, list).find(|(name, _)| *name == resource).map(|pair| pair.1);
        let (Some(used), Some(limit)) = (stated("used"), stated("limited")) else { return false };
        used + requested <= limit + share(replaced, resource).unwrap_or(requested)
    };
    amounts(message, "requested").all(fits)
}

/// Parses one of the message's lists. The amounts are in thousandths.
fn amounts<'a>(message: &'a str, list: &str) -> impl Iterator<Item = (&'a str, u128)> {
    let rest = message.split_once(&format!(" {list}: ")).map_or("", |(_, rest)| rest);
    let pairs = rest.split(' ').next().unwrap_or_default().split(',');
    pairs.filter_map(|pair| {
        let (resource, amount) = pair.split_once('=')?;
        Some((resource, Size::from(amount).thousandths()?))
    })
}

/// How much of the resource the pod's containers use. Returns `None` if the resource is a count of
/// pods.
fn share(pod: &Pod, resource: &str) -> Option<u128> {
    if resource.ends_with("pods") {
        return None;
    }
    let spec = pod.spec.as_ref()?;
    let sidecars = spec
        .init_containers
        .iter()
        .flatten()
        .filter(|container| container.restart_policy.is_some());
    let stated = spec.containers.iter().chain(sidecars).filter_map(|container| {
        let resources = container.resources.as_ref()?;
        let amount = match resource.strip_prefix("limits.") {
            Some(name) => resources.limits.as_ref()?.get(name),
            None => resources.requests.as_ref()?.get(resource.trim_start_matches("requests.")),
        };
        Size(amount?.clone()).thousandths()
    });
    Some(stated.sum())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::fixtures::parse;

    #[test]
    fn a_replacement_gets_the_room_of_the_old_pod_and_no_more() {
        let resources = json!({ "requests": { "cpu": "250m" }, "limits": { "memory": "4Gi" } });
        let old =
            parse(json!({ "spec": { "containers": [{ "name": "a", "resources": resources }] } }));
        for (requested, used, limited, fits) in [
            ("pods=1", "pods=5", "pods=5", true),
            ("limits.memory=6Gi", "limits.memory=12Gi", "limits.memory=14Gi", true),
            ("limits.memory=40Gi", "limits.memory=12Gi", "limits.memory=14Gi", false),
            ("cpu=500m,pods=1", "cpu=750m,pods=3", "cpu=1,pods=3", true),
            (
                "pods=1,requests.cpu=600m",
                "pods=3,requests.cpu=750m",
                "pods=3,requests.cpu=1",
                false,
            ),
        ] {
            let message = format!(
                "exceeded quota: all, requested: {requested}, used: {used}, limited: {limited}"
            );
            assert_eq!(fits_as_replacement(&message, &old), fits, "{message}");
        }
    }
}
