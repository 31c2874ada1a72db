//! Leader election among the operators that share a namespace.
//!
//! Each process uses only its own clock: a Lease has expired when it has not changed for its
//! duration.

use std::time::Duration;

use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use k8s_openapi::jiff::Timestamp;
use kube::api::{ObjectMeta, PostParams};
use kube::{Api, Client};
use tokio::time::{Instant, sleep, timeout, timeout_at};

use crate::objects::OPERATOR_NAME;

const DURATION: Duration = Duration::from_secs(20);
/// The leader stops this long after its last renewal, well before another operator may take over.
const GIVE_UP_AFTER: Duration = Duration::from_secs(14);
const RENEW_INTERVAL: Duration = Duration::from_secs(4);
const POLL_INTERVAL: Duration = Duration::from_secs(1);
const RELEASE_TIMEOUT: Duration = Duration::from_secs(2);

pub(crate) struct LeaderElection {
    leases: Api<Lease>,
    identity: String,
    /// The Lease's resource version, and when this process first saw that version.
    seen: Option<(Option<String>, Instant)>,
}

impl LeaderElection {
    pub(crate) fn new(client: Client) -> LeaderElection {
        let host = std::env::var("HOSTNAME").unwrap_or_default();
        let identity = format!("{host}_{:x}", millrace_runtime::random_u64());
        LeaderElection { leases: Api::default_namespaced(client), identity, seen: None }
    }

    /// Waits until this operator is the leader. Returns the time at which the successful attempt
    /// began.
    pub(crate) async fn acquire(&mut self) -> Instant {
        let mut last_obstacle = String::new();
        loop {
            let began = Instant::now();
            let obstacle = match timeout(RENEW_INTERVAL, self.take()).await {
                Ok(Ok(None)) => return began,
                Ok(Ok(Some(holder))) => format!("{holder:?} holds it"),
                Ok(Err(error)) => error.to_string(),
                Err(_) => "the API server does not respond".to_owned(),
            };
            if obstacle != last_obstacle {
                tracing::info!(obstacle, "waiting for the Lease {OPERATOR_NAME}");
                last_obstacle = obstacle;
            }
            sleep(POLL_INTERVAL).await;
        }
    }

    /// Keeps renewing the Lease, and returns once this operator must stop working.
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

    /// Releases the Lease, so that the next operator need not wait for it to expire.
    pub(crate) async fn release(self) {
        let release = async {
            let mut lease = self.leases.get(OPERATOR_NAME).await.ok()?;
            lease.spec.as_mut()?.holder_identity.take_if(|holder| *holder == self.identity)?;
            self.leases.replace(OPERATOR_NAME, &PostParams::default(), &lease).await.ok()
        };
        _ = timeout(RELEASE_TIMEOUT, release).await;
    }

    /// Waits until some operator renews the Lease, and returns that operator's identity.
    pub(crate) async fn await_holder(&self) -> kube::Result<String> {
        let read = async || {
            Ok::<_, kube::Error>(
                self.leases.get_opt(OPERATOR_NAME).await?.and_then(|lease| lease.spec),
            )
        };
        let first = read().await?;
        loop {
            sleep(POLL_INTERVAL).await;
            let later = read().await?.filter(|spec| Some(spec) != first.as_ref());
            if let Some(holder) = later.and_then(|spec| spec.holder_identity) {
                return Ok(holder);
            }
        }
    }

    /// Acquires or renews the Lease. If another operator holds it, returns that operator's
    /// identity.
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
        let holder = lease.spec.and_then(|spec| spec.holder_identity);
        if holder.as_ref().is_some_and(|holder| *holder != self.identity)
            && since.elapsed() < DURATION
        {
            return Ok(holder);
        }
        // The write is conditional on the resource version that was read.
        let lease = Lease { metadata: lease.metadata, spec };
        self.leases.replace(OPERATOR_NAME, &params, &lease).await.map(|_| None)
    }
}
