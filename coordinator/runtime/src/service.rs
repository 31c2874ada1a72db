//! The main gRPC service, which checks each caller's role and queues its request for the main loop.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use millrace_coordinator_core::{
    NewTopic, RegistrationRequest, Rejection, Reply, Request, Response,
};
use millrace_ids::{BrokerEpoch, LeaderEpoch, Offset, TopicId};
use millrace_metadata::access::DecoyKey;
use millrace_metadata::{DecodeError, proto as state};
use millrace_rpc::proto::coordinator_server::Coordinator;
use millrace_rpc::{PeerRole, authorize, proto};
use millrace_runtime::Runtime;
use tonic::Status;

use crate::convert::{self, required};
use crate::known_peers::KnownPeers;
use crate::request_queue::RequestQueue;

type RpcResult<T> = Result<tonic::Response<T>, Status>;

#[derive(Debug)]
pub(crate) struct CoordinatorService {
    /// Supplies the random ids that a request may need, since the state machine has no random source.
    pub(crate) runtime: Arc<dyn Runtime>,
    pub(crate) queue: RequestQueue,
    pub(crate) peers: Arc<KnownPeers>,
    pub(crate) address: SocketAddr,
}

impl CoordinatorService {
    async fn register_broker(
        &self,
        request: tonic::Request<proto::RegisterRequest>,
        has_lost_image: bool,
    ) -> RpcResult<proto::RegisterResponse> {
        let request = authorized(PeerRole::Broker, request)?;
        let broker: state::BrokerRegistration = required(request.broker, "broker")?;
        let registration = RegistrationRequest {
            broker: broker.try_into().map_err(invalid_argument)?,
            cluster: request.cluster_id.map(Into::into),
            image_position: request.image_position.map(Into::into),
            clean_shutdown_epoch: request.clean_shutdown_epoch.map(BrokerEpoch),
            has_lost_image,
        };
        self.peers.add_broker(&registration.broker);
        let reply = self.call(Request::Register(registration)).await?;
        let Response::Registered(identity) = reply.response else { wrong_response() };
        let cluster_id = Some(identity.cluster.into());
        Ok(tonic::Response::new(proto::RegisterResponse { cluster_id, epoch: identity.epoch.0 }))
    }

    fn new_topic(&self, topic: proto::NewTopic) -> NewTopic {
        convert::new_topic(TopicId(self.runtime.random_uuid()), topic)
    }

    async fn call(&self, request: Request) -> Result<Reply, Status> {
        self.queue.call(request).await.map_err(|rejection| match rejection {
            Rejection::NotActive => millrace_rpc::standby_status(),
            Rejection::Retriable(message) => Status::unavailable(message),
            Rejection::Permanent(message) => Status::failed_precondition(message),
        })
    }

    /// Responds with the sequence number at which the request's effect is stored.
    async fn call_for_sequence(&self, request: Request) -> RpcResult<proto::StoredResponse> {
        let reply = self.call(request).await?;
        Ok(tonic::Response::new(proto::StoredResponse { sequence: reply.sequence.0 }))
    }

    /// Responds with one result for each item of the request.
    async fn call_for_results(&self, request: Request) -> RpcResult<proto::AdminResults> {
        let reply = self.call(request).await?;
        let Response::AdminResults(results) = reply.response else { wrong_response() };
        let results = results.into_iter().map(convert::admin_result).collect();
        Ok(tonic::Response::new(proto::AdminResults { results }))
    }

    /// Responds with the result of a request that has one item.
    async fn call_for_result(&self, request: Request) -> RpcResult<proto::AdminResult> {
        let mut results = self.call_for_results(request).await?.into_inner().results;
        let Some(result) = results.pop() else { wrong_response() };
        Ok(tonic::Response::new(result))
    }
}

#[tonic::async_trait]
impl Coordinator for CoordinatorService {
    async fn register(
        &self,
        request: tonic::Request<proto::RegisterRequest>,
    ) -> RpcResult<proto::RegisterResponse> {
        self.register_broker(request, false).await
    }

    async fn register_without_copy(
        &self,
        request: tonic::Request<proto::RegisterRequest>,
    ) -> RpcResult<proto::RegisterResponse> {
        self.register_broker(request, true).await
    }

    async fn report_lost_records(
        &self,
        request: tonic::Request<proto::ReportLostRecordsRequest>,
    ) -> RpcResult<proto::StoredResponse> {
        let request = authorized(PeerRole::Broker, request)?;
        let sender = convert::broker_identity(required(request.from, "sender")?)?;
        let offsets = (Offset(request.start_offset), Offset(request.end_offset));
        let partition = required(request.partition, "partition")?;
        self.call_for_sequence(Request::ReportLostRecords(sender, partition, offsets)).await
    }

    async fn report_restored(
        &self,
        request: tonic::Request<proto::ReportRestoredRequest>,
    ) -> RpcResult<proto::StoredResponse> {
        let request = authorized(PeerRole::Broker, request)?;
        let sender = convert::broker_identity(required(request.from, "sender")?)?;
        let restored = request.partitions.into_iter().map(|restored| {
            Ok((required(restored.partition, "partition")?, LeaderEpoch(restored.leader_epoch)))
        });
        self.call_for_sequence(Request::ReportRestored(
            sender,
            restored.collect::<Result<_, Status>>()?,
        ))
        .await
    }

