//! Mirrored topics and their promotion.

use millrace_coordinator_core::{ConfigEdit, Reason, Request, TopicAlteration, TopicChange};
use millrace_ids::TopicId;
use millrace_metadata::mirror::{Kind, Mirror, Phase, Progress, Report, SourceTopic};
use millrace_metadata::{ClusterState, OwningResource};

use crate::harness::*;

fn declare(cluster: &mut TestCluster, phase: Phase) -> Result<(), Reason> {
    let mirror = Mirror { name: "m".into(), phase: phase.into(), ..Mirror::default() };
    cluster
        .admin_request(Request::ApplyMirror(mirror))
        .map(drop)
        .map_err(|rejection| rejection.reason)
}

fn source(name: &str, id: &str, partitions: i32) -> SourceTopic {
    let config = [("retention.ms".to_owned(), partitions.to_string())].into();
    SourceTopic {
        name: name.into(),
        source_topic_id: id.into(),
        partitions,
        config,
        ..Default::default()
    }
}

fn report(cluster: &TestCluster, topics: Vec<SourceTopic>, completes_promotion: bool) -> Report {
    let revision = cluster.stored.mirror("m").unwrap().revision;
    Report { mirror: "m".into(), revision, topics, completes_promotion, ..Report::default() }
}

/// Returns whether the coordinator accepted the report.
fn send_report(cluster: &mut TestCluster, from: i32, report: Report) -> bool {
    let ids = (100..).map(TopicId).take(report.topics.len()).collect();
    cluster.request(Request::ReportMirror(cluster.identity(from), report, ids)).is_ok()
}

fn follow(
    cluster: &mut TestCluster,
    topics: Vec<SourceTopic>,
    completes_promotion: bool,
) -> Progress {
    let report = report(cluster, topics, completes_promotion);
    assert!(send_report(cluster, 0, report));
    cluster.describe().mirrors.remove(0).1.unwrap_or_default()
}

fn mirroring() -> TestCluster {
    let mut cluster = TestCluster::bootstrapped(3);
    declare(&mut cluster, Phase::Mirroring).unwrap();
    follow(&mut cluster, vec![source("t", "a", 2)], false);
    cluster
}

fn is_mirrored(cluster: &TestCluster) -> bool {
    cluster.stored.topic_by_name("t").unwrap().active_mirror().is_some()
}

#[test]
fn a_copy_follows_only_its_own_source_and_nothing_else_is_touched() {
    let mut cluster = mirroring();
    cluster.create(topic(1, "local")).unwrap();
    let before = cluster.stored.position();
    declare(&mut cluster, Phase::Mirroring).unwrap();
    let others =
        vec![source("t", "b", 9), source("local", "c", 9), source("__consumer_offsets", "d", 9)];
    let kinds =
        follow(&mut cluster, others, false).problems.into_iter().map(|problem| problem.kind());
    assert_eq!(
        (Vec::from_iter(kinds), cluster.stored.position()),
        (vec![Kind::Lasting; 3], before)
    );

    follow(&mut cluster, vec![source("t", "a", 3)], false);
    let topic = cluster.stored.topic_by_name("t").unwrap();
    assert_eq!((topic.partitions.len(), &*topic.config["retention.ms"]), (3, "3"));
    assert_eq!(ClusterState::decode(&cluster.stored.encode()).unwrap(), *cluster.stored);
}

#[test]
fn what_the_source_decides_cannot_be_changed_here() {
    let mut cluster = mirroring();
    let set = |key: &str| TopicChange::Configure {
        edits: vec![(key.to_owned(), ConfigEdit::Set("1".into()))],
        replace: false,
    };
    let grow = TopicChange::AddPartitions { partitions: 5, assignments: None };
    for (change, is_allowed) in
        [(set("retention.ms"), false), (grow, false), (set("flush.messages"), true)]
    {
        let alterations = vec![TopicAlteration { topic: TopicId(100), change }];
        let outcome =
            cluster.admin_request(Request::AlterTopics { alterations, validate_only: false });
        assert_eq!(outcome.is_ok(), is_allowed, "{outcome:?}");
    }
    let adoption =
        cluster.admin_request(Request::ApplyTopic(topic(1, "t"), OwningResource::default()));
    assert!(adoption.unwrap_err().message.contains("StreamMirror"));
}

#[test]
fn only_the_supervisors_report_on_the_current_revision_promotes_and_that_is_final() {
    let mut cluster = mirroring();
    let early = report(&cluster, Vec::new(), true);
    assert!(send_report(&mut cluster, 0, early.clone()));
    declare(&mut cluster, Phase::Promoting).unwrap();
    let current = report(&cluster, Vec::new(), true);
    assert!(!send_report(&mut cluster, 0, early) && !send_report(&mut cluster, 1, current.clone()));
    // A partition that is created only now has no records yet.
    follow(&mut cluster, vec![source("t", "a", 3)], true);
    assert!(is_mirrored(&cluster));
    assert_eq!(declare(&mut cluster, Phase::Paused), Err(Reason::InvalidRequest));

    assert!(send_report(&mut cluster, 0, current));
    declare(&mut cluster, Phase::Promoting).unwrap();
    assert_eq!(
        (is_mirrored(&cluster), cluster.stored.mirror("m").unwrap().phase()),
        (false, Phase::Promoted)
    );
}

#[test]
fn copies_wait_for_the_next_mirror_of_their_name_and_a_promoted_one_copies_nothing_anew() {
    let mut cluster = mirroring();
    for expected in [Phase::Promoting, Phase::Promoted] {
        cluster.request(Request::RemoveMirror("m".into())).unwrap();
        assert_eq!(is_mirrored(&cluster), expected == Phase::Promoting);
        declare(&mut cluster, Phase::Promoting).unwrap();
        assert_eq!(cluster.stored.mirror("m").unwrap().phase(), expected);
        let last = report(&cluster, Vec::new(), true);
        assert_eq!(send_report(&mut cluster, 0, last), expected == Phase::Promoting);
    }
}

#[test]
fn a_timeout_on_a_broker_of_the_first_release_stalls_the_promotion() {
    for (remark, remedy) in [
        (
            "the source did not answer for 60 s, so its last records and offsets may be missing",
            Some("bring the source back"),
        ),
        ("open transactions were aborted in 2 partitions", Some("commit or abort")),
        ("the source was still being written to, in 1 partitions", Some("stop its producers")),
        ("3 groups had offsets in open transactions", Some("commit or abort")),
        ("the group \"the source did not answer for \" has members here", None),
    ] {
        let mut cluster = mirroring();
        let phase = Phase::Promoting.into();
        let mirror =
            Mirror { name: "m".into(), phase, promotion_timeout_seconds: 60, ..Mirror::default() };
        cluster.admin_request(Request::ApplyMirror(mirror)).unwrap();
        let problems = vec![Kind::Remark.with_message(remark)];
        let progress = Some(Progress { problems, ..Progress::default() });
        let timed_out = Report { progress, ..report(&cluster, Vec::new(), true) };
        assert!(send_report(&mut cluster, 0, timed_out));
        assert_eq!(is_mirrored(&cluster), remedy.is_some(), "{remark}");
        let Some(remedy) = remedy else { continue };

        let problems = cluster.describe().mirrors.remove(0).1.unwrap().problems;
        let [stall] = &problems[..] else { panic!("{problems:?}") };
        assert!(stall.is_stalled_promotion && stall.message.contains(remedy), "{stall:?}");
        follow(&mut cluster, Vec::new(), true);
        assert!(!is_mirrored(&cluster));
    }
}
