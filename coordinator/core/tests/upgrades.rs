//! Format levels, and the finalization of an upgrade.

use std::time::Duration;

use millrace_coordinator_core::*;
use millrace_metadata::*;

use crate::harness::*;

const NEW_SETTING: &str = "log.scrub.bytes.per.second";

/// A cluster at level 1 whose first `upgraded` brokers run the new release.
fn upgrading(upgraded: i32, finalize_after_s: Option<u64>) -> TestCluster {
    let mut cluster = TestCluster::bootstrapped_at(3, FormatLevel::V1);
    let spec = ClusterSpec {
        broker_count: 3,
        config: [(NEW_SETTING.into(), "1".into())].into(),
        ..ClusterSpec::default()
    };
    cluster.request(Request::ApplySpec(spec, finalize_after_s.map(Duration::from_secs))).unwrap();
    (0..upgraded).for_each(|id| _ = cluster.restart_at(id, FormatLevel::V2).unwrap());
    cluster
}

fn level_after(cluster: &mut TestCluster, ms: u64) -> u32 {
    cluster.wait(ms);
    cluster.stored.format_level().0
}

#[test]
fn a_new_cluster_starts_at_the_newest_level_with_its_settings() {
    let mut cluster = TestCluster::claim(Default::default(), 1, Vec::new());
    cluster.declare(|spec| spec.config = [(NEW_SETTING.into(), "1".into())].into()).unwrap();
    cluster.request(Request::Register(registration(0))).unwrap();
    assert_eq!(cluster.stored.format_level(), FormatLevel::NEWEST);
    assert!(cluster.stored.spec().config.contains_key(NEW_SETTING));
}

#[test]
fn the_delay_runs_only_while_every_broker_runs_the_new_release() {
    let mut cluster = upgrading(2, Some(10));
    assert_eq!(level_after(&mut cluster, 20_000), 1);
    let blocker = cluster.describe().versions.finalize_blocker;
    assert_eq!(blocker.as_deref(), Some("broker 2 supports only format level 1"));

    cluster.restart_at(2, FormatLevel::V2).unwrap();
    assert_eq!(level_after(&mut cluster, 9000), 1);
    cluster.kill(&[2]);
    assert_eq!(level_after(&mut cluster, 20_000), 1);
    cluster.restart_at(2, FormatLevel::V2).unwrap();
    assert_eq!(level_after(&mut cluster, 9000), 1);
    assert_eq!(cluster.describe().versions.finalize_in, Some(Duration::from_secs(1)));
    assert_eq!(level_after(&mut cluster, 1000), 2);
}

#[test]
fn a_rollback_is_possible_until_the_upgrade_is_finalized() {
    let mut cluster = upgrading(3, None);
    assert_eq!(level_after(&mut cluster, 20_000), 1);
    cluster.restart_at(0, FormatLevel::V1).unwrap();
    assert!(matches!(cluster.request(Request::Finalize), Err(Rejection::Permanent(_))));
    cluster.restart_at(0, FormatLevel::V2).unwrap();
    cluster.request(Request::Finalize).unwrap();
    assert!(matches!(cluster.restart_at(0, FormatLevel::V1), Err(Rejection::Permanent(_))));
}

#[test]
fn an_old_standby_holds_the_upgrade_up_until_it_has_gone() {
    let mut cluster = upgrading(3, Some(1));
    cluster.active.handle_standby_version(cluster.now, FIRST_RELEASE.into(), FormatLevel::V1);
    assert_eq!(level_after(&mut cluster, 9000), 1);
    assert!(matches!(cluster.request(Request::Finalize), Err(Rejection::Permanent(_))));
    assert_eq!(
        Vec::from_iter(cluster.describe().versions.coordinator_versions),
        [FIRST_RELEASE, RELEASE]
    );
    assert_eq!(level_after(&mut cluster, 3000), 2);
}

#[test]
fn a_setting_of_a_higher_level_waits_for_it() {
    let mut cluster = upgrading(3, None);
    assert_eq!(cluster.describe().versions.waiting_settings, [NEW_SETTING]);
    assert!(cluster.stored.spec().config.is_empty());
    cluster.request(Request::Finalize).unwrap();
    assert!(cluster.describe().versions.waiting_settings.is_empty());
    assert!(cluster.stored.spec().config.contains_key(NEW_SETTING));
}

#[test]
fn withdrawing_the_delay_starts_it_again() {
    let mut cluster = upgrading(3, Some(10));
    cluster.request(Request::SetFinalizeAfter(None)).unwrap();
    assert_eq!(level_after(&mut cluster, 20_000), 1);
    cluster.request(Request::SetFinalizeAfter(Some(Duration::from_secs(10)))).unwrap();
    assert_eq!(level_after(&mut cluster, 9000), 1);
    assert_eq!(level_after(&mut cluster, 1000), 2);
}

#[test]
fn a_coordinator_of_an_older_level_neither_bootstraps_nor_finalizes_above_it() {
    let mut cluster = TestCluster::claim(Default::default(), 1, Vec::new());
    cluster.active = cluster.active.with_max_format_level(FormatLevel::V1);
    cluster.request(Request::Register(registration(0))).unwrap();
    cluster.request(Request::Finalize).unwrap();
    let versions = cluster.describe().versions;
    assert_eq!([versions.format_level, versions.max_format_level], [FormatLevel::V1; 2]);
}
