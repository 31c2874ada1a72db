//! An administrator who creates and deletes topics, deletes records and reassigns replicas.

use std::time::Duration;

use kafka_protocol::messages::alter_partition_reassignments_request::{
    ReassignablePartition, ReassignableTopic,
};
use kafka_protocol::messages::create_topics_request::{CreatableTopic, CreatableTopicConfig};
use kafka_protocol::messages::delete_records_request::{
    DeleteRecordsPartition, DeleteRecordsTopic,
};
use kafka_protocol::messages::delete_topics_request::DeleteTopicState;
use kafka_protocol::messages::incremental_alter_configs_request::{
    AlterConfigsResource, AlterableConfig,
};
use kafka_protocol::messages::{
    AlterPartitionReassignmentsRequest, BrokerId, CreateTopicsRequest, CreateTopicsResponse,
    DeleteRecordsRequest, DeleteRecordsResponse, DeleteTopicsRequest, DeleteTopicsResponse,
    FindCoordinatorRequest, IncrementalAlterConfigsRequest, IncrementalAlterConfigsResponse,
};
use millrace_ids::{Offset, Timestamp};
use millrace_kafka_client::Code;
use millrace_kafka_wire::batch::BatchBuilder;
use millrace_metadata::Config;
use uuid::Uuid;

use super::client::{BROKER_TIMEOUT_MS, Client, Failure, Target, topic_name};
use super::consumer::EARLIEST_TIMESTAMP;
use crate::environment::executor::{now, sleep};
use crate::environment::process::time_of_day;
use crate::history::{Check, Place};
use crate::plan::Restore;
use crate::topics::{BACKFILL, OFFSETS, PERMANENT, Partition, SCRATCH, TRANSACTIONS};
use crate::world::Phase;
use crate::{random, records};

const TOPIC_RESOURCE: i8 = 2;
const DELETE_CONFIG: i8 = 1;
const BACKFILL_AGE_MS: i64 = 30 * 86_400_000;
/// Retention leaves a record alone for this long after its append, however old its timestamp is.
const MIN_RETENTION: Duration = Duration::from_secs(5 * 60);

impl Client {
    /// Repeats the request until the topic exists. It can be rejected while the cluster is too small.
    pub(crate) async fn create_topic(&self, name: &'static str, partitions: usize, config: Config) {
        let configs = config.into_iter().map(|(key, value)| {
            CreatableTopicConfig::default().with_name(key.into()).with_value(Some(value.into()))
        });
        let topic = CreatableTopic::default()
            .with_name(topic_name(name))
            .with_num_partitions(partitions as i32)
            .with_replication_factor(self.world.plan.replication_factor as i16)
            .with_configs(configs.collect());
        let request = CreateTopicsRequest::default()
            .with_timeout_ms(BROKER_TIMEOUT_MS)
            .with_topics(vec![topic]);
        let code = |response: &CreateTopicsResponse| response.topics[0].error_code;
        loop {
            match self.call_until_known(Target::AnyBroker, 7, &request, code).await {
                Ok(_) | Err(Failure::Rejected(Code::TopicAlreadyExists)) => return,
                Err(failure) => tracing::info!(name, ?failure, "cannot create a topic"),
            }
            sleep(random::millis(100..1000)).await;
        }
    }

    /// The first search for a group coordinator or a transaction coordinator creates its topic.
    pub(super) async fn create_internal_topics(&self) {
        for key_type in [0, 1] {
            let request =
                FindCoordinatorRequest::default().with_key("any".into()).with_key_type(key_type);
            let found = self
                .call_until_known(Target::AnyBroker, 3, &request, |response| response.error_code);
            found.await.expect("every key has a coordinator");
        }
    }

    /// Deletes the topic that has this name now, and records its id in the history.
    pub(crate) async fn delete_topic(&self, partition: Partition) {
        let Some(id) = partition.id(&self.world.main.state()) else { return };
        let topic = DeleteTopicState::default().with_topic_id(Uuid::from_u128(id.topic.0));
        let request = DeleteTopicsRequest::default()
            .with_timeout_ms(BROKER_TIMEOUT_MS)
            .with_topics(vec![topic]);
        let code = |response: &DeleteTopicsResponse| response.responses[0].error_code;
        while !self.world.main.state().is_topic_deleted(id.topic) {
            if self.call(Target::AnyBroker, 6, &request, code).await.is_ok() {
                break;
            }
            sleep(random::millis(10..500)).await;
        }
        self.history().deleted_topics.push(id.topic);
    }

    pub(crate) async fn set_topic_config(
        &self,
        topic: &'static str,
        key: &'static str,
        value: impl ToString,
    ) {
        let config = AlterableConfig::default()
            .with_name(key.into())
            .with_value(Some(value.to_string().into()));
        self.alter_topic_config(topic, config).await;
    }

    pub(crate) async fn reset_topic_config(&self, topic: &'static str, key: &'static str) {
        let config =
            AlterableConfig::default().with_name(key.into()).with_config_operation(DELETE_CONFIG);
        self.alter_topic_config(topic, config).await;
    }

