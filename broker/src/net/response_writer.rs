//! Writes responses to a client, within the memory that all connections' responses share.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::Buf;
use millrace_kafka_wire::response::OutputBuffer;
use millrace_runtime::Runtime;
use tokio::io::AsyncWriteExt;

use super::stream::WriteHalf;
use crate::memory::{Budget, Reservation};

/// A response that stays unread for this long is copied. Its records may be small parts of producers'
/// requests, which they would otherwise keep in memory whole.
const DETACH_AFTER: Duration = Duration::from_millis(250);
const MAX_DETACHED_CHUNK_BYTES: usize = 1 << 20;
/// This much needs no reservation, so that heartbeats and acknowledgements never depend on other clients.
const UNCOUNTED_BYTES: usize = 16 << 10;

pub(super) struct ResponseWriter {
    runtime: Arc<dyn Runtime>,
    stream: WriteHalf,
    /// TLS may buffer what it has accepted.
    is_flushed: bool,
    pub(super) output: OutputBuffer,
    /// This is held until all output is sent, because a buffer is freed only whole.
    pub(super) reservation: Reservation,
    /// A fetch waits for its reservation before it reads. The size of any other response is known only
    /// once it is encoded, so those responses may exceed the budget, up to this total.
    max_overdrawn_bytes: usize,
    /// The unsent output has been copied, as `DETACH_AFTER` describes.
    is_detached: bool,
}

#[derive(Debug, thiserror::Error)]
pub(super) enum SendError {
    #[error("the client does not read its responses, and others need the memory")]
    Unread,
    #[error("unsent responses take more than {0} bytes")]
    OverBudget(usize),
    #[error(transparent)]
    Socket(#[from] io::Error),
}

impl ResponseWriter {
    pub(super) fn new(
        runtime: Arc<dyn Runtime>,
        stream: WriteHalf,
        budget: &Budget,
        overdraft_bytes: usize,
    ) -> ResponseWriter {
        ResponseWriter {
            runtime,
            stream,
            is_flushed: true,
            output: OutputBuffer::new(),
            reservation: budget.empty_reservation(),
            max_overdrawn_bytes: budget.capacity_bytes() + overdraft_bytes,
            is_detached: false,
        }
    }

    /// Charges the output to the budget. This must follow each response that is added to the output.
    pub(super) fn charge_output(&mut self) -> Result<(), SendError> {
        self.is_detached = false;
        let unsent_bytes = self.output.remaining();
        if unsent_bytes > self.reservation.size_bytes() + UNCOUNTED_BYTES {
            if self.reservation.budget().held_bytes() > self.max_overdrawn_bytes {
                return Err(SendError::OverBudget(self.max_overdrawn_bytes));
            }
            self.reservation.resize(unsent_bytes);
            self.reservation.restart_pace();
        }
        Ok(())
    }

    pub(super) fn has_unsent(&self) -> bool {
        !self.output.is_empty() || !self.is_flushed
    }

    pub(super) async fn send_all(&mut self) -> Result<(), SendError> {
        while self.has_unsent() {
            self.send_some().await?;
        }
        Ok(())
    }

    /// Makes one write. Nothing is lost if the future is dropped.
    pub(super) async fn send_some(&mut self) -> Result<(), SendError> {
        if !self.output.is_empty() {
            let sent_bytes = tokio::select! {
                biased;
                sent = self.stream.write_buf(&mut self.output) => sent?,
                () = self.reservation.stalled() => return Err(SendError::Unread),
                // The async block is lazy, so the timer is created only if the write has to wait.
                () = async { self.runtime.sleep(DETACH_AFTER).await }, if !self.is_detached => {
                    self.output.copy_small_chunks(MAX_DETACHED_CHUNK_BYTES);
                    self.is_detached = true;
                    return Ok(());
                }
            };
            self.is_flushed = false;
            if !self.output.is_empty() {
                self.reservation.record_transfer(sent_bytes);
                return Ok(());
            }
            self.reservation.resize(0);
        }
        self.stream.flush().await?;
        self.is_flushed = true;
        Ok(())
    }
}
