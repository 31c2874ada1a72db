//! OffsetFetch.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::offset_fetch_response::{
    OffsetFetchResponseGroup, OffsetFetchResponsePartition, OffsetFetchResponsePartitions,
    OffsetFetchResponseTopic, OffsetFetchResponseTopics,
};
use kafka_protocol::messages::{OffsetFetchRequest, OffsetFetchResponse, TopicName};
use millrace_broker_runtime::ApiError;
use millrace_broker_runtime::coordinator_runtime::Access;
use millrace_broker_runtime::groups::{GroupCoordinator, MIRRORED_LEADER_EPOCH};
use millrace_groups::{
    GroupContext, GroupError, MemberIdentity, NamedPartition, OffsetAndMetadata,
};
use millrace_kafka_wire::request::MAX_ELEMENTS;
use millrace_lag::UNCHANGED_FOR_TAG;
use millrace_metadata::ClusterState;
use millrace_metadata::access::Operation;

use super::handlers::GroupHandlers;
use crate::auth::Caller;
use crate::handlers::call::Call;
use crate::handlers::codes::code_and_message;
use crate::handlers::duplicates::deduplicate;
use crate::handlers::lookup;

const FIRST_VERSION_WITH_GROUP_ERROR: i16 = 2;
const FIRST_VERSION_WITH_BATCHING: i16 = 8;

/// A topic's name, and the indexes of the partitions that the client asks about.
type RequestedTopic = (TopicName, Vec<i32>);

/// The options of a request, which apply to all of its groups.
#[derive(Clone, Copy)]
struct FetchOptions {
    require_stable: bool,
    /// The client wants to know for how long each offset has been unchanged.
    include_unchanged_for: bool,
}

/// What a request asks of one group.
#[derive(Clone, Copy)]
struct GroupFetch<'a> {
    group_id: &'a str,
    member: Option<MemberIdentity<'a>>,
    /// `None` asks for every partition that has an offset.
    topics: Option<&'a [RequestedTopic]>,
    options: FetchOptions,
}

/// What the group coordinator knows about the requested partitions.
#[derive(Default)]
struct FetchedOffsets {
    committed: BTreeMap<NamedPartition, OffsetAndMetadata>,
    /// The partitions that have an offset in an open transaction.
    unstable: BTreeSet<NamedPartition>,
    unchanged_for_ms: BTreeMap<NamedPartition, i64>,
}

impl GroupHandlers {
    pub(crate) async fn offset_fetch(
        &self,
        call: Call<'_>,
        request: OffsetFetchRequest,
    ) -> OffsetFetchResponse {
        let options = FetchOptions {
            require_stable: request.require_stable,
            include_unchanged_for: request.unknown_tagged_fields.contains_key(&UNCHANGED_FOR_TAG),
        };
        if call.version < FIRST_VERSION_WITH_BATCHING {
            return self.fetch_single_group(call, request, options).await;
        }
        let mut groups = Vec::new();
        let mut remaining_partitions = MAX_ELEMENTS;
        for (group, _) in deduplicate(request.groups, |group| group.group_id.clone()) {
            let is_member = group.member_id.is_some() || group.member_epoch >= 0;
            let member_id = group.member_id.as_deref().unwrap_or_default();
            let member = is_member.then_some(MemberIdentity {
                member_id,
                instance_id: None,
                epoch: group.member_epoch,
            });
            let mut topics: Option<Vec<RequestedTopic>> = group.topics.map(|topics| {
                topics.into_iter().map(|topic| (topic.name, topic.partition_indexes)).collect()
            });
            let result = async {
                limit_partitions(&mut topics, &mut remaining_partitions)?;
                let fetch = GroupFetch {
                    group_id: &group.group_id,
                    member,
                    topics: topics.as_deref(),
                    options,
                };
                self.fetch_offsets(call.caller, fetch).await
            }
            .await;
            let (error_code, _) = code_and_message(&result);
            groups.push(
                OffsetFetchResponseGroup::default()
                    .with_group_id(group.group_id)
                    .with_error_code(error_code)
                    .with_topics(result.unwrap_or_default()),
            );
        }
        OffsetFetchResponse::default().with_groups(groups)
    }

