//! Volumes that stay full until an administrator lets the brokers delete records.

use std::path::Path;
use std::rc::Rc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::join_all;
use millrace_disk::Disk;
use millrace_ids::Offset;
use millrace_kafka_wire::batch::BatchBuilder;

use crate::checks::{expect_freed, expect_writes, wait_until_in_sync};
use crate::clients::Client;
use crate::cluster::BrokerHost;
use crate::environment::disk::DATA_DIRECTORY;
use crate::environment::executor::{sleep, timeout};
use crate::environment::process::time_of_day;
use crate::plan::config;
use crate::random;
use crate::topics::BULK;
use crate::world::World;

const FREE_BYTES: u64 = 9 << 20;
const RECORD_BYTES: usize = 256 << 10;
const RECORDS_TO_FILL: usize = FREE_BYTES as usize / RECORD_BYTES;
/// A producer that has no success for this long takes the volumes for full.
const FULL_AFTER: Duration = Duration::from_secs(5);
/// A broker measures its volume again within this time.
const MEASURE_TIME: Duration = Duration::from_secs(2);

/// How an administrator frees space.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Remedy {
    Retention,
    DeleteRecords,
    DeleteTopic,
    Compaction,
}

/// The topic whose records fill the volumes.
struct BulkTopic<'a> {
    world: &'a World,
    client: Client,
    remedy: Remedy,
    batch: BatchBuilder,
}

/// Fills volumes in one of three ways, and expects the brokers to recover once they may delete records.
pub(crate) async fn fill_volumes(world: &Rc<World>) {
    use Remedy::{Compaction, DeleteRecords, DeleteTopic, Retention};
    match random::below(4) {
        0 if world.plan.min_isr > 1 => {
            BulkTopic::create(world, Retention).await.fill_leader_without_followers().await;
        }
        1 => {
            let remedy = random::pick(&[Retention, DeleteRecords, DeleteTopic]);
            BulkTopic::create(world, remedy).await.take_last_block_of_one_replica().await;
        }
        _ => {
            let remedy = random::pick(&[Retention, DeleteRecords, DeleteTopic, Compaction]);
            BulkTopic::create(world, remedy).await.fill_all_volumes().await;
        }
    }
    for broker in &world.main.brokers {
        broker.device().files.set_foreign_bytes(0);
    }
}

impl BulkTopic<'_> {
    async fn create(world: &Rc<World>, remedy: Remedy) -> BulkTopic<'_> {
        let policy = if remedy == Remedy::Compaction { "compact" } else { "delete" };
        let mut topic_config = config(&[("cleanup.policy", &policy)]);
        if remedy == Remedy::DeleteRecords {
            // DeleteRecords frees only the segments that hold no uncommitted record.
            topic_config.extend(config(&[("segment.bytes", &(1 << 20))]));
        }
        let client = Client::new(world, 0);
        // A restored cluster may have the topic already, with the settings of another remedy.
        client.delete_topic(BULK).await;
        client.create_topic(BULK.topic, 1, topic_config).await;
        let mut batch = BatchBuilder::new();
        batch.record(time_of_day(), Some(&[0]), Some(&vec![0; RECORD_BYTES]));
        BulkTopic { world, client, remedy, batch }
    }

    async fn fill_all_volumes(&self) {
        for broker in &self.world.main.brokers {
            broker.device().fill_up_to(FREE_BYTES);
        }
        // Records take the last free block if they come before a broker has measured its volume again.
        // Compaction cannot work then, because it needs space for a batch.
        if self.remedy == Remedy::Compaction || random::percent(50) {
            sleep(MEASURE_TIME).await;
        }
        self.write(RECORDS_TO_FILL, -1).await;
        let cause = format!("full volumes and the remedy {:?}", self.remedy);
        self.apply_remedy_during(expect_writes(self.world, &cause)).await;
    }

    /// The replica restarts on a volume without a free block, and has missed records that it cannot store.
    async fn take_last_block_of_one_replica(&self) {
        self.write(RECORDS_TO_FILL, -1).await;
        let replicas = self.replicas();
        let broker = replicas[random::below(replicas.len())];
        broker.host.kill();
        broker.device().fill_up_to(0);
        broker.host.hold_during(self.write(2, -1)).await;
        let recovery = async {
            expect_freed(self.world, broker.id, || has_space(broker)).await?;
            wait_until_in_sync(self.world).await
        };
        tokio::select! {
            biased;
            () = self.apply_remedy_during(recovery.map(drop)) => {}
            () = self.keep_writing() => {}
        }
    }

    /// Keeps the leader's segment from expiring, so that the leader cannot make a follower start over.
    async fn keep_writing(&self) {
        loop {
            let mut batch = BatchBuilder::new();
            batch.record(time_of_day(), Some(&[0]), None);
            _ = self.client.produce_with_acks(BULK, &batch, 1).await;
            sleep(random::millis(0..500)).await;
        }
    }

    /// The leader's volume fills with records that cannot be committed.
    async fn fill_leader_without_followers(&self) {
        // The leader has created the log once it has accepted a record.
        self.write(1, -1).await;
        let state = self.world.main.state();
        let leader = BULK.id(&state).and_then(|id| state.partition(id)?.leader);
        let leader = self.world.main.broker(leader.expect("the cluster is in sync"));
        let mut followers = self.replicas();
        followers.retain(|follower| follower.id != leader.id);
        // Without the followers, too few clocks may remain to outvote one that is behind.
        self.world.main.hosts().for_each(|host| host.clock.borrow().set_jump(0));
        let fault = async {
            leader.device().fill_up_to(FREE_BYTES);
            sleep(MEASURE_TIME).await;
            self.write(RECORDS_TO_FILL, 1).await;
            let recovery = expect_freed(self.world, leader.id, || has_space(leader));
            self.apply_remedy_during(recovery.map(drop)).await;
        };
        let fault = fault.shared();
        join_all(followers.iter().map(|follower| {
            follower.host.kill();
            follower.host.hold_during(fault.clone())
        }))
        .await;
    }

    fn replicas(&self) -> Vec<&BrokerHost> {
        let state = self.world.main.state();
        let partition = BULK.id(&state).and_then(|id| state.partition(id));
        let brokers = partition.expect("the topic was created").brokers();
        brokers.map(|broker| self.world.main.broker(broker)).collect()
    }

    /// Writes `count` records, or as many as the brokers accept.
    async fn write(&self, count: usize, acks: i16) {
        for _ in 0..count {
            let produce = self.client.produce_with_acks(BULK, &self.batch, acks);
            if timeout(FULL_AFTER, produce).await.is_none() {
                break;
            }
        }
    }

    async fn apply_remedy_during(&self, expectation: impl Future<Output = ()>) {
        tracing::info!(remedy = ?self.remedy, "the administrator frees space");
        let apply_remedy = async {
            match self.remedy {
                Remedy::Retention => {
                    self.client.set_topic_config(BULK.topic, "retention.ms", 1000).await;
                }
                Remedy::DeleteRecords => {
                    while self.client.delete_records(BULK, Offset(-1)).await.is_err() {}
                }
                Remedy::DeleteTopic => self.client.delete_topic(BULK).await,
                Remedy::Compaction => {}
            }
            std::future::pending().await
        };
        tokio::select! {
            biased;
            () = apply_remedy => {}
            () = expectation => {}
        }
    }
}

/// Returns whether the broker has deleted most of the topic's records. Each fault leaves it less space than that.
fn has_space(broker: &BrokerHost) -> bool {
    let space = broker.device().files.space(Path::new(DATA_DIRECTORY));
    space.expect("measuring never fails").free_bytes > FREE_BYTES / 2
}
