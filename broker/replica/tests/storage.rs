//! Disks that fail.

mod repair;

use std::sync::Arc;

use millrace_disk::{InjectedFault, MemoryDisk};
use millrace_ids::Timestamp;

use crate::trio::{Trio, ids};

#[test]
fn after_a_failed_sync_a_replica_stops_and_is_rebuilt_only_from_a_leader() {
    let mut trio = Trio::new(&[("flush.messages", "1")]);
    trio.produce(0, "a").unwrap();
    trio.disks[0].inject(InjectedFault::Fsync, 0);
    trio.produce(0, "b").unwrap();
    trio.disks[0].clear_fault();
    assert_eq!(
        (trio.answers(), &trio.failures),
        (vec!["a: ok".into(), "b: NotLeader".into()], &vec![0])
    );

    trio.decide(1, &[1, 2]);
    assert!(trio.rebuilds.is_empty(), "the coordinator may not know of the failure yet");
    let led = trio.view.clone();
    trio.view.partition.leader = None;
    trio.replicas[0].handle_view(trio.view.clone(), trio.now);
    trio.replicas[0].handle_failure_stored(trio.now);
    trio.view = led.clone();
    trio.view.partition.elr = ids(&[0]);
    trio.publish();
    assert!(trio.rebuilds.is_empty(), "it may be the last copy");

    trio.view = led;
    trio.publish();
    assert_eq!(trio.rebuilds, [0]);
    trio.disks[0] = Arc::new(MemoryDisk::new());
    let empty = trio.open(0);
    trio.replicas[0].handle_rebuilt(empty, trio.now);
    trio.settle();
    assert_eq!((trio.log(0), trio.proposed(1)), (trio.log(1), Some(vec![0, 1, 2])));
}

#[test]
fn a_full_disk_refuses_records_and_harms_nothing() {
    let mut trio = Trio::new(&[]);
    trio.produce(0, "a").unwrap();
    trio.disks[0].inject(InjectedFault::Full, 0);
    assert!(trio.produce(0, "x").is_err());
    trio.disks[0].clear_fault();

    trio.disks[2].inject(InjectedFault::Full, 0);
    trio.produce(0, "b").unwrap();
    trio.disks[2].clear_fault();
    trio.produce(0, "c").unwrap();
    assert_eq!(trio.answers(), ["a: ok"]);
    trio.pass_ms(1000);
    assert_eq!(trio.answers(), ["b: ok", "c: ok"]);
    assert_eq!(
        ([trio.log(0), trio.log(2)], trio.failures),
        (["a@0 b@0 c@0"; 2].map(Into::into), vec![])
    );
}

#[test]
fn a_replica_that_is_being_cut_leads_only_afterwards() {
    let mut trio = Trio::new(&[]);
    trio.produce(0, "a").unwrap();
    trio.cut_off.insert(0);
    trio.produce(0, "x").unwrap();
    trio.decide(1, &[0, 1, 2]);
    trio.cut_off.clear();
    trio.slow_disks.insert(0);
    trio.publish();
    trio.decide(0, &[0, 1, 2]);
    assert!(trio.replicas[0].serving(None).is_err());
    trio.heal();
    assert!(trio.replicas[0].serving(None).is_ok());
    assert_eq!(trio.log(0), "a@0");
}

#[test]
fn a_cut_that_finds_the_disk_full_is_tried_again() {
    let mut trio = Trio::new(&[]);
    trio.produce(0, "a").unwrap();
    trio.cut_off.insert(0);
    trio.produce(0, "x").unwrap();
    trio.decide(1, &[0, 1, 2]);
    trio.disks[0].inject(InjectedFault::Full, 0);
    trio.heal();
    assert_eq!((trio.log(0).as_str(), trio.failures.len()), ("a@0 x@0", 0));
    trio.disks[0].clear_fault();
    trio.pass_ms(1000);
    assert_eq!(trio.log(0), "a@0");
}

#[test]
fn retention_takes_its_turn_between_syncs() {
    let mut trio = Trio::new(&[("flush.messages", "1"), ("retention.ms", "1000")]);
    trio.view.settings.segment_bytes = 1;
    trio.publish();
    trio.produce(0, "a").unwrap();
    trio.slow_disks.insert(0);
    trio.produce(0, "b").unwrap();
    trio.replicas[0].handle_retention_due(Timestamp(5000));
    trio.heal();
    assert_eq!(trio.log(0), "");
}

#[test]
fn a_checkpoint_on_request_leaves_nothing_to_scan() {
    let mut trio = Trio::new(&[]);
    trio.produce(0, "a").unwrap();
    trio.replicas[1].handle_checkpoint_due();
    trio.settle();
    let is_checked = |n| trio.open(n).unwrap().bytes_since_checkpoint() == 0;
    assert_eq!([0, 1, 2].map(is_checked), [false, true, false]);
}
