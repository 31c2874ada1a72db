//! Lock-free counters and histograms. The histogram of `prometheus-client` takes a lock for each
//! observation.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::time::Duration;

/// Each value is split into this many stripes. Threads are assigned to them round-robin, so that
/// few threads write to the same cache line.
const STRIPES: usize = 8;
/// The upper bounds of the histogram buckets, in microseconds. A last bucket counts all larger
/// values.
const BOUNDS_US: [u64; 16] = [
    100, 250, 500, 1_000, 2_500, 5_000, 10_000, 25_000, 50_000, 100_000, 250_000, 500_000,
    1_000_000, 2_500_000, 10_000_000, 30_000_000,
];

#[derive(Debug, Default)]
pub struct Counter(Striped<AtomicU64>);

#[derive(Debug, Default)]
pub struct Histogram(Striped<Buckets>);

#[derive(Debug, Default)]
struct Buckets {
    sum_us: AtomicU64,
    counts: [AtomicU64; BOUNDS_US.len() + 1],
}

#[derive(Debug, Default)]
struct Striped<T>([Stripe<T>; STRIPES]);

#[derive(Debug, Default)]
#[repr(align(64))]
struct Stripe<T>(T);

impl Counter {
    #[inline]
    pub fn add(&self, amount: u64) {
        self.0.for_this_thread().fetch_add(amount, Relaxed);
    }

    pub fn get(&self) -> u64 {
        self.0.sum(|count| count)
    }
}

impl Histogram {
    #[inline]
    pub fn observe(&self, duration: Duration) {
        let stripe = self.0.for_this_thread();
        let micros = duration.as_micros() as u64;
        let bucket = BOUNDS_US.partition_point(|&bound| bound < micros);
        stripe.counts[bucket].fetch_add(1, Relaxed);
        stripe.sum_us.fetch_add(micros, Relaxed);
    }

    pub fn is_empty(&self) -> bool {
        self.buckets().iter().all(|&(_, count)| count == 0)
    }

    pub(crate) fn sum_seconds(&self) -> f64 {
        self.0.sum(|stripe| &stripe.sum_us) as f64 / 1e6
    }

    /// Returns each bucket's upper bound in seconds, and its count. The counts are not cumulative.
    pub(crate) fn buckets(&self) -> Vec<(f64, u64)> {
        let bounds = BOUNDS_US.iter().map(|&micros| micros as f64 / 1e6).chain([f64::INFINITY]);
        bounds
            .enumerate()
            .map(|(index, bound)| (bound, self.0.sum(|stripe| &stripe.counts[index])))
            .collect()
    }
}

impl<T> Striped<T> {
    /// Returns the stripe of the calling thread.
    #[inline]
    fn for_this_thread(&self) -> &T {
        static NEXT_THREAD_INDEX: AtomicUsize = AtomicUsize::new(0);
        thread_local!(static THREAD_INDEX: usize = NEXT_THREAD_INDEX.fetch_add(1, Relaxed));
        &self.0[THREAD_INDEX.with(|index| index % STRIPES)].0
    }

    fn sum(&self, field: impl Fn(&T) -> &AtomicU64) -> u64 {
        self.0.iter().fold(0, |sum, stripe| sum.wrapping_add(field(&stripe.0).load(Relaxed)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nothing_is_lost_among_more_threads_than_stripes() {
        let counter = Counter::default();
        let histogram = Histogram::default();
        std::thread::scope(|scope| {
            for _ in 0..20 {
                scope.spawn(|| {
                    for micros in [100, 101, 60_000_000] {
                        counter.add(2);
                        histogram.observe(Duration::from_micros(micros));
                    }
                });
            }
        });
        let filled =
            Vec::from_iter(histogram.buckets().into_iter().filter(|&(_, count)| count > 0));
        assert_eq!(filled, [(0.0001, 20), (0.00025, 20), (f64::INFINITY, 20)]);
        assert_eq!((counter.get(), histogram.sum_seconds()), (120, 1200.00402));
    }
}
