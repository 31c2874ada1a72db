//! Committed offsets: their expiry, their limits and their records.

use std::time::Duration;

use millrace_groups::*;
use millrace_ids::{Timestamp, TopicId};
use millrace_metadata::{Change, ClusterTime, FormatLevel};

use crate::rig::*;

const DAY: Duration = Duration::from_hours(24);

fn commit(rig: &mut Rig, from: MemberIdentity<'_>, topic: &str) {
    let id = rig.state.topic_by_name(topic).map(|topic| topic.id);
    let outcome = rig.with(|coordinator, context| {
        let committed = OffsetAndMetadata {
            topic_id: id,
            offset: 7,
            leader_epoch: 3,
            metadata: "é".into(),
            commit_timestamp: context.latest,
            expire_timestamp: None,
        };
        coordinator.handle_commit("g", from, PLAIN, vec![((topic.into(), 0), committed)], context)
    });
    assert_eq!(outcome, Ok(vec![Ok(())]));
}

fn topics(rig: &mut Rig) -> Vec<String> {
    let read = |rig: &mut Rig| {
        rig.with(|coordinator, context| coordinator.offsets("g", None, None, context.state))
            .unwrap()
    };
    let before = read(rig);
    rig.fail_over();
    assert_eq!(read(rig), before);
    before.into_keys().map(|(topic, _)| topic).collect()
}

#[test]
fn a_later_topic_of_the_same_name_does_not_inherit_offsets() {
    let mut rig = Rig::new(1);
    commit(&mut rig, NOT_A_MEMBER, "t");
    assert_eq!(topics(&mut rig), ["t"]);
    rig.change(Change::DeleteTopic(TopicId(1)));
    rig.create(2, "t", 1);
    assert_eq!(topics(&mut rig), [""; 0]);
    rig.wait(DAY);
    assert!(rig.log.is_empty());
}

#[test]
fn an_offset_stays_gone_once_the_cluster_has_forgotten_the_deletion_of_its_topic() {
    let mut rig = Rig::new(1);
    rig.change(Change::RaiseFormatLevel(FormatLevel::V2));
    commit(&mut rig, NOT_A_MEMBER, "t");
    rig.change(Change::DeleteTopic(TopicId(1)));
    rig.change(Change::ForgetDeletedTopics(vec![TopicId(1)]));
    assert_eq!(topics(&mut rig), [""; 0]);
    rig.create(2, "t", 1);
    assert_eq!(topics(&mut rig), [""; 0]);
    rig.wait(DAY);
    assert!(rig.log.is_empty());
}

#[test]
fn an_offset_is_timestamped_with_the_latest_time_and_expires_by_the_earliest() {
    let mut rig = Rig::new(1);
    let survives = |rig: &mut Rig, earliest_day: i64, latest_day: i64| {
        let [earliest, latest] = [earliest_day, latest_day].map(|day| Timestamp(day * 86_400_000));
        rig.time = Some(ClusterTime { earliest, latest });
        rig.wait(SECOND * 1200);
        !topics(rig).is_empty()
    };
    survives(&mut rig, 0, 100);
    commit(&mut rig, NOT_A_MEMBER, "t");
    for (earliest_day, latest_day) in [(0, 200), (100, 200), (50, 50), (106, 106)] {
        assert!(survives(&mut rig, earliest_day, latest_day), "{earliest_day} {latest_day}");
    }
    assert!(!survives(&mut rig, 107, 107));
    assert!(rig.log.is_empty());
}

#[test]
fn committing_the_same_offset_again_does_not_count_as_a_change() {
    let mut rig = Rig::new(1);
    let since = |rig: &mut Rig| {
        rig.with(|coordinator, _| coordinator.offset_unchanged_since("g", &("t".into(), 0)))
    };
    let now = |rig: &mut Rig| rig.with(|_, context| Some(context.latest));
    assert_eq!(since(&mut rig), None);
    commit(&mut rig, NOT_A_MEMBER, "t");
    let first = now(&mut rig);
    rig.wait(SECOND * 90);
    commit(&mut rig, NOT_A_MEMBER, "t");
    assert_eq!(since(&mut rig), first);

    // The same offset in a recreated topic counts as a change.
    rig.change(Change::DeleteTopic(TopicId(1)));
    rig.create(2, "t", 1);
    commit(&mut rig, NOT_A_MEMBER, "t");
    let second = now(&mut rig);
    rig.wait(SECOND);
    rig.fail_over();
    assert_eq!(since(&mut rig), second);
}

