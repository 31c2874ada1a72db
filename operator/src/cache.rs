//! The resources of one kind, in all the namespaces that the operator serves.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use futures::channel::mpsc::UnboundedSender;
use kube::Resource;
use kube::runtime::reflector::{ObjectRef, Store};

/// The cache lags and starts empty, so a resource that is missing from it may still exist.
pub(crate) struct Cache<K: Resource<DynamicType = ()> + 'static> {
    /// The keys are namespaces. `None` stands for all namespaces.
    parts: BTreeMap<Option<String>, ScopedCache<K>>,
}

/// What one controller watches.
pub(crate) struct ScopedCache<K: Resource<DynamicType = ()> + 'static> {
    pub store: Store<K>,
    pub has_listed: Arc<AtomicBool>,
    /// Triggers a pass. The controller drains this channel into a queue that holds each resource
    /// once.
    pub wake: UnboundedSender<ObjectRef<K>>,
}

impl<K: Resource<DynamicType = ()> + Clone> Cache<K> {
    pub(crate) fn new(parts: impl IntoIterator<Item = (Option<String>, ScopedCache<K>)>) -> Self {
        Self { parts: parts.into_iter().collect() }
    }

    pub(crate) fn covers(&self, namespace: &str) -> bool {
        self.part(namespace).is_some()
    }

    /// Whether the initial list for this namespace has arrived.
    pub(crate) fn has_listed(&self, namespace: &str) -> bool {
        self.part(namespace).is_some_and(|part| part.has_listed.load(Ordering::Acquire))
    }

    pub(crate) fn get(&self, namespace: &str, name: &str) -> Option<Arc<K>> {
        self.part(namespace)?.store.get(&ObjectRef::new(name).within(namespace))
    }

    pub(crate) fn filter(&self, is_wanted: impl Fn(&K) -> bool) -> Vec<Arc<K>> {
        self.parts.values().flat_map(|part| part.store.state_filter(&is_wanted)).collect()
    }

    /// Triggers a pass for each matching resource.
    pub(crate) fn wake(&self, is_wanted: impl Fn(&K) -> bool) {
        for part in self.parts.values() {
            for resource in part.store.state_filter(&is_wanted) {
                // Sending fails only after the controller has stopped.
                _ = part.wake.unbounded_send(ObjectRef::from_obj(&*resource));
            }
        }
    }

    fn part(&self, namespace: &str) -> Option<&ScopedCache<K>> {
        self.parts.get(&None).or_else(|| self.parts.get(&Some(namespace.to_owned())))
    }
}
