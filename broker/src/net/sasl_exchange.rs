//! SaslHandshake and SaslAuthenticate: a connection's first requests, and reauthentication (KIP-368).

use std::fmt::Display;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use bytes::{BufMut, Bytes, BytesMut};
use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::{SaslAuthenticateResponse, SaslHandshakeResponse};
use kafka_protocol::protocol::{Encodable, HeaderVersion};
use millrace_broker_runtime::MetadataCache;
use millrace_credentials::{ScramCredential, ScramMechanism};
use millrace_ids::{MetadataSequence, Moment};
use millrace_kafka_wire::request::{self, Request, RequestContext};
use millrace_kafka_wire::response::{Append, api_versions, api_versions_too_new, encode};
use millrace_metadata::ClusterState;
use millrace_metadata::settings::ClusterSettings;
use millrace_runtime::Runtime;
use millrace_sasl::{ClientFirstMessage, PlainMessage, SaslError};

use super::frame_error::FrameError;
use super::frames::FrameReader;
use super::listener::Listener;
use super::response_writer::ResponseWriter;
use super::stream::ReadHalf;
use crate::auth::{
    HashQueue, Identity, PasswordHasher, Proof, SaslMechanism, SaslSession,
    audit_authentication_failure, credential_or_decoy,
};
use crate::handlers::unexpected_sasl_handshake;

/// The time for a new connection's TLS and SASL handshakes together, and for a reauthentication.
pub(super) const AUTHENTICATION_TIMEOUT: Duration = Duration::from_secs(10);
/// This fits a connection's own buffer, so an unauthenticated client takes nothing from the shared budget.
const MAX_REQUEST_BYTES: usize = 16_000;
const MAX_API_VERSIONS_REQUESTS: usize = 3;
/// Every failure takes this long, which slows guessing and hides where the check ended.
const FAILURE_DELAY: Duration = Duration::from_millis(100);

/// What the SASL exchanges of all connections share.
pub(super) struct SaslContext {
    runtime: Arc<dyn Runtime>,
    metadata: Arc<MetadataCache>,
    password_hasher: PasswordHasher,
}

/// Each step of the exchange returns `None` if the connection must be closed.
pub(super) struct SaslExchange<'a> {
    pub(super) context: &'a SaslContext,
    pub(super) listener: &'a Listener,
    pub(super) peer: SocketAddr,
    pub(super) reader: &'a mut FrameReader<ReadHalf>,
    pub(super) writer: &'a mut ResponseWriter,
}

/// One SASL message from the client.
struct Token {
    bytes: Bytes,
    /// After a SaslHandshake of version 0, tokens come bare, without a request around them.
    header: Option<RequestContext>,
    received_at: Moment,
}

/// The result of a mechanism. `user` is empty if the client has not named one.
struct Attempt {
    user: String,
    result: Result<VerifiedCredential, SaslError>,
}

/// The credential that the client has proved to know.
struct VerifiedCredential {
    mechanism: ScramMechanism,
    credential: ScramCredential,
    final_message: String,
}

impl SaslContext {
    pub(super) fn new(runtime: Arc<dyn Runtime>, metadata: Arc<MetadataCache>) -> SaslContext {
        SaslContext { password_hasher: PasswordHasher::new(runtime.clone()), runtime, metadata }
    }
}

