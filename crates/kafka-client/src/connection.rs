//! One connection to one broker, with one request on it at a time.

use std::io;
use std::ops::RangeInclusive;
use std::time::Duration;

use bytes::{BufMut, Bytes, BytesMut};
use kafka_protocol::messages::api_versions_response::ApiVersion;
use kafka_protocol::messages::{
    ApiKey, ApiVersionsRequest, RequestHeader, ResponseHeader, SaslAuthenticateRequest,
    SaslHandshakeRequest,
};
use kafka_protocol::protocol::{Decodable, Encodable, HeaderVersion, Request};
use millrace_kafka_wire::response::check_lengths;
use rustls::pki_types::ServerName;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio::time::{Instant, timeout};
use tokio_rustls::TlsConnector;

use crate::config::Sasl;
use crate::{Config, Error};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_RESPONSE_BYTES: usize = 256 << 20;
const READ_BYTES: usize = 64 << 10;
const NOBODY: &str = "Check the address, and that the broker is running and reachable from here";
const MISMATCH: &str =
    "If that is a Kafka port, check security.protocol and the credentials in the properties file";

trait Socket: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Socket for T {}

pub(crate) struct Connection {
    socket: Box<dyn Socket>,
    address: String,
    client_id: String,
    served: Vec<ApiVersion>,
    correlation_id: i32,
    /// It is replaced before its SASL session runs out.
    pub(crate) good_until: Option<Instant>,
}

