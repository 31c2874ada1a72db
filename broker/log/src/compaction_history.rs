//! How far a log has been compacted, and when.

use std::time::Duration;

use bytes::{Buf, BufMut, TryGetError};
use millrace_ids::{Offset, Timestamp};

use crate::age::is_older_than;
use crate::compaction_debt::Debt;
use crate::encoding::{get_time, put_time};

/// At most this many passes are remembered.
const MAX_REMEMBERED: usize = 32;

#[derive(Clone, Debug, Default)]
pub(crate) struct CompactionHistory {
    /// This lists the offset and the time at which each remembered pass ended, oldest first.
    ends: Vec<(Offset, Timestamp)>,
    /// This is the lowest tombstone that the last pass kept.
    pub(crate) first_tombstone: Option<Offset>,
    /// The next pass waits until this debt is paid.
    pub(crate) debt: Option<Debt>,
    /// This is the highest version that a rewritten segment has been given.
    ///
    /// Invariant: it never decreases, so no file name is used twice.
    pub(crate) highest_version: u32,
}

impl CompactionHistory {
    /// Returns the offset below which no key has two records.
    pub(crate) fn compacted(&self) -> Offset {
        self.ends.last().map_or(Offset(0), |&(end, _)| end)
    }

    /// Returns the offset below which a pass first covered every tombstone more than
    /// `delete_retention` ago.
    pub(crate) fn expired_below(&self, delete_retention: Duration, now: Timestamp) -> Offset {
        let expired =
            self.ends.iter().take_while(|(_, time)| is_older_than(delete_retention, *time, now));
        expired.last().map_or(Offset(0), |&(end, _)| end)
    }

    pub(crate) fn record(&mut self, end: Offset, now: Timestamp) {
        if end <= self.compacted() {
            return;
        }
        self.ends.push((end, now));
        if self.ends.len() > MAX_REMEMBERED {
            // The tombstones of a forgotten pass take the time of the next pass, so forget the pass
            // that adds the least delay. The first pass always stays, or its tombstones might never
            // expire.
            let gap =
                |index: &usize| self.ends[index + 1].1.0.saturating_sub(self.ends[index - 1].1.0);
            let closest = (1..MAX_REMEMBERED).min_by_key(gap).expect("the range is not empty");
            self.ends.remove(closest);
        }
    }

    /// Lowers every time that is later than `now`, because no pass can have ended in the future.
    pub(crate) fn limit_times(&mut self, now: Timestamp) {
        self.ends.iter_mut().for_each(|(_, time)| *time = now.min(*time));
        self.debt.iter_mut().for_each(|debt| debt.since = now.min(debt.since));
    }

    /// Returns the history that remains valid if the log is truncated to `end`.
    pub(crate) fn below(&self, end: Offset) -> CompactionHistory {
        let ends = self.ends.iter().copied().filter(|&(passed, _)| passed <= end).collect();
        CompactionHistory { ends, ..*self }
    }

    pub(crate) fn encode(&self, out: &mut Vec<u8>) {
        out.put_u32(self.highest_version);
        out.put_i64(self.first_tombstone.map_or(-1, |offset| offset.0));
        for &(end, time) in &self.ends {
            out.put_i64(end.0);
            put_time(out, Some(time));
        }
    }

    pub(crate) fn decode(mut bytes: &[u8]) -> Result<CompactionHistory, TryGetError> {
        let highest_version = bytes.try_get_u32()?;
        let first_tombstone = Some(Offset(bytes.try_get_i64()?)).filter(|offset| offset.0 >= 0);
        let mut ends = Vec::new();
        while !bytes.is_empty() {
            ends.push((Offset(bytes.try_get_i64()?), get_time(&mut bytes)?.unwrap_or_default()));
        }
        Ok(CompactionHistory { ends, first_tombstone, debt: None, highest_version })
    }
}
