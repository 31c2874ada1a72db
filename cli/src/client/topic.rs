//! `millrace topic`

use std::collections::BTreeMap;

use millrace_kafka_client::admin::{NewTopic, TopicChange};
use millrace_kafka_client::{Client, Code, IsolationLevel, OffsetSpec};
use serde_json::{Value, json};
use tokio_util::sync::CancellationToken;

use super::health::Health;
use super::{Flags, joined};
use crate::failure::Failure;
use crate::terminal::{self, Consent, Format, cell, safe, table};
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
        /// With the internal ones
        #[arg(long)]
        all: bool,
    },
    /// Show a topic's own settings, and its partitions with their replicas and offsets
    Describe { topic: String },
    /// Make a topic
    Create {
        topic: String,
        /// How many replicas each partition has [default: the cluster's]
        #[arg(short, long, value_name = "N", value_parser = clap::value_parser!(i16).range(1..))]
        replication_factor: Option<i16>,
        #[command(flatten)]
        shape: Shape,
    },
    /// Add partitions, or change settings
    #[command(group = clap::ArgGroup::new("change").args(["partitions", "set", "unset"]).required(true).multiple(true))]
    Alter {
        topic: String,
        #[command(flatten)]
        shape: Shape,
        /// Return a setting to its default. May be repeated
        #[arg(long, value_name = "KEY")]
        unset: Vec<String>,
    },
    /// Delete topics, with all their records
    Delete {
        #[arg(value_name = "TOPIC", required = true)]
        topics: Vec<String>,
        #[command(flatten)]
        consent: Consent,
    },
}

#[derive(Debug, clap::Args)]
struct Shape {
    /// How many partitions it is to have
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
        Command::Create { topic: name, replication_factor, shape: Shape { partitions, set } } => {
            let topic = NewTopic {
                name,
                partitions,
                replication_factor,
                config: set.into_iter().collect(),
            };
            client.create_topic(&topic).await?;
            terminal::tell(format_args!("created the topic {:?}", topic.name));
        }
        Command::Alter { topic, shape: Shape { partitions, set }, unset } => {
            let mut config =
                BTreeMap::from_iter(set.into_iter().map(|(key, value)| (key, Some(value))));
            if let Some(key) = unset.iter().find(|key| config.contains_key(*key)) {
                return Err(Failure::Usage(format!("{key:?} is both set and unset")));
            }
            config.extend(unset.into_iter().map(|key| (key, None)));
            client.alter_topic(&topic, &TopicChange { partitions, config }).await?;
            terminal::tell(format_args!("altered the topic {topic:?}"));
        }
        Command::Delete { mut topics, consent } => {
            topics.sort();
            topics.dedup();
            let metadata = client.metadata(Some(&topics), false).await?;
            topics.iter().try_for_each(|it| metadata.topic(it).map(drop))?;
            consent
                .obtain(format_args!("This deletes {topics:?}, with every record."), &stop)
                .await?;
            for topic in topics {
                client.delete_topic(&topic).await?;
                terminal::tell(format_args!("deleted the topic {topic:?}"));
            }
        }
    }
    Ok(())
}

async fn list(client: &Client, all: bool, format: Format) -> Result<(), Failure> {
    let metadata = client.metadata(None, false).await?;
    let topics = metadata.topics.iter().filter_map(|(name, it)| Some((name, it.as_ref().ok()?)));
    let topics = topics.filter(|(_, it)| all || !it.is_internal).map(|(name, it)| {
        (name, it.partitions.first().map_or(0, |it| it.replicas.len()), Health::of(&it.partitions))
    });
    let topics = Vec::from_iter(topics);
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
        let rows = topics.iter().map(|(name, factor, it)| {
            [name.to_string(), it.partitions.to_string(), factor.to_string(), it.to_string()]
        });
        table(["TOPIC", "PARTITIONS", "REPLICAS", "HEALTH"], rows)
    })
}

async fn describe(client: &Client, name: &str, format: Format) -> Result<(), Failure> {
    let metadata = client.metadata(Some(&[name.to_owned()]), false).await?;
    let (topic, ids) = (metadata.topic(name)?, metadata.partitions(name)?);
    let list = |place| client.list_offsets(&metadata, &ids, place, IsolationLevel::ReadUncommitted);
    let (starts, ends, config) = tokio::join!(
        list(OffsetSpec::Earliest),
        list(OffsetSpec::Latest),
        client.topic_config(name)
    );
    let config = match config {
        // It takes a right of its own, and the rest is of use without it.
        Err(error) if error.code() == Some(Code::TopicAuthorizationFailed) => None,
        config => Some(config?),
    };
    let partitions = ids.iter().zip(&topic.partitions).map(|(id, it)| {
        (id.index, it, [&starts, &ends].map(|all| all[id].as_ref().ok().map(|offset| offset.0)))
    });
    let partitions = Vec::from_iter(partitions);
    let described = partitions.iter().map(|(index, it, [start, end])| {
        json!({ "partition": index, "leader": it.leader, "replicas": it.replicas, "inSync": it.isr, "start": start, "end": end })
    });
    let document =
        json!({ "name": name, "config": config, "partitions": Value::from_iter(described) });
    format.print(&document, || {
        let mut lines = vec![
            format!("Topic:   {}", safe(name)),
            format!("Health:  {}", Health::of(&topic.partitions)),
        ];
        lines.extend(
            config
                .iter()
                .flatten()
                .map(|(key, value)| format!("Setting: {}={}", safe(key), safe(value))),
        );
        lines.push(String::new());
        let rows = partitions.iter().map(|&(index, it, [start, end])| {
            [
                index.to_string(),
                cell(it.leader),
                joined(&it.replicas),
                joined(&it.isr),
                cell(start),
                cell(end),
            ]
        });
        [lines, table(["PARTITION", "LEADER", "REPLICAS", "IN-SYNC", "START", "END"], rows)]
            .concat()
    })
}
