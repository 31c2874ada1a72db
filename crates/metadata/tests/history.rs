//! The state, its deltas and their stored form.

use millrace_ids::*;
use millrace_metadata::*;

const ORDERS: TopicId = TopicId(7 << 64 | 1);
const SCRATCH: TopicId = TopicId(2);

fn delta(state: &ClusterState, term: u64, holder: u64, changes: Vec<Change>) -> Delta {
    Delta::new(state.position(), Term(term), Incarnation(holder), changes)
}

/// Applies one empty delta for each `(term, holder)`.
fn extend(state: &ClusterState, terms: impl IntoIterator<Item = (u64, u64)>) -> ClusterState {
    terms.into_iter().fold(state.clone(), |state, (term, holder)| {
        state.apply(&delta(&state, term, holder, vec![])).expect("the delta follows the state")
    })
}

fn topic(id: TopicId, name: &str) -> Topic {
    let partitions = vec![Partition::default()];
    Topic {
        id,
        name: name.into(),
        config: Config::new(),
        owner: None,
        mirror_origin: None,
        partitions,
    }
}

fn partition() -> Partition {
    Partition {
        replicas: [2, 0, 1]
            .map(|id| ReplicaAssignment { broker: BrokerId(id), assigned_at: MetadataSequence(1) })
            .into(),
        // Zero must not be taken for none.
        leader: Some(BrokerId(0)),
        leader_epoch: LeaderEpoch(3),
        partition_epoch: PartitionEpoch(4),
        isr: vec![BrokerId(0)],
        elr: vec![BrokerId(1)],
        last_known_elr: vec![BrokerId(2)],
        known_high_watermark: Offset(1 << 40),
        ..Partition::default()
    }
}

/// Returns the delta of the golden files, which bootstraps a cluster and sets most kinds of field.
fn first_delta() -> Delta {
    let config = Config::from([("k".to_owned(), "v".to_owned())]);
    let owner = OwningResource {
        namespace: "ns".into(),
        name: "o".into(),
        uid: "u".into(),
        ..OwningResource::default()
    };
    let broker = BrokerRegistration {
        id: BrokerId(1),
        epoch: BrokerEpoch(5),
        incarnation: Incarnation(u64::MAX),
        volume: VolumeId(6),
        listeners: vec![AdvertisedListener {
            name: PLAIN_LISTENER.into(),
            address: Some(Address { host: "h".into(), port: 9092 }),
            authenticates: false,
        }],
        peer_address: "[::1]:9093".parse().expect("an address"),
        rack: Some("a".into()),
        status: BrokerStatus::Stopping,
        max_format_level: FormatLevel::V1,
    };
    let racks = [(BrokerId(1), "b".to_owned()), (BrokerId(2), "c".to_owned())].into();
    let changes = vec![
        Change::Bootstrap { id: ClusterId(u128::MAX - 1), format: FormatLevel::V1 },
        Change::SetCoordinatorAddress(([127, 0, 0, 1], 9094).into()),
        Change::SetSpec(ClusterSpec {
            broker_count: 3,
            config: config.clone(),
            racks,
            ..ClusterSpec::default()
        }),
        Change::SetBroker(broker),
        Change::RaiseBrokerEpoch(BrokerEpoch(9)),
        Change::CreateTopic(topic(ORDERS, "orders")),
        Change::CreateTopic(topic(SCRATCH, "scratch")),
        Change::ConfigureTopic { id: ORDERS, config, owner: Some(owner) },
        Change::SetPartition(PartitionId { topic: ORDERS, index: 1 }, partition()),
        Change::DeleteTopic(SCRATCH),
    ];
    delta(&ClusterState::default(), 1, 11, changes)
}

fn bootstrapped() -> ClusterState {
    ClusterState::default().apply(&first_delta()).expect("the delta follows the state")
}

