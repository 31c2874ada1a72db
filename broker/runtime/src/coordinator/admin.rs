//! Forwards clients' admin requests to the coordinator.

use std::time::Duration;

use kafka_protocol::ResponseError as Code;
use millrace_rpc::proto::{AdminResult, AdminResults, CreateTopicsRequest, NewTopic};
use tonic::{Response, Status};

use super::channel::{CoordinatorChannel, CoordinatorClient};
use crate::api_error::ApiError;

/// A client that states a timeout of zero does not mean that nothing should be tried.
pub const MIN_ADMIN_TIMEOUT: Duration = Duration::from_secs(3);
/// This is short, because the client's other requests wait behind the one that creates a topic
/// automatically, and the client will ask again.
pub const AUTO_CREATE_TIMEOUT: Duration = Duration::from_secs(3);
const RETRY_PAUSE: Duration = Duration::from_millis(200);

impl CoordinatorChannel {
    /// Sends the items that passed the broker's own checks, and waits out a coordinator's failover if
    /// necessary. Returns a result for each of `items`.
    pub async fn forward<T: Clone, F: Future<Output = Result<Response<AdminResults>, Status>>>(
        &self,
        items: Vec<Result<T, ApiError>>,
        timeout: Duration,
        call: impl Fn(CoordinatorClient, Vec<T>) -> F,
    ) -> Vec<Result<AdminResult, ApiError>> {
        let valid: Vec<T> = items.iter().flatten().cloned().collect();
        let timeout = timeout.max(MIN_ADMIN_TIMEOUT);
        let deadline = self.runtime.now() + timeout;
        let mut results = Err(ApiError::from(Status::deadline_exceeded("the request timed out")));
        while !valid.is_empty() && results.is_err() {
            let attempt = self.active.call(timeout, |client| call(client, valid.clone()));
            let Ok(response) = self.runtime.timeout_at(deadline, attempt).await else { break };
            results = response
                .map(|response| response.into_inner().results.into_iter())
                .map_err(ApiError::from);
            if results.is_err()
                && self.runtime.timeout_at(deadline, self.runtime.sleep(RETRY_PAUSE)).await.is_err()
            {
                break;
            }
        }
        let result_of = |item: Result<T, ApiError>| {
            item?;
            let result = results.as_mut().map_err(|error| error.clone())?.next();
            let mut result = result.ok_or(Code::RequestTimedOut)?;
            match result.rejection.take() {
                Some(rejection) => Err(rejection.into()),
                None => Ok(result),
            }
        };
        items.into_iter().map(result_of).collect()
    }

    pub async fn create_topics(
        &self,
        topics: Vec<Result<NewTopic, ApiError>>,
        validate_only: bool,
        timeout: Duration,
    ) -> Vec<Result<AdminResult, ApiError>> {
        let call = |mut client: CoordinatorClient, topics| async move {
            client.create_topics(CreateTopicsRequest { topics, validate_only }).await
        };
        self.forward(topics, timeout, call).await
    }

    /// Creates an internal topic if it is missing. If this fails, the client is told to ask again.
    pub async fn ensure_internal_topic(&self, name: &str) {
        if self.metadata.image().topic_by_name(name).is_none() {
            let topic = NewTopic { name: name.into(), ..NewTopic::default() };
            self.create_topics(vec![Ok(topic)], false, AUTO_CREATE_TIMEOUT).await;
        }
    }
}
