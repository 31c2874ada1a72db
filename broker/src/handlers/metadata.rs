//! Metadata, and the automatic creation of the topics that it names.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::metadata_response::{MetadataResponseBroker, MetadataResponseTopic};
use kafka_protocol::messages::{MetadataRequest, MetadataResponse, TopicName};
use millrace_broker_runtime::coordinator::{AUTO_CREATE_TIMEOUT, CoordinatorChannel};
use millrace_broker_runtime::{BrokerRuntime, DisconnectedLeader, MetadataCache};
use millrace_ids::TopicId;
use millrace_kafka_wire::request::TopicRef;
use millrace_metadata::access::{CLUSTER_RESOURCE_NAME, Operation, ResourceKind};
use millrace_metadata::settings::{ClusterSettings, check_topic_name, is_internal_topic};
use millrace_metadata::{ClusterState, Topic};
use millrace_rpc::proto::NewTopic;
use millrace_runtime::Runtime;
use uuid::Uuid;

use super::call::Call;
use super::lookup;
use super::partition_metadata::PartitionDescriber;
use crate::auth::Caller;

const FIRST_VERSION_WITH_LOOKUP_BY_ID: i16 = 12;

/// The error to give for each topic whose creation was tried, if the image does not have it afterwards.
type CreationErrors = BTreeMap<String, Code>;

pub(super) struct MetadataHandler {
    runtime: Arc<dyn Runtime>,
    metadata: Arc<MetadataCache>,
    coordinator: Arc<CoordinatorChannel>,
    disconnected_leader: Arc<DisconnectedLeader>,
    partitions: PartitionDescriber,
}

impl MetadataHandler {
    pub(super) fn new(broker: &BrokerRuntime) -> MetadataHandler {
        let foundation = &broker.foundation;
        MetadataHandler {
            runtime: foundation.supervisor.runtime().clone(),
            metadata: foundation.metadata.clone(),
            coordinator: foundation.coordinator.clone(),
            disconnected_leader: foundation.disconnected_leader.clone(),
            partitions: PartitionDescriber::new(broker),
        }
    }

    pub(super) async fn metadata(
        &self,
        call: Call<'_>,
        request: MetadataRequest,
    ) -> MetadataResponse {
        let caller = call.caller;
        // Version 0 has no null, and asks for all topics with an empty list.
        let requested = request.topics.filter(|topics| call.version > 0 || !topics.is_empty());
        let creation_errors = match &requested {
            Some(topics) if request.allow_auto_topic_creation => {
                self.auto_create(caller, topics).await
            }
            _ => CreationErrors::new(),
        };
        self.wait_for_failover().await;
        let image = self.metadata.image();
        let mut topics: Vec<_> = match requested {
            Some(mut requested) => {
                let mut seen = BTreeSet::new();
                requested.retain(|topic| seen.insert((topic.name.clone(), topic.topic_id)));
                let describe =
                    |topic| self.describe_requested(call, &image, topic, &creation_errors);
                requested.into_iter().map(describe).collect()
            }
            None => {
                let visible = image.topics().filter(|topic| caller.can_describe_topic(&topic.name));
                visible.map(|topic| self.describe_topic(caller, &image, topic)).collect()
            }
        };
        if request.include_topic_authorized_operations {
            let denied = Code::TopicAuthorizationFailed.code();
            for topic in topics.iter_mut().filter(|topic| topic.error_code != denied) {
                if let Some(name) = &topic.name {
                    topic.topic_authorized_operations =
                        caller.authorized_operations(ResourceKind::Topic, name);
                }
            }
        }
        let mut response = MetadataResponse::default()
            .with_brokers(self.describe_brokers(caller, &image))
            .with_cluster_id(image.id().map(|id| id.to_string().into()))
            .with_controller_id(lookup::controller_id(&image, caller))
            .with_topics(topics);
        if request.include_cluster_authorized_operations {
            response.cluster_authorized_operations =
                caller.authorized_operations(ResourceKind::Cluster, CLUSTER_RESOURCE_NAME);
        }
        response
    }

    /// If a leader has just disconnected from this broker, waits briefly for the image that replaces it.
    async fn wait_for_failover(&self) {
        let deadline_in = |image: &ClusterState| {
            let now = self.runtime.now();
            image.brokers().find_map(|broker| self.disconnected_leader.wait_deadline(broker, now))
        };
        let Some(deadline) = deadline_in(&self.metadata.image()) else { return };
        let failover = self.metadata.wait_for(|image| deadline_in(image).is_none());
        _ = self.runtime.timeout_at(deadline, failover).await;
    }

