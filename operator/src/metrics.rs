//! The operator's counters, and the gauges about its resources that are computed for each scrape.

use std::sync::{Arc, Weak};

use kube::Resource;
use millrace_crds::status::{READY, STALLED};
use millrace_crds::{
    StreamCluster, StreamConnect, StreamConnector, StreamMirror, StreamTopic, StreamUser,
};
use millrace_metrics::catalog::operator::*;
use millrace_metrics::{Counter, Histogram, Page};
use parking_lot::Mutex;

use crate::cache::Cache;
use crate::context::Context;
use crate::report::HasProgress;

/// The metrics outlive each term as leader, so that no counter decreases.
#[derive(Default)]
pub(crate) struct Metrics {
    clusters: ReconcileMetrics,
    mirrors: ReconcileMetrics,
    topics: ReconcileMetrics,
    users: ReconcileMetrics,
    connects: ReconcileMetrics,
    connectors: ReconcileMetrics,
    active_context: Mutex<Weak<Context>>,
}

#[derive(Default)]
pub(crate) struct ReconcileMetrics {
    pub durations: Histogram,
    pub errors: Counter,
}

/// The operator counts as active until this is dropped.
pub(crate) struct ActiveGuard(Arc<Metrics>);

/// A kind that has a reconciler.
pub(crate) trait Reconciled:
    Resource<DynamicType = ()> + HasProgress + Clone + 'static
{
    fn reconcile_metrics(metrics: &Metrics) -> &ReconcileMetrics;
}

macro_rules! reconciled {
    ($($kind:ty: $field:ident),*) => {
        $(impl Reconciled for $kind {
            fn reconcile_metrics(metrics: &Metrics) -> &ReconcileMetrics {
                &metrics.$field
            }
        })*
    };
}

reconciled!(StreamCluster: clusters, StreamTopic: topics, StreamUser: users);
reconciled!(StreamMirror: mirrors, StreamConnect: connects, StreamConnector: connectors);

impl Metrics {
    pub(crate) fn mark_active(self: &Arc<Self>, context: &Arc<Context>) -> ActiveGuard {
        *self.active_context.lock() = Arc::downgrade(context);
        ActiveGuard(self.clone())
    }

    pub(crate) fn gather(&self) -> Page {
        let (context, mut page) = (self.active_context.lock().upgrade(), Page::default());
        page.gauge(ACTIVE, [], context.is_some().into());
        self.report(context.as_ref().map(|context| &context.clusters), &mut page);
        self.report(context.as_ref().map(|context| &context.mirrors), &mut page);
        self.report(context.as_ref().map(|context| &context.topics), &mut page);
        self.report(context.as_ref().map(|context| &context.users), &mut page);
        self.report(context.as_ref().map(|context| &context.connect.connects), &mut page);
        self.report(context.as_ref().map(|context| &context.connect.connectors), &mut page);
        page
    }

    fn report<K: Reconciled>(&self, cache: Option<&Cache<K>>, page: &mut Page) {
        let (kind, reconcile_metrics) = (K::kind(&()), K::reconcile_metrics(self));
        page.histogram(RECONCILE_DURATION, [&kind], &reconcile_metrics.durations);
        page.counter(RECONCILE_ERRORS, [&kind], reconcile_metrics.errors.get() as f64);
        for name in ["ready", "reconciling", "stalled"] {
            let count =
                cache.map_or(0, |cache| cache.filter(|resource| status(resource) == name).len());
            page.gauge(RESOURCES, [&kind, &name], count as f64);
        }
    }
}

impl Drop for ActiveGuard {
    fn drop(&mut self) {
        *self.0.active_context.lock() = Weak::new();
    }
}

/// A condition about an earlier generation says nothing about the current spec.
fn status(resource: &impl Reconciled) -> &'static str {
    let generation = resource.meta().generation.unwrap_or_default();
    let progress =
        resource.progress().filter(|progress| progress.observed_generation == generation);
    let holds = |kind| {
        progress
            .and_then(|progress| progress.condition(kind))
            .is_some_and(|condition| condition.status == "True")
    };
    match (holds(READY), holds(STALLED)) {
        (true, _) => "ready",
        (_, true) => "stalled",
        _ => "reconciling",
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::condition::Condition;
    use crate::fixtures::{cluster, day};

    #[test]
    fn a_resource_is_counted_by_the_verdict_on_its_present_spec() {
        let mut cluster = cluster(json!({}));
        cluster.metadata.generation = Some(2);
        assert_eq!(status(&cluster), "reconciling");
        for (condition, generation, expected) in [
            (Condition::ready(""), 2, "ready"),
            (Condition::ready(""), 1, "reconciling"),
            (Condition::waiting("A", ""), 2, "reconciling"),
            (Condition::stalled("B", ""), 2, "stalled"),
        ] {
            let progress = &mut cluster.status.get_or_insert_default().progress;
            condition.record(progress, generation, day(0));
            assert_eq!(status(&cluster), expected, "{condition:?} at {generation}");
        }
    }
}
