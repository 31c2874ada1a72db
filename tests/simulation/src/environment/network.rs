//! The addresses of machines, the processes that listen on them, and network partitions.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr};
use std::rc::Rc;
use std::time::Duration;

use futures::future::BoxFuture;
use hyper::{Request, Response};
use tonic::body::Body;

use super::executor::{Thread, now, sleep, sleep_until, timeout};
use super::socket::{self, Machine, Route, Socket};
use crate::random;

const CONNECT_TIMEOUT: Duration = Duration::from_millis(500);
pub(crate) const KAFKA_PORT: u16 = 9092;
pub(crate) const GRPC_PORT: u16 = 9093;

thread_local! {
    static SERVERS: RefCell<BTreeMap<Machine, Rc<Server>>> = RefCell::default();
}

/// A gRPC service, and the thread on which its calls run.
pub(crate) struct Service {
    pub(crate) thread: Thread,
    pub(crate) call: Box<dyn Fn(Request<Body>) -> BoxFuture<'static, Response<Body>>>,
}

/// What a process serves. It stops listening when the thread of its main service ends.
pub(crate) struct Server {
    pub(crate) main: Service,
    pub(crate) health_checks: Service,
    pub(crate) accept_kafka: Option<Box<dyn Fn(Machine, Socket)>>,
}

impl Machine {
    /// No real socket is ever opened on this address.
    pub(crate) fn address(self, port: u16) -> SocketAddr {
        SocketAddr::from(([127, 0, 1, self.0], port))
    }

    pub(crate) fn at(address: SocketAddr) -> Machine {
        match address.ip() {
            IpAddr::V4(ip) => Machine(ip.octets()[3]),
            IpAddr::V6(_) => unreachable!("every machine has an IPv4 address"),
        }
    }
}

pub(crate) fn reset() {
    drop(SERVERS.take());
    socket::reset();
}

pub(crate) fn listen(machine: Machine, server: Server) {
    let previous = SERVERS.with_borrow_mut(|servers| servers.insert(machine, Rc::new(server)));
    drop(previous);
}

pub(crate) fn server_on(machine: Machine) -> io::Result<Rc<Server>> {
    let server = SERVERS.with_borrow(|servers| servers.get(&machine).cloned());
    let listening = server.filter(|server| server.main.thread.is_alive());
    listening.ok_or(ErrorKind::ConnectionRefused.into())
}

/// Takes as long as one packet along `route`.
pub(crate) async fn travel(route: Route) {
    sleep(socket::latency()).await;
    while socket::opens_at(route) > now() {
        sleep_until(socket::opens_at(route)).await;
    }
}

/// Takes as long as TCP's handshake. The peer's kernel completes that even if the process is paused.
pub(crate) async fn handshake((client, server): Route) -> io::Result<()> {
    let round_trip = async {
        travel((client, server)).await;
        travel((server, client)).await;
    };
    timeout(CONNECT_TIMEOUT, round_trip).await.ok_or(ErrorKind::TimedOut.into())
}

/// Holds up all packets on `routes` for `span`.
pub(crate) async fn partition(routes: &[Route], span: Duration) {
    for &route in routes {
        socket::block_until(route, now() + span);
    }
    miss_keepalives(routes, span).await;
}

/// Waits for `span`, during which the gRPC connections on `routes` get no response to their pings.
pub(crate) async fn miss_keepalives(routes: &[Route], span: Duration) {
    let expire = async {
        loop {
            sleep(random::millis(5000..7000)).await;
            socket::expire_keepalives(routes);
        }
    };
    timeout(span, expire).await;
}

/// Returns the routes from each machine of one side to each machine of the other.
pub(crate) fn routes_between(left: &[Machine], right: &[Machine]) -> Vec<Route> {
    let pairs = left.iter().flat_map(|&one| right.iter().map(move |&other| (one, other)));
    let distinct = pairs.filter(|(one, other)| one != other);
    distinct.flat_map(|(one, other)| [(one, other), (other, one)]).collect()
}
