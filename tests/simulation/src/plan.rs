//! The cluster that a seed asks for.

use std::time::Duration;

use millrace_coordinator_core::NewTopic;
use millrace_ids::{PartitionId, TopicId};
use millrace_metadata::{ClusterSpec, Config};

use crate::faults::Fault;
use crate::runtime::dice;

/// Keeps all that is not deleted on request.
pub(crate) const LEDGERS: [PartitionId; 2] = [partition(0, 0), partition(0, 1)];
/// Compacted, as the two below are.
pub(crate) const TABLE: PartitionId = partition(1, 0);
pub(crate) const OFFSETS: PartitionId = partition(2, 0);
pub(crate) const TRANSACTIONS: PartitionId = partition(3, 0);
/// Those that clients write to.
pub(crate) const WRITTEN: [PartitionId; 3] = [LEDGERS[0], LEDGERS[1], TABLE];
pub(crate) const PARTITIONS: [PartitionId; 5] =
    [LEDGERS[0], LEDGERS[1], TABLE, OFFSETS, TRANSACTIONS];
/// By id. The last two stand for the internal topics, whose 50 partitions would only cost time.
pub(crate) const TOPICS: [&str; 4] = ["ledger", "table", "offsets", "transactions"];
pub(crate) const CHECK_INTERVAL: Duration = Duration::from_millis(500);

#[derive(Debug)]
pub(crate) struct Plan {
    pub(crate) brokers: usize,
    pub(crate) coordinators: usize,
    pub(crate) flushes: bool,
    /// The owner moves replicas and resizes the cluster.
    pub(crate) moves: bool,
    /// Otherwise any number of brokers may lose data at once.
    pub(crate) keeps_to_budget: bool,
    /// Each run leaves some out, which lets the others go deeper.
    pub(crate) faults: Vec<Fault>,
    pub(crate) duration: Duration,
    pub(crate) fault_gap_ms: u64,
    pub(crate) request_gap_ms: u64,
    pub(crate) sync_ms: u64,
    lag_max_ms: u64,
    segment_ms: u64,
}

impl Plan {
    pub(crate) fn draw() -> Plan {
        let share = dice::pick(&[25, 50, 100]);
        let mut faults = vec![dice::pick(&Fault::ALL)];
        faults.extend(Fault::ALL.into_iter().filter(|_| dice::percent(share)));
        Plan {
            brokers: dice::pick(&[3, 3, 4, 4, 5]),
            coordinators: dice::pick(&[1, 2, 2]),
            flushes: dice::percent(30),
            moves: dice::percent(70),
            keeps_to_budget: dice::percent(85),
            faults,
            duration: dice::millis(8000..25_000),
            fault_gap_ms: dice::pick(&[700, 2000, 4000]),
            request_gap_ms: dice::pick(&[150, 400, 800]),
            sync_ms: dice::pick(&[2, 10, 60]),
            lag_max_ms: dice::pick(&[500, 2000, 10_000]),
            segment_ms: dice::pick(&[500, 2000, 60_000]),
        }
    }

    pub(crate) fn spec(&self) -> ClusterSpec {
        let config = config(&[
            ("replica.lag.time.max.ms", &self.lag_max_ms),
            ("log.flush.interval.messages", &if self.flushes { 1 } else { i64::MAX }),
            ("group.consumer.heartbeat.interval.ms", &500),
            ("group.consumer.session.timeout.ms", &4000),
        ]);
        ClusterSpec {
            broker_count: self.brokers as u32,
            config,
            has_ordinals: true,
            ..ClusterSpec::default()
        }
    }

    pub(crate) fn topics(&self) -> Vec<NewTopic> {
        let topic = |(id, name): (u128, &str)| {
            let is_ledger = TopicId(id) == LEDGERS[0].topic;
            NewTopic {
                id: TopicId(id),
                name: name.to_owned(),
                partitions: Some(if is_ledger { LEDGERS.len() as i32 } else { 1 }),
                replication_factor: Some(3),
                config: config(&[
                    ("cleanup.policy", &if is_ledger { "delete" } else { "compact" }),
                    ("segment.ms", &self.segment_ms),
                    ("delete.retention.ms", &500),
                    ("min.cleanable.dirty.ratio", &0.1),
                ]),
                assignments: Vec::new(),
            }
        };
        (0..).zip(TOPICS).map(topic).collect()
    }
}

/// As the coordinator's warnings name it.
pub(crate) fn label(id: PartitionId) -> String {
    format!("partition {} of {:?}", id.index, TOPICS[id.topic.0 as usize])
}

const fn partition(topic: u128, index: i32) -> PartitionId {
    PartitionId { topic: TopicId(topic), index }
}

fn config(pairs: &[(&str, &dyn ToString)]) -> Config {
    pairs.iter().map(|(key, value)| (key.to_string(), value.to_string())).collect()
}
