//! An active coordinator's checks of its brokers, and its pushes to them.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::future::pending;
use std::rc::Rc;
use std::time::Duration;

use millrace_coordinator_core::{
    ActiveCoordinator, BrokerInfo, CatchUp, CheckOutcome, HealthCheck, HealthChecker, LogQuery,
    MAX_MISSED_CHECKS, MetadataHistory,
};
use millrace_ids::{BrokerEpoch, Incarnation};
use millrace_metadata::{BrokerRegistration, MetadataPosition};

use super::{CALL_TIMEOUT, Coordinator, Inbox, later};
use crate::broker::{Envelope, Push};
use crate::network::Miss;
use crate::plan::CHECK_INTERVAL;
use crate::runtime::{Process, Scope, Signal, dice, now, race, sleep, timeout};

const LONG_TIMEOUT: Duration = Duration::from_secs(10);

/// Dropping it stops it all.
pub(super) struct Fleet {
    shared: Rc<Shared>,
    scope: Scope,
}

struct Shared {
    coordinator: Rc<Coordinator>,
    tasks: Process,
    inbox: Inbox<ActiveCoordinator>,
    history: RefCell<MetadataHistory>,
    /// What each registered process has acknowledged.
    copies: RefCell<BTreeMap<BrokerEpoch, MetadataPosition>>,
    changed: Signal,
    liveness: RefCell<HealthChecker>,
    judged: Signal,
    tripwires: RefCell<BTreeSet<BrokerEpoch>>,
}

impl Fleet {
    pub(super) fn start(
        coordinator: Rc<Coordinator>,
        inbox: &Inbox<ActiveCoordinator>,
        history: MetadataHistory,
    ) -> Fleet {
        let scope = coordinator.process.scope();
        let (copies, changed, judged, tripwires) = Default::default();
        let shared = Rc::new(Shared {
            coordinator,
            tasks: scope.clone(),
            inbox: inbox.clone(),
            history: RefCell::new(history.clone()),
            copies,
            changed,
            liveness: RefCell::new(HealthChecker::new(CHECK_INTERVAL)),
            judged,
            tripwires,
        });
        scope.spawn(shared.clone().keep_checking());
        let fleet = Fleet { shared, scope };
        fleet.publish(history);
        fleet
    }

    pub(super) fn publish(&self, history: MetadataHistory) {
        let (shared, state) = (&self.shared, history.state().clone());
        shared.history.replace(history);
        shared.liveness.borrow_mut().handle_state(now(), state.clone());
        let earlier = shared.copies.take();
        for broker in state.brokers() {
            let copy = earlier.get(&broker.epoch).copied();
            shared.copies.borrow_mut().insert(broker.epoch, copy.unwrap_or_default());
            if copy.is_none() {
                self.scope.spawn(shared.clone().keep_pushing(broker.clone()));
            }
        }
        shared.changed.notify();
        shared.judged.notify();
    }

    pub(super) fn query_logs(&self, query: LogQuery) {
        let (it, asked) = (self.shared.clone(), query.clone());
        let broker =
            it.history.borrow().state().broker(query.broker).cloned().expect("it is published");
        let envelope = it.envelope(broker.incarnation);
        let logs = async move {
            let is_pushed = || match it.copies.borrow().get(&asked.epoch) {
                Some(copy) => (copy.sequence >= asked.sequence).then_some(true),
                None => Some(false),
            };
            it.changed.find(is_pushed).await.then_some(())?;
            let describe = async move |node: Rc<crate::broker::Node>| {
                node.describe_logs(envelope, &asked).await
            };
            it.coordinator.call(broker.peer_address, LONG_TIMEOUT, describe).await.ok()?
        };
        later(&self.scope, &self.shared.inbox, logs, move |active, logs| {
            active.handle_logs(now(), &query, logs.unwrap_or_default());
        });
    }
}

impl Drop for Fleet {
    fn drop(&mut self) {
        self.shared.coordinator.reachable_brokers.set(None);
    }
}

