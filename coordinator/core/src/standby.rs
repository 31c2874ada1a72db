//! Watches the coordinator that holds the term, and decides when to take over.
//!
//! The store's compare-and-swap makes any takeover safe. These rules make a takeover useful, and
//! keep two coordinators that cannot reach each other from taking turns for ever.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use millrace_ids::{BrokerId, Incarnation, Moment, Term};
use millrace_metadata::ClusterState;

use crate::broker_info::BrokerInfo;
use crate::failure_detector::{
    CheckNumber, CheckOutcome, FailureDetector, MAX_MISSED_CHECKS, STANDBY_WAIT_INTERVALS,
};
use crate::limits::MAX_BROKERS;
use crate::queries::{is_live, members};
use crate::store_writer::{READ_INTERVAL, RETRY_BACKOFF};

/// For how many intervals a holder that still responds must be worse connected than this standby.
const WORSE_CONNECTED_INTERVALS: u32 = 3;
/// For how many intervals a standby that reaches only a minority of the brokers waits. In that time
/// a holder on the other side of a network partition fences the brokers on this side, which shows
/// in the store that it is working.
const MINORITY_INTERVALS: u32 = STANDBY_WAIT_INTERVALS + 2 * MAX_MISSED_CHECKS;

#[derive(Debug)]
pub struct StandbyCoordinator {
    address: SocketAddr,
    interval: Duration,
    /// `None` while the store is unavailable.
    stored: Option<Arc<ClusterState>>,
    holder: Option<Holder>,
    /// The addresses of the brokers that have asked to register, which the store may not know.
    registering_brokers: BTreeMap<BrokerId, SocketAddr>,
    step: Step,
    next_read: Moment,
    next_inspection: Moment,
}

/// The coordinator that holds the stored term.
#[derive(Debug)]
struct Holder {
    /// The id is random, and new for each claim of a term.
    id: Incarnation,
    /// `None` if there has been no holder, or if it had this standby's own address. In both cases
    /// no holder is running.
    address: Option<SocketAddr>,
    detector: FailureDetector,
    status: Option<CoordinatorStatus>,
    /// The holder's address is no longer among the coordinators' addresses.
    is_unlisted: bool,
    /// Since when every inspection of the brokers has supported a takeover.
    takeover_supported_since: Option<Moment>,
}

/// The steps of a takeover. The state to take over must be read after the brokers were inspected,
/// or else an image that is merely newer would look like one from an unknown history.
#[derive(Debug)]
enum Step {
    Idle,
    Reading,
    Inspecting,
    NeedsFinalRead(Vec<BrokerInfo>),
    FinalRead(Vec<BrokerInfo>),
    ReadyToTakeOver(Vec<BrokerInfo>),
}

/// A coordinator's response to a health check.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CoordinatorStatus {
    pub term: Term,
    pub holder: Incarnation,
    pub is_active: bool,
    pub reachable_brokers: usize,
    pub store_reachable: bool,
}

#[derive(Debug)]
pub enum StandbyEffect {
    /// Read the store, and pass the result to [`StandbyCoordinator::handle_read`].
    Read,
    /// Check the holder, and pass any outcome to [`StandbyCoordinator::handle_check`].
    Check(SocketAddr, CheckNumber),
    /// Inspect these brokers for at most one interval, and pass their responses to
    /// [`StandbyCoordinator::handle_broker_infos`].
    InspectBrokers(Vec<SocketAddr>),
    /// Claim the term after this state's. This is the last effect.
    TakeOver(Arc<ClusterState>, Vec<BrokerInfo>),
}

impl StandbyCoordinator {
    pub fn new(now: Moment, address: SocketAddr, interval: Duration) -> StandbyCoordinator {
        StandbyCoordinator {
            address,
            interval,
            stored: None,
            holder: None,
            registering_brokers: BTreeMap::new(),
            step: Step::Idle,
            next_read: now,
            next_inspection: now,
        }
    }

