//! Attaching and detaching a bucket, and what the bucket adds to an election.

use std::sync::Arc;

use millrace_backup::proto::{CatalogReference, Cut, CutReport};
use millrace_backup::{Catalog, CompletedRound};
use millrace_coordinator_core::*;
use millrace_metadata::object_storage::*;
use millrace_metadata::*;

use crate::harness::*;

pub(crate) fn storage(url: &str, restore: RestoreMode) -> Option<ObjectStorageSpec> {
    let location = Some(BucketLocation { url: url.into(), ..BucketLocation::default() });
    Some(ObjectStorageSpec { location, restore: restore.into(), backup_interval_ms: 0 })
}

impl TestCluster {
    pub(crate) fn with_bucket() -> TestCluster {
        let mut cluster = TestCluster::three_replicas();
        cluster.declare_bucket(Some("s3://a"));
        cluster.bucket_event(BucketEvent::Claimed { generation: 1, source_generation: None });
        cluster
    }

    pub(crate) fn bucket_event(&mut self, event: BucketEvent) {
        self.active.handle_bucket_event(event);
        self.run_effects();
    }

    /// Returns the catalog of a backup in which [`PARTITION`] ends at this offset, in leader epoch 0.
    pub(crate) fn backup_up_to(&self, end_offset: i64) -> CommittedCatalog {
        let id = BackupObjectId { round: 1, suffix: 5 };
        let cut = Some(Cut { tail_offset: 0, end_offset, last_epoch: 0 });
        let cuts =
            vec![CutReport { partition: Some(PARTITION.into()), cut, ..CutReport::default() }];
        let mut catalog = Catalog::default();
        catalog.record_backup(CompletedRound {
            round: 1,
            state: &self.stored,
            metadata: id,
            cuts,
            objects: Vec::new(),
        });
        let reference = CatalogReference { generation: 1, id: Some(id), backup_time_ms: Some(77) };
        CommittedCatalog { reference, catalog: Arc::new(catalog) }
    }

    pub(crate) fn problems(&mut self) -> Vec<ObjectStorageProblem> {
        self.describe().object_storage.unwrap().status.problems
    }

    /// Confirms the way out of the only problem, which must have this reason.
    pub(crate) fn confirm(&mut self, reason: ProblemReason) {
        let [problem] = &self.problems()[..] else { panic!("{:?}", self.problems()) };
        assert_eq!(problem.reason(), reason);
        self.request(Request::Confirm(problem.confirmation.clone())).unwrap();
    }

    pub(crate) fn restore_end(&self) -> Option<i64> {
        Some(self.partition().restore_point.as_ref()?.end_offset)
    }

    pub(crate) fn declare_bucket(&mut self, url: Option<&str>) {
        self.declare(|spec| {
            spec.object_storage = url.and_then(|url| storage(url, RestoreMode::None))
        })
        .unwrap();
    }

    fn report_remote_history(&mut self, brokers: &[i32], replicas_with_remote_history: u32) {
        for &id in brokers {
            let sequence = self.stored.position().sequence.0;
            let report = ObjectStorageReport {
                sequence,
                replicas_with_remote_history,
                ..ObjectStorageReport::default()
            };
            self.report(
                id,
                BrokerReport { object_storage: Some(report), ..BrokerReport::default() },
            );
        }
    }

    fn attached(&self) -> Option<(&str, BucketMode)> {
        self.stored.bucket().map(|bucket| (bucket.url(), bucket.mode()))
    }

    /// All replicas crash with 10 records committed, and come back with `kept` of them.
    fn cut_power(&mut self, kept: i64) {
        self.commit(10);
        self.kill(&[0, 1, 2]);
        for id in 0..3 {
            self.logs.insert(id, log(&[(0, kept)]));
            self.restart_unclean(id);
        }
    }
}

#[test]
fn a_declared_bucket_is_attached_only_once_it_is_claimed() {
    let mut cluster = TestCluster::three_replicas();
    assert_eq!((cluster.bucket_job.clone(), cluster.describe().object_storage), (None, None));
    cluster.declare_bucket(Some("s3://a"));
    assert_eq!(cluster.attached(), None);
    cluster.bucket_event(BucketEvent::Claimed { generation: 4, source_generation: Some(3) });
    let goal = BucketGoal::Own { generation: Some(4), backup_interval: DEFAULT_BACKUP_INTERVAL };
    assert_eq!(cluster.bucket_job.as_ref().unwrap().goal, goal);

    let mut backup = cluster.backup_up_to(0);
    backup.reference = CatalogReference { generation: 4, backup_time_ms: None, ..backup.reference };
    cluster.bucket_event(BucketEvent::Committed(backup.clone()));
    assert_eq!(cluster.stored.bucket().unwrap().source_generation, Some(3));
    backup.reference.backup_time_ms = Some(1);
    cluster.bucket_event(BucketEvent::Committed(backup));
    assert_eq!(cluster.stored.bucket().unwrap().source_generation, None);
}

#[test]
fn a_bucket_waits_for_the_upgrade_to_be_finalized() {
    let mut cluster = TestCluster::three_replicas_at(FormatLevel::V1);
    cluster.declare_bucket(Some("s3://a"));
    assert_eq!(cluster.problems()[0].reason(), ProblemReason::AwaitingUpgrade);
    assert_eq!(
        (cluster.stored.format_level(), cluster.bucket_job.is_some()),
        (FormatLevel::V1, false)
    );
    (0..3).for_each(|id| _ = cluster.restart_at(id, FormatLevel::V2).unwrap());
    cluster.request(Request::Finalize).unwrap();
    assert!(cluster.problems().is_empty() && cluster.bucket_job.is_some());
}

