//! Dispatches each request, and defers its reply until the decision behind it is stored.

use millrace_ids::Moment;

use super::{ActiveCoordinator, DeferredReply, Phase, STORE_UNREACHABLE};
use crate::admin::{access, alterations, declared_topics, mirrors, reassignments, topics};
use crate::broker_requests;
use crate::object_storage::report_restored;
use crate::request::{
    AdminOutcome, AdminRejection, AdminResult, Rejection, Request, RequestId, Response,
};

const MAX_DEFERRED_REPLIES: usize = 4096;

impl ActiveCoordinator {
    pub fn handle_request(&mut self, now: Moment, id: RequestId, request: Request) {
        let reads_stored_state = matches!(request, Request::Describe | Request::Ping);
        let result = self.respond(now, request);
        // Even "nothing to do" or a permanent rejection may rest on a decision that is not stored.
        let reveals_nothing = matches!(result, Err(Rejection::NotActive | Rejection::Retriable(_)));
        let sequence = self.draft.latest_sequence();
        let is_stored = sequence == self.store.stored().position().sequence;
        if reads_stored_state || reveals_nothing || is_stored || self.recovery.is_some() {
            return self.reply(id, result);
        }
        assert!(
            self.deferred_replies.back().is_none_or(|last| last.sequence <= sequence),
            "deferred replies are in the order of their sequence numbers"
        );
        self.deferred_replies.push_back(DeferredReply { sequence, request: id, result });
    }

    fn respond(&mut self, now: Moment, request: Request) -> Result<Response, Rejection> {
        self.check_available(&request)?;
        let time = self.time_of_day();
        let draft = &mut self.draft;
        match request {
            Request::Describe => Ok(Response::Description(self.describe(now))),
            Request::Ping => Ok(Response::Done),
            Request::SetFinalizeAfter(delay) => {
                self.claim.finalize_after = delay;
                Ok(Response::Done)
            }
            Request::Register(registration) => self.register(now, registration),
            Request::ApplySpec(spec, finalize_after) => {
                self.claim.finalize_after = finalize_after;
                Ok(Response::Spec(self.declare_spec(spec)))
            }
            Request::Recover(admin_override) => self.apply_override(now, admin_override),
            Request::Finalize => self.finalize_on_request(),
            Request::AcknowledgeLosses(ids) => {
                for id in &ids {
                    self.losses.acknowledge(draft, id);
                }
                Ok(Response::Done)
            }
            Request::ReportLostRecords(sender, partition, (start, end)) => {
                broker_requests::check_sender(draft, sender)?;
                self.losses.record_corruption(draft, partition, start..end, time);
                Ok(Response::Done)
            }
            Request::ReportRestored(sender, restored) => report_restored(draft, sender, restored),
            Request::Confirm(confirmation) => self.confirm(confirmation),
            Request::AlterPartition(sender, changes) => {
                broker_requests::alter_partition(draft, sender, &changes)
            }
            Request::ReportFailedReplicas(sender, ids) => {
                broker_requests::report_failed_replicas(draft, sender, ids)
            }
            Request::BeginShutdown(sender) => broker_requests::begin_shutdown(draft, sender),
            Request::CreateTopics { topics, validate_only } => {
                let internal_partitions = self.claim.internal_topic_partitions;
                let results =
                    topics::create_topics(draft, topics, validate_only, internal_partitions);
                admin_results(results)
            }
            Request::DeleteTopics(ids) => {
                admin_results(ids.into_iter().map(|id| topics::delete_topic(draft, id)))
            }
            Request::AlterTopics { alterations, validate_only } => admin_results(
                alterations::alter_topics(draft, &self.broker_reports, alterations, validate_only),
            ),
            Request::ElectPreferred(ids) => admin_results(
                ids.into_iter().map(|id| alterations::elect_preferred_leader(draft, id)),
            ),
            Request::Reassign(requests) => {
                admin_results(reassignments::reassign_partitions(draft, requests))
            }
            Request::ConfigureBrokers { edits, validate_only } => {
                let alter = |edit| alterations::alter_broker_config(draft, edit, validate_only);
                admin_results(edits.into_iter().map(alter))
            }
            Request::ApplyTopic(topic, owner) => {
                let mut result =
                    declared_topics::apply_topic(draft, &self.broker_reports, topic, owner);
                if let Ok(outcome) = &mut result
                    && let Some(topic) = outcome.id.and_then(|id| self.draft.topic(id))
                {
                    outcome.unwritable_partitions = self.count_unwritable(topic);
                }
                admin_results([result])
            }
            Request::ReleaseTopic { id, owner, delete } => {
                admin_results([declared_topics::release_topic(draft, id, &owner, delete)])
            }
            Request::AlterAccess { edits, validate_only, key } => {
                let alter = |edit| access::alter_access(draft, edit, validate_only, key);
                empty_results(edits.into_iter().map(alter))
            }
            Request::ApplyUser(user, key) => empty_results([access::apply_user(draft, user, key)]),
            Request::ReleaseUser { name, owner } => {
                empty_results([access::release_user(draft, name, &owner)])
            }
            Request::ApplyMirror(mirror) => empty_results([mirrors::apply_mirror(draft, mirror)]),
            Request::RemoveMirror(name) => {
                mirrors::remove_mirror(draft, &mut self.mirror_reports, name);
                Ok(Response::Done)
            }
            Request::ReportMirror(sender, report, new_ids) => {
                mirrors::handle_report(draft, &mut self.mirror_reports, sender, report, new_ids)?;
                Ok(Response::Done)
            }
        }
    }

