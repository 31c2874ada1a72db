//! SaslHandshake and SaslAuthenticate: a connection's first requests, and their repetition (KIP-368).

use std::hash::{BuildHasher, RandomState};
use std::net::SocketAddr;
use std::sync::LazyLock;
use std::time::Duration;

use bytes::{BufMut, Bytes};
use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::{SaslAuthenticateResponse, SaslHandshakeResponse};
use kafka_protocol::protocol::{Encodable, HeaderVersion};
use millrace_credentials::{ScramCredential, ScramMechanism};
use millrace_kafka_wire::request::{self, Request, RequestContext};
use millrace_kafka_wire::response::{Append, api_versions, api_versions_too_new, encode};
use millrace_metadata::settings::ClusterSettings;
use millrace_runtime::random_uuid;
use millrace_sasl::{ClientFirstMessage, PlainMessage, SaslError, decoy_credential};
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep_until};

use super::caller::{Identity, Proof, note_failure};
use super::door::Reader;
use super::frames::Frames;
use super::sending::Sending;
use crate::listener::Listener;
use crate::node::Node;

/// It fits a connection's own buffer, so a stranger takes nothing from the shared budget.
const MAX_REQUEST_BYTES: usize = 16_000;
const MAX_VERSION_REQUESTS: usize = 3;
/// Every failure takes this long, which slows guessing and hides where the check ended.
const FAILURE_DELAY: Duration = Duration::from_millis(100);
const PLAIN: &str = "PLAIN";

/// Anyone can ask for a PLAIN password to be hashed, so that gets one thread.
static HASHING: Semaphore = Semaphore::const_new(1);
/// The ways to it: by address for strangers, and then by name for those who have been let in
/// before. Whoever crowds one delays the others by one hash.
static LANES: [[Semaphore; LANE_COUNT]; 2] =
    [const { [const { Semaphore::const_new(1) }; LANE_COUNT] }; 2];
static LANE_HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::new);
const LANE_COUNT: usize = 64;

/// How and when a connection has authenticated.
#[derive(Clone, Copy, Debug)]
pub(super) struct Session {
    method: Method,
    pub(super) start: Instant,
    /// The client was told to authenticate again.
    pub(super) is_limited: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Method {
    Scram(ScramMechanism),
    Plain,
}

/// Each step gives `None` if the connection is to be closed.
pub(super) struct Login<'a> {
    pub(super) node: &'a Node,
    pub(super) listener: &'a Listener,
    pub(super) peer: SocketAddr,
    pub(super) frames: &'a mut Frames<Reader>,
    pub(super) sending: &'a mut Sending,
}

/// A client's message, and the request that it came in. After a handshake of version 0, none.
struct Token {
    bytes: Bytes,
    head: Option<RequestContext>,
    at: Instant,
}

