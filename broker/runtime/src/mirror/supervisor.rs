//! The mirror supervisor: the one broker that polls each mirror's source, compares it with the copies, and
//! reports the result to the coordinator.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use millrace_ids::PartitionId;
use millrace_kafka_client::{Client, IsolationLevel, Metadata, OffsetSpec, TopicPartition};
use millrace_metadata::mirror::{
    Kind, MIRRORED_CONFIG_KEYS, Phase, Problem, Progress, Report, SourceTopic, Stop,
};
use millrace_metadata::{ClusterState, Topic};
use millrace_rpc::proto::ReportMirrorRequest;
use millrace_runtime::Runtime;

use super::group_offsets::{CopiedPartitions, GroupOffsetSync};
use super::positions::{Position, PositionClient, Positions};
use super::promotion::{Blockers, Promotion};
use super::revision::MirrorRevision;
use super::source::source_problem;
use super::source_states::SourceState;
use super::topic_diff::{TopicDiff, diff_topics, selected_topics};
use crate::coordinator::{CoordinatorChannel, CoordinatorClient};
use crate::groups::MirroredOffsets;
use crate::metadata_cache::MetadataCache;

const MIN_PAUSE: Duration = Duration::from_secs(1);
const MAX_PAUSE: Duration = Duration::from_secs(10);
/// Applications are down while a promotion lasts. A stalled promotion has the ordinary pause.
const PROMOTING_PAUSE: Duration = Duration::from_millis(200);
const REPORT_TIMEOUT: Duration = Duration::from_secs(10);
const TOPICS_PER_REQUEST: usize = 500;
const MAX_TOPICS_WITH_LAG_METRIC: usize = 1000;
const FORCED_PROMOTION_WARNING: &str = "the source was not contacted, so its last records and offsets \
                                        may be missing, and its open transactions are aborted here";

#[derive(Debug)]
pub(crate) struct MirrorSupervisor {
    pub(crate) runtime: Arc<dyn Runtime>,
    pub(crate) metadata: Arc<MetadataCache>,
    pub(crate) coordinator: Arc<CoordinatorChannel>,
    pub(crate) positions: PositionClient,
    pub(crate) offsets: Arc<MirroredOffsets>,
}

/// Polls one mirror's source, for as long as this broker is the mirror supervisor.
struct SourcePoller<'a> {
    supervisor: &'a MirrorSupervisor,
    revision: &'a MirrorRevision,
    groups: GroupOffsetSync<'a>,
    promotion: Option<Promotion>,
    /// The current poll fills in the report and its progress, and sending them resets both.
    report: Report,
    progress: Progress,
}

impl MirrorSupervisor {
    /// Supervises `revision` whenever the metadata image gives this broker that role.
    pub(super) async fn run(self: Arc<Self>, revision: Arc<MirrorRevision>) {
        let is_supervisor =
            |image: &ClusterState| image.mirror_supervisor() == Some(self.metadata.broker_id());
        loop {
            self.metadata.wait_for(is_supervisor).await;
            tokio::select! {
                biased;
                () = self.metadata.wait_for(|image| !is_supervisor(image)) => {}
                () = SourcePoller::new(&self, &revision).run() => {}
            }
            revision.topic_lags.lock().clear();
        }
    }
}

impl<'a> SourcePoller<'a> {
    fn new(supervisor: &'a MirrorSupervisor, revision: &'a MirrorRevision) -> Self {
        let runtime = &*supervisor.runtime;
        let timeout = Duration::from_secs(revision.mirror.promotion_timeout_seconds.into());
        let is_promoting = revision.mirror.phase() == Phase::Promoting;
        SourcePoller {
            supervisor,
            revision,
            groups: GroupOffsetSync::new(
                runtime,
                &supervisor.offsets,
                &revision.groups,
                is_promoting,
            ),
            promotion: is_promoting.then(|| Promotion::new(timeout, runtime.now())),
            report: Report::default(),
            progress: Progress::default(),
        }
    }