/// The versions in which the fields that this crate uses mean the same: topics go by name.
pub(crate) fn spoken<R: Request>() -> RangeInclusive<i16> {
    match api_of::<R>() {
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

fn api_of<R: Request>() -> ApiKey {
    ApiKey::try_from(R::KEY).expect("a request has a key")
}

impl Connection {
    pub(crate) async fn open(address: &str, config: &Config) -> Result<Connection, Error> {
        let deadline = Instant::now() + CONNECT_TIMEOUT;
        let connected = timeout(CONNECT_TIMEOUT, TcpStream::connect(address)).await;
        let stream = connected.unwrap_or(Err(io::ErrorKind::TimedOut.into()));
        let stream = stream.map_err(|error| broken(address, error, NOBODY))?;
        let greeted =
            tokio::time::timeout_at(deadline, Connection::greet(stream, address, config)).await;
        greeted.unwrap_or_else(|_| {
            Err(broken(address, io::Error::other("it does not answer"), MISMATCH))
        })
    }

    async fn greet(stream: TcpStream, address: &str, config: &Config) -> Result<Connection, Error> {
        _ = stream.set_nodelay(true);
        let stream = BufReader::with_capacity(READ_BYTES, stream);
        let socket: Box<dyn Socket> = match &config.tls {
            None => Box::new(stream),
            Some(tls) => {
                let host = address
                    .rsplit_once(':')
                    .map_or(address, |(host, _)| host)
                    .trim_matches(['[', ']']);
                let name = ServerName::try_from(host.to_owned());
                let name = name.map_err(|error| Error::Tls {
                    address: address.into(),
                    cause: error.to_string(),
                })?;
                let secured = TlsConnector::from(tls.clone()).connect(name, stream).await;
                Box::new(secured.map_err(|error| broken(address, error, MISMATCH))?)
            }
        };
        let any = ApiVersion::default().with_api_key(ApiKey::ApiVersions as i16);
        let mut connection = Connection {
            socket,
            address: address.to_owned(),
            client_id: config.client_id.clone(),
            served: vec![any],
            correlation_id: 0,
            good_until: None,
        };
        connection.served = connection.call(&ApiVersionsRequest::default()).await?.api_keys;
        if let Some(sasl) = &config.sasl {
            connection.authenticate(sasl).await?;
        }
        Ok(connection)
    }

    /// After an error, or if the future is dropped, the connection is of no more use.
    async fn call<R: Request>(&mut self, request: &R) -> Result<R::Response, Error> {
        self.call_in(spoken::<R>(), request).await
    }

    pub(crate) async fn call_in<R: Request>(
        &mut self,
        versions: RangeInclusive<i16>,
        request: &R,
    ) -> Result<R::Response, Error> {
        let version = self.send_in(versions, request).await?;
        let mut frame =
            self.receive().await.map_err(|error| broken(&self.address, error, MISMATCH))?;
        let is_sound = check_lengths(api_of::<R>(), version, &frame).is_none_or(|it| it.is_ok());
        let read = || ResponseHeader::decode(&mut frame, R::Response::header_version(version)).ok();
        let header = is_sound.then(read).flatten();
        let body = header.filter(|it| it.correlation_id == self.correlation_id);
        let body = body.and_then(|_| R::Response::decode(&mut frame, version).ok());
        body.ok_or_else(|| {
            broken(&self.address, io::Error::other("its answer is not Kafka's protocol"), MISMATCH)
        })
    }

    pub(crate) async fn send<R: Request>(&mut self, request: &R) -> Result<(), Error> {
        self.send_in(spoken::<R>(), request).await.map(drop)
    }

    /// Returns the version that it chose.
    async fn send_in<R: Request>(
        &mut self,
        mut versions: RangeInclusive<i16>,
        request: &R,
    ) -> Result<i16, Error> {
        let api = api_of::<R>();
        let served = self.served.iter().find(|it| it.api_key == R::KEY);
        let version = served.and_then(|it| {
            versions.rfind(|version| (it.min_version..=it.max_version).contains(version))
        });
        let version =
            version.ok_or_else(|| Error::Unsupported { address: self.address.clone(), api })?;
        self.correlation_id = self.correlation_id.wrapping_add(1);
        let header = RequestHeader::default()
            .with_request_api_key(R::KEY)
            .with_request_api_version(version)
            .with_correlation_id(self.correlation_id)
            .with_client_id(Some(self.client_id.clone().into()));
        let mut frame = BytesMut::zeroed(4);
        let encoded = header
            .encode(&mut frame, R::header_version(version))
            .and_then(|()| request.encode(&mut frame, version));
        encoded
            .map_err(|error| Error::Invalid(format!("cannot write a {api:?} request: {error}")))?;
        let size_bytes = frame.len() as u32 - 4;
        frame[..4].copy_from_slice(&size_bytes.to_be_bytes());
        let sent =
            async { self.socket.write_all(&frame).await.and(self.socket.flush().await) }.await;
        sent.map(|()| version).map_err(|error| broken(&self.address, error, MISMATCH))
    }

    async fn receive(&mut self) -> io::Result<Bytes> {
        let size_bytes = self.socket.read_u32().await? as usize;
        if size_bytes > MAX_RESPONSE_BYTES {
            return Err(io::Error::other("its answer is not Kafka's protocol"));
        }
        let mut frame = BytesMut::with_capacity(size_bytes).limit(size_bytes);
        while frame.has_remaining_mut() {
            if self.socket.read_buf(&mut frame).await? == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
        }
        Ok(frame.into_inner().freeze())
    }

    async fn authenticate(&mut self, Sasl { scram, user, password }: &Sasl) -> Result<(), Error> {
        let name = scram.map_or("PLAIN", |it| it.name());
        let shaken =
            self.call(&SaslHandshakeRequest::default().with_mechanism(name.into())).await?;
        if shaken.error_code != 0 {
            return Err(self.refusal(match &shaken.mechanisms[..] {
                [] => "this listener has no SASL: check security.protocol".to_owned(),
                offered => {
                    format!("it offers {}, not {name}", offered.join(&b", "[..]).escape_ascii())
                }
            }));
        }
        let Some(mechanism) = *scram else {
            return self.exchange(format!("\0{user}\0{password}")).await.map(drop);
        };
        let client = millrace_sasl::ScramClient::new(
            mechanism,
            user,
            &uuid::Uuid::new_v4().simple().to_string(),
        );
        let challenge = self.exchange(client.first_message()).await?;
        let proof =
            client.final_message(password, &challenge).map_err(|error| self.refusal(error))?;
        match self.exchange(proof.message).await? == proof.expected_server_final {
            true => Ok(()),
            false => Err(self.refusal("the broker does not know the password itself")),
        }
    }

    async fn exchange(&mut self, message: String) -> Result<Bytes, Error> {
        let asked = Instant::now();
        let answer =
            self.call(&SaslAuthenticateRequest::default().with_auth_bytes(message.into())).await?;
        if answer.error_code != 0 {
            return Err(self.refusal(answer.error_message.as_deref().unwrap_or("it refused")));
        }
        let life_ms = u64::try_from(answer.session_lifetime_ms).ok().filter(|&ms| ms > 0);
        self.good_until =
            life_ms.and_then(|ms| asked.checked_add(Duration::from_millis(ms / 4 * 3)));
        Ok(answer.auth_bytes)
    }

    fn refusal(&self, cause: impl ToString) -> Error {
        Error::Authentication { address: self.address.clone(), cause: cause.to_string() }
    }
}

pub(crate) fn silent(address: &str) -> Error {
    broken(address, io::Error::other("it does not answer"), NOBODY)
}

fn broken(address: &str, error: io::Error, hint: &'static str) -> Error {
    let address = address.to_owned();
    match (error.get_ref().and_then(|it| it.downcast_ref::<rustls::Error>()), error.kind()) {
        (Some(cause), _) => Error::Tls { address, cause: cause.to_string() },
        (None, io::ErrorKind::UnexpectedEof) => {
            Error::Unreachable { address, cause: "it closed the connection".into(), hint }
        }
        (None, _) => Error::Unreachable { address, cause: error.to_string(), hint },
    }
}
