//! One client's connection.
//!
//! Produce requests are pipelined: each is appended as it arrives, and answered in its turn. Any
//! other request starts after those before it are answered and holds back those after it, so a
//! client sees exactly the order that it would see from Kafka.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;
use std::{io, mem};

use bytes::Buf;
use millrace_wire::request::{self, Request, RequestError, RequestHead};
use millrace_wire::response::{self, EncodeError, Output};
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::time::{Instant, MissedTickBehavior, interval_at, timeout};

use super::frames::{Budget, Frame, FrameError, Frames};
use super::produce::{self, Produced};
use super::refusals::Refusals;
use super::{dispatch, fetch};
use crate::node::Node;

/// Past either of these, no more requests are read until the client has taken its answers.
const MAX_PIPELINED_REQUESTS: usize = 64;
const MAX_UNSENT_BYTES: usize = 256 << 10;
const PATROL_INTERVAL: Duration = Duration::from_secs(30);
/// A large request holds a share of the budget, and so may not trickle in.
const MIN_BYTES_A_PATROL: u64 = 1 << 20;
/// Kafka's `connections.max.idle.ms`.
const MAX_IDLE: Duration = Duration::from_secs(600);

#[derive(Debug, thiserror::Error)]
enum Ending {
    #[error("the client hung up")]
    HungUp,
    #[error("the client has been idle, or has not read its answers, for {MAX_IDLE:?}")]
    Idle,
    #[error(transparent)]
    Socket(#[from] io::Error),
    #[error("a request comes too slowly")]
    HalfSent,
    #[error(transparent)]
    Frame(FrameError),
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
    frames: Frames<OwnedReadHalf>,
    socket: OwnedWriteHalf,
    pipelined: VecDeque<(RequestHead, Produced)>,
    output: Output,
    peer: SocketAddr,
    fetcher: fetch::Fetcher,
    refusals: Refusals,
}

pub(super) async fn serve(
    node: Arc<Node>,
    socket: TcpStream,
    peer: SocketAddr,
    budget: Budget,
    session_budget: fetch::Budget,
) {
    _ = socket.set_nodelay(true);
    let (reader, socket) = socket.into_split();
    let frames = Frames::new(reader, budget);
    let (pipelined, output, refusals) = Default::default();
    let fetcher = fetch::Fetcher::new(session_budget);
    let mut connection =
        Connection { node, frames, socket, pipelined, output, peer, fetcher, refusals };
    let Err(ending) = connection.run().await;
    match ending {
        Ending::Idle | Ending::Socket(_) => return tracing::debug!(%peer, %ending, "disconnected"),
        Ending::HungUp => {}
        _ => tracing::warn!(%peer, reason = %ending, "closing a client's connection"),
    }
    // What came before the fault is still answered.
    _ = timeout(PATROL_INTERVAL, connection.settle()).await;
}

impl Connection {
    async fn run(&mut self) -> Result<std::convert::Infallible, Ending> {
        let mut patrol = interval_at(Instant::now() + PATROL_INTERVAL, PATROL_INTERVAL);
        patrol.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let (mut seen_bytes, mut quiet_for, mut was_within_frame) = (0, Duration::ZERO, false);
        loop {
            let has_room = self.pipelined.len() < MAX_PIPELINED_REQUESTS
                && self.output.remaining() < MAX_UNSENT_BYTES;
            // In this order, all answers that are ready leave in one write.
            tokio::select! {
                biased;
                Some(()) = await_first(&mut self.pipelined) => self.answer_first()?,
                sent = self.socket.write_buf(&mut self.output), if !self.output.is_empty() => {
                    sent?;
                }
                frame = self.frames.next(), if has_room => match frame {
                    Ok(frame) => {
                        was_within_frame = false;
                        self.handle(frame.ok_or(Ending::HungUp)?).await?;
                    }
                    Err(FrameError::Socket(error)) => return Err(error.into()),
                    Err(error) => return Err(Ending::Frame(error)),
                },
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

    async fn handle(&mut self, Frame { bytes, share }: Frame) -> Result<(), Ending> {
        let frame_bytes = bytes.len();
        let (head, request) = request::decode(bytes)?;
        if let Request::Produce(request) = request {
            let wants_answer = request.acks != 0;
            let produced =
                produce::append(&self.node, head.version, request, frame_bytes, &mut self.refusals)
                    .await;
            if wants_answer {
                // Without the client id, which would keep the whole frame in memory.
                self.pipelined.push_back((RequestHead { client_id: None, ..head }, produced));
            } else if let Some(code) = produced.first_failure() {
                return Err(Ending::Unacknowledged(code));
            }
            return Ok(());
        }
        timeout(MAX_IDLE, self.settle()).await.map_err(|_| Ending::Idle)??;
        // Boxed, so that a connection that waits for a request holds no handler's state.
        let call = dispatch::Call { node: &self.node, head: &head, peer: self.peer };
        let hung_up = self.frames.hung_up();
        Box::pin(call.answer(request, &mut self.fetcher, hung_up, share, &mut self.output)).await?;
        Ok(())
    }

    /// Answers all that is pipelined, and sends it.
    async fn settle(&mut self) -> Result<(), Ending> {
        loop {
            self.socket.write_all_buf(&mut self.output).await?;
            match await_first(&mut self.pipelined).await {
                Some(()) => self.answer_first()?,
                None => return Ok(()),
            }
        }
    }

    fn answer_first(&mut self) -> Result<(), EncodeError> {
        let Some((head, produced)) = self.pipelined.pop_front() else { return Ok(()) };
        response::encode(&head, &produced.into_response(&self.node, head.version), &mut self.output)
    }
}

async fn await_first(pipelined: &mut VecDeque<(RequestHead, Produced)>) -> Option<()> {
    pipelined.front_mut()?.1.await_outcomes().await;
    Some(())
}
