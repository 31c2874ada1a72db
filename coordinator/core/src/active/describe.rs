//! Describes the cluster's health. The description shows only decisions that are stored.

use std::collections::{BTreeMap, BTreeSet};

use millrace_ids::{BrokerId, Moment, Timestamp, VolumeId};
use millrace_metadata::{
    BrokerRegistration, BrokerStatus, ClusterState, ClusterTime, DiskCondition, Loss, Partition,
    Topic,
};

use super::{ActiveCoordinator, STORE_UNREACHABLE};
use crate::admin::topics::{count_under_min_isr, topic_outcome};
use crate::description::{BrokerDescription, ClusterDescription, DataLoss};
use crate::log_election::LogElections;
use crate::losses;
use crate::lost_volumes::lost_volume_message;
use crate::object_storage::ObjectStorageDescription;
use crate::queries::{is_live, min_isr, partition_label, partitions};
use crate::recovery::RecoveryStatus;

const MAX_OFFLINE_WARNINGS: usize = 8;
const MAX_CLOCK_WARNINGS: usize = 8;
const MAX_LOSS_WARNINGS: usize = 32;
/// A smaller skew can be explained by the late response of a busy machine.
const MAX_TOLERATED_SKEW_MS: u64 = 30_000;
/// A StreamCluster's spec can accept this many losses.
const MAX_AWAITED_LOSSES: usize = 1000;

impl ActiveCoordinator {
    /// Returns what must happen before anything can be decided.
    pub(super) fn waiting_for(&self) -> Option<String> {
        if let Some(recovery) = &self.recovery {
            return Some(match recovery.status(self.store.stored(), self.claim.spec.as_ref()) {
                RecoveryStatus::WaitingFor(obstacle) => obstacle,
                RecoveryStatus::StoreIsCurrent | RecoveryStatus::Adopt(_) => {
                    "recovery is ending".to_owned()
                }
            });
        }
        self.draft.id().is_none().then(|| self.bootstrap_obstacle())
    }

    pub(super) fn describe(&self, now: Moment) -> ClusterDescription {
        let state = self.store.stored();
        let waiting_for = match self.waiting_for() {
            _ if !self.store.is_reachable() => Some(STORE_UNREACHABLE.to_owned()),
            None if state.id().is_none() => Some("the cluster is being bootstrapped".to_owned()),
            waiting_for => waiting_for,
        };
        let mut description = ClusterDescription {
            cluster: state.id(),
            position: state.position(),
            broker_count: state.spec().broker_count,
            brokers: self.describe_brokers(waiting_for.as_ref()),
            losses: self.losses.unacknowledged(state).cloned().collect(),
            clock_skew_ms: self.time.map_or(0, |(_, skew_ms)| skew_ms),
            time: self.time.map(|(agreed, _)| agreed),
            versions: self.describe_versions(now),
            omitted_settings: self.omitted_settings(),
            exposure: state.spec().exposure.clone(),
            awaited_volumes: self.awaited_volumes(),
            awaited_losses: self.awaited_losses(),
            pending_losses: self.log_elections.pending_losses(state),
            moves: self.moves.progress(state),
            mirrors: self.mirror_reports.describe(state),
            object_storage: self.describe_object_storage(now),
            waiting_for,
            ..ClusterDescription::default()
        };
        description.warnings = self.describe_warnings(&description);
        for topic in state.topics() {
            let counts = topic_outcome(topic, Vec::new());
            description.partitions += counts.partitions;
            description.offline_partitions += counts.offline_partitions;
            description.under_replicated_partitions += counts.under_replicated_partitions;
            description.under_min_isr_partitions += count_under_min_isr(state, topic);
            description.unwritable_partitions += self.count_unwritable(topic);
            if let Some(owner) = &topic.owner {
                description.owned_topics.push((topic.id, topic.name.to_string(), owner.clone()));
            }
        }
        for (name, user) in state.access().users() {
            if let Some(owner) = &user.owner {
                description.owned_users.push((name.to_owned(), owner.clone()));
            }
        }
        description
    }

    /// Counts the partitions whose leader's disk is full or failing. Such a leader remains only if
    /// no other replica can take over.
    pub(super) fn count_unwritable(&self, topic: &Topic) -> usize {
        let leaders =
            topic.partitions.iter().filter_map(|partition| self.draft.broker(partition.leader?));
        let unwritable = leaders.filter(|leader| {
            let condition = self.broker_reports.disk_condition(leader);
            matches!(condition, DiskCondition::Full | DiskCondition::Failing)
        });
        unwritable.count()
    }

