//! Electing by comparing logs, when no replica is in sync or eligible (KIP-966).

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::Duration;

use millrace_ids::{
    BrokerEpoch, BrokerId, LeaderEpoch, MetadataSequence, Moment, Offset, PartitionEpoch,
    PartitionId,
};
use millrace_metadata::{ClusterState, Partition, UncleanTruncation};

use crate::LogEnd;
use crate::draft::{Draft, is_live, partitions};
use crate::losses::{LostRanges, lost_range};
use crate::lost::has_lost_volume;

const ASK_INTERVAL: Duration = Duration::from_secs(1);
/// How long a live replica that is not among the last known is waited for. After a power cut it
/// answers only once it has recovered all of its logs.
const GRACE: Duration = Duration::from_secs(120);

/// Asks one broker process where its logs end, once its copy of the state has reached `sequence`.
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
    /// `None` while a query is out.
    next_query: BTreeMap<BrokerId, Option<Moment>>,
    /// Where the owner accepts a loss, for as long as this leader epoch lasts.
    accepted: BTreeMap<PartitionId, LeaderEpoch>,
}

#[derive(Debug)]
struct Election {
    /// Any change to the partition starts the election over.
    epoch: PartitionEpoch,
    opened: Moment,
    /// Answers to earlier queries may describe logs that have moved since.
    sequence: MetadataSequence,
    logs: BTreeMap<BrokerId, (BrokerEpoch, LogEnd)>,
    /// The answers are in, and none may lead.
    is_stuck: bool,
}

type Candidate<'a> = (BrokerId, &'a LogEnd);

impl LogElections {
    /// Opens an election wherever every last-known replica is back or a loss is accepted, and
    /// closes the others.
    pub(crate) fn review(&mut self, now: Moment, stored: &ClusterState) {
        let mut earlier = std::mem::take(&mut self.open);
        for (_, id, partition) in partitions(stored) {
            if !is_due(stored, partition) && !self.is_accepted(id, partition) {
                continue;
            }
            let election =
                earlier.remove(&id).filter(|open| open.epoch == partition.partition_epoch);
            let (epoch, sequence) = (partition.partition_epoch, stored.position().sequence);
            let fresh = || Election {
                epoch,
                opened: now,
                sequence,
                logs: BTreeMap::new(),
                is_stuck: false,
            };
            self.open.insert(id, election.unwrap_or_else(fresh));
        }
    }

    /// Replaces the losses accepted before.
    pub(crate) fn accept_losses(
        &mut self,
        now: Moment,
        stored: &ClusterState,
        accepted: BTreeMap<PartitionId, LeaderEpoch>,
    ) {
        if accepted != self.accepted {
            self.accepted = accepted;
            self.review(now, stored);
        }
    }

    /// Whether a replica could lead now, but only at a loss that the owner has not accepted.
    pub(crate) fn needs_consent(
        &self,
        state: &ClusterState,
        id: PartitionId,
        partition: &Partition,
    ) -> bool {
        let has_no_candidate = partition.elr.is_empty() && partition.last_known_elr.is_empty();
        partition.leader.is_none()
            && !self.is_accepted(id, partition)
            && partition.brokers().any(|broker| is_live(state, broker))
            && (has_no_candidate || self.open.get(&id).is_some_and(|it| it.is_stuck))
    }

    pub(crate) fn pending_losses(&self, state: &ClusterState) -> usize {
        let is_pending = |&&id: &&_| state.partition(id).is_some_and(|p| self.is_accepted(id, p));
        self.accepted.keys().filter(is_pending).count()
    }

    fn is_accepted(&self, id: PartitionId, partition: &Partition) -> bool {
        partition.leader.is_none() && self.accepted.get(&id) == Some(&partition.leader_epoch)
    }

    pub(crate) fn poll_queries(&mut self, now: Moment, stored: &ClusterState) -> Vec<LogQuery> {
        let mut queries = BTreeMap::<BrokerId, LogQuery>::new();
        let may_ask = |broker: &BrokerId| {
            let next = self.next_query.get(broker);
            is_live(stored, *broker) && next.is_none_or(|at| at.is_some_and(|at| at <= now))
        };
        for (&id, election) in &self.open {
            let brokers = stored.partition(id).into_iter().flat_map(Partition::brokers);
            for broker in brokers.filter(may_ask).filter_map(|broker| stored.broker(broker)) {
                if election.log(stored, broker.id).is_none_or(|log| log.failed) {
                    let query = queries.entry(broker.id).or_insert_with(|| LogQuery {
                        broker: broker.id,
                        epoch: broker.epoch,
                        sequence: stored.position().sequence,
                        partitions: Vec::new(),
                    });
                    query.partitions.push(id);
                }
            }
        }
        self.next_query.extend(queries.keys().map(|&broker| (broker, None)));
        queries.into_values().collect()
    }

