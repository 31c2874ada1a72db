//! When a record counts as committed, and what its producer is told.

use millrace_kafka_wire::batch::BatchBuilder;
use millrace_replica::{Acks, ReplicaError};

use crate::cluster::TestCluster;

#[test]
fn a_record_is_committed_once_every_in_sync_replica_has_it() {
    let mut cluster = TestCluster::new(&[]);
    cluster.isolated.insert(2);
    cluster.produce(0, "a").unwrap();
    cluster.produce_as(0, Acks::Leader("b"), BatchBuilder::new(), "b").unwrap();
    assert_eq!((cluster.take_responses(), cluster.high_watermark(0)), (vec!["b: ok".into()], 0));
    cluster.heal();
    assert_eq!((cluster.take_responses(), cluster.high_watermark(0)), (vec!["a: ok".into()], 2));
    assert_eq!([cluster.log(1), cluster.log(2)], ["a@0 b@0"; 2]);
}

/// KIP-966: "the high watermark only advances when the ISR is at least min ISR".
#[test]
fn the_high_watermark_does_not_advance_below_min_isr() {
    let mut cluster = TestCluster::new(&[]);
    cluster.isolated.extend([1, 2]);
    cluster.produce(0, "a").unwrap();
    cluster.set_leader_and_isr(0, &[0]);
    assert_eq!(cluster.take_responses(), ["a: NotEnoughReplicasAfterAppend"]);
    let rejection = cluster.produce(0, "b");
    assert!(matches!(rejection, Err(ReplicaError::NotEnoughReplicas { isr_size: 1, min_isr: 2 })));
    cluster.produce_as(0, Acks::Leader("c"), BatchBuilder::new(), "c").unwrap();
    assert_eq!((cluster.log(0).as_str(), cluster.high_watermark(0)), ("a@0 c@0", 0));

    cluster.isolated.remove(&1);
    cluster.publish_view();
    assert_eq!((cluster.pending_isr(0), cluster.high_watermark(0)), (Some(vec![0, 1]), 0));
    cluster.set_leader_and_isr(0, &[0, 1]);
    assert_eq!(cluster.high_watermark(0), 2);
}

#[test]
fn a_duplicate_is_acknowledged_only_once_the_original_is_committed() {
    let mut cluster = TestCluster::new(&[]);
    let send = |cluster: &mut TestCluster, leader, acks, sequence| {
        let mut builder = BatchBuilder::new();
        builder.producer(7, 0, sequence);
        cluster.produce_as(leader, acks, builder, "x").unwrap()
    };
    cluster.isolated.insert(2);
    assert_eq!(send(&mut cluster, 0, Acks::All("first"), 0), 0);
    assert_eq!(send(&mut cluster, 0, Acks::All("second"), 1), 1);
    assert_eq!(send(&mut cluster, 0, Acks::Leader("first again"), 0), 0);
    assert!(cluster.take_responses().is_empty());
    cluster.heal();
    assert_eq!(cluster.take_responses(), ["first: ok", "first again: ok", "second: ok"]);

    cluster.set_leader_and_isr(1, &[0, 1, 2]);
    assert_eq!(send(&mut cluster, 1, Acks::All("after failover"), 1), 1);
    assert_eq!(
        (cluster.take_responses(), cluster.log(1)),
        (vec!["after failover: ok".into()], "x@0 x@0".into())
    );
}

#[test]
fn a_produce_request_times_out_at_its_deadline() {
    let mut cluster = TestCluster::new(&[]);
    cluster.isolated.insert(2);
    cluster.produce(0, "a").unwrap();
    cluster.advance_ms(29_999);
    cluster.produce(0, "b").unwrap();
    assert!(cluster.take_responses().is_empty());
    cluster.advance_ms(1);
    assert_eq!(cluster.take_responses(), ["a: TimedOut"]);
    cluster.advance_ms(29_999);
    assert_eq!(cluster.take_responses(), ["b: TimedOut"]);
}

#[test]
fn with_flush_messages_an_acknowledgement_means_flushed_on_every_replica() {
    for slow in 0..3 {
        let mut cluster = TestCluster::new(&[("flush.messages", "1")]);
        cluster.slow_disks.insert(slow);
        for value in ["a", "b", "c"] {
            cluster.produce(0, value).unwrap();
        }
        assert!(cluster.take_responses().is_empty(), "broker {slow} has not flushed");
        cluster.heal();
        assert_eq!(cluster.take_responses(), ["a: ok", "b: ok", "c: ok"]);
        for index in 0..3 {
            cluster.disks[index].crash(index as u64);
            assert_eq!(cluster.open(index).unwrap().end_offset().0, 3);
        }
    }
}

#[test]
fn an_idle_partition_keeps_no_timer() {
    let mut cluster = TestCluster::new(&[]);
    cluster.produce(0, "a").unwrap();
    cluster.advance_ms(30_000);
    assert_eq!((cluster.has_timers(), cluster.pending_isr(0)), (false, None));
}
