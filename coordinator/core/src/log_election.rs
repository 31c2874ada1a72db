//! Electing by comparing logs, when no replica is in sync or eligible (KIP-966).

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::Duration;

use millrace_cluster::{
    BrokerEpoch, BrokerId, ClusterState, LeaderEpoch, Moment, Offset, Partition, PartitionEpoch,
    PartitionId, Sequence, Topic,
};

use crate::draft::{Draft, is_live, label, partitions};

const ASK_INTERVAL: Duration = Duration::from_secs(1);
/// How long a live replica that is not among the last known is waited for. After a power cut it
/// answers only once it has recovered all of its logs.
const GRACE: Duration = Duration::from_secs(120);

/// Asks one broker process where its logs end, once its copy of the state has reached `sequence`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LogQuery {
    pub broker: BrokerId,
    pub epoch: BrokerEpoch,
    pub sequence: Sequence,
    pub partitions: Vec<PartitionId>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LogEnd {
    pub partition: PartitionId,
    /// Absent for an empty log.
    pub last_epoch: Option<LeaderEpoch>,
    pub end: Offset,
    /// Where each leader epoch's records end in this log.
    pub epoch_ends: Vec<(LeaderEpoch, Offset)>,
    pub failed: bool,
}

impl LogEnd {
    /// Whether this log holds every record of `other`.
    fn extends(&self, other: &LogEnd) -> bool {
        other.last_epoch.is_none_or(|last| {
            self.epoch_ends.iter().any(|&(epoch, end)| epoch == last && end >= other.end)
        })
    }
}

#[derive(Debug, Default)]
pub(crate) struct LogElections {
    open: BTreeMap<PartitionId, Election>,
    /// `None` while a query is out.
    next_query: BTreeMap<BrokerId, Option<Moment>>,
}

#[derive(Debug)]
struct Election {
    /// Any change to the partition starts the election over.
    epoch: PartitionEpoch,
    opened: Moment,
    /// Answers to earlier queries may describe logs that have moved since.
    sequence: Sequence,
    logs: BTreeMap<BrokerId, (BrokerEpoch, LogEnd)>,
}

impl LogElections {
    /// Opens an election wherever every last-known replica is back, and closes the others.
    pub(crate) fn review(&mut self, now: Moment, stored: &ClusterState) {
        let mut earlier = std::mem::take(&mut self.open);
        for (_, id, partition) in partitions(stored).filter(|(_, _, p)| is_due(stored, p)) {
            let election = earlier.remove(&id).filter(|open| open.epoch == partition.epoch);
            let (epoch, sequence) = (partition.epoch, stored.position().sequence);
            let fresh = || Election { epoch, opened: now, sequence, logs: BTreeMap::new() };
            self.open.insert(id, election.unwrap_or_else(fresh));
        }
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
    pub(crate) fn conclude(&mut self, now: Moment, draft: &mut Draft) -> Vec<String> {
        let mut losses = Vec::new();
        self.open.retain(|&id, election| {
            let Some((topic, partition)) = draft.topic(id.topic).zip(draft.partition(id)) else {
                return false;
            };
            let Some((broker, end)) = election.winner(now, draft, partition) else { return true };
            if end < partition.committed {
                losses.push(format!(
                    "{} lost committed records: offsets {end} to {} were in no replica's log \
                     when broker {broker} was elected",
                    label(topic, id),
                    partition.committed + -1,
                ));
            } else {
                losses.push(doubt(topic, id, end));
            }
            draft.edit(id, |edit| edit.elect_by_log(broker, end));
            false
        });
        losses
    }
}

impl Election {
    fn winner(
        &self,
        now: Moment,
        state: &ClusterState,
        partition: &Partition,
    ) -> Option<(BrokerId, Offset)> {
        if partition.epoch != self.epoch || !is_due(state, partition) {
            return None;
        }
        let is_known = |broker: BrokerId| partition.last_known.contains(&broker);
        let is_awaited = |broker: BrokerId| {
            is_known(broker) || (is_live(state, broker) && now.since(self.opened) < GRACE)
        };
        if partition.brokers().any(|b| is_awaited(b) && self.log(state, b).is_none()) {
            return None;
        }
        let sound_log = |b: BrokerId| Some((b, self.log(state, b).filter(|log| !log.failed)?));
        let sound = || partition.brokers().filter_map(sound_log);
        // A new volume has an empty log and is not last known, so it beats nobody.
        let rank =
            |&(b, log): &(BrokerId, &LogEnd)| Reverse((log.last_epoch, log.end, is_known(b)));
        // Without one of the last known, nothing says how much the best log lacks.
        let (_, known) = sound().filter(|&(broker, _)| is_known(broker)).min_by_key(rank)?;
        // Any other log may end in a later epoch and still lack committed records: a deposed
        // leader's does, if the records of an earlier epoch were committed after it.
        let covers = |log: &LogEnd, other: &LogEnd| log == other || log.extends(other);
        let (broker, best) = sound().filter(|(_, log)| covers(log, known)).min_by_key(rank)?;
        // Epochs of two lines of history do not say which line's records were committed.
        let drops_a_line = partition.is_forked && !sound().all(|(_, log)| covers(best, log));
        // A failed log is discarded once another leads, and may be the last to hold these records.
        let drops_last_copy = best.end < partition.committed
            && partition.brokers().any(|b| self.log(state, b).is_some_and(|log| log.failed));
        (!drops_a_line && !drops_last_copy).then_some((broker, best.end))
    }

    /// The answer of the process that is live now.
    fn log(&self, state: &ClusterState, broker: BrokerId) -> Option<&LogEnd> {
        let (epoch, log) = self.logs.get(&broker)?;
        (is_live(state, broker) && state.broker(broker)?.epoch == *epoch).then_some(log)
    }
}

/// Leaders report what is committed only now and then, so the last records could go unnoticed.
fn doubt(topic: &Topic, id: PartitionId, end: Offset) -> String {
    format!(
        "{} resumes at offset {end} after all its in-sync replicas crashed or failed: later \
         records may be lost if all of them lost data, as in a power cut",
        label(topic, id)
    )
}

fn is_due(state: &ClusterState, partition: &Partition) -> bool {
    partition.leader.is_none()
        && partition.eligible.is_empty()
        && !partition.last_known.is_empty()
        && partition.last_known.iter().all(|&broker| is_live(state, broker))
}
