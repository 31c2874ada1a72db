//! The gRPC service on the broker's peer address. It checks each caller's role, and passes the request on.

use std::sync::Arc;

use millrace_rpc::proto::{self, broker_server};
use millrace_rpc::{PeerRole, authorize};
use tonic::{Request, Response, Status};

use crate::coordinator::{LogQueries, MetadataLoader};
use crate::groups::MirroredOffsets;
use crate::lag::OffsetLocator;
use crate::mirror::PositionServer;
use crate::repair::RangeServer;
use crate::tier::BackupRounds;
use crate::transactions::{HangingTransactions, MarkerWriter, TransactionVerifier};

type GrpcResult<T> = Result<Response<T>, Status>;

#[derive(Debug)]
pub(crate) struct PeerService {
    pub(crate) metadata_loader: Arc<MetadataLoader>,
    pub(crate) log_queries: LogQueries,
    pub(crate) verifier: Arc<TransactionVerifier>,
    pub(crate) markers: Arc<MarkerWriter>,
    pub(crate) hanging_transactions: Arc<HangingTransactions>,
    pub(crate) offset_locator: Arc<OffsetLocator>,
    pub(crate) ranges: RangeServer,
    pub(crate) mirror_positions: PositionServer,
    pub(crate) mirrored_offsets: Arc<MirroredOffsets>,
    pub(crate) backup_rounds: BackupRounds,
}

fn from<T>(role: PeerRole, request: Request<T>) -> Result<T, Status> {
    authorize(&request, &[role])?;
    Ok(request.into_inner())
}

#[tonic::async_trait]
impl broker_server::Broker for PeerService {
    async fn push(&self, request: Request<proto::PushRequest>) -> GrpcResult<proto::PushResponse> {
        self.metadata_loader
            .handle_push(from(PeerRole::Coordinator, request)?)
            .await
            .map(Response::new)
    }

    async fn inspect(
        &self,
        request: Request<proto::InspectRequest>,
    ) -> GrpcResult<proto::InspectResponse> {
        Ok(Response::new(self.log_queries.inspect(from(PeerRole::Coordinator, request)?)))
    }

    async fn describe_logs(
        &self,
        request: Request<proto::DescribeLogsRequest>,
    ) -> GrpcResult<proto::DescribeLogsResponse> {
        self.log_queries
            .describe_logs(from(PeerRole::Coordinator, request)?)
            .await
            .map(Response::new)
    }

    async fn measure(
        &self,
        request: Request<proto::CoordinatorHeader>,
    ) -> GrpcResult<proto::DiskUsage> {
        self.log_queries.measure(from(PeerRole::Coordinator, request)?).await.map(Response::new)
    }

    async fn back_up(
        &self,
        request: Request<proto::BackupStepRequest>,
    ) -> GrpcResult<proto::BackupStepResponse> {
        self.backup_rounds.serve(from(PeerRole::Coordinator, request)?).await.map(Response::new)
    }

    async fn enlist(
        &self,
        request: Request<proto::AddPartitionsRequest>,
    ) -> GrpcResult<proto::PartitionErrorCodes> {
        self.verifier.serve(from(PeerRole::Broker, request)?).await.map(Response::new)
    }

    async fn write_markers(
        &self,
        request: Request<proto::WriteMarkersRequest>,
    ) -> GrpcResult<proto::PartitionErrorCodes> {
        self.markers.serve(from(PeerRole::Broker, request)?).await.map(Response::new)
    }

    async fn check_transactions(
        &self,
        request: Request<proto::CheckTransactionsRequest>,
    ) -> GrpcResult<proto::CheckTransactionsResponse> {
        self.hanging_transactions.serve(from(PeerRole::Broker, request)?).await.map(Response::new)
    }

    async fn locate(
        &self,
        request: Request<proto::LocateRequest>,
    ) -> GrpcResult<proto::LocateResponse> {
        self.offset_locator.serve(from(PeerRole::Broker, request)?).await.map(Response::new)
    }

    async fn inspect_mirror(
        &self,
        request: Request<proto::InspectMirrorRequest>,
    ) -> GrpcResult<proto::InspectMirrorResponse> {
        self.mirror_positions.serve(from(PeerRole::Broker, request)?).await.map(Response::new)
    }

    async fn read_range(
        &self,
        request: Request<proto::ReadRangeRequest>,
    ) -> GrpcResult<proto::ReadRangeResponse> {
        self.ranges.serve(from(PeerRole::Broker, request)?).await.map(Response::new)
    }

    async fn copy_offsets(
        &self,
        request: Request<proto::CopyOffsetsRequest>,
    ) -> GrpcResult<proto::PartitionErrorCodes> {
        self.mirrored_offsets.serve(from(PeerRole::Broker, request)?).await.map(Response::new)
    }
}
