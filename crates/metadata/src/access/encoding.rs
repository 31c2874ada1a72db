//! Conversions between users, ACLs and quotas and their stored form.

use std::num::NonZeroU64;

use millrace_credentials::{ScramCredential, ScramMechanism};
use millrace_ids::MetadataSequence;

use super::{
    AccessChange, Acl, AclRule, DecoyKey, Effect, Operation, PatternKind, Quota, QuotaEntity,
    QuotaSelector, ResourceKind, User,
};
use crate::encoding::required;
use crate::proto::access_change::Kind;
use crate::{DecodeError, proto};

impl From<AccessChange> for proto::AccessChange {
    fn from(change: AccessChange) -> Self {
        let kind = match change {
            AccessChange::SetUser(name, user) => Kind::SetUser((name, user).into()),
            AccessChange::RemoveUser(name) => Kind::RemoveUser(name),
            AccessChange::AddAcl(acl) => Kind::AddAcl(acl.into()),
            AccessChange::RemoveAcl(acl) => Kind::RemoveAcl(acl.into()),
            AccessChange::SetQuota(entity, quota) => Kind::SetQuota((entity, quota).into()),
            AccessChange::SetDecoyKey(DecoyKey(key)) => {
                Kind::SetDecoyKey(proto::Uuid { high: (key >> 64) as u64, low: key as u64 })
            }
        };
        Self { kind: Some(kind) }
    }
}

impl TryFrom<proto::AccessChange> for AccessChange {
    type Error = DecodeError;

    fn try_from(change: proto::AccessChange) -> Result<Self, DecodeError> {
        Ok(match required(change.kind, "kind of change")? {
            Kind::SetUser(user) => {
                let (name, user) = user.try_into()?;
                AccessChange::SetUser(name, user)
            }
            Kind::RemoveUser(name) => AccessChange::RemoveUser(name),
            Kind::AddAcl(acl) => AccessChange::AddAcl(acl.try_into()?),
            Kind::RemoveAcl(acl) => AccessChange::RemoveAcl(acl.try_into()?),
            Kind::SetQuota(quota) => {
                let (entity, quota) = quota.into();
                AccessChange::SetQuota(entity, quota)
            }
            Kind::SetDecoyKey(proto::Uuid { high, low }) => {
                AccessChange::SetDecoyKey(DecoyKey(u128::from(high) << 64 | u128::from(low)))
            }
        })
    }
}

impl From<(String, User)> for proto::User {
    fn from((name, user): (String, User)) -> Self {
        Self {
            name,
            since: user.since.0,
            credentials: user.credentials.into_iter().map(Into::into).collect(),
            certificates: user.certificates.into_iter().map(Vec::from).collect(),
            owner: user.owner.map(Into::into),
        }
    }
}

impl TryFrom<proto::User> for (String, User) {
    type Error = DecodeError;

    fn try_from(stored: proto::User) -> Result<Self, DecodeError> {
        let fingerprint =
            |bytes: Vec<u8>| bytes.try_into().map_err(|_| DecodeError::Field("fingerprint"));
        let credentials = stored.credentials.into_iter().map(TryInto::try_into);
        let certificates = stored.certificates.into_iter().map(fingerprint);
        let user = User {
            since: MetadataSequence(stored.since),
            credentials: credentials.collect::<Result<_, _>>()?,
            certificates: certificates.collect::<Result<_, _>>()?,
            owner: stored.owner.map(Into::into),
        };
        Ok((stored.name, user))
    }
}

impl From<(ScramMechanism, ScramCredential)> for proto::ScramCredential {
    fn from((mechanism, credential): (ScramMechanism, ScramCredential)) -> Self {
        let ScramCredential { salt, iterations, stored_key, server_key } = credential;
        Self { mechanism: mechanism as i32, salt, iterations, stored_key, server_key }
    }
}

impl TryFrom<proto::ScramCredential> for (ScramMechanism, ScramCredential) {
    type Error = DecodeError;

    fn try_from(stored: proto::ScramCredential) -> Result<Self, DecodeError> {
        let proto::ScramCredential { mechanism, salt, iterations, stored_key, server_key } = stored;
        let mechanism = required(ScramMechanism::from_code(mechanism), "mechanism")?;
        Ok((mechanism, ScramCredential { salt, iterations, stored_key, server_key }))
    }
}

impl From<Acl> for proto::Acl {
    fn from(Acl { principal, rule }: Acl) -> Self {
        Self { principal, rule: Some(rule.into()) }
    }
}

impl TryFrom<proto::Acl> for Acl {
    type Error = DecodeError;

    fn try_from(proto::Acl { principal, rule }: proto::Acl) -> Result<Self, DecodeError> {
        Ok(Self { principal, rule: required::<proto::AclRule>(rule, "rule")?.try_into()? })
    }
}

impl From<AclRule> for proto::AclRule {
    fn from(AclRule { kind, name, pattern, operation, effect, host }: AclRule) -> Self {
        Self {
            kind: kind as i32,
            name,
            pattern: pattern as i32,
            operation: operation as i32,
            effect: effect as i32,
            host,
        }
    }
}

impl TryFrom<proto::AclRule> for AclRule {
    type Error = DecodeError;

    fn try_from(rule: proto::AclRule) -> Result<Self, DecodeError> {
        Ok(Self {
            kind: required(ResourceKind::from_code(rule.kind), "resource type")?,
            name: rule.name,
            pattern: required(PatternKind::from_code(rule.pattern), "pattern type")?,
            operation: required(Operation::from_code(rule.operation), "operation")?,
            effect: required(Effect::from_code(rule.effect), "permission type")?,
            host: rule.host,
        })
    }
}

impl From<(QuotaEntity, Quota)> for proto::EntityQuota {
    fn from((entity, quota): (QuotaEntity, Quota)) -> Self {
        Self { entity: Some(entity.into()), quota: Some(quota.into()) }
    }
}

impl From<proto::EntityQuota> for (QuotaEntity, Quota) {
    fn from(proto::EntityQuota { entity, quota }: proto::EntityQuota) -> Self {
        (entity.unwrap_or_default().into(), quota.unwrap_or_default().into())
    }
}

impl From<Quota> for proto::Quota {
    fn from(Quota { produce, fetch }: Quota) -> Self {
        let [produce_bytes, fetch_bytes] =
            [produce, fetch].map(|rate| rate.map_or(0, NonZeroU64::get));
        Self { produce_bytes, fetch_bytes }
    }
}

impl From<proto::Quota> for Quota {
    fn from(quota: proto::Quota) -> Self {
        let [produce, fetch] = [quota.produce_bytes, quota.fetch_bytes].map(NonZeroU64::new);
        Self { produce, fetch }
    }
}

impl From<QuotaEntity> for proto::QuotaEntity {
    fn from(entity: QuotaEntity) -> Self {
        let [user, client_id] = [entity.user, entity.client_id].map(|selector| match selector {
            QuotaSelector::Absent => None,
            QuotaSelector::Default => Some(proto::QuotaSelector { name: None }),
            QuotaSelector::Named(name) => Some(proto::QuotaSelector { name: Some(name) }),
        });
        Self { user, client_id }
    }
}

impl From<proto::QuotaEntity> for QuotaEntity {
    fn from(entity: proto::QuotaEntity) -> Self {
        let [user, client_id] = [entity.user, entity.client_id].map(|selector| match selector {
            None => QuotaSelector::Absent,
            Some(proto::QuotaSelector { name: None }) => QuotaSelector::Default,
            Some(proto::QuotaSelector { name: Some(name) }) => QuotaSelector::Named(name),
        });
        Self { user, client_id }
    }
}
