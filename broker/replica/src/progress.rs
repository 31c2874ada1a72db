//! The leader's record of one follower's progress.

use std::time::Duration;

use millrace_ids::{BrokerEpoch, BrokerId, Moment, Offset, PartitionEpoch};
use millrace_log::{Log, RemoteHistory};

use crate::{Follow, FollowerState, FromLeader, LeaderWatermarks, Outgoing, ReplicationSession};

/// The high watermark also waits for a follower outside the ISR whose lag is below this. Under
/// steady load a follower is always one round trip behind, so it could never reach a high watermark
/// that did not wait for it.
pub(crate) const JOINING_WINDOW: Duration = Duration::from_millis(250);

/// A follower that starts after the remote history learns of this many producers, the latest ones.
const MAX_SENT_PRODUCERS: usize = 100_000;

/// The leader's log, and the offset below which a follower needs no records on its volume.
#[derive(Clone, Copy, Debug)]
pub(crate) struct LeaderLog<'a> {
    pub(crate) log: &'a Log,
    pub(crate) tiered_offset: Offset,
}

#[derive(Debug)]
pub(crate) struct FollowerProgress {
    /// The follower runs on this broker.
    pub(crate) broker: BrokerId,
    /// The follower holds the leader's records below this offset. It is `None` until the follower's
    /// log is known not to diverge.
    ///
    /// Invariant: it never decreases within one session.
    pub(crate) acked_offset: Option<Offset>,
    /// This is the state that the follower last reported in its current session.
    pub(crate) follower_state: FollowerState,
    /// This is `Some` while the follower lacks records.
    lag: Option<Lag>,
    /// This is set while the follower is outside the ISR but lags by less than [`JOINING_WINDOW`].
    pub(crate) is_joining: bool,
    /// This is the newest session that the leader has seen. It is kept after the session ends, so
    /// that older sessions are rejected.
    ///
    /// Invariant: it never decreases.
    latest_session: Option<(BrokerEpoch, ReplicationSession)>,
    /// This is `Some` while the latest session is open.
    open_session: Option<OpenSession>,
}

/// At the time `since`, the leader's log ended at `end_offset`. The follower has not reached that
/// offset yet.
#[derive(Clone, Copy, Debug)]
struct Lag {
    end_offset: Offset,
    since: Moment,
}

#[derive(Debug)]
struct OpenSession {
    /// The follower knew this partition epoch when it started the session.
    partition_epoch: PartitionEpoch,
    /// The leader sends this next.
    next: NextMessage,
    /// The caller has been told that there is something to send, and has not finished sending it.
    is_send_pending: bool,
    /// The follower was last sent these watermarks.
    sent_watermarks: LeaderWatermarks,
    /// The watermarks have changed since the caller last asked what to send.
    has_unsent_watermarks: bool,
}

#[derive(Debug)]
enum NextMessage {
    /// Send the records from this offset on.
    Records(Offset),
    /// Make the follower empty its log and start again, and end the session.
    Restart,
    /// Send this message, and end the session.
    Final(FromLeader),
}

impl FollowerProgress {
    /// A follower counts as lagging until it connects, so one that never connects is removed from
    /// the ISR.
    pub(crate) fn new(broker: BrokerId, end_offset: Offset, now: Moment) -> FollowerProgress {
        let lag = Some(Lag { end_offset, since: now });
        FollowerProgress {
            broker,
            acked_offset: None,
            follower_state: FollowerState::default(),
            lag,
            is_joining: false,
            latest_session: None,
            open_session: None,
        }
    }

    /// Starts a session, and returns `true`, unless this session or a newer one has been seen
    /// before. The caller must have the session's first message sent.
    pub(crate) fn start_session(
        &mut self,
        epoch: BrokerEpoch,
        follow: Follow,
        leader_log: LeaderLog<'_>,
        now: Moment,
    ) -> bool {
        let log = leader_log.log;
        let id = Some((epoch, follow.session));
        if id <= self.latest_session {
            return false;
        }
        self.latest_session = id;
        self.acked_offset = None;
        self.is_joining = false;
        self.follower_state = FollowerState::default();
        self.record_append(log.end_offset(), now);
        let next = match check_divergence(&follow, leader_log) {
            Some(next) => next,
            None => {
                self.follower_state = follow.follower_state;
                self.acknowledge(follow.acked_offset.min(follow.end_offset), log.end_offset(), now);
                NextMessage::Records(follow.end_offset)
            }
        };
        self.open_session = Some(OpenSession {
            partition_epoch: follow.partition_epoch,
            next,
            is_send_pending: true,
            sent_watermarks: LeaderWatermarks::default(),
            has_unsent_watermarks: false,
        });
        true
    }

