//! One run, from its seed to its verdict.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Duration;

use millrace_metadata::FormatLevel;
use millrace_metadata::proto::mirror::Phase as MirrorPhase;

use crate::checks::{self, Verdict};
use crate::clients::{self, Operator};
use crate::cluster::{Cluster, Role};
use crate::environment::executor::{self, Thread, now, sleep, sleep_until, timeout};
use crate::environment::network;
use crate::faults::{self, Fault};
use crate::plan::Plan;
use crate::random;
use crate::world::{Phase, World};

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
    pub(crate) seconds: u64,
    /// The next random number, which any difference between two runs would change.
    pub(crate) fingerprint: u64,
}

pub(crate) fn run(seed: u64) -> Outcome {
    let outcome = executor::run(seed, simulate());
    network::reset();
    outcome
}

async fn simulate() -> Outcome {
    let plan = Plan::draw();
    tracing::info!("{plan:?}");
    let world = start_clusters(plan);
    timeout(START_TIME, set_up(&world)).await.expect("the clusters start");
    clients::start(&world);
    let faults = faults::inject_random_faults(&world).await;
    world.phase.set(Phase::Recovery);
    recover(&world).await;

    let history = world.history.borrow();
    Outcome {
        verdict: checks::judge(&world.plan, &history, faults.contains(&Fault::StoreRolledBack)),
        faults,
        records: history.partitions.values().map(|partition| partition.entries.len()).sum(),
        transactions: history.commits.values().filter(|commit| commit.is_acknowledged).count(),
        seconds: now().0.as_secs(),
        fingerprint: random::any(),
    }
}

fn start_clusters(plan: Plan) -> Rc<World> {
    let (main, main_writes) = Cluster::new(Role::Main, plan.main.clone());
    let (mirror, mirror_writes) =
        plan.mirror.clone().map(|mirror| Cluster::new(Role::Mirror, mirror)).unzip();
    let (history, phase) = (RefCell::default(), Cell::new(Phase::RandomFaults));
    let world = Rc::new(World { plan, main, mirror, history, phase });
    for (cluster, writes) in world.clusters().zip([main_writes].into_iter().chain(mirror_writes)) {
        Thread::ROOT.spawn(checks::check_store_writes(world.clone(), cluster.clone(), writes));
        cluster.start();
    }
    world
}

async fn set_up(world: &Rc<World>) {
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
    world.clusters().for_each(|cluster| finish_upgrade(cluster));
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
