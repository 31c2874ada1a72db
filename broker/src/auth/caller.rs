//! The client of a connection, and the authorization of its requests.

use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use kafka_protocol::ResponseError as Code;
use millrace_broker_runtime::ApiError;
use millrace_ids::Moment;
use millrace_metadata::access::{
    CLUSTER_RESOURCE_NAME, Operation, PrincipalAcls, ResourceKind, principal,
};
use millrace_metadata::settings::ClusterSettings;
use millrace_metadata::{ClusterState, MetadataPosition};
use millrace_runtime::Runtime;
use parking_lot::Mutex;

use super::audit::{AUDIT_TARGET, truncate_for_log};
use super::identity::{Identity, Proof};
use crate::metrics::ListenerMetrics;

/// A denied client usually retries at once, so only this many denials of a connection are logged in
/// each window.
const MAX_LOGGED_DENIALS: u32 = 32;
const DENIAL_WINDOW: Duration = Duration::from_secs(10);

pub(crate) struct Caller {
    pub(crate) peer: SocketAddr,
    pub(crate) identity: Identity,
    /// The longest that a SASL session may last, by the current settings.
    pub(crate) max_session_lifetime: Option<Duration>,
    runtime: Arc<dyn Runtime>,
    listener: Arc<ListenerMetrics>,
    principal: String,
    /// ACLs apply, whatever the metadata image says about the cluster's listeners.
    always_enforces_acls: bool,
    /// The position of the image from which `permissions` were computed.
    position: Option<MetadataPosition>,
    permissions: Permissions,
    denials: Mutex<DenialWindow>,
}

enum Permissions {
    None,
    Acls(PrincipalAcls),
    All,
}

struct DenialWindow {
    start: Moment,
    count: u32,
}

impl Caller {
    /// The caller may do nothing before the first [`Caller::refresh`].
    pub(crate) fn new(
        runtime: Arc<dyn Runtime>,
        listener: Arc<ListenerMetrics>,
        peer: SocketAddr,
        identity: Identity,
        always_enforces_acls: bool,
    ) -> Caller {
        Caller {
            principal: principal(&identity.user),
            denials: Mutex::new(DenialWindow { start: runtime.now(), count: 0 }),
            peer,
            identity,
            max_session_lifetime: None,
            runtime,
            listener,
            always_enforces_acls,
            position: None,
            permissions: Permissions::None,
        }
    }

    pub(crate) fn listener_name(&self) -> &str {
        &self.listener.name
    }

    /// This must precede each request. Returns whether the caller's identity is still valid.
    pub(crate) fn refresh(&mut self, image: &ClusterState) -> bool {
        if self.position.replace(image.position()) != Some(image.position()) {
            if let Proof::Password { .. } = self.identity.proof {
                self.max_session_lifetime =
                    ClusterSettings::resolve(image.spec()).max_reauth_interval;
            }
            self.permissions = self.permissions_in(image);
        }
        !matches!(self.permissions, Permissions::None)
    }

    fn permissions_in(&self, image: &ClusterState) -> Permissions {
        if !self.identity.is_valid_in(image) {
            return Permissions::None;
        }
        let enforces_acls = self.always_enforces_acls || image.is_secured();
        if !enforces_acls || image.spec().super_users.contains(&self.identity.user) {
            return Permissions::All;
        }
        Permissions::Acls(image.access().acls_for(&self.principal, self.peer.ip()))
    }

    /// Returns `None` if the caller may do everything.
    pub(crate) fn acls(&self) -> Option<&PrincipalAcls> {
        match &self.permissions {
            Permissions::None => unreachable!("no request is served for an invalid identity"),
            Permissions::Acls(acls) => Some(acls),
            Permissions::All => None,
        }
    }

    /// This logs no denial. It is for what is merely hidden, or can be allowed in another way.
    pub(crate) fn is_allowed(&self, operation: Operation, kind: ResourceKind, name: &str) -> bool {
        self.acls().is_none_or(|acls| acls.allows(operation, kind, name))
    }

