//! Watching the holder of the term, and deciding when to take over.
//!
//! The store's conditional write makes any takeover safe. These rules make it useful, and keep two
//! coordinators that cannot see each other from taking turns for ever.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use millrace_ids::{BrokerId, Incarnation, Moment, Term};
use millrace_metadata::ClusterState;

use crate::active::STANDBY_WAIT_INTERVALS;
use crate::draft::is_live;
use crate::ledger::{READ_INTERVAL, RETRY_PAUSE};
use crate::placement::members;
use crate::pulse::{CheckNumber, CheckOutcome, MAX_MISSED_CHECKS, Pulse};
use crate::{BrokerInfo, MAX_BROKERS};

/// How long a holder that answers must be the worse placed of the two.
const OUTDONE_INTERVALS: u32 = 3;
/// Long enough for a holder on the far side of a network partition to fence the brokers on this
/// side, which shows in the store that it is at work.
const MINORITY_INTERVALS: u32 = STANDBY_WAIT_INTERVALS + 2 * MAX_MISSED_CHECKS;

#[derive(Debug)]
pub struct StandbyCoordinator {
    address: SocketAddr,
    interval: Duration,
    /// Absent while the store is away.
    stored: Option<Arc<ClusterState>>,
    holder: Option<Holder>,
    /// Where brokers that asked to register listen, which the store may not know.
    applicants: BTreeMap<BrokerId, SocketAddr>,
    step: Step,
    read_due: Moment,
    survey_due: Moment,
}

#[derive(Debug)]
struct Holder {
    /// Random, and new for each claim.
    mark: Incarnation,
    /// Absent if there has been none, or if it is our own: then it is certainly gone.
    address: Option<SocketAddr>,
    pulse: Pulse,
    standing: Option<CoordinatorStatus>,
    /// Its address is no longer among the coordinators'.
    is_unlisted: bool,
    /// Since when the surveys have spoken for a takeover that has to wait.
    challenged: Option<Moment>,
}

#[derive(Debug)]
enum Step {
    Idle,
    Reading,
    Surveying,
    /// The state to take over must be read after the brokers were asked. Otherwise a copy that is
    /// merely newer would look foreign.
    Convinced(Vec<BrokerInfo>),
    Confirming(Vec<BrokerInfo>),
    Confirmed(Vec<BrokerInfo>),
}

/// A coordinator's answer to a check.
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
    /// Answer with [`StandbyCoordinator::handle_read`].
    Read,
    Check(SocketAddr, CheckNumber),
    /// Inspect each for one interval at most, and answer with [`StandbyCoordinator::handle_broker_infos`].
    InspectBrokers(Vec<SocketAddr>),
    /// The last effect.
    TakeOver(Arc<ClusterState>, Vec<BrokerInfo>),
}

impl StandbyCoordinator {
    pub fn new(now: Moment, address: SocketAddr, interval: Duration) -> StandbyCoordinator {
        StandbyCoordinator {
            address,
            interval,
            stored: None,
            holder: None,
            applicants: BTreeMap::new(),
            step: Step::Idle,
            read_due: now,
            survey_due: now,
        }
    }

    pub fn poll(&mut self, now: Moment) -> Option<StandbyEffect> {
        if let Some(Holder { address: Some(address), pulse, .. }) = &mut self.holder
            && let Some(number) = pulse.poll(now)
        {
            return Some(StandbyEffect::Check(*address, number));
        }
        let (step, effect) = match (std::mem::replace(&mut self.step, Step::Idle), &self.stored) {
            (Step::Confirmed(seen), Some(stored)) => {
                (Step::Idle, Some(StandbyEffect::TakeOver(stored.clone(), seen)))
            }
            (Step::Convinced(seen), _) => (Step::Confirming(seen), Some(StandbyEffect::Read)),
            (Step::Idle, _) if now >= self.read_due => (Step::Reading, Some(StandbyEffect::Read)),
            (Step::Idle, Some(stored)) if now >= self.survey_due && self.has_doubts() => {
                let registered = stored.brokers().map(|broker| (broker.id, broker.peer_address));
                let all: BTreeMap<_, _> = registered.chain(self.applicants.clone()).collect();
                (Step::Surveying, Some(StandbyEffect::InspectBrokers(all.into_values().collect())))
            }
            (step, _) => (step, None),
        };
        self.step = step;
        effect
    }

    /// When to poll at the latest.
    pub fn next_poll(&self, now: Moment) -> Moment {
        let checked = self.holder.as_ref().filter(|holder| holder.address.is_some());
        checked.map_or(now + self.interval / 4, |holder| holder.pulse.next_poll())
    }

    /// Whether [`StandbyCoordinator::handle_peers`] could tip the decision.
    pub fn wants_peers(&self) -> bool {
        self.holder.as_ref().is_some_and(|holder| holder.pulse.is_dead() && !holder.is_gone())
    }

    /// `None` if the store could not be read.
    pub fn handle_read(&mut self, now: Moment, stored: Option<Arc<ClusterState>>) {
        let step = std::mem::replace(&mut self.step, Step::Idle);
        self.read_due = now + if stored.is_some() { READ_INTERVAL } else { RETRY_PAUSE };
        self.stored = stored;
        let Some(stored) = &self.stored else {
            return self.holder.iter_mut().for_each(|holder| holder.challenged = None);
        };
        let mark = stored.position().holder;
        if self.holder.as_ref().is_none_or(|holder| holder.mark != mark) {
            self.holder = Some(Holder {
                mark,
                address: stored.coordinator_address().filter(|&at| at != self.address),
                pulse: Pulse::new(now, self.interval),
                standing: None,
                is_unlisted: false,
                challenged: None,
            });
        } else if let Step::Confirming(seen) = step
            && self.has_doubts()
        {
            self.step = Step::Confirmed(seen);
        }
    }

