//! OffsetCommit and OffsetDelete.

use std::sync::Arc;

use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::offset_commit_response::{
    OffsetCommitResponsePartition, OffsetCommitResponseTopic,
};
use kafka_protocol::messages::offset_delete_response::{
    OffsetDeleteResponsePartition, OffsetDeleteResponseTopic,
};
use kafka_protocol::messages::{
    OffsetCommitRequest, OffsetCommitResponse, OffsetDeleteRequest, OffsetDeleteResponse,
};
use millrace_groups::{CommitKind, MemberIdentity, NamedPartition, OffsetAndMetadata};
use millrace_ids::Timestamp;
use millrace_metadata::access::Operation;
use millrace_metadata::{ClusterState, Topic};

use super::{ask, check_id, code_of_part};
use crate::api::caller::Caller;
use crate::api::codes::{Failure, error_of};
use crate::api::lookup;
use crate::metrics::Failing;
use crate::node::Node;
use crate::shards::Access;

const FIRST_COMMIT_WITH_MEMBER_EPOCH: i16 = 9;
const DEFAULT_RETENTION: i64 = -1;

pub(in crate::api) async fn commit(
    node: &Arc<Node>,
    caller: &Caller,
    version: i16,
    request: OffsetCommitRequest,
) -> OffsetCommitResponse {
    let (state, at, group) = (node.state(), node.clock.wall(), &*request.group_id);
    let reach = Reach { state: &state, caller, admitted: caller.on_group(Operation::Read, group) };
    let expires = (request.retention_time_ms != DEFAULT_RETENTION)
        .then(|| Timestamp(at.0.saturating_add(request.retention_time_ms)));
    let all = request
        .topics
        .iter()
        .flat_map(|topic| topic.partitions.iter().map(move |it| (&topic.name, it)));
    let offsets = all.filter_map(|(name, it)| {
        let committed = OffsetAndMetadata {
            topic_id: Some(reach.topic(name, it.partition_index).ok()?.id),
            offset: it.committed_offset,
            leader_epoch: it.committed_leader_epoch,
            metadata: it.committed_metadata.as_deref().unwrap_or_default().to_owned(),
            commit_timestamp: at,
            expire_timestamp: expires,
        };
        Some(((name.to_string(), it.partition_index), committed))
    });
    let offsets: Vec<_> = offsets.collect();
    let from = MemberIdentity {
        member_id: &request.member_id,
        instance_id: request.group_instance_id.as_deref(),
        epoch: request.generation_id_or_member_epoch,
    };
    let how = CommitKind::Plain { can_state_epoch: version >= FIRST_COMMIT_WITH_MEMBER_EPOCH };
    let outcome = match offsets.is_empty() {
        true => Ok(Vec::new()),
        false => {
            ask(node, group, Access::Write, |shard, around| {
                shard.handle_commit(group, from, how, offsets, around)
            })
            .await
        }
    };
    let mut code_of = reach.codes(&outcome);
    let topics =
        request.topics.into_iter().filter(|topic| !topic.partitions.is_empty()).map(|topic| {
            let partitions = topic.partitions.iter().map(|it| it.partition_index).map(|index| {
                let code = code_of(&topic.name, index);
                node.metrics.requests.note_code(Failing::OffsetCommit, code);
                OffsetCommitResponsePartition::default()
                    .with_partition_index(index)
                    .with_error_code(code)
            });
            OffsetCommitResponseTopic::default()
                .with_partitions(partitions.collect())
                .with_name(topic.name)
        });
    OffsetCommitResponse::default().with_topics(topics.collect())
}

pub(in crate::api) async fn delete(
    node: &Arc<Node>,
    caller: &Caller,
    request: OffsetDeleteRequest,
) -> OffsetDeleteResponse {
    let (state, group) = (node.state(), &*request.group_id);
    let all = request
        .topics
        .iter()
        .flat_map(|topic| topic.partitions.iter().map(move |it| (&topic.name, it.partition_index)));
    let reach =
        Reach { state: &state, caller, admitted: caller.on_group(Operation::Delete, group) };
    let known = all.filter(|(name, index)| reach.topic(name, *index).is_ok());
    let asked: Vec<NamedPartition> = known.map(|(name, index)| (name.to_string(), index)).collect();
    let outcome = async {
        reach.admitted?;
        check_id(group)?;
        ask(node, group, Access::Write, |shard, around| {
            shard.handle_delete_offsets(group, &asked, around)
        })
        .await
    }
    .await;
    caller.note_change(&outcome, format_args!("deleted offsets of the group {group:?}"));
    let mut code_of = reach.codes(&outcome);
    let topics = request
        .topics
        .into_iter()
        .filter(|it| outcome.is_ok() && !it.partitions.is_empty())
        .map(|topic| {
            let partitions = topic.partitions.iter().map(|it| it.partition_index).map(|index| {
                OffsetDeleteResponsePartition::default()
                    .with_partition_index(index)
                    .with_error_code(code_of(&topic.name, index))
            });
            OffsetDeleteResponseTopic::default()
                .with_partitions(partitions.collect())
                .with_name(topic.name)
        });
    OffsetDeleteResponse::default()
        .with_error_code(error_of(&outcome).0)
        .with_topics(topics.collect())
}

/// Which partitions a request may change a group's offsets of.
#[derive(Clone, Copy)]
pub(super) struct Reach<'a> {
    pub(super) state: &'a ClusterState,
    pub(super) caller: &'a Caller,
    /// Of the request as a whole.
    pub(super) admitted: Result<(), Code>,
}

impl<'a> Reach<'a> {
    pub(super) fn topic(self, name: &str, index: i32) -> Result<&'a Topic, Code> {
        self.admitted?;
        self.caller.on_topic(Operation::Read, name)?;
        lookup::with_partition(self.state, name, index)
    }

    /// Gives the code for each partition of a request in turn, of which the group saw those in reach.
    pub(super) fn codes(
        self,
        outcome: &Result<Vec<Result<(), millrace_groups::GroupError>>, Failure>,
    ) -> impl FnMut(&str, i32) -> i16 {
        let mut seen = 0;
        move |name, index| {
            if let Err(code) = self.topic(name, index) {
                return code.code();
            }
            seen += 1;
            code_of_part(outcome, seen - 1)
        }
    }
}
