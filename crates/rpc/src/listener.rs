//! One port, two lanes.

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
use crate::lobby::{HandshakeLimiter, HandshakePermit};
use crate::{CHECK_LANE_MARK, Security, TrafficClass, connection};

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
    /// Needs no runtime. Port 0 picks a free port.
    pub fn bind(address: SocketAddr) -> Result<GrpcListener, BindError> {
        let socket = bind_tcp(address)?;
        let address = socket.local_addr().map_err(|cause| BindError::Other { address, cause })?;
        Ok(GrpcListener { socket, address })
    }

    pub fn local_addr(&self) -> SocketAddr {
        self.address
    }

    /// Serves `main` on the caller's runtime, and `check` on a thread of its own, which also
    /// accepts for both. So `check` must never wait for anything that the main runtime holds.
    ///
    /// On `stop`, or when dropped, it closes the port and every connection without waiting for
    /// requests. It fails only if the thread cannot run.
    pub async fn serve(
        self,
        security: Security,
        main: impl GrpcService,
        check: impl GrpcService,
        stop: CancellationToken,
    ) -> io::Result<()> {
        let stop = stop.child_token();
        let _stop_when_dropped = stop.clone().drop_guard();
        let (handover, mut arrivals) = mpsc::channel(HANDOVER_CAPACITY);
        let (report, outcome) = oneshot::channel();
        let door = Door { security: security.clone(), check, handover };
        thread::Builder::new().name("health-checks".into()).spawn(move || {
            // The runtime is dropped, and its sockets with it, before the report is sent.
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
            let ended = runtime.and_then(|runtime| runtime.block_on(door.run(self.socket, stop)));
            let _ = report.send(ended);
        })?;

        let mut connections = JoinSet::new();
        // The channel closes when the thread ends.
        while let Some((stream, ticket)) = arrivals.recv().await {
            while connections.try_join_next().is_some() {}
            if let Ok(stream) = TcpStream::from_std(stream) {
                connections.spawn(connection::serve(
                    stream,
                    ticket,
                    security.clone(),
                    main.clone(),
                ));
            }
        }
        connections.shutdown().await;
        outcome.await.unwrap_or_else(|_| Err(io::Error::other("the health check thread panicked")))
    }
}

/// What the check thread does with each new connection.
#[derive(Clone)]
struct Door<S> {
    security: Security,
    check: S,
    handover: mpsc::Sender<(std::net::TcpStream, HandshakePermit)>,
}

impl<S: GrpcService> Door<S> {
    async fn run(self, socket: std::net::TcpListener, stop: CancellationToken) -> io::Result<()> {
        let listener = TcpListener::from_std(socket)?;
        let mut lobby = HandshakeLimiter::default();
        while let Some(stream) = stop.run_until_cancelled(accept(&listener)).await {
            tokio::spawn(self.clone().admit(stream, lobby.admit()));
        }
        Ok(())
    }

    async fn admit(self, mut stream: TcpStream, mut ticket: HandshakePermit) {
        match ticket.run(read_lane(&mut stream)).await {
            Some(Ok(TrafficClass::HealthCheck)) => {
                connection::serve(stream, ticket, self.security, self.check).await;
            }
            Some(Ok(TrafficClass::Main)) => {
                let place = ticket.run(self.handover.reserve()).await;
                if let (Some(Ok(place)), Ok(stream)) = (place, stream.into_std()) {
                    place.send((stream, ticket));
                }
            }
            Some(Err(_)) | None => {}
        }
    }
}

async fn read_lane(stream: &mut TcpStream) -> io::Result<TrafficClass> {
    stream.set_nodelay(true)?;
    let mut first = [0];
    match stream.peek(&mut first).await? {
        0 => Err(io::ErrorKind::UnexpectedEof.into()),
        _ if first == [CHECK_LANE_MARK] => {
            stream.read_u8().await.map(|_| TrafficClass::HealthCheck)
        }
        _ => Ok(TrafficClass::Main),
    }
}
