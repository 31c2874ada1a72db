//! A broker runs on an empty volume for a while, and then comes back on its old volume.

use std::sync::Arc;

use millrace_coordinator_core::*;
use millrace_ids::*;
use millrace_metadata::*;

use crate::harness::*;

/// What a volume holds besides its logs.
#[derive(Clone)]
struct Volume {
    broker: i32,
    image: Arc<ClusterState>,
    clean_shutdown_epoch: Option<BrokerEpoch>,
}

impl TestCluster {
    /// One broker, whose only partition has ten committed records.
    fn with_one_replica(level: FormatLevel) -> TestCluster {
        let mut cluster = TestCluster::bootstrapped_at(1, level);
        cluster.create(sized(1, 1)).unwrap();
        cluster.commit(10);
        cluster
    }

    /// Returns the broker's volume as a crash or a snapshot would leave it now.
    fn snapshot(&self, broker: i32) -> Volume {
        Volume { broker, image: self.stored.clone(), clean_shutdown_epoch: None }
    }

    fn shut_down(&mut self, broker: i32) -> Volume {
        self.request(Request::BeginShutdown(self.identity(broker))).unwrap();
        let clean_shutdown_epoch = Some(self.broker(broker).epoch);
        let volume = Volume { clean_shutdown_epoch, ..self.snapshot(broker) };
        self.kill(&[broker]);
        volume
    }

    fn replace_volume(&mut self, broker: i32) {
        self.kill(&[broker]);
        self.logs.insert(broker, log(&[]));
        self.restart_empty(broker).unwrap();
    }

    /// Starts the broker on `volume`, whose log has these epochs.
    fn return_to(&mut self, volume: &Volume, epochs: &[(i32, i64)]) {
        let id = volume.broker;
        self.kill(&[id]);
        self.logs.insert(id, log(epochs));
        let mut registration = self.new_process(id);
        registration.broker.volume = volume.image.broker(BrokerId(id)).unwrap().volume;
        registration.image_position = Some(volume.image.position());
        registration.clean_shutdown_epoch = volume.clean_shutdown_epoch;
        let incarnation = registration.broker.incarnation;
        let request = Request::Register(registration);
        assert!(matches!(self.request(request.clone()), Err(Rejection::Retriable(_))));
        assert_eq!(self.inspected.pop(), Some(address(id)));
        let info = BrokerInfo { incarnation, ..broker_info(id, Some(&volume.image)) };
        self.active.handle_broker_info(info);
        self.request(request).unwrap();
        self.wait(2000);
    }

    /// Returns whether the latest loss is certain, and its first and last offsets.
    fn latest_loss(&mut self) -> Option<(bool, i64, Option<i64>)> {
        let loss = self.describe().losses.pop()?;
        Some((loss.is_certain, loss.ranges[0].first_offset, loss.ranges[0].last_offset))
    }

    /// Checks that the partition stays offline, in a later term too, and then accepts the loss.
    fn accept_awaited_loss(&mut self) {
        let mut later = self.next_term();
        later.logs = self.logs.clone();
        later.wait(200_000);
        assert_eq!(later.partition().leader, None);
        let accepted_losses = self.describe().awaited_losses;
        assert_eq!(accepted_losses.len(), 1);
        let accept = AdminOverride { accepted_losses, ..AdminOverride::default() };
        self.request(Request::Recover(accept)).unwrap();
        self.wait(2000);
    }
}

#[test]
fn a_volume_that_was_shut_down_cleanly_leads_again_with_no_override_and_no_loss() {
    for level in [FormatLevel::V1, FormatLevel::V2] {
        let mut cluster = TestCluster::with_one_replica(level);
        let volume = cluster.shut_down(0);
        cluster.replace_volume(0);
        cluster.expect("");

        let mut cluster = cluster.next_term();
        cluster.return_to(&volume, &[(0, 10)]);
        cluster.expect("leader 0, ISR 0");
        let description = cluster.describe();
        assert_eq!((description.losses, description.warnings), (vec![], vec![]));
        assert!(cluster.stored.truncations().is_empty());
    }
}

