//! Memory that all connections share, and the minimum transfer rate of the connections that hold some of it.
//!
//! A `Budget` is a memory limit, a `Reservation` is the part of it that one holder has, and a `Claim` is a
//! request for a reservation that still waits. The minimum transfer rate is called the pace.
//!
//! If clients only waited for memory, a few that send or read nothing could stop all the others. So while a
//! budget is nearly used up, a holder that falls behind loses its connection. The smallest claims are
//! granted first.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use millrace_ids::Moment;
use millrace_runtime::Runtime;
use parking_lot::Mutex;
use tokio::sync::oneshot;

/// A holder keeps pace if it would transfer its whole reservation in this time, which is the default
/// request timeout of clients.
const PACE: Duration = Duration::from_secs(30);
pub(super) const DEFAULT_GRACE: Duration = Duration::from_secs(2);
const RECHECK_INTERVAL: Duration = Duration::from_millis(250);

/// Clones are the same budget.
#[derive(Clone, Debug)]
pub(crate) struct Budget(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    runtime: Arc<dyn Runtime>,
    capacity_bytes: usize,
    /// How far a holder may fall behind the pace.
    grace: Duration,
    ledger: Mutex<Ledger>,
}

#[derive(Debug, Default)]
struct Ledger {
    held_bytes: usize,
    /// The claims that wait, ordered by the magnitude of their size, and then by arrival.
    claims: BTreeMap<(usize, u64), (usize, oneshot::Sender<Reservation>)>,
    arrivals: u64,
}

/// Bytes of a budget. Dropping the reservation returns them.
#[derive(Debug)]
pub(crate) struct Reservation {
    budget: Budget,
    size_bytes: usize,
    /// The holder has fallen behind if it transfers nothing more until then.
    due: Moment,
    /// A reservation from another budget, which is held for as long as this one.
    attached: Option<Box<Reservation>>,
}

/// A place in a budget's queue. Dropping the claim gives the place up.
#[derive(Debug)]
pub(crate) struct Claim(oneshot::Receiver<Reservation>);

impl Budget {
    pub(crate) fn new(runtime: Arc<dyn Runtime>, capacity_bytes: usize, grace: Duration) -> Budget {
        Budget(Arc::new(Shared { runtime, capacity_bytes, grace, ledger: Mutex::default() }))
    }

    #[cfg(test)]
    pub(crate) fn for_test(capacity_bytes: usize) -> Budget {
        Budget::new(millrace_runtime::TokioRuntime::current(), capacity_bytes, DEFAULT_GRACE)
    }

    pub(crate) fn capacity_bytes(&self) -> usize {
        self.0.capacity_bytes
    }

    pub(crate) fn empty_reservation(&self) -> Reservation {
        Reservation {
            budget: self.clone(),
            size_bytes: 0,
            due: self.end_of_grace(),
            attached: None,
        }
    }

    /// Waits for a reservation. The place in the queue is lost if the future is dropped.
    pub(crate) async fn reserve(&self, size_bytes: usize) -> Reservation {
        let mut reservation = self.empty_reservation();
        if reservation.try_grow_to(size_bytes) {
            return reservation;
        }
        self.claim(size_bytes).granted().await
    }

    /// A claim for more than the capacity is granted the whole capacity, so that no claim waits for ever.
    pub(crate) fn claim(&self, size_bytes: usize) -> Claim {
        let size_bytes = size_bytes.min(self.capacity_bytes());
        let (sender, receiver) = oneshot::channel();
        self.update(|ledger| {
            ledger.arrivals += 1;
            let place = (size_bytes.next_power_of_two(), ledger.arrivals);
            ledger.claims.insert(place, (size_bytes, sender));
        });
        Claim(receiver)
    }

    /// Returns how much can be reserved without waiting.
    pub(crate) fn free_bytes(&self) -> usize {
        self.0.ledger.lock().free_bytes(self.capacity_bytes())
    }

    pub(crate) fn held_bytes(&self) -> usize {
        self.0.ledger.lock().held_bytes
    }

    fn end_of_grace(&self) -> Moment {
        self.0.runtime.now() + self.0.grace
    }

    fn is_short(&self) -> bool {
        // An abandoned claim must not count as one that waits.
        self.update(|_| ());
        self.free_bytes() < self.capacity_bytes() / 16
    }

    /// Changes the ledger, and grants the claims that then fit.
    fn update(&self, change: impl FnOnce(&mut Ledger)) {
        let mut guard = self.0.ledger.lock();
        let (ledger, mut granted) = (&mut *guard, Vec::new());
        change(ledger);
        while let Some(first) = ledger.claims.first_entry() {
            let (size_bytes, claimant) = first.get();
            if claimant.is_closed() {
                first.remove();
            } else if ledger.held_bytes + size_bytes <= self.capacity_bytes() {
                ledger.held_bytes += size_bytes;
                granted.push(first.remove());
            } else {
                break;
            }
        }
        // A reservation that nobody takes is dropped below, which needs the lock.
        drop(guard);
        for (size_bytes, claimant) in granted {
            let mut reservation = self.empty_reservation();
            reservation.size_bytes = size_bytes;
            _ = claimant.send(reservation);
        }
    }
}

