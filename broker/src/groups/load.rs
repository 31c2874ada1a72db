//! Reading a shard's partition from its start.

use std::sync::Arc;

use millrace_cluster::{LeaderEpoch, Offset};
use millrace_groups::Loader;
use millrace_log::LogError;
use millrace_wire::batch::{BatchError, Records, batches};

use crate::disk::Reader;
use crate::hosted::Hosted;
use crate::node::Node;

const CHUNK_BYTES: usize = 512 << 10;

/// Reads to the log's end, which it returns too. What is not committed yet will be, unless this
/// leadership ends first. `None` if the log cannot be read now.
pub(super) async fn load(
    node: &Arc<Node>,
    hosted: &Arc<Hosted>,
    epoch: LeaderEpoch,
) -> Option<(Loader, Offset)> {
    let (mut loader, mut next) = (Loader::default(), Offset(0));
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
            let replayed = replay(&mut loader, chunk);
            replayed
                .inspect_err(
                    |error| tracing::error!(partition = %hosted.id(), %error, "cannot load groups"),
                )
                .ok()?;
        }
        next = read.end;
    }
}

fn replay(loader: &mut Loader, chunk: &[u8]) -> Result<(), BatchError> {
    for batch in batches(chunk) {
        let mut records = Records::stored(batch?.1)?;
        while let Some(record) = records.next_record()? {
            // One record must not keep all of the shard's groups from being served.
            if let Err(error) =
                loader.replay(record.key.unwrap_or_default(), record.value, record.timestamp)
            {
                tracing::error!(offset = %record.offset, %error, "passing over a record of a group");
            }
        }
    }
    Ok(())
}
