//! The records that producers write, and how a consumer reads them from batches.

use std::collections::BTreeSet;

use millrace_ids::Offset;
use millrace_kafka_wire::batch::{BatchBuilder, Records, TransactionMarker, batches};
use millrace_log::Log;

use crate::environment::process::time_of_day;
use crate::random;

const RECORD_ID_BYTES: usize = 4;

/// Says who wrote a record. No two records of a partition have the same id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct RecordId {
    pub(crate) client: u8,
    /// The number of the client's batch or transaction.
    pub(crate) number: u16,
    /// The record's place in that batch or transaction.
    pub(crate) part: u8,
}

/// What a log holds at one offset.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Entry {
    /// A record without a value is a tombstone.
    Record {
        key: u8,
        value: Option<RecordId>,
    },
    Marker {
        is_commit: bool,
    },
}

/// The first offset and the producer id of an aborted transaction.
pub(crate) type Aborted = (Offset, i64);

/// A partition's entries, as each kind of consumer would get them.
pub(crate) struct LogContent {
    pub(crate) start_offset: Offset,
    /// The entries from the log start offset up to here are left out, since only the bucket has them.
    pub(crate) first_offset: Offset,
    pub(crate) all: Vec<(Offset, Entry)>,
    pub(crate) committed: Vec<(Offset, Entry)>,
}

impl Entry {
    pub(crate) fn record_id(self) -> Option<RecordId> {
        match self {
            Entry::Record { value, .. } => value,
            Entry::Marker { .. } => None,
        }
    }
}

pub(crate) fn add(builder: &mut BatchBuilder, key: u8, value: Option<RecordId>) {
    let value = value.map(|RecordId { client, number, part }| {
        let mut bytes = [[client, part], number.to_be_bytes()].concat();
        // A few records are large enough to be torn, and to give their segment an index.
        let padding_bytes = if random::percent(2) { random::below(20_000) } else { 0 };
        bytes.resize(RECORD_ID_BYTES + padding_bytes, 0);
        bytes
    });
    builder.record(time_of_day(), Some(&[key]), value.as_deref());
}

/// Returns the entries from `from` on, and the offset after the last batch. Given the aborted transactions, it
/// returns only what a `read_committed` consumer delivers.
pub(crate) fn read(
    bytes: &[u8],
    from: Offset,
    aborted: Option<&[Aborted]>,
) -> (Vec<(Offset, Entry)>, Offset) {
    let (mut entries, mut end_offset) = (Vec::new(), from);
    let mut aborted_producers = BTreeSet::new();
    let mut upcoming = aborted.unwrap_or_default().iter().peekable();
    for batch in batches(bytes) {
        let (header, batch) = batch.expect("a broker serves whole batches");
        end_offset = header.end_offset();
        while let Some((_, producer)) = upcoming.next_if(|(first, _)| *first < end_offset) {
            aborted_producers.insert(*producer);
        }
        if let Some(TransactionMarker { is_commit, .. }) = TransactionMarker::read(&header, batch) {
            if !is_commit {
                aborted_producers.remove(&header.producer_id);
            }
            if aborted.is_none() {
                entries.push((header.base_offset, Entry::Marker { is_commit }));
            }
        } else if !(header.is_transactional() && aborted_producers.contains(&header.producer_id)) {
            let mut records = Records::stored(batch).expect("a broker serves intact batches");
            while let Some(record) = records.next_record().expect("a broker serves intact batches")
            {
                let key = record.key.expect("every record has a key")[0];
                entries.push((
                    record.offset,
                    Entry::Record { key, value: record.value.map(parse_id) },
                ));
            }
        }
    }
    entries.retain(|(offset, _)| *offset >= from);
    (entries, end_offset)
}

fn parse_id(value: &[u8]) -> RecordId {
    RecordId { client: value[0], part: value[1], number: u16::from_be_bytes([value[2], value[3]]) }
}

/// Returns the first offset that is neither deleted nor evicted.
pub(crate) fn first_local_offset(log: &Log) -> Offset {
    if log.has_remote_history() { log.first_stored_offset() } else { log.log_start_offset() }
}

/// Returns `None` if a part of the log is corrupt.
pub(crate) fn read_log(log: &Log) -> Option<LogContent> {
    let (start_offset, end_offset) = (log.log_start_offset(), log.end_offset());
    let mut from = first_local_offset(log);
    let mut content =
        LogContent { start_offset, first_offset: from, all: Vec::new(), committed: Vec::new() };
    while from < end_offset {
        let chunk = log.plan_read(from, end_offset, usize::MAX, true).run().ok()?;
        assert!(
            chunk.end_offset > from,
            "a log has no batch from {from} to its end at {end_offset}"
        );
        let aborted = log.aborted_between(from, chunk.end_offset).ok()?;
        let aborted = Vec::from_iter(aborted.iter().map(|txn| (txn.first_offset, txn.producer_id)));
        content.all.extend(read(&chunk.bytes, from, None).0);
        content.committed.extend(read(&chunk.bytes, from, Some(&aborted)).0);
        from = chunk.end_offset;
    }
    let last_stable_offset = log.last_stable_offset(end_offset);
    content.committed.retain(|(offset, _)| *offset < last_stable_offset);
    Some(content)
}

/// Returns whether all batches of the log, of whichever topic, can be read.
pub(crate) fn is_readable(log: &Log) -> bool {
    let mut from = first_local_offset(log);
    while from < log.end_offset() {
        match log.plan_read(from, log.end_offset(), usize::MAX, true).run() {
            Ok(chunk) if chunk.end_offset > from => from = chunk.end_offset,
            _ => return false,
        }
    }
    true
}
