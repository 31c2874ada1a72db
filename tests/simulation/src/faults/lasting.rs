//! Faults that do not end by themselves. The cluster must accept writes again in spite of them.

use std::rc::Rc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::join_all;
use millrace_disk::InjectedFault;
use millrace_ids::Offset;
use millrace_kafka_wire::batch::BatchBuilder;

use crate::checks::expect_writes;
use crate::clients::Client;
use crate::cluster::BrokerHost;
use crate::environment::executor::{now, sleep, timeout};
use crate::environment::network::{partition, routes_between};
use crate::environment::process::time_of_day;
use crate::environment::socket;
use crate::plan::config;
use crate::random;
use crate::topics::BULK;
use crate::world::World;

const FOR_EVER: Duration = Duration::from_secs(86_400);
const FREE_BYTES: u64 = 9 << 20;
const BULK_RECORD_BYTES: usize = 256 << 10;
/// A producer that has no success for this long takes the volumes for full.
const FULL_AFTER: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Outage {
    Down,
    Isolated,
    FullDisk,
    CrawlingDisk,
    HungDisk,
    ReadOnlyDisk,
}

/// How an administrator frees space.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Remedy {
    Retention,
    DeleteRecords,
    DeleteTopic,
    Compaction,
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

/// Fills the volumes with one topic's records, and expects writes to resume once those may be deleted.
pub(crate) async fn fill_all_volumes(world: &Rc<World>) {
    let remedy = random::pick(&[
        Remedy::Retention,
        Remedy::DeleteRecords,
        Remedy::DeleteTopic,
        Remedy::Compaction,
    ]);
    let policy = if remedy == Remedy::Compaction { "compact" } else { "delete" };
    let mut topic_config = config(&[("cleanup.policy", &policy)]);
    if remedy == Remedy::DeleteRecords {
        // DeleteRecords frees only the segments that hold no uncommitted record.
        topic_config.extend(config(&[("segment.bytes", &(1 << 20))]));
    }
    let client = Client::new(world, 0);
    client.create_topic(BULK.topic, 1, topic_config).await;
    let devices = Vec::from_iter(world.main.brokers.iter().map(BrokerHost::device));
    for device in &devices {
        device.fill_up_to(FREE_BYTES);
    }
    // Records take the last free block if they come before a broker has measured its volume again.
    // Compaction cannot work then, because it needs space for a batch.
    if remedy == Remedy::Compaction || random::percent(50) {
        sleep(Duration::from_secs(2)).await;
    }
    let mut batch = BatchBuilder::new();
    batch.record(time_of_day(), Some(&[0]), Some(&vec![0; BULK_RECORD_BYTES]));
    for _ in 0..FREE_BYTES as usize / BULK_RECORD_BYTES {
        if timeout(FULL_AFTER, client.produce(BULK, &batch)).await.is_none() {
            break;
        }
    }
    tracing::info!(?remedy, "the volumes are full");
    let apply_remedy = async {
        match remedy {
            Remedy::Retention => client.set_topic_config(BULK.topic, "retention.ms", 1000).await,
            Remedy::DeleteRecords => {
                while client.delete_records(BULK, Offset(-1)).await.is_err() {}
            }
            Remedy::DeleteTopic => client.delete_topic(BULK).await,
            Remedy::Compaction => {}
        }
        std::future::pending().await
    };
    let cause = format!("full volumes and the remedy {remedy:?}");
    tokio::select! {
        biased;
        () = apply_remedy => {}
        () = expect_writes(world, &cause) => {}
    }
    for device in &devices {
        device.files.set_foreign_bytes(0);
    }
}
