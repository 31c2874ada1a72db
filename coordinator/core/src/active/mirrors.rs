//! Declaring mirrors, following their sources' topics, and promoting them.

use std::collections::BTreeMap;

use millrace_ids::TopicId;
use millrace_metadata::mirror::{
    Kind, MIRRORED_CONFIG_KEYS, Mirror, MirrorOrigin, NameFilter, Phase, Problem, Progress, Report,
    SourceTopic, Stop,
};
use millrace_metadata::settings::is_internal_topic;
use millrace_metadata::{Change, ClusterState, Partition, Topic};

use super::new_topics::{check_config, check_count, check_factor, create};
use super::replicas::status_of;
use super::topics::{add_partitions, configure};
use crate::draft::Draft;
use crate::placement::Placer;
use crate::{
    AdminRejection, BrokerIdentity, MAX_MIRRORS, MAX_TOPIC_PARTITIONS, NewTopic, Reason, Rejection,
};

/// Parts of the remarks with which a broker of release 0.1 asks to finish a promotion that has timed
/// out, and what that promotion has to wait for instead.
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

/// The last report on each mirror, with the revision that it was made for. It is never stored.
#[derive(Debug, Default)]
pub(super) struct Reports(BTreeMap<String, (u64, Progress)>);

pub(super) fn apply(draft: &mut Draft, mut mirror: Mirror) -> Result<(), AdminRejection> {
    let invalid = |message: String| Reason::InvalidRequest.because(message);
    NameFilter::new(mirror.topics.as_ref())
        .and(NameFilter::new(mirror.groups.as_ref()))
        .map_err(invalid)?;
    let known = draft.mirror(&mirror.name).cloned();
    match &known {
        None if draft.mirrors().count() >= MAX_MIRRORS => {
            return Err(invalid(format!("a cluster has at most {MAX_MIRRORS} mirrors")));
        }
        Some(known) if known.has_begun_promotion() && !mirror.has_begun_promotion() => {
            let name = &mirror.name;
            return Err(invalid(format!(
                "the mirror {name:?} is promoted, which cannot be undone"
            )));
        }
        Some(known) if known.phase() == Phase::Promoted => return Ok(()),
        _ => {}
    }
    if mirror.has_begun_promotion() {
        // A manifest left in Git must not start copying again when it is applied anew.
        let has_work = known.is_some()
            || draft.topics_mirrored_by(&mirror.name).next().is_some()
            || !copies_under_other_names(draft, &mirror).is_empty();
        mirror.set_phase(if has_work { Phase::Promoting } else { Phase::Promoted });
    }
    if let (Some(factor), Phase::Mirroring) = (mirror.replication_factor, mirror.phase()) {
        check_factor(draft, &Placer::new(draft), factor.into())?;
    }
    mirror.shortfalls.clear();
    mirror.revision = known.as_ref().map_or(0, |it| it.revision);
    if known.as_deref() != Some(&mirror) {
        store(draft, mirror);
    }
    Ok(())
}

pub(super) fn remove(draft: &mut Draft, reports: &mut Reports, name: String) {
    reports.0.remove(&name);
    if draft.mirror(&name).is_some() {
        draft.change(Change::RemoveMirror(name));
    }
}

