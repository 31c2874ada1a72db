//! The outcome of a pass, as the conditions in a resource's status show it.

use std::time::Duration;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{self as meta, Time};
use k8s_openapi::jiff::Timestamp;
use kube::runtime::controller::Action;
use kube::{Resource, ResourceExt};
use millrace_crds::PAUSED_ANNOTATION;
use millrace_crds::status::{CommonStatus, READY, RECONCILING, STALLED};

/// The note of an Event may not be longer than this.
const MAX_MESSAGE_BYTES: usize = 1024;
const PAUSED: &str = "Paused";

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Condition {
    pub state: State,
    pub reason: &'static str,
    /// What the operator is waiting for, and what the user can do.
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum State {
    Ready,
    Reconciling,
    Stalled,
}

/// Why a pass ended early.
#[derive(Debug)]
pub(crate) enum ReconcileError {
    Condition(Condition),
    Kubernetes(TransientError),
}

/// A failed request that says nothing about the resource. The pass is retried, and the status stays
/// as it is.
pub(crate) type TransientError = Box<kube::Error>;

impl Condition {
    pub(crate) fn ready(message: impl Into<String>) -> Self {
        Self::new(State::Ready, "Ready", message.into())
    }

    pub(crate) fn waiting(reason: &'static str, message: impl Into<String>) -> Self {
        Self::new(State::Reconciling, reason, message.into())
    }

    pub(crate) fn stalled(reason: &'static str, message: impl Into<String>) -> Self {
        Self::new(State::Stalled, reason, message.into())
    }

    /// `None` unless the resource's annotation asks for a pause.
    pub(crate) fn paused(resource: &impl Resource) -> Option<Self> {
        let value = resource.annotations().get(PAUSED_ANNOTATION)?;
        let message = format!(
            "The spec is not applied while the annotation {PAUSED_ANNOTATION} is {value:?}."
        );
        value.eq_ignore_ascii_case("true").then(|| Self::waiting(PAUSED, message))
    }

    /// Puts this stall in front of the other condition, unless that is a stall for another reason.
    pub(crate) fn combine_with(self, otherwise: Condition) -> Condition {
        match otherwise.state {
            State::Ready => self,
            State::Stalled if otherwise.reason != self.reason => otherwise,
            State::Reconciling | State::Stalled => Self::new(
                self.state,
                self.reason,
                format!("{} {}", self.message, otherwise.message),
            ),
        }
    }

    /// Puts `stall`, if there is one, in front of this condition. See [`Self::combine_with`].
    pub(crate) fn behind(self, stall: Option<Condition>) -> Condition {
        match stall {
            Some(stall) => stall.combine_with(self),
            None => self,
        }
    }

    pub(crate) fn is_paused(&self) -> bool {
        self.reason == PAUSED
    }

    fn new(state: State, reason: &'static str, mut message: String) -> Self {
        if message.len() > MAX_MESSAGE_BYTES {
            message.truncate(message.floor_char_boundary(MAX_MESSAGE_BYTES - "...".len()));
            message.push_str("...");
        }
        Self { state, reason, message }
    }

    /// The coordinator cannot be watched, so a resource that waits for it is polled.
    pub(crate) fn requeue(&self, when_ready: Duration) -> Action {
        Action::requeue(match self.state {
            State::Ready => when_ready,
            State::Reconciling if self.is_paused() => when_ready,
            State::Reconciling => Duration::from_secs(1),
            State::Stalled => Duration::from_secs(10),
        })
    }

    /// Writes the three conditions, in front of any others. A condition whose status is unchanged
    /// keeps its transition time.
    pub(crate) fn record(&self, progress: &mut CommonStatus, generation: i64, now: Timestamp) {
        let kinds =
            [(READY, State::Ready), (RECONCILING, State::Reconciling), (STALLED, State::Stalled)];
        let conditions = kinds.map(|(kind, state)| {
            let holds = self.state == state;
            let status = if holds { "True" } else { "False" };
            let unchanged = progress.condition(kind).filter(|old| old.status == status);
            meta::Condition {
                type_: kind.to_owned(),
                status: status.to_owned(),
                reason: self.reason.to_owned(),
                message: if holds || kind == READY { self.message.clone() } else { String::new() },
                observed_generation: Some(generation),
                last_transition_time: unchanged
                    .map_or(Time(now), |old| old.last_transition_time.clone()),
            }
        });
        progress.conditions.retain(|old| kinds.iter().all(|(kind, _)| old.type_ != *kind));
        progress.conditions.splice(..0, conditions);
        progress.observed_generation = generation;
    }

    /// Whether this condition deserves an Event. The steps within one wait do not.
    pub(crate) fn needs_event(&self, before: &CommonStatus) -> bool {
        before.condition(READY).is_none_or(|old| {
            old.reason != self.reason
                || (self.state == State::Stalled && old.message != self.message)
        })
    }
}

/// Separates a transient error, which ends the pass, from a condition, which goes into the status.
pub(crate) fn separate_transient<T>(
    result: Result<T, ReconcileError>,
) -> Result<Result<T, Condition>, TransientError> {
    match result {
        Ok(value) => Ok(Ok(value)),
        Err(ReconcileError::Condition(condition)) => Ok(Err(condition)),
        Err(ReconcileError::Kubernetes(error)) => Err(error),
    }
}

impl From<TransientError> for ReconcileError {
    fn from(error: TransientError) -> Self {
        Self::Kubernetes(error)
    }
}

impl From<Condition> for ReconcileError {
    fn from(condition: Condition) -> Self {
        Self::Condition(condition)
    }
}

impl From<kube::Error> for ReconcileError {
    fn from(error: kube::Error) -> Self {
        match error {
            // The cause is validation, a quota, an admission policy or a missing permission.
            // Retrying will not help.
            kube::Error::Api(status) if matches!(status.code, 400 | 403 | 422) => {
                let message = format!("Kubernetes rejected a request: {}", status.message);
                Self::Condition(Condition::stalled("RefusedByKubernetes", message))
            }
            error => Self::Kubernetes(error.into()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(second: i64) -> Timestamp {
        Timestamp::from_second(second).unwrap()
    }

    #[test]
    fn only_a_condition_that_flips_gets_a_new_time() {
        let mut progress = CommonStatus::default();
        Condition::waiting("A", "a").record(&mut progress, 1, at(1));
        let first = progress.clone();
        Condition::waiting("A", "a").record(&mut progress, 1, at(2));
        assert_eq!(progress, first);

        Condition::stalled("B", "b").record(&mut progress, 2, at(3));
        let seen: Vec<_> = (progress.conditions.iter())
            .map(|condition| {
                (
                    &*condition.type_,
                    &*condition.status,
                    &*condition.message,
                    condition.last_transition_time.0,
                )
            })
            .collect();
        let expected = [
            (READY, "False", "b", at(1)),
            (RECONCILING, "False", "", at(3)),
            (STALLED, "True", "b", at(3)),
        ];
        assert_eq!((seen, progress.observed_generation), (expected.into(), 2));
    }

    #[test]
    fn a_new_reason_or_a_new_cause_of_a_stall_gets_an_event() {
        for (before, after, needs_event) in [
            (Condition::waiting("A", "pod 0"), Condition::waiting("A", "pod 1"), false),
            (Condition::waiting("A", "pod 0"), Condition::ready("done"), true),
            (Condition::stalled("B", "one key"), Condition::stalled("B", "one key"), false),
            (Condition::stalled("B", "one key"), Condition::stalled("B", "another"), true),
        ] {
            let mut progress = CommonStatus::default();
            before.record(&mut progress, 1, at(1));
            assert_eq!(after.needs_event(&progress), needs_event, "{before:?} then {after:?}");
        }
    }

    #[test]
    fn a_long_message_is_cut_between_characters() {
        let message = Condition::stalled("A", "é".repeat(2000)).message;
        assert!(message.len() <= MAX_MESSAGE_BYTES && message.ends_with("é..."));
    }
}
