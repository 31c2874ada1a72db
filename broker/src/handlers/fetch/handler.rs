//! Serves a Fetch request: resumes its session, and waits until there are enough records.

use std::collections::BTreeSet;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures::future::OptionFuture;
use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::FetchRequest;
use millrace_broker_runtime::memory::ELEMENT_BYTES;
use millrace_broker_runtime::replica::Replicas;
use millrace_broker_runtime::tier::RemoteReader;
use millrace_broker_runtime::{BrokerRuntime, MetadataCache};
use millrace_ids::{BrokerId, TopicId};
use millrace_kafka_wire::request::TopicRef;
use millrace_kafka_wire::response::{FetchResponse, FetchedPartition, FetchedTopic};
use millrace_metadata::access::{Operation, QuotaType};
use millrace_metadata::settings::ClusterSettings;
use millrace_runtime::Runtime;
use tokio::sync::Notify;

use super::cursor::{Cursor, FetchProgress, read_available};
use super::limits::{fair_response_bytes, max_first_batch_bytes, stated_bytes};
use super::session::{FetchSession, SessionPartition};
use crate::auth::Caller;
use crate::handlers::call::Call;
use crate::handlers::client_quotas::ConnectionQuotas;
use crate::handlers::isolation::READ_COMMITTED;
use crate::handlers::{lookup, timeouts};
use crate::memory::{Budget, Reservation};
use crate::metrics::RequestMetrics;

/// A waiting request holds memory that others may need.
const MAX_WAIT: Duration = Duration::from_secs(60);

pub(crate) struct FetchHandler {
    runtime: Arc<dyn Runtime>,
    metadata: Arc<MetadataCache>,
    replicas: Arc<Replicas>,
    remote_reader: Arc<RemoteReader>,
    session_budget: Budget,
    max_first_batch_bytes: usize,
    metrics: Arc<RequestMetrics>,
}

/// What a connection keeps between its fetches.
#[derive(Default)]
pub(crate) struct FetchState {
    /// The replicas notify this when they have more for a waiting fetch.
    wake: Arc<Notify>,
    session: Option<FetchSession>,
}

pub(crate) struct FetchReservations<'a> {
    /// This is released before a long poll.
    pub(crate) request: Option<Reservation>,
    /// This is empty at first, and grows with the records.
    pub(crate) response: &'a mut Reservation,
}

impl FetchHandler {
    pub(crate) fn new(
        broker: &BrokerRuntime,
        session_budget: Budget,
        metrics: Arc<RequestMetrics>,
    ) -> FetchHandler {
        let foundation = &broker.foundation;
        FetchHandler {
            runtime: foundation.supervisor.runtime().clone(),
            metadata: foundation.metadata.clone(),
            replicas: foundation.replicas.clone(),
            remote_reader: foundation.remote_reader.clone(),
            session_budget,
            max_first_batch_bytes: max_first_batch_bytes(&foundation.memory),
            metrics,
        }
    }

    /// Waits for the request's `min_bytes` until its deadline, or until the client has `disconnected`.
    pub(crate) async fn fetch(
        &self,
        call: Call<'_>,
        mut request: FetchRequest,
        state: &mut FetchState,
        quotas: &mut ConnectionQuotas<'_>,
        reservations: FetchReservations<'_>,
        disconnected: impl Future<Output = ()>,
    ) -> FetchResponse {
        if let Some(throttle_time_ms) = quotas.overdue_throttle_ms(QuotaType::Fetch) {
            return FetchResponse { throttle_time_ms, ..FetchResponse::default() };
        }
        request.max_bytes = request.max_bytes.min(quotas.max_response_bytes(QuotaType::Fetch));
        let (budget, runtime) = (&self.session_budget, &*self.runtime);
        let resumed =
            FetchSession::resume(&mut state.session, budget, runtime, call.version, &request);
        let mut response = match resumed {
            Ok(mut session) => {
                let (partitions, wake) = (&session.partitions, &state.wake);
                let fetched =
                    self.poll(call, request, partitions, wake, reservations, disconnected).await;
                let mut response = self.build_response(call.caller, session.take_changes(fetched));
                if let Some(id) = session.id() {
                    response.session_id = id;
                    state.session = Some(session);
                }
                response
            }
            Err(code) => FetchResponse { error: Some(code), ..FetchResponse::default() },
        };
        let partitions = response.topics.iter().flat_map(|topic| &topic.partitions);
        let chunks = partitions.flat_map(|partition| &partition.records);
        let size_bytes = chunks.map(|chunk| chunk.len()).sum();
        response.throttle_time_ms = quotas.charge(QuotaType::Fetch, size_bytes);
        self.metrics.record_fetch(&response);
        response
    }

