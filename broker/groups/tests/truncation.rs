//! After data loss, offsets are reused. No group may skip the records that are then written at
//! them.

use millrace_groups::*;
use millrace_ids::*;
use millrace_metadata::*;

use crate::rig::*;

const NO_EPOCH: i32 = -1;
const MEMBER: MemberIdentity<'_> = MemberIdentity { member_id: "-a", instance_id: None, epoch: 1 };
const IN_TRANSACTION: CommitKind = CommitKind::InTransaction(7, 0);

fn at_level_two() -> Rig {
    let mut rig = Rig::new(1);
    rig.change(Change::RaiseFormatLevel(FormatLevel::V2));
    rig
}

fn with_member() -> Rig {
    let mut rig = at_level_two();
    join(&mut rig, 1);
    rig
}

fn join(rig: &mut Rig, generation: i32) {
    rig.join("a", |_| ());
    rig.wait(SECOND * 3);
    rig.sync("-a", generation);
    assert_eq!(rig.classic(), "Stable: -a");
}

fn truncate(rig: &mut Rig, leader_epoch: i32, offset: i64) {
    let truncation = UncleanTruncation {
        leader_epoch: LeaderEpoch(leader_epoch),
        offset: Offset(offset),
        sequence: rig.state.position().sequence.next(),
    };
    rig.change(Change::RecordTruncation(PartitionId { topic: TopicId(1), index: 0 }, truncation));
}

fn commit(
    rig: &mut Rig,
    from: MemberIdentity<'_>,
    kind: CommitKind,
    (offset, leader_epoch): (i64, i32),
) -> Result<(), GroupError> {
    let offsets = vec![(("t".into(), 0), OffsetAndMetadata { leader_epoch, ..rig.offset(offset) })];
    rig.with(|coordinator, context| coordinator.handle_commit("g", from, kind, offsets, context))?
        .remove(0)
}

fn fetch(rig: &mut Rig) -> Option<i64> {
    let found = rig
        .with(|coordinator, context| coordinator.offsets("g", None, None, context.state))
        .unwrap();
    found.into_values().next().map(|committed| committed.offset)
}

/// Returns the committed offset, and checks that a failover does not change it.
fn fetch_across_failover(rig: &mut Rig) -> Option<i64> {
    let found = fetch(rig);
    rig.fail_over();
    assert_eq!(fetch(rig), found);
    found
}

#[test]
fn an_offset_from_before_is_rewound_whether_or_not_its_coordinator_was_up() {
    for was_down in [false, true] {
        // At level 1 the record is the one that release 0.1 writes.
        let mut rig = Rig::new(1);
        commit(&mut rig, NOT_A_MEMBER, PLAIN, (20, NO_EPOCH)).unwrap();
        let before = rig.log.clone();
        rig.change(Change::RaiseFormatLevel(FormatLevel::V2));
        truncate(&mut rig, 3, 10);
        if was_down {
            rig.fail_over();
        }
        assert_eq!(fetch_across_failover(&mut rig), Some(10));
        let (value, _) = rig.log.values().next().unwrap();
        assert_eq!(value[2..10], 10_i64.to_be_bytes(), "lag monitors read the record");

        rig.log = before;
        rig.fail_over();
        assert_eq!(fetch(&mut rig), Some(10), "a second loss took the rewritten record");
    }
}

#[test]
fn a_later_commit_is_kept_until_the_next_truncation() {
    for expires in [None, Some(Timestamp(i64::MAX))] {
        let mut rig = at_level_two();
        commit(&mut rig, NOT_A_MEMBER, PLAIN, (20, 0)).unwrap();
        truncate(&mut rig, 3, 10);
        let offsets = vec![(
            ("t".into(), 0),
            OffsetAndMetadata { expire_timestamp: expires, ..rig.offset(20) },
        )];
        rig.with(|coordinator, context| {
            coordinator.handle_commit("g", NOT_A_MEMBER, PLAIN, offsets, context)
        })
        .unwrap();
        assert_eq!(fetch_across_failover(&mut rig), Some(20));
        truncate(&mut rig, 5, 30);
        assert_eq!(fetch_across_failover(&mut rig), Some(20));
        truncate(&mut rig, 7, 15);
        assert_eq!(fetch_across_failover(&mut rig), Some(15));
    }
}

#[test]
fn a_pending_offset_is_rewound_and_still_counts_only_if_it_commits() {
    for (is_commit, expected) in [(true, 10), (false, 5)] {
        let mut rig = at_level_two();
        commit(&mut rig, NOT_A_MEMBER, PLAIN, (5, 0)).unwrap();
        commit(&mut rig, NOT_A_MEMBER, IN_TRANSACTION, (20, 0)).unwrap();
        truncate(&mut rig, 3, 10);
        assert_eq!(rig.with(|coordinator, _| coordinator.unstable_partitions("g").len()), 1);
        rig.with(|coordinator, _| coordinator.handle_marker(7, is_commit));
        assert_eq!(fetch(&mut rig), Some(expected));
    }
}

