//! Admin requests: creating, altering and deleting topics, and checking a broker's disk.
//!
//! A change is never retried, because after a lost response nobody knows whether it was applied.

use std::collections::BTreeMap;
use std::time::Duration;

use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::create_partitions_request::CreatePartitionsTopic;
use kafka_protocol::messages::create_topics_request::{CreatableTopic, CreatableTopicConfig};
use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;
use kafka_protocol::messages::describe_configs_response::DescribeConfigsResult;
use kafka_protocol::messages::incremental_alter_configs_request::{
    AlterConfigsResource, AlterableConfig,
};
use kafka_protocol::messages::{
    CreatePartitionsRequest, CreateTopicsRequest, DeleteTopicsRequest, DescribeConfigsRequest,
    DescribeLogDirsRequest, IncrementalAlterConfigsRequest,
};
use kafka_protocol::protocol::{Request, StrBytes};

use crate::client::BROKER_TIMEOUT_MS;
use crate::error::check_code;
use crate::metadata::topic_name;
use crate::{Client, Error};

const DISK_CHECK_TIMEOUT: Duration = Duration::from_secs(5);
const RESOURCE_TYPE_TOPIC: i8 = 2;
const CONFIG_SOURCE_TOPIC: i8 = 1;
const OPERATION_SET: i8 = 0;
const OPERATION_DELETE: i8 = 1;

#[derive(Clone, Debug)]
pub struct NewTopic {
    pub name: String,
    /// `None` selects the cluster's default, here and in `replication_factor`.
    pub partitions: Option<i32>,
    pub replication_factor: Option<i16>,
    pub config: BTreeMap<String, String>,
}

#[derive(Clone, Debug, Default)]
pub struct TopicChange {
    /// The new number of partitions, including the existing ones.
    pub partitions: Option<i32>,
    /// The settings to change. A value of `None` resets a setting to its default.
    pub config: BTreeMap<String, Option<String>>,
}

pub type Settings = BTreeMap<String, Setting>;

#[derive(Clone, Debug)]
pub struct Setting {
    pub value: String,
    /// Whether the topic sets this value itself, rather than inheriting the cluster's or the
    /// default.
    pub is_topic_override: bool,
}

impl Client {
    pub async fn create_topic(&self, topic: &NewTopic) -> Result<(), Error> {
        let configs = topic.config.clone().into_iter().map(|(key, value)| {
            CreatableTopicConfig::default().with_name(key.into()).with_value(Some(value.into()))
        });
        let creatable = CreatableTopic::default()
            .with_name(topic_name(&topic.name))
            .with_num_partitions(topic.partitions.unwrap_or(-1))
            .with_replication_factor(topic.replication_factor.unwrap_or(-1))
            .with_configs(configs.collect());
        let request = CreateTopicsRequest::default()
            .with_topics(vec![creatable])
            .with_timeout_ms(BROKER_TIMEOUT_MS);
        for result in self.call_controller(&request).await?.topics {
            check_topic(&topic.name, result.error_code, result.error_message.as_ref())?;
        }
        Ok(())
    }

    /// Changes a topic's settings and its partition count. Both are validated before either is applied.
    pub async fn alter_topic(&self, name: &str, change: &TopicChange) -> Result<(), Error> {
        for validate_only in [true, false] {
            if !change.config.is_empty() {
                self.alter_configs(name, &change.config, validate_only).await?;
            }
            if let Some(count) = change.partitions {
                self.create_partitions(name, count, validate_only).await?;
            }
        }
        Ok(())
    }

    async fn alter_configs(
        &self,
        name: &str,
        config: &BTreeMap<String, Option<String>>,
        validate_only: bool,
    ) -> Result<(), Error> {
        let edits = config.clone().into_iter().map(|(key, value)| {
            AlterableConfig::default()
                .with_name(key.into())
                .with_config_operation(if value.is_some() {
                    OPERATION_SET
                } else {
                    OPERATION_DELETE
                })
                .with_value(value.map(Into::into))
        });
        let resource = AlterConfigsResource::default()
            .with_resource_type(RESOURCE_TYPE_TOPIC)
            .with_resource_name(name.to_owned().into())
            .with_configs(edits.collect());
        let request = IncrementalAlterConfigsRequest::default()
            .with_resources(vec![resource])
            .with_validate_only(validate_only);
        for result in self.call_controller(&request).await?.responses {
            check_topic(name, result.error_code, result.error_message.as_ref())?;
        }
        Ok(())
    }

