//! Binding TCP ports and accepting connections.

use std::io;
use std::net::{SocketAddr, TcpListener};
use std::time::Duration;

use socket2::{Domain, Socket, Type};

/// After a failover every client reconnects at once. The kernel caps this at `somaxconn`.
const BACKLOG: i32 = 4096;
const ACCEPT_BACKOFF: Duration = Duration::from_millis(100);

#[derive(Debug, thiserror::Error)]
pub enum BindError {
    #[error("cannot listen on {0}: the port is already in use")]
    InUse(SocketAddr),
    #[error("cannot listen on {0}: it is not an address of this machine")]
    NotLocal(SocketAddr),
    #[error("cannot listen on {address}: {cause}")]
    Other { address: SocketAddr, cause: io::Error },
}

/// Binds a listener, which a restarted process can bind again at once. Port 0 picks a free port.
///
/// The listener is non-blocking, as `tokio::net::TcpListener::from_std` requires.
pub fn bind_tcp(address: SocketAddr) -> Result<TcpListener, BindError> {
    let bind = || -> io::Result<TcpListener> {
        let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
        socket.set_reuse_address(true)?;
        socket.set_nonblocking(true)?;
        socket.bind(&address.into())?;
        socket.listen(BACKLOG)?;
        Ok(socket.into())
    };
    bind().map_err(|cause| match cause.kind() {
        io::ErrorKind::AddrInUse => BindError::InUse(address),
        io::ErrorKind::AddrNotAvailable => BindError::NotLocal(address),
        _ => BindError::Other { address, cause },
    })
}

/// Accepts the next connection, and retries after errors. A shortage of file descriptors is
/// temporary, and must not close the port.
pub(crate) async fn accept(listener: &tokio::net::TcpListener) -> tokio::net::TcpStream {
    let mut has_warned = false;
    loop {
        match listener.accept().await {
            Ok((stream, _)) => return stream,
            Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
            Err(error) => {
                if !has_warned {
                    has_warned = true;
                    tracing::warn!(%error, "cannot accept connections");
                }
                tokio::time::sleep(ACCEPT_BACKOFF).await;
            }
        }
    }
}
