//! A broker's clocks: the monotonic one, and the cluster's time of day.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use millrace_disk::FileDisk;
use millrace_ids::{Moment, Timestamp};
use millrace_journal::{read_checksummed, write_checksummed};
use millrace_metadata::settings::ClusterSettings;
use millrace_metadata::{AgreedTime, CLOCK_TOLERANCE_MS, ClusterClock, ClusterTime, TimeBasis};
use millrace_rpc::{Clock, machine_id};
use parking_lot::RwLock;
use prost::Message;
use rustix::time::{ClockId, clock_gettime};
use tokio::time::Instant;

use crate::disk::unblock;
use crate::node::Node;

/// Release 0.1 ignores this file, and a stale one is harmless, so it needs no format level.
const FILE: &str = "clock";
const FILE_VERSION: u32 = 1;
const SAVE_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub(crate) struct BrokerClock {
    process: Clock,
    pub(crate) machine: u64,
    /// It runs on the machine's uptime, so that a later process can continue it.
    cluster: RwLock<ClusterClock>,
    /// What the file held when the process started.
    saved_ms: Option<i64>,
}

/// The time of day that was trusted when this boot of this machine began.
#[derive(Message)]
struct SavedClock {
    #[prost(fixed64, tag = "1")]
    machine: u64,
    #[prost(sint64, tag = "2")]
    offset_ms: i64,
}

impl BrokerClock {
    /// An empty volume has nothing that a wrong clock could delete, so it starts by trusting it.
    pub(crate) fn open(data_dir: &Path, is_empty: bool) -> BrokerClock {
        let (process, machine) = (Clock::start(), machine_id());
        let bytes =
            read_checksummed(&FileDisk::new(1), &data_dir.join(FILE), FILE_VERSION).ok().flatten();
        let saved = bytes.and_then(|bytes| SavedClock::decode(bytes.as_slice()).ok());
        let saved_ms = saved.filter(|saved| saved.machine == machine).map(|saved| saved.offset_ms);
        let local_ms = ClusterClock::offset_ms(process.local_time(), uptime());
        let trusted_ms = if is_empty { Some(local_ms) } else { saved_ms };
        BrokerClock { process, machine, cluster: ClusterClock::new(trusted_ms).into(), saved_ms }
    }

    pub(crate) fn now(&self) -> Moment {
        self.process.now()
    }

    /// What to sleep until.
    pub(crate) fn instant(&self, moment: Moment) -> Instant {
        self.process.instant(moment)
    }

    /// Data is stamped with the later bound, and expires by the earlier one.
    pub(crate) fn cluster_time(&self) -> ClusterTime {
        self.cluster.read().time(uptime(), self.local_time())
    }

    /// The time to stamp data with. No data may expire by it.
    pub(crate) fn wall(&self) -> Timestamp {
        self.cluster_time().latest
    }

    /// What this machine's own clock reads.
    pub(crate) fn local_time(&self) -> Timestamp {
        self.process.local_time()
    }

    pub(crate) fn doubts_agreed_time(&self) -> bool {
        self.cluster.read().doubts_agreed_time()
    }

    /// A coordinator of release 0.1 sends no time, which leaves the broker with its own clock.
    pub(crate) fn handle_agreed(&self, agreed: Option<AgreedTime>, settings: &ClusterSettings) {
        let own = AgreedTime {
            time: ClusterTime::exactly(self.local_time()),
            basis: TimeBasis::OnlyMachine,
        };
        self.cluster.write().handle_agreed_time(
            uptime(),
            agreed.unwrap_or(own),
            settings.clock_jump_hold,
        );
    }
}

/// Saves the trusted time whenever it jumps, so that a restart does not make a broker forget it.
pub(crate) async fn keep_saved(node: Arc<Node>) {
    let path: PathBuf = node.volume.path().join(FILE);
    let mut saved_ms = node.clock.saved_ms;
    loop {
        let trusted_ms = node.clock.cluster.read().trusted_ms();
        let has_moved = |offset_ms: &i64| {
            saved_ms.is_none_or(|saved| saved.abs_diff(*offset_ms) > CLOCK_TOLERANCE_MS as u64 / 2)
        };
        if let Some(offset_ms) = trusted_ms.filter(has_moved) {
            let bytes = SavedClock { machine: node.clock.machine, offset_ms }.encode_to_vec();
            let path = path.clone();
            match unblock(move || write_checksummed(&FileDisk::new(1), &path, FILE_VERSION, &bytes))
                .await
            {
                Ok(()) => saved_ms = Some(offset_ms),
                Err(error) => tracing::debug!(%error, "cannot save the trusted time"),
            }
        }
        tokio::time::sleep(SAVE_INTERVAL).await;
    }
}

/// The time since the machine booted. On Linux that includes the time for which it was suspended.
fn uptime() -> Moment {
    #[cfg(target_os = "linux")]
    let clock = ClockId::Boottime;
    #[cfg(not(target_os = "linux"))]
    let clock = ClockId::Monotonic;
    Moment(clock_gettime(clock).try_into().expect("an uptime is not negative"))
}
