//! InitProducerId.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::{InitProducerIdRequest, InitProducerIdResponse, ProducerId};
use millrace_transactions::Producer;

use super::codes::Failure;
use super::transactions;
use crate::node::Node;

const FIRST_VERSION_WITH_FENCED: i16 = 4;

/// A producer that asks again gets a new id, as in Kafka: only a transactional one keeps its own.
pub(super) async fn issue(
    node: &Arc<Node>,
    version: i16,
    request: InitProducerIdRequest,
) -> InitProducerIdResponse {
    let states_half_an_identity = (request.producer_id.0 == -1) != (request.producer_epoch == -1);
    let issued = match &request.transactional_id {
        _ if states_half_an_identity => Err(Code::InvalidRequest.into()),
        Some(id) => transactions::init(node, id, &request).await,
        None => next_producer_id(node)
            .map(|id| Producer { id, epoch: 0 })
            .ok_or(Failure::from(Code::CoordinatorLoadInProgress)),
    };
    let code = transactions::code_in(version >= FIRST_VERSION_WITH_FENCED, &issued);
    let Producer { id, epoch } = issued.unwrap_or(Producer { id: -1, epoch: -1 });
    InitProducerIdResponse::default()
        .with_error_code(code)
        .with_producer_id(ProducerId(id))
        .with_producer_epoch(epoch)
}

/// The broker epoch is unique across the cluster and its history, so ids need no coordination.
pub(crate) fn next_producer_id(node: &Node) -> Option<i64> {
    let epoch = i32::try_from(node.member(&node.state())?.epoch).ok()?;
    let count = u32::try_from(node.producer_ids.fetch_add(1, Relaxed)).ok()?;
    Some(i64::from(epoch) << 32 | i64::from(count))
}