    async fn auto_create(
        &self,
        caller: &Caller,
        requested: &[MetadataRequestTopic],
    ) -> CreationErrors {
        let image = self.metadata.image();
        let is_missing = |name: &&str| {
            image.topic_by_name(name).is_none()
                && check_topic_name(name).is_ok()
                && caller.can_describe_topic(name)
        };
        let names = requested.iter().filter_map(|topic| topic.name.as_ref());
        let missing: BTreeSet<&str> = names.map(|name| name.as_str()).filter(is_missing).collect();
        if missing.is_empty() || !ClusterSettings::resolve(image.spec()).auto_create_topics {
            return CreationErrors::new();
        }
        let new_topics = missing.iter().map(|&name| {
            caller.authorize_topic_creation(name)?;
            Ok(NewTopic { name: name.into(), ..NewTopic::default() })
        });
        let results =
            self.coordinator.create_topics(new_topics.collect(), false, AUTO_CREATE_TIMEOUT).await;
        let mut errors = CreationErrors::new();
        for (name, result) in missing.into_iter().zip(results) {
            caller.audit_change(&result, format_args!("created the topic {name:?}"));
            let code = match result.map_err(|error| error.code) {
                Ok(_) | Err(Code::TopicAlreadyExists | Code::RequestTimedOut) => {
                    Code::LeaderNotAvailable
                }
                Err(code) => code,
            };
            errors.insert(name.to_owned(), code);
        }
        errors
    }

    fn describe_brokers(
        &self,
        caller: &Caller,
        image: &ClusterState,
    ) -> Vec<MetadataResponseBroker> {
        let now = self.runtime.now();
        let listed =
            image.brokers().filter(|broker| self.disconnected_leader.is_listed(broker, now));
        let endpoints = listed.filter_map(|broker| lookup::endpoint(image, caller, broker.id));
        let brokers = endpoints.map(|endpoint| {
            MetadataResponseBroker::default()
                .with_node_id(endpoint.broker.0.into())
                .with_host(endpoint.host.into())
                .with_port(endpoint.port.into())
                .with_rack(endpoint.rack.map(Into::into))
        });
        brokers.collect()
    }

    fn describe_requested(
        &self,
        Call { caller, version, .. }: Call<'_>,
        image: &ClusterState,
        MetadataRequestTopic { name, topic_id, .. }: MetadataRequestTopic,
        creation_errors: &CreationErrors,
    ) -> MetadataResponseTopic {
        let (found, name) = match name {
            _ if !topic_id.is_nil() && version >= FIRST_VERSION_WITH_LOOKUP_BY_ID => {
                let id = TopicRef::Id(TopicId(topic_id.as_u128()));
                (lookup::authorized_topic(image, caller, Operation::Describe, &id), None)
            }
            Some(name) if topic_id.is_nil() => {
                (find_by_name(caller, image, &name, creation_errors), Some(name))
            }
            name => (Err(Code::InvalidRequest), Some(name.unwrap_or_default())),
        };
        match found {
            Ok(topic) => self.describe_topic(caller, image, topic),
            Err(code) => MetadataResponseTopic::default()
                .with_topic_id(topic_id)
                .with_name(name)
                .with_error_code(code.code()),
        }
    }

    fn describe_topic(
        &self,
        caller: &Caller,
        image: &ClusterState,
        topic: &Topic,
    ) -> MetadataResponseTopic {
        let describe = |(id, partition)| self.partitions.describe(caller, image, id, partition);
        MetadataResponseTopic::default()
            .with_name(Some(TopicName(topic.name.to_string().into())))
            .with_topic_id(Uuid::from_u128(topic.id.0))
            .with_is_internal(is_internal_topic(&topic.name))
            .with_partitions(topic.partitions_by_id().map(describe).collect())
    }
}

fn find_by_name<'a>(
    caller: &Caller,
    image: &'a ClusterState,
    name: &str,
    creation_errors: &CreationErrors,
) -> Result<&'a Topic, Code> {
    caller.authorize_topic(Operation::Describe, name)?;
    lookup::topic_by_name(image, name).map_err(|unknown| match check_topic_name(name) {
        Ok(()) => creation_errors.get(name).copied().unwrap_or(unknown),
        Err(_) => Code::InvalidTopicException,
    })
}
