//! What clients and other brokers ask of a partition's leader, without Kafka's framing.

use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use millrace_groups::{CommitKind, MemberIdentity, NamedPartition, OffsetAndMetadata};
use millrace_ids::{LeaderEpoch, Offset, PartitionId};
use millrace_kafka_wire::batch::{BatchBuilder, CheckedBatch, TransactionMarker};
use millrace_log::{AbortedTxn, AppendError};
use millrace_replica::{Acks, Produce, ReplicaError, VerificationGuard};
use millrace_transactions::{ProducerIdAndEpoch, TransactionError};

use super::hosted::{Hosted, Waiter};
use super::{Node, context_of};
use crate::plan::{OFFSETS, TRANSACTIONS};
use crate::runtime::{now, timeout};

const COMMIT_TIMEOUT: Duration = Duration::from_secs(3);
const PEER_TIMEOUT: Duration = Duration::from_secs(5);
const FETCH_WAIT: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Failure {
    /// The request may or may not have taken effect.
    Retry,
    /// The producer, or its transaction, is at an end.
    Fenced,
    OutOfOrder,
    OutOfRange,
}

pub(crate) struct Fetched {
    pub(crate) batches: Bytes,
    pub(crate) next: Offset,
    pub(crate) aborted: Vec<AbortedTxn>,
}

impl From<ReplicaError> for Failure {
    fn from(error: ReplicaError) -> Failure {
        match error {
            ReplicaError::Append(AppendError::OutOfOrderSequence { .. }) => Failure::OutOfOrder,
            ReplicaError::Append(AppendError::StaleProducerEpoch { .. })
            | ReplicaError::LateMarker => Failure::Fenced,
            ReplicaError::OffsetOutOfRange(_) => Failure::OutOfRange,
            _ => Failure::Retry,
        }
    }
}

impl From<TransactionError> for Failure {
    fn from(error: TransactionError) -> Failure {
        match error {
            TransactionError::ConcurrentTransactions | TransactionError::OutOfProducerIds => {
                Failure::Retry
            }
            _ => Failure::Fenced,
        }
    }
}

