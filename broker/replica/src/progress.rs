//! What a leader knows of one follower.

use std::time::Duration;

use millrace_ids::{BrokerEpoch, BrokerId, Moment, Offset, PartitionEpoch};
use millrace_log::Log;

use crate::{Follow, FollowerState, FromLeader, LeaderWatermarks, Outgoing, ReplicationSession};

/// Under steady load a follower is always a round trip behind, so it would never reach a high
/// watermark that does not wait for it. One that is less than this behind is waited for.
pub(crate) const JOINING_WINDOW: Duration = Duration::from_millis(250);

#[derive(Debug)]
pub(crate) struct Progress {
    pub(crate) broker: BrokerId,
    /// How much of our log it holds; `None` until its log is known to agree with ours.
    pub(crate) acked: Option<Offset>,
    pub(crate) standing: FollowerState,
    /// Present while it lacks records.
    behind: Option<Behind>,
    /// Out of the in-sync set but within [`JOINING_WINDOW`] of it.
    pub(crate) joining: bool,
    /// The latest subscription seen, which outlives its stream to keep older ones out.
    latest: Option<(BrokerEpoch, ReplicationSession)>,
    stream: Option<Stream>,
}

/// Our log ended at `end` at the time `since`, and the follower has not got that far.
#[derive(Clone, Copy, Debug)]
struct Behind {
    end: Offset,
    since: Moment,
}

#[derive(Debug)]
struct Stream {
    partition_epoch: PartitionEpoch,
    next: Next,
    /// The caller has been told that there is something to send, and has not finished sending.
    announced: bool,
    told: LeaderWatermarks,
    /// The marks have changed since the caller last asked what to send.
    has_news: bool,
}

#[derive(Debug)]
enum Next {
    Records(Offset),
    Final(FromLeader),
}

impl Progress {
    /// A follower not yet heard from counts as behind, so one that never comes leaves the set.
    pub(crate) fn new(broker: BrokerId, end: Offset, now: Moment) -> Progress {
        let behind = Some(Behind { end, since: now });
        Progress {
            broker,
            acked: None,
            standing: FollowerState::default(),
            behind,
            joining: false,
            latest: None,
            stream: None,
        }
    }

    /// Starts a subscription whose first message is due, unless a later one has been seen.
    pub(crate) fn subscribe(
        &mut self,
        epoch: BrokerEpoch,
        follow: Follow,
        log: &Log,
        now: Moment,
    ) -> bool {
        let id = Some((epoch, follow.session));
        if id <= self.latest {
            return false;
        }
        (self.latest, self.acked, self.joining) = (id, None, false);
        self.standing = FollowerState::default();
        self.note_append(log.end_offset(), now);
        let next = match divergence(&follow, log) {
            Some(verdict) => Next::Final(verdict),
            None => {
                self.standing = follow.follower_state;
                self.acknowledge(follow.acked_offset.min(follow.end_offset), log.end_offset(), now);
                Next::Records(follow.end_offset)
            }
        };
        self.stream = Some(Stream {
            partition_epoch: follow.partition_epoch,
            next,
            announced: true,
            told: LeaderWatermarks::default(),
            has_news: false,
        });
        true
    }

    pub(crate) fn is_subscribed(
        &self,
        epoch: BrokerEpoch,
        subscription: ReplicationSession,
    ) -> bool {
        self.stream.is_some() && self.latest == Some((epoch, subscription))
    }

    pub(crate) fn is_connected(&self) -> bool {
        self.stream.is_some()
    }

    pub(crate) fn disconnect(&mut self) {
        (self.stream, self.joining) = (None, false);
    }

    /// Whether `acked` was stated by this process, after the partition's last change. A replica
    /// that has since restarted or failed may no longer hold what it acknowledged.
    pub(crate) fn is_current(&self, broker: BrokerEpoch, partition: PartitionEpoch) -> bool {
        self.latest.is_some_and(|(epoch, _)| epoch == broker)
            && self.stream.as_ref().is_some_and(|stream| stream.partition_epoch >= partition)
    }

    pub(crate) fn note_append(&mut self, end: Offset, now: Moment) {
        self.behind.get_or_insert(Behind { end, since: now });
    }

