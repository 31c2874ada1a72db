//! Calls and streams between machines, which may be slow, repeated, held up or lost.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::future::pending;
use std::net::SocketAddr;
use std::rc::Rc;
use std::time::Duration;

use millrace_ids::Moment;

use crate::runtime::{self, Process, Queue, Signal, dice, now, race, sleep, sleep_until, timeout};

/// As the gRPC transport's.
const KEEPALIVE: Duration = Duration::from_secs(6);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Machine(pub(crate) usize);

impl Machine {
    pub(crate) fn address(self) -> SocketAddr {
        SocketAddr::from(([127, 0, 0, 1], self.0 as u16))
    }

    pub(crate) fn at(address: SocketAddr) -> Machine {
        Machine(address.port().into())
    }
}

pub(crate) struct Network {
    /// Messages outlive their senders.
    carrier: Process,
    /// How many faults block each direction.
    blocks: RefCell<BTreeMap<(Machine, Machine), u32>>,
    changed: Signal,
    /// How many faults make messages late, and calls come twice.
    pub(crate) turbulence: Cell<u32>,
    resets: Cell<u64>,
}

/// Where a process listens.
pub(crate) struct Port<S> {
    pub(crate) machine: Machine,
    server: RefCell<Option<(Process, Rc<S>)>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Miss {
    Refused,
    Silent,
}

#[derive(Clone, Copy)]
pub(crate) struct Caller {
    pub(crate) machine: Machine,
    /// Clients repeat their own requests, and know when they have.
    pub(crate) may_echo: bool,
}

impl<S> Port<S> {
    pub(crate) fn new(machine: Machine) -> Rc<Port<S>> {
        Rc::new(Port { machine, server: RefCell::new(None) })
    }

    pub(crate) fn bind(&self, server: Option<(Process, Rc<S>)>) {
        // The old one is dropped outside the borrow.
        drop(self.server.replace(server));
    }

    pub(crate) fn server(&self) -> Option<(Process, Rc<S>)> {
        self.server.borrow().clone().filter(|(process, _)| !process.has_ended())
    }
}

impl Network {
    pub(crate) fn new() -> Rc<Network> {
        let (blocks, changed, turbulence, resets) = Default::default();
        Rc::new(Network {
            carrier: Process::new("network".into()),
            blocks,
            changed,
            turbulence,
            resets,
        })
    }

    /// Has `handler` run in the process at `port`. It may run after the caller has given up.
    pub(crate) async fn call<S: 'static, T: 'static>(
        self: &Rc<Self>,
        from: Caller,
        port: &Rc<Port<S>>,
        limit: Duration,
        handler: impl AsyncFn(Rc<S>) -> T + 'static,
    ) -> Result<T, Miss> {
        let (handler, replies) = (Rc::new(handler), Rc::new(Queue::default()));
        let echoes = from.may_echo && self.turbulence.get() > 0 && dice::percent(5);
        for nth in (0..=u64::from(echoes)).filter(|_| !is_dying()) {
            let (network, port) = (self.clone(), port.clone());
            let (handler, replies) = (handler.clone(), replies.clone());
            self.carrier.spawn(async move {
                if nth > 0 {
                    sleep(dice::millis(0..3000)).await;
                }
                network.carry(from.machine, port.machine).await;
                let reply = serve(&port, handler).await;
                network.carry(port.machine, from.machine).await;
                if nth == 0 {
                    replies.push(reply.ok_or(Miss::Refused));
                }
            });
        }
        timeout(limit, replies.pop()).await.unwrap_or(Err(Miss::Silent))
    }

    pub(crate) async fn block(&self, ways: &[(Machine, Machine)], span: Duration) {
        let adjust = |by: i32| {
            for way in ways {
                let mut blocks = self.blocks.borrow_mut();
                let count = blocks.remove(way).unwrap_or(0).saturating_add_signed(by);
                blocks.extend((count > 0).then_some((*way, count)));
            }
            self.changed.notify();
        };
        adjust(1);
        sleep(span).await;
        adjust(-1);
    }

    /// Each end of each stream may find it broken.
    pub(crate) fn reset_streams(&self) {
        self.resets.set(self.resets.get() + 1);
        self.changed.notify();
    }

    /// Ends when an end of a stream would give it up.
    pub(crate) async fn severed(&self, a: Machine, b: Machine) {
        let is_whole = || self.is_open(a, b) && self.is_open(b, a);
        let silent = async {
            self.changed.until(|| !is_whole()).await;
            while timeout(KEEPALIVE, self.changed.until(is_whole)).await.is_some() {
                self.changed.until(|| !is_whole()).await;
            }
        };
        let reset = async {
            loop {
                let seen = self.resets.get();
                self.changed.until(|| self.resets.get() != seen).await;
                if dice::percent(40) {
                    break;
                }
            }
        };
        race(silent, reset).await;
    }

    /// What meets a block is lost, or comes once that has ended.
    async fn carry(&self, from: Machine, to: Machine) {
        sleep(self.latency()).await;
        if !self.is_open(from, to) && dice::percent(70) {
            self.changed.until(|| self.is_open(from, to)).await;
            return pending().await;
        }
        self.changed.until(|| self.is_open(from, to)).await;
    }

    fn is_open(&self, from: Machine, to: Machine) -> bool {
        !self.blocks.borrow().contains_key(&(from, to))
    }

    fn latency(&self) -> Duration {
        match self.turbulence.get() {
            1.. if dice::percent(3) => dice::millis(0..3000),
            1.. if dice::percent(30) => dice::millis(0..100),
            _ => dice::millis(0..2) + Duration::from_micros(50),
        }
    }
}

/// `None` if there is no process, or it ends first.
async fn serve<S: 'static, T: 'static>(
    port: &Port<S>,
    handler: Rc<impl AsyncFn(Rc<S>) -> T + 'static>,
) -> Option<T> {
    let (process, server) = port.server()?;
    let answers = Rc::new(Queue::default());
    let answering = answers.clone();
    process.spawn(async move {
        let answer = handler(server).await;
        answering.push((!is_dying()).then_some(answer));
    });
    race(answers.pop(), async {
        process.ended().await;
        None
    })
    .await
}

/// A process that was killed halfway through a poll says nothing more.
fn is_dying() -> bool {
    runtime::current().is_some_and(|it| it.has_ended())
}

/// One direction of a stream. What arrives is a prefix of what was sent.
pub(crate) struct Wire<T> {
    network: Rc<Network>,
    way: (Machine, Machine),
    in_flight: Queue<(Moment, Option<T>)>,
}

/// Closes its wire when it is dropped, as the kernel does for a process that ends.
pub(crate) struct Sender<T>(pub(crate) Rc<Wire<T>>);

impl<T> Wire<T> {
    pub(crate) fn new(network: &Rc<Network>, from: Machine, to: Machine) -> Rc<Wire<T>> {
        Rc::new(Wire { network: network.clone(), way: (from, to), in_flight: Queue::default() })
    }

    /// `None` once it is closed.
    pub(crate) async fn receive(&self) -> Option<T> {
        sleep_until(self.in_flight.peek(|(due, _)| *due).await).await;
        self.network.changed.until(|| self.network.is_open(self.way.0, self.way.1)).await;
        self.in_flight.pop().await.1
    }
}

impl<T> Sender<T> {
    pub(crate) fn send(&self, message: T) {
        if !is_dying() {
            self.0.in_flight.push((now() + self.0.network.latency(), Some(message)));
        }
    }
}

impl<T> Drop for Sender<T> {
    fn drop(&mut self) {
        self.0.in_flight.push((now(), None));
    }
}