    pub fn poll(&mut self, now: Moment) -> Option<StandbyEffect> {
        if let Some(Holder { address: Some(address), detector, .. }) = &mut self.holder
            && let Some(number) = detector.poll(now)
        {
            return Some(StandbyEffect::Check(*address, number));
        }
        match (std::mem::replace(&mut self.step, Step::Idle), &self.stored) {
            (Step::ReadyToTakeOver(brokers), Some(stored)) => {
                Some(StandbyEffect::TakeOver(stored.clone(), brokers))
            }
            (Step::NeedsFinalRead(brokers), _) => {
                self.step = Step::FinalRead(brokers);
                Some(StandbyEffect::Read)
            }
            (Step::Idle, _) if now >= self.next_read => {
                self.step = Step::Reading;
                Some(StandbyEffect::Read)
            }
            (Step::Idle, Some(stored)) if now >= self.next_inspection && self.suspects_holder() => {
                let registered = stored.brokers().map(|broker| (broker.id, broker.peer_address));
                let mut addresses: BTreeMap<_, _> = registered.collect();
                addresses.extend(&self.registering_brokers);
                self.step = Step::Inspecting;
                Some(StandbyEffect::InspectBrokers(addresses.into_values().collect()))
            }
            (step, _) => {
                self.step = step;
                None
            }
        }
    }

    /// Returns when to poll at the latest.
    pub fn next_poll(&self, now: Moment) -> Moment {
        match &self.holder {
            Some(Holder { address: Some(_), detector, .. }) => detector.next_poll(),
            _ => now + self.interval / 4,
        }
    }

    /// Returns whether [`StandbyCoordinator::handle_peers`] could change the decision.
    pub fn wants_peers(&self) -> bool {
        self.holder.as_ref().is_some_and(|holder| holder.detector.is_dead() && !holder.is_gone())
    }

    /// `stored` is `None` if the store could not be read.
    pub fn handle_read(&mut self, now: Moment, stored: Option<Arc<ClusterState>>) {
        let step = std::mem::replace(&mut self.step, Step::Idle);
        assert!(matches!(step, Step::Reading | Step::FinalRead(_)), "each read has one result");
        self.next_read = now + if stored.is_some() { READ_INTERVAL } else { RETRY_BACKOFF };
        self.stored = stored;
        let Some(stored) = &self.stored else { return self.reset_takeover_timer() };
        let id = stored.position().holder;
        if self.holder.as_ref().is_none_or(|holder| holder.id != id) {
            self.holder = Some(Holder {
                id,
                address: stored.coordinator_address().filter(|&address| address != self.address),
                detector: FailureDetector::new(now, self.interval),
                status: None,
                is_unlisted: false,
                takeover_supported_since: None,
            });
        } else if let Step::FinalRead(brokers) = step
            && self.suspects_holder()
        {
            self.step = Step::ReadyToTakeOver(brokers);
        }
    }

    pub fn handle_check(
        &mut self,
        now: Moment,
        address: SocketAddr,
        number: CheckNumber,
        outcome: CheckOutcome<CoordinatorStatus>,
    ) {
        let holder = self.holder.as_mut().filter(|holder| holder.address == Some(address));
        let Some(holder) = holder else { return };
        let outcome = match outcome {
            CheckOutcome::Responded(status) if status.is_active && status.holder == holder.id => {
                if holder.detector.is_dead() {
                    holder.takeover_supported_since = None;
                }
                holder.status = Some(status);
                holder.is_unlisted = false;
                outcome
            }
            // The holder has resigned or restarted, or has started a term that we have not read.
            CheckOutcome::Responded(status) => {
                if status.is_active {
                    self.next_read = now;
                }
                CheckOutcome::Refused
            }
            failure => failure,
        };
        holder.detector.handle_outcome(now, number, &outcome);
        if !self.suspects_holder() {
            self.reset_takeover_timer();
        }
    }

    /// Handles a closed connection to the holder.
    pub fn handle_disconnect(&mut self, now: Moment) {
        if let Some(holder) = &mut self.holder {
            holder.detector.handle_disconnect(now);
        }
    }

    pub fn handle_registering_broker(&mut self, broker: BrokerId, address: SocketAddr) {
        let brokers = &mut self.registering_brokers;
        if brokers.len() < MAX_BROKERS || brokers.contains_key(&broker) {
            brokers.insert(broker, address);
        }
    }

