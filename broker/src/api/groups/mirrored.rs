//! Committing the offsets that a mirror has read from its source.

use std::sync::Arc;

use kafka_protocol::ResponseError as Code;
use millrace_groups::{CommitKind, MemberIdentity, OffsetAndMetadata};
use millrace_ids::PartitionId;
use millrace_metadata::settings::OFFSETS_TOPIC;
use millrace_rpc::proto::copy_offsets_request::Offset;
use millrace_rpc::proto::{CopyOffsetsRequest, PartitionErrorCodes};
use tonic::Status;

use super::ask;
use crate::api::{peers, topics};
use crate::node::Node;
use crate::shards::{Access, leader_of};

/// The leader epoch that marks an offset as a mirror's. Clients are told that it has none: the source's
/// means nothing here, and they would check their position by it.
pub(super) const COPIED: i32 = i32::MIN;

/// Asks the broker that has the group.
pub(crate) async fn copy_offsets(
    node: &Node,
    group: &str,
    offsets: Vec<Offset>,
) -> Result<(), Code> {
    topics::ensure_internal(node, OFFSETS_TOPIC).await;
    let state = node.state();
    let home = leader_of(&state, OFFSETS_TOPIC, group).ok_or(Code::CoordinatorNotAvailable)?;
    let cluster_id = state.id().map(Into::into);
    let request = CopyOffsetsRequest { cluster_id, group: group.to_owned(), offsets };
    let codes = peers::call(node, home, 1, |mut it| async move { it.copy_offsets(request).await });
    codes.await.map_or(Err(Code::CoordinatorNotAvailable), |codes| codes[0])
}

pub(crate) async fn serve_copy_offsets(
    node: &Arc<Node>,
    CopyOffsetsRequest { cluster_id, group, offsets }: CopyOffsetsRequest,
) -> Result<PartitionErrorCodes, Status> {
    node.admit_peer(cluster_id)?;
    let committed = ask(node, &group, Access::Write, |shard, around| {
        let present = shard.offsets(&group, None, None, around.state)?;
        let offsets = offsets.into_iter().filter_map(|Offset { partition, offset, metadata }| {
            let PartitionId { topic, index } = partition?.into();
            let held = around.state.topic(topic).filter(|it| it.active_mirror().is_some())?;
            let named = (held.name.to_string(), index);
            // A consumer that has moved here may have got further than it did there.
            let gives_way =
                |it: &OffsetAndMetadata| it.leader_epoch == COPIED || it.offset < offset;
            present.get(&named).is_none_or(gives_way).then_some(())?;
            let (topic, at) = (Some(topic), around.latest);
            let leader_epoch = COPIED;
            Some((
                named,
                OffsetAndMetadata {
                    topic_id: topic,
                    offset,
                    leader_epoch,
                    metadata,
                    commit_timestamp: at,
                    expire_timestamp: None,
                },
            ))
        });
        let offsets = Vec::from_iter(offsets);
        if offsets.is_empty() {
            return Ok(());
        }
        let from = MemberIdentity { member_id: "", instance_id: None, epoch: -1 };
        let how = CommitKind::Plain { can_state_epoch: true };
        shard.handle_commit(&group, from, how, offsets, around)?.into_iter().collect()
    });
    Ok(peers::answer(vec![committed.await.map_err(|failure| failure.code)]))
}
