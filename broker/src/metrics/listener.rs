//! The counters of one listener.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use millrace_ids::BrokerId;
use millrace_metrics::catalog::broker::{
    AUTHENTICATION_FAILURES, AUTHORIZATION_DENIALS, CONNECTIONS,
};
use millrace_metrics::{Counter, Page};

#[derive(Debug, Default)]
pub(crate) struct ListenerMetrics {
    pub(crate) name: String,
    pub(crate) authentication_failures: Counter,
    pub(crate) authorization_denials: Counter,
    open_connections: AtomicUsize,
}

/// A connection counts as open until this is dropped.
pub(crate) struct OpenConnection<'a>(&'a ListenerMetrics);

impl ListenerMetrics {
    pub(crate) fn new(name: String) -> ListenerMetrics {
        ListenerMetrics { name, ..ListenerMetrics::default() }
    }

    pub(crate) fn count_connection(&self) -> OpenConnection<'_> {
        self.open_connections.fetch_add(1, Relaxed);
        OpenConnection(self)
    }

    pub(super) fn open_connections(&self) -> usize {
        self.open_connections.load(Relaxed)
    }

    pub(super) fn report(&self, broker: BrokerId, page: &mut Page) {
        let (failures, denials) =
            (self.authentication_failures.get(), self.authorization_denials.get());
        page.gauge(CONNECTIONS, [&broker, &self.name], self.open_connections() as f64);
        page.counter(AUTHENTICATION_FAILURES, [&broker, &self.name], failures as f64);
        page.counter(AUTHORIZATION_DENIALS, [&broker, &self.name], denials as f64);
    }
}

impl Drop for OpenConnection<'_> {
    fn drop(&mut self) {
        self.0.open_connections.fetch_sub(1, Relaxed);
    }
}
