//! The way to a mirror's source, with credentials that may be replaced at any time.

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;

use millrace_ids::BrokerId;
use millrace_kafka_client::{Client, Config, Error};
use millrace_metadata::mirror::{Kind, Mirror, Problem, credentials_file};
use parking_lot::Mutex;

use crate::disk::unblock;

const CLIENT_ID: &str = "millrace-mirror";

pub(super) struct Source {
    broker: BrokerId,
    mirror: Arc<Mirror>,
    folder: Option<PathBuf>,
    /// With the content of the file that it was made from.
    latest: Mutex<Option<(Vec<u8>, Arc<Client>)>>,
}

impl fmt::Debug for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Source").field(&self.mirror.bootstrap_servers).finish()
    }
}

impl Source {
    pub(super) fn new(broker: BrokerId, mirror: Arc<Mirror>, folder: Option<PathBuf>) -> Source {
        Source { broker, mirror, folder, latest: Mutex::default() }
    }

    /// The same one, until the credentials change.
    pub(super) async fn client(&self) -> Result<Arc<Client>, Problem> {
        let known = self.latest.lock().clone();
        let (content, config) = match self.file()? {
            None => (Vec::new(), known.is_none().then(Config::default)),
            Some(file) => {
                let (broker, before) = (self.broker, known.as_ref().map(|it| it.0.clone()));
                unblock(move || read(broker, file, before)).await?
            }
        };
        let Some(mut config) = config else { return Ok(known.expect("it has not changed").1) };
        // The state and the file travel apart, and one source must not be shown another's password.
        if !config.bootstrap_servers.is_empty()
            && config.bootstrap_servers != self.mirror.bootstrap_servers
        {
            let message =
                format!("broker {} has only the credentials for another source", self.broker);
            return Err(Kind::Passing.with_message(message));
        }
        (config.bootstrap_servers, config.client_id) =
            (self.mirror.bootstrap_servers.clone(), CLIENT_ID.into());
        let client = Arc::new(Client::new(config));
        *self.latest.lock() = Some((content, client.clone()));
        Ok(client)
    }

    fn file(&self) -> Result<Option<PathBuf>, Problem> {
        match &self.folder {
            _ if self.mirror.bootstrap_servers.is_empty() => {
                Err(Kind::Lasting.with_message("no source is named"))
            }
            _ if !self.mirror.has_credentials => Ok(None),
            Some(folder) => Ok(Some(folder.join(credentials_file(&self.mirror.name)))),
            None => Err(Kind::Lasting.with_message(format!(
                "broker {} has no folder for the source's credentials: pass it --mirror-dir",
                self.broker
            ))),
        }
    }
}

/// The file's content, and its meaning unless it is as `before`.
fn read(
    broker: BrokerId,
    file: PathBuf,
    before: Option<Vec<u8>>,
) -> Result<(Vec<u8>, Option<Config>), Problem> {
    let content = std::fs::read(&file).map_err(|cause| {
        Kind::Passing
            .with_message(format!("broker {broker} waits for the credentials {file:?}: {cause}"))
    })?;
    let config = (before.as_ref() != Some(&content)).then(|| Config::read(&file)).transpose();
    let unusable =
        |cause| Kind::Lasting.with_message(format!("the credentials are unusable: {cause}"));
    Ok((content, config.map_err(unusable)?))
}

pub(super) fn problem(error: &Error) -> Problem {
    kind(error.is_retriable()).with_message(format!("at the source: {error}"))
}

pub(super) fn kind(is_retriable: bool) -> Kind {
    if is_retriable { Kind::Passing } else { Kind::Lasting }
}
