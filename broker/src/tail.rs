//! The newest batches of each led partition, so that followers and tailing consumers get the
//! producer's own bytes and need no read.

use std::collections::VecDeque;
use std::sync::Arc;

use bytes::Bytes;
use millrace_ids::Offset;
use parking_lot::Mutex;

/// What a batch costs besides its bytes: its entries here, and the rest of its request.
const OVERHEAD_BYTES: usize = 256;

/// The budget that all tails share. The oldest batch goes first, whichever partition it is of.
#[derive(Debug)]
pub(crate) struct TailCache(Mutex<Ledger>);

#[derive(Debug, Default)]
struct Ledger {
    oldest_first: VecDeque<(Option<Arc<Tail>>, usize)>,
    total_bytes: usize,
    capacity_bytes: usize,
}

#[derive(Debug, Default)]
pub(crate) struct Tail(Mutex<VecDeque<Batch>>);

#[derive(Debug)]
struct Batch {
    base: Offset,
    end: Offset,
    bytes: Bytes,
}

/// Whole batches in order, and the offset after the last.
#[derive(Debug)]
pub(crate) struct Batches {
    pub(crate) chunks: Vec<Bytes>,
    pub(crate) end: Offset,
}

impl Batches {
    pub(crate) fn size_bytes(&self) -> usize {
        self.chunks.iter().map(Bytes::len).sum()
    }
}

impl TailCache {
    pub(crate) fn new(capacity_bytes: usize) -> TailCache {
        TailCache(Mutex::new(Ledger { capacity_bytes, ..Ledger::default() }))
    }

    pub(crate) fn held_bytes(&self) -> usize {
        self.0.lock().total_bytes
    }

    pub(crate) fn push(&self, tail: &Arc<Tail>, base: Offset, end: Offset, bytes: Bytes) {
        let cost_bytes = bytes.len() + OVERHEAD_BYTES;
        tail.0.lock().push_back(Batch { base, end, bytes });
        self.charge(Some(tail.clone()), cost_bytes);
    }

    /// A batch keeps its whole request in memory, so the rest of that counts too.
    pub(crate) fn charge_rest_of_request(&self, rest_bytes: usize) {
        if rest_bytes > OVERHEAD_BYTES {
            self.charge(None, rest_bytes);
        }
    }

    fn charge(&self, tail: Option<Arc<Tail>>, cost_bytes: usize) {
        let mut ledger = self.0.lock();
        ledger.oldest_first.push_back((tail, cost_bytes));
        ledger.total_bytes += cost_bytes;
        while ledger.total_bytes > ledger.capacity_bytes
            && let Some((tail, cost_bytes)) = ledger.oldest_first.pop_front()
        {
            // After a `clear` this drops a batch early, which costs a read and nothing else.
            tail.map(|tail| tail.0.lock().pop_front());
            ledger.total_bytes -= cost_bytes;
        }
    }
}

impl Tail {
    /// The batches from the one that holds `from`, or `None` if that one is not here.
    pub(crate) fn read(
        &self,
        from: Offset,
        below: Offset,
        max_bytes: usize,
        at_least_one: bool,
    ) -> Option<Batches> {
        let batches = self.0.lock();
        let first = batches.partition_point(|batch| batch.end <= from);
        batches.get(first).filter(|batch| batch.base <= from)?;
        let mut read = Batches { chunks: Vec::new(), end: from };
        let mut size_bytes = 0;
        for batch in batches.range(first..).take_while(|batch| batch.end <= below) {
            size_bytes += batch.bytes.len();
            if size_bytes > max_bytes && !(at_least_one && read.chunks.is_empty()) {
                break;
            }
            read.chunks.push(batch.bytes.clone());
            read.end = batch.end;
        }
        Some(read)
    }

    pub(crate) fn clear(&self) {
        *self.0.lock() = VecDeque::new();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CAPACITY_BYTES: usize = 1 << 20;

    /// Batches of ten records each, from offset 0.
    fn fill(cache: &TailCache, count: i64, size_bytes: usize) -> Arc<Tail> {
        let tail = Arc::default();
        for n in 0..count {
            cache.push(&tail, Offset(n * 10), Offset(n * 10 + 10), vec![0; size_bytes].into());
        }
        tail
    }

    #[test]
    fn reads_are_whole_batches_within_both_limits() {
        let tail = fill(&TailCache::new(CAPACITY_BYTES), 4, 100);
        let read = |from, below, max_bytes, at_least_one| {
            let read = tail.read(Offset(from), Offset(below), max_bytes, at_least_one)?;
            Some((read.chunks.len(), read.end.0))
        };
        assert_eq!(read(15, 30, 1000, false), Some((2, 30)));
        assert_eq!(read(0, 40, 299, false), Some((2, 20)));
        assert_eq!(read(0, 40, 99, false), Some((0, 0)));
        assert_eq!(read(0, 40, 99, true), Some((1, 10)));
        assert_eq!(read(40, 50, 1000, true), None);
    }

    #[test]
    fn a_busy_partition_pushes_out_an_idle_one() {
        let cache = TailCache::new(CAPACITY_BYTES);
        let (idle, busy) = (fill(&cache, 1, 100), fill(&cache, 9, CAPACITY_BYTES / 8));
        let holds = |tail: &Tail, from| tail.read(Offset(from), Offset(90), 1, true).is_some();
        assert_eq!([holds(&idle, 0), holds(&busy, 10), holds(&busy, 20)], [false, false, true]);
    }
}
