//! Starts faults at random moments, and lets each last for a random time.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Duration;

use futures::future::join_all;
use millrace_backup::keys::OWNER;
use millrace_disk::{InjectedFault, MemoryDisk};
use millrace_ids::BrokerId;
use millrace_metadata::FormatLevel;
use tokio::sync::mpsc;

use super::bucket;
use super::budget::{Budget, DataLoss};
use super::corruption::{self, CorruptBatches};
use super::kinds::Fault;
use crate::cluster::{BrokerHost, Cluster, ClusterPlan, Host, Role};
use crate::environment::bucket::{BUCKET_MACHINE, BucketFailure};
use crate::environment::disk::Device;
use crate::environment::executor::{now, sleep};
use crate::environment::network::{miss_keepalives, partition, routes_between};
use crate::environment::socket::{self, Machine};
use crate::history::{Check, Place};
use crate::plan::Damage;
use crate::random;
use crate::world::World;

const DAY_MS: i64 = 86_400_000;
/// A controlled shutdown that takes longer is cut short by SIGKILL, as on Kubernetes.
const TERMINATION_GRACE_PERIOD: Duration = Duration::from_secs(30);

/// Injects the faults of one cluster.
struct Injector {
    world: Rc<World>,
    cluster: Rc<Cluster>,
    budget: RefCell<Budget>,
    corrupt_batches: RefCell<CorruptBatches>,
    /// The index of the only host whose clock can be wrong.
    wrong_clock: usize,
    has_cloned: Cell<bool>,
}

/// The random faults of one world, which share its budget.
pub(crate) struct RandomFaults {
    pub(crate) world: Rc<World>,
    injectors: Vec<Rc<Injector>>,
}

impl RandomFaults {
    pub(crate) fn new(world: Rc<World>) -> RandomFaults {
        let injectors = Vec::from_iter(world.clusters().map(|cluster| {
            Rc::new(Injector {
                world: world.clone(),
                cluster: cluster.clone(),
                budget: RefCell::new(Budget::new(&world.plan)),
                corrupt_batches: RefCell::default(),
                wrong_clock: random::below(cluster.hosts().count()),
                has_cloned: Cell::new(false),
            })
        }));
        RandomFaults { world, injectors }
    }

    /// Returns once the last fault has ended.
    pub(crate) async fn inject(&self) {
        self.inject_some(|fault| self.world.plan.bucket.is_some() || !fault.needs_bucket()).await;
    }

    /// The checks of a restore need the store's first state, and the settings that the backup has.
    pub(crate) async fn inject_into_restore(&self) {
        let excluded = [Fault::StoreRolledBack, Fault::CloneCluster, Fault::TieringDisabled];
        self.injectors.iter().for_each(|injector| injector.budget.borrow_mut().is_restoring = true);
        self.inject_some(|fault| !excluded.contains(fault)).await;
    }

    async fn inject_some(&self, is_possible: impl Fn(&Fault) -> bool) {
        let RandomFaults { world, injectors } = self;
        let plan = &world.plan;
        let possible = Vec::from_iter(Fault::ALL.iter().copied().filter(is_possible));
        let mut kinds = vec![random::pick(&possible)];
        kinds.extend(possible.iter().filter(|_| random::percent(plan.fault_kind_share)));
        let weight = kinds.len().div_ceil(2);
        if plan.damage == Damage::ScatteredCorruption {
            kinds.extend([Fault::CorruptBatch].repeat(2 * weight));
        }
        if plan.main.format_level < FormatLevel::NEWEST {
            kinds.extend([Fault::ChangeRelease].repeat(weight));
        }

        let thread = world.thread.named_child("fault");
        let (sender, mut ended) = mpsc::unbounded_channel::<()>();
        let last_start = now() + plan.fault_period;
        while now() < last_start {
            sleep(random::millis(1..plan.max_fault_gap_ms)).await;
            let (injector, fault, sender) =
                (random::pick(injectors), random::pick(&kinds), sender.clone());
            let max_span_ms = random::pick(&[100, 1000, 2000, 4000, 6000, 15_000]);
            let span = random::millis(0..max_span_ms);
            thread.spawn(async move {
                if injector.inject(fault, span).await.is_some() {
                    tracing::info!(?fault, "the fault has ended");
                    injector.world.faults.borrow_mut().push(fault);
                }
                drop(sender);
            });
        }
        drop(sender);
        ended.recv().await;
    }
}