    async fn run(mut self) {
        let MirrorSupervisor { runtime, metadata, .. } = self.supervisor;
        loop {
            let (start, image) = (runtime.now(), metadata.image());
            for (topic, _) in image.topics_mirrored_by(&self.revision.mirror.name) {
                self.progress.topics += 1;
                self.progress.partitions += topic.partitions.len() as u32;
            }
            if self.promotion.as_ref().is_some_and(Promotion::is_forced) {
                self.progress.problems.push(Kind::Remark.with_message(FORCED_PROMOTION_WARNING));
                self.report.completes_promotion = true;
            } else if let Err(problem) = self.poll(&image).await {
                self.revision.topic_lags.lock().clear();
                self.progress.problems.push(problem);
                self.report_promotion(&Blockers::unreadable_source());
            }
            // A large source is polled less often.
            let pause = (runtime.now().since(start) * 4).clamp(MIN_PAUSE, MAX_PAUSE);
            self.send_report(&image).await;
            let is_urgent = self
                .promotion
                .as_ref()
                .is_some_and(|promotion| !promotion.is_overdue(runtime.now()));
            runtime.sleep(if is_urgent { PROMOTING_PAUSE } else { pause }).await;
        }
    }

    async fn poll(&mut self, image: &ClusterState) -> Result<(), Problem> {
        let MirrorRevision { mirror, topics: filter, source, .. } = self.revision;
        let client = source.client().await?;
        let metadata =
            client.metadata(None, false).await.map_err(|error| source_problem(&error))?;
        let selected = selected_topics(&metadata, filter);
        let mut settings = BTreeMap::new();
        for names in selected.chunks(TOPICS_PER_REQUEST) {
            let response = client.topic_settings(names, Some(&MIRRORED_CONFIG_KEYS)).await;
            settings.extend(response.map_err(|error| source_problem(&error))?);
        }
        let TopicDiff { changes, copies, problems } =
            diff_topics(image, &mirror.name, filter, &metadata, &selected, &settings)?;
        self.progress.problems = problems;
        let (positions, copied) = self.measure_lag(image, &client, &metadata, &copies).await;
        if mirror.phase() == Phase::Paused {
            return Ok(());
        }
        if changes.iter().any(|topic| lacks_partitions(image, topic)) {
            self.progress.lag_records = None;
        }
        self.report.topics = changes;
        let has_groups = mirror.groups.as_ref().is_some_and(|groups| !groups.include.is_empty());
        if has_groups && !copied.is_empty() {
            let count = self.groups.sync(&client, &copied, &mut self.progress.problems).await;
            self.progress.groups = count as u32;
        }

        let Some(promotion) = &self.promotion else { return Ok(()) };
        let has_problems = !self.report.topics.is_empty()
            || self.progress.problems.iter().any(|problem| problem.kind() != Kind::Remark);
        let blockers = if has_problems {
            Blockers::other_problems()
        } else {
            let partitions = copies
                .iter()
                .flat_map(|topic| topic.partitions_by_id().map(|(id, _)| (&topic.name, id)));
            promotion.blockers(partitions, &positions, self.groups.unstable_count())
        };
        self.report_promotion(&blockers);
        Ok(())
    }

