//! The production runtime: tokio, and the machine's clocks.

use std::sync::Arc;
use std::time::{Duration, SystemTime};
use std::{fs, io, thread};

use futures::future::BoxFuture;
use millrace_ids::{Moment, Timestamp};
use rustix::time::{ClockId, clock_gettime};
use tokio::runtime::{Builder, Handle};
use tokio::time::Instant;
use uuid::Uuid;

use crate::{Runtime, ThreadMain, random_u64};

/// Stands in for a moment that is too far off for an `Instant`, such as "never".
const FAR_FUTURE: Duration = Duration::from_secs(30 * 365 * 86_400);

#[derive(Debug)]
pub struct TokioRuntime {
    handle: Handle,
    origin: Instant,
}

impl TokioRuntime {
    /// Wraps the tokio runtime of the caller. Its monotonic time starts now, so moments from two
    /// calls of this function cannot be compared.
    pub fn current() -> Arc<dyn Runtime> {
        Arc::new(TokioRuntime { handle: Handle::current(), origin: Instant::now() })
    }
}

impl Runtime for TokioRuntime {
    fn now(&self) -> Moment {
        Moment(self.origin.elapsed())
    }

    fn uptime(&self) -> Moment {
        #[cfg(target_os = "linux")]
        let clock = ClockId::Boottime;
        #[cfg(not(target_os = "linux"))]
        let clock = ClockId::Monotonic;
        Moment(clock_gettime(clock).try_into().expect("an uptime is not negative"))
    }

    fn local_time(&self) -> Timestamp {
        let since_epoch = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        Timestamp(i64::try_from(since_epoch.as_millis()).unwrap_or(i64::MAX))
    }

    fn machine_id(&self) -> u64 {
        let text = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
        Uuid::parse_str(text.trim()).map_or(0, |id| id.as_u64_pair().0)
    }

    fn random_u64(&self) -> u64 {
        random_u64()
    }

    fn sleep_until(&self, deadline: Moment) -> BoxFuture<'static, ()> {
        Box::pin(tokio::time::sleep_until(self.origin + deadline.0.min(FAR_FUTURE)))
    }

    fn spawn_boxed(&self, task: BoxFuture<'static, ()>) {
        self.handle.spawn(task);
    }

    fn spawn_blocking(&self, job: Box<dyn FnOnce() + Send>) {
        self.handle.spawn_blocking(job);
    }

    fn spawn_thread(&self, name: &str, main: ThreadMain) -> io::Result<()> {
        let tokio = Builder::new_current_thread().enable_all().build()?;
        let runtime =
            Arc::new(TokioRuntime { handle: tokio.handle().clone(), origin: self.origin });
        let run = move || tokio.block_on(async { main(runtime).await });
        thread::Builder::new().name(name.into()).spawn(run).map(drop)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::TimedOut;

    #[tokio::test]
    async fn a_deadline_of_never_does_not_overflow() {
        let runtime = TokioRuntime::current();
        let never = runtime.sleep_until(Moment(Duration::MAX));
        assert_eq!(runtime.timeout(Duration::from_millis(5), never).await, Err(TimedOut));
        assert!(runtime.now() >= Moment(Duration::from_millis(5)));
    }
}