impl Injector {
    /// Returns `None` if the budget or the cluster's state does not allow the fault.
    async fn inject(&self, fault: Fault, span: Duration) -> Option<()> {
        let cluster = &*self.cluster;
        let index = self.choose_broker(fault)?;
        let broker = &cluster.brokers[index];
        let coordinator = &cluster.coordinators[random::below(cluster.coordinators.len())];
        let host = if random::percent(70) { &broker.host } else { coordinator };
        let machines = self.world.machines();
        tracing::info!(?fault, cluster = ?cluster.role, broker = index, machine = host.machine.0, ?span, "a fault begins");
        match fault {
            Fault::Kill | Fault::PowerCut => {
                self.crash(broker, fault == Fault::PowerCut, span).await
            }
            Fault::KillAll | Fault::PowerCutAll => {
                let crashes = cluster.brokers.iter().map(|broker| {
                    let span = span * random::below(100) as u32 / 100;
                    self.crash(broker, fault == Fault::PowerCutAll, span)
                });
                join_all(crashes).await;
            }
            Fault::Stop => stop(broker, span).await,
            Fault::Pause => {
                host.process()?.root.pause_until(now() + span);
                miss_keepalives(&routes_between(&[host.machine], &machines), span).await;
            }
            Fault::KillCoordinator => {
                coordinator.kill();
                coordinator.hold_during(sleep(span)).await;
            }
            Fault::ChangeRelease => self.change_release(host, broker).await?,
            Fault::ClockJump => self.jump_clock(span).await?,
            Fault::Isolate => {
                let others = Vec::from_iter(machines.into_iter().filter(|_| random::percent(75)));
                partition(&routes_between(&[host.machine], &others), span).await;
            }
            Fault::Split => {
                let (left, right): (Vec<_>, Vec<_>) =
                    machines.into_iter().partition(|_| random::percent(50));
                partition(&routes_between(&left, &right), span).await;
            }
            Fault::OneWay => {
                let mut routes = routes_between(&[host.machine], &machines);
                let blocks_inbound = random::percent(50);
                routes.retain(|&(_, to)| {
                    (to == host.machine) == blocks_inbound && random::percent(60)
                });
                partition(&routes, span).await;
            }
            Fault::Congestion => {
                socket::congest_until(now() + span);
                sleep(span).await;
            }
            Fault::ResetConnections => socket::reset_some_connections(),
            Fault::FailedFsync => self.fail_disk(index, InjectedFault::Fsync, span).await?,
            Fault::ReadOnlyDisk => self.fail_disk(index, InjectedFault::ReadOnly, span).await?,
            Fault::FullDisk if random::percent(50) => {
                self.fail_disk(index, InjectedFault::Full, span).await?;
            }
            Fault::FullDisk => {
                let device = broker.device();
                device.fill_up_to(random::pick(&[0, 500, 1 << 20]));
                sleep(span).await;
                device.files.set_foreign_bytes(0);
            }
            Fault::CrawlingDisk => {
                let device = broker.device();
                device.behaviour.lock().crawl = random::millis(100..1500);
                sleep(span).await;
                device.behaviour.lock().crawl = Duration::ZERO;
            }
            Fault::HungDisk if random::percent(50) => {
                broker.host.process()?.stall_on_disk_until(now() + span);
                sleep(span).await;
            }
            Fault::HungDisk => {
                broker.device().behaviour.lock().hung_until = Some(now() + span);
                sleep(span).await;
            }
            Fault::CorruptBatch => self.corrupt_batch(broker)?,
            Fault::CorruptMetadata => corruption::corrupt_metadata(broker)?,
            Fault::NewVolume => {
                broker.replace_device(Device::new(MemoryDisk::new(), cluster.plan.max_fsync_ms));
                broker.host.hold_during(sleep(span)).await;
            }
            Fault::OlderSnapshot => {
                let snapshot = self.snapshot(broker);
                sleep(span).await;
                let victim =
                    self.budget.borrow_mut().choose_victim(cluster, index, DataLoss::Latent);
                victim.filter(|&victim| victim == index)?;
                tracing::info!(broker = index, "the volume is restored from its snapshot");
                broker.replace_device(snapshot);
            }
            Fault::CloneCluster => self.run_clone(span).await?,
            Fault::StoreUnreachable => {
                partition(&routes_between(&[cluster.store.machine], &machines), span).await;
            }
            Fault::StoreLosesResponses => {
                cluster.store.lose_responses_until(now() + span);
                sleep(span).await;
            }
            Fault::StoreRolledBack => cluster.store.roll_back(),
            Fault::BucketUnreachable => {
                let victims = if random::percent(50) { machines } else { vec![host.machine] };
                partition(&routes_between(&[BUCKET_MACHINE], &victims), span).await;
            }
            Fault::BucketOutage => self.fail_bucket(BucketFailure::Outage, host, span).await,
            Fault::BucketDeniesAccess => {
                self.fail_bucket(BucketFailure::AccessDenied, host, span).await
            }
            Fault::BucketThrottles => self.fail_bucket(BucketFailure::Throttling, host, span).await,
            Fault::BucketLosesResponses => {
                self.fail_bucket(BucketFailure::LostResponses, host, span).await
            }
            Fault::BucketWritesLate => {
                self.fail_bucket(BucketFailure::LateWrites, host, span).await
            }
            Fault::DamagedObject => bucket::damage_object(&self.world)?,
            Fault::OlderManifest => bucket::restore_older_manifest(&self.world)?,
            Fault::TieringDisabled => bucket::disable_tiering(&self.world, span).await?,
        }
        Some(())
    }

