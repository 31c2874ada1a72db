//! Tasks that are paused and killed together.

use std::cell::Cell;
use std::ops::Deref;
use std::rc::Rc;

use millrace_ids::Moment;

use super::{RUNTIME, Signal};

#[derive(Clone)]
pub(crate) struct Process(Rc<Life>);

struct Life {
    name: Rc<str>,
    parent: Option<Process>,
    has_ended: Cell<bool>,
    resumes: Cell<Moment>,
    ended: Signal,
}

/// A part of a process, whose tasks end when this is dropped.
pub(crate) struct Scope(Process);

impl Process {
    pub(crate) fn new(name: Rc<str>) -> Process {
        Process::under(name, None)
    }

    pub(crate) fn scope(&self) -> Scope {
        Scope(Process::under(self.0.name.clone(), Some(self.clone())))
    }

    pub(crate) fn name(&self) -> &str {
        &self.0.name
    }

    pub(crate) fn spawn(&self, work: impl Future<Output = ()> + 'static) {
        RUNTIME.with_borrow_mut(|it| it.spawn(self.clone(), Box::pin(work)));
    }

    /// None of its tasks is polled again. One that is running may not be heard from.
    pub(crate) fn kill(&self) {
        self.0.has_ended.set(true);
        self.0.ended.notify();
        RUNTIME.with_borrow_mut(|it| it.wake_ended());
    }

    pub(crate) fn has_ended(&self) -> bool {
        self.0.has_ended.get() || self.0.parent.as_ref().is_some_and(Process::has_ended)
    }

    pub(crate) async fn ended(&self) {
        self.0.ended.until(|| self.has_ended()).await;
    }

    pub(crate) fn pause_until(&self, at: Moment) {
        self.0.resumes.set(at.max(self.0.resumes.get()));
    }

    pub(super) fn resumes(&self) -> Moment {
        self.0.parent.as_ref().map_or(self.0.resumes.get(), Process::resumes)
    }

    fn under(name: Rc<str>, parent: Option<Process>) -> Process {
        let (has_ended, resumes, ended) = Default::default();
        Process(Rc::new(Life { name, parent, has_ended, resumes, ended }))
    }
}

impl Scope {
    pub(super) fn of(process: Process) -> Scope {
        Scope(process)
    }
}

impl Deref for Scope {
    type Target = Process;

    fn deref(&self) -> &Process {
        &self.0
    }
}

impl Drop for Scope {
    fn drop(&mut self) {
        self.0.kill();
    }
}
