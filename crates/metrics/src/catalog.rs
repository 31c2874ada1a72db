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
            "1 once the broker has registered and caught up.";
        COORDINATOR_REACHABLE: Gauge "millrace_broker_coordinator_reachable" [broker]
            "1 while a coordinator's health checks arrive.";
        REQUEST_DURATION: Histogram "millrace_broker_request_duration_seconds" [broker, api]
            "From reading a request until its answer is ready, waits for replicas and long polls included.";
        REQUEST_ERRORS: Counter "millrace_broker_request_errors_total" [broker, api, error]
            "Partitions that Produce, Fetch and OffsetCommit answered with an error, by Kafka's name for it.";
        CONNECTIONS: Gauge "millrace_broker_connections" [broker, listener]
            "Open client connections.";
        MAX_CONNECTIONS: Gauge "millrace_broker_max_connections" [broker]
            "How many connections all listeners together accept.";
        CERTIFICATE_EXPIRY: Gauge "millrace_broker_certificate_expiry_timestamp_seconds" [broker, listener]
            "When the certificate that the listener presents expires.";
        AUTHENTICATION_FAILURES: Counter "millrace_broker_authentication_failures_total" [broker, listener]
            "Failed TLS handshakes and logins, and sessions that expired or were revoked.";
        AUTHORIZATION_DENIALS: Counter "millrace_broker_authorization_denials_total" [broker, listener]
            "Operations that the ACLs denied.";
        QUOTA_THROTTLE: Counter "millrace_broker_quota_throttle_seconds_total" [broker, api]
            "Time that quotas told clients to wait.";
        PRODUCED_RECORDS: Counter "millrace_broker_produced_records_total" [broker, topic]
            "Records appended for producers.";
        PRODUCED_BYTES: Counter "millrace_broker_produced_bytes_total" [broker, topic]
            "The stored size of the records appended for producers.";
        FETCHED_BYTES: Counter "millrace_broker_fetched_bytes_total" [broker, topic]
            "The size of the records read for consumers.";
        LOG_SIZE: Gauge "millrace_broker_log_size_bytes" [broker, topic]
            "The size of the broker's replicas.";
        REPLICAS: Gauge "millrace_broker_replicas" [broker]
            "Replicas on the broker.";
        LEADERS: Gauge "millrace_broker_leaders" [broker]
            "Replicas that lead.";
        FAILED_REPLICAS: Gauge "millrace_broker_failed_replicas" [broker]
            "Replicas that a storage fault has stopped.";
        REPLICATION_BYTES: Counter "millrace_broker_replication_bytes_total" [broker, direction]
            "Records `sent` to followers, and `received` from leaders.";
        THROTTLED_BYTES: Counter "millrace_broker_replication_throttled_bytes_total" [broker, direction]
            "Replicated bytes that were subject to the throttle.";
        THROTTLE: Gauge "millrace_broker_replication_throttle_bytes_per_second" [broker, direction]
            "The rate allowed for throttled replicas.";
        VOLUME_SIZE: Gauge "millrace_broker_volume_size_bytes" [broker]
            "The size of the data folder's file system.";
        VOLUME_AVAILABLE: Gauge "millrace_broker_volume_available_bytes" [broker]
            "What records may still take: the free space, less the reserve.";
        DISK_WRITE_DURATION: Histogram "millrace_broker_disk_write_duration_seconds" [broker]
            "Syncs, deletions and the logs' other blocking writes.";
        CORRUPT_RANGES: Gauge "millrace_broker_corrupt_ranges" [broker]
            "Corrupt ranges of offsets in the broker's logs that wait for a sound copy from another replica.";
        REPAIRED_RANGES: Counter "millrace_broker_repaired_ranges_total" [broker]
            "Corrupt ranges that were repaired from another replica.";
        SCRUBBED_BYTES: Counter "millrace_broker_scrubbed_bytes_total" [broker]
            "The size of the records that the scrubber has checked.";
        MEMORY_BUDGET: Gauge "millrace_broker_memory_budget_bytes" [broker, part]
            "The memory that each part of the broker may hold.";
        MEMORY_USED: Gauge "millrace_broker_memory_used_bytes" [broker, part]
            "The memory that each part holds of its budget.";
        UNREADABLE_COORDINATOR_PARTITIONS: Gauge "millrace_broker_unreadable_coordinator_partitions" [broker, topic]
            "Partitions of `__consumer_offsets` or `__transaction_state` that the broker leads and refuses to load, because it cannot read one of their records.";
        OMITTED: Gauge "millrace_broker_metrics_omitted" [broker, kind]
            "How many of each `topic`, `group` and `group_partition` have no series of their own, because of a cap.";
    }

    mod group {
        LAG_RECORDS: Gauge "millrace_group_lag_records" [group]
            "The sum of the group's partitions' lag.";
        LAG_SECONDS: Gauge "millrace_group_lag_seconds" [group]
            "The age of the group's oldest unread record.";
        LEAD_RECORDS: Gauge "millrace_group_lead_records" [group]
            "The least of the group's partitions' leads.";
        VERDICT: Gauge "millrace_group_verdict" [group, verdict]
            "1 for the worst of the group's partitions' verdicts, and 0 for the other three.";
        UNMEASURED: Gauge "millrace_group_unmeasured_partitions" [group]
            "Partitions that the group's figures lack, wholly or in their age: no leader told in time.";
        PARTITION_OFFSET: Gauge "millrace_group_partition_committed_offset" [group, topic, partition]
            "The committed offset.";
        PARTITION_LAG_RECORDS: Gauge "millrace_group_partition_lag_records" [group, topic, partition]
            "The high watermark, less the committed offset.";
        PARTITION_LAG_SECONDS: Gauge "millrace_group_partition_lag_seconds" [group, topic, partition]
            "The age of the first unread record; 0 if there is none.";
        PARTITION_LEAD_RECORDS: Gauge "millrace_group_partition_lead_records" [group, topic, partition]
            "The committed offset, less the log's start. Below 0, records were deleted unread.";
        PARTITION_VERDICT: Gauge "millrace_group_partition_verdict" [group, topic, partition, verdict]
            "1, labelled with the present verdict.";
    }

    mod mirror {
        LAG_RECORDS: Gauge "millrace_mirror_lag_records" [mirror]
            "The offsets that the source has and the copies lack; absent while any is unknown.";
        PROBLEMS: Gauge "millrace_mirror_problems" [mirror, kind]
            "The `lasting` and `passing` problems in the mirror's status, and each `remark`.";
        TOPIC_LAG_RECORDS: Gauge "millrace_mirror_topic_lag_records" [mirror, topic]
            "The lag of each topic; of a mirror's 1000 that lag most.";
        FETCHED_BYTES: Counter "millrace_mirror_fetched_bytes_total" [broker, mirror]
            "The size of the records fetched from the source.";
        PAUSED: Gauge "millrace_mirror_paused" [broker, mirror]
            "1 while the mirror is paused, and otherwise 0; absent once it is promoted.";
    }

    mod coordinator {
        ACTIVE: Gauge "millrace_coordinator_active" []
            "1 for the active coordinator, which alone has the other gauges, and 0 for a standby.";
        STORE_REACHABLE: Gauge "millrace_coordinator_store_reachable" []
            "1 while the cluster state's store answers.";
        WAITING: Gauge "millrace_coordinator_waiting" []
            "1 while nothing can be decided: before the founding, in a recovery, or without the store.";
        DECLARED_BROKERS: Gauge "millrace_coordinator_declared_brokers" []
            "How many brokers there should be.";
        BROKERS: Gauge "millrace_coordinator_brokers" [status]
            "Registered brokers that are `live`, `stopping` or `dead`.";
        TOPICS: Gauge "millrace_coordinator_topics" []
            "Topics, the internal ones too.";
        PARTITIONS: Gauge "millrace_coordinator_partitions" []
            "Partitions, the internal ones too.";
        OFFLINE: Gauge "millrace_coordinator_offline_partitions" []
            "Partitions without a leader.";
        UNDER_REPLICATED: Gauge "millrace_coordinator_under_replicated_partitions" []
            "Partitions with a replica out of sync, other than one that a move is filling.";
        UNDER_MIN_ISR: Gauge "millrace_coordinator_under_min_in_sync_partitions" []
            "Partitions with a leader, and fewer replicas in sync than `min.insync.replicas`.";
        AWAITING_UNCLEAN_ELECTION: Gauge "millrace_coordinator_partitions_awaiting_consent" []
            "Partitions that get a leader only if the owner accepts a loss; at most 1000.";
        MOVING: Gauge "millrace_coordinator_moving_replicas" []
            "Replicas whose move has begun.";
        MOVES_REMAINING: Gauge "millrace_coordinator_moves_remaining_replicas" []
            "Replicas whose move has begun or is planned.";
        MOVES_REMAINING_BYTES: Gauge "millrace_coordinator_moves_remaining_bytes" []
            "What the moves have still to copy.";
        MOVES_BLOCKED: Gauge "millrace_coordinator_moves_blocked" []
            "1 while something holds a move up.";
        FORMAT_LEVEL: Gauge "millrace_coordinator_format_level" []
            "The format level that the cluster writes.";
        UPGRADE_PENDING: Gauge "millrace_coordinator_upgrade_pending" []
            "1 while the coordinator supports a newer format level, so that a rollback is possible.";
        LOSSES: Gauge "millrace_coordinator_unacknowledged_losses" [kind]
            "The `certain` and `possible` losses of committed records that no administrator has acknowledged.";
        CLOCK_SKEW: Gauge "millrace_coordinator_clock_skew_seconds" []
            "How far the coordinator's clock is ahead of the cluster's time.";
        BROKER_CLOCK_SKEW: Gauge "millrace_coordinator_broker_clock_skew_seconds" [broker]
            "How far each broker's clock is ahead of the cluster's time.";
        BROKER_DISK: Gauge "millrace_coordinator_broker_disk_condition" [broker, condition]
            "1 for the condition of each running broker's disk, and 0 for the others: `healthy`, `full`, `failing` and `slow`.";
        ELECTIONS: Counter "millrace_coordinator_leader_elections_total" []
            "Times that an existing partition got a new leader, or one again.";
        ISR_SHRINKS: Counter "millrace_coordinator_in_sync_shrinks_total" []
            "Times that a replica fell out of sync and stayed assigned.";
        BROKER_DEATHS: Counter "millrace_coordinator_broker_deaths_total" []
            "Times that a live broker was declared dead.";
        STORE_WRITE_DURATION: Histogram "millrace_coordinator_store_write_duration_seconds" []
            "Writes of the cluster state.";
    }

    mod operator {
        ACTIVE: Gauge "millrace_operator_active" []
            "1 for the operator that holds the Lease, and 0 for one that stands by.";
        RECONCILE_DURATION: Histogram "millrace_operator_reconcile_duration_seconds" [kind]
            "Passes over a resource.";
        RECONCILE_ERRORS: Counter "millrace_operator_reconcile_errors_total" [kind]
            "Passes that failed, other than because the resource changed meanwhile.";
        RESOURCES: Gauge "millrace_operator_resources" [kind, status]
            "Resources that are `ready`, `reconciling` or `stalled`; 0 while it stands by.";
    }

    mod process {
        BUILD: Gauge "millrace_build_info" [version]
            "Always 1.";
        START_TIME: Gauge "process_start_time_seconds" []
            "When the process started, since the Unix epoch.";
        CPU: Counter "process_cpu_seconds_total" []
            "User and system time. Linux only.";
        MEMORY: Gauge "process_resident_memory_bytes" []
            "Resident memory. Linux only.";
        OPEN_FILES: Gauge "process_open_fds" []
            "Open files and sockets. Linux only.";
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
