//! The coordinator's calls to a broker, other than health checks.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use millrace_coordinator_core::{BrokerInfo, DiskUsage, LogEnd, LogQuery};
use millrace_ids::{BrokerId, Incarnation};
use millrace_metadata::{ClusterState, FormatLevel, MetadataPosition};
use millrace_rpc::proto::broker_client::BrokerClient;
use millrace_rpc::proto::{
    BackupStepRequest, BackupStepResponse, CoordinatorHeader, DescribeLogsRequest, InspectRequest,
    PushRequest,
};
use millrace_rpc::{Channel, MAX_MESSAGE_BYTES, Network, PeerRole, TrafficClass};
use millrace_runtime::Runtime;
use tonic::{Response, Status};

use crate::convert;
use crate::known_peers::KnownPeers;

/// A broker responds to a push only after it has fsynced the change and opened any new logs.
const CALL_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Clone, Debug)]
pub(crate) struct BrokerDialer {
    pub(crate) runtime: Arc<dyn Runtime>,
    pub(crate) network: Arc<dyn Network>,
    pub(crate) peers: Arc<KnownPeers>,
    pub(crate) max_format_level: FormatLevel,
}

impl BrokerDialer {
    /// Returns a connection that is opened by its first call.
    pub(crate) fn dial(&self, address: SocketAddr) -> BrokerConnection {
        let channel = self.network.dial(address, PeerRole::Broker, TrafficClass::Main);
        BrokerConnection {
            runtime: self.runtime.clone(),
            peers: self.peers.clone(),
            max_format_level: self.max_format_level,
            address,
            client: BrokerClient::new(channel).max_decoding_message_size(MAX_MESSAGE_BYTES),
        }
    }
}

#[derive(Clone, Debug)]
pub(crate) struct BrokerConnection {
    runtime: Arc<dyn Runtime>,
    peers: Arc<KnownPeers>,
    max_format_level: FormatLevel,
    address: SocketAddr,
    client: BrokerClient<Channel>,
}

impl BrokerConnection {
    /// Asks the broker about itself and its metadata image. This fails unless the process belongs
    /// to this cluster, which is why every push follows an inspection.
    pub(crate) async fn inspect(&mut self, with_snapshot: bool) -> Result<BrokerInfo, Status> {
        self.check_address()?;
        let request = InspectRequest { with_snapshot };
        let response =
            with_timeout(&*self.runtime, CALL_TIMEOUT, self.client.inspect(request)).await?;
        let broker = BrokerId(response.broker);
        let incarnation = Incarnation(response.incarnation);
        if !self.peers.is_broker(broker, incarnation, self.address) {
            return Err(unknown_broker());
        }
        let snapshot = match &response.snapshot {
            Some(bytes) if response.image_position.is_some() => Some(self.decode_image(bytes)?),
            _ => None,
        };
        Ok(BrokerInfo {
            broker,
            incarnation,
            address: self.address,
            volume: response.volume.map(Into::into),
            cluster: response.cluster_id.map(Into::into),
            image_position: response.image_position.map(Into::into),
            snapshot,
            has_lost_image: response.has_lost_image,
            coordinator_lost: response.coordinator_lost,
            since_last_check: Duration::from_millis(response.silence_ms),
        })
    }

    /// Sends deltas or a snapshot, and returns the new position of the broker's metadata image.
    pub(crate) async fn push(
        &mut self,
        request: PushRequest,
    ) -> Result<Option<MetadataPosition>, Status> {
        let response =
            with_timeout(&*self.runtime, CALL_TIMEOUT, self.client.push(request)).await?;
        Ok(response.image_position.map(Into::into))
    }

    pub(crate) async fn disk_usage(
        &mut self,
        header: CoordinatorHeader,
    ) -> Result<DiskUsage, Status> {
        self.check_address()?;
        let response =
            with_timeout(&*self.runtime, CALL_TIMEOUT, self.client.measure(header)).await?;
        let logs =
            response.logs.iter().filter_map(|log| Some((log.partition?.into(), log.size_bytes)));
        Ok(DiskUsage { available_bytes: response.available_bytes, logs: logs.collect() })
    }

    pub(crate) async fn describe_logs(
        &mut self,
        header: CoordinatorHeader,
        query: &LogQuery,
    ) -> Result<Vec<LogEnd>, Status> {
        let request = DescribeLogsRequest {
            header: Some(header),
            sequence: query.sequence.0,
            partitions: query.partitions.iter().map(|&id| id.into()).collect(),
        };
        let response =
            with_timeout(&*self.runtime, CALL_TIMEOUT, self.client.describe_logs(request)).await?;
        Ok(convert::log_ends(response))
    }

    pub(crate) async fn back_up(
        &mut self,
        request: BackupStepRequest,
        timeout: Duration,
    ) -> Result<BackupStepResponse, Status> {
        self.check_address()?;
        with_timeout(&*self.runtime, timeout, self.client.back_up(request)).await
    }

    fn check_address(&self) -> Result<(), Status> {
        if self.peers.is_broker_address(self.address) { Ok(()) } else { Err(unknown_broker()) }
    }

    fn decode_image(&self, bytes: &[u8]) -> Result<Arc<ClusterState>, Status> {
        let cause = match ClusterState::decode(bytes) {
            Ok(image) if image.format_level() <= self.max_format_level => {
                return Ok(Arc::new(image));
            }
            Ok(image) => format!("its format level is {}", image.format_level()),
            Err(error) => error.to_string(),
        };
        Err(Status::data_loss(format!("the broker's metadata image cannot be read: {cause}")))
    }
}

/// Returns the header that addresses a request to one process of one broker.
pub(crate) fn request_header(
    state: &ClusterState,
    broker: BrokerId,
    incarnation: Incarnation,
) -> CoordinatorHeader {
    CoordinatorHeader {
        cluster_id: state.id().map(Into::into),
        term: state.position().term.0,
        broker: broker.0,
        incarnation: incarnation.0,
    }
}

fn unknown_broker() -> Status {
    Status::unavailable("the broker has not contacted this coordinator")
}

async fn with_timeout<T>(
    runtime: &dyn Runtime,
    timeout: Duration,
    call: impl Future<Output = Result<Response<T>, Status>>,
) -> Result<T, Status> {
    match runtime.timeout(timeout, call).await {
        Ok(response) => Ok(response?.into_inner()),
        Err(_) => Err(Status::deadline_exceeded(format!("no response in {timeout:?}"))),
    }
}
