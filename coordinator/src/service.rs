//! The gRPC service: checks each caller's role, and queues its request for a decision.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use millrace_coordinator_core::{RegistrationRequest, Rejection, Reply, Request as Ask, Response};
use millrace_ids::{BrokerEpoch, Offset, TopicId};
use millrace_metadata::access::DecoyKey;
use millrace_metadata::{DecodeError, proto as state};
use millrace_rpc::proto::coordinator_server::Coordinator;
use millrace_rpc::{PeerRole, authorize, proto};
use millrace_runtime::random_uuid;
use tokio::sync::{mpsc, oneshot};
use tonic::{Request, Status};

use crate::{OwnProcesses, convert};

pub(crate) type Responder = oneshot::Sender<Result<Reply, Rejection>>;
pub(crate) type Call = (Ask, Responder);
type Served<T> = Result<tonic::Response<T>, Status>;

#[derive(Debug)]
pub(crate) struct Service {
    calls: mpsc::Sender<Call>,
    address: SocketAddr,
    own: Arc<OwnProcesses>,
}

impl Service {
    pub(crate) fn new(
        calls: mpsc::Sender<Call>,
        address: SocketAddr,
        own: Arc<OwnProcesses>,
    ) -> Service {
        Service { calls, address, own }
    }

    async fn admit(
        &self,
        request: Request<proto::RegisterRequest>,
        has_lost_copy: bool,
    ) -> Served<proto::RegisterResponse> {
        let request = from(PeerRole::Broker, request)?;
        let broker = required::<_, state::BrokerRegistration>(request.broker, "broker")?.try_into();
        let registration = RegistrationRequest {
            broker: broker.map_err(invalid)?,
            cluster: request.cluster_id.map(Into::into),
            image_position: request.image_position.map(Into::into),
            clean_shutdown_epoch: request.clean_shutdown_epoch.map(BrokerEpoch),
            has_lost_image: has_lost_copy,
        };
        self.own.note_applicant(&registration.broker);
        let reply = self.ask(Ask::Register(registration)).await?;
        let Response::Registered(member) = reply.response else { mismatch() };
        let cluster_id = Some(member.cluster.into());
        Ok(tonic::Response::new(proto::RegisterResponse { cluster_id, epoch: member.epoch.0 }))
    }

    async fn ask(&self, ask: Ask) -> Result<Reply, Status> {
        let (responder, reply) = oneshot::channel();
        // A closed queue drops the responder, as does the end of a term.
        let _ = self.calls.send((ask, responder)).await;
        match reply.await.unwrap_or(Err(Rejection::NotActive)) {
            Ok(reply) => Ok(reply),
            Err(Rejection::NotActive) => Err(millrace_rpc::standby_status()),
            Err(Rejection::Retriable(why)) => Err(Status::unavailable(why)),
            Err(Rejection::Permanent(why)) => Err(Status::failed_precondition(why)),
        }
    }

    async fn stored(&self, ask: Ask) -> Served<proto::StoredResponse> {
        Ok(tonic::Response::new(proto::StoredResponse {
            sequence: self.ask(ask).await?.sequence.0,
        }))
    }

    async fn topics(&self, ask: Ask) -> Served<proto::AdminResults> {
        let Response::AdminResults(results) = self.ask(ask).await?.response else { mismatch() };
        let results = results.into_iter().map(convert::topic_result).collect();
        Ok(tonic::Response::new(proto::AdminResults { results }))
    }

    async fn topic(&self, ask: Ask) -> Served<proto::AdminResult> {
        Ok(self.topics(ask).await?.map(|mut all| all.results.pop().unwrap_or_else(|| mismatch())))
    }
}

#[tonic::async_trait]
impl Coordinator for Service {
    async fn register(
        &self,
        request: Request<proto::RegisterRequest>,
    ) -> Served<proto::RegisterResponse> {
        self.admit(request, false).await
    }

    async fn register_without_copy(
        &self,
        request: Request<proto::RegisterRequest>,
    ) -> Served<proto::RegisterResponse> {
        self.admit(request, true).await
    }

    async fn report_lost_records(
        &self,
        request: Request<proto::ReportLostRecordsRequest>,
    ) -> Served<proto::StoredResponse> {
        let request = from(PeerRole::Broker, request)?;
        let member = convert::member(required(request.from, "sender")?)?;
        let offsets = (Offset(request.start_offset), Offset(request.end_offset));
        let partition = required(request.partition, "partition")?;
        self.stored(Ask::ReportLostRecords(member, partition, offsets)).await
    }

