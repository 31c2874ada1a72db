//! The election of one partition: which log is best, and what is lost if it leads.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::time::Duration;

use millrace_ids::{BrokerEpoch, BrokerId, MetadataSequence, Moment, Offset, PartitionEpoch};
use millrace_metadata::{ClusterState, Partition};

use super::losses::{add_unconfirmed, describe_automatic_election, first_lost_offset};
use crate::draft::Draft;
use crate::log_end::LogEnd;
use crate::losses::{LostRanges, lost_range, truncation};
use crate::lost_volumes::has_lost_volume;
use crate::object_storage::BucketRecords;
use crate::queries::is_live;

/// How long an election waits for a live replica that is not in the last known ELR. After a power
/// cut, a broker responds only once it has recovered all of its logs.
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(120);

#[derive(Debug)]
pub(super) struct Election {
    /// Any change to the partition starts the election again.
    pub(super) partition_epoch: PartitionEpoch,
    /// When the election opened, or when the broker of a replica last became live.
    pub(super) waiting_since: Moment,
    /// The epochs of the replicas' live brokers.
    pub(super) live_brokers: BTreeSet<(BrokerId, BrokerEpoch)>,
    /// A response to a query from before this sequence number may describe a log that has changed.
    pub(super) sequence: MetadataSequence,
    pub(super) logs: BTreeMap<BrokerId, (BrokerEpoch, LogEnd)>,
    /// All responses have arrived, and no replica may lead without an administrator override.
    pub(super) is_blocked: bool,
    /// The leader is chosen, and the bucket's catalog must show whether it has more.
    pub(super) awaits_catalog: bool,
}

type Candidate<'a> = (BrokerId, &'a LogEnd);

#[derive(Clone, Copy)]
pub(super) struct Choice<'a> {
    leader: BrokerId,
    pub(super) log: &'a LogEnd,
    /// The replica may lead only because an administrator has accepted the loss.
    pub(super) needs_override: bool,
}

impl Election {
    /// Gives a broker that has just become live the whole timeout in which to recover its logs.
    pub(super) fn note_live_brokers(
        &mut self,
        now: Moment,
        state: &ClusterState,
        partition: &Partition,
    ) {
        let live = partition.brokers().filter(|&broker| is_live(state, broker));
        let live = live.filter_map(|broker| Some((broker, state.broker(broker)?.epoch))).collect();
        let previous = std::mem::replace(&mut self.live_brokers, live);
        if !self.live_brokers.is_subset(&previous) {
            self.waiting_since = now;
        }
    }

