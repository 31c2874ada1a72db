//! How a pass ended, in the owner's terms.

use std::time::Duration;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};
use k8s_openapi::jiff::Timestamp;
use kube::runtime::controller::Action;
use kube::{Resource, ResourceExt};
use millrace_crds::PAUSED_ANNOTATION;
use millrace_crds::status::{CommonStatus, READY, RECONCILING, STALLED};

/// An Event's note may be no longer.
const MAX_MESSAGE_BYTES: usize = 1024;
const PAUSED: &str = "Paused";

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Verdict {
    pub state: State,
    pub reason: &'static str,
    /// What is awaited, and what the owner can do.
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
pub(crate) enum Interruption {
    Verdict(Verdict),
    /// Likely to pass, and says nothing about the resource: its status stays as it is.
    Kubernetes(Box<kube::Error>),
}

impl Verdict {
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

    /// Shows this stall in front of whatever else a pass found, unless that is another kind of stall.
    pub(crate) fn over(self, otherwise: Verdict) -> Verdict {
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

    /// The coordinator cannot be watched, so what depends on it is polled.
    pub(crate) fn next_pass(&self, when_ready: Duration) -> Action {
        Action::requeue(match self.state {
            State::Ready => when_ready,
            State::Reconciling if self.is_paused() => when_ready,
            State::Reconciling => Duration::from_secs(1),
            State::Stalled => Duration::from_secs(10),
        })
    }

    /// Writes the three conditions. One whose status stays keeps its transition time.
    pub(crate) fn record(&self, progress: &mut CommonStatus, generation: i64, now: Timestamp) {
        let kinds =
            [(READY, State::Ready), (RECONCILING, State::Reconciling), (STALLED, State::Stalled)];
        let conditions = kinds.map(|(kind, state)| {
            let holds = self.state == state;
            let status = if holds { "True" } else { "False" };
            let unchanged = progress.condition(kind).filter(|old| old.status == status);
            Condition {
                type_: kind.to_owned(),
                status: status.to_owned(),
                reason: self.reason.to_owned(),
                message: if holds || kind == READY { self.message.clone() } else { String::new() },
                observed_generation: Some(generation),
                last_transition_time: unchanged
                    .map_or(Time(now), |old| old.last_transition_time.clone()),
            }
        });
        progress.conditions = conditions.into();
        progress.observed_generation = generation;
    }

    /// Whether this deserves an Event. The steps within one wait do not.
    pub(crate) fn is_news(&self, before: &CommonStatus) -> bool {
        before.condition(READY).is_none_or(|old| {
            old.reason != self.reason
                || (self.state == State::Stalled && old.message != self.message)
        })
    }
}

impl Interruption {
    /// The verdict of a pass, however it ended.
    pub(crate) fn settle(pass: Result<Verdict, Self>) -> Result<Verdict, Box<kube::Error>> {
        match pass {
            Ok(verdict) | Err(Self::Verdict(verdict)) => Ok(verdict),
            Err(Self::Kubernetes(error)) => Err(error),
        }
    }
}

impl From<Verdict> for Interruption {
    fn from(verdict: Verdict) -> Self {
        Self::Verdict(verdict)
    }
}

impl From<kube::Error> for Interruption {
    fn from(error: kube::Error) -> Self {
        match error {
            // Validation, a quota, an admission policy or a missing right: retrying will not help.
            kube::Error::Api(status) if matches!(status.code, 400 | 403 | 422) => {
                let message = format!("Kubernetes refused: {}", status.message);
                Self::Verdict(Verdict::stalled("RefusedByKubernetes", message))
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
        Verdict::waiting("A", "a").record(&mut progress, 1, at(1));
        let first = progress.clone();
        Verdict::waiting("A", "a").record(&mut progress, 1, at(2));
        assert_eq!(progress, first);

        Verdict::stalled("B", "b").record(&mut progress, 2, at(3));
        let seen: Vec<_> = (progress.conditions.iter())
            .map(|it| (&*it.type_, &*it.status, &*it.message, it.last_transition_time.0))
            .collect();
        let expected = [
            (READY, "False", "b", at(1)),
            (RECONCILING, "False", "", at(3)),
            (STALLED, "True", "b", at(3)),
        ];
        assert_eq!((seen, progress.observed_generation), (expected.into(), 2));
    }

    #[test]
    fn news_is_a_new_reason_or_a_new_cause_of_a_stall() {
        for (before, after, is_news) in [
            (Verdict::waiting("A", "pod 0"), Verdict::waiting("A", "pod 1"), false),
            (Verdict::waiting("A", "pod 0"), Verdict::ready("done"), true),
            (Verdict::stalled("B", "one key"), Verdict::stalled("B", "one key"), false),
            (Verdict::stalled("B", "one key"), Verdict::stalled("B", "another"), true),
        ] {
            let mut progress = CommonStatus::default();
            before.record(&mut progress, 1, at(1));
            assert_eq!(after.is_news(&progress), is_news, "{before:?} then {after:?}");
        }
    }

    #[test]
    fn a_long_message_is_cut_between_characters() {
        let message = Verdict::stalled("A", "é".repeat(2000)).message;
        assert!(message.len() <= MAX_MESSAGE_BYTES && message.ends_with("é..."));
    }
}
