//! Starting a cluster on empty volumes while a bucket is declared.

use std::sync::Arc;

use millrace_coordinator_core::*;
use millrace_ids::*;
use millrace_metadata::object_storage::*;
use millrace_metadata::*;

use crate::harness::*;
use crate::object_storage::storage;

/// Returns a new cluster whose brokers wait on empty volumes.
fn waiting(broker_count: i32, mode: RestoreMode) -> TestCluster {
    let mut cluster = TestCluster::claim(Arc::default(), broker_count as u32, Vec::new());
    cluster.declare(|spec| spec.object_storage = storage("s3://a", mode)).unwrap();
    for id in 0..broker_count {
        assert_eq!(cluster.bucket_job, None, "a volume may still hold the bucket's owner");
        assert!(matches!(
            cluster.request(Request::Register(registration(id))),
            Err(Rejection::Retriable(_))
        ));
    }
    cluster
}

/// Returns a cluster that was lost, and one that is restored from its backup of 7 records.
fn restored(broker_count: i32, mode: RestoreMode) -> (TestCluster, TestCluster) {
    let mut lost = TestCluster::with_bucket();
    let owner = OwningResource {
        name: "owned".into(),
        replication_factor: Some(3),
        ..OwningResource::default()
    };
    lost.admin_request(Request::ApplyTopic(topic(2, "owned"), owner)).unwrap();
    let mut cluster = waiting(broker_count, mode);
    cluster.bucket_event(BucketEvent::BackupLoaded(LoadedBackup {
        snapshot: Box::new(ClusterState::clone(&lost.stored)),
        catalog: lost.backup_up_to(7),
        claimed_generation: (mode == RestoreMode::TakeOver).then_some(2),
    }));
    (lost, cluster)
}

impl TestCluster {
    fn report_restored(&mut self, broker: BrokerId, leader_epoch: LeaderEpoch) {
        self.request(Request::ReportRestored(
            self.identity(broker.0),
            vec![(PARTITION, leader_epoch)],
        ))
        .unwrap();
    }
}

#[test]
fn an_empty_cluster_is_bootstrapped_only_on_an_unused_bucket() {
    let mut cluster = waiting(1, RestoreMode::None);
    let problem = ObjectStorageProblem::new(ProblemReason::BucketInUse, "it is in use");
    cluster.bucket_event(BucketEvent::Problem(Some(problem)));
    cluster.request(Request::Register(registration(0))).unwrap_err();
    assert_eq!(
        cluster.describe().waiting_for.unwrap(),
        "the cluster waits for its bucket: it is in use"
    );
    cluster.bucket_event(BucketEvent::Unused);
    cluster.request(Request::Register(registration(0))).unwrap();
}

#[test]
fn a_live_owner_is_remembered_until_another_bucket_is_declared() {
    let mut cluster = waiting(1, RestoreMode::TakeOver);
    cluster.bucket_event(BucketEvent::OwnerAlive);
    let mut cluster = TestCluster::claim_with_spec(cluster.stored.clone(), None, Vec::new());
    cluster.request(Request::Register(registration(0))).unwrap_err();
    let goal = |cluster: &TestCluster| cluster.bucket_job.as_ref().unwrap().goal;
    assert_eq!(goal(&cluster), BucketGoal::TakeOver { has_seen_live_owner: true });
    cluster.declare(|spec| spec.object_storage = storage("s3://b", RestoreMode::TakeOver)).unwrap();
    assert_eq!(goal(&cluster), BucketGoal::TakeOver { has_seen_live_owner: false });
}

#[test]
fn a_restore_places_the_backup_on_any_number_of_brokers() {
    for (broker_count, factor) in [(1, 1), (2, 2), (5, 3)] {
        let (lost, mut cluster) = restored(broker_count, RestoreMode::TakeOver);
        let (state, partition) = (cluster.stored.clone(), cluster.partition().clone());
        assert_eq!(
            (state.id(), state.brokers().count()),
            (lost.stored.id(), broker_count as usize)
        );
        assert_eq!(
            (partition.replicas.len(), partition.isr.len(), cluster.restore_end()),
            (factor, 1, Some(7))
        );
        assert_eq!(state.topic(TopicId(2)).unwrap().owner, None);
        assert_eq!(
            state.resume_offset(PARTITION, lost.partition().leader_epoch, Offset(9)),
            Offset(7)
        );
        assert!(
            state.restore_state().first_producer_id > (lost.stored.last_broker_epoch().0 + 1) << 32
        );
        let bucket = state.bucket().unwrap();
        assert_eq!((bucket.generation, bucket.source_generation), (2, Some(1)));
        cluster.request(Request::Register(registration(0))).unwrap();
    }
}

