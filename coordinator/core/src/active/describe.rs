//! The cluster's health, for the operator. It shows only what is stored.

use std::collections::{BTreeMap, BTreeSet};

use millrace_ids::{BrokerId, Moment, VolumeId};
use millrace_metadata::{BrokerStatus, ClusterState, DiskCondition, Partition, Topic};

use super::topics::{count_under_min_in_sync, outcome};
use super::{ActiveCoordinator, STORE_AWAY};
use crate::draft::{is_live, label, min_in_sync, partitions};
use crate::recovery::Finding;
use crate::{BrokerDescription, ClusterDescription, DataLoss, losses, lost};

const MAX_OFFLINE_WARNINGS: usize = 8;
const MAX_LOSS_WARNINGS: usize = 32;
/// Less than this is within what a busy machine's late response can show.
const MAX_QUIET_SKEW_MS: u64 = 30_000;
/// As many as a StreamCluster's spec takes.
const MAX_AWAITED_LOSSES: usize = 1000;

impl ActiveCoordinator {
    /// What must happen before anything can be decided.
    pub(super) fn waiting_for(&self) -> Option<String> {
        if let Some(recovery) = &self.recovery {
            return Some(match recovery.finding(self.ledger.stored(), self.claim.spec.as_ref()) {
                Finding::WaitingFor(what) => what,
                Finding::StoreIsSound | Finding::Adopt(_) => "recovery is ending".to_owned(),
            });
        }
        if let Some((broker, _)) = self.stranded.filter(|_| self.draft.id().is_none()) {
            return Some(format!(
                "broker {broker} has logs, but neither its volume nor the store has the cluster \
                 state: restore the store, or start a broker with another broker's volume of that \
                 cluster. Emptying the volume would discard its records"
            ));
        }
        let (size, asked) = (self.draft.spec().broker_count, self.applicants.len());
        self.draft.id().is_none().then(|| match size {
            0 => "the cluster is founded once its spec is known".to_owned(),
            _ => format!("the cluster is founded once {size} brokers have started; {asked} have"),
        })
    }

    pub(super) fn describe(&self, now: Moment) -> ClusterDescription {
        let state = self.ledger.stored();
        let waiting_for = match self.waiting_for() {
            _ if !self.ledger.is_reachable => Some(STORE_AWAY.to_owned()),
            None if state.id().is_none() => Some("the cluster is being founded".to_owned()),
            waiting_for => waiting_for,
        };
        let is_stored = |(from, _): &&_| *from <= state.position().sequence;
        let warnings = self.warnings.iter().filter(is_stored).map(|(_, text)| text.clone());
        let losses: Vec<_> = self.losses.unacknowledged(state).cloned().collect();
        let latest_losses = &losses[losses.len().saturating_sub(MAX_LOSS_WARNINGS)..];
        let warnings = warnings.chain(latest_losses.iter().map(losses::summary));
        let mut brokers = describe_brokers(state, waiting_for.as_ref());
        for described in brokers.iter_mut().filter(|it| it.broker.status != BrokerStatus::Dead) {
            described.report = self.broker_reports.of(&described.broker).cloned();
            described.disk = self.disks.condition(&self.broker_reports, &described.broker);
        }
        let clock_skew_ms = self.time.map_or(0, |(_, skew_ms)| skew_ms);
        let omitted_settings = self.omitted_settings();
        let mut description = ClusterDescription {
            cluster: state.id(),
            position: state.position(),
            broker_count: state.spec().broker_count,
            warnings: (warnings.chain(offline_warnings(state)).chain(lost_warnings(state)))
                .chain(omitted_settings.iter().map(ToString::to_string))
                .chain(self.security_warning())
                .chain(spare_warning(state))
                .chain(clock_warnings(&brokers, clock_skew_ms))
                .collect(),
            brokers,
            losses,
            clock_skew_ms,
            time: self.time.map(|(agreed, _)| agreed),
            versions: self.describe_versions(now),
            omitted_settings,
            exposure: state.spec().exposure.clone(),
            awaited_volumes: self.awaited_volumes(),
            awaited_losses: self.awaited_losses(),
            pending_losses: self.log_elections.pending_losses(state),
            moves: self.moves.progress(state),
            mirrors: self.mirrors.describe(state),
            waiting_for,
            ..ClusterDescription::default()
        };
        for topic in state.topics() {
            let counts = outcome(topic, Vec::new());
            description.partitions += counts.partitions;
            description.offline_partitions += counts.offline_partitions;
            description.under_replicated_partitions += counts.under_replicated_partitions;
            description.under_min_isr_partitions += count_under_min_in_sync(state, topic);
            description.unwritable_partitions += self.count_unwritable(topic);
            if let Some(owner) = &topic.owner {
                description.owned_topics.push((topic.id, topic.name.to_string(), owner.clone()));
            }
        }
        description.owned_users = (state.access().users())
            .filter_map(|(name, user)| Some((name.to_owned(), user.owner.clone()?)))
            .collect();
        description
    }

