//! One transactional id, and its producer's present transaction.

use std::collections::BTreeSet;
use std::time::Duration;

use millrace_ids::{PartitionId, Timestamp};

use crate::TransactionError::{self, Fenced, StillEnding, UnknownProducer, WrongPhase};

/// One more is kept for the marker that fences it.
pub(crate) const LAST_EPOCH: i16 = i16::MAX - 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Producer {
    pub id: i64,
    pub epoch: i16,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Transaction {
    /// The one producer that may act.
    pub producer: Producer,
    /// The one that it was before, if it may not have heard of the change.
    pub(crate) former: Option<Producer>,
    pub phase: Phase,
    pub timeout_ms: i32,
    /// Empty unless it is open or ending.
    pub partitions: BTreeSet<PartitionId>,
    pub started: Option<Timestamp>,
    pub(crate) updated: Timestamp,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    Empty,
    Open,
    /// The outcome is decided, and markers are being written in the name of `marked`. With `bumps`,
    /// its epoch is above that of every batch of the transaction.
    Ending {
        commits: bool,
        marked: Producer,
        bumps: bool,
    },
    /// With `bumps`, the transaction was the only one of the former producer's epoch to commit.
    /// Release 0.1 stores it as false, and ignores it.
    Ended {
        commits: bool,
        bumps: bool,
    },
}

impl Transaction {
    pub(crate) fn new(id: i64, timeout_ms: i32, now: Timestamp) -> Transaction {
        let (producer, partitions) = (Producer { id, epoch: 0 }, BTreeSet::new());
        Transaction {
            producer,
            former: None,
            phase: Phase::Empty,
            timeout_ms,
            partitions,
            started: None,
            updated: now,
        }
    }

    /// As Kafka spells it.
    pub fn state(&self) -> &'static str {
        match self.phase {
            Phase::Empty => "Empty",
            Phase::Open => "Ongoing",
            Phase::Ending { commits: true, .. } => "PrepareCommit",
            Phase::Ending { commits: false, .. } => "PrepareAbort",
            Phase::Ended { commits: true, .. } => "CompleteCommit",
            Phase::Ended { commits: false, .. } => "CompleteAbort",
        }
    }

    /// A new producer states no identity, and fences the last. One that does asks for its own next
    /// epoch (KIP-360).
    pub(crate) fn init(
        &mut self,
        stated: Option<Producer>,
        timeout_ms: i32,
        spare_id: i64,
    ) -> Result<Producer, TransactionError> {
        let is_retry = stated.is_some() && stated == self.former;
        if stated.is_some_and(|it| it != self.producer) && !is_retry {
            return Err(Fenced);
        }
        match self.phase {
            Phase::Ending { .. } => return Err(StillEnding),
            Phase::Open if is_retry => return Err(Fenced),
            Phase::Open => {
                self.end_with_bump(false, spare_id);
                self.former = stated;
                return Err(StillEnding);
            }
            _ if is_retry => {}
            _ => (self.producer, self.former) = (self.successor(spare_id), stated),
        }
        (self.phase, self.timeout_ms, self.started) = (Phase::Empty, timeout_ms, None);
        Ok(self.producer)
    }

    pub(crate) fn add(
        &mut self,
        from: Producer,
        partitions: &[PartitionId],
        now: Timestamp,
    ) -> Result<(), TransactionError> {
        self.check_writer(from)?;
        if self.phase != Phase::Open {
            (self.phase, self.started) = (Phase::Open, Some(now));
        }
        self.partitions.extend(partitions);
        Ok(())
    }

    pub(crate) fn check_writer(&self, from: Producer) -> Result<(), TransactionError> {
        if from != self.producer {
            return Err(self.stranger(from));
        }
        if matches!(self.phase, Phase::Ending { .. }) { Err(StillEnding) } else { Ok(()) }
    }

    /// With `bumps`, every transaction has an epoch of its own, so that nothing late from this one
    /// can pass for part of the next (KIP-890).
    pub(crate) fn end(
        &mut self,
        from: Producer,
        commits: bool,
        bumps: bool,
        spare_id: i64,
    ) -> Result<Producer, TransactionError> {
        let is_current = from == self.producer;
        let is_repeat = if bumps { Some(from) == self.former } else { is_current };
        match self.phase {
            Phase::Ending { commits: same, .. } if is_repeat && same == commits => {
                return Err(StillEnding);
            }
            Phase::Ended { commits: same, .. } if is_repeat && same == commits => {}
            Phase::Ending { .. } | Phase::Ended { .. } if is_repeat => return Err(WrongPhase),
            _ if !is_current => return Err(self.stranger(from)),
            Phase::Ending { .. } => return Err(StillEnding),
            Phase::Open if !bumps => self.phase = Phase::Ending { commits, marked: from, bumps },
            Phase::Open => self.end_with_bump(commits, spare_id),
            // The producer cannot know whether one of its writes has opened a transaction.
            _ if bumps && !commits => self.end_with_bump(commits, spare_id),
            _ => return Err(WrongPhase),
        }
        Ok(self.producer)
    }

    pub(crate) fn end_with_bump(&mut self, commits: bool, spare_id: i64) {
        let marked = Producer { epoch: self.producer.epoch + 1, ..self.producer };
        self.phase = Phase::Ending { commits, marked, bumps: true };
        (self.former, self.producer) = (Some(self.producer), self.successor(spare_id));
    }

    /// How long an open transaction has left, if the time of day is at least `earliest`. That is
    /// never more than its timeout, however early the clock reads.
    pub(crate) fn time_left(&self, earliest: Timestamp) -> Option<Duration> {
        let started = self.started.filter(|_| self.phase == Phase::Open)?;
        let elapsed_ms = earliest.0.saturating_sub(started.0).max(0);
        let left_ms = i64::from(self.timeout_ms).saturating_sub(elapsed_ms).max(0);
        Some(Duration::from_millis(left_ms.unsigned_abs()))
    }

    fn successor(&self, spare_id: i64) -> Producer {
        match self.producer {
            Producer { id, epoch: epoch @ ..LAST_EPOCH } => Producer { id, epoch: epoch + 1 },
            _ => Producer { id: spare_id, epoch: 0 },
        }
    }

    fn stranger(&self, from: Producer) -> TransactionError {
        let was_ours =
            from.id == self.producer.id || self.former.is_some_and(|it| it.id == from.id);
        if was_ours { Fenced } else { UnknownProducer }
    }
}
