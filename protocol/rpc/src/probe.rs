//! The HTTP endpoints that Kubernetes probes.

use std::convert::Infallible;
use std::io;
use std::sync::Arc;

use bytes::Bytes;
use http_body_util::Full;
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::server::conn::http1;
use hyper::{Response, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use crate::bind::accept;
use crate::lobby::Lobby;

/// The least that hyper allows.
const MAX_REQUEST_BYTES: usize = 8 << 10;

/// Answers `/livez` with 200, and `/readyz` with 200 or with 503 and `ready`'s reason, until `stop`.
pub async fn serve(
    listener: std::net::TcpListener,
    ready: impl Fn() -> Result<(), String> + Send + Sync + 'static,
    stop: CancellationToken,
) -> io::Result<()> {
    listener.set_nonblocking(true)?;
    let listener = tokio::net::TcpListener::from_std(listener)?;
    let ready = Arc::new(ready);
    let mut lobby = Lobby::default();
    let mut connections = JoinSet::new();
    while let Some(stream) = stop.run_until_cancelled(accept(&listener)).await {
        while connections.try_join_next().is_some() {}
        let (ready, mut ticket) = (ready.clone(), lobby.enter());
        let service = hyper::service::service_fn(move |request: hyper::Request<_>| {
            std::future::ready(Ok::<_, Infallible>(answer(request.uri().path(), &*ready)))
        });
        let connection = http1::Builder::new()
            .max_buf_size(MAX_REQUEST_BYTES)
            .keep_alive(false)
            .half_close(true)
            .serve_connection(TokioIo::new(stream), service);
        connections.spawn(async move { ticket.during(connection).await });
    }
    Ok(())
}

fn answer(path: &str, ready: impl Fn() -> Result<(), String>) -> Response<Full<Bytes>> {
    let outcome = match path {
        "/livez" => Ok(()),
        "/readyz" => ready().map_err(|reason| (StatusCode::SERVICE_UNAVAILABLE, reason)),
        _ => Err((StatusCode::NOT_FOUND, "try /readyz or /livez".to_owned())),
    };
    let (status, text) = outcome.err().unwrap_or((StatusCode::OK, "ok".to_owned()));
    let mut response = Response::new(Full::from(text + "\n"));
    *response.status_mut() = status;
    let plain_text = HeaderValue::from_static("text/plain; charset=utf-8");
    response.headers_mut().insert(CONTENT_TYPE, plain_text);
    response
}
