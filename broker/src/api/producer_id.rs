//! InitProducerId.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::{InitProducerIdRequest, InitProducerIdResponse, ProducerId};
use millrace_kafka_wire::batch::MIRRORED_PRODUCER_BIT;
use millrace_metadata::access::{Operation, ResourceKind};
use millrace_transactions::ProducerIdAndEpoch;

use super::caller::Caller;
use super::codes::Failure;
use super::transactions;
use crate::node::Node;
use crate::shards::{Access, Transactions, Unserved, seat_of};

const FIRST_VERSION_WITH_FENCED: i16 = 4;
const MAX_ID_BYTES: usize = 1024;
/// In one partition of `__transaction_state`.
const MAX_IDS: usize = 100_000;

/// A producer that asks again gets a new id, as in Kafka: only a transactional one keeps its own.
pub(super) async fn issue(
    node: &Arc<Node>,
    caller: &Caller,
    version: i16,
    request: InitProducerIdRequest,
) -> InitProducerIdResponse {
    let states_half_an_identity = (request.producer_id.0 == -1) != (request.producer_epoch == -1);
    let is_writer =
        caller.grants().is_none_or(|it| it.allows_any(Operation::Write, ResourceKind::Topic));
    let admitted = match &request.transactional_id {
        Some(id) => caller.on_transaction(Operation::Write, id),
        None if is_writer => Ok(()),
        None => caller.on_cluster(Operation::IdempotentWrite),
    };
    let issued = match &request.transactional_id {
        _ if let Err(code) = admitted => Err(code.into()),
        _ if states_half_an_identity => Err(Code::InvalidRequest.into()),
        Some(id) => match admit(node, id).await {
            Ok(()) => transactions::init(node, id, &request).await,
            Err(refusal) => Err(refusal),
        },
        None => next_producer_id(node)
            .map(|id| ProducerIdAndEpoch { id, epoch: 0 })
            .ok_or(Failure::from(Code::CoordinatorLoadInProgress)),
    };
    let code = transactions::code_in(version >= FIRST_VERSION_WITH_FENCED, &issued);
    let ProducerIdAndEpoch { id, epoch } =
        issued.unwrap_or(ProducerIdAndEpoch { id: -1, epoch: -1 });
    InitProducerIdResponse::default()
        .with_error_code(code)
        .with_producer_id(ProducerId(id))
        .with_producer_epoch(epoch)
}

/// A request that has come to the wrong broker passes, to be refused in Kafka's order.
async fn admit(node: &Arc<Node>, id: &str) -> Result<(), Failure> {
    let Ok(seat) = seat_of::<Transactions>(node, id) else { return Ok(()) };
    match seat.ask(node, id, Access::Any, |shard, _| check_room(shard, id)).await {
        Err(Unserved::Elsewhere) => Ok(()),
        checked => checked?.map_err(|code| {
            tracing::warn!(
                "refusing a transactional id: at most {MAX_IDS} of {MAX_ID_BYTES} bytes"
            );
            code.into()
        }),
    }
}

fn check_room(shard: &Transactions, id: &str) -> Result<(), Code> {
    match shard.get(id) {
        None if id.len() > MAX_ID_BYTES => Err(Code::InvalidRequest),
        None if shard.all().size_hint().0 >= MAX_IDS => Err(Code::PolicyViolation),
        _ => Ok(()),
    }
}

/// The broker epoch is unique across the cluster and its history, so ids need no coordination.
pub(crate) fn next_producer_id(node: &Node) -> Option<i64> {
    let epoch = i32::try_from(node.member(&node.state())?.epoch).ok()?;
    let count = u32::try_from(node.producer_ids.fetch_add(1, Relaxed)).ok()?;
    Some(i64::from(epoch) << 32 | i64::from(count)).filter(|id| id & MIRRORED_PRODUCER_BIT == 0)
}

#[cfg(test)]
mod tests {
    use millrace_transactions::TransactionContext;

    use super::*;

    #[test]
    fn a_full_shard_serves_only_the_ids_that_it_has() {
        let mut shard = Transactions::default();
        let context = TransactionContext::unlimited(Default::default(), Default::default());
        assert_eq!(check_room(&shard, &"t".repeat(MAX_ID_BYTES + 1)), Err(Code::InvalidRequest));
        for id in (0..MAX_IDS).map(|number| number.to_string()) {
            assert_eq!(check_room(&shard, &id), Ok(()));
            shard.handle_init_producer_id(&id, None, 1000, || Some(1), context).unwrap();
        }
        assert_eq!(check_room(&shard, "new"), Err(Code::PolicyViolation));
        assert_eq!(check_room(&shard, "0"), Ok(()));
    }
}