#[test]
fn a_drill_has_no_job_on_the_bucket_and_stays_a_drill() {
    let (_, mut cluster) = restored(3, RestoreMode::ReadOnly);
    cluster.declare_bucket(Some("s3://a"));
    assert_eq!((cluster.stored.is_read_only(), cluster.bucket_job.is_some()), (true, false));
}

#[test]
fn a_volume_of_the_lost_cluster_is_rejected() {
    let (mut lost, mut cluster) = restored(3, RestoreMode::TakeOver);
    lost.create(topic(3, "later")).unwrap();
    let rejection = cluster.request(Request::Register(lost.new_process(0))).unwrap_err();
    assert!(
        matches!(rejection, Rejection::Permanent(message) if message.contains("before the cluster was restored"))
    );
    cluster.active.handle_broker_info(broker_info(0, Some(&lost.stored)));
    assert_eq!(cluster.describe().waiting_for, None);
}

#[test]
fn a_restore_passes_the_epochs_of_a_recovery_that_followed_the_backup() {
    let (lost, mut cluster) = restored(3, RestoreMode::TakeOver);
    let images = (0..3).map(|id| broker_info(id, Some(&lost.stored))).collect();
    let recovered = TestCluster::claim(Arc::default(), 3, images);
    assert!(recovered.partition().leader_epoch > lost.partition().leader_epoch);

    assert!(cluster.partition().leader_epoch > recovered.partition().leader_epoch);
    let next_producer_id = recovered.stored.last_broker_epoch().next().0 << 32;
    assert!(cluster.stored.restore_state().first_producer_id > next_producer_id);
    cluster.active.handle_broker_info(broker_info(0, Some(&recovered.stored)));
    assert_eq!(cluster.describe().waiting_for, None);
}

#[test]
fn another_replica_loads_the_partition_if_its_leader_dies() {
    let (_, mut cluster) = restored(3, RestoreMode::TakeOver);
    let first = cluster.partition().clone();
    cluster.kill(&[first.leader.unwrap().0]);
    let second = cluster.partition().clone();
    cluster.report_restored(first.leader.unwrap(), first.leader_epoch);
    assert_eq!(cluster.restore_end(), Some(7));
    cluster.report_restored(second.leader.unwrap(), second.leader_epoch);
    assert_eq!(cluster.restore_end(), None);
    cluster.expect(&format!("leader {0}, ISR {0}", second.leader.unwrap()));
}

#[test]
fn a_leader_that_crashes_while_it_loads_loses_nothing() {
    let (_, mut cluster) = restored(1, RestoreMode::TakeOver);
    cluster.logs.insert(0, log(&[(0, 3)]));
    cluster.restart_unclean(0);
    cluster.expect("leader 0, ISR 0");
    assert_eq!((cluster.restore_end(), cluster.stored.losses()), (Some(7), &[][..]));
}

#[test]
fn damage_is_skipped_only_on_confirmation() {
    let (_, mut cluster) = restored(1, RestoreMode::TakeOver);
    let problems =
        vec![ObjectStorageProblem::new(ProblemReason::RestoreDamaged, "an object is missing")];
    let report = ObjectStorageReport { problems, ..ObjectStorageReport::default() };
    cluster.report(0, BrokerReport { object_storage: Some(report), ..BrokerReport::default() });
    let may_skip =
        |cluster: &TestCluster| cluster.partition().restore_point.as_ref().unwrap().may_skip_damage;
    assert!(!may_skip(&cluster));
    cluster.confirm(ProblemReason::RestoreDamaged);
    assert!(may_skip(&cluster));
}

#[test]
fn giving_up_the_bucket_during_a_restore_records_the_loss() {
    let (_, mut cluster) = restored(1, RestoreMode::TakeOver);
    cluster.logs.insert(0, log(&[(0, 3)]));
    cluster.declare_bucket(None);
    cluster.confirm(ProblemReason::HistoryOnlyInBucket);
    let range = &cluster.stored.losses()[0].ranges[0];
    assert_eq!((cluster.restore_end(), range.first_offset, range.last_offset), (None, 3, Some(6)));
}
