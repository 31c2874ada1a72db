//! Fetch, with long polling.

mod cursor;
mod session;

use std::collections::BTreeSet;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use cursor::{Cursor, Tally};
use futures::future::OptionFuture;
use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::FetchRequest;
use millrace_ids::{BrokerId, TopicId};
use millrace_kafka_wire::request::TopicRef;
use millrace_kafka_wire::response::{FetchResponse, FetchedPartition, FetchedTopic};
use millrace_metadata::ClusterState;
use millrace_metadata::access::Operation;
use millrace_metadata::settings::ClusterSettings;
use session::{Session, Wanted};
use tokio::sync::Notify;
use tokio::time::{Instant, sleep_until};

use super::budget::{Budget, Share};
use super::caller::Caller;
use super::dispatch::Call;
use super::{lookup, millis};
use crate::memory::{ELEMENT_BYTES, MAX_NETWORK_BYTES};
use crate::node::Node;

/// The most records in one answer, whatever the client allows, unless one batch is larger.
const MAX_RESPONSE_BYTES: usize = 16 << 20;
/// A parked request holds memory that others may need.
const MAX_WAIT: Duration = Duration::from_secs(60);
pub(super) const READ_COMMITTED: i8 = 1;

/// What a connection keeps between fetches.
pub(super) struct Fetcher {
    wake: Arc<Notify>,
    session: Option<Session>,
    budget: Budget,
}

/// A fetch's parts of the budgets.
pub(super) struct Shares<'a> {
    /// Given up before a long poll.
    pub(super) request: Option<Share>,
    /// Empty at first, and then as large as the records.
    pub(super) answer: &'a mut Share,
}

impl Fetcher {
    pub(super) fn new(budget: Budget) -> Fetcher {
        Fetcher { wake: Arc::default(), session: None, budget }
    }

    /// Waits for `min_bytes` until the request's deadline, or until `give_up`.
    pub(super) async fn fetch(
        &mut self,
        call: Call<'_>,
        request: FetchRequest,
        shares: Shares<'_>,
        give_up: impl Future<Output = ()>,
    ) -> FetchResponse {
        let version = call.head.version;
        let mut session = match Session::resume(&mut self.session, &self.budget, version, &request)
        {
            Ok(session) => session,
            Err(code) => return FetchResponse { error: Some(code), ..FetchResponse::default() },
        };
        let fetched = self.gather(call, request, &session.wanted, shares, give_up).await;
        let mut response = respond(call.node, call.caller, session.sift(fetched));
        if let Some(id) = session.id() {
            (response.session_id, self.session) = (id, Some(session));
        }
        response
    }

