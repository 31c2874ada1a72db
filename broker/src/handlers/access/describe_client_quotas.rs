//! DescribeClientQuotas (KIP-546).

use std::collections::BTreeMap;

use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::describe_client_quotas_request::ComponentData;
use kafka_protocol::messages::describe_client_quotas_response::{EntityData, EntryData, ValueData};
use kafka_protocol::messages::{DescribeClientQuotasRequest, DescribeClientQuotasResponse};
use millrace_broker_runtime::ApiError;
use millrace_metadata::access::{Operation, Quota, QuotaEntity, QuotaSelector, QuotaType};

use super::handlers::{AccessHandlers, invalid_request};
use super::quota_names::{
    CLIENT_ID, CONSUMER_BYTE_RATE, IP, PRODUCER_BYTE_RATE, USER, entity_components,
};
use crate::auth::Caller;
use crate::handlers::call::Call;
use crate::handlers::codes::code_and_message;

const MATCH_TYPE_EXACT: i8 = 0;
const MATCH_TYPE_DEFAULT: i8 = 1;
const MATCH_TYPE_SPECIFIED: i8 = 2;

/// The component that an entity must have for each entity type. `None` matches any component of that type.
type EntityFilter<'a> = BTreeMap<&'a str, Option<QuotaSelector>>;

impl AccessHandlers {
    pub(crate) fn describe_client_quotas(
        &self,
        call: Call<'_>,
        request: DescribeClientQuotasRequest,
    ) -> DescribeClientQuotasResponse {
        let result = self.matching_quotas(call.caller, &request);
        let (error_code, error_message) = code_and_message(&result);
        DescribeClientQuotasResponse::default()
            .with_error_code(error_code)
            .with_error_message(error_message)
            .with_entries(result.ok())
    }

    fn matching_quotas(
        &self,
        caller: &Caller,
        request: &DescribeClientQuotasRequest,
    ) -> Result<Vec<EntryData>, ApiError> {
        caller.authorize_cluster(Operation::DescribeConfigs)?;
        let filter = parse_filter(&request.components)?;
        let image = self.metadata.image();
        let quotas = image
            .access()
            .quotas()
            .iter()
            .filter(|(entity, _)| matches_filter(entity, &filter, request.strict));
        Ok(quotas.map(|(entity, quota)| encode_quota(entity, quota)).collect())
    }
}

fn parse_filter(components: &[ComponentData]) -> Result<EntityFilter<'_>, ApiError> {
    let mut filter = EntityFilter::new();
    for component in components {
        let entity_type = component.entity_type.as_str();
        if entity_type.is_empty() || filter.contains_key(entity_type) {
            return Err(invalid_request("an entity type is empty, or is named twice"));
        }
        if ![USER, CLIENT_ID, IP].contains(&entity_type) {
            return Err(ApiError::new(
                Code::UnsupportedVersion,
                format!("the entity type {entity_type:?} is unknown"),
            ));
        }
        let selector = match (component.match_type, &component._match) {
            (MATCH_TYPE_EXACT, Some(name)) => Some(QuotaSelector::Named(name.to_string())),
            (MATCH_TYPE_DEFAULT, None) => Some(QuotaSelector::Default),
            (MATCH_TYPE_SPECIFIED, None) => None,
            _ => {
                return Err(invalid_request(
                    "an exact match needs a name, and the other match types take none",
                ));
            }
        };
        filter.insert(entity_type, selector);
    }
    if filter.len() > 1 && filter.contains_key(IP) {
        return Err(invalid_request("the entity type ip cannot be combined with another"));
    }
    Ok(filter)
}

/// A strict filter does not match an entity that has more components than the filter.
fn matches_filter(entity: &QuotaEntity, filter: &EntityFilter<'_>, is_strict: bool) -> bool {
    let components = entity_components(entity);
    if is_strict && components.len() != filter.len() {
        return false;
    }
    filter.iter().all(|(entity_type, wanted)| match components.get(entity_type) {
        Some(&selector) => wanted.as_ref().is_none_or(|wanted| wanted == selector),
        None => false,
    })
}

fn encode_quota(entity: &QuotaEntity, quota: &Quota) -> EntryData {
    let components = entity_components(entity).into_iter().map(|(entity_type, selector)| {
        let name = match selector {
            QuotaSelector::Named(name) => Some(name.clone().into()),
            QuotaSelector::Default | QuotaSelector::Absent => None,
        };
        EntityData::default().with_entity_type(entity_type.into()).with_entity_name(name)
    });
    let keys = [(PRODUCER_BYTE_RATE, QuotaType::Produce), (CONSUMER_BYTE_RATE, QuotaType::Fetch)];
    let values = keys.into_iter().filter_map(|(key, quota_type)| {
        let rate = quota.rate(quota_type)?.get() as f64;
        Some(ValueData::default().with_key(key.into()).with_value(rate))
    });
    EntryData::default().with_entity(components.collect()).with_values(values.collect())
}
