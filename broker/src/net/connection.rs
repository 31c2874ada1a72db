//! One client's connection, after its handshakes.
//!
//! Produce requests are pipelined: each is appended when it arrives, and gets its response in its turn. Any
//! other request starts after all earlier responses are sent, and delays the requests after it. A client
//! therefore sees exactly the order that it would see from Kafka.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::mem;
use std::sync::Arc;
use std::time::Duration;

use bytes::Buf;
use futures::FutureExt;
use futures::future::{BoxFuture, Fuse, OptionFuture};
use kafka_protocol::messages::ApiKey;
use millrace_broker_runtime::MetadataCache;
use millrace_broker_runtime::memory::{ELEMENT_BYTES, MemoryBudgets};
use millrace_kafka_wire::request::{
    self, MAX_ELEMENTS, ProduceRequest, Request, RequestContext, RequestError,
};
use millrace_kafka_wire::response::{self, EncodeError};
use millrace_metadata::access::QuotaType;
use millrace_runtime::Runtime;

use super::frame_error::FrameError;
use super::frames::{Frame, FrameReader};
use super::listener::Listener;
use super::response_writer::{ResponseWriter, SendError};
use super::sasl_exchange::{AUTHENTICATION_TIMEOUT, SaslContext, SaslExchange};
use super::stream::ReadHalf;
use crate::auth::{Caller, Identity, Proof, audit_authentication_failure};
use crate::handlers::{
    Call, ConnectionParts, ConnectionQuotas, Dispatcher, FetchState, PendingProduce,
    ProduceHandler, QuotaBuckets, RejectedBatches, client_id,
};
use crate::memory::{MemoryPools, Reservation};
use crate::metrics::RequestMetrics;

/// Beyond any of these three limits, no more requests are read until the client has read its responses.
const MAX_PIPELINED_REQUESTS: usize = 64;
/// An entry is a partition or an invalid record that a response will list.
const MAX_PIPELINED_ENTRIES: usize = 50_000;
const MAX_UNSENT_BYTES: usize = 256 << 10;

const ACTIVITY_CHECK_INTERVAL: Duration = Duration::from_secs(30);
/// A large request holds a reservation, so at least this much of it must arrive between two checks.
const MIN_BYTES_PER_CHECK: u64 = 1 << 20;
/// Kafka's `connections.max.idle.ms`.
const MAX_IDLE: Duration = Duration::from_secs(600);
/// The time for reading past a request that is too large.
const SKIP_TIMEOUT: Duration = Duration::from_secs(120);
/// The time for sending the last responses of a connection that is closing.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(30);
/// Few array elements in a request are smaller than this.
const MIN_ELEMENT_BYTES: usize = 4;