    pub(crate) fn handle_logs(&mut self, now: Moment, query: &LogQuery, logs: Vec<LogEnd>) {
        let is_whole = logs.iter().filter(|log| !log.failed).count() == query.partitions.len();
        self.next_query.insert(query.broker, Some(if is_whole { now } else { now + ASK_INTERVAL }));
        for log in logs {
            let election = self.open.get_mut(&log.partition);
            if let Some(election) = election.filter(|open| open.sequence <= query.sequence) {
                election.logs.insert(query.broker, (query.epoch, log));
            }
        }
    }

    /// Elects wherever the answers suffice, and describes each loss of committed records.
    pub(crate) fn conclude(&mut self, now: Moment, draft: &mut Draft) -> LostRanges {
        let mut lost = LostRanges::default();
        self.open.retain(|&id, election| {
            let Some((topic, partition)) = draft.topic(id.topic).zip(draft.partition(id)) else {
                return false;
            };
            let is_accepted = self.accepted.get(&id) == Some(&partition.leader_epoch);
            let sequence = draft.next_sequence();
            election.is_stuck = false;
            if partition.partition_epoch != election.epoch
                || election.awaits_answers(now, draft, partition, is_accepted)
            {
                return true;
            }
            if let Some((broker, end)) = election.winner(draft, partition) {
                if end < partition.known_high_watermark {
                    let cause = format!(
                        "lost committed records: offsets {end} to {} were in no replica's log \
                         when broker {broker} was elected",
                        partition.known_high_watermark + -1,
                    );
                    lost.certain.push(lost_range(
                        topic,
                        id,
                        end,
                        partition.known_high_watermark,
                        &cause,
                    ));
                } else {
                    let cause = format!(
                        "resumes at offset {end} after all its in-sync replicas crashed or failed: \
                         later records may be lost if all of them lost data, as in a power cut"
                    );
                    lost.possible.push(lost_range(topic, id, end, end, &cause));
                }
                draft.edit(id, |edit| edit.elect_by_log(broker, end, sequence));
                lost.truncations.extend(truncation(draft, id, end));
                return false;
            }
            let Some((broker, log)) =
                election.last_resort(draft, partition).filter(|_| is_accepted)
            else {
                election.is_stuck = true;
                return true;
            };
            let loss = election.describe_loss(draft, partition, broker, log);
            let (end, cause) =
                (usable_end(log), format!("lost data, as its owner accepted: {loss}"));
            lost.certain.push(lost_range(topic, id, end, partition.known_high_watermark, &cause));
            draft.edit(id, |edit| {
                if log.failed {
                    edit.assign_anew(broker, sequence);
                }
                edit.elect_by_log(broker, end, sequence);
                edit.forget_others();
            });
            lost.truncations.extend(truncation(draft, id, end));
            false
        });
        lost
    }
}

impl Election {
    fn awaits_answers(
        &self,
        now: Moment,
        state: &ClusterState,
        partition: &Partition,
        is_accepted: bool,
    ) -> bool {
        let is_awaited = |broker: BrokerId| {
            is_live(state, broker)
                && ((partition.last_known_elr.contains(&broker) && !is_accepted)
                    || now.since(self.opened) < GRACE)
        };
        partition.brokers().any(|b| is_awaited(b) && self.log(state, b).is_none())
    }

