//! OffsetDelete.

use kafka_protocol::messages::offset_delete_response::{
    OffsetDeleteResponsePartition, OffsetDeleteResponseTopic,
};
use kafka_protocol::messages::{OffsetDeleteRequest, OffsetDeleteResponse};
use millrace_broker_runtime::coordinator_runtime::Access;
use millrace_metadata::access::Operation;

use super::checks::check_group_id;
use super::handlers::GroupHandlers;
use super::offset_filter::OffsetFilter;
use super::responses::ItemResults;
use crate::handlers::call::Call;

impl GroupHandlers {
    pub(crate) async fn offset_delete(
        &self,
        call: Call<'_>,
        request: OffsetDeleteRequest,
    ) -> OffsetDeleteResponse {
        let image = self.metadata.image();
        let group_id = request.group_id.as_str();
        let authorization = call.caller.authorize_group(Operation::Delete, group_id);
        let filter = OffsetFilter { image: &image, caller: call.caller, authorization };
        let results = self.delete_offsets(&request, filter).await;
        call.caller
            .audit_change(&results, format_args!("deleted offsets of the group {group_id:?}"));
        if let Err(error) = &results {
            return OffsetDeleteResponse::default().with_error_code(error.code.code());
        }

        let mut next_error_code = filter.error_codes(&results);
        let topics =
            request.topics.into_iter().filter(|topic| !topic.partitions.is_empty()).map(|topic| {
                let partitions = topic.partitions.iter().map(|partition| {
                    OffsetDeleteResponsePartition::default()
                        .with_partition_index(partition.partition_index)
                        .with_error_code(next_error_code(&topic.name, partition.partition_index))
                });
                OffsetDeleteResponseTopic::default()
                    .with_partitions(partitions.collect())
                    .with_name(topic.name)
            });
        OffsetDeleteResponse::default().with_topics(topics.collect())
    }

    async fn delete_offsets(
        &self,
        request: &OffsetDeleteRequest,
        filter: OffsetFilter<'_>,
    ) -> ItemResults {
        let mut partitions = Vec::new();
        for topic in &request.topics {
            for partition in &topic.partitions {
                if filter.check(&topic.name, partition.partition_index).is_ok() {
                    partitions.push((topic.name.to_string(), partition.partition_index));
                }
            }
        }
        let group_id = request.group_id.as_str();
        filter.authorization?;
        check_group_id(group_id)?;
        let deletion = self.groups.request(group_id, Access::Write, |coordinator, context| {
            coordinator.handle_delete_offsets(group_id, &partitions, context)
        });
        deletion.await
    }
}
