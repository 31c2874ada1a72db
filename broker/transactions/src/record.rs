//! The format of the records in `__transaction_state`. `docs/concepts/transactions.md` describes
//! it.

use std::collections::BTreeSet;

use bytes::{Buf, BufMut, TryGetError};
use millrace_ids::{PartitionId, Timestamp, TopicId};
use millrace_metadata::FormatLevel;

use crate::{ProducerIdAndEpoch, TransactionMetadata, TransactionState};

const VERSION: u8 = 1;
/// The format level that a cluster needs before it may store that version.
const VERSION_LEVEL: FormatLevel = FormatLevel::V1;
const _: () = assert!(
    VERSION_LEVEL.0 == FormatLevel::V1.0,
    "a transaction coordinator does not know the cluster's format level, so every level must allow what it writes"
);
const NO_PRODUCER: ProducerIdAndEpoch = ProducerIdAndEpoch { id: -1, epoch: -1 };

/// The reason why a stored record cannot be read. The broker must then not serve the record's
/// partition.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum RecordError {
    #[error("the record's value has version {0}, which this release does not know")]
    UnknownVersion(u8),
    #[error("the record's transaction is in state {0}, which this release does not know")]
    UnknownState(u8),
    #[error("the record is malformed")]
    Malformed,
}

impl From<TryGetError> for RecordError {
    fn from(_: TryGetError) -> RecordError {
        RecordError::Malformed
    }
}

impl TransactionMetadata {
    pub(crate) fn encode(&self) -> Vec<u8> {
        let (state_code, is_commit, bumps_epoch, marker_producer) = match self.state {
            TransactionState::Empty => (0, false, false, NO_PRODUCER),
            TransactionState::Ongoing => (1, false, false, NO_PRODUCER),
            TransactionState::Prepare { is_commit, marker_producer, bumps_epoch } => {
                (2, is_commit, bumps_epoch, marker_producer)
            }
            TransactionState::Complete { is_commit, bumps_epoch } => {
                (3, is_commit, bumps_epoch, NO_PRODUCER)
            }
        };
        let previous_producer = self.previous_producer.unwrap_or(NO_PRODUCER);
        let mut out = vec![VERSION, state_code, is_commit.into(), bumps_epoch.into()];
        for producer in [self.producer, previous_producer, marker_producer] {
            out.put_i64(producer.id);
            out.put_i16(producer.epoch);
        }
        out.put_i32(self.timeout_ms);
        out.put_i64(self.start_timestamp.map_or(-1, |timestamp| timestamp.0));
        out.put_i64(self.last_update_timestamp.0);
        for PartitionId { topic, index } in &self.partitions {
            out.put_u128(topic.0);
            out.put_i32(*index);
        }
        out
    }

    pub(crate) fn decode(mut rest: &[u8]) -> Result<TransactionMetadata, RecordError> {
        let version = rest.try_get_u8()?;
        if version != VERSION {
            return Err(RecordError::UnknownVersion(version));
        }
        let state_code = rest.try_get_u8()?;
        let is_commit = rest.try_get_u8()? != 0;
        let bumps_epoch = rest.try_get_u8()? != 0;
        let producer = read_producer(&mut rest)?;
        let previous_producer = read_producer(&mut rest)?;
        let marker_producer = read_producer(&mut rest)?;
        let state = match state_code {
            0 => TransactionState::Empty,
            1 => TransactionState::Ongoing,
            2 => TransactionState::Prepare { is_commit, marker_producer, bumps_epoch },
            3 => TransactionState::Complete { is_commit, bumps_epoch },
            _ => return Err(RecordError::UnknownState(state_code)),
        };
        let timeout_ms = rest.try_get_i32()?;
        let start_ms = rest.try_get_i64()?;
        let last_update_timestamp = Timestamp(rest.try_get_i64()?);
        let mut partitions = BTreeSet::new();
        while !rest.is_empty() {
            let topic = TopicId(rest.try_get_u128()?);
            let index = rest.try_get_i32()?;
            partitions.insert(PartitionId { topic, index });
        }
        Ok(TransactionMetadata {
            producer,
            previous_producer: (previous_producer != NO_PRODUCER).then_some(previous_producer),
            state,
            timeout_ms,
            partitions,
            start_timestamp: (start_ms >= 0).then_some(Timestamp(start_ms)),
            last_update_timestamp,
        })
    }
}

fn read_producer(rest: &mut &[u8]) -> Result<ProducerIdAndEpoch, RecordError> {
    Ok(ProducerIdAndEpoch { id: rest.try_get_i64()?, epoch: rest.try_get_i16()? })
}