    /// Reads the partitions until the response is due. Returns a result for each of `partitions`.
    async fn poll(
        &self,
        call: Call<'_>,
        request: FetchRequest,
        partitions: &[SessionPartition],
        wake: &Arc<Notify>,
        mut reservations: FetchReservations<'_>,
        disconnected: impl Future<Output = ()>,
    ) -> Vec<FetchedPartition> {
        let start = self.runtime.now();
        let max_wait = timeouts::from_millis(request.max_wait_ms).min(MAX_WAIT);
        let (min_bytes, max_bytes) =
            (stated_bytes(request.min_bytes), stated_bytes(request.max_bytes));
        let mut cursors = self.open_cursors(call.caller, &request, partitions);
        let has_error = cursors.iter().any(|cursor| cursor.fetched.error.is_some());
        let mut progress = FetchProgress {
            version: call.version,
            closer_brokers: self.closer_brokers(call.caller, &request.rack_id),
            max_first_batch_bytes: self.max_first_batch_bytes,
            wake,
            remote_reader: &self.remote_reader,
            size_bytes: 0,
            planned_bytes: 0,
            max_bytes: 0,
            reservation: reservations.response,
            missing_bytes: None,
            must_respond: cursors.is_empty() || has_error,
        };
        drop(request);
        progress.reservation.restart_pace();

        let mut disconnected = pin!(disconnected);
        // The async block is lazy, so the timer is created only if the request has to wait.
        let mut expired = pin!(async { self.runtime.sleep_until(start + max_wait).await });
        let mut granted_bytes = None;
        // This covers what the partitions of a large request hold during a long poll.
        let mut partitions_reservation = None;
        loop {
            let fair_bytes = || fair_response_bytes(progress.reservation.budget());
            progress.max_bytes = max_bytes.min(granted_bytes.take().unwrap_or_else(fair_bytes));
            read_available(&mut cursors, &mut progress).await;
            progress.reservation.resize(progress.size_bytes);
            if let Some(missing_bytes) = progress.missing_bytes.take() {
                if progress.size_bytes > 0 || progress.must_respond {
                    break;
                }
                // This waits beyond the client's own limit. Otherwise the client would lose its place
                // in the queue with each request.
                let mut claim = progress.reservation.budget().claim(missing_bytes);
                *progress.reservation = tokio::select! {
                    biased;
                    reservation = claim.granted() => reservation,
                    () = self.runtime.sleep_until(start + MAX_WAIT) => break,
                    () = &mut disconnected => break,
                };
                granted_bytes = Some(progress.reservation.size_bytes());
                continue;
            }
            if progress.size_bytes >= min_bytes || progress.must_respond || max_wait.is_zero() {
                break;
            }
            if let Some(request_reservation) = reservations.request.take() {
                partitions_reservation = request_reservation.into_attached();
                if let Some(reservation) = &mut partitions_reservation {
                    let held_bytes = 2 * partitions.len() * ELEMENT_BYTES;
                    reservation.resize(reservation.size_bytes().min(held_bytes));
                }
            }
            let partitions_stalled = partitions_reservation.as_ref().map(Reservation::stalled);
            tokio::select! {
                biased;
                () = &mut expired => break,
                () = &mut disconnected => break,
                () = progress.reservation.stalled() => break,
                Some(()) = OptionFuture::from(partitions_stalled) => break,
                () = wake.notified() => {}
            }
        }
        cursors.into_iter().map(|cursor| cursor.fetched).collect()
    }

    fn open_cursors(
        &self,
        caller: &Caller,
        request: &FetchRequest,
        partitions: &[SessionPartition],
    ) -> Vec<Cursor> {
        let image = self.metadata.image();
        // Brokers do not replicate with Fetch, but tools pose as replicas. They need the permission
        // that Kafka asks of a replica.
        let is_replica = request.replica_id.0.max(request.replica_state.replica_id.0) >= 0;
        let replica_authorization =
            is_replica.then(|| caller.authorize_cluster(Operation::ClusterAction));
        let look_up = |topic| match replica_authorization {
            None => lookup::authorized_topic(&image, caller, Operation::Read, topic),
            Some(Ok(())) => lookup::topic(&image, topic),
            Some(Err(_)) => Err(Code::TopicAuthorizationFailed),
        };
        let is_read_committed = request.isolation_level == READ_COMMITTED;
        let mut cursors = Vec::with_capacity(partitions.len());
        for same_topic in partitions.chunk_by(|left, right| left.topic == right.topic) {
            let topic = look_up(&same_topic[0].topic);
            for SessionPartition { request, .. } in same_topic {
                let replica = lookup::replica(&self.replicas, topic, request.partition);
                cursors.push(Cursor::new(replica, request, is_read_committed));
            }
        }
        cursors
    }

    /// Returns the brokers in the client's rack, unless this broker is one of them (KIP-392).
    fn closer_brokers(&self, caller: &Caller, rack: &str) -> Vec<BrokerId> {
        if rack.is_empty() {
            return Vec::new();
        }
        let image = self.metadata.image();
        if image.rack(self.metadata.broker_id()) == Some(rack)
            || !ClusterSettings::resolve(image.spec()).fetch_from_follower
        {
            return Vec::new();
        }
        let closer = image.brokers().filter(|broker| {
            image.rack(broker.id) == Some(rack)
                && image.advertised_address(broker, caller.listener_name()).is_some()
        });
        closer.map(|broker| broker.id).collect()
    }

    fn build_response(
        &self,
        caller: &Caller,
        partitions: Vec<(TopicRef, FetchedPartition)>,
    ) -> FetchResponse {
        let (image, broker_id) = (self.metadata.image(), self.metadata.broker_id());
        let (mut topics, mut leaders) = (Vec::<FetchedTopic>::new(), BTreeSet::new());
        for (topic, mut partition) in partitions {
            if matches!(partition.error, Some(Code::NotLeaderOrFollower | Code::FencedLeaderEpoch))
            {
                partition.current_leader = lookup::current_leader(
                    broker_id,
                    &self.replicas,
                    &image,
                    &topic,
                    partition.index,
                );
                leaders.extend(partition.current_leader.map(|(leader, _)| leader));
            }
            let (name, id) = match topic {
                TopicRef::Name(name) => (name, TopicId(0)),
                TopicRef::Id(id) => (Default::default(), id),
            };
            match topics.last_mut() {
                Some(last) if last.name == name && last.id == id => last.partitions.push(partition),
                _ => topics.push(FetchedTopic { name, id, partitions: vec![partition] }),
            }
        }
        let endpoint_of = |leader| lookup::live_endpoint(&image, caller, leader);
        let node_endpoints = leaders.into_iter().filter_map(endpoint_of).collect();
        FetchResponse { topics, node_endpoints, ..FetchResponse::default() }
    }
}
