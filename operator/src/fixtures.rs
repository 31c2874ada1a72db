//! Resources for the unit tests.

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use k8s_openapi::jiff::{SignedDuration, Timestamp};
use kube::{Resource, ResourceExt};
use millrace_crds::{PAUSED_ANNOTATION, StreamCluster, StreamUser};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::Options;
use crate::attachment::ObservedCluster;
use crate::clock::Time;
use crate::condition::Condition;
use crate::coordinator_client::CoordinatorClient;
use crate::objects::ValidatedSpec;
use crate::pki::{CaPurpose, CertificateAuthority, Identity, new_authority};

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
pub(crate) fn authority() -> CertificateAuthority {
    CertificateAuthority::new(
        new_authority("events", CaPurpose::Clients, on(0)).expect("a key"),
        None,
    )
}

pub(crate) fn validate(cluster: &StreamCluster) -> Result<ValidatedSpec<'_>, Condition> {
    ValidatedSpec::new(cluster, &options())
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

/// The cluster, as its topics, users and mirrors observe it once it is ready for them.
pub(crate) fn observed_cluster(mut cluster: StreamCluster) -> ObservedCluster {
    cluster.metadata.generation = Some(1);
    cluster.status.get_or_insert_default().progress.observed_generation = 1;
    let identity = Identity::new(&authority(), on(0)).expect("the authority can sign");
    // A client needs a runtime in order to be created. Plans never send a request with it.
    let runtime = tokio::runtime::Builder::new_current_thread().build().expect("a runtime");
    let _entered = runtime.enter();
    ObservedCluster {
        cluster: Arc::new(cluster),
        coordinator: Some(CoordinatorClient::new(Vec::new(), identity.security)),
        may_place_topics: true,
        sharing_spec: None,
        kept_listeners: None,
        expired_certificate: None,
    }
}

pub(crate) fn paused<K: Resource>(mut resource: K) -> K {
    resource.annotations_mut().insert(PAUSED_ANNOTATION.into(), "true".into());
    resource
}
