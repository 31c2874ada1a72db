//! Enforces clients' quotas (KIP-13, KIP-219).
//!
//! A request is served in full, and charged to a token bucket afterwards. The client is told the bucket's
//! debt as its throttle time, during which its connection is not read.

use std::collections::BTreeMap;
use std::num::NonZeroU64;
use std::sync::{Arc, Weak};
use std::time::Duration;

use millrace_ids::Moment;
use millrace_metadata::access::{AccessControl, QuotaEntity, QuotaType};
use millrace_runtime::Runtime;
use parking_lot::Mutex;

/// An idle client can save up this many seconds of its rate.
const BURST_SECONDS: f64 = 1.0;
/// A client that was told a longer time would wait it out, even after a rate that was set far too low
/// has been corrected.
const MAX_REPORTED_THROTTLE: Duration = Duration::from_secs(60);
const MAX_THROTTLE_SECONDS: f64 = 3600.0;
/// Unused buckets are not removed while there are fewer buckets than this.
const MIN_BUCKETS_TO_SWEEP: usize = 1024;

/// The token buckets of all connections.
pub(crate) struct QuotaBuckets {
    runtime: Arc<dyn Runtime>,
    table: Mutex<BucketTable>,
}

#[derive(Default)]
struct BucketTable {
    /// The key's number is that of a [`QuotaType`].
    buckets: BTreeMap<(usize, QuotaEntity), Arc<Mutex<TokenBucket>>>,
    /// Unused buckets are removed when the table reaches this size.
    sweep_at: usize,
}

#[derive(Debug)]
struct TokenBucket {
    balance_bytes: f64,
    bytes_per_second: NonZeroU64,
    updated_at: Moment,
}

/// The quotas that apply to one connection.
pub(crate) struct ConnectionQuotas<'a> {
    buckets: &'a QuotaBuckets,
    /// The access rules and the client id for which `limits` were looked up.
    resolved_for: Option<(Weak<AccessControl>, String)>,
    /// A [`QuotaType`] is the index.
    limits: [Option<Limit>; 2],
    muted_until: Option<Moment>,
}

struct Limit {
    bytes_per_second: NonZeroU64,
    bucket: Arc<Mutex<TokenBucket>>,
}

impl<'a> ConnectionQuotas<'a> {
    pub(crate) fn new(buckets: &'a QuotaBuckets) -> ConnectionQuotas<'a> {
        ConnectionQuotas { buckets, resolved_for: None, limits: [None, None], muted_until: None }
    }

    /// This must precede each request that is charged.
    pub(crate) fn refresh(&mut self, access: &Arc<AccessControl>, user: &str, client_id: &str) {
        if let Some((known_access, known_id)) = &self.resolved_for
            && known_access.as_ptr() == Arc::as_ptr(access)
            && known_id == client_id
        {
            return;
        }
        self.limits = [QuotaType::Produce, QuotaType::Fetch].map(|quota_type| {
            let (bytes_per_second, entity) = access.quota_for(quota_type, user, client_id)?;
            let bucket = self.buckets.get_or_create(quota_type, entity, bytes_per_second);
            Some(Limit { bytes_per_second, bucket })
        });
        self.resolved_for = Some((Arc::downgrade(access), client_id.to_owned()));
    }

    /// Returns the time until which the connection must not be read.
    pub(crate) fn muted_until(&self) -> Option<Moment> {
        self.muted_until
    }

    pub(crate) fn unmute(&mut self) {
        self.muted_until = None;
    }

    /// Returns the most that one response may hold.
    pub(super) fn max_response_bytes(&self, quota_type: QuotaType) -> i32 {
        let Some(limit) = &self.limits[quota_type as usize] else { return i32::MAX };
        limit.bytes_per_second.get().try_into().unwrap_or(i32::MAX)
    }

    /// Returns the throttle time in milliseconds.
    pub(crate) fn charge(&mut self, quota_type: QuotaType, size_bytes: usize) -> i32 {
        let Some(limit) = &self.limits[quota_type as usize] else { return 0 };
        let now = self.buckets.runtime.now();
        let debt = limit.bucket.lock().charge(now, limit.bytes_per_second, size_bytes);
        self.muted_until = (debt.as_millis() > 0).then(|| now + debt);
        debt.min(MAX_REPORTED_THROTTLE).as_millis() as i32
    }

    /// Returns the throttle time in milliseconds, if the debt is larger than one response can cause.
    /// Serving such a client would reward it for reconnecting.
    pub(super) fn overdue_throttle_ms(&mut self, quota_type: QuotaType) -> Option<i32> {
        let throttle_ms = self.charge(quota_type, 0);
        (f64::from(throttle_ms) > BURST_SECONDS * 1000.0).then_some(throttle_ms)
    }
}

impl QuotaBuckets {
    pub(crate) fn new(runtime: Arc<dyn Runtime>) -> QuotaBuckets {
        QuotaBuckets { runtime, table: Mutex::default() }
    }

