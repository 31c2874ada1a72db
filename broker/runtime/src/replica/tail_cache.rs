//! The newest batches of each partition that this broker leads. Followers and consumers at the end of
//! the log get the producer's own bytes from here, and need no read.

use std::collections::VecDeque;
use std::sync::Arc;

use bytes::Bytes;
use millrace_ids::Offset;
use parking_lot::Mutex;

/// What a batch costs besides its bytes: its entries here, and the rest of a typical request.
const OVERHEAD_BYTES: usize = 256;

/// The memory limit that the cached batches of all partitions share. The oldest batch is evicted first.
#[derive(Debug)]
pub struct TailCache(Mutex<Usage>);

#[derive(Debug, Default)]
struct Usage {
    /// Each batch's cost in bytes, with the tail that holds it. `None` is for the rest of a request.
    oldest_first: VecDeque<(Option<Arc<Tail>>, usize)>,
    total_bytes: usize,
    capacity_bytes: usize,
}

/// The cached batches of one partition, in the order of their offsets.
#[derive(Debug, Default)]
pub(super) struct Tail(Mutex<VecDeque<Batch>>);

#[derive(Debug)]
struct Batch {
    base_offset: Offset,
    end_offset: Offset,
    bytes: Bytes,
}

/// Whole batches in order, and the offset after the last of them.
#[derive(Debug)]
pub struct Batches {
    pub chunks: Vec<Bytes>,
    pub end_offset: Offset,
}

impl Batches {
    pub fn size_bytes(&self) -> usize {
        self.chunks.iter().map(Bytes::len).sum()
    }
}

impl TailCache {
    pub(crate) fn new(capacity_bytes: usize) -> TailCache {
        TailCache(Mutex::new(Usage { capacity_bytes, ..Usage::default() }))
    }

    pub fn held_bytes(&self) -> usize {
        self.0.lock().total_bytes
    }

    pub(super) fn push(
        &self,
        tail: &Arc<Tail>,
        base_offset: Offset,
        end_offset: Offset,
        bytes: Bytes,
    ) {
        let cost_bytes = bytes.len() + OVERHEAD_BYTES;
        tail.0.lock().push_back(Batch { base_offset, end_offset, bytes });
        self.charge(Some(tail.clone()), cost_bytes);
    }

    /// A cached batch keeps its whole request in memory, so the rest of the request counts too.
    pub fn charge_rest_of_request(&self, rest_bytes: usize) {
        if rest_bytes > OVERHEAD_BYTES {
            self.charge(None, rest_bytes);
        }
    }

    fn charge(&self, tail: Option<Arc<Tail>>, cost_bytes: usize) {
        let mut usage = self.0.lock();
        usage.oldest_first.push_back((tail, cost_bytes));
        usage.total_bytes += cost_bytes;
        while usage.total_bytes > usage.capacity_bytes
            && let Some((tail, cost_bytes)) = usage.oldest_first.pop_front()
        {
            // After a `clear` this evicts a newer batch early, which only costs a read.
            if let Some(tail) = tail {
                tail.0.lock().pop_front();
            }
            usage.total_bytes -= cost_bytes;
        }
    }
}

impl Tail {
    /// Returns the batches from the one that holds `from`, or `None` if that batch is not cached.
    pub(super) fn read(
        &self,
        from: Offset,
        below: Offset,
        max_bytes: usize,
        at_least_one: bool,
    ) -> Option<Batches> {
        let batches = self.0.lock();
        let first = batches.partition_point(|batch| batch.end_offset <= from);
        batches.get(first).filter(|batch| batch.base_offset <= from)?;
        let mut read = Batches { chunks: Vec::new(), end_offset: from };
        let mut size_bytes = 0;
        for batch in batches.range(first..).take_while(|batch| batch.end_offset <= below) {
            size_bytes += batch.bytes.len();
            if size_bytes > max_bytes && !(at_least_one && read.chunks.is_empty()) {
                break;
            }
            read.chunks.push(batch.bytes.clone());
            read.end_offset = batch.end_offset;
        }
        Some(read)
    }

    pub(super) fn clear(&self) {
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
            Some((read.chunks.len(), read.end_offset.0))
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