impl SaslExchange<'_> {
    /// Authenticates a new connection.
    pub(super) async fn authenticate(mut self) -> Option<Identity> {
        for _ in 0..=MAX_API_VERSIONS_REQUESTS {
            let (header, request) = self.read_request().await?;
            match request {
                Request::ApiVersions(_) => self.respond(&header, &api_versions()).await?,
                Request::ApiVersionsTooNew => {
                    self.respond(&header, &api_versions_too_new()).await?
                }
                Request::SaslHandshake(handshake) => {
                    return self.after_handshake(&header, &handshake.mechanism, None).await;
                }
                _ => return self.fail("", &format_args!("{:?} came before SASL", header.api)),
            }
        }
        None
    }

    /// Continues from a SaslHandshake request. A connection that reauthenticates must keep the user and
    /// the mechanism of its `previous` identity.
    pub(super) async fn after_handshake(
        mut self,
        header: &RequestContext,
        mechanism_name: &str,
        previous: Option<&Identity>,
    ) -> Option<Identity> {
        let mechanism = self.negotiate(header, mechanism_name).await?;
        let mut token = self.read_token(header.version == 0).await?;
        let Attempt { user, result } = match mechanism {
            SaslMechanism::Scram(mechanism) => self.scram(mechanism, &mut token).await?,
            SaslMechanism::Plain => self.plain(&token, previous).await,
        };
        let image = self.context.metadata.image();
        let accepted = result.and_then(|verified| {
            let since = check_current(&image, &user, &verified)?;
            check_unchanged(previous, &user, mechanism)?;
            Ok((since, verified.final_message))
        });
        let (since, final_message) = match accepted {
            Ok(accepted) => accepted,
            Err(error) => return self.reject(&token, &user, error).await,
        };
        let lifetime = ClusterSettings::resolve(image.spec()).max_reauth_interval;
        let start = self.context.runtime.now();
        let session = SaslSession { mechanism, start, has_lifetime: lifetime.is_some() };
        self.send_token(&token, &final_message, lifetime).await?;
        Some(Identity { user, proof: Proof::Password { since, session } })
    }

    /// Responds to the SaslHandshake request, and returns its mechanism if the listener offers that.
    async fn negotiate(&mut self, header: &RequestContext, name: &str) -> Option<SaslMechanism> {
        let mut offered =
            Vec::from_iter(ScramMechanism::ALL.iter().copied().map(SaslMechanism::Scram));
        if self.listener.tls.is_some() {
            offered.push(SaslMechanism::Plain);
        }
        let names = offered.iter().map(|mechanism| mechanism.name().into());
        let response = SaslHandshakeResponse::default().with_mechanisms(names.collect());
        let Some(&mechanism) = offered.iter().find(|mechanism| mechanism.name() == name) else {
            let code = Code::UnsupportedSaslMechanism.code();
            self.respond(header, &response.with_error_code(code)).await;
            return self.fail("", &"the mechanism is not offered");
        };
        self.respond(header, &response).await?;
        Some(mechanism)
    }

    /// Leaves the client's last message in `token`.
    async fn scram(&mut self, mechanism: ScramMechanism, token: &mut Token) -> Option<Attempt> {
        let first = match ClientFirstMessage::parse(&token.bytes) {
            Ok(first) => first,
            Err(error) => return Some(Attempt { user: String::new(), result: Err(error) }),
        };
        let user = first.user.clone();
        let nonce = format!("{:032x}", self.context.runtime.random_uuid());
        let credential = credential_or_decoy(&self.context.metadata.image(), &user, mechanism);
        let challenge = first.challenge(mechanism, credential.clone(), &nonce);
        self.send_token(token, challenge.message(), None).await?;
        *token = self.read_token(token.header.is_none()).await?;
        let verified = |final_message| VerifiedCredential { mechanism, credential, final_message };
        Some(Attempt { user, result: challenge.verify(&token.bytes).map(verified) })
    }

    async fn plain(&mut self, token: &Token, previous: Option<&Identity>) -> Attempt {
        let message = match PlainMessage::parse(&token.bytes) {
            Ok(message) => message,
            Err(error) => return Attempt { user: String::new(), result: Err(error) },
        };
        let user = message.user.clone();
        let credential_for = |&mechanism| {
            (mechanism, credential_or_decoy(&self.context.metadata.image(), &user, mechanism))
        };
        let credentials = ScramMechanism::ALL.iter().map(credential_for).collect();
        let queue = match previous {
            None => HashQueue::Address(self.peer.ip()),
            Some(previous) => HashQueue::User(&previous.user),
        };
        let result =
            match self.context.password_hasher.find_match(queue, message, credentials).await {
                Some((mechanism, credential)) => {
                    Ok(VerifiedCredential { mechanism, credential, final_message: String::new() })
                }
                None => Err(SaslError::InvalidCredentials),
            };
        Attempt { user, result }
    }

    async fn read_token(&mut self, is_bare: bool) -> Option<Token> {
        let (header, bytes) = if is_bare {
            (None, self.read_frame().await?.freeze())
        } else {
            let (header, request) = self.read_request().await?;
            let Request::SaslAuthenticate(request) = request else {
                if let Request::SaslHandshake(_) = request {
                    self.respond(&header, &unexpected_sasl_handshake()).await;
                }
                return self.fail("", &format_args!("{:?} came in the middle of SASL", header.api));
            };
            (Some(header), request.auth_bytes)
        };
        Some(Token { bytes, header, received_at: self.context.runtime.now() })
    }

    /// Sends `message` in the form in which the client sent `received`.
    async fn send_token(
        &mut self,
        received: &Token,
        message: &str,
        lifetime: Option<Duration>,
    ) -> Option<()> {
        let Some(header) = &received.header else {
            let output = self.writer.output.tail();
            output.put_u32(message.len() as u32);
            output.put_slice(message.as_bytes());
            return self.writer.send_all().await.ok();
        };
        let lifetime = lifetime.filter(|_| header.version > 0).unwrap_or_default();
        let response = SaslAuthenticateResponse::default()
            .with_error_message(None)
            .with_auth_bytes(Bytes::copy_from_slice(message.as_bytes()))
            .with_session_lifetime_ms(lifetime.as_millis() as i64);
        self.respond(header, &response).await
    }

    async fn reject<T>(&mut self, token: &Token, user: &str, error: SaslError) -> Option<T> {
        self.fail::<()>(user, &error);
        self.context.runtime.sleep_until(token.received_at + FAILURE_DELAY).await;
        let response = SaslAuthenticateResponse::default()
            .with_error_code(Code::SaslAuthenticationFailed.code())
            .with_error_message(Some(format!("Authentication failed: {error}").into()));
        self.respond(token.header.as_ref()?, &response).await;
        None
    }

    async fn read_request(&mut self) -> Option<(RequestContext, Request)> {
        match request::decode(self.read_frame().await?) {
            Ok(decoded) => Some(decoded),
            // The error is not logged, because bytes that are not a request may be a password.
            Err(_) => self.fail("", &"a request is malformed"),
        }
    }

    async fn read_frame(&mut self) -> Option<BytesMut> {
        match self.reader.next_small(MAX_REQUEST_BYTES).await {
            Ok(frame) => frame,
            Err(FrameError::Size { .. }) => self.fail("", &"a request is too large, or is TLS"),
            Err(_) => None,
        }
    }

    async fn respond<T: Encodable + HeaderVersion>(
        &mut self,
        header: &RequestContext,
        response: &T,
    ) -> Option<()> {
        encode(header, response, &mut self.writer.output).ok()?;
        self.writer.send_all().await.ok()
    }

    /// Audits the failure, and returns `None`.
    fn fail<T>(&self, user: &str, reason: &dyn Display) -> Option<T> {
        audit_authentication_failure(&self.listener.metrics, self.peer, user, reason);
        None
    }
}

/// Checks that the credential was not replaced during the exchange. Returns when its user was created.
fn check_current(
    image: &ClusterState,
    user: &str,
    verified: &VerifiedCredential,
) -> Result<MetadataSequence, SaslError> {
    match image.access().user(user) {
        Some(user) if user.credentials.get(&verified.mechanism) == Some(&verified.credential) => {
            Ok(user.since)
        }
        _ => Err(SaslError::InvalidCredentials),
    }
}

fn check_unchanged(
    previous: Option<&Identity>,
    user: &str,
    mechanism: SaslMechanism,
) -> Result<(), SaslError> {
    let Some(previous) = previous else { return Ok(()) };
    match previous.proof {
        Proof::Password { session, .. }
            if session.mechanism == mechanism && previous.user == user =>
        {
            Ok(())
        }
        _ => Err(SaslError::Impersonation),
    }
}
