//! Accepts clients' TCP connections, and hands them to the server.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use millrace_broker_runtime::memory::CONNECTION_BYTES;
use millrace_broker_runtime::{Error, Foundation, Supervisor};
use millrace_rpc::{HandshakeLimiter, HandshakePermit};
use socket2::SockRef;
use tokio::net::{TcpListener, TcpStream};

use super::admission::ConnectionPermit;
use super::listener::{BoundListener, Listener};
use super::sasl_exchange::AUTHENTICATION_TIMEOUT;
use super::server::KafkaServer;
use super::stream::{ReadHalf, WriteHalf};

/// The pause after a failed accept, which usually means that no file descriptor is free.
const ACCEPT_BACKOFF: Duration = Duration::from_millis(100);
/// What the kernel holds for a client that is made to wait, or that does not read.
const KERNEL_BUFFER_BYTES: usize = CONNECTION_BYTES / 4 * 3;

struct Acceptor {
    supervisor: Supervisor,
    server: Arc<KafkaServer>,
    listener: Arc<Listener>,
    handshakes: HandshakeLimiter,
}

/// Starts a task for each listener, which accepts clients until the broker halts.
pub(crate) fn accept_clients(
    server: &Arc<KafkaServer>,
    foundation: &Foundation,
    listeners: Vec<BoundListener>,
    max_connections: usize,
) {
    // The handshakes of all listeners together may take a quarter of the connections.
    let max_handshakes = (max_connections / 4 / listeners.len()).max(1);
    for BoundListener { listener, socket, .. } in listeners {
        if !foundation.memory.is_ample()
            && let Err(error) = limit_kernel_buffers(&socket)
        {
            tracing::warn!(%error, "cannot limit the kernel's buffers for clients");
        }
        let acceptor = Acceptor {
            supervisor: foundation.supervisor.clone(),
            server: server.clone(),
            listener,
            handshakes: HandshakeLimiter::new(max_handshakes, AUTHENTICATION_TIMEOUT),
        };
        foundation.supervisor.spawn(acceptor.run(socket));
    }
}

/// Linux lets each socket's buffers grow to megabytes, and charges them to the container. Accepted
/// sockets inherit these limits.
fn limit_kernel_buffers(listener: &std::net::TcpListener) -> io::Result<()> {
    let socket = SockRef::from(listener);
    // Linux doubles this size, for its own bookkeeping.
    socket.set_recv_buffer_size(KERNEL_BUFFER_BYTES / 2)?;
    // This does not limit the bytes in flight, so it does not slow a distant consumer. The kernel may
    // exceed it by one packet of 64 KiB.
    #[cfg(target_os = "linux")]
    socket.set_tcp_notsent_lowat(KERNEL_BUFFER_BYTES as u32 / 3)?;
    Ok(())
}

impl Acceptor {
    async fn run(mut self, socket: std::net::TcpListener) {
        let socket = match TcpListener::from_std(socket) {
            Ok(socket) => socket,
            Err(cause) => return self.supervisor.fail(Error::io("accept clients")(cause)),
        };
        loop {
            let (stream, peer) = self.accept(&socket).await;
            let Some(permit) = self.server.admit(&self.listener, peer) else { continue };
            let (server, listener) = (self.server.clone(), self.listener.clone());
            let handshake = self.handshakes.admit();
            self.supervisor.spawn(serve(server, listener, stream, peer, permit, handshake));
        }
    }

    async fn accept(&self, socket: &TcpListener) -> (TcpStream, SocketAddr) {
        let mut has_warned = false;
        loop {
            match socket.accept().await {
                Ok(accepted) => return accepted,
                Err(error) if !has_warned => tracing::warn!(%error, "cannot accept a client"),
                Err(_) => {}
            }
            has_warned = true;
            self.supervisor.runtime().sleep(ACCEPT_BACKOFF).await;
        }
    }
}

async fn serve(
    server: Arc<KafkaServer>,
    listener: Arc<Listener>,
    stream: TcpStream,
    peer: SocketAddr,
    permit: ConnectionPermit,
    mut handshake_permit: HandshakePermit,
) {
    _ = stream.set_nodelay(true);
    let (server, listener) = (&*server, &listener);
    let handshake =
        async move { handshake_permit.run(server.handshake(listener, peer, stream, split)).await };
    server.serve_admitted(listener, peer, permit, Box::pin(handshake)).await;
}

/// Unlike those of other streams, these halves share no lock.
fn split(stream: TcpStream) -> (ReadHalf, WriteHalf) {
    let (reader, writer) = stream.into_split();
    (Box::new(reader), Box::new(writer))
}
