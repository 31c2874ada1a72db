//! Finds out which tombstones and transaction markers a copy would miss.
//!
//! The source keeps compacting during the scan, and no step depends on how long it keeps a tombstone.
//! The steps rely on the order in which compaction removes things: a key's values before its
//! tombstone, and a transaction's batches before its marker.
//!
//! 1. Read the source from the copy's end, and remember its tombstones and markers. They may be gone
//!    by the time they are copied.
//! 2. A tombstone or marker that step 1 did not see was gone by then, and so were the records that it
//!    applied to. So look for the copy's open transactions, and its keys' last values, at the source.
//! 3. A value that the source lacks was either overwritten or deleted. Read all of the source, and
//!    treat a key as deleted only if the source has no committed record with that key.

use std::collections::{BTreeMap, BTreeSet};

use millrace_ids::{Offset, Timestamp};
use millrace_kafka_wire::batch::{Tombstone, TransactionMarker};
use millrace_metadata::mirror::{Kind, Problem};

use super::keys::{ChunkReader, KEY_OVERHEAD_BYTES, KeyedRecord, Scan};
use super::plan::{Plan, Restorable, removed_records};

pub(super) struct Planner<'a, S, C> {
    pub(super) source: &'a S,
    pub(super) copy: &'a C,
    /// The source's log start offset, as last seen.
    pub(super) source_start: Offset,
    pub(super) copy_end: Offset,
    /// The memory for keys. With more keys than fit, the plan covers less.
    pub(super) max_bytes: usize,
}

/// A transaction whose marker the copy does not have.
#[derive(Clone, Copy, Debug)]
pub(super) struct OpenTransaction {
    pub(super) first_offset: Offset,
    pub(super) abort_marker: TransactionMarker,
    pub(super) timestamp: Timestamp,
}

#[derive(Debug, PartialEq)]
pub(super) enum PlanError {
    Unreadable(Problem),
    /// There are too few gaps for what is missing, so the copy can never agree with the source.
    TooFewFreeOffsets,
}

/// What the source has after the copy's end for the producers of the copy's open transactions.
#[derive(Default)]
struct Continuations {
    /// The offset of each producer's first batch, and whether that is a control batch without its marker.
    next_batch: BTreeMap<i64, (Offset, bool)>,
    /// Whether each producer's first marker commits.
    commits: BTreeMap<i64, bool>,
    /// The first offsets that are in no batch, up to one for each open transaction.
    free_offsets: Vec<Offset>,
}

/// The keys whose last value in the copy is not at the source, with that value's offset and time.
#[derive(Default)]
struct MissingKeys {
    keys: BTreeMap<Box<[u8]>, (Offset, Timestamp)>,
    size_bytes: usize,
}

impl From<Problem> for PlanError {
    fn from(problem: Problem) -> PlanError {
        PlanError::Unreadable(problem)
    }
}

