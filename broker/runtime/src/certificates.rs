//! When the certificate of each TLS listener expires.

use millrace_ids::Timestamp;
use parking_lot::Mutex;

/// The server keeps the times current. Health checks read them from here, and so touch no file.
#[derive(Debug, Default)]
pub struct CertificateExpiries(Mutex<Vec<(String, Timestamp)>>);

impl CertificateExpiries {
    /// Returns each listener's name, with the time at which its certificate expires.
    pub fn get(&self) -> Vec<(String, Timestamp)> {
        self.0.lock().clone()
    }

    pub fn set(&self, expiries: Vec<(String, Timestamp)>) {
        *self.0.lock() = expiries;
    }

    pub(crate) fn expired_listeners(&self, now: Timestamp) -> Vec<String> {
        let expired = self.get().into_iter().filter(|(_, expires)| *expires < now);
        expired.map(|(listener, _)| listener).collect()
    }
}