/// KIP-211 and KIP-496.
#[test]
fn an_offset_expires_a_week_after_it_was_last_needed() {
    let mut rig = Rig::new(1);
    rig.create(2, "unread", 1);
    let mut client = ConsumerClient::new("m", &["t"]);
    client.heartbeat(&mut rig);
    for topic in ["t", "unread"] {
        commit(
            &mut rig,
            MemberIdentity {
                member_id: "m",
                instance_id: None,
                epoch: client.request.member_epoch,
            },
            topic,
        );
    }
    for _ in 0..8 * 24 * 90 {
        rig.wait(SECOND * 40);
        client.heartbeat(&mut rig);
    }
    assert_eq!(topics(&mut rig), ["t"]);
    rig.wait(DAY * 6);
    assert_eq!(topics(&mut rig), ["t"], "its age counts from when the group emptied");
    rig.wait(DAY * 2);
    assert!(rig.log.is_empty() && rig.with(|coordinator, _| coordinator.list().count()) == 0);
}

#[test]
fn a_record_that_is_malformed_or_of_an_unknown_kind_or_version_is_rejected() {
    let mut rig = crate::classic::stable_pair();
    ConsumerClient::new("n", &["t"]).heartbeat(&mut rig);
    commit(&mut rig, MemberIdentity { member_id: "-a", instance_id: None, epoch: 1 }, "t");
    for (key, (value, timestamp)) in &rig.log {
        assert_eq!(
            GroupLoader::default().replay(key, Some(&value[..value.len() / 2]), *timestamp, None),
            Err(RecordError::Malformed)
        );
        for value in [Some(&value[..]), None] {
            let outcome = GroupLoader::default().replay(b"\0\x63", value, *timestamp, None);
            assert_eq!(outcome, Err(RecordError::UnknownKind(99)));
        }
        let newer = [b"\0\x63", &value[2..]].concat();
        let outcome = GroupLoader::default().replay(key, Some(&newer), *timestamp, None);
        assert_eq!(outcome, Err(RecordError::UnknownVersion(99)));
    }
}

/// The expected values are Kafka's `Utils.abs(groupId.hashCode()) % 50`.
#[test]
fn a_group_lives_where_kafka_would_put_it() {
    let partitions =
        ["", "a", "polygenelubricants", "console-consumer"].map(|id| partition_for(id, 50));
    assert_eq!(partitions, [0, 47, 0, 40]);
}

#[test]
fn what_could_not_be_stored_is_rejected_before_anything_changes() {
    let mut rig = Rig::new(1);
    let mut commit = |group: &str, count| {
        let timestamp = millrace_ids::Timestamp(0);
        let committed = OffsetAndMetadata {
            topic_id: None,
            offset: 7,
            leader_epoch: 3,
            metadata: "m".repeat(4096),
            commit_timestamp: timestamp,
            expire_timestamp: None,
        };
        let offsets = vec![(("t".to_owned(), 0), committed); count];
        rig.with(|coordinator, context| {
            coordinator.handle_commit(group, NOT_A_MEMBER, PLAIN, offsets, context)
        })
        .unwrap_err()
    };
    assert_eq!(commit(&"g".repeat(1025), 1), GroupError::InvalidGroupId);
    assert_eq!(commit("g", 2100), GroupError::CommitTooLarge);
    assert!(rig.log.is_empty());

    for name in ["a", "b", "c", "d", "e", "f", "g"] {
        rig.join(name, |join| join.protocols[0].metadata = vec![0; 7 << 20].into());
    }
    assert_eq!(
        rig.responses["g"],
        DelayedResponse::Join(String::new(), Err(GroupError::MaxSizeReached))
    );
}

#[test]
fn a_full_coordinator_creates_no_group_until_one_is_deleted() {
    let mut rig = Rig::new(1);
    let commit = |rig: &mut Rig, group: usize| {
        let group = group.to_string();
        rig.with(|coordinator, context| {
            coordinator.handle_commit(&group, NOT_A_MEMBER, PLAIN, Vec::new(), context)
        })
    };
    (0..20_000).for_each(|group| assert!(commit(&mut rig, group).is_ok()));
    assert_eq!(commit(&mut rig, 20_000), Err(GroupError::TooManyGroups));
    assert!(commit(&mut rig, 0).is_ok());
    rig.join("a", |_| ());
    assert_eq!(
        rig.responses["a"],
        DelayedResponse::Join(String::new(), Err(GroupError::TooManyGroups))
    );
    let client = ConsumerClient::new("a", &["t"]);
    assert_eq!(client.send(&mut rig).unwrap_err(), GroupError::TooManyGroups);
    rig.with(|coordinator, context| coordinator.handle_delete_group("0", context)).unwrap();
    assert!(client.send(&mut rig).is_ok());
}

