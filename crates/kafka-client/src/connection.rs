//! One connection to one broker: TLS, version negotiation, SASL, and the framing of requests.

use std::marker::PhantomData;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use bytes::{BufMut, Bytes, BytesMut};
use kafka_protocol::messages::api_versions_response::ApiVersion;
use kafka_protocol::messages::{
    ApiKey, ApiVersionsRequest, RequestHeader, ResponseHeader, SaslAuthenticateRequest,
    SaslHandshakeRequest,
};
use kafka_protocol::protocol::{Decodable, Encodable, HeaderVersion, Request};
use millrace_ids::Moment;
use millrace_kafka_wire::response::check_lengths;
use millrace_runtime::Runtime;
use millrace_sasl::ScramClient;
use rustls::ClientConfig;
use rustls::pki_types::ServerName;
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader};
use tokio_rustls::TlsConnector;

use crate::config::Sasl;
use crate::{Config, Connector, Error, Stream};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_RESPONSE_BYTES: usize = 256 << 20;
const READ_BUFFER_BYTES: usize = 64 << 10;
const NO_RESPONSE: &str = "the broker does not respond";
const MALFORMED_RESPONSE: &str = "the response is not Kafka's protocol";
const UNREACHABLE_HINT: &str =
    "Check the address, and that the broker is running and reachable from here";
const PROTOCOL_HINT: &str =
    "If that is a Kafka port, check security.protocol and the credentials in the properties file";

/// An authenticated connection to one broker.
///
/// Its requests have no timeout. After an error, or after one of its futures is dropped, the
/// connection must not be used again.
pub struct Connection {
    stream: Box<dyn Stream>,
    address: String,
    client_id: String,
    /// The APIs and versions in the broker's ApiVersions response.
    broker_versions: Vec<ApiVersion>,
    last_correlation_id: i32,
    /// When to replace the connection, which is some time before its SASL session expires.
    expires_at: Option<Moment>,
}

impl fmt::Debug for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Connection").field("address", &self.address).finish_non_exhaustive()
    }
}

/// A request that has been sent. Pass it to [`Connection::receive`] to read the response.
#[derive(Debug)]
pub struct PendingResponse<R> {
    correlation_id: i32,
    version: i16,
    request: PhantomData<fn() -> R>,
}

/// Returns the versions of `R` in which the fields that this crate uses have the same meaning. In
/// particular, these versions identify topics by name.
pub(crate) fn default_versions<R: Request>() -> RangeInclusive<i16> {
    match api_key::<R>() {
        ApiKey::ApiVersions => 0..=0,
        ApiKey::SaslHandshake => 1..=1,
        ApiKey::Metadata => 4..=12,
        ApiKey::Produce => 3..=11,
        ApiKey::Fetch => 4..=12,
        ApiKey::ListOffsets => 2..=7,
        ApiKey::FindCoordinator => 1..=3,
        ApiKey::JoinGroup => 2..=7,
        ApiKey::SyncGroup | ApiKey::Heartbeat => 1..=4,
        ApiKey::LeaveGroup => 1..=2,
        ApiKey::OffsetCommit => 3..=8,
        ApiKey::OffsetFetch => 6..=7,
        ApiKey::CreateTopics => 4..=7,
        ApiKey::DeleteTopics | ApiKey::DescribeGroups => 1..=5,
        ApiKey::DescribeConfigs | ApiKey::DescribeLogDirs => 1..=4,
        ApiKey::ListGroups | ApiKey::InitProducerId => 0..=4,
        _ => 0..=1,
    }
}

fn api_key<R: Request>() -> ApiKey {
    ApiKey::try_from(R::KEY).expect("every request type has an API key")
}

impl Connection {
    /// Connects to `address`, and completes TLS, ApiVersions and SASL, all within five seconds.
    pub async fn open(
        address: &str,
        config: &Config,
        runtime: &dyn Runtime,
        connector: &dyn Connector,
    ) -> Result<Connection, Error> {
        let deadline = runtime.now() + CONNECT_TIMEOUT;
        let connected = runtime.timeout_at(deadline, connector.connect(address)).await;
        let connected = connected.unwrap_or(Err(io::ErrorKind::TimedOut.into()));
        let stream =
            connected.map_err(|error| connection_error(address, error, UNREACHABLE_HINT))?;
        let handshake = Connection::handshake(stream, address, config, runtime);
        match runtime.timeout_at(deadline, handshake).await {
            Ok(result) => result,
            Err(_) => Err(connection_error(address, io::Error::other(NO_RESPONSE), PROTOCOL_HINT)),
        }
    }

