//! The cluster, the workload and the kinds of faults that a seed chooses.

use std::time::Duration;

use millrace_metadata::{ClusterSpec, Config, FormatLevel};

use crate::cluster::ClusterPlan;
use crate::random;

const DAY_MS: i64 = 86_400_000;
/// The replication factor of the internal topics, in a cluster that has enough brokers.
const INTERNAL_REPLICAS: usize = 3;

/// How far the faults that destroy data may go. `docs/concepts/durability.md` defines the budget.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Damage {
    /// Up to `min.insync.replicas` − 1 brokers lose or corrupt data at a time.
    OnFewBrokers,
    /// Every broker corrupts data, but each batch keeps an intact copy.
    ScatteredCorruption,
    BeyondBudget,
}

#[derive(Debug)]
pub(crate) struct Plan {
    pub(crate) main: ClusterPlan,
    /// The cluster that mirrors the main one, if there is one.
    pub(crate) mirror: Option<ClusterPlan>,
    pub(crate) replication_factor: usize,
    pub(crate) min_isr: usize,
    /// Whether every append is fsynced before it is acknowledged.
    pub(crate) flushes: bool,
    /// Whether an administrator reassigns replicas and resizes the cluster.
    pub(crate) reassigns: bool,
    pub(crate) deletes_topics: bool,
    pub(crate) backfills: bool,
    pub(crate) damage: Damage,
    /// The chance, in percent, that the run uses a kind of fault. Leaving some out lets the others go deeper.
    pub(crate) fault_kind_share: usize,
    pub(crate) fault_period: Duration,
    pub(crate) max_fault_gap_ms: u64,
    pub(crate) max_request_gap_ms: u64,
    segment_ms: u64,
}

impl Plan {
    pub(crate) fn draw() -> Plan {
        let damage = match random::below(100) {
            0..70 => Damage::OnFewBrokers,
            70..85 => Damage::ScatteredCorruption,
            _ => Damage::BeyondBudget,
        };
        let replication_factor = random::pick(&[1, 2, 2, 3, 3, 3, 3, 3, 3, 4, 5]);
        let brokers = (replication_factor + random::pick(&[0, 0, 1, 2])).min(5);
        let min_isr = random::pick(&[1, 2, 2, 2, 2, 3]).min(replication_factor);
        let flushes = random::percent(30);
        let config = config(&[
            ("default.replication.factor", &replication_factor),
            ("min.insync.replicas", &min_isr),
            ("auto.create.topics.enable", &false),
            ("replica.lag.time.max.ms", &random::pick(&[500, 2000, 10_000])),
            ("log.flush.interval.messages", &if flushes { 1 } else { i64::MAX }),
            // The scrubber then reads the logs every 16 s.
            ("log.scrub.bytes.per.second", &(16 << 20)),
            ("log.retention.ms", &DAY_MS),
            ("group.consumer.heartbeat.interval.ms", &500),
            ("group.consumer.session.timeout.ms", &4000),
        ]);
        let is_within_budget = damage != Damage::BeyondBudget;
        // Format level 1 stores no losses, so the checks could not tell which losses were reported.
        let upgrades = is_within_budget && random::percent(15);
        let spec = ClusterSpec {
            broker_count: brokers as u32,
            config,
            has_ordinals: true,
            ..<_>::default()
        };
        let main = ClusterPlan {
            spec,
            coordinators: random::pick(&[1, 2, 2]),
            max_fsync_ms: random::pick(&[2, 5, 20]),
            format_level: if upgrades { FormatLevel::V1 } else { FormatLevel::NEWEST },
        };
        Plan {
            mirror: (is_within_budget && random::percent(8)).then(|| main.clone()),
            main,
            replication_factor,
            min_isr,
            flushes,
            // A reassignment could remove the replica that has the only intact copy of a batch.
            reassigns: damage != Damage::ScatteredCorruption && random::percent(60),
            deletes_topics: random::percent(25),
            backfills: is_within_budget && random::percent(10),
            damage,
            fault_kind_share: random::pick(&[15, 40, 100]),
            fault_period: random::millis(3000..random::pick(&[6000, 10_000, 25_000])),
            max_fault_gap_ms: random::pick(&[700, 2000, 4000]),
            max_request_gap_ms: random::pick(&[200, 600, 1500]),
            segment_ms: random::pick(&[500, 2000, 60_000]),
        }
    }

    pub(crate) fn is_within_budget(&self) -> bool {
        self.damage != Damage::BeyondBudget
    }

    pub(crate) fn brokers(&self) -> usize {
        self.main.spec.broker_count as usize
    }

    /// Returns the replication factor of the internal topics.
    pub(crate) fn internal_replicas(&self) -> usize {
        INTERNAL_REPLICAS.min(self.brokers())
    }

    /// Returns how many brokers can lose their data at once without the loss of a committed record.
    pub(crate) fn tolerated_data_losses(&self) -> usize {
        self.min_isr - 1
    }

    /// Returns how many brokers can be away while every partition still accepts writes.
    pub(crate) fn tolerated_outages(&self) -> usize {
        self.replication_factor.min(self.internal_replicas()) - self.min_isr
    }

    pub(crate) fn topic_config(&self, cleanup_policy: &str) -> Config {
        config(&[
            ("cleanup.policy", &cleanup_policy),
            ("segment.ms", &self.segment_ms),
            ("delete.retention.ms", &500),
            ("min.cleanable.dirty.ratio", &0.1),
        ])
    }
}

pub(crate) fn config(pairs: &[(&str, &dyn ToString)]) -> Config {
    pairs.iter().map(|(key, value)| (key.to_string(), value.to_string())).collect()
}
