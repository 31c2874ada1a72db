//! The [`Runtime`] trait, through which brokers and coordinators reach time, tasks and randomness.
//!
//! Production uses [`TokioRuntime`]. The simulator implements the trait with its own executor, and so
//! runs the same code. For a seed to replay a run, that code uses only `biased` selects and ordered
//! maps. The types in `tokio::sync` need no runtime, so both environments use them.

mod random;
mod task;
mod time;
mod tokio_runtime;

use std::fmt::Debug;
use std::io;
use std::sync::Arc;

use futures::future::BoxFuture;
use millrace_ids::{Moment, Timestamp};
pub use random::{random_u64, random_uuid};
pub use task::{TaskScope, TaskSet};
pub use time::TimedOut;
pub use tokio_runtime::TokioRuntime;

/// Makes the first task of a dedicated thread, given the runtime of that thread.
pub type ThreadMain = Box<dyn FnOnce(Arc<dyn Runtime>) -> BoxFuture<'static, ()> + Send>;

/// The clocks, the scheduler and the random source of one process.
///
/// `dyn Runtime` has further methods that are built on these, such as `sleep`, `timeout` and
/// `run_blocking`.
pub trait Runtime: Debug + Send + Sync + 'static {
    /// Returns the monotonic time since the process started.
    fn now(&self) -> Moment;

    /// Returns the monotonic time since the machine booted, including time that it spent suspended.
    fn uptime(&self) -> Moment;

    /// Returns this machine's time of day, which can jump either way. No data may expire by it.
    fn local_time(&self) -> Timestamp;

    /// Identifies this boot of this machine, whose processes all share one clock. It is 0 if unknown.
    fn machine_id(&self) -> u64;

    fn random_u64(&self) -> u64;

    /// Returns a future that completes once [`Runtime::now`] has reached `deadline`.
    fn sleep_until(&self, deadline: Moment) -> BoxFuture<'static, ()>;

    /// Runs a task until it completes or the process ends. Any thread may call this.
    fn spawn_boxed(&self, task: BoxFuture<'static, ()>);

    /// Runs a job that waits for the disk, on a thread where it delays no task.
    fn spawn_blocking(&self, job: Box<dyn FnOnce() + Send>);

    /// Runs a task on a thread of its own, so that no load on the other threads can delay it.
    ///
    /// The thread's runtime has the same clocks as this one. When the task completes, the thread
    /// ends and drops the other tasks that were spawned on its runtime.
    fn spawn_thread(&self, name: &str, main: ThreadMain) -> io::Result<()>;
}