    pub(crate) fn is_in_session(&self, epoch: BrokerEpoch, session: ReplicationSession) -> bool {
        self.open_session.is_some() && self.latest_session == Some((epoch, session))
    }

    pub(crate) fn is_connected(&self) -> bool {
        self.open_session.is_some()
    }

    pub(crate) fn disconnect(&mut self) {
        self.open_session = None;
        self.is_joining = false;
    }

    /// Whether the follower's position was reported by the broker's current process, and after the
    /// partition's last change. A replica that has restarted or failed since then may no longer
    /// hold the records that it acknowledged.
    pub(crate) fn is_current(&self, broker: BrokerEpoch, partition: PartitionEpoch) -> bool {
        self.latest_session.is_some_and(|(epoch, _)| epoch == broker)
            && self
                .open_session
                .as_ref()
                .is_some_and(|open_session| open_session.partition_epoch >= partition)
    }

    pub(crate) fn record_append(&mut self, end_offset: Offset, now: Moment) {
        self.lag.get_or_insert(Lag { end_offset, since: now });
    }

    /// Subtracts the duration of a stall of the leader from the follower's lag.
    pub(crate) fn discount_stall(&mut self, stall: Duration, now: Moment) {
        if let Some(lag) = &mut self.lag {
            lag.since = now.min(lag.since + stall);
        }
    }

    /// Returns the session for an [`Effect::SendToFollower`](crate::Effect::SendToFollower), unless
    /// no session is open or a send is already pending.
    pub(crate) fn request_send(&mut self) -> Option<ReplicationSession> {
        let open_session =
            self.open_session.as_mut().filter(|open_session| !open_session.is_send_pending)?;
        open_session.is_send_pending = true;
        self.latest_session.map(|(_, session)| session)
    }

    /// Requests a send if the follower needs these watermarks even when there are no new records.
    pub(crate) fn request_send_of_watermarks(
        &mut self,
        watermarks: LeaderWatermarks,
    ) -> Option<ReplicationSession> {
        let open_session = self.open_session.as_mut()?;
        let sent = open_session.sent_watermarks;
        let has_changed = sent.log_start_offset != watermarks.log_start_offset
            || sent.compacted_offset != watermarks.compacted_offset
            || sent.tiered_offset != watermarks.tiered_offset
            || (self.follower_state.has_readers
                && sent.high_watermark != watermarks.high_watermark);
        if !has_changed {
            return None;
        }
        open_session.has_unsent_watermarks = true;
        self.request_send()
    }

    /// Records an acknowledgement. It is ignored if it covers more than was sent, or if the
    /// follower's log diverges.
    pub(crate) fn handle_ack(
        &mut self,
        offset: Offset,
        follower_state: FollowerState,
        end_offset: Offset,
        now: Moment,
    ) {
        if let Some(OpenSession { next: NextMessage::Records(sent), .. }) = self.open_session
            && offset <= sent
        {
            self.follower_state = follower_state;
            self.acknowledge(offset, end_offset, now);
        }
    }

    fn acknowledge(&mut self, offset: Offset, end_offset: Offset, now: Moment) {
        self.acked_offset = self.acked_offset.max(Some(offset));
        if let Some(lag) = self.lag.filter(|lag| offset >= lag.end_offset) {
            self.is_joining = now.since(lag.since) < JOINING_WINDOW;
            self.lag = (offset < end_offset).then_some(Lag { end_offset, since: now });
        }
    }

    pub(crate) fn sent_offset(&self) -> Option<Offset> {
        match self.open_session.as_ref()?.next {
            NextMessage::Records(offset) => Some(offset),
            NextMessage::Restart | NextMessage::Final(_) => None,
        }
    }

