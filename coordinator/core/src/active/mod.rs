//! The coordinator that holds a term.
//!
//! Decisions are made on a draft. One delta at a time goes to the store, holding all that was
//! decided since the one before, and nothing leaves here until the delta behind it has landed.

mod access;
mod alterations;
mod consent;
mod describe;
mod fencing;
mod mirrors;
mod new_topics;
mod reassignments;
mod registration;
mod replicas;
mod spec;
mod topics;

use std::collections::{BTreeMap, VecDeque};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use millrace_cluster::{
    Broker, BrokerId, Change, ClusterId, ClusterState, Delta, Incarnation, Moment, Position,
    Sequence, Spec, Term,
};

use crate::adoption::adopt;
use crate::draft::Draft;
use crate::ledger::{Ledger, Progress};
use crate::log_election::LogElections;
use crate::moves::Moves;
use crate::recovery::{Finding, Recovery};
use crate::transfers::Transfers;
use crate::{
    Answer, History, LogEnd, LogQuery, Refusal, Rejection, Reply, Report, Request, Sighting,
    Ticket, Usage, Write,
};
use fencing::Fencing;
pub(crate) use fencing::STANDBY_WAIT_INTERVALS;

/// [`Active::poll`] is due at least this often.
pub const TICK: Duration = Duration::from_millis(100);
const MAX_HELD_REPLIES: usize = 4096;
const MAX_WARNINGS: usize = 32;
const STORE_AWAY: &str = "the coordinator cannot reach its store";

#[derive(Debug)]
pub struct Active {
    claim: Claim,
    phase: Phase,
    ledger: Ledger,
    draft: Draft,
    recovery: Option<Recovery>,
    /// Brokers with empty volumes that wait for the founding, and when each last asked.
    applicants: BTreeMap<BrokerId, (Broker, Moment)>,
    fencing: Fencing,
    log_elections: LogElections,
    transfers: Transfers,
    moves: Moves,
    mirrors: mirrors::Reports,
    held: VecDeque<(Sequence, Ticket, Result<Answer, Rejection>)>,
    /// Each with the delta that makes it true.
    warnings: VecDeque<(Sequence, String)>,
    /// The first, and their number: a power cut brings one for each partition.
    doubts: Option<(Sequence, String, usize)>,
    effects: VecDeque<Effect>,
}

/// What a coordinator brings to a term.
#[derive(Clone, Debug)]
pub struct Claim {
    /// Random, and new for each claim.
    pub holder: Incarnation,
    /// Random; used if this term founds the cluster.
    pub cluster: ClusterId,
    pub address: SocketAddr,
    pub check_interval: Duration,
    /// What the owner declared, if it is known.
    pub spec: Option<Spec>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    Claiming,
    Holding,
    Resigned,
}

#[derive(Debug)]
#[allow(clippy::large_enum_variant, reason = "each is taken as soon as it is made")]
pub enum Effect {
    /// Answer with [`Active::handle_write`].
    Write(Write),
    /// Answer with [`Active::handle_read`].
    Read,
    /// Check the brokers in this state, and bring their copies up to it. `None` stops both.
    Publish(Option<History>),
    Reply(Ticket, Result<Reply, Rejection>),
    /// Answer with [`Active::handle_logs`], with no logs if it fails.
    QueryLogs(LogQuery),
    /// Answer with [`Active::handle_usage`].
    Measure(BrokerId),
    /// Ask for the broker's copy, and pass any answer to [`Active::handle_sighting`].
    Inspect(SocketAddr),
    /// The spec declared before the state was known does not fit it.
    SpecRefused(Refusal),
    /// The last effect: the store has moved on. Requests still unanswered may have taken effect.
    Resign,
}

