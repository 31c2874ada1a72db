//! Tracks whether every user's Secret has the current clients' CA, which a CA rotation waits for.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use kube::ResourceExt;
use millrace_crds::{StreamCluster, StreamUser};

use super::is_blocked;
use crate::attachment::{Attached, is_attached};
use crate::context::{Context, Memory};
use crate::sharing;

/// A user that is later than this can still get the new CA during the overlap.
const MAX_CA_DELIVERY_TIME: Duration = Duration::from_secs(10 * 60);

/// Whether each user's Secret has the CA with this hash, or the time for that is up. The time limit
/// keeps a namespace from stopping a rotation.
pub(crate) fn all_trust_ca(
    context: &Context,
    cluster: &StreamCluster,
    memory: &mut Memory,
    trust_hash: u64,
) -> bool {
    let users = context.users.filter(|user| is_awaited(user, cluster));
    let uids: BTreeSet<_> = users.iter().map(|user| &user.metadata.uid).collect();
    memory.user_trust_hashes.retain(|uid, _| uids.contains(uid));
    memory.user_delivery.take_if(|(earlier, _)| *earlier != trust_hash);
    let (_, began) = *memory.user_delivery.get_or_insert_with(|| (trust_hash, Instant::now()));
    let has_ca =
        |user: &StreamUser| memory.user_trust_hashes.get(&user.metadata.uid) == Some(&trust_hash);
    context.users.has_listed(&cluster.namespace().unwrap_or_default())
        && (began.elapsed() > MAX_CA_DELIVERY_TIME || users.iter().all(|user| has_ca(user)))
}

pub(super) fn is_awaited(user: &StreamUser, cluster: &StreamCluster) -> bool {
    is_attached(user, cluster)
        && user.metadata.deletion_timestamp.is_none()
        && !is_blocked(user)
        && sharing::may_keep_user(cluster, &user.as_owner(), &user.user_name())
}
