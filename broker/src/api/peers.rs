//! Calls to other brokers that are answered with Kafka's codes.

use std::time::Duration;

use kafka_protocol::ResponseError as Code;
use millrace_ids::BrokerId;
use millrace_rpc::Channel;
use millrace_rpc::proto::PartitionErrorCodes;
use millrace_rpc::proto::broker_client::BrokerClient;
use tonic::{Response, Status};

use crate::node::Node;

/// Longer than the other side waits for a commit.
const CALL_TIMEOUT: Duration = Duration::from_secs(8);

pub(super) type Codes = Vec<Result<(), Code>>;

/// `None` if the broker does not give `count` codes, or is found dead first.
pub(super) async fn call<F: Future<Output = Result<Response<PartitionErrorCodes>, Status>>>(
    node: &Node,
    broker: BrokerId,
    count: usize,
    call: impl FnOnce(BrokerClient<Channel>) -> F,
) -> Option<Codes> {
    let known = node.state().broker(broker)?.clone();
    let answer = tokio::select! {
        answer = tokio::time::timeout(CALL_TIMEOUT, call(node.peers.client(node, &known))) => answer.ok()?.ok()?,
        () = node.await_state(|state| state.broker(broker) != Some(&known)) => return None,
    };
    let codes = answer
        .into_inner()
        .error_codes
        .into_iter()
        .map(|code| Code::try_from_code(code as i16).map_or(Ok(()), Err));
    Some(codes.collect::<Codes>()).filter(|codes| codes.len() == count)
}

pub(super) fn answer(codes: Codes) -> PartitionErrorCodes {
    PartitionErrorCodes {
        error_codes: codes
            .into_iter()
            .map(|it| it.err().map_or(0, |code| code.code().into()))
            .collect(),
    }
}
