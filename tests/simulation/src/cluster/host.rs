//! A machine whose process is restarted whenever it ends.

use std::cell::{Cell, RefCell};
use std::time::Duration;

use millrace_ids::Moment;
use millrace_metadata::FormatLevel;
use tokio::sync::oneshot;

use crate::environment::executor::{Thread, now, sleep};
use crate::environment::process::{MachineClock, Process};
use crate::environment::socket::Machine;
use crate::random;

const HOLD_CHECK_INTERVAL: Duration = Duration::from_millis(50);

pub(crate) struct Host {
    pub(crate) machine: Machine,
    pub(crate) clock: RefCell<MachineClock>,
    /// The newest format level that the installed release supports.
    pub(crate) max_format_level: Cell<FormatLevel>,
    name: String,
    process: RefCell<Option<Process>>,
    /// How many faults keep a new process from starting.
    holds: Cell<u32>,
}

impl Host {
    pub(super) fn new(machine: Machine, name: String, max_format_level: FormatLevel) -> Host {
        Host {
            machine,
            clock: RefCell::new(MachineClock::new()),
            max_format_level: Cell::new(max_format_level),
            name,
            process: RefCell::default(),
            holds: Cell::new(0),
        }
    }

    pub(crate) fn process(&self) -> Option<Process> {
        self.process.borrow().clone().filter(|process| process.root.is_alive())
    }

    /// Returns when the last process started, whether or not it still runs.
    pub(super) fn last_started_at(&self) -> Option<Moment> {
        self.process.borrow().as_ref().map(|process| process.started_at)
    }

    pub(crate) fn kill(&self) {
        if let Some(process) = self.process() {
            process.root.end();
        }
    }

    /// Keeps a new process from starting until `fault` is over.
    pub(crate) async fn hold_during(&self, fault: impl Future<Output = ()>) {
        self.holds.set(self.holds.get() + 1);
        fault.await;
        self.holds.set(self.holds.get() - 1);
    }

    /// Waits until the present process has ended, but no longer than `deadline`.
    pub(crate) async fn wait_for_exit(&self, deadline: Moment) {
        let Some(process) = self.process() else { return };
        while process.root.is_alive() && now() < deadline {
            sleep(random::millis(1..20)).await;
        }
    }

    /// Runs `main` in one process after another. A process that exits by itself restarts more slowly.
    pub(super) async fn supervise<F>(&self, parent: Thread, main: impl Fn(Process) -> F)
    where
        F: Future<Output = Result<(), String>> + 'static,
    {
        loop {
            while self.holds.get() > 0 {
                sleep(HOLD_CHECK_INTERVAL).await;
            }
            let process = Process::start(parent, &self.name, self.clock.borrow().clone());
            self.process.replace(Some(process.clone()));
            let (exit_sender, exit) = oneshot::channel();
            let running = main(process.clone());
            process.thread.spawn(async move {
                let result = running.await;
                tracing::info!(?result, "the process exits");
                process.root.end();
                _ = exit_sender.send(result);
            });
            let has_failed = matches!(exit.await, Ok(Err(_)));
            sleep(random::millis(if has_failed { 500..2000 } else { 5..300 })).await;
        }
    }
}
