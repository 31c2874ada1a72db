//! Reads the keys of a log, batch by batch. The source and the copy are read in the same way.

use std::collections::{BTreeSet, VecDeque};

use millrace_ids::{Offset, Timestamp};
use millrace_kafka_wire::batch::{BatchError, BatchHeader, Records, TransactionMarker, batches};
use millrace_metadata::mirror::{Kind, Problem};

/// A chunk ends with the batch that takes it past this size.
const CHUNK_BYTES: usize = 1 << 20;
/// A compressed batch may hold far more keys than its size suggests.
const MAX_BATCH_BYTES: usize = 64 << 20;
/// The approximate memory that a key takes, besides its own bytes.
pub(super) const KEY_OVERHEAD_BYTES: usize = 96;

pub(super) trait ChunkReader: Sync {
    /// Reads a chunk that starts with the batch that holds `from`, or with the next one.
    fn read(&self, from: Offset) -> impl Future<Output = Result<Chunk, Problem>> + Send;
}

#[derive(Debug)]
pub(super) struct Chunk {
    pub(super) batches: VecDeque<KeyedBatch>,
    pub(super) log_start: Offset,
    /// The offset up to which the log could be read at the time of the read.
    pub(super) readable_end: Offset,
}

#[derive(Debug)]
pub(super) struct KeyedBatch {
    pub(super) header: BatchHeader,
    pub(super) marker: Option<TransactionMarker>,
    /// The records that have a key. There are none if the batch is aborted.
    pub(super) records: Vec<KeyedRecord>,
}

#[derive(Debug)]
pub(super) struct KeyedRecord {
    pub(super) offset: Offset,
    pub(super) timestamp: Timestamp,
    pub(super) key: Box<[u8]>,
    pub(super) is_tombstone: bool,
}

/// `aborted` has the first offset and the producer of each aborted transaction, as a fetch lists them.
pub(super) fn decode(
    bytes: &[u8],
    mut aborted: Vec<(Offset, i64)>,
) -> Result<VecDeque<KeyedBatch>, BatchError> {
    aborted.sort();
    let (mut aborted, mut aborting) = (aborted.into_iter().peekable(), BTreeSet::new());
    let (mut decoded, mut size_bytes) = (VecDeque::new(), 0);
    for batch in batches(bytes) {
        let (header, batch) = batch?;
        while let Some((_, producer)) = aborted.next_if(|(first, _)| *first < header.end_offset()) {
            aborting.insert(producer);
        }
        let mut keyed = Vec::new();
        if header.is_control() {
            aborting.remove(&header.producer_id);
        } else if !(header.is_transactional() && aborting.contains(&header.producer_id)) {
            let mut records = Records::stored(batch)?;
            while let Some(record) = records.next_record_head()? {
                let Some(key) = record.key else { continue };
                size_bytes += KEY_OVERHEAD_BYTES + key.len();
                if size_bytes > MAX_BATCH_BYTES {
                    return Err(BatchError::TooLarge { size_bytes, max_bytes: MAX_BATCH_BYTES });
                }
                let (offset, timestamp) = (record.offset, record.timestamp);
                let is_tombstone = record.value.is_none();
                keyed.push(KeyedRecord { offset, timestamp, key: key.into(), is_tombstone });
            }
        }
        let marker = TransactionMarker::read(&header, batch);
        decoded.push_back(KeyedBatch { header, marker, records: keyed });
        if size_bytes > CHUNK_BYTES {
            break;
        }
    }
    Ok(decoded)
}

pub(super) fn no_batch_problem(from: Offset) -> Problem {
    Kind::Passing.with_message(format!("a read from offset {from} returned no batch"))
}

/// One pass through a log. It ends only when a chunk reaches the end that the log had at that moment.
pub(super) struct Scan<'a, R> {
    reader: &'a R,
    buffered: VecDeque<KeyedBatch>,
    next_read: Offset,
    /// The log start offset that the last chunk reported.
    pub(super) log_start: Offset,
    /// The readable end that the last chunk reported.
    pub(super) readable_end: Offset,
}

impl<'a, R: ChunkReader> Scan<'a, R> {
    pub(super) fn new(reader: &'a R, from: Offset) -> Self {
        let (log_start, readable_end) = (Offset(0), Offset(i64::MAX));
        Scan { reader, buffered: VecDeque::new(), next_read: from, log_start, readable_end }
    }

    pub(super) async fn next(&mut self) -> Result<Option<KeyedBatch>, Problem> {
        self.refill().await?;
        Ok(self.buffered.pop_front())
    }

    /// Returns whether there is a record with a key at `offset`, which must not be lower than in the
    /// previous call.
    pub(super) async fn has_record(&mut self, offset: Offset) -> Result<bool, Problem> {
        loop {
            self.refill().await?;
            let Some(batch) = self.buffered.front() else { return Ok(false) };
            if offset < batch.header.end_offset() {
                return Ok(batch
                    .records
                    .binary_search_by_key(&offset, |record| record.offset)
                    .is_ok());
            }
            self.buffered.pop_front();
        }
    }

    async fn refill(&mut self) -> Result<(), Problem> {
        let from = self.next_read;
        if !self.buffered.is_empty() || from >= self.readable_end {
            return Ok(());
        }
        let Chunk { mut batches, log_start, readable_end } = self.reader.read(from).await?;
        batches.retain(|batch| batch.header.end_offset() > from);
        (self.log_start, self.readable_end) = (log_start, readable_end);
        match batches.back() {
            Some(last) => self.next_read = last.header.end_offset(),
            None if from.max(log_start) >= readable_end => self.next_read = from.max(log_start),
            // Treating this as the end of the log would make every later key look deleted.
            None => return Err(no_batch_problem(from)),
        }
        self.buffered = batches;
        Ok(())
    }
}
