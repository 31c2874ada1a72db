//! Tracks whether the coordinator's health checks arrive, and passes what they bring to the replicas.

use std::collections::BTreeMap;
use std::mem;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use millrace_ids::{LeaderEpoch, Moment, Offset, PartitionId};
use millrace_rpc::proto::PartitionHighWatermark;
use millrace_runtime::Runtime;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use crate::client_gate::ClientGate;
use crate::replica_manager::ReplicaManager;

const MISSES_UNTIL_LOST: u32 = 3;
/// A leader that is cut off from the coordinator and its followers disconnects its clients this often.
const DISCONNECT_INTERVAL: Duration = Duration::from_secs(3);
const WATCH_INTERVAL: Duration = Duration::from_millis(500);

/// What passes from the health check thread to the rest of the broker.
#[derive(Debug, Default)]
pub struct CoordinatorContact {
    /// When the last health check arrived, and the interval that it announced.
    last_check: Mutex<Option<(Moment, Duration)>>,
    first_check: CancellationToken,
    /// The [`ContactWatcher`] has found the coordinator unreachable, after it had been reachable.
    is_declared_lost: AtomicBool,
    /// High watermarks that other leaders have reported, on their way to the local replicas.
    high_watermarks: Mutex<BTreeMap<PartitionId, (LeaderEpoch, Offset)>>,
    changed: Notify,
}

impl CoordinatorContact {
    pub(super) fn record_check(
        &self,
        now: Moment,
        interval: Duration,
        high_watermarks: &[PartitionHighWatermark],
    ) {
        *self.last_check.lock() = Some((now, interval));
        self.first_check.cancel();
        if high_watermarks.is_empty() && !self.is_declared_lost() {
            return;
        }
        let decode = |reported: &PartitionHighWatermark| {
            Some((
                reported.partition?.into(),
                (LeaderEpoch(reported.leader_epoch), Offset(reported.offset)),
            ))
        };
        self.high_watermarks.lock().extend(high_watermarks.iter().filter_map(decode));
        self.changed.notify_one();
    }

    /// Returns the time since the last health check, or since the process started.
    pub(crate) fn silence(&self, now: Moment) -> Duration {
        now.since(self.last_check.lock().map_or(Moment::default(), |(at, _)| at))
    }

    /// Returns whether three health checks in a row are missing, or none has arrived yet.
    pub fn is_lost(&self, now: Moment) -> bool {
        self.last_check
            .lock()
            .is_none_or(|(at, interval)| now.since(at) >= interval * MISSES_UNTIL_LOST)
    }

    /// Unlike [`CoordinatorContact::is_lost`], this is false until the first health check has arrived.
    pub fn is_declared_lost(&self) -> bool {
        self.is_declared_lost.load(SeqCst)
    }

    /// Returns whether a health check should have arrived by now.
    pub(super) fn is_overdue(&self, now: Moment) -> bool {
        self.last_check.lock().is_none_or(|(at, interval)| now.since(at) >= interval * 3 / 2)
    }

    /// A coordinator checks only the processes that it has admitted to its cluster.
    pub(crate) async fn wait_for_first_check(&self) {
        self.first_check.cancelled().await;
    }
}

/// Tells the replicas what the health checks bring, and when they stop or resume.
#[derive(Debug)]
pub(crate) struct ContactWatcher {
    pub(crate) runtime: Arc<dyn Runtime>,
    pub(crate) contact: Arc<CoordinatorContact>,
    pub(crate) manager: Arc<ReplicaManager>,
    pub(crate) client_gate: Arc<ClientGate>,
}

impl ContactWatcher {
    pub(crate) async fn run(self) {
        let (contact, broker) = (&self.contact, self.manager.broker_id);
        let mut disconnect_at = Moment::default();
        loop {
            _ = self.runtime.timeout(WATCH_INTERVAL, contact.changed.notified()).await;
            let high_watermarks = mem::take(&mut *contact.high_watermarks.lock());
            for (partition, (epoch, offset)) in high_watermarks {
                if let Some(replica) = self.manager.replicas.get(partition) {
                    replica.with(|replica| replica.handle_high_watermark(epoch, offset));
                }
            }
            let now = self.runtime.now();
            let is_lost = contact.first_check.is_cancelled() && contact.is_lost(now);
            contact.is_declared_lost.store(is_lost, SeqCst);
            if self.manager.set_coordinator_lost(is_lost) {
                match is_lost {
                    true => tracing::warn!(%broker, "the coordinator's health checks have stopped"),
                    false => {
                        tracing::info!(%broker, "the coordinator's health checks have resumed")
                    }
                }
            }
            if !is_lost {
                disconnect_at = now + DISCONNECT_INTERVAL;
            } else if now >= disconnect_at {
                disconnect_at = now + DISCONNECT_INTERVAL;
                self.disconnect_if_leadership_lost();
            }
        }
    }

    /// Another broker may have become the leader of a partition, and this broker cannot say which. New
    /// connections are still accepted: the coordinator may be down, and then this broker still leads the rest.
    fn disconnect_if_leadership_lost(&self) {
        let replicas = self.manager.replicas.all();
        if replicas.iter().any(|replica| replica.with(|replica| replica.has_stopped_leading())) {
            tracing::warn!(
                "disconnecting clients, so that they ask another broker for the leaders"
            );
            self.client_gate.disconnect_all();
        }
    }
}
