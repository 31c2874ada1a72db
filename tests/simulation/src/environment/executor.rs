//! Runs all tasks of a run in one thread, in random order, on a clock that jumps from timer to timer.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use futures::future::LocalBoxFuture;
use millrace_ids::Moment;

use crate::random;

/// Tasks that are polled this often while no time passes would spin for ever in production.
const MAX_POLLS_PER_INSTANT: u32 = 200_000;

thread_local! {
    static NOW: Cell<Moment> = const { Cell::new(Moment(Duration::ZERO)) };
    static CURRENT: Cell<Thread> = const { Cell::new(Thread::ROOT) };
    static THREADS: RefCell<Vec<ThreadState>> = RefCell::default();
    static TASKS: RefCell<Tasks> = RefCell::default();
    /// The slots of the tasks that can run. They are sorted, since `watch` wakes tasks in a random order.
    static READY: RefCell<Vec<usize>> = RefCell::default();
    static TIMERS: RefCell<BTreeMap<TimerKey, Waker>> = RefCell::default();
    static LAST_TIMER: Cell<u64> = const { Cell::new(0) };
    static HAS_ENDED_THREAD: Cell<bool> = const { Cell::new(false) };
    /// The time that the running blocking job has spent, or `None` if no job is running.
    static JOB_TIME: Cell<Option<Duration>> = const { Cell::new(None) };
}

type TimerKey = (Moment, u64);

/// A group of tasks that are paused and ended together with the groups below it. A process is such a tree.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Thread(usize);

struct ThreadState {
    name: Rc<str>,
    parent: Thread,
    is_alive: bool,
    paused_until: Moment,
}

#[derive(Default)]
struct Tasks {
    slots: Vec<Slot>,
    free: Vec<usize>,
}

struct Slot {
    waker: Waker,
    thread: Thread,
    /// This is `None` while the slot is free, and while its task is being polled.
    task: Option<LocalBoxFuture<'static, ()>>,
}

struct SlotWaker(usize);

impl Wake for SlotWaker {
    fn wake(self: Arc<Self>) {
        make_ready(self.0);
    }

    fn wake_by_ref(self: &Arc<Self>) {
        make_ready(self.0);
    }
}

/// Runs `main`, and all that it spawns, until `main` completes.
pub(crate) fn run<T: 'static>(seed: u64, main: impl Future<Output = T> + 'static) -> T {
    random::seed(seed);
    NOW.set(Moment(Duration::ZERO));
    let (name, paused_until) = ("simulator".into(), now());
    THREADS.set(vec![ThreadState { name, parent: Thread::ROOT, is_alive: true, paused_until }]);
    let output = Rc::new(Cell::new(None));
    let sender = output.clone();
    Thread::ROOT.spawn(async move { sender.set(Some(main.await)) });
    let mut polls = 0;
    let output = loop {
        if let Some(output) = output.take() {
            break output;
        }
        match draw_ready_task() {
            Some(slot) => poll_task(slot),
            None => {
                fire_next_timers();
                polls = 0;
            }
        }
        polls += 1;
        assert!(polls < MAX_POLLS_PER_INSTANT, "a task of {} spins", current().name());
        if HAS_ENDED_THREAD.take() {
            drop_ended_tasks();
        }
    };
    Thread::ROOT.end();
    drop_ended_tasks();
    drop((TASKS.take(), TIMERS.take(), READY.take()));
    output
}

pub(crate) fn now() -> Moment {
    NOW.get() + JOB_TIME.get().unwrap_or_default()
}

/// Returns the thread of the running task.
pub(crate) fn current() -> Thread {
    CURRENT.get()
}

/// Blocks the caller for `duration`. A blocking job completes that much later. A task stalls its whole
/// runtime within `process`, because the other tasks would soon wait for the locks that it holds.
pub(crate) fn block_for(process: Thread, duration: Duration) {
    match JOB_TIME.get() {
        Some(spent) => JOB_TIME.set(Some(spent + duration)),
        None => current().ancestor_below(process).pause_until(now() + duration),
    }
}

/// Runs a blocking job in one step. The tasks that it wakes run once the time that it spent has passed.
pub(crate) fn run_job(job: impl FnOnce()) {
    let ready_before = READY.take();
    JOB_TIME.set(Some(Duration::ZERO));
    job();
    let completed_at = now();
    JOB_TIME.set(None);
    for slot in READY.replace(ready_before) {
        wake_at(completed_at, TASKS.with_borrow(|tasks| tasks.slots[slot].waker.clone()));
    }
}

pub(crate) fn wake_at(deadline: Moment, waker: Waker) -> TimerKey {
    let key = (deadline, LAST_TIMER.get() + 1);
    LAST_TIMER.set(key.1);
    TIMERS.with_borrow_mut(|timers| timers.insert(key, waker));
    key
}

pub(crate) fn sleep(duration: Duration) -> Sleep {
    sleep_until(now() + duration)
}

pub(crate) fn sleep_until(deadline: Moment) -> Sleep {
    Sleep { deadline, timer: None }
}

/// Returns `None` if `future` does not complete within `limit`.
pub(crate) async fn timeout<F: Future>(limit: Duration, future: F) -> Option<F::Output> {
    tokio::select! {
        biased;
        output = future => Some(output),
        () = sleep(limit) => None,
    }
}

#[derive(Debug)]
pub(crate) struct Sleep {
    deadline: Moment,
    timer: Option<(TimerKey, Waker)>,
}

impl Sleep {
    fn cancel_timer(&mut self) {
        if let Some((key, _)) = self.timer.take() {
            TIMERS.with_borrow_mut(|timers| timers.remove(&key));
        }
    }
}

