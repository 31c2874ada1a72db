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

const WRITE_BUFFER_BYTES: usize = 64 << 10;

#[derive(Debug, clap::Args)]
#[command(after_help = "\
Examples:
  millrace consume orders --until end
  millrace consume orders --from 15m --count 10 -o json
  millrace consume --regex 'audit\\..*' --group archiver >> audit.log")]
pub(crate) struct Arguments {
    #[arg(value_name = "TOPIC", required = true)]
    topics: Vec<String>,
    /// Treat each TOPIC as a regular expression that matches whole names, and pick up new topics
    #[arg(long)]
    regex: bool,
    /// Join this consumer group, resume from its offsets, and commit the records that are printed
    #[arg(short, long, value_name = "NAME", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    group: Option<String>,
    /// Read only this partition. May be repeated
    #[arg(short, long, value_name = "N", conflicts_with = "group", value_parser = clap::value_parser!(i32).range(0..))]
    partition: Vec<i32>,
    /// Where to start: start, end, an offset, a time such as 2026-01-31T09:00Z, or an age such as
    /// 15m
    #[arg(long, value_name = "PLACE", default_value = "start", value_parser = super::position)]
    from: OffsetSpec,
    /// Stop at the current end of the partitions [default: keep waiting for new records]
    #[arg(long, value_name = "end", value_parser = ["end"])]
    until: Option<String>,
    /// Stop after this many records
    #[arg(short = 'n', long, value_name = "N")]
    count: Option<u64>,
    /// Print each record's key and this separator before its value. \t stands for a tab
    #[arg(short = 'K', long, value_name = "TEXT", value_parser = values::separator)]
    key_separator: Option<String>,
    /// Also read the records of open and aborted transactions
    #[arg(long)]
    uncommitted: bool,
    /// Poll each broker at this interval, instead of long polling
    #[arg(long, value_name = "TIME", value_parser = values::duration)]
    poll_interval: Option<Duration>,
    #[command(flatten)]
    flags: Flags,
}

pub(crate) async fn run(arguments: Arguments, stop: CancellationToken) -> Result<(), Failure> {
    let options = Options {
        topics: if arguments.regex {
            Subscription::Matching(
                arguments.topics.iter().map(|topic| compile(topic)).collect::<Result<_, _>>()?,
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
    let printed = print_records(&mut consumer, &arguments, &stop).await;
    let closed = consumer.close().await;
    printed.and(closed.map_err(Into::into))
}

fn compile(text: &str) -> Result<Regex, Failure> {
    pattern::compile_full_match(text).map_err(|cause| {
        let cause = cause.trim_start_matches("error: ");
        Failure::Usage(format!("{text:?} is not a regular expression: {cause}"))
    })
}

async fn print_records(
    consumer: &mut Consumer,
    arguments: &Arguments,
    stop: &CancellationToken,
) -> Result<(), Failure> {
    let mut printer = Printer {
        arguments,
        is_terminal: io::stdout().is_terminal(),
        remaining: arguments.count,
        buffer: Vec::new(),
    };
    let shows_progress = arguments.until.is_some() && !printer.is_terminal;
    let progress =
        terminal::progress(shows_progress.then_some(0), "{human_pos} of {human_len} offsets");
    while printer.remaining != Some(0) {
        let Some(fetched) = stop.run_until_cancelled(consumer.next()).await else { break };
        let Some(records) = fetched? else { break };
        let next = printer.print(&records)?;
        consumer.mark_processed(&records.partition, next);
        progress.inc((next.0 - records.offsets.start.0) as u64);
        let remaining = if shows_progress { consumer.remaining() } else { 0 };
        progress.set_length(progress.position() + remaining);
    }
    Ok(())
}

struct Printer<'a> {
    arguments: &'a Arguments,
    /// Whether standard output is a terminal, for which records are escaped. Otherwise their bytes
    /// are written unchanged.
    is_terminal: bool,
    remaining: Option<u64>,
    buffer: Vec<u8>,
}

impl Printer<'_> {
    /// Prints the records, and returns the offset after the last one that was written.
    fn print(&mut self, records: &FetchedRecords) -> Result<Offset, Failure> {
        let flow = records.for_each(|record| {
            let next = Offset(record.offset.0 + 1);
            self.add(&records.partition, record);
            self.remaining = self.remaining.map(|count| count - 1);
            if self.buffer.len() >= WRITE_BUFFER_BYTES
                && let Err(failure) = self.flush()
            {
                return ControlFlow::Break(Err(failure));
            }
            if self.remaining == Some(0) {
                return ControlFlow::Break(Ok(next));
            }
            ControlFlow::Continue(())
        });
        self.flush()?;
        flow?.break_value().unwrap_or(Ok(records.offsets.end))
    }

    fn add(&mut self, partition: &TopicPartition, record: Record<'_>) {
        if self.arguments.flags.output == Format::Json {
            json::write(&mut self.buffer, partition, record);
        } else {
            if let Some(separator) = &self.arguments.key_separator {
                self.add_text(record.key);
                self.buffer.extend_from_slice(separator.as_bytes());
            }
            self.add_text(record.value);
        }
        self.buffer.push(b'\n');
    }

    fn add_text(&mut self, bytes: Option<&[u8]>) {
        if !self.is_terminal {
            return self.buffer.extend_from_slice(bytes.unwrap_or_default());
        }
        for part in bytes.unwrap_or_default().utf8_chunks() {
            self.buffer.extend_from_slice(terminal::escape(part.valid()).as_bytes());
            self.buffer.extend(part.invalid().escape_ascii());
        }
    }

    fn flush(&mut self) -> Result<(), Failure> {
        let mut out = io::stdout().lock();
        let written = out.write_all(&self.buffer).and_then(|()| out.flush());
        self.buffer.clear();
        written.map_err(Failure::output)
    }
}
