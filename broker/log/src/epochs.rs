//! Where each leader epoch starts (KIP-101).

use std::sync::Arc;

use bytes::{Buf, BufMut};
use millrace_ids::{LeaderEpoch, Offset};

use crate::encoding::{DecodeError, Section, Sections};

/// Each epoch with the offset of its first record, both rising. Cheap to clone, for jobs.
#[derive(Clone, Debug, Default)]
pub(crate) struct Epochs(Arc<Vec<(LeaderEpoch, Offset)>>);

impl Epochs {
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

    pub(crate) fn end_of(&self, wanted: LeaderEpoch, end: Offset) -> (Option<LeaderEpoch>, Offset) {
        let (upto, later) = self.0.split_at(self.0.partition_point(|&(epoch, _)| epoch <= wanted));
        (upto.last().map(|&(epoch, _)| epoch), later.first().map_or(end, |&(_, start)| start))
    }

    pub(crate) fn record(&mut self, epoch: LeaderEpoch, base: Offset) {
        if self.last() != Some(epoch) {
            Arc::make_mut(&mut self.0).push((epoch, base));
        }
    }

    pub(crate) fn truncate(&mut self, end: Offset) {
        Arc::make_mut(&mut self.0).retain(|&(_, start)| start < end);
    }

    /// Keeps the epoch of the last record removed: it is the log's last again if the rest go too.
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

    pub(crate) fn decode(sections: &Sections<'_>) -> Result<Epochs, DecodeError> {
        let epochs = sections.items(Section::Epochs, |bytes| {
            Ok((LeaderEpoch(bytes.try_get_i32()?), Offset(bytes.try_get_i64()?)))
        })?;
        Ok(Epochs(Arc::new(epochs)))
    }
}
