//! How losses of committed records are stored and acknowledged.

use millrace_coordinator_core::*;
use millrace_ids::*;
use millrace_metadata::*;

use crate::harness::*;

/// Ten records were committed, and every replica comes back with `end` of them.
fn power_cut(cluster: &mut TestCluster, end: i64) {
    cluster.commit(10);
    cluster.report_health(&[0, 1, 2], BrokerHealth::Gone);
    cluster.logs = (0..3).map(|id| (id, log(&[(0, end)]))).collect();
    (0..3).for_each(|id| cluster.restart_unclean(id));
    cluster.wait(2000);
    assert!(cluster.partition().leader.is_some());
}

fn report_corruption(cluster: &mut TestCluster, start: i64) {
    let offsets = (Offset(start), Offset(start + 1));
    cluster.request(Request::ReportLostRecords(cluster.identity(0), PARTITION, offsets)).unwrap();
}

#[test]
fn a_loss_outlasts_the_term_until_it_is_acknowledged() {
    let mut cluster = TestCluster::three_replicas();
    power_cut(&mut cluster, 7);
    let mut cluster = cluster.next_term();
    let [loss] = &cluster.describe().losses[..] else { panic!("expected one loss") };
    let [range] = &loss.ranges[..] else { panic!("expected one range") };
    assert_eq!((loss.is_certain, range.first_offset, range.last_offset), (true, 7, Some(9)));
    assert_eq!(cluster.describe().warnings, std::slice::from_ref(&range.message));

    cluster.request(Request::AcknowledgeLosses(vec!["another".into()])).unwrap();
    assert_eq!(cluster.describe().losses.len(), 1);
    cluster.request(Request::AcknowledgeLosses(vec![loss.id.clone()])).unwrap();
    assert_eq!(cluster.next_term().describe().losses, []);
    assert_eq!(cluster.stored.resume_offset(PARTITION, LeaderEpoch(0), Offset(10)), Offset(7));
}

#[test]
fn a_log_that_looks_complete_is_a_possible_loss_and_still_rewinds_consumers() {
    let mut cluster = TestCluster::three_replicas();
    power_cut(&mut cluster, 12);
    assert_eq!(Vec::from_iter(cluster.stored.losses().iter().map(|loss| loss.is_certain)), [false]);
    let resume = |epoch| cluster.stored.resume_offset(PARTITION, epoch, Offset(15));
    assert_eq!(
        [LeaderEpoch(0), cluster.partition().leader_epoch].map(resume),
        [12, 15].map(Offset)
    );
}

#[test]
fn a_loss_at_level_1_is_shown_and_is_stored_when_the_upgrade_is_finalized() {
    let mut cluster = TestCluster::three_replicas_at(FormatLevel::V1);
    power_cut(&mut cluster, 7);
    let losses = cluster.describe().losses;
    assert_eq!((losses.len(), cluster.stored.losses().len()), (1, 0));
    assert!(losses[0].ranges[0].message.contains("reset any group"));
    (0..3).for_each(|id| _ = cluster.restart_at(id, FormatLevel::V2).unwrap());
    cluster.request(Request::Finalize).unwrap();
    assert_eq!(cluster.stored.losses(), losses);
    assert_eq!(cluster.describe().losses, losses);
}

#[test]
fn repeated_reports_are_stored_once_and_many_are_merged_without_losing_count() {
    let mut cluster = TestCluster::three_replicas();
    (0..2).for_each(|_| report_corruption(&mut cluster, 0));
    assert_eq!(cluster.stored.losses().len(), 1);
    (1..200).for_each(|start| report_corruption(&mut cluster, start));
    let counts = cluster.stored.losses().iter().map(|loss| loss.range_count);
    assert_eq!((counts.len(), counts.sum::<u32>()), (64, 200));
}

#[test]
fn a_recovery_keeps_the_losses_and_truncations_of_every_history() {
    let mut shorter = TestCluster::three_replicas();
    let mut longer = shorter.next_term();
    power_cut(&mut shorter, 7);
    (10..40).for_each(|id| _ = longer.create(topic(id, &format!("t{id}"))).unwrap());
    let images = [&shorter.stored, &longer.stored, &longer.stored];
    let infos = (0..).zip(images).map(|(id, image)| broker_info(id, Some(image))).collect();
    let mut recovered = TestCluster::claim(Default::default(), 3, infos);
    recovered.wait(1000);
    assert_eq!(recovered.stored.topics().count(), 31);
    assert_eq!(recovered.stored.losses(), shorter.stored.losses());
    assert_eq!(recovered.stored.resume_offset(PARTITION, LeaderEpoch(0), Offset(10)), Offset(7));
}

#[test]
fn corrupt_transaction_state_stays_marked_after_the_loss_is_acknowledged() {
    let mut cluster = TestCluster::three_replicas();
    cluster.create(topic(2, settings::TRANSACTIONS_TOPIC)).unwrap();
    let id = PartitionId { topic: TopicId(2), index: 0 };
    let leader = cluster.identity(cluster.stored.partition(id).unwrap().leader.unwrap().0);
    for (start, end) in [(7, 9), (2, 3)] {
        let offsets = (Offset(start), Offset(end));
        cluster.request(Request::ReportLostRecords(leader, id, offsets)).unwrap();
    }
    // The offsets of a user's topic are not reused, so its consumers need no rewinding.
    report_corruption(&mut cluster, 4);
    let ids = Vec::from_iter(cluster.stored.losses().iter().map(|loss| loss.id.clone()));
    cluster.request(Request::AcknowledgeLosses(ids)).unwrap();

    let marked = cluster.stored.truncations().iter().flat_map(|(&id, truncations)| {
        truncations.iter().map(move |truncation| (id, truncation.offset))
    });
    assert_eq!(Vec::from_iter(marked), [(id, Offset(9))]);
}

#[test]
fn the_tail_of_a_deposed_leader_is_a_possible_loss_and_rewinds_consumers() {
    for (epoch_of_tail, resumes_at, possible_losses) in [(0, 3, vec![3]), (1, 5, vec![])] {
        let mut cluster = TestCluster::three_replicas();
        cluster.kill(&[0]);
        assert_eq!(cluster.partition().leader_epoch, LeaderEpoch(1));
        cluster.commit(10);
        cluster.report_health(&[1, 2], BrokerHealth::Gone);
        let longest = if epoch_of_tail == 0 { log(&[(0, 5)]) } else { log(&[(0, 3), (1, 5)]) };
        cluster.logs = [(0, longest), (1, log(&[(0, 3)])), (2, log(&[(0, 2)]))].into();
        (0..3).for_each(|id| cluster.restart_unclean(id));
        cluster.wait(2000);
        assert_eq!(cluster.partition().leader, Some(BrokerId(0)));

        let possible = cluster.stored.losses().iter().filter(|loss| !loss.is_certain);
        let first_offsets = possible.map(|loss| loss.ranges[0].first_offset);
        assert_eq!(Vec::from_iter(first_offsets), possible_losses);
        let resume_offset = cluster.stored.resume_offset(PARTITION, LeaderEpoch(1), Offset(10));
        assert_eq!(resume_offset, Offset(resumes_at));
    }
}
