//! Lets one operator work at a time, among those that share a namespace.
//!
//! Times are each process's own: a Lease has run out when it has not changed for its duration.

use std::time::Duration;

use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use k8s_openapi::jiff::Timestamp;
use kube::api::{ObjectMeta, PostParams};
use kube::{Api, Client};
use tokio::time::{Instant, sleep, timeout, timeout_at};

use crate::objects::OPERATOR_NAME;

const DURATION: Duration = Duration::from_secs(20);
/// The holder stops well before another may start.
const GIVE_UP_AFTER: Duration = Duration::from_secs(14);
const RENEW_INTERVAL: Duration = Duration::from_secs(4);
const POLL_INTERVAL: Duration = Duration::from_secs(1);
const RELEASE_TIMEOUT: Duration = Duration::from_secs(2);

pub(crate) struct Tenure {
    leases: Api<Lease>,
    identity: String,
    /// The Lease's version, and when that was first seen.
    seen: Option<(Option<String>, Instant)>,
}

impl Tenure {
    pub(crate) fn new(client: Client) -> Tenure {
        let host = std::env::var("HOSTNAME").unwrap_or_default();
        let identity = format!("{host}_{:x}", millrace_runtime::random_u64());
        Tenure { leases: Api::default_namespaced(client), identity, seen: None }
    }

    /// Returns when the successful attempt began.
    pub(crate) async fn acquire(&mut self) -> Instant {
        let mut last_obstacle = String::new();
        loop {
            let began = Instant::now();
            let obstacle = match timeout(RENEW_INTERVAL, self.take()).await {
                Ok(Ok(None)) => return began,
                Ok(Ok(Some(holder))) => format!("{holder:?} holds it"),
                Ok(Err(error)) => error.to_string(),
                Err(_) => "the API server does not answer".to_owned(),
            };
            if obstacle != last_obstacle {
                tracing::info!(obstacle, "waiting for the Lease {OPERATOR_NAME}");
                last_obstacle = obstacle;
            }
            sleep(POLL_INTERVAL).await;
        }
    }

    /// Returns when work must stop.
    pub(crate) async fn keep(&mut self, mut renewed: Instant) {
        let mut pause = RENEW_INTERVAL;
        loop {
            let attempt = async {
                sleep(pause).await;
                (Instant::now(), self.take().await)
            };
            match timeout_at(renewed + GIVE_UP_AFTER, attempt).await {
                Ok((began, Ok(None))) => (renewed, pause) = (began, RENEW_INTERVAL),
                Ok((_, Err(_))) => pause = POLL_INTERVAL,
                Ok((_, Ok(Some(_)))) | Err(_) => return,
            }
        }
    }

    /// Saves the next operator the wait.
    pub(crate) async fn release(self) {
        let release = async {
            let mut lease = self.leases.get(OPERATOR_NAME).await.ok()?;
            lease.spec.as_mut()?.holder_identity.take_if(|holder| *holder == self.identity)?;
            self.leases.replace(OPERATOR_NAME, &PostParams::default(), &lease).await.ok()
        };
        _ = timeout(RELEASE_TIMEOUT, release).await;
    }

    /// Waits until some operator renews the Lease, and returns which.
    pub(crate) async fn await_holder(&self) -> kube::Result<String> {
        let read = async || {
            Ok::<_, kube::Error>(self.leases.get_opt(OPERATOR_NAME).await?.and_then(|it| it.spec))
        };
        let first = read().await?;
        loop {
            sleep(POLL_INTERVAL).await;
            let later = read().await?.filter(|it| Some(it) != first.as_ref());
            if let Some(holder) = later.and_then(|it| it.holder_identity) {
                return Ok(holder);
            }
        }
    }

    /// Takes or renews it, or else returns its holder.
    async fn take(&mut self) -> kube::Result<Option<String>> {
        let spec = Some(LeaseSpec {
            holder_identity: Some(self.identity.clone()),
            lease_duration_seconds: Some(DURATION.as_secs() as i32),
            renew_time: Some(MicroTime(Timestamp::now())),
            ..LeaseSpec::default()
        });
        let params = PostParams { dry_run: false, field_manager: Some(OPERATOR_NAME.into()) };
        let Some(lease) = self.leases.get_opt(OPERATOR_NAME).await? else {
            let metadata = ObjectMeta { name: Some(OPERATOR_NAME.into()), ..ObjectMeta::default() };
            return self.leases.create(&params, &Lease { metadata, spec }).await.map(|_| None);
        };
        let version = lease.metadata.resource_version.clone();
        self.seen.take_if(|(seen, _)| *seen != version);
        let (_, since) = self.seen.get_or_insert((version, Instant::now()));
        let holder = lease.spec.and_then(|it| it.holder_identity);
        if holder.as_ref().is_some_and(|it| *it != self.identity) && since.elapsed() < DURATION {
            return Ok(holder);
        }
        // Conditional on the version that was read.
        let lease = Lease { metadata: lease.metadata, spec };
        self.leases.replace(OPERATOR_NAME, &params, &lease).await.map(|_| None)
    }
}
