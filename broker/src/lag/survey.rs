//! Asking the partitions' leaders, with one call to each.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::mem;
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use millrace_ids::{BrokerId, Moment, Offset, PartitionId};
use millrace_rpc::proto::locate_response::Location;
use millrace_rpc::proto::{LocateRequest, locate_request};
use parking_lot::Mutex;

use super::locate::{READ_TIME, serve_locate};
use crate::node::Node;

/// Well within the time that a scrape has.
const CALL_TIMEOUT: Duration = READ_TIME.saturating_add(Duration::from_secs(1));
/// Compaction may remove a record, and nothing tells of that.
const MEMO_LIFE: Duration = Duration::from_secs(300);

pub(super) type Place = (PartitionId, Offset);
/// Without the places whose leaders did not answer.
pub(super) type Locations = HashMap<Place, Location>;

/// The timestamps that the last survey knew, so that a group that stands still costs no read.
#[derive(Debug, Default)]
pub(crate) struct Memo(Mutex<HashMap<Place, Noted>>);

#[derive(Clone, Copy, Debug)]
struct Noted {
    timestamp: i64,
    /// Where the search for the record began.
    from: i64,
    at: Moment,
}

pub(super) async fn locate(node: &Arc<Node>, places: BTreeSet<Place>) -> Locations {
    let (state, now, memo) = (node.state(), node.clock.now(), &node.metrics.first_unread.0);
    let mut noted = mem::take(&mut *memo.lock());
    // Unless retention has overtaken the group, and so will soon take that record too.
    noted.retain(|(_, offset), it| it.from == offset.0 && now.since(it.at) < MEMO_LIFE);
    let mut by_leader = BTreeMap::<BrokerId, Vec<Place>>::new();
    for place in places {
        if let Some(leader) = state.partition(place.0).and_then(|it| it.leader) {
            by_leader.entry(leader).or_default().push(place);
        }
    }
    let calls = by_leader.into_iter().map(|(leader, places)| {
        let asked = places.iter().map(|place| locate_request::GroupOffset {
            partition: Some(place.0.into()),
            offset: place.1.0,
            wants_record: !noted.contains_key(place),
        });
        let request =
            LocateRequest { cluster_id: state.id().map(Into::into), offsets: asked.collect() };
        async move { places.into_iter().zip(call(node, leader, request).await.unwrap_or_default()) }
    });
    let answers = join_all(calls).await.into_iter().flatten();
    let mut locations: Locations = answers.filter(|(_, found)| found.is_leader).collect();
    let mut memo = memo.lock();
    for (place, found) in locations.iter_mut().filter(|(_, found)| !found.is_at_end) {
        let from = place.1.0.max(found.log_start_offset);
        let read = found.timestamp.map(|timestamp| Noted { timestamp, from, at: now });
        if let Some(known) = read.or_else(|| noted.remove(place)) {
            found.timestamp = Some(known.timestamp);
            memo.insert(*place, Noted { from, ..known });
        }
    }
    locations
}

async fn call(node: &Arc<Node>, leader: BrokerId, request: LocateRequest) -> Option<Vec<Location>> {
    if leader == node.id {
        return Some(serve_locate(node, request).await.ok()?.locations);
    }
    let mut client = node.peers.client(node, node.state().broker(leader)?);
    let answer = tokio::time::timeout(CALL_TIMEOUT, client.locate(request)).await.ok()?;
    Some(answer.ok()?.into_inner().locations)
}
