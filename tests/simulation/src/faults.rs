//! What goes wrong, and the budget within which nothing may be lost.
//!
//! Any number of faults may happen at once, except those that lose data: they go to one broker, the
//! victim, until the cluster is whole again. `docs/concepts/durability.md` says the same to users.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use millrace_disk::Disk;
use millrace_ids::BrokerId;

use crate::broker::Volume;
use crate::healing::is_whole;
use crate::network::Machine;
use crate::plan::PARTITIONS;
use crate::runtime::{Process, Signal, dice, now, sleep, timeout};
use crate::world::World;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Fault {
    Kill,
    KillAll,
    Stop,
    PowerCut,
    PowerCutAll,
    Pause,
    KillCoordinator,
    Isolate,
    Split,
    OneWay,
    Turbulence,
    BrokenStreams,
    FailedSync,
    FlippedBit,
    FullDisk,
    NewVolume,
    StoreAway,
    StoreMute,
    StoreRolledBack,
}

impl Fault {
    #[rustfmt::skip]
    pub(crate) const ALL: [Fault; 19] = {
        use Fault::*;
        [
            Kill, KillAll, Stop, PowerCut, PowerCutAll, Pause, KillCoordinator, Isolate, Split, OneWay,
            Turbulence, BrokenStreams, FailedSync, FlippedBit, FullDisk, NewVolume, StoreAway, StoreMute,
            StoreRolledBack,
        ]
    };
}

struct Nemesis {
    world: Rc<World>,
    victim: Cell<Victim>,
    /// A disk has one fault at a time.
    faulty_disks: Vec<Cell<bool>>,
    under_way: Cell<usize>,
    ended: Signal,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Victim {
    Nobody,
    Broker(usize),
    /// Its damage may lie unseen for ever.
    Rotten(usize),
    Store,
}

/// Returns the faults that struck, once the last has ended.
pub(crate) async fn inflict(world: &Rc<World>) -> Vec<Fault> {
    let (under_way, ended) = Default::default();
    let faulty_disks = vec![Cell::new(false); world.plan.brokers];
    let victim = Cell::new(Victim::Nobody);
    let nemesis = Rc::new(Nemesis { world: world.clone(), victim, faulty_disks, under_way, ended });
    let (process, end, mut struck) =
        (Process::new("fault".into()), now() + world.plan.duration, Vec::new());
    while now() < end {
        sleep(dice::millis(1..world.plan.fault_gap_ms)).await;
        let fault = dice::pick(&world.plan.faults);
        let Some(broker) = nemesis.aim(fault) else { continue };
        let (it, span) = (nemesis.clone(), dice::millis(0..dice::pick(&[100, 2000, 6000, 15_000])));
        struck.push(fault);
        nemesis.under_way.set(nemesis.under_way.get() + 1);
        process.spawn(async move {
            tracing::info!(?fault, broker, ?span, "begins");
            it.strike(fault, broker, span).await;
            tracing::info!(?fault, broker, "ends");
            it.under_way.set(it.under_way.get() - 1);
            it.ended.notify();
        });
    }
    nemesis.ended.until(|| nemesis.under_way.get() == 0).await;
    struck
}

impl Nemesis {
    /// The broker to strike, if the budget allows the fault.
    fn aim(&self, fault: Fault) -> Option<usize> {
        let (plan, anyone) = (&self.world.plan, dice::below(self.world.plan.brokers));
        if !plan.keeps_to_budget {
            return Some(anyone);
        }
        let is_free = || !self.faulty_disks.iter().any(Cell::get) && is_whole(&self.world);
        if !matches!(self.victim.get(), Victim::Rotten(_)) && is_free() {
            self.victim.set(Victim::Nobody);
        }
        let broker = match (fault, self.victim.get()) {
            (Fault::PowerCut | Fault::PowerCutAll, _) if plan.flushes => return Some(anyone),
            (Fault::PowerCutAll, _) => return None,
            (Fault::StoreRolledBack, Victim::Nobody) if is_free() => {
                self.victim.set(Victim::Store);
                return Some(anyone);
            }
            (Fault::StoreRolledBack, _) => return None,
            (
                Fault::PowerCut | Fault::NewVolume | Fault::FailedSync | Fault::FlippedBit,
                victim,
            ) => match victim {
                Victim::Nobody => anyone,
                Victim::Broker(broker) => broker,
                Victim::Rotten(broker) => return Some(broker),
                Victim::Store => return None,
            },
            _ => return Some(anyone),
        };
        let rots = matches!(fault, Fault::FailedSync | Fault::FlippedBit);
        self.victim.set(if rots { Victim::Rotten(broker) } else { Victim::Broker(broker) });
        Some(broker)
    }

