use std::time::Duration;

use millrace_coordinator_core::*;
use millrace_metadata::*;

use crate::world::*;

const NEW_SETTING: &str = "log.scrub.bytes.per.second";

/// A cluster at level 1 whose first `upgraded` brokers run the new release.
fn upgrading(upgraded: i32, finalize_after_s: Option<u64>) -> World {
    let mut world = World::founded_at(3, FormatLevel::V1);
    let spec = ClusterSpec {
        broker_count: 3,
        config: [(NEW_SETTING.into(), "1".into())].into(),
        ..ClusterSpec::default()
    };
    world.ask(Request::ApplySpec(spec, finalize_after_s.map(Duration::from_secs))).unwrap();
    (0..upgraded).for_each(|id| _ = world.restart_at(id, FormatLevel::V2).unwrap());
    world
}

fn level_after(world: &mut World, ms: u64) -> u32 {
    world.wait(ms);
    world.stored.format_level().0
}

#[test]
fn a_new_cluster_starts_at_the_newest_level_with_its_settings() {
    let mut world = World::claim(Default::default(), 1, Vec::new());
    world.declare(|spec| spec.config = [(NEW_SETTING.into(), "1".into())].into()).unwrap();
    world.ask(Request::Register(registration(0))).unwrap();
    assert_eq!(world.stored.format_level(), FormatLevel::NEWEST);
    assert!(world.stored.spec().config.contains_key(NEW_SETTING));
}

#[test]
fn the_delay_runs_only_while_every_broker_runs_the_new_release() {
    let mut world = upgrading(2, Some(10));
    assert_eq!(level_after(&mut world, 20_000), 1);
    let blocker = world.describe().versions.finalize_blocker;
    assert_eq!(blocker.as_deref(), Some("broker 2 supports only format level 1"));

    world.restart_at(2, FormatLevel::V2).unwrap();
    assert_eq!(level_after(&mut world, 9000), 1);
    world.kill(&[2]);
    assert_eq!(level_after(&mut world, 20_000), 1);
    world.restart_at(2, FormatLevel::V2).unwrap();
    assert_eq!(level_after(&mut world, 9000), 1);
    assert_eq!(world.describe().versions.finalize_in, Some(Duration::from_secs(1)));
    assert_eq!(level_after(&mut world, 1000), 2);
}

#[test]
fn a_rollback_is_possible_until_the_upgrade_is_finalized() {
    let mut world = upgrading(3, None);
    assert_eq!(level_after(&mut world, 20_000), 1);
    world.restart_at(0, FormatLevel::V1).unwrap();
    assert!(matches!(world.ask(Request::Finalize), Err(Rejection::Permanent(_))));
    world.restart_at(0, FormatLevel::V2).unwrap();
    world.ask(Request::Finalize).unwrap();
    assert!(matches!(world.restart_at(0, FormatLevel::V1), Err(Rejection::Permanent(_))));
}

#[test]
fn an_old_standby_holds_the_upgrade_up_until_it_has_gone() {
    let mut world = upgrading(3, Some(1));
    world.active.handle_standby_version(world.now, FIRST_RELEASE.into(), FormatLevel::V1);
    assert_eq!(level_after(&mut world, 9000), 1);
    assert!(matches!(world.ask(Request::Finalize), Err(Rejection::Permanent(_))));
    assert_eq!(
        Vec::from_iter(world.describe().versions.coordinator_versions),
        [FIRST_RELEASE, RELEASE]
    );
    assert_eq!(level_after(&mut world, 3000), 2);
}

#[test]
fn a_setting_of_a_higher_level_waits_for_it() {
    let mut world = upgrading(3, None);
    assert_eq!(world.describe().versions.waiting_settings, [NEW_SETTING]);
    assert!(world.stored.spec().config.is_empty());
    world.ask(Request::Finalize).unwrap();
    assert!(world.describe().versions.waiting_settings.is_empty());
    assert!(world.stored.spec().config.contains_key(NEW_SETTING));
}

#[test]
fn withdrawing_the_delay_starts_it_again() {
    let mut world = upgrading(3, Some(10));
    world.ask(Request::SetFinalizeAfter(None)).unwrap();
    assert_eq!(level_after(&mut world, 20_000), 1);
    world.ask(Request::SetFinalizeAfter(Some(Duration::from_secs(10)))).unwrap();
    assert_eq!(level_after(&mut world, 9000), 1);
    assert_eq!(level_after(&mut world, 1000), 2);
}
