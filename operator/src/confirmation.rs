//! The annotation by which a user confirms a change that has stalled.
//!
//! Each value names one change, so the annotation can stay in Git and confirms no later change.

use kube::{Resource, ResourceExt};
use millrace_crds::CONFIRM_ANNOTATION;
use millrace_metadata::access::fingerprint;

use crate::condition::Condition;

pub(crate) const NOT_CONFIRMED: &str = "ChangeNotConfirmed";

pub(crate) fn is_given(resource: &impl Resource, value: &str) -> bool {
    let given = resource.annotations().get(CONFIRM_ANNOTATION);
    given.is_some_and(|given| given.split(',').any(|item| item.trim() == value))
}

/// The part of a message that tells the user how to confirm.
pub(crate) fn instruction(value: &str) -> String {
    format!("set the annotation {CONFIRM_ANNOTATION} to {value:?}")
}

/// A short hash of `text`, which is the same in every release.
pub(crate) fn digest(text: &str) -> String {
    fingerprint(text.as_bytes())[..5].iter().map(|byte| format!("{byte:02x}")).collect()
}

/// The stall for settings that `spec.config` omits. The coordinator gives one sentence for each.
pub(crate) fn omitted_settings(sentences: &[String]) -> Option<Condition> {
    let message = format!("In spec.config, {}.", sentences.join("; "));
    (!sentences.is_empty()).then(|| Condition::stalled(NOT_CONFIRMED, message))
}