    async fn confirm(
        &self,
        request: tonic::Request<proto::ConfirmRequest>,
    ) -> RpcResult<proto::StoredResponse> {
        let confirmation = authorized(PeerRole::Operator, request)?.confirmation;
        self.call_for_sequence(Request::Confirm(confirmation)).await
    }

    async fn acknowledge_losses(
        &self,
        request: tonic::Request<proto::AcknowledgeLossesRequest>,
    ) -> RpcResult<proto::StoredResponse> {
        self.call_for_sequence(Request::AcknowledgeLosses(
            authorized(PeerRole::Operator, request)?.ids,
        ))
        .await
    }

    async fn finalize(
        &self,
        request: tonic::Request<proto::FinalizeRequest>,
    ) -> RpcResult<proto::StoredResponse> {
        authorized(PeerRole::Operator, request)?;
        self.call_for_sequence(Request::Finalize).await
    }

    async fn propose_in_sync(
        &self,
        request: tonic::Request<proto::AlterPartitionRequest>,
    ) -> RpcResult<proto::StoredResponse> {
        let request = authorized(PeerRole::Broker, request)?;
        let sender = convert::broker_identity(required(request.from, "sender")?)?;
        let changes = request.isr_changes.into_iter().map(convert::isr_change);
        self.call_for_sequence(Request::AlterPartition(sender, changes.collect::<Result<_, _>>()?))
            .await
    }

    async fn report_failed_replicas(
        &self,
        request: tonic::Request<proto::ReportFailedReplicasRequest>,
    ) -> RpcResult<proto::StoredResponse> {
        let request = authorized(PeerRole::Broker, request)?;
        let sender = convert::broker_identity(required(request.from, "sender")?)?;
        let partitions = request.partitions.into_iter().map(Into::into).collect();
        self.call_for_sequence(Request::ReportFailedReplicas(sender, partitions)).await
    }

    async fn begin_shutdown(
        &self,
        request: tonic::Request<proto::BrokerIdentity>,
    ) -> RpcResult<proto::StoredResponse> {
        self.call_for_sequence(Request::BeginShutdown(convert::broker_identity(authorized(
            PeerRole::Broker,
            request,
        )?)?))
        .await
    }

    async fn create_topics(
        &self,
        request: tonic::Request<proto::CreateTopicsRequest>,
    ) -> RpcResult<proto::AdminResults> {
        let proto::CreateTopicsRequest { topics, validate_only } =
            authorized(PeerRole::Broker, request)?;
        let topics = topics.into_iter().map(|topic| self.new_topic(topic)).collect();
        self.call_for_results(Request::CreateTopics { topics, validate_only }).await
    }

    async fn delete_topics(
        &self,
        request: tonic::Request<proto::DeleteTopicsRequest>,
    ) -> RpcResult<proto::AdminResults> {
        let topics = authorized(PeerRole::Broker, request)?.topics;
        self.call_for_results(Request::DeleteTopics(
            topics.into_iter().map(TopicId::from).collect(),
        ))
        .await
    }

    async fn alter_topics(
        &self,
        request: tonic::Request<proto::AlterTopicsRequest>,
    ) -> RpcResult<proto::AdminResults> {
        let proto::AlterTopicsRequest { alterations, validate_only } =
            authorized(PeerRole::Broker, request)?;
        let alterations =
            alterations.into_iter().map(convert::topic_alteration).collect::<Result<_, _>>()?;
        self.call_for_results(Request::AlterTopics { alterations, validate_only }).await
    }

    async fn elect_preferred(
        &self,
        request: tonic::Request<proto::ElectPreferredRequest>,
    ) -> RpcResult<proto::AdminResults> {
        let partitions = authorized(PeerRole::Broker, request)?.partitions;
        self.call_for_results(Request::ElectPreferred(
            partitions.into_iter().map(Into::into).collect(),
        ))
        .await
    }

    async fn reassign(
        &self,
        request: tonic::Request<proto::ReassignRequest>,
    ) -> RpcResult<proto::AdminResults> {
        self.call_for_results(Request::Reassign(convert::reassignments(authorized(
            PeerRole::Broker,
            request,
        )?)?))
        .await
    }

    async fn configure_brokers(
        &self,
        request: tonic::Request<proto::ConfigureBrokersRequest>,
    ) -> RpcResult<proto::AdminResults> {
        let proto::ConfigureBrokersRequest { edits, validate_only } =
            authorized(PeerRole::Broker, request)?;
        let edits = edits.into_iter().map(convert::broker_config_edit).collect();
        self.call_for_results(Request::ConfigureBrokers { edits, validate_only }).await
    }

