//! Judging from what a broker observes whether its volume is full, failing or slow.

use std::collections::VecDeque;
use std::time::Duration;

use millrace_disk::DiskFault;
use millrace_ids::Moment;
use millrace_metadata::{DiskCondition, DiskReport};

const FULL_BELOW_BYTES: u64 = 1 << 20;
/// A full volume has recovered once a hundredth of it is free for records, within these bounds.
const RECOVERED_BYTES: (u64, u64) = (2 << 20, 256 << 20);
/// How long one error counts. A follower that cannot append tries again every second.
const FULL_AFTER_ERROR: Duration = Duration::from_secs(2);
const FAILING_AFTER_ERROR: Duration = Duration::from_secs(10);

/// An append only reaches the page cache, so no load explains a wait as long as this.
const HUNG_APPEND: Duration = Duration::from_secs(3);
const RESPONSIVE_LATENCY: Duration = Duration::from_secs(1);
const HUNG_PROBE: Duration = Duration::from_secs(10);
/// A disk is slow when its latency is at least this, and `SLOW_FACTOR` times its peers', for the
/// whole of `SLOW_FOR`. The floor is above what a throttled or overloaded CPU adds to every probe.
const SLOW_LATENCY: Duration = Duration::from_millis(200);
const SLOW_FACTOR: u32 = 10;
const SLOW_FOR: Duration = Duration::from_secs(5);
/// The latency is that of the fastest of this many probes, so that single delays do not count.
const PROBE_COUNT: usize = 3;
/// A disk that moves this much, and twice as much as its peers, is busy rather than slow.
const BUSY_BYTES_PER_SECOND: u64 = 16 << 20;
/// A slow disk looks better as soon as its load is gone, so each relapse doubles this wait.
const SLOW_RECOVERY: Duration = Duration::from_secs(5);
const MAX_SLOW_RECOVERY: Duration = Duration::from_secs(60);
const RELAPSE_WITHIN: Duration = Duration::from_secs(900);

/// What is known of a volume at one moment.
#[derive(Clone, Copy, Debug, Default)]
pub struct DiskSample {
    pub total_bytes: u64,
    /// How many more bytes of records the volume takes.
    pub writable_bytes: u64,
    /// All that the logs have read and written since the process started.
    pub transferred_bytes: u64,
    /// How long appends have been under way without one finishing.
    pub append_stall: Duration,
    /// How long the probe that is under way has taken.
    pub probe_stall: Duration,
}

/// One volume's health. A probe is a small write with an fsync, which the caller repeats.
#[derive(Debug, Default)]
pub struct DiskMonitor {
    is_short_of_space: bool,
    last_full_error: Option<Moment>,
    last_failing_error: Option<Moment>,
    probes: VecDeque<Duration>,
    peers: Option<DiskReport>,
    /// When the rate was last updated, and the transferred bytes then.
    counted: (Moment, u64),
    bytes_per_second: u64,
    /// Since when the latency has been far above the peers' without a break.
    lagging_since: Option<Moment>,
    last_slow: Option<Moment>,
    slow_recovery: Duration,
}

impl DiskMonitor {
    /// A write has failed, or was rejected for lack of space.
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

    /// Takes the median of the other brokers' reports, if there is one.
    pub fn handle_peers(&mut self, peers: Option<DiskReport>) {
        self.peers = peers;
    }

    /// Whether other brokers are live, and their disks work.
    pub fn has_responsive_peers(&self) -> bool {
        let latency = |peers: DiskReport| Duration::from_micros(peers.write_latency_micros());
        self.peers.is_some_and(|peers| latency(peers) < RESPONSIVE_LATENCY)
    }

    /// Whether the volume is under suspicion, so that it should be probed even while it is idle.
    pub fn wants_probes(&self) -> bool {
        self.probes.back().is_none_or(|&latency| latency >= SLOW_LATENCY)
    }

    /// Meaningful when it is asked regularly.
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
        let wanted_bytes = match self.is_short_of_space {
            true => (sample.total_bytes / 100).clamp(RECOVERED_BYTES.0, RECOVERED_BYTES.1),
            false => FULL_BELOW_BYTES,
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
            self.slow_recovery = match is_within(self.last_slow, RELAPSE_WITHIN, now) {
                true => (self.slow_recovery * 2).min(MAX_SLOW_RECOVERY),
                false => SLOW_RECOVERY,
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
    event.is_some_and(|at| now.since(at) < span)
}
