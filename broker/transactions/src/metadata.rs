//! The stored state of one transactional id, and the transitions of that state.

use std::collections::BTreeSet;
use std::time::Duration;

use millrace_ids::{PartitionId, Timestamp};

use crate::TransactionError::{
    self, ConcurrentTransactions, InvalidProducerIdMapping, InvalidState, ProducerFenced,
};

/// The highest epoch that a producer is given. The epoch above it is reserved for the marker that
/// fences the producer.
pub(crate) const MAX_PRODUCER_EPOCH: i16 = i16::MAX - 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ProducerIdAndEpoch {
    pub id: i64,
    pub epoch: i16,
}

/// The stored state of one transactional id: its producer, and that producer's current transaction.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TransactionMetadata {
    /// The only producer id and epoch that may use the transactional id.
    ///
    /// Invariant: it changes only by increasing the epoch by one, or by starting a newly allocated
    /// producer id at epoch 0.
    pub producer: ProducerIdAndEpoch,
    /// The producer id and epoch from before the last bump, if the producer may have missed the
    /// response that announced the bump. It identifies a retry.
    pub(crate) previous_producer: Option<ProducerIdAndEpoch>,
    /// The state of the current transaction.
    ///
    /// Invariant: it changes only as `TransactionState::can_follow` allows.
    pub state: TransactionState,
    /// The transaction timeout that the producer requested.
    pub timeout_ms: i32,
    /// The partitions of the current transaction. They are added in the `Ongoing` state, and
    /// cleared when the transaction completes.
    pub partitions: BTreeSet<PartitionId>,
    /// The time at which the last transaction started, if one has since the producer was
    /// initialized.
    pub start_timestamp: Option<Timestamp>,
    /// The time of the last change. An idle transactional id expires by it.
    pub(crate) last_update_timestamp: Timestamp,
}

/// Kafka's transaction states. `Prepare` and `Complete` each stand for a commit state and an abort
/// state.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TransactionState {
    /// The producer has been initialized, and has not started a transaction since.
    Empty,
    /// The producer has added partitions to a transaction, and has not ended it.
    Ongoing,
    /// The result is decided, and markers are being written with the id and epoch of
    /// `marker_producer`. If `bumps_epoch` is set, that epoch is higher than the epoch of every
    /// batch of the transaction.
    Prepare { is_commit: bool, marker_producer: ProducerIdAndEpoch, bumps_epoch: bool },
    /// All markers have been written. If `bumps_epoch` is set, no other transaction committed in
    /// the previous producer's epoch. Release 0.1 stores that flag as false, and ignores it.
    Complete { is_commit: bool, bumps_epoch: bool },
}

impl TransactionState {
    /// Whether a change to the metadata may lead from the state `previous` to this state.
    fn can_follow(self, previous: TransactionState) -> bool {
        use TransactionState::{Complete, Empty, Ongoing, Prepare};
        match (previous, self) {
            // A decided transaction can only complete, and only with the decided result.
            (Prepare { is_commit: decided, .. }, Complete { is_commit, .. }) => {
                is_commit == decided
            }
            (Prepare { .. }, _) | (_, Complete { .. }) => false,
            (Ongoing, Empty) => false,
            (Ongoing, Ongoing | Prepare { .. }) => true,
            (Empty | Complete { .. }, Empty | Ongoing) => true,
            // Without an ongoing transaction there is nothing to commit.
            (Empty | Complete { .. }, Prepare { is_commit, bumps_epoch, .. }) => {
                !is_commit && bumps_epoch
            }
        }
    }
}

impl TransactionMetadata {
    pub(crate) fn new(id: i64, timeout_ms: i32, now: Timestamp) -> TransactionMetadata {
        TransactionMetadata {
            producer: ProducerIdAndEpoch { id, epoch: 0 },
            previous_producer: None,
            state: TransactionState::Empty,
            timeout_ms,
            partitions: BTreeSet::new(),
            start_timestamp: None,
            last_update_timestamp: now,
        }
    }

    /// Returns Kafka's name for the state.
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

    /// Whether no transaction is ongoing or completing.
    pub(crate) fn is_idle(&self) -> bool {
        matches!(self.state, TransactionState::Empty | TransactionState::Complete { .. })
    }

    /// Panics unless this metadata is a valid successor of `previous`, which differs from it. The
    /// methods of this type guarantee that for every `previous`, even one from a corrupt record.
    pub(crate) fn assert_valid_transition_from(&self, previous: &TransactionMetadata) {
        assert!(
            self.state.can_follow(previous.state),
            "a transaction went from {:?} to {:?}",
            previous.state,
            self.state
        );
        let is_unchanged = self.producer == previous.producer;
        let is_bumped = self.producer.id == previous.producer.id
            && previous.producer.epoch.checked_add(1) == Some(self.producer.epoch);
        let is_new_id = self.producer.epoch == 0;
        assert!(
            is_unchanged || is_bumped || is_new_id,
            "a producer went from {:?} to {:?}",
            previous.producer,
            self.producer
        );
    }