#[test]
fn members_rejoin_once_if_their_offset_was_lost_or_has_no_leader_epoch() {
    for (committed, was_down) in [((20, 0), false), ((20, 0), true), ((10, NO_EPOCH), true)] {
        let mut rig = with_member();
        commit(&mut rig, MEMBER, PLAIN, committed).unwrap();
        truncate(&mut rig, 3, 10);
        if was_down {
            rig.fail_over();
        }
        assert_eq!(rig.heartbeat("-a", 1), Err(GroupError::UnknownMemberId));
        rig.fail_over();
        assert_eq!(commit(&mut rig, MEMBER, PLAIN, (25, 0)), Err(GroupError::UnknownMemberId));
        assert_eq!(fetch(&mut rig), Some(10));

        join(&mut rig, 3);
        rig.fail_over();
        commit(&mut rig, MemberIdentity { epoch: 3, ..MEMBER }, PLAIN, (25, NO_EPOCH)).unwrap();
        assert_eq!(fetch_across_failover(&mut rig), Some(25));
        assert_eq!(rig.heartbeat("-a", 3), Ok(()));
    }
}

#[test]
fn a_member_that_tracks_leader_epochs_is_left_alone_when_nothing_was_lost() {
    let mut rig = with_member();
    commit(&mut rig, MEMBER, PLAIN, (8, 0)).unwrap();
    truncate(&mut rig, 3, 10);
    for committed in [(10, 0), (15, 3), (16, NO_EPOCH)] {
        commit(&mut rig, MEMBER, PLAIN, committed).unwrap();
        assert_eq!(fetch_across_failover(&mut rig), Some(committed.0));
    }
    assert_eq!(rig.heartbeat("-a", 1), Ok(()));
}

#[test]
fn a_commit_from_a_stale_position_is_rewound() {
    for leader_epoch in [0, NO_EPOCH] {
        let mut rig = with_member();
        truncate(&mut rig, 3, 10);
        rig.fail_over();
        assert_eq!(rig.heartbeat("-a", 1), Ok(()), "without an offset it would start at the end");
        commit(&mut rig, MEMBER, PLAIN, (25, leader_epoch)).unwrap();
        assert_eq!(fetch_across_failover(&mut rig), Some(10));
        assert_eq!(rig.heartbeat("-a", 1), Err(GroupError::UnknownMemberId));
    }
}

#[test]
fn a_transaction_with_a_stale_position_must_abort() {
    let mut rig = with_member();
    truncate(&mut rig, 3, 10);
    assert_eq!(commit(&mut rig, MEMBER, IN_TRANSACTION, (25, 0)), Err(GroupError::UnknownMemberId));
    rig.with(|coordinator, _| coordinator.handle_marker(7, true));
    assert_eq!((fetch_across_failover(&mut rig), rig.classic()), (None, "Empty:".into()));
}

#[test]
fn members_of_the_consumer_protocol_rejoin_too() {
    let mut rig = at_level_two();
    let mut client = ConsumerClient::new("m", &["t"]);
    let sender = |client: &ConsumerClient| MemberIdentity {
        member_id: "m",
        instance_id: None,
        epoch: client.request.member_epoch,
    };
    client.heartbeat(&mut rig);
    commit(&mut rig, sender(&client), PLAIN, (20, 0)).unwrap();
    truncate(&mut rig, 3, 10);
    assert_eq!(client.send(&mut rig), Err(GroupError::UnknownMemberId));
    assert_eq!(stabilize(&mut rig, std::slice::from_mut(&mut client)), [1]);
    assert_eq!(fetch_across_failover(&mut rig), Some(10));
    commit(&mut rig, sender(&client), PLAIN, (25, NO_EPOCH)).unwrap();
    assert_eq!(fetch_across_failover(&mut rig), Some(25));
}

#[test]
fn pending_offsets_whose_marker_is_lost_do_not_stay_unstable() {
    let mut rig = Rig::new(1);
    commit(&mut rig, NOT_A_MEMBER, IN_TRANSACTION, (20, 0)).unwrap();
    for is_open in [true, false] {
        let mut loader = GroupLoader::default();
        for (key, (value, timestamp)) in &rig.log {
            loader.replay(key, Some(value), *timestamp, Some(7)).unwrap();
        }
        loader.abort_unless_open(|_| is_open);
        let coordinator: GroupCoordinator<()> = rig.with(|_, context| loader.finish(context));
        assert_eq!(coordinator.unstable_partitions("g").len(), usize::from(is_open));
    }
}
