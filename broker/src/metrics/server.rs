//! Adds the server's metrics to the page that Prometheus scrapes.

use std::sync::Arc;

use millrace_broker_runtime::CertificateExpiries;
use millrace_ids::BrokerId;
use millrace_metrics::Page;
use millrace_metrics::catalog::broker::{CERTIFICATE_EXPIRY, MAX_CONNECTIONS};

use super::listener::ListenerMetrics;
use super::memory::MemoryMetrics;
use super::requests::RequestMetrics;

#[derive(Debug)]
pub(crate) struct ServerMetrics {
    pub(crate) broker_id: BrokerId,
    pub(crate) max_connections: usize,
    pub(crate) listeners: Vec<Arc<ListenerMetrics>>,
    pub(crate) certificates: Arc<CertificateExpiries>,
    pub(crate) memory: MemoryMetrics,
    pub(crate) requests: Arc<RequestMetrics>,
}

impl ServerMetrics {
    pub(crate) fn report(&self, page: &mut Page) {
        let id = self.broker_id;
        page.gauge(MAX_CONNECTIONS, [&id], self.max_connections as f64);
        for listener in &self.listeners {
            listener.report(id, page);
        }
        for (listener, expires) in self.certificates.get() {
            page.gauge(CERTIFICATE_EXPIRY, [&id, &listener], (expires.0 / 1000) as f64);
        }
        let connections = self.listeners.iter().map(|listener| listener.open_connections());
        self.memory.report(id, connections.sum(), page);
        self.requests.report(id, page);
    }
}
