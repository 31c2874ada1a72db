//! Which replica repairs a corrupt range from which, and when the records are declared lost.

use std::task::Poll;

use millrace_ids::{BrokerId, Offset};

use crate::cluster::TestCluster;

/// The size of a batch whose only value is one character.
const BATCH_BYTES: u64 = 69;

/// Flips a bit in a batch, and reads the batch so that the replica notices.
fn corrupt(cluster: &mut TestCluster, index: usize, offset: i64) {
    let path = "/log/00000000000000000000.log".as_ref();
    cluster.disks[index].flip_bit(path, 8 * (offset as u64 * BATCH_BYTES + 30)).unwrap();
    let log = cluster.replicas[index].log().unwrap();
    let error = log.plan_read(Offset(offset), log.end_offset(), 1, true).run().unwrap_err();
    cluster.replicas[index].handle_log_error(&error);
    cluster.run_until_idle();
}

/// Runs a few rounds of repairs on each replica that has asked for them. Returns the replica and
/// the first offset of each loss that was reported.
fn repair(cluster: &mut TestCluster) -> Vec<(usize, i64)> {
    let mut losses = Vec::new();
    for _ in 0..4 {
        for index in std::mem::take(&mut cluster.repairs) {
            losses.extend(run_round(cluster, index).into_iter().map(|offset| (index, offset)));
            if cluster.replicas[index].handle_repair_round_ended() {
                cluster.repairs.push(index);
            }
            cluster.run_until_idle();
        }
    }
    losses
}

fn run_round(cluster: &mut TestCluster, index: usize) -> Vec<i64> {
    let (mut from, mut lost) = (Offset(0), Vec::new());
    while let Poll::Ready(Some(mut job)) = cluster.replicas[index].poll_repair(from) {
        job.start(u64::MAX).unwrap();
        while let Some(wanted) = job.wanted_range() {
            let ask = |source: BrokerId| {
                let peer =
                    Some(source.0 as usize).filter(|peer| !cluster.isolated.contains(peer))?;
                Some((source, cluster.replicas[peer].log()?.plan_copy(wanted).run().ok()?))
            };
            let responses = Vec::from_iter(
                cluster.replicas[index].repair_sources().into_iter().filter_map(ask),
            );
            _ = job.apply(cluster.replicas[index].decide_patch(wanted, &responses));
        }
        lost.extend(job.losses().iter().map(|range| range.start.0));
        from = job.next();
        cluster.replicas[index].handle_repaired(Ok(job), cluster.now);
    }
    lost
}

fn cluster_with_three_records() -> TestCluster {
    let mut cluster = TestCluster::new(&[]);
    ["a", "b", "c"].into_iter().for_each(|value| _ = cluster.produce(0, value).unwrap());
    cluster
}

#[test]
fn different_ranges_on_all_three_replicas_cost_neither_a_record_nor_a_role() {
    let mut cluster = cluster_with_three_records();
    (0..3).for_each(|index| corrupt(&mut cluster, index, index as i64));
    assert_eq!(cluster.produce(0, "d").unwrap(), 3);
    assert_eq!(
        (repair(&mut cluster), cluster.repairs.len(), cluster.failures.len()),
        (vec![], 0, 0)
    );
    assert_eq!([0, 1, 2].map(|index| cluster.log(index)), ["a@0 b@0 c@0 d@0"; 3]);
}

#[test]
fn no_record_is_declared_lost_while_a_replica_is_absent() {
    let mut cluster = cluster_with_three_records();
    cluster.isolated.insert(2);
    (0..2).for_each(|index| corrupt(&mut cluster, index, 1));
    assert_eq!((repair(&mut cluster), cluster.repairs.len()), (vec![], 2));
    cluster.heal();
    assert_eq!(repair(&mut cluster), []);
    assert_eq!([0, 1, 2].map(|index| cluster.log(index)), ["a@0 b@0 c@0"; 3]);
}

#[test]
fn only_the_leader_reports_what_every_replica_lacks() {
    let mut cluster = cluster_with_three_records();
    [2, 1, 0].into_iter().for_each(|index| corrupt(&mut cluster, index, 1));
    assert_eq!((repair(&mut cluster), cluster.repairs.len()), (vec![(0, 1)], 0));
    assert_eq!([1, 2].map(|index| cluster.log(index)), [0, 0].map(|index| cluster.log(index)));
}

#[test]
fn a_leader_hands_over_rather_than_acknowledge_what_it_has_lost() {
    let mut cluster = cluster_with_three_records();
    cluster.take_responses();
    cluster.isolated.extend([1, 2]);
    cluster.produce(0, "d").unwrap();
    corrupt(&mut cluster, 0, 3);
    cluster.isolated.clear();
    assert_eq!(repair(&mut cluster), []);
    assert_eq!(
        (cluster.take_responses(), cluster.failures),
        (vec!["d: NotLeader".into()], vec![0])
    );
}
