//! One channel to each other broker, for all but replication.

use std::collections::HashMap;
use std::net::SocketAddr;

use millrace_ids::BrokerId;
use millrace_metadata::BrokerRegistration;
use millrace_rpc::Channel;
use millrace_rpc::proto::broker_client::BrokerClient;
use millrace_rpc::{PeerRole, TrafficClass, dial};
use parking_lot::Mutex;

use crate::node::Node;

#[derive(Debug, Default)]
pub(crate) struct Peers(Mutex<HashMap<BrokerId, (SocketAddr, Channel)>>);

impl Peers {
    pub(crate) fn client(&self, node: &Node, broker: &BrokerRegistration) -> BrokerClient<Channel> {
        let (mut peers, address) = (self.0.lock(), broker.peer_address);
        peers.retain(|id, (known, _)| *id != broker.id || *known == address);
        let connect =
            || (address, dial(address, PeerRole::Broker, TrafficClass::Main, &node.security));
        BrokerClient::new(peers.entry(broker.id).or_insert_with(connect).1.clone())
    }
}
