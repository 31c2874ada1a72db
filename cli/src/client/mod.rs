//! The commands that are Kafka clients. They work with any Kafka-compatible cluster.

pub(crate) mod consume;
pub(crate) mod group;
pub(crate) mod health;
mod input;
mod json;
mod lag;
pub(crate) mod produce;
pub(crate) mod topic;

use std::path::PathBuf;

use jiff::civil::DateTime;
use jiff::tz::TimeZone;
use millrace_ids::{Offset, Timestamp};
use millrace_kafka_client::{Client, Config, OffsetSpec};

use crate::failure::Failure;
use crate::terminal::Format;
use crate::values;

const DEFAULT_BOOTSTRAP: &str = "127.0.0.1:9092";

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Connection and output")]
pub(crate) struct Flags {
    /// The bootstrap servers, separated by commas [default: from --properties, or 127.0.0.1:9092]
    #[arg(short, long, global = true, env = "MILLRACE_BOOTSTRAP", value_name = "HOST:PORT")]
    bootstrap: Option<String>,
    /// A Java or librdkafka properties file, for TLS and SASL
    #[arg(short = 'F', long, global = true, value_name = "FILE")]
    properties: Option<PathBuf>,
    /// The output format
    #[arg(short, long, global = true, value_name = "FORMAT", default_value = "text")]
    pub(crate) output: Format,
}

impl Flags {
    async fn connect(&self) -> Result<Client, Failure> {
        let mut config = match &self.properties {
            Some(path) => Config::read(path)?,
            None => Config::default(),
        };
        // An unset variable in a manifest expands to nothing.
        if let Some(servers) = self.bootstrap.as_ref().filter(|servers| !servers.is_empty()) {
            config.bootstrap_servers = millrace_bootstrap_servers::parse_servers(servers)
                .map_err(|cause| Failure::Usage(format!("--bootstrap {cause}")))?;
        } else if config.bootstrap_servers.is_empty() {
            config.bootstrap_servers.push(DEFAULT_BOOTSTRAP.to_owned());
        }
        Ok(Client::connect(config).await?)
    }
}

/// Parses a position in a partition. A time without a zone is in UTC.
fn position(text: &str) -> Result<OffsetSpec, &'static str> {
    match (text, text.parse::<i64>()) {
        ("start", _) => Ok(OffsetSpec::Earliest),
        ("end", _) => Ok(OffsetSpec::Latest),
        (_, Ok(offset @ 0..)) => Ok(OffsetSpec::Offset(Offset(offset))),
        _ => match time_or_age(text) {
            Some(time) => Ok(OffsetSpec::Timestamp(Timestamp(time.as_millisecond()))),
            None => Err("expected start, end, an offset, a time such as 2026-01-31T09:00Z, or an \
                         age such as 15m"),
        },
    }
}

fn time_or_age(text: &str) -> Option<jiff::Timestamp> {
    if let Ok(time) = text.parse() {
        return Some(time);
    }
    if let Ok(time_without_zone) = text.parse::<DateTime>() {
        return TimeZone::UTC.to_timestamp(time_without_zone).ok();
    }
    jiff::Timestamp::now().checked_sub(values::duration(text).ok()?).ok()
}

fn join_ids(ids: &[i32]) -> String {
    ids.iter().map(i32::to_string).collect::<Vec<_>>().join(",")
}