#[test]
fn remote_storage_cannot_be_enabled_without_a_bucket() {
    let config = Config::from([("remote.storage.enable".into(), "true".into())]);
    let tiered = NewTopic { config, ..topic(2, "tiered") };
    let rejection = TestCluster::three_replicas().create(tiered.clone()).unwrap_err();
    assert!(rejection.message.contains("needs object storage"), "{rejection:?}");
    TestCluster::with_bucket().create(tiered).unwrap();
}

#[test]
fn a_bucket_is_detached_only_after_every_broker_has_reported_that_it_needs_nothing() {
    let mut cluster = TestCluster::with_bucket();
    cluster.report_remote_history(&[0, 1, 2], 0);
    cluster.declare_bucket(Some("s3://b"));
    cluster.report_remote_history(&[0, 1], 0);
    cluster.wait(60_000);
    assert_eq!(cluster.attached(), Some(("s3://a", BucketMode::Draining)));
    assert!(cluster.problems()[0].message.contains("once broker 2 has reported"));

    // Broker 2 had evicted a segment just before.
    cluster.report_remote_history(&[2], 1);
    assert_eq!(cluster.attached(), Some(("s3://a", BucketMode::ReadWrite)));
    cluster.report_remote_history(&[2], 0);
    cluster.report_remote_history(&[0, 1, 2], 0);
    cluster.wait(14_000);
    assert!(cluster.attached().is_some());
    cluster.wait(2000);
    assert_eq!(
        (cluster.attached(), &*cluster.bucket_job.as_ref().unwrap().location.url),
        (None, "s3://b")
    );
}

#[test]
fn history_that_only_the_bucket_has_is_given_up_only_on_confirmation() {
    let mut cluster = TestCluster::with_bucket();
    cluster.report_remote_history(&[0, 1, 2], 1);
    cluster.declare_bucket(None);
    cluster.wait(60_000);
    assert!(matches!(
        cluster.request(Request::Confirm("yes".into())),
        Err(Rejection::Permanent(_))
    ));
    assert_eq!(cluster.attached(), Some(("s3://a", BucketMode::ReadWrite)));
    cluster.confirm(ProblemReason::HistoryOnlyInBucket);
    assert_eq!(cluster.attached(), Some(("s3://a", BucketMode::Discarding)));
    cluster.report_remote_history(&[0, 1, 2], 0);
    cluster.wait(16_000);
    assert_eq!(cluster.attached(), None);

    // The confirmation does not carry over to the next bucket.
    cluster.declare_bucket(Some("s3://b"));
    cluster.bucket_event(BucketEvent::Claimed { generation: 1, source_generation: None });
    cluster.report_remote_history(&[0], 1);
    cluster.declare_bucket(None);
    assert_eq!(cluster.attached(), Some(("s3://b", BucketMode::ReadWrite)));
}

#[test]
fn an_election_takes_the_records_that_only_the_bucket_has() {
    for (kept, restore_end, first_lost) in [(4, Some(7), 7), (7, None, 7), (8, None, 8)] {
        let mut cluster = TestCluster::with_bucket();
        cluster.cut_power(kept);
        cluster.wait(60_000);
        assert_eq!(cluster.partition().leader, None, "a certain loss waits for the catalog");
        assert!(cluster.describe().warnings[0].contains("it waits for the bucket"));
        cluster.bucket_event(BucketEvent::Committed(cluster.backup_up_to(7)));
        assert!(cluster.partition().leader.is_some());
        assert_eq!(cluster.restore_end(), restore_end);
        assert_eq!(cluster.stored.losses()[0].ranges[0].first_offset, first_lost);
    }
}

#[test]
fn an_election_uses_the_restored_backup_until_the_cluster_has_its_own() {
    for (has_own_backup, restore_end) in [(false, Some(7)), (true, None)] {
        let mut cluster = TestCluster::with_bucket();
        let own =
            if has_own_backup { cluster.backup_up_to(2) } else { CommittedCatalog::default() };
        cluster.bucket_event(BucketEvent::RestoredCatalog(cluster.backup_up_to(7)));
        cluster.bucket_event(BucketEvent::Committed(own));
        cluster.cut_power(4);
        assert!(cluster.partition().leader.is_some());
        assert_eq!(cluster.restore_end(), restore_end);
    }
}

#[test]
fn an_election_that_may_lose_nothing_does_not_wait_for_an_unreachable_bucket() {
    let mut cluster = TestCluster::with_bucket();
    cluster.cut_power(10);
    cluster.wait(9000);
    assert_eq!(cluster.partition().leader, None);
    cluster.wait(2000);
    assert!(cluster.partition().leader.is_some());
}

#[test]
fn an_election_takes_no_records_whose_offsets_have_been_reused() {
    let mut cluster = TestCluster::with_bucket();
    cluster.bucket_event(BucketEvent::Committed(cluster.backup_up_to(2)));
    cluster.cut_power(4);
    cluster.alter_isr(&[0, 1, 2]);
    cluster.bucket_event(BucketEvent::Committed(cluster.backup_up_to(7)));
    cluster.cut_power(4);
    assert_eq!((cluster.partition().leader.is_some(), cluster.restore_end()), (true, None));
}