impl<S: ChunkReader, C: ChunkReader> Planner<'_, S, C> {
    pub(super) async fn plan(mut self, open: Vec<OpenTransaction>) -> Result<Plan, PlanError> {
        let (mut plan, continuations) = self.read_ahead(&open).await?;
        let uncommitted = self.resolve_transactions(open, &continuations, &mut plan).await?;

        let max_bytes = self.max_bytes.saturating_sub(plan.size_bytes).max(self.max_bytes / 2);
        let (mut missing, mut next_round) = (MissingKeys::default(), Some(Offset(0)));
        while let Some(from) = next_round
            && missing.size_bytes <= max_bytes / 2
        {
            next_round = self.find_missing(from, &uncommitted, max_bytes, &mut missing).await?;
            let must_check = next_round.is_none() || missing.size_bytes > max_bytes / 2;
            if must_check && !missing.keys.is_empty() {
                self.keep_deleted(&plan, &mut missing).await?;
            }
        }
        plan.is_partial = next_round.is_some();
        plan.size_bytes += missing.size_bytes;
        let deleted = missing.keys.into_iter();
        plan.lost_tombstones =
            deleted.map(|(key, (_, timestamp))| Tombstone { key, timestamp }).collect();
        Ok(plan)
    }

    /// Step 1. The plan ends where the source did at first, or where half of the memory is used.
    async fn read_ahead(
        &mut self,
        open: &[OpenTransaction],
    ) -> Result<(Plan, Continuations), Problem> {
        let mut plan = Plan { end: self.copy_end, ..Plan::default() };
        let mut continuations = Continuations::default();
        let open_in_copy = BTreeSet::from_iter(
            open.iter().map(|transaction| transaction.abort_marker.producer_id),
        );
        let mut needs_marker = open_in_copy.clone();
        let (mut scan, mut target_end) = (Scan::new(self.source, self.copy_end), Offset(i64::MAX));
        while plan.end < target_end
            && plan.size_bytes <= self.max_bytes / 2
            && let Some(batch) = scan.next().await?
        {
            target_end = target_end.min(scan.readable_end);
            let (header, producer) = (batch.header, batch.header.producer_id);
            let wanted = open.len() - continuations.free_offsets.len();
            continuations
                .free_offsets
                .extend((plan.end.0..header.base_offset.0).take(wanted).map(Offset));
            plan.end = header.end_offset();

            if header.is_transactional() && open_in_copy.contains(&producer) {
                let is_emptied = header.is_control() && header.record_count == 0;
                continuations
                    .next_batch
                    .entry(producer)
                    .or_insert((header.base_offset, is_emptied));
                if let Some(marker) = batch.marker {
                    continuations.commits.entry(producer).or_insert(marker.is_commit);
                }
            }
            if !header.is_control() && header.is_transactional() {
                needs_marker.insert(producer);
            } else if let Some(marker) = batch.marker
                && needs_marker.remove(&producer)
            {
                plan.remember(header.base_offset, Restorable::Marker(marker, header.max_timestamp));
            }
            for KeyedRecord { offset, timestamp, key, is_tombstone } in batch.records {
                if is_tombstone {
                    plan.remember(offset, Restorable::Tombstone(Tombstone { key, timestamp }));
                }
            }
        }
        self.source_start = self.source_start.max(scan.log_start);
        if plan.end <= self.copy_end {
            return Err(
                Kind::Passing.with_message("an open transaction in the source has to end first")
            );
        }
        Ok((plan, continuations))
    }

    /// Step 2, for transactions. If the source has no batch of a transaction, it was either aborted or
    /// wholly overwritten, so aborting it is right in both cases.
    ///
    /// Returns where each open transaction starts, by producer, unless it is known to commit.
    async fn resolve_transactions(
        &self,
        mut open: Vec<OpenTransaction>,
        continuations: &Continuations,
        plan: &mut Plan,
    ) -> Result<BTreeMap<i64, Offset>, PlanError> {
        let Continuations { next_batch, commits, free_offsets } = continuations;
        let remaining = self.remaining_transactions(&open).await?;
        let plan_end = plan.end;
        let next_batch_of = |transaction: &OpenTransaction| {
            next_batch
                .get(&transaction.abort_marker.producer_id)
                .copied()
                .unwrap_or((plan_end, false))
        };
        open.sort_by_key(next_batch_of);
        let mut unused = free_offsets.iter().copied().peekable();
        let mut uncommitted = BTreeMap::new();
        for transaction in open {
            let producer = transaction.abort_marker.producer_id;
            let (next, is_emptied) = next_batch_of(&transaction);
            let commits = commits.get(&producer).copied();
            let follows_gap = free_offsets.first().is_some_and(|&free| free < next);
            let may_be_lost = !remaining.contains(&producer) && (is_emptied || follows_gap);
            if may_be_lost {
                let abort = Restorable::Marker(transaction.abort_marker, transaction.timestamp);
                if is_emptied {
                    plan.remember(next, abort);
                } else if let Some(free) = unused.next_if(|&free| free < next) {
                    plan.remember(free, abort);
                    plan.aborts_in_gaps += 1;
                } else if commits != Some(false) {
                    return Err(PlanError::TooFewFreeOffsets);
                }
            }
            if may_be_lost || commits != Some(true) {
                uncommitted.insert(producer, transaction.first_offset);
            }
        }
        Ok(uncommitted)
    }

    /// Returns the producers of the open transactions of which the source still has a copied batch.
    async fn remaining_transactions(
        &self,
        open: &[OpenTransaction],
    ) -> Result<BTreeSet<i64>, Problem> {
        let first_offsets =
            BTreeMap::from_iter(open.iter().map(|transaction| {
                (transaction.abort_marker.producer_id, transaction.first_offset)
            }));
        let mut remaining = BTreeSet::new();
        let Some(&earliest) = first_offsets.values().min() else { return Ok(remaining) };
        let mut scan = Scan::new(self.source, earliest.max(self.source_start));
        while remaining.len() < first_offsets.len()
            && let Some(batch) = scan.next().await?
            && batch.header.base_offset < self.copy_end
        {
            let header = batch.header;
            if first_offsets
                .get(&header.producer_id)
                .is_some_and(|&first| first <= header.base_offset)
            {
                remaining.insert(header.producer_id);
            }
        }
        Ok(remaining)
    }

    /// Step 2, for the values from `from` on. Returns the offset of the first value that did not fit in memory.
    async fn find_missing(
        &mut self,
        from: Offset,
        uncommitted: &BTreeMap<i64, Offset>,
        max_bytes: usize,
        missing: &mut MissingKeys,
    ) -> Result<Option<Offset>, Problem> {
        let from = from.max(self.source_start);
        let (mut copy, mut source) = (Scan::new(self.copy, from), Scan::new(self.source, from));
        let mut left_out = None;
        while let Some(batch) = copy.next().await? {
            let open_since = uncommitted.get(&batch.header.producer_id);
            if open_since.is_some_and(|&first| first <= batch.header.base_offset) {
                continue;
            }
            for record in batch.records.into_iter().filter(|record| record.offset >= from) {
                missing.remove(&record.key);
                if record.is_tombstone
                    || left_out.is_some()
                    || source.has_record(record.offset).await?
                {
                    continue;
                }
                if missing.size_bytes < max_bytes {
                    missing.insert(record);
                } else {
                    left_out = Some(record.offset);
                }
            }
        }
        self.source_start = self.source_start.max(source.log_start);
        Ok(left_out)
    }

    /// Step 3. The scan follows the source to its very end, because a value that is compacted away
    /// ahead of the scan has been overwritten at a later offset.
    async fn keep_deleted(
        &mut self,
        plan: &Plan,
        missing: &mut MissingKeys,
    ) -> Result<(), PlanError> {
        for restorable in plan.restorable.values() {
            if let Restorable::Tombstone(tombstone) = restorable {
                missing.remove(&tombstone.key);
            }
        }
        let mut scan = Scan::new(self.source, self.source_start);
        let (mut position, mut free_count) = (self.copy_end, 0);
        while !missing.keys.is_empty()
            && let Some(batch) = scan.next().await?
        {
            batch.records.iter().for_each(|record| missing.remove(&record.key));
            if batch.header.base_offset >= position {
                free_count += batch.header.base_offset - position + removed_records(&batch.header);
                position = batch.header.end_offset();
            }
        }
        if missing.keys.is_empty() {
            return Ok(());
        } else if position < plan.end {
            return Err(Kind::Passing
                .with_message("the source's log ends earlier than it did before")
                .into());
        }
        // What retention has deleted at the source needs no tombstone: the copy's start follows.
        self.source_start = self.source_start.max(scan.log_start);
        missing.remove_below(self.source_start);
        if missing.keys.len() as i64 > free_count - plan.aborts_in_gaps {
            return Err(PlanError::TooFewFreeOffsets);
        }
        Ok(())
    }
}

impl MissingKeys {
    fn insert(&mut self, KeyedRecord { offset, timestamp, key, .. }: KeyedRecord) {
        self.size_bytes += KEY_OVERHEAD_BYTES + key.len();
        self.keys.insert(key, (offset, timestamp));
    }

    fn remove(&mut self, key: &[u8]) {
        if self.keys.remove(key).is_some() {
            self.size_bytes -= KEY_OVERHEAD_BYTES + key.len();
        }
    }

    fn remove_below(&mut self, start: Offset) {
        for (key, _) in self.keys.extract_if(.., |_, (offset, _)| *offset < start) {
            self.size_bytes -= KEY_OVERHEAD_BYTES + key.len();
        }
    }
}
