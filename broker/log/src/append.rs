//! Appending batches, as a leader and as a follower. An append never calls fsync.

use bytes::Bytes;
use millrace_ids::{LeaderEpoch, Offset, Timestamp};
use millrace_kafka_wire::batch::{self, BatchHeader, CheckedBatch, TransactionMarker, verify_crc};

use crate::age::is_older_than;
use crate::crc_mask::mask_batches;
use crate::error::{AppendError, LogError};
use crate::file_name::{FileName, SegmentId};
use crate::log::Log;

/// The position of a producer's batch in the log.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AppendInfo {
    pub base_offset: Offset,
    pub end_offset: Offset,
    pub max_timestamp: Timestamp,
    /// This is the batch with its offsets assigned. It is `None` if the batch duplicates one of its
    /// producer's last five batches. The other fields then describe the original.
    pub bytes: Option<Bytes>,
}

impl Log {
    /// Appends a producer's batch, and assigns it the next offsets and the leader's `epoch`.
    pub fn append(
        &mut self,
        batch: CheckedBatch,
        epoch: LeaderEpoch,
        now: Timestamp,
    ) -> Result<AppendInfo, AppendError> {
        self.directory.check_writable()?;
        if batch.header().has_producer_id() {
            self.check_producer_state_complete()?;
        }
        self.state.aborted.check_readable()?;
        if let Some(original) = self.state.producers.check(batch.header())? {
            return Ok(AppendInfo {
                base_offset: original.base_offset,
                end_offset: original.end_offset,
                max_timestamp: original.max_timestamp,
                bytes: None,
            });
        }
        let base_offset = self.state.end_offset;
        let bytes = batch.assign_offsets(base_offset, epoch);
        let header = BatchHeader::parse(&bytes).map_err(bad_batches)?;
        check_order(&header, base_offset, self.last_epoch())?;
        self.write(&bytes, now)?;
        self.state.record(&header, TransactionMarker::read(&header, &bytes), Some(now));
        self.check_invariants();
        Ok(AppendInfo {
            base_offset,
            end_offset: header.end_offset(),
            max_timestamp: header.max_timestamp,
            bytes: Some(bytes),
        })
    }

    /// Appends whole batches that already have their offsets and epochs. Either all of them are
    /// appended, or none.
    pub fn append_replicated(&mut self, batches: &[u8], now: Timestamp) -> Result<(), LogError> {
        self.directory.check_writable()?;
        if batches.is_empty() {
            return Ok(());
        }
        let mut end_offset = self.state.end_offset;
        let mut epoch = self.last_epoch();
        let mut rest = batches;
        while !rest.is_empty() {
            verify_crc(rest).map_err(bad_batches)?;
            let header = BatchHeader::parse(rest).map_err(bad_batches)?;
            check_order(&header, end_offset, epoch)?;
            end_offset = header.end_offset();
            epoch = Some(header.leader_epoch);
            rest = &rest[header.size_bytes..];
        }
        self.write(batches, now)?;
        for batch in batch::batches(batches) {
            let (header, bytes) = batch.expect("the headers were just checked");
            self.state.record(&header, TransactionMarker::read(&header, bytes), Some(now));
        }
        self.check_invariants();
        self.state.aborted.check_readable()?;
        self.state.producers.check_readable()
    }

    /// Writes `bytes` after the last batch, all into one segment. It rolls a new segment first if
    /// necessary.
    fn write(&mut self, bytes: &[u8], now: Timestamp) -> Result<(), LogError> {
        if self.must_roll(bytes.len() as u64, now) {
            self.roll()?;
        }
        let bytes = &*mask_batches(bytes, self.state.end_offset, self.last_epoch());
        let directory = &self.directory;
        let segment = self.state.segments.last_mut().expect("a log without a segment rolls");
        if segment.index.is_due() {
            segment.index.write(directory, segment.id())?;
            segment.index.release(segment.end_offset());
        }
        self.appending_to.take_if(|(base_offset, _)| *base_offset != segment.base_offset);
        let (_, path) = self.appending_to.get_or_insert_with(|| {
            (segment.base_offset, directory.path(FileName::Segment(segment.id())))
        });

        let Err(error) = directory.write(path, segment.size_bytes(), bytes) else { return Ok(()) };
        // The failed write may have stored whole batches, which recovery would accept as part of
        // the log.
        if directory.size_bytes(path).ok() != Some(segment.size_bytes()) {
            directory.resize(path, segment.size_bytes()).map_err(|error| directory.fail(error))?;
        }
        Err(error)
    }

    pub(crate) fn roll(&mut self) -> Result<(), LogError> {
        if self.state.segments.is_empty() {
            self.directory.create_dir()?;
        }
        self.directory.create(
            &self.directory.path(FileName::Segment(SegmentId::first(self.state.end_offset))),
        )?;
        self.state.start_segment();
        Ok(())
    }

    fn must_roll(&self, adding_bytes: u64, now: Timestamp) -> bool {
        let Some(segment) = self.state.segments.last() else { return true };
        let is_full = segment.size_bytes() + adding_bytes > self.config.segment_bytes;
        let is_old = |first| is_older_than(self.config.segment_age, first, now);
        segment.size_bytes() > 0 && (is_full || segment.first_append_at.is_some_and(is_old))
    }
}

fn check_order(
    header: &BatchHeader,
    end_offset: Offset,
    last_epoch: Option<LeaderEpoch>,
) -> Result<(), LogError> {
    let BatchHeader { base_offset, leader_epoch, .. } = *header;
    if base_offset < end_offset {
        return Err(bad_batches(format_args!(
            "a batch starts at offset {base_offset}, before the end at {end_offset}"
        )));
    }
    let min_epoch = last_epoch.unwrap_or(LeaderEpoch(0));
    if leader_epoch < min_epoch {
        return Err(bad_batches(format_args!(
            "the batch at offset {base_offset} has leader epoch {leader_epoch}, below {min_epoch}"
        )));
    }
    Ok(())
}

fn bad_batches(problem: impl ToString) -> LogError {
    LogError::BadBatches(problem.to_string())
}
