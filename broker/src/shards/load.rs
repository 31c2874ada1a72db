//! Reading a shard's partition from its start.

use std::sync::Arc;

use millrace_cluster::{LeaderEpoch, Offset};
use millrace_log::LogError;
use millrace_wire::batch::{BatchError, Marker, Records, batches};

use super::Machine;
use crate::disk::Reader;
use crate::hosted::Hosted;
use crate::node::Node;

const CHUNK_BYTES: usize = 512 << 10;

/// Reads to the log's end, which it returns too. What is not committed yet will be, unless this
/// leadership ends first. `None` if the log cannot be read now.
pub(super) async fn load<M: Machine>(
    node: &Arc<Node>,
    hosted: &Arc<Hosted>,
    epoch: LeaderEpoch,
) -> Option<(M::Loader, Offset)> {
    let (mut loader, mut next) = (M::Loader::default(), Offset(0));
    loop {
        let (read, end) = hosted.with(node, |replica| {
            let log = replica.serving(Some(epoch)).ok()?.log;
            next = next.max(log.start_offset());
            Some((replica.read(next, log.end_offset(), CHUNK_BYTES, true)?, log.end_offset()))
        })?;
        if next >= end {
            return Some((loader, end));
        }
        let read = match hosted.finish_read(node, Reader::InSync, read).await {
            Err(LogError::Stale) => continue,
            read => read.ok()?,
        };
        for chunk in &read.chunks {
            let replayed = replay::<M>(&mut loader, chunk);
            replayed
                .inspect_err(
                    |error| tracing::error!(partition = %hosted.id(), %error, "cannot load a shard"),
                )
                .ok()?;
        }
        next = read.end;
    }
}

fn replay<M: Machine>(loader: &mut M::Loader, chunk: &[u8]) -> Result<(), BatchError> {
    for batch in batches(chunk) {
        let (header, batch) = batch?;
        if let Some(marker) = Marker::read(&header, batch) {
            M::replay_marker(loader, marker);
            continue;
        }
        let (mut records, producer) =
            (Records::stored(batch)?, header.is_transactional().then_some(header.producer_id));
        while let Some(record) = records.next_record()? {
            // One record must not keep all of the shard from being served.
            if let Err(error) = M::replay(loader, &record, producer) {
                tracing::error!(topic = M::TOPIC, offset = %record.offset, %error, "passing over a record");
            }
        }
    }
    Ok(())
}
