//! Keeps track of when the listeners' certificates expire, for status and metrics.

use std::sync::Arc;
use std::time::Duration;

use millrace_ids::Timestamp;
use millrace_rpc::Reloadable;
use parking_lot::Mutex;

use crate::disk::unblock;
use crate::listener::{Listener, Tls};
use crate::node::Node;

const RELOAD_INTERVAL: Duration = Duration::from_secs(2);

#[derive(Debug)]
pub(crate) struct CertificateExpiry {
    certificates: Vec<(String, Arc<Reloadable<Tls>>)>,
    /// By the listener's name. Health checks read this, and so touch no file.
    expiries: Mutex<Vec<(String, Timestamp)>>,
}

impl CertificateExpiry {
    pub(crate) fn new<'a>(listeners: impl Iterator<Item = &'a Listener>) -> CertificateExpiry {
        let certificates = listeners.filter_map(|it| Some((it.name.clone(), it.tls.clone()?)));
        CertificateExpiry { certificates: certificates.collect(), expiries: Mutex::default() }
    }

    pub(crate) fn expiries(&self) -> Vec<(String, Timestamp)> {
        self.expiries.lock().clone()
    }

    pub(crate) fn expired_listeners(&self, now: Timestamp) -> Vec<String> {
        let expired = self.expiries().into_iter().filter(|(_, expires)| *expires < now);
        expired.map(|(listener, _)| listener).collect()
    }

    fn reload(&self) {
        let certificates = self.certificates.iter();
        let expiries =
            certificates.filter_map(|(name, tls)| Some((name.clone(), tls.current().expires?)));
        let expiries = expiries.collect();
        *self.expiries.lock() = expiries;
    }
}

/// Notices a renewal even while no client connects.
pub(crate) async fn keep_current(node: Arc<Node>) {
    while !node.certificates.certificates.is_empty() {
        let node = node.clone();
        unblock(move || node.certificates.reload()).await;
        tokio::time::sleep(RELOAD_INTERVAL).await;
    }
}
