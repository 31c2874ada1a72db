//! Accepting clients: the TLS handshake, and who they are.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use millrace_rpc::{HandshakeLimiter, HandshakePermit, Reloadable, TLS_READ_BYTES};
use socket2::SockRef;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio_rustls::TlsAcceptor;

use super::caller::{Caller, Identity, note_failure};
use super::certificate::{Examiner, Refusal};
use super::connection;
use super::frames::Frames;
use super::metering::Accounts;
use super::sasl::Login;
use super::sending::Sending;
use crate::listener::Listener;
use crate::memory::CONNECTION_BYTES;
use crate::node::Node;
use crate::{Authentication, Error};

/// After a failed accept, which mostly means that no file descriptor is free.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);
/// Of what a refused client goes on sending.
const MAX_IGNORED_BYTES: u64 = 64 << 10;
/// What the kernel holds for a client that is made to wait, or that does not read.
const KERNEL_BUFFER_BYTES: usize = CONNECTION_BYTES / 4 * 3;
/// For TLS and SASL together.
pub(super) const MAX_LOGIN: Duration = Duration::from_secs(10);

pub(super) type Reader = Box<dyn AsyncRead + Send + Unpin>;
pub(super) type Writer = Box<dyn AsyncWrite + Send + Unpin>;

/// One listener's. The limits are shared with the others.
struct Door {
    node: Arc<Node>,
    listener: Arc<Listener>,
    accounts: Accounts,
    connections: Arc<Semaphore>,
    anonymous: Arc<Semaphore>,
    max_connections: usize,
    /// Whether any of this broker's listeners authenticates.
    is_guarded: bool,
}

pub(crate) fn accept_clients(
    node: &Arc<Node>,
    listeners: Vec<(Listener, std::net::TcpListener)>,
    max_connections: usize,
) {
    let (connections, accounts) = (Arc::new(Semaphore::new(max_connections)), Accounts::default());
    // These two leave a quarter of the connections to those who have said who they are.
    let anonymous = Arc::new(Semaphore::new(max_connections / 2));
    let capacity = (max_connections / 4 / listeners.len()).max(1);
    let is_guarded = listeners.iter().any(|(it, _)| it.authentication != Authentication::None);
    for (listener, socket) in listeners {
        let door = Door {
            node: node.clone(),
            listener: Arc::new(listener),
            accounts: accounts.clone(),
            connections: connections.clone(),
            anonymous: anonymous.clone(),
            max_connections,
            is_guarded,
        };
        node.spawn(Arc::new(door).accept(socket, HandshakeLimiter::new(capacity, MAX_LOGIN)));
    }
}

/// Linux lets each socket's buffers grow to megabytes, and charges them to the container. Accepted
/// sockets inherit these limits.
fn limit_kernel_buffers(listener: &std::net::TcpListener) -> io::Result<()> {
    let socket = SockRef::from(listener);
    // Linux doubles this, for its own bookkeeping.
    socket.set_recv_buffer_size(KERNEL_BUFFER_BYTES / 2)?;
    // This leaves alone what is in flight, so a distant consumer is as fast as without it. The kernel
    // may exceed it by one packet of 64 KiB.
    #[cfg(target_os = "linux")]
    socket.set_tcp_notsent_lowat(KERNEL_BUFFER_BYTES as u32 / 3)?;
    Ok(())
}

impl Door {
    async fn accept(self: Arc<Self>, socket: std::net::TcpListener, mut lobby: HandshakeLimiter) {
        if !self.node.memory.is_ample()
            && let Err(error) = limit_kernel_buffers(&socket)
        {
            tracing::warn!(%error, "cannot limit the kernel's buffers for clients");
        }
        let socket = match TcpListener::from_std(socket) {
            Ok(socket) => socket,
            Err(cause) => return self.node.fail(Error::io("accept clients")(cause)),
        };
        let mut has_warned = false;
        loop {
            let (stream, peer) = match socket.accept().await {
                Ok(accepted) => accepted,
                Err(error) => {
                    if !std::mem::replace(&mut has_warned, true) {
                        tracing::warn!(%error, "cannot accept a client");
                    }
                    tokio::time::sleep(ACCEPT_PAUSE).await;
                    continue;
                }
            };
            has_warned = false;
            // Its copy of the state may be stale: the client is better off with another broker.
            if self.node.member(&self.node.state()).is_none() {
                continue;
            }
            let Some(end) = self.node.contact.clients.admit() else { continue };
            let Ok(permit) = self.connections.clone().try_acquire_owned() else {
                tracing::warn!(%peer, "refusing a client: {} are connected", self.max_connections);
                continue;
            };
            let is_anonymous =
                self.is_guarded && self.listener.authentication == Authentication::None;
            let Ok(place) =
                is_anonymous.then(|| self.anonymous.clone().try_acquire_owned()).transpose()
            else {
                tracing::warn!(%peer, "refusing a client: half of all places hold anonymous ones");
                continue;
            };
            let serving = self.clone().serve(stream, peer, lobby.admit());
            self.node.spawn_until(&end, async move { (serving.await, permit, place).0 });
        }
    }

