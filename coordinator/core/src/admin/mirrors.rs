//! Declares mirrors, keeps their topics in line with the source cluster's, and promotes them.

use std::collections::BTreeMap;

use millrace_ids::TopicId;
use millrace_metadata::mirror::{
    Kind, MIRRORED_CONFIG_KEYS, Mirror, MirrorOrigin, NameFilter, Phase, Problem, Progress, Report,
    SourceTopic, Stop,
};
use millrace_metadata::settings::is_internal_topic;
use millrace_metadata::{Change, ClusterState};

use super::topics::{add_partitions, configure_topic, create_topic};
use super::validation::{check_config, check_partition_count, check_replication_factor};
use crate::broker_requests::check_sender;
use crate::draft::Draft;
use crate::limits::{MAX_MIRRORS, MAX_TOPIC_PARTITIONS};
use crate::placement::ReplicaPlacer;
use crate::request::{AdminRejection, BrokerIdentity, NewTopic, Reason, Rejection};

/// Fragments of the remarks with which a broker of release 0.1 asks to finish a promotion that has
/// timed out. Each comes with a sentence that says what the promotion must wait for instead.
const TIMEOUT_REMARKS: [(&str, &str); 4] = [
    ("the source did not answer for ", "The source does not answer: bring the source back."),
    ("the source was still being written", "The source is still written to: stop its producers."),
    (
        "open transactions were aborted in ",
        "A transaction is open at the source: commit or abort it there.",
    ),
    (
        " groups had offsets in open transactions",
        "A group has offsets in an open transaction at the source: commit or abort that transaction.",
    ),
];

/// The last reported progress of each mirror, with the revision that it applies to. This is never
/// stored.
#[derive(Debug, Default)]
pub(crate) struct MirrorReports(BTreeMap<String, (u64, Progress)>);

impl MirrorReports {
    /// Returns each mirror, with the progress that was reported for its current revision.
    pub(crate) fn describe(&self, state: &ClusterState) -> Vec<(Mirror, Option<Progress>)> {
        let described = state.mirrors().map(|mirror| {
            let report = self.0.get(&mirror.name);
            let current = report.filter(|(revision, _)| *revision == mirror.revision);
            (Mirror::clone(mirror), current.map(|(_, progress)| progress.clone()))
        });
        described.collect()
    }
}

pub(crate) fn apply_mirror(draft: &mut Draft, mut mirror: Mirror) -> Result<(), AdminRejection> {
    let invalid = |message: String| Reason::InvalidRequest.with_message(message);
    NameFilter::new(mirror.topics.as_ref()).map_err(invalid)?;
    NameFilter::new(mirror.groups.as_ref()).map_err(invalid)?;
    let existing = draft.mirror(&mirror.name).cloned();
    match &existing {
        None if draft.mirrors().count() >= MAX_MIRRORS => {
            return Err(invalid(format!("a cluster has at most {MAX_MIRRORS} mirrors")));
        }
        Some(existing) if existing.has_begun_promotion() && !mirror.has_begun_promotion() => {
            let name = &mirror.name;
            return Err(invalid(format!(
                "the mirror {name:?} is promoted, which cannot be undone"
            )));
        }
        Some(existing) if existing.phase() == Phase::Promoted => return Ok(()),
        _ => {}
    }
    if mirror.has_begun_promotion() {
        // A manifest that was left in Git must not start copying when it is applied again.
        let has_topics_to_promote = existing.is_some()
            || draft.topics_mirrored_by(&mirror.name).next().is_some()
            || topic_of_renamed_mirror(draft, &mirror).is_some();
        mirror.set_phase(if has_topics_to_promote { Phase::Promoting } else { Phase::Promoted });
    }
    if let (Some(factor), Phase::Mirroring) = (mirror.replication_factor, mirror.phase()) {
        check_replication_factor(draft, &ReplicaPlacer::new(draft), factor.into())?;
    }
    mirror.shortfalls.clear();
    mirror.revision = existing.as_ref().map_or(0, |existing| existing.revision);
    if existing.as_deref() != Some(&mirror) {
        store_new_revision(draft, mirror);
    }
    Ok(())
}

pub(crate) fn remove_mirror(draft: &mut Draft, reports: &mut MirrorReports, name: String) {
    reports.0.remove(&name);
    if draft.mirror(&name).is_some() {
        draft.apply(Change::RemoveMirror(name));
    }
}

