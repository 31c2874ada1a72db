//! The annotation by which an owner confirms a change that has stalled.
//!
//! Each value names one change, so the annotation can stay in Git and confirms no later change.

use kube::{Resource, ResourceExt};
use millrace_crds::CONFIRM_ANNOTATION;
use millrace_metadata::access::fingerprint;

use crate::verdict::Verdict;

pub(crate) const NOT_CONFIRMED: &str = "ChangeNotConfirmed";

pub(crate) fn is_given(resource: &impl Resource, value: &str) -> bool {
    let given = resource.annotations().get(CONFIRM_ANNOTATION);
    given.is_some_and(|given| given.split(',').any(|item| item.trim() == value))
}

/// The words that tell the owner how to confirm.
pub(crate) fn instruction(value: &str) -> String {
    format!("set the annotation {CONFIRM_ANNOTATION} to {value:?}")
}

/// A short name for `text`, which is the same in every release.
pub(crate) fn digest(text: &str) -> String {
    fingerprint(text.as_bytes())[..5].iter().map(|byte| format!("{byte:02x}")).collect()
}

/// For the coordinator's sentences on the settings that `spec.config` omits.
pub(crate) fn omitted_settings(sentences: &[String]) -> Option<Verdict> {
    let message = format!("In spec.config, {}.", sentences.join("; "));
    (!sentences.is_empty()).then(|| Verdict::stalled(NOT_CONFIRMED, message))
}
