//! The server's end of one connection.

use std::io::ErrorKind;
use std::pin::pin;
use std::time::{Duration, Instant};

use hyper::server::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, BufReader};
use tokio::net::TcpStream;
use tokio::sync::Notify;
use tokio_rustls::TlsAcceptor;
use tower::ServiceExt;

use crate::lobby::HandshakePermit;
use crate::role::PeerRoles;
use crate::{
    FRAME_BYTES, GrpcService, KEEPALIVE_INTERVAL, KEEPALIVE_TIMEOUT, Security, TLS_READ_BYTES,
    WINDOW_BYTES,
};

const MAX_STREAMS: u32 = 1024;
const WARNING_INTERVAL: Duration = Duration::from_secs(10);

pub(crate) async fn serve(
    stream: TcpStream,
    mut ticket: HandshakePermit,
    security: Security,
    service: impl GrpcService,
) {
    let Some(tls) = security.tls() else {
        return serve_http2(stream, ticket, PeerRoles::ALL, service).await;
    };
    let peer = stream.peer_addr().ok().map(tracing::field::display);
    let stream = BufReader::with_capacity(TLS_READ_BYTES, stream);
    match ticket.run(TlsAcceptor::from(tls.server).accept(stream)).await {
        Some(Ok(stream)) => {
            let certificate = stream.get_ref().1.peer_certificates().and_then(<[_]>::first);
            let roles = certificate.map(PeerRoles::named_by).unwrap_or_default();
            serve_http2(stream, ticket, roles, service).await;
        }
        Some(Err(error)) if error.kind() == ErrorKind::InvalidData && is_warning_due() => {
            tracing::warn!(peer, %error, "a TLS handshake failed");
        }
        Some(Err(error)) => tracing::debug!(peer, %error, "a TLS handshake failed"),
        None => tracing::debug!(peer, "a TLS handshake took too long"),
    }
}

async fn serve_http2(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    mut ticket: HandshakePermit,
    roles: PeerRoles,
    service: impl GrpcService,
) {
    let asked = &Notify::new();
    let service =
        hyper::service::service_fn(move |mut request: hyper::Request<hyper::body::Incoming>| {
            asked.notify_one();
            request.extensions_mut().insert(roles);
            service.clone().oneshot(request.map(tonic::body::Body::new))
        });
    let connection = http2::Builder::new(TokioExecutor::new())
        .timer(TokioTimer::new())
        .keep_alive_interval(KEEPALIVE_INTERVAL)
        .keep_alive_timeout(KEEPALIVE_TIMEOUT)
        .max_frame_size(FRAME_BYTES)
        .initial_stream_window_size(WINDOW_BYTES)
        .initial_connection_window_size(WINDOW_BYTES)
        .max_concurrent_streams(MAX_STREAMS)
        // After a stall, many requests that their callers gave up on arrive together.
        .max_pending_accept_reset_streams(MAX_STREAMS as usize)
        .serve_connection(TokioIo::new(stream), service);
    let mut connection = pin!(connection);

    // Keepalive starts only after HTTP/2's own handshake, so the ticket covers the time until the
    // first request. A dialer connects only when it has one.
    let ended = tokio::select! {
        biased;
        ended = &mut connection => ended,
        asked = ticket.run(asked.notified()) => {
            if asked.is_none() {
                return;
            }
            drop(ticket);
            connection.await
        }
    };
    if let Err(error) = ended {
        tracing::debug!(%error, "a gRPC connection ended");
    }
}

/// A misconfigured peer retries several times a second.
fn is_warning_due() -> bool {
    static LAST: Mutex<Option<Instant>> = Mutex::new(None);
    let mut last = LAST.lock();
    let is_due = last.is_none_or(|at| at.elapsed() >= WARNING_INTERVAL);
    if is_due {
        *last = Some(Instant::now());
    }
    is_due
}