    /// Counts the partitions whose leader's disk is full or failing. No other replica could take over.
    pub(super) fn count_unwritable(&self, topic: &Topic) -> usize {
        let leaders = topic.partitions.iter().filter_map(|it| self.draft.broker(it.leader?));
        let conditions = leaders.map(|leader| self.disks.condition(&self.broker_reports, leader));
        conditions.filter(|it| matches!(it, DiskCondition::Full | DiskCondition::Failing)).count()
    }

    fn awaited_volumes(&self) -> Vec<(BrokerId, VolumeId)> {
        let state = self.ledger.stored();
        if let Some(recovery) = &self.recovery {
            return recovery.volumes_awaited(state);
        }
        let offline = partitions(state).map(|(_, _, p)| p).filter(|p| p.leader.is_none());
        let awaited: BTreeSet<_> = offline.flat_map(|p| awaited_brokers(state, p)).collect();
        awaited.into_iter().filter_map(|id| Some((id, state.broker(id)?.volume))).collect()
    }

    fn awaited_losses(&self) -> Vec<DataLoss> {
        let state = self.ledger.stored();
        let stuck = partitions(state).filter(|&(_, id, partition)| {
            self.recovery.is_none() && self.log_elections.needs_consent(state, id, partition)
        });
        let losses = stuck.take(MAX_AWAITED_LOSSES).map(|(topic, id, partition)| DataLoss {
            topic: topic.name.to_string(),
            topic_id: Some(topic.id),
            partition: id.index,
            leader_epoch: partition.leader_epoch,
        });
        losses.collect()
    }
}

fn describe_brokers(state: &ClusterState, waiting_for: Option<&String>) -> Vec<BrokerDescription> {
    let mut lagging = BTreeMap::<BrokerId, usize>::new();
    let (mut held, mut blockers) = (BTreeMap::<BrokerId, usize>::new(), BTreeMap::new());
    for broker in partitions(state).flat_map(|(_, _, partition)| partition.brokers()) {
        *held.entry(broker).or_default() += 1;
    }
    for (topic, id, partition) in partitions(state).filter(|(_, _, p)| p.leader.is_some()) {
        partition.out_of_sync_replicas().for_each(|b| *lagging.entry(b).or_default() += 1);
        // With every replica in sync there is nothing to wait for, whatever the restart costs.
        if let Some(behind) = partition.out_of_sync_replicas().next()
            && partition.isr.len() <= min_in_sync(state, topic, partition)
        {
            for &broker in &partition.isr {
                blockers.entry(broker).or_insert_with(|| {
                    format!("{} needs it until broker {behind} is in sync", label(topic, id))
                });
            }
        }
    }
    let describe = |broker: &millrace_metadata::BrokerRegistration| BrokerDescription {
        broker: broker.clone(),
        replicas: held.get(&broker.id).copied().unwrap_or(0),
        lagging_replicas: lagging.get(&broker.id).copied().unwrap_or(0),
        restart_blocker: waiting_for.or(blockers.get(&broker.id)).cloned(),
        report: None,
        disk: DiskCondition::Healthy,
    };
    state.brokers().map(describe).collect()
}

