use millrace_coordinator_core::{ConfigEdit, Reason, Request, TopicAlteration, TopicChange};
use millrace_ids::TopicId;
use millrace_metadata::mirror::{Kind, Mirror, Phase, Progress, Report, SourceTopic};
use millrace_metadata::{ClusterState, OwningResource};

use crate::world::*;

fn declare(world: &mut World, phase: Phase) -> Result<(), Reason> {
    let mirror = Mirror { name: "m".into(), phase: phase.into(), ..Mirror::default() };
    world.ask_topic(Request::ApplyMirror(mirror)).map(drop).map_err(|it| it.reason)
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

fn report(world: &World, topics: Vec<SourceTopic>, finishes: bool) -> Report {
    let revision = world.stored.mirror("m").unwrap().revision;
    Report {
        mirror: "m".into(),
        revision,
        topics,
        completes_promotion: finishes,
        ..Report::default()
    }
}

/// Returns whether it was taken.
fn tell(world: &mut World, from: i32, report: Report) -> bool {
    let ids = (100..).map(TopicId).take(report.topics.len()).collect();
    world.ask(Request::ReportMirror(world.member(from), report, ids)).is_ok()
}

fn follow(world: &mut World, topics: Vec<SourceTopic>, finishes: bool) -> Progress {
    let report = report(world, topics, finishes);
    assert!(tell(world, 0, report));
    world.describe().mirrors.remove(0).1.unwrap_or_default()
}

fn copying() -> World {
    let mut world = World::founded(3);
    declare(&mut world, Phase::Mirroring).unwrap();
    follow(&mut world, vec![source("t", "a", 2)], false);
    world
}

fn is_held(world: &World) -> bool {
    world.stored.topic_by_name("t").unwrap().active_mirror().is_some()
}

#[test]
fn a_copy_follows_only_its_own_source_and_nothing_else_is_touched() {
    let mut world = copying();
    world.create(topic(1, "local")).unwrap();
    let before = world.stored.position();
    declare(&mut world, Phase::Mirroring).unwrap();
    let others =
        vec![source("t", "b", 9), source("local", "c", 9), source("__consumer_offsets", "d", 9)];
    let kinds = follow(&mut world, others, false).problems.into_iter().map(|it| it.kind());
    assert_eq!((Vec::from_iter(kinds), world.stored.position()), (vec![Kind::Lasting; 3], before));

    follow(&mut world, vec![source("t", "a", 3)], false);
    let copy = world.stored.topic_by_name("t").unwrap();
    assert_eq!((copy.partitions.len(), &*copy.config["retention.ms"]), (3, "3"));
    assert_eq!(ClusterState::decode(&world.stored.encode()).unwrap(), *world.stored);
}

#[test]
fn what_the_source_decides_cannot_be_changed_here() {
    let mut world = copying();
    let set = |key: &str| TopicChange::Configure {
        edits: vec![(key.to_owned(), ConfigEdit::Set("1".into()))],
        replace: false,
    };
    let grow = TopicChange::AddPartitions { partitions: 5, assignments: None };
    for (change, is_allowed) in
        [(set("retention.ms"), false), (grow, false), (set("flush.messages"), true)]
    {
        let alterations = vec![TopicAlteration { topic: TopicId(100), change }];
        let outcome = world.ask_topic(Request::AlterTopics { alterations, validate_only: false });
        assert_eq!(outcome.is_ok(), is_allowed, "{outcome:?}");
    }
    let adoption = world.ask_topic(Request::ApplyTopic(topic(1, "t"), OwningResource::default()));
    assert!(adoption.unwrap_err().message.contains("StreamMirror"));
}

#[test]
fn only_the_stewards_word_on_the_present_mirror_promotes_and_that_is_final() {
    let mut world = copying();
    let early = report(&world, Vec::new(), true);
    assert!(tell(&mut world, 0, early.clone()));
    declare(&mut world, Phase::Promoting).unwrap();
    let current = report(&world, Vec::new(), true);
    assert!(!tell(&mut world, 0, early) && !tell(&mut world, 1, current.clone()));
    // A partition that is only now made has nothing copied.
    follow(&mut world, vec![source("t", "a", 3)], true);
    assert!(is_held(&world));
    assert_eq!(declare(&mut world, Phase::Paused), Err(Reason::InvalidRequest));

    assert!(tell(&mut world, 0, current));
    declare(&mut world, Phase::Promoting).unwrap();
    assert_eq!(
        (is_held(&world), world.stored.mirror("m").unwrap().phase()),
        (false, Phase::Promoted)
    );
}

#[test]
fn copies_wait_for_the_next_mirror_of_their_name_and_a_promoted_one_copies_nothing_anew() {
    let mut world = copying();
    for expected in [Phase::Promoting, Phase::Promoted] {
        world.ask(Request::RemoveMirror("m".into())).unwrap();
        assert_eq!(is_held(&world), expected == Phase::Promoting);
        declare(&mut world, Phase::Promoting).unwrap();
        assert_eq!(world.stored.mirror("m").unwrap().phase(), expected);
        let last = report(&world, Vec::new(), true);
        assert_eq!(tell(&mut world, 0, last), expected == Phase::Promoting);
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
        let mut world = copying();
        let phase = Phase::Promoting.into();
        let mirror =
            Mirror { name: "m".into(), phase, promotion_timeout_seconds: 60, ..Mirror::default() };
        world.ask_topic(Request::ApplyMirror(mirror)).unwrap();
        let problems = vec![Kind::Remark.with_message(remark)];
        let progress = Some(Progress { problems, ..Progress::default() });
        let timed_out = Report { progress, ..report(&world, Vec::new(), true) };
        assert!(tell(&mut world, 0, timed_out));
        assert_eq!(is_held(&world), remedy.is_some(), "{remark}");
        let Some(remedy) = remedy else { continue };

        let problems = world.describe().mirrors.remove(0).1.unwrap().problems;
        let [stall] = &problems[..] else { panic!("{problems:?}") };
        assert!(stall.is_stalled_promotion && stall.message.contains(remedy), "{stall:?}");
        follow(&mut world, Vec::new(), true);
        assert!(!is_held(&world));
    }
}