impl Login<'_> {
    pub(super) async fn first(mut self) -> Option<Identity> {
        for _ in 0..=MAX_VERSION_REQUESTS {
            let (head, request) = self.request().await?;
            match request {
                Request::ApiVersions(_) => self.reply(&head, &api_versions()).await?,
                Request::ApiVersionsTooNew => self.reply(&head, &api_versions_too_new()).await?,
                Request::SaslHandshake(it) => {
                    return self.exchange(&head, &it.mechanism, None).await;
                }
                _ => return self.note("", &format_args!("{:?} came before SASL", head.api)),
            }
        }
        None
    }

    /// From a handshake on. `before` is who the connection has been, and must remain.
    pub(super) async fn exchange(
        mut self,
        head: &RequestContext,
        mechanism: &str,
        before: Option<&Identity>,
    ) -> Option<Identity> {
        let scram = ScramMechanism::ALL.iter().map(|&it| (it.name(), Method::Scram(it)));
        let plain = self.listener.tls.as_ref().map(|_| (PLAIN, Method::Plain));
        let offered: Vec<_> = scram.chain(plain).collect();
        let response = SaslHandshakeResponse::default()
            .with_mechanisms(offered.iter().map(|&(name, _)| name.into()).collect());
        let Some(&(_, method)) = offered.iter().find(|(name, _)| *name == mechanism) else {
            let code = Code::UnsupportedSaslMechanism.code();
            self.reply(head, &response.with_error_code(code)).await;
            return self.note("", &"the mechanism is not offered");
        };
        self.reply(head, &response).await?;

        let mut token = self.token(head.version == 0).await?;
        let (user, proven) = match method {
            Method::Scram(mechanism) => self.scram(mechanism, &mut token).await?,
            Method::Plain => self.plain(&token, before).await?,
        };
        let (state, is_same) = (self.node.state(), |before: &Identity| {
            matches!(before.proof, Proof::Password { session, .. } if session.method == method)
                && before.user == user
        });
        let accepted = proven.and_then(|(mechanism, credential, farewell)| {
            // It may have been replaced while the client was proving itself.
            let found = state.access().user(&user);
            let found = found.filter(|it| it.credentials.get(&mechanism) == Some(&credential));
            let since = found.ok_or(SaslError::InvalidCredentials)?.since;
            before.is_none_or(is_same).then_some((since, farewell)).ok_or(SaslError::Impersonation)
        });
        let (since, farewell) = match accepted {
            Ok(accepted) => accepted,
            Err(refusal) => return self.refuse(&token, &user, refusal).await,
        };
        let life = ClusterSettings::resolve(state.spec()).max_reauth_interval;
        let session = Session { method, start: Instant::now(), is_limited: life.is_some() };
        self.answer(&token, &farewell, life).await?;
        Some(Identity { user, proof: Proof::Password { since, session } })
    }

    /// Leaves the client's last message in `token`.
    async fn scram(
        &mut self,
        mechanism: ScramMechanism,
        token: &mut Token,
    ) -> Option<(String, Proven)> {
        let greeting = match ClientFirstMessage::parse(&token.bytes) {
            Ok(greeting) => greeting,
            Err(refusal) => return Some((String::new(), Err(refusal))),
        };
        let (user, random) = (greeting.user.clone(), format!("{:032x}", random_uuid()));
        let credential = self.credential(&user, mechanism);
        let challenge = greeting.challenge(mechanism, credential.clone(), &random);
        self.answer(token, challenge.message(), None).await?;
        *token = self.token(token.head.is_none()).await?;
        Some((user, challenge.verify(&token.bytes).map(|it| (mechanism, credential, it))))
    }

    async fn plain(
        &mut self,
        token: &Token,
        before: Option<&Identity>,
    ) -> Option<(String, Proven)> {
        let plain = match PlainMessage::parse(&token.bytes) {
            Ok(plain) => plain,
            Err(refusal) => return Some((String::new(), Err(refusal))),
        };
        let user = plain.user.clone();
        let known: Vec<_> =
            ScramMechanism::ALL.iter().map(|&it| (it, self.credential(&user, it))).collect();
        let (lanes, hash) = match before {
            None => (&LANES[0], LANE_HASHER.hash_one(self.peer.ip())),
            Some(before) => (&LANES[1], LANE_HASHER.hash_one(&before.user)),
        };
        let _lane = lanes[hash as usize % LANE_COUNT].acquire().await.ok()?;
        let permit = HASHING.acquire().await.ok()?;
        let hashing = tokio::task::spawn_blocking(move || {
            let _held_even_if_nobody_waits = permit;
            known.into_iter().find(|(mechanism, credential)| plain.matches(*mechanism, credential))
        });
        let fitting = hashing.await.ok()?.ok_or(SaslError::InvalidCredentials);
        Some((user, fitting.map(|(mechanism, credential)| (mechanism, credential, String::new()))))
    }

    fn credential(&self, user: &str, mechanism: ScramMechanism) -> ScramCredential {
        let state = self.node.state();
        let access = state.access();
        // Made in either case, to take the same time.
        // Without a key there is no user to hide.
        let key = access.decoy_key().map_or(0, |key| key.0);
        let stand_in = decoy_credential(mechanism, key, access.credential_shapes(mechanism), user);
        access.user(user).and_then(|it| it.credentials.get(&mechanism)).cloned().unwrap_or(stand_in)
    }

    async fn token(&mut self, is_bare: bool) -> Option<Token> {
        if is_bare {
            return Some(Token {
                bytes: self.frame().await?.freeze(),
                head: None,
                at: Instant::now(),
            });
        }
        match self.request().await? {
            (head, Request::SaslAuthenticate(it)) => {
                Some(Token { bytes: it.auth_bytes, head: Some(head), at: Instant::now() })
            }
            (head, request) => {
                if let Request::SaslHandshake(_) = request {
                    self.reply(&head, &needless_handshake()).await;
                }
                self.note("", &format_args!("{:?} came in the middle of SASL", head.api))
            }
        }
    }

    async fn answer(&mut self, to: &Token, message: &str, life: Option<Duration>) -> Option<()> {
        let Some(head) = &to.head else {
            let out = self.sending.output.tail();
            out.put_u32(message.len() as u32);
            out.put_slice(message.as_bytes());
            return self.sending.send_all().await.ok();
        };
        let life_ms = life.filter(|_| head.version > 0).map_or(0, |it| it.as_millis() as i64);
        let response = SaslAuthenticateResponse::default()
            .with_error_message(None)
            .with_auth_bytes(Bytes::copy_from_slice(message.as_bytes()))
            .with_session_lifetime_ms(life_ms);
        self.reply(head, &response).await
    }

    async fn refuse<T>(&mut self, token: &Token, user: &str, refusal: SaslError) -> Option<T> {
        self.note::<()>(user, &refusal);
        sleep_until(token.at + FAILURE_DELAY).await;
        let response = SaslAuthenticateResponse::default()
            .with_error_code(Code::SaslAuthenticationFailed.code())
            .with_error_message(Some(format!("Authentication failed: {refusal}").into()));
        self.reply(token.head.as_ref()?, &response).await;
        None
    }

    async fn request(&mut self) -> Option<(RequestContext, Request)> {
        // The error is not shown: what is no request may be a password.
        let decoded = request::decode(self.frame().await?);
        decoded.ok().or_else(|| self.note("", &"a request is malformed"))
    }

    async fn frame(&mut self) -> Option<bytes::BytesMut> {
        match self.frames.next_small(MAX_REQUEST_BYTES).await {
            Err(error) if error.is_of_size() => self.note("", &"a request is too large, or is TLS"),
            read => read.ok()?,
        }
    }

    async fn reply<T: Encodable + HeaderVersion>(
        &mut self,
        head: &RequestContext,
        body: &T,
    ) -> Option<()> {
        encode(head, body, &mut self.sending.output).ok()?;
        self.sending.send_all().await.ok()
    }

    fn note<T>(&self, user: &str, reason: &dyn std::fmt::Display) -> Option<T> {
        note_failure(self.listener, self.peer, user, reason);
        None
    }
}

/// The credential that the client has shown to know, and the server's last message.
type Proven = Result<(ScramMechanism, ScramCredential, String), SaslError>;

/// For a connection that has no SASL, or needs no more.
pub(super) fn needless_handshake() -> SaslHandshakeResponse {
    SaslHandshakeResponse::default().with_error_code(Code::IllegalSaslState.code())
}

pub(super) fn needless_token() -> SaslAuthenticateResponse {
    SaslAuthenticateResponse::default()
        .with_error_code(Code::IllegalSaslState.code())
        .with_error_message(Some("this connection awaits no SASL message".into()))
}
