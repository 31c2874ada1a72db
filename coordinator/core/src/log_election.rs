//! Elects a leader by comparing logs, when the ISR and the ELR are both empty. This is the unclean
//! recovery of KIP-966.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::time::Duration;

use millrace_ids::{
    BrokerEpoch, BrokerId, LeaderEpoch, MetadataSequence, Moment, Offset, PartitionEpoch,
    PartitionId,
};
use millrace_metadata::{ClusterState, Partition};

use crate::draft::Draft;
use crate::election_losses::{add_unconfirmed, describe_automatic_election, first_lost_offset};
use crate::log_end::LogEnd;
use crate::losses::{LostRanges, lost_range, truncation};
use crate::lost_volumes::has_lost_volume;
use crate::queries::{is_live, partition_label, partitions};

const QUERY_RETRY_INTERVAL: Duration = Duration::from_secs(1);
/// How long an election waits for a live replica that is not in the last known ELR. After a power
/// cut, a broker responds only once it has recovered all of its logs.
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(120);

/// Asks one broker process where its logs end, once its metadata image has reached `sequence`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LogQuery {
    pub broker: BrokerId,
    pub epoch: BrokerEpoch,
    pub sequence: MetadataSequence,
    pub partitions: Vec<PartitionId>,
}

#[derive(Debug, Default)]
pub(crate) struct LogElections {
    open: BTreeMap<PartitionId, Election>,
    /// When each broker may be queried again. The value is `None` while a query is in flight.
    next_query: BTreeMap<BrokerId, Option<Moment>>,
    /// The partitions in which an administrator accepts a loss, while this leader epoch lasts.
    accepted_losses: BTreeMap<PartitionId, LeaderEpoch>,
    /// The replicas that rejoined a last known ELR because their volume came back.
    returned_replicas: BTreeSet<(PartitionId, BrokerId)>,
}

#[derive(Debug)]
struct Election {
    /// Any change to the partition starts the election again.
    partition_epoch: PartitionEpoch,
    /// When the election opened, or when the broker of a replica last became live.
    waiting_since: Moment,
    /// The epochs of the replicas' live brokers.
    live_brokers: BTreeSet<(BrokerId, BrokerEpoch)>,
    /// A response to a query from before this sequence number may describe a log that has changed.
    sequence: MetadataSequence,
    logs: BTreeMap<BrokerId, (BrokerEpoch, LogEnd)>,
    /// All responses have arrived, and no replica may lead without an administrator override.
    is_blocked: bool,
}

type Candidate<'a> = (BrokerId, &'a LogEnd);

impl LogElections {
    /// Opens an election wherever the whole last known ELR is live or a loss is accepted, and closes
    /// the other elections.
    pub(crate) fn handle_state(&mut self, now: Moment, stored: &ClusterState) {
        let mut previous = std::mem::take(&mut self.open);
        for (_, id, partition) in partitions(stored) {
            if !is_ready_for_election(stored, partition) && !self.is_loss_accepted(id, partition) {
                continue;
            }
            let mut election = match previous.remove(&id) {
                Some(election) if election.partition_epoch == partition.partition_epoch => election,
                _ => Election {
                    partition_epoch: partition.partition_epoch,
                    waiting_since: now,
                    live_brokers: BTreeSet::new(),
                    sequence: stored.position().sequence,
                    logs: BTreeMap::new(),
                    is_blocked: false,
                },
            };
            election.note_live_brokers(now, stored, partition);
            self.open.insert(id, election);
        }
    }

    /// Replaces the set of accepted losses.
    pub(crate) fn accept_losses(
        &mut self,
        now: Moment,
        stored: &ClusterState,
        accepted_losses: BTreeMap<PartitionId, LeaderEpoch>,
    ) {
        if accepted_losses != self.accepted_losses {
            self.accepted_losses = accepted_losses;
            self.handle_state(now, stored);
        }
    }

