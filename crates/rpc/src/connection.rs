//! The server's end of one gRPC connection: the TLS handshake, and then HTTP/2.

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

use crate::handshake_limiter::HandshakePermit;
use crate::role::PeerRoles;
use crate::{
    FRAME_BYTES, GrpcService, KEEPALIVE_INTERVAL, KEEPALIVE_TIMEOUT, Security, TLS_READ_BYTES,
    WINDOW_BYTES,
};

const MAX_STREAMS: u32 = 1024;
const WARNING_INTERVAL: Duration = Duration::from_secs(10);

pub(crate) async fn serve(
    stream: TcpStream,
    mut permit: HandshakePermit,
    security: Security,
    service: impl GrpcService,
) {
    let Some(tls) = security.tls() else {
        return serve_http2(stream, permit, PeerRoles::ALL, service).await;
    };
    let peer = stream.peer_addr().ok().map(tracing::field::display);
    let stream = BufReader::with_capacity(TLS_READ_BYTES, stream);
    match permit.run(TlsAcceptor::from(tls.server).accept(stream)).await {
        Some(Ok(stream)) => {
            let certificate = stream.get_ref().1.peer_certificates().and_then(<[_]>::first);
            let roles = certificate.map(PeerRoles::from_certificate).unwrap_or_default();
            serve_http2(stream, permit, roles, service).await;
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
    mut permit: HandshakePermit,
    roles: PeerRoles,
    service: impl GrpcService,
) {
    let first_request = &Notify::new();
    let service =
        hyper::service::service_fn(move |mut request: hyper::Request<hyper::body::Incoming>| {
            first_request.notify_one();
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

    // Keepalive starts only after HTTP/2's own handshake, so the permit covers the time until the
    // first request. That comes at once, because a client connects only when it has a request to
    // send.
    let result = tokio::select! {
        biased;
        result = &mut connection => result,
        notified = permit.run(first_request.notified()) => {
            if notified.is_none() {
                return;
            }
            drop(permit);
            connection.await
        }
    };
    if let Err(error) = result {
        tracing::debug!(%error, "a gRPC connection ended");
    }
}

/// Limits the rate of warnings, because a misconfigured peer retries several times a second.
fn is_warning_due() -> bool {
    static LAST_WARNING: Mutex<Option<Instant>> = Mutex::new(None);
    let mut last_warning = LAST_WARNING.lock();
    let is_due = last_warning.is_none_or(|warned_at| warned_at.elapsed() >= WARNING_INTERVAL);
    if is_due {
        *last_warning = Some(Instant::now());
    }
    is_due
}
