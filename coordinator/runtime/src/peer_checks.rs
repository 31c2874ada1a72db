//! The parts of a health check that are the same for a broker and for the active coordinator.

use std::error::Error;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use millrace_coordinator_core::{CheckOutcome, MAX_MISSED_CHECKS};
use millrace_rpc::{Network, describe_status, is_connection_refused};
use millrace_runtime::Runtime;
use tonic::{Code, Response, Status};

/// An idle connection is replaced this often, because a machine that loses power closes nothing.
const IDLE_CONNECTION_LIFETIME: Duration = Duration::from_secs(10);

/// Awaits a health check and classifies its result. Returns `None` if the peer did not respond.
///
/// A check counts as missed after one `interval`. The wait is longer, because a late response still
/// shows that the peer is alive.
pub(crate) async fn check_outcome<T>(
    runtime: &dyn Runtime,
    interval: Duration,
    check: impl Future<Output = Result<Response<T>, Status>>,
) -> Option<CheckOutcome<T>> {
    let status = match runtime.timeout(interval * MAX_MISSED_CHECKS, check).await.ok()? {
        Ok(response) => return Some(CheckOutcome::Responded(response.into_inner())),
        Err(status) => status,
    };
    tracing::debug!(cause = describe_status(&status), "a health check failed");
    let is_transport_error = status.source().is_some();
    if is_transport_error {
        return is_connection_refused(&status).then_some(CheckOutcome::Refused);
    }
    match status.code() {
        Code::FailedPrecondition | Code::Unimplemented => Some(CheckOutcome::Refused),
        _ => Some(CheckOutcome::Unhealthy),
    }
}

/// Returns a future that completes when the process at `address` may have ended.
///
/// The kernel closes the connections of a process that ends, so an idle connection reveals a crash
/// before the next health check would. A listener also closes a connection that stays idle, which
/// costs one early check. A failure to connect reveals nothing new, so the future then completes no
/// sooner than `interval`.
pub(crate) fn wait_for_disconnect(
    runtime: Arc<dyn Runtime>,
    network: &dyn Network,
    address: SocketAddr,
    interval: Duration,
) -> impl Future<Output = ()> + use<> {
    let connecting = network.connect_idle(address);
    async move {
        let next_check = runtime.now() + interval;
        match runtime.timeout_at(next_check, connecting).await {
            Ok(Some(closed)) => _ = runtime.timeout(IDLE_CONNECTION_LIFETIME, closed).await,
            Ok(None) | Err(_) => runtime.sleep_until(next_check).await,
        }
    }
}
