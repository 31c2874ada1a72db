//! Lets only one thread at a time decompress a stored batch that needs much memory.
//!
//! A producer's batch waits for a memory budget before it is checked. A timestamp search or a
//! compaction does not know what a batch needs until its thread has read the batch, so that thread
//! blocks here instead.

use std::sync::{Condvar, Mutex, PoisonError};
use std::thread::{self, ThreadId};

/// The thread that holds the permit, and how many guards it has. The permit is reentrant.
static HOLDER: Mutex<Option<(ThreadId, usize)>> = Mutex::new(None);
static RELEASED: Condvar = Condvar::new();

/// A guard of the process's one permit. Its holder must only compute, and never wait for anything.
#[derive(Debug)]
pub(super) struct LargeBatchPermit(());

impl LargeBatchPermit {
    /// Blocks while another thread holds the permit.
    pub(super) fn acquire() -> LargeBatchPermit {
        let this_thread = thread::current().id();
        let is_taken = |holder: &mut Option<_>| holder.is_some_and(|(id, _)| id != this_thread);
        let holder = HOLDER.lock().unwrap_or_else(PoisonError::into_inner);
        let mut holder =
            RELEASED.wait_while(holder, is_taken).unwrap_or_else(PoisonError::into_inner);
        let (_, guard_count) = holder.get_or_insert((this_thread, 0));
        *guard_count += 1;
        LargeBatchPermit(())
    }
}

impl Drop for LargeBatchPermit {
    fn drop(&mut self) {
        let mut holder = HOLDER.lock().unwrap_or_else(PoisonError::into_inner);
        *holder = match *holder {
            Some((thread, guard_count)) if guard_count > 1 => Some((thread, guard_count - 1)),
            _ => None,
        };
        RELEASED.notify_one();
    }
}
