//! Conversions between the cluster state and its stored form.

mod change;
mod parts;
mod uuid;

use std::net::SocketAddr;
use std::sync::Arc;

use bytes::Bytes;
use millrace_ids::{BrokerEpoch, BrokerId, Incarnation, MetadataSequence, Term};
use prost::Message;

use crate::object_storage::{AttachedBucket, BucketMode, RestoreState};
use crate::settings::{SettingError, check_readable};
use crate::state::TermStart;
use crate::{ApplyError, Change, ClusterState, Config, FormatLevel, proto};

#[derive(Debug, thiserror::Error)]
pub enum DecodeError {
    #[error(transparent)]
    Protobuf(#[from] prost::DecodeError),
    #[error("the {0} is missing or invalid")]
    Field(&'static str),
    #[error("a metadata change is of a kind that only a newer release knows")]
    UnknownChange,
    #[error("a stored setting has a value that only a newer release knows: {0}")]
    UnknownValue(#[from] SettingError),
    #[error(transparent)]
    State(#[from] ApplyError),
}

impl ClusterState {
    /// Encodes the whole state as a snapshot.
    pub fn encode(&self) -> Bytes {
        let terms = self.terms.iter().map(|start| proto::TermStart {
            term: start.term.0,
            holder: start.holder.0,
            sequence: start.sequence.0,
        });
        let truncations = self.truncations.iter().flat_map(|(&id, truncations)| {
            truncations.iter().map(move |&truncation| parts::encode_truncation(id, truncation))
        });
        let coordinator_address = self.coordinator_address.as_ref().map(SocketAddr::to_string);
        let broker_configs =
            self.broker_configs.iter().map(|(&id, config)| encode_broker_config(id, config));
        let snapshot = proto::Snapshot {
            losses: self.losses.to_vec(),
            bucket: self.bucket().cloned(),
            restore: Some(self.restore).filter(|restore| *restore != RestoreState::default()),
            truncations: truncations.collect(),
            cluster_id: self.id.map(Into::into),
            format_level: self.format_level.0,
            position: Some(self.position.into()),
            terms: terms.collect(),
            coordinator_address: coordinator_address.unwrap_or_default(),
            spec: Some((&self.spec).into()),
            last_broker_epoch: self.last_broker_epoch.0,
            brokers: self.brokers().map(Into::into).collect(),
            broker_configs: broker_configs.collect(),
            topics: self.topics().map(|topic| topic.as_ref().into()).collect(),
            deleted_topics: self.deleted_topics.iter().map(|&id| id.into()).collect(),
            access: self.access.as_changes().map(Into::into).collect(),
            mirrors: self.mirrors().map(|mirror| mirror.as_ref().clone()).collect(),
        };
        snapshot.encode_to_vec().into()
    }

    pub fn decode(encoded: &[u8]) -> Result<ClusterState, DecodeError> {
        let snapshot = proto::Snapshot::decode(encoded)?;
        let format_level = FormatLevel(snapshot.format_level);
        if format_level > FormatLevel::NEWEST {
            return Err(ApplyError::FormatTooNew(format_level).into());
        }
        let terms = snapshot.terms.iter().map(|start| TermStart {
            term: Term(start.term),
            holder: Incarnation(start.holder),
            sequence: MetadataSequence(start.sequence),
        });
        let coordinator_address = match snapshot.coordinator_address.as_str() {
            "" => None,
            text => Some(parse_address(text)?),
        };
        let mirrors =
            snapshot.mirrors.into_iter().map(|mirror| (mirror.name.clone(), mirror.into()));
        let mut state = ClusterState {
            id: snapshot.cluster_id.map(Into::into),
            format_level,
            losses: Arc::new(snapshot.losses),
            bucket: readable_bucket(snapshot.bucket)?.map(Arc::new),
            restore: snapshot.restore.unwrap_or_default(),
            position: required(snapshot.position, "position")?,
            terms: terms.collect(),
            coordinator_address,
            spec: required(snapshot.spec, "spec")?,
            last_broker_epoch: BrokerEpoch(snapshot.last_broker_epoch),
            deleted_topics: Arc::new(snapshot.deleted_topics.into_iter().map(Into::into).collect()),
            mirrors: mirrors.collect(),
            ..ClusterState::default()
        };
        check_readable(&state.spec.config)?;
        for stored in snapshot.truncations {
            let (id, truncation) = parts::decode_truncation(stored)?;
            state.add_truncation(id, truncation);
        }
        for broker in snapshot.brokers {
            state.brokers.insert(BrokerId(broker.id), broker.try_into()?);
        }
        for proto::BrokerConfig { broker, config } in snapshot.broker_configs {
            state.broker_configs.insert(broker.map(BrokerId), readable_config(config)?);
        }
        for topic in snapshot.topics {
            state.insert_topic(topic.try_into()?)?;
        }
        for change in snapshot.access {
            state.apply_to_draft(&Change::Access(change.try_into()?))?;
        }
        Ok(state)
    }
}

/// Converts a field that must be present. `name` names the field in the error.
pub(crate) fn required<T>(
    field: Option<impl Into<T>>,
    name: &'static str,
) -> Result<T, DecodeError> {
    field.map(Into::into).ok_or(DecodeError::Field(name))
}

/// Returns the config, unless it has a value that this build cannot parse.
fn readable_config(config: Config) -> Result<Config, DecodeError> {
    check_readable(&config)?;
    Ok(config)
}

/// Returns the bucket, unless this build does not know its mode, which might forbid writing.
fn readable_bucket(bucket: Option<AttachedBucket>) -> Result<Option<AttachedBucket>, DecodeError> {
    match &bucket {
        Some(attached) if BucketMode::try_from(attached.mode).is_err() => {
            Err(DecodeError::Field("mode of the bucket"))
        }
        _ => Ok(bucket),
    }
}

fn encode_broker_config(broker: Option<BrokerId>, config: &Config) -> proto::BrokerConfig {
    proto::BrokerConfig { broker: broker.map(|id| id.0), config: config.clone() }
}

fn parse_address(text: &str) -> Result<SocketAddr, DecodeError> {
    text.parse().map_err(|_| DecodeError::Field("socket address"))
}
