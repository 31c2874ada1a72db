//! When a volume counts as full, failing or slow.

use std::time::Duration;

use millrace_disk::DiskFault;
use millrace_ids::Moment;
use millrace_log::{DiskMonitor, DiskSample};
use millrace_metadata::DiskCondition::{Failing, Full, Healthy, Slow};
use millrace_metadata::{DiskCondition, DiskReport};

const SECOND: Duration = Duration::from_secs(1);

struct Volume {
    monitor: DiskMonitor,
    now: Moment,
    sample: DiskSample,
    bytes_per_second: u64,
}

impl Volume {
    fn among_peers(latency_ms: u64) -> Volume {
        let mut monitor = DiskMonitor::default();
        let write_latency_micros = Some(latency_ms * 1000);
        monitor.handle_peers(Some(DiskReport { write_latency_micros, ..Default::default() }));
        let sample =
            DiskSample { total_bytes: 1 << 30, writable_bytes: 1 << 29, ..Default::default() };
        Volume { monitor, now: Moment::default(), sample, bytes_per_second: 0 }
    }

    /// Advances the time by one second for each probe, and returns the last condition.
    fn probe(&mut self, latencies_ms: &[u64]) -> DiskCondition {
        let mut condition = Healthy;
        for &latency_ms in latencies_ms {
            self.now = self.now + SECOND;
            self.sample.transferred_bytes += self.bytes_per_second;
            self.monitor.handle_probe(Duration::from_millis(latency_ms));
            condition = self.monitor.assess(self.now, self.sample).condition();
        }
        condition
    }
}

#[test]
fn a_full_volume_recovers_only_at_a_higher_threshold() {
    let mut volume = Volume::among_peers(1);
    let conditions = [5 << 20, 1000, 5 << 20, 11 << 20].map(|writable_bytes| {
        volume.sample.writable_bytes = writable_bytes;
        volume.probe(&[1])
    });
    assert_eq!(conditions, [Healthy, Full, Full, Healthy]);
}

#[test]
fn an_error_counts_for_a_while_unless_it_is_about_descriptors() {
    let mut volume = Volume::among_peers(1);
    volume.monitor.handle_fault(volume.now, DiskFault::OutOfDescriptors);
    assert_eq!(volume.probe(&[1]), Healthy);
    volume.monitor.handle_fault(volume.now, DiskFault::Full);
    assert_eq!([volume.probe(&[1]), volume.probe(&[1])], [Full, Healthy]);
    volume.monitor.handle_fault(volume.now, DiskFault::Failing);
    assert_eq!([volume.probe(&[1; 9]), volume.probe(&[1])], [Failing, Healthy]);
}

#[test]
fn a_disk_that_stays_far_behind_its_peers_is_slow_and_recovers_later_each_time() {
    let mut volume = Volume::among_peers(1);
    for recovery_s in [5, 10, 20] {
        assert_eq!(volume.probe(&[300; 8]), Slow);
        assert_eq!(volume.probe(&vec![1; recovery_s - 1]), Slow);
        assert_eq!(volume.probe(&[1]), Healthy);
    }
}

#[test]
fn load_and_single_delays_and_storage_that_is_slow_for_all_are_not_a_slow_disk() {
    let mut spiky = Volume::among_peers(1);
    assert!((0..20).all(|_| spiky.probe(&[2000, 2000, 1]) == Healthy));
    assert_eq!(Volume::among_peers(100).probe(&[900; 60]), Healthy);
    assert_eq!(Volume::among_peers(1).probe(&[150; 60]), Healthy);
    let mut busy = Volume { bytes_per_second: 100 << 20, ..Volume::among_peers(1) };
    assert_eq!(busy.probe(&[900; 60]), Healthy);
}

#[test]
fn a_hung_append_marks_a_disk_as_slow_even_without_peers() {
    let mut volume = Volume::among_peers(1);
    volume.monitor.handle_peers(None);
    volume.sample.append_stall = SECOND * 3;
    assert_eq!(volume.probe(&[1]), Slow);
}