#[test]
fn each_change_takes_effect() {
    let state = bootstrapped();
    assert_eq!(
        (state.id(), state.format_level()),
        (Some(ClusterId(u128::MAX - 1)), FormatLevel::V1)
    );
    assert_eq!(state.coordinator_address().unwrap().port(), 9094);
    assert_eq!(state.last_broker_epoch(), BrokerEpoch(9));
    assert_eq!([0, 1, 2].map(|id| state.rack(BrokerId(id))), [None, Some("a"), Some("c")]);
    assert_eq!(state.topic_by_name("orders").unwrap().owner.as_ref().unwrap().uid, "u");
    assert_eq!(state.partition(PartitionId { topic: ORDERS, index: 1 }), Some(&partition()));
    assert_eq!(state.partition(PartitionId { topic: ORDERS, index: -1 }), None);
    assert_eq!(state.topic_by_name("scratch"), None);
    assert!(state.is_topic_deleted(SCRATCH) && !state.is_topic_deleted(TopicId(99)));
}

#[test]
fn states_and_deltas_survive_encoding() {
    for state in
        [ClusterState::default(), bootstrapped(), extend(&bootstrapped(), [(2, 22), (3, 33)])]
    {
        assert_eq!(ClusterState::decode(&state.encode()).unwrap(), state);
    }
    assert_eq!(Delta::decode(first_delta().encoded().clone()).unwrap(), first_delta());
}

/// These bytes are on users' disks. New fields may change what is written, but never how these
/// bytes are read.
#[test]
fn format_one_is_stable() {
    let unhex = |text: &str| -> Vec<u8> {
        let digits: Vec<_> = text.chars().filter_map(|character| character.to_digit(16)).collect();
        digits.chunks(2).map(|pair| (pair[0] << 4 | pair[1]) as u8).collect()
    };
    let delta = unhex(include_str!("golden/delta-1.hex"));
    let snapshot = unhex(include_str!("golden/snapshot-1.hex"));
    assert_eq!(Delta::decode(delta.into()).unwrap(), first_delta());
    assert_eq!(ClusterState::decode(&snapshot).unwrap(), bootstrapped());
    assert_eq!(bootstrapped().encode(), snapshot);
}

#[test]
fn reassignments_and_throttles_survive_encoding() {
    let config = Config::from([("k".to_owned(), "v".to_owned())]);
    let reassignment = Some(Box::new(OngoingReassignment {
        original_replicas: vec![BrokerId(1)],
        target_replicas: vec![BrokerId(2), BrokerId(0)],
    }));
    let balancing = Balancing { is_off: true, throttle_bytes_per_second: 7.try_into().ok() };
    let owner = Some(OwningResource { replication_factor: Some(2), ..OwningResource::default() });
    let mut changes = vec![
        Change::SetSpec(ClusterSpec { balancing, has_ordinals: true, ..ClusterSpec::default() }),
        Change::ConfigureTopic { id: ORDERS, config: Config::new(), owner },
        Change::SetPartition(
            PartitionId { topic: ORDERS, index: 1 },
            Partition { reassignment, is_pinned: true, ..partition() },
        ),
    ];
    let scopes = [None, Some(BrokerId(0)), Some(BrokerId(1))];
    changes.extend(scopes.map(|scope| Change::ConfigureBroker(scope, config.clone())));
    changes.push(Change::RemoveBroker(BrokerId(1)));
    let next_delta = delta(&bootstrapped(), 1, 11, changes);
    assert_eq!(Delta::decode(next_delta.encoded().clone()).unwrap(), next_delta);
    let state = bootstrapped().apply(&next_delta).unwrap();
    assert_eq!(ClusterState::decode(&state.encode()).unwrap(), state);
    assert_eq!(
        (scopes.map(|scope| state.broker_config(scope).len()), state.brokers().count()),
        ([1, 1, 0], 0)
    );
}

#[test]
fn a_newer_writers_field_stays_in_the_hash() {
    // Append field 100, a varint, which this release does not know.
    let newer = [first_delta().encoded(), &[0xa0, 0x06, 0x01][..]].concat();
    let delta = Delta::decode(newer.clone().into()).unwrap();
    assert_eq!(delta.changes(), first_delta().changes());
    assert_eq!(delta.encoded(), &newer);
    assert_ne!(delta.position().hash, first_delta().position().hash);
}

