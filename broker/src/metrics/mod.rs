//! What a broker counts as it goes, and what it looks up when it is scraped.

mod memory;
mod requests;
mod topics;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use millrace_metadata::settings::{ThrottleDirection, throttle_bytes_per_second};
use millrace_metrics::catalog::broker::*;
use millrace_metrics::{Counter, Page};

pub(crate) use requests::Failing;
pub(crate) use topics::Traffic;

use crate::lag;
use crate::listener::Listener;
use crate::node::Node;

#[derive(Debug, Default)]
pub(crate) struct Metrics {
    pub(crate) requests: requests::Requests,
    pub(crate) topics: topics::Topics,
    pub(crate) sent: Replicated,
    pub(crate) received: Replicated,
    /// 0 until it is measured.
    pub(crate) volume_bytes: AtomicU64,
    pub(crate) first_unread: lag::Memo,
    listeners: Vec<(String, Arc<Visits>)>,
    max_connections: usize,
}

#[derive(Debug, Default)]
pub(crate) struct Replicated {
    pub(crate) bytes: Counter,
    pub(crate) throttled_bytes: Counter,
}

/// One listener's.
#[derive(Debug, Default)]
pub(crate) struct Visits {
    pub(crate) authentication_failures: Counter,
    pub(crate) denials: Counter,
    open: AtomicU64,
}

/// A connection counts as open until this is dropped.
pub(crate) struct Visit<'a>(&'a Visits);

pub(crate) async fn gather(node: &Arc<Node>, is_ready: bool) -> Page {
    let (mut page, metrics, id) = (Page::default(), &node.metrics, node.id);
    page.gauge(READY, [&id], is_ready.into());
    page.gauge(COORDINATOR_REACHABLE, [&id], (!node.contact.is_lost(node.clock.now())).into());
    page.gauge(MAX_CONNECTIONS, [&id], metrics.max_connections as f64);
    for (name, visits) in &metrics.listeners {
        page.gauge(CONNECTIONS, [&id, name], visits.open.load(Relaxed) as f64);
        let failures = visits.authentication_failures.get();
        page.counter(AUTHENTICATION_FAILURES, [&id, name], failures as f64);
        page.counter(AUTHORIZATION_DENIALS, [&id, name], visits.denials.get() as f64);
    }
    for (listener, expires) in node.certificates.expiries() {
        page.gauge(CERTIFICATE_EXPIRY, [&id, &listener], (expires.0 / 1000) as f64);
    }
    for (name, direction, replicated) in [
        ("sent", ThrottleDirection::Sending, &metrics.sent),
        ("received", ThrottleDirection::Receiving, &metrics.received),
    ] {
        page.counter(REPLICATION_BYTES, [&id, &name], replicated.bytes.get() as f64);
        page.counter(THROTTLED_BYTES, [&id, &name], replicated.throttled_bytes.get() as f64);
        let rate = throttle_bytes_per_second(&node.state(), id, direction);
        page.gauge(THROTTLE, [&id, &name], rate.get() as f64);
    }
    if let size_bytes @ 1.. = metrics.volume_bytes.load(Relaxed) {
        page.gauge(VOLUME_SIZE, [&id], size_bytes as f64);
        page.gauge(VOLUME_AVAILABLE, [&id], node.room.left_bytes() as f64);
    }
    page.histogram(DISK_WRITE_DURATION, [&id], &node.disk.write_durations);
    memory::report(node, &mut page);
    metrics.requests.report(id, &mut page);
    metrics.topics.report(node, &mut page).await;
    node.mirrors.report(id, &mut page);
    node.repairs.report(node, &mut page);
    lag::report(node, &mut page).await;
    page
}

impl Metrics {
    pub(crate) fn new<'a>(
        listeners: impl Iterator<Item = &'a Listener>,
        max_connections: usize,
    ) -> Metrics {
        let listeners = listeners.map(|it| (it.name.clone(), it.visits.clone())).collect();
        Metrics { listeners, max_connections, ..Metrics::default() }
    }
}

impl Visits {
    pub(crate) fn enter(&self) -> Visit<'_> {
        self.open.fetch_add(1, Relaxed);
        Visit(self)
    }
}

impl Drop for Visit<'_> {
    fn drop(&mut self) {
        self.0.open.fetch_sub(1, Relaxed);
    }
}
