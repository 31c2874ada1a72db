//! Lets the workers of all partitions that this broker leads take turns.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use millrace_runtime::TaskSet;

use super::led_partition::LedPartitions;
use super::worker::{Ended, UploadContext, Worker};
use crate::tier_status::Activity;

const MAX_CONCURRENT_ACTIONS: usize = 16;
/// An idle partition is looked at this often.
const INTERVAL: Duration = Duration::from_millis(500);

#[derive(Debug)]
pub(crate) struct Uploader {
    pub(crate) context: Arc<UploadContext>,
    pub(crate) partitions: Arc<LedPartitions>,
}

impl Uploader {
    pub(crate) async fn run(self) {
        let access = &self.context.access;
        let runtime = &access.runtime;
        let (mut idle, mut queue) = (Vec::<Box<Worker>>::new(), VecDeque::<Box<Worker>>::new());
        let mut running = TaskSet::new(runtime.clone());
        let mut next_review = runtime.now();
        loop {
            while running.len() < MAX_CONCURRENT_ACTIONS
                && let Some(mut worker) = queue.pop_front()
            {
                match worker.plan() {
                    Ok(Some(action)) => running.spawn(async move {
                        worker.run(action).await;
                        worker
                    }),
                    Ok(None) => idle.push(worker),
                    Err(Ended) => {
                        access.status.clear_problem(worker.led.id(), Activity::Upload);
                        self.partitions.remove(&worker.led);
                    }
                }
                tokio::task::consume_budget().await;
            }
            self.partitions.progress.send_replace(());
            tokio::select! {
                biased;
                () = self.partitions.has_work.notified() => {}
                () = runtime.sleep_until(next_review), if !idle.is_empty() => {}
                Some(worker) = running.join_next() => {
                    queue.push_back(worker);
                    continue;
                }
            }
            next_review = runtime.now() + INTERVAL;
            queue.extend(idle.drain(..));
            let new = self.partitions.take_new().into_iter();
            queue.extend(new.map(|led| Box::new(Worker::new(self.context.clone(), led))));
        }
    }
}
