//! Who is at the far end of a connection, what they may do, and the log of both.

use std::fmt::{self, Display};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use kafka_protocol::ResponseError as Code;
use millrace_ids::MetadataSequence;
use millrace_metadata::access::{
    ANONYMOUS, CLUSTER_RESOURCE_NAME, Fingerprint, Operation, PrincipalAcls, ResourceKind,
    principal,
};
use millrace_metadata::settings::ClusterSettings;
use millrace_metadata::{ClusterState, MetadataPosition};
use parking_lot::Mutex;

use super::codes::Failure;
use super::sasl::Session;
use crate::listener::Listener;

const AUDIT: &str = "millrace::audit";
/// A denied client mostly asks again at once. Each connection's denials are logged up to this rate.
const MAX_DENIALS: u32 = 32;
const DENIAL_WINDOW: Duration = Duration::from_secs(10);
const MAX_LOGGED_BYTES: usize = 300;

#[derive(Clone, Debug)]
pub(super) struct Identity {
    pub(super) user: String,
    pub(super) proof: Proof,
}

/// What must stay true in the cluster state for the connection to stay open.
#[derive(Clone, Copy, Debug)]
pub(super) enum Proof {
    /// Nothing.
    Final,
    Password {
        since: MetadataSequence,
        session: Session,
    },
    Certificate(Fingerprint),
}

impl Identity {
    pub(super) fn anonymous() -> Identity {
        Identity { user: ANONYMOUS.to_owned(), proof: Proof::Final }
    }

    pub(super) fn holds(&self, state: &ClusterState) -> bool {
        let user = state.access().user(&self.user);
        match &self.proof {
            Proof::Final => true,
            Proof::Password { since, .. } => {
                user.is_some_and(|it| it.since == *since && !it.credentials.is_empty())
            }
            Proof::Certificate(shown) => user.is_some_and(|it| it.certificates.contains(shown)),
        }
    }
}

pub(super) struct Caller {
    pub(super) listener: Arc<Listener>,
    pub(super) peer: SocketAddr,
    pub(super) identity: Identity,
    principal: String,
    /// ACLs apply, whatever the state says of the listeners.
    is_guarded: bool,
    /// Of a SASL session, by the present settings.
    pub(super) max_session: Option<Duration>,
    seen: Option<MetadataPosition>,
    rights: Rights,
    denials: Mutex<(Instant, u32)>,
}

enum Rights {
    None,
    Granted(PrincipalAcls),
    All,
}

impl Caller {
    /// It may do nothing before [`Caller::refresh`].
    pub(super) fn new(
        listener: Arc<Listener>,
        peer: SocketAddr,
        identity: Identity,
        is_guarded: bool,
    ) -> Caller {
        let (principal, denials) = (principal(&identity.user), Mutex::new((Instant::now(), 0)));
        Caller {
            listener,
            peer,
            identity,
            principal,
            is_guarded,
            max_session: None,
            seen: None,
            rights: Rights::None,
            denials,
        }
    }

    /// Precedes each request. Returns whether the caller is still who it has shown to be.
    pub(super) fn refresh(&mut self, state: &ClusterState) -> bool {
        if self.seen.replace(state.position()) != Some(state.position()) {
            if let Proof::Password { .. } = self.identity.proof {
                self.max_session = ClusterSettings::resolve(state.spec()).max_reauth_interval;
            }
            self.rights = if !self.identity.holds(state) {
                Rights::None
            } else if !(self.is_guarded || state.is_secured())
                || state.spec().super_users.contains(&self.identity.user)
            {
                Rights::All
            } else {
                Rights::Granted(state.access().acls_for(&self.principal, self.peer.ip()))
            };
        }
        !matches!(self.rights, Rights::None)
    }

    /// `None` if nothing is denied.
    pub(super) fn grants(&self) -> Option<&PrincipalAcls> {
        match &self.rights {
            Rights::None => unreachable!("no request is served without rights"),
            Rights::Granted(grants) => Some(grants),
            Rights::All => None,
        }
    }

    /// For what is merely hidden, or has another way to be allowed: nothing is logged.
    pub(super) fn may(&self, operation: Operation, kind: ResourceKind, name: &str) -> bool {
        self.grants().is_none_or(|grants| grants.allows(operation, kind, name))
    }

