//! Replays a coordinator's partition from its start.

use std::fmt::Display;
use std::sync::Arc;

use millrace_ids::{LeaderEpoch, Offset};
use millrace_kafka_wire::batch::{Records, TransactionMarker, batches};
use millrace_log::LogError;
use millrace_metadata::ClusterState;

use super::state_machine::CoordinatorStateMachine;
use crate::replica::LocalReplica;
use crate::storage::ReadPriority;

const CHUNK_BYTES: usize = 512 << 10;

/// Why a coordinator was not loaded. No record is ever skipped, because its state would be lost.
#[derive(Debug)]
pub(super) enum LoadError {
    /// The log cannot be read now, as while a corrupt range is being repaired.
    Unavailable,
    Unreadable {
        offset: Offset,
        cause: String,
    },
}

/// Replays to the log end offset, and returns that too. Records that are not committed yet will be,
/// unless this leader epoch ends first.
pub(super) async fn load<M: CoordinatorStateMachine>(
    replica: &Arc<LocalReplica>,
    epoch: LeaderEpoch,
    image: &ClusterState,
) -> Result<(M::Loader, Offset), LoadError> {
    let (mut loader, mut next) = (M::Loader::default(), Offset(0));
    // The last truncation has the highest offset, so it also covers the records before the others.
    let last_truncation = image.truncations().get(&replica.id()).and_then(|all| all.last());
    let mut truncated_at = last_truncation.map(|truncation| truncation.offset);
    loop {
        let planned = replica.with(|replica| {
            let log = replica.serving(Some(epoch)).ok()?.log;
            next = next.max(log.first_stored_offset());
            if next >= log.end_offset() {
                M::replay_end(&mut loader, log);
            }
            Some((replica.read(next, log.end_offset(), CHUNK_BYTES, true)?, log.end_offset()))
        });
        let (read, end_offset) = planned.ok_or(LoadError::Unavailable)?;
        if next >= end_offset {
            if truncated_at.is_some() {
                M::replay_truncation(&mut loader);
            }
            return Ok((loader, end_offset));
        }
        let read = match replica.finish_read(ReadPriority::High, read).await {
            Err(LogError::Stale) => continue,
            read => read.map_err(|_| LoadError::Unavailable)?,
        };
        for chunk in &read.chunks {
            replay::<M>(&mut loader, chunk, next, &mut truncated_at)?;
        }
        next = read.end_offset;
    }
}

/// Clears `truncated_at` when the replay passes that offset.
fn replay<M: CoordinatorStateMachine>(
    loader: &mut M::Loader,
    chunk: &[u8],
    from: Offset,
    truncated_at: &mut Option<Offset>,
) -> Result<(), LoadError> {
    for batch in batches(chunk) {
        let (header, batch) = batch.map_err(|error| unreadable(from, error))?;
        if truncated_at.take_if(|offset| *offset <= header.base_offset).is_some() {
            M::replay_truncation(loader);
        }
        if let Some(marker) = TransactionMarker::read(&header, batch) {
            M::replay_marker(loader, marker);
            continue;
        }
        let malformed = |error| unreadable(header.base_offset, error);
        let mut records = Records::stored(batch).map_err(malformed)?;
        let producer_id = header.is_transactional().then_some(header.producer_id);
        while let Some(record) = records.next_record().map_err(malformed)? {
            M::replay(loader, &record, producer_id)
                .map_err(|error| unreadable(record.offset, error))?;
        }
    }
    Ok(())
}

fn unreadable(offset: Offset, cause: impl Display) -> LoadError {
    LoadError::Unreadable { offset, cause: cause.to_string() }
}