    /// Who may lead without the owner's word.
    fn winner(&self, state: &ClusterState, partition: &Partition) -> Option<(BrokerId, Offset)> {
        if !is_due(state, partition)
            || partition.last_known_elr.iter().any(|&b| self.log(state, b).is_none())
        {
            return None;
        }
        let (broker, best) = self.best_known(state, partition)?;
        // Epochs of two lines of history do not say which line's records were committed.
        let drops_a_line = partition.has_forked_history
            && !self.sound(state, partition).all(|(_, log)| best.covers(log));
        // A failed log is discarded once another leads, and may be the last to hold these records.
        // A volume declared lost may be so too, and the owner has not said that they can go.
        let is_unread =
            |b| has_lost_volume(state, b) || self.log(state, b).is_some_and(|log| log.failed);
        let drops_last_copy =
            best.end_offset < partition.known_high_watermark && partition.brokers().any(is_unread);
        (!drops_a_line && !drops_last_copy).then_some((broker, best.end_offset))
    }

    /// The best log that holds all of the best last-known one. Without one of the last known,
    /// nothing says how much a log lacks.
    fn best_known(&self, state: &ClusterState, partition: &Partition) -> Option<Candidate<'_>> {
        let sound = || self.sound(state, partition);
        let (_, known) =
            best(partition, sound().filter(|(b, _)| partition.last_known_elr.contains(b)))?;
        // Any other log may end in a later epoch and still lack committed records: a deposed
        // leader's does, if the records of an earlier epoch were committed after it.
        best(partition, sound().filter(|(_, log)| log.covers(known)))
    }

    /// The best log that answers, however little it holds. It is a failed one only if all are.
    fn last_resort(&self, state: &ClusterState, partition: &Partition) -> Option<Candidate<'_>> {
        (self.best_known(state, partition))
            .or_else(|| best(partition, self.sound(state, partition)))
            .or_else(|| self.answers(state, partition).next())
    }

    fn describe_loss(
        &self,
        state: &ClusterState,
        partition: &Partition,
        leader: BrokerId,
        kept: &LogEnd,
    ) -> String {
        let end = usable_end(kept);
        let mut parts = vec![format!("broker {leader} leads from offset {end}")];
        // Leaders report what is committed only now and then.
        parts.push(if end < partition.known_high_watermark {
            let last = partition.known_high_watermark + -1;
            format!("committed offsets {end} to {last} are lost, and any after them")
        } else {
            "any records committed from there on are lost".to_owned()
        });
        for (broker, log) in self.answers(state, partition) {
            if log.failed {
                parts.push(format!("broker {broker} discards its failed log"));
            } else if !kept.covers(log) {
                let (first, last) = (kept.common_end(log), log.end_offset + -1);
                parts.push(format!("broker {broker} discards its offsets {first} to {last}"));
            }
        }
        parts.join("; ")
    }

    fn sound(
        &self,
        state: &ClusterState,
        partition: &Partition,
    ) -> impl Iterator<Item = Candidate<'_>> {
        self.answers(state, partition).filter(|(_, log)| !log.failed)
    }

    fn answers(
        &self,
        state: &ClusterState,
        partition: &Partition,
    ) -> impl Iterator<Item = Candidate<'_>> {
        partition.brokers().filter_map(|broker| Some((broker, self.log(state, broker)?)))
    }

    /// The answer of the process that is live now.
    fn log(&self, state: &ClusterState, broker: BrokerId) -> Option<&LogEnd> {
        let (epoch, log) = self.logs.get(&broker)?;
        (is_live(state, broker) && state.broker(broker)?.epoch == *epoch).then_some(log)
    }
}

/// Of a partition whose leader has just been elected with a log that ends at `offset`.
fn truncation(
    draft: &Draft,
    id: PartitionId,
    offset: Offset,
) -> Option<(PartitionId, UncleanTruncation)> {
    let leader_epoch = draft.partition(id)?.leader_epoch;
    Some((id, UncleanTruncation { leader_epoch, offset, sequence: draft.next_sequence() }))
}

fn is_due(state: &ClusterState, partition: &Partition) -> bool {
    partition.leader.is_none()
        && partition.elr.is_empty()
        && !partition.last_known_elr.is_empty()
        && partition.last_known_elr.iter().all(|&broker| is_live(state, broker))
}

fn best<'a>(
    partition: &Partition,
    candidates: impl Iterator<Item = Candidate<'a>>,
) -> Option<Candidate<'a>> {
    // A new volume has an empty log and is not last known, so it beats nobody.
    candidates.min_by_key(|(broker, log)| {
        Reverse((log.last_epoch, log.end_offset, partition.last_known_elr.contains(broker)))
    })
}

fn usable_end(log: &LogEnd) -> Offset {
    if log.failed { Offset(0) } else { log.end_offset }
}
