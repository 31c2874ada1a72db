//! The cluster, the workload and the kinds of faults that a seed chooses.

use std::time::Duration;

use millrace_backup::TailLimits;
use millrace_broker_runtime::TierLimits;
use millrace_coordinator_runtime::BackupLimits;
use millrace_metadata::object_storage::{BucketLocation, ObjectStorageSpec, RestoreMode};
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

/// How a run uses object storage.
#[derive(Clone, Copy, Debug)]
pub(crate) struct BucketPlan {
    /// When an administrator declares the bucket. With `None`, the cluster is created with it.
    pub(crate) declared_after: Option<Duration>,
    pub(crate) restore: Option<Restore>,
    backup_interval_ms: u64,
    /// The key and the value of the topics' local retention.
    local_retention: (&'static str, u64),
}

/// A restore from the bucket. Each duration counts from the start of the faults.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Restore {
    /// The cluster is destroyed, and a new one takes the bucket over.
    AfterDisaster(Duration),
    /// The same happens once the cluster has passed all checks.
    AfterAudit,
    /// A read-only drill starts beside the cluster.
    Drill(Duration),
    /// A second cluster tries to take the bucket over while its owner is alive.
    Rival(Duration),
}

#[derive(Clone, Debug)]
pub(crate) struct Plan {
    pub(crate) main: ClusterPlan,
    /// The cluster that mirrors the main one, if there is one.
    pub(crate) mirror: Option<ClusterPlan>,
    pub(crate) bucket: Option<BucketPlan>,
    pub(crate) replication_factor: usize,
    /// The replication factor of the internal topics.
    pub(crate) internal_replicas: usize,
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
    pub(crate) fn draw(has_bucket: bool) -> Plan {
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
        let mut main = ClusterPlan {
            spec,
            coordinators: random::pick(&[1, 2, 2]),
            max_fsync_ms: random::pick(&[2, 5, 20]),
            format_level: if upgrades { FormatLevel::V1 } else { FormatLevel::NEWEST },
            // The logs are tiny, so only tiny limits give many segments, pages, deletions and sweeps.
            tier: TierLimits {
                segment_bytes: random::pick(&[300, 1000, 4000]),
                block_bytes: random::pick(&[200, 1000]),
                page_entries: random::pick(&[2, 4]),
                deletion_grace: random::millis(1500..3000),
                sweep_interval: random::millis(2000..6000),
            },
            backup: BackupLimits {
                tail: TailLimits {
                    max_age: random::pick(&[Duration::from_secs(3), TailLimits::DEFAULT.max_age]),
                    max_objects: random::pick(&[8, TailLimits::DEFAULT.max_objects]),
                },
                sweep_interval: random::millis(1000..3000),
            },
        };
        let mirror = (is_within_budget && random::percent(8)).then(|| main.clone());
        let fault_period = random::millis(3000..random::pick(&[6000, 10_000, 25_000]));
        // After a loss, the history could not say what a restore has to bring back.
        let may_restore = is_within_budget && mirror.is_none();
        let bucket = has_bucket.then(|| BucketPlan::draw(fault_period, upgrades, may_restore));
        if let Some(bucket) = bucket.filter(|bucket| bucket.declared_after.is_none()) {
            main.spec.object_storage = Some(bucket.spec(RestoreMode::None));
        }
        Plan {
            mirror,
            main,
            bucket,
            replication_factor,
            internal_replicas: INTERNAL_REPLICAS.min(brokers),
            min_isr,
            flushes,
            // A reassignment could remove the replica that has the only intact copy of a batch.
            reassigns: damage != Damage::ScatteredCorruption && random::percent(60),
            deletes_topics: random::percent(25),
            backfills: is_within_budget && random::percent(10),
            damage,
            fault_kind_share: random::pick(&[15, 40, 100]),
            fault_period,
            max_fault_gap_ms: random::pick(&[700, 2000, 4000]),
            max_request_gap_ms: random::pick(&[200, 600, 1500]),
            segment_ms: random::pick(&[500, 2000, if has_bucket { 500 } else { 60_000 }]),
        }
    }

