//! What both snapshots and changes hold: the spec, brokers, topics and partitions.

use std::collections::BTreeMap;
use std::num::NonZeroU64;

use millrace_ids::{
    BrokerEpoch, BrokerId, Incarnation, LeaderEpoch, MetadataSequence, Offset, PartitionEpoch,
    PartitionId, Term,
};

use super::{DecodeError, address, readable, required};
use crate::{
    Address, Assignment, Balancing, Broker, BrokerStatus, FormatLevel, Move, Owner, PLAIN_LISTENER,
    Partition, Position, Spec, Topic, Truncation, proto,
};

impl From<Position> for proto::Position {
    fn from(Position { term, holder, sequence, hash }: Position) -> Self {
        Self { term: term.0, holder: holder.0, sequence: sequence.0, hash }
    }
}

impl From<proto::Position> for Position {
    fn from(proto::Position { term, holder, sequence, hash }: proto::Position) -> Self {
        Self {
            term: Term(term),
            holder: Incarnation(holder),
            sequence: MetadataSequence(sequence),
            hash,
        }
    }
}

impl From<&Spec> for proto::Spec {
    fn from(spec: &Spec) -> Self {
        let racks = spec.racks.iter().map(|(id, rack)| (id.0, rack.clone())).collect();
        let lost_volumes = spec.lost_volumes.iter().map(|&id| id.into()).collect();
        let addresses = spec.addresses.iter().flat_map(|(listener, all)| {
            all.iter().map(|(&broker, address)| proto::Address::new(listener, broker, address))
        });
        Self {
            super_users: spec.super_users.iter().cloned().collect(),
            client_quotas: spec.client_quotas.clone().into_iter().map(Into::into).collect(),
            addresses: addresses.collect(),
            is_secured: spec.is_secured,
            exposure: spec.exposure.clone(),
            size: spec.size,
            config: spec.config.clone(),
            racks,
            lost_volumes,
            is_balancing_off: spec.balancing.is_off,
            has_ordinals: spec.has_ordinals,
            throttle_bytes: spec.balancing.throttle_bytes.map_or(0, NonZeroU64::get),
        }
    }
}

impl From<proto::Spec> for Spec {
    fn from(spec: proto::Spec) -> Self {
        let racks = spec.racks.into_iter().map(|(id, rack)| (BrokerId(id), rack)).collect();
        let lost_volumes = spec.lost_volumes.into_iter().map(Into::into).collect();
        let balancing = Balancing {
            is_off: spec.is_balancing_off,
            throttle_bytes: NonZeroU64::new(spec.throttle_bytes),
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
            size: spec.size,
            config: spec.config,
            racks,
            lost_volumes,
            balancing,
            has_ordinals: spec.has_ordinals,
        }
    }
}

impl From<&Broker> for proto::Broker {
    fn from(broker: &Broker) -> Self {
        let status = match broker.status {
            BrokerStatus::Live => proto::broker::Status::Live,
            BrokerStatus::Stopping => proto::broker::Status::Stopping,
            BrokerStatus::Dead => proto::broker::Status::Dead,
        };
        let mut listeners: Vec<proto::Listener> = broker.listeners.iter().map(Into::into).collect();
        let first = listeners.first().cloned().unwrap_or_default();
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
            max_format: broker.max_format.0,
        }
    }
}

impl TryFrom<proto::Broker> for Broker {
    type Error = DecodeError;

    fn try_from(broker: proto::Broker) -> Result<Self, DecodeError> {
        let status =
            match required(proto::broker::Status::try_from(broker.status).ok(), "broker status")? {
                proto::broker::Status::Live => BrokerStatus::Live,
                proto::broker::Status::Stopping => BrokerStatus::Stopping,
                proto::broker::Status::Dead => BrokerStatus::Dead,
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
            peer_address: address(&broker.peer_address)?,
            rack: broker.rack,
            status,
            max_format: FormatLevel(broker.max_format),
        })
    }
}

fn plain_listener(host: String, port: u32) -> proto::Listener {
    proto::Listener { name: PLAIN_LISTENER.to_owned(), host, port, authenticates: false }
}