    async fn alter_topic_config(&self, topic: &'static str, config: AlterableConfig) {
        let resource = AlterConfigsResource::default()
            .with_resource_type(TOPIC_RESOURCE)
            .with_resource_name(topic.into())
            .with_configs(vec![config]);
        let request = IncrementalAlterConfigsRequest::default().with_resources(vec![resource]);
        let code = |response: &IncrementalAlterConfigsResponse| response.responses[0].error_code;
        let altered = self.call_until_known(Target::AnyBroker, 1, &request, code).await;
        altered.expect("the setting is valid");
    }

    /// An offset of -1 means the high watermark.
    pub(crate) async fn delete_records(
        &self,
        partition: Partition,
        below: Offset,
    ) -> Result<(), Failure> {
        let deletion = DeleteRecordsPartition::default()
            .with_partition_index(partition.index)
            .with_offset(below.0);
        let topic = DeleteRecordsTopic::default()
            .with_name(topic_name(partition.topic))
            .with_partitions(vec![deletion]);
        let request = DeleteRecordsRequest::default()
            .with_timeout_ms(BROKER_TIMEOUT_MS)
            .with_topics(vec![topic]);
        let code = |response: &DeleteRecordsResponse| response.topics[0].partitions[0].error_code;
        self.call(Target::Leader(partition), 2, &request, code).await.map(drop)
    }

    /// Keeps the records that a consumer has yet to read, and each producer's last batch.
    pub(super) async fn keep_deleting_records(self, partition: Partition) {
        // A deletion would take records from under a drill, whose backup the history could then not describe.
        let has_drill = matches!(self.world.plan.restore(), Some(Restore::Drill(_)));
        let is_active = random::percent(50) && !has_drill;
        while is_active && self.pause().await {
            let below = {
                let mut history = self.history();
                let known = history.of(partition);
                let needed = known.last_batches.values().chain(&known.positions).copied().min();
                known.requested_start_offset =
                    known.requested_start_offset.max(needed.unwrap_or_default());
                known.requested_start_offset
            };
            if self.delete_records(partition, below).await.is_ok() {
                self.history().of(partition).acknowledged_start_offsets.push((now(), below));
            }
            sleep(random::millis(500..5000)).await;
        }
    }

    pub(super) async fn create_and_delete_topics(self) {
        self.while_busy(async {
            for partition in SCRATCH {
                if !self.pause().await {
                    return;
                }
                self.create_topic(partition.topic, 1, self.world.plan.topic_config("delete")).await;
                let mut batch = BatchBuilder::new();
                records::add(&mut batch, 0, None);
                _ = self.produce(partition, &batch).await;
                sleep(random::millis(0..3000)).await;
                self.delete_topic(partition).await;
            }
        })
        .await;
    }

    /// Writes a record that is older than its topic's retention, and checks that it stays for a while.
    pub(super) async fn backfill(self) {
        self.create_topic(BACKFILL.topic, 1, self.world.plan.topic_config("delete")).await;
        let mut batch = BatchBuilder::new();
        batch.record(Timestamp(time_of_day().0 - BACKFILL_AGE_MS), Some(&[0]), None);
        let protected_until = now() + MIN_RETENTION;
        let offset = self.produce(BACKFILL, &batch).await.expect("any timestamp is valid");
        while self.pause().await {
            if let Ok(earliest) = self.list_offset(BACKFILL, EARLIEST_TIMESTAMP).await
                && earliest > offset
                && now() < protected_until
            {
                let detail = "a record with an old timestamp was deleted right after its append";
                self.history().report(Check::Lost, Place::Offset(BACKFILL, offset), detail);
            }
            sleep(random::millis(1000..3000)).await;
        }
    }

    /// Never leaves a partition with fewer replicas than it began with, since the fault budget rests on them.
    pub(super) async fn keep_reassigning(self) {
        let plan = &self.world.plan;
        while self.pause().await && self.world.phase.get() == Phase::RandomFaults {
            let partition = random::pick(&PERMANENT);
            let is_internal = [OFFSETS, TRANSACTIONS].contains(&partition);
            let replicas =
                if is_internal { plan.internal_replicas } else { plan.replication_factor };
            let replicas = (replicas + random::pick(&[0, 0, 1])).min(plan.brokers());
            let target = random::distinct(replicas, plan.brokers());
            let target = Vec::from_iter(target.into_iter().map(|broker| BrokerId(broker as i32)));
            // A request without replicas cancels the reassignment in progress.
            let reassignment = ReassignablePartition::default()
                .with_partition_index(partition.index)
                .with_replicas(random::percent(75).then_some(target));
            let topic = ReassignableTopic::default()
                .with_name(topic_name(partition.topic))
                .with_partitions(vec![reassignment]);
            let request = AlterPartitionReassignmentsRequest::default()
                .with_timeout_ms(BROKER_TIMEOUT_MS)
                .with_topics(vec![topic]);
            let call = self.call(Target::AnyBroker, 0, &request, |response| response.error_code);
            self.while_busy(async { _ = call.await }).await;
            let max_ms = random::pick(&[10, 3000]);
            sleep(random::millis(0..max_ms)).await;
        }
    }
}