    /// Sends `request` in `version`, whether or not the broker supports that, and reads the response.
    pub async fn call<R: Request>(
        &mut self,
        version: i16,
        request: &R,
    ) -> Result<R::Response, Error> {
        let pending = self.send(version, request).await?;
        self.receive(pending).await
    }

    /// Sends `request` without waiting for the response, so that requests can be pipelined.
    pub async fn send<R: Request>(
        &mut self,
        version: i16,
        request: &R,
    ) -> Result<PendingResponse<R>, Error> {
        self.last_correlation_id = self.last_correlation_id.wrapping_add(1);
        let correlation_id = self.last_correlation_id;
        let header = RequestHeader::default()
            .with_request_api_key(R::KEY)
            .with_request_api_version(version)
            .with_correlation_id(correlation_id)
            .with_client_id(Some(self.client_id.clone().into()));
        let mut frame = BytesMut::zeroed(4);
        let encoded = header
            .encode(&mut frame, R::header_version(version))
            .and_then(|()| request.encode(&mut frame, version));
        if let Err(error) = encoded {
            let api = api_key::<R>();
            return Err(Error::Invalid(format!("cannot encode a {api:?} request: {error}")));
        }
        let size_bytes = frame.len() as u32 - 4;
        frame[..4].copy_from_slice(&size_bytes.to_be_bytes());
        self.write_frame(&frame).await.map_err(|error| self.io_error(error))?;
        Ok(PendingResponse { correlation_id, version, request: PhantomData })
    }

    /// Reads the next response. Responses arrive in the order in which their requests were sent.
    pub async fn receive<R: Request>(
        &mut self,
        pending: PendingResponse<R>,
    ) -> Result<R::Response, Error> {
        let frame = self.read_frame().await.map_err(|error| self.io_error(error))?;
        pending.decode(frame).ok_or_else(|| self.io_error(io::Error::other(MALFORMED_RESPONSE)))
    }

    /// Like [`Connection::call`], in the newest of `versions` that the broker supports.
    pub(crate) async fn call_negotiated<R: Request>(
        &mut self,
        versions: RangeInclusive<i16>,
        request: &R,
    ) -> Result<R::Response, Error> {
        let version = self.negotiate_version::<R>(versions)?;
        self.call(version, request).await
    }

    /// Returns the newest of `versions` that the broker supports.
    pub(crate) fn negotiate_version<R: Request>(
        &self,
        mut versions: RangeInclusive<i16>,
    ) -> Result<i16, Error> {
        let unsupported =
            || Error::Unsupported { address: self.address.clone(), api: api_key::<R>() };
        let api = self.broker_versions.iter().find(|api| api.api_key == R::KEY);
        let api = api.ok_or_else(unsupported)?;
        let supported = api.min_version..=api.max_version;
        versions.rfind(|version| supported.contains(version)).ok_or_else(unsupported)
    }

    pub(crate) fn is_expired(&self, now: Moment) -> bool {
        self.expires_at.is_some_and(|expires_at| now >= expires_at)
    }

    async fn handshake(
        stream: Box<dyn Stream>,
        address: &str,
        config: &Config,
        runtime: &dyn Runtime,
    ) -> Result<Connection, Error> {
        let stream = BufReader::with_capacity(READ_BUFFER_BYTES, stream);
        let stream: Box<dyn Stream> = match &config.tls {
            None => Box::new(stream),
            Some(tls) => start_tls(stream, address, tls.clone()).await?,
        };
        let mut connection = Connection {
            stream,
            address: address.to_owned(),
            client_id: config.client_id.clone(),
            broker_versions: Vec::new(),
            last_correlation_id: 0,
            expires_at: None,
        };
        // Every broker supports version 0 of ApiVersions.
        let response = connection.call(0, &ApiVersionsRequest::default()).await?;
        connection.broker_versions = response.api_keys;
        if let Some(sasl) = &config.sasl {
            connection.authenticate(sasl, runtime).await?;
        }
        Ok(connection)
    }

    async fn write_frame(&mut self, frame: &[u8]) -> io::Result<()> {
        self.stream.write_all(frame).await?;
        self.stream.flush().await
    }

    async fn read_frame(&mut self) -> io::Result<Bytes> {
        let size_bytes = self.stream.read_u32().await? as usize;
        if size_bytes > MAX_RESPONSE_BYTES {
            return Err(io::Error::other(MALFORMED_RESPONSE));
        }
        let mut frame = BytesMut::with_capacity(size_bytes).limit(size_bytes);
        while frame.has_remaining_mut() {
            if self.stream.read_buf(&mut frame).await? == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
        }
        Ok(frame.into_inner().freeze())
    }

