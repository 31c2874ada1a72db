//! Admitting a Produce request's batches to their transaction.

use std::collections::HashMap;
use std::sync::Arc;

use kafka_protocol::ResponseError as Code;
use millrace_ids::PartitionId;
use millrace_kafka_wire::batch::BatchHeader;
use millrace_kafka_wire::request::ProduceRequest;
use millrace_metadata::access::{Operation, ResourceKind};
use millrace_metadata::settings::is_internal_topic;
use millrace_replica::VerificationGuard;
use millrace_transactions::ProducerIdAndEpoch;

use super::enlist::enlist;
use crate::api::caller::Caller;
use crate::api::codes::Failure;
use crate::api::lookup;
use crate::node::Node;

const FIRST_VERSION_WITH_ABORTABLE: i16 = 11;
pub(in crate::api) const FIRST_VERSION_THAT_ADDS: i16 = 12;

pub(in crate::api) fn producer_of(header: &BatchHeader) -> ProducerIdAndEpoch {
    ProducerIdAndEpoch { id: header.producer_id, epoch: header.producer_epoch }
}

/// Has an entry for each partition that the caller may write to, unless the request's batches are of
/// several producers. It fails if the transaction is not the caller's to write in.
pub(in crate::api) async fn admit(
    node: &Arc<Node>,
    caller: &Caller,
    version: i16,
    request: &ProduceRequest,
) -> Result<HashMap<PartitionId, Result<Option<VerificationGuard>, Failure>>, Code> {
    let Some(id) = &request.transactional_id else { return Ok(HashMap::new()) };
    let (state, mut replicas, mut sender) = (node.state(), Vec::new(), None);
    for asked in &request.topics {
        let topic = lookup::topic(&state, &asked.topic).ok().filter(|it| {
            !is_internal_topic(&it.name)
                && caller.may(Operation::Write, ResourceKind::Topic, &it.name)
        });
        for partition in &asked.partitions {
            let header =
                partition.records.as_deref().and_then(|bytes| BatchHeader::parse(bytes).ok());
            let Some(producer) =
                header.filter(BatchHeader::is_transactional).as_ref().map(producer_of)
            else {
                continue;
            };
            if sender.is_none() {
                caller.on_transaction(Operation::Write, id)?;
            }
            if *sender.get_or_insert(producer) != producer {
                return Ok(HashMap::new());
            }
            replicas
                .extend(topic.and_then(|it| lookup::replica(node, Ok(it), partition.index).ok()));
        }
    }
    let Some(producer) = sender.filter(|_| !replicas.is_empty()) else { return Ok(HashMap::new()) };
    // Boxed, so that other requests do not carry its state.
    let passes =
        Box::pin(enlist(node, id, producer, &replicas, version >= FIRST_VERSION_THAT_ADDS)).await;
    let not_added = "the partition has not been added to an open transaction";
    let explain = |code| match code {
        // A producer knows to retry this, and not the codes of coordinators.
        Code::CoordinatorNotAvailable => {
            Failure::new(Code::NotEnoughReplicas, "the transaction's coordinator cannot be asked")
        }
        Code::TransactionAbortable if version < FIRST_VERSION_WITH_ABORTABLE => {
            Failure::new(Code::InvalidTxnState, not_added)
        }
        Code::TransactionAbortable => Failure::new(code, not_added),
        Code::InvalidProducerEpoch => {
            Failure::new(code, "the producer has been fenced, or its transaction has ended")
        }
        code => code.into(),
    };
    let ids = replicas.iter().map(|hosted| hosted.id());
    Ok(ids.zip(passes.into_iter().map(|it| it.map_err(explain))).collect())
}
