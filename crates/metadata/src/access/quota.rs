//! Byte rates by user and by client id.

use std::num::NonZeroU64;

use super::AccessControl;

/// In bytes a second, on each broker.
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
    pub fn rate(&self, flow: QuotaType) -> Option<NonZeroU64> {
        match flow {
            QuotaType::Produce => self.produce,
            QuotaType::Fetch => self.fetch,
        }
    }

    pub fn set(&mut self, flow: QuotaType, rate: Option<NonZeroU64>) {
        match flow {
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
    /// All share one rate.
    #[default]
    Absent,
    /// Each has the rate to itself.
    Default,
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
    /// The most specific rate that applies, in Kafka's order, and who shares it.
    pub fn quota_for(
        &self,
        flow: QuotaType,
        user: &str,
        client_id: &str,
    ) -> Option<(NonZeroU64, QuotaEntity)> {
        let choices = |name: &str| {
            [QuotaSelector::Named(name.into()), QuotaSelector::Default, QuotaSelector::Absent]
        };
        let mut entities = choices(user).into_iter().flat_map(|user| {
            choices(client_id).map(|client_id| QuotaEntity { user: user.clone(), client_id })
        });
        let (rate, found) =
            entities.find_map(|it| Some((self.quotas.get(&it)?.rate(flow)?, it)))?;
        let sharing = |selector, name: &str| match selector {
            QuotaSelector::Default => QuotaSelector::Named(name.into()),
            other => other,
        };
        let (user, client_id) = (sharing(found.user, user), sharing(found.client_id, client_id));
        Some((rate, QuotaEntity { user, client_id }))
    }
}
