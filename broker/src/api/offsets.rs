//! ListOffsets and OffsetForLeaderEpoch.

use std::collections::HashMap;
use std::sync::Arc;

use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::list_offsets_request::ListOffsetsPartition;
use kafka_protocol::messages::list_offsets_response::{
    ListOffsetsPartitionResponse, ListOffsetsTopicResponse,
};
use kafka_protocol::messages::offset_for_leader_epoch_request::OffsetForLeaderPartition;
use kafka_protocol::messages::offset_for_leader_epoch_response::{
    EpochEndOffset, OffsetForLeaderTopicResult,
};
use kafka_protocol::messages::{
    ListOffsetsRequest, ListOffsetsResponse, OffsetForLeaderEpochRequest,
    OffsetForLeaderEpochResponse,
};
use millrace_ids::{LeaderEpoch, Offset, Timestamp};
use millrace_kafka_wire::request::TopicRef;
use millrace_log::TimestampQuery;
use millrace_metadata::access::Operation;
use millrace_replica::{ReplicaError, ServingReplica};

use super::caller::Caller;
use super::codes::Failure;
use super::lookup;
use crate::disk::Reader;
use crate::hosted::Hosted;
use crate::node::Node;

const MAX_SEARCHES: u32 = 4;
const FIRST_VERSION_WITH_EPOCHS: i16 = 4;
const FIRST_VERSION_WITH_OFFSET_NOT_AVAILABLE: i16 = 5;

enum Target {
    Latest,
    Earliest,
    /// Of tiered storage, which holds nothing here.
    LatestTiered,
    Search(TimestampQuery),
}

#[derive(Clone, Copy)]
struct Terms {
    version: i16,
    is_read_committed: bool,
}

struct Listed {
    offset: Offset,
    timestamp: Timestamp,
    epoch: Option<LeaderEpoch>,
}

pub(super) async fn list(
    node: &Arc<Node>,
    caller: &Caller,
    version: i16,
    request: ListOffsetsRequest,
) -> ListOffsetsResponse {
    let state = node.state();
    let terms = Terms {
        version,
        is_read_committed: request.isolation_level == super::fetch::READ_COMMITTED,
    };
    let mut mentions = HashMap::<_, u32>::new();
    for topic in &request.topics {
        for partition in &topic.partitions {
            *mentions.entry((&topic.name, partition.partition_index)).or_default() += 1;
        }
    }
    let mut topics = Vec::new();
    for asked in request.topics.iter().filter(|it| !it.partitions.is_empty()) {
        let topic = lookup::allowed(
            &state,
            caller,
            Operation::Describe,
            &TopicRef::Name(asked.name.clone()),
        );
        let mut partitions = Vec::new();
        for partition in &asked.partitions {
            let index = partition.partition_index;
            let listed = match lookup::replica(node, topic, index) {
                Err(code @ Code::TopicAuthorizationFailed) => Err(code.into()),
                _ if mentions[&(&asked.name, index)] > 1 => Err(Code::InvalidRequest.into()),
                Ok(hosted) => list_steadily(node, &hosted, terms, partition).await,
                Err(code) => Err(code.into()),
            };
            partitions.push(listed_response(version, listed).with_partition_index(index));
        }
        let topic = ListOffsetsTopicResponse::default().with_name(asked.name.clone());
        topics.push(topic.with_partitions(partitions));
    }
    ListOffsetsResponse::default().with_topics(topics)
}

/// Retention or compaction may overtake a search, which is no fault of the storage.
async fn list_steadily(
    node: &Arc<Node>,
    hosted: &Arc<Hosted>,
    terms: Terms,
    asked: &ListOffsetsPartition,
) -> Result<Option<Listed>, Failure> {
    for _ in 1..MAX_SEARCHES {
        match list_one(node, hosted, terms, asked).await {
            Err(failure) if failure.code == Code::KafkaStorageError => {}
            listed => return listed,
        }
    }
    list_one(node, hosted, terms, asked).await
}

