//! Passing admin requests on to the coordinator.

use std::time::Duration;

use kafka_protocol::ResponseError as Code;
use millrace_rpc::proto::{AdminResult, AdminResults};
use tokio::time::{Instant, sleep, timeout_at};
use tonic::Status;

use super::codes::Failure;
use crate::control::Client;
use crate::node::Node;

/// A client that states no timeout does not mean that nothing should be tried.
pub(super) const MIN_TIMEOUT: Duration = Duration::from_secs(3);
/// For requests that have no field for one. It is within the 30 s that clients wait by default.
pub(super) const UNSTATED_TIMEOUT: Duration = Duration::from_secs(20);
const RETRY_PAUSE: Duration = Duration::from_millis(200);

/// Has the coordinator decide on what passed our own checks, waiting out a takeover if need be.
/// Returns an outcome for each of `asked`.
pub(super) async fn forward<
    T: Clone,
    F: Future<Output = Result<tonic::Response<AdminResults>, Status>>,
>(
    node: &Node,
    asked: Vec<Result<T, Failure>>,
    timeout: Duration,
    call: impl Fn(Client, Vec<T>) -> F,
) -> Vec<Result<AdminResult, Failure>> {
    let valid: Vec<T> = asked.iter().flatten().cloned().collect();
    let timeout = timeout.max(MIN_TIMEOUT);
    let deadline = Instant::now() + timeout;
    let mut answer = Err(Failure::from(Status::deadline_exceeded("the request timed out")));
    while !valid.is_empty() && answer.is_err() {
        let attempt = node.coordinators.call(timeout, |client| call(client, valid.clone()));
        let Ok(attempt) = timeout_at(deadline, attempt).await else { break };
        answer = attempt.map(|it| it.into_inner().results.into_iter()).map_err(Failure::from);
        if answer.is_err() && timeout_at(deadline, sleep(RETRY_PAUSE)).await.is_err() {
            break;
        }
    }
    let outcomes = asked.into_iter().map(|checked| {
        checked?;
        let result = answer.as_mut().map_err(|failure| failure.clone())?.next();
        let mut result = result.ok_or(Code::RequestTimedOut)?;
        result.rejection.take().map_or(Ok(result), |refusal| Err(refusal.into()))
    });
    outcomes.collect()
}