impl Future for Sleep {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<()> {
        if now() >= self.deadline {
            return Poll::Ready(());
        }
        let waker = context.waker();
        if self.timer.as_ref().is_none_or(|(_, known)| !known.will_wake(waker)) {
            self.cancel_timer();
            self.timer = Some((wake_at(self.deadline, waker.clone()), waker.clone()));
        }
        Poll::Pending
    }
}

impl Drop for Sleep {
    fn drop(&mut self) {
        self.cancel_timer();
    }
}

impl Thread {
    /// The thread of the simulator's own tasks, which is above all others.
    pub(crate) const ROOT: Thread = Thread(0);

    pub(crate) fn named_child(self, name: &str) -> Thread {
        THREADS.with_borrow_mut(|threads| {
            let ThreadState { is_alive, paused_until, .. } = threads[self.0];
            threads.push(ThreadState { name: name.into(), parent: self, is_alive, paused_until });
            Thread(threads.len() - 1)
        })
    }

    pub(crate) fn child(self) -> Thread {
        self.named_child(&self.name())
    }

    pub(crate) fn name(self) -> Rc<str> {
        THREADS.with_borrow(|threads| threads[self.0].name.clone())
    }

    pub(crate) fn is_alive(self) -> bool {
        THREADS.with_borrow(|threads| threads[self.0].is_alive)
    }

    pub(crate) fn spawn(self, task: impl Future<Output = ()> + 'static) {
        self.spawn_boxed(Box::pin(task));
    }

    pub(crate) fn spawn_boxed(self, task: LocalBoxFuture<'static, ()>) {
        if !self.is_alive() {
            return;
        }
        let slot = TASKS.with_borrow_mut(|Tasks { slots, free }| {
            let slot = free.pop().unwrap_or(slots.len());
            if slot == slots.len() {
                let waker = Arc::new(SlotWaker(slot)).into();
                slots.push(Slot { waker, thread: self, task: None });
            }
            (slots[slot].thread, slots[slot].task) = (self, Some(task));
            slot
        });
        make_ready(slot);
    }

    /// No task of this thread, or of one below it, is polled again.
    pub(crate) fn end(self) {
        self.update_tree(|thread| thread.is_alive = false);
        HAS_ENDED_THREAD.set(true);
    }

    pub(crate) fn pause_until(self, until: Moment) {
        self.update_tree(|thread| thread.paused_until = thread.paused_until.max(until));
    }

    /// Returns the child of `top` that this thread is, or is below.
    fn ancestor_below(self, top: Thread) -> Thread {
        let parent = THREADS.with_borrow(|threads| threads[self.0].parent);
        assert_ne!(self, Thread::ROOT, "a task uses the disk of another process");
        if parent == top { self } else { parent.ancestor_below(top) }
    }

    fn update_tree(self, update: impl Fn(&mut ThreadState)) {
        THREADS.with_borrow_mut(|threads| {
            // A thread always comes after its parent.
            let mut tree = vec![self];
            for (index, thread) in threads.iter_mut().enumerate().skip(self.0) {
                if index == self.0 || tree.contains(&thread.parent) {
                    tree.push(Thread(index));
                    update(thread);
                }
            }
        });
    }
}

fn make_ready(slot: usize) {
    READY.with_borrow_mut(|ready| {
        if let Err(place) = ready.binary_search(&slot) {
            ready.insert(place, slot);
        }
    });
}

fn draw_ready_task() -> Option<usize> {
    READY.with_borrow_mut(|ready| match ready.len() {
        0 => None,
        count => Some(ready.remove(random::below(count))),
    })
}

fn poll_task(slot: usize) {
    let taken = TASKS.with_borrow_mut(|tasks| {
        let Slot { waker, thread, task } = tasks.slots.get_mut(slot)?;
        task.as_ref()?;
        let paused_until = THREADS.with_borrow(|threads| threads[thread.0].paused_until);
        if paused_until > now() {
            wake_at(paused_until, waker.clone());
            return None;
        }
        Some((task.take()?, *thread, waker.clone()))
    });
    let Some((mut task, thread, waker)) = taken else { return };
    CURRENT.set(thread);
    match task.as_mut().poll(&mut Context::from_waker(&waker)) {
        Poll::Ready(()) => TASKS.with_borrow_mut(|tasks| tasks.free.push(slot)),
        Poll::Pending => TASKS.with_borrow_mut(|tasks| tasks.slots[slot].task = Some(task)),
    }
}

fn fire_next_timers() {
    let first = TIMERS.with_borrow(|timers| timers.first_key_value().map(|(key, _)| key.0));
    let deadline = first.expect("the run's main task always waits for a timer");
    NOW.set(deadline.max(now()));
    let next_due = || {
        TIMERS.with_borrow_mut(|timers| {
            let entry = timers.first_entry().filter(|entry| entry.key().0 <= deadline)?;
            Some(entry.remove())
        })
    };
    while let Some(waker) = next_due() {
        waker.wake();
    }
}

/// Dropping a task runs its destructors, which may use the executor, so no borrow is held then.
fn drop_ended_tasks() {
    let ended = TASKS.with_borrow_mut(|Tasks { slots, free }| {
        let mut ended = Vec::new();
        for (index, slot) in slots.iter_mut().enumerate() {
            if !slot.thread.is_alive()
                && let Some(task) = slot.task.take()
            {
                ended.push(task);
                free.push(index);
            }
        }
        ended
    });
    drop(ended);
}
