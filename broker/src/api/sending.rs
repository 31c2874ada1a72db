//! Writing answers to a socket, within the memory that all connections' answers share.

use std::io;

use bytes::Buf;
use millrace_wire::response::Output;
use tokio::io::AsyncWriteExt;

use super::budget::{Budget, Share};
use super::door::Writer;

/// A fetch waits for its part of this before it reads.
pub(super) const BUDGET_BYTES: usize = 256 << 20;
/// The size of any other answer is known only once it is made, so those may overdraw the budget.
const MAX_OVERDRAWN_BYTES: usize = BUDGET_BYTES + BUDGET_BYTES / 2;
/// So that heartbeats and acknowledgements never depend on what other clients do.
const UNCOUNTED_BYTES: usize = 16 << 10;

pub(super) struct Sending {
    socket: Writer,
    /// TLS may hold back what it has taken.
    is_flushed: bool,
    pub(super) output: Output,
    /// Held until all is sent, since a buffer is freed only whole.
    pub(super) share: Share,
}

#[derive(Debug, thiserror::Error)]
pub(super) enum SendError {
    #[error("the client does not read its answers, and others need the memory")]
    Unread,
    #[error("unsent answers take more than {MAX_OVERDRAWN_BYTES} bytes")]
    NoRoom,
    #[error(transparent)]
    Socket(#[from] io::Error),
}

impl Sending {
    pub(super) fn new(socket: Writer, budget: &Budget) -> Sending {
        Sending { socket, is_flushed: true, output: Output::new(), share: budget.empty_share() }
    }

    /// Follows each answer that is added to the output.
    pub(super) fn account(&mut self) -> Result<(), SendError> {
        let unsent_bytes = self.output.remaining();
        if unsent_bytes > self.share.size_bytes() + UNCOUNTED_BYTES {
            if self.share.budget().held_bytes() > MAX_OVERDRAWN_BYTES {
                return Err(SendError::NoRoom);
            }
            self.share.resize(unsent_bytes);
            self.share.start_pace();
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

    /// One write. Nothing is lost if the future is dropped.
    pub(super) async fn send_some(&mut self) -> Result<(), SendError> {
        if !self.output.is_empty() {
            let sent_bytes = tokio::select! {
                biased;
                sent = self.socket.write_buf(&mut self.output) => sent?,
                () = self.share.stalled() => return Err(SendError::Unread),
            };
            self.is_flushed = false;
            if !self.output.is_empty() {
                self.share.note_moved(sent_bytes);
                return Ok(());
            }
            self.share.resize(0);
        }
        self.socket.flush().await?;
        self.is_flushed = true;
        Ok(())
    }
}