    /// Notes that a replica rejoined the last known ELR because its volume came back.
    pub(crate) fn add_returned_replica(&mut self, id: PartitionId, broker: BrokerId) {
        self.returned_replicas.insert((id, broker));
    }

    /// Returns whether a replica could lead now, but only with a loss that nobody has accepted.
    pub(crate) fn needs_override(
        &self,
        state: &ClusterState,
        id: PartitionId,
        partition: &Partition,
    ) -> bool {
        let has_no_candidate = partition.elr.is_empty() && partition.last_known_elr.is_empty();
        let is_blocked = self.open.get(&id).is_some_and(|election| election.is_blocked);
        partition.leader.is_none()
            && !self.is_loss_accepted(id, partition)
            && partition.brokers().any(|broker| is_live(state, broker))
            && (has_no_candidate || is_blocked)
    }

    /// Counts the partitions whose loss is accepted, and which have no leader yet.
    pub(crate) fn pending_losses(&self, state: &ClusterState) -> usize {
        let pending = self.accepted_losses.keys().filter(|&&id| {
            state.partition(id).is_some_and(|partition| self.is_loss_accepted(id, partition))
        });
        pending.count()
    }

    pub(crate) fn poll_queries(&mut self, now: Moment, stored: &ClusterState) -> Vec<LogQuery> {
        let may_query = |broker: &BrokerId| match self.next_query.get(broker) {
            _ if !is_live(stored, *broker) => false,
            None => true,
            Some(None) => false,
            Some(Some(due)) => *due <= now,
        };
        let mut queries = BTreeMap::<BrokerId, LogQuery>::new();
        for (&id, election) in &self.open {
            let brokers = stored.partition(id).into_iter().flat_map(Partition::brokers);
            for broker in brokers.filter(may_query).filter_map(|broker| stored.broker(broker)) {
                if election.log(stored, broker.id).is_some_and(|log| !log.failed) {
                    continue;
                }
                let query = queries.entry(broker.id).or_insert_with(|| LogQuery {
                    broker: broker.id,
                    epoch: broker.epoch,
                    sequence: stored.position().sequence,
                    partitions: Vec::new(),
                });
                query.partitions.push(id);
            }
        }
        self.next_query.extend(queries.keys().map(|&broker| (broker, None)));
        queries.into_values().collect()
    }

    pub(crate) fn handle_logs(&mut self, now: Moment, query: &LogQuery, logs: Vec<LogEnd>) {
        let is_complete = logs.iter().filter(|log| !log.failed).count() == query.partitions.len();
        let next_query = if is_complete { now } else { now + QUERY_RETRY_INTERVAL };
        self.next_query.insert(query.broker, Some(next_query));
        for log in logs {
            if let Some(election) = self.open.get_mut(&log.partition)
                && election.sequence <= query.sequence
            {
                election.logs.insert(query.broker, (query.epoch, log));
            }
        }
    }