    /// Takes a time for which the leader itself stood still off the follower's lag.
    pub(crate) fn excuse(&mut self, stall: Duration, now: Moment) {
        if let Some(behind) = &mut self.behind {
            behind.since = now.min(behind.since + stall);
        }
    }

    /// The subscription to announce, if there are new records and it is not announced already.
    pub(crate) fn announce(&mut self) -> Option<ReplicationSession> {
        let stream = self.stream.as_mut().filter(|stream| !stream.announced)?;
        stream.announced = true;
        self.latest.map(|(_, subscription)| subscription)
    }

    /// The subscription to announce, if the follower should hear of `marks` without any records.
    pub(crate) fn announce_marks(&mut self, marks: LeaderWatermarks) -> Option<ReplicationSession> {
        let Stream { told, has_news, .. } = self.stream.as_mut()?;
        let is_news = (told.log_start_offset, told.compacted_offset)
            != (marks.log_start_offset, marks.compacted_offset)
            || (self.standing.has_readers && told.high_watermark != marks.high_watermark);
        *has_news |= is_news;
        is_news.then(|| self.announce()).flatten()
    }

    /// An acknowledgement of more than was sent, or from a diverged log, is ignored.
    pub(crate) fn handle_ack(
        &mut self,
        offset: Offset,
        standing: FollowerState,
        end: Offset,
        now: Moment,
    ) {
        if let Some(Stream { next: Next::Records(sent), .. }) = self.stream
            && offset <= sent
        {
            self.standing = standing;
            self.acknowledge(offset, end, now);
        }
    }

    fn acknowledge(&mut self, offset: Offset, end: Offset, now: Moment) {
        self.acked = self.acked.max(Some(offset));
        if let Some(behind) = self.behind.filter(|behind| offset >= behind.end) {
            self.joining = now.since(behind.since) < JOINING_WINDOW;
            self.behind = (offset < end).then_some(Behind { end, since: now });
        }
    }

    pub(crate) fn sent(&self) -> Option<Offset> {
        if let Next::Records(sent) = self.stream.as_ref()?.next { Some(sent) } else { None }
    }

    /// When it will have been behind for `limit`.
    pub(crate) fn overdue_at(&self, limit: Duration) -> Option<Moment> {
        self.behind.map(|behind| behind.since + limit)
    }

    pub(crate) fn poll_send(&mut self, log: &Log, marks: LeaderWatermarks) -> Option<Outgoing> {
        let stream = self.stream.as_mut()?;
        (stream.told, stream.has_news) = (marks, false);
        let verdict = match &stream.next {
            &Next::Records(from) if from >= log.first_stored_offset() => {
                return Some(Outgoing::Records {
                    from,
                    below: log.end_offset(),
                    watermarks: marks,
                });
            }
            Next::Records(_) => FromLeader::RestartAt(log.first_stored_offset()),
            Next::Final(verdict) => verdict.clone(),
        };
        self.disconnect();
        Some(Outgoing::Final(verdict))
    }

    /// Returns whether more is left to send.
    pub(crate) fn handle_sent(&mut self, sent: Offset, end: Offset) -> bool {
        let Some(stream) = &mut self.stream else { return false };
        (stream.next, stream.announced) = (Next::Records(sent), sent < end || stream.has_news);
        stream.announced
    }
}

/// What the follower must do before its log is a prefix of ours, if anything (KIP-101, KIP-279).
fn divergence(follow: &Follow, log: &Log) -> Option<FromLeader> {
    let restart = FromLeader::RestartAt(log.first_stored_offset());
    if follow.end_offset < log.first_stored_offset() {
        return Some(restart);
    }
    let Some(last_epoch) = follow.last_epoch else {
        return (follow.end_offset > log.end_offset()).then_some(restart);
    };
    match log.end_offset_for_epoch(last_epoch) {
        (Some(epoch), end) if epoch == last_epoch && follow.end_offset <= end => None,
        (Some(epoch), end) => Some(FromLeader::Diverged { epoch, end_offset: end }),
        (None, _) => Some(restart),
    }
}
