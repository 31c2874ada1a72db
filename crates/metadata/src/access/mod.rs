//! Access control: the users who may connect, their ACLs, and their quotas.

mod acl;
mod authorizer;
mod encoding;
mod quota;
mod user;

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

pub use acl::{
    Acl, AclRule, CLUSTER_RESOURCE_NAME, Effect, Operation, PatternKind, ResourceKind, WILDCARD,
};
pub use authorizer::PrincipalAcls;
use millrace_credentials::{CredentialShape, ScramMechanism};
pub use quota::{Quota, QuotaEntity, QuotaSelector, QuotaType};
pub use user::{
    ANONYMOUS, Fingerprint, User, UserNameError, check_user_name, fingerprint, principal,
};

/// All users, ACLs and quotas of a cluster. A clone shares each user and each principal's rules
/// with the original.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct AccessControl {
    /// The users, by name.
    users: BTreeMap<String, Arc<User>>,
    /// The number of stored credentials that have each mechanism and shape. No count is zero.
    shapes: BTreeMap<(ScramMechanism, CredentialShape), usize>,
    /// The ACL rules, by principal. Every principal in the map has at least one rule.
    rules: BTreeMap<String, Arc<RulesByName>>,
    /// The total number of rules in `rules`.
    acl_count: usize,
    /// The quotas that were set through the Kafka API or for a user. Each has at least one rate.
    quotas: BTreeMap<QuotaEntity, Quota>,
    decoy_key: Option<DecoyKey>,
}

/// The rules of one principal, by the resource name in the rule. No set is empty.
type RulesByName = BTreeMap<String, BTreeSet<AclRule>>;

/// A secret from which every broker derives the same fake salt for a user that does not exist.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct DecoyKey(pub u128);

impl std::fmt::Debug for DecoyKey {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("DecoyKey(..)")
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum AccessChange {
    SetUser(String, User),
    RemoveUser(String),
    AddAcl(Acl),
    RemoveAcl(Acl),
    /// Sets a quota, or removes it if it has no rate.
    SetQuota(QuotaEntity, Quota),
    SetDecoyKey(DecoyKey),
}

impl AccessControl {
    pub fn user(&self, name: &str) -> Option<&User> {
        self.users.get(name).map(Arc::as_ref)
    }

    pub fn users(&self) -> impl ExactSizeIterator<Item = (&str, &User)> {
        self.users.iter().map(|(name, user)| (name.as_str(), user.as_ref()))
    }

    /// Returns the shapes that at least one stored credential of this mechanism has.
    pub fn credential_shapes(
        &self,
        mechanism: ScramMechanism,
    ) -> impl Iterator<Item = CredentialShape> {
        self.shapes.keys().filter(move |(other, _)| *other == mechanism).map(|&(_, shape)| shape)
    }

    /// Returns every rule with its principal.
    pub fn acls(&self) -> impl Iterator<Item = (&str, &AclRule)> {
        let principals = self.rules.keys().map(String::as_str);
        principals.flat_map(|principal| self.rules_of(principal).map(move |rule| (principal, rule)))
    }

    pub fn acl_count(&self) -> usize {
        self.acl_count
    }

    pub fn rules_of(&self, principal: &str) -> impl Iterator<Item = &AclRule> + use<'_> {
        self.rules.get(principal).into_iter().flat_map(|rules| rules.values().flatten())
    }

    pub fn has_acl(&self, Acl { principal, rule }: &Acl) -> bool {
        let same_name = self.rules.get(principal).and_then(|rules| rules.get(&rule.name));
        same_name.is_some_and(|rules| rules.contains(rule))
    }

    pub fn quotas(&self) -> &BTreeMap<QuotaEntity, Quota> {
        &self.quotas
    }

    /// Returns `None` until the first user is created.
    pub fn decoy_key(&self) -> Option<DecoyKey> {
        self.decoy_key
    }

    pub fn apply(&mut self, change: AccessChange) {
        match change {
            AccessChange::SetUser(name, user) => self.replace_user(name, Some(user)),
            AccessChange::RemoveUser(name) => self.replace_user(name, None),
            AccessChange::AddAcl(Acl { principal, rule }) => {
                let rules = Arc::make_mut(self.rules.entry(principal).or_default());
                let is_new = rules.entry(rule.name.clone()).or_default().insert(rule);
                self.acl_count += usize::from(is_new);
            }
            AccessChange::RemoveAcl(acl) => self.remove_acl(&acl),
            AccessChange::SetQuota(entity, quota) if quota == Quota::default() => {
                _ = self.quotas.remove(&entity)
            }
            AccessChange::SetQuota(entity, quota) => _ = self.quotas.insert(entity, quota),
            AccessChange::SetDecoyKey(key) => self.decoy_key = Some(key),
        }
    }

    /// Returns the changes that rebuild this value from an empty one.
    pub(crate) fn as_changes(&self) -> impl Iterator<Item = AccessChange> {
        let users =
            self.users().map(|(name, user)| AccessChange::SetUser(name.into(), user.clone()));
        let acls = self.acls().map(|(principal, rule)| {
            AccessChange::AddAcl(Acl { principal: principal.into(), rule: rule.clone() })
        });
        let quotas = self
            .quotas
            .iter()
            .map(|(entity, &quota)| AccessChange::SetQuota(entity.clone(), quota));
        users.chain(acls).chain(quotas).chain(self.decoy_key.map(AccessChange::SetDecoyKey))
    }

    fn replace_user(&mut self, name: String, user: Option<User>) {
        let previous = self.users.remove(&name);
        for (&mechanism, credential) in previous.iter().flat_map(|user| &user.credentials) {
            if let Entry::Occupied(mut count) = self.shapes.entry((mechanism, credential.shape())) {
                *count.get_mut() -= 1;
                if *count.get() == 0 {
                    count.remove();
                }
            }
        }
        for (&mechanism, credential) in user.iter().flat_map(|user| &user.credentials) {
            *self.shapes.entry((mechanism, credential.shape())).or_default() += 1;
        }
        self.users.extend(user.map(|user| (name, Arc::new(user))));
    }

    fn remove_acl(&mut self, Acl { principal, rule }: &Acl) {
        let Some(rules) = self.rules.get_mut(principal).map(Arc::make_mut) else { return };
        let Some(same_name) = rules.get_mut(&rule.name) else { return };
        self.acl_count -= usize::from(same_name.remove(rule));
        if same_name.is_empty() {
            rules.remove(&rule.name);
        }
        if rules.is_empty() {
            self.rules.remove(principal);
        }
    }
}

/// Declares an enum with the numbers of Kafka's protocol. The stored form uses the same numbers.
macro_rules! protocol_enum {
    ($(#[$doc:meta])* $name:ident { $($variant:ident = $code:literal,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub enum $name {
            $($variant = $code,)*
        }

        impl $name {
            pub const ALL: &[$name] = &[$($name::$variant),*];

            pub fn from_code(code: impl Into<i32>) -> Option<$name> {
                let code = code.into();
                Self::ALL.iter().copied().find(|&variant| variant as i32 == code)
            }
        }
    };
}
use protocol_enum;