/// Handles the report of the broker that supervises the mirrors. `new_ids` has one random id for
/// each of the report's topics.
pub(crate) fn handle_report(
    draft: &mut Draft,
    reports: &mut MirrorReports,
    sender: BrokerIdentity,
    report: Report,
    new_ids: Vec<TopicId>,
) -> Result<(), Rejection> {
    check_sender(draft, sender)?;
    let mirror = match draft.mirror(&report.mirror) {
        Some(mirror)
            if mirror.revision == report.revision
                && mirror.phase() != Phase::Promoted
                && draft.mirror_supervisor() == Some(sender.broker) =>
        {
            mirror.clone()
        }
        _ => return Err(Rejection::Permanent("the report is out of date".to_owned())),
    };
    let mut progress = report.progress.unwrap_or_default();
    let is_stalled = report.completes_promotion && stall_if_timed_out(&mirror, &mut progress);
    let completes_promotion = report.completes_promotion
        && !is_stalled
        && report.topics.is_empty()
        && report.stops.is_empty();
    for stop in report.stops {
        stop_topic(draft, &mirror, stop);
    }
    let mut placer = None;
    for (source, new_id) in report.topics.into_iter().zip(new_ids) {
        let name = source.name.clone();
        let placer = placer.get_or_insert_with(|| ReplicaPlacer::new(draft));
        if let Err(rejection) = follow_source_topic(draft, placer, &mirror, source, new_id) {
            let kind = match rejection.reason {
                Reason::AwaitingBrokers => Kind::Passing,
                _ => Kind::Lasting,
            };
            let message = format!("the topic {name:?} cannot be followed: {}", rejection.message);
            progress.problems.push(kind.with_message(message));
        }
    }
    progress.sort_and_truncate_problems();
    let logged = reports.0.get(&mirror.name).map_or(&[][..], |(_, previous)| &previous.problems);
    for problem in progress.problems.iter().filter(|problem| !logged.contains(problem)) {
        tracing::warn!(mirror = mirror.name, "{}", problem.message);
    }
    if completes_promotion && mirror.phase() == Phase::Promoting {
        promote(draft, Mirror::clone(&mirror), &progress);
    }
    reports.0.insert(report.mirror, (report.revision, progress));
    Ok(())
}

/// Keeps a broker of release 0.1 from giving up records when a promotion times out, and returns
/// whether it tried to. That broker goes on reporting, and its first report without such remarks
/// completes the promotion.
fn stall_if_timed_out(mirror: &Mirror, progress: &mut Progress) -> bool {
    if mirror.promotion_timeout_seconds == 0 {
        return false;
    }
    let mut advice = Vec::new();
    for (fragment, sentence) in TIMEOUT_REMARKS {
        // The other remarks quote a topic or a group, whose name may be any text.
        let is_timeout = |problem: &mut Problem| {
            problem.message.contains(fragment) && !problem.message.contains('"')
        };
        if progress.problems.extract_if(.., is_timeout).count() > 0 {
            advice.push(sentence);
        }
    }
    if advice.is_empty() {
        return false;
    }
    let timeout_seconds = mirror.promotion_timeout_seconds.into();
    progress.problems.push(Problem::stalled_promotion(timeout_seconds, &advice.join(" ")));
    true
}

/// Returns the name of a topic that this mirror may have copied under an earlier name, and that
/// earlier name.
fn topic_of_renamed_mirror(state: &ClusterState, mirror: &Mirror) -> Option<(String, String)> {
    let filter = NameFilter::new(mirror.topics.as_ref()).ok()?;
    state.topics().filter(|topic| filter.matches(&topic.name)).find_map(|topic| {
        let other_name = &topic.active_mirror()?.mirror;
        let other = state.mirror(other_name);
        let may_be_renamed = *other_name != mirror.name
            && other.is_none_or(|other| other.bootstrap_servers == mirror.bootstrap_servers);
        may_be_renamed.then(|| (topic.name.to_string(), other_name.clone()))
    })
}

fn store_new_revision(draft: &mut Draft, mirror: Mirror) {
    let revision = draft.next_sequence().0.max(mirror.revision + 1);
    draft.apply(Change::SetMirror(Box::new(Mirror { revision, ..mirror })));
}

