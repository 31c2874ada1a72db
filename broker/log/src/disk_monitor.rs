//! Deciding from a broker's observations whether its volume is full, failing or slow.

use std::collections::VecDeque;
use std::time::Duration;

use millrace_disk::DiskFault;
use millrace_ids::Moment;
use millrace_metadata::{DiskCondition, DiskReport};

/// A volume is full when it has less than this much space for records.
const FULL_BELOW_BYTES: u64 = 1 << 20;
/// A full volume has recovered once 1% of it is free for records. That amount is clamped to these
/// bounds.
const RECOVERED_BYTES: (u64, u64) = (2 << 20, 256 << 20);
/// One out-of-space error marks the volume as full for this long. A follower that cannot append
/// retries every second.
const FULL_AFTER_ERROR: Duration = Duration::from_secs(2);
/// One I/O error marks the volume as failing for this long.
const FAILING_AFTER_ERROR: Duration = Duration::from_secs(10);

/// An append only reaches the page cache, so no load explains a wait of this length.
const HUNG_APPEND: Duration = Duration::from_secs(3);
const RESPONSIVE_LATENCY: Duration = Duration::from_secs(1);
const HUNG_PROBE: Duration = Duration::from_secs(10);
/// A disk is slow when its latency is at least this, and `SLOW_FACTOR` times its peers' latency,
/// for the whole of `SLOW_FOR`. This minimum is above the delay that a throttled or overloaded CPU
/// adds to every probe.
const SLOW_LATENCY: Duration = Duration::from_millis(200);
const SLOW_FACTOR: u32 = 10;
const SLOW_FOR: Duration = Duration::from_secs(5);
/// The disk's latency is that of the fastest of this many probes, so that single delays do not
/// count.
const PROBE_COUNT: usize = 3;
/// A disk that transfers this much, and twice as much as its peers, is busy rather than slow.
const BUSY_BYTES_PER_SECOND: u64 = 16 << 20;
/// A slow disk counts as healthy again after this long. It looks better as soon as its load is
/// gone, so each relapse doubles the wait.
const SLOW_RECOVERY: Duration = Duration::from_secs(5);
const MAX_SLOW_RECOVERY: Duration = Duration::from_secs(60);
const RELAPSE_WITHIN: Duration = Duration::from_secs(900);

/// The measurements of a volume at one moment.
#[derive(Clone, Copy, Debug, Default)]
pub struct DiskSample {
    pub total_bytes: u64,
    /// The volume has space for this many more bytes of records.
    pub writable_bytes: u64,
    /// The logs have read and written this many bytes since the process started.
    pub transferred_bytes: u64,
    /// Appends have been in progress for this long without any of them finishing.
    pub append_stall: Duration,
    /// The current probe has been running for this long.
    pub probe_stall: Duration,
}

/// Tracks one volume's health. The caller repeatedly probes the volume with a small write and an
/// fsync.
#[derive(Debug, Default)]
pub struct DiskMonitor {
    /// This is set from when the volume runs out of space until it has recovered.
    is_short_of_space: bool,
    /// A write last failed for lack of space at this time.
    last_full_error: Option<Moment>,
    /// A write last failed with an I/O error at this time.
    last_failing_error: Option<Moment>,
    /// These are the latencies of the latest probes.
    ///
    /// Invariant: there are at most [`PROBE_COUNT`].
    probes: VecDeque<Duration>,
    /// This is the median of the other brokers' reports.
    peers: Option<DiskReport>,
    /// This is the time of the last update of the rate, and the transferred bytes at that time.
    counted: (Moment, u64),
    /// This is a moving average of the transfer rate.
    bytes_per_second: u64,
    /// The latency has been far above the peers' latency continuously since this time.
    lagging_since: Option<Moment>,
    /// The disk last showed itself to be slow at this time.
    last_slow: Option<Moment>,
    /// The disk counts as slow for this long after `last_slow`.
    slow_recovery: Duration,
}

impl DiskMonitor {
    /// Records a write that failed, or that was rejected for lack of space.
    pub fn handle_fault(&mut self, now: Moment, fault: DiskFault) {
        match fault {
            DiskFault::Full => self.last_full_error = Some(now),
            DiskFault::Failing => self.last_failing_error = Some(now),
            DiskFault::OutOfDescriptors => {}
        }
    }

