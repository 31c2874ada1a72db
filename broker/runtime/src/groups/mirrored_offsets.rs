//! Commits the group offsets that a mirror has read from its source.

use std::sync::Arc;

use kafka_protocol::ResponseError as Code;
use millrace_groups::{CommitKind, GroupContext, GroupError, MemberIdentity, OffsetAndMetadata};
use millrace_ids::PartitionId;
use millrace_metadata::settings::OFFSETS_TOPIC;
use millrace_rpc::proto::copy_offsets_request::Offset as SourceOffset;
use millrace_rpc::proto::{CopyOffsetsRequest, PartitionErrorCodes};
use tonic::Status;

use super::coordinator::{GroupCoordinator, GroupCoordinators};
use crate::coordinator::CoordinatorChannel;
use crate::coordinator_runtime::{Access, coordinator_for};
use crate::metadata_cache::MetadataCache;
use crate::peers::{Peers, encode_results};

/// The leader epoch that marks a committed offset as a mirror's. Clients are told that the offset has no
/// epoch: the source's epoch means nothing here, and they would validate their position by it.
pub const MIRRORED_LEADER_EPOCH: i32 = i32::MIN;

#[derive(Debug)]
pub(crate) struct MirroredOffsets {
    pub(crate) metadata: Arc<MetadataCache>,
    pub(crate) coordinator: Arc<CoordinatorChannel>,
    pub(crate) peers: Arc<Peers>,
    pub(crate) groups: Arc<GroupCoordinators>,
}

impl MirroredOffsets {
    /// Sends the offsets to the group's coordinator.
    pub(crate) async fn commit(&self, group: &str, offsets: Vec<SourceOffset>) -> Result<(), Code> {
        self.coordinator.ensure_internal_topic(OFFSETS_TOPIC).await;
        let image = self.metadata.image();
        let broker =
            coordinator_for(&image, OFFSETS_TOPIC, group).ok_or(Code::CoordinatorNotAvailable)?;
        let request = CopyOffsetsRequest {
            cluster_id: image.id().map(Into::into),
            group: group.to_owned(),
            offsets,
        };
        let results = self
            .peers
            .write(broker, 1, |mut client| async move { client.copy_offsets(request).await });
        results.await.ok_or(Code::CoordinatorNotAvailable)?[0]
    }

    pub(crate) async fn serve(
        &self,
        request: CopyOffsetsRequest,
    ) -> Result<PartitionErrorCodes, Status> {
        let CopyOffsetsRequest { cluster_id, group, offsets } = request;
        self.metadata.check_cluster_id(cluster_id)?;
        let commit = |coordinator: &mut _, context: GroupContext<'_>| {
            commit_newer(coordinator, &group, offsets, context)
        };
        let outcome = self.groups.request(&group, Access::Write, commit).await;
        Ok(encode_results(vec![outcome.map_err(|error| error.code)]))
    }
}

fn commit_newer(
    coordinator: &mut GroupCoordinator,
    group: &str,
    offsets: Vec<SourceOffset>,
    context: GroupContext<'_>,
) -> Result<(), GroupError> {
    let present = coordinator.offsets(group, None, None, context.state)?;
    let mut commits = Vec::new();
    for SourceOffset { partition, offset, metadata } in offsets {
        let Some(PartitionId { topic: topic_id, index }) = partition.map(Into::into) else {
            continue;
        };
        let Some(topic) =
            context.state.topic(topic_id).filter(|topic| topic.active_mirror().is_some())
        else {
            continue;
        };
        let partition = (topic.name.to_string(), index);
        // A consumer that has moved to this cluster may have read further than it did at the source.
        let is_ahead = |own: &OffsetAndMetadata| {
            own.leader_epoch != MIRRORED_LEADER_EPOCH && own.offset >= offset
        };
        if present.get(&partition).is_some_and(is_ahead) {
            continue;
        }
        let committed = OffsetAndMetadata {
            topic_id: Some(topic_id),
            offset,
            leader_epoch: MIRRORED_LEADER_EPOCH,
            metadata,
            commit_timestamp: context.latest,
            expire_timestamp: None,
        };
        commits.push((partition, committed));
    }
    if commits.is_empty() {
        return Ok(());
    }
    let no_member = MemberIdentity { member_id: "", instance_id: None, epoch: -1 };
    let kind = CommitKind::Plain { can_state_epoch: true };
    coordinator.handle_commit(group, no_member, kind, commits, context)?.into_iter().collect()
}