impl Active {
    /// Claims the term after `stored`'s, which was read after the brokers in `seen` were asked.
    pub fn claim(
        now: Moment,
        stored: Arc<ClusterState>,
        claim: Claim,
        seen: Vec<Sighting>,
    ) -> Active {
        let term = stored.position().term.next();
        let mut active = Active {
            phase: Phase::Claiming,
            draft: Draft::new(&stored),
            ledger: Ledger::new(now, stored),
            recovery: None,
            applicants: BTreeMap::new(),
            fencing: Fencing::new(claim.check_interval),
            log_elections: LogElections::default(),
            transfers: Transfers::default(),
            moves: Moves::default(),
            mirrors: mirrors::Reports::default(),
            held: VecDeque::new(),
            warnings: VecDeque::new(),
            doubts: None,
            effects: VecDeque::new(),
            claim,
        };
        seen.into_iter().for_each(|sighting| active.handle_sighting(sighting));
        active.draft.change(Change::SetCoordinatorAddress(active.claim.address));
        if active.recovery.is_none() {
            active.apply_declared_spec();
        }
        active.seal(term);
        active
    }

    /// Where the state will stand once the write under way has landed.
    pub fn position(&self) -> Position {
        self.ledger.latest().position()
    }

    pub fn is_store_reachable(&self) -> bool {
        self.ledger.is_reachable
    }

    pub fn poll(&mut self, now: Moment) -> Option<Effect> {
        if self.effects.is_empty() && self.phase != Phase::Resigned {
            // Deciding only between writes keeps an outage of the store from piling up verdicts
            // that are stale by the time it ends.
            if !self.ledger.has_pending() && self.ledger.is_reachable {
                self.decide(now);
            }
            self.effects.extend(self.ledger.poll(now));
        }
        self.effects.pop_front()
    }

    pub fn handle_request(&mut self, now: Moment, ticket: Ticket, request: Request) {
        let is_description = matches!(request, Request::Describe);
        let answer = self.answer(now, request);
        let sequence = self.draft.latest_sequence();
        let stored = self.ledger.stored().position().sequence;
        // Even "nothing to do" or a refusal may rest on a decision that is not stored yet.
        let tells_nothing = matches!(answer, Err(Rejection::NotActive | Rejection::NotYet(_)));
        if is_description || tells_nothing || self.recovery.is_some() || sequence == stored {
            self.reply(ticket, answer);
        } else {
            self.held.push_back((sequence, ticket, answer));
        }
    }

    pub fn handle_report(&mut self, report: Report) {
        report.committed.into_values().for_each(|committed| self.draft.note_committed(committed));
        self.fencing.verdicts.extend(report.verdicts);
    }

    /// A standby checked this coordinator at that moment.
    pub fn handle_standby(&mut self, seen: Moment) {
        self.fencing.standby_seen = Some(seen);
    }

    pub fn handle_logs(&mut self, now: Moment, query: &LogQuery, logs: Vec<LogEnd>) {
        self.log_elections.handle_logs(now, query, logs);
    }

    /// `None` if the broker did not answer.
    pub fn handle_usage(&mut self, now: Moment, broker: BrokerId, usage: Option<Usage>) {
        self.moves.handle_usage(now, broker, usage);
    }

    pub fn handle_sighting(&mut self, sighting: Sighting) {
        if !sighting.is_stranger(self.ledger.stored())
            && let Some(recovery) = self.recovery_for(sighting.copy)
        {
            recovery.handle_sighting(sighting);
        }
    }

    /// `landed` is false for a conflict and a timeout alike.
    pub fn handle_write(&mut self, now: Moment, landed: bool) {
        let progress = self.ledger.handle_write(now, landed);
        self.handle_progress(now, progress);
    }

    /// `None` if the store could not be read.
    pub fn handle_read(&mut self, now: Moment, found: Option<Position>) {
        let progress = self.ledger.handle_read(now, found);
        self.handle_progress(now, progress);
    }