    async fn authenticate(&mut self, sasl: &Sasl, runtime: &dyn Runtime) -> Result<(), Error> {
        let Sasl { scram, user, password } = sasl;
        self.select_mechanism(scram.map_or("PLAIN", |mechanism| mechanism.name())).await?;
        let Some(mechanism) = *scram else {
            self.exchange_sasl_message(format!("\0{user}\0{password}"), runtime).await?;
            return Ok(());
        };
        let nonce = format!("{:032x}", runtime.random_uuid());
        let client = ScramClient::new(mechanism, user, &nonce);
        let server_first = self.exchange_sasl_message(client.first_message(), runtime).await?;
        let client_final = client.final_message(password, &server_first);
        let client_final = client_final.map_err(|error| self.authentication_error(error))?;
        let server_final = self.exchange_sasl_message(client_final.message, runtime).await?;
        if server_final != client_final.expected_server_final {
            return Err(
                self.authentication_error("the broker did not prove that it knows the password")
            );
        }
        Ok(())
    }

    async fn select_mechanism(&mut self, name: &'static str) -> Result<(), Error> {
        let request = SaslHandshakeRequest::default().with_mechanism(name.into());
        let response =
            self.call_negotiated(default_versions::<SaslHandshakeRequest>(), &request).await?;
        if response.error_code == 0 {
            return Ok(());
        }
        if response.mechanisms.is_empty() {
            return Err(
                self.authentication_error("this listener has no SASL: check security.protocol")
            );
        }
        let offered = response.mechanisms.join(&b", "[..]);
        Err(self.authentication_error(format!("it offers {}, not {name}", offered.escape_ascii())))
    }

    /// Sends one SASL message and returns the broker's. Also notes when the session expires.
    async fn exchange_sasl_message(
        &mut self,
        message: String,
        runtime: &dyn Runtime,
    ) -> Result<Bytes, Error> {
        let sent_at = runtime.now();
        let request = SaslAuthenticateRequest::default().with_auth_bytes(message.into());
        let response =
            self.call_negotiated(default_versions::<SaslAuthenticateRequest>(), &request).await?;
        if response.error_code != 0 {
            let cause =
                response.error_message.as_deref().unwrap_or("the broker rejected the credentials");
            return Err(self.authentication_error(cause));
        }
        self.expires_at = match u64::try_from(response.session_lifetime_ms) {
            Ok(lifetime_ms @ 1..) => Some(sent_at + Duration::from_millis(lifetime_ms / 4 * 3)),
            _ => None,
        };
        Ok(response.auth_bytes)
    }

    fn authentication_error(&self, cause: impl ToString) -> Error {
        Error::Authentication { address: self.address.clone(), cause: cause.to_string() }
    }

    fn io_error(&self, error: io::Error) -> Error {
        connection_error(&self.address, error, PROTOCOL_HINT)
    }
}

impl<R: Request> PendingResponse<R> {
    /// Returns `None` if `frame` is malformed, or is the response to another request.
    fn decode(self, mut frame: Bytes) -> Option<R::Response> {
        if let Some(Err(_)) = check_lengths(api_key::<R>(), self.version, &frame) {
            return None;
        }
        let header_version = R::Response::header_version(self.version);
        let header = ResponseHeader::decode(&mut frame, header_version).ok()?;
        if header.correlation_id != self.correlation_id {
            return None;
        }
        R::Response::decode(&mut frame, self.version).ok()
    }
}

async fn start_tls(
    stream: impl Stream + 'static,
    address: &str,
    config: Arc<ClientConfig>,
) -> Result<Box<dyn Stream>, Error> {
    let host = address.rsplit_once(':').map_or(address, |(host, _port)| host);
    let server_name = ServerName::try_from(host.trim_matches(['[', ']']).to_owned())
        .map_err(|error| Error::Tls { address: address.into(), cause: error.to_string() })?;
    match TlsConnector::from(config).connect(server_name, stream).await {
        Ok(stream) => Ok(Box::new(stream)),
        Err(error) => Err(connection_error(address, error, PROTOCOL_HINT)),
    }
}

pub(crate) fn timeout_error(address: &str) -> Error {
    connection_error(address, io::Error::other(NO_RESPONSE), UNREACHABLE_HINT)
}

fn connection_error(address: &str, error: io::Error, hint: &'static str) -> Error {
    let address = address.to_owned();
    let tls_error = error.get_ref().and_then(|source| source.downcast_ref::<rustls::Error>());
    if let Some(tls_error) = tls_error {
        return Error::Tls { address, cause: tls_error.to_string() };
    }
    let cause = match error.kind() {
        io::ErrorKind::UnexpectedEof => "the broker closed the connection".to_owned(),
        _ => error.to_string(),
    };
    Error::Unreachable { address, cause, hint }
}