/// `ids` are fresh, one for each of the report's topics.
pub(super) fn take_report(
    draft: &mut Draft,
    reports: &mut Reports,
    from: BrokerIdentity,
    report: Report,
    ids: Vec<TopicId>,
) -> Result<(), Rejection> {
    status_of(draft, from)?;
    let is_current = |it: &Mirror| it.revision == report.revision && it.phase() != Phase::Promoted;
    let mirror = draft.mirror(&report.mirror).filter(|it| is_current(it)).cloned();
    let Some(mirror) = mirror.filter(|_| draft.mirror_supervisor() == Some(from.broker)) else {
        return Err(Rejection::Permanent("the report is out of date".to_owned()));
    };
    let mut progress = report.progress.unwrap_or_default();
    let is_stalled = report.completes_promotion && stall_if_timed_out(&mirror, &mut progress);
    let finishes = report.completes_promotion
        && !is_stalled
        && report.topics.is_empty()
        && report.stops.is_empty();
    report.stops.into_iter().for_each(|it| stop(draft, &mirror, it));
    let mut placer = None;
    for (topic, id) in report.topics.into_iter().zip(ids) {
        let (name, placer) = (topic.name.clone(), placer.get_or_insert_with(|| Placer::new(draft)));
        if let Err(AdminRejection { reason, message }) = follow(draft, placer, &mirror, topic, id) {
            let kind =
                if reason == Reason::AwaitingBrokers { Kind::Passing } else { Kind::Lasting };
            let message = format!("the topic {name:?} cannot be followed: {message}");
            progress.problems.push(kind.with_message(message));
        }
    }
    progress.sort_and_truncate_problems();
    let known = reports.0.get(&mirror.name).map_or(&[][..], |(_, it)| &it.problems);
    for new in progress.problems.iter().filter(|it| !known.contains(it)) {
        tracing::warn!(mirror = mirror.name, "{}", new.message);
    }
    if finishes && mirror.phase() == Phase::Promoting {
        promote(draft, Mirror::clone(&mirror), &progress);
    }
    reports.0.insert(report.mirror, (report.revision, progress));
    Ok(())
}

impl Reports {
    /// Each mirror, with what has been reported of it as it is now.
    pub(super) fn describe(&self, state: &ClusterState) -> Vec<(Mirror, Option<Progress>)> {
        let described = state.mirrors().map(|mirror| {
            let report = self.0.get(&mirror.name).filter(|(at, _)| *at == mirror.revision);
            (Mirror::clone(mirror), report.map(|(_, progress)| progress.clone()))
        });
        described.collect()
    }
}

/// Refuses a change to what a mirror decides.
pub(super) fn check_free(topic: &Topic, what: &str) -> Result<(), AdminRejection> {
    let Some(MirrorOrigin { mirror, .. }) = topic.active_mirror() else { return Ok(()) };
    Err(Reason::Owned.because(format!(
        "the topic {:?} is a copy that the StreamMirror {mirror:?} makes: until that is promoted, \
         {what}",
        topic.name
    )))
}

/// Keeps a broker of release 0.1 from giving up records when a promotion times out. Returns whether
/// it tried to. That broker goes on reporting, and its first report without such remarks finishes.
fn stall_if_timed_out(mirror: &Mirror, progress: &mut Progress) -> bool {
    if mirror.promotion_timeout_seconds == 0 {
        return false;
    }
    let mut awaited = Vec::new();
    for (remark, sentence) in TIMEOUT_REMARKS {
        // The other remarks quote a topic or a group, whose name may be any text.
        let is_timeout =
            |it: &mut Problem| it.message.contains(remark) && !it.message.contains('"');
        if progress.problems.extract_if(.., is_timeout).count() > 0 {
            awaited.push(sentence);
        }
    }
    if awaited.is_empty() {
        return false;
    }
    let timeout_seconds = mirror.promotion_timeout_seconds.into();
    progress.problems.push(Problem::stalled_promotion(timeout_seconds, &awaited.join(" ")));
    true
}

/// The copies that the mirror may have made under an earlier name, each with that name.
fn copies_under_other_names(state: &ClusterState, mirror: &Mirror) -> Vec<(String, String)> {
    let filter =
        NameFilter::new(mirror.topics.as_ref()).expect("it was checked when it was applied");
    let copies = state.topics().filter(|topic| filter.matches(&topic.name)).filter_map(|topic| {
        let other = &topic.active_mirror().filter(|origin| origin.mirror != mirror.name)?.mirror;
        let may_be_same =
            state.mirror(other).is_none_or(|it| it.bootstrap_servers == mirror.bootstrap_servers);
        may_be_same.then(|| (topic.name.to_string(), other.clone()))
    });
    copies.collect()
}

fn store(draft: &mut Draft, mirror: Mirror) {
    let revision = draft.next_sequence().0.max(mirror.revision + 1);
    draft.change(Change::SetMirror(Box::new(Mirror { revision, ..mirror })));
}

