//! Kafka Connect's REST API. Any worker accepts any request, and forwards it to the leader if
//! needed.

use std::collections::BTreeMap;
use std::error::Error;
use std::net::SocketAddr;
use std::time::Duration;

use bytes::Bytes;
use http_body_util::{BodyExt, Full, Limited};
use hyper::header::{CONTENT_TYPE, HOST};
use hyper::{Method, Request, StatusCode};
use hyper_util::rt::TokioIo;
use millrace_crds::ConnectorState;
use millrace_metadata::Config;
use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::{Value, json};
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::Workers;
use crate::condition::Condition;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
/// A connector may check its settings against a database before Connect responds.
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_RESPONSE_BYTES: usize = 8 << 20;
const NO_SUCH_CLASS: &str = "Failed to find any class that implements Connector";

/// The errors of this client are redacted, so they may be shown in a status.
pub(crate) struct RestClient<'a>(pub &'a Workers);

/// A connector as Connect's config topic stores it.
#[derive(Deserialize)]
pub(crate) struct StoredConnector {
    pub config: serde_json::Map<String, Value>,
    pub tasks: Vec<IgnoredAny>,
}

/// A connector as Connect's status topic reports it. The entry of a worker that is gone stays until
/// another worker takes over.
#[derive(Default, Deserialize)]
pub(crate) struct ReportedStatus {
    pub connector: Option<StatusEntry>,
    pub tasks: Vec<StatusEntry>,
}

#[derive(Deserialize)]
pub(crate) struct StatusEntry {
    pub id: Option<usize>,
    pub state: String,
    pub worker_id: Option<String>,
    pub trace: Option<String>,
}

