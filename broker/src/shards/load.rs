//! Reading a shard's partition from its start.

use std::fmt::Display;
use std::sync::Arc;

use millrace_ids::{LeaderEpoch, Offset};
use millrace_kafka_wire::batch::{Records, TransactionMarker, batches};
use millrace_log::LogError;

use super::Machine;
use crate::disk::Reader;
use crate::hosted::Hosted;
use crate::node::Node;

const CHUNK_BYTES: usize = 512 << 10;

/// Why a shard was not loaded. No record is ever skipped, since its state would be lost.
#[derive(Debug)]
pub(super) enum LoadError {
    /// The log cannot be read now, as while a corrupt range is being repaired.
    Unavailable,
    Unreadable {
        offset: Offset,
        cause: String,
    },
}

/// Reads to the log's end, which it returns too. What is not committed yet will be, unless this
/// leadership ends first.
pub(super) async fn load<M: Machine>(
    node: &Arc<Node>,
    hosted: &Arc<Hosted>,
    epoch: LeaderEpoch,
) -> Result<(M::Loader, Offset), LoadError> {
    let (mut loader, mut next) = (M::Loader::default(), Offset(0));
    // The last truncation has the highest offset, so it covers the records before the others too.
    let mut truncated_at =
        node.state().truncations().get(&hosted.id()).and_then(|all| Some(all.last()?.offset));
    loop {
        let planned = hosted.with(node, |replica| {
            let log = replica.serving(Some(epoch)).ok()?.log;
            next = next.max(log.first_stored_offset());
            if next >= log.end_offset() {
                M::replay_end(&mut loader, log);
            }
            Some((replica.read(next, log.end_offset(), CHUNK_BYTES, true)?, log.end_offset()))
        });
        let (read, end) = planned.ok_or(LoadError::Unavailable)?;
        if next >= end {
            if truncated_at.is_some() {
                M::replay_truncation(&mut loader);
            }
            return Ok((loader, end));
        }
        let read = match hosted.finish_read(node, Reader::InSync, read).await {
            Err(LogError::Stale) => continue,
            read => read.map_err(|_| LoadError::Unavailable)?,
        };
        for chunk in &read.chunks {
            replay::<M>(&mut loader, chunk, next, &mut truncated_at)?;
        }
        next = read.end;
    }
}

/// Takes `truncated_at` once it has passed that offset.
fn replay<M: Machine>(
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
        let producer = header.is_transactional().then_some(header.producer_id);
        while let Some(record) = records.next_record().map_err(malformed)? {
            M::replay(loader, &record, producer)
                .map_err(|error| unreadable(record.offset, error))?;
        }
    }
    Ok(())
}

fn unreadable(offset: Offset, cause: impl Display) -> LoadError {
    LoadError::Unreadable { offset, cause: cause.to_string() }
}
