//! An idempotent producer, and an administrator who deletes old records.

use std::rc::Rc;

use millrace_ids::{Offset, PartitionId};
use millrace_kafka_wire::batch::BatchBuilder;

use super::Client;
use crate::broker::{Failure, Node};
use crate::history::Check;
use crate::plan::TABLE;
use crate::records::{self, Entry, Stamp};
use crate::runtime::{dice, sleep};

/// Few enough to be overwritten, and enough that some are left alone for long.
const KEYS: usize = 24;

impl Client {
    pub(super) async fn write(self, id: PartitionId) {
        self.world.history.borrow_mut().told(id).last_batches.insert(self.number, Offset(0));
        let mut number = 0;
        self.busy(async {
            while self.goes_on().await {
                let producer =
                    self.insist(id, async |node| node.next_producer_id().ok_or(Failure::Retry));
                let (producer, mut sequence) = (producer.await.expect("it only fails for now"), 0);
                // Now and then the application restarts.
                while self.goes_on().await && dice::percent(97) {
                    number += 1;
                    match self.write_batch(id, producer, sequence, number).await {
                        Ok(count) => sequence += count,
                        Err(failure) => {
                            let detail =
                                format!("writer {} is refused as {failure:?}", self.number);
                            self.world.history.borrow_mut().breach(Check::Lost, Some(id), detail);
                            break;
                        }
                    }
                }
            }
        })
        .await;
    }

    async fn write_batch(
        &self,
        id: PartitionId,
        producer: i64,
        sequence: i32,
        number: u16,
    ) -> Result<i32, Failure> {
        let (mut builder, client) = (BatchBuilder::new(), self.number);
        builder.producer(producer, 0, sequence);
        let written = Vec::from_iter((0..=dice::below(3) as u8).map(|part| {
            let is_tombstone = id == TABLE && dice::percent(40);
            (dice::below(KEYS) as u8, (!is_tombstone).then_some(Stamp { client, number, part }))
        }));
        written
            .iter()
            .for_each(|&(key, value)| records::add(&mut builder, self.wall(), key, value));
        let builder = Rc::new(builder);
        let base = self
            .insist(id, async move |node: Rc<Node>| node.produce(id, &builder, None).await)
            .await?;

        let mut history = self.world.history.borrow_mut();
        history.told(id).last_batches.insert(client, base);
        for (nth, &(key, value)) in (0..).zip(&written) {
            history.note(id, base + nth, Entry::Record { key, value });
            history.table.extend((id == TABLE).then_some((key, value)));
        }
        Ok(written.len() as i32)
    }

    /// Leaves what a reader has yet to read, and what tells a new replica of the writers.
    pub(super) async fn delete(self, id: PartitionId) {
        let is_active = dice::percent(50);
        while is_active && self.goes_on().await {
            let below = {
                let mut history = self.world.history.borrow_mut();
                let told = history.told(id);
                let below = told.last_batches.values().chain(&told.positions).copied().min();
                told.deletion_asked = told.deletion_asked.max(below.unwrap_or_default());
                told.deletion_asked
            };
            if self.ask(id, async move |node| node.delete_records(id, below).await).await.is_ok() {
                self.world.history.borrow_mut().told(id).deletion_acknowledged = below;
            }
            sleep(dice::millis(500..5000)).await;
        }
    }
}
