//! Writing answers to a socket, within the memory that all connections' answers share.

use std::io;
use std::time::Duration;

use bytes::Buf;
use millrace_kafka_wire::response::OutputBuffer;
use tokio::io::AsyncWriteExt;
use tokio::time::sleep;

use super::budget::{Budget, Share};
use super::door::Writer;

/// A client that leaves a response unread for this long gets a copy of it. The records in it may be
/// small parts of producers' requests, all of which they would keep in memory.
const DETACH_AFTER: Duration = Duration::from_millis(250);
const MAX_DETACHED_CHUNK_BYTES: usize = 1 << 20;
/// So that heartbeats and acknowledgements never depend on what other clients do.
const UNCOUNTED_BYTES: usize = 16 << 10;

pub(super) struct Sending {
    socket: Writer,
    /// TLS may hold back what it has taken.
    is_flushed: bool,
    pub(super) output: OutputBuffer,
    /// Held until all is sent, since a buffer is freed only whole.
    pub(super) share: Share,
    /// A fetch waits for its share before it reads. The size of any other response is known only
    /// once it is made, so those may overdraw the budget up to this.
    max_overdrawn_bytes: usize,
    is_detached: bool,
}

#[derive(Debug, thiserror::Error)]
pub(super) enum SendError {
    #[error("the client does not read its answers, and others need the memory")]
    Unread,
    #[error("unsent answers take more than {0} bytes")]
    NoRoom(usize),
    #[error(transparent)]
    Socket(#[from] io::Error),
}

impl Sending {
    pub(super) fn new(socket: Writer, budget: &Budget, overdraft_bytes: usize) -> Sending {
        Sending {
            socket,
            is_flushed: true,
            output: OutputBuffer::new(),
            share: budget.empty_share(),
            max_overdrawn_bytes: budget.capacity_bytes() + overdraft_bytes,
            is_detached: false,
        }
    }

    /// Follows each answer that is added to the output.
    pub(super) fn account(&mut self) -> Result<(), SendError> {
        self.is_detached = false;
        let unsent_bytes = self.output.remaining();
        if unsent_bytes > self.share.size_bytes() + UNCOUNTED_BYTES {
            if self.share.budget().held_bytes() > self.max_overdrawn_bytes {
                return Err(SendError::NoRoom(self.max_overdrawn_bytes));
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
                // In a block, so that the timer is made only if the write has to wait.
                () = async { sleep(DETACH_AFTER).await }, if !self.is_detached => {
                    self.output.copy_small_chunks(MAX_DETACHED_CHUNK_BYTES);
                    self.is_detached = true;
                    return Ok(());
                }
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