    /// Takes the addresses of all coordinators. A list that lacks our own address is out of date.
    pub fn handle_peers(&mut self, peers: &[SocketAddr]) {
        if let Some(holder) = &mut self.holder {
            let is_listed = holder.address.is_some_and(|address| peers.contains(&address));
            holder.is_unlisted = peers.contains(&self.address) && !is_listed;
        }
    }

    pub fn handle_broker_infos(&mut self, now: Moment, mut brokers: Vec<BrokerInfo>) {
        let step = std::mem::replace(&mut self.step, Step::Idle);
        assert!(matches!(step, Step::Inspecting), "each inspection has one result");
        self.next_inspection = now + self.interval / 5;
        let Some((holder, stored)) = self.holder.as_mut().zip(self.stored.as_ref()) else { return };
        brokers.retain(|info| !info.has_unusable_volume(stored));
        let Some(intervals) = holder.takeover_delay(self.interval, stored, &brokers) else {
            holder.takeover_supported_since = None;
            if !holder.detector.is_dead() {
                self.next_inspection = now + self.interval;
            }
            return;
        };
        let since = *holder.takeover_supported_since.get_or_insert(now);
        if now.since(since) >= self.interval * intervals {
            self.step = Step::NeedsFinalRead(brokers);
        }
    }

    /// Returns whether the holder is dead, or fails to reach the store or some of the brokers.
    fn suspects_holder(&self) -> bool {
        let Some((holder, stored)) = self.holder.as_ref().zip(self.stored.as_ref()) else {
            return false;
        };
        let is_impaired = |status: CoordinatorStatus| {
            !status.store_reachable || status.reachable_brokers < members(stored).count()
        };
        holder.address.is_none()
            || holder.detector.is_dead()
            || holder.status.is_some_and(is_impaired)
    }

    fn reset_takeover_timer(&mut self) {
        if let Some(holder) = &mut self.holder {
            holder.takeover_supported_since = None;
        }
    }
}

impl Holder {
    /// Returns for how many intervals the brokers must keep responding like this before a takeover.
    /// `None` means that their responses are no reason to take over.
    fn takeover_delay(
        &self,
        interval: Duration,
        stored: &ClusterState,
        brokers: &[BrokerInfo],
    ) -> Option<u32> {
        if self.address.is_none() {
            return Some(0);
        }
        if !self.detector.is_dead() {
            let is_worse_connected = is_worse_connected(self.status?, stored, brokers);
            return is_worse_connected.then_some(WORSE_CONNECTED_INTERVALS);
        }
        // Once the holder's port is closed, one overdue check at a broker is confirmation enough.
        let has_lost_holder = |info: &&BrokerInfo| {
            info.coordinator_lost
                || (self.detector.was_refused() && info.since_last_check > interval * 5 / 4)
        };
        if !brokers.is_empty()
            && brokers.iter().filter(has_lost_holder).count() * 2 <= brokers.len()
        {
            return None;
        }
        let reached: BTreeSet<_> = brokers.iter().map(|info| info.broker).collect();
        let live = stored.brokers().filter(|broker| is_live(stored, broker.id)).count();
        let reached_live = reached.iter().filter(|&&broker| is_live(stored, broker)).count();
        let has_majority = reached.len() * 2 > stored.brokers().count() || reached_live * 2 > live;
        if self.is_gone() || has_majority || stored.id().is_none() {
            return Some(0);
        }
        let reaches_any = reached_live > 0 || (live == 0 && !brokers.is_empty());
        reaches_any.then_some(MINORITY_INTERVALS)
    }

    /// Returns whether the holder's process is known to have ended.
    fn is_gone(&self) -> bool {
        self.detector.was_refused() || self.is_unlisted
    }
}

/// Returns whether the holder cannot reach the store, or reaches fewer brokers than this standby.
fn is_worse_connected(
    holder: CoordinatorStatus,
    stored: &ClusterState,
    brokers: &[BrokerInfo],
) -> bool {
    if !holder.store_reachable {
        return !brokers.is_empty() || stored.id().is_none();
    }
    let is_registered = |info: &&BrokerInfo| {
        stored.broker(info.broker).is_some_and(|broker| broker.incarnation == info.incarnation)
    };
    let reached = || brokers.iter().filter(is_registered);
    reached().count() > holder.reachable_brokers && reached().any(|info| info.coordinator_lost)
}
