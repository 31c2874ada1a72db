//! Checks that the cluster recovers by itself, and that its clients make progress.

use std::collections::BTreeSet;
use std::path::Path;
use std::time::Duration;

use millrace_disk::Disk;
use millrace_ids::BrokerId;
use millrace_log::Log;
use millrace_metadata::FormatLevel;

use crate::cluster::Cluster;
use crate::environment::disk::DATA_DIRECTORY;
use crate::environment::executor::{now, sleep};
use crate::history::{Check, Place};
use crate::records::is_readable;
use crate::topics::{LEDGERS, PERMANENT, Partition, WRITTEN};
use crate::world::World;

/// This exceeds the coordinator's longest backoff, which is five minutes.
pub(crate) const RECOVERY_TIME: Duration = Duration::from_secs(400);
/// This exceeds the time in which a disk that makes no progress fails its health checks.
const FAILOVER_TIME: Duration = Duration::from_secs(90);
const POLL_INTERVAL: Duration = Duration::from_millis(250);

/// Waits until `condition` holds. After `limit`, reports what was still in the way, and returns `None`.
pub(crate) async fn expect(
    world: &World,
    check: Check,
    limit: Duration,
    condition: impl Fn() -> Result<(), String>,
) -> Option<()> {
    let deadline = now() + limit;
    while let Err(obstacle) = condition() {
        if world.history.borrow().is_erased {
            return None;
        }
        if now() > deadline {
            world.history.borrow_mut().report(check, Place::Cluster, obstacle);
            return None;
        }
        sleep(POLL_INTERVAL).await;
    }
    Some(())
}

pub(crate) async fn wait_until_in_sync(world: &World) -> Option<()> {
    expect(world, Check::NotRecovered, RECOVERY_TIME, || check_in_sync(world)).await
}

/// Waits until all replicas are in sync and intact, and any upgrade is finalized.
pub(crate) async fn wait_until_repaired(world: &World) -> Option<()> {
    expect(world, Check::NotRecovered, RECOVERY_TIME, || check_repaired(world)).await
}

/// Expects two more successes of every producer and every member of the group.
pub(crate) async fn expect_writes(world: &World, cause: &str) {
    let before = world.history.borrow().successes.clone();
    let condition = || {
        let history = world.history.borrow();
        match before.iter().find(|&(client, count)| history.successes[client] < count + 2) {
            Some((client, _)) => Err(format!("client {client} makes no progress after {cause}")),
            None => Ok(()),
        }
    };
    expect(world, Check::WritesDoNotResume, FAILOVER_TIME, condition).await;
}

/// Expects a broker to free space on its full volume.
pub(crate) async fn expect_freed(
    world: &World,
    broker: BrokerId,
    has_space: impl Fn() -> bool,
) -> Option<()> {
    let obstacle = || format!("broker {broker} frees no space");
    let condition = || has_space().then_some(()).ok_or_else(obstacle);
    expect(world, Check::VolumeStaysFull, FAILOVER_TIME, condition).await
}

/// Waits until the clusters have recovered from every fault, and the clients have nothing left to do.
pub(super) async fn wait_until_idle(world: &World) -> Option<()> {
    wait_until_repaired(world).await?;
    let is_idle = || {
        check_in_sync(world)?;
        check_clients_done(world)?;
        check_topics_removed(world)?;
        check_repaired(world)
    };
    // After a loss, a client may wait for something that will never happen.
    let has_lost = !world.history.borrow().violations.is_empty();
    expect(world, Check::Stuck, if has_lost { FAILOVER_TIME } else { RECOVERY_TIME }, is_idle).await
}

fn check_in_sync(world: &World) -> Result<(), String> {
    for cluster in world.clusters() {
        cluster.check_in_sync().map_err(|cause| format!("in {:?}, {cause}", cluster.role))?;
    }
    Ok(())
}

fn check_repaired(world: &World) -> Result<(), String> {
    check_in_sync(world)?;
    world.clusters().try_for_each(|cluster| check_finalized_and_repaired(cluster))
}

/// Reads one value from the log of each replica of a partition.
pub(super) fn on_each_replica<T>(
    cluster: &Cluster,
    partition: Partition,
    read: impl Fn(&Log) -> T,
) -> Result<Vec<T>, String> {
    let state = cluster.state();
    let missing = || format!("in {:?}, a replica of {partition} has no log", cluster.role);
    let id = partition.id(&state).ok_or_else(missing)?;
    let brokers = state.partition(id).ok_or_else(missing)?.brokers();
    brokers.map(|broker| cluster.broker(broker).with_log(id, &read).ok_or_else(missing)).collect()
}

fn check_finalized_and_repaired(cluster: &Cluster) -> Result<(), String> {
    let state = cluster.state();
    if state.format_level() != FormatLevel::NEWEST {
        return Err(format!("the upgrade of {:?} is not finalized", cluster.role));
    }
    for broker in &cluster.brokers {
        if let Some(path) = broker.find_unrepaired_file() {
            return Err(format!(
                "in {:?}, {path:?} of broker {} is corrupt",
                cluster.role, broker.id
            ));
        }
    }
    for partition in PERMANENT.into_iter().filter(|partition| partition.id(&state).is_some()) {
        if on_each_replica(cluster, partition, is_readable)?.contains(&false) {
            return Err(format!("in {:?}, a replica of {partition} is corrupt", cluster.role));
        }
    }
    Ok(())
}

fn check_clients_done(world: &World) -> Result<(), String> {
    let mut history = world.history.borrow_mut();
    if history.busy_clients > 0 {
        return Err(format!("{} clients get no response", history.busy_clients));
    }
    for partition in WRITTEN {
        let end_offsets = on_each_replica(&world.main, partition, Log::end_offset)?;
        let known = history.of(partition);
        let positions = if known.has_consumer_failed { &[][..] } else { &known.positions };
        if end_offsets.iter().chain(positions).any(|offset| *offset != end_offsets[0]) {
            return Err(format!(
                "{partition} ends at {end_offsets:?}, and is read to {positions:?}"
            ));
        }
    }
    let assignments = Vec::from_iter(history.assignments.values());
    let is_balanced = assignments.iter().all(|owned| owned.len() == 1)
        && BTreeSet::from_iter(&assignments).len() == LEDGERS.len();
    if !is_balanced {
        return Err(format!("the group's members own {assignments:?}"));
    }
    Ok(())
}

fn check_topics_removed(world: &World) -> Result<(), String> {
    for topic in &world.history.borrow().deleted_topics {
        let directory = format!("{DATA_DIRECTORY}/logs/{topic}");
        for broker in &world.main.brokers {
            if broker.device().files.list(Path::new(&directory)).is_ok_and(|logs| !logs.is_empty())
            {
                return Err(format!("broker {} keeps the deleted topic {topic}", broker.id));
            }
        }
        if world.main.state().topic(*topic).is_some() {
            return Err(format!("the deleted topic {topic} exists"));
        }
    }
    Ok(())
}
