//! ListOffsets.

use std::collections::BTreeMap;
use std::sync::Arc;

use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::list_offsets_response::{
    ListOffsetsPartitionResponse, ListOffsetsTopicResponse,
};
use kafka_protocol::messages::{ListOffsetsRequest, ListOffsetsResponse};
use millrace_broker_runtime::replica::{LocalReplica, Replicas};
use millrace_broker_runtime::storage::ReadPriority;
use millrace_broker_runtime::tier::{RemoteLog, RemoteReader};
use millrace_broker_runtime::{ApiError, BrokerRuntime, MetadataCache};
use millrace_ids::{LeaderEpoch, Offset, Timestamp};
use millrace_kafka_wire::request::TopicRef;
use millrace_log::TimestampQuery;
use millrace_metadata::access::Operation;
use millrace_replica::{ReplicaError, ServingReplica};

use super::call::Call;
use super::isolation::READ_COMMITTED;
use super::lookup;

const MAX_SEARCH_ATTEMPTS: u32 = 4;
const FIRST_VERSION_WITH_EPOCHS: i16 = 4;
const FIRST_VERSION_WITH_OFFSET_NOT_AVAILABLE: i16 = 5;

pub(super) struct ListOffsetsHandler {
    metadata: Arc<MetadataCache>,
    replicas: Arc<Replicas>,
    remote_reader: Arc<RemoteReader>,
}

/// What a request asks of one partition.
struct Query<'a> {
    replica: &'a Arc<LocalReplica>,
    remote_reader: &'a RemoteReader,
    leader_epoch: Option<LeaderEpoch>,
    is_read_committed: bool,
}

struct ListedOffset {
    offset: Offset,
    timestamp: Timestamp,
    epoch: Option<LeaderEpoch>,
}

type ListResult = Result<Option<ListedOffset>, ApiError>;

impl ListOffsetsHandler {
    pub(super) fn new(broker: &BrokerRuntime) -> ListOffsetsHandler {
        let foundation = &broker.foundation;
        ListOffsetsHandler {
            metadata: foundation.metadata.clone(),
            replicas: foundation.replicas.clone(),
            remote_reader: foundation.remote_reader.clone(),
        }
    }

    pub(super) async fn list_offsets(
        &self,
        Call { caller, version, .. }: Call<'_>,
        request: ListOffsetsRequest,
    ) -> ListOffsetsResponse {
        let image = self.metadata.image();
        let is_read_committed = request.isolation_level == READ_COMMITTED;
        let mut mentions = BTreeMap::<_, u32>::new();
        for topic in &request.topics {
            for partition in &topic.partitions {
                *mentions.entry((&topic.name, partition.partition_index)).or_default() += 1;
            }
        }
        let mut topics = Vec::new();
        for requested in request.topics.iter().filter(|topic| !topic.partitions.is_empty()) {
            let name = TopicRef::Name(requested.name.clone());
            let topic = lookup::authorized_topic(&image, caller, Operation::Describe, &name);
            let mut partitions = Vec::new();
            for partition in &requested.partitions {
                let index = partition.partition_index;
                let result = match lookup::replica(&self.replicas, topic, index) {
                    Err(code @ Code::TopicAuthorizationFailed) => Err(code.into()),
                    _ if mentions[&(&requested.name, index)] > 1 => {
                        Err(Code::InvalidRequest.into())
                    }
                    Ok(replica) => {
                        let leader_epoch = lookup::leader_epoch(partition.current_leader_epoch);
                        let (replica, remote_reader) = (&replica, &*self.remote_reader);
                        let query =
                            Query { replica, remote_reader, leader_epoch, is_read_committed };
                        list(query, version, partition.timestamp).await
                    }
                    Err(code) => Err(code.into()),
                };
                partitions.push(partition_response(version, result).with_partition_index(index));
            }
            let topic = ListOffsetsTopicResponse::default().with_name(requested.name.clone());
            topics.push(topic.with_partitions(partitions));
        }
        ListOffsetsResponse::default().with_topics(topics)
    }
}

