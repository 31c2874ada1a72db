//! Disks that fail.

mod repair;

use std::sync::Arc;

use millrace_disk::{InjectedFault, MemoryDisk};
use millrace_ids::Timestamp;

use crate::cluster::{TestCluster, ids};

#[test]
fn after_a_failed_fsync_a_replica_stops_and_is_rebuilt_only_from_a_leader() {
    let mut cluster = TestCluster::new(&[("flush.messages", "1")]);
    cluster.produce(0, "a").unwrap();
    cluster.disks[0].inject(InjectedFault::Fsync, 0);
    cluster.produce(0, "b").unwrap();
    cluster.disks[0].clear_fault();
    assert_eq!(
        (cluster.take_responses(), &cluster.failures),
        (vec!["a: ok".into(), "b: NotLeader".into()], &vec![0])
    );

    cluster.set_leader_and_isr(1, &[1, 2]);
    assert!(cluster.rebuilds.is_empty(), "the coordinator may not know of the failure yet");
    let led = cluster.view.clone();
    cluster.view.partition.leader = None;
    cluster.replicas[0].handle_view(cluster.view.clone(), cluster.now);
    cluster.replicas[0].handle_failure_stored(cluster.now);
    cluster.view = led.clone();
    cluster.view.partition.elr = ids(&[0]);
    cluster.publish_view();
    assert!(cluster.rebuilds.is_empty(), "the failed log may be the last copy");

    cluster.view = led;
    cluster.publish_view();
    assert_eq!(cluster.rebuilds, [0]);
    cluster.disks[0] = Arc::new(MemoryDisk::new());
    let empty = cluster.open(0);
    cluster.replicas[0].handle_log_opened(empty, cluster.now);
    cluster.run_until_idle();
    assert_eq!((cluster.log(0), cluster.pending_isr(1)), (cluster.log(1), Some(vec![0, 1, 2])));
}

#[test]
fn a_full_disk_rejects_records_and_fails_no_replica() {
    let mut cluster = TestCluster::new(&[]);
    cluster.produce(0, "a").unwrap();
    cluster.disks[0].inject(InjectedFault::Full, 0);
    assert!(cluster.produce(0, "x").is_err());
    cluster.disks[0].clear_fault();

    cluster.disks[2].inject(InjectedFault::Full, 0);
    cluster.produce(0, "b").unwrap();
    cluster.disks[2].clear_fault();
    cluster.produce(0, "c").unwrap();
    assert_eq!(cluster.take_responses(), ["a: ok"]);
    cluster.advance_ms(1000);
    assert_eq!(cluster.take_responses(), ["b: ok", "c: ok"]);
    assert_eq!(
        ([cluster.log(0), cluster.log(2)], cluster.failures),
        (["a@0 b@0 c@0"; 2].map(Into::into), vec![])
    );
}

#[test]
fn a_replica_leads_only_after_its_truncation_has_finished() {
    let mut cluster = TestCluster::new(&[]);
    cluster.produce(0, "a").unwrap();
    cluster.isolated.insert(0);
    cluster.produce(0, "x").unwrap();
    cluster.set_leader_and_isr(1, &[0, 1, 2]);
    cluster.isolated.clear();
    cluster.slow_disks.insert(0);
    cluster.publish_view();
    cluster.set_leader_and_isr(0, &[0, 1, 2]);
    assert!(cluster.replicas[0].serving(None).is_err());
    cluster.heal();
    assert!(cluster.replicas[0].serving(None).is_ok());
    assert_eq!(cluster.log(0), "a@0");
}

#[test]
fn a_truncation_on_a_full_disk_is_retried() {
    let mut cluster = TestCluster::new(&[]);
    cluster.produce(0, "a").unwrap();
    cluster.isolated.insert(0);
    cluster.produce(0, "x").unwrap();
    cluster.set_leader_and_isr(1, &[0, 1, 2]);
    cluster.disks[0].inject(InjectedFault::Full, 0);
    cluster.heal();
    assert_eq!((cluster.log(0).as_str(), cluster.failures.len()), ("a@0 x@0", 0));
    cluster.disks[0].clear_fault();
    cluster.advance_ms(1000);
    assert_eq!(cluster.log(0), "a@0");
}

#[test]
fn retention_runs_between_flushes() {
    let mut cluster = TestCluster::new(&[("flush.messages", "1"), ("retention.ms", "1000")]);
    cluster.view.settings.segment_bytes = 1;
    cluster.publish_view();
    cluster.produce(0, "a").unwrap();
    cluster.slow_disks.insert(0);
    cluster.produce(0, "b").unwrap();
    cluster.replicas[0].handle_retention_due(Timestamp(5000));
    cluster.heal();
    assert_eq!(cluster.log(0), "");
}

#[test]
fn a_checkpoint_on_request_leaves_nothing_to_scan() {
    let mut cluster = TestCluster::new(&[]);
    cluster.produce(0, "a").unwrap();
    cluster.replicas[1].handle_checkpoint_due();
    cluster.run_until_idle();
    let is_checked = |index| cluster.open(index).unwrap().bytes_since_checkpoint() == 0;
    assert_eq!([0, 1, 2].map(is_checked), [false, true, false]);
}
