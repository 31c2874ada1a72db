//! Turns a backup's metadata snapshot into the state of a cluster on new brokers.

use millrace_ids::{BrokerEpoch, BrokerId, LeaderEpoch, Offset, PartitionEpoch, PartitionId, Term};
use millrace_metadata::access::{AccessChange, User};
use millrace_metadata::object_storage::{AttachedBucket, BucketMode, RestoreState};
use millrace_metadata::{
    BrokerRegistration, BrokerStatus, Change, ClusterSpec, ClusterState, Partition,
    ReplicaAssignment,
};

use super::job::LoadedBackup;
use crate::adoption::EPOCH_GAP;
use crate::draft::Draft;
use crate::losses::truncation;
use crate::placement::{ReplicaPlacer, desired_replication_factor};

/// This is added to the term and to every epoch. The lost cluster may have gone through recoveries
/// since its last complete backup, and each of them has added [`EPOCH_GAP`].
const RESTORE_GAP: i32 = 100 * EPOCH_GAP;

/// Returns the changes to the backup's snapshot, and the term that they start. `stored` is the state
/// from before the bootstrap, which has the declared spec.
pub(crate) fn restore(
    backup: &LoadedBackup,
    stored: &ClusterState,
    brokers: Vec<BrokerRegistration>,
) -> (Draft, Term) {
    let (snapshot, reference) = (&*backup.snapshot, backup.catalog.reference);
    // Each generation since the backup's may have been an earlier attempt, which used its own gap.
    let attempts = backup.claimed_generation.map_or(1, |claimed| claimed - reference.generation);
    let gap = RESTORE_GAP.saturating_mul(attempts.try_into().unwrap_or(i32::MAX));
    let term = Term(snapshot.position().term.max(stored.position().term).0 + gap as u64);
    let last_broker_epoch = BrokerEpoch(snapshot.last_broker_epoch().0 + i64::from(gap));

    let mut draft = Draft::new(snapshot);
    draft.apply(Change::RaiseBrokerEpoch(last_broker_epoch));
    draft.apply(Change::SetRestoreState(RestoreState {
        has_seen_live_owner: false,
        first_term: term.0,
        // A producer id consists of a broker epoch and a 32-bit counter.
        first_producer_id: last_broker_epoch.next().0 << 32,
        backup_time_ms: reference.backup_time_ms,
    }));
    let ClusterSpec { broker_count, has_ordinals, racks, object_storage, .. } =
        stored.spec().clone();
    let mode = if backup.claimed_generation.is_some() {
        BucketMode::ReadWrite
    } else {
        BucketMode::ReadOnly
    };
    draft.apply(Change::SetBucket(Some(AttachedBucket {
        location: object_storage.and_then(|declared| declared.location),
        generation: backup.claimed_generation.unwrap_or(reference.generation),
        source_generation: backup.claimed_generation.map(|_| reference.generation),
        mode: mode.into(),
    })));
    draft.apply(Change::SetSpec(ClusterSpec {
        broker_count,
        has_ordinals,
        racks,
        ..snapshot.spec().clone()
    }));
    if mode == BucketMode::ReadOnly {
        for mirror in snapshot.mirrors() {
            draft.apply(Change::RemoveMirror(mirror.name.clone()));
        }
    }
    release_resources(&mut draft, snapshot);
    replace_brokers(&mut draft, snapshot, brokers);
    place_partitions(&mut draft, backup, gap);
    (draft, term)
}

/// The resources that owned the topics and users are gone. New ones adopt them by name.
fn release_resources(draft: &mut Draft, snapshot: &ClusterState) {
    for topic in snapshot.topics().filter(|topic| topic.owner.is_some()) {
        draft.apply(Change::ConfigureTopic {
            id: topic.id,
            config: topic.config.clone(),
            owner: None,
        });
    }
    for (name, user) in snapshot.access().users().filter(|(_, user)| user.owner.is_some()) {
        let released = User { owner: None, ..user.clone() };
        draft.apply(Change::Access(AccessChange::SetUser(name.to_owned(), released)));
    }
}

fn replace_brokers(draft: &mut Draft, snapshot: &ClusterState, brokers: Vec<BrokerRegistration>) {
    for old in snapshot.brokers().filter(|old| brokers.iter().all(|new| new.id != old.id)) {
        draft.apply(Change::RemoveBroker(old.id));
    }
    for broker in brokers {
        let epoch = draft.last_broker_epoch().next();
        draft.apply(Change::SetBroker(BrokerRegistration {
            epoch,
            status: BrokerStatus::Live,
            ..broker
        }));
    }
}

fn place_partitions(draft: &mut Draft, backup: &LoadedBackup, gap: i32) {
    let mut placer = ReplicaPlacer::without_load(draft);
    for topic in backup.snapshot.topics() {
        let broker_count = placer.broker_count();
        let factors = topic
            .partitions
            .iter()
            .map(|partition| desired_replication_factor(broker_count as u32, topic, partition));
        let factor = factors.max().unwrap_or(1).min(broker_count);
        let placed = placer.place(&[], topic.partitions.len(), factor);
        for ((id, old), brokers) in topic.partitions_by_id().zip(placed) {
            let epochs = Partition {
                leader_epoch: LeaderEpoch(old.leader_epoch.0.saturating_add(gap)),
                partition_epoch: PartitionEpoch(old.partition_epoch.0.saturating_add(gap)),
                ..Partition::default()
            };
            restore_partition(draft, backup, id, epochs, &brokers);
        }
    }
}

/// Makes the first broker the leader. The others join the ISR once they have copied from it.
fn restore_partition(
    draft: &mut Draft,
    backup: &LoadedBackup,
    id: PartitionId,
    epochs: Partition,
    brokers: &[BrokerId],
) {
    let point = backup.catalog.catalog.backed_up_records(id).filter(|point| point.end_offset > 0);
    let end_offset = Offset(point.map_or(0, |point| point.end_offset));
    let assigned_at = draft.next_sequence();
    let partition = Partition {
        replicas: brokers.iter().map(|&broker| ReplicaAssignment { broker, assigned_at }).collect(),
        leader: Some(brokers[0]),
        isr: vec![brokers[0]],
        known_high_watermark: end_offset,
        restore_point: point.map(|point| Box::new(backup.catalog.locate(point))),
        ..epochs
    };
    draft.apply(Change::SetPartition(id, partition));
    // Clients and groups may have read past the end of the backup.
    if let Some((id, truncation)) = truncation(draft, id, end_offset) {
        draft.apply(Change::RecordTruncation(id, truncation));
    }
}
