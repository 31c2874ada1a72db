//! The leader epoch cache, which records where each leader epoch starts (KIP-101).

use std::sync::Arc;

use bytes::{Buf, BufMut};
use millrace_ids::{LeaderEpoch, Offset};

use crate::encoding::{DecodeError, Section, Sections};

/// Each leader epoch with the offset of its first record. Both increase from entry to entry. Clones
/// share the entries, so jobs can take one cheaply.
#[derive(Clone, Debug, Default)]
pub(crate) struct LeaderEpochs(Arc<Vec<(LeaderEpoch, Offset)>>);

impl LeaderEpochs {
    pub(crate) fn last(&self) -> Option<LeaderEpoch> {
        self.0.last().map(|&(epoch, _)| epoch)
    }

    pub(crate) fn at(&self, offset: Offset) -> Option<LeaderEpoch> {
        let after = self.0.partition_point(|&(_, start)| start <= offset);
        self.0[..after].last().map(|&(epoch, _)| epoch)
    }

    pub(crate) fn starts_at(&self, offset: Offset) -> bool {
        self.0.binary_search_by_key(&offset, |&(_, start)| start).is_ok()
    }

    /// Returns the largest epoch that is not above `wanted`, and the start of the next epoch, or
    /// else `end`.
    pub(crate) fn end_of(&self, wanted: LeaderEpoch, end: Offset) -> (Option<LeaderEpoch>, Offset) {
        let split = self.0.partition_point(|&(epoch, _)| epoch <= wanted);
        let (earlier, later) = self.0.split_at(split);
        let epoch = earlier.last().map(|&(epoch, _)| epoch);
        let end_offset = later.first().map_or(end, |&(_, start)| start);
        (epoch, end_offset)
    }

    pub(crate) fn record(&mut self, epoch: LeaderEpoch, base_offset: Offset) {
        if self.last() != Some(epoch) {
            Arc::make_mut(&mut self.0).push((epoch, base_offset));
        }
    }

    pub(crate) fn truncate(&mut self, end: Offset) {
        Arc::make_mut(&mut self.0).retain(|&(_, start)| start < end);
    }

    /// Removes the epochs that end before `log_start`. The epoch of the last deleted record stays,
    /// because it becomes the log's last epoch again if the remaining records are truncated.
    pub(crate) fn forget_below(&mut self, log_start: Offset) {
        let begun = self.0.partition_point(|&(_, start)| start < log_start);
        Arc::make_mut(&mut self.0).drain(..begun.saturating_sub(1));
    }

    pub(crate) fn encode(&self, out: &mut Vec<u8>) {
        for (epoch, start) in self.0.iter() {
            out.put_i32(epoch.0);
            out.put_i64(start.0);
        }
    }

    pub(crate) fn decode(sections: &Sections<'_>) -> Result<LeaderEpochs, DecodeError> {
        let epochs = sections.items(Section::LeaderEpochs, |bytes| {
            Ok((LeaderEpoch(bytes.try_get_i32()?), Offset(bytes.try_get_i64()?)))
        })?;
        Ok(LeaderEpochs(Arc::new(epochs)))
    }
}