    pub(crate) fn is_allowed_on_cluster(&self, operation: Operation) -> bool {
        self.is_allowed(operation, ResourceKind::Cluster, CLUSTER_RESOURCE_NAME)
    }

    pub(crate) fn can_describe_topic(&self, name: &str) -> bool {
        self.is_allowed(Operation::Describe, ResourceKind::Topic, name)
    }

    pub(crate) fn authorize_topic(&self, operation: Operation, name: &str) -> Result<(), Code> {
        self.authorize(operation, ResourceKind::Topic, name, Code::TopicAuthorizationFailed)
    }

    pub(crate) fn authorize_group(&self, operation: Operation, id: &str) -> Result<(), Code> {
        self.authorize(operation, ResourceKind::Group, id, Code::GroupAuthorizationFailed)
    }

    pub(crate) fn authorize_transactional_id(
        &self,
        operation: Operation,
        id: &str,
    ) -> Result<(), Code> {
        let code = Code::TransactionalIdAuthorizationFailed;
        self.authorize(operation, ResourceKind::TransactionalId, id, code)
    }

    pub(crate) fn authorize_cluster(&self, operation: Operation) -> Result<(), Code> {
        let code = Code::ClusterAuthorizationFailed;
        self.authorize(operation, ResourceKind::Cluster, CLUSTER_RESOURCE_NAME, code)
    }

    pub(crate) fn authorize_topic_creation(&self, name: &str) -> Result<(), Code> {
        if self.is_allowed_on_cluster(Operation::Create) {
            return Ok(());
        }
        self.authorize_topic(Operation::Create, name)
    }

    /// Returns a bit for each operation that applies to the resource and is allowed (KIP-430).
    pub(crate) fn authorized_operations(&self, kind: ResourceKind, name: &str) -> i32 {
        use Operation::*;
        let applicable: &[Operation] = match kind {
            ResourceKind::Topic => {
                &[Read, Write, Create, Delete, Alter, Describe, DescribeConfigs, AlterConfigs]
            }
            ResourceKind::Group => &[Read, Delete, Describe, DescribeConfigs, AlterConfigs],
            ResourceKind::Cluster if self.is_allowed(Describe, kind, name) => &[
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
        let allowed =
            applicable.iter().filter(|&&operation| self.is_allowed(operation, kind, name));
        allowed.map(|&operation| 1 << operation as i32).sum()
    }

    /// Logs an administrator's change, unless it was rejected. `change` must quote the client's text.
    pub(crate) fn audit_change<T>(&self, result: &Result<T, ApiError>, change: fmt::Arguments<'_>) {
        let (principal, peer) = (&self.principal, self.peer);
        match result {
            Ok(_) => tracing::info!(target: AUDIT_TARGET, principal, %peer, "changed: {change}"),
            Err(ApiError { code: Code::RequestTimedOut, .. }) => {
                tracing::info!(target: AUDIT_TARGET, principal, %peer, "perhaps changed: {change}")
            }
            Err(_) => {}
        }
    }

    fn authorize(
        &self,
        operation: Operation,
        kind: ResourceKind,
        name: &str,
        denial_code: Code,
    ) -> Result<(), Code> {
        if self.is_allowed(operation, kind, name) {
            return Ok(());
        }
        self.listener.authorization_denials.add(1);
        if self.denials.lock().count(self.runtime.now()) <= MAX_LOGGED_DENIALS {
            let (principal, peer, name) = (&self.principal, self.peer, truncate_for_log(name));
            tracing::info!(target: AUDIT_TARGET, principal, %peer, "denied: {operation:?} on {kind:?} {name:?}");
        }
        Err(denial_code)
    }
}

impl DenialWindow {
    /// Counts a denial, and returns how many the current window has had.
    fn count(&mut self, now: Moment) -> u32 {
        if now.since(self.start) > DENIAL_WINDOW {
            *self = DenialWindow { start: now, count: 0 };
        }
        self.count = self.count.saturating_add(1);
        self.count
    }
}
