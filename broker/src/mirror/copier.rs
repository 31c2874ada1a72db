//! Which partitions this broker copies, and from which of the source's brokers.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use millrace_ids::{LeaderEpoch, PartitionId};
use millrace_kafka_client::raw::FetchTarget;
use millrace_kafka_client::{Client, Metadata, TopicPartition};
use millrace_metadata::ClusterState;
use millrace_metadata::mirror::{Kind, MirrorOrigin, Problem};
use millrace_rpc::proto::inspect_mirror_response::partition::SourceState;
use tokio::sync::Notify;
use tokio::time::sleep;
use tokio_util::sync::{CancellationToken, DropGuard};

use super::Running;
use super::lane::{Lane, Route};
use super::source::problem;
use crate::node::Node;

/// Finds a leader that has fallen silent sooner than a fetch would time out.
const REFRESH_AFTER: Duration = Duration::from_secs(5);
const MIN_PAUSE: Duration = Duration::from_millis(200);

/// A partition that this broker leads.
struct Led {
    id: PartitionId,
    epoch: LeaderEpoch,
    named: TopicPartition,
    origin: MirrorOrigin,
}

type Surveyed = Result<(Arc<Client>, Arc<Metadata>), Problem>;

pub(super) async fn copy(node: Arc<Node>, running: Arc<Running>) {
    let (mut states, stale) = (node.state.subscribe(), Arc::new(Notify::new()));
    // By the address of the source's broker.
    let mut lanes = BTreeMap::<String, (Vec<Route>, Arc<Client>, DropGuard)>::new();
    let mut last_good = None;
    loop {
        let led = led(&node, &running, &states.borrow_and_update().clone());
        let ids = BTreeSet::from_iter(led.iter().map(|it| it.id));
        running.standings.lock().retain(|id, _| ids.contains(id));
        running.scans.retain(&ids);
        if led.is_empty() {
            lanes.clear();
            _ = states.changed().await;
            continue;
        }
        let surveyed = survey(&running, &led).await;
        last_good = surveyed.clone().ok().or(last_good);
        let mut wanted = BTreeMap::<String, Vec<Route>>::new();
        for it in &led {
            let routed = last_good.as_ref().map(|(_, metadata)| route(metadata, it));
            match (routed, &surveyed) {
                (Some(Ok((leader, route))), _) => wanted.entry(leader).or_default().push(route),
                (_, Err(problem)) => running.note(it.id, SourceState::Problem(problem.clone())),
                (Some(Err(problem)), _) => running.note(it.id, SourceState::Problem(problem)),
                (None, Ok(_)) => unreachable!("a good survey is the last good one"),
            }
        }
        if let Some((client, metadata)) = &last_good {
            lanes.retain(|leader, (routes, used, _)| {
                wanted.get(leader) == Some(routes) && Arc::ptr_eq(used, client)
            });
            for (leader, routes) in wanted {
                lanes.entry(leader).or_insert_with_key(|leader| {
                    let lane = Lane {
                        node: node.clone(),
                        running: running.clone(),
                        client: client.clone(),
                        metadata: metadata.clone(),
                        leader: leader.clone(),
                        stale: stale.clone(),
                    };
                    let ended = CancellationToken::new();
                    node.spawn_until(&ended, lane.run(routes.clone()));
                    (routes, client.clone(), ended.drop_guard())
                });
            }
        }
        sleep(MIN_PAUSE).await;
        let is_whole = lanes.values().map(|(routes, ..)| routes.len()).sum::<usize>() == led.len();
        tokio::select! {
            () = sleep(if is_whole { REFRESH_AFTER } else { MIN_PAUSE * 4 }) => {}
            () = stale.notified() => {}
            _ = states.changed() => {}
        }
    }
}

fn led(node: &Node, running: &Running, state: &ClusterState) -> Vec<Led> {
    let held = state.topics_mirrored_by(&running.mirror.name);
    let copied = held
        .filter(|(it, origin)| origin.stop_reason.is_none() && running.topics.matches(&it.name));
    let led = copied.flat_map(|(topic, origin)| {
        let ours = topic.partitions_by_id().filter(|(_, it)| it.leader == Some(node.id));
        ours.map(move |(id, partition)| Led {
            id,
            epoch: partition.leader_epoch,
            named: TopicPartition { topic: topic.name.clone(), index: id.index },
            origin: origin.clone(),
        })
    });
    led.collect()
}

async fn survey(running: &Running, led: &[Led]) -> Surveyed {
    let client = running.source.client().await?;
    let mut names = Vec::from_iter(led.iter().map(|it| it.named.topic.to_string()));
    names.dedup();
    let metadata = client.metadata(Some(&names), false).await.map_err(|error| problem(&error))?;
    Ok((client, Arc::new(metadata)))
}

fn route(metadata: &Metadata, led: &Led) -> Result<(String, Route), Problem> {
    let leader = metadata.leader(&led.named).map_err(|error| problem(&error))?;
    let topic = metadata.topic(&led.named.topic).map_err(|error| problem(&error))?;
    let id = topic.id.map(|id| id.to_string()).unwrap_or_default();
    // The steward says which of the two it is.
    if metadata.cluster_id.as_deref().unwrap_or_default() != led.origin.source_cluster_id
        || led.origin.is_recreated(&id)
    {
        return Err(Kind::Passing.with_message(format!("{} is another at the source", led.named)));
    }
    let leader_epoch = topic.partitions[led.named.index as usize].leader_epoch;
    let source = FetchTarget { partition: led.named.clone(), topic_id: topic.id, leader_epoch };
    Ok((leader.to_owned(), Route { id: led.id, epoch: led.epoch, source }))
}
