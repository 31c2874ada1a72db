//! The memory that all of a broker's shards of one kind take together.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use millrace_groups::MemoryHeadroom;

#[derive(Debug, Default)]
pub(crate) struct Usage {
    used_bytes: AtomicUsize,
    /// The log has said that the budget is nearly used up, and the usage has not fallen far since.
    has_warned: AtomicBool,
}

/// One loaded shard's part of the usage, which is given back when the shard is dropped.
#[derive(Debug)]
pub(super) struct Charge {
    usage: Arc<Usage>,
    topic: &'static str,
    limit_bytes: usize,
    size_bytes: usize,
}

impl Usage {
    pub(super) fn used_bytes(&self) -> usize {
        self.used_bytes.load(Relaxed)
    }
}

impl Charge {
    pub(super) fn new(usage: Arc<Usage>, topic: &'static str, limit_bytes: usize) -> Charge {
        Charge { usage, topic, limit_bytes, size_bytes: 0 }
    }

    pub(super) fn headroom(&self) -> MemoryHeadroom {
        let used_bytes = self.usage.used_bytes();
        MemoryHeadroom {
            admits_new: used_bytes < self.admission_bytes(),
            free_bytes: self.limit_bytes.saturating_sub(used_bytes),
        }
    }

    /// It may exceed the limit: a shard that is loaded keeps all that it has stored.
    pub(super) fn set(&mut self, size_bytes: usize) {
        let (usage, before) = (&self.usage, std::mem::replace(&mut self.size_bytes, size_bytes));
        if size_bytes < before {
            usage.used_bytes.fetch_sub(before - size_bytes, Relaxed);
            if usage.used_bytes() < self.limit_bytes / 2 {
                usage.has_warned.store(false, Relaxed);
            }
        } else if size_bytes > before {
            usage.used_bytes.fetch_add(size_bytes - before, Relaxed);
            let used_bytes = usage.used_bytes();
            if used_bytes >= self.admission_bytes() && !usage.has_warned.swap(true, Relaxed) {
                tracing::warn!(
                    topic = self.topic,
                    used_bytes,
                    limit_bytes = self.limit_bytes,
                    "rejecting new groups or transactional ids, because the existing ones take two \
                     thirds of their memory budget: remove some, or raise the broker's memory limit"
                );
            }
        }
    }

    /// The last third is for existing state to grow, and for what one of three brokers leaves
    /// to the other two when it fails.
    fn admission_bytes(&self) -> usize {
        self.limit_bytes / 3 * 2
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.set(0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shards_share_one_budget_and_give_their_part_back() {
        let usage = Arc::<Usage>::default();
        let [mut first, mut second] = [(); 2].map(|()| Charge::new(usage.clone(), "t", 300));
        first.set(199);
        assert_eq!(second.headroom(), MemoryHeadroom { admits_new: true, free_bytes: 101 });
        second.set(1);
        assert_eq!(first.headroom(), MemoryHeadroom { admits_new: false, free_bytes: 100 });
        second.set(500);
        assert_eq!((first.headroom().free_bytes, usage.used_bytes()), (0, 699));
        drop(second);
        assert_eq!(usage.used_bytes(), 199);
    }
}
