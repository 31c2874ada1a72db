//! The restores of a run: after a disaster, as a read-only drill, or against an owner that is alive.

use std::future::pending;
use std::rc::Rc;
use std::time::Duration;

use futures::future::join;
use millrace_ids::Moment;
use millrace_kafka_wire::batch::BatchBuilder;
use millrace_metadata::object_storage::{ObjectStorageProblem, ProblemReason, RestoreMode};

use crate::checks::{self, Origin, RECOVERY_TIME, expect};
use crate::clients::{Client, Operator};
use crate::cluster::{Cluster, Role};
use crate::environment::executor::{now, sleep, timeout};
use crate::environment::socket;
use crate::faults::RandomFaults;
use crate::history::{Check, Place};
use crate::plan::Restore;
use crate::topics::LEDGERS;
use crate::world::{Phase, World};
use crate::{random, records};

/// This exceeds the time for which a restore watches the owner record.
const WATCH_TIME: Duration = Duration::from_secs(70);
/// The last of this many drills must succeed.
const DRILL_ATTEMPTS: u32 = 5;

/// Never returns unless the plan has a disaster strike before the audit.
pub(crate) async fn wait_for_disaster(world: &World) {
    let Some(Restore::AfterDisaster(delay)) = world.plan.restore() else { return pending().await };
    sleep(delay).await;
    while !checks::has_full_backup(world) {
        sleep(random::millis(1..1000)).await;
    }
}

/// Destroys the cluster, and returns the world of the cluster that has taken its bucket over, with its faults.
pub(crate) async fn destroy_and_restore(lost: &Rc<World>) -> RandomFaults {
    destroy(lost);
    if random::percent(30) {
        lost.transactional_thread.end();
        lost.history.borrow_mut().transactional_producers = 0;
    }
    let mut origin = None;
    let mut world = start_restore(lost);
    if random::percent(15) {
        // The next restore finds the same backup, or the first that this cluster has made of it.
        timeout(WATCH_TIME, wait_until_bootstrapped(&world)).await;
        sleep(random::millis(0..3000)).await;
        origin = Origin::of(&world.main);
        destroy(&world);
        world = start_restore(&world);
    }
    let destroyed_at = now();
    let faults = RandomFaults::new(world);
    restore(lost, &faults, origin, destroyed_at).await;
    faults
}

fn destroy(world: &World) {
    tracing::info!("a disaster destroys every process, every volume and the store");
    world.thread.end();
    world.phase.set(Phase::Destroyed);
    world.bucket.end_failures();
    socket::unblock_all();
    socket::destroy_all_machines();
}

fn start_restore(lost: &World) -> Rc<World> {
    let world = World::start(lost.plan.restored(RestoreMode::TakeOver), lost.bucket.clone());
    world.thread.spawn(Operator::new(&world, &world.main).keep_watching_bucket());
    world
}

/// Returns as soon as the coordinator has stored anything, which is just before or after its takeover.
async fn wait_until_bootstrapped(world: &World) {
    while world.main.state().id().is_none() {
        sleep(random::millis(1..200)).await;
    }
}

async fn restore(
    lost: &Rc<World>,
    faults: &RandomFaults,
    origin: Option<Origin>,
    destroyed_at: Moment,
) -> Option<()> {
    let world = &faults.world;
    let inject = async {
        if random::percent(40) {
            timeout(random::pick(&[Duration::ZERO, WATCH_TIME]), wait_until_bootstrapped(world))
                .await;
            faults.inject_into_restore().await;
        }
    };
    let compare = async {
        let own_origin = wait_for_origin(world, &world.main).await?;
        let have_survivors_finished = || match lost.history.borrow().transactional_producers {
            0 => Ok(()),
            _ => Err("a transactional producer of the lost cluster gets no response".into()),
        };
        expect(world, Check::NotRestored, RECOVERY_TIME, have_survivors_finished).await?;
        let origin = origin.unwrap_or(own_origin);
        Some(checks::check_restored(lost, &world.main, &origin, Some(destroyed_at)).await)
    };
    let ((), history) = join(inject, compare).await;
    let meanwhile = world.history.replace(history?);
    world.history.borrow_mut().violations.extend(meanwhile.violations);
    // No backup of the store is older than the restore.
    checks::wait_until_in_sync(world).await?;
    world.main.store.restore(world.main.state());
    Some(())
}

