//! Holding clients to their quotas (KIP-13, KIP-219).
//!
//! A request is served in full and charged afterwards. The debt is told as the throttle time, for
//! which the connection is not read.

use std::collections::HashMap;
use std::num::NonZeroU64;
use std::sync::{Arc, Weak};
use std::time::Duration;

use millrace_metadata::access::{AccessControl, QuotaEntity, QuotaType};
use parking_lot::Mutex;
use tokio::time::Instant;

/// What an idle client may save up.
const BURST_S: f64 = 1.0;
/// A client told more would sit it out even after a rate set far too low has been corrected.
const MAX_TOLD: Duration = Duration::from_secs(60);
const MAX_WAIT_S: f64 = 3600.0;
const MIN_SWEPT_ACCOUNTS: usize = 1024;

/// All connections' accounts.
#[derive(Clone, Default)]
pub(super) struct Accounts(Arc<Mutex<Book>>);

#[derive(Default)]
struct Book {
    accounts: HashMap<(QuotaType, QuotaEntity), Arc<Mutex<Account>>>,
    sweep_at: usize,
}

#[derive(Debug)]
struct Account {
    balance_bytes: f64,
    rate: NonZeroU64,
    at: Instant,
}

/// One connection's.
pub(super) struct Meter {
    accounts: Accounts,
    /// What `limits` were looked up for.
    basis: Option<(Weak<AccessControl>, String)>,
    limits: [Option<Limit>; 2],
    pub(super) muted_until: Option<Instant>,
}

type Limit = (NonZeroU64, Arc<Mutex<Account>>);

impl Meter {
    pub(super) fn new(accounts: Accounts) -> Meter {
        Meter { accounts, basis: None, limits: [None, None], muted_until: None }
    }

    /// Precedes each request that is charged.
    pub(super) fn refresh(&mut self, access: &Arc<AccessControl>, user: &str, client_id: &str) {
        if self
            .basis
            .as_ref()
            .is_none_or(|(of, id)| of.as_ptr() != Arc::as_ptr(access) || id != client_id)
        {
            self.limits = [QuotaType::Produce, QuotaType::Fetch].map(|flow| {
                let (rate, sharing) = access.quota_for(flow, user, client_id)?;
                Some((rate, self.accounts.open(flow, sharing, rate)))
            });
            self.basis = Some((Arc::downgrade(access), client_id.to_owned()));
        }
    }

    /// The most to give in one answer.
    pub(super) fn max_bytes(&self, flow: QuotaType) -> i32 {
        let rate = self.limits[flow as usize].as_ref().map(|(rate, _)| rate.get());
        rate.and_then(|rate| rate.try_into().ok()).unwrap_or(i32::MAX)
    }

    /// Returns the throttle time in milliseconds.
    pub(super) fn charge(&mut self, flow: QuotaType, size_bytes: usize) -> i32 {
        let Some((rate, account)) = &self.limits[flow as usize] else { return 0 };
        let now = Instant::now();
        let debt = account.lock().charge(now, *rate, size_bytes);
        self.muted_until = (debt.as_millis() > 0).then(|| now + debt);
        debt.min(MAX_TOLD).as_millis() as i32
    }

    /// The throttle time, if the debt is more than one answer makes. Serving such a client would
    /// reward it for connecting anew.
    pub(super) fn arrears(&mut self, flow: QuotaType) -> Option<i32> {
        let debt_ms = self.charge(flow, 0);
        (f64::from(debt_ms) > BURST_S * 1000.0).then_some(debt_ms)
    }
}

impl Accounts {
    fn open(&self, flow: QuotaType, sharing: QuotaEntity, rate: NonZeroU64) -> Arc<Mutex<Account>> {
        let (mut book, now) = (self.0.lock(), Instant::now());
        if book.accounts.len() >= book.sweep_at {
            // A debt outlives its connections.
            book.accounts.retain(|_, it| Arc::strong_count(it) > 1 || it.lock().is_in_debt(now));
            book.sweep_at = MIN_SWEPT_ACCOUNTS.max(2 * book.accounts.len());
        }
        let new = || Arc::new(Mutex::new(Account { balance_bytes: f64::INFINITY, rate, at: now }));
        book.accounts.entry((flow, sharing)).or_insert_with(new).clone()
    }
}

impl Account {
    /// Returns how long the debt takes to pay. A new rate forgives it.
    fn charge(&mut self, now: Instant, rate: NonZeroU64, size_bytes: usize) -> Duration {
        let each_s = rate.get() as f64;
        let earned = now.saturating_duration_since(self.at).as_secs_f64() * each_s;
        let before =
            if rate == self.rate { self.balance_bytes } else { self.balance_bytes.max(0.0) };
        let balance_bytes = (before + earned).min(each_s * BURST_S) - size_bytes as f64;
        *self = Account { balance_bytes, rate, at: now.max(self.at) };
        Duration::from_secs_f64((-balance_bytes / each_s).clamp(0.0, MAX_WAIT_S))
    }

    fn is_in_debt(&mut self, now: Instant) -> bool {
        !self.charge(now, self.rate, 0).is_zero()
    }
}

#[cfg(test)]
mod tests {
    use millrace_metadata::access::{AccessChange, Quota, QuotaSelector};

    use super::*;

    const RATE: NonZeroU64 = NonZeroU64::new(1000).unwrap();

    #[test]
    fn a_second_can_be_saved_up_and_the_rest_is_waited_for() {
        let start = Instant::now();
        let mut account = Account { balance_bytes: f64::INFINITY, rate: RATE, at: start };
        let steps = [(0, 1000), (0, 500), (500, 250), (100_000, 3000), (100_000, 1 << 30)];
        let waits = steps.map(|(ms, size_bytes)| {
            account.charge(start + Duration::from_millis(ms), RATE, size_bytes).as_millis()
        });
        assert_eq!(waits, [0, 500, 250, 2000, 3_600_000]);
        assert!(account.charge(start, RATE.saturating_add(1), 0).is_zero());
    }

    #[test]
    fn made_up_client_ids_leave_nothing_behind_but_their_debts() {
        let (mut access, accounts) = (AccessControl::default(), Accounts::default());
        let each_id =
            QuotaEntity { user: QuotaSelector::Absent, client_id: QuotaSelector::Default };
        access.apply(AccessChange::SetQuota(each_id, Quota { produce: Some(RATE), fetch: None }));
        let (access, mut meter) = (Arc::new(access), Meter::new(accounts.clone()));
        let mut charge = |id: &str, size_bytes| {
            meter.refresh(&access, "user", id);
            meter.charge(QuotaType::Produce, size_bytes)
        };
        assert_eq!(charge("debtor", 1 << 30), 60_000);
        assert!((0..10_000).all(|n| charge(&n.to_string(), 10) == 0));
        assert!(accounts.0.lock().accounts.len() <= MIN_SWEPT_ACCOUNTS);
        assert_eq!(charge("debtor", 0), 60_000);
        let mut anew = Meter::new(accounts);
        anew.refresh(&access, "user", "debtor");
        assert_eq!(
            [QuotaType::Produce, QuotaType::Fetch].map(|it| anew.arrears(it)),
            [Some(60_000), None]
        );
    }
}
