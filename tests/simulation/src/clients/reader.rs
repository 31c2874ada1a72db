//! Consumers that tail a partition, from its leader or from any replica.

use millrace_ids::{Offset, PartitionId};

use super::Client;
use crate::broker::{Failure, Fetched};
use crate::history::Check;
use crate::records;
use crate::runtime::{dice, sleep};

impl Client {
    pub(super) async fn read(self, id: PartitionId, is_isolated: bool) {
        let (mut from, is_eager) = (Offset(0), dice::percent(40));
        loop {
            let broker = self.state.borrow().partition(id).and_then(|it| match dice::percent(25) {
                true => Some(dice::pick(&it.replicas).broker),
                false => it.leader,
            });
            let known = self.leader_epoch(id);
            match self
                .ask_broker(broker, async move |node| {
                    node.fetch(id, from, is_isolated, known).await
                })
                .await
            {
                Ok(fetched) => {
                    self.take_in(id, from, is_isolated, &fetched);
                    from = fetched.next;
                }
                Err(Failure::Retry) => {}
                Err(failure) => {
                    let detail = format!("a reader at offset {from} is refused as {failure:?}");
                    return self.world.history.borrow_mut().breach(Check::Lost, Some(id), detail);
                }
            }
            if !is_eager {
                sleep(dice::millis(0..1000)).await;
            }
        }
    }

    fn take_in(&self, id: PartitionId, from: Offset, is_isolated: bool, fetched: &Fetched) {
        let mut history = self.world.history.borrow_mut();
        for (offset, entry) in
            records::read(&fetched.batches, from, is_isolated.then_some(&fetched.aborted))
        {
            history.note(id, offset, entry);
            if is_isolated {
                history.check_visible(id, offset, entry);
                history.told(id).delivered.push((offset, entry));
            }
        }
        history.told(id).positions[usize::from(is_isolated)] = fetched.next;
    }

    /// A consumer that starts at the end must not be sent back (KIP-207).
    pub(super) async fn watch_latest(self, id: PartitionId) {
        let mut highest = Offset(0);
        while self.goes_on().await {
            let Ok(latest) = self.ask(id, async move |node| node.latest_offset(id)).await else {
                continue;
            };
            if latest < highest {
                let detail = format!("the latest offset was {highest}, and is {latest}");
                self.world.history.borrow_mut().breach(Check::LatestFell, Some(id), detail);
            }
            highest = latest;
        }
    }
}
