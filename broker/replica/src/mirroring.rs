//! The leader of a mirrored partition, which appends another cluster's records at their original
//! offsets.

use bytes::BytesMut;
use millrace_ids::{Moment, Offset, Timestamp};
use millrace_kafka_wire::batch::{MIRRORED_PRODUCER_BIT, MirroredBatches, empty_batch};

use crate::ReplicaError;
use crate::leader::Leader;
use crate::shared_state::SharedState;

/// The result of a mirror's fetch from the source cluster.
#[derive(Debug)]
pub struct MirrorFetch {
    /// This was the local log end offset when the fetch was sent.
    pub fetch_offset: Offset,
    /// The source returned these batches. There may be none.
    pub batches: MirroredBatches,
    /// This is the source's log start offset.
    pub source_start_offset: Offset,
    /// This is the offset at which the source's log ends.
    pub source_end_offset: Offset,
}

impl<W> Leader<W> {
    pub(crate) fn handle_mirror_fetch(
        &mut self,
        shared: &mut SharedState<W>,
        fetch: MirrorFetch,
        now: Moment,
        wall_time: Timestamp,
    ) -> Result<(), ReplicaError> {
        let MirrorFetch { fetch_offset, batches, source_start_offset, source_end_offset } = fetch;
        let overlaps_log =
            batches.base_offset().is_some_and(|base_offset| base_offset < fetch_offset);
        if !shared.view.is_mirrored || fetch_offset != self.log.end_offset() || overlaps_log {
            return Err(ReplicaError::MirrorFetchOutdated);
        }
        let resume_offset = match batches.base_offset() {
            Some(base_offset) => base_offset,
            // A source that has deleted all its records has no batch that shows its position.
            None if source_start_offset == source_end_offset => source_start_offset,
            None => fetch_offset,
        };
        let mut bytes = BytesMut::new();
        let mut end_offset = fetch_offset;
        let deleted_below = resume_offset.min(source_start_offset);
        if fetch_offset < deleted_below {
            // The source has deleted records that were never copied, and the markers of the open
            // transactions may be among them. Aborting those transactions is safe, because the log
            // start offset will hide their records.
            (bytes, end_offset) = self.abort_markers(wall_time);
            if end_offset > deleted_below {
                return Err(ReplicaError::MarkersLost);
            }
        }
        // A new epoch must start exactly where the previous epoch ends in this log. Otherwise a
        // replica with more records of the previous epoch would keep those that fall into the gap.
        let begins_epoch = self.log.last_epoch().is_some_and(|last| last != self.epoch);
        if begins_epoch && end_offset == fetch_offset && end_offset < resume_offset {
            bytes.unsplit(empty_batch(end_offset, self.epoch));
            end_offset = end_offset.next();
        }
        if batches.base_offset().is_none() && end_offset < resume_offset {
            bytes.unsplit(empty_batch(resume_offset + -1, self.epoch));
        }
        bytes.unsplit(batches.with_leader_epoch(self.epoch));
        if !bytes.is_empty() {
            shared.check_min_isr()?;
            self.append_with_offsets(shared, &bytes.freeze(), now, wall_time)?;
        }
        Ok(())
    }

    /// Advances the log start offset to the source's, but not beyond the high watermark.
    pub(crate) fn follow_source_start(
        &mut self,
        shared: &mut SharedState<W>,
        start: Offset,
        now: Moment,
    ) {
        let below = start.min(shared.high_watermark);
        if shared.view.is_mirrored && below > self.log.log_start_offset() {
            self.log.advance_log_start_offset(below);
            self.advance(shared, now);
        }
    }

    /// Aborts the transactions that the source left open, and returns their number.
    pub(crate) fn abort_mirrored_transactions(
        &mut self,
        shared: &mut SharedState<W>,
        now: Moment,
        wall_time: Timestamp,
    ) -> Result<i64, ReplicaError> {
        if shared.view.is_mirrored {
            return Err(ReplicaError::Mirrored);
        }
        let (abort_markers, end_offset) = self.abort_markers(wall_time);
        let count = end_offset - self.log.end_offset();
        if count > 0 {
            self.append_with_offsets(shared, &abort_markers.freeze(), now, wall_time)?;
        }
        Ok(count)
    }

    /// Returns an abort marker for each open transaction that came from the source, and the offset
    /// at which those markers would end.
    fn abort_markers(&self, wall_time: Timestamp) -> (BytesMut, Offset) {
        let mut bytes = BytesMut::new();
        let mut end_offset = self.log.end_offset();
        let producers = self.log.producers_with_open_transaction();
        for producer in producers.filter(|producer| producer.id & MIRRORED_PRODUCER_BIT != 0) {
            let marker = producer.abort_marker();
            bytes.extend_from_slice(
                &marker.to_batch(wall_time).assign_offsets(end_offset, self.epoch),
            );
            end_offset = end_offset.next();
        }
        (bytes, end_offset)
    }
}
