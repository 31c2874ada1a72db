//! One client's connection.
//!
//! Produce requests are pipelined: each is appended as it arrives, and answered in its turn. Any
//! other request starts after those before it are answered and holds back those after it, so a
//! client sees exactly the order that it would see from Kafka.

use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;
use std::time::Duration;

use bytes::Buf;
use futures::FutureExt;
use futures::future::{BoxFuture, Fuse, OptionFuture};
use kafka_protocol::messages::ApiKey;
use millrace_kafka_wire::request::{self, MAX_ELEMENTS, Request, RequestContext, RequestError};
use millrace_kafka_wire::response::{self, EncodeError};
use millrace_metadata::access::QuotaType;
use tokio::time::{Instant, MissedTickBehavior, interval_at, sleep_until, timeout};

use super::budget::Share;
use super::caller::{Caller, Identity, Proof, note_failure};
use super::door::{MAX_LOGIN, Reader};
use super::frames::{Frame, FrameError, Frames};
use super::metering::{Accounts, Meter};
use super::produce::{self, Produced};
use super::refusals::Refusals;
use super::sasl::Login;
use super::sending::{SendError, Sending};
use super::{dispatch, fetch};
use crate::memory::ELEMENT_BYTES;
use crate::node::Node;

/// Past any of these, no more requests are read until the client has taken its answers.
const MAX_PIPELINED_REQUESTS: usize = 64;
const MAX_PIPELINED_PARTITIONS: usize = 50_000;
const MAX_UNSENT_BYTES: usize = 256 << 10;
const PATROL_INTERVAL: Duration = Duration::from_secs(30);
/// A large request holds a share of the budget, and so may not trickle in.
const MIN_BYTES_A_PATROL: u64 = 1 << 20;
/// The time for reading past a request that is too large.
const MAX_SKIPPING: Duration = Duration::from_secs(120);
/// Few array elements are smaller than this in a request.
const MIN_ELEMENT_BYTES: usize = 4;
/// Kafka's `connections.max.idle.ms`.
const MAX_IDLE: Duration = Duration::from_secs(600);

