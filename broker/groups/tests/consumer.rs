//! Groups that use the consumer protocol (KIP-848), and their assignors.

use millrace_groups::*;
use millrace_ids::{PartitionId, TopicId};
use millrace_metadata::{Change, FormatLevel, Partition};
use proptest::collection::vec;
use proptest::prelude::*;

use crate::rig::*;

fn clients(count: usize, topics: &[&str]) -> Vec<ConsumerClient> {
    (0..count).map(|index| ConsumerClient::new(&index.to_string(), topics)).collect()
}

#[test]
fn uniform_moves_only_what_a_newcomer_takes() {
    let mut rig = Rig::new(7);
    rig.create(2, "u", 5);
    let mut all = clients(4, &["t", "u"]);
    assert_eq!(stabilize(&mut rig, &mut all[..3]), [4; 3]);
    let before = all.clone();
    assert_eq!(stabilize(&mut rig, &mut all), [3; 4]);
    assert!((0..3).all(|index| all[index].owned.is_subset(&before[index].owned)));
}

#[test]
fn uniform_balances_different_subscriptions() {
    let mut rig = Rig::new(6);
    rig.create(2, "u", 3);
    let mut all = [
        ConsumerClient::new("a", &["t", "u"]),
        ConsumerClient::new("b", &["t"]),
        ConsumerClient::new("c", &["t"]),
    ];
    assert_eq!(stabilize(&mut rig, &mut all), [3; 3]);
}

#[test]
fn range_splits_equal_topics_alike() {
    let mut rig = Rig::new(5);
    rig.create(2, "u", 5);
    let mut all = clients(2, &["t", "u"]);
    all[1].request.assignor = Some("range".into());
    stabilize(&mut rig, &mut all);
    assert!(all[0].owned.iter().map(|partition| partition.index).eq([0, 1, 2, 0, 1, 2]));
}

#[test]
fn a_regular_expression_matches_whole_names_and_follows_the_topics() {
    let mut rig = Rig::new(1);
    let mut all = clients(1, &[]);
    all[0].request.regex = Some(r"t|u\d|__.*".into());
    assert_eq!(stabilize(&mut rig, &mut all), [1]);
    for (id, name) in [(2, "u1"), (3, "tt"), (4, "u12"), (5, "__consumer_offsets")] {
        rig.create(id, name, 2);
    }
    rig.change(Change::SetPartition(
        PartitionId { topic: TopicId(1), index: 1 },
        Partition::default(),
    ));
    assert_eq!(stabilize(&mut rig, &mut all), [6]);
    rig.change(Change::DeleteTopic(TopicId(2)));
    assert_eq!(stabilize(&mut rig, &mut all), [4]);
    all[0].request.regex = Some("a)(b".into());
    assert!(matches!(all[0].send(&mut rig), Err(GroupError::InvalidRegex(_))));
}

#[test]
fn a_regular_expression_matches_only_what_its_member_may_describe() {
    use millrace_metadata::access::{
        AccessChange, AccessControl, Acl, AclRule, Effect, Operation, PatternKind, ResourceKind,
    };
    let mut rig = Rig::new(1);
    rig.create(2, "u", 2);
    let rule = AclRule {
        kind: ResourceKind::Topic,
        name: "u".into(),
        pattern: PatternKind::Literal,
        operation: Operation::Read,
        effect: Effect::Allow,
        host: "*".into(),
    };
    let mut access = AccessControl::default();
    access.apply(AccessChange::AddAcl(Acl { principal: "User:*".into(), rule }));
    let mut all = clients(1, &[]);
    all[0].request.regex = Some(".*".into());
    all[0].request.acls = Some(access.acls_for("User:me", [127, 0, 0, 1].into()));
    assert_eq!(stabilize(&mut rig, &mut all), [2]);
    all[0].request.acls = None;
    assert_eq!(stabilize(&mut rig, &mut all), [3]);
}

