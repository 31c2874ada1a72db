//! Standing by.

use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;

use millrace_coordinator_core::{
    BrokerInfo, CheckOutcome, CoordinatorStatus, MAX_MISSED_CHECKS, Rejection, Request,
    StandbyCoordinator, StandbyEffect,
};
use millrace_metadata::ClusterState;

use super::{Coordinator, Inbox, later};
use crate::network::{Machine, Miss};
use crate::plan::CHECK_INTERVAL;
use crate::runtime::{Queue, now, race, timeout};

impl Coordinator {
    pub(super) async fn stand_by(self: &Rc<Self>) -> (Arc<ClusterState>, Vec<BrokerInfo>) {
        self.term.set(None);
        let mut standby =
            StandbyCoordinator::new(now(), self.caller.machine.address(), CHECK_INTERVAL);
        let (scope, inbox) = (self.process.scope(), Inbox::<StandbyCoordinator>::default());
        loop {
            while let Some(effect) = standby.poll(now()) {
                let it = self.clone();
                match effect {
                    StandbyEffect::TakeOver(stored, seen) => return (stored, seen),
                    StandbyEffect::Read => {
                        let read = async move { it.store.read().await };
                        later(&scope, &inbox, read, |standby, stored| {
                            standby.handle_read(now(), stored)
                        });
                    }
                    StandbyEffect::InspectBrokers(brokers) => {
                        later(&scope, &inbox, it.survey(brokers), |standby, seen| {
                            standby.handle_broker_infos(now(), seen)
                        });
                    }
                    StandbyEffect::Check(address, number) => {
                        later(&scope, &inbox, it.check_holder(address), move |standby, outcome| {
                            if let Some(outcome) = outcome {
                                standby.handle_check(now(), address, number, outcome);
                            }
                        });
                    }
                }
            }
            let input =
                race(async { Ok(inbox.pop().await) }, async { Err(self.calls.pop().await) });
            match timeout(standby.next_poll(now()).since(now()), input).await {
                Some(Ok(tell)) => tell(&mut standby),
                Some(Err((request, responder))) => {
                    if let Request::Register(it) = request {
                        standby.handle_registering_broker(it.broker.id, it.broker.peer_address);
                    }
                    responder.push(Err(Rejection::NotActive));
                }
                None => {}
            }
        }
    }

    async fn survey(self: Rc<Self>, brokers: Vec<SocketAddr>) -> Vec<BrokerInfo> {
        let (answers, mut seen) = (Rc::new(Queue::default()), Vec::new());
        for &address in &brokers {
            let (it, answers) = (self.clone(), answers.clone());
            self.process.spawn(async move {
                answers.push(it.inspect(address, CHECK_INTERVAL, false).await)
            });
        }
        for _ in brokers {
            seen.extend(answers.pop().await);
        }
        seen
    }

    async fn check_holder(
        self: Rc<Self>,
        address: SocketAddr,
    ) -> Option<CheckOutcome<CoordinatorStatus>> {
        let holder =
            self.world.coordinators.iter().find(|it| it.port.machine == Machine::at(address))?;
        let answer = async |it: Rc<Coordinator>| {
            it.was_checked.set(it.term.get().is_some());
            let (position, store_reachable) = it.term.get().unwrap_or_default();
            CoordinatorStatus {
                term: position.term,
                holder: position.holder,
                is_active: it.term.get().is_some(),
                reachable_brokers: it.reachable_brokers.get().unwrap_or(usize::MAX),
                store_reachable,
            }
        };
        match self
            .world
            .network
            .call(self.caller, &holder.port, CHECK_INTERVAL * MAX_MISSED_CHECKS, answer)
            .await
        {
            Ok(standing) => Some(CheckOutcome::Responded(standing)),
            Err(Miss::Refused) => Some(CheckOutcome::Refused),
            Err(Miss::Silent) => None,
        }
    }
}
