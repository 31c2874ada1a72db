//! Calls to the other brokers, over one channel to each. Replication has streams of its own.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use kafka_protocol::ResponseError as Code;
use millrace_ids::BrokerId;
use millrace_metadata::BrokerRegistration;
use millrace_rpc::proto::PartitionErrorCodes;
use millrace_rpc::proto::broker_client::BrokerClient;
use millrace_rpc::{Channel, MAX_MESSAGE_BYTES, Network, PeerRole, TrafficClass};
use millrace_runtime::Runtime;
use parking_lot::Mutex;
use tonic::{Response, Status};

use crate::metadata_cache::MetadataCache;

/// This is longer than the other broker waits for a commit.
const WRITE_TIMEOUT: Duration = Duration::from_secs(8);

/// The result for each partition of a request, in the order of the request.
pub(crate) type PartitionResults = Vec<Result<(), Code>>;

#[derive(Debug)]
pub(crate) struct Peers {
    runtime: Arc<dyn Runtime>,
    network: Arc<dyn Network>,
    metadata: Arc<MetadataCache>,
    channels: Mutex<BTreeMap<BrokerId, (SocketAddr, Channel)>>,
}

impl Peers {
    pub(crate) fn new(
        runtime: Arc<dyn Runtime>,
        network: Arc<dyn Network>,
        metadata: Arc<MetadataCache>,
    ) -> Peers {
        Peers { runtime, network, metadata, channels: Mutex::default() }
    }

    pub(crate) fn client(&self, broker: &BrokerRegistration) -> BrokerClient<Channel> {
        let address = broker.peer_address;
        let mut channels = self.channels.lock();
        channels.retain(|id, (known_address, _)| *id != broker.id || *known_address == address);
        let dial = || (address, self.network.dial(address, PeerRole::Broker, TrafficClass::Main));
        let (_, channel) = channels.entry(broker.id).or_insert_with(dial);
        BrokerClient::new(channel.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES)
    }

    /// Sends a request that writes to `partition_count` partitions. Returns `None` if the broker does
    /// not respond with that many results, or if its registration changes first, as when it dies.
    pub(crate) async fn write<F: Future<Output = Result<Response<PartitionErrorCodes>, Status>>>(
        &self,
        broker: BrokerId,
        partition_count: usize,
        call: impl FnOnce(BrokerClient<Channel>) -> F,
    ) -> Option<PartitionResults> {
        let registration = self.metadata.image().broker(broker)?.clone();
        let response = tokio::select! {
            biased;
            response = self.runtime.timeout(WRITE_TIMEOUT, call(self.client(&registration))) => response.ok()?.ok()?,
            () = self.metadata.wait_for(|image| image.broker(broker) != Some(&registration)) => return None,
        };
        let codes = response.into_inner().error_codes;
        if codes.len() != partition_count {
            return None;
        }
        let decode = |code: i32| Code::try_from_code(code as i16).map_or(Ok(()), Err);
        Some(codes.into_iter().map(decode).collect())
    }
}

pub(crate) fn encode_results(results: PartitionResults) -> PartitionErrorCodes {
    let encode = |result: Result<(), Code>| result.err().map_or(0, |code| code.code().into());
    PartitionErrorCodes { error_codes: results.into_iter().map(encode).collect() }
}
