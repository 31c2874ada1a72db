//! One run, from its seed to its verdict.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures::future::join;
use millrace_metadata::FormatLevel;
use millrace_metadata::proto::mirror::Phase as MirrorPhase;

use crate::checks::{self, Verdict};
use crate::clients::{self, Operator};
use crate::cluster::Cluster;
use crate::environment::bucket::Operation;
use crate::environment::executor::{self, now, sleep, sleep_until, timeout};
use crate::environment::network;
use crate::faults::{self, Fault, RandomFaults};
use crate::plan::{Plan, Restore};
use crate::world::{Phase, World};
use crate::{random, restores};

const START_TIME: Duration = Duration::from_secs(60);
/// For this long after a fault has ended, delayed packets, slow disk jobs and reports of an unhealthy
/// disk can still remove a replica from its ISR.
const AFTERMATH: Duration = Duration::from_secs(4);

#[derive(Debug)]
pub(crate) struct Outcome {
    pub(crate) verdict: Verdict,
    pub(crate) faults: Vec<Fault>,
    pub(crate) records: usize,
    pub(crate) transactions: usize,
    /// How often the cluster was destroyed and restored.
    pub(crate) restores: usize,
    pub(crate) bucket_requests: BTreeMap<Operation, u64>,
    pub(crate) seconds: u64,
    /// The next random number, which any difference between two runs would change.
    pub(crate) fingerprint: u64,
}

pub(crate) fn run(seed: u64, has_bucket: bool) -> Outcome {
    let outcome = executor::run(seed, simulate(has_bucket));
    network::reset();
    outcome
}

async fn simulate(has_bucket: bool) -> Outcome {
    let plan = Plan::draw(has_bucket);
    tracing::info!("{plan:?}");
    let mut random_faults = RandomFaults::new(World::start(plan, Arc::default()));
    timeout(START_TIME, set_up(&random_faults.world)).await.expect("the clusters start");
    let (mut faults, mut restores) = (Vec::new(), 0);
    let world = loop {
        let world = random_faults.world.clone();
        if world.history.borrow().violations.is_empty() {
            tokio::select! {
                biased;
                () = work_under_faults(&random_faults) => {}
                () = restores::wait_for_disaster(&world) => {}
            }
        }
        checks::check_writers(&world);
        faults.extend(world.faults.borrow().iter());
        let is_destroyed =
            matches!(world.plan.restore(), Some(Restore::AfterDisaster(_) | Restore::AfterAudit));
        if !is_destroyed || !world.history.borrow().violations.is_empty() {
            break world;
        }
        random_faults = restores::destroy_and_restore(&world).await;
        restores += 1;
    };

    let history = world.history.borrow();
    let commits = history.commits.values();
    Outcome {
        verdict: checks::judge(&world.plan, &history, faults.contains(&Fault::StoreRolledBack)),
        faults,
        records: history.partitions.values().map(|partition| partition.entries.len()).sum(),
        transactions: commits.filter(|commit| commit.acknowledged_at.is_some()).count(),
        restores,
        bucket_requests: world.bucket.requests.lock().clone(),
        seconds: now().0.as_secs(),
        fingerprint: random::any(),
    }
}

async fn work_under_faults(random_faults: &RandomFaults) {
    let world = &random_faults.world;
    clients::start(world);
    let faults = async {
        random_faults.inject().await;
        world.phase.set(Phase::Recovery);
        world.clusters().for_each(|cluster| finish_upgrade(cluster));
        if world.plan.bucket.is_some() {
            world.thread.spawn(faults::enable_tiering(world.clone()));
        }
    };
    join(faults, restores::restore_beside(world)).await;
    recover(world).await;
}

async fn set_up(world: &Rc<World>) {
    if world.plan.bucket.is_some() {
        world.thread.spawn(Operator::new(world, &world.main).keep_watching_bucket());
    }
    checks::wait_until_in_sync(world).await;
    clients::create_topics(world).await;
    if let Some(mirror) = &world.mirror {
        Operator::new(world, mirror).apply_mirror(MirrorPhase::Mirroring).await;
    }
    checks::wait_until_in_sync(world).await;
    for cluster in world.clusters() {
        // No backup is older than the topics.
        cluster.store.restore(cluster.state());
    }
}

/// Returns early if the cluster does not recover.
async fn recover(world: &Rc<World>) -> Option<()> {
    let aftermath_ends_at = now() + AFTERMATH;
    sleep(random::millis(0..2000)).await;
    let lasting_fault = if world.plan.is_within_budget() { random::below(100) } else { usize::MAX };
    if lasting_fault < 6 {
        checks::wait_until_repaired(world).await?;
        faults::fill_volumes(world).await;
    } else if lasting_fault < 40 && world.plan.tolerated_outages() > 0 {
        // A broker that is about to leave the ISR cannot take over from another.
        sleep_until(aftermath_ends_at).await;
        checks::wait_until_repaired(world).await?;
        faults::fail_spare_brokers(world).await;
    } else if lasting_fault < 55 && world.plan.bucket.is_some() {
        checks::wait_until_repaired(world).await?;
        faults::fail_bucket(world).await;
    }
    world.phase.set(Phase::WindingDown);
    checks::audit(world).await
}

fn finish_upgrade(cluster: &Cluster) {
    for host in cluster.hosts() {
        if host.max_format_level.replace(FormatLevel::NEWEST) < FormatLevel::NEWEST {
            host.kill();
        }
    }
}