    fn answer(&mut self, now: Moment, request: Request) -> Result<Answer, Rejection> {
        let not_yet = |why: &str| Err(Rejection::NotYet(why.to_owned()));
        let request = match request {
            _ if self.phase != Phase::Holding => return Err(Rejection::NotActive),
            Request::Describe => return Ok(Answer::Description(self.describe())),
            _ if !self.ledger.is_reachable => return not_yet(STORE_AWAY),
            _ if self.held.len() >= MAX_HELD_REPLIES => return not_yet("the coordinator is busy"),
            Request::Register(registration) => return self.register(now, registration),
            Request::ApplySpec(spec) => return Ok(Answer::Spec(self.declare(spec))),
            Request::Recover(consent) => return self.take_consent(now, consent),
            request => request,
        };
        if let Some(what) = self.waiting_for() {
            return not_yet(&what);
        }
        let draft = &mut self.draft;
        match request {
            Request::ProposeInSync(from, proposals) => replicas::propose(draft, from, &proposals),
            Request::ReportFailedReplicas(from, ids) => replicas::fail(draft, from, ids),
            Request::BeginShutdown(from) => replicas::begin_shutdown(draft, from),
            Request::CreateTopics { topics, validate_only } => {
                Ok(Answer::Topics(new_topics::create_all(draft, topics, validate_only)))
            }
            Request::DeleteTopics(ids) => {
                Ok(Answer::Topics(ids.into_iter().map(|id| topics::delete(draft, id)).collect()))
            }
            Request::AlterTopics { alterations, validate_only } => {
                Ok(Answer::Topics(alterations::alter_all(draft, alterations, validate_only)))
            }
            Request::ElectPreferred(ids) => {
                let results = ids.into_iter().map(|id| alterations::elect_preferred(draft, id));
                Ok(Answer::Topics(results.collect()))
            }
            Request::Reassign(all) => Ok(Answer::Topics(reassignments::reassign_all(draft, all))),
            Request::ConfigureBrokers { edits, validate_only } => {
                let configure = |edit| alterations::configure_broker(draft, edit, validate_only);
                Ok(Answer::Topics(edits.into_iter().map(configure).collect()))
            }
            Request::ApplyTopic(topic, owner) => {
                Ok(Answer::Topics(vec![topics::apply(draft, topic, owner)]))
            }
            Request::ReleaseTopic { id, owner, delete } => {
                Ok(Answer::Topics(vec![topics::release(draft, id, &owner, delete)]))
            }
            Request::AlterAccess { edits, validate_only, key } => Ok(access::answer(
                edits.into_iter().map(|it| access::alter(draft, it, validate_only, key)),
            )),
            Request::ApplyUser(user, key) => Ok(access::answer([access::apply(draft, user, key)])),
            Request::ReleaseUser { name, owner } => {
                Ok(access::answer([access::release(draft, name, &owner)]))
            }
            Request::ApplyMirror(mirror) => Ok(access::answer([mirrors::apply(draft, mirror)])),
            Request::RemoveMirror(name) => {
                mirrors::remove(draft, &mut self.mirrors, name);
                Ok(Answer::Done)
            }
            Request::ReportMirror(from, report, ids) => {
                mirrors::take_report(draft, &mut self.mirrors, from, report, ids)?;
                Ok(Answer::Done)
            }
            Request::Describe
            | Request::Register(_)
            | Request::ApplySpec(_)
            | Request::Recover(_) => {
                unreachable!("answered above")
            }
        }
    }

    fn reply(&mut self, ticket: Ticket, answer: Result<Answer, Rejection>) {
        let sequence = self.ledger.stored().position().sequence;
        let reply = answer.map(|answer| Reply { sequence, answer });
        self.effects.push_back(Effect::Reply(ticket, reply));
    }

