//! Connections between machines. They deliver packets in order, but can be slow, blocked or broken.

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::future::poll_fn;
use std::io::{self, ErrorKind};
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use bytes::Bytes;
use hyper::HeaderMap;
use hyper::http::response;
use millrace_ids::Moment;
use parking_lot::Mutex;

use super::executor::{self, now, wake_at};
use crate::random;

thread_local! {
    static WIRES: RefCell<Wires> = RefCell::default();
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Machine(pub(crate) u8);

/// One direction between two machines.
pub(crate) type Route = (Machine, Machine);

#[derive(Default)]
struct Wires {
    blocked_until: BTreeMap<Route, Moment>,
    congested_until: Option<Moment>,
    pipes: Vec<Weak<Mutex<Pipe>>>,
    /// How often all machines have been destroyed.
    disasters: u32,
}

#[derive(Debug)]
pub(crate) enum Packet {
    ResponseHead(Box<response::Parts>),
    Data(Bytes),
    Trailers(HeaderMap),
    /// The sender has no more to send, but keeps the connection open.
    End,
    /// The sender has closed the connection, or its process has ended.
    Close,
}

/// One direction of a connection.
#[derive(Debug)]
struct Pipe {
    route: Route,
    has_keepalive: bool,
    /// Each packet comes with the earliest moment at which it can arrive.
    in_flight: VecDeque<(Moment, Packet)>,
    last_sent_at: Option<Moment>,
    error: Option<ErrorKind>,
    receiver: Option<Waker>,
    /// The moment at which a timer will wake the receiver.
    wakes_at: Option<Moment>,
}

#[derive(Debug)]
pub(crate) struct Sender(Arc<Mutex<Pipe>>);

#[derive(Debug)]
pub(crate) struct Receiver(Arc<Mutex<Pipe>>);

/// One end of a connection.
pub(crate) type Socket = (Sender, Receiver);

/// Returns the client's and the server's end of a new connection.
pub(crate) fn pair((client, server): Route, has_keepalive: bool) -> (Socket, Socket) {
    let pipe = |route| {
        let pipe = Arc::new(Mutex::new(Pipe {
            route,
            has_keepalive,
            in_flight: VecDeque::new(),
            last_sent_at: None,
            error: None,
            receiver: None,
            wakes_at: None,
        }));
        WIRES.with_borrow_mut(|Wires { pipes, .. }| {
            if pipes.len() == pipes.capacity() {
                pipes.retain(|pipe| pipe.strong_count() > 0);
                pipes.reserve(pipes.len());
            }
            pipes.push(Arc::downgrade(&pipe));
        });
        (Sender(pipe.clone()), Receiver(pipe))
    };
    let (to_server, from_client) = pipe((client, server));
    let (to_client, from_server) = pipe((server, client));
    ((to_server, from_server), (to_client, from_client))
}

pub(crate) fn reset() {
    WIRES.take();
}

/// Returns how long a packet takes while its route is open.
pub(crate) fn latency() -> Duration {
    match is_congested() && random::percent(20) {
        true => {
            let max_ms = random::pick(&[50, 500, 3000]);
            random::millis(1..max_ms)
        }
        false => random::micros(50..2000),
    }
}

pub(crate) fn is_congested() -> bool {
    WIRES.with_borrow(|wires| wires.congested_until.is_some_and(|until| now() < until))
}

pub(crate) fn congest_until(until: Moment) {
    WIRES.with_borrow_mut(|wires| wires.congested_until = wires.congested_until.max(Some(until)));
}

/// Returns when the route opens again, which is now if it is open.
pub(crate) fn opens_at(route: Route) -> Moment {
    WIRES.with_borrow(|wires| wires.blocked_until.get(&route).map_or(now(), |&at| at.max(now())))
}

pub(crate) fn block_until(route: Route, until: Moment) {
    let until = until.max(opens_at(route));
    WIRES.with_borrow_mut(|wires| wires.blocked_until.insert(route, until));
}

pub(crate) fn unblock_all() {
    WIRES.with_borrow_mut(|wires| wires.blocked_until.clear());
    for pipe in all_pipes() {
        pipe.lock().wake_receiver_at(now());
    }
}

/// Fails the connections that have a keepalive and use one of `routes` in either direction.
pub(crate) fn expire_keepalives(routes: &[Route]) {
    for pipe in all_pipes() {
        let mut pipe = pipe.lock();
        let (from, to) = pipe.route;
        if pipe.has_keepalive && (routes.contains(&(from, to)) || routes.contains(&(to, from))) {
            pipe.fail(ErrorKind::TimedOut);
        }
    }
}

/// Resets some connections. The other end of each learns of it later.
pub(crate) fn reset_some_connections() {
    for pipe in all_pipes().into_iter().filter(|_| random::percent(30)) {
        pipe.lock().fail(ErrorKind::ConnectionReset);
    }
}

/// Resets every connection, and drops the delayed calls, whose machines no longer exist.
pub(crate) fn destroy_all_machines() {
    WIRES.with_borrow_mut(|wires| wires.disasters += 1);
    for pipe in all_pipes() {
        pipe.lock().fail(ErrorKind::ConnectionReset);
    }
}

pub(super) fn disasters() -> u32 {
    WIRES.with_borrow(|wires| wires.disasters)
}

fn all_pipes() -> Vec<Arc<Mutex<Pipe>>> {
    WIRES.with_borrow(|wires| wires.pipes.iter().filter_map(Weak::upgrade).collect())
}

impl Pipe {
    fn push(&mut self, packet: Packet) {
        // Packets that are sent together arrive together.
        let arrival = match self.in_flight.back() {
            Some(&(arrival, _)) if self.last_sent_at == Some(now()) => arrival,
            _ => now() + latency(),
        };
        self.last_sent_at = Some(now());
        self.in_flight.push_back((arrival, packet));
        if self.in_flight.len() == 1 {
            self.wake_receiver_at(arrival);
        }
    }

    fn fail(&mut self, error: ErrorKind) {
        self.error.get_or_insert(error);
        self.wake_receiver_at(now());
    }

    fn wake_receiver_at(&mut self, moment: Moment) {
        if let Some(receiver) = &self.receiver
            && self.wakes_at.is_none_or(|planned| planned <= now() || moment < planned)
        {
            wake_at(moment, receiver.clone());
            self.wakes_at = Some(moment);
        }
    }
}

impl Sender {
    /// A process can die in the middle of a poll. What it sends after that never leaves its machine.
    pub(crate) fn send(&self, packet: Packet) {
        if executor::current().is_alive() {
            self.0.lock().push(packet);
        }
    }
}

impl Drop for Sender {
    fn drop(&mut self) {
        if Arc::strong_count(&self.0) > 1 {
            self.0.lock().push(Packet::Close);
        }
    }
}

impl Receiver {
    /// Returns an error, and never [`Packet::Close`], once the connection is closed.
    pub(crate) async fn receive(&self) -> io::Result<Packet> {
        poll_fn(|context| self.poll_receive(context)).await
    }

    pub(crate) fn poll_receive(&self, context: &Context<'_>) -> Poll<io::Result<Packet>> {
        let mut pipe = self.0.lock();
        let arrival = pipe.in_flight.front().map(|&(at, _)| at.max(opens_at(pipe.route)));
        if pipe.error.is_none() && arrival.is_some_and(|arrival| arrival <= now()) {
            match pipe.in_flight.pop_front() {
                Some((_, Packet::Close)) | None => pipe.error = Some(ErrorKind::ConnectionReset),
                Some((_, packet)) => return Poll::Ready(Ok(packet)),
            }
        }
        if let Some(error) = pipe.error {
            return Poll::Ready(Err(error.into()));
        }
        if pipe.receiver.as_ref().is_none_or(|known| !known.will_wake(context.waker())) {
            (pipe.receiver, pipe.wakes_at) = (Some(context.waker().clone()), None);
        }
        if let Some(arrival) = arrival {
            pipe.wake_receiver_at(arrival);
        }
        Poll::Pending
    }
}