async fn wait_for_origin(world: &World, cluster: &Cluster) -> Option<Origin> {
    let has_origin = || Origin::of(cluster).map(drop).ok_or("the restore does not begin".into());
    expect(world, Check::NotRestored, RECOVERY_TIME, has_origin).await?;
    Origin::of(cluster)
}

/// Runs the drill or the rival of the plan, if it has one.
pub(crate) async fn restore_beside(world: &Rc<World>) -> Option<()> {
    let (mode, delay) = match world.plan.restore()? {
        Restore::Drill(delay) => (RestoreMode::ReadOnly, delay),
        Restore::Rival(delay) => (RestoreMode::TakeOver, delay),
        Restore::AfterDisaster(_) | Restore::AfterAudit => return None,
    };
    sleep(delay).await;
    let has_backup =
        || checks::has_full_backup(world).then_some(()).ok_or("there is no backup".into());
    expect(world, Check::BackupsDoNotResume, RECOVERY_TIME, has_backup).await?;
    for attempt in 1..=DRILL_ATTEMPTS {
        tracing::info!(?mode, "a second cluster restores from the bucket");
        let plan = world.plan.restored(mode).main;
        let (cluster, _) = Cluster::new(Role::Drill, plan, world.bucket.clone(), world.thread);
        cluster.start();
        let mut is_overtaken = false;
        match mode {
            RestoreMode::ReadOnly => tokio::select! {
                biased;
                _ = check_drill(world, &cluster) => {}
                () = wait_for_problem(world, &cluster, says_overtaken), if attempt < DRILL_ATTEMPTS => {
                    is_overtaken = true;
                }
            },
            _ => check_rival(world, &cluster).await,
        }
        cluster.thread.end();
        if !is_overtaken {
            break;
        }
    }
    Some(())
}

/// Whether a drill asks to be started again, because the owner's compaction has passed its backup.
fn says_overtaken(problem: &ObjectStorageProblem) -> bool {
    problem.reason() == ProblemReason::RestoreDamaged && problem.message.contains("start it again")
}

async fn wait_for_problem(
    world: &Rc<World>,
    cluster: &Rc<Cluster>,
    is_awaited: impl Fn(&ObjectStorageProblem) -> bool,
) {
    let operator = Operator::new(world, cluster);
    loop {
        sleep(Duration::from_secs(1)).await;
        let status = operator.describe().await.and_then(|described| described.object_storage);
        if status.unwrap_or_default().problems.iter().any(&is_awaited) {
            return;
        }
    }
}

async fn check_drill(world: &Rc<World>, drill: &Cluster) -> Option<()> {
    let origin = wait_for_origin(world, drill).await?;
    let compared = checks::check_restored(world, drill, &origin, None).await;
    world.history.borrow_mut().violations.extend(compared.violations);
    let mut batch = BatchBuilder::new();
    records::add(&mut batch, 0, None);
    let client = Client::of(world, drill, 0);
    let produced = timeout(RECOVERY_TIME, client.produce(LEDGERS[0], &batch)).await;
    if !matches!(produced, Some(Err(_))) {
        let detail = format!("a drill's producer got {produced:?}");
        world.history.borrow_mut().report(Check::ForeignWrite, Place::Cluster, detail);
    }
    Some(())
}

/// A takeover must stall once it has seen the owner alive, even after its coordinators have restarted.
async fn check_rival(world: &Rc<World>, rival: &Rc<Cluster>) {
    let stall =
        wait_for_problem(world, rival, |problem| problem.reason() == ProblemReason::OwnerAlive);
    let has_stalled = timeout(WATCH_TIME, stall).await.is_some();
    rival.coordinators.iter().for_each(|host| host.kill());
    sleep(if random::percent(10) { WATCH_TIME } else { Duration::from_secs(2) }).await;
    if !has_stalled || Origin::of(rival).is_some() {
        let detail = "a takeover does not stall although the bucket's owner is alive";
        world.history.borrow_mut().report(Check::ForeignWrite, Place::Cluster, detail);
    }
}
