//! Clients that behave as Kafka's do, and note in the history all that they are told.

mod member;
mod owner;
mod reader;
mod transactor;
mod writer;

use std::cell::RefCell;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use millrace_groups::{NamedPartition, OffsetAndMetadata};
use millrace_ids::{BrokerId, LeaderEpoch, PartitionId, Timestamp};
use millrace_metadata::ClusterState;

pub(crate) use transactor::name_of;

use crate::broker::{Failure, Node};
use crate::network::Caller;
use crate::plan::{LEDGERS, TABLE, TOPICS, WRITTEN};
use crate::runtime::{Process, dice, sleep};
use crate::world::World;

pub(crate) const TRANSACTORS: Range<u8> = 10..12;
pub(crate) const MEMBERS: Range<u8> = 20..22;
/// Clients commit counters, not positions. Counting from here, no truncation ever rewinds one.
const FIRST_OFFSET: i64 = -(1 << 32);
const TIMEOUT: Duration = Duration::from_secs(4);

pub(crate) struct Client {
    world: Rc<World>,
    number: u8,
    caller: Caller,
    /// Its metadata. It never goes back to an older one.
    state: RefCell<Arc<ClusterState>>,
}

pub(crate) fn start(world: &Rc<World>) {
    let process = Process::new("client".into());
    for (number, id) in (0..).zip([LEDGERS[0], LEDGERS[0], LEDGERS[1], TABLE]) {
        process.spawn(Client::new(world, number).write(id));
    }
    for id in WRITTEN {
        process.spawn(Client::new(world, 0).read(id, false));
        process.spawn(Client::new(world, 0).read(id, true));
    }
    process.spawn(Client::new(world, 0).delete(LEDGERS[0]));
    process.spawn(Client::new(world, 0).watch_latest(LEDGERS[0]));
    if !world.plan.keeps_to_budget {
        process.spawn(Client::new(world, 0).accept_losses());
    }
    if world.plan.moves {
        process.spawn(Client::new(world, 0).move_replicas());
    }
    TRANSACTORS.for_each(|number| process.spawn(Client::new(world, number).transact()));
    MEMBERS.for_each(|number| process.spawn(Client::new(world, number).take_part()));
}

impl Client {
    pub(crate) fn new(world: &Rc<World>, number: u8) -> Client {
        let caller = Caller { machine: dice::pick(&world.client_machines), may_echo: false };
        Client { world: world.clone(), number, caller, state: RefCell::default() }
    }

    /// Asks the leader until the outcome is known.
    pub(crate) async fn insist<T: 'static>(
        &self,
        id: PartitionId,
        handler: impl AsyncFn(Rc<Node>) -> Result<T, Failure> + Clone + 'static,
    ) -> Result<T, Failure> {
        loop {
            match self.ask(id, handler.clone()).await {
                Err(Failure::Retry) => {}
                outcome => return outcome,
            }
        }
    }

    async fn ask<T: 'static>(
        &self,
        id: PartitionId,
        handler: impl AsyncFn(Rc<Node>) -> Result<T, Failure> + 'static,
    ) -> Result<T, Failure> {
        let leader = self.state.borrow().partition(id).and_then(|it| it.leader);
        self.ask_broker(leader, handler).await
    }

    /// A failure is followed by a pause, and by fresh metadata.
    async fn ask_broker<T: 'static>(
        &self,
        broker: Option<BrokerId>,
        handler: impl AsyncFn(Rc<Node>) -> Result<T, Failure> + 'static,
    ) -> Result<T, Failure> {
        let (world, caller) = (&self.world, self.caller);
        if let Some(broker) = broker {
            let limit = if dice::percent(10) { dice::millis(1..500) } else { TIMEOUT };
            match world.network.call(caller, &world.broker(broker).port, limit, handler).await {
                Ok(Err(Failure::Retry)) | Err(_) => {}
                Ok(outcome) => return outcome,
            }
        }
        sleep(dice::millis(10..400)).await;
        let port = &world.brokers[dice::below(world.brokers.len())].port;
        let metadata = async |node: Rc<Node>| node.member().map(|_| node.state());
        if let Ok(Some(state)) = world.network.call(caller, port, TIMEOUT / 4, metadata).await
            && rank(&state) > rank(&self.state.borrow())
        {
            self.state.replace(state);
        }
        Err(Failure::Retry)
    }

    fn leader_epoch(&self, id: PartitionId) -> LeaderEpoch {
        self.state.borrow().partition(id).map(|it| it.leader_epoch).unwrap_or_default()
    }

    /// Waits a while; false once nothing new is to be begun.
    async fn goes_on(&self) -> bool {
        sleep(dice::millis(0..self.world.plan.request_gap_ms)).await;
        !self.world.is_winding_down.get()
    }

    /// The audit waits for `work`.
    async fn busy(&self, work: impl Future<Output = ()>) {
        self.world.history.borrow_mut().busy_clients += 1;
        work.await;
        self.world.history.borrow_mut().busy_clients -= 1;
    }

    fn wall(&self) -> Timestamp {
        self.world.brokers[0].wall()
    }

    /// Each client commits for a partition of its own.
    fn offset(&self, offset: i64) -> (NamedPartition, OffsetAndMetadata) {
        let (topic, at) = (Some(LEDGERS[0].topic), self.wall());
        let committed = OffsetAndMetadata {
            topic_id: topic,
            offset: FIRST_OFFSET + offset,
            leader_epoch: 0,
            metadata: String::new(),
            commit_timestamp: at,
            expire_timestamp: None,
        };
        (self.offset_key(), committed)
    }

    fn offset_key(&self) -> NamedPartition {
        (TOPICS[0].to_owned(), i32::from(self.number % 2))
    }
}

fn rank(state: &ClusterState) -> impl Ord + use<> {
    (state.position().term, state.position().sequence)
}
