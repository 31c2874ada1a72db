//! `millrace produce`

use std::io::{self, IsTerminal};
use std::path::PathBuf;
use std::time::Duration;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use millrace_kafka_client::producer::{Acks, Codec, DeliveryReport, Options, Producer, Record};
use serde_json::json;
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use super::Flags;
use super::input::{Input, Syntax};
use crate::failure::Failure;
use crate::{terminal, values};

const MAX_BATCH_BYTES: usize = 512 << 10;
const MAX_QUEUED_BYTES: usize = 32 << 20;

#[derive(Debug, clap::Args)]
#[command(after_help = "\
Examples:
  echo hello | millrace produce greetings
  millrace produce prices prices.csv --key-separator ,
  millrace consume orders --until end -o json | millrace produce copy --input json")]
pub(crate) struct Arguments {
    topic: String,
    /// The files to read [default: standard input]
    #[arg(value_name = "FILE")]
    files: Vec<PathBuf>,
    /// The input syntax: each line is a value, or a record as `consume -o json` prints it
    #[arg(long, value_name = "SYNTAX", default_value = "lines", value_parser = ["lines", "json"])]
    input: String,
    /// Split each line into a key and a value at this separator. \t stands for a tab
    #[arg(short = 'K', long, value_name = "TEXT", value_parser = values::separator)]
    key_separator: Option<String>,
    /// Write all records to this partition [default: a JSON record's partition, else by key, else
    /// round robin]
    #[arg(short, long, value_name = "N", value_parser = clap::value_parser!(i32).range(0..))]
    partition: Option<i32>,
    /// Ignore the partitions in JSON records
    #[arg(long, conflicts_with = "partition")]
    repartition: bool,
    /// The acknowledgements to wait for. Only "all" keeps retries from writing duplicates
    #[arg(long, value_name = "WHO", default_value = "all", value_parser = acks())]
    acks: Acks,
    /// The compression codec
    #[arg(short = 'z', long, value_name = "CODEC", default_value = "none", value_parser = codec())]
    compression: Codec,
    /// How long a batch waits for more records
    #[arg(long, value_name = "TIME", default_value = "5ms", value_parser = values::duration)]
    linger: Duration,
    /// How long to keep retrying while a partition accepts no records
    #[arg(long, value_name = "TIME", default_value = "5m", value_parser = values::duration)]
    timeout: Duration,
    #[command(flatten)]
    flags: Flags,
}

fn acks() -> impl TypedValueParser<Value = Acks> {
    PossibleValuesParser::new(["all", "1", "0"]).map(|acks| match &*acks {
        "0" => Acks::None,
        "1" => Acks::Leader,
        _ => Acks::All,
    })
}

fn codec() -> impl TypedValueParser<Value = Codec> {
    PossibleValuesParser::new(["none", "gzip", "snappy", "lz4", "zstd"]).map(|name| {
        Codec::ALL.into_iter().find(|codec| codec.to_string() == name).unwrap_or_default()
    })
}

pub(crate) async fn run(arguments: Arguments, stop: CancellationToken) -> Result<(), Failure> {
    let syntax = match (arguments.input == "json", arguments.key_separator.clone()) {
        (false, None) => Syntax::Lines,
        (false, Some(separator)) => Syntax::Keyed { separator },
        (true, None) => Syntax::Json { keeps_partition: !arguments.repartition },
        (true, Some(_)) => {
            return Err(Failure::Usage(
                "JSON records have their own keys: remove --key-separator".into(),
            ));
        }
    };
    let input = Input::open(&arguments.files)?;
    let options = Options {
        acks: arguments.acks,
        codec: arguments.compression,
        linger: arguments.linger,
        max_batch_bytes: MAX_BATCH_BYTES,
        max_queued_bytes: MAX_QUEUED_BYTES,
        timeout: arguments.timeout,
    };
    let started = async {
        let client = arguments.flags.connect().await?;
        Ok::<_, Failure>(Producer::start(client, &arguments.topic, options).await?)
    };
    let mut producer = started.await.map_err(|cause| match cause {
        Failure::Usage(_) => cause,
        _ => Failure::Other(format!("no record was sent: {cause}")),
    })?;

    let progress = terminal::progress(input.size_bytes, "{bytes} of {total_bytes}");
    let (sender, mut receiver) = mpsc::channel::<Vec<Record>>(1);
    let reader_progress = progress.clone();
    let reader =
        tokio::task::spawn_blocking(move || input.read(&syntax, &reader_progress, &sender));
    let is_interactive = arguments.files.is_empty() && io::stdin().is_terminal();
    let input_error = loop {
        let records = tokio::select! {
            biased;
            // For a user who types the records, Ctrl-C is a normal way to end the input.
            () = stop.cancelled() => break (!is_interactive).then(|| "the command was interrupted".to_owned()),
            () = producer.wait_for_failure() => break None,
            records = receiver.recv() => records,
        };
        let Some(mut records) = records else {
            break reader.await.expect("a panic ends the process").err();
        };
        for record in &mut records {
            record.partition = arguments.partition.or(record.partition);
        }
        stop.run_until_cancelled(producer.send(records)).await;
    };
    let DeliveryReport { acknowledged, unacknowledged, failure } = producer.finish().await;
    progress.finish_and_clear();

    let counts = json!({ "acknowledged": acknowledged, "unacknowledged": unacknowledged });
    let printed = arguments.flags.output.print(&counts, Vec::new);
    match failure.map(|error| error.to_string()).or(input_error) {
        None => printed,
        Some(cause) => Err(Failure::Other(format!(
            "{cause}. Of the records read, {acknowledged} were acknowledged and {unacknowledged} were not"
        ))),
    }
}