    async fn acknowledge_losses(
        &self,
        request: Request<proto::AcknowledgeLossesRequest>,
    ) -> Served<proto::StoredResponse> {
        self.stored(Ask::AcknowledgeLosses(from(PeerRole::Operator, request)?.ids)).await
    }

    async fn finalize(
        &self,
        request: Request<proto::FinalizeRequest>,
    ) -> Served<proto::StoredResponse> {
        from(PeerRole::Operator, request)?;
        self.stored(Ask::Finalize).await
    }

    async fn propose_in_sync(
        &self,
        request: Request<proto::AlterPartitionRequest>,
    ) -> Served<proto::StoredResponse> {
        let request = from(PeerRole::Broker, request)?;
        let member = convert::member(required(request.from, "sender")?)?;
        let proposals = request.isr_changes.into_iter().map(convert::proposal);
        self.stored(Ask::AlterPartition(member, proposals.collect::<Result<_, _>>()?)).await
    }

    async fn report_failed_replicas(
        &self,
        request: Request<proto::ReportFailedReplicasRequest>,
    ) -> Served<proto::StoredResponse> {
        let request = from(PeerRole::Broker, request)?;
        let member = convert::member(required(request.from, "sender")?)?;
        let partitions = request.partitions.into_iter().map(Into::into).collect();
        self.stored(Ask::ReportFailedReplicas(member, partitions)).await
    }

    async fn begin_shutdown(
        &self,
        request: Request<proto::BrokerIdentity>,
    ) -> Served<proto::StoredResponse> {
        self.stored(Ask::BeginShutdown(convert::member(from(PeerRole::Broker, request)?)?)).await
    }

    async fn create_topics(
        &self,
        request: Request<proto::CreateTopicsRequest>,
    ) -> Served<proto::AdminResults> {
        let proto::CreateTopicsRequest { topics, validate_only } = from(PeerRole::Broker, request)?;
        let topics = topics.into_iter().map(convert::new_topic).collect();
        self.topics(Ask::CreateTopics { topics, validate_only }).await
    }

    async fn delete_topics(
        &self,
        request: Request<proto::DeleteTopicsRequest>,
    ) -> Served<proto::AdminResults> {
        let topics = from(PeerRole::Broker, request)?.topics;
        self.topics(Ask::DeleteTopics(topics.into_iter().map(TopicId::from).collect())).await
    }

    async fn alter_topics(
        &self,
        request: Request<proto::AlterTopicsRequest>,
    ) -> Served<proto::AdminResults> {
        let proto::AlterTopicsRequest { alterations, validate_only } =
            from(PeerRole::Broker, request)?;
        let alterations =
            alterations.into_iter().map(convert::alteration).collect::<Result<_, _>>()?;
        self.topics(Ask::AlterTopics { alterations, validate_only }).await
    }

    async fn elect_preferred(
        &self,
        request: Request<proto::ElectPreferredRequest>,
    ) -> Served<proto::AdminResults> {
        let partitions = from(PeerRole::Broker, request)?.partitions;
        self.topics(Ask::ElectPreferred(partitions.into_iter().map(Into::into).collect())).await
    }

    async fn reassign(
        &self,
        request: Request<proto::ReassignRequest>,
    ) -> Served<proto::AdminResults> {
        self.topics(Ask::Reassign(convert::reassignments(from(PeerRole::Broker, request)?)?)).await
    }

    async fn configure_brokers(
        &self,
        request: Request<proto::ConfigureBrokersRequest>,
    ) -> Served<proto::AdminResults> {
        let proto::ConfigureBrokersRequest { edits, validate_only } =
            from(PeerRole::Broker, request)?;
        let edits = edits.into_iter().map(convert::broker_edit).collect();
        self.topics(Ask::ConfigureBrokers { edits, validate_only }).await
    }

    async fn apply_spec(
        &self,
        request: Request<proto::ApplySpecRequest>,
    ) -> Served<proto::ApplySpecResponse> {
        let request = from(PeerRole::Operator, request)?;
        let finalize_after = request.finalize_after_ms.map(Duration::from_millis);
        let Some(spec) = request.spec else {
            self.ask(Ask::SetFinalizeAfter(finalize_after)).await?;
            return Ok(tonic::Response::new(proto::ApplySpecResponse::default()));
        };
        let ask = Ask::ApplySpec(spec.into(), finalize_after);
        let Response::Spec(result) = self.ask(ask).await?.response else { mismatch() };
        let (refusal, warnings) = match result {
            Ok(warnings) => (None, warnings),
            Err(refusal) => (Some(convert::refusal(refusal)), Vec::new()),
        };
        Ok(tonic::Response::new(proto::ApplySpecResponse { rejection: refusal, warnings }))
    }

