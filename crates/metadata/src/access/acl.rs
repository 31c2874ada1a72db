//! ACL bindings, and the resource types, pattern types and operations that they name.

use std::fmt;
use std::net::IpAddr;

use super::protocol_enum;

/// Matches everything when it is used as a literal resource name, a user name or a host.
pub const WILDCARD: &str = "*";
/// The name of the only resource of type `Cluster`.
pub const CLUSTER_RESOURCE_NAME: &str = "kafka-cluster";
const MAX_TEXT_BYTES: usize = 1024;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Acl {
    /// The principal that the rule applies to, such as `User:alice`.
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
    /// The client's IP address, or the wildcard.
    pub host: String,
}

protocol_enum! {
    /// Kafka's resource types. ACLs on `DelegationToken` and `User` are stored so that they can be
    /// migrated from Kafka, but they have no effect.
    ResourceKind {
        Topic = 2,
        Group = 3,
        Cluster = 4,
        TransactionalId = 5,
        DelegationToken = 6,
        User = 7,
    }
}

protocol_enum! {
    /// Kafka's pattern types, which say how a rule's name matches resource names.
    PatternKind {
        Literal = 3,
        Prefixed = 4,
    }
}

protocol_enum! {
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

protocol_enum! {
    /// Kafka's permission types.
    Effect {
        Deny = 2,
        Allow = 3,
    }
}

impl Acl {
    /// Checks that the ACL can be stored. The error is a message for the client.
    pub fn check(&self) -> Result<(), String> {
        let Acl { principal, rule: AclRule { kind, name, host, .. } } = self;
        if [principal, name, host].iter().any(|text| text.len() > MAX_TEXT_BYTES) {
            return Err(format!(
                "an ACL's principal, name and host have at most {MAX_TEXT_BYTES} bytes"
            ));
        }
        if name.is_empty() {
            return Err("an ACL needs the name of a resource".into());
        }
        if *kind == ResourceKind::Cluster && name != CLUSTER_RESOURCE_NAME {
            return Err(format!(
                "the cluster's name in an ACL is {CLUSTER_RESOURCE_NAME:?}, not {name:?}"
            ));
        }
        if !principal.contains(':') {
            return Err(format!("a principal is written as in \"User:alice\", not {principal:?}"));
        }
        Ok(())
    }
}

impl AclRule {
    pub fn matches_resource(&self, name: &str) -> bool {
        match self.pattern {
            PatternKind::Literal => self.name == name || self.name == WILDCARD,
            PatternKind::Prefixed => name.starts_with(&self.name),
        }
    }

    /// Whether the rule applies to this resource type, operation and host. An operation implies
    /// others, as Read implies Describe, only in a rule that allows it.
    pub(super) fn applies_to(
        &self,
        kind: ResourceKind,
        operation: Operation,
        host: IpAddr,
    ) -> bool {
        use Operation::{All, Alter, AlterConfigs, Delete, Describe, DescribeConfigs, Read, Write};
        let is_implied = matches!(
            (self.operation, operation),
            (Read | Write | Delete | Alter, Describe) | (AlterConfigs, DescribeConfigs)
        );
        let matches_operation = [All, operation].contains(&self.operation)
            || (is_implied && self.effect == Effect::Allow);
        self.kind == kind && matches_operation && self.matches_host(host)
    }

    fn matches_host(&self, host: IpAddr) -> bool {
        self.host == WILDCARD || self.host.parse().is_ok_and(|ip: IpAddr| ip.to_canonical() == host)
    }
}

/// The text is safe to log, because everything that a client supplied is quoted.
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
