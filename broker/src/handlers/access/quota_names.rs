//! Kafka's names for the entity types and the keys of client quotas.

use std::collections::BTreeMap;

use millrace_metadata::access::{QuotaEntity, QuotaSelector};

pub(super) const USER: &str = "user";
pub(super) const CLIENT_ID: &str = "client-id";
/// A client can describe this entity type, but it has no quotas.
pub(super) const IP: &str = "ip";
pub(super) const PRODUCER_BYTE_RATE: &str = "producer_byte_rate";
pub(super) const CONSUMER_BYTE_RATE: &str = "consumer_byte_rate";

/// Returns the components that the entity has, by entity type.
pub(super) fn entity_components(entity: &QuotaEntity) -> BTreeMap<&'static str, &QuotaSelector> {
    let components = [(USER, &entity.user), (CLIENT_ID, &entity.client_id)];
    components.into_iter().filter(|(_, selector)| **selector != QuotaSelector::Absent).collect()
}
