//! Detects an edit that lets a NetworkPolicy peer match more, merely by omitting a part of the
//! peer.

use std::collections::BTreeSet;

use k8s_openapi::api::networking::v1::NetworkPolicyPeer;
use millrace_crds::Embedded;

type Peers = [Embedded<NetworkPolicyPeer>];

pub(super) fn is_any_widened(before: &Peers, after: &Peers) -> bool {
    let only_in = |these: &Peers, others: &Peers| {
        let peers = these.iter().filter(|peer| !others.contains(peer));
        Vec::from_iter(peers.filter_map(|peer| peer.parse().ok()))
    };
    let (gone, added) = (only_in(before, after), only_in(after, before));
    added.iter().any(|new| gone.iter().any(|old| is_widened(old, new)))
}

fn is_widened(old: &NetworkPolicyPeer, new: &NetworkPolicyPeer) -> bool {
    let scope = |peer: &NetworkPolicyPeer| {
        (peer.namespace_selector.is_some(), peer.ip_block.as_ref().map(|block| block.cidr.clone()))
    };
    let (before, after) = (conditions(old), conditions(new));
    scope(old) == scope(new) && after.is_subset(&before) && after != before
}

/// The conditions that a client must all meet in order to match the peer.
fn conditions(peer: &NetworkPolicyPeer) -> BTreeSet<String> {
    let exceptions = peer.ip_block.iter().flat_map(|block| block.except.iter().flatten());
    let mut conditions = BTreeSet::from_iter(exceptions.cloned());
    for (kind, selector) in [("namespace", &peer.namespace_selector), ("pod", &peer.pod_selector)] {
        let Some(selector) = selector else { continue };
        let labels = selector.match_labels.iter().flatten();
        conditions.extend(labels.map(|label| format!("{kind} {label:?}")));
        let expressions = selector.match_expressions.iter().flatten();
        conditions.extend(expressions.map(|expression| format!("{kind} {expression:?}")));
    }
    conditions
}
