//! A transactional producer, of either generation, that commits, aborts and crashes.

use std::rc::Rc;

use millrace_ids::PartitionId;
use millrace_kafka_wire::batch::BatchBuilder;
use millrace_transactions::ProducerIdAndEpoch;

use super::{Client, TRANSACTORS};
use crate::broker::{Failure, Node, context_of};
use crate::history::{Check, Transaction};
use crate::plan::{LEDGERS, OFFSETS, TRANSACTIONS, WRITTEN};
use crate::records::{self, Entry, Stamp};
use crate::runtime::{dice, sleep};

const TIMEOUT_MS: i32 = 6000;

/// Its transactional id, and its group.
pub(crate) fn name_of(client: u8) -> &'static str {
    ["first", "second"][usize::from(client - TRANSACTORS.start)]
}

impl Client {
    pub(super) async fn transact(self) {
        let (name, bumps) = (name_of(self.number), dice::percent(70));
        let (mut number, mut producer, mut stated) = (0, None, None);
        self.busy(async {
            while self.goes_on().await {
                let init = async move |node: Rc<Node>| {
                    let init = node.ask_shard(TRANSACTIONS, |it, around| {
                        it.transactions.handle_init_producer_id(
                            name,
                            stated,
                            TIMEOUT_MS,
                            || node.next_producer_id(),
                            context_of(around),
                        )
                    });
                    Ok(init.await??)
                };
                if producer.is_none() {
                    producer = self.insist(TRANSACTIONS, init).await.ok();
                }
                stated = producer.filter(|_| dice::percent(50));
                if let Some(current) = producer {
                    number += 1;
                    // An older client is safe from its own late requests only in a new epoch.
                    producer = self.run_one(current, bumps, number).await.ok().filter(|_| bumps);
                }
            }
        })
        .await;
    }

    /// Returns who the producer is afterwards.
    async fn run_one(
        &self,
        producer: ProducerIdAndEpoch,
        bumps: bool,
        number: u16,
    ) -> Result<ProducerIdAndEpoch, Failure> {
        let (client, name) = (self.number, name_of(self.number));
        let mut transaction =
            Transaction { has_offset: dice::percent(50), ..Transaction::default() };
        let mut ids = vec![dice::pick(&LEDGERS)];
        ids.extend(WRITTEN.into_iter().filter(|_| dice::percent(50)));
        for (part, &id) in (0..).zip(&ids) {
            let sequence = transaction.records.iter().filter(|(other, _)| *other == id).count();
            let stamp = Stamp { client, number, part };
            self.add(producer, bumps, id).await?;
            self.send(id, producer, bumps, sequence as i32, stamp).await?;
            transaction.records.insert((id, stamp));
        }
        if transaction.has_offset {
            let offset = self.offset(number.into());
            self.add(producer, bumps, OFFSETS).await?;
            let commit = async move |node: Rc<Node>| {
                node.commit_in_transaction((name, bumps), producer, offset.clone()).await
            };
            self.insist(OFFSETS, commit).await?;
        }
        if dice::percent(8) {
            sleep(dice::millis(0..TIMEOUT_MS as u64 * 3 / 2)).await;
        }
        if dice::percent(5) {
            return Err(Failure::Fenced);
        }

        let commits = dice::percent(70);
        self.world
            .history
            .borrow_mut()
            .commits
            .extend(commits.then_some(((client, number), transaction)));
        let end = async move |node: Rc<Node>| {
            let end = node.ask_shard(TRANSACTIONS, |it, around| {
                it.transactions.handle_end_transaction(
                    name,
                    producer,
                    commits,
                    bumps,
                    || node.next_producer_id(),
                    context_of(around),
                )
            });
            Ok(end.await??)
        };
        let next = self.insist(TRANSACTIONS, end).await?;
        self.world
            .history
            .borrow_mut()
            .commits
            .entry((client, number))
            .and_modify(|it| it.is_acknowledged = true);
        Ok(next)
    }

    /// A newer client leaves this to the partition's leader.
    async fn add(
        &self,
        producer: ProducerIdAndEpoch,
        bumps: bool,
        id: PartitionId,
    ) -> Result<(), Failure> {
        let name = name_of(self.number);
        let add = async move |node: Rc<Node>| {
            let add = node.ask_shard(TRANSACTIONS, |it, around| {
                it.transactions.handle_add_partitions(name, producer, &[id], context_of(around))
            });
            Ok(add.await??)
        };
        if bumps { Ok(()) } else { self.insist(TRANSACTIONS, add).await }
    }

    async fn send(
        &self,
        id: PartitionId,
        producer: ProducerIdAndEpoch,
        bumps: bool,
        sequence: i32,
        stamp: Stamp,
    ) -> Result<(), Failure> {
        let (mut builder, key, name) =
            (BatchBuilder::new(), self.number + 100, name_of(self.number));
        records::add(
            builder.producer(producer.id, producer.epoch, sequence).transactional(),
            self.wall(),
            key,
            Some(stamp),
        );
        let builder = Rc::new(builder);
        let sent = self
            .insist(id, async move |node: Rc<Node>| {
                node.produce(id, &builder, Some((name, bumps))).await
            })
            .await;
        let mut history = self.world.history.borrow_mut();
        if sent == Err(Failure::OutOfOrder) {
            history.breach(Check::Lost, Some(id), format!("{stamp:?} is refused as out of order"));
        }
        sent.map(|offset| history.note(id, offset, Entry::Record { key, value: Some(stamp) }))
    }
}
