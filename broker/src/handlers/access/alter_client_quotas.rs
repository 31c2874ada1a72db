//! AlterClientQuotas (KIP-546).

use std::collections::BTreeMap;

use kafka_protocol::messages::alter_client_quotas_request::EntryData;
use kafka_protocol::messages::{
    AlterClientQuotasRequest, AlterClientQuotasResponse, alter_client_quotas_response as response,
};
use kafka_protocol::protocol::StrBytes;
use millrace_broker_runtime::ApiError;
use millrace_metadata::access::{Operation, QuotaEntity, QuotaSelector};
use millrace_rpc::proto::AdminResult;
use millrace_rpc::proto::alter_access_request::Rates;
use millrace_rpc::proto::alter_access_request::edit::Kind;

use super::handlers::{AccessHandlers, invalid_request};
use super::quota_names::{
    CLIENT_ID, CONSUMER_BYTE_RATE, PRODUCER_BYTE_RATE, USER, entity_components,
};
use crate::auth::Caller;
use crate::handlers::call::{Call, MAX_CLIENT_ID_BYTES};
use crate::handlers::codes::code_and_message;
use crate::handlers::duplicates::deduplicate;

/// The coordinator removes a quota that is set to this rate.
const NO_QUOTA: u64 = 0;

impl AccessHandlers {
    pub(crate) async fn alter_client_quotas(
        &self,
        call: Call<'_>,
        request: AlterClientQuotasRequest,
    ) -> AlterClientQuotasResponse {
        let authorization = call.caller.authorize_cluster(Operation::AlterConfigs);
        let entries = deduplicate(request.entries, entity_names);
        let changes = entries.iter().map(|(entry, is_duplicate)| {
            authorization?;
            if *is_duplicate {
                return Err(invalid_request("the request names this entity twice"));
            }
            parse_rates(entry)
        });
        let changes: Vec<_> = changes.collect();
        let edits = changes.iter().cloned().map(|rates| rates.map(Kind::Rates)).collect();
        let results = self.alter_access(edits, request.validate_only).await;

        let entries =
            entries.iter().zip(changes).zip(results).map(|(((entry, _), change), result)| {
                if let Ok(rates) = change
                    && !request.validate_only
                {
                    audit_rates(call.caller, rates, &result);
                }
                let entity = entity_names(entry).into_iter().map(|(entity_type, name)| {
                    response::EntityData::default()
                        .with_entity_type(entity_type)
                        .with_entity_name(name)
                });
                let (error_code, error_message) = code_and_message(&result);
                response::EntryData::default()
                    .with_error_code(error_code)
                    .with_error_message(error_message)
                    .with_entity(entity.collect())
            });
        AlterClientQuotasResponse::default().with_entries(entries.collect())
    }
}

/// Returns the entity's name for each of its entity types.
fn entity_names(entry: &EntryData) -> BTreeMap<StrBytes, Option<StrBytes>> {
    entry
        .entity
        .iter()
        .map(|component| (component.entity_type.clone(), component.entity_name.clone()))
        .collect()
}

fn parse_entity(entry: &EntryData) -> Result<QuotaEntity, ApiError> {
    let mut entity = QuotaEntity::default();
    for component in &entry.entity {
        let selector = match component.entity_name.as_deref() {
            None => QuotaSelector::Default,
            Some(name) if (1..=MAX_CLIENT_ID_BYTES).contains(&name.len()) => {
                QuotaSelector::Named(name.into())
            }
            Some(_) => {
                return Err(invalid_request(format!(
                    "an entity name must have 1 to {MAX_CLIENT_ID_BYTES} bytes"
                )));
            }
        };
        match component.entity_type.as_str() {
            USER => entity.user = selector,
            CLIENT_ID => entity.client_id = selector,
            other => {
                return Err(invalid_request(format!(
                    "the entity types with quotas are {USER} and {CLIENT_ID}, not {other:?}"
                )));
            }
        }
    }
    if entity == QuotaEntity::default() {
        return Err(invalid_request("the entity is empty"));
    }
    Ok(entity)
}

fn parse_rates(entry: &EntryData) -> Result<Rates, ApiError> {
    let entity = parse_entity(entry)?;
    let mut rates = Rates { entity: Some(entity.into()), produce_bytes: None, fetch_bytes: None };
    for operation in &entry.ops {
        let key = operation.key.as_str();
        let rate = match key {
            PRODUCER_BYTE_RATE => &mut rates.produce_bytes,
            CONSUMER_BYTE_RATE => &mut rates.fetch_bytes,
            _ if operation.remove => continue,
            _ => {
                return Err(invalid_request(format!(
                    "the quotas are {PRODUCER_BYTE_RATE} and {CONSUMER_BYTE_RATE}, not {key:?}"
                )));
            }
        };
        let value = if operation.remove {
            NO_QUOTA
        } else if (1.0..=i64::MAX as f64).contains(&operation.value)
            && operation.value.fract() == 0.0
        {
            operation.value as u64
        } else {
            return Err(invalid_request(format!("{key} must be a whole number above zero")));
        };
        if rate.replace(value).is_some() {
            return Err(invalid_request(format!("{key} is named twice")));
        }
    }
    Ok(rates)
}

fn audit_rates(caller: &Caller, rates: Rates, result: &Result<AdminResult, ApiError>) {
    let Rates { entity, produce_bytes, fetch_bytes } = rates;
    let entity = QuotaEntity::from(entity.unwrap_or_default());
    let components = entity_components(&entity);
    caller.audit_change(
        result,
        format_args!(
            "set the quota of {components:?}: produce {produce_bytes:?}, fetch {fetch_bytes:?}"
        ),
    );
}
