//! One transactional id, and its producer's present transaction.

use std::collections::BTreeSet;
use std::time::Duration;

use millrace_ids::{PartitionId, Timestamp};

use crate::TransactionError::{
    self, ConcurrentTransactions, InvalidProducerIdMapping, InvalidState, ProducerFenced,
};

/// One more is kept for the marker that fences it.
pub(crate) const LAST_EPOCH: i16 = i16::MAX - 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ProducerIdAndEpoch {
    pub id: i64,
    pub epoch: i16,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TransactionMetadata {
    /// The one producer that may act.
    pub producer: ProducerIdAndEpoch,
    /// The one that it was before, if it may not have heard of the change.
    pub(crate) former: Option<ProducerIdAndEpoch>,
    pub state: TransactionState,
    pub timeout_ms: i32,
    /// Empty unless it is open or ending.
    pub partitions: BTreeSet<PartitionId>,
    pub start_timestamp: Option<Timestamp>,
    pub(crate) updated: Timestamp,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TransactionState {
    Empty,
    Ongoing,
    /// The outcome is decided, and markers are being written in the name of `marker_producer`. With `bumps_epoch`,
    /// its epoch is above that of every batch of the transaction.
    Prepare {
        is_commit: bool,
        marker_producer: ProducerIdAndEpoch,
        bumps_epoch: bool,
    },
    /// With `bumps_epoch`, the transaction was the only one of the former producer's epoch to commit.
    /// Release 0.1 stores it as false, and ignores it.
    Complete {
        is_commit: bool,
        bumps_epoch: bool,
    },
}

impl TransactionMetadata {
    pub(crate) fn new(id: i64, timeout_ms: i32, now: Timestamp) -> TransactionMetadata {
        let (producer, partitions) = (ProducerIdAndEpoch { id, epoch: 0 }, BTreeSet::new());
        TransactionMetadata {
            producer,
            former: None,
            state: TransactionState::Empty,
            timeout_ms,
            partitions,
            start_timestamp: None,
            updated: now,
        }
    }

    /// As Kafka spells it.
    pub fn state_name(&self) -> &'static str {
        match self.state {
            TransactionState::Empty => "Empty",
            TransactionState::Ongoing => "Ongoing",
            TransactionState::Prepare { is_commit: true, .. } => "PrepareCommit",
            TransactionState::Prepare { is_commit: false, .. } => "PrepareAbort",
            TransactionState::Complete { is_commit: true, .. } => "CompleteCommit",
            TransactionState::Complete { is_commit: false, .. } => "CompleteAbort",
        }
    }

    /// A new producer states no identity, and fences the last. One that does asks for its own next
    /// epoch (KIP-360).
    pub(crate) fn init(
        &mut self,
        stated: Option<ProducerIdAndEpoch>,
        timeout_ms: i32,
        spare_id: i64,
    ) -> Result<ProducerIdAndEpoch, TransactionError> {
        let is_retry = stated.is_some() && stated == self.former;
        if stated.is_some_and(|it| it != self.producer) && !is_retry {
            return Err(ProducerFenced);
        }
        match self.state {
            TransactionState::Prepare { .. } => return Err(ConcurrentTransactions),
            TransactionState::Ongoing if is_retry => return Err(ProducerFenced),
            TransactionState::Ongoing => {
                self.end_with_bump(false, spare_id);
                self.former = stated;
                return Err(ConcurrentTransactions);
            }
            _ if is_retry => {}
            _ => (self.producer, self.former) = (self.successor(spare_id), stated),
        }
        (self.state, self.timeout_ms, self.start_timestamp) =
            (TransactionState::Empty, timeout_ms, None);
        Ok(self.producer)
    }

    pub(crate) fn add(
        &mut self,
        from: ProducerIdAndEpoch,
        partitions: &[PartitionId],
        now: Timestamp,
    ) -> Result<(), TransactionError> {
        self.check_writer(from)?;
        if self.state != TransactionState::Ongoing {
            (self.state, self.start_timestamp) = (TransactionState::Ongoing, Some(now));
        }
        self.partitions.extend(partitions);
        Ok(())
    }

    pub(crate) fn check_writer(&self, from: ProducerIdAndEpoch) -> Result<(), TransactionError> {
        if from != self.producer {
            return Err(self.stranger(from));
        }
        if matches!(self.state, TransactionState::Prepare { .. }) {
            Err(ConcurrentTransactions)
        } else {
            Ok(())
        }
    }

    /// With `bumps_epoch`, every transaction has an epoch of its own, so that nothing late from this one
    /// can pass for part of the next (KIP-890).
    pub(crate) fn end(
        &mut self,
        from: ProducerIdAndEpoch,
        commits: bool,
        bumps: bool,
        spare_id: i64,
    ) -> Result<ProducerIdAndEpoch, TransactionError> {
        let is_current = from == self.producer;
        let is_repeat = if bumps { Some(from) == self.former } else { is_current };
        match self.state {
            TransactionState::Prepare { is_commit: same, .. } if is_repeat && same == commits => {
                return Err(ConcurrentTransactions);
            }
            TransactionState::Complete { is_commit: same, .. } if is_repeat && same == commits => {}
            TransactionState::Prepare { .. } | TransactionState::Complete { .. } if is_repeat => {
                return Err(InvalidState);
            }
            _ if !is_current => return Err(self.stranger(from)),
            TransactionState::Prepare { .. } => return Err(ConcurrentTransactions),
            TransactionState::Ongoing if !bumps => {
                self.state = TransactionState::Prepare {
                    is_commit: commits,
                    marker_producer: from,
                    bumps_epoch: bumps,
                }
            }
            TransactionState::Ongoing => self.end_with_bump(commits, spare_id),
            // The producer cannot know whether one of its writes has opened a transaction.
            _ if bumps && !commits => self.end_with_bump(commits, spare_id),
            _ => return Err(InvalidState),
        }
        Ok(self.producer)
    }

    pub(crate) fn end_with_bump(&mut self, commits: bool, spare_id: i64) {
        let marked = ProducerIdAndEpoch { epoch: self.producer.epoch + 1, ..self.producer };
        self.state = TransactionState::Prepare {
            is_commit: commits,
            marker_producer: marked,
            bumps_epoch: true,
        };
        (self.former, self.producer) = (Some(self.producer), self.successor(spare_id));
    }

    /// How long an open transaction has left, if the time of day is at least `earliest`. That is
    /// never more than its timeout, however early the clock reads.
    pub(crate) fn time_left(&self, earliest: Timestamp) -> Option<Duration> {
        let started = self.start_timestamp.filter(|_| self.state == TransactionState::Ongoing)?;
        let elapsed_ms = earliest.0.saturating_sub(started.0).max(0);
        let left_ms = i64::from(self.timeout_ms).saturating_sub(elapsed_ms).max(0);
        Some(Duration::from_millis(left_ms.unsigned_abs()))
    }

    fn successor(&self, spare_id: i64) -> ProducerIdAndEpoch {
        match self.producer {
            ProducerIdAndEpoch { id, epoch: epoch @ ..LAST_EPOCH } => {
                ProducerIdAndEpoch { id, epoch: epoch + 1 }
            }
            _ => ProducerIdAndEpoch { id: spare_id, epoch: 0 },
        }
    }

    fn stranger(&self, from: ProducerIdAndEpoch) -> TransactionError {
        let was_ours =
            from.id == self.producer.id || self.former.is_some_and(|it| it.id == from.id);
        if was_ours { ProducerFenced } else { InvalidProducerIdMapping }
    }
}
