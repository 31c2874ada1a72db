//! `millrace group`

use std::io::{self, IsTerminal, Write};
use std::time::Duration;

use millrace_kafka_client::{Client, Code, Error, OffsetSpec};
use serde_json::json;
use tokio_util::sync::CancellationToken;

use super::Flags;
use super::lag::{OffsetHistory, Report};
use crate::failure::Failure;
use crate::terminal::{self, Confirmation, Format, cell, table};

const WATCH_INTERVAL: Duration = Duration::from_secs(2);
const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

#[derive(Debug, clap::Args)]
#[command(after_help = "\
Examples:
  millrace group list
  millrace group describe billing --watch
  millrace group reset billing --to 2h --topic orders --dry-run")]
pub(crate) struct Arguments {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    flags: Flags,
}

#[derive(Debug, clap::Subcommand)]
enum Command {
    /// List the consumer groups and their lag
    List,
    /// Show a group's lag on each partition, in records and in time, with a verdict
    Describe {
        group: String,
        /// Refresh every two seconds
        #[arg(short, long)]
        watch: bool,
    },
    /// Reset the offsets of a group that has no members
    Reset(Reset),
    /// Delete groups that have no members, with their offsets
    Delete {
        #[arg(value_name = "GROUP", required = true)]
        groups: Vec<String>,
        #[command(flatten)]
        confirmation: Confirmation,
    },
}

#[derive(Debug, clap::Args)]
struct Reset {
    group: String,
    /// The new position: start, end, an offset, a time such as 2026-01-31T09:00Z, or an age such as
    /// 15m
    #[arg(long, value_name = "PLACE", value_parser = super::position)]
    to: OffsetSpec,
    /// Reset only this topic. May be repeated [default: every partition on which the group has an
    /// offset]
    #[arg(short, long, value_name = "TOPIC")]
    topic: Vec<String>,
    /// Reset only this partition. May be repeated
    #[arg(short, long, value_name = "N", requires = "topic")]
    partition: Vec<i32>,
    /// Show the new offsets, and change nothing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    confirmation: Confirmation,
}

pub(crate) async fn run(
    Arguments { command, flags }: Arguments,
    stop: CancellationToken,
) -> Result<(), Failure> {
    let client = &flags.connect().await?;
    let format = flags.output;
    match command {
        Command::List => list(client, format).await,
        Command::Describe { group, watch } => stop
            .run_until_cancelled(describe(client, &group, watch, format))
            .await
            .unwrap_or(Ok(())),
        Command::Reset(arguments) => reset(client, arguments, format, &stop).await,
        Command::Delete { groups, confirmation } => {
            for group in &groups {
                require_empty(client, group).await?;
            }
            confirmation
                .require(format_args!("This deletes {groups:?}, with every offset."), &stop)
                .await?;
            for group in groups {
                client.delete_group(&group).await?;
                terminal::notify(format_args!("deleted the group {group:?}"));
            }
            Ok(())
        }
    }
}

async fn list(client: &Client, format: Format) -> Result<(), Failure> {
    let groups = client.list_groups().await?;
    let mut reports = Vec::new();
    let progress = terminal::progress(Some(groups.len() as u64), "{pos} of {len} groups");
    for id in progress.wrap_iter(groups.into_keys()) {
        match Report::fetch(client, &id, &mut OffsetHistory::default()).await {
            Ok(report) => reports.push(report),
            // The group has just been deleted, is not a consumer group, or may not be described.
            Err(error) if error.code().is_some_and(|code| !code.is_retriable()) => progress
                .suspend(|| terminal::notify(format_args!("skipping the group {id:?}: {error}"))),
            Err(error) => return Err(error.into()),
        }
    }
    progress.finish_and_clear();
    format.print(&reports.iter().map(Report::summary_json).collect(), || {
        table(Report::SUMMARY_HEADER, reports.iter().map(Report::summary_row))
    })
}

/// Only the first report must succeed. After that, `--watch` prints errors and keeps going.
async fn describe(client: &Client, id: &str, watch: bool, format: Format) -> Result<(), Failure> {
    let mut history = OffsetHistory::default();
    let mut report = Ok(Report::fetch(client, id, &mut history).await?);
    loop {
        if watch && format == Format::Text {
            let separator = if io::stdout().is_terminal() { CLEAR_SCREEN } else { "\n" };
            write!(io::stdout(), "{separator}").map_err(Failure::output)?;
        }
        match &report {
            Ok(report) => format.print(&report.to_json(), || report.lines())?,
            Err(error) => terminal::notify(error),
        }
        if !watch {
            return Ok(());
        }
        tokio::time::sleep(WATCH_INTERVAL).await;
        report = Report::fetch(client, id, &mut history).await;
    }
}

async fn reset(
    client: &Client,
    arguments: Reset,
    format: Format,
    stop: &CancellationToken,
) -> Result<(), Failure> {
    let Reset { group, to, topic: topics, partition: indexes, dry_run, confirmation } = arguments;
    match require_empty(client, &group).await {
        // A reset with --topic may create the group, to give it its first offsets.
        Err(error) if error.code() == Some(Code::GroupIdNotFound) && !topics.is_empty() => {}
        Err(error) if error.code() == Some(Code::NonEmptyGroup) && dry_run => {}
        checked => checked?,
    }
    let mut plan = client.plan_reset(&group, &topics, to).await?;
    plan.retain(|partition, _| indexes.is_empty() || indexes.contains(&partition.index));
    let is_planned = |index: i32| plan.keys().any(|partition| partition.index == index);
    if let Some(index) = indexes.iter().find(|&&index| !is_planned(index)) {
        return Err(Failure::Other(format!("{topics:?} has no partition {index}")));
    } else if plan.is_empty() {
        return Err(Failure::Other(format!("the group {group:?} has no offsets: pass --topic")));
    }
    let document = plan.iter().map(|(partition, (from, to))| {
        json!({
            "topic": &*partition.topic,
            "partition": partition.index,
            "from": from.map(|offset| offset.0),
            "to": to.0,
        })
    });
    let rows = plan.iter().map(|(partition, (from, to))| {
        [partition.topic.to_string(), partition.index.to_string(), cell(*from), to.to_string()]
    });
    match format.print(&document.collect(), || table(["TOPIC", "PARTITION", "FROM", "TO"], rows)) {
        // Exiting here with status 0 would suggest that the offsets were reset.
        Err(Failure::ClosedPipe) if !dry_run => {}
        printed => printed?,
    }
    if !dry_run {
        confirmation.require(format_args!("This resets the offsets of {group:?}."), stop).await?;
        let offsets = plan.into_iter().map(|(partition, (_, to))| (partition, to)).collect();
        client.alter_group_offsets(&group, &offsets).await?;
        terminal::notify(format_args!("reset the group {group:?}"));
    }
    Ok(())
}

async fn require_empty(client: &Client, id: &str) -> Result<(), Error> {
    if client.describe_group(id).await?.members.is_empty() {
        return Ok(());
    }
    Err(Error::Rejected {
        subject: format!("the group {id:?}"),
        code: Code::NonEmptyGroup,
        message: None,
    })
}