impl Node {
    /// With `acks=all`. A transactional batch comes with its id, and whether it adds its partition.
    pub(crate) async fn produce(
        self: &Rc<Self>,
        id: PartitionId,
        batch: &BatchBuilder,
        transaction: Option<(&'static str, bool)>,
    ) -> Result<Offset, Failure> {
        let (hosted, batch) = (self.hosted(id)?, CheckedBatch::from_builder(batch));
        let producer = ProducerIdAndEpoch {
            id: batch.header().producer_id,
            epoch: batch.header().producer_epoch,
        };
        if let Some((name, adds)) = transaction {
            let pass = self.enlist(&hosted, name, producer, adds).await?;
            hosted.with(self, |it| {
                it.serving(None)?.check_verification_guard(pass, producer.id, producer.epoch)
            })?;
        }
        let (base, waiter) = self.append(&hosted, batch)?;
        Ok(waiter.pop().await.map(|()| base)?)
    }

    /// A follower serves too, if it can.
    pub(crate) async fn fetch(
        self: &Rc<Self>,
        id: PartitionId,
        from: Offset,
        is_isolated: bool,
        known: LeaderEpoch,
    ) -> Result<Fetched, Failure> {
        let (hosted, known) = (self.hosted(id)?, Some(known));
        let plan = || {
            hosted.with(self, |replica| {
                let it = replica.serving_consumer(known, from)?;
                it.check_offset(from)?;
                let below = if is_isolated {
                    it.log.last_stable_offset(it.high_watermark)
                } else {
                    it.high_watermark
                };
                Ok::<_, Failure>((from < below).then(|| it.log.plan_read(from, below, 2000, true)))
            })
        };
        let Some(job) = timeout(FETCH_WAIT, hosted.moved.find(|| plan().transpose())).await else {
            return Ok(Fetched { batches: Bytes::new(), next: from, aborted: Vec::new() });
        };
        let chunk = hosted.read(self, job?).await.map_err(|_| Failure::Retry)?;
        let aborted = hosted.with(self, |it| {
            it.serving_consumer(known, from)?.aborted_transactions(from, chunk.end_offset)
        })?;
        Ok(Fetched { batches: chunk.bytes, next: chunk.end_offset, aborted })
    }

    pub(crate) fn latest_offset(self: &Rc<Self>, id: PartitionId) -> Result<Offset, Failure> {
        Ok(self.hosted(id)?.with(self, |replica| replica.serving(None)?.latest_offset())?)
    }

    pub(crate) async fn delete_records(
        self: &Rc<Self>,
        id: PartitionId,
        below: Offset,
    ) -> Result<(), Failure> {
        let (waiter, deadline) = (Waiter::default(), now() + COMMIT_TIMEOUT);
        self.hosted(id)?.with(self, |it| {
            it.handle_delete_records(Some(below), waiter.clone(), deadline, now())
        })?;
        Ok(waiter.pop().await?)
    }

    /// The transaction's id is also the name of the group.
    pub(crate) async fn commit_in_transaction(
        self: &Rc<Self>,
        (name, adds): (&'static str, bool),
        producer: ProducerIdAndEpoch,
        offset: (NamedPartition, OffsetAndMetadata),
    ) -> Result<(), Failure> {
        let hosted = self.hosted(OFFSETS)?;
        let pass = self.enlist(&hosted, name, producer, adds).await?;
        let from = MemberIdentity { member_id: "", instance_id: None, epoch: -1 };
        let commit = self.ask_shard(OFFSETS, |it, around| {
            hosted.with(self, |it| {
                it.serving(None)?.check_verification_guard(pass, producer.id, producer.epoch)
            })?;
            let how = CommitKind::InTransaction(producer.id, producer.epoch);
            it.groups
                .handle_commit(name, from, how, vec![offset], around)
                .expect("the group has no members");
            Ok(())
        });
        commit.await?
    }

    pub(super) async fn write_marker(
        self: &Rc<Self>,
        id: PartitionId,
        marker: TransactionMarker,
        bumps: bool,
    ) -> Result<(), Failure> {
        let hosted = self.hosted(id)?;
        let append = || {
            hosted.with(self, |replica| replica.serving(None)?.check_marker(marker, bumps))?;
            self.append(&hosted, marker.to_batch(self.wall()))
        };
        let (_, waiter) = match id {
            OFFSETS => {
                let ask = self.ask_shard(id, |it, _| {
                    append()
                        .inspect(|_| it.groups.handle_marker(marker.producer_id, marker.is_commit))
                });
                ask.await??
            }
            _ => append()?,
        };
        Ok(waiter.pop().await?)
    }

    pub(super) async fn call_leader<T: 'static>(
        &self,
        id: PartitionId,
        handler: impl AsyncFn(Rc<Node>) -> Result<T, Failure> + 'static,
    ) -> Result<T, Failure> {
        let leader = self.state().partition(id).and_then(|it| it.leader).ok_or(Failure::Retry)?;
        let port = &self.world.broker(leader).port;
        self.world
            .network
            .call(self.caller, port, PEER_TIMEOUT, handler)
            .await
            .map_err(|_| Failure::Retry)?
    }

    async fn enlist(
        self: &Rc<Self>,
        hosted: &Rc<Hosted>,
        name: &'static str,
        producer: ProducerIdAndEpoch,
        adds: bool,
    ) -> Result<Option<VerificationGuard>, Failure> {
        let (pass, ids) = (
            hosted.with(self, |it| {
                it.serving(None)?.verification_guard(producer.id, producer.epoch)
            })?,
            [hosted.id],
        );
        let decide = async move |node: Rc<Node>| {
            let decided = node.ask_shard(TRANSACTIONS, |it, around| {
                if adds {
                    it.transactions.handle_add_partitions(
                        name,
                        producer,
                        &ids,
                        context_of(around),
                    )?;
                }
                it.transactions.verify_partitions(name, producer, &ids)[0]
            });
            Ok(decided.await??)
        };
        if pass.is_some() {
            self.call_leader(TRANSACTIONS, decide).await?;
        }
        Ok(pass)
    }

    fn append(
        self: &Rc<Self>,
        hosted: &Rc<Hosted>,
        batch: CheckedBatch,
    ) -> Result<(Offset, Waiter), Failure> {
        let waiter = Waiter::default();
        let produce =
            Produce { batch, acks: Acks::All(waiter.clone()), deadline: now() + COMMIT_TIMEOUT };
        Ok((
            hosted
                .with(self, |replica| replica.handle_produce(produce, now(), self.wall()))?
                .base_offset,
            waiter,
        ))
    }

    fn hosted(&self, id: PartitionId) -> Result<Rc<Hosted>, Failure> {
        self.replica(id).filter(|_| !self.is_closing.get()).ok_or(Failure::Retry)
    }
}