    pub fn handle_check(
        &mut self,
        now: Moment,
        address: SocketAddr,
        number: CheckNumber,
        outcome: CheckOutcome<CoordinatorStatus>,
    ) {
        let Some(holder) = self.holder.as_mut().filter(|h| h.address == Some(address)) else {
            return;
        };
        let outcome = match outcome {
            CheckOutcome::Responded(said) if said.is_active && said.holder == holder.mark => {
                if holder.pulse.is_dead() {
                    holder.challenged = None;
                }
                (holder.standing, holder.is_unlisted) = (Some(said), false);
                outcome
            }
            // The holder has resigned or restarted, or has started a term that we have not read.
            CheckOutcome::Responded(said) => {
                if said.is_active {
                    self.read_due = now;
                }
                CheckOutcome::Refused
            }
            other => other,
        };
        holder.pulse.handle(now, number, &outcome);
        if !self.has_doubts() {
            self.holder.iter_mut().for_each(|holder| holder.challenged = None);
        }
    }

    /// A connection to the holder closed.
    pub fn handle_disconnect(&mut self, now: Moment) {
        self.holder.iter_mut().for_each(|holder| holder.pulse.hurry(now));
    }

    pub fn handle_registering_broker(&mut self, broker: BrokerId, address: SocketAddr) {
        if self.applicants.len() < MAX_BROKERS || self.applicants.contains_key(&broker) {
            self.applicants.insert(broker, address);
        }
    }

    /// Takes the addresses of all coordinators. A list that lacks our own is not believed.
    pub fn handle_peers(&mut self, peers: &[SocketAddr]) {
        if let Some(holder) = &mut self.holder {
            let is_listed = holder.address.is_some_and(|address| peers.contains(&address));
            holder.is_unlisted = peers.contains(&self.address) && !is_listed;
        }
    }

    pub fn handle_broker_infos(&mut self, now: Moment, mut seen: Vec<BrokerInfo>) {
        (self.step, self.survey_due) = (Step::Idle, now + self.interval / 5);
        let Some((holder, stored)) = self.holder.as_mut().zip(self.stored.as_ref()) else { return };
        seen.retain(|sighting| !sighting.is_stranger(stored));
        let Some(intervals) = holder.patience(self.interval, stored, &seen) else {
            holder.challenged = None;
            if !holder.pulse.is_dead() {
                self.survey_due = now + self.interval;
            }
            return;
        };
        if now.since(*holder.challenged.get_or_insert(now)) >= self.interval * intervals {
            self.step = Step::Convinced(seen);
        }
    }

    fn has_doubts(&self) -> bool {
        let Some((holder, stored)) = self.holder.as_ref().zip(self.stored.as_ref()) else {
            return false;
        };
        let falls_short = |standing: CoordinatorStatus| {
            !standing.store_reachable || standing.reachable_brokers < members(stored).count()
        };
        holder.address.is_none()
            || holder.pulse.is_dead()
            || holder.standing.is_some_and(falls_short)
    }
}

impl Holder {
    /// For how many intervals the brokers must say this before a takeover; `None` if it is no cause.
    fn patience(
        &self,
        interval: Duration,
        stored: &ClusterState,
        seen: &[BrokerInfo],
    ) -> Option<u32> {
        if self.address.is_none() {
            return Some(0);
        }
        if !self.pulse.is_dead() {
            return is_outdone(self.standing?, stored, seen).then_some(OUTDONE_INTERVALS);
        }
        // Once the holder's port is closed, one overdue check is confirmation enough.
        let overdue =
            |s: &BrokerInfo| self.pulse.was_refused() && s.since_last_check > interval * 5 / 4;
        let lost = seen.iter().filter(|s| s.coordinator_lost || overdue(s)).count();
        if !seen.is_empty() && lost * 2 <= seen.len() {
            return None;
        }
        let reached: BTreeSet<_> = seen.iter().map(|sighting| sighting.broker).collect();
        let live = stored.brokers().filter(|broker| is_live(stored, broker.id)).count();
        let reached_live = reached.iter().filter(|&&broker| is_live(stored, broker)).count();
        let has_majority = reached.len() * 2 > stored.brokers().count() || reached_live * 2 > live;
        if self.is_gone() || has_majority || stored.id().is_none() {
            return Some(0);
        }
        (reached_live > 0 || (live == 0 && !seen.is_empty())).then_some(MINORITY_INTERVALS)
    }

    fn is_gone(&self) -> bool {
        self.pulse.was_refused() || self.is_unlisted
    }
}

fn is_outdone(holder: CoordinatorStatus, stored: &ClusterState, seen: &[BrokerInfo]) -> bool {
    let is_registered =
        |s: &&BrokerInfo| stored.broker(s.broker).is_some_and(|b| b.incarnation == s.incarnation);
    let reached = || seen.iter().filter(is_registered);
    if !holder.store_reachable {
        return !seen.is_empty() || stored.id().is_none();
    }
    reached().count() > holder.reachable_brokers && reached().any(|s| s.coordinator_lost)
}
