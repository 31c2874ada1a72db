//! What tasks wait for. Dropping any of these futures loses nothing.

use std::cell::{Cell, RefCell};
use std::cmp::Reverse;
use std::collections::VecDeque;
use std::future::poll_fn;
use std::pin::pin;
use std::task::Poll;
use std::time::Duration;

use millrace_ids::Moment;

use super::{RUNTIME, TaskId, now};

pub(crate) async fn sleep(span: Duration) {
    sleep_until(now() + span).await;
}

pub(crate) async fn sleep_until(at: Moment) {
    let mut is_set = false;
    poll_fn(|_| {
        RUNTIME.with_borrow_mut(|it| {
            if it.now >= at {
                return Poll::Ready(());
            } else if !std::mem::replace(&mut is_set, true) {
                it.timers.push(Reverse((at, it.current)));
            }
            Poll::Pending
        })
    })
    .await;
}

pub(crate) async fn race<T>(first: impl Future<Output = T>, second: impl Future<Output = T>) -> T {
    let (mut first, mut second) = (pin!(first), pin!(second));
    poll_fn(|context| match first.as_mut().poll(context) {
        Poll::Pending => second.as_mut().poll(context),
        ready => ready,
    })
    .await
}

pub(crate) async fn timeout<T>(limit: Duration, work: impl Future<Output = T>) -> Option<T> {
    race(async { Some(work.await) }, async {
        sleep(limit).await;
        None
    })
    .await
}

/// Says that something has changed.
#[derive(Default)]
pub(crate) struct Signal {
    waiting: RefCell<Vec<TaskId>>,
    count: Cell<u64>,
}

impl Signal {
    pub(crate) fn notify(&self) {
        self.count.set(self.count.get() + 1);
        RUNTIME
            .with_borrow_mut(|it| self.waiting.borrow_mut().drain(..).for_each(|id| it.wake(id)));
    }

    pub(crate) async fn next(&self) {
        let seen = self.count.get();
        self.until(|| self.count.get() != seen).await;
    }

    pub(crate) async fn until(&self, mut holds: impl FnMut() -> bool) {
        self.find(|| holds().then_some(())).await;
    }

    pub(crate) async fn find<T>(&self, mut look: impl FnMut() -> Option<T>) -> T {
        poll_fn(|_| {
            look().map(Poll::Ready).unwrap_or_else(|| {
                let (id, mut waiting) =
                    (RUNTIME.with_borrow(|it| it.current), self.waiting.borrow_mut());
                if !waiting.contains(&id) {
                    waiting.push(id);
                }
                Poll::Pending
            })
        })
        .await
    }
}

pub(crate) struct Queue<T> {
    items: RefCell<VecDeque<T>>,
    pushed: Signal,
}

impl<T> Default for Queue<T> {
    fn default() -> Self {
        Queue { items: RefCell::default(), pushed: Signal::default() }
    }
}

impl<T> Queue<T> {
    pub(crate) fn push(&self, item: T) {
        self.items.borrow_mut().push_back(item);
        self.pushed.notify();
    }

    pub(crate) async fn pop(&self) -> T {
        self.pushed.find(|| self.items.borrow_mut().pop_front()).await
    }

    pub(crate) async fn peek<U>(&self, look: impl Fn(&T) -> U) -> U {
        self.pushed.find(|| self.items.borrow().front().map(&look)).await
    }

    pub(crate) fn take_all(&self) -> VecDeque<T> {
        self.items.take()
    }
}