impl From<&Topic> for proto::Topic {
    fn from(topic: &Topic) -> Self {
        Self {
            id: Some(topic.id.into()),
            name: topic.name.to_string(),
            config: topic.config.clone(),
            owner: topic.owner.clone().map(Into::into),
            mirrored: topic.mirrored.as_deref().cloned(),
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
            config: readable(topic.config)?,
            owner: topic.owner.map(Into::into),
            mirrored: topic.mirrored.map(Box::new),
            partitions: topic.partitions.into_iter().map(Into::into).collect(),
        })
    }
}

impl From<Owner> for proto::Owner {
    fn from(
        Owner { namespace, name, uid, keys, declares_partitions, replication_factor }: Owner,
    ) -> Self {
        Self {
            namespace,
            name,
            uid,
            keys: keys.into_iter().collect(),
            declares_partitions,
            replication_factor,
        }
    }
}

impl From<proto::Owner> for Owner {
    fn from(
        proto::Owner { namespace, name, uid, keys, declares_partitions, replication_factor }: proto::Owner,
    ) -> Self {
        Self {
            namespace,
            name,
            uid,
            keys: keys.into_iter().collect(),
            declares_partitions,
            replication_factor,
        }
    }
}

impl From<&Partition> for proto::Partition {
    fn from(partition: &Partition) -> Self {
        let ids = |brokers: &[BrokerId]| brokers.iter().map(|id| id.0).collect();
        let replica = |a: &Assignment| proto::Assignment { broker: a.broker.0, since: a.since.0 };
        Self {
            replicas: partition.replicas.iter().map(replica).collect(),
            leader: partition.leader.map(|id| id.0),
            leader_epoch: partition.leader_epoch.0,
            epoch: partition.epoch.0,
            in_sync: ids(&partition.in_sync),
            eligible: ids(&partition.eligible),
            last_known: ids(&partition.last_known),
            committed: partition.committed.0,
            is_forked: partition.is_forked,
            moving: partition
                .moving
                .as_ref()
                .map(|it| proto::Move { origin: ids(&it.origin), target: ids(&it.target) }),
            is_pinned: partition.is_pinned,
        }
    }
}

impl From<proto::Partition> for Partition {
    fn from(partition: proto::Partition) -> Self {
        let ids = |brokers: Vec<i32>| brokers.into_iter().map(BrokerId).collect();
        let replica = |a: proto::Assignment| Assignment {
            broker: BrokerId(a.broker),
            since: MetadataSequence(a.since),
        };
        Self {
            replicas: partition.replicas.into_iter().map(replica).collect(),
            leader: partition.leader.map(BrokerId),
            leader_epoch: LeaderEpoch(partition.leader_epoch),
            epoch: PartitionEpoch(partition.epoch),
            in_sync: ids(partition.in_sync),
            eligible: ids(partition.eligible),
            last_known: ids(partition.last_known),
            committed: Offset(partition.committed),
            is_forked: partition.is_forked,
            moving: partition
                .moving
                .map(|it| Box::new(Move { origin: ids(it.origin), target: ids(it.target) })),
            is_pinned: partition.is_pinned,
        }
    }
}

pub(super) fn encode_truncation(id: PartitionId, truncation: Truncation) -> proto::Truncation {
    proto::Truncation {
        topic: Some(id.topic.into()),
        index: id.index,
        leader_epoch: truncation.leader_epoch.0,
        offset: truncation.offset.0,
        sequence: truncation.sequence.0,
    }
}

pub(super) fn decode_truncation(
    stored: proto::Truncation,
) -> Result<(PartitionId, Truncation), DecodeError> {
    let id = PartitionId { topic: required(stored.topic, "topic id")?, index: stored.index };
    let leader_epoch = LeaderEpoch(stored.leader_epoch);
    Ok((
        id,
        Truncation {
            leader_epoch,
            offset: Offset(stored.offset),
            sequence: MetadataSequence(stored.sequence),
        },
    ))
}
