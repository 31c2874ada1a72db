//! Memory that all connections share, and the pace that its holders must keep.
//!
//! Waiting alone would let a few clients that send or read nothing stop all the others. So while a
//! budget is short, a holder that does not move its bytes loses its connection, and the smallest
//! claims are granted first.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep, sleep_until};

/// A holder keeps pace if it would move its whole share in this time: clients' own request timeout.
const PACE: Duration = Duration::from_secs(30);
/// How far a holder may fall behind, unless its budget says otherwise.
pub(super) const GRACE: Duration = Duration::from_secs(2);
const RECHECK_INTERVAL: Duration = Duration::from_millis(250);

#[derive(Clone, Debug)]
pub(crate) struct Budget {
    ledger: Arc<Mutex<Ledger>>,
    capacity_bytes: usize,
    grace: Duration,
}

#[derive(Debug, Default)]
struct Ledger {
    capacity_bytes: usize,
    held_bytes: usize,
    /// By order of magnitude, and then by arrival.
    claims: BTreeMap<(usize, u64), (usize, oneshot::Sender<Share>)>,
    arrivals: u64,
}

/// Dropping it gives its bytes back.
#[derive(Debug)]
pub(crate) struct Share {
    budget: Budget,
    size_bytes: usize,
    due: Instant,
    /// A share of another budget, which is held for as long as this one.
    companion: Option<Box<Share>>,
}

/// A place in the queue, which dropping it gives up.
#[derive(Debug)]
pub(crate) struct Claim(oneshot::Receiver<Share>);

impl Budget {
    pub(crate) fn new(capacity_bytes: usize) -> Budget {
        let ledger = Arc::new(Mutex::new(Ledger { capacity_bytes, ..Ledger::default() }));
        Budget { ledger, capacity_bytes, grace: GRACE }
    }

    pub(super) fn with_grace(self, grace: Duration) -> Budget {
        Budget { grace, ..self }
    }

    pub(crate) fn capacity_bytes(&self) -> usize {
        self.capacity_bytes
    }

    pub(crate) fn empty_share(&self) -> Share {
        Share {
            budget: self.clone(),
            size_bytes: 0,
            due: Instant::now() + self.grace,
            companion: None,
        }
    }

    /// Waits for a share. The place in the queue is lost if the future is dropped.
    pub(crate) async fn acquire(&self, size_bytes: usize) -> Share {
        let mut share = self.empty_share();
        if share.try_cover(size_bytes) { share } else { self.claim(size_bytes).granted().await }
    }

    /// A claim of more than the capacity is given all of it, so that none waits for ever.
    pub(crate) fn claim(&self, size_bytes: usize) -> Claim {
        let size_bytes = size_bytes.min(self.capacity_bytes);
        let (sender, receiver) = oneshot::channel();
        self.change(|ledger| {
            ledger.arrivals += 1;
            let place = (size_bytes.next_power_of_two(), ledger.arrivals);
            ledger.claims.insert(place, (size_bytes, sender));
        });
        Claim(receiver)
    }

    /// What can be had without waiting.
    pub(crate) fn free_bytes(&self) -> usize {
        self.ledger.lock().free_bytes()
    }

    pub(crate) fn held_bytes(&self) -> usize {
        self.ledger.lock().held_bytes
    }

    fn is_short(&self) -> bool {
        self.change(|_| ());
        let ledger = self.ledger.lock();
        ledger.free_bytes() < ledger.capacity_bytes / 16
    }

    /// Makes a change, and grants the claims that then fit.
    fn change(&self, change: impl FnOnce(&mut Ledger)) {
        let mut guard = self.ledger.lock();
        let (ledger, mut granted) = (&mut *guard, Vec::new());
        change(ledger);
        while let Some(first) = ledger.claims.first_entry() {
            let (size_bytes, claimant) = first.get();
            if claimant.is_closed() {
                first.remove();
            } else if ledger.held_bytes + size_bytes <= ledger.capacity_bytes {
                ledger.held_bytes += size_bytes;
                granted.push(first.remove());
            } else {
                break;
            }
        }
        // A share that nobody takes is dropped here, and needs the lock.
        drop(guard);
        for (size_bytes, claimant) in granted {
            let mut share = self.empty_share();
            share.size_bytes = size_bytes;
            _ = claimant.send(share);
        }
    }
}

impl Ledger {
    fn free_bytes(&self) -> usize {
        if self.claims.is_empty() { self.capacity_bytes.saturating_sub(self.held_bytes) } else { 0 }
    }
}