async fn list(query: Query<'_>, version: i16, timestamp: i64) -> ListResult {
    match (timestamp, version) {
        // In version 0, a timestamp asks where segments start, which is not supported.
        (timestamp @ 0.., 1..) => {
            query.search(TimestampQuery::AtOrAfter(Timestamp(timestamp))).await
        }
        (-1, _) => {
            query.look_up(|serving| Ok(Some(query.visible_end(serving, serving.latest_offset()?))))
        }
        (-2, _) => query.look_up(|serving| Ok(Some(serving.earliest_offset()?))),
        (-3, 7..) => query.search(TimestampQuery::MaxTimestamp).await,
        // This asks for the earliest offset on the volume (KIP-405).
        (-4, 8..) => query.look_up(|serving| {
            let earliest = serving.earliest_offset()?;
            Ok(Some(if serving.is_remote(earliest) {
                serving.log.first_stored_offset()
            } else {
                earliest
            }))
        }),
        // This asks for the last offset in the bucket (KIP-1005).
        (-5, 9..) => {
            let tiered_offset = query.replica.with(|replica| replica.tiered_offset());
            query.look_up(|serving| {
                let (log, start_offset) = (serving.log, serving.log_start_offset());
                let evicted_offset = log.has_remote_history().then(|| log.first_stored_offset());
                let end_offset = tiered_offset.max(evicted_offset.unwrap_or_default());
                Ok((end_offset > start_offset).then_some(end_offset + -1))
            })
        }
        _ => Err(Code::UnsupportedVersion.into()),
    }
}

impl Query<'_> {
    fn visible_end(&self, serving: &ServingReplica<'_>, end: Offset) -> Offset {
        if self.is_read_committed { serving.log.last_stable_offset(end) } else { end }
    }

    /// Lists an offset that needs no read of the log.
    fn look_up(
        &self,
        offset_in: impl FnOnce(&ServingReplica<'_>) -> Result<Option<Offset>, ReplicaError>,
    ) -> ListResult {
        self.replica.with(|replica| {
            let serving = replica.serving(self.leader_epoch)?;
            let Some(offset) = offset_in(&serving)? else { return Ok(None) };
            Ok(Some(ListedOffset {
                offset,
                timestamp: Timestamp(-1),
                epoch: serving.epoch_at(offset),
            }))
        })
    }

    /// Retention or compaction may overtake a search. That is no fault of the disk, so the search is repeated.
    async fn search(&self, query: TimestampQuery) -> ListResult {
        for _ in 1..MAX_SEARCH_ATTEMPTS {
            match self.search_once(query).await {
                Err(error) if error.code == Code::KafkaStorageError => {}
                result => return result,
            }
        }
        self.search_once(query).await
    }

    async fn search_once(&self, query: TimestampQuery) -> ListResult {
        let (job, remote, epoch, latest_offset) = self.replica.with(|replica| {
            let serving = replica.serving(self.leader_epoch)?;
            let (start, end) =
                (serving.log_start_offset(), self.visible_end(&serving, serving.high_watermark));
            let remote = RemoteLog::holding(self.replica.id(), &serving, start);
            let remote = remote.map(|log| (log, start..end.min(log.end_offset)));
            let job = serving.log.plan_search(query, end);
            Ok::<_, ReplicaError>((job, remote, serving.leader_epoch, serving.latest_offset()))
        })?;
        let mut found = self.replica.run_read(ReadPriority::Normal, || job.run()).await?;
        if let Some((log, offsets)) = remote {
            let remote = self.remote_reader.search(log, offsets, query).await;
            let remote = remote
                .map_err(|error| self.remote_reader.handle_failure(self.replica, log, &error))?;
            let is_local_better = query == TimestampQuery::MaxTimestamp
                && found.map(|record| record.timestamp) > remote.map(|record| record.timestamp);
            if !is_local_better {
                found = remote.or(found);
            }
        }
        self.replica.with(|replica| replica.serving(Some(epoch)).map(drop))?;
        // A new leader may not know all that is committed. Only the first record after a timestamp
        // remains the right result whatever else turns out to be committed.
        let is_final = found.is_some() && matches!(query, TimestampQuery::AtOrAfter(_));
        if !is_final {
            latest_offset?;
        }
        Ok(found.map(|record| ListedOffset {
            offset: record.offset,
            timestamp: record.timestamp,
            epoch: Some(record.leader_epoch),
        }))
    }
}

fn partition_response(version: i16, result: ListResult) -> ListOffsetsPartitionResponse {
    let response = ListOffsetsPartitionResponse::default();
    match result.map_err(|error| error.code) {
        Ok(None) => response,
        Ok(Some(ListedOffset { offset, timestamp, epoch })) => {
            let epoch = epoch.filter(|_| version >= FIRST_VERSION_WITH_EPOCHS);
            let epoch = epoch.map_or(-1, |epoch| epoch.0);
            response.with_offset(offset.0).with_timestamp(timestamp.0).with_leader_epoch(epoch)
        }
        Err(Code::OffsetNotAvailable) if version < FIRST_VERSION_WITH_OFFSET_NOT_AVAILABLE => {
            response.with_error_code(Code::LeaderNotAvailable.code())
        }
        Err(code) => response.with_error_code(code.code()),
    }
}
