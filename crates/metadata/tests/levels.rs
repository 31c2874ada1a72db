//! Format levels, and the parts of the state that need level 2.

use millrace_ids::*;
use millrace_metadata::*;
use prost::Message;

const PARTITION: PartitionId = PartitionId { topic: TopicId(1), index: 0 };

/// Applies one change, and checks that both the delta and the new state survive encoding.
fn apply_change(state: &ClusterState, change: Change) -> Result<ClusterState, ApplyError> {
    let delta = Delta::new(state.position(), Term(1), Incarnation(1), vec![change]);
    assert_eq!(Delta::decode(delta.encoded().clone()).expect("the bytes were just encoded"), delta);
    let next = state.apply(&delta)?;
    assert_eq!(ClusterState::decode(&next.encode()).expect("the bytes were just encoded"), next);
    Ok(next)
}

fn bootstrapped(format: FormatLevel) -> ClusterState {
    let state =
        apply_change(&ClusterState::default(), Change::Bootstrap { id: ClusterId(1), format });
    let topic = Topic {
        id: PARTITION.topic,
        name: "t".into(),
        config: Config::new(),
        owner: None,
        mirror_origin: None,
        partitions: vec![Partition::default()],
    };
    state
        .and_then(|state| apply_change(&state, Change::CreateTopic(topic)))
        .expect("both are level 1")
}

fn truncation(leader_epoch: i32, offset: i64) -> Change {
    let truncation = UncleanTruncation {
        leader_epoch: LeaderEpoch(leader_epoch),
        offset: Offset(offset),
        sequence: MetadataSequence(3),
    };
    Change::RecordTruncation(PARTITION, truncation)
}

fn spec_with(key: &str, value: &str) -> Change {
    Change::SetSpec(ClusterSpec {
        config: [(key.into(), value.into())].into(),
        ..ClusterSpec::default()
    })
}

#[test]
fn a_change_of_level_2_is_stored_only_after_the_level_is_raised() {
    let old = bootstrapped(FormatLevel::V1);
    let new = apply_change(&old, Change::RaiseFormatLevel(FormatLevel::V2)).unwrap();
    for change in [
        Change::RecordLoss(Loss {
            id: "a".into(),
            ranges: vec![LostRange::default()],
            ..Loss::default()
        }),
        Change::RemoveLoss("a".into()),
        Change::ForgetDeletedTopics(vec![TopicId(2)]),
        truncation(1, 10),
        spec_with("clock.jump.hold.ms", "1"),
    ] {
        let too_low = ApplyError::LevelTooLow { needed: FormatLevel::V2, level: FormatLevel::V1 };
        assert_eq!(apply_change(&old, change.clone()), Err(too_low));
        apply_change(&new, change).unwrap();
    }
}

#[test]
fn what_a_newer_release_wrote_is_rejected_and_never_skipped() {
    let state = bootstrapped(FormatLevel::NEWEST);
    let too_new = FormatLevel(FormatLevel::NEWEST.0 + 1);
    assert_eq!(
        apply_change(&state, Change::RaiseFormatLevel(too_new)),
        Err(ApplyError::FormatTooNew(too_new))
    );

    let unknown_kind =
        proto::Delta { changes: vec![proto::Change { kind: None }], ..Default::default() };
    let decoded = Delta::decode(unknown_kind.encode_to_vec().into());
    assert!(matches!(decoded, Err(DecodeError::UnknownChange)));

    let unknown_value = vec![spec_with("log.cleanup.policy", "archive")];
    let delta = Delta::new(state.position(), Term(1), Incarnation(1), unknown_value);
    assert!(matches!(Delta::decode(delta.encoded().clone()), Err(DecodeError::UnknownValue(_))));
    let snapshot = state.apply(&delta).unwrap().encode();
    assert!(matches!(ClusterState::decode(&snapshot), Err(DecodeError::UnknownValue(_))));
}

#[test]
fn a_consumer_resumes_at_the_lowest_truncation_since_its_epoch() {
    let truncations = [truncation(2, 50), truncation(4, 30), truncation(6, 70)];
    let apply = |state, change| apply_change(&state, change).unwrap();
    let state = truncations.into_iter().fold(bootstrapped(FormatLevel::V2), apply);
    let resume =
        |epoch, offset| state.resume_offset(PARTITION, LeaderEpoch(epoch), Offset(offset)).0;
    assert_eq!([1, 3, 4, 6].map(|epoch| resume(epoch, 100)), [30, 30, 70, 100]);
    assert_eq!(resume(1, 20), 20);
    assert!(
        apply_change(&state, Change::DeleteTopic(PARTITION.topic))
            .unwrap()
            .truncations()
            .is_empty()
    );
}

#[test]
fn truncations_are_bounded_and_merging_them_skips_no_record() {
    let apply =
        |state, epoch| apply_change(&state, truncation(epoch, i64::from(epoch) * 10)).unwrap();
    let state = (1..=100).fold(bootstrapped(FormatLevel::V2), apply);
    assert_eq!(state.truncations()[&PARTITION].len(), 16);
    for epoch in 0..100 {
        let resumed = state.resume_offset(PARTITION, LeaderEpoch(epoch), Offset(i64::MAX));
        assert!(resumed.0 <= i64::from(epoch + 1) * 10, "{epoch}");
    }
}
