//! Conversions for the values that both snapshots and changes hold: the spec, brokers, topics and
//! partitions.

use std::collections::BTreeMap;
use std::num::NonZeroU64;

use millrace_ids::{
    BrokerEpoch, BrokerId, Incarnation, LeaderEpoch, MetadataSequence, Offset, PartitionEpoch,
    PartitionId, Term,
};

use super::{DecodeError, parse_address, readable_config, required};
use crate::proto::broker_registration::Status;
use crate::{
    Address, Balancing, BrokerRegistration, BrokerStatus, ClusterSpec, FormatLevel,
    MetadataPosition, OngoingReassignment, OwningResource, PLAIN_LISTENER, Partition,
    ReplicaAssignment, Topic, UncleanTruncation, proto,
};

impl From<MetadataPosition> for proto::MetadataPosition {
    fn from(MetadataPosition { term, holder, sequence, hash }: MetadataPosition) -> Self {
        Self { term: term.0, holder: holder.0, sequence: sequence.0, hash }
    }
}

impl From<proto::MetadataPosition> for MetadataPosition {
    fn from(stored: proto::MetadataPosition) -> Self {
        let proto::MetadataPosition { term, holder, sequence, hash } = stored;
        Self {
            term: Term(term),
            holder: Incarnation(holder),
            sequence: MetadataSequence(sequence),
            hash,
        }
    }
}

impl From<&ClusterSpec> for proto::ClusterSpec {
    fn from(spec: &ClusterSpec) -> Self {
        let racks = spec.racks.iter().map(|(id, rack)| (id.0, rack.clone())).collect();
        let lost_volumes = spec.lost_volumes.iter().map(|&id| id.into()).collect();
        let addresses = spec.addresses.iter().flat_map(|(listener, by_broker)| {
            by_broker
                .iter()
                .map(|(&broker, address)| proto::Address::new(listener, broker, address))
        });
        Self {
            super_users: spec.super_users.iter().cloned().collect(),
            client_quotas: spec.client_quotas.clone().into_iter().map(Into::into).collect(),
            addresses: addresses.collect(),
            is_secured: spec.is_secured,
            exposure: spec.exposure.clone(),
            object_storage: spec.object_storage.clone(),
            broker_count: spec.broker_count,
            config: spec.config.clone(),
            racks,
            lost_volumes,
            is_balancing_off: spec.balancing.is_off,
            has_ordinals: spec.has_ordinals,
            throttle_bytes_per_second: spec
                .balancing
                .throttle_bytes_per_second
                .map_or(0, NonZeroU64::get),
        }
    }
}

impl From<proto::ClusterSpec> for ClusterSpec {
    fn from(spec: proto::ClusterSpec) -> Self {
        let racks = spec.racks.into_iter().map(|(id, rack)| (BrokerId(id), rack)).collect();
        let lost_volumes = spec.lost_volumes.into_iter().map(Into::into).collect();
        let balancing = Balancing {
            is_off: spec.is_balancing_off,
            throttle_bytes_per_second: NonZeroU64::new(spec.throttle_bytes_per_second),
        };
        let mut addresses = BTreeMap::<_, BTreeMap<_, _>>::new();
        for proto::Address { listener, broker, host, port } in spec.addresses {
            if let Ok(port) = port.try_into() {
                addresses
                    .entry(listener)
                    .or_default()
                    .insert(BrokerId(broker), Address { host, port });
            }
        }
        Self {
            super_users: spec.super_users.into_iter().collect(),
            client_quotas: spec.client_quotas.into_iter().map(Into::into).collect(),
            addresses,
            is_secured: spec.is_secured,
            exposure: spec.exposure,
            object_storage: spec.object_storage,
            broker_count: spec.broker_count,
            config: spec.config,
            racks,
            lost_volumes,
            balancing,
            has_ordinals: spec.has_ordinals,
        }
    }
}

impl From<&BrokerRegistration> for proto::BrokerRegistration {
    fn from(broker: &BrokerRegistration) -> Self {
        let status = match broker.status {
            BrokerStatus::Live => Status::Live,
            BrokerStatus::Stopping => Status::Stopping,
            BrokerStatus::Dead => Status::Dead,
        };
        let mut listeners: Vec<proto::AdvertisedListener> =
            broker.listeners.iter().map(Into::into).collect();
        let first = listeners.first().cloned().unwrap_or_default();
        // A broker that has only the plain listener is stored without a list, in `client_host` and
        // `client_port` alone.
        if listeners == [plain_listener(first.host.clone(), first.port)] {
            listeners.clear();
        }
        Self {
            id: broker.id.0,
            epoch: broker.epoch.0,
            incarnation: broker.incarnation.0,
            volume: Some(broker.volume.into()),
            client_host: first.host,
            client_port: first.port,
            listeners,
            peer_address: broker.peer_address.to_string(),
            rack: broker.rack.clone(),
            status: status.into(),
            max_format_level: broker.max_format_level.0,
        }
    }
}

impl TryFrom<proto::BrokerRegistration> for BrokerRegistration {
    type Error = DecodeError;

    fn try_from(broker: proto::BrokerRegistration) -> Result<Self, DecodeError> {
        let stored_status = Status::try_from(broker.status).ok();
        let status = match required(stored_status, "broker status")? {
            Status::Live => BrokerStatus::Live,
            Status::Stopping => BrokerStatus::Stopping,
            Status::Dead => BrokerStatus::Dead,
        };
        let mut listeners = broker.listeners;
        if listeners.is_empty() && !broker.client_host.is_empty() {
            listeners.push(plain_listener(broker.client_host, broker.client_port));
        }
        Ok(Self {
            id: BrokerId(broker.id),
            epoch: BrokerEpoch(broker.epoch),
            incarnation: Incarnation(broker.incarnation),
            volume: required(broker.volume, "volume id")?,
            listeners: listeners.into_iter().map(TryInto::try_into).collect::<Result<_, _>>()?,
            peer_address: parse_address(&broker.peer_address)?,
            rack: broker.rack,
            status,
            max_format_level: FormatLevel(broker.max_format_level),
        })
    }
}