#[test]
fn a_member_that_never_revokes_is_removed_by_its_rebalance_timeout() {
    let mut rig = Rig::new(2);
    let mut all = clients(2, &["t"]);
    stabilize(&mut rig, &mut all[..1]);
    for _ in 0..6 {
        all[1].heartbeat(&mut rig);
        assert_eq!(
            (all[0].send(&mut rig).unwrap().assignment.unwrap().len(), all[1].owned.len()),
            (1, 0)
        );
        rig.wait(SECOND * 10);
    }
    assert_eq!(all[0].send(&mut rig), Err(GroupError::UnknownMemberId));
    assert_eq!(stabilize(&mut rig, &mut all[1..]), [2]);
    rig.wait(SECOND * 45);
    assert_eq!(rig.consumer().state, "Empty");
}

#[derive(Clone, Debug)]
enum Event {
    Heartbeat(usize),
    LoseResponse(usize),
    Leave(usize),
    Resubscribe(usize, bool),
    FailOver,
}

proptest! {
    #[test]
    fn no_partition_ever_has_two_owners_and_all_end_with_one(events in vec(prop_oneof![
        6 => (0..4_usize).prop_map(Event::Heartbeat),
        2 => (0..4_usize).prop_map(Event::LoseResponse),
        1 => (0..4_usize).prop_map(Event::Leave),
        1 => (1..4_usize, any::<bool>()).prop_map(|(index, both)| Event::Resubscribe(index, both)),
        1 => Just(Event::FailOver),
    ], 0..80)) {
        let mut rig = Rig::new(5);
        rig.create(2, "u", 3);
        let mut all = clients(4, &["t", "u"]);
        all[0].heartbeat(&mut rig);
        for event in events {
            match event {
                Event::Heartbeat(index) => all[index].heartbeat(&mut rig),
                Event::LoseResponse(index) => _ = all[index].send(&mut rig),
                Event::Leave(index) => {
                    all[index].request.member_epoch = -1;
                    all[index].owned.clear();
                    _ = all[index].send(&mut rig);
                    all[index].request.member_epoch = 0;
                }
                Event::Resubscribe(index, both) => {
                    all[index].request.topics = ConsumerClient::new("", &["t", "u"][..1 + usize::from(both)]).request.topics;
                }
                Event::FailOver => {
                    let before = rig.consumer();
                    rig.fail_over();
                    prop_assert_eq!(rig.consumer(), before);
                }
            }
            let owned: Vec<_> = all.iter().flat_map(|client| &client.owned).collect();
            prop_assert_eq!(Partitions::from_iter(owned.iter().copied().copied()).len(), owned.len());
        }
        prop_assert_eq!(stabilize(&mut rig, &mut all).iter().sum::<usize>(), 8);
    }
}

#[test]
fn a_commit_of_an_earlier_epoch_counts_only_for_partitions_owned_ever_since() {
    let mut rig = Rig::new(2);
    rig.change(Change::RaiseFormatLevel(FormatLevel::V2));
    let mut all = clients(2, &["t"]);
    stabilize(&mut rig, &mut all);
    let earlier = all[0].request.member_epoch;
    let kept = *all[0].owned.first().unwrap();
    let gained = *all[1].owned.first().unwrap();
    all[1].request.member_epoch = -1;
    all[1].send(&mut rig).unwrap();
    assert_eq!(stabilize(&mut rig, &mut all[..1]), [2]);

    let commit = |rig: &mut Rig, epoch, id: PartitionId| {
        let from = MemberIdentity { member_id: "0", instance_id: None, epoch };
        let offsets = vec![(("t".to_owned(), id.index), rig.offset(1))];
        rig.with(|coordinator, context| {
            coordinator.handle_commit("g", from, PLAIN, offsets, context)
        })
        .map(drop)
    };
    let later = all[0].request.member_epoch + 1;
    for _ in 0..2 {
        assert_eq!(commit(&mut rig, earlier, kept), Ok(()));
        assert_eq!(commit(&mut rig, earlier, gained), Err(GroupError::StaleMemberEpoch));
        assert_eq!(commit(&mut rig, later, kept), Err(GroupError::StaleMemberEpoch));
        rig.fail_over();
    }
}

