//! What a replica checks before it appends a transaction's batch or marker (KIP-890), or serves one.
//!
//! A check for an append must be made under the same lock as that.

use millrace_ids::{LeaderEpoch, Offset};
use millrace_kafka_wire::batch::TransactionMarker;
use millrace_log::{AbortedTxn, AppendError, ProducerState};

use crate::{ReplicaError, ServingReplica};

/// What a partition knew of a producer before its coordinator was asked. If that has changed by the
/// time of the write, a marker has come in between, and the answer may no longer hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct VerificationGuard(LeaderEpoch, Option<Offset>);

impl ServingReplica<'_> {
    /// `None` if the producer needs none, as its transaction is open here.
    pub fn verification_guard(
        &self,
        producer_id: i64,
        epoch: i16,
    ) -> Result<Option<VerificationGuard>, ReplicaError> {
        Ok(match self.unfenced(producer_id, epoch)? {
            Some(known) if known.epoch == epoch && known.transaction_first_offset.is_some() => None,
            known => Some(VerificationGuard(self.leader_epoch, known.map(|it| it.end_offset))),
        })
    }

    pub fn check_verification_guard(
        &self,
        held: Option<VerificationGuard>,
        producer_id: i64,
        epoch: i16,
    ) -> Result<(), ReplicaError> {
        let needed = self.verification_guard(producer_id, epoch)?;
        (needed.is_none() || needed == held)
            .then_some(())
            .ok_or(ReplicaError::VerificationGuardOutdated)
    }

    /// With `bumps`, the marker's epoch is above that of every batch of its transaction.
    pub fn check_marker(&self, marker: TransactionMarker, bumps: bool) -> Result<(), ReplicaError> {
        match self.unfenced(marker.producer_id, marker.producer_epoch)? {
            // A late copy of a marker must not end the transaction that came after its own.
            Some(known)
                if bumps
                    && known.transaction_first_offset.is_some()
                    && known.epoch == marker.producer_epoch =>
            {
                Err(ReplicaError::LateMarker)
            }
            Some(known) if known.coordinator_epoch > marker.coordinator_epoch => {
                Err(ReplicaError::TransactionCoordinatorFenced)
            }
            _ => Ok(()),
        }
    }

    /// The aborted transactions among records that have been read. Retention may have taken the
    /// knowledge of them since, along with the records.
    pub fn aborted_transactions(
        &self,
        from: Offset,
        to: Offset,
    ) -> Result<Vec<AbortedTxn>, ReplicaError> {
        self.check_offset(from)?;
        Ok(self.log.aborted_between(from, to).map_err(AppendError::Log)?)
    }

    fn unfenced(
        &self,
        producer_id: i64,
        received: i16,
    ) -> Result<Option<ProducerState>, AppendError> {
        match self.log.producer(producer_id) {
            Some(ProducerState { epoch: current, .. }) if current > received => {
                Err(AppendError::StaleProducerEpoch { producer_id, current, received })
            }
            known => Ok(known),
        }
    }
}
