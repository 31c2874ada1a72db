//! DescribeClientQuotas and AlterClientQuotas (KIP-546).

use std::collections::BTreeMap;

use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::alter_client_quotas_request::EntryData;
use kafka_protocol::messages::describe_client_quotas_request::ComponentData;
use kafka_protocol::messages::{
    AlterClientQuotasRequest, AlterClientQuotasResponse, DescribeClientQuotasRequest,
    DescribeClientQuotasResponse, alter_client_quotas_response as altered,
    describe_client_quotas_response as described,
};
use millrace_metadata::access::{Operation, QuotaEntity, QuotaSelector, QuotaType};
use millrace_rpc::proto::alter_access_request::Rates;
use millrace_rpc::proto::alter_access_request::edit::Kind;

use crate::api::caller::Caller;
use crate::api::codes::{Failure, error_of};
use crate::api::dispatch::MAX_CLIENT_ID_BYTES;
use crate::api::repeats::distinct;
use crate::node::Node;

const USER: &str = "user";
const CLIENT_ID: &str = "client-id";
/// It can be asked about, and has no quotas.
const IP: &str = "ip";
const PRODUCE_KEY: &str = "producer_byte_rate";
const FETCH_KEY: &str = "consumer_byte_rate";
const EXACT: i8 = 0;
const DEFAULT: i8 = 1;
const SPECIFIED: i8 = 2;

pub(in crate::api) fn describe(
    node: &Node,
    caller: &Caller,
    request: DescribeClientQuotasRequest,
) -> DescribeClientQuotasResponse {
    let admitted = caller.on_cluster(Operation::DescribeConfigs).map_err(Failure::from);
    let filter = admitted.and_then(|()| filter(&request.components));
    let (state, (code, message)) = (node.state(), error_of(&filter));
    let entries = filter.ok().map(|filter| {
        let found = state.access().quotas().iter().filter_map(|(entity, quota)| {
            let parts = parts(entity);
            let fits = |(kind, wanted): (&&str, &Option<QuotaSelector>)| {
                parts.get(kind).is_some_and(|&held| wanted.as_ref().is_none_or(|it| it == held))
            };
            let is_wanted =
                filter.iter().all(fits) && (!request.strict || parts.len() == filter.len());
            is_wanted.then_some((parts, quota))
        });
        let entries = found.map(|(parts, quota)| {
            let entity = parts.into_iter().map(|(kind, selector)| {
                let name = if let QuotaSelector::Named(name) = selector {
                    Some(name.clone())
                } else {
                    None
                };
                described::EntityData::default()
                    .with_entity_type(kind.into())
                    .with_entity_name(name.map(Into::into))
            });
            let keys =
                [(PRODUCE_KEY, QuotaType::Produce), (FETCH_KEY, QuotaType::Fetch)].into_iter();
            let values = keys.filter_map(|(key, flow)| {
                let rate = quota.rate(flow)?.get() as f64;
                Some(described::ValueData::default().with_key(key.into()).with_value(rate))
            });
            described::EntryData::default()
                .with_entity(entity.collect())
                .with_values(values.collect())
        });
        entries.collect()
    });
    DescribeClientQuotasResponse::default()
        .with_error_code(code)
        .with_error_message(message)
        .with_entries(entries)
}

fn parts(entity: &QuotaEntity) -> BTreeMap<&'static str, &QuotaSelector> {
    let all = [(USER, &entity.user), (CLIENT_ID, &entity.client_id)];
    all.into_iter().filter(|(_, it)| **it != QuotaSelector::Absent).collect()
}

/// By type of entity. `None` takes any that is present.
fn filter(components: &[ComponentData]) -> Result<BTreeMap<&str, Option<QuotaSelector>>, Failure> {
    let mut filter = BTreeMap::new();
    for component in components {
        let kind = &*component.entity_type;
        if kind.is_empty() || filter.contains_key(kind) {
            return Err(invalid("a type of entity is empty, or comes twice"));
        } else if ![USER, CLIENT_ID, IP].contains(&kind) {
            return Err(Failure::new(Code::UnsupportedVersion, format!("no entity is a {kind:?}")));
        }
        let wanted = match (component.match_type, &component._match) {
            (EXACT, Some(name)) => Some(QuotaSelector::Named(name.to_string())),
            (DEFAULT, None) => Some(QuotaSelector::Default),
            (SPECIFIED, None) => None,
            _ => return Err(invalid("an exact match needs a name, and no other has one")),
        };
        filter.insert(kind, wanted);
    }
    if filter.len() > 1 && filter.contains_key(IP) {
        return Err(invalid("an ip goes with no other type of entity"));
    }
    Ok(filter)
}

