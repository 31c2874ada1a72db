//! The replication sender: the leader's end of a stream, which sends batches as they are appended.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use millrace_log::LogError;
use millrace_metadata::settings::is_throttled;
use millrace_replica::{FromLeader, Outgoing};
use millrace_rpc::proto::LeaderMessage;
use millrace_rpc::proto::leader_message::Item;

use super::throttle::ReplicationThrottle;
use crate::metadata_cache::MetadataCache;
use crate::replica::{NextSend, PendingSend, ReplicaSendQueue, encode_item};
use crate::storage::ReadPriority;
use crate::supervisor::Supervisor;

/// A message is full at this size. It may exceed the size by one batch.
const MESSAGE_BYTES: usize = 512 << 10;
const MESSAGE_ITEMS: usize = 4096;
/// Smaller batches are joined, which costs a copy here and saves the follower a write for each.
const JOIN_BELOW_BYTES: usize = 32 << 10;
const REPAIR_PAUSE: Duration = Duration::from_millis(200);

pub(super) struct ReplicationSender {
    pub(super) supervisor: Supervisor,
    pub(super) metadata: Arc<MetadataCache>,
    pub(super) throttle: Arc<ReplicationThrottle>,
    pub(super) queue: Arc<ReplicaSendQueue>,
}

impl ReplicationSender {
    /// Waits until there is something to send. Returns `None` to end the stream.
    pub(super) async fn next_message(&self) -> Option<LeaderMessage> {
        let (queue, throttle) = (&self.queue, &self.throttle);
        let (mut items, mut size_bytes, mut throttled_bytes) = (Vec::new(), 0, 0);
        while size_bytes < MESSAGE_BYTES && items.len() < MESSAGE_ITEMS {
            let mut pause = None;
            let is_throttle_open = || {
                pause = throttle.pause();
                // Records that commits may be waiting for must not wait for a backlog to be read.
                pause.is_none() && size_bytes == throttled_bytes
            };
            match queue.next_send(is_throttle_open) {
                NextSend::Ready(entry) if self.defer_if_throttled(&entry) => {}
                NextSend::Ready(entry) => {
                    size_bytes += self.send_partition(entry, MESSAGE_BYTES, &mut items).await?
                }
                NextSend::Throttled { entry, credit_bytes } => {
                    let max_bytes = throttle.quantum_bytes().min(credit_bytes).min(MESSAGE_BYTES);
                    let sent_bytes = self.send_partition(entry, max_bytes, &mut items).await?;
                    throttle.charge(sent_bytes);
                    queue.spend_throttled_credit(sent_bytes);
                    size_bytes += sent_bytes;
                    throttled_bytes += sent_bytes;
                }
                NextSend::None if !items.is_empty() => break,
                NextSend::None => match pause {
                    Some(pause) => {
                        _ = self.supervisor.runtime().timeout(pause, queue.wait_for_change()).await
                    }
                    None => queue.wait_for_change().await,
                },
                NextSend::Closed => return None,
            }
        }
        queue.spend_credit(size_bytes);
        throttle.total_bytes.add(size_bytes as u64);
        Some(LeaderMessage { items, throttled_bytes: throttled_bytes as u64 })
    }

    /// Moves the partition to the throttled queue, if the throttle applies to it. This happens under the
    /// replica's lock, so that the follower cannot join the ISR between the check and the move.
    fn defer_if_throttled(&self, entry: &PendingSend) -> bool {
        let (follower, (local, _)) = (self.queue.follower.0, entry);
        local.with(|replica| {
            let is_deferred = !replica.is_in_maximal_isr(follower)
                && is_throttled(
                    &self.metadata.image(),
                    local.id(),
                    &replica.view().partition,
                    follower,
                );
            if is_deferred {
                self.queue.push_throttled(entry.clone(), replica.unsent_records(follower));
            }
            is_deferred
        })
    }

    /// Adds what one partition has to send, and returns its size. Returns `None` to end the stream.
    async fn send_partition(
        &self,
        (local, session): PendingSend,
        max_bytes: usize,
        items: &mut Vec<Item>,
    ) -> Option<usize> {
        let follower = self.queue.follower;
        let mut send = |message| items.push(encode_item(local.id(), session, message));
        let mut state_bytes = 0;
        let planned = local.with(|replica| match replica.poll_send(follower, session)? {
            Outgoing::Records { from, below, watermarks } => {
                let is_awaited = replica.is_in_maximal_isr(follower.0);
                let priority = if is_awaited { ReadPriority::High } else { ReadPriority::Normal };
                Some((replica.read(from, below, max_bytes, true)?, priority, from, watermarks))
            }
            Outgoing::Final(message) => {
                state_bytes = message.state_bytes();
                send(message);
                None
            }
        });
        let Some((read, priority, from, watermarks)) = planned else { return Some(state_bytes) };
        let (chunks, end_offset) = match local.finish_read(priority, read).await {
            Ok(batches) => (batches.chunks, batches.end_offset),
            // Retention or compaction changed the log during the read. The next entry reads again.
            Err(LogError::Stale) => (Vec::new(), from),
            // This partition waits for its repair, while the stream continues with the others.
            Err(LogError::CorruptRange { .. }) => {
                let pause = self.supervisor.runtime().sleep(REPAIR_PAUSE);
                self.supervisor.spawn(async move {
                    pause.await;
                    local.requeue_send(follower.0, session);
                });
                return Some(0);
            }
            // The replica has failed, which has ended the session.
            Err(error) if error.is_fatal() => return Some(0),
            // The follower pauses before it reconnects, and the read is then tried again.
            Err(_) => return None,
        };
        if !local.with(|replica| replica.handle_sent(follower, session, end_offset)) {
            return Some(0);
        }
        if chunks.is_empty() {
            send(FromLeader::Records { watermarks, batches: Bytes::new() });
        }
        for run in chunks.chunk_by(|first, second| first.len().max(second.len()) < JOIN_BELOW_BYTES)
        {
            let batches = if let [only] = run { only.clone() } else { run.concat().into() };
            send(FromLeader::Records { watermarks, batches });
        }
        Some(chunks.iter().map(Bytes::len).sum())
    }
}
