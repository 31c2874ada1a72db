//! Requests about one partition. Each has both the topic's name and its id, and so suits every
//! version.

use bytes::Bytes;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::fetch_response::PartitionData;
use kafka_protocol::messages::list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic};
use kafka_protocol::messages::offset_for_leader_epoch_request::{
    OffsetForLeaderPartition, OffsetForLeaderTopic,
};
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use kafka_protocol::messages::produce_response::PartitionProduceResponse;
use kafka_protocol::messages::{
    BrokerId, FetchRequest, ListOffsetsRequest, OffsetForLeaderEpochRequest, ProduceRequest,
};

use super::{Connection, TIMEOUT, Topic, to_result, values, versions};

pub(crate) const LATEST: i64 = -1;
pub(crate) const EARLIEST: i64 = -2;
pub(crate) const MAX_TIMESTAMP: i64 = -3;

pub(crate) struct Partition {
    pub(crate) topic: Topic,
    pub(crate) index: i32,
    pub(crate) leader: BrokerId,
    pub(crate) leader_epoch: i32,
    pub(crate) replicas: Vec<BrokerId>,
    /// A connection to the leader, unless a test has replaced it.
    pub(crate) connection: Connection,
}

impl Partition {
    /// Returns a Produce request with `acks=all`.
    pub(crate) fn produce_request(&self, records: impl Into<Bytes>) -> ProduceRequest {
        let data = PartitionProduceData::default().with_index(self.index);
        let topic = TopicProduceData::default()
            .with_name(self.topic.name.clone())
            .with_topic_id(self.topic.id)
            .with_partition_data(vec![data.with_records(Some(records.into()))]);
        ProduceRequest::default()
            .with_acks(-1)
            .with_timeout_ms(TIMEOUT.as_millis() as i32)
            .with_topic_data(vec![topic])
    }

    /// Returns the base offset.
    #[track_caller]
    pub(crate) fn produce(&mut self, records: impl Into<Bytes>) -> Result<i64, ResponseError> {
        let request = self.produce_request(records);
        self.produce_in(*versions::<ProduceRequest>().end(), &request)
    }

    #[track_caller]
    pub(crate) fn produce_in(
        &mut self,
        version: i16,
        request: &ProduceRequest,
    ) -> Result<i64, ResponseError> {
        let response = self.produce_response(version, request);
        assert_eq!(response.base_offset == -1, response.error_code != 0, "{response:?}");
        to_result(response.error_code).map(|()| response.base_offset)
    }

    #[track_caller]
    pub(crate) fn produce_response(
        &mut self,
        version: i16,
        request: &ProduceRequest,
    ) -> PartitionProduceResponse {
        let mut topic = self.connection.call_in(version, request).responses.remove(0);
        match version {
            ..13 => assert_eq!(topic.name, self.topic.name),
            _ => assert_eq!(topic.topic_id, self.topic.id),
        }
        assert_eq!(topic.partition_responses[0].index, self.index);
        topic.partition_responses.remove(0)
    }

    /// Returns a Fetch request that does not wait, and has no size limit.
    pub(crate) fn fetch_request(&self, offset: i64) -> FetchRequest {
        fetch_all([(self, offset)])
    }

    #[track_caller]
    pub(crate) fn fetch(&mut self, offset: i64) -> PartitionData {
        self.fetch_with(&self.fetch_request(offset))
    }

    #[track_caller]
    pub(crate) fn fetch_with(&mut self, request: &FetchRequest) -> PartitionData {
        self.fetch_in(*versions::<FetchRequest>().end(), request)
    }

    #[track_caller]
    pub(crate) fn fetch_in(&mut self, version: i16, request: &FetchRequest) -> PartitionData {
        let mut response = self.connection.call_in(version, request);
        assert_eq!(to_result(response.error_code), Ok(()));
        let mut topic = response.responses.remove(0);
        match version {
            ..13 => assert_eq!(topic.topic, self.topic.name),
            _ => assert_eq!(topic.topic_id, self.topic.id),
        }
        let data = topic.partitions.remove(0);
        assert_eq!(data.partition_index, self.index);
        assert!(data.records.is_some(), "records are never null: {data:?}");
        data
    }