    async fn apply_spec(
        &self,
        request: tonic::Request<proto::ApplySpecRequest>,
    ) -> RpcResult<proto::ApplySpecResponse> {
        let request = authorized(PeerRole::Operator, request)?;
        let finalize_after = request.finalize_after_ms.map(Duration::from_millis);
        let Some(spec) = request.spec else {
            self.call(Request::SetFinalizeAfter(finalize_after)).await?;
            return Ok(tonic::Response::new(proto::ApplySpecResponse::default()));
        };
        let request = Request::ApplySpec(spec.into(), finalize_after);
        let Response::Spec(result) = self.call(request).await?.response else { wrong_response() };
        let (rejection, warnings) = match result {
            Ok(warnings) => (None, warnings),
            Err(rejection) => (Some(convert::admin_rejection(rejection)), Vec::new()),
        };
        Ok(tonic::Response::new(proto::ApplySpecResponse { rejection, warnings }))
    }

    async fn apply_topic(
        &self,
        request: tonic::Request<proto::ApplyTopicRequest>,
    ) -> RpcResult<proto::AdminResult> {
        let request = authorized(PeerRole::Operator, request)?;
        let topic = self.new_topic(required(request.topic, "topic")?);
        self.call_for_result(Request::ApplyTopic(topic, required(request.owner, "owner")?)).await
    }

    async fn release_topic(
        &self,
        request: tonic::Request<proto::ReleaseTopicRequest>,
    ) -> RpcResult<proto::AdminResult> {
        let proto::ReleaseTopicRequest { id, owner, delete } =
            authorized(PeerRole::Operator, request)?;
        let id = required(id, "topic id")?;
        let owner = required(owner, "owner")?;
        self.call_for_result(Request::ReleaseTopic { id, owner, delete }).await
    }

    async fn alter_access(
        &self,
        request: tonic::Request<proto::AlterAccessRequest>,
    ) -> RpcResult<proto::AdminResults> {
        authorize(&request, &[PeerRole::Broker, PeerRole::Operator])?;
        let proto::AlterAccessRequest { edits, validate_only } = request.into_inner();
        let edits = edits.into_iter().map(convert::access_edit).collect::<Result<_, _>>();
        let edits = edits.map_err(invalid_argument)?;
        let key = DecoyKey(self.runtime.random_uuid());
        self.call_for_results(Request::AlterAccess { edits, validate_only, key }).await
    }

    async fn apply_user(
        &self,
        request: tonic::Request<proto::ApplyUserRequest>,
    ) -> RpcResult<proto::AdminResult> {
        let user = convert::declared_user(authorized(PeerRole::Operator, request)?)
            .map_err(invalid_argument)?;
        self.call_for_result(Request::ApplyUser(user, DecoyKey(self.runtime.random_uuid()))).await
    }

    async fn release_user(
        &self,
        request: tonic::Request<proto::ReleaseUserRequest>,
    ) -> RpcResult<proto::AdminResult> {
        let proto::ReleaseUserRequest { name, owner } = authorized(PeerRole::Operator, request)?;
        self.call_for_result(Request::ReleaseUser { name, owner: required(owner, "owner")? }).await
    }

    async fn apply_mirror(
        &self,
        request: tonic::Request<state::Mirror>,
    ) -> RpcResult<proto::AdminResult> {
        self.call_for_result(Request::ApplyMirror(authorized(PeerRole::Operator, request)?)).await
    }

    async fn remove_mirror(
        &self,
        request: tonic::Request<proto::RemoveMirrorRequest>,
    ) -> RpcResult<proto::StoredResponse> {
        self.call_for_sequence(Request::RemoveMirror(authorized(PeerRole::Operator, request)?.name))
            .await
    }

    async fn report_mirror(
        &self,
        request: tonic::Request<proto::ReportMirrorRequest>,
    ) -> RpcResult<proto::StoredResponse> {
        let request = authorized(PeerRole::Broker, request)?;
        let sender = convert::broker_identity(required(request.from, "sender")?)?;
        let report: state::MirrorReport = required(request.report, "report")?;
        let ids = report.topics.iter().map(|_| TopicId(self.runtime.random_uuid())).collect();
        self.call_for_sequence(Request::ReportMirror(sender, report, ids)).await
    }

    async fn recover(
        &self,
        request: tonic::Request<proto::RecoverRequest>,
    ) -> RpcResult<proto::StoredResponse> {
        self.call_for_sequence(Request::Recover(convert::admin_override(authorized(
            PeerRole::Operator,
            request,
        )?)))
        .await
    }

    async fn describe(
        &self,
        request: tonic::Request<proto::DescribeRequest>,
    ) -> RpcResult<proto::DescribeResponse> {
        authorized(PeerRole::Operator, request)?;
        let reply = self.call(Request::Describe).await?;
        let Response::Description(description) = reply.response else { wrong_response() };
        Ok(tonic::Response::new(convert::description(description, self.address)))
    }
}

/// Returns the request's message if the caller has this role.
fn authorized<T>(role: PeerRole, request: tonic::Request<T>) -> Result<T, Status> {
    authorize(&request, &[role])?;
    Ok(request.into_inner())
}

fn invalid_argument(error: DecodeError) -> Status {
    Status::invalid_argument(error.to_string())
}

fn wrong_response() -> ! {
    unreachable!("each kind of request has its own kind of response")
}