impl Ledger {
    /// Nothing is free while a claim waits, so that no reservation overtakes the claim.
    fn free_bytes(&self, capacity_bytes: usize) -> usize {
        if self.claims.is_empty() { capacity_bytes.saturating_sub(self.held_bytes) } else { 0 }
    }
}

impl Claim {
    /// The claim keeps its place if the future is dropped.
    pub(crate) async fn granted(&mut self) -> Reservation {
        (&mut self.0).await.expect("the claimant keeps its budget")
    }
}

impl Reservation {
    pub(crate) fn budget(&self) -> &Budget {
        &self.budget
    }

    pub(crate) fn size_bytes(&self) -> usize {
        self.size_bytes
    }

    pub(crate) fn attach(&mut self, other: Reservation) {
        self.attached = Some(Box::new(other));
    }

    /// Releases this reservation, and keeps the one that was attached to it.
    pub(crate) fn into_attached(mut self) -> Option<Reservation> {
        self.attached.take().map(|attached| *attached)
    }

    /// Grows to at least `size_bytes`. Returns `false` if that would mean waiting.
    pub(crate) fn try_grow_to(&mut self, size_bytes: usize) -> bool {
        if size_bytes > self.size_bytes {
            let mut ledger = self.budget.0.ledger.lock();
            if size_bytes - self.size_bytes > ledger.free_bytes(self.budget.capacity_bytes()) {
                return false;
            }
            ledger.held_bytes += size_bytes - self.size_bytes;
            self.size_bytes = size_bytes;
        }
        true
    }

    /// Accounts for memory that is already allocated or freed, and so may overdraw the budget.
    pub(crate) fn resize(&mut self, size_bytes: usize) {
        let old_bytes = std::mem::replace(&mut self.size_bytes, size_bytes);
        if old_bytes != size_bytes {
            self.budget.update(|ledger| {
                ledger.held_bytes = ledger.held_bytes - old_bytes + size_bytes;
            });
        }
    }

    /// Measures the pace from now on, because the client could not use the time until now.
    pub(crate) fn restart_pace(&mut self) {
        self.due = self.budget.end_of_grace();
        if let Some(attached) = &mut self.attached {
            attached.restart_pace();
        }
    }

    pub(crate) fn record_transfer(&mut self, transferred_bytes: usize) {
        if self.size_bytes > 0 {
            let fraction = (transferred_bytes as f64 / self.size_bytes as f64).min(1.0);
            let Shared { runtime, grace, .. } = &*self.budget.0;
            let now = runtime.now();
            self.due = (self.due.max(now) + PACE.mul_f64(fraction)).min(now + *grace);
        }
    }

    /// Completes once the holder has fallen behind while others need the memory.
    pub(crate) async fn stalled(&self) {
        if self.size_bytes == 0 {
            return std::future::pending().await;
        }
        let runtime = &self.budget.0.runtime;
        runtime.sleep_until(self.due).await;
        let delays_others = |reservation: &Reservation| reservation.budget.is_short();
        while !delays_others(self) && !self.attached.as_deref().is_some_and(delays_others) {
            runtime.sleep(RECHECK_INTERVAL).await;
        }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.resize(0);
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    fn poll(claim: &mut Claim) -> Option<Reservation> {
        claim.granted().now_or_never()
    }

    #[tokio::test]
    async fn small_claims_go_first_and_abandoned_ones_hold_nothing() {
        let budget = Budget::for_test(100);
        let mut held = poll(&mut budget.claim(100)).unwrap();
        let [mut large, abandoned, mut first, mut second] =
            [90, 1, 8, 7].map(|size_bytes| budget.claim(size_bytes));
        drop(abandoned);
        held.resize(92);
        assert!(poll(&mut second).is_none());
        drop(poll(&mut first).unwrap());
        assert!(!budget.empty_reservation().try_grow_to(1), "it would overtake a claim");
        drop(second);
        assert!(poll(&mut large).is_none());
        drop(held);
        drop(poll(&mut large).unwrap());
        assert_eq!(budget.free_bytes(), 100);
    }

    #[tokio::test]
    async fn a_claim_beyond_the_capacity_is_granted_when_it_is_alone() {
        let budget = Budget::for_test(100);
        let (held, mut huge) = (poll(&mut budget.claim(1)), budget.claim(1000));
        assert!(poll(&mut huge).is_none());
        drop(held);
        assert_eq!(poll(&mut huge).unwrap().size_bytes(), 100);
    }

    #[tokio::test]
    async fn only_a_holder_that_is_behind_while_others_wait_has_stalled() {
        let budget = Budget::for_test(1000);
        let mut reservation = poll(&mut budget.claim(600)).unwrap();
        reservation.due = Moment::default();
        let has_stalled = async |reservation: &Reservation| {
            budget.0.runtime.timeout(DEFAULT_GRACE / 10, reservation.stalled()).await.is_ok()
        };
        assert!(!has_stalled(&reservation).await);
        let claim = budget.claim(600);
        assert!(has_stalled(&reservation).await);
        assert!(!has_stalled(&budget.empty_reservation()).await);
        reservation.record_transfer(1);
        assert!(has_stalled(&reservation).await, "a trickle is not enough");
        reservation.record_transfer(100);
        assert!(!has_stalled(&reservation).await);
        drop(claim);
        assert!(!budget.is_short());
    }
}
