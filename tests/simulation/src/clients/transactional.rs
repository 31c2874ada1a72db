//! A transactional producer that commits, aborts and crashes, with or without KIP-890's epoch bumps.

use kafka_protocol::messages::add_partitions_to_txn_request::AddPartitionsToTxnTopic;
use kafka_protocol::messages::txn_offset_commit_request::{
    TxnOffsetCommitRequestPartition, TxnOffsetCommitRequestTopic,
};
use kafka_protocol::messages::{
    AddOffsetsToTxnRequest, AddPartitionsToTxnRequest, AddPartitionsToTxnResponse, EndTxnRequest,
    InitProducerIdRequest, ProducerId, TransactionalId, TxnOffsetCommitRequest,
    TxnOffsetCommitResponse,
};
use kafka_protocol::protocol::StrBytes;
use millrace_kafka_client::Code;
use millrace_kafka_wire::batch::BatchBuilder;

use super::client::{Client, Failure, Target, topic_name};
use super::group_member::{FIRST_OFFSET, group_id};
use super::producer::PRODUCE_VERSION;
use crate::environment::executor::{now, sleep};
use crate::history::{Check, Place, TRANSACTIONAL_PRODUCERS, Transaction};
use crate::random;
use crate::records::{self, Entry, RecordId};
use crate::topics::{LEDGERS, OFFSETS, Partition, TRANSACTIONS, WRITTEN};
use crate::world::Phase;

const TRANSACTION_TIMEOUT_MS: i32 = 6000;
const TRANSACTION_COORDINATOR: Target = Target::Leader(TRANSACTIONS);

/// A client's transactional id is also the name of its group.
pub(crate) fn transactional_id(client: u8) -> &'static str {
    ["first", "second"][usize::from(client - TRANSACTIONAL_PRODUCERS.start)]
}

/// Returns the key of the client's records. No other client uses it.
pub(crate) fn table_key(client: u8) -> u8 {
    client + 100
}

pub(crate) fn is_transactional_key(key: u8) -> bool {
    TRANSACTIONAL_PRODUCERS.map(table_key).any(|other| other == key)
}

#[derive(Clone, Copy)]
struct Session {
    id: ProducerId,
    epoch: i16,
    /// Whether each transaction has its own epoch, and partitions are added to it by their leaders.
    bumps_epoch: bool,
}

impl Client {
    pub(super) async fn keep_transacting(self) {
        self.history().count_success(self.number);
        let bumps_epoch = random::percent(70);
        let (mut session, mut previous) = (None, None);
        self.history().transactional_producers += 1;
        self.while_busy(async {
            while self.pause().await {
                if session.is_none() {
                    session = self.init_producer_id(previous, bumps_epoch).await.ok();
                }
                previous = session.filter(|_| random::percent(50));
                let Some(current) = session else { continue };
                // Without epoch bumps, only a new session protects a producer from its own late requests.
                session = self.run_transaction(current).await.filter(|_| bumps_epoch);
            }
        })
        .await;
        // A producer that has outlived its cluster tries to go on in the restored one.
        if let Some(session) = session.filter(|_| self.world.phase.get() == Phase::Destroyed) {
            self.run_transaction(session).await;
        }
        self.history().transactional_producers -= 1;
    }

    /// Returns the session for the next transaction, or `None` if the producer has failed or crashed.
    async fn run_transaction(&self, session: Session) -> Option<Session> {
        let client = self.number;
        let number = self.history().next_number(client);
        let mut transaction = Transaction { commits_offset: random::percent(50), ..<_>::default() };
        let mut partitions = vec![random::pick(&LEDGERS)];
        partitions.extend(WRITTEN.into_iter().filter(|_| random::percent(50)));
        for (part, &partition) in (0..).zip(&partitions) {
            let earlier = transaction.records.iter().filter(|(other, _)| *other == partition);
            let (sequence, id) = (earlier.count() as i32, RecordId { client, number, part });
            self.send_record(session, partition, sequence, id).await.ok()?;
            transaction.records.insert((partition, id));
        }
        if transaction.commits_offset {
            self.send_offset(session, number.into()).await.ok()?;
        }
        if random::percent(5) {
            sleep(random::millis(0..TRANSACTION_TIMEOUT_MS as u64 * 3 / 2)).await;
        }
        if random::percent(5) {
            return None;
        }

        let is_commit = random::percent(70);
        if is_commit {
            self.history().commits.insert((client, number), transaction);
        }
        let next = self.end_transaction(session, is_commit).await.ok()?;
        let mut history = self.history();
        history.count_success(client);
        history
            .commits
            .entry((client, number))
            .and_modify(|commit| commit.acknowledged_at = Some(now()));
        Some(next)
    }

