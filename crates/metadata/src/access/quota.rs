//! Client quotas: byte rates by user and by client id.

use std::num::NonZeroU64;

use super::AccessControl;

/// Rates in bytes per second, which each broker enforces separately. `None` means no limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Quota {
    pub produce: Option<NonZeroU64>,
    pub fetch: Option<NonZeroU64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum QuotaType {
    Produce,
    Fetch,
}

impl Quota {
    pub fn rate(&self, quota_type: QuotaType) -> Option<NonZeroU64> {
        match quota_type {
            QuotaType::Produce => self.produce,
            QuotaType::Fetch => self.fetch,
        }
    }

    pub fn set(&mut self, quota_type: QuotaType, rate: Option<NonZeroU64>) {
        match quota_type {
            QuotaType::Produce => self.produce = rate,
            QuotaType::Fetch => self.fetch = rate,
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct QuotaEntity {
    pub user: QuotaSelector,
    pub client_id: QuotaSelector,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum QuotaSelector {
    /// The quota does not distinguish names, so all of them share one rate.
    #[default]
    Absent,
    /// The quota applies to every name, and each name has the whole rate to itself.
    Default,
    /// The quota applies to this name only.
    Named(String),
}

impl QuotaEntity {
    pub fn of_user(name: &str) -> QuotaEntity {
        QuotaEntity {
            user: QuotaSelector::Named(name.to_owned()),
            client_id: QuotaSelector::Absent,
        }
    }
}

impl AccessControl {
    /// Returns the most specific rate that applies, in Kafka's order of precedence, and the entity
    /// whose connections share that rate.
    pub fn quota_for(
        &self,
        quota_type: QuotaType,
        user: &str,
        client_id: &str,
    ) -> Option<(NonZeroU64, QuotaEntity)> {
        let selectors = |name: &str| {
            [QuotaSelector::Named(name.into()), QuotaSelector::Default, QuotaSelector::Absent]
        };
        let mut entities = selectors(user).into_iter().flat_map(|user| {
            selectors(client_id).map(|client_id| QuotaEntity { user: user.clone(), client_id })
        });
        let (rate, found) = entities
            .find_map(|entity| Some((self.quotas.get(&entity)?.rate(quota_type)?, entity)))?;
        let resolve_default = |selector, name: &str| match selector {
            QuotaSelector::Default => QuotaSelector::Named(name.into()),
            other => other,
        };
        let user = resolve_default(found.user, user);
        let client_id = resolve_default(found.client_id, client_id);
        Some((rate, QuotaEntity { user, client_id }))
    }
}
