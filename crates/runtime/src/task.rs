//! Tasks and blocking jobs on any runtime, and groups of tasks that end together.

use std::future::pending;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;
use std::thread;

use futures::FutureExt;
use tokio::sync::{mpsc, oneshot};
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::Runtime;

impl dyn Runtime {
    /// Runs a task until it completes or the process ends.
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.spawn_boxed(Box::pin(task));
    }

    /// Runs `task` to completion, even if the caller stops waiting for its output.
    pub fn run_to_completion<T: Send + 'static, F: Future<Output = T> + Send + 'static>(
        &self,
        task: F,
    ) -> impl Future<Output = T> + use<T, F> {
        let (sender, outcome) = oneshot::channel();
        self.spawn(async move { _ = sender.send(AssertUnwindSafe(task).catch_unwind().await) });
        await_outcome(outcome)
    }

    /// Runs a job that waits for the disk. The job completes even if the caller stops waiting.
    pub async fn run_blocking<T: Send + 'static>(
        &self,
        job: impl FnOnce() -> T + Send + 'static,
    ) -> T {
        let (sender, outcome) = oneshot::channel();
        let job = move || _ = sender.send(panic::catch_unwind(AssertUnwindSafe(job)));
        self.spawn_blocking(Box::new(job));
        await_outcome(outcome).await
    }
}

async fn await_outcome<T>(outcome: oneshot::Receiver<thread::Result<T>>) -> T {
    match outcome.await {
        Ok(outcome) => propagate_panic(outcome),
        // The runtime is shutting down, and is about to drop the caller too.
        Err(_) => pending().await,
    }
}

/// A panic is a broken invariant, so it must not end only the task in which it happened.
fn propagate_panic<T>(outcome: thread::Result<T>) -> T {
    outcome.unwrap_or_else(|payload| panic::resume_unwind(payload))
}

/// Spawns tasks that all end when the scope, or a scope above it, is cancelled. Clones are one scope.
#[derive(Clone, Debug)]
pub struct TaskScope {
    runtime: Arc<dyn Runtime>,
    cancellation: CancellationToken,
}

impl TaskScope {
    pub fn new(runtime: Arc<dyn Runtime>) -> TaskScope {
        TaskScope { runtime, cancellation: CancellationToken::new() }
    }

    /// Returns a scope that ends with this one, and can also be cancelled alone.
    pub fn child(&self) -> TaskScope {
        TaskScope { runtime: self.runtime.clone(), cancellation: self.cancellation.child_token() }
    }

    pub fn runtime(&self) -> &Arc<dyn Runtime> {
        &self.runtime
    }

    pub fn cancellation(&self) -> &CancellationToken {
        &self.cancellation
    }

    /// Runs `task` until it completes or the scope is cancelled.
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        // Each task gets a child token, so that tasks do not contend for one lock at every poll.
        let cancellation = self.cancellation.child_token();
        self.runtime.spawn(async { _ = cancellation.run_until_cancelled_owned(task).await });
    }

    pub fn cancel(&self) {
        self.cancellation.cancel();
    }

    /// Returns a guard that cancels the scope when it is dropped.
    pub fn cancel_on_drop(&self) -> DropGuard {
        self.cancellation.clone().drop_guard()
    }
}

/// Tasks whose outputs are collected as they complete. Dropping the set cancels the tasks.
#[derive(Debug)]
pub struct TaskSet<T> {
    scope: TaskScope,
    sender: mpsc::UnboundedSender<thread::Result<T>>,
    /// Holds at most one output for each task that was spawned.
    outputs: mpsc::UnboundedReceiver<thread::Result<T>>,
    len: usize,
}

impl<T: Send + 'static> TaskSet<T> {
    pub fn new(runtime: Arc<dyn Runtime>) -> TaskSet<T> {
        let (sender, outputs) = mpsc::unbounded_channel();
        TaskSet { scope: TaskScope::new(runtime), sender, outputs, len: 0 }
    }

    pub fn spawn(&mut self, task: impl Future<Output = T> + Send + 'static) {
        let sender = self.sender.clone();
        self.len += 1;
        self.scope
            .spawn(async move { _ = sender.send(AssertUnwindSafe(task).catch_unwind().await) });
    }

    /// Returns the number of tasks whose output has not been collected.
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Returns the next output, or `None` if the set is empty. Dropping the future loses nothing.
    pub async fn join_next(&mut self) -> Option<T> {
        if self.is_empty() {
            return None;
        }
        let outcome = self.outputs.recv().await?;
        self.len -= 1;
        Some(propagate_panic(outcome))
    }
}

impl<T> Drop for TaskSet<T> {
    fn drop(&mut self) {
        self.scope.cancel();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::TokioRuntime;

    #[tokio::test]
    async fn a_task_set_gives_each_output_once_and_cancels_its_tasks_when_dropped() {
        let mut tasks = TaskSet::new(TokioRuntime::current());
        tasks.spawn(async { 7 });
        assert_eq!([tasks.join_next().await, tasks.join_next().await], [Some(7), None]);

        let (held_by_task, dropped) = oneshot::channel::<()>();
        tasks.spawn(async { (pending().await, held_by_task).0 });
        drop(tasks);
        assert!(dropped.await.is_err());
    }

    #[tokio::test]
    async fn a_task_runs_to_completion_after_its_caller_has_gone() {
        let (sender, sent) = oneshot::channel();
        drop(TokioRuntime::current().run_to_completion(async { sender.send(7) }));
        assert_eq!(sent.await, Ok(7));
    }

    #[tokio::test]
    #[should_panic(expected = "a broken invariant")]
    async fn a_panic_in_a_blocking_job_reaches_the_caller() {
        TokioRuntime::current().run_blocking(|| panic!("a broken invariant")).await
    }
}
