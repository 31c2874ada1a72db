//! A machine's clocks, and the [`Runtime`] of a process on it.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};
use std::time::Duration;

use futures::future::BoxFuture;
use millrace_ids::{Moment, Timestamp};
use millrace_runtime::{Runtime, ThreadMain};

use super::executor::{self, Thread, now, sleep, sleep_until};
use crate::random;

const FIRST_TIME_OF_DAY_MS: i64 = 1_800_000_000_000;
const MAX_SKEW_MS: usize = 400;

/// Returns the true time of day.
pub(crate) fn time_of_day() -> Timestamp {
    Timestamp(FIRST_TIME_OF_DAY_MS + now().0.as_millis() as i64)
}

/// Returns the earliest moment at which a machine's clock can have shown `time`.
pub(crate) fn earliest_moment(time: Timestamp) -> Moment {
    let elapsed_ms = time.0 - FIRST_TIME_OF_DAY_MS - MAX_SKEW_MS as i64;
    Moment(Duration::from_millis(elapsed_ms.max(0) as u64))
}

/// The clocks of one boot of one machine.
#[derive(Clone, Debug)]
pub(crate) struct MachineClock {
    boot_id: u64,
    booted_at: Moment,
    skew_ms: i64,
    /// How far a fault has moved the time of day. It outlasts a reboot.
    jump_ms: Arc<AtomicI64>,
}

impl MachineClock {
    pub(crate) fn new() -> MachineClock {
        let skew_ms = random::below(MAX_SKEW_MS) as i64;
        MachineClock { boot_id: random::any(), booted_at: now(), skew_ms, jump_ms: Arc::default() }
    }

    pub(crate) fn reboot(&mut self) {
        (self.boot_id, self.booted_at) = (random::any(), now());
    }

    pub(crate) fn set_jump(&self, jump_ms: i64) {
        self.jump_ms.store(jump_ms, Relaxed);
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Process {
    /// Pausing or ending this thread affects the whole process.
    pub(crate) root: Thread,
    /// The thread on which this runtime spawns tasks.
    pub(crate) thread: Thread,
    blocking_pool: Thread,
    pub(crate) started_at: Moment,
    clock: MachineClock,
}

impl Process {
    pub(crate) fn start(parent: Thread, name: &str, clock: MachineClock) -> Process {
        let root = parent.named_child(name);
        Process {
            root,
            thread: root.child(),
            blocking_pool: root.child(),
            started_at: now(),
            clock,
        }
    }

    /// Stalls every thread that uses the disk. Dedicated threads, such as that of health checks, keep running.
    pub(crate) fn stall_on_disk_until(&self, until: Moment) {
        self.thread.pause_until(until);
        self.blocking_pool.pause_until(until);
    }

    pub(crate) fn runtime(&self) -> Arc<dyn Runtime> {
        Arc::new(self.clone())
    }
}

impl Runtime for Process {
    fn now(&self) -> Moment {
        Moment(now().since(self.started_at))
    }

    fn uptime(&self) -> Moment {
        Moment(now().since(self.clock.booted_at))
    }

    fn local_time(&self) -> Timestamp {
        Timestamp(time_of_day().0 + self.clock.skew_ms + self.clock.jump_ms.load(Relaxed))
    }

    fn machine_id(&self) -> u64 {
        self.clock.boot_id
    }

    fn random_u64(&self) -> u64 {
        random::any()
    }

    fn sleep_until(&self, deadline: Moment) -> BoxFuture<'static, ()> {
        // Like tokio's timers, these fire at the next whole millisecond.
        let deadline_ms = u64::try_from(deadline.0.as_nanos().div_ceil(1_000_000));
        let deadline = Duration::from_millis(deadline_ms.unwrap_or(u64::MAX));
        Box::pin(sleep_until(self.started_at + deadline))
    }

    fn spawn_boxed(&self, task: BoxFuture<'static, ()>) {
        self.thread.spawn_boxed(task);
    }

    fn spawn_blocking(&self, job: Box<dyn FnOnce() + Send>) {
        let max_wait_micros = if random::percent(5) { 20_000 } else { 300 };
        self.blocking_pool.spawn(async move {
            sleep(random::micros(1..max_wait_micros)).await;
            executor::run_job(job);
        });
    }

    fn spawn_thread(&self, _name: &str, main: ThreadMain) -> io::Result<()> {
        let thread = self.root.child();
        let runtime = Arc::new(Process { thread, ..self.clone() });
        thread.spawn(async move {
            main(runtime).await;
            thread.end();
        });
        Ok(())
    }
}