    pub(super) fn may_on_cluster(&self, operation: Operation) -> bool {
        self.may(operation, ResourceKind::Cluster, CLUSTER_RESOURCE_NAME)
    }

    pub(super) fn sees(&self, topic: &str) -> bool {
        self.may(Operation::Describe, ResourceKind::Topic, topic)
    }

    pub(super) fn on_topic(&self, operation: Operation, name: &str) -> Result<(), Code> {
        self.demand(operation, ResourceKind::Topic, name, Code::TopicAuthorizationFailed)
    }

    pub(super) fn on_group(&self, operation: Operation, id: &str) -> Result<(), Code> {
        self.demand(operation, ResourceKind::Group, id, Code::GroupAuthorizationFailed)
    }

    pub(super) fn on_transaction(&self, operation: Operation, id: &str) -> Result<(), Code> {
        let code = Code::TransactionalIdAuthorizationFailed;
        self.demand(operation, ResourceKind::TransactionalId, id, code)
    }

    pub(super) fn on_cluster(&self, operation: Operation) -> Result<(), Code> {
        self.demand(
            operation,
            ResourceKind::Cluster,
            CLUSTER_RESOURCE_NAME,
            Code::ClusterAuthorizationFailed,
        )
    }

    pub(super) fn on_new_topic(&self, name: &str) -> Result<(), Code> {
        match self.may_on_cluster(Operation::Create) {
            true => Ok(()),
            false => self.on_topic(Operation::Create, name),
        }
    }

    /// A bit for each operation that applies to the resource and is allowed (KIP-430).
    pub(super) fn operations(&self, kind: ResourceKind, name: &str) -> i32 {
        use Operation::*;
        let applying: &[Operation] = match kind {
            ResourceKind::Topic => {
                &[Read, Write, Create, Delete, Alter, Describe, DescribeConfigs, AlterConfigs]
            }
            ResourceKind::Group => &[Read, Delete, Describe, DescribeConfigs, AlterConfigs],
            ResourceKind::Cluster if self.may(Describe, kind, name) => &[
                Create,
                Alter,
                Describe,
                ClusterAction,
                DescribeConfigs,
                AlterConfigs,
                IdempotentWrite,
            ],
            _ => &[],
        };
        applying.iter().filter(|&&it| self.may(it, kind, name)).map(|&it| 1 << it as i32).sum()
    }

    /// Logs an administrator's change, unless it was refused. `what` must quote the client's text.
    pub(super) fn note_change<T>(&self, outcome: &Result<T, Failure>, what: fmt::Arguments<'_>) {
        let (principal, peer) = (&self.principal, self.peer);
        match outcome {
            Ok(_) => tracing::info!(target: AUDIT, principal, %peer, "changed: {what}"),
            Err(Failure { code: Code::RequestTimedOut, .. }) => {
                tracing::info!(target: AUDIT, principal, %peer, "perhaps changed: {what}")
            }
            Err(_) => {}
        }
    }

    fn demand(
        &self,
        operation: Operation,
        kind: ResourceKind,
        name: &str,
        code: Code,
    ) -> Result<(), Code> {
        if self.may(operation, kind, name) {
            return Ok(());
        }
        self.listener.visits.denials.add(1);
        let mut denials = self.denials.lock();
        if denials.0.elapsed() > DENIAL_WINDOW {
            *denials = (Instant::now(), 0);
        }
        denials.1 = denials.1.saturating_add(1);
        if denials.1 <= MAX_DENIALS {
            let (principal, peer, name) = (&self.principal, self.peer, clip(name));
            tracing::info!(target: AUDIT, principal, %peer, "denied: {operation:?} on {kind:?} {name:?}");
        }
        Err(code)
    }
}

/// `user` is empty if the client has not named one.
pub(super) fn note_failure(
    listener: &Listener,
    peer: SocketAddr,
    user: &str,
    reason: &dyn Display,
) {
    listener.visits.authentication_failures.add(1);
    let principal = (!user.is_empty()).then(|| principal(clip(user)));
    let listener = &listener.name;
    tracing::info!(target: AUDIT, principal, %peer, listener, "authentication failed: {reason}");
}

fn clip(text: &str) -> &str {
    &text[..text.floor_char_boundary(MAX_LOGGED_BYTES)]
}
