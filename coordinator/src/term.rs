//! Holding a term: carries out [`ActiveCoordinator`]'s effects until it resigns.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::ops::ControlFlow;
use std::sync::Arc;

use millrace_coordinator_core::{
    ActiveCoordinator, BrokerInfo, Effect, MetadataHistory, POLL_INTERVAL, Rejection, Reply,
    RequestId, Response, TermClaim,
};
use millrace_ids::{ClusterId, Incarnation};
use millrace_metadata::ClusterState;
use millrace_rpc::describe_status;
use millrace_runtime::{random_u64, random_uuid};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tonic::Status;

use crate::brokers::BrokerLink;
use crate::context::{Context, joined};
use crate::fleet::{Fleet, News};
use crate::service::{Call, Responder};
use crate::store::SharedStore;
use crate::{Error, Store};

struct Term<'a, S> {
    context: &'a Arc<Context>,
    store: &'a SharedStore<S>,
    active: ActiveCoordinator,
    /// Absent until the term is stored, and during a recovery.
    fleet: Option<Fleet>,
    tasks: JoinSet<Event>,
    responders: BTreeMap<RequestId, Responder>,
    last_ticket: RequestId,
    inspecting: BTreeSet<SocketAddr>,
}

enum Event {
    Written(Result<bool, Error>),
    Read(Result<Option<Arc<ClusterState>>, Error>),
    Inspected(SocketAddr, Result<BrokerInfo, Status>),
    Replied,
}

pub(crate) async fn hold(
    context: &Arc<Context>,
    store: &SharedStore<impl Store>,
    calls: &mut mpsc::Receiver<Call>,
    stored: Arc<ClusterState>,
    seen: Vec<BrokerInfo>,
) -> Result<(), Error> {
    let claim = TermClaim {
        holder: Incarnation(random_u64()),
        cluster: ClusterId(random_uuid()),
        address: context.options.listen,
        check_interval: context.interval(),
        spec: context.options.spec.clone(),
        finalize_after: context.options.finalize_after,
    };
    context.metrics.take_over(stored.clone());
    let mut term = Term {
        context,
        store,
        active: ActiveCoordinator::claim(context.now(), stored, claim, seen),
        fleet: None,
        tasks: JoinSet::new(),
        responders: BTreeMap::new(),
        last_ticket: RequestId(0),
        inspecting: BTreeSet::new(),
    };
    loop {
        // Before the claim is written: a rival that reads it must find its holder answering.
        context.health.set_term(Some((term.active.position(), term.active.is_store_reachable())));
        for (version, level) in context.health.take_standbys() {
            term.active.handle_standby(context.now());
            term.active.handle_standby_version(context.now(), version, level);
        }
        while let Some(effect) = term.active.poll(context.now()) {
            if term.carry_out(effect)?.is_break() {
                return Ok(());
            }
        }
        term.take_input(calls).await?;
    }
}

impl<S: Store> Term<'_, S> {
    fn carry_out(&mut self, effect: Effect) -> Result<ControlFlow<()>, Error> {
        match effect {
            Effect::Write(write) => {
                let (written, context) = (self.store.write(write), self.context.clone());
                self.tasks.spawn(async move {
                    let (start, written) = (context.now(), written.await);
                    context.metrics.store_writes.observe(context.now().since(start));
                    Event::Written(written)
                });
            }
            Effect::Read => {
                let read = self.store.read();
                self.tasks.spawn(async { Event::Read(read.await) });
            }
            Effect::Publish(Some(history)) => self.publish(history)?,
            Effect::Publish(None) => self.fleet = None,
            Effect::Reply(ticket, reply) => self.reply(ticket, reply),
            Effect::QueryLogs(query) => {
                self.fleet.as_mut().expect("queries follow a publication").query_logs(query);
            }
            Effect::QueryDiskUsage(broker) => {
                self.fleet.as_mut().expect("queries follow a publication").measure(broker);
            }
            Effect::Inspect(address) => {
                if self.inspecting.insert(address) {
                    let mut link = BrokerLink::new(self.context, address);
                    let seen = async move { Event::Inspected(address, link.inspect(true).await) };
                    self.tasks.spawn(seen);
                }
            }
            Effect::SpecRejected(refusal) if self.context.options.spec.is_some() => {
                return Err(Error::Spec(refusal.message));
            }
            // The operator applies its spec again, and is told then.
            Effect::SpecRejected(refusal) => tracing::warn!("{}", refusal.message),
            Effect::Resign => {
                tracing::info!("the store has moved on without this coordinator: standing by");
                return Ok(ControlFlow::Break(()));
            }
        }
        Ok(ControlFlow::Continue(()))
    }

    fn publish(&mut self, history: MetadataHistory) -> Result<(), Error> {
        self.context.metrics.advance(history.state());
        let fleet = match &mut self.fleet {
            Some(fleet) => fleet,
            None => {
                tracing::info!(term = %history.state().position().term, "this coordinator is active");
                self.fleet.insert(Fleet::start(self.context, history.clone())?)
            }
        };
        fleet.publish(history);
        Ok(())
    }

    fn reply(&mut self, ticket: RequestId, reply: Result<Reply, Rejection>) {
        let responder = self.responders.remove(&ticket).expect("a request is answered once");
        match (&reply, &self.fleet) {
            // A client's next request may go to any broker, and must find the topic there.
            (Ok(Reply { sequence, response: Response::AdminResults(_) }), Some(fleet)) => {
                let settled = fleet.settled(*sequence);
                self.tasks.spawn(async {
                    settled.await;
                    let _ = responder.send(reply);
                    Event::Replied
                });
            }
            _ => drop(responder.send(reply)),
        }
    }

    async fn take_input(&mut self, calls: &mut mpsc::Receiver<Call>) -> Result<(), Error> {
        let (context, fleet) = (self.context, &mut self.fleet);
        let news = async { Some(fleet.as_mut()?.news().await) };
        tokio::select! {
            biased;
            Some(ended) = self.tasks.join_next() => match joined(ended) {
                Some(Event::Written(landed)) => self.active.handle_write(context.now(), landed?),
                Some(Event::Read(stored)) => {
                    self.active.handle_read(context.now(), stored?.map(|state| state.position()));
                }
                Some(Event::Inspected(address, answer)) => {
                    self.inspecting.remove(&address);
                    match answer {
                        Ok(sighting) => self.active.handle_broker_info(sighting),
                        Err(status) => {
                            let cause = describe_status(&status);
                            tracing::info!(%address, cause, "recovery waits for a broker");
                        }
                    }
                }
                Some(Event::Replied) | None => {}
            },
            Some(news) = news => match news {
                News::Report(report) => self.active.handle_report(report),
                News::ForeignCopy(sighting) => self.active.handle_broker_info(sighting),
                News::Logs(query, logs) => self.active.handle_logs(context.now(), &query, logs),
                News::Usage(broker, usage) => self.active.handle_disk_usage(context.now(), broker, usage),
            },
            Some((request, responder)) = calls.recv() => {
                // A caller that has given up may have asked for the opposite since.
                if !responder.is_closed() {
                    self.last_ticket.0 += 1;
                    self.responders.insert(self.last_ticket, responder);
                    self.active.handle_request(context.now(), self.last_ticket, request);
                }
            }
            () = tokio::time::sleep(POLL_INTERVAL) => {}
        }
        Ok(())
    }
}
