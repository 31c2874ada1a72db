//! Faults that do not end by themselves. The cluster must accept writes again in spite of them.

use std::time::Duration;

use futures::FutureExt;
use futures::future::join_all;
use millrace_disk::InjectedFault;

use crate::checks::expect_writes;
use crate::cluster::BrokerHost;
use crate::environment::executor::{now, sleep};
use crate::environment::network::{partition, routes_between};
use crate::environment::socket;
use crate::random;
use crate::world::World;

const FOR_EVER: Duration = Duration::from_secs(86_400);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Outage {
    Down,
    Isolated,
    FullDisk,
    CrawlingDisk,
    HungDisk,
    ReadOnlyDisk,
}

/// Fails as many brokers as every partition can spare, until the clients have written without them.
pub(crate) async fn fail_spare_brokers(world: &World) {
    let brokers = &world.main.brokers;
    let failed = random::distinct(world.plan.tolerated_outages(), brokers.len());
    let kinds = [
        Outage::Down,
        Outage::Isolated,
        Outage::FullDisk,
        Outage::CrawlingDisk,
        Outage::HungDisk,
        Outage::ReadOnlyDisk,
    ];
    let outages = Vec::from_iter(failed.iter().map(|&index| (index, random::pick(&kinds))));
    let cause = format!("the outages {outages:?}");
    tracing::info!("{cause} begin");
    let expected = async {
        // Writes that are already on their way prove nothing.
        sleep(Duration::from_secs(2)).await;
        expect_writes(world, &cause).await;
    };
    let expected = expected.shared();
    let faults = outages
        .iter()
        .map(|&(index, outage)| fail(world, &brokers[index], outage, expected.clone()));
    join_all(faults).await;
    tracing::info!("{cause} have ended");
}

async fn fail(world: &World, broker: &BrokerHost, outage: Outage, until: impl Future<Output = ()>) {
    let device = broker.device();
    match outage {
        Outage::Down => {
            broker.host.kill();
            broker.host.hold_during(until).await;
        }
        Outage::Isolated => {
            let routes = routes_between(&[broker.host.machine], &world.machines());
            tokio::select! {
                biased;
                () = partition(&routes, FOR_EVER) => {}
                () = until => socket::unblock_all(),
            }
        }
        Outage::FullDisk => {
            device.fill_up_to(random::pick(&[0, 1 << 20]));
            until.await;
            device.files.set_foreign_bytes(0);
        }
        Outage::CrawlingDisk => {
            device.behaviour.lock().crawl = random::millis(500..5000);
            until.await;
            device.behaviour.lock().crawl = Duration::ZERO;
        }
        Outage::HungDisk => {
            // A simulated job cannot be interrupted, so each write hangs for a while instead of for ever.
            let hang = async {
                loop {
                    device.behaviour.lock().hung_until = Some(now() + Duration::from_secs(8));
                    sleep(Duration::from_secs(1)).await;
                }
            };
            tokio::select! {
                biased;
                () = until => {}
                () = hang => {}
            }
        }
        Outage::ReadOnlyDisk => {
            device.files.inject(InjectedFault::ReadOnly, 0);
            until.await;
            device.files.clear_fault();
        }
    }
}
