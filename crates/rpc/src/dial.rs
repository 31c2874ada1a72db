//! The client's end of a gRPC connection over TCP, and the classification of its errors.

use std::error::Error;
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::time::Duration;

use futures::future::BoxFuture;
use futures::{FutureExt, TryFutureExt};
use hyper::{Request, Response};
use hyper_util::rt::TokioIo;
use tokio::io::BufReader;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpStream, lookup_host};
use tokio::time::timeout;
use tokio_rustls::TlsConnector;
use tokio_util::either::Either;
use tonic::Status;
use tonic::body::Body;
use tonic::transport::Endpoint;
use tower::ServiceExt;

use crate::{
    Channel, FRAME_BYTES, HANDSHAKE_TIMEOUT, HEALTH_CHECK_PREFIX, KEEPALIVE_INTERVAL,
    KEEPALIVE_TIMEOUT, Network, PeerRole, Security, TrafficClass, Transport, WINDOW_BYTES,
};

/// The peer's kernel completes a connection however busy the process is, so this can be short.
const CONNECT_TIMEOUT: Duration = Duration::from_millis(500);
const RESOLVE_TIMEOUT: Duration = Duration::from_secs(2);

/// The machine's network. Connections use mutual TLS, except with [`Security::insecure`].
#[derive(Debug)]
pub struct TcpNetwork(pub Security);

impl Network for TcpNetwork {
    fn dial(&self, address: SocketAddr, peer: PeerRole, class: TrafficClass) -> Channel {
        dial(address, peer, class, &self.0)
    }

    fn resolve<'a>(&'a self, names: &'a [String]) -> BoxFuture<'a, Vec<SocketAddr>> {
        resolve(names).boxed()
    }

    fn connect_idle(
        &self,
        address: SocketAddr,
    ) -> BoxFuture<'static, Option<BoxFuture<'static, ()>>> {
        Box::pin(async move {
            let mut stream = TcpStream::connect(address).await.ok()?;
            Some(async move { _ = stream.read_u8().await }.boxed())
        })
    }
}

impl Transport for tonic::transport::Channel {
    fn send(&self, request: Request<Body>) -> BoxFuture<'static, Result<Response<Body>, Status>> {
        self.clone().oneshot(request).map_err(|error| Status::from_error(error.into())).boxed()
    }
}

/// Returns a channel with a connection of its own, to a process that must prove the role `peer`.
///
/// The channel connects when it is first used, and again after a failure, with no backoff. Its
/// tasks run on the caller's tokio runtime.
pub fn dial(
    address: SocketAddr,
    peer: PeerRole,
    class: TrafficClass,
    security: &Security,
) -> Channel {
    let security = security.clone();
    let connector = tower::service_fn(move |_| {
        let connecting = connect(address, peer, class, security.clone());
        // A channel stops polling its connector once the request is abandoned. In a task of its own
        // the attempt continues, so the next request does not inherit an attempt that expired half
        // done.
        let connecting = tokio::spawn(connecting);
        async { connecting.await.map_err(io::Error::other)?.map(TokioIo::new) }
    });
    let channel = Endpoint::from_shared(format!("http://{}", peer.dns_name()))
        .expect("a role's name is a URI's authority")
        .http2_keep_alive_interval(KEEPALIVE_INTERVAL)
        .keep_alive_timeout(KEEPALIVE_TIMEOUT)
        .keep_alive_while_idle(true)
        .max_frame_size(FRAME_BYTES)
        .initial_stream_window_size(WINDOW_BYTES)
        .initial_connection_window_size(WINDOW_BYTES)
        .connect_with_connector_lazy(connector);
    Channel::new(channel)
}

async fn connect(
    address: SocketAddr,
    peer: PeerRole,
    class: TrafficClass,
    security: Security,
) -> io::Result<Either<TcpStream, tokio_rustls::client::TlsStream<BufReader<TcpStream>>>> {
    let timed_out =
        |step| move |_| io::Error::new(ErrorKind::TimedOut, format!("{step} timed out"));
    let connecting = timeout(CONNECT_TIMEOUT, TcpStream::connect(address));
    let mut stream = connecting.await.map_err(timed_out("connecting"))??;
    stream.set_nodelay(true)?;
    if class == TrafficClass::HealthCheck {
        stream.write_u8(HEALTH_CHECK_PREFIX).await?;
    }
    let Some(tls) = security.tls() else { return Ok(Either::Left(stream)) };
    let stream = BufReader::with_capacity(crate::TLS_READ_BYTES, stream);
    let handshake = TlsConnector::from(tls.client).connect(peer.server_name(), stream);
    let stream = timeout(HANDSHAKE_TIMEOUT, handshake).await;
    stream.map_err(timed_out("the TLS handshake"))?.map(Either::Right)
}

/// Returns whether the peer's machine refused, reset or closed the connection, which suggests that
/// the process is gone. It is false for a timeout, for a failed certificate check, and for any
/// status that the peer sent.
pub fn is_connection_refused(status: &Status) -> bool {
    let is_closed = |error: &io::Error| {
        matches!(
            error.kind(),
            ErrorKind::ConnectionRefused
                | ErrorKind::ConnectionReset
                | ErrorKind::ConnectionAborted
                | ErrorKind::BrokenPipe
                | ErrorKind::NotConnected
                | ErrorKind::UnexpectedEof
        )
    };
    let is_dropped = |error: &hyper::Error| error.is_canceled() || error.is_closed();
    causes(status).any(|cause| {
        cause.downcast_ref().is_some_and(is_closed)
            || cause.downcast_ref().and_then(h2::Error::get_io).is_some_and(is_closed)
            || cause.downcast_ref().is_some_and(is_dropped)
    })
}

/// Describes a status for a person: the peer's message, or the root cause of a transport error.
pub fn describe_status(status: &Status) -> String {
    match causes(status).last() {
        Some(root_cause) => root_cause.to_string(),
        None => status.message().to_owned(),
    }
}

fn causes(status: &Status) -> impl Iterator<Item = &(dyn Error + 'static)> {
    std::iter::successors(status.source(), |&cause| cause.source())
}

/// Returns every address of every `host:port`, in order and without repeats. A name that does not
/// resolve in time adds none.
pub async fn resolve(names: &[String]) -> Vec<SocketAddr> {
    let mut addresses = Vec::new();
    for address in futures::future::join_all(names.iter().map(look_up)).await.concat() {
        if !addresses.contains(&address) {
            addresses.push(address);
        }
    }
    addresses
}

async fn look_up(name: impl AsRef<str>) -> Vec<SocketAddr> {
    let name = name.as_ref();
    let found = timeout(RESOLVE_TIMEOUT, lookup_host(name)).await;
    match found.unwrap_or_else(|elapsed| Err(elapsed.into())) {
        Ok(addresses) => addresses.collect(),
        Err(error) => {
            tracing::debug!(?name, %error, "cannot resolve a host name");
            Vec::new()
        }
    }
}
