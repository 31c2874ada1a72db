//! The rounds in which one broker compares a mirror with its source, and tells the coordinator.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use millrace_ids::PartitionId;
use millrace_kafka_client::{Client, IsolationLevel, Metadata, OffsetSpec, TopicPartition};
use millrace_metadata::mirror::{
    Kind, MIRRORED_CONFIG_KEYS, Phase, Problem, Progress, Report, Stop,
};
use millrace_metadata::{ClusterState, Topic};
use millrace_rpc::proto::ReportMirrorRequest;
use millrace_rpc::proto::inspect_mirror_response::partition::SourceState;
use tokio::time::{Instant, sleep};

use super::Running;
use super::groups::{Groups, Reach};
use super::positions::{self, Positions};
use super::promotion::{Awaited, Promotion};
use super::source::problem;
use super::survey::{Survey, chosen, survey};
use crate::control::{Client as Coordinator, is_in_effect};
use crate::node::Node;

const MIN_PAUSE: Duration = Duration::from_secs(1);
const MAX_PAUSE: Duration = Duration::from_secs(10);
/// Applications are down while a promotion lasts. A stalled one has the ordinary pause.
const PROMOTING_PAUSE: Duration = Duration::from_millis(200);
const CALL_TIMEOUT: Duration = Duration::from_secs(10);
const TOPICS_A_REQUEST: usize = 500;
const MAX_SHOWN_TOPICS: usize = 1000;
const NOT_ASKED: &str = "the source was not asked, so its last records and offsets may be missing, \
                         and its open transactions are aborted here";

struct Steward<'a> {
    node: &'a Arc<Node>,
    running: &'a Running,
    groups: Groups,
    promotion: Option<Promotion>,
    report: Report,
    progress: Progress,
}

pub(super) async fn tend(node: Arc<Node>, running: Arc<Running>) {
    let is_ours = |state: &ClusterState| state.mirror_supervisor() == Some(node.id);
    loop {
        node.await_state(is_ours).await;
        let timeout = Duration::from_secs(running.mirror.promotion_timeout_seconds.into());
        let is_promoting = running.mirror.phase() == Phase::Promoting;
        let promotion = is_promoting.then(|| Promotion::new(timeout, node.clock.now()));
        let (groups, report, progress) = Default::default();
        let steward =
            Steward { node: &node, running: &running, groups, promotion, report, progress };
        tokio::select! {
            () = steward.run() => {}
            () = node.await_state(|state| !is_ours(state)) => running.lags.lock().clear(),
        }
    }
}

