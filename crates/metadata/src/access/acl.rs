//! What an ACL says.

use std::fmt;
use std::net::IpAddr;

use super::coded;

/// As a literal resource name, a user's name or a host, it stands for all.
pub const WILDCARD: &str = "*";
/// The name of the one resource of the kind `Cluster`.
pub const CLUSTER_RESOURCE_NAME: &str = "kafka-cluster";
const MAX_TEXT_BYTES: usize = 1024;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Acl {
    /// Such as `User:alice`.
    pub principal: String,
    pub rule: AclRule,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct AclRule {
    pub kind: ResourceKind,
    pub name: String,
    pub pattern: PatternKind,
    pub operation: Operation,
    pub effect: Effect,
    /// An IP address, or the wildcard.
    pub host: String,
}

coded! {
    /// ACLs on the last two are kept for those who migrate, and govern nothing.
    ResourceKind {
        Topic = 2,
        Group = 3,
        Cluster = 4,
        TransactionalId = 5,
        DelegationToken = 6,
        User = 7,
    }
}

coded! {
    PatternKind {
        Literal = 3,
        Prefixed = 4,
    }
}

coded! {
    Operation {
        All = 2,
        Read = 3,
        Write = 4,
        Create = 5,
        Delete = 6,
        Alter = 7,
        Describe = 8,
        ClusterAction = 9,
        DescribeConfigs = 10,
        AlterConfigs = 11,
        IdempotentWrite = 12,
        CreateTokens = 13,
        DescribeTokens = 14,
        TwoPhaseCommit = 15,
    }
}

coded! {
    Effect {
        Deny = 2,
        Allow = 3,
    }
}

impl Acl {
    /// Says why it cannot be stored.
    pub fn check(&self) -> Result<(), String> {
        let Acl { principal, rule: AclRule { kind, name, host, .. } } = self;
        if [principal, name, host].iter().any(|text| text.len() > MAX_TEXT_BYTES) {
            Err(format!("an ACL's principal, name and host have at most {MAX_TEXT_BYTES} bytes"))
        } else if name.is_empty() {
            Err("an ACL needs the name of a resource".into())
        } else if *kind == ResourceKind::Cluster && name != CLUSTER_RESOURCE_NAME {
            Err(format!("the cluster's name in an ACL is {CLUSTER_RESOURCE_NAME:?}, not {name:?}"))
        } else if !principal.contains(':') {
            Err(format!("a principal is written as in \"User:alice\", not {principal:?}"))
        } else {
            Ok(())
        }
    }
}

impl AclRule {
    pub fn matches_resource(&self, name: &str) -> bool {
        match self.pattern {
            PatternKind::Literal => self.name == name || self.name == WILDCARD,
            PatternKind::Prefixed => name.starts_with(&self.name),
        }
    }

    /// Only what is allowed implies anything more.
    pub(super) fn decides(&self, kind: ResourceKind, operation: Operation, host: IpAddr) -> bool {
        use Operation::{All, Alter, AlterConfigs, Delete, Describe, DescribeConfigs, Read, Write};
        let is_implied = matches!(
            (self.operation, operation),
            (Read | Write | Delete | Alter, Describe) | (AlterConfigs, DescribeConfigs)
        );
        self.kind == kind
            && ([All, operation].contains(&self.operation)
                || (is_implied && self.effect == Effect::Allow))
            && (self.host == WILDCARD
                || self.host.parse().is_ok_and(|ip: IpAddr| ip.to_canonical() == host))
    }
}

/// Fit for a log: whatever a client wrote is quoted.
impl fmt::Display for Acl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Acl { principal, rule: AclRule { kind, name, pattern, operation, effect, host } } =
            self;
        write!(
            f,
            "{effect:?} {principal:?} from {host:?} to {operation:?} {pattern:?} {kind:?} {name:?}"
        )
    }
}
