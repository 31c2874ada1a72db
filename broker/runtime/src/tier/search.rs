//! Finds a record by its timestamp among those that only the bucket has.

use std::ops::Range;

use bytes::Bytes;
use millrace_ids::{Offset, PartitionId, Timestamp};
use millrace_kafka_wire::batch::{BatchError, Records, batches, first_record_at_or_after};
use millrace_log::{TimestampAndOffset, TimestampQuery};
use millrace_tier::{Entry, batches_between};

use super::cache::Demand;
use super::error::TierError;
use super::reader::{RemoteLog, RemoteReader};
use crate::storage::ReadPriority;

/// The state of a search, which goes through the records in the order of their offsets.
#[derive(Clone, Copy)]
struct Search {
    query: TimestampQuery,
    found: Option<TimestampAndOffset>,
    /// The largest timestamp so far, for [`TimestampQuery::MaxTimestamp`].
    max_timestamp: Option<Timestamp>,
}

impl RemoteReader {
    /// Searches the records in `offsets`, like [`millrace_log::Log::plan_search`].
    pub async fn search(
        &self,
        log: RemoteLog,
        offsets: Range<Offset>,
        query: TimestampQuery,
    ) -> Result<Option<TimestampAndOffset>, TierError> {
        let search = self.search_entries(log, &offsets, query).await?;
        match search.max_timestamp {
            Some(target) => Ok(self
                .search_entries(log, &offsets, TimestampQuery::AtOrAfter(target))
                .await?
                .found),
            None => Ok(search.found),
        }
    }

    async fn search_entries(
        &self,
        log: RemoteLog,
        offsets: &Range<Offset>,
        query: TimestampQuery,
    ) -> Result<Search, TierError> {
        let mut search = Search { query, found: None, max_timestamp: None };
        let (partition, mut from) = (log.partition, offsets.start);
        while from < offsets.end && search.found.is_none() {
            let poll = |demand: Demand<'_>| self.poll_entry(log, from, demand);
            let (entry, _) = self.wait(partition, poll).await?;
            let offsets = from..offsets.end;
            from = entry.end_offset;
            if !search.must_look_into(&entry, &offsets) {
                continue;
            }
            if !entry.is_page() {
                search = self.search_segment(partition, entry, &offsets, search).await?;
                continue;
            }
            let poll = |demand: Demand<'_>| self.poll_page(partition, entry, demand);
            for segment in self.wait(partition, poll).await?.iter() {
                if search.must_look_into(segment, &offsets) {
                    search = self.search_segment(partition, *segment, &offsets, search).await?;
                }
            }
        }
        Ok(search)
    }

    async fn search_segment(
        &self,
        partition: PartitionId,
        segment: Entry,
        offsets: &Range<Offset>,
        mut search: Search,
    ) -> Result<Search, TierError> {
        let offsets = offsets.start.max(segment.base_offset)..offsets.end.min(segment.end_offset);
        let poll = |demand: Demand<'_>| self.poll_index(partition, segment, demand);
        let index = self.wait(partition, poll).await?;
        for block in index.blocks_after(offsets.start).collect::<Vec<_>>() {
            if search.could_improve(block.max_timestamp) {
                let poll = |demand: Demand<'_>| self.poll_block(partition, segment, &block, demand);
                let bytes = self.wait(partition, poll).await?;
                self.release_block(partition, segment, &block);
                let (batches, _) = batches_between(&bytes, offsets.clone(), usize::MAX);
                let scan = move || search.scan(&batches, offsets.start);
                let scanned = self.disk.read(ReadPriority::Normal, scan).await;
                search = scanned.map_err(|error| TierError::damaged(error.to_string()))?;
            }
            if block.end_offset >= offsets.end {
                break;
            }
        }
        Ok(search)
    }
}

impl Search {
    fn could_improve(&self, max_timestamp: Timestamp) -> bool {
        match self.query {
            TimestampQuery::AtOrAfter(target) => self.found.is_none() && max_timestamp >= target,
            TimestampQuery::MaxTimestamp => Some(max_timestamp) > self.max_timestamp,
        }
    }

    /// Takes the entry's own summary into account, and returns whether that is not enough.
    fn must_look_into(&mut self, entry: &Entry, offsets: &Range<Offset>) -> bool {
        let overlaps = entry.base_offset < offsets.end && entry.end_offset > offsets.start;
        if !overlaps || !self.could_improve(entry.max_timestamp) {
            return false;
        }
        // A segment's first batch may begin with deleted records, so the first entry is always read.
        let is_whole = !entry.is_clipped
            && self.max_timestamp.is_some()
            && entry.base_offset >= offsets.start
            && entry.end_offset <= offsets.end;
        if is_whole {
            self.max_timestamp = Some(entry.max_timestamp);
        }
        !is_whole
    }

    /// Searches the records from `from` on. This may decompress them.
    fn scan(mut self, all: &Bytes, from: Offset) -> Result<Search, BatchError> {
        for batch in batches(all) {
            let (header, batch) = batch?;
            if !self.could_improve(header.max_timestamp) {
                continue;
            }
            match self.query {
                TimestampQuery::AtOrAfter(target) => {
                    let leader_epoch = header.leader_epoch;
                    self.found = first_record_at_or_after(batch, target, from)?.map(
                        |(offset, timestamp)| TimestampAndOffset {
                            offset,
                            timestamp,
                            leader_epoch,
                        },
                    );
                }
                TimestampQuery::MaxTimestamp if header.base_offset >= from => {
                    self.max_timestamp = Some(header.max_timestamp);
                }
                TimestampQuery::MaxTimestamp => {
                    let mut records = Records::stored(batch)?;
                    while let Some(record) = records.next_record_head()? {
                        if record.offset >= from {
                            self.max_timestamp = self.max_timestamp.max(Some(record.timestamp));
                        }
                    }
                }
            }
        }
        Ok(self)
    }
}