    fn decide(&mut self, now: Moment) {
        if self.recovery.is_some() {
            return self.recover(now);
        }
        self.fencing.apply(now, &mut self.draft);
        let losses = self.log_elections.conclude(now, &mut self.draft);
        losses.known.into_iter().for_each(|loss| self.warn(self.draft.next_sequence(), loss));
        for doubt in losses.doubted {
            tracing::warn!("{doubt}");
            self.doubts.get_or_insert((self.draft.next_sequence(), doubt, 0)).2 += 1;
        }
        self.transfers.make_due(now, &mut self.draft);
        self.moves.make_due(now, &mut self.draft);
        self.effects.extend(self.moves.poll_measurements(now).into_iter().map(Effect::Measure));
        let queries = self.log_elections.poll_queries(now, self.ledger.stored());
        self.effects.extend(queries.into_iter().map(Effect::QueryLogs));
        if self.draft.has_changes() {
            self.seal(self.draft.position().term);
        }
    }

    fn seal(&mut self, term: Term) {
        let (position, changes) = (self.draft.position(), self.draft.take_changes());
        self.ledger.append(Delta::new(position, term, self.claim.holder, changes));
        self.draft.rebase(self.ledger.latest());
    }

    fn handle_progress(&mut self, now: Moment, progress: Progress) {
        match progress {
            Progress::None => {}
            Progress::Overtaken => {
                self.phase = Phase::Resigned;
                self.effects.push_back(Effect::Resign);
            }
            Progress::Landed => {
                self.phase = Phase::Holding;
                if self.recovery.is_none() {
                    self.publish(now);
                }
            }
        }
    }

    fn publish(&mut self, now: Moment) {
        let stored = self.ledger.stored().clone();
        self.effects.push_back(Effect::Publish(Some(self.ledger.history.clone())));
        let sequence = stored.position().sequence;
        while let Some((_, ticket, answer)) = self.held.pop_front_if(|held| held.0 <= sequence) {
            self.reply(ticket, answer);
        }
        self.log_elections.review(now, &stored);
        self.transfers.review(now, &stored);
        self.moves.review(now, &stored);
    }

    fn warn(&mut self, from: Sequence, warning: String) {
        tracing::warn!("{warning}");
        if self.warnings.len() == MAX_WARNINGS {
            self.warnings.pop_front();
        }
        self.warnings.push_back((from, warning));
    }

    /// The recovery under way, which a foreign `copy` starts.
    fn recovery_for(&mut self, copy: Option<Position>) -> Option<&mut Recovery> {
        // Late answers to inspections must not undo the adoption that they have led to.
        let is_foreign = |copy| self.ledger.history.is_foreign(copy) && !self.ledger.is_replacing();
        if self.recovery.is_none() && copy.is_some_and(is_foreign) {
            tracing::warn!(
                "a broker's copy of the state is not in the store's history: recovering"
            );
            self.recovery = Some(Recovery::new(self.ledger.stored()));
            self.draft = Draft::new(self.ledger.latest());
            (self.log_elections, self.transfers, self.moves) = Default::default();
            self.fencing.verdicts.clear();
            self.applicants.clear();
            self.effects.push_back(Effect::Publish(None));
            for (_, ticket, _) in std::mem::take(&mut self.held) {
                self.reply(ticket, Err(Rejection::NotYet("recovery has begun".to_owned())));
            }
        }
        self.recovery.as_mut()
    }

    fn recover(&mut self, now: Moment) {
        let Some(mut recovery) = self.recovery.take() else { return };
        let stored = self.ledger.stored().clone();
        match recovery.finding(&stored, self.claim.spec.as_ref()) {
            Finding::WaitingFor(_) => {
                self.effects
                    .extend(recovery.poll_inspections(now).into_iter().map(Effect::Inspect));
                self.recovery = Some(recovery);
                return;
            }
            Finding::StoreIsSound => self.publish(now),
            Finding::Adopt(newest) => {
                let Claim { holder, address, .. } = self.claim;
                let adoption = adopt(recovery.evidence(&stored, &newest), holder, address);
                self.warn(Sequence::default(), adoption.warning);
                self.draft = Draft::new(&adoption.state);
                self.ledger.replace(adoption.state, adoption.superseded);
                // Until it lands, the stored state and the draft are of different histories.
                self.phase = Phase::Claiming;
            }
        }
        self.apply_declared_spec();
    }
}
