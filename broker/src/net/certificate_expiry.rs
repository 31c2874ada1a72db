//! Keeps track of when the listeners' certificates expire, for status and metrics.

use std::sync::Arc;
use std::time::Duration;

use millrace_broker_runtime::Foundation;
use millrace_ids::Timestamp;

use super::listener::Listener;

const RELOAD_INTERVAL: Duration = Duration::from_secs(2);

/// Starts a task that notices a renewed certificate, even while no client connects.
pub(crate) fn track_certificate_expiry(foundation: &Foundation, listeners: &[Arc<Listener>]) {
    if listeners.iter().all(|listener| listener.tls.is_none()) {
        return;
    }
    let listeners = Arc::<[_]>::from(listeners);
    let (runtime, expiries) =
        (foundation.supervisor.runtime().clone(), foundation.certificates.clone());
    foundation.supervisor.spawn(async move {
        loop {
            let listeners = listeners.clone();
            expiries.set(runtime.run_blocking(move || read_expiries(&listeners)).await);
            runtime.sleep(RELOAD_INTERVAL).await;
        }
    });
}

fn read_expiries(listeners: &[Arc<Listener>]) -> Vec<(String, Timestamp)> {
    let expiry_of = |listener: &Arc<Listener>| {
        let expires = listener.tls.as_ref()?.current().expires?;
        Some((listener.name().to_owned(), expires))
    };
    listeners.iter().filter_map(expiry_of).collect()
}
