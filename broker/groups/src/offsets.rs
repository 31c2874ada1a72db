//! A group's committed offsets.

use std::collections::BTreeMap;

use millrace_cluster::ClusterState;

use crate::record::{Key, Value};
use crate::step::Step;
use crate::{Committed, Named};

#[derive(Debug, Default)]
pub(crate) struct Offsets(pub(crate) BTreeMap<Named, Committed>);

impl Offsets {
    pub(crate) fn commit<W>(
        &mut self,
        step: &mut Step<'_, W>,
        partition: Named,
        committed: Committed,
    ) {
        step.write(Key::Offset(&partition.0, partition.1), Value::Offset(&committed));
        self.0.insert(partition, committed);
    }

    pub(crate) fn delete_if<W>(
        &mut self,
        step: &mut Step<'_, W>,
        mut is_over: impl FnMut(&Named, &Committed) -> bool,
    ) {
        for ((topic, index), _) in
            self.0.extract_if(.., |named, committed| is_over(named, committed))
        {
            step.erase(Key::Offset(&topic, index));
        }
    }
}

impl Committed {
    /// Such an offset must not be taken for one of a later topic of that name.
    pub(crate) fn is_orphaned(&self, (name, _): &Named, state: &ClusterState) -> bool {
        self.topic.map_or_else(|| state.topic_named(name).is_none(), |id| state.is_deleted(id))
    }
}