/// The value for level 2 is what Kafka 4.4 encodes for `ConsumerGroupCurrentMemberAssignmentValue`.
#[test]
fn assignment_epochs_are_stored_in_kafkas_format_from_level_2() {
    let stored_assignment = |level: Option<FormatLevel>| {
        let mut rig = Rig::new(1);
        level.into_iter().for_each(|level| rig.change(Change::RaiseFormatLevel(level)));
        let mut all = clients(1, &["t"]);
        stabilize(&mut rig, &mut all);
        let added = PartitionId { topic: TopicId(1), index: 1 };
        rig.change(Change::SetPartition(added, Partition::default()));
        stabilize(&mut rig, &mut all);
        let (value, _) = &rig.log[&b"\0\x08\0\x01g\0\x010"[..]];
        value.iter().map(|byte| format!("{byte:02x}")).collect::<String>()
    };
    let start = "000000000002000000010002\
                 00000000000000000000000000000001\
                 030000000000000001";
    assert_eq!(stored_assignment(None), format!("{start}000100"));
    assert_eq!(
        stored_assignment(Some(FormatLevel::V2)),
        format!("{start}0100090300000001000000020100")
    );
}

#[test]
fn a_member_keeps_its_epoch_until_it_has_revoked_everything() {
    let mut rig = Rig::new(6);
    let mut all = clients(3, &["t"]);
    stabilize(&mut rig, &mut all[..1]);
    all[1].heartbeat(&mut rig);
    let before = all[0].clone();
    all[0].heartbeat(&mut rig);
    let after_first_round = all[0].clone();
    all[2].heartbeat(&mut rig);
    all[0].heartbeat(&mut rig);
    assert_eq!((after_first_round.owned.len(), all[0].owned.len()), (3, 2));
    assert_eq!(all[0].request.member_epoch, before.request.member_epoch);

    // A delayed acknowledgement of the first round does not end the second.
    let response = after_first_round.send(&mut rig).unwrap();
    assert_eq!(response.member_epoch, before.request.member_epoch);
    assert_eq!(stabilize(&mut rig, &mut all), [2; 3]);
}

#[test]
fn the_group_rebalances_when_most_members_request_another_assignor() {
    let mut rig = Rig::new(3);
    rig.create(2, "u", 3);
    let mut all = clients(2, &["t", "u"]);
    assert_eq!(stabilize(&mut rig, &mut all), [3, 3]);
    all[0].request.assignor = Some("range".into());
    assert_eq!(stabilize(&mut rig, &mut all), [4, 2]);
    let epoch = rig.consumer().epoch;
    all[1].request.assignor = Some("range".into());
    stabilize(&mut rig, &mut all);
    assert_eq!(rig.consumer().epoch, epoch);
}

#[test]
fn only_leaving_and_revoking_after_a_new_subscription_delay_the_response() {
    let mut rig = Rig::new(2);
    rig.create(2, "u", 1);
    let mut all = clients(2, &["t"]);
    stabilize(&mut rig, &mut all[..1]);
    assert_eq!(all[1].send(&mut rig).unwrap().delay, None);
    assert_eq!(all[0].send(&mut rig).unwrap().delay, None);
    stabilize(&mut rig, &mut all);
    all[0].request.topics = ConsumerClient::new("", &["u"]).request.topics;
    assert_eq!(all[0].send(&mut rig).unwrap().delay, Some(SECOND / 40));
    assert_eq!(all[0].send(&mut rig).unwrap().delay, None);
    all[1].request.member_epoch = -1;
    assert_eq!(all[1].send(&mut rig).unwrap().delay, Some(SECOND / 40));
}
