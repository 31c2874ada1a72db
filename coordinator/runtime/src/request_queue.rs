//! The queue that carries requests to the coordinator's main loop.

use millrace_coordinator_core::{Rejection, Reply, Request};
use tokio::sync::{mpsc, oneshot};

const CAPACITY: usize = 256;

pub(crate) type Responder = oneshot::Sender<Result<Reply, Rejection>>;
pub(crate) type RequestReceiver = mpsc::Receiver<(Request, Responder)>;

/// The sending end of a coordinator's request queue.
#[derive(Clone, Debug)]
pub struct RequestQueue(mpsc::Sender<(Request, Responder)>);

impl RequestQueue {
    pub(crate) fn new() -> (RequestQueue, RequestReceiver) {
        let (sender, receiver) = mpsc::channel(CAPACITY);
        (RequestQueue(sender), receiver)
    }

    /// Returns whether the main loop responds to a request, as a standby or as the active
    /// coordinator. The future does not complete while the main loop is stuck.
    pub async fn ping(&self) -> bool {
        self.try_call(Request::Ping).await.is_some()
    }

    pub(crate) async fn call(&self, request: Request) -> Result<Reply, Rejection> {
        self.try_call(request).await.unwrap_or(Err(Rejection::NotActive))
    }

    /// Returns `None` if the coordinator has stopped, or its term ended before it responded.
    async fn try_call(&self, request: Request) -> Option<Result<Reply, Rejection>> {
        let (responder, reply) = oneshot::channel();
        self.0.send((request, responder)).await.ok()?;
        reply.await.ok()
    }
}
