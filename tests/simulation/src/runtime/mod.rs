//! Tasks, time and chance for one run, on one thread.
//!
//! Time passes only when no task is ready, and the dice pick which ready task runs next. A waiting
//! future notes its task's number and ignores its waker; each must put up with being polled early.

pub(crate) mod dice;
mod process;
mod wait;

use std::cell::RefCell;
use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::pin::Pin;
use std::task::{Context, Waker};
use std::time::Duration;

use millrace_ids::Moment;

pub(crate) use process::{Process, Scope};
pub(crate) use wait::{Queue, Signal, race, sleep, sleep_until, timeout};

const MAX_POLLS_AN_INSTANT: u32 = 1_000_000;

thread_local! {
    static RUNTIME: RefCell<Runtime> = RefCell::default();
}

#[derive(Default)]
struct Runtime {
    now: Moment,
    tasks: Vec<Option<Task>>,
    free: Vec<TaskId>,
    ready: Vec<TaskId>,
    timers: BinaryHeap<Reverse<(Moment, TaskId)>>,
    current: TaskId,
    polls_this_instant: u32,
}

type TaskId = usize;
type Work = Pin<Box<dyn Future<Output = ()>>>;

struct Task {
    process: Process,
    /// Absent while it is polled.
    work: Option<Work>,
    is_ready: bool,
}

/// Runs tasks until `main` is done, and then drops the rest.
pub(crate) fn run(seed: u64, main: impl Future<Output = ()> + 'static) {
    dice::seed(seed);
    let root = Process::new("simulator".into());
    let scope = Scope::of(root.clone());
    root.spawn(async move { (main.await, drop(scope)).0 });
    while !root.has_ended() {
        let (id, process, mut work) = RUNTIME.with_borrow_mut(Runtime::next);
        let is_done = process.has_ended()
            || work.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_ready();
        if is_done {
            drop(work);
            RUNTIME.with_borrow_mut(|it| (it.tasks[id] = None, it.free.push(id)));
        } else {
            RUNTIME.with_borrow_mut(|it| it.tasks[id].as_mut().map(|task| task.work = Some(work)));
        }
    }
    drop(RUNTIME.take());
    // Whatever was dropped may have woken something.
    drop(RUNTIME.take());
}

pub(crate) fn now() -> Moment {
    RUNTIME.with_borrow(|it| it.now)
}

pub(crate) fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

/// The process of the task that is running.
pub(crate) fn current() -> Option<Process> {
    RUNTIME.with_borrow(|it| Some(it.tasks.get(it.current)?.as_ref()?.process.clone()))
}

impl Runtime {
    fn next(&mut self) -> (TaskId, Process, Work) {
        loop {
            while self.ready.is_empty() {
                let Reverse((at, id)) = self.timers.pop().expect("the main task waits for a time");
                if at > self.now {
                    (self.now, self.polls_this_instant) = (at, 0);
                }
                self.wake(id);
            }
            let id = self.ready.swap_remove(dice::below(self.ready.len()));
            let Some(task) = &mut self.tasks[id] else { continue };
            task.is_ready = false;
            if task.process.resumes() > self.now && !task.process.has_ended() {
                self.timers.push(Reverse((task.process.resumes(), id)));
                continue;
            }
            self.polls_this_instant += 1;
            assert!(
                self.polls_this_instant < MAX_POLLS_AN_INSTANT,
                "{} spins",
                task.process.name()
            );
            self.current = id;
            return (id, task.process.clone(), task.work.take().expect("one poll at a time"));
        }
    }

    fn spawn(&mut self, process: Process, work: Work) {
        let id = self.free.pop().unwrap_or_else(|| {
            self.tasks.push(None);
            self.tasks.len() - 1
        });
        self.tasks[id] = Some(Task { process, work: Some(work), is_ready: false });
        self.wake(id);
    }

    fn wake(&mut self, id: TaskId) {
        if let Some(Some(task)) = self.tasks.get_mut(id)
            && !std::mem::replace(&mut task.is_ready, true)
        {
            self.ready.push(id);
        }
    }

    /// So that they are dropped.
    fn wake_ended(&mut self) {
        for id in 0..self.tasks.len() {
            if self.tasks[id].as_ref().is_some_and(|task| task.process.has_ended()) {
                self.wake(id);
            }
        }
    }
}
