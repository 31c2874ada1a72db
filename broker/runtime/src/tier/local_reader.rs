//! Reads a leader's committed batches for the bucket.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use millrace_ids::{LeaderEpoch, Offset};
use millrace_replica::ReplicaError;

use super::error::TierError;
use crate::replica::{Batches, LocalReplica};
use crate::storage::ReadPriority;

const READ_BYTES: u64 = 4 << 20;

/// Reads from the start of `offsets` until their end, or until it has `max_bytes`. The result's end
/// offset includes any gap after the last batch.
pub(super) async fn read_committed(
    replica: &Arc<LocalReplica>,
    epoch: LeaderEpoch,
    offsets: Range<Offset>,
    max_bytes: u64,
) -> Result<Batches, TierError> {
    let (mut chunks, mut next, mut size_bytes) = (Vec::<Bytes>::new(), offsets.start, 0);
    while next < offsets.end && size_bytes < max_bytes {
        let wanted_bytes = READ_BYTES.min(max_bytes - size_bytes) as usize;
        let job = replica.with(|replica| {
            let log = replica.serving(Some(epoch))?.log;
            Ok::<_, ReplicaError>(log.plan_read(next, offsets.end, wanted_bytes, true))
        })?;
        let read = replica.run_read(ReadPriority::Normal, || job.run()).await?;
        if read.bytes.is_empty() {
            next = offsets.end;
            break;
        }
        size_bytes += read.bytes.len() as u64;
        next = read.end_offset;
        // A short read may share a far larger buffer, which must not stay in memory with it.
        let is_small = read.bytes.len() < wanted_bytes / 2;
        chunks.push(if is_small { Bytes::copy_from_slice(&read.bytes) } else { read.bytes });
    }
    replica.with(|replica| replica.serving(Some(epoch)).map(drop))?;
    Ok(Batches { chunks, end_offset: next })
}
