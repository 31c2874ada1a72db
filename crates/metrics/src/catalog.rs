//! The declaration of every metric. Users rely on a metric's name, labels and meaning, so add new
//! metrics and never change those of a released one.

use std::marker::PhantomData;

/// The declaration of a metric. `K` is its type, and `N` is the number of its labels.
#[derive(Debug)]
pub struct Metric<K, const N: usize> {
    pub(crate) name: &'static str,
    pub(crate) labels: [&'static str; N],
    pub(crate) help: &'static str,
    kind: PhantomData<K>,
}

#[derive(Debug)]
pub enum Counter {}
#[derive(Debug)]
pub enum Gauge {}
#[derive(Debug)]
pub enum Histogram {}

macro_rules! metrics {
    ($(mod $part:ident { $($id:ident: $kind:ident $name:literal [$($label:ident),*] $help:literal;)* })*) => {
        $(pub mod $part {
            use super::*;
            $(#[doc = $help]
            pub const $id: Metric<$kind, { <[&str]>::len(&[$(stringify!($label)),*]) }> =
                Metric { name: $name, labels: [$(stringify!($label)),*], help: $help, kind: PhantomData };)*
        })*

        /// The name, type, labels and help text of each metric.
        #[cfg(test)]
        const ALL: &[(&str, &str, &[&str], &str)] =
            &[$($(($name, stringify!($kind), &[$(stringify!($label)),*], $help),)*)*];
    };
}

metrics! {
    mod broker {
        READY: Gauge "millrace_broker_ready" [broker]
            "1 once the broker has registered and caught up, and 0 before that.";
        COORDINATOR_REACHABLE: Gauge "millrace_broker_coordinator_reachable" [broker]
            "1 while the broker receives health checks from a coordinator.";
        REQUEST_DURATION: Histogram "millrace_broker_request_duration_seconds" [broker, api]
            "The time from reading a request until its response is ready. It includes waiting for replicas and long polls.";
        REQUEST_ERRORS: Counter "millrace_broker_request_errors_total" [broker, api, error]
            "The number of partitions for which Produce, Fetch and OffsetCommit returned an error, by Kafka's name for the error.";
        CONNECTIONS: Gauge "millrace_broker_connections" [broker, listener]
            "The number of open client connections.";
        MAX_CONNECTIONS: Gauge "millrace_broker_max_connections" [broker]
            "The maximum number of connections on all listeners together.";
        CERTIFICATE_EXPIRY: Gauge "millrace_broker_certificate_expiry_timestamp_seconds" [broker, listener]
            "The time at which the listener's certificate expires.";
        AUTHENTICATION_FAILURES: Counter "millrace_broker_authentication_failures_total" [broker, listener]
            "The number of failed TLS handshakes and logins, and of sessions that expired or were revoked.";
        AUTHORIZATION_DENIALS: Counter "millrace_broker_authorization_denials_total" [broker, listener]
            "The number of operations that the ACLs denied.";
        QUOTA_THROTTLE: Counter "millrace_broker_quota_throttle_seconds_total" [broker, api]
            "The total time for which quotas throttled clients.";
        PRODUCED_RECORDS: Counter "millrace_broker_produced_records_total" [broker, topic]
            "The number of records that producers appended.";
        PRODUCED_BYTES: Counter "millrace_broker_produced_bytes_total" [broker, topic]
            "The stored size of the records that producers appended.";
        FETCHED_BYTES: Counter "millrace_broker_fetched_bytes_total" [broker, topic]
            "The size of the records that consumers fetched.";
        LOG_SIZE: Gauge "millrace_broker_log_size_bytes" [broker, topic]
            "The size of the topic's replicas on the broker.";
        REPLICAS: Gauge "millrace_broker_replicas" [broker]
            "The number of replicas on the broker.";
        LEADERS: Gauge "millrace_broker_leaders" [broker]
            "The number of partitions that the broker leads.";
        FAILED_REPLICAS: Gauge "millrace_broker_failed_replicas" [broker]
            "The number of replicas that are offline because of a storage error.";
        REPLICATION_BYTES: Counter "millrace_broker_replication_bytes_total" [broker, direction]
            "The size of the records `sent` to followers and `received` from leaders.";
        THROTTLED_BYTES: Counter "millrace_broker_replication_throttled_bytes_total" [broker, direction]
            "The size of the replicated records that were subject to the replication throttle.";
        THROTTLE: Gauge "millrace_broker_replication_throttle_bytes_per_second" [broker, direction]
            "The rate limit for throttled replicas.";
        VOLUME_SIZE: Gauge "millrace_broker_volume_size_bytes" [broker]
            "The size of the file system that holds the data directory.";
        VOLUME_AVAILABLE: Gauge "millrace_broker_volume_available_bytes" [broker]
            "The disk space that is available for records: the free space minus the reserve.";
        DISK_WRITE_DURATION: Histogram "millrace_broker_disk_write_duration_seconds" [broker]
            "The duration of fsyncs, deletions and the other blocking writes of the logs.";
        CORRUPT_RANGES: Gauge "millrace_broker_corrupt_ranges" [broker]
            "The number of corrupt offset ranges in the broker's logs that wait for an intact copy from another replica.";
        REPAIRED_RANGES: Counter "millrace_broker_repaired_ranges_total" [broker]
            "The number of corrupt offset ranges that were repaired from another replica.";
        SCRUBBED_BYTES: Counter "millrace_broker_scrubbed_bytes_total" [broker]
            "The size of the records that the scrubber has checked.";
        MEMORY_BUDGET: Gauge "millrace_broker_memory_budget_bytes" [broker, part]
            "The memory that each part of the broker may use.";
        MEMORY_USED: Gauge "millrace_broker_memory_used_bytes" [broker, part]
            "The memory that each part of the broker uses of its budget.";
        UNREADABLE_COORDINATOR_PARTITIONS: Gauge "millrace_broker_unreadable_coordinator_partitions" [broker, topic]
            "The number of partitions of `__consumer_offsets` or `__transaction_state` that the broker leads but does not load, because it cannot read one of their records.";
        OMITTED: Gauge "millrace_broker_metrics_omitted" [broker, kind]
            "The number of topics (`topic`), groups (`group`) and partitions of groups (`group_partition`) that have no series of their own, because the limit on series was reached.";
    }

    mod group {
        LAG_RECORDS: Gauge "millrace_group_lag_records" [group]
            "The group's lag, summed over its partitions.";
        LAG_SECONDS: Gauge "millrace_group_lag_seconds" [group]
            "The age of the group's oldest unread record.";
        LEAD_RECORDS: Gauge "millrace_group_lead_records" [group]
            "The smallest lead among the group's partitions.";
        VERDICT: Gauge "millrace_group_verdict" [group, verdict]
            "1 for the worst verdict among the group's partitions, and 0 for the other three verdicts.";
        UNMEASURED: Gauge "millrace_group_unmeasured_partitions" [group]
            "The number of partitions whose lag, or whose lag in seconds, is missing from the group's metrics, because no leader responded in time.";
        PARTITION_OFFSET: Gauge "millrace_group_partition_committed_offset" [group, topic, partition]
            "The group's committed offset.";
        PARTITION_LAG_RECORDS: Gauge "millrace_group_partition_lag_records" [group, topic, partition]
            "The high watermark minus the committed offset.";
        PARTITION_LAG_SECONDS: Gauge "millrace_group_partition_lag_seconds" [group, topic, partition]
            "The age of the first unread record, or 0 if there is none.";
        PARTITION_LEAD_RECORDS: Gauge "millrace_group_partition_lead_records" [group, topic, partition]
            "The committed offset minus the log start offset. A negative value means that records were deleted before the group read them.";
        PARTITION_VERDICT: Gauge "millrace_group_partition_verdict" [group, topic, partition, verdict]
            "Always 1. The `verdict` label holds the current verdict.";
    }

    mod mirror {
        LAG_RECORDS: Gauge "millrace_mirror_lag_records" [mirror]
            "The number of offsets that the source has and the mirrored topics lack. It is absent while the lag of any partition is unknown.";
        PROBLEMS: Gauge "millrace_mirror_problems" [mirror, kind]
            "The number of `lasting` problems, `passing` problems and remarks (`remark`) in the mirror's status.";
        TOPIC_LAG_RECORDS: Gauge "millrace_mirror_topic_lag_records" [mirror, topic]
            "The lag of each mirrored topic. A mirror reports only the 1000 topics with the largest lag.";
        FETCHED_BYTES: Counter "millrace_mirror_fetched_bytes_total" [broker, mirror]
            "The size of the records that the broker fetched from the source.";
        PAUSED: Gauge "millrace_mirror_paused" [broker, mirror]
            "1 while the mirror is paused, and 0 otherwise. It is absent once the mirror is promoted.";
    }

    mod coordinator {
        ACTIVE: Gauge "millrace_coordinator_active" []
            "1 for the active coordinator, and 0 for a standby. Only the active coordinator reports the other gauges.";
        STORE_REACHABLE: Gauge "millrace_coordinator_store_reachable" []
            "1 while the store of the cluster state responds.";
        WAITING: Gauge "millrace_coordinator_waiting" []
            "1 while the coordinator cannot make decisions: before the cluster is bootstrapped, during a recovery, or while the store is unreachable.";
        DECLARED_BROKERS: Gauge "millrace_coordinator_declared_brokers" []
            "The desired number of brokers.";
        BROKERS: Gauge "millrace_coordinator_brokers" [status]
            "The number of registered brokers that are `live`, `stopping` or `dead`.";
        TOPICS: Gauge "millrace_coordinator_topics" []
            "The number of topics, including internal ones.";
        PARTITIONS: Gauge "millrace_coordinator_partitions" []
            "The number of partitions, including those of internal topics.";
        OFFLINE: Gauge "millrace_coordinator_offline_partitions" []
            "The number of partitions without a leader.";
        UNDER_REPLICATED: Gauge "millrace_coordinator_under_replicated_partitions" []
            "The number of partitions with a replica outside the in-sync replica set (ISR). A new replica that a reassignment is still copying does not count.";
        UNDER_MIN_ISR: Gauge "millrace_coordinator_under_min_in_sync_partitions" []
            "The number of partitions that have a leader, and whose ISR is smaller than `min.insync.replicas`.";
        AWAITING_UNCLEAN_ELECTION: Gauge "millrace_coordinator_partitions_awaiting_consent" []
            "The number of partitions that can get a leader only through an unclean election, for which an administrator must accept data loss. It is capped at 1000.";
        MOVING: Gauge "millrace_coordinator_moving_replicas" []
            "The number of replicas that are being reassigned.";
        MOVES_REMAINING: Gauge "millrace_coordinator_moves_remaining_replicas" []
            "The number of replicas whose reassignment is in progress or planned.";
        MOVES_REMAINING_BYTES: Gauge "millrace_coordinator_moves_remaining_bytes" []
            "The number of bytes that reassignments still have to copy.";
        MOVES_BLOCKED: Gauge "millrace_coordinator_moves_blocked" []
            "1 while a reassignment is blocked.";
        FORMAT_LEVEL: Gauge "millrace_coordinator_format_level" []
            "The format level that the cluster writes.";
        UPGRADE_PENDING: Gauge "millrace_coordinator_upgrade_pending" []
            "1 while the coordinator supports a newer format level than the cluster writes, so that a rollback is possible.";
        LOSSES: Gauge "millrace_coordinator_unacknowledged_losses" [kind]
            "The number of `certain` and `possible` losses of committed records that no administrator has acknowledged.";
        CLOCK_SKEW: Gauge "millrace_coordinator_clock_skew_seconds" []
            "How far the coordinator's clock is ahead of the cluster's time.";
        BROKER_CLOCK_SKEW: Gauge "millrace_coordinator_broker_clock_skew_seconds" [broker]
            "How far each broker's clock is ahead of the cluster's time.";
        BROKER_DISK: Gauge "millrace_coordinator_broker_disk_condition" [broker, condition]
            "1 for the current condition of each running broker's disk, and 0 for the other conditions. The conditions are `healthy`, `full`, `failing` and `slow`.";
        ELECTIONS: Counter "millrace_coordinator_leader_elections_total" []
            "The number of times that an existing partition got a new leader, or got a leader again after having none.";
        ISR_SHRINKS: Counter "millrace_coordinator_in_sync_shrinks_total" []
            "The number of times that a replica left the ISR while it stayed assigned to its partition.";
        BROKER_DEATHS: Counter "millrace_coordinator_broker_deaths_total" []
            "The number of times that a live broker was declared dead.";
        STORE_WRITE_DURATION: Histogram "millrace_coordinator_store_write_duration_seconds" []
            "The duration of writes of the cluster state to the store.";
    }

    mod object_storage {
        REQUESTS: Counter "millrace_object_storage_requests_total" [client, operation]
            "The number of requests to the bucket. `client` is a broker's id or `coordinator`, and `operation` is `get`, `put`, `delete` or `list`.";
        ERRORS: Counter "millrace_object_storage_errors_total" [client, operation]
            "The number of requests to the bucket that failed. A missing object and a failed condition do not count.";
        BYTES: Counter "millrace_object_storage_bytes_total" [client, direction]
            "The bytes that were `uploaded` to the bucket or `downloaded` from it.";
        PENDING_BYTES: Gauge "millrace_object_storage_pending_bytes" [broker]
            "The bytes in the partitions that the broker leads that no remote segment has yet. No replica can drop them.";
        SIZE: Gauge "millrace_object_storage_size_bytes" [kind]
            "The size of the remote segments (`history`), and of the backup objects (`backup`).";
        PROBLEMS: Gauge "millrace_object_storage_problems" [reason]
            "The number of current problems with object storage. A reason without a problem has no series.";
        BACKUP_AGE: Gauge "millrace_backup_age_seconds" []
            "The age of the last complete backup. Until there is one, it is the time since the coordinator began to try.";
        BACKUP_INTERVAL: Gauge "millrace_backup_interval_seconds" []
            "The declared time between backups.";
        TOPICS_NOT_BACKED_UP: Gauge "millrace_backup_missing_topics" []
            "The number of topics that the last complete backup lacks, including those with `remote.storage.enable=false`.";
        RESTORING: Gauge "millrace_restoring_partitions" []
            "The number of partitions whose leaders are loading their records from the bucket.";
    }

    mod operator {
        ACTIVE: Gauge "millrace_operator_active" []
            "1 for the operator that holds the Lease, and 0 for a standby.";
        RECONCILE_DURATION: Histogram "millrace_operator_reconcile_duration_seconds" [kind]
            "The duration of each reconciliation of a resource.";
        RECONCILE_ERRORS: Counter "millrace_operator_reconcile_errors_total" [kind]
            "The number of reconciliations that failed. Conflicts with a concurrent change to the resource do not count.";
        RESOURCES: Gauge "millrace_operator_resources" [kind, status]
            "The number of resources that are `ready`, `reconciling` or `stalled`. A standby reports 0.";
    }

    mod process {
        BUILD: Gauge "millrace_build_info" [version]
            "Always 1. The `version` label holds the version of the process.";
        START_TIME: Gauge "process_start_time_seconds" []
            "The time at which the process started, since the Unix epoch.";
        CPU: Counter "process_cpu_seconds_total" []
            "The user and system CPU time of the process. It is reported only on Linux.";
        MEMORY: Gauge "process_resident_memory_bytes" []
            "The resident memory of the process. It is reported only on Linux.";
        OPEN_FILES: Gauge "process_open_fds" []
            "The number of open files and sockets. It is reported only on Linux.";
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_manual_lists_exactly_the_metrics_of_the_catalog() {
        let manual = include_str!("../../../docs/tasks/monitoring.md");
        let (_, manual) = manual.split_once("## The metrics").unwrap();
        let is_row = |line: &&str| line.starts_with("| `");
        let rows = ALL.iter().map(|(name, kind, labels, help)| {
            format!("| `{name}` | {kind} | {} | {help} |", labels.join(", "))
        });
        assert_eq!(Vec::from_iter(manual.lines().filter(is_row)), Vec::from_iter(rows));
    }

    #[test]
    fn exactly_the_counters_end_in_total() {
        for (name, kind, ..) in ALL {
            assert_eq!(name.ends_with("_total"), *kind == "Counter", "{name}");
        }
    }
}