    pub fn handle_probe(&mut self, latency: Duration) {
        if self.probes.len() == PROBE_COUNT {
            self.probes.pop_front();
        }
        self.probes.push_back(latency);
    }

    /// Records the median of the other brokers' reports, if there is one.
    pub fn handle_peers(&mut self, peers: Option<DiskReport>) {
        self.peers = peers;
    }

    /// Whether other brokers are live and their disks respond promptly.
    pub fn has_responsive_peers(&self) -> bool {
        let latency = |peers: DiskReport| Duration::from_micros(peers.write_latency_micros());
        self.peers.is_some_and(|peers| latency(peers) < RESPONSIVE_LATENCY)
    }

    /// Whether the volume may be slow, so that it should be probed even while it is idle.
    pub fn wants_probes(&self) -> bool {
        self.probes.back().is_none_or(|&latency| latency >= SLOW_LATENCY)
    }

    /// Returns the volume's current condition. The caller must call this regularly, because the
    /// result depends on earlier calls.
    pub fn assess(&mut self, now: Moment, sample: DiskSample) -> DiskReport {
        self.update_rate(now, sample.transferred_bytes);
        let stall = sample.append_stall.max(sample.probe_stall);
        let latency = self.probes.iter().min().map(|&fastest| fastest.max(stall));
        let is_slow = self.is_slow(now, sample, latency.unwrap_or(stall));
        let is_full = self.is_full(now, sample);
        let condition = if is_within(self.last_failing_error, FAILING_AFTER_ERROR, now) {
            DiskCondition::Failing
        } else if is_full {
            DiskCondition::Full
        } else if is_slow {
            DiskCondition::Slow
        } else {
            DiskCondition::Healthy
        };
        DiskReport {
            condition: condition.into(),
            write_latency_micros: latency.map(|latency| latency.as_micros() as u64),
            bytes_per_second: self.bytes_per_second,
        }
    }

    fn is_full(&mut self, now: Moment, sample: DiskSample) -> bool {
        let wanted_bytes = if self.is_short_of_space {
            (sample.total_bytes / 100).clamp(RECOVERED_BYTES.0, RECOVERED_BYTES.1)
        } else {
            FULL_BELOW_BYTES
        };
        self.is_short_of_space = sample.writable_bytes < wanted_bytes;
        self.is_short_of_space || is_within(self.last_full_error, FULL_AFTER_ERROR, now)
    }

    fn is_slow(&mut self, now: Moment, sample: DiskSample, latency: Duration) -> bool {
        let was_slow = is_within(self.last_slow, self.slow_recovery, now);
        let is_lagging = self.peers.is_some_and(|peers| {
            let typical = Duration::from_micros(peers.write_latency_micros());
            let busy = BUSY_BYTES_PER_SECOND.max(peers.bytes_per_second.saturating_mul(2));
            latency >= SLOW_LATENCY.max(typical * SLOW_FACTOR) && self.bytes_per_second < busy
        });
        self.lagging_since = is_lagging.then(|| self.lagging_since.unwrap_or(now));
        let has_lagged = self.lagging_since.is_some_and(|since| now.since(since) >= SLOW_FOR);
        let is_hung = sample.append_stall >= HUNG_APPEND || sample.probe_stall >= HUNG_PROBE;
        if !(is_hung || has_lagged || was_slow && is_lagging) {
            return was_slow;
        }
        if !was_slow {
            self.slow_recovery = if is_within(self.last_slow, RELAPSE_WITHIN, now) {
                (self.slow_recovery * 2).min(MAX_SLOW_RECOVERY)
            } else {
                SLOW_RECOVERY
            };
        }
        self.last_slow = Some(now);
        true
    }

    fn update_rate(&mut self, now: Moment, transferred_bytes: u64) {
        let elapsed_ms = now.since(self.counted.0).as_millis() as u64;
        if elapsed_ms >= 1000 {
            let rate = transferred_bytes.saturating_sub(self.counted.1) / elapsed_ms * 1000;
            self.bytes_per_second = self.bytes_per_second.midpoint(rate);
            self.counted = (now, transferred_bytes);
        }
    }
}

fn is_within(event: Option<Moment>, span: Duration, now: Moment) -> bool {
    event.is_some_and(|time| now.since(time) < span)
}
