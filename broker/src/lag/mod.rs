//! The lag of the groups that this broker coordinates. It is measured only when a scrape asks.

mod locate;
mod survey;

use std::sync::Arc;
use std::time::Duration;

use millrace_ids::{Offset, PartitionId, Timestamp};
use millrace_lag::{Lag, LagVerdict};
use millrace_metadata::ClusterState;
use millrace_metrics::Page;
use millrace_metrics::catalog::broker::{OMITTED, UNREADABLE_COORDINATOR_PARTITIONS};
use millrace_metrics::catalog::group::*;

pub(crate) use locate::serve_locate;
pub(crate) use survey::Memo;

use crate::node::Node;
use crate::shards::{Groups, all_seats};
use survey::{Locations, Place};

const MAX_GROUPS: usize = 1000;
/// The offsets of all groups together that are measured, and those that get series of their own.
const MAX_MEASURED_OFFSETS: usize = 50_000;
const MAX_SHOWN_OFFSETS: usize = 5000;

struct Group {
    id: String,
    has_members: bool,
    marks: Vec<Mark>,
}

/// Where a group stands in one partition.
struct Mark {
    topic: String,
    place: Place,
    since: Timestamp,
}

pub(crate) async fn report(node: &Arc<Node>, page: &mut Page) {
    let (groups, omitted_groups, mut omitted_offsets) = choose(node).await;
    let places = groups.iter().flat_map(|group| &group.marks).map(|mark| mark.place);
    let locations = survey::locate(node, places.collect()).await;
    let mut room = MAX_SHOWN_OFFSETS;
    for group in &groups {
        let is_shown = take(&mut room, group.marks.len());
        omitted_offsets += if is_shown { 0 } else { group.marks.len() };
        group.report(&locations, node.clock.wall(), is_shown, page);
        tokio::task::consume_budget().await;
    }
    page.gauge(OMITTED, [&node.id, &"group"], omitted_groups as f64);
    page.gauge(OMITTED, [&node.id, &"group_partition"], omitted_offsets as f64);
    for (topic, count) in node.shards.unreadable_partitions() {
        page.gauge(UNREADABLE_COORDINATOR_PARTITIONS, [&node.id, &topic], count as f64);
    }
}

/// Those with members first, so that abandoned groups do not crowd them out, and then by name. Also
/// returns how many groups, and how many offsets, are left over.
async fn choose(node: &Arc<Node>) -> (Vec<Group>, usize, usize) {
    let (seats, mut candidates) = (all_seats::<Groups>(node), Vec::new());
    for (at, seat) in seats.iter().enumerate() {
        seat.glance(node, |shard| {
            let readers = shard.groups_with_offsets();
            candidates.extend(readers.map(|(id, has, count)| (!has, id.to_owned(), count, at)));
        });
        tokio::task::yield_now().await;
    }
    candidates.sort_unstable();
    let (state, mut room) = (node.state(), MAX_MEASURED_OFFSETS);
    let (mut groups, mut omitted_groups, mut omitted_offsets) = (Vec::new(), 0, 0);
    for (is_empty, id, count, at) in candidates {
        if groups.len() == MAX_GROUPS || !take(&mut room, count) {
            omitted_groups += 1;
            omitted_offsets += count;
            continue;
        }
        let marks = seats[at].glance(node, |shard| marks(shard, &id, &state));
        let marks = marks.filter(|it| !it.is_empty());
        groups.extend(marks.map(|marks| Group { id, has_members: !is_empty, marks }));
        tokio::task::consume_budget().await;
    }
    (groups, omitted_groups, omitted_offsets)
}

/// A negative offset is how clients say that there is none.
fn marks(shard: &Groups, id: &str, state: &ClusterState) -> Vec<Mark> {
    let offsets = shard.offsets(id, None, None, state).unwrap_or_default();
    let marks = offsets.into_iter().filter(|(_, it)| it.offset >= 0).filter_map(|(named, it)| {
        let partition = PartitionId { topic: state.topic_by_name(&named.0)?.id, index: named.1 };
        let since = shard.offset_unchanged_since(id, &named)?;
        Some(Mark { topic: named.0, place: (partition, Offset(it.offset)), since })
    });
    marks.collect()
}

fn take(room: &mut usize, count: usize) -> bool {
    room.checked_sub(count).map(|left| *room = left).is_some()
}

impl Group {
    fn report(&self, locations: &Locations, now: Timestamp, is_shown: bool, page: &mut Page) {
        let ago = |then: i64| Duration::from_millis(now.0.saturating_sub(then).max(0) as u64);
        let seconds = |lag: &Lag| lag.age.unwrap_or_default().as_secs_f64();
        // Those whose offsets are known, and those whose age is too.
        let (id, mut counted, mut timed) = (&self.id, Vec::new(), Vec::new());
        for Mark { topic, place: place @ (partition, committed), since } in &self.marks {
            let index = &partition.index;
            if is_shown {
                page.gauge(PARTITION_OFFSET, [id, topic, index], committed.0 as f64);
            }
            let Some(found) = locations.get(place) else { continue };
            let lag = Lag {
                committed_offset: *committed,
                log_start_offset: Offset(found.log_start_offset),
                high_watermark: Offset(found.high_watermark),
                // A record without a timestamp is never late.
                age: found.timestamp.map(|it| if it < 0 { Duration::ZERO } else { ago(it) }),
                unchanged_for: Some(ago(since.0)),
                has_members: self.has_members,
            };
            let is_timed = found.is_at_end || lag.age.is_some();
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
        page.gauge(UNMEASURED, [id], (self.marks.len() - timed.len()) as f64);
        if let Some(lead) = counted.iter().map(Lag::lead).min() {
            page.gauge(LEAD_RECORDS, [id], lead as f64);
            page.gauge(LAG_RECORDS, [id], counted.iter().map(|it| it.records() as f64).sum());
        }
        if let Some(worst) = timed.iter().map(Lag::verdict).max() {
            page.gauge(LAG_SECONDS, [id], timed.iter().map(seconds).fold(0.0, f64::max));
            for verdict in LagVerdict::ALL {
                page.gauge(VERDICT, [id, &verdict.name()], (verdict == worst).into());
            }
        }
    }
}
