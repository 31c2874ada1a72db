//! Asks the partitions' leaders where committed offsets are in their logs, with one call to each leader.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use millrace_ids::{BrokerId, Moment, Offset, PartitionId};
use millrace_rpc::proto::locate_response::Location;
use millrace_rpc::proto::{LocateRequest, locate_request};
use parking_lot::Mutex;

use super::locator::{OffsetLocator, READ_TIME};
use crate::peers::Peers;

/// This is well within the time that a scrape has.
const CALL_TIMEOUT: Duration = READ_TIME.saturating_add(Duration::from_secs(1));
/// Compaction may remove a record without notice, so its timestamp is cached only for this long.
const CACHE_LIFETIME: Duration = Duration::from_secs(300);

pub(super) type CommittedOffset = (PartitionId, Offset);
/// This lacks the offsets whose leaders did not respond.
pub(super) type Locations = BTreeMap<CommittedOffset, Location>;

#[derive(Debug)]
pub(crate) struct OffsetLookup {
    local: Arc<OffsetLocator>,
    peers: Arc<Peers>,
    /// The timestamps that the last scrape found, so that a group whose offsets do not change costs no read.
    cache: Mutex<BTreeMap<CommittedOffset, CachedTimestamp>>,
}

#[derive(Clone, Copy, Debug)]
struct CachedTimestamp {
    timestamp: i64,
    /// The offset at which the search for the record began.
    searched_from: i64,
    cached_at: Moment,
}

impl OffsetLookup {
    pub(crate) fn new(local: Arc<OffsetLocator>, peers: Arc<Peers>) -> OffsetLookup {
        OffsetLookup { local, peers, cache: Mutex::default() }
    }

    pub(super) async fn locate(&self, offsets: BTreeSet<CommittedOffset>) -> Locations {
        let (image, now) = (self.local.metadata.image(), self.local.runtime.now());
        let mut cached = mem::take(&mut *self.cache.lock());
        // If retention has overtaken the group, it will soon remove the cached record too.
        cached.retain(|(_, offset), entry| {
            entry.searched_from == offset.0 && now.since(entry.cached_at) < CACHE_LIFETIME
        });
        let mut by_leader = BTreeMap::<BrokerId, Vec<CommittedOffset>>::new();
        for committed in offsets {
            if let Some(leader) =
                image.partition(committed.0).and_then(|partition| partition.leader)
            {
                by_leader.entry(leader).or_default().push(committed);
            }
        }
        let calls =
            by_leader.into_iter().map(|(leader, offsets)| {
                let encoded = offsets.iter().map(|committed| locate_request::GroupOffset {
                    partition: Some(committed.0.into()),
                    offset: committed.1.0,
                    wants_record: !cached.contains_key(committed),
                });
                let request = LocateRequest {
                    cluster_id: image.id().map(Into::into),
                    offsets: encoded.collect(),
                };
                async move {
                    offsets.into_iter().zip(self.call(leader, request).await.unwrap_or_default())
                }
            });
        let responses = join_all(calls).await.into_iter().flatten();
        let mut locations: Locations =
            responses.filter(|(_, location)| location.is_leader).collect();
        let mut cache = self.cache.lock();
        for (committed, location) in
            locations.iter_mut().filter(|(_, location)| !location.is_at_end)
        {
            let searched_from = committed.1.0.max(location.log_start_offset);
            let fresh = location.timestamp.map(|timestamp| CachedTimestamp {
                timestamp,
                searched_from,
                cached_at: now,
            });
            if let Some(entry) = fresh.or_else(|| cached.remove(committed)) {
                location.timestamp = Some(entry.timestamp);
                cache.insert(*committed, CachedTimestamp { searched_from, ..entry });
            }
        }
        locations
    }

    async fn call(&self, leader: BrokerId, request: LocateRequest) -> Option<Vec<Location>> {
        if leader == self.local.metadata.broker_id() {
            return Some(self.local.serve(request).await.ok()?.locations);
        }
        let mut client = self.peers.client(self.local.metadata.image().broker(leader)?);
        let response =
            self.local.runtime.timeout(CALL_TIMEOUT, client.locate(request)).await.ok()?;
        Some(response.ok()?.into_inner().locations)
    }
}