    fn describe_object_storage(&self, now: Moment) -> Option<ObjectStorageDescription> {
        let state = self.store.stored();
        let declared = self.claim.spec.as_ref().unwrap_or(state.spec()).object_storage.as_ref();
        let time = self.time.map_or(ClusterTime::exactly(Timestamp(0)), |(agreed, _)| agreed.time);
        self.bucket.describe((now, time), &self.broker_reports, state, declared)
    }

    fn describe_brokers(&self, waiting_for: Option<&String>) -> Vec<BrokerDescription> {
        let state = self.store.stored();
        let mut replica_counts = BTreeMap::<BrokerId, usize>::new();
        let mut lagging_counts = BTreeMap::<BrokerId, usize>::new();
        let mut restart_blockers = BTreeMap::new();
        for (topic, id, partition) in partitions(state) {
            for broker in partition.brokers() {
                *replica_counts.entry(broker).or_default() += 1;
            }
            if partition.leader.is_none() {
                continue;
            }
            for broker in partition.out_of_sync_replicas() {
                *lagging_counts.entry(broker).or_default() += 1;
            }
            // If every replica is in the ISR, waiting would not make a restart any safer.
            let Some(lagging) = partition.out_of_sync_replicas().next() else { continue };
            if partition.isr.len() > min_isr(state, topic, partition) {
                continue;
            }
            for &broker in &partition.isr {
                restart_blockers.entry(broker).or_insert_with(|| {
                    let label = partition_label(topic, id);
                    format!("{label} needs it until broker {lagging} is in sync")
                });
            }
        }
        let describe = |broker: &BrokerRegistration| {
            let report =
                self.broker_reports.get(broker).filter(|_| broker.status != BrokerStatus::Dead);
            BrokerDescription {
                broker: broker.clone(),
                replicas: replica_counts.get(&broker.id).copied().unwrap_or(0),
                lagging_replicas: lagging_counts.get(&broker.id).copied().unwrap_or(0),
                restart_blocker: waiting_for.or(restart_blockers.get(&broker.id)).cloned(),
                disk: report.map_or(DiskCondition::Healthy, |report| report.disk.condition()),
                report: report.cloned(),
            }
        };
        state.brokers().map(describe).collect()
    }

    fn describe_warnings(&self, description: &ClusterDescription) -> Vec<String> {
        let state = self.store.stored();
        let stored =
            self.warnings.iter().filter(|(sequence, _)| *sequence <= state.position().sequence);
        let mut warnings: Vec<_> = stored.map(|(_, warning)| warning.clone()).collect();
        warnings.extend(loss_warnings(&description.losses));
        warnings.extend(offline_warnings(state, &self.log_elections));
        warnings.extend(lost_volume_warnings(state));
        warnings.extend(description.omitted_settings.iter().map(ToString::to_string));
        warnings.extend(security_warning(state));
        warnings.extend(no_spare_replica_warning(state));
        warnings.extend(clock_warnings(&description.brokers, description.clock_skew_ms));
        warnings
    }

    fn awaited_volumes(&self) -> Vec<(BrokerId, VolumeId)> {
        let state = self.store.stored();
        if let Some(recovery) = &self.recovery {
            return recovery.awaited_volumes(state);
        }
        let offline = partitions(state).filter(|(_, _, partition)| partition.leader.is_none());
        let awaited: BTreeSet<_> =
            offline.flat_map(|(_, _, partition)| awaited_brokers(state, partition)).collect();
        awaited.into_iter().filter_map(|id| Some((id, state.broker(id)?.volume))).collect()
    }

    fn awaited_losses(&self) -> Vec<DataLoss> {
        if self.recovery.is_some() {
            return Vec::new();
        }
        let state = self.store.stored();
        let blocked = partitions(state)
            .filter(|&(_, id, partition)| self.log_elections.needs_override(state, id, partition));
        let losses = blocked.take(MAX_AWAITED_LOSSES).map(|(topic, id, partition)| DataLoss {
            topic: topic.name.to_string(),
            topic_id: Some(topic.id),
            partition: id.index,
            leader_epoch: partition.leader_epoch,
        });
        losses.collect()
    }
}

fn loss_warnings(losses: &[Loss]) -> impl Iterator<Item = String> {
    let latest = &losses[losses.len().saturating_sub(MAX_LOSS_WARNINGS)..];
    latest.iter().map(losses::summary)
}