fn plain_listener(host: String, port: u32) -> proto::AdvertisedListener {
    proto::AdvertisedListener { name: PLAIN_LISTENER.to_owned(), host, port, authenticates: false }
}

impl From<&Topic> for proto::Topic {
    fn from(topic: &Topic) -> Self {
        Self {
            id: Some(topic.id.into()),
            name: topic.name.to_string(),
            config: topic.config.clone(),
            owner: topic.owner.clone().map(Into::into),
            mirror_origin: topic.mirror_origin.as_deref().cloned(),
            partitions: topic.partitions.iter().map(Into::into).collect(),
        }
    }
}

impl TryFrom<proto::Topic> for Topic {
    type Error = DecodeError;

    fn try_from(topic: proto::Topic) -> Result<Self, DecodeError> {
        Ok(Self {
            id: required(topic.id, "topic id")?,
            name: topic.name.into(),
            config: readable_config(topic.config)?,
            owner: topic.owner.map(Into::into),
            mirror_origin: topic.mirror_origin.map(Box::new),
            partitions: topic.partitions.into_iter().map(Into::into).collect(),
        })
    }
}

impl From<OwningResource> for proto::OwningResource {
    fn from(owner: OwningResource) -> Self {
        Self {
            namespace: owner.namespace,
            name: owner.name,
            uid: owner.uid,
            config_keys: owner.config_keys.into_iter().collect(),
            declares_partitions: owner.declares_partitions,
            replication_factor: owner.replication_factor,
        }
    }
}

impl From<proto::OwningResource> for OwningResource {
    fn from(owner: proto::OwningResource) -> Self {
        Self {
            namespace: owner.namespace,
            name: owner.name,
            uid: owner.uid,
            config_keys: owner.config_keys.into_iter().collect(),
            declares_partitions: owner.declares_partitions,
            replication_factor: owner.replication_factor,
        }
    }
}

impl From<&Partition> for proto::Partition {
    fn from(partition: &Partition) -> Self {
        let ids = |brokers: &[BrokerId]| brokers.iter().map(|id| id.0).collect();
        let replica = |assignment: &ReplicaAssignment| proto::ReplicaAssignment {
            broker: assignment.broker.0,
            assigned_at: assignment.assigned_at.0,
        };
        Self {
            replicas: partition.replicas.iter().map(replica).collect(),
            leader: partition.leader.map(|id| id.0),
            leader_epoch: partition.leader_epoch.0,
            partition_epoch: partition.partition_epoch.0,
            isr: ids(&partition.isr),
            elr: ids(&partition.elr),
            last_known_elr: ids(&partition.last_known_elr),
            known_high_watermark: partition.known_high_watermark.0,
            has_forked_history: partition.has_forked_history,
            reassignment: partition.reassignment.as_ref().map(|ongoing| {
                proto::OngoingReassignment {
                    original_replicas: ids(&ongoing.original_replicas),
                    target_replicas: ids(&ongoing.target_replicas),
                }
            }),
            is_pinned: partition.is_pinned,
            restore_point: partition.restore_point.as_deref().copied(),
        }
    }
}

impl From<proto::Partition> for Partition {
    fn from(partition: proto::Partition) -> Self {
        let ids = |brokers: Vec<i32>| brokers.into_iter().map(BrokerId).collect();
        let replica = |assignment: proto::ReplicaAssignment| ReplicaAssignment {
            broker: BrokerId(assignment.broker),
            assigned_at: MetadataSequence(assignment.assigned_at),
        };
        Self {
            replicas: partition.replicas.into_iter().map(replica).collect(),
            leader: partition.leader.map(BrokerId),
            leader_epoch: LeaderEpoch(partition.leader_epoch),
            partition_epoch: PartitionEpoch(partition.partition_epoch),
            isr: ids(partition.isr),
            elr: ids(partition.elr),
            last_known_elr: ids(partition.last_known_elr),
            known_high_watermark: Offset(partition.known_high_watermark),
            has_forked_history: partition.has_forked_history,
            reassignment: partition.reassignment.map(|ongoing| {
                Box::new(OngoingReassignment {
                    original_replicas: ids(ongoing.original_replicas),
                    target_replicas: ids(ongoing.target_replicas),
                })
            }),
            is_pinned: partition.is_pinned,
            restore_point: partition.restore_point.map(Box::new),
        }
    }
}

pub(super) fn encode_truncation(
    id: PartitionId,
    truncation: UncleanTruncation,
) -> proto::UncleanTruncation {
    proto::UncleanTruncation {
        topic: Some(id.topic.into()),
        index: id.index,
        leader_epoch: truncation.leader_epoch.0,
        offset: truncation.offset.0,
        sequence: truncation.sequence.0,
    }
}

pub(super) fn decode_truncation(
    stored: proto::UncleanTruncation,
) -> Result<(PartitionId, UncleanTruncation), DecodeError> {
    let id = PartitionId { topic: required(stored.topic, "topic id")?, index: stored.index };
    let truncation = UncleanTruncation {
        leader_epoch: LeaderEpoch(stored.leader_epoch),
        offset: Offset(stored.offset),
        sequence: MetadataSequence(stored.sequence),
    };
    Ok((id, truncation))
}
