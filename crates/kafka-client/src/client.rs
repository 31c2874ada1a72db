//! The pool of connections to a cluster's brokers, with timeouts and retries.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::select_ok;
use kafka_protocol::messages::FindCoordinatorRequest;
use kafka_protocol::protocol::Request;
use millrace_runtime::{Runtime, TokioRuntime};
use parking_lot::Mutex;

use crate::connection::{Connection, default_versions, timeout_error};
use crate::error::check_code;
use crate::metadata::format_address;
use crate::{Config, Connector, Error, TcpConnector};

/// The `timeout_ms` field of requests, which tells the broker how long it may take.
pub(crate) const BROKER_TIMEOUT_MS: i32 = 20_000;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);
/// The timeout of requests that any broker can serve at once, such as Metadata.
const ANY_BROKER_TIMEOUT: Duration = Duration::from_secs(8);
/// How long a request is retried while a person waits for it, for example during an election.
const RETRY_TIMEOUT: Duration = Duration::from_secs(4);
pub(crate) const RETRY_BACKOFF: Duration = Duration::from_millis(100);

/// A client of one cluster. Clones share their connections.
#[derive(Clone)]
pub struct Client(Arc<Shared>);

struct Shared {
    config: Config,
    runtime: Arc<dyn Runtime>,
    connector: Arc<dyn Connector>,
    /// The connections that have no request in flight, by address.
    idle_connections: Mutex<BTreeMap<String, Vec<Connection>>>,
    /// The addresses of the brokers in the latest Metadata response.
    known_brokers: Mutex<Vec<String>>,
    /// The address of the broker that last served [`Client::call_any_broker`].
    preferred_broker: Mutex<Option<String>>,
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Client").field(&self.0.config.bootstrap_servers).finish()
    }
}

impl Client {
    /// Connects to the cluster. Fails within ten seconds if no bootstrap server responds.
    pub async fn connect(config: Config) -> Result<Client, Error> {
        if config.bootstrap_servers.is_empty() {
            return Err(Error::Invalid("no broker is named".into()));
        }
        let client = Client::new(config);
        client.metadata(Some(&[]), false).await?;
        Ok(client)
    }

    /// Returns a client that uses TCP and the caller's tokio runtime. It connects when it is first
    /// used. `config` must have a bootstrap server.
    pub fn new(config: Config) -> Client {
        Client::with_environment(config, TokioRuntime::current(), Arc::new(TcpConnector))
    }

    /// Like [`Client::new`], but with the given clock, random source and network.
    pub fn with_environment(
        config: Config,
        runtime: Arc<dyn Runtime>,
        connector: Arc<dyn Connector>,
    ) -> Client {
        Client(Arc::new(Shared {
            config,
            runtime,
            connector,
            idle_connections: Mutex::default(),
            known_brokers: Mutex::default(),
            preferred_broker: Mutex::default(),
        }))
    }

    pub(crate) fn runtime(&self) -> &dyn Runtime {
        &*self.0.runtime
    }

    /// Sends `request` to the broker at `address`, and returns the response.
    pub(crate) async fn call<R: Request>(
        &self,
        address: &str,
        request: &R,
    ) -> Result<R::Response, Error> {
        self.call_with_timeout(REQUEST_TIMEOUT, address, request).await
    }

    pub(crate) async fn call_with_timeout<R: Request>(
        &self,
        timeout: Duration,
        address: &str,
        request: &R,
    ) -> Result<R::Response, Error> {
        self.exchange(timeout, default_versions::<R>(), address, request).await
    }

    /// Like [`Client::call`], for a request that is valid in other versions than the default ones.
    pub(crate) async fn call_with_versions<R: Request>(
        &self,
        versions: RangeInclusive<i16>,
        address: &str,
        request: &R,
    ) -> Result<R::Response, Error> {
        self.exchange(REQUEST_TIMEOUT, versions, address, request).await
    }

    /// Sends a request that gets no response, which is a Produce request with `acks=0`.
    pub(crate) async fn send_without_response<R: Request>(
        &self,
        address: &str,
        request: &R,
    ) -> Result<(), Error> {
        let mut connection = self.take_connection(address).await?;
        let send = async {
            let version = connection.negotiate_version::<R>(default_versions::<R>())?;
            connection.send(version, request).await.map(drop)
        };
        let result = self.with_timeout(REQUEST_TIMEOUT, address, send).await;
        self.release_connection(address, connection, result.is_ok());
        result
    }

