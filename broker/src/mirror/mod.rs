//! Mirrors: each leader copies its partitions from the source, and one broker, the steward, follows
//! the source's topics and groups and says when a promotion may take effect.

mod copier;
mod gaps;
mod groups;
mod lane;
mod positions;
mod promotion;
mod seal;
mod source;
mod steward;
mod survey;
mod throttle;

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;
use std::sync::Arc;

use millrace_ids::{BrokerId, PartitionId};
use millrace_metadata::ClusterState;
use millrace_metadata::mirror::{Mirror, NameFilter, Phase};
use millrace_metrics::catalog::mirror::{FETCHED_BYTES, PAUSED, TOPIC_LAG_RECORDS};
use millrace_metrics::{Counter, Page};
use millrace_rpc::proto::inspect_mirror_response::partition::SourceState;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

pub(crate) use positions::serve_inspect;

use crate::node::Node;
use crate::replication::Bucket;
use source::Source;

#[derive(Debug, Default)]
pub(crate) struct Mirrors {
    running: Mutex<BTreeMap<String, Arc<Running>>>,
    scan_memory: gaps::ScanMemory,
}

/// One revision of a mirror, on this broker.
#[derive(Debug)]
struct Running {
    mirror: Arc<Mirror>,
    topics: NameFilter,
    groups: NameFilter,
    source: Source,
    /// Of the partitions that are copied here.
    standings: Mutex<HashMap<PartitionId, SourceState>>,
    scans: gaps::Scans,
    /// By topic, while this broker is the steward.
    lags: Mutex<Vec<(Arc<str>, u64)>>,
    throttle: Mutex<Bucket>,
    fetched_bytes: Arc<Counter>,
    outdated: CancellationToken,
}

/// Runs each mirror as the state has it.
pub(crate) async fn supervise(node: Arc<Node>, credentials: Option<PathBuf>) {
    node.spawn(seal::abort_what_was_left_open(node.clone()));
    let mut states = node.state.subscribe();
    node.await_state(|state| node.member(state).is_some()).await;
    loop {
        let state = states.borrow_and_update().clone();
        node.mirrors.align(&node, &state, credentials.as_ref());
        // The sender is ours, so the channel cannot close.
        _ = states.changed().await;
    }
}

impl Mirrors {
    pub(crate) fn report(&self, broker: BrokerId, page: &mut Page) {
        let all = self.running.lock().clone();
        for (name, running) in all {
            page.counter(FETCHED_BYTES, [&broker, &name], running.fetched_bytes.get() as f64);
            page.gauge(PAUSED, [&broker, &name], (running.mirror.phase() == Phase::Paused).into());
            for (topic, records) in running.lags.lock().iter() {
                page.gauge(TOPIC_LAG_RECORDS, [&name, topic], *records as f64);
            }
        }
    }

    fn get(&self, name: &str) -> Option<Arc<Running>> {
        self.running.lock().get(name).cloned()
    }

    fn align(&self, node: &Arc<Node>, state: &ClusterState, credentials: Option<&PathBuf>) {
        let mut all = self.running.lock();
        let is_outdated =
            |name: &String, it: &mut Arc<Running>| state.mirror(name) != Some(&it.mirror);
        let outdated = BTreeMap::from_iter(all.extract_if(.., is_outdated));
        outdated.values().for_each(|it| it.outdated.cancel());
        for mirror in state.mirrors().filter(|it| it.phase() != Phase::Promoted) {
            all.entry(mirror.name.clone()).or_insert_with(|| {
                let fetched_bytes = outdated.get(&mirror.name).map(|it| it.fetched_bytes.clone());
                Running::start(node, mirror, credentials, fetched_bytes.unwrap_or_default())
            });
        }
    }
}

impl Running {
    fn start(
        node: &Arc<Node>,
        mirror: &Arc<Mirror>,
        credentials: Option<&PathBuf>,
        fetched_bytes: Arc<Counter>,
    ) -> Arc<Running> {
        let running = Arc::new(Running {
            mirror: mirror.clone(),
            // The coordinator has compiled them.
            topics: NameFilter::new(mirror.topics.as_ref()).unwrap_or_default(),
            groups: NameFilter::new(mirror.groups.as_ref()).unwrap_or_default(),
            source: Source::new(node.id, mirror.clone(), credentials.cloned()),
            standings: Mutex::default(),
            scans: gaps::Scans::default(),
            lags: Mutex::default(),
            throttle: Mutex::default(),
            fetched_bytes,
            outdated: CancellationToken::new(),
        });
        node.spawn_until(&running.outdated, steward::tend(node.clone(), running.clone()));
        if mirror.phase() != Phase::Paused {
            node.spawn_until(&running.outdated, copier::copy(node.clone(), running.clone()));
        }
        running
    }

    /// That a partition has diverged is never forgotten here.
    fn note(&self, partition: PartitionId, standing: SourceState) {
        let mut standings = self.standings.lock();
        if !matches!(standings.get(&partition), Some(SourceState::Diverged(_))) {
            standings.insert(partition, standing);
        }
    }
}
