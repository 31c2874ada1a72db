//! TxnOffsetCommit: offsets that take effect only if their producer's transaction commits.

use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::txn_offset_commit_response::{
    TxnOffsetCommitResponsePartition, TxnOffsetCommitResponseTopic,
};
use kafka_protocol::messages::{TxnOffsetCommitRequest, TxnOffsetCommitResponse};
use millrace_broker_runtime::ApiError;
use millrace_broker_runtime::coordinator_runtime::Access;
use millrace_groups::{CommitKind, MemberIdentity, NamedPartition, OffsetAndMetadata};
use millrace_ids::Timestamp;
use millrace_metadata::access::Operation;
use millrace_transactions::ProducerIdAndEpoch;

use super::checks::check_group_id;
use super::handlers::GroupHandlers;
use super::offset_filter::OffsetFilter;
use super::responses::ItemResults;
use crate::handlers::call::Call;

const FIRST_VERSION_WITH_TRANSACTION_ABORTABLE: i16 = 4;
const FIRST_VERSION_THAT_ADDS_PARTITIONS: i16 = 5;

impl GroupHandlers {
    pub(crate) async fn txn_offset_commit(
        &self,
        call: Call<'_>,
        request: TxnOffsetCommitRequest,
    ) -> TxnOffsetCommitResponse {
        let image = self.metadata.image();
        let authorization = call
            .caller
            .authorize_transactional_id(Operation::Write, &request.transactional_id)
            .and_then(|()| call.caller.authorize_group(Operation::Read, &request.group_id));
        let filter = OffsetFilter { image: &image, caller: call.caller, authorization };
        let offsets = offsets_to_commit(&request, filter, self.clock.timestamp());
        let results = self.commit_in_transaction(call.version, &request, offsets).await;
        let results = results.map_err(|error| translate_error(call.version, error));

        let mut next_error_code = filter.error_codes(&results);
        let topics =
            request.topics.into_iter().filter(|topic| !topic.partitions.is_empty()).map(|topic| {
                let partitions = topic.partitions.iter().map(|partition| {
                    TxnOffsetCommitResponsePartition::default()
                        .with_partition_index(partition.partition_index)
                        .with_error_code(next_error_code(&topic.name, partition.partition_index))
                });
                TxnOffsetCommitResponseTopic::default()
                    .with_partitions(partitions.collect())
                    .with_name(topic.name)
            });
        TxnOffsetCommitResponse::default().with_topics(topics.collect())
    }

    async fn commit_in_transaction(
        &self,
        version: i16,
        request: &TxnOffsetCommitRequest,
        offsets: Vec<(NamedPartition, OffsetAndMetadata)>,
    ) -> ItemResults {
        if offsets.is_empty() {
            return Ok(Vec::new());
        }
        let group_id = request.group_id.as_str();
        check_group_id(group_id)?;
        let partition = self.groups.for_key(group_id)?;
        let producer =
            ProducerIdAndEpoch { id: request.producer_id.0, epoch: request.producer_epoch };
        let should_add = version >= FIRST_VERSION_THAT_ADDS_PARTITIONS;
        let replicas = std::slice::from_ref(partition.replica());
        let guards =
            self.verifier.verify(&request.transactional_id, producer, replicas, should_add).await;
        let guard = guards[0]?;
        let member = MemberIdentity {
            member_id: &request.member_id,
            instance_id: request.group_instance_id.as_deref(),
            epoch: request.generation_id,
        };
        // A marker for this partition also takes the group coordinator's lock, so no marker can come
        // between the check of the guard and the write.
        let commit = partition.request(group_id, Access::Write, |coordinator, context| {
            partition.replica().with(|replica| {
                replica.serving(None)?.check_verification_guard(guard, producer.id, producer.epoch)
            })?;
            let kind = CommitKind::InTransaction(producer.id, producer.epoch);
            Ok(coordinator.handle_commit(group_id, member, kind, offsets, context)?)
        });
        commit.await?
    }
}

fn offsets_to_commit(
    request: &TxnOffsetCommitRequest,
    filter: OffsetFilter<'_>,
    commit_timestamp: Timestamp,
) -> Vec<(NamedPartition, OffsetAndMetadata)> {
    let mut offsets = Vec::new();
    for requested in &request.topics {
        for partition in &requested.partitions {
            let Ok(topic) = filter.check(&requested.name, partition.partition_index) else {
                continue;
            };
            let offset = OffsetAndMetadata {
                topic_id: Some(topic.id),
                offset: partition.committed_offset,
                leader_epoch: partition.committed_leader_epoch,
                metadata: partition.committed_metadata.as_deref().unwrap_or_default().to_owned(),
                commit_timestamp,
                expire_timestamp: None,
            };
            offsets.push(((requested.name.to_string(), partition.partition_index), offset));
        }
    }
    offsets
}

/// Replaces the error codes that a client does not expect from a group coordinator.
fn translate_error(version: i16, error: ApiError) -> ApiError {
    match error.code {
        Code::TransactionAbortable if version < FIRST_VERSION_WITH_TRANSACTION_ABORTABLE => {
            Code::InvalidTxnState.into()
        }
        Code::NotLeaderOrFollower => Code::NotCoordinator.into(),
        Code::NotEnoughReplicas => Code::CoordinatorNotAvailable.into(),
        _ => error,
    }
}