    /// Returns the time at which the follower's lag will reach `limit`, if the follower lags.
    pub(crate) fn overdue_at(&self, limit: Duration) -> Option<Moment> {
        self.lag.map(|lag| lag.since + limit)
    }

    pub(crate) fn poll_send(
        &mut self,
        log: &Log,
        watermarks: LeaderWatermarks,
    ) -> Option<Outgoing> {
        let open_session = self.open_session.as_mut()?;
        open_session.sent_watermarks = watermarks;
        open_session.has_unsent_watermarks = false;
        let message = match &open_session.next {
            &NextMessage::Records(from) if from >= log.first_stored_offset() => {
                return Some(Outgoing::Records { from, below: log.end_offset(), watermarks });
            }
            NextMessage::Records(_) | NextMessage::Restart => {
                restart_message(LeaderLog { log, tiered_offset: watermarks.tiered_offset })
            }
            NextMessage::Final(message) => Some(message.clone()),
        };
        self.disconnect();
        message.map(Outgoing::Final)
    }

    /// Records that the batches below `sent` were sent, and returns whether more is left to send.
    pub(crate) fn handle_sent(&mut self, sent: Offset, end_offset: Offset) -> bool {
        let Some(open_session) = &mut self.open_session else { return false };
        open_session.next = NextMessage::Records(sent);
        open_session.is_send_pending = sent < end_offset || open_session.has_unsent_watermarks;
        open_session.is_send_pending
    }
}

/// Returns the message that makes the follower truncate, unless its log is already a prefix of the
/// leader's log (KIP-101, KIP-279) and can be continued from it.
fn check_divergence(follow: &Follow, leader_log: LeaderLog<'_>) -> Option<NextMessage> {
    let LeaderLog { log, tiered_offset } = leader_log;
    if follow.end_offset < log.first_stored_offset() || has_missed_tombstones(follow, log) {
        return Some(NextMessage::Restart);
    }
    let Some(last_epoch) = follow.last_epoch else {
        let can_skip = follow.end_offset.max(log.log_start_offset()) < tiered_offset;
        return (can_skip || follow.end_offset > log.end_offset()).then_some(NextMessage::Restart);
    };
    match log.end_offset_for_epoch(last_epoch) {
        (Some(epoch), end_offset) if epoch == last_epoch && follow.end_offset <= end_offset => None,
        (Some(epoch), end_offset) => {
            Some(NextMessage::Final(FromLeader::Diverged { epoch, end_offset }))
        }
        (None, _) => Some(NextMessage::Restart),
    }
}

/// Returns the message that makes a follower empty its log, and copy only what the bucket lacks. It is
/// `None` if the producer state cannot be read, which fails the log at its next append.
fn restart_message(LeaderLog { log, tiered_offset }: LeaderLog<'_>) -> Option<FromLeader> {
    let log_start_offset = log.log_start_offset();
    let end_offset = log.first_stored_offset().max(tiered_offset);
    if end_offset <= log_start_offset {
        return Some(FromLeader::TruncateFullyAndStartAt(log.first_stored_offset()));
    }
    let state = log.plan_prefix(end_offset).run(MAX_SENT_PRODUCERS).ok()?;
    Some(FromLeader::TruncateFullyAndStartAfter(RemoteHistory {
        log_start_offset,
        end_offset,
        state,
    }))
}

/// Whether the follower may hold records whose tombstones or transaction markers it has not
/// received, and which the leader has removed.
///
/// Every assigned replica had durably compacted its log up to the leader's purged offset, so a
/// replica ends below it only if it has lost data or is an unfinished copy. A copy that has adopted
/// that offset was made after the deleted records were gone, and may continue.
fn has_missed_tombstones(follow: &Follow, log: &Log) -> bool {
    // A log that starts after remote history knows a leader epoch before it has any record.
    let has_records = follow.last_epoch.is_some()
        && follow.end_offset > follow.follower_state.first_stored_offset;
    has_records
        && follow.end_offset < log.purged_offset()
        && follow.purged_offset.is_some_and(|offset| offset < log.purged_offset())
}