    /// Fails the requests of all machines, or only those of `host`.
    async fn fail_bucket(&self, failure: BucketFailure, host: &Host, span: Duration) {
        let victim = random::percent(40).then_some(host.machine);
        self.world.bucket.fail_until(failure, victim, now() + span);
        sleep(span).await;
    }

    /// Returns the index of the broker that the fault is to strike, if the budget allows the fault.
    fn choose_broker(&self, fault: Fault) -> Option<usize> {
        let (plan, cluster) = (&self.world.plan, &*self.cluster);
        let mut budget = self.budget.borrow_mut();
        let any = random::below(cluster.brokers.len());
        match fault {
            Fault::PowerCut | Fault::PowerCutAll if plan.flushes => Some(any),
            Fault::PowerCutAll | Fault::DamagedObject | Fault::OlderManifest => {
                (!plan.is_within_budget()).then_some(any)
            }
            Fault::CorruptBatch if plan.damage == Damage::ScatteredCorruption => Some(any),
            Fault::NewVolume | Fault::OlderSnapshot if !budget.allow_other_volume(cluster) => None,
            Fault::PowerCut | Fault::NewVolume => {
                budget.choose_victim(cluster, any, DataLoss::Evident)
            }
            Fault::FailedFsync | Fault::ReadOnlyDisk | Fault::CorruptBatch => {
                budget.choose_victim(cluster, any, DataLoss::Latent)
            }
            Fault::CorruptMetadata => budget.allow_corrupt_metadata(cluster).then_some(any),
            Fault::StoreRolledBack => budget.allow_store_rollback(cluster).then_some(any),
            _ => Some(any),
        }
    }

    /// Half of all crashes happen between two changes to the disk.
    async fn crash(&self, broker: &BrokerHost, cuts_power: bool, span: Duration) {
        let (host, device) = (&broker.host, broker.device());
        host.hold_during(async {
            if random::percent(50) {
                device.behaviour.lock().changes_until_death = Some(random::below(30));
                self.budget.borrow_mut().pending_crashes += 1;
                host.wait_for_exit(now() + Duration::from_millis(500)).await;
                self.budget.borrow_mut().pending_crashes -= 1;
                device.behaviour.lock().changes_until_death = None;
            }
            host.kill();
            if cuts_power {
                device.files.crash(random::any());
                host.clock.borrow_mut().reboot();
                partition(&routes_between(&[host.machine], &self.world.machines()), span).await;
            } else {
                sleep(span).await;
            }
        })
        .await;
    }

    /// Upgrades a process, or now and then rolls it back, as long as the upgrade is not finalized.
    async fn change_release(&self, host: &Host, broker: &BrokerHost) -> Option<()> {
        if self.cluster.finalized_level.get() == FormatLevel::NEWEST {
            return None;
        }
        let level = if random::percent(85) { FormatLevel::NEWEST } else { FormatLevel::V1 };
        host.max_format_level.set(level);
        match host.machine == broker.host.machine {
            true => stop(broker, Duration::ZERO).await,
            false => host.kill(),
        }
        Some(())
    }

    /// Half of the jumps are never corrected, unless no other broker's clock could outvote them.
    async fn jump_clock(&self, span: Duration) -> Option<()> {
        let host = self.cluster.hosts().nth(self.wrong_clock)?;
        let days = random::pick(&[-30, -2, 2, 8, 30, 400]);
        tracing::info!(machine = host.machine.0, days, "a clock jumps");
        host.clock.borrow().set_jump(days * DAY_MS);
        if self.cluster.brokers.len() == 1 || random::percent(50) {
            sleep(span).await;
            host.clock.borrow().set_jump(0);
        }
        Some(())
    }