/// A connector's name is a resource's name, so it needs no escaping in a path.
impl RestClient<'_> {
    pub(crate) async fn names(&self) -> Result<Vec<String>, Condition> {
        Ok(self.get("").await?.unwrap_or_default())
    }

    /// Every connector's settings, by its name.
    pub(crate) async fn all_stored(&self) -> Result<BTreeMap<String, StoredConnector>, Condition> {
        #[derive(Deserialize)]
        struct Expanded {
            info: StoredConnector,
        }
        let all: BTreeMap<String, Expanded> = self.get("?expand=info").await?.unwrap_or_default();
        Ok(all.into_iter().map(|(name, expanded)| (name, expanded.info)).collect())
    }

    /// Returns the connector's offsets as a body for [`Self::set_offsets`], if it has any.
    pub(crate) async fn offsets(&self, name: &str) -> Result<Option<Value>, Condition> {
        let body: Option<Value> = self.get(&format!("/{name}/offsets")).await?;
        Ok(body
            .filter(|body| body["offsets"].as_array().is_some_and(|offsets| !offsets.is_empty())))
    }

    /// The connector must be stopped.
    pub(crate) async fn set_offsets(&self, name: &str, offsets: Value) -> Result<(), Condition> {
        self.call(Method::PATCH, &format!("/{name}/offsets"), Some(offsets)).await.map(drop)
    }

    pub(crate) async fn stored(&self, name: &str) -> Result<Option<StoredConnector>, Condition> {
        self.get(&format!("/{name}")).await
    }

    pub(crate) async fn reported(&self, name: &str) -> Result<ReportedStatus, Condition> {
        Ok(self.get(&format!("/{name}/status")).await?.unwrap_or_default())
    }

    /// A connector that is created paused or stopped never runs, not even for a moment.
    pub(crate) async fn create(
        &self,
        name: &str,
        config: &Config,
        state: ConnectorState,
    ) -> Result<(), Condition> {
        let state = format!("{state:?}").to_uppercase();
        let body = json!({ "name": name, "config": config, "initial_state": state });
        self.call(Method::POST, "", Some(body)).await.map(drop)
    }

    pub(crate) async fn configure(&self, name: &str, config: &Config) -> Result<(), Condition> {
        self.call(Method::PUT, &format!("/{name}/config"), Some(json!(config))).await.map(drop)
    }

    pub(crate) async fn set_state(
        &self,
        name: &str,
        state: ConnectorState,
    ) -> Result<(), Condition> {
        let verb = match state {
            ConnectorState::Running => "resume",
            ConnectorState::Paused => "pause",
            ConnectorState::Stopped => "stop",
        };
        self.call(Method::PUT, &format!("/{name}/{verb}"), None).await.map(drop)
    }

    pub(crate) async fn restart_failed(&self, name: &str) -> Result<(), Condition> {
        let path = format!("/{name}/restart?includeTasks=true&onlyFailed=true");
        self.call(Method::POST, &path, None).await.map(drop)
    }

    pub(crate) async fn delete(&self, name: &str) -> Result<(), Condition> {
        self.call(Method::DELETE, &format!("/{name}"), None).await.map(drop)
    }

    async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<Option<T>, Condition> {
        let Some(body) = self.call(Method::GET, path, None).await? else { return Ok(None) };
        // The parser's own error would quote the response, which may contain secrets.
        serde_json::from_slice(&body)
            .map_err(|_| workers_unavailable("the response is not in Connect's format."))
    }

    /// `None` if there is no such connector.
    async fn call(
        &self,
        method: Method,
        path: &str,
        body: Option<Value>,
    ) -> Result<Option<Bytes>, Condition> {
        let (address, stream) = self.connect().await?;
        let request = Request::builder()
            .method(method)
            .uri(format!("/connectors{path}"))
            .header(HOST, address.to_string())
            .header(CONTENT_TYPE, "application/json")
            .body(Full::from(body.map(|json| json.to_string()).unwrap_or_default()));
        let request = request.map_err(|error| workers_unavailable(&format!("{error}.")))?;
        match timeout(RESPONSE_TIMEOUT, exchange(stream, request)).await {
            Ok(Ok((status, body))) => self.interpret(status, body),
            Ok(Err(error)) => Err(workers_unavailable(&format!("{error}."))),
            Err(_) => Err(workers_unavailable(&format!(
                "no response arrived within {RESPONSE_TIMEOUT:?}."
            ))),
        }
    }

    pub(super) fn interpret(
        &self,
        status: StatusCode,
        body: Bytes,
    ) -> Result<Option<Bytes>, Condition> {
        if status.is_success() || status == StatusCode::NOT_FOUND {
            return Ok(status.is_success().then_some(body));
        }
        let body: Value = serde_json::from_slice(&body).unwrap_or_default();
        let message = body["message"].as_str().unwrap_or_default();
        let quoted = self.0.quote(None, message);
        let lines =
            quoted.lines().filter(|line| !line.starts_with("You can also find the above list"));
        let text = lines.collect::<Vec<_>>().join(" ");
        if message.contains(NO_SUCH_CLASS) {
            // Connect's description of each class is so long that few would fit, so only the names
            // are kept.
            let classes = text.split(" name='").skip(1).filter_map(|rest| rest.split('\'').next());
            let classes = classes.collect::<Vec<_>>().join(", ");
            let message = format!("spec.class is not in the workers' image, which has: {classes}");
            Err(Condition::stalled("ClassNotFound", message))
        } else if status == StatusCode::BAD_REQUEST {
            Err(Condition::stalled(
                "InvalidConfig",
                format!("Connect rejected the request: {text}"),
            ))
        } else {
            Err(Condition::waiting(
                "AwaitingWorkers",
                format!("Connect responded with {status}: {text}"),
            ))
        }
    }

    async fn connect(&self) -> Result<(SocketAddr, TcpStream), Condition> {
        let mut cause = "none is ready; the StreamConnect's status says why.".to_owned();
        for address in self.0.ready() {
            cause = match timeout(CONNECT_TIMEOUT, TcpStream::connect(address)).await {
                Ok(Ok(stream)) => return Ok((address, stream)),
                Ok(Err(error)) => format!("{address}: {error}."),
                Err(_) => {
                    format!(
                        "connecting to {address} timed out. A NetworkPolicy may be blocking the operator."
                    )
                }
            };
        }
        Err(workers_unavailable(&cause))
    }
}

async fn exchange(
    stream: TcpStream,
    request: Request<Full<Bytes>>,
) -> Result<(StatusCode, Bytes), Box<dyn Error + Send + Sync>> {
    let (mut sender, connection) =
        hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
    // Dropping the sender ends the connection. The connection's errors also reach the response.
    let response = async move {
        let (head, body) = sender.send_request(request).await?.into_parts();
        Ok((head.status, Limited::new(body, MAX_RESPONSE_BYTES).collect().await?.to_bytes()))
    };
    tokio::join!(response, connection).0
}

fn workers_unavailable(cause: &str) -> Condition {
    Condition::waiting("AwaitingWorkers", format!("Waiting for a worker to respond: {cause}"))
}