    /// Elects a leader wherever the responses allow it, and returns the losses that this causes.
    pub(crate) fn elect_leaders(&mut self, now: Moment, draft: &mut Draft) -> LostRanges {
        self.reject_short_returned_logs(draft);
        let mut lost = LostRanges::default();
        self.open.retain(|&id, election| {
            let Some((topic, partition)) = draft.topic(id.topic).zip(draft.partition(id)) else {
                return false;
            };
            let is_accepted = self.accepted_losses.get(&id) == Some(&partition.leader_epoch);
            election.is_blocked = false;
            if partition.partition_epoch != election.partition_epoch
                || election.awaits_responses(now, draft, partition, is_accepted)
            {
                return true;
            }
            let sequence = draft.next_sequence();
            if let Some((leader, end_offset)) = election.winner(draft, partition) {
                describe_automatic_election(&mut lost, topic, id, partition, leader, end_offset);
                let unconfirmed = election.unconfirmed_offsets(draft, partition, leader);
                let first_lost =
                    add_unconfirmed(&mut lost, topic, id, leader, unconfirmed, end_offset);
                draft.edit_partition(id, |edit| edit.elect_by_log(leader, end_offset, sequence));
                lost.truncations.extend(truncation(draft, id, first_lost));
                return false;
            }
            let candidate = election.best_available(draft, partition).filter(|_| is_accepted);
            let Some((leader, log)) = candidate else {
                election.is_blocked = true;
                return true;
            };
            let first_lost = first_lost_offset(draft, partition, leader, log);
            let details =
                election.describe_accepted_loss(draft, partition, (leader, log), first_lost);
            let cause = format!("lost data, as an administrator accepted: {details}");
            let lost_offsets = first_lost..partition.known_high_watermark;
            lost.certain.push(lost_range(topic, id, lost_offsets, &cause));
            let unconfirmed = election.unconfirmed_offsets(draft, partition, leader);
            let first_lost = add_unconfirmed(&mut lost, topic, id, leader, unconfirmed, first_lost);
            draft.edit_partition(id, |edit| {
                if log.failed {
                    edit.reset_replica(leader, sequence);
                }
                edit.elect_by_log(leader, log.usable_end_offset(), sequence);
                edit.remove_candidates_outside_isr();
            });
            lost.truncations.extend(truncation(draft, id, first_lost));
            false
        });
        lost
    }

    /// Takes a returned replica out of the last known ELR again if its log lacks committed records.
    ///
    /// Its volume may be an old snapshot of a volume that still exists, so the replica must not be
    /// elected without an administrator override.
    fn reject_short_returned_logs(&mut self, draft: &mut Draft) {
        self.returned_replicas.retain(|&(id, broker)| {
            let Some((topic, partition)) = draft.topic(id.topic).zip(draft.partition(id)) else {
                return false;
            };
            if partition.leader.is_some() || !partition.last_known_elr.contains(&broker) {
                return false;
            }
            let log = self.open.get(&id).and_then(|election| election.log(draft, broker));
            let Some(log) = log.filter(|log| !log.failed) else { return true };
            if log.end_offset >= partition.known_high_watermark {
                return true;
            }
            tracing::warn!(
                "the volume that broker {broker} has returned to has {} only up to offset {}, and \
                 the high watermark was {}",
                partition_label(topic, id),
                log.end_offset,
                partition.known_high_watermark,
            );
            draft.edit_partition(id, |edit| edit.remove_candidate(broker));
            false
        });
    }

    fn is_loss_accepted(&self, id: PartitionId, partition: &Partition) -> bool {
        partition.leader.is_none() && self.accepted_losses.get(&id) == Some(&partition.leader_epoch)
    }
}

impl Election {
    /// Gives a broker that has just become live the whole timeout in which to recover its logs.
    fn note_live_brokers(&mut self, now: Moment, state: &ClusterState, partition: &Partition) {
        let live = partition.brokers().filter(|&broker| is_live(state, broker));
        let live = live.filter_map(|broker| Some((broker, state.broker(broker)?.epoch))).collect();
        let previous = std::mem::replace(&mut self.live_brokers, live);
        if !self.live_brokers.is_subset(&previous) {
            self.waiting_since = now;
        }
    }

    fn awaits_responses(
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

    /// Returns the replica that may lead without an administrator override, and its log end offset.
    fn winner(&self, state: &ClusterState, partition: &Partition) -> Option<(BrokerId, Offset)> {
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
        Some((winner, winning_log.end_offset))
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
        first_lost: Offset,
    ) -> String {
        let end_offset = leader_log.usable_end_offset();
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
    fn log(&self, state: &ClusterState, broker: BrokerId) -> Option<&LogEnd> {
        let (epoch, log) = self.logs.get(&broker)?;
        (is_live(state, broker) && state.broker(broker)?.epoch == *epoch).then_some(log)
    }
}

/// Returns whether the partition's only candidates are its last known ELR, and all of them are live.
fn is_ready_for_election(state: &ClusterState, partition: &Partition) -> bool {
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