    /// The source is asked before the leaders, so that a lag of 0 covers all that the source had when
    /// the poll began.
    async fn measure_lag(
        &mut self,
        image: &ClusterState,
        client: &Client,
        metadata: &Metadata,
        copies: &[Arc<Topic>],
    ) -> (Positions, CopiedPartitions) {
        let mut ids = BTreeMap::new();
        for topic in copies {
            for (id, _) in topic.partitions_by_id() {
                ids.insert(TopicPartition { topic: topic.name.clone(), index: id.index }, id);
            }
        }
        let names = Vec::from_iter(ids.keys().cloned());
        let list =
            |spec| client.list_offsets(metadata, &names, spec, IsolationLevel::ReadUncommitted);
        let (starts, ends) = tokio::join!(list(OffsetSpec::Earliest), list(OffsetSpec::Latest));
        let listed_at = self.supervisor.runtime.now();
        let positions =
            self.supervisor.positions.fetch_all(image, &self.revision.mirror.name).await;

        let mut copied = CopiedPartitions::new();
        let mut topic_lags = BTreeMap::<Arc<str>, Option<u64>>::new();
        let listed = starts.into_values().zip(ends.into_values());
        for ((name, id), (start, end)) in ids.into_iter().zip(listed) {
            let source_offsets = match (start, end) {
                (Ok(start), Ok(end)) => Some(start..end),
                (Err(error), _) | (_, Err(error)) => {
                    self.progress.problems.push(source_problem(&error));
                    None
                }
            };
            if let (Some(promotion), Some(offsets)) = (&mut self.promotion, &source_offsets) {
                promotion.handle_source_offsets(id, offsets.clone(), listed_at);
            }
            let position = positions.get(&id);
            self.report_source_state(&name, id, position);
            let lag = source_offsets.zip(position).map(|(source, copy)| {
                (source.end.0 - copy.high_watermark.max(source.start.0)).max(0) as u64
            });
            let topic_lag = topic_lags.entry(name.topic.clone()).or_insert(Some(0));
            *topic_lag = add_lags(*topic_lag, lag);
            if let Some(position) = position {
                copied.insert(name, (id, position.high_watermark));
            }
        }
        self.progress.lag_records =
            topic_lags.values().try_fold(0, |sum, lag| add_lags(Some(sum), *lag));
        let mut largest =
            Vec::from_iter(topic_lags.into_iter().filter_map(|(topic, lag)| Some((topic, lag?))));
        largest.sort_by_key(|&(_, lag)| Reverse(lag));
        largest.truncate(MAX_TOPICS_WITH_LAG_METRIC);
        *self.revision.topic_lags.lock() = largest;
        (positions, copied)
    }

    /// Adds any problem that a partition's leader has with the source to the report.
    fn report_source_state(
        &mut self,
        name: &TopicPartition,
        id: PartitionId,
        position: Option<&Position>,
    ) {
        let problems = &mut self.progress.problems;
        let Some(position) = position else {
            let message = format!("a partition of {:?} has no leader here", name.topic);
            problems.push(Kind::Passing.with_message(message));
            return;
        };
        match &position.source_state {
            Some(SourceState::Problem(problem)) => problems.push(problem.clone()),
            Some(SourceState::Diverged(reason)) => {
                let stop = Stop { topic_id: id.topic.to_string(), reason: reason.clone() };
                self.report.stops.push(stop);
                problems.push(Kind::Lasting.with_message(reason));
            }
            Some(SourceState::Agrees(_)) | None => {}
        }
    }

    /// Completes a promotion that nothing blocks, and reports one that has stalled.
    fn report_promotion(&mut self, blockers: &Blockers) {
        let Some(promotion) = &self.promotion else { return };
        self.report.completes_promotion = blockers.is_empty();
        self.progress.problems.extend(promotion.stall(blockers, self.supervisor.runtime.now()));
    }

    /// A lost report needs no retry, because the next poll finds the same.
    async fn send_report(&mut self, image: &ClusterState) {
        let MirrorSupervisor { metadata, coordinator, .. } = self.supervisor;
        let mut progress = std::mem::take(&mut self.progress);
        // Every partition may have the same problem, and the report must stay small.
        progress.problems.sort_by(|left, right| left.message.cmp(&right.message));
        progress.problems.dedup();
        let report = Report {
            mirror: self.revision.mirror.name.clone(),
            revision: self.revision.mirror.revision,
            progress: Some(progress),
            ..std::mem::take(&mut self.report)
        };
        let request =
            ReportMirrorRequest { from: metadata.identity_in(image), report: Some(report) };
        let call = |mut client: CoordinatorClient| {
            let request = request.clone();
            async move { client.report_mirror(request).await }
        };
        let response = coordinator.active.call(REPORT_TIMEOUT, call).await;
        coordinator.wait_until_applied(response).await;
    }
}

/// The sum is unknown if either lag is.
fn add_lags(left: Option<u64>, right: Option<u64>) -> Option<u64> {
    Some(left?.saturating_add(right?))
}

/// Returns whether some partitions of a source topic have no copy yet.
fn lacks_partitions(image: &ClusterState, source: &SourceTopic) -> bool {
    let copy = image.topic_by_name(&source.name);
    copy.is_none_or(|copy| copy.partitions.len() < source.partitions as usize)
}
