//! The memory that all of a broker's coordinators of one kind take together.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use millrace_groups::MemoryHeadroom;

#[derive(Debug)]
pub(crate) struct StateBudget {
    topic: &'static str,
    limit_bytes: usize,
    used_bytes: AtomicUsize,
    /// The broker has logged that the budget is nearly used up, and the usage has not fallen far since.
    has_warned: AtomicBool,
}

/// One loaded coordinator's part of the budget, which is given back when it is dropped.
#[derive(Debug)]
pub(super) struct Charge {
    budget: Arc<StateBudget>,
    size_bytes: usize,
}

impl StateBudget {
    pub(crate) fn new(topic: &'static str, limit_bytes: usize) -> Arc<StateBudget> {
        let (used_bytes, has_warned) = Default::default();
        Arc::new(StateBudget { topic, limit_bytes, used_bytes, has_warned })
    }

    pub(super) fn used_bytes(&self) -> usize {
        self.used_bytes.load(Relaxed)
    }

    pub(super) fn headroom(&self) -> MemoryHeadroom {
        let used_bytes = self.used_bytes();
        MemoryHeadroom {
            admits_new: used_bytes < self.admission_bytes(),
            free_bytes: self.limit_bytes.saturating_sub(used_bytes),
        }
    }

    /// The last third is for existing state to grow, and for the state that one of three brokers leaves
    /// to the other two when it fails.
    fn admission_bytes(&self) -> usize {
        self.limit_bytes / 3 * 2
    }
}

impl Charge {
    pub(super) fn new(budget: Arc<StateBudget>) -> Charge {
        Charge { budget, size_bytes: 0 }
    }

    /// The size may exceed the limit, because a coordinator that is loaded keeps all that it has stored.
    pub(super) fn set(&mut self, size_bytes: usize) {
        let budget = &self.budget;
        let before = std::mem::replace(&mut self.size_bytes, size_bytes);
        if size_bytes < before {
            budget.used_bytes.fetch_sub(before - size_bytes, Relaxed);
            if budget.used_bytes() < budget.limit_bytes / 2 {
                budget.has_warned.store(false, Relaxed);
            }
        } else if size_bytes > before {
            budget.used_bytes.fetch_add(size_bytes - before, Relaxed);
            let used_bytes = budget.used_bytes();
            if used_bytes >= budget.admission_bytes() && !budget.has_warned.swap(true, Relaxed) {
                tracing::warn!(
                    topic = budget.topic,
                    used_bytes,
                    limit_bytes = budget.limit_bytes,
                    "rejecting new groups or transactional ids, because the existing ones take two \
                     thirds of their memory budget: remove some, or raise the broker's memory limit"
                );
            }
        }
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
    fn coordinators_share_one_budget_and_give_their_part_back() {
        let budget = StateBudget::new("t", 300);
        let [mut first, mut second] = [(); 2].map(|()| Charge::new(budget.clone()));
        first.set(199);
        assert_eq!(budget.headroom(), MemoryHeadroom { admits_new: true, free_bytes: 101 });
        second.set(1);
        assert_eq!(budget.headroom(), MemoryHeadroom { admits_new: false, free_bytes: 100 });
        second.set(500);
        assert_eq!((budget.headroom().free_bytes, budget.used_bytes()), (0, 699));
        drop(second);
        assert_eq!(budget.used_bytes(), 199);
    }
}
