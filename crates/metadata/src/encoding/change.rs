//! Conversions between the changes in a delta and their stored form.

use millrace_ids::{BrokerEpoch, BrokerId, PartitionId};

use super::parts::{decode_truncation, encode_truncation};
use super::{
    DecodeError, encode_broker_config, parse_address, readable_bucket, readable_config, required,
};
use crate::proto::change::{self, Kind};
use crate::{Change, FormatLevel, proto};

impl From<&Change> for proto::Change {
    fn from(change: &Change) -> Self {
        let kind = match change {
            &Change::Bootstrap { id, format } => Kind::Bootstrap(change::Bootstrap {
                cluster_id: Some(id.into()),
                format_level: format.0,
            }),
            Change::SetCoordinatorAddress(address) => {
                Kind::SetCoordinatorAddress(address.to_string())
            }
            Change::SetSpec(spec) => Kind::SetSpec(spec.into()),
            Change::SetBroker(broker) => Kind::SetBroker(broker.into()),
            Change::RemoveBroker(id) => Kind::RemoveBroker(id.0),
            Change::ConfigureBroker(id, config) => {
                Kind::ConfigureBroker(encode_broker_config(*id, config))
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
            Change::SetMirrorOrigin(id, origin) => Kind::SetMirrorOrigin(change::SetMirrorOrigin {
                id: Some((*id).into()),
                mirror_origin: Some(origin.clone()),
            }),
            Change::RaiseFormatLevel(level) => Kind::RaiseFormatLevel(level.0),
            Change::RecordLoss(loss) => Kind::RecordLoss(loss.clone()),
            Change::RemoveLoss(id) => Kind::RemoveLoss(id.clone()),
            &Change::RecordTruncation(id, truncation) => {
                Kind::RecordTruncation(encode_truncation(id, truncation))
            }
            Change::ForgetDeletedTopics(ids) => {
                let ids = ids.iter().map(|&id| id.into()).collect();
                Kind::ForgetDeletedTopics(change::ForgetDeletedTopics { ids })
            }
            Change::SetBucket(bucket) => {
                Kind::SetBucket(change::SetBucket { bucket: bucket.clone() })
            }
            &Change::SetRestoreState(restore) => Kind::SetRestoreState(restore),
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
        Ok(match change.kind.ok_or(DecodeError::UnknownChange)? {
            Kind::Bootstrap(bootstrap) => Change::Bootstrap {
                id: required(bootstrap.cluster_id, "cluster id")?,
                format: FormatLevel(bootstrap.format_level),
            },
            Kind::SetCoordinatorAddress(text) => {
                Change::SetCoordinatorAddress(parse_address(&text)?)
            }
            Kind::SetSpec(spec) => Change::SetSpec(
                proto::ClusterSpec { config: readable_config(spec.config)?, ..spec }.into(),
            ),
            Kind::SetBroker(broker) => Change::SetBroker(broker.try_into()?),
            Kind::RemoveBroker(id) => Change::RemoveBroker(BrokerId(id)),
            Kind::ConfigureBroker(stored) => Change::ConfigureBroker(
                stored.broker.map(BrokerId),
                readable_config(stored.config)?,
            ),
            Kind::RaiseBrokerEpoch(epoch) => Change::RaiseBrokerEpoch(BrokerEpoch(epoch)),
            Kind::CreateTopic(topic) => Change::CreateTopic(topic.try_into()?),
            Kind::ConfigureTopic(topic) => Change::ConfigureTopic {
                id: required(topic.id, "topic id")?,
                config: readable_config(topic.config)?,
                owner: topic.owner.map(Into::into),
            },
            Kind::Access(change) => Change::Access(change.try_into()?),
            Kind::SetMirror(mirror) => Change::SetMirror(mirror.into()),
            Kind::RemoveMirror(name) => Change::RemoveMirror(name),
            Kind::SetMirrorOrigin(stored) => Change::SetMirrorOrigin(
                required(stored.id, "topic id")?,
                required(stored.mirror_origin, "origin")?,
            ),
            Kind::RaiseFormatLevel(level) => Change::RaiseFormatLevel(FormatLevel(level)),
            Kind::RecordLoss(loss) => Change::RecordLoss(loss),
            Kind::RemoveLoss(id) => Change::RemoveLoss(id),
            Kind::RecordTruncation(stored) => {
                let (id, truncation) = decode_truncation(stored)?;
                Change::RecordTruncation(id, truncation)
            }
            Kind::ForgetDeletedTopics(forgotten) => {
                Change::ForgetDeletedTopics(forgotten.ids.into_iter().map(Into::into).collect())
            }
            Kind::SetBucket(stored) => Change::SetBucket(readable_bucket(stored.bucket)?),
            Kind::SetRestoreState(restore) => Change::SetRestoreState(restore),
            Kind::DeleteTopic(id) => Change::DeleteTopic(id.into()),
            Kind::SetPartition(stored) => Change::SetPartition(
                PartitionId { topic: required(stored.topic, "topic id")?, index: stored.index },
                required(stored.partition, "partition")?,
            ),
        })
    }
}
