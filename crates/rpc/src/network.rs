//! The [`Network`] trait, through which brokers and coordinators reach each other.

use std::fmt::Debug;
use std::net::SocketAddr;
use std::sync::Arc;
use std::task::{Context, Poll};

use futures::future::BoxFuture;
use hyper::{Request, Response};
use tonic::Status;
use tonic::body::Body;

use crate::{PeerRole, TrafficClass};

/// The network as one process sees it. Production uses [`TcpNetwork`](crate::TcpNetwork). The
/// simulator carries the same gRPC requests in memory.
pub trait Network: Debug + Send + Sync + 'static {
    /// Returns a channel with a connection of its own, to a process that must prove the role `peer`.
    ///
    /// The channel connects when it is first used, and again after a failure, with no backoff.
    fn dial(&self, address: SocketAddr, peer: PeerRole, class: TrafficClass) -> Channel;

    /// Returns every address of every `host:port`, in order and without repeats. A name that does
    /// not resolve in time adds none.
    fn resolve<'a>(&'a self, names: &'a [String]) -> BoxFuture<'a, Vec<SocketAddr>>;

    /// Opens a connection that carries nothing. The inner future completes when the peer closes the
    /// connection, which its kernel does when the process ends. `None` means that connecting failed.
    fn connect_idle(
        &self,
        address: SocketAddr,
    ) -> BoxFuture<'static, Option<BoxFuture<'static, ()>>>;
}

/// Carries gRPC requests to one process.
pub trait Transport: Debug + Send + Sync + 'static {
    /// A failure of the transport is a status with a source. A status without one came from the peer.
    fn send(&self, request: Request<Body>) -> BoxFuture<'static, Result<Response<Body>, Status>>;
}

/// A transport in the form that the generated clients take. Clones share the connection.
#[derive(Clone, Debug)]
pub struct Channel(Arc<dyn Transport>);

impl Channel {
    pub fn new(transport: impl Transport) -> Channel {
        Channel(Arc::new(transport))
    }
}

impl tower::Service<Request<Body>> for Channel {
    type Response = Response<Body>;
    type Error = Status;
    type Future = BoxFuture<'static, Result<Response<Body>, Status>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Status>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<Body>) -> Self::Future {
        self.0.send(request)
    }
}
