//! A coordinator process: [`Standby`] and then [`ActiveCoordinator`], in turn.

mod fleet;
mod standby;

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use fleet::Fleet;
use millrace_coordinator_core::{
    ActiveCoordinator, BrokerInfo, DiskUsage, Effect, POLL_INTERVAL, Rejection, Reply, Request,
    RequestId, TermClaim,
};
use millrace_ids::{ClusterId, Incarnation};
use millrace_metadata::{ClusterState, MetadataPosition};

use crate::broker::Node;
use crate::network::{Caller, Machine, Miss};
use crate::plan::CHECK_INTERVAL;
use crate::runtime::{Process, Queue, Scope, dice, now, race, timeout};
use crate::store::StoreLink;
use crate::world::World;

pub(crate) const CALL_TIMEOUT: Duration = Duration::from_secs(3);

pub(crate) struct Coordinator {
    world: Rc<World>,
    process: Process,
    caller: Caller,
    store: StoreLink,
    calls: Queue<(Request, Responder)>,
    /// The term held or being claimed, and whether the store can be reached.
    term: Cell<Option<(MetadataPosition, bool)>>,
    reachable_brokers: Cell<Option<usize>>,
    was_checked: Cell<bool>,
}

type Responder = Rc<Queue<Result<Reply, Rejection>>>;
/// What finished work has to tell its state machine.
type Inbox<M> = Rc<Queue<Box<dyn FnOnce(&mut M)>>>;

/// Asks each coordinator in turn, until one has an answer.
pub(crate) async fn ask(world: &World, from: Caller, request: &Request) -> Option<Reply> {
    let first = dice::below(world.coordinators.len());
    for host in world.coordinators[first..].iter().chain(&world.coordinators[..first]) {
        let request = request.clone();
        let handler = async move |it: Rc<Coordinator>| {
            let responder = Responder::default();
            it.calls.push((request.clone(), responder.clone()));
            responder.pop().await
        };
        if let Ok(Ok(reply)) = world.network.call(from, &host.port, CALL_TIMEOUT, handler).await {
            return Some(reply);
        }
    }
    None
}

impl Coordinator {
    pub(crate) fn start(world: &Rc<World>, machine: Machine, process: &Process) -> Rc<Coordinator> {
        let caller = Caller { machine, may_echo: true };
        let (known_version, calls, term, reachable_brokers, was_checked) = Default::default();
        let coordinator = Rc::new(Coordinator {
            world: world.clone(),
            process: process.clone(),
            caller,
            store: StoreLink { world: world.clone(), caller, known_version },
            calls,
            term,
            reachable_brokers,
            was_checked,
        });
        let it = coordinator.clone();
        process.spawn(async move {
            loop {
                let (stored, seen) = it.stand_by().await;
                it.hold(stored, seen).await;
            }
        });
        coordinator
    }

    async fn hold(self: &Rc<Self>, stored: Arc<ClusterState>, seen: Vec<BrokerInfo>) {
        let claim = TermClaim {
            finalize_after: None,
            holder: Incarnation(dice::any()),
            cluster: ClusterId(dice::any().into()),
            address: self.caller.machine.address(),
            check_interval: CHECK_INTERVAL,
            spec: Some(self.world.plan.spec()),
            internal_topic_partitions: millrace_coordinator_core::INTERNAL_TOPIC_PARTITIONS,
        };
        let mut active = ActiveCoordinator::claim(now(), stored, claim, seen);
        let (scope, inbox) = (self.process.scope(), Inbox::<ActiveCoordinator>::default());
        let (mut fleet, mut responders) = (None::<Fleet>, BTreeMap::<RequestId, Responder>::new());
        let inspecting = Rc::new(std::cell::RefCell::new(BTreeSet::new()));
        for turn in 0.. {
            self.term.set(Some((active.position(), active.is_store_reachable())));
            if self.was_checked.take() {
                active.handle_standby(now());
            }
            while let Some(effect) = active.poll(now()) {
                let it = self.clone();
                match effect {
                    Effect::Write(write) => {
                        let written = async move { it.store.write(write).await };
                        later(&scope, &inbox, written, |active, landed| {
                            active.handle_write(now(), landed)
                        });
                    }
                    Effect::Read => {
                        let read = async move { Some(it.store.read().await?.position()) };
                        later(&scope, &inbox, read, |active, found| {
                            active.handle_read(now(), found)
                        });
                    }
                    Effect::Publish(None) => fleet = None,
                    Effect::Publish(Some(history)) => match &fleet {
                        Some(fleet) => fleet.publish(history),
                        None => fleet = Some(Fleet::start(it, &inbox, history)),
                    },
                    Effect::Reply(ticket, reply) => {
                        responders.remove(&ticket).expect("a request is answered once").push(reply);
                    }
                    Effect::QueryLogs(query) => {
                        fleet.as_ref().expect("queries follow a publication").query_logs(query);
                    }
                    Effect::Inspect(address) if inspecting.borrow_mut().insert(address) => {
                        let inspecting = inspecting.clone();
                        let seen = async move { it.inspect(address, CALL_TIMEOUT, true).await };
                        later(&scope, &inbox, seen, move |active, seen| {
                            inspecting.borrow_mut().remove(&address);
                            seen.into_iter().for_each(|it| active.handle_broker_info(it));
                        });
                    }
                    // The logs are too small for their sizes to matter.
                    Effect::QueryDiskUsage(broker) => {
                        let usage = DiskUsage { available_bytes: u64::MAX, ..DiskUsage::default() };
                        active.handle_disk_usage(now(), broker, Some(usage))
                    }
                    Effect::Inspect(_) => {}
                    // The owner may have shrunk the cluster in a history that recovery gave up.
                    Effect::SpecRejected(_) if self.world.plan.moves => {}
                    Effect::SpecRejected(refusal) => panic!("{}", refusal.message),
                    Effect::Resign => return,
                }
            }
            let input =
                race(async { Ok(inbox.pop().await) }, async { Err(self.calls.pop().await) });
            match timeout(POLL_INTERVAL, input).await {
                Some(Ok(tell)) => tell(&mut active),
                Some(Err((request, responder))) => {
                    responders.insert(RequestId(turn), responder);
                    active.handle_request(now(), RequestId(turn), request);
                }
                None => {}
            }
        }
    }

    async fn inspect(
        &self,
        address: SocketAddr,
        limit: Duration,
        whole: bool,
    ) -> Option<BrokerInfo> {
        self.call(address, limit, async move |node| node.inspect(whole)).await.ok()
    }

    async fn call<T: 'static>(
        &self,
        broker: SocketAddr,
        limit: Duration,
        handler: impl AsyncFn(Rc<Node>) -> T + 'static,
    ) -> Result<T, Miss> {
        let port = &self.world.brokers[Machine::at(broker).0].port;
        self.world.network.call(self.caller, port, limit, handler).await
    }
}

fn later<M: 'static, T: 'static>(
    scope: &Scope,
    inbox: &Inbox<M>,
    work: impl Future<Output = T> + 'static,
    tell: impl FnOnce(&mut M, T) + 'static,
) {
    let inbox = inbox.clone();
    scope.spawn(async move {
        let outcome = work.await;
        inbox.push(Box::new(|machine| tell(machine, outcome)));
    });
}