fn stop(draft: &mut Draft, mirror: &Mirror, Stop { topic_id, reason }: Stop) {
    let Some(topic) = topic_id.parse().ok().and_then(|id| draft.topic(id)) else { return };
    if let Some(held) =
        topic.active_mirror().filter(|it| it.mirror == mirror.name && it.stop_reason.is_none())
    {
        draft.change(Change::SetMirrorOrigin(
            topic.id,
            MirrorOrigin { stop_reason: Some(reason), ..held.clone() },
        ));
    }
}

fn follow(
    draft: &mut Draft,
    placer: &mut Placer,
    mirror: &Mirror,
    source: SourceTopic,
    id: TopicId,
) -> Result<(), AdminRejection> {
    let SourceTopic {
        name,
        source_cluster_id: source_cluster,
        source_topic_id: source_topic,
        partitions,
        config,
    } = source;
    if is_internal_topic(&name) {
        return Err(Reason::InvalidName.because("it is internal"));
    }
    let Some(topic) = draft.topic_by_name(&name).cloned() else {
        let (partitions, replication_factor) = (Some(partitions), mirror.replication_factor);
        let new =
            NewTopic { id, name, partitions, replication_factor, config, assignments: vec![] };
        create(draft, placer, new, None, MAX_TOPIC_PARTITIONS)?;
        let mirror = mirror.name.clone();
        let origin = MirrorOrigin {
            mirror,
            source_cluster_id: source_cluster,
            source_topic_id: source_topic,
            ..MirrorOrigin::default()
        };
        draft.change(Change::SetMirrorOrigin(id, origin));
        return Ok(());
    };
    let is_its_copy = |it: &MirrorOrigin| {
        let is_its_own = (&it.mirror, &it.source_cluster_id) == (&mirror.name, &source_cluster);
        (is_its_own || draft.is_mirrored_topic_orphaned(it, &source_cluster))
            && !it.is_recreated(&source_topic)
    };
    let Some(origin) = topic.active_mirror().filter(|it| is_its_copy(it)) else {
        return Err(Reason::AlreadyExists.because("another topic has its name here"));
    };
    if origin.mirror != mirror.name {
        let origin = MirrorOrigin { mirror: mirror.name.clone(), ..origin.clone() };
        draft.change(Change::SetMirrorOrigin(topic.id, origin));
    }
    let mut merged = topic.config.clone();
    merged.retain(|key, _| !MIRRORED_CONFIG_KEYS.contains(&key.as_str()));
    merged.extend(config);
    check_config(&merged)?;
    configure(draft, &topic, merged, None);
    let existing = topic.partitions.len();
    if i64::from(partitions) > existing as i64 {
        let count = check_count(placer, existing, partitions.into())?;
        let factor = check_factor(draft, placer, topic.replication_factor() as i64)?;
        let added = placer.place(topic.partitions.iter().map(Partition::brokers), count, factor);
        add_partitions(draft, topic.id, added, false);
    }
    Ok(())
}

/// In one delta, so that no application finds only some of its topics writable.
fn promote(draft: &mut Draft, mut mirror: Mirror, progress: &Progress) {
    let marks = draft.topics_mirrored_by(&mirror.name).map(|(topic, held)| {
        Change::SetMirrorOrigin(topic.id, MirrorOrigin { is_promoted: true, ..held.clone() })
    });
    Vec::from_iter(marks).into_iter().for_each(|mark| draft.change(mark));
    mirror.shortfalls = progress.problems.iter().map(|it| it.message.clone()).collect();
    if let Some((topic, other)) = copies_under_other_names(draft, &mirror).first() {
        mirror.shortfalls.push(format!(
            "the topic {topic:?} is a copy that the mirror {other:?} has made, and goes on rejecting \
             producers until a mirror of that name is promoted"
        ));
    }
    mirror.set_phase(Phase::Promoted);
    tracing::info!(mirror = mirror.name, "promoted: its topics take records now");
    store(draft, mirror);
}