    async fn create_partitions(
        &self,
        name: &str,
        count: i32,
        validate_only: bool,
    ) -> Result<(), Error> {
        let topic = CreatePartitionsTopic::default()
            .with_name(topic_name(name))
            .with_count(count)
            .with_assignments(None);
        let request = CreatePartitionsRequest::default()
            .with_topics(vec![topic])
            .with_timeout_ms(BROKER_TIMEOUT_MS)
            .with_validate_only(validate_only);
        for result in self.call_controller(&request).await?.results {
            check_topic(name, result.error_code, result.error_message.as_ref())?;
        }
        Ok(())
    }

    pub async fn delete_topic(&self, name: &str) -> Result<(), Error> {
        let request = DeleteTopicsRequest::default()
            .with_topic_names(vec![topic_name(name)])
            .with_timeout_ms(BROKER_TIMEOUT_MS);
        for result in self.call_controller(&request).await?.responses {
            check_topic(name, result.error_code, result.error_message.as_ref())?;
        }
        Ok(())
    }

    /// Returns the settings that the topic overrides.
    pub async fn topic_config(&self, name: &str) -> Result<BTreeMap<String, String>, Error> {
        let Some(settings) = self.topic_settings(&[name], None).await?.remove(name) else {
            return Ok(BTreeMap::new());
        };
        let overrides = settings?.into_iter().filter(|(_, setting)| setting.is_topic_override);
        Ok(overrides.map(|(key, setting)| (key, setting.value)).collect())
    }

    /// Returns the settings in effect for each topic: those in `keys`, or all if `keys` is `None`.
    pub async fn topic_settings(
        &self,
        names: &[&str],
        keys: Option<&[&'static str]>,
    ) -> Result<BTreeMap<String, Result<Settings, Error>>, Error> {
        let resources = names.iter().map(|&name| {
            DescribeConfigsResource::default()
                .with_resource_type(RESOURCE_TYPE_TOPIC)
                .with_resource_name(name.to_owned().into())
                .with_configuration_keys(
                    keys.map(|keys| keys.iter().map(|&key| key.into()).collect()),
                )
        });
        let request = DescribeConfigsRequest::default().with_resources(resources.collect());
        let results = self.call_any_broker(&request).await?.results.into_iter();
        Ok(results
            .map(|result| (result.resource_name.to_string(), read_settings(result)))
            .collect())
    }

    /// Returns whether the broker at `address` reports a log directory that is offline or full. A
    /// broker that hides its directories from this client, or does not know their free space,
    /// counts as writable.
    pub async fn is_disk_unwritable(&self, address: &str) -> Result<bool, Error> {
        let request = DescribeLogDirsRequest::default().with_topics(Some(Vec::new()));
        let directories =
            self.call_with_timeout(DISK_CHECK_TIMEOUT, address, &request).await?.results;
        Ok(directories
            .iter()
            .any(|directory| directory.error_code != 0 || directory.usable_bytes == 0))
    }

    /// Sends `request` to the broker that Metadata names as the controller, or else to the first one.
    async fn call_controller<R: Request>(&self, request: &R) -> Result<R::Response, Error> {
        let metadata = self.metadata(Some(&[]), false).await?;
        let controller = metadata.brokers.get(&metadata.controller);
        let Some(broker) = controller.or(metadata.brokers.values().next()) else {
            return Err(Error::rejected("the cluster", Code::BrokerNotAvailable));
        };
        self.call(&broker.address, request).await
    }
}

fn read_settings(result: DescribeConfigsResult) -> Result<Settings, Error> {
    check_topic(&result.resource_name, result.error_code, result.error_message.as_ref())?;
    let settings = result.configs.into_iter().map(|config| {
        let value = config.value.unwrap_or_default().to_string();
        let is_topic_override = config.config_source == CONFIG_SOURCE_TOPIC;
        (config.name.to_string(), Setting { value, is_topic_override })
    });
    Ok(settings.collect())
}

fn check_topic(name: &str, code: i16, message: Option<&StrBytes>) -> Result<(), Error> {
    check_code(code, message, || format!("the topic {name:?}"))
}