    /// Returns the first response from any broker. Several brokers may receive the request, so it
    /// must be safe to repeat.
    pub(crate) async fn call_any_broker<R: Request + Sync>(
        &self,
        request: &R,
    ) -> Result<R::Response, Error>
    where
        R::Response: Send,
    {
        let preferred_broker = self.0.preferred_broker.lock().clone();
        if let Some(address) = preferred_broker
            && let Ok(response) =
                self.call_with_timeout(ANY_BROKER_TIMEOUT, &address, request).await
        {
            return Ok(response);
        }
        let mut addresses = self.0.config.bootstrap_servers.clone();
        addresses.extend_from_slice(&self.0.known_brokers.lock());
        addresses.sort();
        addresses.dedup();

        // If all attempts fail, an error such as a wrong password says more than a broker that is down.
        let fatal_error = &Mutex::new(None);
        let attempts = addresses.iter().map(|address| {
            async move {
                let call = self.call(address, request);
                let result = self.with_timeout(ANY_BROKER_TIMEOUT, address, call).await;
                if let Err(error) = &result
                    && !error.is_retriable()
                {
                    *fatal_error.lock() = Some(error.clone());
                }
                Ok((address, result?))
            }
            .boxed()
        });
        match select_ok(attempts).await {
            Ok(((address, response), _other_attempts)) => {
                *self.0.preferred_broker.lock() = Some(address.clone());
                Ok(response)
            }
            Err(last_error) => Err(fatal_error.lock().take().unwrap_or(last_error)),
        }
    }

    /// Returns the address of the group coordinator of `group`.
    pub(crate) async fn find_coordinator(&self, group: &str) -> Result<String, Error> {
        let request = FindCoordinatorRequest::default().with_key(group.to_owned().into());
        let response = self.call_any_broker(&request).await?;
        check_code(response.error_code, response.error_message.as_ref(), || {
            format!("the group {group:?}")
        })?;
        Ok(format_address(&response.host, response.port))
    }

    pub(crate) fn set_known_brokers(&self, addresses: Vec<String>) {
        *self.0.known_brokers.lock() = addresses;
    }

    /// Repeats `attempt` for a few seconds, as long as it fails with a retriable error.
    pub(crate) async fn retry<T, F: Future<Output = Result<T, Error>>>(
        &self,
        mut attempt: impl FnMut() -> F,
    ) -> Result<T, Error> {
        let runtime = self.runtime();
        let deadline = runtime.now() + RETRY_TIMEOUT;
        loop {
            match attempt().await {
                Err(error) if error.is_retriable() && runtime.now() < deadline => {
                    runtime.sleep(RETRY_BACKOFF).await
                }
                result => return result,
            }
        }
    }

    /// Waits for the throttle time of a response. The broker does not read the connection during
    /// that time, so a request that was sent sooner could time out.
    pub(crate) async fn wait_for_throttle(&self, throttle_time_ms: i32) {
        if throttle_time_ms > 0 {
            self.runtime().sleep(Duration::from_millis(throttle_time_ms as u64)).await;
        }
    }

    async fn exchange<R: Request>(
        &self,
        timeout: Duration,
        versions: RangeInclusive<i16>,
        address: &str,
        request: &R,
    ) -> Result<R::Response, Error> {
        let mut connection = self.take_connection(address).await?;
        let call = connection.call_negotiated(versions, request);
        let result = self.with_timeout(timeout, address, call).await;
        self.release_connection(address, connection, result.is_ok());
        result
    }

    async fn with_timeout<T>(
        &self,
        timeout: Duration,
        address: &str,
        call: impl Future<Output = Result<T, Error>>,
    ) -> Result<T, Error> {
        let result = self.runtime().timeout(timeout, call).await;
        result.unwrap_or_else(|_| Err(timeout_error(address)))
    }

    async fn take_connection(&self, address: &str) -> Result<Connection, Error> {
        if let Some(connection) = self.take_idle_connection(address) {
            return Ok(connection);
        }
        Connection::open(address, &self.0.config, self.runtime(), &*self.0.connector).await
    }

    /// Also closes the expired connections that it comes across.
    fn take_idle_connection(&self, address: &str) -> Option<Connection> {
        let now = self.runtime().now();
        let mut idle_connections = self.0.idle_connections.lock();
        let connections = idle_connections.get_mut(address)?;
        loop {
            let connection = connections.pop()?;
            if !connection.is_expired(now) {
                return Some(connection);
            }
        }
    }

    fn release_connection(&self, address: &str, connection: Connection, is_healthy: bool) {
        let mut idle_connections = self.0.idle_connections.lock();
        if is_healthy {
            idle_connections.entry(address.to_owned()).or_default().push(connection);
        } else {
            // The other connections to this broker have most likely failed too.
            idle_connections.remove(address);
        }
    }
}