    /// The values of all committed records.
    #[track_caller]
    pub(crate) fn contents(&mut self) -> Vec<String> {
        let mut all = Vec::new();
        loop {
            let data = self.fetch(all.len() as i64);
            assert_eq!(to_result(data.error_code), Ok(()));
            let more = values(&data);
            if more.is_empty() {
                assert_eq!(all.len() as i64, data.high_watermark);
                return all;
            }
            all.extend(more);
        }
    }

    pub(crate) fn list_offsets_request(&self, timestamp: i64) -> ListOffsetsRequest {
        let partition = ListOffsetsPartition::default().with_partition_index(self.index);
        let topic = ListOffsetsTopic::default()
            .with_name(self.topic.name.clone())
            .with_partitions(vec![partition.with_timestamp(timestamp)]);
        ListOffsetsRequest::default().with_replica_id(BrokerId(-1)).with_topics(vec![topic])
    }

    /// Returns the offset and its timestamp.
    #[track_caller]
    pub(crate) fn offset_at(&mut self, timestamp: i64) -> Result<(i64, i64), ResponseError> {
        let request = self.list_offsets_request(timestamp);
        self.list_offsets_in(*versions::<ListOffsetsRequest>().end(), &request)
    }

    #[track_caller]
    pub(crate) fn list_offsets_in(
        &mut self,
        version: i16,
        request: &ListOffsetsRequest,
    ) -> Result<(i64, i64), ResponseError> {
        let response =
            self.connection.call_in(version, request).topics.remove(0).partitions.remove(0);
        let found = (response.offset, response.timestamp);
        assert!(response.error_code == 0 || found == (-1, -1), "{response:?}");
        to_result(response.error_code).map(|()| found)
    }

    /// Returns the newest leader epoch up to `epoch`, and its end offset. `current` is the leader
    /// epoch that the client knows.
    #[track_caller]
    pub(crate) fn end_of_epoch(
        &mut self,
        version: i16,
        epoch: i32,
        current: i32,
    ) -> Result<(i32, i64), ResponseError> {
        let partition = OffsetForLeaderPartition::default()
            .with_partition(self.index)
            .with_current_leader_epoch(current)
            .with_leader_epoch(epoch);
        let topic = OffsetForLeaderTopic::default()
            .with_topic(self.topic.name.clone())
            .with_partitions(vec![partition]);
        let request = OffsetForLeaderEpochRequest::default()
            .with_replica_id(BrokerId(-1))
            .with_topics(vec![topic]);
        let response =
            self.connection.call_in(version, &request).topics.remove(0).partitions.remove(0);
        let found = (response.leader_epoch, response.end_offset);
        assert!(response.error_code == 0 || found == (-1, -1), "{response:?}");
        to_result(response.error_code).map(|()| found)
    }

    /// Returns the results of Fetch, ListOffsets and OffsetForLeaderEpoch for a client whose leader
    /// epoch is `current`.
    pub(crate) fn reads_in_epoch(&mut self, current: i32) -> [Result<(), ResponseError>; 3] {
        let mut fetch = self.fetch_request(0);
        fetch.topics[0].partitions[0].current_leader_epoch = current;
        let mut list = self.list_offsets_request(LATEST);
        list.topics[0].partitions[0].current_leader_epoch = current;
        [
            to_result(self.fetch_in(12, &fetch).error_code),
            self.list_offsets_in(4, &list).map(drop),
            self.end_of_epoch(4, 0, current).map(drop),
        ]
    }
}

/// A Fetch of several partitions of one topic, each from its own offset.
pub(crate) fn fetch_all<const N: usize>(wanted: [(&Partition, i64); N]) -> FetchRequest {
    let partitions = wanted.map(|(partition, offset)| {
        FetchPartition::default()
            .with_partition(partition.index)
            .with_fetch_offset(offset)
            .with_partition_max_bytes(i32::MAX)
    });
    let Topic { name, id } = wanted[0].0.topic.clone();
    let topic = FetchTopic::default().with_topic(name).with_topic_id(id);
    FetchRequest::default().with_topics(vec![topic.with_partitions(partitions.into())])
}