#[test]
fn a_clean_shutdown_counts_even_if_no_coordinator_took_part_in_it() {
    let mut cluster = TestCluster::with_one_replica(FormatLevel::NEWEST);
    let clean_shutdown_epoch = Some(cluster.broker(0).epoch);
    let volume = Volume { clean_shutdown_epoch, ..cluster.snapshot(0) };
    cluster.replace_volume(0);
    cluster.return_to(&volume, &[(0, 10)]);
    cluster.expect("leader 0, ISR 0");
    assert_eq!(cluster.latest_loss(), None);
}

#[test]
fn a_volume_that_crashed_is_treated_as_after_any_crash() {
    let mut cluster = TestCluster::with_one_replica(FormatLevel::NEWEST);
    let volume = cluster.snapshot(0);
    cluster.replace_volume(0);
    cluster.return_to(&volume, &[(0, 10)]);
    cluster.expect("leader 0, ISR 0");
    assert_eq!(cluster.latest_loss(), Some((false, 10, None)));
}

#[test]
fn an_older_snapshot_needs_an_override_and_its_loss_is_reported_in_full() {
    let mut cluster = TestCluster::with_one_replica(FormatLevel::NEWEST);
    let snapshot = cluster.snapshot(0);
    cluster.replace_volume(0);
    cluster.return_to(&snapshot, &[(0, 4)]);
    cluster.accept_awaited_loss();
    assert_eq!(cluster.latest_loss(), Some((true, 4, Some(9))));
}

#[test]
fn the_real_volume_can_still_come_back_after_an_older_snapshot() {
    let mut cluster = TestCluster::with_one_replica(FormatLevel::NEWEST);
    let snapshot = cluster.snapshot(0);
    let volume = cluster.shut_down(0);
    cluster.replace_volume(0);
    cluster.return_to(&snapshot, &[(0, 4)]);
    cluster.expect("");
    cluster.return_to(&volume, &[(0, 10)]);
    cluster.expect("leader 0, ISR 0");
    assert_eq!(cluster.latest_loss(), None);
}

#[test]
fn a_clean_snapshot_from_before_the_last_leader_epoch_needs_an_override() {
    let mut cluster = TestCluster::with_one_replica(FormatLevel::NEWEST);
    let snapshot = cluster.shut_down(0);
    cluster.restart_clean(0);
    cluster.commit(15);
    cluster.replace_volume(0);
    cluster.return_to(&snapshot, &[(0, 10)]);
    cluster.accept_awaited_loss();
    assert_eq!(cluster.latest_loss(), Some((true, 10, Some(14))));
}

#[test]
fn a_longer_log_that_has_diverged_loses_all_that_the_empty_volume_committed() {
    let mut cluster = TestCluster::with_one_replica(FormatLevel::NEWEST);
    let volume = cluster.shut_down(0);
    cluster.replace_volume(0);
    cluster.accept_awaited_loss();
    let epoch_on_empty_volume = cluster.partition().leader_epoch;
    cluster.commit(3);

    cluster.return_to(&volume, &[(0, 10)]);
    cluster.accept_awaited_loss();
    assert_eq!(cluster.latest_loss(), Some((true, 0, Some(2))));
    let resume_offset = cluster.stored.resume_offset(PARTITION, epoch_on_empty_volume, Offset(3));
    assert_eq!(resume_offset, Offset(0), "a group has read none of the records that came back");
}

#[test]
fn of_three_replaced_volumes_only_the_last_leaders_proves_that_it_is_complete() {
    let mut cluster = TestCluster::three_replicas();
    cluster.commit(10);
    let volumes = [2, 1, 0].map(|broker| cluster.shut_down(broker));
    for broker in 0..3 {
        cluster.replace_volume(broker);
    }
    for follower in &volumes[..2] {
        cluster.return_to(follower, &[(0, 10)]);
        cluster.expect("");
    }
    cluster.return_to(&volumes[2], &[(0, 10)]);
    cluster.expect("leader 0, ISR 0");
    assert_eq!(cluster.latest_loss(), None);
}

#[test]
fn a_volume_whose_partitions_have_leaders_is_admitted_at_once_and_must_catch_up() {
    let mut cluster = TestCluster::three_replicas();
    let volume = cluster.shut_down(0);
    let mut registration = cluster.new_process(0);
    registration.clean_shutdown_epoch = volume.clean_shutdown_epoch;
    cluster.replace_volume(0);
    cluster.kill(&[0]);
    cluster.request(Request::Register(registration)).unwrap();
    cluster.expect("leader 1, ISR 1 2");
}
