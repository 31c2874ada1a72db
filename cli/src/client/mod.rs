//! The commands that are Kafka clients, and work against any broker.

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
    /// Brokers to start from, with commas between [default: the file's, or 127.0.0.1:9092]
    #[arg(short, long, global = true, env = "MILLRACE_BOOTSTRAP", value_name = "HOST:PORT")]
    bootstrap: Option<String>,
    /// A Java or librdkafka properties file, for TLS and SASL
    #[arg(short = 'F', long, global = true, value_name = "FILE")]
    properties: Option<PathBuf>,
    /// How to print
    #[arg(short, long, global = true, value_name = "FORMAT", default_value = "text")]
    pub(crate) output: Format,
}

impl Flags {
    async fn connect(&self) -> Result<Client, Failure> {
        let mut config =
            self.properties.as_deref().map(Config::read).transpose()?.unwrap_or_default();
        // An unset variable in a manifest expands to nothing.
        if let Some(servers) = self.bootstrap.as_ref().filter(|it| !it.is_empty()) {
            config.bootstrap_servers = millrace_bootstrap_servers::parse_servers(servers)
                .map_err(|why| Failure::Usage(format!("--bootstrap {why}")))?;
        } else if config.bootstrap_servers.is_empty() {
            config.bootstrap_servers.push(DEFAULT_BOOTSTRAP.to_owned());
        }
        Ok(Client::connect(config).await?)
    }
}

/// A time without a zone is in UTC.
fn place(text: &str) -> Result<OffsetSpec, String> {
    let civil =
        || text.parse::<DateTime>().ok()?.to_zoned(TimeZone::UTC).ok().map(|it| it.timestamp());
    let ago = || jiff::Timestamp::now().checked_sub(values::span(text).ok()?).ok();
    match (text, text.parse::<i64>()) {
        ("start", _) => Ok(OffsetSpec::Earliest),
        ("end", _) => Ok(OffsetSpec::Latest),
        (_, Ok(offset @ 0..)) => Ok(OffsetSpec::Offset(Offset(offset))),
        _ => (text.parse().ok().or_else(civil).or_else(ago))
            .map(|time| OffsetSpec::Timestamp(Timestamp(time.as_millisecond())))
            .ok_or("expected start, end, an offset, a time such as 2026-01-31T09:00Z, or an age such as 15m".into()),
    }
}

fn joined(ids: &[i32]) -> String {
    ids.iter().map(i32::to_string).collect::<Vec<_>>().join(",")
}