/// Records that the mirror has stopped copying a topic, and why.
fn stop_topic(draft: &mut Draft, mirror: &Mirror, Stop { topic_id, reason }: Stop) {
    let Some(topic) = topic_id.parse().ok().and_then(|id| draft.topic(id)) else { return };
    let Some(origin) = topic.active_mirror() else { return };
    if origin.mirror == mirror.name && origin.stop_reason.is_none() {
        let stopped = MirrorOrigin { stop_reason: Some(reason), ..origin.clone() };
        draft.apply(Change::SetMirrorOrigin(topic.id, stopped));
    }
}

/// Creates the local topic for a source topic, or updates its config and its number of partitions.
fn follow_source_topic(
    draft: &mut Draft,
    placer: &mut ReplicaPlacer,
    mirror: &Mirror,
    source: SourceTopic,
    new_id: TopicId,
) -> Result<(), AdminRejection> {
    let SourceTopic { name, source_cluster_id, source_topic_id, partitions, config } = source;
    if is_internal_topic(&name) {
        return Err(Reason::InvalidName.with_message("it is internal"));
    }
    let Some(topic) = draft.topic_by_name(&name).cloned() else {
        let new = NewTopic {
            id: new_id,
            name,
            partitions: Some(partitions),
            replication_factor: mirror.replication_factor,
            config,
            assignments: Vec::new(),
        };
        create_topic(draft, placer, new, None, MAX_TOPIC_PARTITIONS)?;
        let origin = MirrorOrigin {
            mirror: mirror.name.clone(),
            source_cluster_id,
            source_topic_id,
            ..MirrorOrigin::default()
        };
        draft.apply(Change::SetMirrorOrigin(new_id, origin));
        return Ok(());
    };
    let is_copy_of_source = |origin: &&MirrorOrigin| {
        let is_from_this_mirror =
            origin.mirror == mirror.name && origin.source_cluster_id == source_cluster_id;
        (is_from_this_mirror || draft.is_mirrored_topic_orphaned(origin, &source_cluster_id))
            && !origin.is_recreated(&source_topic_id)
    };
    let Some(origin) = topic.active_mirror().filter(is_copy_of_source) else {
        return Err(Reason::AlreadyExists.with_message("another topic has its name here"));
    };
    if origin.mirror != mirror.name {
        let adopted = MirrorOrigin { mirror: mirror.name.clone(), ..origin.clone() };
        draft.apply(Change::SetMirrorOrigin(topic.id, adopted));
    }
    let mut merged = topic.config.clone();
    merged.retain(|key, _| !MIRRORED_CONFIG_KEYS.contains(&key.as_str()));
    merged.extend(config);
    check_config(draft, &merged)?;
    configure_topic(draft, &topic, merged, None);
    let existing = topic.partitions.len();
    if i64::from(partitions) > existing as i64 {
        let count = check_partition_count(placer, existing, partitions.into())?;
        let factor = check_replication_factor(draft, placer, topic.replication_factor() as i64)?;
        let added = placer.place(&topic.partitions, count, factor);
        add_partitions(draft, topic.id, added, false);
    }
    Ok(())
}

/// Promotes all of the mirror's topics in one delta, so that no application finds only some of them
/// writable.
fn promote(draft: &mut Draft, mut mirror: Mirror, progress: &Progress) {
    let changes = draft.topics_mirrored_by(&mirror.name).map(|(topic, origin)| {
        Change::SetMirrorOrigin(topic.id, MirrorOrigin { is_promoted: true, ..origin.clone() })
    });
    for change in changes.collect::<Vec<_>>() {
        draft.apply(change);
    }
    mirror.shortfalls = progress.problems.iter().map(|problem| problem.message.clone()).collect();
    if let Some((topic, other)) = topic_of_renamed_mirror(draft, &mirror) {
        mirror.shortfalls.push(format!(
            "the topic {topic:?} is a copy that the mirror {other:?} has made, and goes on rejecting \
             producers until a mirror of that name is promoted"
        ));
    }
    mirror.set_phase(Phase::Promoted);
    tracing::info!(mirror = mirror.name, "a mirror is promoted: its topics accept records now");
    store_new_revision(draft, mirror);
}
