//! Who may connect, what they may do, and how fast: users, ACLs and quotas.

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

/// A clone shares each user, and each principal's rules.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct AccessControl {
    users: BTreeMap<String, Arc<User>>,
    /// How many credentials have each.
    shapes: BTreeMap<(ScramMechanism, CredentialShape), usize>,
    /// By principal.
    rules: BTreeMap<String, Arc<Rules>>,
    acl_count: usize,
    quotas: BTreeMap<QuotaEntity, Quota>,
    decoy_key: Option<DecoyKey>,
}

/// By the name in the rule.
type Rules = BTreeMap<String, BTreeSet<AclRule>>;

/// A secret from which all brokers make up the same salt for a user that does not exist.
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
    /// One without a rate is removed.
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

    /// Those that some user's credential has.
    pub fn credential_shapes(
        &self,
        mechanism: ScramMechanism,
    ) -> impl Iterator<Item = CredentialShape> {
        self.shapes.keys().filter(move |(of, _)| *of == mechanism).map(|&(_, shape)| shape)
    }

    /// Each with its principal.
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
        let named = self.rules.get(principal).and_then(|rules| rules.get(&rule.name));
        named.is_some_and(|rules| rules.contains(rule))
    }

    pub fn quotas(&self) -> &BTreeMap<QuotaEntity, Quota> {
        &self.quotas
    }

    /// `None` until the first user is made.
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

    /// What makes this from nothing.
    pub(crate) fn as_changes(&self) -> impl Iterator<Item = AccessChange> {
        let users = self.users().map(|(name, it)| AccessChange::SetUser(name.into(), it.clone()));
        let acls = self.acls().map(|(principal, rule)| {
            AccessChange::AddAcl(Acl { principal: principal.into(), rule: rule.clone() })
        });
        let quotas = self.quotas.iter().map(|(of, &it)| AccessChange::SetQuota(of.clone(), it));
        users.chain(acls).chain(quotas).chain(self.decoy_key.map(AccessChange::SetDecoyKey))
    }

    fn replace_user(&mut self, name: String, user: Option<User>) {
        let before = self.users.remove(&name);
        for (&mechanism, credential) in before.iter().flat_map(|it| &it.credentials) {
            if let Entry::Occupied(mut count) = self.shapes.entry((mechanism, credential.shape())) {
                *count.get_mut() -= 1;
                if *count.get() == 0 {
                    count.remove();
                }
            }
        }
        for (&mechanism, credential) in user.iter().flat_map(|it| &it.credentials) {
            *self.shapes.entry((mechanism, credential.shape())).or_default() += 1;
        }
        self.users.extend(user.map(|user| (name, Arc::new(user))));
    }

    fn remove_acl(&mut self, Acl { principal, rule }: &Acl) {
        let Some(rules) = self.rules.get_mut(principal).map(Arc::make_mut) else { return };
        let Some(named) = rules.get_mut(&rule.name) else { return };
        self.acl_count -= usize::from(named.remove(rule));
        if named.is_empty() {
            rules.remove(&rule.name);
        }
        if rules.is_empty() {
            self.rules.remove(principal);
        }
    }
}

/// An enum whose values Kafka's protocol numbers. The stored form uses the same numbers.
macro_rules! coded {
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
                Self::ALL.iter().copied().find(|&it| it as i32 == code)
            }
        }
    };
}
use coded;
