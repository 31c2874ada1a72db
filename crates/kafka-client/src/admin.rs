//! Making, changing and deleting topics, and checking brokers.
//!
//! A change is sent once: after a lost answer nobody knows whether it was made.

use std::collections::BTreeMap;
use std::time::Duration;

use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::create_partitions_request::CreatePartitionsTopic;
use kafka_protocol::messages::create_topics_request::{CreatableTopic, CreatableTopicConfig};
use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;
use kafka_protocol::messages::incremental_alter_configs_request::{
    AlterConfigsResource, AlterableConfig,
};
use kafka_protocol::messages::{
    CreatePartitionsRequest, CreateTopicsRequest, DeleteTopicsRequest, DescribeConfigsRequest,
    DescribeLogDirsRequest, IncrementalAlterConfigsRequest,
};
use kafka_protocol::protocol::{Request, StrBytes};

use crate::client::TIMEOUT_MS;
use crate::error::check;
use crate::metadata::topic_name;
use crate::{Client, Error};

const CHECK_TIMEOUT: Duration = Duration::from_secs(5);
const TOPIC: i8 = 2;
const SET_FOR_TOPIC: i8 = 1;
const SET: i8 = 0;
const DELETE: i8 = 1;

#[derive(Clone, Debug)]
pub struct NewTopic {
    pub name: String,
    /// `None` takes the cluster's default.
    pub partitions: Option<i32>,
    pub replication_factor: Option<i16>,
    pub config: BTreeMap<String, String>,
}

#[derive(Clone, Debug, Default)]
pub struct TopicChange {
    /// The existing ones included.
    pub partitions: Option<i32>,
    /// `None` returns a setting to its default.
    pub config: BTreeMap<String, Option<String>>,
}

pub type Settings = BTreeMap<String, Setting>;

#[derive(Clone, Debug)]
pub struct Setting {
    pub value: String,
    /// Otherwise it is the cluster's, or the default.
    pub is_topic_override: bool,
}

impl Client {
    pub async fn create_topic(&self, topic: &NewTopic) -> Result<(), Error> {
        let configs = topic.config.clone().into_iter().map(|(key, value)| {
            CreatableTopicConfig::default().with_name(key.into()).with_value(Some(value.into()))
        });
        let asked = CreatableTopic::default()
            .with_name(topic_name(&topic.name))
            .with_num_partitions(topic.partitions.unwrap_or(-1))
            .with_replication_factor(topic.replication_factor.unwrap_or(-1))
            .with_configs(configs.collect());
        let request =
            CreateTopicsRequest::default().with_topics(vec![asked]).with_timeout_ms(TIMEOUT_MS);
        let answer = self.control(&request).await?;
        of_topic(&topic.name, answer.topics.into_iter().map(|it| (it.error_code, it.error_message)))
    }

    /// Both parts are validated before either is made.
    pub async fn alter_topic(&self, name: &str, change: &TopicChange) -> Result<(), Error> {
        for validate_only in [true, false] {
            if !change.config.is_empty() {
                let edits = change.config.clone().into_iter().map(|(key, value)| {
                    AlterableConfig::default()
                        .with_name(key.into())
                        .with_config_operation(if value.is_some() { SET } else { DELETE })
                        .with_value(value.map(Into::into))
                });
                let resource = AlterConfigsResource::default()
                    .with_resource_type(TOPIC)
                    .with_resource_name(name.to_owned().into())
                    .with_configs(edits.collect());
                let request =
                    IncrementalAlterConfigsRequest::default().with_resources(vec![resource]);
                let answer = self.control(&request.with_validate_only(validate_only)).await?;
                of_topic(
                    name,
                    answer.responses.into_iter().map(|it| (it.error_code, it.error_message)),
                )?;
            }
            if let Some(count) = change.partitions {
                let asked = CreatePartitionsTopic::default()
                    .with_name(topic_name(name))
                    .with_count(count)
                    .with_assignments(None);
                let request = CreatePartitionsRequest::default()
                    .with_topics(vec![asked])
                    .with_timeout_ms(TIMEOUT_MS);
                let answer = self.control(&request.with_validate_only(validate_only)).await?;
                of_topic(
                    name,
                    answer.results.into_iter().map(|it| (it.error_code, it.error_message)),
                )?;
            }
        }
        Ok(())
    }

    pub async fn delete_topic(&self, name: &str) -> Result<(), Error> {
        let request = DeleteTopicsRequest::default()
            .with_topic_names(vec![topic_name(name)])
            .with_timeout_ms(TIMEOUT_MS);
        let answer = self.control(&request).await?;
        of_topic(name, answer.responses.into_iter().map(|it| (it.error_code, it.error_message)))
    }

    /// What is set for the topic itself.
    pub async fn topic_config(&self, name: &str) -> Result<BTreeMap<String, String>, Error> {
        let found = self.topic_settings(&[name], None).await?.remove(name);
        let all = found.unwrap_or_else(|| Ok(Settings::new()))?.into_iter();
        Ok(all.filter(|(_, it)| it.is_topic_override).map(|(key, it)| (key, it.value)).collect())
    }

    /// The settings in effect for each topic: these `keys`, or all.
    pub async fn topic_settings(
        &self,
        names: &[&str],
        keys: Option<&[&'static str]>,
    ) -> Result<BTreeMap<String, Result<Settings, Error>>, Error> {
        let resources = names.iter().map(|&name| {
            DescribeConfigsResource::default()
                .with_resource_type(TOPIC)
                .with_resource_name(name.to_owned().into())
                .with_configuration_keys(keys.map(|all| all.iter().map(|&it| it.into()).collect()))
        });
        let request = DescribeConfigsRequest::default().with_resources(resources.collect());
        let results = self.ask_any(&request).await?.results.into_iter().map(|result| {
            let settings = result.configs.into_iter().map(|it| {
                let value = it.value.unwrap_or_default().to_string();
                (
                    it.name.to_string(),
                    Setting { value, is_topic_override: it.config_source == SET_FOR_TOPIC },
                )
            });
            let (name, code) = (result.resource_name, (result.error_code, result.error_message));
            (name.to_string(), of_topic(&name, [code].into_iter()).map(|()| settings.collect()))
        });
        Ok(results.collect())
    }

    /// Whether the broker at `address` says that its disk takes no records. One that does not tell
    /// this client, or does not know, counts as writable.
    pub async fn is_disk_unwritable(&self, address: &str) -> Result<bool, Error> {
        let request = DescribeLogDirsRequest::default().with_topics(Some(Vec::new()));
        let directories = self.call_within(CHECK_TIMEOUT, address, &request).await?.results;
        Ok(directories.iter().any(|it| it.error_code != 0 || it.usable_bytes == 0))
    }

    async fn control<R: Request>(&self, request: &R) -> Result<R::Response, Error> {
        let metadata = self.metadata(Some(&[]), false).await?;
        let broker =
            metadata.brokers.get(&metadata.controller).or(metadata.brokers.values().next());
        let broker =
            broker.ok_or_else(|| Error::refused("the cluster", Code::BrokerNotAvailable))?;
        self.call(&broker.address, request).await
    }
}

fn of_topic(
    name: &str,
    mut results: impl Iterator<Item = (i16, Option<StrBytes>)>,
) -> Result<(), Error> {
    results.try_for_each(|(code, message)| {
        check(code, message.as_ref(), || format!("the topic {name:?}"))
    })
}