impl Steward<'_> {
    async fn run(mut self) {
        loop {
            let (start, state) = (Instant::now(), self.node.state());
            for (topic, _) in state.topics_mirrored_by(&self.running.mirror.name) {
                self.progress.topics += 1;
                self.progress.partitions += topic.partitions.len() as u32;
            }
            if self.promotion.as_ref().is_some_and(Promotion::is_forced) {
                self.progress.problems.push(Kind::Remark.with_message(NOT_ASKED));
                self.report.completes_promotion = true;
            } else if let Err(problem) = self.round(&state).await {
                self.running.lags.lock().clear();
                self.progress.problems.push(problem);
                self.conclude(&Awaited::source());
            }
            // A large source is asked less often.
            let pause = (start.elapsed() * 4).clamp(MIN_PAUSE, MAX_PAUSE);
            self.tell(&state).await;
            let now = self.node.clock.now();
            let is_urgent = self.promotion.as_ref().is_some_and(|it| !it.is_overdue(now));
            sleep(if is_urgent { PROMOTING_PAUSE } else { pause }).await;
        }
    }

    async fn round(&mut self, state: &ClusterState) -> Result<(), Problem> {
        let Running { mirror, topics, .. } = self.running;
        let client = self.running.source.client().await?;
        let metadata = client.metadata(None, false).await.map_err(|error| problem(&error))?;
        let (chosen, mut settings) = (chosen(&metadata, topics), BTreeMap::new());
        for names in chosen.chunks(TOPICS_A_REQUEST) {
            let found = client.topic_settings(names, Some(&MIRRORED_CONFIG_KEYS)).await;
            settings.extend(found.map_err(|error| problem(&error))?);
        }
        let Survey { changes, copies, problems } =
            survey(state, (&mirror.name, topics), &metadata, &chosen, &settings)?;
        self.progress.problems = problems;
        let (positions, reach) = self.measure(state, (&client, &metadata), &copies).await;
        if mirror.phase() == Phase::Paused {
            return Ok(());
        }
        self.progress
            .lag_records
            .take_if(|_| changes.iter().any(|it| is_missing(state, it.partitions, &it.name)));
        self.report.topics = changes;
        if !reach.is_empty() && mirror.groups.as_ref().is_some_and(|it| !it.include.is_empty()) {
            let problems = &mut self.progress.problems;
            let count =
                self.groups.follow((self.node, &client), self.running, &reach, problems).await;
            self.progress.groups = count as u32;
        }
        let is_clear = self.report.topics.is_empty()
            && self.progress.problems.iter().all(|it| it.kind() == Kind::Remark);
        let awaited = match &self.promotion {
            None => return Ok(()),
            Some(_) if !is_clear => Awaited::problems(),
            Some(promotion) => {
                let partitions = copies
                    .iter()
                    .flat_map(|topic| topic.partitions_by_id().map(|(id, _)| (&topic.name, id)));
                promotion.awaited(partitions, &positions, self.groups.unstable)
            }
        };
        self.conclude(&awaited);
        Ok(())
    }

    /// The source is asked first, so that a lag of 0 covers all that it had when the round began.
    async fn measure(
        &mut self,
        state: &ClusterState,
        (client, metadata): (&Client, &Metadata),
        copies: &[Arc<Topic>],
    ) -> (Positions, Reach) {
        let all = copies.iter().flat_map(|topic| {
            topic
                .partitions_by_id()
                .map(|(id, _)| (TopicPartition { topic: topic.name.clone(), index: id.index }, id))
        });
        let ids: BTreeMap<TopicPartition, PartitionId> = all.collect();
        let named = Vec::from_iter(ids.keys().cloned());
        let list =
            |place| client.list_offsets(metadata, &named, place, IsolationLevel::ReadUncommitted);
        let (starts, ends) = tokio::join!(list(OffsetSpec::Earliest), list(OffsetSpec::Latest));
        let answered_at = self.node.clock.now();
        let positions = positions::gather(self.node, state, &self.running.mirror.name).await;

        let (mut reach, mut lags) = (Reach::new(), BTreeMap::<Arc<str>, Option<u64>>::new());
        let extents = starts.into_values().zip(ends.into_values());
        for ((named, id), (start, end)) in ids.into_iter().zip(extents) {
            let extent = start.and_then(|start| Ok((start, end?)));
            self.progress.problems.extend(extent.as_ref().err().map(problem));
            if let (Some(promotion), Ok((start, end))) = (&mut self.promotion, &extent) {
                promotion.handle_extent(id, (*start, *end), answered_at);
            }
            let position = positions.get(&id);
            match position.map(|it| &it.source_state) {
                None => {
                    let message = format!("a partition of {:?} has no leader here", named.topic);
                    self.progress.problems.push(Kind::Passing.with_message(message));
                }
                Some(Some(SourceState::Problem(problem))) => {
                    self.progress.problems.push(problem.clone())
                }
                Some(Some(SourceState::Diverged(reason))) => {
                    self.report
                        .stops
                        .push(Stop { topic_id: id.topic.to_string(), reason: reason.clone() });
                    self.progress.problems.push(Kind::Lasting.with_message(reason));
                }
                Some(None | Some(SourceState::Agrees(_))) => {}
            }
            let copied = position.map(|it| it.high_watermark);
            let lag =
                extent.ok().zip(copied).map(|((start, end), it)| (end.0 - it.max(start.0)).max(0));
            let sum = lags.entry(named.topic.clone()).or_insert(Some(0));
            *sum = sum.zip(lag).map(|(sum, lag)| sum.saturating_add(lag as u64));
            reach.extend(copied.map(|it| (named, (id, it))));
        }
        self.progress.lag_records =
            lags.values().try_fold(0, |sum: u64, it| Some(sum.saturating_add((*it)?)));
        let mut shown =
            Vec::from_iter(lags.into_iter().filter_map(|(name, lag)| Some((name, lag?))));
        shown.sort_by_key(|&(_, lag)| std::cmp::Reverse(lag));
        shown.truncate(MAX_SHOWN_TOPICS);
        *self.running.lags.lock() = shown;
        (positions, reach)
    }

    /// Finishes a promotion that waits for nothing, and reports one that has stalled.
    fn conclude(&mut self, awaited: &Awaited) {
        let Some(promotion) = &self.promotion else { return };
        self.report.completes_promotion = awaited.is_nothing();
        self.progress.problems.extend(promotion.stall(awaited, self.node.clock.now()));
    }

    /// If the coordinator does not hear, the next round finds the same.
    async fn tell(&mut self, state: &ClusterState) {
        let (mirror, mut progress) = (&self.running.mirror, std::mem::take(&mut self.progress));
        // Every partition may have the same one, and the report must stay small.
        progress.problems.sort_by(|a, b| a.message.cmp(&b.message));
        progress.problems.dedup();
        let report = Report {
            mirror: mirror.name.clone(),
            revision: mirror.revision,
            progress: Some(progress),
            ..std::mem::take(&mut self.report)
        };
        let request = ReportMirrorRequest { from: self.node.member(state), report: Some(report) };
        let call = |mut to: Coordinator| {
            let request = request.clone();
            async move { to.report_mirror(request).await }
        };
        is_in_effect(self.node, self.node.coordinators.call(CALL_TIMEOUT, call).await).await;
    }
}

/// Whether some of a source's partitions have no copy yet.
fn is_missing(state: &ClusterState, partitions: i32, name: &str) -> bool {
    state.topic_by_name(name).is_none_or(|copy| copy.partitions.len() < partitions as usize)
}
