//! Calls to one broker, on the main lane.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use millrace_coordinator_core::{BrokerInfo, DiskUsage, LogEnd, LogQuery};
use millrace_ids::{BrokerId, Incarnation, LeaderEpoch, Offset};
use millrace_metadata::{ClusterState, MetadataPosition};
use millrace_rpc::Channel;
use millrace_rpc::proto::broker_client::BrokerClient;
use millrace_rpc::proto::describe_logs_response::EpochEnd;
use millrace_rpc::proto::{CoordinatorHeader, DescribeLogsRequest, InspectRequest, PushRequest};
use millrace_rpc::{MAX_MESSAGE_BYTES, PeerRole, TrafficClass};
use tonic::{Response, Status};

use crate::OwnProcesses;
use crate::context::Context;

/// A broker answers a push only when it has synced it and opened any new logs.
const CALL_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Debug)]
pub(crate) struct BrokerLink {
    own: Arc<OwnProcesses>,
    address: SocketAddr,
    client: BrokerClient<Channel>,
}

impl BrokerLink {
    pub(crate) fn new(context: &Context, address: SocketAddr) -> BrokerLink {
        let client = BrokerClient::new(context.dial(address, PeerRole::Broker, TrafficClass::Main));
        let client = client.max_decoding_message_size(MAX_MESSAGE_BYTES);
        BrokerLink { own: context.own.clone(), address, client }
    }

    /// Fails unless the process is this coordinator's own. Every push follows an inspection.
    pub(crate) async fn inspect(&mut self, with_snapshot: bool) -> Result<BrokerInfo, Status> {
        self.check_address()?;
        let answer = call(self.client.inspect(InspectRequest { with_snapshot })).await?;
        let (id, process) = (BrokerId(answer.broker), Incarnation(answer.incarnation));
        if !self.own.is_broker(id, process, self.address) {
            return Err(not_own());
        }
        let snapshot = answer.snapshot.map(|bytes| ClusterState::decode(&bytes)).transpose();
        let unreadable = |error| Status::data_loss(format!("its copy cannot be read: {error}"));
        Ok(BrokerInfo {
            broker: id,
            incarnation: process,
            has_lost_image: answer.has_lost_image,
            address: self.address,
            volume: answer.volume.map(Into::into),
            cluster: answer.cluster_id.map(Into::into),
            image_position: answer.image_position.map(Into::into),
            snapshot: snapshot
                .map_err(unreadable)?
                .filter(|_| answer.image_position.is_some())
                .map(Arc::new),
            coordinator_lost: answer.coordinator_lost,
            since_last_check: Duration::from_millis(answer.silence_ms),
        })
    }

    /// Returns where the broker's copy stands afterwards.
    pub(crate) async fn push(
        &mut self,
        request: PushRequest,
    ) -> Result<Option<MetadataPosition>, Status> {
        Ok(call(self.client.push(request)).await?.image_position.map(Into::into))
    }

    pub(crate) async fn measure(
        &mut self,
        envelope: CoordinatorHeader,
    ) -> Result<DiskUsage, Status> {
        self.check_address()?;
        let answer = call(self.client.measure(envelope)).await?;
        let logs = answer.logs.iter().filter_map(|it| Some((it.partition?.into(), it.size_bytes)));
        Ok(DiskUsage { available_bytes: answer.available_bytes, logs: logs.collect() })
    }

    pub(crate) async fn describe_logs(
        &mut self,
        envelope: CoordinatorHeader,
        query: &LogQuery,
    ) -> Result<Vec<LogEnd>, Status> {
        let request = DescribeLogsRequest {
            header: Some(envelope),
            sequence: query.sequence.0,
            partitions: query.partitions.iter().map(|&id| id.into()).collect(),
        };
        let logs = call(self.client.describe_logs(request)).await?.logs;
        let epoch_end = |end: &EpochEnd| (LeaderEpoch(end.epoch), Offset(end.end_offset));
        let logs = logs.into_iter().filter_map(|log| {
            Some(LogEnd {
                partition: log.partition?.into(),
                last_epoch: log.last_epoch.map(LeaderEpoch),
                end_offset: Offset(log.end_offset),
                epoch_ends: log.epoch_ends.iter().map(epoch_end).collect(),
                failed: log.failed,
            })
        });
        Ok(logs.collect())
    }

    fn check_address(&self) -> Result<(), Status> {
        if self.own.is_broker_address(self.address) { Ok(()) } else { Err(not_own()) }
    }
}

fn not_own() -> Status {
    Status::unavailable("the broker has not contacted this coordinator")
}

pub(crate) fn envelope(
    state: &ClusterState,
    broker: BrokerId,
    process: Incarnation,
) -> CoordinatorHeader {
    CoordinatorHeader {
        cluster_id: state.id().map(Into::into),
        term: state.position().term.0,
        broker: broker.0,
        incarnation: process.0,
    }
}

async fn call<T>(call: impl Future<Output = Result<Response<T>, Status>>) -> Result<T, Status> {
    let silent = |_| Status::deadline_exceeded(format!("no answer in {CALL_TIMEOUT:?}"));
    Ok(tokio::time::timeout(CALL_TIMEOUT, call).await.map_err(silent)??.into_inner())
}