pub(in crate::api) async fn alter(
    node: &Node,
    caller: &Caller,
    request: AlterClientQuotasRequest,
) -> AlterClientQuotasResponse {
    let admitted = caller.on_cluster(Operation::AlterConfigs);
    let names = |entry: &EntryData| {
        BTreeMap::from_iter(
            entry.entity.iter().map(|it| (it.entity_type.clone(), it.entity_name.clone())),
        )
    };
    let entries = distinct(request.entries, names);
    let asked = entries.iter().map(|(entry, is_repeated)| {
        admitted?;
        if *is_repeated {
            Err(invalid("the request names this entity twice"))
        } else {
            rates(entry)
        }
    });
    let asked: Vec<_> = asked.collect();
    let edits = asked.iter().cloned().map(|it| it.map(Kind::Rates));
    let outcomes = super::alter(node, edits, request.validate_only).await;
    let results = entries.iter().zip(asked).zip(outcomes).map(|(((entry, _), asked), outcome)| {
        if let (Ok(Rates { entity, produce_bytes, fetch_bytes }), false) =
            (asked, request.validate_only)
        {
            let entity = QuotaEntity::from(entity.unwrap_or_default());
            let what = format_args!(
                "set the quota of {:?}: produce {produce_bytes:?}, fetch {fetch_bytes:?}",
                parts(&entity)
            );
            caller.note_change(&outcome, what);
        }
        let entity = names(entry).into_iter().map(|(kind, name)| {
            altered::EntityData::default().with_entity_type(kind).with_entity_name(name)
        });
        let (code, message) = error_of(&outcome);
        altered::EntryData::default()
            .with_error_code(code)
            .with_error_message(message)
            .with_entity(entity.collect())
    });
    AlterClientQuotasResponse::default().with_entries(results.collect())
}

fn rates(entry: &EntryData) -> Result<Rates, Failure> {
    let mut entity = QuotaEntity::default();
    for part in &entry.entity {
        let selector = match part.entity_name.as_deref() {
            None => QuotaSelector::Default,
            Some(name) if (1..=MAX_CLIENT_ID_BYTES).contains(&name.len()) => {
                QuotaSelector::Named(name.into())
            }
            Some(_) => return Err(invalid(format!("a name has 1 to {MAX_CLIENT_ID_BYTES} bytes"))),
        };
        match &*part.entity_type {
            USER => entity.user = selector,
            CLIENT_ID => entity.client_id = selector,
            other => {
                return Err(invalid(format!(
                    "quotas are by {USER} and {CLIENT_ID}, not by {other:?}"
                )));
            }
        }
    }
    if entity == QuotaEntity::default() {
        return Err(invalid("the entity is empty"));
    }
    let mut rates = Rates { entity: Some(entity.into()), produce_bytes: None, fetch_bytes: None };
    for op in &entry.ops {
        let rate = match &*op.key {
            PRODUCE_KEY => &mut rates.produce_bytes,
            FETCH_KEY => &mut rates.fetch_bytes,
            _ if op.remove => continue,
            other => {
                return Err(invalid(format!(
                    "the quotas are {PRODUCE_KEY} and {FETCH_KEY}, not {other:?}"
                )));
            }
        };
        let is_count = (1.0..=i64::MAX as f64).contains(&op.value) && op.value.fract() == 0.0;
        if !op.remove && !is_count {
            return Err(invalid(format!("{} must be a whole number above zero", &*op.key)));
        } else if rate.replace(if op.remove { 0 } else { op.value as u64 }).is_some() {
            return Err(invalid(format!("{} is named twice", &*op.key)));
        }
    }
    Ok(rates)
}

fn invalid(message: impl ToString) -> Failure {
    Failure::new(Code::InvalidRequest, message)
}