impl Claim {
    /// The place is kept if the future is dropped.
    pub(crate) async fn granted(&mut self) -> Share {
        (&mut self.0).await.expect("the claimant keeps its budget")
    }
}

impl Share {
    pub(crate) fn budget(&self) -> &Budget {
        &self.budget
    }

    pub(crate) fn size_bytes(&self) -> usize {
        self.size_bytes
    }

    pub(crate) fn attach(&mut self, companion: Share) {
        self.companion = Some(Box::new(companion));
    }

    /// Gives this share back, and keeps the one that was attached to it.
    pub(crate) fn into_companion(mut self) -> Option<Share> {
        self.companion.take().map(|companion| *companion)
    }

    /// Grows to at least `size_bytes`, unless that would mean waiting.
    pub(crate) fn try_cover(&mut self, size_bytes: usize) -> bool {
        if size_bytes > self.size_bytes {
            let mut ledger = self.budget.ledger.lock();
            if size_bytes - self.size_bytes > ledger.free_bytes() {
                return false;
            }
            ledger.held_bytes += size_bytes - self.size_bytes;
            self.size_bytes = size_bytes;
        }
        true
    }

    /// For memory that is already taken or freed, so it may overdraw the budget.
    pub(crate) fn resize(&mut self, size_bytes: usize) {
        let old_bytes = std::mem::replace(&mut self.size_bytes, size_bytes);
        if old_bytes != size_bytes {
            self.budget.change(|it| it.held_bytes = it.held_bytes - old_bytes + size_bytes);
        }
    }

    /// The time until now was not the client's to use.
    pub(crate) fn start_pace(&mut self) {
        self.due = Instant::now() + self.budget.grace;
        self.companion.iter_mut().for_each(|companion| companion.start_pace());
    }

    pub(crate) fn note_moved(&mut self, moved_bytes: usize) {
        if self.size_bytes > 0 {
            let part = (moved_bytes as f64 / self.size_bytes as f64).min(1.0);
            let now = Instant::now();
            self.due = (self.due.max(now) + PACE.mul_f64(part)).min(now + self.budget.grace);
        }
    }

    /// Resolves once this holds up others.
    pub(crate) async fn stalled(&self) {
        if self.size_bytes == 0 {
            return std::future::pending().await;
        }
        sleep_until(self.due).await;
        let holds_up_others = |share: &Share| share.budget.is_short();
        while !holds_up_others(self) && !self.companion.as_deref().is_some_and(holds_up_others) {
            sleep(RECHECK_INTERVAL).await;
        }
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.resize(0);
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    fn poll(claim: &mut Claim) -> Option<Share> {
        claim.granted().now_or_never()
    }

    #[test]
    fn small_claims_go_first_and_abandoned_ones_hold_nothing() {
        let budget = Budget::new(100);
        let mut held = poll(&mut budget.claim(100)).unwrap();
        let [mut large, abandoned, mut first, mut second] =
            [90, 1, 8, 7].map(|it| budget.claim(it));
        drop(abandoned);
        held.resize(92);
        assert!(poll(&mut second).is_none());
        drop(poll(&mut first).unwrap());
        assert!(!budget.empty_share().try_cover(1), "it would pass one that waits");
        drop(second);
        assert!(poll(&mut large).is_none());
        drop(held);
        drop(poll(&mut large).unwrap());
        assert_eq!(budget.free_bytes(), 100);
    }

    #[test]
    fn a_claim_beyond_the_capacity_is_granted_when_it_is_alone() {
        let budget = Budget::new(100);
        let (held, mut huge) = (poll(&mut budget.claim(1)), budget.claim(1000));
        assert!(poll(&mut huge).is_none());
        drop(held);
        assert_eq!(poll(&mut huge).unwrap().size_bytes(), 100);
    }

    #[tokio::test]
    async fn only_a_holder_that_is_behind_while_others_wait_has_stalled() {
        let budget = Budget::new(1000);
        let mut share = poll(&mut budget.claim(600)).unwrap();
        share.due -= 2 * GRACE;
        let has_stalled = async |share: &Share| {
            tokio::select! { biased; () = share.stalled() => true, () = sleep(GRACE / 10) => false }
        };
        assert!(!has_stalled(&share).await);
        let claim = budget.claim(600);
        assert!(has_stalled(&share).await);
        assert!(!has_stalled(&budget.empty_share()).await);
        share.note_moved(1);
        assert!(has_stalled(&share).await, "a trickle is not enough");
        share.note_moved(100);
        assert!(!has_stalled(&share).await);
        drop(claim);
        assert!(!budget.is_short());
    }
}