    /// Handles InitProducerId. A new producer sends no `expected` id and epoch, and fences the
    /// previous producer. A producer that sends them requests a bump of its own epoch (KIP-360).
    pub(crate) fn init_producer(
        &mut self,
        expected: Option<ProducerIdAndEpoch>,
        timeout_ms: i32,
        spare_id: i64,
    ) -> Result<ProducerIdAndEpoch, TransactionError> {
        let is_retry = expected.is_some() && expected == self.previous_producer;
        if expected.is_some_and(|expected| expected != self.producer) && !is_retry {
            return Err(ProducerFenced);
        }
        match self.state {
            TransactionState::Prepare { .. } => return Err(ConcurrentTransactions),
            TransactionState::Ongoing if is_retry => return Err(ProducerFenced),
            TransactionState::Ongoing => {
                self.prepare_with_epoch_bump(false, spare_id);
                self.previous_producer = expected;
                return Err(ConcurrentTransactions);
            }
            TransactionState::Empty | TransactionState::Complete { .. } => {}
        }
        if !is_retry {
            self.producer = self.bumped_producer(spare_id);
            self.previous_producer = expected;
        }
        self.state = TransactionState::Empty;
        self.timeout_ms = timeout_ms;
        self.start_timestamp = None;
        Ok(self.producer)
    }

    pub(crate) fn add_partitions(
        &mut self,
        producer: ProducerIdAndEpoch,
        partitions: &[PartitionId],
        now: Timestamp,
    ) -> Result<(), TransactionError> {
        self.check_can_write(producer)?;
        if self.state != TransactionState::Ongoing {
            self.state = TransactionState::Ongoing;
            self.start_timestamp = Some(now);
        }
        self.partitions.extend(partitions);
        Ok(())
    }

    /// Checks that `producer` is the current producer, and that no transaction is completing.
    pub(crate) fn check_can_write(
        &self,
        producer: ProducerIdAndEpoch,
    ) -> Result<(), TransactionError> {
        if producer != self.producer {
            return Err(self.wrong_producer_error(producer));
        }
        if matches!(self.state, TransactionState::Prepare { .. }) {
            return Err(ConcurrentTransactions);
        }
        Ok(())
    }

    /// Handles EndTxn. With `bumps_epoch`, every transaction has an epoch of its own, so that a
    /// delayed write from this transaction cannot become part of the next one (KIP-890).
    pub(crate) fn end(
        &mut self,
        producer: ProducerIdAndEpoch,
        is_commit: bool,
        bumps_epoch: bool,
        spare_id: i64,
    ) -> Result<ProducerIdAndEpoch, TransactionError> {
        let is_current = producer == self.producer;
        let is_retry =
            if bumps_epoch { Some(producer) == self.previous_producer } else { is_current };
        match self.state {
            TransactionState::Prepare { is_commit: decided, .. }
                if is_retry && decided == is_commit =>
            {
                return Err(ConcurrentTransactions);
            }
            TransactionState::Complete { is_commit: decided, .. }
                if is_retry && decided == is_commit => {}
            TransactionState::Prepare { .. } | TransactionState::Complete { .. } if is_retry => {
                return Err(InvalidState);
            }
            _ if !is_current => return Err(self.wrong_producer_error(producer)),
            TransactionState::Prepare { .. } => return Err(ConcurrentTransactions),
            TransactionState::Ongoing if !bumps_epoch => {
                self.state =
                    TransactionState::Prepare { is_commit, marker_producer: producer, bumps_epoch }
            }
            TransactionState::Ongoing => self.prepare_with_epoch_bump(is_commit, spare_id),
            // An abort is accepted without an ongoing transaction, because the producer cannot know
            // whether one of its writes has started one.
            _ if bumps_epoch && !is_commit => self.prepare_with_epoch_bump(is_commit, spare_id),
            _ => return Err(InvalidState),
        }
        Ok(self.producer)
    }

    /// Decides the result of the transaction, and bumps the epoch, which fences the current one.
    pub(crate) fn prepare_with_epoch_bump(&mut self, is_commit: bool, spare_id: i64) {
        let marker_epoch = self.producer.epoch.saturating_add(1);
        let marker_producer = ProducerIdAndEpoch { epoch: marker_epoch, ..self.producer };
        self.state = TransactionState::Prepare { is_commit, marker_producer, bumps_epoch: true };
        self.previous_producer = Some(self.producer);
        self.producer = self.bumped_producer(spare_id);
    }

    /// Returns the time until an ongoing transaction times out, if the wall-clock time is at least
    /// `earliest`. The result never exceeds the timeout, however early the clock reads.
    pub(crate) fn time_left(&self, earliest: Timestamp) -> Option<Duration> {
        if self.state != TransactionState::Ongoing {
            return None;
        }
        let started = self.start_timestamp?;
        let elapsed_ms = earliest.0.saturating_sub(started.0).max(0);
        let left_ms = i64::from(self.timeout_ms).saturating_sub(elapsed_ms).max(0);
        Some(Duration::from_millis(left_ms.unsigned_abs()))
    }

    /// Returns the producer's next epoch, or `spare_id` at epoch 0 if its epochs are exhausted.
    fn bumped_producer(&self, spare_id: i64) -> ProducerIdAndEpoch {
        if self.producer.epoch >= MAX_PRODUCER_EPOCH {
            return ProducerIdAndEpoch { id: spare_id, epoch: 0 };
        }
        ProducerIdAndEpoch { epoch: self.producer.epoch + 1, ..self.producer }
    }

    /// Returns the error for a request from `producer`, which is not the current producer.
    fn wrong_producer_error(&self, producer: ProducerIdAndEpoch) -> TransactionError {
        let is_known_id = producer.id == self.producer.id
            || self.previous_producer.is_some_and(|previous| previous.id == producer.id);
        if is_known_id { ProducerFenced } else { InvalidProducerIdMapping }
    }
}