    async fn fail_disk(&self, index: usize, fault: InjectedFault, span: Duration) -> Option<()> {
        if !self.budget.borrow_mut().failing_disks.insert(index) {
            return None;
        }
        let device = self.cluster.brokers[index].device();
        device.behaviour.lock().failing_until = Some(now() + span);
        device.files.inject(fault, random::below(30) as u64);
        sleep(span).await;
        device.files.clear_fault();
        self.budget.borrow_mut().failing_disks.remove(&index);
        if self.budget.borrow().is_restoring {
            self.world.thread.spawn(restart_if_last_copy_has_failed(self.cluster.clone(), index));
        }
        Some(())
    }

    fn corrupt_batch(&self, broker: &BrokerHost) -> Option<()> {
        let plan = &self.world.plan;
        let spare_copies = match plan.damage {
            Damage::ScatteredCorruption => 1,
            // Other brokers may lose their copies too.
            Damage::OnFewBrokers => plan.tolerated_data_losses(),
            Damage::BeyondBudget if random::percent(50) => {
                return corruption::corrupt_batch_on_every_replica(&self.cluster, broker);
            }
            Damage::BeyondBudget => return corruption::corrupt_any_batch(&self.cluster, broker),
        };
        self.corrupt_batches.borrow_mut().corrupt_redundant_batch(
            &self.cluster,
            broker,
            spare_copies,
            plan.flushes,
        )
    }

    /// A snapshot holds what a power cut would leave.
    fn snapshot(&self, broker: &BrokerHost) -> std::sync::Arc<Device> {
        let files = broker.device().files.duplicate();
        files.set_foreign_bytes(0);
        files.crash(random::any());
        Device::new(files, self.cluster.plan.max_fsync_ms)
    }

    /// Runs a second cluster from snapshots of all volumes, on the same network.
    async fn run_clone(&self, span: Duration) -> Option<()> {
        let original = &self.cluster;
        let (spec, bucket) = (original.spec.borrow().clone(), self.world.bucket.clone());
        // A bucket without an owner rightly goes to whichever cluster claims it first.
        let is_unclaimed = spec.object_storage.is_some() && bucket.read(OWNER).is_none();
        if original.role != Role::Main || is_unclaimed || self.has_cloned.replace(true) {
            return None;
        }
        let plan = ClusterPlan { spec, format_level: FormatLevel::NEWEST, ..original.plan.clone() };
        let (clone, _) = Cluster::new(Role::Clone, plan, bucket, self.world.thread);
        for (copy, broker) in clone.brokers.iter().zip(&original.brokers) {
            copy.replace_device(self.snapshot(broker));
        }
        if random::percent(50) {
            clone.store.restore(original.state());
        }
        clone.start();
        sleep(span).await;
        clone.thread.end();
        for broker in &original.brokers {
            let coordinator =
                broker.metadata().and_then(|metadata| metadata.image().coordinator_address());
            if coordinator.is_some_and(|address| Role::Clone.owns(Machine::at(address))) {
                let detail = format!("broker {} follows the clone's coordinator", broker.id);
                self.world.history.borrow_mut().report(
                    Check::TakenOverByClone,
                    Place::Cluster,
                    detail,
                );
            }
        }
        Some(())
    }
}

/// Shuts a broker down, and keeps it down for `span`.
pub(super) async fn stop(broker: &BrokerHost, span: Duration) {
    let host = &broker.host;
    host.hold_during(async {
        broker.stop();
        host.wait_for_exit(now() + TERMINATION_GRACE_PERIOD).await;
        host.kill();
        sleep(span).await;
    })
    .await;
}

/// A restored partition starts with its leader as its only in-sync replica. If that log fails, the
/// administrator restarts its broker, as the runbook says.
async fn restart_if_last_copy_has_failed(cluster: Rc<Cluster>, index: usize) {
    sleep(Duration::from_secs(30)).await;
    let state = cluster.state();
    let mut partitions = state.topics().flat_map(|topic| topic.partitions_by_id());
    let only_this_broker = [BrokerId(index as i32)];
    if partitions.any(|(_, partition)| {
        partition.leader.is_none() && partition.last_known_elr == only_this_broker
    }) {
        tracing::info!(broker = index, "the administrator restarts a broker with a failed log");
        cluster.brokers[index].host.kill();
    }
}