    async fn fetch_single_group(
        &self,
        call: Call<'_>,
        request: OffsetFetchRequest,
        options: FetchOptions,
    ) -> OffsetFetchResponse {
        let mut topics: Option<Vec<RequestedTopic>> = request.topics.map(|topics| {
            topics.into_iter().map(|topic| (topic.name, topic.partition_indexes)).collect()
        });
        let mut remaining_partitions = MAX_ELEMENTS;
        if let Err(error) = limit_partitions(&mut topics, &mut remaining_partitions) {
            return OffsetFetchResponse::default().with_error_code(error.code.code());
        }
        let fetch = GroupFetch {
            group_id: &request.group_id,
            member: None,
            topics: topics.as_deref(),
            options,
        };
        let result = self.fetch_offsets(call.caller, fetch).await;
        let (error_code, _) = code_and_message(&result);
        let topics = match result {
            Ok(topics) => topics,
            // These versions can only report the group's error on each requested partition.
            Err(_) if call.version < FIRST_VERSION_WITH_GROUP_ERROR => {
                FetchedOffsets::default().encode(fetch.topics)
            }
            Err(_) => Vec::new(),
        };
        let topics = topics.into_iter().map(|topic| to_single_group_topic(topic, error_code));
        OffsetFetchResponse::default().with_error_code(error_code).with_topics(topics.collect())
    }

    async fn fetch_offsets(
        &self,
        caller: &Caller,
        fetch: GroupFetch<'_>,
    ) -> Result<Vec<OffsetFetchResponseTopics>, ApiError> {
        caller.authorize_group(Operation::Describe, fetch.group_id)?;
        let partitions =
            fetch.topics.map(|topics| visible_partitions(&self.metadata.image(), caller, topics));
        let fetched = self.groups.request(fetch.group_id, Access::Any, |coordinator, context| {
            FetchedOffsets::read(coordinator, fetch, partitions.as_deref(), context)
        });
        let mut topics = fetched.await?.encode(fetch.topics);
        if fetch.topics.is_none() {
            topics.retain(|topic| caller.can_describe_topic(&topic.name));
        }
        for topic in &mut topics {
            if let Err(code) = caller.authorize_topic(Operation::Describe, &topic.name) {
                for partition in &mut topic.partitions {
                    partition.error_code = code.code();
                }
            }
        }
        Ok(topics)
    }
}

/// Drops duplicate partitions, and subtracts the requested ones from `remaining`. Arrays of plain numbers
/// escape the limit on a request's elements, and a partition's response may be a thousand times its index.
fn limit_partitions(
    topics: &mut Option<Vec<RequestedTopic>>,
    remaining: &mut usize,
) -> Result<(), ApiError> {
    let mut seen = BTreeMap::<TopicName, BTreeSet<i32>>::new();
    for (name, indexes) in topics.iter_mut().flatten() {
        let too_many =
            || ApiError::new(Code::InvalidRequest, "the request names too many partitions");
        *remaining = remaining.checked_sub(indexes.len()).ok_or_else(too_many)?;
        let seen_indexes = seen.entry(name.clone()).or_default();
        indexes.retain(|&index| seen_indexes.insert(index));
    }
    Ok(())
}

/// Returns the requested partitions that exist, and that the caller may describe.
fn visible_partitions(
    image: &ClusterState,
    caller: &Caller,
    topics: &[RequestedTopic],
) -> Vec<NamedPartition> {
    let mut partitions = Vec::new();
    for (name, indexes) in topics {
        for &index in indexes {
            if lookup::topic_with_partition(image, name, index).is_ok()
                && caller.can_describe_topic(name)
            {
                partitions.push((name.to_string(), index));
            }
        }
    }
    partitions
}