    fn confirm(&mut self, confirmation: String) -> Result<Response, Rejection> {
        let problems = self.bucket.problems(&self.broker_reports, self.store.stored());
        let is_awaited = problems.iter().any(|problem| problem.confirmation == confirmation);
        if confirmation.is_empty() || !(is_awaited || confirmation == self.bucket.confirmation) {
            return Err(Rejection::Permanent(format!(
                "no current problem with object storage has the confirmation {confirmation:?}"
            )));
        }
        tracing::info!(confirmation, "an administrator has confirmed the way out of a problem");
        self.bucket.confirmation = confirmation;
        Ok(Response::Done)
    }

    /// Checks that the coordinator can handle this kind of request now.
    fn check_available(&self, request: &Request) -> Result<(), Rejection> {
        if self.phase != Phase::Holding {
            return Err(Rejection::NotActive);
        }
        // These requests store nothing.
        if matches!(request, Request::Describe | Request::Ping | Request::SetFinalizeAfter(_)) {
            return Ok(());
        }
        if !self.store.is_reachable() {
            return Err(Rejection::Retriable(STORE_UNREACHABLE.to_owned()));
        }
        if self.deferred_replies.len() >= MAX_DEFERRED_REPLIES {
            return Err(Rejection::Retriable("the coordinator is busy".to_owned()));
        }
        // These requests are what a bootstrap or a recovery waits for.
        if matches!(
            request,
            Request::Register(_)
                | Request::ApplySpec(..)
                | Request::Recover(_)
                | Request::Confirm(_)
        ) {
            return Ok(());
        }
        match self.waiting_for() {
            Some(obstacle) => Err(Rejection::Retriable(obstacle)),
            None => Ok(()),
        }
    }
}

fn admin_results(results: impl IntoIterator<Item = AdminResult>) -> Result<Response, Rejection> {
    Ok(Response::AdminResults(results.into_iter().collect()))
}

/// Responds to a request whose items have no topic to describe.
fn empty_results(
    results: impl IntoIterator<Item = Result<(), AdminRejection>>,
) -> Result<Response, Rejection> {
    admin_results(results.into_iter().map(|result| result.map(|()| AdminOutcome::default())))
}
