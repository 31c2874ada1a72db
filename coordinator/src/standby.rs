//! Standing by: carries out [`StandbyCoordinator`]'s effects until it says to take over.

use std::net::SocketAddr;
use std::sync::Arc;

use futures::future::join_all;
use millrace_coordinator_core::{
    BrokerInfo, CheckNumber, CheckOutcome, CoordinatorStatus, Rejection, Request,
    StandbyCoordinator, StandbyEffect,
};
use millrace_metadata::{ClusterState, FormatLevel, RELEASE};
use millrace_rpc::proto::CoordinatorCheckRequest;
use millrace_rpc::proto::coordinator_health_client::CoordinatorHealthClient;
use millrace_rpc::{PeerRole, TrafficClass};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::timeout;

use crate::brokers::BrokerLink;
use crate::checks::{outcome, tripwire};
use crate::context::{Context, joined};
use crate::health::standing;
use crate::service::Call;
use crate::store::SharedStore;
use crate::{Error, Store};

enum Event {
    Read(Result<Option<Arc<ClusterState>>, Error>),
    Checked(SocketAddr, CheckNumber, Option<CheckOutcome<CoordinatorStatus>>),
    Surveyed(Vec<BrokerInfo>),
}

/// Returns the state to take over, and what the brokers said just before it was read.
pub(crate) async fn stand_by(
    context: &Arc<Context>,
    store: &SharedStore<impl Store>,
    calls: &mut mpsc::Receiver<Call>,
) -> Result<(Arc<ClusterState>, Vec<BrokerInfo>), Error> {
    context.health.set_term(None);
    let mut standby =
        StandbyCoordinator::new(context.now(), context.options.listen, context.interval());
    let (mut tasks, mut tripwires) = (JoinSet::new(), JoinSet::new());
    let mut holder = None;
    loop {
        while let Some(effect) = standby.poll(context.now()) {
            match effect {
                StandbyEffect::TakeOver(stored, seen) => return Ok((stored, seen)),
                StandbyEffect::Read => {
                    let read = store.read();
                    tasks.spawn(async { Event::Read(read.await) })
                }
                StandbyEffect::InspectBrokers(brokers) => {
                    tasks.spawn(survey(context.clone(), brokers))
                }
                StandbyEffect::Check(address, number) => {
                    holder.take_if(|(known, _)| *known != address);
                    // An address that was never among the coordinators' may be the original's.
                    let coordinators = context.own.coordinators();
                    if holder.is_none() && !coordinators.contains(&address) {
                        if coordinators.contains(&context.options.listen) {
                            standby.handle_check(
                                context.now(),
                                address,
                                number,
                                CheckOutcome::Refused,
                            );
                        }
                        continue;
                    }
                    let (_, channel) = holder.get_or_insert_with(|| {
                        tracing::info!(%address, "watching the holder of the term");
                        tripwires.abort_all();
                        (
                            address,
                            context.dial(address, PeerRole::Coordinator, TrafficClass::HealthCheck),
                        )
                    });
                    let mut client = CoordinatorHealthClient::new(channel.clone());
                    let limit = context.check_timeout();
                    tasks.spawn(async move {
                        let request = CoordinatorCheckRequest {
                            version: RELEASE.to_owned(),
                            max_format_level: FormatLevel::NEWEST.0,
                        };
                        let answer = async { Ok(client.check(request).await?.map(standing)) };
                        Event::Checked(address, number, outcome(limit, answer).await)
                    })
                }
            };
        }
        if standby.wants_peers() {
            standby.handle_peers(&context.own.coordinators());
        }
        tokio::select! {
            biased;
            Some(ended) = tasks.join_next() => match joined(ended) {
                Some(Event::Read(stored)) => standby.handle_read(context.now(), stored?),
                Some(Event::Surveyed(seen)) => standby.handle_broker_infos(context.now(), seen),
                Some(Event::Checked(address, number, Some(outcome))) => {
                    if matches!(outcome, CheckOutcome::Responded(_)) && tripwires.is_empty() {
                        tripwires.spawn(tripwire(address, context.interval()));
                    }
                    standby.handle_check(context.now(), address, number, outcome);
                }
                Some(Event::Checked(_, _, None)) | None => {}
            },
            Some(_) = tripwires.join_next() => standby.handle_disconnect(context.now()),
            Some((request, responder)) = calls.recv() => {
                if let Request::Register(registration) = request {
                    let broker = registration.broker;
                    standby.handle_registering_broker(broker.id, broker.peer_address);
                }
                let _ = responder.send(Err(Rejection::NotActive));
            }
            () = context.sleep_until(standby.next_poll(context.now())) => {}
        }
    }
}

async fn survey(context: Arc<Context>, brokers: Vec<SocketAddr>) -> Event {
    let inspect = async |address| {
        let mut link = BrokerLink::new(&context, address);
        timeout(context.interval(), link.inspect(false)).await.ok()?.ok()
    };
    Event::Surveyed(
        join_all(brokers.into_iter().map(inspect)).await.into_iter().flatten().collect(),
    )
}
