//! DescribeLogDirs. A broker has one log directory, which is its volume.

use std::collections::{BTreeMap, BTreeSet};

use kafka_protocol::messages::describe_log_dirs_request::DescribableLogDirTopic;
use kafka_protocol::messages::describe_log_dirs_response::{
    DescribeLogDirsPartition, DescribeLogDirsResult, DescribeLogDirsTopic,
};
use kafka_protocol::messages::{DescribeLogDirsRequest, DescribeLogDirsResponse, TopicName};
use millrace_ids::PartitionId;
use millrace_metadata::access::Operation;
use millrace_metadata::{ClusterState, DiskCondition};

use super::handlers::ClusterHandlers;
use crate::handlers::call::Call;

impl ClusterHandlers {
    pub(crate) async fn describe_log_dirs(
        &self,
        call: Call<'_>,
        request: DescribeLogDirsRequest,
    ) -> DescribeLogDirsResponse {
        if let Err(code) = call.caller.authorize_cluster(Operation::Describe) {
            return DescribeLogDirsResponse::default().with_error_code(code.code());
        }
        let path = std::path::absolute(self.volume.path()).unwrap_or_default();
        let mut log_dir = DescribeLogDirsResult::default()
            .with_log_dir(path.to_string_lossy().into_owned().into())
            .with_topics(self.log_sizes(request.topics.as_deref()));
        if let Some(space) = self.free_space.measure().await {
            // A full volume still has a little free space, but records cannot use it.
            let usable_bytes = match self.disk_health.assess().condition() {
                DiskCondition::Full | DiskCondition::Failing => 0,
                DiskCondition::Healthy | DiskCondition::Slow => space.free_bytes,
            };
            log_dir.total_bytes = space.total_bytes as i64;
            log_dir.usable_bytes = usable_bytes as i64;
        }
        DescribeLogDirsResponse::default().with_results(vec![log_dir])
    }

    /// Returns the sizes of the requested replicas, or of all replicas if `topics` is `None`.
    fn log_sizes(&self, topics: Option<&[DescribableLogDirTopic]>) -> Vec<DescribeLogDirsTopic> {
        let image = self.metadata.image();
        let mut replicas = self.replicas.all();
        if let Some(topics) = topics {
            let requested = existing_partitions(&image, topics);
            replicas.retain(|replica| requested.contains(&replica.id()));
        }
        let mut partitions_by_topic = BTreeMap::<&str, Vec<_>>::new();
        for replica in replicas {
            let id = replica.id();
            let Some(topic) = image.topic(id.topic) else { continue };
            let Some(size_bytes) = replica.with(|replica| Some(replica.log()?.size_bytes())) else {
                continue;
            };
            let partition = DescribeLogDirsPartition::default()
                .with_partition_index(id.index)
                .with_partition_size(size_bytes as i64);
            partitions_by_topic.entry(&topic.name).or_default().push(partition);
        }
        let topics = partitions_by_topic.into_iter().map(|(name, mut partitions)| {
            partitions.sort_by_key(|partition| partition.partition_index);
            DescribeLogDirsTopic::default()
                .with_name(TopicName(name.to_owned().into()))
                .with_partitions(partitions)
        });
        topics.collect()
    }
}

fn existing_partitions(
    image: &ClusterState,
    topics: &[DescribableLogDirTopic],
) -> BTreeSet<PartitionId> {
    let mut partitions = BTreeSet::new();
    for requested in topics {
        let Some(topic) = image.topic_by_name(&requested.topic) else { continue };
        let indexes =
            requested.partitions.iter().filter(|&&index| topic.partition(index).is_some());
        partitions.extend(indexes.map(|&index| PartitionId { topic: topic.id, index }));
    }
    partitions
}