/// Compaction keeps the later record, whichever transaction ends first.
#[test]
fn of_two_records_for_a_partition_the_later_wins() {
    let mut rig = Rig::new(1);
    let mut play = |writes: &[Option<i64>], markers: &[(i64, bool)]| {
        rig.with(|coordinator, context| {
            for (offset, producer) in (1..).zip(writes) {
                let kind = producer.map_or(PLAIN, |id| CommitKind::InTransaction(id, 0));
                let committed = OffsetAndMetadata {
                    topic_id: Some(TopicId(1)),
                    offset,
                    leader_epoch: 0,
                    metadata: String::new(),
                    commit_timestamp: context.latest,
                    expire_timestamp: None,
                };
                coordinator
                    .handle_commit(
                        "g",
                        NOT_A_MEMBER,
                        kind,
                        vec![(("t".into(), 0), committed)],
                        context,
                    )
                    .unwrap();
            }
            markers
                .iter()
                .for_each(|&(producer, is_commit)| coordinator.handle_marker(producer, is_commit));
            let offsets = coordinator.offsets("g", None, None, context.state).unwrap();
            (
                offsets.into_values().next().unwrap().offset,
                coordinator.unstable_partitions("g").len(),
            )
        })
    };
    assert_eq!(play(&[None, Some(7)], &[]), (1, 1));
    assert_eq!(play(&[None, Some(7)], &[(7, false)]), (1, 0));
    assert_eq!(play(&[Some(7), None], &[(7, true)]), (2, 0));
    assert_eq!(play(&[None, Some(7), Some(8)], &[(8, true), (7, true)]), (3, 0));
    assert_eq!(play(&[None, Some(7), Some(8)], &[(7, true)]), (2, 1));
}

/// The group indexes the first protocol of a classic member, so such a record must not be loaded.
#[test]
fn a_stored_classic_member_without_protocols_is_rejected() {
    let key = b"\0\x05\0\x01g\0\x01m";
    let fields = b"\0\0\0\0\x01\x01\x01\x01\0\0\0\0\0";
    // Each tagged field holds a session timeout of 0 and a list of protocols.
    let one_protocol = b"\x01\0\x0b\x01\0\0\0\0\x02\x02p\x01\0\0";
    let no_protocol = b"\x01\0\x07\x01\0\0\0\0\x01\0";
    let replay = |tagged_field: &[u8]| {
        let value = [fields, tagged_field].concat();
        GroupLoader::default().replay(key, Some(&value), Timestamp(0), None)
    };
    assert_eq!(replay(one_protocol), Ok(()));
    assert_eq!(replay(no_protocol), Err(RecordError::Malformed));
}

/// Release 0.1 writes an offset in version 3, followed by the topic id, or in version 1 if the
/// client set an expiry time.
#[test]
fn the_offset_records_of_release_0_1_are_read_and_written_unchanged() {
    let key = b"\0\x01\0\x01g\0\x01t\0\0\0\0";
    let [offset, commit_ms, expire_ms] = [7_i64, 5, 9].map(i64::to_be_bytes);
    let leader_epoch = 3_i32.to_be_bytes();
    let topic_id = 1_u128.to_be_bytes();
    let version_3 =
        [&[0, 3][..], &offset, &leader_epoch, b"\0\x01m", &commit_ms, &topic_id].concat();
    let version_1 = [&[0, 1][..], &offset, b"\0\x01m", &commit_ms, &expire_ms].concat();
    let plain = OffsetAndMetadata {
        topic_id: Some(TopicId(1)),
        offset: 7,
        leader_epoch: 3,
        metadata: "m".into(),
        commit_timestamp: Timestamp(5),
        expire_timestamp: None,
    };
    let expiring = OffsetAndMetadata {
        topic_id: None,
        leader_epoch: -1,
        expire_timestamp: Some(Timestamp(9)),
        ..plain.clone()
    };
    for (value, committed) in [(version_3, plain), (version_1, expiring)] {
        let mut rig = Rig::new(1);
        let offsets = vec![(("t".to_owned(), 0), committed)];
        rig.with(|coordinator, context| {
            coordinator.handle_commit("g", NOT_A_MEMBER, PLAIN, offsets.clone(), context)
        })
        .unwrap();
        assert_eq!(rig.log[&key[..]].0, value);
        rig.fail_over();
        let loaded = rig
            .with(|coordinator, context| coordinator.offsets("g", None, None, context.state))
            .unwrap();
        assert_eq!(Vec::from_iter(loaded), offsets);
    }
    let version_4 = GroupLoader::default().replay(key, Some(&[0, 4]), Timestamp(0), None);
    assert_eq!(version_4, Err(RecordError::UnknownVersion(4)));
}