async fn list_one(
    node: &Arc<Node>,
    hosted: &Arc<Hosted>,
    terms: Terms,
    asked: &ListOffsetsPartition,
) -> Result<Option<Listed>, Failure> {
    let target = match (asked.timestamp, terms.version) {
        // In version 0 a time asks where segments start.
        (0.., 1..) => Target::Search(TimestampQuery::AtOrAfter(Timestamp(asked.timestamp))),
        (-1, _) => Target::Latest,
        (-2, _) | (-4, 8..) => Target::Earliest,
        (-3, 7..) => Target::Search(TimestampQuery::MaxTimestamp),
        (-5, 9..) => Target::LatestTiered,
        _ => return Err(Code::UnsupportedVersion.into()),
    };
    let stated_epoch = lookup::stated_epoch(asked.current_leader_epoch);
    let at = |serving: ServingReplica<'_>, offset| {
        Some(Listed { offset, timestamp: Timestamp(-1), epoch: serving.epoch_at(offset) })
    };
    let (listed, search) = hosted.with(node, |replica| {
        let serving = replica.serving(stated_epoch)?;
        let visible =
            |end| if terms.is_read_committed { serving.log.last_stable_offset(end) } else { end };
        Ok::<_, ReplicaError>(match target {
            Target::Latest => (at(serving, visible(serving.latest_offset()?)), None),
            Target::Earliest => (at(serving, serving.earliest_offset()?), None),
            Target::LatestTiered => (None, None),
            Target::Search(search) => {
                let is_final = matches!(search, TimestampQuery::AtOrAfter(_));
                let job = serving.log.plan_search(search, visible(serving.high_watermark));
                (None, Some((job, is_final, serving.leader_epoch, serving.latest_offset())))
            }
        })
    })?;
    let Some((job, is_final, epoch, latest)) = search else { return Ok(listed) };
    let found = hosted.run_read(node, Reader::Other, || job.run()).await?;
    hosted.with(node, |replica| replica.serving(Some(epoch)).map(drop))?;
    // Only the first record past a time stays the answer whatever else turns out to be committed.
    if !(is_final && found.is_some()) {
        latest?;
    }
    Ok(found.map(|it| Listed {
        offset: it.offset,
        timestamp: it.timestamp,
        epoch: Some(it.leader_epoch),
    }))
}

fn listed_response(
    version: i16,
    listed: Result<Option<Listed>, Failure>,
) -> ListOffsetsPartitionResponse {
    let response = ListOffsetsPartitionResponse::default();
    match listed.map_err(|failure| failure.code) {
        Ok(None) => response,
        Ok(Some(Listed { offset, timestamp, epoch })) => {
            let epoch =
                epoch.filter(|_| version >= FIRST_VERSION_WITH_EPOCHS).map_or(-1, |it| it.0);
            response.with_offset(offset.0).with_timestamp(timestamp.0).with_leader_epoch(epoch)
        }
        Err(Code::OffsetNotAvailable) if version < FIRST_VERSION_WITH_OFFSET_NOT_AVAILABLE => {
            response.with_error_code(Code::LeaderNotAvailable.code())
        }
        Err(code) => response.with_error_code(code.code()),
    }
}

pub(super) fn epoch_ends(
    node: &Arc<Node>,
    caller: &Caller,
    request: OffsetForLeaderEpochRequest,
) -> OffsetForLeaderEpochResponse {
    let state = node.state();
    let topics = request.topics.into_iter().map(|asked| {
        let named = TopicRef::Name(asked.topic.clone());
        let topic = match caller.may_on_cluster(Operation::ClusterAction) {
            true => lookup::topic(&state, &named),
            false => lookup::allowed(&state, caller, Operation::Describe, &named),
        };
        let partitions = asked.partitions.iter().map(|partition| {
            let response = EpochEndOffset::default().with_partition(partition.partition);
            match epoch_end(node, lookup::replica(node, topic, partition.partition), partition) {
                Ok(Some((epoch, end))) => {
                    response.with_leader_epoch(epoch.0).with_end_offset(end.0)
                }
                Ok(None) => response,
                Err(failure) => response.with_error_code(failure.code.code()),
            }
        });
        let partitions = partitions.collect();
        OffsetForLeaderTopicResult::default().with_topic(asked.topic).with_partitions(partitions)
    });
    OffsetForLeaderEpochResponse::default().with_topics(topics.collect())
}

fn epoch_end(
    node: &Arc<Node>,
    hosted: Result<Arc<Hosted>, Code>,
    asked: &OffsetForLeaderPartition,
) -> Result<Option<(LeaderEpoch, Offset)>, Failure> {
    hosted?.with(node, |replica| {
        let serving = replica.serving(lookup::stated_epoch(asked.current_leader_epoch))?;
        Ok(serving.end_offset_for_epoch(LeaderEpoch(asked.leader_epoch)))
    })
}
