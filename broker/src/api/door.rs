//! Accepting clients: the TLS handshake, and who they are.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use millrace_cluster::access::{check_user_name, fingerprint};
use millrace_rpc::{Lobby, TLS_READ_BYTES, Ticket};
use tokio::io::{AsyncRead, AsyncWrite, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio_rustls::TlsAcceptor;

use super::caller::{Caller, Identity, Proof, note_failure};
use super::connection::{self, Budgets};
use super::frames::Frames;
use super::sasl::Login;
use super::sending::Sending;
use crate::listener::Listener;
use crate::node::Node;
use crate::{Authentication, Error};

/// After a failed accept, which mostly means that no file descriptor is free.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);
/// For TLS and SASL together.
pub(super) const MAX_LOGIN: Duration = Duration::from_secs(10);

pub(super) type Reader = Box<dyn AsyncRead + Send + Unpin>;
pub(super) type Writer = Box<dyn AsyncWrite + Send + Unpin>;

/// One listener's. The limits are shared with the others.
struct Door {
    node: Arc<Node>,
    listener: Arc<Listener>,
    budgets: Budgets,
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
    let (connections, budgets) = (Arc::new(Semaphore::new(max_connections)), Budgets::new());
    // These two leave a quarter of the connections to those who have said who they are.
    let anonymous = Arc::new(Semaphore::new(max_connections / 2));
    let capacity = (max_connections / 4 / listeners.len()).max(1);
    let is_guarded = listeners.iter().any(|(it, _)| it.authentication != Authentication::None);
    for (listener, socket) in listeners {
        let door = Door {
            node: node.clone(),
            listener: Arc::new(listener),
            budgets: budgets.clone(),
            connections: connections.clone(),
            anonymous: anonymous.clone(),
            max_connections,
            is_guarded,
        };
        node.spawn(Arc::new(door).accept(socket, Lobby::new(capacity, MAX_LOGIN)));
    }
}

impl Door {
    async fn accept(self: Arc<Self>, socket: std::net::TcpListener, mut lobby: Lobby) {
        let socket = match TcpListener::from_std(socket) {
            Ok(socket) => socket,
            Err(cause) => return self.node.fail(Error::io("accept clients")(cause)),
        };
        loop {
            let (stream, peer) = match socket.accept().await {
                Ok(accepted) => accepted,
                Err(error) => {
                    tracing::warn!(%error, "cannot accept a client");
                    tokio::time::sleep(ACCEPT_PAUSE).await;
                    continue;
                }
            };
            // Its copy of the state may be stale: the client is better off with another broker.
            if self.node.member(&self.node.state()).is_none() {
                continue;
            }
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
            let serving = self.clone().serve(stream, peer, lobby.enter());
            self.node.spawn(async move { (serving.await, permit, place).0 });
        }
    }

    async fn serve(self: Arc<Self>, stream: TcpStream, peer: SocketAddr, mut ticket: Ticket) {
        _ = stream.set_nodelay(true);
        // Boxed, so that a connection does not carry the handshakes' state for life.
        let Some(admitted) = ticket.during(Box::pin(self.admit(stream, peer))).await else {
            return tracing::debug!(%peer, "a client took too long to say who it is");
        };
        drop(ticket);
        let Some((frames, sending, identity)) = admitted else { return };
        let caller = Caller::new(self.listener.clone(), peer, identity, self.is_guarded);
        connection::serve(self.node.clone(), frames, sending, caller, &self.budgets).await;
    }

    async fn admit(
        &self,
        stream: TcpStream,
        peer: SocketAddr,
    ) -> Option<(Frames<Reader>, Sending, Identity)> {
        let refuse = |reason: &dyn std::fmt::Display, user: &str| {
            note_failure(&self.listener, peer, user, reason)
        };
        let (reader, writer, certificate) = match self.secure(stream).await {
            Ok(secured) => secured,
            Err(error) if error.kind() == io::ErrorKind::InvalidData => {
                refuse(&format_args!("the TLS handshake: {error}"), "");
                return None;
            }
            Err(_) => return None,
        };
        let mut frames = Frames::new(reader, self.budgets.requests.clone());
        let mut sending = Sending::new(writer, &self.budgets.answers);
        let identity = match self.listener.authentication {
            Authentication::None => Identity::anonymous(),
            Authentication::Scram => {
                let (node, listener) = (&*self.node, &*self.listener);
                Login { node, listener, peer, frames: &mut frames, sending: &mut sending }
                    .first()
                    .await?
            }
            Authentication::MutualTls { only_declared, .. } => {
                let certificate = certificate?;
                let user = user_of(&certificate).inspect_err(|reason| refuse(reason, "")).ok()?;
                let proof = match only_declared {
                    true => Proof::Certificate(fingerprint(&certificate)),
                    false => Proof::Final,
                };
                let identity = Identity { user, proof };
                if !identity.holds(&self.node.state()) {
                    refuse(&"the certificate is not one that its user holds now", &identity.user);
                    return None;
                }
                identity
            }
        };
        Some((frames, sending, identity))
    }

    /// Also gives the client's certificate, verified.
    async fn secure(&self, stream: TcpStream) -> io::Result<(Reader, Writer, Option<Vec<u8>>)> {
        let Some(tls) = &self.listener.tls else {
            let (reader, writer) = stream.into_split();
            return Ok((Box::new(reader), Box::new(writer), None));
        };
        let stream = BufReader::with_capacity(TLS_READ_BYTES, stream);
        let stream = TlsAcceptor::from(tls.current()).accept(stream).await?;
        let certificate = stream.get_ref().1.peer_certificates().and_then(<[_]>::first);
        let certificate = certificate.map(|it| it.to_vec());
        let (reader, writer) = tokio::io::split(stream);
        Ok((Box::new(reader), Box::new(writer), certificate))
    }
}

fn user_of(certificate: &[u8]) -> Result<String, String> {
    let parsed = x509_parser::parse_x509_certificate(certificate);
    let (_, parsed) = parsed.map_err(|_| "the certificate cannot be read")?;
    let names: Vec<_> = parsed.subject().iter_common_name().map(|it| it.as_str()).collect();
    let [Ok(name)] = names[..] else {
        return Err("the certificate must have one common name".into());
    };
    check_user_name(name).map(|()| name.to_owned()).map_err(|error| error.to_string())
}
