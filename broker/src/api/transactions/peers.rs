//! Calls to other brokers, most of them about transactions.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::time::Duration;

use kafka_protocol::ResponseError as Code;
use millrace_cluster::{Broker, BrokerId, proto};
use millrace_rpc::proto::PartitionCodes;
use millrace_rpc::proto::broker_client::BrokerClient;
use millrace_rpc::{Lane, Role, dial};
use parking_lot::Mutex;
use tonic::transport::Channel;
use tonic::{Response, Status};

use crate::node::Node;

/// Longer than the other side waits for a commit.
const CALL_TIMEOUT: Duration = Duration::from_secs(8);

pub(in crate::api) type Codes = Vec<Result<(), Code>>;

#[derive(Debug, Default)]
pub(crate) struct Peers(Mutex<HashMap<BrokerId, (SocketAddr, Channel)>>);

impl Peers {
    pub(crate) fn client(&self, node: &Node, broker: &Broker) -> BrokerClient<Channel> {
        let (mut peers, address) = (self.0.lock(), broker.peer_address);
        peers.retain(|id, (known, _)| *id != broker.id || *known == address);
        let connect = || (address, dial(address, Role::Broker, Lane::Main, &node.security));
        BrokerClient::new(peers.entry(broker.id).or_insert_with(connect).1.clone())
    }
}

/// `None` if the broker does not give `count` codes, or is found dead first.
pub(in crate::api) async fn call<F: Future<Output = Result<Response<PartitionCodes>, Status>>>(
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
        .codes
        .into_iter()
        .map(|code| Code::try_from_code(code as i16).map_or(Ok(()), Err));
    Some(codes.collect::<Codes>()).filter(|codes| codes.len() == count)
}

/// Returns the producer's epoch, if the call is from our own cluster.
pub(super) fn admit(node: &Node, cluster: Option<proto::Uuid>, epoch: i32) -> Result<i16, Status> {
    node.admit_peer(cluster)?;
    epoch.try_into().map_err(|_| Status::invalid_argument("the producer's epoch is out of range"))
}

pub(in crate::api) fn answer(codes: Codes) -> PartitionCodes {
    PartitionCodes {
        codes: codes.into_iter().map(|it| it.err().map_or(0, |code| code.code().into())).collect(),
    }
}
