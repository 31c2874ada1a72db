//! Appending, as a leader and as a follower. Nothing here syncs.

use bytes::Bytes;
use millrace_ids::{LeaderEpoch, Offset, Timestamp};
use millrace_kafka_wire::batch::{self, BatchHeader, CheckedBatch, TransactionMarker, verify_crc};

use crate::error::{AppendError, LogError};
use crate::folder::{Name, SegmentId};
use crate::log::{Log, is_older_than};
use crate::turns::masked;

/// Where a producer's batch is in the log.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AppendInfo {
    pub base_offset: Offset,
    pub end_offset: Offset,
    pub max_timestamp: Timestamp,
    /// The batch as stored. `None` if it repeats one of its producer's last five: the other fields
    /// are then the original's.
    pub bytes: Option<Bytes>,
}

impl Log {
    /// Appends a producer's batch at the end, under the leader's `epoch`.
    pub fn append(
        &mut self,
        batch: CheckedBatch,
        epoch: LeaderEpoch,
        now: Timestamp,
    ) -> Result<AppendInfo, AppendError> {
        self.folder.check_writable()?;
        if batch.header().has_producer_id() {
            self.check_producer_state_complete()?;
        }
        self.state.aborted.check_readable()?;
        if let Some(original) = self.state.producers.check(batch.header())? {
            let (base, end, max_timestamp) = (original.base, original.end, original.max_timestamp);
            return Ok(AppendInfo {
                base_offset: base,
                end_offset: end,
                max_timestamp,
                bytes: None,
            });
        }
        let base = self.state.end;
        let bytes = batch.assign_offsets(base, epoch);
        let header = BatchHeader::parse(&bytes).map_err(bad_batches)?;
        check_order(&header, base, self.last_epoch())?;
        self.write(&bytes, now)?;
        self.state.record(&header, TransactionMarker::read(&header, &bytes), Some(now));
        let (end, max_timestamp) = (header.end_offset(), header.max_timestamp);
        Ok(AppendInfo { base_offset: base, end_offset: end, max_timestamp, bytes: Some(bytes) })
    }

    /// Appends whole batches that have their offsets and epochs already: all of them, or none.
    pub fn append_replicated(&mut self, batches: &[u8], now: Timestamp) -> Result<(), LogError> {
        self.folder.check_writable()?;
        if batches.is_empty() {
            return Ok(());
        }
        let (mut end, mut epoch) = (self.state.end, self.last_epoch());
        let mut rest = batches;
        while !rest.is_empty() {
            verify_crc(rest).map_err(bad_batches)?;
            let header = BatchHeader::parse(rest).map_err(bad_batches)?;
            check_order(&header, end, epoch)?;
            (end, epoch) = (header.end_offset(), Some(header.leader_epoch));
            rest = &rest[header.size_bytes..];
        }
        self.write(batches, now)?;
        for batch in batch::batches(batches) {
            let (header, bytes) = batch.expect("the headers were just checked");
            self.state.record(&header, TransactionMarker::read(&header, bytes), Some(now));
        }
        self.state.aborted.check_readable()?;
        self.state.producers.check_readable()
    }

    /// Puts `bytes` after the last batch, all in one segment.
    fn write(&mut self, bytes: &[u8], now: Timestamp) -> Result<(), LogError> {
        if self.must_roll(bytes.len() as u64, now) {
            self.roll()?;
        }
        let bytes = &*masked(bytes, self.state.end, self.last_epoch());
        let folder = &self.folder;
        let segment = self.state.segments.last_mut().expect("a log without a segment rolls");
        if segment.index.is_due() {
            segment.index.write(folder, segment.id())?;
            segment.index.release(segment.end());
        }
        self.appending_to.take_if(|(base, _)| *base != segment.base);
        let (_, path) = self
            .appending_to
            .get_or_insert_with(|| (segment.base, folder.path(Name::Segment(segment.id()))));

        let Err(error) = folder.write(path, segment.size_bytes(), bytes) else { return Ok(()) };
        // Whole batches may have landed, which recovery would take for part of the log.
        if folder.size_bytes(path).ok() != Some(segment.size_bytes()) {
            folder.resize(path, segment.size_bytes()).map_err(|error| folder.fail(error))?;
        }
        Err(error)
    }

    pub(crate) fn roll(&mut self) -> Result<(), LogError> {
        if self.state.segments.is_empty() {
            self.folder.create_dir()?;
        }
        self.folder.create(&self.folder.path(Name::Segment(SegmentId::first(self.state.end))))?;
        self.state.start_segment();
        Ok(())
    }

    fn must_roll(&self, adding_bytes: u64, now: Timestamp) -> bool {
        let Some(segment) = self.state.segments.last() else { return true };
        let full = segment.size_bytes() + adding_bytes > self.config.segment_bytes;
        let old = |first| is_older_than(self.config.segment_age, first, now);
        segment.size_bytes() > 0 && (full || segment.first_append_at.is_some_and(old))
    }
}

fn check_order(
    header: &BatchHeader,
    end: Offset,
    last: Option<LeaderEpoch>,
) -> Result<(), LogError> {
    let (base, epoch) = (header.base_offset, header.leader_epoch);
    let least = last.unwrap_or(LeaderEpoch(0));
    if base < end {
        Err(bad_batches(format_args!("one starts at offset {base}, before the end at {end}")))
    } else if epoch < least {
        Err(bad_batches(format_args!("the one at offset {base} has epoch {epoch}, below {least}")))
    } else {
        Ok(())
    }
}

fn bad_batches(problem: impl ToString) -> LogError {
    LogError::BadBatches(problem.to_string())
}
