//! A gRPC port that serves both traffic classes: the main service and health checks.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::{io, thread};

use hyper::{Request, Response};
use tokio::io::AsyncReadExt;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;
use tonic::body::Body;

use crate::bind::{BindError, accept, bind_tcp};
use crate::handshake_limiter::{HandshakeLimiter, HandshakePermit};
use crate::{HEALTH_CHECK_PREFIX, Security, TrafficClass, connection};

/// How many connections may wait for a busy main runtime.
const HANDOVER_CAPACITY: usize = 256;

/// Any server that tonic generates.
pub trait GrpcService:
    tower::Service<
        Request<Body>,
        Response = Response<Body>,
        Error = Infallible,
        Future: Send + 'static,
    > + Clone
    + Send
    + 'static
{
}

impl<S> GrpcService for S where
    S: tower::Service<
            Request<Body>,
            Response = Response<Body>,
            Error = Infallible,
            Future: Send + 'static,
        > + Clone
        + Send
        + 'static
{
}

/// A bound gRPC port.
#[derive(Debug)]
pub struct GrpcListener {
    socket: std::net::TcpListener,
    address: SocketAddr,
}

impl GrpcListener {
    /// Binds the port, which needs no runtime. Port 0 picks a free port.
    pub fn bind(address: SocketAddr) -> Result<GrpcListener, BindError> {
        let socket = bind_tcp(address)?;
        let address = socket.local_addr().map_err(|cause| BindError::Other { address, cause })?;
        Ok(GrpcListener { socket, address })
    }

    pub fn local_addr(&self) -> SocketAddr {
        self.address
    }

    /// Serves `main` on the caller's runtime, and `health` on a dedicated thread. That thread also
    /// accepts the connections of both, so `health` must never wait for anything that the main
    /// runtime holds.
    ///
    /// When `stop` is cancelled or the future is dropped, the port and all connections close
    /// without waiting for requests. This fails only if the thread cannot run.
    pub async fn serve(
        self,
        security: Security,
        main: impl GrpcService,
        health: impl GrpcService,
        stop: CancellationToken,
    ) -> io::Result<()> {
        let stop = stop.child_token();
        let _stop_when_dropped = stop.clone().drop_guard();
        let (handover, mut accepted) = mpsc::channel(HANDOVER_CAPACITY);
        let (result_sender, thread_result) = oneshot::channel();
        let acceptor = Acceptor { security: security.clone(), health, handover };
        thread::Builder::new().name("health-checks".into()).spawn(move || {
            // The runtime and its sockets are dropped before the result is sent.
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
            let result =
                runtime.and_then(|runtime| runtime.block_on(acceptor.run(self.socket, stop)));
            let _ = result_sender.send(result);
        })?;

        let mut connections = JoinSet::new();
        // The channel closes when the thread ends.
        while let Some((stream, permit)) = accepted.recv().await {
            while connections.try_join_next().is_some() {}
            if let Ok(stream) = TcpStream::from_std(stream) {
                connections.spawn(connection::serve(
                    stream,
                    permit,
                    security.clone(),
                    main.clone(),
                ));
            }
        }
        connections.shutdown().await;
        thread_result
            .await
            .unwrap_or_else(|_| Err(io::Error::other("the health check thread panicked")))
    }
}

/// Runs on the health check thread. It accepts all connections, serves the health checks itself,
/// and hands the other connections over to the main runtime.
#[derive(Clone)]
struct Acceptor<S> {
    security: Security,
    health: S,
    handover: mpsc::Sender<(std::net::TcpStream, HandshakePermit)>,
}

impl<S: GrpcService> Acceptor<S> {
    async fn run(self, socket: std::net::TcpListener, stop: CancellationToken) -> io::Result<()> {
        let listener = TcpListener::from_std(socket)?;
        let mut limiter = HandshakeLimiter::default();
        while let Some(stream) = stop.run_until_cancelled(accept(&listener)).await {
            tokio::spawn(self.clone().route(stream, limiter.admit()));
        }
        Ok(())
    }

    async fn route(self, mut stream: TcpStream, mut permit: HandshakePermit) {
        match permit.run(read_traffic_class(&mut stream)).await {
            Some(Ok(TrafficClass::HealthCheck)) => {
                connection::serve(stream, permit, self.security, self.health).await;
            }
            Some(Ok(TrafficClass::Main)) => {
                let slot = permit.run(self.handover.reserve()).await;
                if let (Some(Ok(slot)), Ok(stream)) = (slot, stream.into_std()) {
                    slot.send((stream, permit));
                }
            }
            Some(Err(_)) | None => {}
        }
    }
}

async fn read_traffic_class(stream: &mut TcpStream) -> io::Result<TrafficClass> {
    stream.set_nodelay(true)?;
    let mut first_byte = [0];
    match stream.peek(&mut first_byte).await? {
        0 => Err(io::ErrorKind::UnexpectedEof.into()),
        _ if first_byte == [HEALTH_CHECK_PREFIX] => {
            stream.read_u8().await.map(|_| TrafficClass::HealthCheck)
        }
        _ => Ok(TrafficClass::Main),
    }
}