    async fn apply_topic(
        &self,
        request: Request<proto::ApplyTopicRequest>,
    ) -> Served<proto::AdminResult> {
        let request = from(PeerRole::Operator, request)?;
        let topic = convert::new_topic(required(request.topic, "topic")?);
        self.topic(Ask::ApplyTopic(topic, required(request.owner, "owner")?)).await
    }

    async fn release_topic(
        &self,
        request: Request<proto::ReleaseTopicRequest>,
    ) -> Served<proto::AdminResult> {
        let proto::ReleaseTopicRequest { id, owner, delete } = from(PeerRole::Operator, request)?;
        let (id, owner) = (required(id, "topic id")?, required(owner, "owner")?);
        self.topic(Ask::ReleaseTopic { id, owner, delete }).await
    }

    async fn alter_access(
        &self,
        request: Request<proto::AlterAccessRequest>,
    ) -> Served<proto::AdminResults> {
        authorize(&request, &[PeerRole::Broker, PeerRole::Operator])?;
        let proto::AlterAccessRequest { edits, validate_only } = request.into_inner();
        let edits = edits.into_iter().map(convert::access_edit).collect::<Result<_, _>>();
        let (edits, key) = (edits.map_err(invalid)?, DecoyKey(random_uuid()));
        self.topics(Ask::AlterAccess { edits, validate_only, key }).await
    }

    async fn apply_user(
        &self,
        request: Request<proto::ApplyUserRequest>,
    ) -> Served<proto::AdminResult> {
        let user = convert::declared_user(from(PeerRole::Operator, request)?).map_err(invalid)?;
        self.topic(Ask::ApplyUser(user, DecoyKey(random_uuid()))).await
    }

    async fn release_user(
        &self,
        request: Request<proto::ReleaseUserRequest>,
    ) -> Served<proto::AdminResult> {
        let proto::ReleaseUserRequest { name, owner } = from(PeerRole::Operator, request)?;
        self.topic(Ask::ReleaseUser { name, owner: required(owner, "owner")? }).await
    }

    async fn apply_mirror(&self, request: Request<state::Mirror>) -> Served<proto::AdminResult> {
        self.topic(Ask::ApplyMirror(from(PeerRole::Operator, request)?)).await
    }

    async fn remove_mirror(
        &self,
        request: Request<proto::RemoveMirrorRequest>,
    ) -> Served<proto::StoredResponse> {
        self.stored(Ask::RemoveMirror(from(PeerRole::Operator, request)?.name)).await
    }

    async fn report_mirror(
        &self,
        request: Request<proto::ReportMirrorRequest>,
    ) -> Served<proto::StoredResponse> {
        let request = from(PeerRole::Broker, request)?;
        let member = convert::member(required(request.from, "sender")?)?;
        let report: state::MirrorReport = required(request.report, "report")?;
        let ids = report.topics.iter().map(|_| TopicId(random_uuid())).collect();
        self.stored(Ask::ReportMirror(member, report, ids)).await
    }

    async fn recover(
        &self,
        request: Request<proto::RecoverRequest>,
    ) -> Served<proto::StoredResponse> {
        self.stored(Ask::Recover(convert::consent(from(PeerRole::Operator, request)?))).await
    }

    async fn describe(
        &self,
        request: Request<proto::DescribeRequest>,
    ) -> Served<proto::DescribeResponse> {
        from(PeerRole::Operator, request)?;
        let reply = self.ask(Ask::Describe).await?;
        let Response::Description(description) = reply.response else { mismatch() };
        Ok(tonic::Response::new(convert::description(description, self.address)))
    }
}

fn from<T>(role: PeerRole, request: Request<T>) -> Result<T, Status> {
    authorize(&request, &[role])?;
    Ok(request.into_inner())
}

pub(crate) fn required<F: Into<T>, T>(field: Option<F>, name: &str) -> Result<T, Status> {
    field.map(Into::into).ok_or_else(|| Status::invalid_argument(format!("the {name} is missing")))
}

fn invalid(error: DecodeError) -> Status {
    Status::invalid_argument(error.to_string())
}

fn mismatch() -> ! {
    unreachable!("each kind of request has its own kind of answer")
}
