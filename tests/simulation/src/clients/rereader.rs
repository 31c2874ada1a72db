//! A consumer that reads a partition from its start, and so reads what only the bucket has.

use std::collections::BTreeMap;

use millrace_ids::{Offset, Timestamp};
use millrace_kafka_client::Code;
use millrace_kafka_wire::batch::{TransactionMarker, batches};

use super::client::{Client, Failure, Target};
use super::consumer::{EARLIEST_TIMESTAMP, LATEST_TIMESTAMP, read_response};
use crate::environment::executor::sleep;
use crate::history::{Check, Place};
use crate::random;
use crate::records::{Entry, LogContent};
use crate::topics::{LEDGERS, Partition};

/// What one pass over a partition has read.
struct Pass {
    start_offset: Offset,
    end_offset: Offset,
    entries: Vec<(Offset, Entry)>,
    batches: Vec<BatchTime>,
}

/// All records of a batch have the same timestamp.
#[derive(Clone, Copy)]
struct BatchTime {
    offset: Offset,
    timestamp: Timestamp,
    is_marker: bool,
}

impl Client {
    pub(super) async fn keep_rereading(self) {
        while self.pause().await {
            sleep(random::millis(1000..6000)).await;
            let (partition, is_read_committed) = (random::pick(&LEDGERS), random::percent(50));
            match self.read_from_start(partition, is_read_committed).await {
                Ok(pass) => {
                    self.check_pass(partition, is_read_committed, &pass);
                    self.check_timestamp_lookup(partition, &pass).await;
                }
                Err(failure) => {
                    let detail = format!("a consumer that started late got {failure:?}");
                    self.history().report(Check::Lost, Place::Partition(partition), detail);
                }
            }
        }
    }

    /// Reads a whole partition at both isolation levels.
    pub(crate) async fn read_partition(&self, partition: Partition) -> Result<LogContent, Failure> {
        let committed = self.read_from_start(partition, true).await?;
        let all = self.read_from_start(partition, false).await?;
        let start_offset = all.start_offset.max(committed.start_offset);
        Ok(LogContent {
            start_offset,
            first_offset: start_offset,
            all: all.entries,
            committed: committed.entries,
        })
    }

    /// Reads at least up to the present high watermark, and starts over if a deletion overtakes it.
    async fn read_from_start(
        &self,
        partition: Partition,
        is_read_committed: bool,
    ) -> Result<Pass, Failure> {
        let list = |time| self.retry(async move |client| client.list_offset(partition, time).await);
        'pass: loop {
            let start_offset = list(EARLIEST_TIMESTAMP).await?;
            let high_watermark = list(LATEST_TIMESTAMP).await?;
            let (entries, batches) = Default::default();
            let mut pass = Pass { start_offset, end_offset: start_offset, entries, batches };
            while pass.end_offset < high_watermark {
                let from = pass.end_offset;
                match self
                    .fetch(Target::Leader(partition), partition, from, is_read_committed)
                    .await
                {
                    Ok(data) => {
                        let (entries, next) = read_response(&data, from, is_read_committed);
                        pass.entries.extend(entries);
                        pass.batches
                            .extend(batch_times(data.records.as_deref().unwrap_or_default()));
                        pass.end_offset = next;
                    }
                    Err(Failure::Retriable) => {}
                    Err(Failure::Rejected(Code::OffsetOutOfRange))
                        if from < self.history().of(partition).requested_start_offset =>
                    {
                        continue 'pass;
                    }
                    Err(failure) => return Err(failure),
                }
            }
            return Ok(pass);
        }
    }

    /// A pass must give the same entries as the consumer of its isolation level that read them first.
    fn check_pass(&self, partition: Partition, is_read_committed: bool, pass: &Pass) {
        let mut history = self.history();
        for &(offset, entry) in &pass.entries {
            history.observe(partition, offset, entry);
            if is_read_committed {
                history.check_visible(partition, offset, entry);
            }
        }
        let known = history.of(partition);
        let requested = known.requested_start_offset;
        let found = BTreeMap::from_iter(pass.entries.iter().copied());
        if pass.start_offset > requested {
            let detail = format!("the log starts at {}, beyond {requested}", pass.start_offset);
            history.report(Check::Lost, Place::Partition(partition), detail);
        } else if is_read_committed {
            let offsets = requested..pass.end_offset.min(known.positions[1]);
            let delivered = BTreeMap::from_iter(known.delivered.iter().copied());
            let mut both = delivered.keys().chain(found.keys());
            let differs = |offset: &&Offset| {
                offsets.contains(*offset) && delivered.get(offset) != found.get(offset)
            };
            if let Some(offset) = both.find(differs) {
                let detail =
                    format!("only one of two consumers got offset {offset} of {partition}");
                history.report(Check::TornTransaction, Place::Cluster, detail);
            }
        } else {
            let offsets = (requested.0..pass.end_offset.0).map(Offset);
            for offset in offsets.filter(|offset| !found.contains_key(offset)) {
                let place = Place::Offset(partition, offset);
                history.report(Check::Lost, place, "a consumer that started late lacks the record");
            }
        }
    }

    async fn check_timestamp_lookup(&self, partition: Partition, pass: &Pass) {
        let records = Vec::from_iter(pass.batches.iter().filter(|batch| !batch.is_marker));
        if records.is_empty() {
            return;
        }
        let wanted = random::pick(&records).timestamp;
        let lookup = async |client: &Client| client.list_offset(partition, wanted.0).await;
        let found = self.retry(lookup).await;
        // A lookup may return a transaction marker, or pass over it.
        let mut allowed = Vec::new();
        for batch in pass.batches.iter().filter(|batch| batch.timestamp >= wanted) {
            allowed.push(batch.offset);
            if !batch.is_marker {
                break;
            }
        }
        let mut history = self.history();
        let requested = history.of(partition).requested_start_offset;
        // A leader that has lost a DeleteRecords in a crash has older records than the pass saw.
        let is_deletion_involved =
            |offset| allowed[0] < requested || (Offset(0)..pass.start_offset).contains(&offset);
        if !found.is_ok_and(|offset| allowed.contains(&offset) || is_deletion_involved(offset)) {
            let detail = format!("{wanted:?} is at {allowed:?}, and the lookup gave {found:?}");
            history.report(Check::WrongOffsetForTime, Place::Partition(partition), detail);
        }
    }
}

fn batch_times(bytes: &[u8]) -> impl Iterator<Item = BatchTime> {
    batches(bytes).map_while(Result::ok).map(|(header, batch)| BatchTime {
        offset: header.base_offset,
        timestamp: header.max_timestamp,
        is_marker: TransactionMarker::read(&header, batch).is_some(),
    })
}
