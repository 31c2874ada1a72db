//! Joining the cluster, and leaving it in good order.

use std::sync::Arc;
use std::time::Duration;

use millrace_ids::{BrokerEpoch, MetadataSequence};
use millrace_metadata::BrokerRegistration;
use millrace_rpc::proto::RegisterRequest;
use tokio::time::{sleep, timeout};
use tonic::Code;

use super::Client;
use crate::Error;
use crate::node::Node;

pub(super) const CALL_TIMEOUT: Duration = Duration::from_secs(3);
pub(super) const RETRY_PAUSE: Duration = Duration::from_millis(100);
const MAX_REGISTER_PAUSE: Duration = Duration::from_millis(250);
const PUSH_TIMEOUT: Duration = Duration::from_secs(2);
const WATCH_INTERVAL: Duration = Duration::from_millis(100);
const HAND_OVER_TIMEOUT: Duration = Duration::from_secs(10);

/// Registers, and does so again whenever the checks stop. A new coordinator does not dial an address
/// from its store until it knows that the broker there is its own, and its store may be empty.
pub(crate) async fn keep_registered(
    node: Arc<Node>,
    me: BrokerRegistration,
    clean_epoch: Option<BrokerEpoch>,
) {
    let mut pause = Duration::from_millis(10);
    let mut last_obstacle = String::new();
    loop {
        let state = node.state();
        let is_member = node.member(&state).is_some();
        if is_member && !node.contact.is_overdue(node.clock.now()) {
            sleep(WATCH_INTERVAL).await;
            continue;
        }
        let request = RegisterRequest {
            broker: Some((&me).into()),
            cluster_id: state.id().map(Into::into),
            image_position: state.id().map(|_| state.position().into()),
            // The marker speaks for the logs only until this process has opened them.
            clean_shutdown_epoch: clean_epoch.filter(|_| !is_member).map(|epoch| epoch.0),
        };
        let has_lost_copy = node.volume.has_lost_copy && state.id().is_none();
        let register = |mut client: Client| {
            let request = request.clone();
            async move {
                match has_lost_copy {
                    true => client.register_without_copy(request).await,
                    false => client.register(request).await,
                }
            }
        };
        match node.coordinators.call(CALL_TIMEOUT, register).await {
            Ok(response) if !is_member => {
                let epoch = response.into_inner().epoch;
                tracing::info!(broker = %node.id, epoch, clean = clean_epoch.is_some(), "registered");
                let pushed = node.await_state(|state| node.member(state).is_some());
                _ = timeout(PUSH_TIMEOUT, pushed).await;
            }
            Ok(_) => {}
            // A member keeps serving: the coordinator that refuses it may be the one astray.
            Err(status) if status.code() == Code::FailedPrecondition && !is_member => {
                return node.fail(Error::Rejected(status.message().to_owned()));
            }
            Err(status) if status.message() != last_obstacle => {
                last_obstacle = status.message().to_owned();
                tracing::info!(broker = %node.id, reason = ?last_obstacle, "waiting to register");
            }
            Err(_) => {}
        }
        sleep(pause).await;
        pause = (pause * 2).min(MAX_REGISTER_PAUSE);
    }
}

/// Returns once the other brokers have taken over what they can, or the time for that is up.
pub(crate) async fn hand_over(node: &Node) {
    let handed_over = async {
        while let Some(me) = node.member(&node.state()) {
            let begin = |mut client: Client| async move { client.begin_shutdown(me).await };
            match node.coordinators.call(CALL_TIMEOUT, begin).await {
                Ok(stored) => {
                    return node
                        .await_sequence(MetadataSequence(stored.into_inner().sequence))
                        .await;
                }
                Err(status) if status.code() == Code::FailedPrecondition => return,
                Err(_) => sleep(RETRY_PAUSE).await,
            }
        }
    };
    if timeout(HAND_OVER_TIMEOUT, handed_over).await.is_err() {
        tracing::warn!(broker = %node.id, "stopping without a hand-over: no coordinator answered");
    }
}