    /// Returns the replica to elect, if any may lead.
    pub(super) fn choose(
        &self,
        state: &ClusterState,
        partition: &Partition,
        is_loss_accepted: bool,
    ) -> Option<Choice<'_>> {
        let winner = match partition.restore_point {
            // The bucket completes whichever log is chosen.
            Some(_) => best_log(partition, self.readable_logs(state, partition)),
            None => self.winner(state, partition),
        };
        let (leader, log) = winner
            .or_else(|| self.best_available(state, partition).filter(|_| is_loss_accepted))?;
        Some(Choice { leader, log, needs_override: winner.is_none() })
    }

    /// Elects the chosen replica, and adds what neither its log nor the bucket has to `lost`.
    pub(super) fn elect(
        &self,
        draft: &mut Draft,
        choice: Choice,
        bucket: BucketRecords,
        lost: &mut LostRanges,
    ) {
        let (Choice { leader, log, needs_override }, id) = (choice, choice.log.partition);
        let Some((topic, partition)) = draft.topic(id.topic).zip(draft.partition(id)) else {
            return;
        };
        let earlier_point = partition.restore_point.as_deref().copied();
        let point = earlier_point.or_else(|| bucket.point_beyond(draft, log));
        let end_offset = point.map_or(log.usable_end_offset(), |point| Offset(point.end_offset));
        // The decision that made an earlier restore point has recorded its loss.
        let first_lost = earlier_point.is_none().then(|| {
            let mut first_lost = end_offset;
            if needs_override {
                if point.is_none() {
                    first_lost = first_lost_offset(draft, partition, leader, log);
                }
                let details = self.describe_accepted_loss(
                    draft,
                    partition,
                    (leader, log),
                    first_lost..end_offset,
                );
                let cause = format!("lost data, as an administrator accepted: {details}");
                lost.certain.push(lost_range(
                    topic,
                    id,
                    first_lost..partition.known_high_watermark,
                    &cause,
                ));
            } else {
                describe_automatic_election(lost, topic, id, partition, leader, end_offset);
            }
            let unconfirmed =
                self.unconfirmed_offsets(draft, partition, leader).filter(|_| point.is_none());
            add_unconfirmed(lost, topic, id, leader, unconfirmed, first_lost)
        });
        let sequence = draft.next_sequence();
        draft.edit_partition(id, |edit| {
            if log.failed {
                edit.reset_replica(leader, sequence);
            }
            edit.elect_by_log(leader, end_offset, sequence);
            edit.set_restore_point(point);
            if needs_override {
                edit.remove_candidates_outside_isr();
            }
        });
        lost.truncations.extend(first_lost.and_then(|offset| truncation(draft, id, offset)));
    }

    pub(super) fn awaits_responses(
        &self,
        now: Moment,
        state: &ClusterState,
        partition: &Partition,
        is_loss_accepted: bool,
    ) -> bool {
        let has_timed_out = now.since(self.waiting_since) >= RESPONSE_TIMEOUT;
        partition.brokers().any(|broker| {
            let is_required = partition.last_known_elr.contains(&broker) && !is_loss_accepted;
            is_live(state, broker)
                && (is_required || !has_timed_out)
                && self.log(state, broker).is_none()
        })
    }

    /// Returns the replica that may lead without an administrator override.
    fn winner(&self, state: &ClusterState, partition: &Partition) -> Option<Candidate<'_>> {
        if !is_ready_for_election(state, partition)
            || partition.last_known_elr.iter().any(|&broker| self.log(state, broker).is_none())
        {
            return None;
        }
        let (winner, winning_log) = self.best_trusted(state, partition)?;
        // Leader epochs from two diverged histories do not show whose records were committed.
        if partition.has_forked_history
            && !self.readable_logs(state, partition).all(|(_, log)| winning_log.contains(log))
        {
            return None;
        }
        // A log that is absent or has failed may be the last one that has some of the missing
        // records, and it would give them up once another replica leads. The same goes for a volume
        // that was declared lost: the administrator has not accepted the loss of those records.
        let is_unreadable = |broker| {
            has_lost_volume(state, broker) || self.log(state, broker).is_none_or(|log| log.failed)
        };
        if winning_log.end_offset < partition.known_high_watermark
            && partition.brokers().any(is_unreadable)
        {
            return None;
        }
        Some((winner, winning_log))
    }

    /// Returns the best log among those that contain the best log of the last known ELR. Without a
    /// log of the last known ELR, nothing shows how much a log lacks.
    fn best_trusted(&self, state: &ClusterState, partition: &Partition) -> Option<Candidate<'_>> {
        let reference = self.best_last_known(state, partition)?;
        // Any other log may end in a later epoch and still lack committed records. A deposed
        // leader's log does, if records of an earlier epoch were committed after its leadership.
        let readable = self.readable_logs(state, partition);
        best_log(partition, readable.filter(|(_, log)| log.contains(reference)))
    }

    /// Returns the best log of the last known ELR.
    fn best_last_known(&self, state: &ClusterState, partition: &Partition) -> Option<&LogEnd> {
        let readable = self.readable_logs(state, partition);
        let last_known = readable.filter(|(broker, _)| partition.last_known_elr.contains(broker));
        best_log(partition, last_known).map(|(_, log)| log)
    }

    /// Returns the offsets at which the log of `leader` may hold other records than were committed.
    ///
    /// A replica that missed the last leader may end in records that were never replicated. That
    /// leader reused their offsets, and only the last known ELR shows what it wrote there.
    fn unconfirmed_offsets(
        &self,
        state: &ClusterState,
        partition: &Partition,
        leader: BrokerId,
    ) -> Option<Range<Offset>> {
        let log = self.log(state, leader)?;
        let confirmed_end = self.best_last_known(state, partition)?.end_offset;
        // The leader epoch rose by at least one when the last leader was lost.
        let has_last_epoch = log.last_epoch?.next() >= partition.leader_epoch;
        let offsets = confirmed_end..log.usable_end_offset();
        (!has_last_epoch && !offsets.is_empty()).then_some(offsets)
    }

    /// Returns the best log of those that responded, however little it holds. It is a failed log
    /// only if all of them have failed.
    fn best_available(&self, state: &ClusterState, partition: &Partition) -> Option<Candidate<'_>> {
        self.best_trusted(state, partition)
            .or_else(|| best_log(partition, self.readable_logs(state, partition)))
            .or_else(|| self.responses(state, partition).next())
    }

    fn describe_accepted_loss(
        &self,
        state: &ClusterState,
        partition: &Partition,
        (leader, leader_log): Candidate,
        Range { start: first_lost, end: end_offset }: Range<Offset>,
    ) -> String {
        let mut parts = vec![format!("broker {leader} leads from offset {end_offset}")];
        if first_lost < end_offset {
            parts.push(format!("its log has diverged from the partition at offset {first_lost}"));
        }
        // Leaders report the high watermark only with each health check, so it is a lower bound.
        if first_lost < partition.known_high_watermark {
            let last = partition.known_high_watermark + -1;
            parts.push(format!(
                "committed offsets {first_lost} to {last} are lost, and any after them"
            ));
        } else {
            parts.push("any records committed from there on are lost".to_owned());
        }
        for (broker, log) in self.responses(state, partition) {
            if log.failed {
                parts.push(format!("broker {broker} discards its failed log"));
            } else if !leader_log.contains(log) {
                let first = leader_log.common_end_offset(log);
                let last = log.end_offset + -1;
                parts.push(format!("broker {broker} discards its offsets {first} to {last}"));
            }
        }
        parts.join("; ")
    }

    fn readable_logs(
        &self,
        state: &ClusterState,
        partition: &Partition,
    ) -> impl Iterator<Item = Candidate<'_>> {
        self.responses(state, partition).filter(|(_, log)| !log.failed)
    }

    fn responses(
        &self,
        state: &ClusterState,
        partition: &Partition,
    ) -> impl Iterator<Item = Candidate<'_>> {
        partition.brokers().filter_map(|broker| Some((broker, self.log(state, broker)?)))
    }

    /// Returns the broker's response, if it came from the process that is live now.
    pub(super) fn log(&self, state: &ClusterState, broker: BrokerId) -> Option<&LogEnd> {
        let (epoch, log) = self.logs.get(&broker)?;
        (is_live(state, broker) && state.broker(broker)?.epoch == *epoch).then_some(log)
    }
}

/// Returns whether the partition's only candidates are its last known ELR, and all of them are live.
pub(super) fn is_ready_for_election(state: &ClusterState, partition: &Partition) -> bool {
    partition.leader.is_none()
        && partition.elr.is_empty()
        && !partition.last_known_elr.is_empty()
        && partition.last_known_elr.iter().all(|&broker| is_live(state, broker))
}

/// Returns the log with the latest leader epoch, and then the highest end offset.
fn best_log<'a>(
    partition: &Partition,
    candidates: impl Iterator<Item = Candidate<'a>>,
) -> Option<Candidate<'a>> {
    // A replica on a new volume has an empty log and is not in the last known ELR, so it never wins.
    candidates.min_by_key(|(broker, log)| {
        Reverse((log.last_epoch, log.end_offset, partition.last_known_elr.contains(broker)))
    })
}
