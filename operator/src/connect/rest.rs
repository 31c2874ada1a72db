//! Kafka Connect's REST API. Any worker takes any request, and passes it to the leader if need be.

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
use crate::verdict::Verdict;

const DIAL_TIMEOUT: Duration = Duration::from_secs(2);
/// A connector may check its settings against a database before Connect answers.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_ANSWER_BYTES: usize = 8 << 20;
const NO_SUCH_CLASS: &str = "Failed to find any class that implements Connector";

/// Its errors are fit to be shown.
pub(crate) struct Rest<'a>(pub &'a Workers);

/// What Connect's config topic holds of a connector.
#[derive(Deserialize)]
pub(crate) struct Stored {
    pub config: serde_json::Map<String, Value>,
    pub tasks: Vec<IgnoredAny>,
}

/// What its status topic holds. The entry of a worker that is gone stays until another takes over.
#[derive(Default, Deserialize)]
pub(crate) struct Reported {
    pub connector: Option<Entry>,
    pub tasks: Vec<Entry>,
}

#[derive(Deserialize)]
pub(crate) struct Entry {
    pub id: Option<usize>,
    pub state: String,
    pub worker_id: Option<String>,
    pub trace: Option<String>,
}

/// A name is a resource's, and so needs no escapes in a path.
impl Rest<'_> {
    pub(crate) async fn names(&self) -> Result<Vec<String>, Verdict> {
        Ok(self.get("").await?.unwrap_or_default())
    }

    /// Every connector's settings, by its name.
    pub(crate) async fn all_stored(&self) -> Result<BTreeMap<String, Stored>, Verdict> {
        #[derive(Deserialize)]
        struct Expanded {
            info: Stored,
        }
        let all: BTreeMap<String, Expanded> = self.get("?expand=info").await?.unwrap_or_default();
        Ok(all.into_iter().map(|(name, expanded)| (name, expanded.info)).collect())
    }

    /// Both connectors must be stopped.
    pub(crate) async fn copy_offsets(&self, from: &str, to: &str) -> Result<(), Verdict> {
        let offsets: Value = self.get(&format!("/{from}/offsets")).await?.unwrap_or_default();
        if offsets["offsets"].as_array().is_some_and(|all| !all.is_empty()) {
            self.call(Method::PATCH, &format!("/{to}/offsets"), Some(offsets)).await?;
        }
        Ok(())
    }

    pub(crate) async fn stored(&self, name: &str) -> Result<Option<Stored>, Verdict> {
        self.get(&format!("/{name}")).await
    }

    pub(crate) async fn reported(&self, name: &str) -> Result<Reported, Verdict> {
        Ok(self.get(&format!("/{name}/status")).await?.unwrap_or_default())
    }

    /// One that is to be paused or stopped never runs, not even for a moment.
    pub(crate) async fn create(
        &self,
        name: &str,
        config: &Config,
        state: ConnectorState,
    ) -> Result<(), Verdict> {
        let state = format!("{state:?}").to_uppercase();
        let body = json!({ "name": name, "config": config, "initial_state": state });
        self.call(Method::POST, "", Some(body)).await.map(drop)
    }

    pub(crate) async fn configure(&self, name: &str, config: &Config) -> Result<(), Verdict> {
        self.call(Method::PUT, &format!("/{name}/config"), Some(json!(config))).await.map(drop)
    }

    pub(crate) async fn steer(&self, name: &str, state: ConnectorState) -> Result<(), Verdict> {
        let verb = match state {
            ConnectorState::Running => "resume",
            ConnectorState::Paused => "pause",
            ConnectorState::Stopped => "stop",
        };
        self.call(Method::PUT, &format!("/{name}/{verb}"), None).await.map(drop)
    }

    pub(crate) async fn restart_failed(&self, name: &str) -> Result<(), Verdict> {
        let path = format!("/{name}/restart?includeTasks=true&onlyFailed=true");
        self.call(Method::POST, &path, None).await.map(drop)
    }

    pub(crate) async fn delete(&self, name: &str) -> Result<(), Verdict> {
        self.call(Method::DELETE, &format!("/{name}"), None).await.map(drop)
    }

    async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<Option<T>, Verdict> {
        let Some(body) = self.call(Method::GET, path, None).await? else { return Ok(None) };
        // The parser's own message would quote the answer.
        serde_json::from_slice(&body).map_err(|_| unanswered("its answer is not Connect's."))
    }

    /// `None` if there is no such connector.
    async fn call(
        &self,
        method: Method,
        path: &str,
        body: Option<Value>,
    ) -> Result<Option<Bytes>, Verdict> {
        let (address, stream) = self.dial().await?;
        let request = Request::builder()
            .method(method)
            .uri(format!("/connectors{path}"))
            .header(HOST, address.to_string())
            .header(CONTENT_TYPE, "application/json")
            .body(Full::from(body.map(|it| it.to_string()).unwrap_or_default()));
        let request = request.map_err(|error| unanswered(&format!("{error}.")))?;
        match timeout(ANSWER_TIMEOUT, exchange(stream, request)).await {
            Ok(Ok((status, body))) => self.judge(status, body),
            Ok(Err(error)) => Err(unanswered(&format!("{error}."))),
            Err(_) => Err(unanswered(&format!("nothing came in {ANSWER_TIMEOUT:?}."))),
        }
    }

    pub(super) fn judge(&self, status: StatusCode, body: Bytes) -> Result<Option<Bytes>, Verdict> {
        if status.is_success() || status == StatusCode::NOT_FOUND {
            return Ok(status.is_success().then_some(body));
        }
        let body: Value = serde_json::from_slice(&body).unwrap_or_default();
        let message = body["message"].as_str().unwrap_or_default();
        let quoted = self.0.quote(None, message);
        let lines = quoted.lines().filter(|it| !it.starts_with("You can also find the above list"));
        let said = lines.collect::<Vec<_>>().join(" ");
        if message.contains(NO_SUCH_CLASS) {
            // Connect describes each class that it has at such length that few would fit.
            let classes = said.split(" name='").skip(1).filter_map(|it| it.split('\'').next());
            let classes = classes.collect::<Vec<_>>().join(", ");
            let message = format!("spec.class is not in the workers' image, which has: {classes}");
            Err(Verdict::stalled("ClassNotFound", message))
        } else if status == StatusCode::BAD_REQUEST {
            Err(Verdict::stalled("InvalidConfig", format!("Connect refused: {said}")))
        } else {
            Err(Verdict::waiting("AwaitingWorkers", format!("Connect answered {status}: {said}")))
        }
    }

    async fn dial(&self) -> Result<(SocketAddr, TcpStream), Verdict> {
        let mut cause = "none is ready; the StreamConnect's status says why.".to_owned();
        for address in self.0.ready() {
            cause = match timeout(DIAL_TIMEOUT, TcpStream::connect(address)).await {
                Ok(Ok(stream)) => return Ok((address, stream)),
                Ok(Err(error)) => format!("{address}: {error}."),
                Err(_) => {
                    format!("{address} is silent. A NetworkPolicy may keep the operator out.")
                }
            };
        }
        Err(unanswered(&cause))
    }
}

async fn exchange(
    stream: TcpStream,
    request: Request<Full<Bytes>>,
) -> Result<(StatusCode, Bytes), Box<dyn Error + Send + Sync>> {
    let (mut sender, connection) =
        hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
    // Dropping the sender ends the connection, whose errors also reach the answer.
    let answer = async move {
        let (head, body) = sender.send_request(request).await?.into_parts();
        Ok((head.status, Limited::new(body, MAX_ANSWER_BYTES).collect().await?.to_bytes()))
    };
    tokio::join!(answer, connection).0
}

fn unanswered(cause: &str) -> Verdict {
    Verdict::waiting("AwaitingWorkers", format!("Waiting for a worker to answer: {cause}"))
}
