//! No batch opens a transaction in a partition unless its coordinator will also end it (KIP-890).

use std::sync::Arc;

use kafka_protocol::ResponseError as Code;
use millrace_ids::PartitionId;
use millrace_metadata::settings::TRANSACTIONS_TOPIC;
use millrace_replica::VerificationGuard;
use millrace_rpc::proto::{AddPartitionsRequest, PartitionErrorCodes};
use millrace_transactions::ProducerIdAndEpoch;
use millrace_transactions::TransactionError::ConcurrentTransactions;
use tonic::Status;

use super::{admit_peer, ask};
use crate::api::codes::Failure;
use crate::api::peers::{self, Codes};
use crate::hosted::Hosted;
use crate::node::Node;
use crate::shards::{Access, context_of, partition_of};

/// The marker of the producer's last transaction often lands while its coordinator is asked.
const MAX_ROUNDS: usize = 3;

type Passes = Vec<Result<Option<VerificationGuard>, Code>>;

/// Gets a pass for each replica. With `adds`, its partition joins the transaction.
pub(in crate::api) async fn enlist(
    node: &Arc<Node>,
    id: &str,
    producer: ProducerIdAndEpoch,
    replicas: &[Arc<Hosted>],
    adds: bool,
) -> Passes {
    let needed = || {
        let need = |hosted: &Arc<Hosted>| {
            let pass = hosted
                .with(node, |it| it.serving(None)?.verification_guard(producer.id, producer.epoch));
            pass.map_err(|error| Failure::from(error).code)
        };
        Passes::from_iter(replicas.iter().map(need))
    };
    let mut passes = needed();
    for round in 1..=MAX_ROUNDS {
        let asked = passes.clone();
        confirm(node, id, producer, replicas, adds, &mut passes).await;
        let current = needed();
        if current == asked || round == MAX_ROUNDS {
            break;
        }
        passes = current;
    }
    passes
}

/// Asks the coordinator, in one call, and takes away each pass that it refuses.
async fn confirm(
    node: &Arc<Node>,
    id: &str,
    producer: ProducerIdAndEpoch,
    replicas: &[Arc<Hosted>],
    adds: bool,
    passes: &mut Passes,
) {
    let new = replicas.iter().zip(&*passes).filter(|(_, pass)| matches!(pass, Ok(Some(_))));
    let partitions: Vec<PartitionId> = new.map(|(hosted, _)| hosted.id()).collect();
    if !partitions.is_empty() {
        let codes = ask_coordinator(node, id, producer, &partitions, adds).await;
        let codes =
            codes.unwrap_or_else(|| vec![Err(Code::CoordinatorNotAvailable); partitions.len()]);
        for (pass, code) in passes.iter_mut().filter(|pass| matches!(pass, Ok(Some(_)))).zip(codes)
        {
            *pass = code.and(*pass).map_err(|code| match code {
                Code::ProducerFenced => Code::InvalidProducerEpoch,
                Code::NotCoordinator
                | Code::CoordinatorLoadInProgress
                | Code::ConcurrentTransactions => Code::CoordinatorNotAvailable,
                code => code,
            });
        }
    }
}

async fn ask_coordinator(
    node: &Arc<Node>,
    id: &str,
    producer: ProducerIdAndEpoch,
    partitions: &[PartitionId],
    adds: bool,
) -> Option<Codes> {
    let state = node.state();
    let Some(home) = partition_of(&state, TRANSACTIONS_TOPIC, id) else {
        return Some(vec![Err(Code::InvalidProducerIdMapping); partitions.len()]);
    };
    let coordinator = state.partition(home)?.leader?;
    if coordinator == node.id {
        return Some(decide(node, id, producer, partitions, adds).await);
    }
    let request = AddPartitionsRequest {
        cluster_id: state.id().map(Into::into),
        transactional_id: id.to_owned(),
        producer_id: producer.id,
        producer_epoch: producer.epoch.into(),
        partitions: partitions.iter().map(|&it| it.into()).collect(),
        should_add: adds,
    };
    peers::call(
        node,
        coordinator,
        partitions.len(),
        |mut it| async move { it.enlist(request).await },
    )
    .await
}

pub(crate) async fn serve_enlist(
    node: &Arc<Node>,
    request: AddPartitionsRequest,
) -> Result<PartitionErrorCodes, Status> {
    let producer = ProducerIdAndEpoch {
        id: request.producer_id,
        epoch: admit_peer(node, request.cluster_id, request.producer_epoch)?,
    };
    let partitions: Vec<PartitionId> = request.partitions.into_iter().map(Into::into).collect();
    Ok(peers::answer(
        decide(node, &request.transactional_id, producer, &partitions, request.should_add).await,
    ))
}

async fn decide(
    node: &Arc<Node>,
    id: &str,
    producer: ProducerIdAndEpoch,
    partitions: &[PartitionId],
    adds: bool,
) -> Codes {
    let decided = ask(node, id, Access::Any, |shard, around| {
        if adds {
            shard.handle_add_partitions(id, producer, partitions, context_of(around))?;
        }
        // Whatever is wrong with the producer is wrong for every partition.
        match shard.verify_partitions(id, producer, partitions) {
            each if each.first() == Some(&Err(ConcurrentTransactions)) => {
                Err(ConcurrentTransactions)
            }
            each => Ok(each),
        }
    });
    match decided.await {
        Ok(each) => {
            each.into_iter().map(|it| it.map_err(|error| Failure::from(error).code)).collect()
        }
        Err(failure) => vec![Err(failure.code); partitions.len()],
    }
}
