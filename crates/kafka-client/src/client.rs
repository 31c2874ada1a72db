//! Reaching a cluster's brokers.

use std::collections::HashMap;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::select_ok;
use kafka_protocol::messages::FindCoordinatorRequest;
use kafka_protocol::protocol::Request;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout};

use crate::connection::{Connection, silent, spoken};
use crate::error::check;
use crate::metadata::address;
use crate::{Config, Error};

/// What a broker is told that it may take.
pub(crate) const TIMEOUT_MS: i32 = 20_000;
const CALL_TIMEOUT: Duration = Duration::from_secs(30);
/// For what any broker answers at once.
const QUICK_TIMEOUT: Duration = Duration::from_secs(8);
/// How long a call that a person waits for is repeated, as during an election.
const PATIENCE: Duration = Duration::from_secs(4);
pub(crate) const RETRY_PAUSE: Duration = Duration::from_millis(100);

/// Clones share their connections.
#[derive(Clone)]
pub struct Client(Arc<Shared>);

struct Shared {
    config: Config,
    idle: Mutex<HashMap<String, Vec<Connection>>>,
    /// From the latest metadata.
    known: Mutex<Vec<String>>,
    /// Who last answered what any broker could.
    favourite: Mutex<Option<String>>,
}

impl std::fmt::Debug for Client {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Client").field(&self.0.config.bootstrap_servers).finish()
    }
}

impl Client {
    /// Fails within ten seconds if no bootstrap address serves.
    pub async fn connect(config: Config) -> Result<Client, Error> {
        if config.bootstrap_servers.is_empty() {
            return Err(Error::Invalid("no broker is named".into()));
        }
        let client = Client::new(config);
        client.metadata(Some(&[]), false).await?;
        Ok(client)
    }

    /// It connects when it is first used. `config` must name a broker.
    pub fn new(config: Config) -> Client {
        let (idle, known, favourite) = Default::default();
        Client(Arc::new(Shared { config, idle, known, favourite }))
    }

    pub(crate) async fn call<R: Request>(
        &self,
        address: &str,
        request: &R,
    ) -> Result<R::Response, Error> {
        self.call_within(CALL_TIMEOUT, address, request).await
    }

    pub(crate) async fn call_within<R: Request>(
        &self,
        limit: Duration,
        address: &str,
        request: &R,
    ) -> Result<R::Response, Error> {
        self.exchange(limit, spoken::<R>(), address, request).await
    }

    /// For a request that also makes sense in other versions than the usual.
    pub(crate) async fn call_in<R: Request>(
        &self,
        versions: RangeInclusive<i16>,
        address: &str,
        request: &R,
    ) -> Result<R::Response, Error> {
        self.exchange(CALL_TIMEOUT, versions, address, request).await
    }

    /// For a request that gets no answer.
    pub(crate) async fn send<R: Request>(&self, address: &str, request: &R) -> Result<(), Error> {
        let mut connection = self.take(address).await?;
        let sent = timeout(CALL_TIMEOUT, connection.send(request))
            .await
            .unwrap_or_else(|_| Err(silent(address)));
        self.put_back(address, connection, sent)
    }

    /// Only for a request that changes nothing, since it may go to several.
    pub(crate) async fn ask_any<R: Request + Sync>(&self, request: &R) -> Result<R::Response, Error>
    where
        R::Response: Send,
    {
        let favourite = self.0.favourite.lock().clone();
        if let Some(address) = favourite
            && let Ok(answer) = self.call_within(QUICK_TIMEOUT, &address, request).await
        {
            return Ok(answer);
        }
        let mut addresses = [&self.0.config.bootstrap_servers[..], &self.0.known.lock()].concat();
        addresses.sort();
        addresses.dedup();
        // A refusal says more than a broker that is down.
        let refusal = &Mutex::new(None);
        let attempts = addresses.iter().map(|address| {
            async move {
                let asking = timeout(QUICK_TIMEOUT, self.call(address, request)).await;
                let answer = asking.unwrap_or_else(|_| Err(silent(address)));
                if let Some(error) = answer.as_ref().err().filter(|it| !it.is_retriable()) {
                    *refusal.lock() = Some(error.clone());
                }
                Ok((address, answer?))
            }
            .boxed()
        });
        let first =
            select_ok(attempts).await.map_err(|last: Error| refusal.lock().take().unwrap_or(last));
        let ((address, answer), _) = first?;
        *self.0.favourite.lock() = Some(address.clone());
        Ok(answer)
    }

    /// The address of the group's coordinator.
    pub(crate) async fn coordinator(&self, group: &str) -> Result<String, Error> {
        let found = self
            .ask_any(&FindCoordinatorRequest::default().with_key(group.to_owned().into()))
            .await?;
        check(found.error_code, found.error_message.as_ref(), || format!("the group {group:?}"))?;
        Ok(address(&found.host, found.port))
    }

    pub(crate) fn learn(&self, addresses: Vec<String>) {
        *self.0.known.lock() = addresses;
    }

    async fn exchange<R: Request>(
        &self,
        limit: Duration,
        versions: RangeInclusive<i16>,
        address: &str,
        request: &R,
    ) -> Result<R::Response, Error> {
        let mut connection = self.take(address).await?;
        let answer = timeout(limit, connection.call_in(versions, request)).await;
        self.put_back(address, connection, answer.unwrap_or_else(|_| Err(silent(address))))
    }

    async fn take(&self, address: &str) -> Result<Connection, Error> {
        let is_good = |it: &Connection| it.good_until.is_none_or(|until| Instant::now() < until);
        let idle = self
            .0
            .idle
            .lock()
            .get_mut(address)
            .and_then(|all| std::iter::from_fn(|| all.pop()).find(is_good));
        match idle {
            Some(connection) => Ok(connection),
            None => Connection::open(address, &self.0.config).await,
        }
    }

    fn put_back<T>(
        &self,
        address: &str,
        connection: Connection,
        outcome: Result<T, Error>,
    ) -> Result<T, Error> {
        let mut idle = self.0.idle.lock();
        match outcome {
            Ok(_) => idle.entry(address.to_owned()).or_default().push(connection),
            // The others have most likely ended with it.
            Err(_) => _ = idle.remove(address),
        }
        outcome
    }
}

/// Repeats `attempt` for a few seconds, while it fails in a way that passes.
pub(crate) async fn patiently<T, F: Future<Output = Result<T, Error>>>(
    mut attempt: impl FnMut() -> F,
) -> Result<T, Error> {
    let deadline = Instant::now() + PATIENCE;
    loop {
        match attempt().await {
            Err(error) if error.is_retriable() && Instant::now() < deadline => {
                sleep(RETRY_PAUSE).await
            }
            outcome => return outcome,
        }
    }
}

/// Tells of an outage when it has lasted a moment, and of its end.
#[derive(Debug, Default)]
pub(crate) struct Outage {
    since: Option<Instant>,
    is_told: bool,
}

impl Outage {
    pub(crate) fn note(&mut self, error: &Error) {
        let since = *self.since.get_or_insert_with(Instant::now);
        if !self.is_told && since.elapsed() > Duration::from_secs(2) {
            self.is_told = true;
            tracing::warn!("still trying: {}", error.to_string().escape_debug());
        }
    }

    pub(crate) fn end(&mut self) {
        if std::mem::take(self).is_told {
            tracing::info!("going on");
        }
    }
}

/// The broker does not read the connection for that long, and the next request would time out.
pub(crate) async fn sit_out(throttle_ms: i32) {
    if throttle_ms > 0 {
        sleep(Duration::from_millis(throttle_ms as u64)).await;
    }
}
