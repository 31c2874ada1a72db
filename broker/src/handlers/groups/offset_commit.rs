//! OffsetCommit.

use kafka_protocol::messages::offset_commit_response::{
    OffsetCommitResponsePartition, OffsetCommitResponseTopic,
};
use kafka_protocol::messages::{OffsetCommitRequest, OffsetCommitResponse};
use millrace_broker_runtime::coordinator_runtime::Access;
use millrace_groups::{CommitKind, MemberIdentity, NamedPartition, OffsetAndMetadata};
use millrace_ids::Timestamp;
use millrace_metadata::access::Operation;

use super::handlers::GroupHandlers;
use super::offset_filter::OffsetFilter;
use super::responses::ItemResults;
use crate::handlers::call::Call;
use crate::metrics::ErrorSource;

const FIRST_VERSION_WITH_MEMBER_EPOCH: i16 = 9;
const DEFAULT_RETENTION: i64 = -1;

impl GroupHandlers {
    pub(crate) async fn offset_commit(
        &self,
        call: Call<'_>,
        request: OffsetCommitRequest,
    ) -> OffsetCommitResponse {
        let image = self.metadata.image();
        let authorization = call.caller.authorize_group(Operation::Read, &request.group_id);
        let filter = OffsetFilter { image: &image, caller: call.caller, authorization };
        let offsets = offsets_to_commit(&request, filter, self.clock.timestamp());
        let results = self.commit_offsets(call.version, &request, offsets).await;

        let mut next_error_code = filter.error_codes(&results);
        let topics =
            request.topics.into_iter().filter(|topic| !topic.partitions.is_empty()).map(|topic| {
                let partitions = topic.partitions.iter().map(|partition| {
                    let error_code = next_error_code(&topic.name, partition.partition_index);
                    self.metrics.record_error_code(ErrorSource::OffsetCommit, error_code);
                    OffsetCommitResponsePartition::default()
                        .with_partition_index(partition.partition_index)
                        .with_error_code(error_code)
                });
                OffsetCommitResponseTopic::default()
                    .with_partitions(partitions.collect())
                    .with_name(topic.name)
            });
        OffsetCommitResponse::default().with_topics(topics.collect())
    }

    async fn commit_offsets(
        &self,
        version: i16,
        request: &OffsetCommitRequest,
        offsets: Vec<(NamedPartition, OffsetAndMetadata)>,
    ) -> ItemResults {
        if offsets.is_empty() {
            return Ok(Vec::new());
        }
        let group_id = request.group_id.as_str();
        let member = MemberIdentity {
            member_id: &request.member_id,
            instance_id: request.group_instance_id.as_deref(),
            epoch: request.generation_id_or_member_epoch,
        };
        let kind =
            CommitKind::Plain { can_state_epoch: version >= FIRST_VERSION_WITH_MEMBER_EPOCH };
        let commit = self.groups.request(group_id, Access::Write, |coordinator, context| {
            coordinator.handle_commit(group_id, member, kind, offsets, context)
        });
        commit.await
    }
}

fn offsets_to_commit(
    request: &OffsetCommitRequest,
    filter: OffsetFilter<'_>,
    commit_timestamp: Timestamp,
) -> Vec<(NamedPartition, OffsetAndMetadata)> {
    let expire_timestamp = match request.retention_time_ms {
        DEFAULT_RETENTION => None,
        retention_ms => Some(Timestamp(commit_timestamp.0.saturating_add(retention_ms))),
    };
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
                expire_timestamp,
            };
            offsets.push(((requested.name.to_string(), partition.partition_index), offset));
        }
    }
    offsets
}