impl Shared {
    fn envelope(&self, incarnation: Incarnation) -> Envelope {
        let state = self.history.borrow().state().clone();
        Envelope { cluster: state.id(), term: state.position().term, incarnation }
    }

    /// Nothing is heard from a fleet that has been dropped.
    fn tell(&self, tell: impl FnOnce(&mut ActiveCoordinator) + 'static) {
        let tasks = self.tasks.clone();
        self.inbox.push(Box::new(move |active| {
            if !tasks.has_ended() {
                tell(active);
            }
        }));
    }

    async fn keep_checking(self: Rc<Self>) {
        loop {
            let due = {
                let mut liveness = self.liveness.borrow_mut();
                for check in liveness.poll_checks(now(), |_| true) {
                    self.tasks.spawn(self.clone().check(check));
                }
                self.coordinator.reachable_brokers.set(Some(liveness.reachable_brokers()));
                if liveness.has_report() {
                    let report = liveness.poll_report();
                    self.tell(|active| active.handle_report(report));
                }
                liveness.next_poll().unwrap_or(now() + CHECK_INTERVAL)
            };
            timeout(due.since(now()), self.judged.next()).await;
        }
    }

    async fn check(self: Rc<Self>, check: HealthCheck) {
        let (envelope, sent) = (self.envelope(check.incarnation), check.clone());
        let answer = self.coordinator.call(
            check.address,
            CHECK_INTERVAL * MAX_MISSED_CHECKS,
            async move |node| node.check(envelope, &sent),
        );
        let outcome = match answer.await {
            Ok(Some(committed)) => CheckOutcome::Responded(committed),
            Ok(None) | Err(Miss::Refused) => CheckOutcome::Refused,
            Err(Miss::Silent) => return,
        };
        let is_answer = matches!(outcome, CheckOutcome::Responded(_));
        self.liveness.borrow_mut().handle_outcome(now(), &check, outcome);
        self.judged.notify();
        if is_answer && self.tripwires.borrow_mut().insert(check.epoch) {
            _ = self
                .coordinator
                .call(check.address, LONG_TIMEOUT, async |_| pending::<()>().await)
                .await;
            self.tripwires.borrow_mut().remove(&check.epoch);
            self.liveness.borrow_mut().handle_disconnect(now(), check.broker);
            self.judged.notify();
        }
    }

    async fn keep_pushing(self: Rc<Self>, broker: BrokerRegistration) {
        let push = async {
            loop {
                if let Some(foreign) = self.push(&broker).await {
                    return self.tell(|active| active.handle_broker_info(foreign));
                }
                sleep(dice::millis(20..500)).await;
            }
        };
        race(self.changed.until(|| !self.copies.borrow().contains_key(&broker.epoch)), push).await;
    }

    /// Goes on until a push fails, or the broker shows a foreign copy.
    async fn push(&self, broker: &BrokerRegistration) -> Option<BrokerInfo> {
        let seen = self.coordinator.inspect(broker.peer_address, CALL_TIMEOUT, false).await;
        let mut seen = seen.filter(|it| it.incarnation == broker.incarnation)?;
        loop {
            let (catch_up, state) = {
                let history = self.history.borrow();
                (history.catch_up(seen.image_position), history.state().clone())
            };
            let (envelope, position) = (self.envelope(broker.incarnation), state.position());
            let push = match catch_up {
                CatchUp::UnknownHistory => return Some(seen),
                CatchUp::Deltas(deltas) => Some(Push::Deltas(deltas)),
                CatchUp::Snapshot => Some(Push::Snapshot(state.encode())),
                CatchUp::UpToDate => None,
            };
            if let Some(push) = push {
                let accept =
                    async move |node: Rc<crate::broker::Node>| node.accept(envelope, &push).await;
                let copy = self.coordinator.call(broker.peer_address, CALL_TIMEOUT, accept).await;
                seen.image_position = Some(copy.ok()?.filter(|&copy| copy == position)?);
            }
            self.copies.borrow_mut().entry(broker.epoch).and_modify(|copy| *copy = position);
            self.changed.notify();
            self.changed.until(|| self.history.borrow().state().position() != position).await;
        }
    }
}
