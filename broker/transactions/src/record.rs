//! The records of `__transaction_state`. `docs/concepts/transactions.md` describes them.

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
    "a shard does not know the cluster's format level, so every level must allow what it writes"
);
const NOBODY: ProducerIdAndEpoch = ProducerIdAndEpoch { id: -1, epoch: -1 };

/// Why a stored record cannot be read. Its partition must then not be served.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum RecordError {
    #[error("the record's value has version {0}, which this release does not know")]
    UnknownVersion(u8),
    #[error("the record's transaction is in phase {0}, which this release does not know")]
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
        let (phase, commits, bumps, marked) = match self.state {
            TransactionState::Empty => (0, false, false, NOBODY),
            TransactionState::Ongoing => (1, false, false, NOBODY),
            TransactionState::Prepare {
                is_commit: commits,
                marker_producer: marked,
                bumps_epoch: bumps,
            } => (2, commits, bumps, marked),
            TransactionState::Complete { is_commit: commits, bumps_epoch: bumps } => {
                (3, commits, bumps, NOBODY)
            }
        };
        let mut out = vec![VERSION, phase, commits.into(), bumps.into()];
        for ProducerIdAndEpoch { id, epoch } in
            [self.producer, self.former.unwrap_or(NOBODY), marked]
        {
            out.put_i64(id);
            out.put_i16(epoch);
        }
        out.put_i32(self.timeout_ms);
        out.put_i64(self.start_timestamp.map_or(-1, |at| at.0));
        out.put_i64(self.updated.0);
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
        let (phase, commits, bumps) = (rest.try_get_u8()?, rest.try_get_u8()?, rest.try_get_u8()?);
        let mut read = || {
            Ok::<_, RecordError>(ProducerIdAndEpoch {
                id: rest.try_get_i64()?,
                epoch: rest.try_get_i16()?,
            })
        };
        let (producer, former, marked, commits) = (read()?, read()?, read()?, commits != 0);
        let mut transaction = TransactionMetadata {
            producer,
            former: (former != NOBODY).then_some(former),
            state: match phase {
                0 => TransactionState::Empty,
                1 => TransactionState::Ongoing,
                2 => TransactionState::Prepare {
                    is_commit: commits,
                    marker_producer: marked,
                    bumps_epoch: bumps != 0,
                },
                3 => TransactionState::Complete { is_commit: commits, bumps_epoch: bumps != 0 },
                _ => return Err(RecordError::UnknownState(phase)),
            },
            timeout_ms: rest.try_get_i32()?,
            start_timestamp: Some(Timestamp(rest.try_get_i64()?)).filter(|at| at.0 >= 0),
            updated: Timestamp(rest.try_get_i64()?),
            partitions: BTreeSet::new(),
        };
        while !rest.is_empty() {
            transaction.partitions.insert(PartitionId {
                topic: TopicId(rest.try_get_u128()?),
                index: rest.try_get_i32()?,
            });
        }
        Ok(transaction)
    }
}
