//! The changes in a delta.

use super::{DecodeError, address, broker_config, required};
use crate::proto::change::{self, Kind};
use crate::{BrokerEpoch, BrokerId, Change, PartitionId, proto};

impl From<&Change> for proto::Change {
    fn from(change: &Change) -> Self {
        let kind = match change {
            &Change::Found { id, format } => {
                Kind::Found(change::Found { cluster_id: Some(id.into()), format })
            }
            Change::SetCoordinatorAddress(at) => Kind::SetCoordinatorAddress(at.to_string()),
            Change::SetSpec(spec) => Kind::SetSpec(spec.into()),
            Change::SetBroker(broker) => Kind::SetBroker(broker.into()),
            Change::RemoveBroker(id) => Kind::RemoveBroker(id.0),
            Change::ConfigureBroker(id, config) => {
                Kind::ConfigureBroker(broker_config(*id, config))
            }
            Change::RaiseBrokerEpoch(epoch) => Kind::RaiseBrokerEpoch(epoch.0),
            Change::CreateTopic(topic) => Kind::CreateTopic(topic.into()),
            Change::ConfigureTopic { id, config, owner } => {
                Kind::ConfigureTopic(change::ConfigureTopic {
                    id: Some((*id).into()),
                    config: config.clone(),
                    owner: owner.clone().map(Into::into),
                })
            }
            Change::Access(change) => Kind::Access(change.clone().into()),
            Change::SetMirror(mirror) => Kind::SetMirror(mirror.as_ref().clone()),
            Change::RemoveMirror(name) => Kind::RemoveMirror(name.clone()),
            Change::MarkTopic(id, mark) => Kind::MarkTopic(change::MarkTopic {
                id: Some((*id).into()),
                mirrored: Some(mark.clone()),
            }),
            &Change::DeleteTopic(id) => Kind::DeleteTopic(id.into()),
            Change::SetPartition(id, partition) => Kind::SetPartition(change::SetPartition {
                topic: Some(id.topic.into()),
                index: id.index,
                partition: Some(partition.into()),
            }),
        };
        proto::Change { kind: Some(kind) }
    }
}

impl TryFrom<proto::Change> for Change {
    type Error = DecodeError;

    fn try_from(change: proto::Change) -> Result<Self, DecodeError> {
        Ok(match required(change.kind, "kind of change")? {
            Kind::Found(found) => Change::Found {
                id: required(found.cluster_id, "cluster id")?,
                format: found.format,
            },
            Kind::SetCoordinatorAddress(text) => Change::SetCoordinatorAddress(address(&text)?),
            Kind::SetSpec(spec) => Change::SetSpec(spec.into()),
            Kind::SetBroker(broker) => Change::SetBroker(broker.try_into()?),
            Kind::RemoveBroker(id) => Change::RemoveBroker(BrokerId(id)),
            Kind::ConfigureBroker(it) => {
                Change::ConfigureBroker(it.broker.map(BrokerId), it.config)
            }
            Kind::RaiseBrokerEpoch(epoch) => Change::RaiseBrokerEpoch(BrokerEpoch(epoch)),
            Kind::CreateTopic(topic) => Change::CreateTopic(topic.try_into()?),
            Kind::ConfigureTopic(topic) => Change::ConfigureTopic {
                id: required(topic.id, "topic id")?,
                config: topic.config,
                owner: topic.owner.map(Into::into),
            },
            Kind::Access(change) => Change::Access(change.try_into()?),
            Kind::SetMirror(mirror) => Change::SetMirror(mirror.into()),
            Kind::RemoveMirror(name) => Change::RemoveMirror(name),
            Kind::MarkTopic(it) => {
                Change::MarkTopic(required(it.id, "topic id")?, required(it.mirrored, "origin")?)
            }
            Kind::DeleteTopic(id) => Change::DeleteTopic(id.into()),
            Kind::SetPartition(set) => Change::SetPartition(
                PartitionId { topic: required(set.topic, "topic id")?, index: set.index },
                required(set.partition, "partition")?,
            ),
        })
    }
}
