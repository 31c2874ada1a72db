//! `millrace consume`

use std::io::{self, IsTerminal, Write};
use std::ops::ControlFlow;
use std::time::Duration;

use millrace_ids::Offset;
use millrace_kafka_client::consumer::{Consumer, FetchedRecords, Options, Record, Subscription};
use millrace_kafka_client::{IsolationLevel, OffsetSpec, TopicPartition};
use millrace_metadata::pattern::{self, Regex};
use tokio_util::sync::CancellationToken;

use super::{Flags, json};
use crate::failure::Failure;
use crate::terminal::{self, Format};
use crate::values;

const WRITE_BYTES: usize = 64 << 10;

#[derive(Debug, clap::Args)]
#[command(after_help = "\
Examples:
  millrace consume orders --until end
  millrace consume orders --from 15m --count 10 -o json
  millrace consume --regex 'audit\\..*' --group archiver >> audit.log")]
pub(crate) struct Arguments {
    #[arg(value_name = "TOPIC", required = true)]
    topics: Vec<String>,
    /// Take each TOPIC as a regular expression over the whole name, and follow new topics
    #[arg(long)]
    regex: bool,
    /// Share the partitions with this group, go on from its offsets, and commit what is printed
    #[arg(short, long, value_name = "NAME", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    group: Option<String>,
    /// Read only this partition. May be repeated
    #[arg(short, long, value_name = "N", conflicts_with = "group", value_parser = clap::value_parser!(i32).range(0..))]
    partition: Vec<i32>,
    /// start, end, an offset, a time such as 2026-01-31T09:00Z, or an age such as 15m
    #[arg(long, value_name = "PLACE", default_value = "start", value_parser = super::place)]
    from: OffsetSpec,
    /// Stop where the partitions end now [default: go on for ever]
    #[arg(long, value_name = "end", value_parser = ["end"])]
    until: Option<String>,
    /// Stop after this many records
    #[arg(short = 'n', long, value_name = "N")]
    count: Option<u64>,
    /// Print each record's key, and this, before its value. \t stands for a tab
    #[arg(short = 'K', long, value_name = "TEXT", value_parser = values::separator)]
    key_separator: Option<String>,
    /// Also read the records of open and aborted transactions
    #[arg(long)]
    uncommitted: bool,
    /// Ask each broker at this pace, instead of having it answer as soon as it has records
    #[arg(long, value_name = "TIME", value_parser = values::span)]
    poll_interval: Option<Duration>,
    #[command(flatten)]
    flags: Flags,
}

pub(crate) async fn run(arguments: Arguments, stop: CancellationToken) -> Result<(), Failure> {
    let options = Options {
        topics: if arguments.regex {
            Subscription::Matching(
                arguments.topics.iter().map(|it| compile(it)).collect::<Result<_, _>>()?,
            )
        } else {
            Subscription::Named(arguments.topics.clone())
        },
        partitions: arguments.partition.clone(),
        group: arguments.group.clone(),
        start_from: arguments.from,
        until_end: arguments.until.is_some(),
        isolation: if arguments.uncommitted {
            IsolationLevel::ReadUncommitted
        } else {
            IsolationLevel::ReadCommitted
        },
        poll_interval: arguments.poll_interval,
    };
    let mut consumer = Consumer::start(arguments.flags.connect().await?, options).await?;
    let copied = copy(&mut consumer, &arguments, &stop).await;
    let closed = consumer.close().await;
    copied.and(closed.map_err(Into::into))
}

fn compile(text: &str) -> Result<Regex, Failure> {
    pattern::compile_full_match(text).map_err(|cause| {
        let cause = cause.trim_start_matches("error: ");
        Failure::Usage(format!("{text:?} is no regular expression: {cause}"))
    })
}

async fn copy(
    consumer: &mut Consumer,
    arguments: &Arguments,
    stop: &CancellationToken,
) -> Result<(), Failure> {
    let mut printer = Printer {
        arguments,
        is_shown: io::stdout().is_terminal(),
        left: arguments.count,
        out: Vec::new(),
    };
    let is_long_work = arguments.until.is_some() && !printer.is_shown;
    let progress =
        terminal::progress(is_long_work.then_some(0), "{human_pos} of {human_len} offsets");
    while printer.left != Some(0)
        && let Some(chunk) = stop.run_until_cancelled(consumer.next()).await.transpose()?.flatten()
    {
        let next = printer.print(&chunk)?;
        consumer.mark_processed(&chunk.partition, next);
        progress.inc((next.0 - chunk.offsets.start.0) as u64);
        progress
            .set_length(progress.position() + if is_long_work { consumer.remaining() } else { 0 });
    }
    Ok(())
}

struct Printer<'a> {
    arguments: &'a Arguments,
    /// On a terminal. Elsewhere the bytes go out as they are.
    is_shown: bool,
    left: Option<u64>,
    out: Vec<u8>,
}

impl Printer<'_> {
    /// Returns the offset after all that has been written out.
    fn print(&mut self, chunk: &FetchedRecords) -> Result<Offset, Failure> {
        let flow = chunk.for_each(|record| {
            let next = Offset(record.offset.0 + 1);
            self.add(&chunk.partition, record);
            self.left = self.left.map(|count| count - 1);
            match (self.out.len() >= WRITE_BYTES).then(|| self.flush()) {
                Some(Err(failure)) => ControlFlow::Break(Err(failure)),
                _ if self.left == Some(0) => ControlFlow::Break(Ok(next)),
                _ => ControlFlow::Continue(()),
            }
        });
        self.flush()?;
        flow?.break_value().unwrap_or(Ok(chunk.offsets.end))
    }

    fn add(&mut self, partition: &TopicPartition, record: Record<'_>) {
        if self.arguments.flags.output == Format::Json {
            json::write(&mut self.out, partition, record);
        } else {
            if let Some(separator) = &self.arguments.key_separator {
                self.add_text(record.key);
                self.out.extend_from_slice(separator.as_bytes());
            }
            self.add_text(record.value);
        }
        self.out.push(b'\n');
    }

    fn add_text(&mut self, bytes: Option<&[u8]>) {
        if !self.is_shown {
            return self.out.extend_from_slice(bytes.unwrap_or_default());
        }
        for part in bytes.unwrap_or_default().utf8_chunks() {
            self.out.extend_from_slice(terminal::safe(part.valid()).as_bytes());
            self.out.extend(part.invalid().escape_ascii());
        }
    }

    fn flush(&mut self) -> Result<(), Failure> {
        let mut out = io::stdout().lock();
        let written = out.write_all(&self.out).and_then(|()| out.flush());
        self.out.clear();
        written.map_err(Failure::output)
    }
}
