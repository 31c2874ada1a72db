//! TxnOffsetCommit: offsets that count only if their producer's transaction commits.

use std::sync::Arc;

use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::txn_offset_commit_response::{
    TxnOffsetCommitResponsePartition, TxnOffsetCommitResponseTopic,
};
use kafka_protocol::messages::{TxnOffsetCommitRequest, TxnOffsetCommitResponse};
use millrace_groups::{CommitKind, GroupError, MemberIdentity, NamedPartition, OffsetAndMetadata};
use millrace_metadata::access::Operation;
use millrace_transactions::ProducerIdAndEpoch;

use super::check_id;
use super::offsets::Reach;
use crate::api::caller::Caller;
use crate::api::codes::Failure;
use crate::api::transactions::enlist::enlist;
use crate::node::Node;
use crate::shards::{Access, Groups, seat_of};

const FIRST_VERSION_WITH_ABORTABLE: i16 = 4;
const FIRST_VERSION_THAT_ADDS: i16 = 5;

pub(in crate::api) async fn commit(
    node: &Arc<Node>,
    caller: &Caller,
    version: i16,
    request: TxnOffsetCommitRequest,
) -> TxnOffsetCommitResponse {
    let (state, at, mut offsets) = (node.state(), node.clock.wall(), Vec::new());
    let admitted = caller
        .on_transaction(Operation::Write, &request.transactional_id)
        .and_then(|()| caller.on_group(Operation::Read, &request.group_id));
    let reach = Reach { state: &state, caller, admitted };
    for (name, it) in request
        .topics
        .iter()
        .flat_map(|topic| topic.partitions.iter().map(move |it| (&topic.name, it)))
    {
        let Ok(topic) = reach.topic(name, it.partition_index) else { continue };
        let metadata = it.committed_metadata.as_deref().unwrap_or_default().to_owned();
        let (topic, offset, leader_epoch) =
            (Some(topic.id), it.committed_offset, it.committed_leader_epoch);
        offsets.push((
            (name.to_string(), it.partition_index),
            OffsetAndMetadata {
                topic_id: topic,
                offset,
                leader_epoch,
                metadata,
                commit_timestamp: at,
                expire_timestamp: None,
            },
        ));
    }
    let outcome = if offsets.is_empty() {
        Ok(Vec::new())
    } else {
        store(node, version, &request, offsets).await
    };
    let outcome = outcome.map_err(|failure| match failure.code {
        Code::TransactionAbortable if version < FIRST_VERSION_WITH_ABORTABLE => {
            Code::InvalidTxnState.into()
        }
        Code::NotLeaderOrFollower => Code::NotCoordinator.into(),
        Code::NotEnoughReplicas => Code::CoordinatorNotAvailable.into(),
        _ => failure,
    });
    let mut code_of = reach.codes(&outcome);
    let topics = request.topics.into_iter().filter(|it| !it.partitions.is_empty()).map(|topic| {
        let partitions = topic.partitions.iter().map(|it| {
            let partition = TxnOffsetCommitResponsePartition::default()
                .with_partition_index(it.partition_index);
            partition.with_error_code(code_of(&topic.name, it.partition_index))
        });
        TxnOffsetCommitResponseTopic::default()
            .with_partitions(partitions.collect())
            .with_name(topic.name)
    });
    TxnOffsetCommitResponse::default().with_topics(topics.collect())
}

async fn store(
    node: &Arc<Node>,
    version: i16,
    request: &TxnOffsetCommitRequest,
    offsets: Vec<(NamedPartition, OffsetAndMetadata)>,
) -> Result<Vec<Result<(), GroupError>>, Failure> {
    let (group, producer) = (
        &*request.group_id,
        ProducerIdAndEpoch { id: request.producer_id.0, epoch: request.producer_epoch },
    );
    check_id(group)?;
    let (seat, adds) = (seat_of::<Groups>(node, group)?, version >= FIRST_VERSION_THAT_ADDS);
    let pass = enlist(
        node,
        &request.transactional_id,
        producer,
        std::slice::from_ref(&seat.hosted),
        adds,
    )
    .await[0]?;
    let from = MemberIdentity {
        member_id: &request.member_id,
        instance_id: request.group_instance_id.as_deref(),
        epoch: request.generation_id,
    };
    // Markers for this partition take the shard's lock too, so none comes between check and write.
    let asking = seat.ask(node, group, Access::Write, |shard, around| {
        seat.hosted.with(node, |it| {
            it.serving(None)?.check_verification_guard(pass, producer.id, producer.epoch)
        })?;
        Ok(shard.handle_commit(
            group,
            from,
            CommitKind::InTransaction(producer.id, producer.epoch),
            offsets,
            around,
        )?)
    });
    asking.await?
}
