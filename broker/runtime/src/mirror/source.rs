//! The client of a mirror's source cluster, whose credentials may be replaced at any time.

use std::fmt;
use std::sync::Arc;

use millrace_ids::{BrokerId, LeaderEpoch, PartitionId};
use millrace_kafka_client::raw::FetchTarget;
use millrace_kafka_client::{Client, Config, Connector, Error, Metadata};
use millrace_metadata::mirror::{Kind, Mirror, Problem};
use millrace_runtime::Runtime;
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::credentials::MirrorCredentials;
use super::throttle::FetchThrottle;

const CLIENT_ID: &str = "millrace-mirror";

/// What a broker needs to reach any mirror's source.
#[derive(Clone, Debug)]
pub(crate) struct SourceAccess {
    pub(crate) broker_id: BrokerId,
    pub(crate) runtime: Arc<dyn Runtime>,
    pub(crate) connector: Arc<dyn Connector>,
    pub(crate) credentials: Option<Arc<dyn MirrorCredentials>>,
}

/// One mirror's source cluster.
pub(super) struct Source {
    access: SourceAccess,
    mirror: Arc<Mirror>,
    cached: Mutex<Option<CachedClient>>,
}

#[derive(Clone)]
struct CachedClient {
    /// The content of the credentials file from which the client was made.
    credentials: Vec<u8>,
    client: Arc<Client>,
}

/// One broker of the source cluster, as a fetcher reaches it.
#[derive(Clone)]
pub(super) struct SourceBroker {
    pub(super) address: String,
    pub(super) client: Arc<Client>,
    pub(super) metadata: Arc<Metadata>,
    pub(super) throttle: Arc<FetchThrottle>,
    /// Notifying this makes the fetcher manager refresh the source's metadata.
    pub(super) metadata_refresh: Arc<Notify>,
}

/// A partition that this broker leads, and the source partition that it is copied from.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct FetchAssignment {
    pub(super) id: PartitionId,
    /// The leader epoch in this cluster. The source's epoch is in `source`.
    pub(super) leader_epoch: LeaderEpoch,
    pub(super) source: FetchTarget,
}

impl fmt::Debug for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Source").field(&self.mirror.bootstrap_servers).finish()
    }
}

impl Source {
    pub(super) fn new(access: SourceAccess, mirror: Arc<Mirror>) -> Source {
        Source { access, mirror, cached: Mutex::default() }
    }

    /// Returns the same client until the credentials change.
    pub(super) async fn client(&self) -> Result<Arc<Client>, Problem> {
        if self.mirror.bootstrap_servers.is_empty() {
            return Err(Kind::Lasting.with_message("the mirror has no bootstrap servers"));
        }
        let SourceAccess { broker_id, runtime, connector, .. } = &self.access;
        let cached = self.cached.lock().clone();
        let credentials = self.read_credentials().await?;
        if let Some(cached) = cached.filter(|cached| cached.credentials == credentials) {
            return Ok(cached.client);
        }
        let mut config = self.load_config().await?;
        // The metadata and the file arrive separately, and one source must not be sent another's password.
        if !config.bootstrap_servers.is_empty()
            && config.bootstrap_servers != self.mirror.bootstrap_servers
        {
            let message = format!("broker {broker_id} has only the credentials for another source");
            return Err(Kind::Passing.with_message(message));
        }
        config.bootstrap_servers = self.mirror.bootstrap_servers.clone();
        config.client_id = CLIENT_ID.into();
        let client = Arc::new(Client::with_environment(config, runtime.clone(), connector.clone()));
        *self.cached.lock() = Some(CachedClient { credentials, client: client.clone() });
        Ok(client)
    }

    async fn read_credentials(&self) -> Result<Vec<u8>, Problem> {
        let Some(store) = self.credential_store()? else { return Ok(Vec::new()) };
        let name = self.mirror.name.clone();
        self.access.runtime.run_blocking(move || store.read(&name)).await.map_err(|cause| {
            let broker_id = self.access.broker_id;
            Kind::Passing.with_message(format!(
                "broker {broker_id} is waiting for the credentials file {cause}"
            ))
        })
    }

    async fn load_config(&self) -> Result<Config, Problem> {
        let Some(store) = self.credential_store()? else { return Ok(Config::default()) };
        let name = self.mirror.name.clone();
        self.access.runtime.run_blocking(move || store.load(&name)).await.map_err(|cause| {
            Kind::Lasting.with_message(format!("the credentials are unusable: {cause}"))
        })
    }

    /// Returns `None` if the mirror needs no credentials.
    fn credential_store(&self) -> Result<Option<Arc<dyn MirrorCredentials>>, Problem> {
        if !self.mirror.has_credentials {
            return Ok(None);
        }
        match &self.access.credentials {
            Some(store) => Ok(Some(store.clone())),
            None => Err(Kind::Lasting.with_message(format!(
                "broker {} has no directory for the source's credentials: start it with --mirror-dir",
                self.access.broker_id
            ))),
        }
    }
}

/// Describes a failed request to the source.
pub(super) fn source_problem(error: &Error) -> Problem {
    problem_kind(error.is_retriable()).with_message(format!("at the source: {error}"))
}

pub(super) fn problem_kind(is_retriable: bool) -> Kind {
    if is_retriable { Kind::Passing } else { Kind::Lasting }
}
