//! Elects a leader by comparing logs, when the ISR and the ELR are both empty. This is the unclean
//! recovery of KIP-966.

mod election;
mod losses;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use election::{Election, is_ready_for_election};
use millrace_ids::{BrokerEpoch, BrokerId, LeaderEpoch, MetadataSequence, Moment, PartitionId};
use millrace_metadata::{ClusterState, Partition};

use crate::draft::Draft;
use crate::log_end::LogEnd;
use crate::losses::LostRanges;
use crate::object_storage::BucketRecords;
use crate::queries::{is_live, partition_label, partitions};

const QUERY_RETRY_INTERVAL: Duration = Duration::from_secs(1);
/// How long an election that may lose nothing waits for the bucket's catalog.
const CATALOG_TIMEOUT: Duration = Duration::from_secs(10);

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
                    awaits_catalog: false,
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

    pub(crate) fn awaits_catalog(&self, id: PartitionId) -> bool {
        self.open.get(&id).is_some_and(|election| election.awaits_catalog)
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
    pub(crate) fn elect_leaders(
        &mut self,
        now: Moment,
        bucket: BucketRecords,
        draft: &mut Draft,
    ) -> LostRanges {
        self.reject_short_returned_logs(draft);
        let mut lost = LostRanges::default();
        self.open.retain(|&id, election| {
            let Some(partition) = draft.partition(id) else { return false };
            let is_accepted = self.accepted_losses.get(&id) == Some(&partition.leader_epoch);
            (election.is_blocked, election.awaits_catalog) = (false, false);
            if partition.partition_epoch != election.partition_epoch
                || election.awaits_responses(now, draft, partition, is_accepted)
            {
                return true;
            }
            let Some(choice) = election.choose(draft, partition, is_accepted) else {
                election.is_blocked = true;
                return true;
            };
            let is_loss_certain =
                choice.needs_override || choice.log.end_offset < partition.known_high_watermark;
            if matches!(bucket, BucketRecords::Unknown)
                && partition.restore_point.is_none()
                && (is_loss_certain || now.since(election.waiting_since) < CATALOG_TIMEOUT)
            {
                election.awaits_catalog = true;
                return true;
            }
            election.elect(draft, choice, bucket, &mut lost);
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
