//! Starts the tasks of each mirror in the metadata image, and restarts them when the mirror changes.

use std::collections::BTreeMap;
use std::sync::Arc;

use millrace_metadata::mirror::{Mirror, NameFilter, Phase};
use millrace_metrics::Counter;
use millrace_runtime::TaskScope;

use super::fetcher::Destination;
use super::fetcher_manager::FetcherManager;
use super::gaps::{GapFiller, ScanMemory};
use super::revision::{MirrorRevision, MirrorRevisions};
use super::source::{Source, SourceAccess};
use super::supervisor::MirrorSupervisor;
use super::throttle::FetchThrottle;
use crate::memory::MemoryBudgets;
use crate::metadata_cache::MetadataCache;
use crate::tier::RemoteReader;

#[derive(Debug)]
pub(crate) struct MirrorManager {
    pub(crate) tasks: TaskScope,
    pub(crate) metadata: Arc<MetadataCache>,
    pub(crate) revisions: Arc<MirrorRevisions>,
    pub(crate) source_access: SourceAccess,
    pub(crate) destination: Arc<Destination>,
    pub(crate) remote_reader: Arc<RemoteReader>,
    pub(crate) mirror_supervisor: Arc<MirrorSupervisor>,
    pub(crate) memory: MemoryBudgets,
}

struct RunningMirror {
    revision: Arc<MirrorRevision>,
    tasks: TaskScope,
}

impl MirrorManager {
    pub(crate) async fn run(self) {
        let scan_memory = ScanMemory::new(self.memory.limit_bytes);
        let mut running = BTreeMap::<String, RunningMirror>::new();
        let mut images = self.metadata.subscribe();
        self.metadata.wait_until_registered().await;
        loop {
            let image = images.borrow_and_update().clone();
            let outdated = BTreeMap::from_iter(running.extract_if(.., |name, running| {
                image.mirror(name) != Some(&running.revision.mirror)
            }));
            outdated.values().for_each(|previous| previous.tasks.cancel());
            for mirror in image.mirrors().filter(|mirror| mirror.phase() != Phase::Promoted) {
                running.entry(mirror.name.clone()).or_insert_with(|| {
                    let fetched_bytes = match outdated.get(&mirror.name) {
                        Some(previous) => previous.revision.throttle.fetched_bytes().clone(),
                        None => Arc::default(),
                    };
                    self.start(mirror, fetched_bytes, &scan_memory)
                });
            }
            let revisions =
                running.iter().map(|(name, running)| (name.clone(), running.revision.clone()));
            self.revisions.replace(revisions.collect());
            // An outdated revision holds connections to its source, so it must not outlast the wait.
            drop((outdated, image));
            _ = images.changed().await;
        }
    }

    fn start(
        &self,
        mirror: &Arc<Mirror>,
        fetched_bytes: Arc<Counter>,
        scan_memory: &ScanMemory,
    ) -> RunningMirror {
        let tasks = self.tasks.child();
        let revision = Arc::new(MirrorRevision {
            mirror: mirror.clone(),
            // The coordinator has checked that the patterns compile.
            topics: NameFilter::new(mirror.topics.as_ref()).unwrap_or_default(),
            groups: NameFilter::new(mirror.groups.as_ref()).unwrap_or_default(),
            source: Source::new(self.source_access.clone(), mirror.clone()),
            source_states: Arc::default(),
            throttle: Arc::new(FetchThrottle::new(
                tasks.runtime().clone(),
                mirror.throttle_bytes_per_second,
                self.memory.replication_bytes,
                fetched_bytes,
            )),
            topic_lags: Default::default(),
        });
        tasks.spawn(self.mirror_supervisor.clone().run(revision.clone()));
        if mirror.phase() != Phase::Paused {
            let gap_filler = GapFiller::new(
                tasks.clone(),
                self.destination.disk.clone(),
                self.remote_reader.clone(),
                scan_memory.clone(),
                revision.source_states.clone(),
            );
            let fetcher_manager = FetcherManager {
                tasks: tasks.clone(),
                metadata: self.metadata.clone(),
                revision: revision.clone(),
                destination: self.destination.clone(),
                gap_filler: Arc::new(gap_filler),
                metadata_refresh: Arc::default(),
            };
            tasks.spawn(fetcher_manager.run());
        }
        RunningMirror { revision, tasks }
    }
}