    async fn strike(self: &Rc<Self>, fault: Fault, broker: usize, span: Duration) {
        let (world, network) = (&self.world, &self.world.network);
        let (host, machines) = (&world.brokers[broker], world.machines());
        let coordinator = &world.coordinators[dice::below(world.coordinators.len())];
        let some_machine =
            if dice::percent(70) { host.port.machine } else { coordinator.port.machine };
        match fault {
            Fault::Kill | Fault::PowerCut => {
                self.crash(broker, fault == Fault::PowerCut, span).await
            }
            Fault::KillAll | Fault::PowerCutAll => {
                let scope = Process::new("fault".into());
                for broker in 0..world.plan.brokers {
                    let (it, span) = (self.clone(), span.mul_f64(dice::below(100) as f64 / 100.0));
                    scope.spawn(async move {
                        it.crash(broker, fault == Fault::PowerCutAll, span).await
                    });
                }
                sleep(span + Duration::from_secs(1)).await;
            }
            Fault::Stop => {
                let Some((process, node)) = host.port.server() else { return };
                process.spawn(node.shut_down());
                host.held(async { (process.ended().await, sleep(span).await).1 }).await;
            }
            Fault::Pause => {
                let process = match dice::percent(70) {
                    true => host.port.server().map(|(process, _)| process),
                    false => coordinator.port.server().map(|(process, _)| process),
                };
                process.inspect(|it| it.pause_until(now() + span));
                sleep(span).await;
            }
            Fault::KillCoordinator => {
                coordinator.kill();
                coordinator.held(sleep(span)).await;
            }
            Fault::Isolate => {
                let others = Vec::from_iter(machines.into_iter().filter(|_| dice::percent(75)));
                network.block(&both_ways(&[some_machine], &others), span).await;
            }
            Fault::Split => {
                let (left, right): (Vec<_>, Vec<_>) =
                    machines.into_iter().partition(|_| dice::percent(50));
                network.block(&both_ways(&left, &right), span).await;
            }
            Fault::OneWay => {
                let mut ways = both_ways(&[some_machine], &machines);
                let is_deaf = dice::percent(50);
                ways.retain(|(_, to)| (*to == some_machine) == is_deaf && dice::percent(60));
                network.block(&ways, span).await;
            }
            Fault::Turbulence => raise(&network.turbulence, span).await,
            Fault::BrokenStreams => network.reset_streams(),
            Fault::FailedSync => {
                self.afflict(broker, millrace_disk::InjectedFault::Fsync, sleep(span)).await
            }
            Fault::FullDisk => {
                self.afflict(broker, millrace_disk::InjectedFault::Full, sleep(span)).await
            }
            Fault::FlippedBit => _ = flip_bit(world, broker),
            Fault::NewVolume => {
                host.kill();
                world.volumes[broker].replace(Volume::empty());
                host.held(sleep(span)).await;
            }
            Fault::StoreAway => {
                network.block(&both_ways(&[world.store_port.machine], &machines), span).await
            }
            Fault::StoreMute => raise(&world.store.muteness, span).await,
            Fault::StoreRolledBack => world.store.roll_back(),
        }
    }

    /// Half of them come in the middle of some work on the disk.
    async fn crash(&self, broker: usize, cuts_power: bool, span: Duration) {
        let (world, host) = (&self.world, &self.world.brokers[broker]);
        host.held(async {
            if let Some((process, _)) = host.port.server().filter(|_| dice::percent(50)) {
                let dying =
                    async { _ = timeout(Duration::from_millis(500), process.ended()).await };
                self.afflict(broker, millrace_disk::InjectedFault::Halt, async {
                    (dying.await, host.kill()).1
                })
                .await;
            }
            host.kill();
            if cuts_power {
                world.volumes[broker].borrow().disk.crash(dice::any());
                world
                    .network
                    .block(&both_ways(&[host.port.machine], &world.machines()), span)
                    .await;
            } else {
                sleep(span).await;
            }
        })
        .await;
    }

    async fn afflict(
        &self,
        broker: usize,
        fault: millrace_disk::InjectedFault,
        lasting: impl Future<Output = ()>,
    ) {
        let disk = self.world.volumes[broker].borrow().disk.clone();
        if !self.faulty_disks[broker].replace(true) {
            disk.inject(fault, dice::below(30) as u64);
            lasting.await;
            disk.clear_fault();
            self.faulty_disks[broker].set(false);
        }
    }
}

async fn raise(count: &Cell<u32>, span: Duration) {
    count.set(count.get() + 1);
    sleep(span).await;
    count.set(count.get() - 1);
}

fn both_ways(left: &[Machine], right: &[Machine]) -> Vec<(Machine, Machine)> {
    let pairs = left.iter().flat_map(|&a| right.iter().map(move |&b| (a, b)));
    pairs.filter(|(a, b)| a != b).flat_map(|(a, b)| [(a, b), (b, a)]).collect()
}

fn flip_bit(world: &World, broker: usize) -> Option<()> {
    let (volume, id) = (world.volumes[broker].borrow(), dice::pick(&PARTITIONS));
    let assignment = volume.copy.borrow().partition(id)?.assignment(BrokerId(broker as i32))?;
    let (disk, folder) = (&volume.disk, Volume::path_of(id, assignment));
    let path = folder.join(dice::pick(&disk.list(&folder).ok().filter(|it| !it.is_empty())?));
    let bit = dice::any().checked_rem(disk.size_bytes(&path).ok()? * 8)?;
    tracing::info!(?path, byte = bit / 8, "flips");
    disk.flip_bit(&path, bit).ok()
}