    fn get_or_create(
        &self,
        quota_type: QuotaType,
        entity: QuotaEntity,
        bytes_per_second: NonZeroU64,
    ) -> Arc<Mutex<TokenBucket>> {
        let (mut table, now) = (self.table.lock(), self.runtime.now());
        if table.buckets.len() >= table.sweep_at {
            // A debt outlives the connections that caused it.
            table
                .buckets
                .retain(|_, bucket| Arc::strong_count(bucket) > 1 || bucket.lock().is_in_debt(now));
            table.sweep_at = MIN_BUCKETS_TO_SWEEP.max(2 * table.buckets.len());
        }
        let create = || Arc::new(Mutex::new(TokenBucket::full(bytes_per_second, now)));
        table.buckets.entry((quota_type as usize, entity)).or_insert_with(create).clone()
    }
}

impl TokenBucket {
    fn full(bytes_per_second: NonZeroU64, now: Moment) -> TokenBucket {
        TokenBucket { balance_bytes: f64::INFINITY, bytes_per_second, updated_at: now }
    }

    /// Returns how long the debt takes to pay off. A new rate cancels the earlier debt.
    fn charge(&mut self, now: Moment, bytes_per_second: NonZeroU64, size_bytes: usize) -> Duration {
        if bytes_per_second != self.bytes_per_second {
            self.balance_bytes = self.balance_bytes.max(0.0);
        }
        let rate = bytes_per_second.get() as f64;
        let earned_bytes = now.since(self.updated_at).as_secs_f64() * rate;
        let balance_bytes =
            (self.balance_bytes + earned_bytes).min(rate * BURST_SECONDS) - size_bytes as f64;
        *self =
            TokenBucket { balance_bytes, bytes_per_second, updated_at: now.max(self.updated_at) };
        Duration::from_secs_f64((-balance_bytes / rate).clamp(0.0, MAX_THROTTLE_SECONDS))
    }

    fn is_in_debt(&mut self, now: Moment) -> bool {
        !self.charge(now, self.bytes_per_second, 0).is_zero()
    }
}

#[cfg(test)]
mod tests {
    use millrace_metadata::access::{AccessChange, Quota, QuotaSelector};
    use millrace_runtime::TokioRuntime;

    use super::*;

    const RATE: NonZeroU64 = NonZeroU64::new(1000).unwrap();

    #[test]
    fn a_second_can_be_saved_up_and_the_rest_is_waited_for() {
        let start = Moment::default();
        let mut bucket = TokenBucket::full(RATE, start);
        let steps = [(0, 1000), (0, 500), (500, 250), (100_000, 3000), (100_000, 1 << 30)];
        let waits = steps.map(|(ms, size_bytes)| {
            bucket.charge(start + Duration::from_millis(ms), RATE, size_bytes).as_millis()
        });
        assert_eq!(waits, [0, 500, 250, 2000, 3_600_000]);
        assert!(bucket.charge(start, RATE.saturating_add(1), 0).is_zero());
    }

    #[tokio::test]
    async fn made_up_client_ids_leave_nothing_behind_but_their_debts() {
        let mut access = AccessControl::default();
        let each_id =
            QuotaEntity { user: QuotaSelector::Absent, client_id: QuotaSelector::Default };
        access.apply(AccessChange::SetQuota(each_id, Quota { produce: Some(RATE), fetch: None }));
        let (access, buckets) = (Arc::new(access), QuotaBuckets::new(TokioRuntime::current()));
        let mut quotas = ConnectionQuotas::new(&buckets);
        let mut charge = |id: &str, size_bytes| {
            quotas.refresh(&access, "user", id);
            quotas.charge(QuotaType::Produce, size_bytes)
        };
        assert_eq!(charge("debtor", 1 << 30), 60_000);
        assert!((0..10_000).all(|number| charge(&number.to_string(), 10) == 0));
        assert!(buckets.table.lock().buckets.len() <= MIN_BUCKETS_TO_SWEEP);
        assert_eq!(charge("debtor", 0), 60_000);
        let mut reconnected = ConnectionQuotas::new(&buckets);
        reconnected.refresh(&access, "user", "debtor");
        let overdue = [QuotaType::Produce, QuotaType::Fetch]
            .map(|quota_type| reconnected.overdue_throttle_ms(quota_type));
        assert_eq!(overdue, [Some(60_000), None]);
    }
}
