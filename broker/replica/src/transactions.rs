//! The checks that a replica makes before it appends a transactional batch or a marker (KIP-890),
//! and before it serves transactional records.
//!
//! The caller must hold the replica's lock from a check until the append that depends on it.

use millrace_ids::{LeaderEpoch, Offset};
use millrace_kafka_wire::batch::TransactionMarker;
use millrace_log::{AbortedTxn, AppendError, LogError, ProducerState};

use crate::{ReplicaError, ServingReplica};

/// The leader epoch and the producer's last end offset, as they were before the transaction
/// coordinator was asked to verify a transaction. If either has changed by the time of the append,
/// a marker may have arrived in between, and the verification no longer holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct VerificationGuard(LeaderEpoch, Option<Offset>);

impl ServingReplica<'_> {
    /// Returns the guard to hold during a verification. It is `None` if the producer needs no
    /// verification, because its transaction is already open in this partition.
    pub fn verification_guard(
        &self,
        producer_id: i64,
        epoch: i16,
    ) -> Result<Option<VerificationGuard>, ReplicaError> {
        let producer = self.producer_unless_fenced(producer_id, epoch)?;
        let is_open = producer.is_some_and(|producer| {
            producer.epoch == epoch && producer.transaction_first_offset.is_some()
        });
        if is_open {
            return Ok(None);
        }
        let end_offset = producer.map(|producer| producer.end_offset);
        Ok(Some(VerificationGuard(self.leader_epoch, end_offset)))
    }

    /// Checks that the guard which was taken before a verification is still valid.
    pub fn check_verification_guard(
        &self,
        held: Option<VerificationGuard>,
        producer_id: i64,
        epoch: i16,
    ) -> Result<(), ReplicaError> {
        let needed = self.verification_guard(producer_id, epoch)?;
        if needed.is_some() && needed != held {
            return Err(ReplicaError::VerificationGuardOutdated);
        }
        Ok(())
    }

    /// Checks that a marker may be appended. `bumps_epoch` says that the marker's producer epoch is above
    /// the epoch of every batch in its transaction.
    pub fn check_marker(
        &self,
        marker: TransactionMarker,
        bumps_epoch: bool,
    ) -> Result<(), ReplicaError> {
        match self.producer_unless_fenced(marker.producer_id, marker.producer_epoch)? {
            // A delayed duplicate of a marker must not end the producer's next transaction.
            Some(producer)
                if bumps_epoch
                    && producer.transaction_first_offset.is_some()
                    && producer.epoch == marker.producer_epoch =>
            {
                Err(ReplicaError::LateMarker)
            }
            Some(producer) if producer.coordinator_epoch > marker.coordinator_epoch => {
                Err(ReplicaError::TransactionCoordinatorFenced)
            }
            _ => Ok(()),
        }
    }

    /// Returns the aborted transactions among records that have already been read. This fails if
    /// the records have been deleted or evicted since, because the log may have forgotten their transactions
    /// too.
    pub fn aborted_transactions(
        &self,
        from: Offset,
        to: Offset,
    ) -> Result<Vec<AbortedTxn>, ReplicaError> {
        self.check_offset(from)?;
        if self.is_remote(from) {
            return Err(AppendError::Log(LogError::Stale).into());
        }
        Ok(self.log.aborted_between(from, to).map_err(AppendError::Log)?)
    }

    fn producer_unless_fenced(
        &self,
        producer_id: i64,
        received: i16,
    ) -> Result<Option<ProducerState>, AppendError> {
        match self.log.producer(producer_id) {
            Some(ProducerState { epoch: current, .. }) if current > received => {
                Err(AppendError::StaleProducerEpoch { producer_id, current, received })
            }
            producer => Ok(producer),
        }
    }
}
