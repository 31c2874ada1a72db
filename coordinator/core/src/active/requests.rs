//! Passing each request to its decision, and holding the answer back until that is stored.

use millrace_ids::Moment;

use super::{
    ActiveCoordinator, Effect, Phase, STORE_AWAY, access, alterations, mirrors, new_topics,
    reassignments, replicas, topics,
};
use crate::{Rejection, Reply, Request, RequestId, Response};

const MAX_HELD_REPLIES: usize = 4096;

impl ActiveCoordinator {
    pub fn handle_request(&mut self, now: Moment, ticket: RequestId, request: Request) {
        let is_description = matches!(request, Request::Describe | Request::Ping);
        let answer = self.answer(now, request);
        let sequence = self.draft.latest_sequence();
        let stored = self.ledger.stored().position().sequence;
        // Even "nothing to do" or a refusal may rest on a decision that is not stored yet.
        let tells_nothing = matches!(answer, Err(Rejection::NotActive | Rejection::Retriable(_)));
        if is_description || tells_nothing || self.recovery.is_some() || sequence == stored {
            self.reply(ticket, answer);
        } else {
            self.held.push_back((sequence, ticket, answer));
        }
    }

    fn answer(&mut self, now: Moment, request: Request) -> Result<Response, Rejection> {
        let not_yet = |why: &str| Err(Rejection::Retriable(why.to_owned()));
        let request = match request {
            _ if self.phase != Phase::Holding => return Err(Rejection::NotActive),
            Request::Describe => return Ok(Response::Description(self.describe(now))),
            Request::Ping => return Ok(Response::Done),
            Request::SetFinalizeAfter(delay) => {
                self.claim.finalize_after = delay;
                return Ok(Response::Done);
            }
            _ if !self.ledger.is_reachable => return not_yet(STORE_AWAY),
            _ if self.held.len() >= MAX_HELD_REPLIES => return not_yet("the coordinator is busy"),
            Request::Register(registration) => return self.register(now, registration),
            Request::ApplySpec(spec, finalize_after) => {
                self.claim.finalize_after = finalize_after;
                return Ok(Response::Spec(self.declare(spec)));
            }
            Request::Recover(consent) => return self.take_consent(now, consent),
            request => request,
        };
        if let Some(what) = self.waiting_for() {
            return not_yet(&what);
        }
        let time = self.time_of_day();
        let draft = &mut self.draft;
        match request {
            Request::Finalize => self.finalize_now(),
            Request::AcknowledgeLosses(ids) => {
                ids.iter().for_each(|id| self.losses.acknowledge(draft, id));
                Ok(Response::Done)
            }
            Request::ReportLostRecords(from, partition, offsets) => {
                replicas::status_of(draft, from)?;
                self.losses.record_corruption(draft, partition, offsets, time);
                Ok(Response::Done)
            }
            Request::AlterPartition(from, proposals) => replicas::propose(draft, from, &proposals),
            Request::ReportFailedReplicas(from, ids) => replicas::fail(draft, from, ids),
            Request::BeginShutdown(from) => replicas::begin_shutdown(draft, from),
            Request::CreateTopics { topics, validate_only } => {
                Ok(Response::AdminResults(new_topics::create_all(draft, topics, validate_only)))
            }
            Request::DeleteTopics(ids) => Ok(Response::AdminResults(
                ids.into_iter().map(|id| topics::delete(draft, id)).collect(),
            )),
            Request::AlterTopics { alterations, validate_only } => Ok(Response::AdminResults(
                alterations::alter_all(draft, alterations, validate_only),
            )),
            Request::ElectPreferred(ids) => {
                let results = ids.into_iter().map(|id| alterations::elect_preferred(draft, id));
                Ok(Response::AdminResults(results.collect()))
            }
            Request::Reassign(all) => {
                Ok(Response::AdminResults(reassignments::reassign_all(draft, all)))
            }
            Request::ConfigureBrokers { edits, validate_only } => {
                let configure = |edit| alterations::configure_broker(draft, edit, validate_only);
                Ok(Response::AdminResults(edits.into_iter().map(configure).collect()))
            }
            Request::ApplyTopic(topic, owner) => {
                let mut result = topics::apply(draft, topic, owner);
                if let Ok(outcome) = &mut result
                    && let Some(topic) = outcome.id.and_then(|id| self.draft.topic(id))
                {
                    outcome.unwritable_partitions = self.count_unwritable(topic);
                }
                Ok(Response::AdminResults(vec![result]))
            }
            Request::ReleaseTopic { id, owner, delete } => {
                Ok(Response::AdminResults(vec![topics::release(draft, id, &owner, delete)]))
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
                Ok(Response::Done)
            }
            Request::ReportMirror(from, report, ids) => {
                mirrors::take_report(draft, &mut self.mirrors, from, report, ids)?;
                Ok(Response::Done)
            }
            Request::Describe
            | Request::Ping
            | Request::Register(_)
            | Request::ApplySpec(..)
            | Request::SetFinalizeAfter(_)
            | Request::Recover(_) => {
                unreachable!("answered above")
            }
        }
    }

    pub(super) fn reply(&mut self, ticket: RequestId, answer: Result<Response, Rejection>) {
        let sequence = self.ledger.stored().position().sequence;
        let reply = answer.map(|answer| Reply { sequence, response: answer });
        self.effects.push_back(Effect::Reply(ticket, reply));
    }
}