fn clock_warnings(brokers: &[BrokerDescription], own_skew_ms: i64) -> Vec<String> {
    let reports = || {
        brokers
            .iter()
            .filter_map(|described| Some((described.broker.id, described.report.as_ref()?)))
    };
    let skews = reports()
        .filter_map(|(id, report)| Some((format!("broker {id}"), report.clock_skew_ms?)))
        .chain([("the coordinator".to_owned(), own_skew_ms)]);
    let skewed = skews.filter(|(_, skew_ms)| skew_ms.unsigned_abs() > MAX_TOLERATED_SKEW_MS);
    let mut warnings = Vec::new();
    for (process, skew_ms) in skewed.take(MAX_CLOCK_WARNINGS) {
        // The warning omits the amount, which would rewrite the status with every health check.
        let direction = if skew_ms > 0 { "ahead of" } else { "behind" };
        warnings.push(format!(
            "the clock of {process} is more than {} s {direction} the cluster's: check the time \
             service of its machine",
            MAX_TOLERATED_SKEW_MS / 1000
        ));
    }
    if reports().any(|(_, report)| report.doubts_agreed_time) {
        warnings.push(
            "the clock of the cluster's only machine is not trusted yet, as after a jump, a \
             reboot or an upgrade from release 0.1: data expires by it once it has held for \
             clock.jump.hold.ms"
                .to_owned(),
        );
    }
    warnings
}

fn offline_warnings(
    state: &ClusterState,
    elections: &LogElections,
) -> impl Iterator<Item = String> {
    let offline = partitions(state).filter(|(_, _, partition)| partition.leader.is_none());
    offline.take(MAX_OFFLINE_WARNINGS).map(|(topic, id, partition)| {
        let reason = if elections.awaits_catalog(id) {
            "it waits for the bucket, which may have records that its replicas lack".to_owned()
        } else {
            offline_reason(state, partition)
        };
        format!("{} has no leader: {reason}", partition_label(topic, id))
    })
}

/// Returns the absent brokers that an offline partition waits for. Any one member of the ELR is
/// enough. With an empty ELR, the whole last known ELR must return.
fn awaited_brokers(state: &ClusterState, partition: &Partition) -> Vec<BrokerId> {
    let candidates =
        if partition.elr.is_empty() { &partition.last_known_elr } else { &partition.elr };
    candidates.iter().copied().filter(|&broker| !is_live(state, broker)).collect()
}

fn offline_reason(state: &ClusterState, partition: &Partition) -> String {
    let absent: Vec<_> = awaited_brokers(state, partition).iter().map(|broker| broker.0).collect();
    if !absent.is_empty() && partition.elr.is_empty() {
        format!("it waits for brokers {absent:?}, to compare logs")
    } else if !absent.is_empty() {
        format!("it waits for one of brokers {absent:?}")
    } else if partition.last_known_elr.is_empty() {
        "every volume known to hold all of its committed records was replaced or lost. If the \
         replaced volume of its last leader still exists, start that broker on it again"
            .to_owned()
    } else if partition.has_forked_history {
        "it waits for a log that holds all the others, which may have diverged".to_owned()
    } else {
        let reason = "it waits for a readable log that holds all committed records";
        let absent = partition.brokers().filter(|&broker| !is_live(state, broker));
        match Vec::from_iter(absent.map(|broker| broker.0)) {
            absent if absent.is_empty() => reason.to_owned(),
            absent => format!("{reason}. Start brokers {absent:?}, which may have some of them"),
        }
    }
}

fn lost_volume_warnings(state: &ClusterState) -> impl Iterator<Item = String> {
    let brokers = state.brokers().filter(|broker| state.is_volume_lost(broker.volume));
    brokers.map(|broker| lost_volume_message(broker.id, broker.volume))
}

fn security_warning(state: &ClusterState) -> Option<String> {
    let warning = "no listener authenticates any more, but ACLs still apply, so clients are \
        denied: bring such a listener back, or confirm that the cluster is open to everyone \
        with the coordinator's flag --allow-unsecured";
    (state.is_secured() && !state.has_authenticating_listener()).then(|| warning.to_owned())
}

/// Warns of topics whose replication factor is no higher than their `min.insync.replicas`.
fn no_spare_replica_warning(state: &ClusterState) -> Option<String> {
    if state.spec().broker_count <= 1 {
        return None;
    }
    let has_no_spare = |topic: &Topic| {
        let partitions = topic.partitions.iter();
        let smallest = partitions.min_by_key(|partition| partition.replication_factor());
        smallest.is_some_and(|partition| {
            partition.replication_factor() <= min_isr(state, topic, partition)
        })
    };
    let names: Vec<&str> =
        state.topics().filter(|topic| has_no_spare(topic)).map(|topic| &*topic.name).collect();
    let first = names.iter().min()?;
    let others = match names.len() - 1 {
        0 => String::new(),
        count => format!(" (and {count} more)"),
    };
    Some(format!(
        "the topic {first:?}{others} has no replica to spare: restarting a broker interrupts it"
    ))
}