fn clock_warnings(brokers: &[BrokerDescription], own_skew_ms: i64) -> Vec<String> {
    let reports = || brokers.iter().filter_map(|it| Some((it.broker.id, it.report.as_ref()?)));
    let skews = reports()
        .filter_map(|(id, report)| Some((format!("broker {id}"), report.clock_skew_ms?)))
        .chain([("the coordinator".to_owned(), own_skew_ms)]);
    let skewed = skews.filter(|(_, skew_ms)| skew_ms.unsigned_abs() > MAX_QUIET_SKEW_MS);
    let mut warnings = Vec::new();
    for (process, skew_ms) in skewed.take(MAX_OFFLINE_WARNINGS) {
        // Without the amount, which changes with each check and would rewrite the status as often.
        let direction = if skew_ms > 0 { "ahead of" } else { "behind" };
        warnings.push(format!(
            "the clock of {process} is more than {} s {direction} the cluster's: check the time \
             service of its machine",
            MAX_QUIET_SKEW_MS / 1000
        ));
    }
    if reports().any(|(_, report)| report.doubts_agreed_time) {
        warnings.push(
            "the clock of the cluster's only machine is not trusted yet, as after a jump, a \
             reboot or an upgrade from release 0.1: data expires by it once it has held for clock.jump.hold.ms"
                .to_owned(),
        );
    }
    warnings
}

fn offline_warnings(state: &ClusterState) -> impl Iterator<Item = String> {
    let offline = partitions(state).filter(|(_, _, partition)| partition.leader.is_none());
    offline.take(MAX_OFFLINE_WARNINGS).map(|(topic, id, partition)| {
        format!("{} has no leader: {}", label(topic, id), why_offline(state, partition))
    })
}

/// Of a partition without a leader. Any eligible one would do; the last known must all return.
fn awaited_brokers(state: &ClusterState, partition: &Partition) -> Vec<BrokerId> {
    let Partition { elr: eligible, last_known_elr: last_known, .. } = partition;
    let candidates = if eligible.is_empty() { last_known } else { eligible };
    candidates.iter().copied().filter(|&broker| !is_live(state, broker)).collect()
}

fn why_offline(state: &ClusterState, partition: &Partition) -> String {
    let absent: Vec<_> = awaited_brokers(state, partition).iter().map(|broker| broker.0).collect();
    match absent.len() {
        1.. if partition.elr.is_empty() => {
            format!("it waits for brokers {absent:?}, to compare logs")
        }
        1.. => format!("it waits for one of brokers {absent:?}"),
        _ if partition.last_known_elr.is_empty() => {
            "every volume known to hold all of its committed records was replaced or lost"
                .to_owned()
        }
        _ if partition.has_forked_history => {
            "it waits for a log that holds all the others, which may have diverged".to_owned()
        }
        _ => "it waits for a sound log that holds what was committed".to_owned(),
    }
}

fn lost_warnings(state: &ClusterState) -> impl Iterator<Item = String> {
    let bereft = state.brokers().filter(|broker| state.is_volume_lost(broker.volume));
    bereft.map(|broker| lost::refusal(broker.id, broker.volume))
}

fn spare_warning(state: &ClusterState) -> Option<String> {
    let has_no_spare = |topic: &Topic| {
        let thinnest = topic.partitions.iter().min_by_key(|it| it.replication_factor());
        thinnest.is_some_and(|it| it.replication_factor() <= min_in_sync(state, topic, it))
    };
    let tight = state.topics().filter(|topic| state.spec().broker_count > 1 && has_no_spare(topic));
    let names: Vec<&str> = tight.map(|topic| &*topic.name).collect();
    let others = match names.len() {
        0 | 1 => String::new(),
        count => format!(" (and {} more)", count - 1),
    };
    let first = names.iter().min()?;
    Some(format!(
        "the topic {first:?}{others} has no replica to spare: restarting a broker interrupts it"
    ))
}
