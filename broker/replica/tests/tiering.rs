//! Replicas whose oldest records are only in the bucket.

use std::sync::Arc;
use std::task::Poll;

use millrace_disk::MemoryDisk;
use millrace_ids::{Offset, Timestamp};
use millrace_metadata::object_storage::Tiering;

use crate::cluster::TestCluster;

fn set_tiering(cluster: &mut TestCluster, tiering: Tiering) {
    cluster.view.tiering = tiering;
    cluster.publish_view();
}

/// Returns a cluster whose bucket has the records "a" and "b".
fn tiered_cluster() -> TestCluster {
    let mut cluster = TestCluster::new(&[]);
    set_tiering(&mut cluster, Tiering::Active);
    cluster.produce(0, "a").unwrap();
    cluster.produce(0, "b").unwrap();
    let epoch = cluster.view.partition.leader_epoch;
    cluster.replicas[0].handle_tiered(epoch, Offset(2), Offset(0), cluster.now);
    cluster.run_until_idle();
    cluster
}

fn evict(cluster: &mut TestCluster, index: usize) {
    cluster.replicas[index].handle_eviction_due(Offset(i64::MAX), Timestamp(0));
    cluster.run_until_idle();
}

/// Returns the log start offset, the first stored offset and the log end offset.
fn offsets(cluster: &TestCluster, index: usize) -> [i64; 3] {
    let log = cluster.replicas[index].log().unwrap();
    [log.log_start_offset(), log.first_stored_offset(), log.end_offset()].map(|offset| offset.0)
}

#[test]
fn a_truncation_of_all_local_records_keeps_those_in_the_bucket() {
    let mut cluster = tiered_cluster();
    evict(&mut cluster, 0);
    cluster.isolated.insert(0);
    cluster.produce(0, "x").unwrap();
    assert_eq!(offsets(&cluster, 0), [0, 2, 3]);

    // The new leader is lost just after it has told the replica, which is in the ISR, to truncate.
    cluster.set_leader_and_isr(1, &[0, 1, 2]);
    cluster.isolated.clear();
    cluster.slow_disks.insert(0);
    cluster.publish_view();
    cluster.isolated.insert(1);
    cluster.slow_disks.clear();
    cluster.set_leader_and_isr(0, &[0, 2]);
    assert_eq!((offsets(&cluster, 0), cluster.log(2).as_str()), ([0, 2, 2], "a@0 b@0"));
}

#[test]
fn nothing_is_evicted_for_what_an_earlier_bucket_had() {
    let mut cluster = tiered_cluster();
    for tiering in [Tiering::Frozen, Tiering::Off, Tiering::Active] {
        set_tiering(&mut cluster, tiering);
    }
    (0..3).for_each(|index| evict(&mut cluster, index));
    assert_eq!([0, 1, 2].map(|index| cluster.log(index)), ["a@0 b@0"; 3]);
}

#[test]
fn a_new_replica_starts_after_the_bucket_although_the_leader_has_purged_later_tombstones() {
    let mut cluster = tiered_cluster();
    evict(&mut cluster, 0);
    cluster.produce(0, "c").unwrap();
    let Poll::Ready(Some(mut log)) = cluster.replicas[0].poll_close(cluster.now) else {
        panic!("the log is idle");
    };
    log.set_purged_offset(Offset(3));
    drop(log);
    cluster.restart_on(0, cluster.disks[0].clone());
    cluster.restart_on(2, Arc::new(MemoryDisk::new()));
    cluster.set_leader_and_isr(0, &[0, 1]);
    assert_eq!((offsets(&cluster, 2), cluster.log(2).as_str()), ([0, 2, 3], "c@0"));
}
