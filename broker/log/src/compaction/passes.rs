//! How far a log has been compacted, and since when.

use std::time::Duration;

use bytes::{Buf, BufMut, TryGetError};
use millrace_ids::{Offset, Timestamp};

use super::debt::Debt;
use crate::encoding::{get_time, put_time};
use crate::log::is_older_than;

const MAX_REMEMBERED: usize = 32;

#[derive(Clone, Debug, Default)]
pub(crate) struct Passes {
    /// Where each pass ended, and when. Both rise.
    ends: Vec<(Offset, Timestamp)>,
    /// The lowest tombstone that the last pass kept.
    pub(super) first_tombstone: Option<Offset>,
    pub(super) debt: Option<Debt>,
    /// How many segments have been written anew; the version of the last.
    pub(crate) rewrites: u32,
}

impl Passes {
    /// Below this, no key has two records.
    pub(crate) fn compacted(&self) -> Offset {
        self.ends.last().map_or(Offset(0), |&(end, _)| end)
    }

    /// The tombstones below this were first passed more than `life` ago.
    pub(super) fn expired_below(&self, life: Duration, now: Timestamp) -> Offset {
        let expired = self.ends.iter().take_while(|(_, at)| is_older_than(life, *at, now));
        expired.last().map_or(Offset(0), |&(end, _)| end)
    }

    pub(super) fn record(&mut self, end: Offset, now: Timestamp) {
        if end <= self.compacted() {
            return;
        }
        self.ends.push((end, now));
        if self.ends.len() > MAX_REMEMBERED {
            // Forgetting a pass dates its tombstones to the next, so choose the least delay. The
            // first stays, or it might never grow old.
            let gap = |at: &usize| self.ends[at + 1].1.0.saturating_sub(self.ends[at - 1].1.0);
            let least = (1..MAX_REMEMBERED).min_by_key(gap).expect("the range is not empty");
            self.ends.remove(least);
        }
    }

    /// No pass can have ended later than `now`.
    pub(crate) fn limit_times(&mut self, now: Timestamp) {
        self.ends.iter_mut().for_each(|(_, at)| *at = now.min(*at));
        self.debt.iter_mut().for_each(|debt| debt.since = now.min(debt.since));
    }

    /// What still holds of a log that is cut at `end`.
    pub(crate) fn below(&self, end: Offset) -> Passes {
        let ends = self.ends.iter().copied().filter(|&(passed, _)| passed <= end).collect();
        Passes { ends, ..*self }
    }

    pub(crate) fn encode(&self, out: &mut Vec<u8>) {
        out.put_u32(self.rewrites);
        out.put_i64(self.first_tombstone.map_or(-1, |offset| offset.0));
        for &(end, at) in &self.ends {
            out.put_i64(end.0);
            put_time(out, Some(at));
        }
    }

    pub(crate) fn decode(mut bytes: &[u8]) -> Result<Passes, TryGetError> {
        let rewrites = bytes.try_get_u32()?;
        let first_tombstone = Some(Offset(bytes.try_get_i64()?)).filter(|offset| offset.0 >= 0);
        let mut ends = Vec::new();
        while !bytes.is_empty() {
            ends.push((Offset(bytes.try_get_i64()?), get_time(&mut bytes)?.unwrap_or_default()));
        }
        Ok(Passes { ends, first_tombstone, debt: None, rewrites })
    }
}
