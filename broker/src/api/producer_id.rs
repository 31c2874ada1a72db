//! InitProducerId, for idempotent producers.

use std::sync::atomic::Ordering::Relaxed;

use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::{InitProducerIdRequest, InitProducerIdResponse, ProducerId};

use crate::node::Node;

/// A producer that asks again gets a new id, as in Kafka: only a transactional one keeps its own.
pub(super) fn issue(node: &Node, request: &InitProducerIdRequest) -> InitProducerIdResponse {
    let states_half_an_identity = (request.producer_id.0 == -1) != (request.producer_epoch == -1);
    let issued = match request.transactional_id.is_some() || states_half_an_identity {
        true => Err(Code::InvalidRequest),
        false => next_id(node).ok_or(Code::CoordinatorLoadInProgress),
    };
    let response = InitProducerIdResponse::default();
    match issued {
        Ok(id) => response.with_producer_id(ProducerId(id)).with_producer_epoch(0),
        Err(code) => response.with_error_code(code.code()).with_producer_epoch(-1),
    }
}

/// The broker epoch is unique across the cluster and its history, so ids need no coordination.
fn next_id(node: &Node) -> Option<i64> {
    let epoch = i32::try_from(node.member(&node.state())?.epoch).ok()?;
    let count = u32::try_from(node.producer_ids.fetch_add(1, Relaxed)).ok()?;
    Some(i64::from(epoch) << 32 | i64::from(count))
}
