//! Nothing late may open or end a transaction (KIP-890).

use millrace_ids::{Offset, Timestamp};
use millrace_kafka_wire::batch::{BatchBuilder, TransactionMarker};
use millrace_replica::{Acks, Produce, ReplicaError, ServingReplica};

use crate::trio::Trio;

const COMMIT: TransactionMarker =
    TransactionMarker { producer_id: 7, producer_epoch: 1, is_commit: true, coordinator_epoch: 3 };

fn write(trio: &mut Trio, epoch: i16) {
    let mut builder = BatchBuilder::new();
    builder.producer(7, epoch, 0).transactional();
    trio.produce_as(0, Acks::None, builder, "a").unwrap();
}

fn mark(trio: &mut Trio, marker: TransactionMarker) {
    let produce =
        Produce { batch: marker.to_batch(Timestamp(0)), acks: Acks::None, deadline: trio.now };
    trio.replicas[0].handle_produce(produce, trio.now, Timestamp(0)).unwrap();
    trio.settle();
}

fn leader(trio: &Trio) -> ServingReplica<'_> {
    trio.replicas[0].serving(None).unwrap()
}

#[test]
fn a_pass_holds_only_until_the_next_marker() {
    let mut trio = Trio::new(&[]);
    write(&mut trio, 0);
    assert_eq!(leader(&trio).verification_guard(7, 0).unwrap(), None);
    let early = leader(&trio).verification_guard(7, 1).unwrap();
    mark(&mut trio, COMMIT);
    assert!(matches!(
        leader(&trio).check_verification_guard(early, 7, 1),
        Err(ReplicaError::VerificationGuardOutdated)
    ));
    assert!(matches!(
        leader(&trio).check_verification_guard(None, 7, 0),
        Err(ReplicaError::Append(_))
    ));
    leader(&trio)
        .check_verification_guard(leader(&trio).verification_guard(7, 1).unwrap(), 7, 1)
        .unwrap();
}

#[test]
fn a_late_marker_does_not_end_the_next_transaction() {
    let mut trio = Trio::new(&[]);
    mark(&mut trio, COMMIT);
    write(&mut trio, 1);
    assert!(matches!(leader(&trio).check_marker(COMMIT, true), Err(ReplicaError::LateMarker)));
    let deposed =
        leader(&trio).check_marker(TransactionMarker { coordinator_epoch: 2, ..COMMIT }, false);
    assert!(matches!(deposed, Err(ReplicaError::TransactionCoordinatorFenced)));
    leader(&trio).check_marker(COMMIT, false).unwrap();
}

#[test]
fn records_that_were_deleted_after_they_were_read_do_not_pass_for_committed() {
    let mut trio = Trio::new(&[]);
    write(&mut trio, 0);
    mark(&mut trio, TransactionMarker { is_commit: false, ..COMMIT });
    assert_eq!(leader(&trio).aborted_transactions(Offset(0), Offset(2)).unwrap().len(), 1);
    trio.replicas[0].handle_delete_records(None, "deleted", trio.now, trio.now).unwrap();
    assert!(leader(&trio).aborted_transactions(Offset(0), Offset(2)).is_err());
}
