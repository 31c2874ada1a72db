//! Starting a log in the middle of its partition, because the bucket has the records before.
//!
//! Such a log needs the leader epochs and the producers at that offset. It needs no open
//! transaction, because the offset is never above the last stable offset.

use std::fmt;
use std::ops::Range;

use bytes::Bytes;
use millrace_ids::{Offset, Timestamp};

use crate::encoding::{DecodeError, Encoder, Section, Sections, get_time, put_time};
use crate::epochs::LeaderEpochs;
use crate::error::LogError;
use crate::flush::store_checkpoint;
use crate::log::Log;
use crate::producer_memory::ProducerStateMemory;
use crate::producers::Producers;
use crate::remote_history::store_local_start;
use crate::start_offset_file;
use crate::state::LogState;

const PREFIX_MAGIC: [u8; 4] = *b"MRLP";

/// The records before a log's first batch.
#[derive(Clone, PartialEq, Eq)]
pub struct RemoteHistory {
    pub log_start_offset: Offset,
    pub end_offset: Offset,
    /// This is the result of a [`PrefixJob`] for `end_offset` or a later offset.
    pub state: Bytes,
}

impl RemoteHistory {
    /// Returns a history whose leader epochs, producers and timestamps are unknown.
    pub fn without_state(offsets: Range<Offset>) -> RemoteHistory {
        let sections = [Section::LeaderEpochs, Section::Producers].into_iter();
        let encoder = sections
            .fold(Encoder::new(PREFIX_MAGIC), |encoder, section| encoder.section(section, |_| {}))
            .section(Section::RemoteHistory, |out| put_time(out, None));
        RemoteHistory {
            log_start_offset: offsets.start,
            end_offset: offsets.end,
            state: encoder.finish().into(),
        }
    }
}

impl fmt::Debug for RemoteHistory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}..{}", self.log_start_offset, self.end_offset)
    }
}

/// The encoding of a log's state at an offset, which the caller may run outside the log's lock.
#[derive(Debug)]
#[must_use]
pub struct PrefixJob {
    epochs: LeaderEpochs,
    producers: Producers,
    newest_timestamp: Option<Timestamp>,
    end_offset: Offset,
}

impl Log {
    /// Plans to encode the leader epochs and the producers as they were at `end_offset`.
    pub fn plan_prefix(&self, end_offset: Offset) -> PrefixJob {
        let mut epochs = self.state.epochs.clone();
        epochs.truncate(end_offset);
        let newest_timestamp = self.state.newest_timestamp_below(end_offset);
        PrefixJob {
            epochs,
            producers: self.state.producers.packed_copy(),
            newest_timestamp,
            end_offset,
        }
    }

    /// Makes an empty log at offset 0 continue `history`. It blocks on the disk. A crash leaves
    /// either log, and after an error the log must be opened again.
    pub fn start_after(&mut self, history: &RemoteHistory) -> Result<(), LogError> {
        assert_eq!(self.end_offset(), Offset(0), "only an empty log starts after remote history");
        let directory = self.directory.clone();
        directory.check_writable()?;
        let state = decode(history, &directory.memory).map_err(|error| {
            LogError::BadBatches(format!("the remote history is invalid: {error}"))
        })?;
        let store = || {
            directory.create_dir()?;
            directory.fsync_parents()?;
            store_checkpoint(&directory, &state.encode())?;
            start_offset_file::store(&directory, history.log_start_offset)?;
            store_local_start(&directory, state.summary().local_start_offset())
        };
        store().map_err(|error| directory.fail(error))?;
        self.adopt(state);
        Ok(())
    }
}

impl PrefixJob {
    /// Encodes the state, with the `max_producers` that wrote last. This reads the disk if producer
    /// state has spilled.
    pub fn run(self, max_producers: usize) -> Result<Bytes, LogError> {
        let encoder = Encoder::new(PREFIX_MAGIC)
            .section(Section::LeaderEpochs, |out| self.epochs.encode(out))
            .section(Section::Producers, |out| {
                self.producers.encode_before(self.end_offset, max_producers, out)
            })
            .section(Section::RemoteHistory, |out| put_time(out, self.newest_timestamp));
        self.producers.check_readable()?;
        Ok(encoder.finish().into())
    }
}

fn decode(history: &RemoteHistory, memory: &ProducerStateMemory) -> Result<LogState, DecodeError> {
    let RemoteHistory { log_start_offset, end_offset, ref state } = *history;
    if !(Offset(0)..end_offset).contains(&log_start_offset) {
        return Err(DecodeError::Inconsistent(Section::Offsets));
    }
    let sections = Sections::decode(PREFIX_MAGIC, state)?;
    let mut epochs = LeaderEpochs::decode(&sections)?;
    epochs.truncate(end_offset);
    Ok(LogState {
        epochs,
        producers: Producers::decode_before(&sections, end_offset, memory)?,
        requested_log_start_offset: log_start_offset,
        has_remote_history: true,
        remote_newest_timestamp: get_time(&mut sections.get(Section::RemoteHistory)?)?,
        ..LogState::empty_at(end_offset)
    })
}
