//! Detects that a cluster or a topic has come back with another id, and therefore without its
//! records.

use kube::Resource;

use crate::condition::Condition;
use crate::confirmation;

pub(crate) const DATA_LOST: &str = "DataLost";

/// The two ids in a resource's status.
pub(crate) struct Ids<'a> {
    pub current: &'a mut Option<String>,
    pub previous: &'a mut Option<String>,
}

impl Ids<'_> {
    /// Records the id that the coordinator reports.
    pub(crate) fn observe(&mut self, id: String) {
        let before = self.current.replace(id.clone());
        let earliest = self.previous.take().or(before);
        *self.previous = earliest.filter(|earliest| *earliest != id);
    }

    /// Keeps the id for comparison while the resource is not attached to its cluster.
    pub(crate) fn detach(&mut self) {
        let current = self.current.take();
        *self.previous = self.previous.take().or(current);
    }

    /// Reports a loss until the resource's annotation confirms it. `noun` is "cluster" or "topic".
    pub(crate) fn report_loss(
        &mut self,
        resource: &impl Resource,
        noun: &str,
    ) -> Option<Condition> {
        let (current, previous) = (self.current.as_ref()?, self.previous.as_ref()?);
        let value = confirmation_value(previous);
        if confirmation::is_given(resource, &value) {
            *self.previous = None;
            return None;
        }
        let message = format!(
            "The {noun} had the id {previous}, and was created again with the id {current}. It \
             serves, but its earlier records are gone. If they cannot be restored, {}.",
            confirmation::instruction(&value)
        );
        Some(Condition::stalled(DATA_LOST, message))
    }
}

/// The annotation value that confirms giving up the data under this id.
pub(crate) fn confirmation_value(id: &str) -> String {
    format!("lost-{id}")
}

#[cfg(test)]
mod tests {
    use kube::ResourceExt;
    use millrace_crds::CONFIRM_ANNOTATION;
    use serde_json::json;

    use super::*;
    use crate::fixtures::cluster;

    #[test]
    fn another_id_is_a_loss_until_it_is_confirmed_or_the_first_id_returns() {
        let mut resource = cluster(json!({}));
        let mut ids = Ids { current: &mut None, previous: &mut None };
        for (id, confirmed, is_lost) in [
            ("a", "", false),
            ("a", "", false),
            ("b", "", true),
            ("c", "lost-b", true),
            ("a", "", false),
            ("d", "other, lost-a", false),
            ("e", "lost-a", true),
        ] {
            resource.annotations_mut().insert(CONFIRM_ANNOTATION.into(), confirmed.into());
            ids.detach();
            assert_eq!(ids.report_loss(&resource, "topic"), None);
            ids.observe(id.to_owned());
            assert_eq!(ids.report_loss(&resource, "topic").is_some(), is_lost, "{id}");
        }
    }
}
