//! Resources for the unit tests.

use std::sync::LazyLock;
use std::time::Duration;

use k8s_openapi::jiff::{SignedDuration, Timestamp};
use millrace_crds::{StreamCluster, StreamUser};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::Options;
use crate::clock::Time;
use crate::objects::Plan;
use crate::pki::{Authority, Purpose, new_authority};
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

pub(crate) fn user(mut spec: Value) -> StreamUser {
    spec["clusterRef"]["name"] = json!("events");
    let metadata = json!({ "name": "alice", "namespace": "shop", "uid": "user-uid" });
    parse(json!({ "metadata": metadata, "spec": spec }))
}

/// Day 0 is today, since rustls checks a certificate against the clock.
pub(crate) fn day(number: u32) -> Timestamp {
    static START: LazyLock<i64> = LazyLock::new(|| Timestamp::now().as_second());
    Timestamp::UNIX_EPOCH + SignedDuration::from_secs(*START + i64::from(number) * 24 * 60 * 60)
}

/// That day, by clocks that agree.
pub(crate) fn on(number: u32) -> Time {
    Time::exactly(day(number))
}

/// One clock shows the first day, and another the second.
pub(crate) fn between(earliest: u32, latest: u32) -> Time {
    Time { earliest: day(earliest), latest: day(latest), confirmed_for: None }
}

/// Made on day 0.
pub(crate) fn authority() -> Authority {
    Authority::new(new_authority("events", Purpose::Clients, on(0)).expect("a key"), None)
}

pub(crate) fn plan(cluster: &StreamCluster) -> Result<Plan<'_>, Verdict> {
    Plan::new(cluster, &options())
}

pub(crate) fn options() -> Options {
    Options {
        image: "millrace:test".into(),
        image_pull_policy: None,
        namespaces: Vec::new(),
        json_logs: false,
        prometheus_namespace: Some("monitoring".into()),
        deletion_grace_period: Duration::from_secs(60),
        metrics_listen: None,
    }
}
