//! A leader whose records come from another cluster, at that cluster's offsets.

use bytes::BytesMut;
use millrace_ids::{Moment, Offset, Timestamp};
use millrace_kafka_wire::batch::{
    MIRRORED_PRODUCER_BIT, MirroredBatches, TransactionMarker, empty_batch,
};

use crate::ReplicaError;
use crate::leader::Leader;
use crate::replica::Shared;

/// What the source has from where our log ended.
#[derive(Debug)]
pub struct MirrorFetch {
    pub fetch_offset: Offset,
    pub batches: MirroredBatches,
    pub source_start_offset: Offset,
    pub source_end_offset: Offset,
}

impl<W> Leader<W> {
    pub(crate) fn handle_copied(
        &mut self,
        shared: &mut Shared<W>,
        MirrorFetch {
            fetch_offset: after,
            batches,
            source_start_offset: source_start,
            source_end_offset: source_end,
        }: MirrorFetch,
        now: Moment,
        wall: Timestamp,
    ) -> Result<(), ReplicaError> {
        let is_behind = batches.base_offset().is_some_and(|base| base < after);
        if !shared.view.is_mirrored || after != self.log.end_offset() || is_behind {
            return Err(ReplicaError::MirrorFetchOutdated);
        }
        // A source that has deleted all its records has no batch to tell where it stands.
        let is_bare = source_start == source_end;
        let resumes = batches.base_offset().or(is_bare.then_some(source_start)).unwrap_or(after);
        let (mut bytes, mut end) = (BytesMut::new(), after);
        if after < resumes.min(source_start) {
            // Their markers may be among what was deleted, and the floor will hide their records.
            (bytes, end) = self.aborts(wall);
            if end > resumes.min(source_start) {
                return Err(ReplicaError::MarkersLost);
            }
        }
        // An epoch must start where the last one ends here, or a replica that has more of that one
        // would take the gap for its own records, and keep them.
        let begins_epoch = self.log.last_epoch().is_some_and(|last| last != self.epoch);
        if begins_epoch && end == after && end < resumes {
            bytes.unsplit(empty_batch(end, self.epoch));
            end = end.next();
        }
        if batches.base_offset().is_none() && end < resumes {
            bytes.unsplit(empty_batch(resumes + -1, self.epoch));
        }
        bytes.unsplit(batches.with_leader_epoch(self.epoch));
        if !bytes.is_empty() {
            shared.check_enough_in_sync()?;
            self.append_placed(shared, &bytes.freeze(), now, wall)?;
        }
        Ok(())
    }

    pub(crate) fn follow_start(&mut self, shared: &mut Shared<W>, start: Offset, now: Moment) {
        let below = start.min(shared.high_watermark);
        if shared.view.is_mirrored && below > self.log.log_start_offset() {
            self.log.advance_log_start_offset(below);
            self.advance(shared, now);
        }
    }

    /// Returns how many there were.
    pub(crate) fn abort_foreign(
        &mut self,
        shared: &mut Shared<W>,
        now: Moment,
        wall: Timestamp,
    ) -> Result<i64, ReplicaError> {
        if shared.view.is_mirrored {
            return Err(ReplicaError::Mirrored);
        }
        let (aborts, end) = self.aborts(wall);
        let count = end - self.log.end_offset();
        if count > 0 {
            self.append_placed(shared, &aborts.freeze(), now, wall)?;
        }
        Ok(count)
    }

    /// A marker for each open transaction of the source's, and where they would end.
    fn aborts(&self, wall: Timestamp) -> (BytesMut, Offset) {
        let (mut bytes, mut end) = (BytesMut::new(), self.log.end_offset());
        for open in self
            .log
            .producers_with_open_transaction()
            .filter(|it| it.id & MIRRORED_PRODUCER_BIT != 0)
        {
            let marker = TransactionMarker {
                producer_id: open.id,
                producer_epoch: open.epoch,
                is_commit: false,
                coordinator_epoch: open.coordinator_epoch.max(0),
            };
            bytes.extend_from_slice(&marker.to_batch(wall).assign_offsets(end, self.epoch));
            end = end.next();
        }
        (bytes, end)
    }
}
