//! The HTTP endpoints that Kubernetes probes and Prometheus scrapes.

use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use http_body_util::Full;
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::server::conn::http1;
use hyper::{Response, StatusCode};
use hyper_util::rt::TokioIo;
use millrace_metrics::{MetricsSource, ProcessMetrics};
use tokio::sync::Mutex;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use crate::Watchdog;
use crate::bind::accept;
use crate::handshake_limiter::HandshakeLimiter;

/// The smallest buffer that hyper allows.
const MAX_REQUEST_BYTES: usize = 8 << 10;
/// The endpoint is unauthenticated, so only one metrics page is rendered at a time, and it is
/// cached for this long.
const METRICS_CACHE_TTL: Duration = Duration::from_millis(500);

struct Endpoints<R> {
    ready: R,
    watchdog: Watchdog,
    metrics: MetricsSource,
    process: ProcessMetrics,
    /// The last metrics page, and when it was rendered.
    page: Mutex<Option<(Instant, Bytes)>>,
}

/// Serves `/metrics`, `/readyz` and `/livez` until `stop`. The two probes respond with 200, or with
/// 503 and the reason that `ready` or the watchdog gives.
pub async fn serve(
    listener: std::net::TcpListener,
    ready: impl Fn() -> Result<(), String> + Send + Sync + 'static,
    watchdog: Watchdog,
    metrics: MetricsSource,
    stop: CancellationToken,
) -> io::Result<()> {
    listener.set_nonblocking(true)?;
    let listener = tokio::net::TcpListener::from_std(listener)?;
    let process = ProcessMetrics::starting_now();
    let page = Mutex::default();
    let endpoints = Arc::new(Endpoints { ready, watchdog, metrics, process, page });
    let mut limiter = HandshakeLimiter::default();
    let mut connections = JoinSet::new();
    while let Some(stream) = stop.run_until_cancelled(accept(&listener)).await {
        while connections.try_join_next().is_some() {}
        let endpoints = endpoints.clone();
        let mut permit = limiter.admit();
        let service = hyper::service::service_fn(move |request: hyper::Request<_>| {
            let endpoints = endpoints.clone();
            let uri = request.uri().clone();
            async move { Ok::<_, Infallible>(endpoints.handle(uri.path()).await) }
        });
        let connection = http1::Builder::new()
            .max_buf_size(MAX_REQUEST_BYTES)
            .keep_alive(false)
            .half_close(true)
            .serve_connection(TokioIo::new(stream), service);
        connections.spawn(async move { permit.run(connection).await });
    }
    Ok(())
}

impl<R: Fn() -> Result<(), String>> Endpoints<R> {
    async fn handle(&self, path: &str) -> Response<Full<Bytes>> {
        let unavailable = |reason| (StatusCode::SERVICE_UNAVAILABLE, reason);
        let outcome = match path {
            "/metrics" => {
                return respond(
                    StatusCode::OK,
                    millrace_metrics::CONTENT_TYPE,
                    self.metrics_page().await,
                );
            }
            "/livez" => self.watchdog.check().map_err(unavailable),
            "/readyz" => (self.ready)().map_err(unavailable),
            _ => Err((StatusCode::NOT_FOUND, "try /metrics, /readyz or /livez".to_owned())),
        };
        let (status, text) = outcome.err().unwrap_or((StatusCode::OK, "ok".to_owned()));
        respond(status, "text/plain; charset=utf-8", (text + "\n").into())
    }

    async fn metrics_page(&self) -> Bytes {
        let mut cached = self.page.lock().await;
        if let Some((_, text)) =
            cached.as_ref().filter(|(rendered_at, _)| rendered_at.elapsed() < METRICS_CACHE_TTL)
        {
            return text.clone();
        }
        let mut page = (self.metrics)().await;
        let process = self.process;
        let text = tokio::task::spawn_blocking(move || {
            process.report(&mut page);
            Bytes::from(page.into_text())
        });
        // The task fails only while the runtime shuts down.
        let text = text.await.unwrap_or_default();
        *cached = Some((Instant::now(), text.clone()));
        text
    }
}

fn respond(status: StatusCode, content_type: &'static str, body: Bytes) -> Response<Full<Bytes>> {
    let mut response = Response::new(Full::new(body));
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}
