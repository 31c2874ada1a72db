//! The contents of the head and the chunks.

use std::fmt::Display;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use millrace_coordinator_runtime::StoreError;
use millrace_crds::StreamStateSpec;
use millrace_metadata::{ClusterState, Delta, MetadataPosition};

const FORMAT: u32 = 1;
/// Every commit sends the whole head, and takes longer the larger it is.
pub(crate) const MAX_HEAD_DELTA_BYTES: usize = 32 << 10;
/// In base64 this is well below etcd's limit of 1.5 MiB for an object.
const CHUNK_BYTES: usize = 512 << 10;

pub(crate) fn head(
    position: MetadataPosition,
    chunks: Vec<String>,
    deltas: Vec<String>,
) -> StreamStateSpec {
    StreamStateSpec {
        format: FORMAT,
        term: position.term.0,
        holder: format!("{:016x}", position.holder.0),
        sequence: position.sequence.0,
        chunks,
        deltas,
        data: None,
    }
}

/// Returns the head with `delta` added, unless that would make it too large.
pub(crate) fn append(previous: Option<&StreamStateSpec>, delta: &Delta) -> Option<StreamStateSpec> {
    let StreamStateSpec { chunks, mut deltas, .. } = previous.cloned().unwrap_or_default();
    deltas.push(STANDARD.encode(delta.encoded()));
    let bytes: usize = deltas.iter().map(String::len).sum();
    (bytes <= MAX_HEAD_DELTA_BYTES).then(|| head(delta.position(), chunks, deltas))
}

/// Splits a snapshot into named chunks. The names include the hash of the whole history, so one name
/// never has two different contents.
pub(crate) fn chunks(head_name: &str, state: &ClusterState) -> Vec<(String, StreamStateSpec)> {
    let position = state.position();
    let chunk = |(index, bytes)| {
        let name = format!(
            "{head_name}-{}-{}-{:016x}-{index}",
            position.term, position.sequence, position.hash
        );
        let data = Some(STANDARD.encode(bytes));
        (name, StreamStateSpec { data, ..head(position, Vec::new(), Vec::new()) })
    };
    state.encode().chunks(CHUNK_BYTES).enumerate().map(chunk).collect()
}

/// Returns whether no head will ever name this object again, given that `head` has been written.
///
/// A head may be about to name a chunk of a later term or sequence number. That cannot happen to an
/// earlier chunk, because its writer's update of the head would conflict.
pub(crate) fn is_garbage(head_name: &str, head: &StreamStateSpec, name: &str) -> bool {
    let written_at = || {
        let mut numbers = name.strip_prefix(head_name)?.strip_prefix('-')?.split('-');
        Some((numbers.next()?.parse().ok()?, numbers.next()?.parse().ok()?))
    };
    written_at().is_some_and(|position: (u64, u64)| position <= (head.term, head.sequence))
        && !head.chunks.iter().any(|chunk| chunk == name)
}

pub(crate) fn deltas(head: &StreamStateSpec) -> Result<Vec<Delta>, StoreError> {
    if head.format != FORMAT {
        return Err(unreadable(format!("its format is {}, and not {FORMAT}", head.format)));
    }
    let decode =
        |text| Delta::decode(STANDARD.decode(text).map_err(unreadable)?.into()).map_err(unreadable);
    head.deltas.iter().map(decode).collect()
}

pub(crate) fn snapshot(chunks: &[StreamStateSpec]) -> Result<ClusterState, StoreError> {
    if chunks.is_empty() {
        return Ok(ClusterState::default());
    }
    let mut bytes = Vec::new();
    for chunk in chunks {
        let text = chunk.data.as_deref().ok_or_else(|| unreadable("a chunk is empty"))?;
        STANDARD.decode_vec(text, &mut bytes).map_err(unreadable)?;
    }
    ClusterState::decode(&bytes).map_err(unreadable)
}

pub(crate) fn replay(
    head: &StreamStateSpec,
    start: ClusterState,
    deltas: &[Delta],
) -> Result<ClusterState, StoreError> {
    let state =
        deltas.iter().try_fold(start, |state, delta| state.apply(delta)).map_err(unreadable)?;
    let MetadataPosition { term, sequence, .. } = state.position();
    if (term.0, sequence.0) != (head.term, head.sequence) {
        return Err(unreadable(format!("it ends at sequence {sequence}, not {}", head.sequence)));
    }
    Ok(state)
}

fn unreadable(cause: impl Display) -> StoreError {
    StoreError::Broken(format!("this build cannot read the cluster's StreamState: {cause}"))
}