impl FetchedOffsets {
    fn read(
        coordinator: &mut GroupCoordinator,
        fetch: GroupFetch<'_>,
        partitions: Option<&[NamedPartition]>,
        context: GroupContext<'_>,
    ) -> Result<FetchedOffsets, GroupError> {
        let GroupFetch { group_id, member, options, .. } = fetch;
        let committed = coordinator.offsets(group_id, member, partitions, context.state)?;
        let mut fetched = FetchedOffsets { committed, ..FetchedOffsets::default() };
        if options.require_stable {
            fetched.unstable = coordinator.unstable_partitions(group_id);
        }
        if options.include_unchanged_for {
            for partition in fetched.committed.keys() {
                if let Some(since) = coordinator.offset_unchanged_since(group_id, partition) {
                    let elapsed_ms = context.latest.0.saturating_sub(since.0).max(0);
                    fetched.unchanged_for_ms.insert(partition.clone(), elapsed_ms);
                }
            }
        }
        Ok(fetched)
    }

    /// Returns the requested partitions in the request's order, or else all that have an offset.
    fn encode(&self, requested: Option<&[RequestedTopic]>) -> Vec<OffsetFetchResponseTopics> {
        if let Some(requested) = requested {
            return requested
                .iter()
                .map(|(name, indexes)| self.encode_topic(name.clone(), indexes))
                .collect();
        }
        let mut topics = BTreeMap::<&str, Vec<i32>>::new();
        for (name, index) in self.committed.keys() {
            topics.entry(name).or_default().push(*index);
        }
        topics
            .into_iter()
            .map(|(name, indexes)| self.encode_topic(TopicName(name.to_owned().into()), &indexes))
            .collect()
    }

    fn encode_topic(&self, name: TopicName, indexes: &[i32]) -> OffsetFetchResponseTopics {
        // The name comes from the client and may be long, so it is copied only once.
        let mut partition = (name.to_string(), 0);
        let partitions = indexes.iter().map(|&index| {
            partition.1 = index;
            self.encode_partition(&partition)
        });
        OffsetFetchResponseTopics::default().with_name(name).with_partitions(partitions.collect())
    }

    fn encode_partition(&self, partition: &NamedPartition) -> OffsetFetchResponsePartitions {
        let mut response = OffsetFetchResponsePartitions::default()
            .with_partition_index(partition.1)
            .with_committed_offset(-1);
        if self.unstable.contains(partition) {
            // The client asks again until the transaction has ended (KIP-447).
            return response.with_error_code(Code::UnstableOffsetCommit.code());
        }
        let Some(committed) = self.committed.get(partition) else { return response };
        if let Some(elapsed_ms) = self.unchanged_for_ms.get(partition) {
            let field = Bytes::copy_from_slice(&elapsed_ms.to_be_bytes());
            response.unknown_tagged_fields.insert(UNCHANGED_FOR_TAG, field);
        }
        let leader_epoch = match committed.leader_epoch {
            MIRRORED_LEADER_EPOCH => -1,
            leader_epoch => leader_epoch,
        };
        response
            .with_committed_offset(committed.offset)
            .with_committed_leader_epoch(leader_epoch)
            .with_metadata(Some(committed.metadata.clone().into()))
    }
}

/// Converts a topic to the form that it has before version 8. The group's error overrides a partition's.
fn to_single_group_topic(
    topic: OffsetFetchResponseTopics,
    group_error_code: i16,
) -> OffsetFetchResponseTopic {
    let partitions = topic.partitions.into_iter().map(|partition| {
        let error_code =
            if group_error_code == 0 { partition.error_code } else { group_error_code };
        OffsetFetchResponsePartition::default()
            .with_partition_index(partition.partition_index)
            .with_committed_offset(partition.committed_offset)
            .with_committed_leader_epoch(partition.committed_leader_epoch)
            .with_metadata(partition.metadata)
            .with_unknown_tagged_fields(partition.unknown_tagged_fields)
            .with_error_code(error_code)
    });
    OffsetFetchResponseTopic::default().with_name(topic.name).with_partitions(partitions.collect())
}
