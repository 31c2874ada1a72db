//! Corrupt ranges: who repairs them from whom, and when they are given up.

use std::task::Poll;

use millrace_ids::{BrokerId, Offset};

use crate::trio::Trio;

/// The size of a batch of one character.
const BATCH_BYTES: u64 = 69;

/// Flips a bit of a batch, which a reader then meets.
fn corrupt(trio: &mut Trio, n: usize, offset: i64) {
    let path = "/log/00000000000000000000.log".as_ref();
    trio.disks[n].flip_bit(path, 8 * (offset as u64 * BATCH_BYTES + 30)).unwrap();
    let log = trio.replicas[n].log().unwrap();
    let error = log.plan_read(Offset(offset), log.end_offset(), 1, true).run().unwrap_err();
    trio.replicas[n].handle_log_error(&error);
    trio.settle();
}

/// Runs a few rounds on each replica that has asked for them. Returns who reported which offset.
fn repair(trio: &mut Trio) -> Vec<(usize, i64)> {
    let mut losses = Vec::new();
    for _ in 0..4 {
        for n in std::mem::take(&mut trio.repairs) {
            losses.extend(run_round(trio, n).into_iter().map(|offset| (n, offset)));
            if trio.replicas[n].handle_repair_round_ended() {
                trio.repairs.push(n);
            }
            trio.settle();
        }
    }
    losses
}

fn run_round(trio: &mut Trio, n: usize) -> Vec<i64> {
    let (mut from, mut lost) = (Offset(0), Vec::new());
    while let Poll::Ready(Some(mut job)) = trio.replicas[n].poll_repair(from) {
        job.start(u64::MAX).unwrap();
        while let Some(wanted) = job.wanted_range() {
            let ask = |source: BrokerId| {
                let peer = Some(source.0 as usize).filter(|peer| !trio.cut_off.contains(peer))?;
                Some((source, trio.replicas[peer].log()?.plan_copy(wanted).run().ok()?))
            };
            let answers =
                Vec::from_iter(trio.replicas[n].repair_sources().into_iter().filter_map(ask));
            _ = job.apply(trio.replicas[n].decide_patch(wanted, &answers));
        }
        lost.extend(job.losses().iter().map(|range| range.start.0));
        from = job.next();
        trio.replicas[n].handle_repaired(Ok(job), trio.now);
    }
    lost
}

fn trio_with_three_records() -> Trio {
    let mut trio = Trio::new(&[]);
    ["a", "b", "c"].into_iter().for_each(|value| _ = trio.produce(0, value).unwrap());
    trio
}

#[test]
fn different_ranges_on_all_three_replicas_cost_neither_a_record_nor_a_role() {
    let mut trio = trio_with_three_records();
    (0..3).for_each(|n| corrupt(&mut trio, n, n as i64));
    assert_eq!(trio.produce(0, "d").unwrap(), 3);
    assert_eq!((repair(&mut trio), trio.repairs.len(), trio.failures.len()), (vec![], 0, 0));
    assert_eq!([0, 1, 2].map(|n| trio.log(n)), ["a@0 b@0 c@0 d@0"; 3]);
}

#[test]
fn nothing_is_given_up_while_a_replica_is_absent() {
    let mut trio = trio_with_three_records();
    trio.cut_off.insert(2);
    (0..2).for_each(|n| corrupt(&mut trio, n, 1));
    assert_eq!((repair(&mut trio), trio.repairs.len()), (vec![], 2));
    trio.heal();
    assert_eq!(repair(&mut trio), []);
    assert_eq!([0, 1, 2].map(|n| trio.log(n)), ["a@0 b@0 c@0"; 3]);
}

#[test]
fn only_the_leader_reports_what_every_replica_lacks() {
    let mut trio = trio_with_three_records();
    [2, 1, 0].into_iter().for_each(|n| corrupt(&mut trio, n, 1));
    assert_eq!((repair(&mut trio), trio.repairs.len()), (vec![(0, 1)], 0));
    assert_eq!([1, 2].map(|n| trio.log(n)), [0, 0].map(|n| trio.log(n)));
}

#[test]
fn a_leader_hands_over_rather_than_acknowledge_what_it_has_lost() {
    let mut trio = trio_with_three_records();
    trio.answers();
    trio.cut_off.extend([1, 2]);
    trio.produce(0, "d").unwrap();
    corrupt(&mut trio, 0, 3);
    trio.cut_off.clear();
    assert_eq!(repair(&mut trio), []);
    assert_eq!((trio.answers(), trio.failures), (vec!["d: NotLeader".into()], vec![0]));
}
