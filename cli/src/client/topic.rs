//! `millrace topic`

use std::collections::BTreeMap;

use millrace_kafka_client::admin::{NewTopic, TopicChange};
use millrace_kafka_client::{Client, Code, IsolationLevel, OffsetSpec};
use serde_json::{Value, json};
use tokio_util::sync::CancellationToken;

use super::health::Health;
use super::{Flags, join_ids};
use crate::failure::Failure;
use crate::terminal::{self, Confirmation, Format, cell, escape, table};
use crate::values;

#[derive(Debug, clap::Args)]
#[command(after_help = "\
Examples:
  millrace topic create orders --partitions 12 --set retention.ms=86400000
  millrace topic describe orders
  millrace topic alter orders --unset retention.ms")]
pub(crate) struct Arguments {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    flags: Flags,
}

#[derive(Debug, clap::Subcommand)]
enum Command {
    /// List the topics and their health
    List {
        /// Include the internal topics
        #[arg(long)]
        all: bool,
    },
    /// Show a topic's config overrides, and its partitions with their replicas and offsets
    Describe { topic: String },
    /// Create a topic
    Create {
        topic: String,
        /// The number of replicas of each partition [default: the cluster's
        /// default.replication.factor]
        #[arg(short, long, value_name = "N", value_parser = clap::value_parser!(i16).range(1..))]
        replication_factor: Option<i16>,
        #[command(flatten)]
        options: TopicOptions,
    },
    /// Add partitions, or change settings
    #[command(group = clap::ArgGroup::new("change").args(["partitions", "set", "unset"]).required(true).multiple(true))]
    Alter {
        topic: String,
        #[command(flatten)]
        options: TopicOptions,
        /// Reset a setting to its default. May be repeated
        #[arg(long, value_name = "KEY")]
        unset: Vec<String>,
    },
    /// Delete topics, with all their records
    Delete {
        #[arg(value_name = "TOPIC", required = true)]
        topics: Vec<String>,
        #[command(flatten)]
        confirmation: Confirmation,
    },
}

#[derive(Debug, clap::Args)]
struct TopicOptions {
    /// The total number of partitions
    #[arg(short, long, value_name = "N", value_parser = clap::value_parser!(i32).range(1..))]
    partitions: Option<i32>,
    /// A topic setting. May be repeated
    #[arg(long, value_name = "KEY=VALUE", value_parser = values::setting)]
    set: Vec<(String, String)>,
}

pub(crate) async fn run(
    Arguments { command, flags }: Arguments,
    stop: CancellationToken,
) -> Result<(), Failure> {
    let client = flags.connect().await?;
    match command {
        Command::List { all } => return list(&client, all, flags.output).await,
        Command::Describe { topic } => return describe(&client, &topic, flags.output).await,
        Command::Create {
            topic: name,
            replication_factor,
            options: TopicOptions { partitions, set },
        } => {
            let topic = NewTopic {
                name,
                partitions,
                replication_factor,
                config: set.into_iter().collect(),
            };
            client.create_topic(&topic).await?;
            terminal::notify(format_args!("created the topic {:?}", topic.name));
        }
        Command::Alter { topic, options: TopicOptions { partitions, set }, unset } => {
            let mut config =
                BTreeMap::from_iter(set.into_iter().map(|(key, value)| (key, Some(value))));
            if let Some(key) = unset.iter().find(|key| config.contains_key(*key)) {
                return Err(Failure::Usage(format!("{key:?} is both set and unset")));
            }
            config.extend(unset.into_iter().map(|key| (key, None)));
            client.alter_topic(&topic, &TopicChange { partitions, config }).await?;
            terminal::notify(format_args!("altered the topic {topic:?}"));
        }
        Command::Delete { mut topics, confirmation } => {
            topics.sort();
            topics.dedup();
            let metadata = client.metadata(Some(&topics), false).await?;
            topics.iter().try_for_each(|topic| metadata.topic(topic).map(drop))?;
            confirmation
                .require(format_args!("This deletes {topics:?}, with every record."), &stop)
                .await?;
            for topic in topics {
                client.delete_topic(&topic).await?;
                terminal::notify(format_args!("deleted the topic {topic:?}"));
            }
        }
    }
    Ok(())
}

async fn list(client: &Client, all: bool, format: Format) -> Result<(), Failure> {
    let metadata = client.metadata(None, false).await?;
    let mut topics = Vec::new();
    for (name, topic) in &metadata.topics {
        if let Ok(topic) = topic
            && (all || !topic.is_internal)
        {
            let factor = topic.partitions.first().map_or(0, |partition| partition.replicas.len());
            topics.push((name, factor, Health::of(&topic.partitions)));
        }
    }
    let document = topics.iter().map(|(name, factor, health)| {
        json!({
            "name": name,
            "partitions": health.partitions,
            "replicationFactor": factor,
            "offlinePartitions": health.offline,
            "underReplicatedPartitions": health.under_replicated,
        })
    });
    format.print(&document.collect(), || {
        let rows = topics.iter().map(|(name, factor, health)| {
            [
                name.to_string(),
                health.partitions.to_string(),
                factor.to_string(),
                health.to_string(),
            ]
        });
        table(["TOPIC", "PARTITIONS", "REPLICAS", "HEALTH"], rows)
    })
}

async fn describe(client: &Client, name: &str, format: Format) -> Result<(), Failure> {
    let metadata = client.metadata(Some(&[name.to_owned()]), false).await?;
    let topic = metadata.topic(name)?;
    let ids = metadata.partitions(name)?;
    let list =
        |position| client.list_offsets(&metadata, &ids, position, IsolationLevel::ReadUncommitted);
    let (starts, ends, config) = tokio::join!(
        list(OffsetSpec::Earliest),
        list(OffsetSpec::Latest),
        client.topic_config(name)
    );
    let config = match config {
        // DescribeConfigs needs its own ACL, and the rest of the output is useful without the
        // config.
        Err(error) if error.code() == Some(Code::TopicAuthorizationFailed) => None,
        config => Some(config?),
    };
    let partitions = ids.iter().zip(&topic.partitions).map(|(id, partition)| {
        (
            id.index,
            partition,
            [&starts, &ends].map(|offsets| offsets[id].as_ref().ok().map(|offset| offset.0)),
        )
    });
    let partitions = Vec::from_iter(partitions);
    let partitions_json = partitions.iter().map(|(index, partition, [start, end])| {
        json!({
            "partition": index,
            "leader": partition.leader,
            "replicas": partition.replicas,
            "inSync": partition.isr,
            "start": start,
            "end": end,
        })
    });
    let document =
        json!({ "name": name, "config": config, "partitions": Value::from_iter(partitions_json) });
    format.print(&document, || {
        let mut lines = vec![
            format!("Topic:   {}", escape(name)),
            format!("Health:  {}", Health::of(&topic.partitions)),
        ];
        for (key, value) in config.iter().flatten() {
            lines.push(format!("Setting: {}={}", escape(key), escape(value)));
        }
        lines.push(String::new());
        let rows = partitions.iter().map(|&(index, partition, [start, end])| {
            [
                index.to_string(),
                cell(partition.leader),
                join_ids(&partition.replicas),
                join_ids(&partition.isr),
                cell(start),
                cell(end),
            ]
        });
        [lines, table(["PARTITION", "LEADER", "REPLICAS", "IN-SYNC", "START", "END"], rows)]
            .concat()
    })
}