    fn transactional_id(&self) -> TransactionalId {
        TransactionalId(StrBytes::from_static_str(transactional_id(self.number)))
    }

    async fn init_producer_id(
        &self,
        previous: Option<Session>,
        bumps_epoch: bool,
    ) -> Result<Session, Failure> {
        let (id, epoch) = previous.map_or((ProducerId(-1), -1), |known| (known.id, known.epoch));
        let request = InitProducerIdRequest::default()
            .with_transactional_id(Some(self.transactional_id()))
            .with_transaction_timeout_ms(TRANSACTION_TIMEOUT_MS)
            .with_producer_id(id)
            .with_producer_epoch(epoch);
        let response = self
            .call_until_known(TRANSACTION_COORDINATOR, 4, &request, |response| response.error_code)
            .await?;
        Ok(Session { id: response.producer_id, epoch: response.producer_epoch, bumps_epoch })
    }

    async fn send_record(
        &self,
        session: Session,
        partition: Partition,
        sequence: i32,
        id: RecordId,
    ) -> Result<(), Failure> {
        if !session.bumps_epoch {
            self.add_partition(session, partition).await?;
        }
        let key = table_key(self.number);
        let mut batch = BatchBuilder::new();
        batch.producer(session.id.0, session.epoch, sequence).transactional();
        records::add(&mut batch, key, Some(id));
        let version = PRODUCE_VERSION + i16::from(session.bumps_epoch);
        let name = Some(transactional_id(self.number));
        let sent = self.produce_in(name, version, partition, &batch, -1).await;
        if self.world.phase.get() == Phase::Destroyed {
            // The restored cluster may lack earlier records, and it reuses their offsets.
            return sent.map(drop);
        }
        if sent == Err(Failure::Rejected(Code::OutOfOrderSequenceNumber)) {
            let detail = format!("{id:?} is rejected as out of order");
            self.history().report(Check::Lost, Place::Partition(partition), detail);
        }
        self.history().observe(partition, sent?, Entry::Record { key, value: Some(id) });
        Ok(())
    }

    async fn add_partition(&self, session: Session, partition: Partition) -> Result<(), Failure> {
        let topic = AddPartitionsToTxnTopic::default()
            .with_name(topic_name(partition.topic))
            .with_partitions(vec![partition.index]);
        let request = AddPartitionsToTxnRequest::default()
            .with_v3_and_below_transactional_id(self.transactional_id())
            .with_v3_and_below_producer_id(session.id)
            .with_v3_and_below_producer_epoch(session.epoch)
            .with_v3_and_below_topics(vec![topic]);
        let code = |response: &AddPartitionsToTxnResponse| {
            response.results_by_topic_v3_and_below[0].results_by_partition[0].partition_error_code
        };
        self.call_until_known(TRANSACTION_COORDINATOR, 3, &request, code).await.map(drop)
    }

    async fn send_offset(&self, session: Session, counter: i64) -> Result<(), Failure> {
        let group = group_id(transactional_id(self.number));
        if !session.bumps_epoch {
            let request = AddOffsetsToTxnRequest::default()
                .with_transactional_id(self.transactional_id())
                .with_producer_id(session.id)
                .with_producer_epoch(session.epoch)
                .with_group_id(group.clone());
            self.call_until_known(TRANSACTION_COORDINATOR, 3, &request, |response| {
                response.error_code
            })
            .await?;
        }
        let partition = TxnOffsetCommitRequestPartition::default()
            .with_partition_index(self.committed_partition())
            .with_committed_offset(FIRST_OFFSET + counter);
        let topic = TxnOffsetCommitRequestTopic::default()
            .with_name(topic_name(LEDGERS[0].topic))
            .with_partitions(vec![partition]);
        let request = TxnOffsetCommitRequest::default()
            .with_transactional_id(self.transactional_id())
            .with_group_id(group)
            .with_producer_id(session.id)
            .with_producer_epoch(session.epoch)
            .with_topics(vec![topic]);
        let code = |response: &TxnOffsetCommitResponse| response.topics[0].partitions[0].error_code;
        let version = if session.bumps_epoch { 5 } else { 4 };
        self.call_until_known(Target::Leader(OFFSETS), version, &request, code).await.map(drop)
    }

    async fn end_transaction(&self, session: Session, is_commit: bool) -> Result<Session, Failure> {
        let request = EndTxnRequest::default()
            .with_transactional_id(self.transactional_id())
            .with_producer_id(session.id)
            .with_producer_epoch(session.epoch)
            .with_committed(is_commit);
        let version = if session.bumps_epoch { 5 } else { 4 };
        let response = self
            .call_until_known(TRANSACTION_COORDINATOR, version, &request, |response| {
                response.error_code
            })
            .await?;
        Ok(Session { id: response.producer_id, epoch: response.producer_epoch, ..session })
    }
}
