//! What the operator counts, and what it tells of its resources when it is scraped.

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

/// It outlasts the terms of the Lease, so that no counter falls.
#[derive(Default)]
pub(crate) struct Metrics {
    clusters: Passes,
    mirrors: Passes,
    topics: Passes,
    users: Passes,
    connects: Passes,
    connectors: Passes,
    at_work: Mutex<Weak<Context>>,
}

#[derive(Default)]
pub(crate) struct Passes {
    pub durations: Histogram,
    pub errors: Counter,
}

/// The operator counts as active until this is dropped.
pub(crate) struct Shift(Arc<Metrics>);

/// A kind that has a reconciler.
pub(crate) trait Reconciled:
    Resource<DynamicType = ()> + HasProgress + Clone + 'static
{
    fn passes(metrics: &Metrics) -> &Passes;
}

macro_rules! reconciled {
    ($($kind:ty: $field:ident),*) => {
        $(impl Reconciled for $kind {
            fn passes(metrics: &Metrics) -> &Passes {
                &metrics.$field
            }
        })*
    };
}

reconciled!(StreamCluster: clusters, StreamTopic: topics, StreamUser: users);
reconciled!(StreamMirror: mirrors, StreamConnect: connects, StreamConnector: connectors);

impl Metrics {
    pub(crate) fn begin_shift(self: &Arc<Self>, context: &Arc<Context>) -> Shift {
        *self.at_work.lock() = Arc::downgrade(context);
        Shift(self.clone())
    }

    pub(crate) fn gather(&self) -> Page {
        let (context, mut page) = (self.at_work.lock().upgrade(), Page::default());
        page.gauge(ACTIVE, [], context.is_some().into());
        self.report(context.as_ref().map(|it| &it.clusters), &mut page);
        self.report(context.as_ref().map(|it| &it.mirrors), &mut page);
        self.report(context.as_ref().map(|it| &it.topics), &mut page);
        self.report(context.as_ref().map(|it| &it.users), &mut page);
        self.report(context.as_ref().map(|it| &it.connect.connects), &mut page);
        self.report(context.as_ref().map(|it| &it.connect.connectors), &mut page);
        page
    }

    fn report<K: Reconciled>(&self, cache: Option<&Cache<K>>, page: &mut Page) {
        let (kind, passes) = (K::kind(&()), K::passes(self));
        page.histogram(RECONCILE_DURATION, [&kind], &passes.durations);
        page.counter(RECONCILE_ERRORS, [&kind], passes.errors.get() as f64);
        for name in ["ready", "reconciling", "stalled"] {
            let count = cache.map_or(0, |it| it.filter(|it| status(it) == name).len());
            page.gauge(RESOURCES, [&kind, &name], count as f64);
        }
    }
}

impl Drop for Shift {
    fn drop(&mut self) {
        *self.0.at_work.lock() = Weak::new();
    }
}

/// What was concluded of an earlier spec says nothing of this one.
fn status(resource: &impl Reconciled) -> &'static str {
    let generation = resource.meta().generation.unwrap_or_default();
    let progress = resource.progress().filter(|it| it.observed_generation == generation);
    let holds =
        |kind| progress.and_then(|it| it.condition(kind)).is_some_and(|it| it.status == "True");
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
    use crate::fixtures::{cluster, day};
    use crate::verdict::Verdict;

    #[test]
    fn a_resource_is_counted_by_the_verdict_on_its_present_spec() {
        let mut cluster = cluster(json!({}));
        cluster.metadata.generation = Some(2);
        assert_eq!(status(&cluster), "reconciling");
        for (verdict, generation, expected) in [
            (Verdict::ready(""), 2, "ready"),
            (Verdict::ready(""), 1, "reconciling"),
            (Verdict::waiting("A", ""), 2, "reconciling"),
            (Verdict::stalled("B", ""), 2, "stalled"),
        ] {
            let progress = &mut cluster.status.get_or_insert_default().progress;
            verdict.record(progress, generation, day(0));
            assert_eq!(status(&cluster), expected, "{verdict:?} at {generation}");
        }
    }
}