#[derive(Debug, thiserror::Error)]
enum Ending {
    #[error("the client hung up")]
    HungUp,
    #[error("the client has been idle, or has not read its answers, for {MAX_IDLE:?}")]
    Idle,
    #[error(transparent)]
    Send(#[from] SendError),
    #[error("a request comes too slowly")]
    HalfSent,
    #[error("its user, or the user's certificate, has been removed")]
    Revoked,
    #[error("its session has run out")]
    Expired,
    #[error("it failed to authenticate again")]
    Unrenewed,
    #[error(transparent)]
    Frame(#[from] FrameError),
    #[error(transparent)]
    Request(#[from] RequestError),
    #[error(transparent)]
    Response(#[from] EncodeError),
    /// It gets no answer, so this is the only way to make it look for the leader again.
    #[error("a Produce request with acks=0 failed: {0}")]
    Unacknowledged(kafka_protocol::ResponseError),
}

struct Connection {
    node: Arc<Node>,
    frames: Frames<Reader>,
    sending: Sending,
    pipelined: VecDeque<(RequestContext, Produced)>,
    pipelined_partitions: usize,
    caller: Caller,
    revoked: Fuse<BoxFuture<'static, ()>>,
    meter: Meter,
    fetcher: fetch::Fetcher,
    refusals: Refusals,
}

pub(super) async fn serve(
    node: Arc<Node>,
    frames: Frames<Reader>,
    sending: Sending,
    caller: Caller,
    accounts: Accounts,
) {
    let peer = caller.peer;
    let mut connection = Connection {
        revoked: revocation(&node, &caller.identity),
        fetcher: fetch::Fetcher::new(node.pools.fetch_sessions.clone()),
        node,
        frames,
        sending,
        pipelined: VecDeque::new(),
        pipelined_partitions: 0,
        caller,
        meter: Meter::new(accounts),
        refusals: Refusals::default(),
    };
    let Err(ending) = connection.run().await;
    match ending {
        Ending::Revoked | Ending::Expired => {
            let Caller { listener, identity, .. } = &connection.caller;
            return note_failure(listener, peer, &identity.user, &ending);
        }
        Ending::Idle
        | Ending::Unrenewed
        | Ending::Send(SendError::Socket(_))
        | Ending::Frame(FrameError::Socket(_)) => {
            return tracing::debug!(%peer, %ending, "disconnected");
        }
        Ending::HungUp => {}
        _ => tracing::warn!(%peer, reason = %ending, "closing a client's connection"),
    }
    // What came before the fault is still answered, unless the answers are the fault.
    if !matches!(ending, Ending::Send(_)) {
        connection.frames.abandon();
        _ = timeout(PATROL_INTERVAL, connection.settle(None)).await;
    }
}

/// Resolves when the identity no longer holds.
fn revocation(node: &Arc<Node>, identity: &Identity) -> Fuse<BoxFuture<'static, ()>> {
    if matches!(identity.proof, Proof::Final) {
        return Fuse::terminated();
    }
    let (node, identity) = (node.clone(), identity.clone());
    async move { node.await_state(|state| !identity.holds(state)).await }.boxed().fuse()
}

impl Connection {
    async fn run(&mut self) -> Result<std::convert::Infallible, Ending> {
        let mut patrol = interval_at(Instant::now() + PATROL_INTERVAL, PATROL_INTERVAL);
        patrol.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let (mut seen_bytes, mut quiet_for, mut was_within_frame) = (0, Duration::ZERO, false);
        loop {
            let muted_until = self.meter.muted_until;
            let has_room = muted_until.is_none()
                && self.pipelined.len() < MAX_PIPELINED_REQUESTS
                && self.pipelined_partitions < MAX_PIPELINED_PARTITIONS
                && self.sending.output.remaining() < MAX_UNSENT_BYTES;
            // In this order, all answers that are ready leave in one write.
            tokio::select! {
                biased;
                Some(()) = await_first(&mut self.pipelined) => self.answer_first()?,
                sent = self.sending.send_some(), if self.sending.has_unsent() => sent?,
                Some(()) = OptionFuture::from(muted_until.map(sleep_until)) => self.meter.muted_until = None,
                frame = self.frames.next(), if has_room || self.frames.has_begun() => {
                    was_within_frame = false;
                    self.handle(frame?.ok_or(Ending::HungUp)?).await?;
                }
                () = &mut self.revoked => return Err(Ending::Revoked),
                _ = patrol.tick() => {
                    let new_bytes = self.frames.received_bytes() - seen_bytes;
                    seen_bytes += new_bytes;
                    quiet_for = if new_bytes == 0 { quiet_for + PATROL_INTERVAL } else { Duration::ZERO };
                    let is_within_frame = self.frames.is_within_large_frame();
                    let is_stuck = mem::replace(&mut was_within_frame, is_within_frame) && is_within_frame;
                    if is_stuck && new_bytes < MIN_BYTES_A_PATROL {
                        return Err(Ending::HalfSent);
                    } else if quiet_for >= MAX_IDLE {
                        return Err(Ending::Idle);
                    }
                }
            }
        }
    }

    async fn handle(&mut self, frame: Frame) -> Result<(), Ending> {
        let (frame_bytes, bytes, mut share) = match frame {
            Frame::Whole { bytes, share } => (bytes.len(), bytes, share),
            Frame::Oversized { size_bytes } => {
                let skipping = timeout(MAX_SKIPPING, self.frames.skip_records(size_bytes));
                (size_bytes, Box::pin(skipping).await.map_err(|_| Ending::HalfSent)??, None)
            }
        };
        let max_elements = self.node.memory.max_request_elements().min(MAX_ELEMENTS);
        // A Produce request is mostly records, which are not decoded.
        let is_produce = bytes.starts_with(&(ApiKey::Produce as i16).to_be_bytes());
        if let Some(share) = share.as_mut().filter(|_| !is_produce) {
            let decoded_bytes = (frame_bytes / MIN_ELEMENT_BYTES).min(max_elements) * ELEMENT_BYTES;
            share.attach(self.node.pools.decoded_requests.acquire(decoded_bytes).await);
        }
        let (mut head, request) = request::decode_within(bytes, max_elements)?;
        self.refresh(&head)?;
        if let Proof::Password { session, .. } = self.caller.identity.proof {
            let life = self.caller.max_session;
            if let (true, Request::SaslHandshake(it)) =
                (session.is_limited || life.is_some(), &request)
            {
                let mechanism = it.mechanism.to_string();
                drop((request, share));
                head.client_id = None;
                return Box::pin(self.authenticate_again(&head, &mechanism)).await;
            } else if life.is_some_and(|life| session.start.elapsed() >= life) {
                return Err(Ending::Expired);
            }
        }
        if let Request::Produce(request) = request {
            let wants_answer = request.acks != 0;
            let (node, caller, refusals) = (&self.node, &self.caller, &mut self.refusals);
            let mut produced =
                produce::append(node, caller, head.version, request, frame_bytes, refusals).await;
            produced.throttle_ms = self.meter.charge(QuotaType::Produce, frame_bytes);
            if wants_answer {
                self.pipelined_partitions += produced.partition_count();
                // Without the client id, which would keep the whole frame in memory.
                self.pipelined.push_back((RequestContext { client_id: None, ..head }, produced));
                return Ok(());
            }
            produced.report(&self.node);
            return produced
                .first_failure()
                .map_or(Ok(()), |code| Err(Ending::Unacknowledged(code)));
        }
        let start = self.node.clock.now();
        timeout(MAX_IDLE, self.settle(share.as_ref())).await.map_err(|_| Ending::Idle)??;
        self.refresh(&head)?;
        if share.is_some() {
            // A handler that gives up the share must be able to free the frame.
            head.client_id = head.client_id.map(|id| id.to_string().into());
        }
        // Boxed, so that a connection that waits for a request holds no handler's state.
        let call = dispatch::Call { node: &self.node, head: &head, caller: &self.caller };
        let hung_up = async {
            tokio::select! { () = self.frames.hung_up() => {}, () = &mut self.revoked => {} }
        };
        let (fetcher, meter) = (&mut self.fetcher, &mut self.meter);
        Box::pin(call.answer(request, fetcher, meter, hung_up, share, &mut self.sending)).await?;
        self.node.metrics.requests.note_answer(head.api, self.node.clock.now().since(start));
        // What a request has waited for is not for a user who has been removed meanwhile.
        self.refresh(&head)?;
        self.sending.share.start_pace();
        Ok(self.sending.account()?)
    }

    fn refresh(&mut self, head: &RequestContext) -> Result<(), Ending> {
        let state = self.node.state();
        self.meter.refresh(state.access(), &self.caller.identity.user, dispatch::client_id(head));
        self.caller.refresh(&state).then_some(()).ok_or(Ending::Revoked)
    }

    async fn authenticate_again(
        &mut self,
        head: &RequestContext,
        mechanism: &str,
    ) -> Result<(), Ending> {
        timeout(MAX_IDLE, self.settle(None)).await.map_err(|_| Ending::Idle)??;
        self.refresh(head)?;
        let Connection { node, frames, sending, caller, .. } = self;
        let login = Login { node, listener: &caller.listener, peer: caller.peer, frames, sending };
        let renewed =
            timeout(MAX_LOGIN, login.exchange(head, mechanism, Some(&caller.identity))).await;
        caller.identity = renewed.ok().flatten().ok_or(Ending::Unrenewed)?;
        Ok(())
    }

    /// Answers all that is pipelined, and sends it. `waiting` is held by the request that is next.
    async fn settle(&mut self, waiting: Option<&Share>) -> Result<(), Ending> {
        loop {
            while self.sending.has_unsent() {
                let stalled = OptionFuture::from(waiting.map(Share::stalled));
                tokio::select! {
                    biased;
                    sent = self.sending.send_some() => sent?,
                    () = &mut self.revoked => return Err(Ending::Revoked),
                    Some(()) = stalled => return Err(SendError::Unread.into()),
                }
            }
            match await_first(&mut self.pipelined).await {
                Some(()) => self.answer_first()?,
                None => return Ok(()),
            }
        }
    }

    fn answer_first(&mut self) -> Result<(), Ending> {
        let Some((head, produced)) = self.pipelined.pop_front() else { return Ok(()) };
        self.pipelined_partitions -= produced.partition_count();
        produced.report(&self.node);
        let answer = produced.into_response(&self.node, &self.caller, head.version);
        response::encode(&head, &answer, &mut self.sending.output)?;
        Ok(self.sending.account()?)
    }
}

async fn await_first(pipelined: &mut VecDeque<(RequestContext, Produced)>) -> Option<()> {
    pipelined.front_mut()?.1.await_outcomes().await;
    Some(())
}
