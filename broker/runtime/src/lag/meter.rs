//! Chooses the groups to measure, and reports their lag as metrics.

use std::sync::Arc;
use std::time::Duration;

use millrace_ids::{Offset, PartitionId, Timestamp};
use millrace_lag::{Lag, LagVerdict};
use millrace_metadata::ClusterState;
use millrace_metrics::Page;
use millrace_metrics::catalog::broker::OMITTED;
use millrace_metrics::catalog::group::*;

use super::locator::MAX_MEASURED_OFFSETS;
use super::offset_lookup::{CommittedOffset, Locations, OffsetLookup};
use crate::clock::BrokerClock;
use crate::groups::{GroupCoordinator, GroupCoordinators};
use crate::metadata_cache::MetadataCache;

const MAX_GROUPS: usize = 1000;
/// The most offsets that get series of their own, over all groups together.
const MAX_SHOWN_OFFSETS: usize = 5000;

#[derive(Debug)]
pub(crate) struct LagMeter {
    pub(crate) clock: Arc<BrokerClock>,
    pub(crate) metadata: Arc<MetadataCache>,
    pub(crate) groups: Arc<GroupCoordinators>,
    pub(crate) lookup: OffsetLookup,
}

#[derive(Default)]
struct Selection {
    groups: Vec<Group>,
    omitted_groups: usize,
    omitted_offsets: usize,
}

struct Group {
    id: String,
    has_members: bool,
    positions: Vec<Position>,
}

/// A group's committed offset in one partition.
struct Position {
    topic: String,
    committed: CommittedOffset,
    unchanged_since: Timestamp,
}

impl LagMeter {
    pub(crate) async fn report(&self, page: &mut Page) {
        let Selection { groups, omitted_groups, mut omitted_offsets } = self.select_groups().await;
        let offsets =
            groups.iter().flat_map(|group| &group.positions).map(|position| position.committed);
        let locations = self.lookup.locate(offsets.collect()).await;
        let mut shown_offsets = 0;
        for group in &groups {
            let is_shown = shown_offsets + group.positions.len() <= MAX_SHOWN_OFFSETS;
            *(if is_shown { &mut shown_offsets } else { &mut omitted_offsets }) +=
                group.positions.len();
            group.report(&locations, self.clock.timestamp(), is_shown, page);
            tokio::task::consume_budget().await;
        }
        let broker = self.metadata.broker_id();
        page.gauge(OMITTED, [&broker, &"group"], omitted_groups as f64);
        page.gauge(OMITTED, [&broker, &"group_partition"], omitted_offsets as f64);
    }

    /// Groups with members come first, so that abandoned groups do not crowd them out. Then they go by name.
    async fn select_groups(&self) -> Selection {
        let (partitions, mut candidates) = (self.groups.all(), Vec::new());
        for (index, partition) in partitions.iter().enumerate() {
            partition.peek(|coordinator| {
                for (id, has_members, offset_count) in coordinator.groups_with_offsets() {
                    candidates.push((!has_members, id.to_owned(), offset_count, index));
                }
            });
            tokio::task::yield_now().await;
        }
        candidates.sort_unstable();
        let image = self.metadata.image();
        let (mut selection, mut measured_offsets) = (Selection::default(), 0);
        for (is_empty, id, offset_count, index) in candidates {
            if selection.groups.len() == MAX_GROUPS
                || measured_offsets + offset_count > MAX_MEASURED_OFFSETS
            {
                selection.omitted_groups += 1;
                selection.omitted_offsets += offset_count;
                continue;
            }
            measured_offsets += offset_count;
            let positions = partitions[index]
                .peek(|coordinator| positions_of(coordinator, &id, &image))
                .unwrap_or_default();
            if !positions.is_empty() {
                selection.groups.push(Group { id, has_members: !is_empty, positions });
            }
            tokio::task::consume_budget().await;
        }
        selection
    }
}

fn positions_of(
    coordinator: &GroupCoordinator,
    group: &str,
    image: &ClusterState,
) -> Vec<Position> {
    let offsets = coordinator.offsets(group, None, None, image).unwrap_or_default();
    // A negative offset is how clients say that there is none.
    let committed = offsets.into_iter().filter(|(_, committed)| committed.offset >= 0);
    let positions = committed.filter_map(|(named, committed)| {
        let partition = PartitionId { topic: image.topic_by_name(&named.0)?.id, index: named.1 };
        let unchanged_since = coordinator.offset_unchanged_since(group, &named)?;
        Some(Position {
            topic: named.0,
            committed: (partition, Offset(committed.offset)),
            unchanged_since,
        })
    });
    positions.collect()
}

impl Group {
    fn report(&self, locations: &Locations, now: Timestamp, is_shown: bool, page: &mut Page) {
        let id = &self.id;
        let elapsed_since =
            |then: i64| Duration::from_millis(now.0.saturating_sub(then).max(0) as u64);
        let seconds = |lag: &Lag| lag.age.unwrap_or_default().as_secs_f64();
        // The partitions whose lag is known in records, and those whose lag is also known in time.
        let (mut counted, mut timed) = (Vec::new(), Vec::new());
        for Position { topic, committed, unchanged_since } in &self.positions {
            let (index, committed_offset) = (&committed.0.index, committed.1);
            if is_shown {
                page.gauge(PARTITION_OFFSET, [id, topic, index], committed_offset.0 as f64);
            }
            let Some(location) = locations.get(committed) else { continue };
            let lag = Lag {
                committed_offset,
                log_start_offset: Offset(location.log_start_offset),
                high_watermark: Offset(location.high_watermark),
                // A record without a timestamp is never late.
                age: location.timestamp.map(|timestamp| {
                    if timestamp < 0 { Duration::ZERO } else { elapsed_since(timestamp) }
                }),
                unchanged_for: Some(elapsed_since(unchanged_since.0)),
                has_members: self.has_members,
            };
            let is_timed = location.is_at_end || lag.age.is_some();
            counted.push(lag);
            timed.extend(is_timed.then_some(lag));
            if is_shown {
                page.gauge(PARTITION_LAG_RECORDS, [id, topic, index], lag.records() as f64);
                page.gauge(PARTITION_LEAD_RECORDS, [id, topic, index], lag.lead() as f64);
            }
            if is_shown && is_timed {
                page.gauge(PARTITION_LAG_SECONDS, [id, topic, index], seconds(&lag));
                page.gauge(PARTITION_VERDICT, [id, topic, index, &lag.verdict().name()], 1.0);
            }
        }
        page.gauge(UNMEASURED, [id], (self.positions.len() - timed.len()) as f64);
        if let Some(lead) = counted.iter().map(Lag::lead).min() {
            page.gauge(LEAD_RECORDS, [id], lead as f64);
            page.gauge(LAG_RECORDS, [id], counted.iter().map(|lag| lag.records() as f64).sum());
        }
        if let Some(worst) = timed.iter().map(Lag::verdict).max() {
            page.gauge(LAG_SECONDS, [id], timed.iter().map(seconds).fold(0.0, f64::max));
            for verdict in LagVerdict::ALL {
                page.gauge(VERDICT, [id, &verdict.name()], (verdict == worst).into());
            }
        }
    }
}
