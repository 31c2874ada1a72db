//! Stored batches that need much memory to decompress are read one at a time.
//!
//! A producer's batch can wait for a budget before it is checked. What a search or a compaction will
//! meet is not known until its thread has read it, so that thread waits here.

use std::sync::{Condvar, Mutex, PoisonError};
use std::thread::{self, ThreadId};

/// The thread whose turn it is, and how many guards it has.
static HOLDER: Mutex<Option<(ThreadId, usize)>> = Mutex::new(None);
static RELEASED: Condvar = Condvar::new();

/// Its holder only computes, and waits for nothing.
#[derive(Debug)]
pub(super) struct Turn(());

impl Turn {
    /// Blocks while another thread has the turn.
    pub(super) fn take() -> Turn {
        let this_thread = thread::current().id();
        let is_taken = |holder: &mut Option<_>| holder.is_some_and(|(id, _)| id != this_thread);
        let holder = HOLDER.lock().unwrap_or_else(PoisonError::into_inner);
        let mut holder =
            RELEASED.wait_while(holder, is_taken).unwrap_or_else(PoisonError::into_inner);
        holder.get_or_insert((this_thread, 0)).1 += 1;
        Turn(())
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        let mut holder = HOLDER.lock().unwrap_or_else(PoisonError::into_inner);
        *holder = holder.and_then(|(id, count)| (count > 1).then(|| (id, count - 1)));
        RELEASED.notify_one();
    }
}
