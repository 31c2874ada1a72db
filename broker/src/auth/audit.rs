//! The audit log's target, and its entry for a failed authentication.

use std::fmt::Display;
use std::net::SocketAddr;

use millrace_metadata::access::principal;

use crate::metrics::ListenerMetrics;

pub(super) const AUDIT_TARGET: &str = "millrace::audit";
const MAX_LOGGED_BYTES: usize = 300;

/// Logs and counts the failure. `user` is empty if the client has not named one.
pub(crate) fn audit_authentication_failure(
    listener: &ListenerMetrics,
    peer: SocketAddr,
    user: &str,
    reason: &dyn Display,
) {
    listener.authentication_failures.add(1);
    let principal = (!user.is_empty()).then(|| principal(truncate_for_log(user)));
    let listener = &listener.name;
    tracing::info!(target: AUDIT_TARGET, principal, %peer, listener, "authentication failed: {reason}");
}

pub(super) fn truncate_for_log(text: &str) -> &str {
    &text[..text.floor_char_boundary(MAX_LOGGED_BYTES)]
}