    async fn serve(
        self: Arc<Self>,
        stream: TcpStream,
        peer: SocketAddr,
        mut ticket: HandshakePermit,
    ) {
        let _visit = self.listener.visits.enter();
        _ = stream.set_nodelay(true);
        // Boxed, so that a connection does not carry the handshakes' state for life.
        let Some(admitted) = ticket.run(Box::pin(self.admit(stream, peer))).await else {
            return tracing::debug!(%peer, "a client took too long to say who it is");
        };
        drop(ticket);
        let Some((frames, sending, identity)) = admitted else { return };
        let caller = Caller::new(self.listener.clone(), peer, identity, self.is_guarded);
        connection::serve(self.node.clone(), frames, sending, caller, self.accounts.clone()).await;
    }

    async fn admit(
        &self,
        stream: TcpStream,
        peer: SocketAddr,
    ) -> Option<(Frames<Reader>, Sending, Identity)> {
        let (reader, writer, certified) = self.secure(stream, peer).await?;
        let (memory, pools) = (&self.node.memory, &self.node.pools);
        let mut frames = Frames::new(reader, pools.requests.clone(), memory.max_request_bytes());
        let mut sending = Sending::new(writer, &pools.responses, memory.response_overdraft_bytes);
        let identity = match self.listener.authentication {
            Authentication::None => Identity::anonymous(),
            Authentication::Scram => {
                let (node, listener) = (&*self.node, &*self.listener);
                Login { node, listener, peer, frames: &mut frames, sending: &mut sending }
                    .first()
                    .await?
            }
            Authentication::MutualTls { .. } => certified?,
        };
        Some((frames, sending, identity))
    }

    /// Also gives whom the client's certificate has proved it to be.
    async fn secure(
        &self,
        stream: TcpStream,
        peer: SocketAddr,
    ) -> Option<(Reader, Writer, Option<Identity>)> {
        let Some(mut tls) = self.listener.tls.as_deref().map(Reloadable::current) else {
            let (reader, writer) = stream.into_split();
            return Some((Box::new(reader), Box::new(writer), None));
        };
        let mut examiner = None;
        if let Authentication::MutualTls { only_declared, .. } = self.listener.authentication {
            let declared = only_declared.then(|| self.node.state());
            tls.clients = examiner.insert(Arc::new(Examiner::new(tls.clients, declared))).clone();
        }
        let stream = BufReader::with_capacity(TLS_READ_BYTES, stream);
        let accepted = TlsAcceptor::from(tls.into_config()).accept(stream).into_fallible().await;
        let mut stream = match (accepted, examiner.as_ref().and_then(|it| it.outcome.get())) {
            (Ok(stream), outcome) => {
                let (reader, writer) = tokio::io::split(stream);
                let identity = outcome.and_then(|it| it.as_ref().ok()).cloned();
                return Some((Box::new(reader), Box::new(writer), identity));
            }
            (Err((_, stream)), Some(Err(Refusal { user, reason }))) => {
                note_failure(&self.listener, peer, user, reason);
                stream
            }
            (Err((error, stream)), _) if error.kind() == io::ErrorKind::InvalidData => {
                note_failure(&self.listener, peer, "", &format!("the TLS handshake: {error}"));
                stream
            }
            (Err(_), _) => return None,
        };
        // Closing with its first request unread would reset the connection, and lose the alert.
        _ = stream.shutdown().await;
        _ = tokio::io::copy(&mut stream.take(MAX_IGNORED_BYTES), &mut tokio::io::sink()).await;
        None
    }
}