#[derive(Debug, thiserror::Error)]
enum CloseReason {
    #[error("the client disconnected")]
    Disconnected,
    #[error("the client has been idle, or has not read its responses, for {MAX_IDLE:?}")]
    Idle,
    #[error(transparent)]
    Send(#[from] SendError),
    #[error("a request comes too slowly")]
    SlowRequest,
    #[error("its user, or the user's certificate, has been removed")]
    Revoked,
    #[error("its session has expired")]
    SessionExpired,
    #[error("it failed to reauthenticate")]
    ReauthenticationFailed,
    #[error(transparent)]
    Frame(#[from] FrameError),
    #[error(transparent)]
    Request(#[from] RequestError),
    #[error(transparent)]
    Response(#[from] EncodeError),
    /// The producer gets no response, so only a closed connection makes it look for the leader again.
    #[error("a Produce request with acks=0 failed: {0}")]
    UnacknowledgedProduce(kafka_protocol::ResponseError),
}

/// What all connections of a broker share.
pub(super) struct ConnectionContext {
    pub(super) runtime: Arc<dyn Runtime>,
    pub(super) metadata: Arc<MetadataCache>,
    pub(super) memory: MemoryBudgets,
    pub(super) pools: MemoryPools,
    pub(super) sasl: SaslContext,
    pub(super) quota_buckets: QuotaBuckets,
    pub(super) produce: ProduceHandler,
    pub(super) dispatcher: Dispatcher,
    pub(super) request_metrics: Arc<RequestMetrics>,
}

pub(super) struct Connection<'a> {
    context: &'a ConnectionContext,
    listener: &'a Listener,
    reader: FrameReader<ReadHalf>,
    writer: ResponseWriter,
    /// The Produce requests whose responses are not encoded yet, oldest first.
    pipelined: VecDeque<(RequestContext, PendingProduce)>,
    pipelined_entries: usize,
    caller: Caller,
    /// This completes when the caller's identity is no longer valid.
    revoked: Fuse<BoxFuture<'static, ()>>,
    quotas: ConnectionQuotas<'a>,
    fetch_state: FetchState,
    rejected_batches: RejectedBatches,
}

/// Notices a client that is idle, or that sends a large request too slowly.
#[derive(Default)]
struct ActivityMonitor {
    received_bytes: u64,
    idle_for: Duration,
    /// The last check found a large frame unfinished, and no frame has been completed since.
    was_within_frame: bool,
}

impl<'a> Connection<'a> {
    pub(super) fn new(
        context: &'a ConnectionContext,
        listener: &'a Listener,
        reader: FrameReader<ReadHalf>,
        writer: ResponseWriter,
        caller: Caller,
    ) -> Connection<'a> {
        Connection {
            revoked: watch_for_revocation(&context.metadata, &caller.identity),
            quotas: ConnectionQuotas::new(&context.quota_buckets),
            context,
            listener,
            reader,
            writer,
            pipelined: VecDeque::new(),
            pipelined_entries: 0,
            caller,
            fetch_state: FetchState::default(),
            rejected_batches: RejectedBatches::default(),
        }
    }

    pub(super) async fn serve(&mut self) {
        let Err(reason) = self.run().await;
        let peer = self.caller.peer;
        match reason {
            CloseReason::Revoked | CloseReason::SessionExpired => {
                let user = &self.caller.identity.user;
                return audit_authentication_failure(&self.listener.metrics, peer, user, &reason);
            }
            CloseReason::Idle
            | CloseReason::ReauthenticationFailed
            | CloseReason::Send(SendError::Socket(_))
            | CloseReason::Frame(FrameError::Socket(_)) => {
                return tracing::debug!(%peer, %reason, "disconnected");
            }
            CloseReason::Disconnected => {}
            _ => tracing::warn!(%peer, %reason, "closing a client's connection"),
        }
        // The requests before the error still get their responses, unless sending has failed.
        if !matches!(reason, CloseReason::Send(_)) {
            self.reader.abandon();
            _ = self.drain_within(CLOSE_TIMEOUT, None).await;
        }
    }

    async fn run(&mut self) -> Result<Infallible, CloseReason> {
        let runtime = &self.context.runtime;
        let mut activity = ActivityMonitor::default();
        let mut next_check = runtime.sleep(ACTIVITY_CHECK_INTERVAL);
        loop {
            let muted_until = self.quotas.muted_until();
            let unmuted = OptionFuture::from(muted_until.map(|end| runtime.sleep_until(end)));
            let accepts_requests = muted_until.is_none()
                && self.pipelined.len() < MAX_PIPELINED_REQUESTS
                && self.pipelined_entries < MAX_PIPELINED_ENTRIES
                && self.writer.output.remaining() < MAX_UNSENT_BYTES;
            // With this order of the branches, all responses that are ready leave in one write.
            tokio::select! {
                biased;
                Some(()) = wait_for_oldest(&mut self.pipelined) => self.respond_to_oldest()?,
                sent = self.writer.send_some(), if self.writer.has_unsent() => sent?,
                Some(()) = unmuted => self.quotas.unmute(),
                frame = self.reader.next(), if accepts_requests || self.reader.has_large_frame_begun() => {
                    activity.was_within_frame = false;
                    self.handle_frame(frame?.ok_or(CloseReason::Disconnected)?).await?;
                }
                () = &mut self.revoked => return Err(CloseReason::Revoked),
                () = &mut next_check => {
                    activity.check(&self.reader)?;
                    next_check = runtime.sleep(ACTIVITY_CHECK_INTERVAL);
                }
            }
        }
    }

    async fn handle_frame(&mut self, frame: Frame) -> Result<(), CloseReason> {
        let ConnectionContext { runtime, memory, pools, .. } = self.context;
        let (frame_bytes, bytes, mut reservation) = match frame {
            Frame::Whole { bytes, reservation } => (bytes.len(), bytes, reservation),
            Frame::Oversized { size_bytes } => {
                let skip = runtime.timeout(SKIP_TIMEOUT, self.reader.skip_records(size_bytes));
                (size_bytes, Box::pin(skip).await.map_err(|_| CloseReason::SlowRequest)??, None)
            }
        };
        let max_elements = memory.max_request_elements().min(MAX_ELEMENTS);
        // A Produce request is mostly records, which are not decoded.
        let is_produce = bytes.starts_with(&(ApiKey::Produce as i16).to_be_bytes());
        if !is_produce && let Some(reservation) = &mut reservation {
            let decoded_bytes = (frame_bytes / MIN_ELEMENT_BYTES).min(max_elements) * ELEMENT_BYTES;
            reservation.attach(pools.decoded_requests.reserve(decoded_bytes).await);
        }
        let (mut header, request) = request::decode_within(bytes, max_elements)?;
        self.refresh(&header)?;
        if let Proof::Password { session, .. } = self.caller.identity.proof {
            let lifetime = self.caller.max_session_lifetime;
            if let Request::SaslHandshake(handshake) = &request
                && (session.has_lifetime || lifetime.is_some())
            {
                // Nothing that refers to the frame is kept during the exchange.
                let mechanism = handshake.mechanism.to_string();
                drop((request, reservation));
                header.client_id = None;
                return Box::pin(self.reauthenticate(&header, &mechanism)).await;
            }
            if lifetime.is_some_and(|lifetime| runtime.now().since(session.start) >= lifetime) {
                return Err(CloseReason::SessionExpired);
            }
        }
        match request {
            Request::Produce(request) => self.handle_produce(header, request, frame_bytes).await,
            // This is boxed, so that a connection that waits for a request holds no handler's state.
            request => Box::pin(self.handle_other(header, request, reservation)).await,
        }
    }

    async fn handle_produce(
        &mut self,
        header: RequestContext,
        request: ProduceRequest,
        frame_bytes: usize,
    ) -> Result<(), CloseReason> {
        let (handler, expects_response) = (&self.context.produce, request.acks != 0);
        let call = Call::new(&self.caller, &header);
        let mut pending =
            handler.append(call, request, frame_bytes, &mut self.rejected_batches).await;
        pending.throttle_ms = self.quotas.charge(QuotaType::Produce, frame_bytes);
        if expects_response {
            self.pipelined_entries += pending.entry_count();
            // The client id would keep the whole frame in memory.
            self.pipelined.push_back((RequestContext { client_id: None, ..header }, pending));
            return Ok(());
        }
        handler.record_metrics(&pending);
        match pending.first_error() {
            Some(code) => Err(CloseReason::UnacknowledgedProduce(code)),
            None => Ok(()),
        }
    }

    async fn handle_other(
        &mut self,
        mut header: RequestContext,
        request: Request,
        reservation: Option<Reservation>,
    ) -> Result<(), CloseReason> {
        let ConnectionContext { runtime, dispatcher, request_metrics, .. } = self.context;
        let start = runtime.now();
        self.drain_within(MAX_IDLE, reservation.as_ref()).await?;
        self.refresh(&header)?;
        if reservation.is_some() {
            // A handler that releases the reservation must be able to free the frame.
            header.client_id = header.client_id.map(|id| id.to_string().into());
        }
        let disconnected = async {
            tokio::select! {
                biased;
                () = &mut self.revoked => {}
                () = self.reader.disconnected() => {}
            }
        };
        let parts = ConnectionParts {
            request_reservation: reservation,
            response_reservation: &mut self.writer.reservation,
            output: &mut self.writer.output,
            fetch_state: &mut self.fetch_state,
            quotas: &mut self.quotas,
        };
        dispatcher.dispatch(Call::new(&self.caller, &header), request, parts, disconnected).await?;
        request_metrics.record_duration(header.api, runtime.now().since(start));
        // A user who was removed while the request waited must not get its response.
        self.refresh(&header)?;
        self.writer.reservation.restart_pace();
        Ok(self.writer.charge_output()?)
    }

    /// Brings the caller's permissions and quotas up to date with the metadata image.
    fn refresh(&mut self, header: &RequestContext) -> Result<(), CloseReason> {
        let image = self.context.metadata.image();
        self.quotas.refresh(image.access(), &self.caller.identity.user, client_id(header));
        if self.caller.refresh(&image) { Ok(()) } else { Err(CloseReason::Revoked) }
    }

    async fn reauthenticate(
        &mut self,
        header: &RequestContext,
        mechanism: &str,
    ) -> Result<(), CloseReason> {
        self.drain_within(MAX_IDLE, None).await?;
        self.refresh(header)?;
        let Connection { context, listener, reader, writer, caller, .. } = self;
        let exchange =
            SaslExchange { context: &context.sasl, listener, peer: caller.peer, reader, writer };
        let exchange = exchange.after_handshake(header, mechanism, Some(&caller.identity));
        let Ok(Some(identity)) = context.runtime.timeout(AUTHENTICATION_TIMEOUT, exchange).await
        else {
            return Err(CloseReason::ReauthenticationFailed);
        };
        caller.identity = identity;
        Ok(())
    }

    /// Sends the responses to all earlier requests. `waiting` is the reservation of the request that is next.
    async fn drain_within(
        &mut self,
        limit: Duration,
        waiting: Option<&Reservation>,
    ) -> Result<(), CloseReason> {
        let runtime = &self.context.runtime;
        runtime.timeout(limit, self.drain(waiting)).await.map_err(|_| CloseReason::Idle)?
    }

    async fn drain(&mut self, waiting: Option<&Reservation>) -> Result<(), CloseReason> {
        loop {
            while self.writer.has_unsent() {
                let stalled = OptionFuture::from(waiting.map(Reservation::stalled));
                tokio::select! {
                    biased;
                    sent = self.writer.send_some() => sent?,
                    () = &mut self.revoked => return Err(CloseReason::Revoked),
                    Some(()) = stalled => return Err(SendError::Unread.into()),
                }
            }
            match wait_for_oldest(&mut self.pipelined).await {
                Some(()) => self.respond_to_oldest()?,
                None => return Ok(()),
            }
        }
    }

    fn respond_to_oldest(&mut self) -> Result<(), CloseReason> {
        let Some((header, pending)) = self.pipelined.pop_front() else { return Ok(()) };
        self.pipelined_entries -= pending.entry_count();
        self.context.produce.record_metrics(&pending);
        let response = self.context.produce.respond(Call::new(&self.caller, &header), pending);
        response::encode(&header, &response, &mut self.writer.output)?;
        Ok(self.writer.charge_output()?)
    }
}

impl ActivityMonitor {
    fn check(&mut self, reader: &FrameReader<ReadHalf>) -> Result<(), CloseReason> {
        let new_bytes = reader.received_bytes() - self.received_bytes;
        self.received_bytes += new_bytes;
        self.idle_for = match new_bytes {
            0 => self.idle_for + ACTIVITY_CHECK_INTERVAL,
            _ => Duration::ZERO,
        };
        let is_within_frame = reader.is_within_large_frame();
        let was_within_frame = mem::replace(&mut self.was_within_frame, is_within_frame);
        if was_within_frame && is_within_frame && new_bytes < MIN_BYTES_PER_CHECK {
            return Err(CloseReason::SlowRequest);
        }
        if self.idle_for >= MAX_IDLE {
            return Err(CloseReason::Idle);
        }
        Ok(())
    }
}

fn watch_for_revocation(
    metadata: &Arc<MetadataCache>,
    identity: &Identity,
) -> Fuse<BoxFuture<'static, ()>> {
    if matches!(identity.proof, Proof::Irrevocable) {
        return Fuse::terminated();
    }
    let (metadata, identity) = (metadata.clone(), identity.clone());
    async move { metadata.wait_for(|image| !identity.is_valid_in(image)).await }.boxed().fuse()
}

/// Waits until the oldest Produce request has its results. Returns `None` at once if there is none.
async fn wait_for_oldest(pipelined: &mut VecDeque<(RequestContext, PendingProduce)>) -> Option<()> {
    let (_, pending) = pipelined.front_mut()?;
    pending.wait_for_acks().await;
    Some(())
}