#[test]
fn a_truncated_snapshot_never_decodes_to_the_whole_state() {
    let encoded = bootstrapped().encode();
    for length in 0..encoded.len() {
        assert_ne!(ClusterState::decode(&encoded[..length]).ok(), Some(bootstrapped()));
    }
}

#[test]
fn only_the_next_delta_applies() {
    let state = extend(&bootstrapped(), [(2, 22)]);
    let sibling = extend(&bootstrapped(), [(2, 99)]);
    for wrong in [
        first_delta(),
        delta(&extend(&state, [(2, 22)]), 2, 22, vec![]),
        delta(&sibling, 2, 22, vec![]),
        delta(&state, 1, 11, vec![]),
    ] {
        assert!(matches!(state.apply(&wrong), Err(ApplyError::OutOfOrder { .. })), "{wrong:?}");
    }
}

#[test]
fn changes_that_break_an_invariant_are_rejected() {
    let gap = PartitionId { topic: ORDERS, index: 3 };
    let too_new = FormatLevel(FormatLevel::NEWEST.0 + 1);
    for (change, error) in [
        (
            Change::Bootstrap { id: ClusterId(1), format: FormatLevel::V1 },
            ApplyError::AlreadyBootstrapped,
        ),
        (
            Change::Bootstrap { id: ClusterId(1), format: too_new },
            ApplyError::FormatTooNew(too_new),
        ),
        (Change::CreateTopic(topic(ORDERS, "other")), ApplyError::TopicTaken(ORDERS)),
        (Change::CreateTopic(topic(TopicId(3), "orders")), ApplyError::TopicTaken(TopicId(3))),
        (Change::CreateTopic(topic(SCRATCH, "scratch")), ApplyError::TopicTaken(SCRATCH)),
        (Change::DeleteTopic(SCRATCH), ApplyError::UnknownTopic(SCRATCH)),
        (Change::SetPartition(gap, partition()), ApplyError::PartitionGap(gap)),
    ] {
        assert_eq!(bootstrapped().apply(&delta(&bootstrapped(), 1, 11, vec![change])), Err(error));
    }
}

#[test]
fn a_state_descends_from_its_ancestors_only() {
    let terms = [(1, 11), (1, 11), (2, 22), (2, 22), (4, 44), (4, 44)];
    let after = |count: usize| extend(&ClusterState::default(), terms[..count].iter().copied());
    let state = after(terms.len());
    for count in 0..=terms.len() {
        assert!(state.descends_from(after(count).position()), "{count}");
    }
    for (unrelated, why) in [
        (extend(&state, [(4, 44)]), "ahead"),
        (extend(&after(2), [(1, 11)]), "its term continued in a store that was then restored"),
        (extend(&after(2), [(2, 99)]), "the same term under another holder"),
        (extend(&after(4), [(3, 33)]), "a term that this history skipped"),
        (extend(&after(5), [(5, 55)]), "the same sequence number in another history"),
    ] {
        assert!(!state.descends_from(unrelated.position()), "{why}");
    }
}

#[test]
fn old_terms_are_forgotten_and_their_images_still_count_as_ancestors() {
    let state = extend(&bootstrapped(), (2..1500).map(|term| (term, term)));
    assert!(state.descends_from(bootstrapped().position()));
    let later = extend(&state, (1500..3000).map(|term| (term, term)));
    assert_eq!(later.encode().len(), state.encode().len());
}

#[test]
fn ids_print_and_parse_as_kafkas_do() {
    assert_eq!(TopicId(1).to_string(), "AAAAAAAAAAAAAAAAAAAAAQ");
    assert_eq!(ORDERS.to_string().parse::<TopicId>().unwrap(), ORDERS);
    assert!("AAAA".parse::<TopicId>().is_err());
}
