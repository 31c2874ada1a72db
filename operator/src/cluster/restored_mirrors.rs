//! Tracks the mirrors that a restore has brought back, and that no StreamMirror has claimed since.
//!
//! A mirror is removed when its resource is gone. After a restore, a resource may merely not have
//! been applied yet. Topics and users need no such record, because a restore leaves them unowned.

use std::collections::BTreeSet;

use millrace_rpc::proto::DescribeResponse;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct RestoredMirrors {
    /// Identifies the restore, since the record itself may come from a backup of the namespace.
    backup_time_ms: i64,
    pub unclaimed: BTreeSet<String>,
}

impl RestoredMirrors {
    /// Returns `None` unless the cluster was restored.
    pub(super) fn plan(
        recorded: Option<&Self>,
        described: &DescribeResponse,
        has_resource: impl Fn(&str) -> bool,
    ) -> Option<Self> {
        let reported = described.object_storage.as_ref();
        let Some(backup_time_ms) = reported.and_then(|status| status.restored_backup_time_ms)
        else {
            // The bucket may have been detached since.
            return recorded.cloned().map(|recorded| recorded.without(has_resource));
        };
        if let Some(same) = recorded.filter(|recorded| recorded.backup_time_ms == backup_time_ms) {
            return Some(same.clone().without(has_resource));
        }
        // The mirrors are known only once the restored cluster state is.
        described.cluster_id?;
        let mirrors = described.mirrors.iter().filter_map(|entry| entry.mirror.as_ref());
        let unclaimed = mirrors.map(|mirror| mirror.name.clone()).collect();
        Some(Self { backup_time_ms, unclaimed }.without(has_resource))
    }

    fn without(mut self, has_resource: impl Fn(&str) -> bool) -> Self {
        self.unclaimed.retain(|name| !has_resource(name));
        self
    }

    pub(super) fn warnings(&self) -> impl Iterator<Item = String> {
        self.unclaimed.iter().map(|name| {
            format!(
                "the restored mirror {name:?} has no StreamMirror: apply one of that name, which \
                 you can then promote or delete"
            )
        })
    }
}