    /// Returns the plan of a cluster that restores this one's backup on another number of brokers.
    pub(crate) fn restored(&self, mode: RestoreMode) -> Plan {
        let mut counts = Vec::from_iter(self.min_isr..=5);
        counts.retain(|&count| count != self.brokers());
        let brokers = random::pick(&counts);
        let replication_factor = self.replication_factor.min(brokers);
        let fault_period = random::millis(1000..5000);
        let is_destroyed_again = random::percent(20);
        let bucket = BucketPlan {
            declared_after: None,
            restore: is_destroyed_again.then(|| Restore::AfterDisaster(random::millis(0..4000))),
            ..self.bucket.expect("only a cluster with a bucket is restored")
        };
        let mut main = ClusterPlan { format_level: FormatLevel::NEWEST, ..self.main.clone() };
        main.spec.broker_count = brokers as u32;
        main.spec.config.extend(config(&[("default.replication.factor", &replication_factor)]));
        main.spec.object_storage = Some(bucket.spec(mode));
        Plan {
            main,
            bucket: Some(bucket),
            replication_factor,
            internal_replicas: self.internal_replicas.min(brokers),
            // A backup may bring back a topic that these clients would create.
            deletes_topics: false,
            backfills: false,
            fault_period,
            ..self.clone()
        }
    }

    pub(crate) fn restore(&self) -> Option<Restore> {
        self.bucket?.restore
    }

    pub(crate) fn is_within_budget(&self) -> bool {
        self.damage != Damage::BeyondBudget
    }

    pub(crate) fn brokers(&self) -> usize {
        self.main.spec.broker_count as usize
    }

    /// Returns how many brokers can lose their data at once without the loss of a committed record.
    pub(crate) fn tolerated_data_losses(&self) -> usize {
        self.min_isr - 1
    }

    /// Returns how many brokers can be away while every partition still accepts writes.
    pub(crate) fn tolerated_outages(&self) -> usize {
        self.replication_factor.min(self.internal_replicas) - self.min_isr
    }

    pub(crate) fn topic_config(&self, cleanup_policy: &str) -> Config {
        let mut topic_config = config(&[
            ("cleanup.policy", &cleanup_policy),
            ("segment.ms", &self.segment_ms),
            ("delete.retention.ms", &500),
            ("min.cleanable.dirty.ratio", &0.1),
        ]);
        if let Some(BucketPlan { local_retention: (key, value), .. }) = self.bucket {
            topic_config.extend(config(&[(key, &value)]));
        }
        topic_config
    }
}

impl BucketPlan {
    fn draw(fault_period: Duration, upgrades: bool, may_restore: bool) -> BucketPlan {
        let moment = || random::millis(0..fault_period.as_millis() as u64 + 2000);
        let restore = match random::below(100) {
            0..40 => Some(Restore::AfterDisaster(moment())),
            40..50 => Some(Restore::AfterAudit),
            50..60 => Some(Restore::Drill(moment())),
            60..65 => Some(Restore::Rival(moment())),
            _ => None,
        };
        BucketPlan {
            // No older release can have been created with a bucket.
            declared_after: (upgrades || random::percent(15)).then(moment),
            restore: restore.filter(|_| may_restore),
            backup_interval_ms: random::pick(&[1000, 1000, 2000]),
            local_retention: random::pick(&[
                ("local.retention.bytes", 0),
                ("local.retention.bytes", 1000),
                ("local.retention.ms", 1000),
            ]),
        }
    }

    pub(crate) fn spec(&self, restore: RestoreMode) -> ObjectStorageSpec {
        ObjectStorageSpec {
            location: Some(BucketLocation { url: "file:///simulated".into(), ..<_>::default() }),
            backup_interval_ms: self.backup_interval_ms,
            restore: restore.into(),
        }
    }
}

pub(crate) fn config(pairs: &[(&str, &dyn ToString)]) -> Config {
    pairs.iter().map(|(key, value)| (key.to_string(), value.to_string())).collect()
}
