//! `millrace group`

use std::io::{self, IsTerminal, Write};
use std::time::Duration;

use millrace_kafka_client::{Client, Code, Error, OffsetSpec};
use serde_json::json;
use tokio_util::sync::CancellationToken;

use super::Flags;
use super::lag::{Report, Sightings};
use crate::failure::Failure;
use crate::terminal::{self, Consent, Format, cell, table};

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
    /// List the groups, and how far behind each is
    List,
    /// Show a group's lag on each partition, in records and in time, and a verdict
    Describe {
        group: String,
        /// Show it again every two seconds
        #[arg(short, long)]
        watch: bool,
    },
    /// Move the offsets of a group that has no members
    Reset(Reset),
    /// Delete groups that have no members, with their offsets
    Delete {
        #[arg(value_name = "GROUP", required = true)]
        groups: Vec<String>,
        #[command(flatten)]
        consent: Consent,
    },
}

#[derive(Debug, clap::Args)]
struct Reset {
    group: String,
    /// start, end, an offset, a time such as 2026-01-31T09:00Z, or an age such as 15m
    #[arg(long, value_name = "PLACE", value_parser = super::place)]
    to: OffsetSpec,
    /// Only on this topic. May be repeated [default: wherever the group has an offset]
    #[arg(short, long, value_name = "TOPIC")]
    topic: Vec<String>,
    /// Only on this partition. May be repeated
    #[arg(short, long, value_name = "N", requires = "topic")]
    partition: Vec<i32>,
    /// Show the new offsets, and change nothing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    consent: Consent,
}

pub(crate) async fn run(
    Arguments { command, flags }: Arguments,
    stop: CancellationToken,
) -> Result<(), Failure> {
    let (client, format) = (&flags.connect().await?, flags.output);
    match command {
        Command::List => list(client, format).await,
        Command::Describe { group, watch } => stop
            .run_until_cancelled(describe(client, &group, watch, format))
            .await
            .unwrap_or(Ok(())),
        Command::Reset(arguments) => reset(client, arguments, format, &stop).await,
        Command::Delete { groups, consent } => {
            for group in &groups {
                demand_empty(client, group).await?;
            }
            consent
                .obtain(format_args!("This deletes {groups:?}, with every offset."), &stop)
                .await?;
            for group in groups {
                client.delete_group(&group).await?;
                terminal::tell(format_args!("deleted the group {group:?}"));
            }
            Ok(())
        }
    }
}

async fn list(client: &Client, format: Format) -> Result<(), Failure> {
    let (groups, mut reports) = (client.list_groups().await?, Vec::new());
    let progress = terminal::progress(Some(groups.len() as u64), "{pos} of {len} groups");
    for id in progress.wrap_iter(groups.into_keys()) {
        match Report::gather(client, &id, &mut Sightings::new()).await {
            Ok(report) => reports.push(report),
            // It has gone meanwhile, is no consumer group, or may be listed and no more.
            Err(error) if error.code().is_some_and(|it| !it.is_retriable()) => {
                progress.suspend(|| terminal::tell(format_args!("leaving out {id:?}: {error}")))
            }
            Err(error) => return Err(error.into()),
        }
    }
    progress.finish_and_clear();
    format.print(&reports.iter().map(Report::summary).collect(), || {
        table(Report::HEAD, reports.iter().map(Report::row))
    })
}

/// A watch outlasts an outage that begins after its first look.
async fn describe(client: &Client, id: &str, watch: bool, format: Format) -> Result<(), Failure> {
    let mut seen = Sightings::new();
    let mut report = Ok(Report::gather(client, id, &mut seen).await?);
    loop {
        if watch && format == Format::Text {
            let gap = if io::stdout().is_terminal() { CLEAR_SCREEN } else { "\n" };
            write!(io::stdout(), "{gap}").map_err(Failure::output)?;
        }
        match &report {
            Ok(report) => format.print(&report.document(), || report.lines())?,
            Err(error) => terminal::tell(error),
        }
        if !watch {
            return Ok(());
        }
        tokio::time::sleep(WATCH_INTERVAL).await;
        report = Report::gather(client, id, &mut seen).await;
    }
}

async fn reset(
    client: &Client,
    arguments: Reset,
    format: Format,
    stop: &CancellationToken,
) -> Result<(), Failure> {
    let Reset { group, to, topic: topics, partition: only, dry_run, consent } = arguments;
    match demand_empty(client, &group).await {
        // Naming topics is how a group is given its first offsets.
        Err(error) if error.code() == Some(Code::GroupIdNotFound) && !topics.is_empty() => {}
        Err(error) if error.code() == Some(Code::NonEmptyGroup) && dry_run => {}
        checked => checked?,
    }
    let mut plan = client.plan_reset(&group, &topics, to).await?;
    plan.retain(|it, _| only.is_empty() || only.contains(&it.index));
    if let Some(index) = only.iter().find(|&&index| plan.keys().all(|it| it.index != index)) {
        return Err(Failure::Unfinished(format!("{topics:?} has no partition {index}")));
    } else if plan.is_empty() {
        return Err(Failure::Unfinished(format!(
            "the group {group:?} has no offsets: pass --topic"
        )));
    }
    let document = plan.iter().map(|(it, (from, to))| {
        json!({ "topic": &*it.topic, "partition": it.index, "from": from.map(|it| it.0), "to": to.0 })
    });
    let rows = plan.iter().map(|(it, (from, to))| {
        [it.topic.to_string(), it.index.to_string(), cell(*from), to.to_string()]
    });
    match format.print(&document.collect(), || table(["TOPIC", "PARTITION", "FROM", "TO"], rows)) {
        // Ending quietly here would pass for success.
        Err(Failure::ClosedPipe) if !dry_run => {}
        printed => printed?,
    }
    if !dry_run {
        consent.obtain(format_args!("This moves the offsets of {group:?}."), stop).await?;
        client
            .alter_group_offsets(&group, &plan.into_iter().map(|(it, (_, to))| (it, to)).collect())
            .await?;
        terminal::tell(format_args!("reset the group {group:?}"));
    }
    Ok(())
}

async fn demand_empty(client: &Client, id: &str) -> Result<(), Error> {
    let in_use = || Error::Rejected {
        subject: format!("the group {id:?}"),
        code: Code::NonEmptyGroup,
        message: None,
    };
    client.describe_group(id).await?.members.is_empty().then_some(()).ok_or_else(in_use)
}
