//! A broker's clocks: the monotonic clock, and the time of day that the cluster agrees on.

use std::sync::Arc;
use std::time::Duration;

use millrace_ids::{Moment, Timestamp};
use millrace_metadata::settings::ClusterSettings;
use millrace_metadata::{AgreedTime, CLOCK_TOLERANCE_MS, ClusterClock, ClusterTime, TimeBasis};
use millrace_runtime::Runtime;
use parking_lot::RwLock;
use prost::Message;

use crate::storage::Volume;

/// Release 0.1 ignores this file, and a stale one is harmless, so it needs no format level.
const FILE: &str = "clock";
const SAVE_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub struct BrokerClock {
    runtime: Arc<dyn Runtime>,
    machine_id: u64,
    /// This clock runs on the machine's uptime, so that a later process can continue it.
    cluster: RwLock<ClusterClock>,
    /// The offset that the file held when the process started.
    initial_saved_offset_ms: Option<i64>,
}

/// The trusted time of day at which this boot of this machine began.
#[derive(Message)]
struct SavedClock {
    #[prost(fixed64, tag = "1")]
    machine_id: u64,
    #[prost(sint64, tag = "2")]
    offset_ms: i64,
}

impl BrokerClock {
    /// An empty volume has nothing that a wrong clock could delete, so its broker starts by trusting
    /// the machine's clock.
    pub(crate) fn open(runtime: Arc<dyn Runtime>, volume: &Volume, is_empty: bool) -> BrokerClock {
        let machine_id = runtime.machine_id();
        let saved = volume.read_file::<SavedClock>(FILE).ok().flatten();
        let saved = saved.filter(|saved| saved.machine_id == machine_id);
        let saved_offset_ms = saved.map(|saved| saved.offset_ms);
        let local_offset_ms = ClusterClock::offset_ms(runtime.local_time(), runtime.uptime());
        let trusted_offset_ms = if is_empty { Some(local_offset_ms) } else { saved_offset_ms };
        let cluster = RwLock::new(ClusterClock::new(trusted_offset_ms));
        BrokerClock { runtime, machine_id, cluster, initial_saved_offset_ms: saved_offset_ms }
    }

    /// Returns the monotonic time.
    pub fn now(&self) -> Moment {
        self.runtime.now()
    }

    /// Data is stamped with the later bound of the result, and expires by the earlier bound.
    pub fn cluster_time(&self) -> ClusterTime {
        self.cluster.read().time(self.runtime.uptime(), self.local_time())
    }

    /// Returns the time to stamp data with. No data may expire by it.
    pub fn timestamp(&self) -> Timestamp {
        self.cluster_time().latest
    }

    /// Returns what this machine's own clock reads.
    pub fn local_time(&self) -> Timestamp {
        self.runtime.local_time()
    }

    /// Whether the broker has yet to learn the cluster's time. It must not judge timestamps until then.
    pub fn is_unconfirmed(&self) -> bool {
        self.cluster.read().is_unconfirmed()
    }

    pub(crate) fn machine_id(&self) -> u64 {
        self.machine_id
    }

    pub(crate) fn doubts_agreed_time(&self) -> bool {
        self.cluster.read().doubts_agreed_time()
    }

    /// A coordinator of release 0.1 sends no time, which leaves the broker with its own clock.
    pub(crate) fn handle_agreed_time(
        &self,
        agreed: Option<AgreedTime>,
        settings: &ClusterSettings,
    ) {
        let agreed = agreed.unwrap_or_else(|| AgreedTime {
            time: ClusterTime::exactly(self.local_time()),
            basis: TimeBasis::OnlyMachine,
        });
        let uptime = self.runtime.uptime();
        self.cluster.write().handle_agreed_time(uptime, agreed, settings.clock_jump_hold);
    }

    /// Saves the trusted time whenever it jumps, so that the broker remembers it after a restart.
    pub(crate) async fn keep_saved(self: Arc<Self>, volume: Arc<Volume>) {
        let mut saved_offset_ms = self.initial_saved_offset_ms;
        loop {
            let trusted_offset_ms = self.cluster.read().trusted_ms();
            let has_moved = |offset_ms: &i64| {
                let tolerance_ms = CLOCK_TOLERANCE_MS as u64 / 2;
                saved_offset_ms.is_none_or(|saved| saved.abs_diff(*offset_ms) > tolerance_ms)
            };
            if let Some(offset_ms) = trusted_offset_ms.filter(has_moved) {
                let (volume, clock) =
                    (volume.clone(), SavedClock { machine_id: self.machine_id, offset_ms });
                match self.runtime.run_blocking(move || volume.write_file(FILE, &clock)).await {
                    Ok(()) => saved_offset_ms = Some(offset_ms),
                    Err(error) => tracing::debug!(%error, "cannot save the trusted time"),
                }
            }
            self.runtime.sleep(SAVE_INTERVAL).await;
        }
    }
}
