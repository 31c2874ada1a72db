//! The gRPC service on the broker's peer address.

use std::sync::Arc;
use std::time::Duration;

use millrace_ids::MetadataSequence;
use millrace_rpc::proto::describe_logs_response::{EpochEnd, Log};
use millrace_rpc::proto::{
    DescribeLogsRequest, DescribeLogsResponse, InspectRequest, InspectResponse, PushRequest,
    PushResponse, broker_server,
};
use millrace_rpc::{PeerRole, authorize, proto};
use tonic::{Request, Response, Status};

use super::{StateCopy, admit};
use crate::capacity::room_for_moves_bytes;
use crate::node::Node;
use crate::{api, hanging_transactions, lag, mirror, repair};

const DESCRIBE_TIMEOUT: Duration = Duration::from_secs(10);
const DESCRIBED_EPOCHS: usize = 1024;

#[derive(Debug)]
pub(crate) struct PeerService {
    pub(crate) node: Arc<Node>,
    pub(crate) copy: StateCopy,
}

#[tonic::async_trait]
impl broker_server::Broker for PeerService {
    async fn push(&self, request: Request<PushRequest>) -> Result<Response<PushResponse>, Status> {
        authorize(&request, &[PeerRole::Coordinator])?;
        self.copy.accept(request.into_inner()).await?;
        let state = self.node.state();
        Ok(Response::new(PushResponse {
            image_position: state.id().map(|_| state.position().into()),
        }))
    }

    async fn inspect(
        &self,
        request: Request<InspectRequest>,
    ) -> Result<Response<InspectResponse>, Status> {
        authorize(&request, &[PeerRole::Coordinator])?;
        let (node, state, now) = (&self.node, self.node.state(), self.node.clock.now());
        let copy = state.id().map(|_| &state);
        Ok(Response::new(InspectResponse {
            broker: node.id.0,
            incarnation: node.incarnation.0,
            cluster_id: state.id().map(Into::into),
            image_position: copy.map(|copy| copy.position().into()),
            snapshot: copy.filter(|_| request.get_ref().with_snapshot).map(|copy| copy.encode()),
            coordinator_lost: node.contact.is_lost(now),
            silence_ms: node.contact.silence(now).as_millis() as u64,
            volume: Some(node.volume.id.into()),
            has_lost_image: node.volume.has_lost_copy && copy.is_none(),
        }))
    }

    async fn describe_logs(
        &self,
        request: Request<DescribeLogsRequest>,
    ) -> Result<Response<DescribeLogsResponse>, Status> {
        authorize(&request, &[PeerRole::Coordinator])?;
        let (node, request) = (&self.node, request.into_inner());
        admit(node, request.header.as_ref())?;
        let describe_all = async {
            node.await_sequence(MetadataSequence(request.sequence)).await;
            let mut logs = Vec::new();
            for &partition in &request.partitions {
                logs.extend(describe_log(node, partition).await);
            }
            Response::new(DescribeLogsResponse { logs })
        };
        let described = tokio::time::timeout(DESCRIBE_TIMEOUT, describe_all).await;
        described.map_err(|_| Status::unavailable("the logs are not open and at rest yet"))
    }

    async fn measure(
        &self,
        request: Request<proto::CoordinatorHeader>,
    ) -> Result<Response<proto::DiskUsage>, Status> {
        authorize(&request, &[PeerRole::Coordinator])?;
        let (node, mut logs) = (&self.node, Vec::new());
        admit(node, Some(request.get_ref()))?;
        node.await_state(|state| node.member(state).is_some()).await;
        for hosted in node.all_replicas() {
            if let Some(size_bytes @ 1..) = hosted.with(node, |it| Some(it.log()?.size_bytes())) {
                logs.push(proto::disk_usage::Log {
                    partition: Some(hosted.id().into()),
                    size_bytes,
                });
            }
            tokio::task::consume_budget().await;
        }
        Ok(Response::new(proto::DiskUsage {
            available_bytes: room_for_moves_bytes(node).await,
            logs,
        }))
    }

    async fn enlist(
        &self,
        request: Request<proto::AddPartitionsRequest>,
    ) -> Result<Response<proto::PartitionErrorCodes>, Status> {
        authorize(&request, &[PeerRole::Broker])?;
        api::serve_enlist(&self.node, request.into_inner()).await.map(Response::new)
    }

    async fn write_markers(
        &self,
        request: Request<proto::WriteMarkersRequest>,
    ) -> Result<Response<proto::PartitionErrorCodes>, Status> {
        authorize(&request, &[PeerRole::Broker])?;
        api::serve_markers(&self.node, request.into_inner()).await.map(Response::new)
    }

    async fn check_transactions(
        &self,
        request: Request<proto::CheckTransactionsRequest>,
    ) -> Result<Response<proto::CheckTransactionsResponse>, Status> {
        authorize(&request, &[PeerRole::Broker])?;
        hanging_transactions::serve_check(&self.node, request.into_inner()).await.map(Response::new)
    }

    async fn locate(
        &self,
        request: Request<proto::LocateRequest>,
    ) -> Result<Response<proto::LocateResponse>, Status> {
        authorize(&request, &[PeerRole::Broker])?;
        lag::serve_locate(&self.node, request.into_inner()).await.map(Response::new)
    }

    async fn inspect_mirror(
        &self,
        request: Request<proto::InspectMirrorRequest>,
    ) -> Result<Response<proto::InspectMirrorResponse>, Status> {
        authorize(&request, &[PeerRole::Broker])?;
        mirror::serve_inspect(&self.node, request.into_inner()).await.map(Response::new)
    }

    async fn read_range(
        &self,
        request: Request<proto::ReadRangeRequest>,
    ) -> Result<Response<proto::ReadRangeResponse>, Status> {
        authorize(&request, &[PeerRole::Broker])?;
        repair::serve_read_range(&self.node, request.into_inner()).await.map(Response::new)
    }

    async fn copy_offsets(
        &self,
        request: Request<proto::CopyOffsetsRequest>,
    ) -> Result<Response<proto::PartitionErrorCodes>, Status> {
        authorize(&request, &[PeerRole::Broker])?;
        api::serve_copy_offsets(&self.node, request.into_inner()).await.map(Response::new)
    }
}

/// Waits for a log that is being cut or rebuilt.
async fn describe_log(node: &Arc<Node>, id: proto::PartitionId) -> Option<Log> {
    let hosted = node.replica(id.into())?;
    let partition = Some(id);
    loop {
        let described = hosted.with(node, |replica| match replica.log() {
            Some(log) => {
                let last_epoch = log.last_epoch().map(|epoch| epoch.0);
                let (end_offset, epoch_ends) = (log.end_offset().0, epoch_ends(log));
                Some(Log { partition, last_epoch, end_offset, failed: false, epoch_ends })
            }
            None => replica.has_failed().then(|| Log { partition, failed: true, ..Log::default() }),
        });
        if described.is_some() {
            return described;
        }
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
}

fn epoch_ends(log: &millrace_log::Log) -> Vec<EpochEnd> {
    let ends = log.epoch_ends().take(DESCRIBED_EPOCHS);
    ends.map(|(epoch, end)| EpochEnd { epoch: epoch.0, end_offset: end.0 }).collect()
}