    async fn gather<'w>(
        &self,
        Call { node, head, caller }: Call<'_>,
        request: FetchRequest,
        wanted: &'w [Wanted],
        mut shares: Shares<'_>,
        give_up: impl Future<Output = ()>,
    ) -> Vec<FetchedPartition> {
        let (start, max_wait) = (Instant::now(), millis(request.max_wait_ms).min(MAX_WAIT));
        let (min_bytes, max_bytes) = (size(request.min_bytes), size(request.max_bytes));
        let state = node.state();
        // Brokers do not fetch this way, but tools pose as them, and need the right that Kafka asks.
        let is_replica = request.replica_id.0.max(request.replica_state.replica_id.0) >= 0;
        let as_replica = is_replica.then(|| caller.on_cluster(Operation::ClusterAction));
        let mut last = None;
        let open = |Wanted { topic, asked, .. }: &'w Wanted| {
            let known = last.filter(|&(named, _)| named == topic).map(|(_, found)| found);
            let found = known.unwrap_or_else(|| match as_replica {
                None => lookup::allowed(&state, caller, Operation::Read, topic),
                Some(Ok(())) => lookup::topic(&state, topic),
                Some(Err(_)) => Err(Code::TopicAuthorizationFailed),
            });
            last = Some((topic, found));
            let hosted = lookup::replica(node, found, asked.partition);
            Cursor::new(hosted, asked, request.isolation_level == READ_COMMITTED)
        };
        let mut cursors: Vec<Cursor> = wanted.iter().map(open).collect();
        let mut tally = Tally {
            version: head.version,
            nearer: nearer_brokers(node, caller, &state, &request.rack_id),
            size_bytes: 0,
            planned_bytes: 0,
            max_bytes: 0,
            share: shares.answer,
            lacking_bytes: None,
            is_pressing: cursors.is_empty() || cursors.iter().any(|it| it.fetched.error.is_some()),
        };
        drop((state, request));
        tally.share.start_pace();
        let (mut give_up, mut granted_bytes) = (pin!(give_up), None);
        // What the partitions of a large request hold during a long poll.
        let mut parked = None;
        let mut time_up = pin!(sleep_until(start + max_wait));
        loop {
            let fair_bytes = || fair_response_bytes(tally.share.budget());
            tally.max_bytes = max_bytes.min(granted_bytes.take().unwrap_or_else(fair_bytes));
            cursor::gather(&mut cursors, node, &self.wake, &mut tally).await;
            tally.share.resize(tally.size_bytes);
            if let Some(lacking_bytes) = tally.lacking_bytes.take() {
                if tally.size_bytes > 0 || tally.is_pressing {
                    break;
                }
                // Past the client's own wait, or it would lose its place each time.
                let mut claim = tally.share.budget().claim(lacking_bytes);
                *tally.share = tokio::select! {
                    biased;
                    share = claim.granted() => share,
                    () = sleep_until(start + MAX_WAIT) => break,
                    () = &mut give_up => break,
                };
                granted_bytes = Some(tally.share.size_bytes());
                continue;
            } else if tally.size_bytes >= min_bytes || tally.is_pressing || max_wait.is_zero() {
                break;
            }
            if let Some(request_share) = shares.request.take() {
                parked = request_share.into_companion();
                if let Some(share) = &mut parked {
                    share.resize(share.size_bytes().min(2 * wanted.len() * ELEMENT_BYTES));
                }
            }
            tokio::select! {
                biased;
                () = &mut time_up => break,
                () = &mut give_up => break,
                () = tally.share.stalled() => break,
                Some(()) = OptionFuture::from(parked.as_ref().map(Share::stalled)) => break,
                () = self.wake.notified() => {}
            }
        }
        cursors.into_iter().map(|cursor| cursor.fetched).collect()
    }
}

/// Responses shrink as their budget fills. A small budget is divided more finely, so that it is
/// enough for about as many consumers.
fn fair_response_bytes(budget: &Budget) -> usize {
    let capacity_bytes = budget.capacity_bytes();
    let divisor = (8 * MAX_NETWORK_BYTES / capacity_bytes).min(32);
    (budget.free_bytes() / divisor).clamp(capacity_bytes / 256, MAX_RESPONSE_BYTES)
}

/// The brokers in the client's rack, unless this is one of them (KIP-392).
fn nearer_brokers(node: &Node, caller: &Caller, state: &ClusterState, rack: &str) -> Vec<BrokerId> {
    if rack.is_empty()
        || state.rack(node.id) == Some(rack)
        || !ClusterSettings::resolve(state.spec()).fetch_from_follower
    {
        return Vec::new();
    }
    let reachable =
        state.brokers().filter(|it| state.advertised_address(it, &caller.listener.name).is_some());
    reachable.map(|broker| broker.id).filter(|&id| state.rack(id) == Some(rack)).collect()
}

fn respond(
    node: &Node,
    caller: &Caller,
    partitions: Vec<(TopicRef, FetchedPartition)>,
) -> FetchResponse {
    let (state, mut leaders) = (node.state(), BTreeSet::new());
    let mut topics = Vec::<FetchedTopic>::new();
    for (named, mut partition) in partitions {
        if matches!(partition.error, Some(Code::NotLeaderOrFollower | Code::FencedLeaderEpoch)) {
            partition.current_leader = lookup::leader(node, &state, &named, partition.index);
            leaders.extend(partition.current_leader.map(|(leader, _)| leader));
        }
        let (name, id) = match named {
            TopicRef::Name(name) => (name, TopicId(0)),
            TopicRef::Id(id) => (Default::default(), id),
        };
        match topics.last_mut().filter(|last| (&last.name, last.id) == (&name, id)) {
            Some(last) => last.partitions.push(partition),
            None => topics.push(FetchedTopic { name, id, partitions: vec![partition] }),
        }
    }
    let endpoints =
        leaders.into_iter().filter_map(|it| lookup::endpoint(&state, caller, it)).collect();
    FetchResponse { topics, node_endpoints: endpoints, ..FetchResponse::default() }
}

fn size(stated: i32) -> usize {
    stated.max(0) as usize
}
