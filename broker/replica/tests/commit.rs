//! When a record counts as committed, and what its producer is told.

use millrace_kafka_wire::batch::BatchBuilder;
use millrace_replica::{Acks, ReplicaError};

use crate::trio::Trio;

#[test]
fn a_record_is_committed_once_every_in_sync_replica_has_it() {
    let mut trio = Trio::new(&[]);
    trio.cut_off.insert(2);
    trio.produce(0, "a").unwrap();
    trio.produce_as(0, Acks::Leader("b"), BatchBuilder::new(), "b").unwrap();
    assert_eq!((trio.answers(), trio.high_watermark(0)), (vec!["b: ok".into()], 0));
    trio.heal();
    assert_eq!((trio.answers(), trio.high_watermark(0)), (vec!["a: ok".into()], 2));
    assert_eq!([trio.log(1), trio.log(2)], ["a@0 b@0"; 2]);
}

/// KIP-966: "the high watermark only advances when the ISR is at least min ISR".
#[test]
fn below_the_minimum_the_high_watermark_stands_still() {
    let mut trio = Trio::new(&[]);
    trio.cut_off.extend([1, 2]);
    trio.produce(0, "a").unwrap();
    trio.decide(0, &[0]);
    assert_eq!(trio.answers(), ["a: NotEnoughReplicasAfterAppend"]);
    let refusal = trio.produce(0, "b");
    assert!(matches!(refusal, Err(ReplicaError::NotEnoughReplicas { isr_size: 1, min_isr: 2 })));
    trio.produce_as(0, Acks::Leader("c"), BatchBuilder::new(), "c").unwrap();
    assert_eq!((trio.log(0).as_str(), trio.high_watermark(0)), ("a@0 c@0", 0));

    trio.cut_off.remove(&1);
    trio.publish();
    assert_eq!((trio.proposed(0), trio.high_watermark(0)), (Some(vec![0, 1]), 0));
    trio.decide(0, &[0, 1]);
    assert_eq!(trio.high_watermark(0), 2);
}

#[test]
fn a_duplicate_is_acknowledged_only_once_the_original_is_committed() {
    let mut trio = Trio::new(&[]);
    let send = |trio: &mut Trio, leader, acks, sequence| {
        let mut builder = BatchBuilder::new();
        builder.producer(7, 0, sequence);
        trio.produce_as(leader, acks, builder, "x").unwrap()
    };
    trio.cut_off.insert(2);
    assert_eq!(send(&mut trio, 0, Acks::All("first"), 0), 0);
    assert_eq!(send(&mut trio, 0, Acks::All("second"), 1), 1);
    assert_eq!(send(&mut trio, 0, Acks::Leader("first again"), 0), 0);
    assert!(trio.answers().is_empty());
    trio.heal();
    assert_eq!(trio.answers(), ["first: ok", "first again: ok", "second: ok"]);

    trio.decide(1, &[0, 1, 2]);
    assert_eq!(send(&mut trio, 1, Acks::All("after failover"), 1), 1);
    assert_eq!(
        (trio.answers(), trio.log(1)),
        (vec!["after failover: ok".into()], "x@0 x@0".into())
    );
}

#[test]
fn a_producer_is_answered_by_its_deadline() {
    let mut trio = Trio::new(&[]);
    trio.cut_off.insert(2);
    trio.produce(0, "a").unwrap();
    trio.pass_ms(29_999);
    trio.produce(0, "b").unwrap();
    assert!(trio.answers().is_empty());
    trio.pass_ms(1);
    assert_eq!(trio.answers(), ["a: TimedOut"]);
    trio.pass_ms(29_999);
    assert_eq!(trio.answers(), ["b: TimedOut"]);
}

#[test]
fn with_flush_messages_an_acknowledgement_means_synced_everywhere() {
    for slow in 0..3 {
        let mut trio = Trio::new(&[("flush.messages", "1")]);
        trio.slow_disks.insert(slow);
        for value in ["a", "b", "c"] {
            trio.produce(0, value).unwrap();
        }
        assert!(trio.answers().is_empty(), "broker {slow} has not synced");
        trio.heal();
        assert_eq!(trio.answers(), ["a: ok", "b: ok", "c: ok"]);
        for n in 0..3 {
            trio.disks[n].crash(n as u64);
            assert_eq!(trio.open(n).unwrap().end_offset().0, 3);
        }
    }
}

#[test]
fn an_idle_partition_keeps_no_timer() {
    let mut trio = Trio::new(&[]);
    trio.produce(0, "a").unwrap();
    trio.pass_ms(30_000);
    assert_eq!((trio.has_timers(), trio.proposed(0)), (false, None));
}
