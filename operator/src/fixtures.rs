//! Resources for the unit tests.

use millrace_crds::StreamCluster;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::Options;
use crate::objects::Plan;
use crate::verdict::Verdict;

pub(crate) fn parse<T: DeserializeOwned>(value: Value) -> T {
    serde_json::from_value(value).expect("a fixture is well formed")
}

pub(crate) fn cluster(spec: Value) -> StreamCluster {
    let labels = json!({ "app.kubernetes.io/instance": "some-gitops-app" });
    parse(json!({
        "metadata": { "name": "events", "namespace": "shop", "uid": "cluster-uid", "labels": labels },
        "spec": spec,
    }))
}

pub(crate) fn plan(cluster: &StreamCluster) -> Result<Plan<'_>, Verdict> {
    let options = Options {
        image: "millrace:test".into(),
        image_pull_policy: None,
        namespaces: Vec::new(),
        metrics_listen: None,
    };
    Plan::new(cluster, &options)
}
