//! InitProducerId, and the sequence numbers that make a retry harmless.

use std::collections::BTreeSet;

use kafka_protocol::ResponseError::*;
use kafka_protocol::messages::InitProducerIdRequest;

use crate::rig::{Cluster, Connection, eventually, sequenced, to_result, versions};

fn init() -> InitProducerIdRequest {
    InitProducerIdRequest::default().with_transactional_id(None)
}

#[test]
fn every_broker_and_version_gives_an_id_of_its_own() {
    let cluster = Cluster::any();
    let mut ids = BTreeSet::new();
    for mut broker in cluster.addresses().map(Connection::open) {
        for version in versions::<InitProducerIdRequest>() {
            let response = eventually("the broker has ids to give", || {
                let response = broker.call_in(version, &init());
                (to_result(response.error_code) != Err(CoordinatorLoadInProgress))
                    .then_some(response)
            });
            assert_eq!((to_result(response.error_code), response.producer_epoch), (Ok(()), 0));
            assert!(response.producer_id.0 >= 0 && ids.insert(response.producer_id));
        }
    }
}

#[test]
fn a_producer_that_asks_again_gets_a_new_id() {
    let cluster = Cluster::any();
    let old = cluster.producer_id();
    let again = init().with_producer_id(old.into());
    assert_eq!(to_result(cluster.connect().call(&again).error_code), Err(InvalidRequest));
    let response = cluster.connect().call(&again.with_producer_epoch(0));
    assert_eq!((to_result(response.error_code), response.producer_epoch), (Ok(()), 0));
    assert_ne!(response.producer_id.0, old);
}

#[test]
fn a_retry_of_any_of_the_last_five_batches_gets_its_original_offset() {
    let cluster = Cluster::any();
    let mut partition = cluster.partition();
    let id = cluster.producer_id();
    let nth_batch = |n: i32| sequenced((id, 0, 2 * n), &["a", "b"]);
    for n in (0..6).chain(1..6) {
        assert_eq!(partition.produce(nth_batch(n)), Ok(2 * i64::from(n)));
    }
    assert_eq!(partition.produce(nth_batch(0)), Err(OutOfOrderSequenceNumber));
    assert_eq!(partition.contents().len(), 12);
}

#[test]
fn a_retry_sent_before_the_original_is_acknowledged_is_not_appended() {
    let cluster = Cluster::any();
    let mut partition = cluster.partition();
    let id = cluster.producer_id();
    let pending = [(0, "a"), (1, "b"), (0, "a"), (1, "b"), (2, "c")].map(|(sequence, value)| {
        let request = partition.produce_request(sequenced((id, 0, sequence), &[value]));
        partition.connection.send(&request)
    });
    let offsets = pending.map(|pending| {
        partition.connection.receive(pending).responses[0].partition_responses[0].base_offset
    });
    assert_eq!(offsets, [0, 1, 0, 1, 2]);
    assert_eq!(partition.contents(), ["a", "b", "c"]);
}

#[test]
fn a_gap_or_an_overlap_is_rejected() {
    let cluster = Cluster::any();
    let mut partition = cluster.partition();
    let id = cluster.producer_id();
    let mut send =
        |sequence, values: &[&str]| partition.produce(sequenced((id, 0, sequence), values));
    assert_eq!(send(0, &["a", "b"]), Ok(0));
    assert_eq!(send(3, &["gap"]), Err(OutOfOrderSequenceNumber));
    assert_eq!(send(1, &["b", "c"]), Err(OutOfOrderSequenceNumber));
    assert_eq!(send(0, &["a"]), Err(OutOfOrderSequenceNumber));
    assert_eq!(send(2, &["c"]), Ok(2));
}

#[test]
fn a_new_epoch_starts_at_0_and_fences_the_old() {
    let cluster = Cluster::any();
    let mut partition = cluster.partition();
    let id = cluster.producer_id();
    let mut send = |epoch, sequence| partition.produce(sequenced((id, epoch, sequence), &["a"]));
    assert_eq!(send(0, 0), Ok(0));
    assert_eq!(send(1, 1), Err(OutOfOrderSequenceNumber));
    assert_eq!(send(1, 0), Ok(1));
    assert_eq!(send(0, 1), Err(InvalidProducerEpoch));
    assert_eq!(send(0, 0), Err(InvalidProducerEpoch));
    assert_eq!(send(1, 1), Ok(2));
}

#[test]
fn sequences_are_kept_by_producer_and_by_partition() {
    let cluster = Cluster::any();
    let ids = [cluster.producer_id(), cluster.producer_id()];
    for mut partition in cluster.partitions_with_one_leader() {
        let offsets = ids.map(|id| partition.produce(sequenced((id, 0, 0), &["a"])));
        assert_eq!(offsets, [Ok(0), Ok(1)]);
    }
}

/// Retention may have removed all that a partition knew of a producer (KIP-360).
#[test]
fn an_unknown_producer_may_start_anywhere_and_sequences_wrap() {
    let cluster = Cluster::any();
    let mut partition = cluster.partition();
    let id = cluster.producer_id();
    let wrapping = sequenced((id, 0, i32::MAX - 1), &["a", "b", "c"]);
    assert_eq!(partition.produce(wrapping.clone()), Ok(0));
    assert_eq!(partition.produce(sequenced((id, 0, 1), &["d"])), Ok(3));
    assert_eq!(partition.produce(wrapping), Ok(0));
}
