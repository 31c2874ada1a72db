//! A delayed batch or marker must not open or end a transaction (KIP-890).

use millrace_ids::{Offset, Timestamp};
use millrace_kafka_wire::batch::{BatchBuilder, TransactionMarker};
use millrace_replica::{Acks, Produce, ReplicaError, ServingReplica};

use crate::cluster::TestCluster;

const COMMIT: TransactionMarker =
    TransactionMarker { producer_id: 7, producer_epoch: 1, is_commit: true, coordinator_epoch: 3 };

fn write(cluster: &mut TestCluster, epoch: i16) {
    let mut builder = BatchBuilder::new();
    builder.producer(7, epoch, 0).transactional();
    cluster.produce_as(0, Acks::None, builder, "a").unwrap();
}

fn append_marker(cluster: &mut TestCluster, marker: TransactionMarker) {
    let produce =
        Produce { batch: marker.to_batch(Timestamp(0)), acks: Acks::None, deadline: cluster.now };
    cluster.replicas[0].handle_produce(produce, cluster.now, Timestamp(0)).unwrap();
    cluster.run_until_idle();
}

fn leader(cluster: &TestCluster) -> ServingReplica<'_> {
    cluster.replicas[0].serving(None).unwrap()
}

#[test]
fn a_verification_guard_is_valid_only_until_the_next_marker() {
    let mut cluster = TestCluster::new(&[]);
    write(&mut cluster, 0);
    assert_eq!(leader(&cluster).verification_guard(7, 0).unwrap(), None);
    let early = leader(&cluster).verification_guard(7, 1).unwrap();
    append_marker(&mut cluster, COMMIT);
    assert!(matches!(
        leader(&cluster).check_verification_guard(early, 7, 1),
        Err(ReplicaError::VerificationGuardOutdated)
    ));
    assert!(matches!(
        leader(&cluster).check_verification_guard(None, 7, 0),
        Err(ReplicaError::Append(_))
    ));
    leader(&cluster)
        .check_verification_guard(leader(&cluster).verification_guard(7, 1).unwrap(), 7, 1)
        .unwrap();
}

#[test]
fn a_late_marker_does_not_end_the_next_transaction() {
    let mut cluster = TestCluster::new(&[]);
    append_marker(&mut cluster, COMMIT);
    write(&mut cluster, 1);
    assert!(matches!(leader(&cluster).check_marker(COMMIT, true), Err(ReplicaError::LateMarker)));
    let deposed =
        leader(&cluster).check_marker(TransactionMarker { coordinator_epoch: 2, ..COMMIT }, false);
    assert!(matches!(deposed, Err(ReplicaError::TransactionCoordinatorFenced)));
    leader(&cluster).check_marker(COMMIT, false).unwrap();
}

#[test]
fn records_that_were_deleted_after_a_read_are_not_reported_as_committed() {
    let mut cluster = TestCluster::new(&[]);
    write(&mut cluster, 0);
    append_marker(&mut cluster, TransactionMarker { is_commit: false, ..COMMIT });
    assert_eq!(leader(&cluster).aborted_transactions(Offset(0), Offset(2)).unwrap().len(), 1);
    cluster.replicas[0].handle_delete_records(None, "deleted", cluster.now, cluster.now).unwrap();
    assert!(leader(&cluster).aborted_transactions(Offset(0), Offset(2)).is_err());
}
