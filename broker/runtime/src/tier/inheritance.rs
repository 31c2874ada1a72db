//! Copies entries from the source generation's manifest into a draft of this generation's.

use std::ops::Range;

use millrace_ids::Offset;
use millrace_log::Log;
use millrace_tier::{Entry, Manifest, SegmentIndex, end_of_same_outcomes, end_of_same_records};

use super::access::BucketAccess;
use super::error::{STALL_REMEDY, TierError};
use super::led_partition::LedPartition;

pub(super) struct Inheritance<'a> {
    pub(super) access: &'a BucketAccess,
    pub(super) led: &'a LedPartition,
}

impl Inheritance<'_> {
    /// Appends the entries for offsets that the leader has evicted, so the source must have them.
    pub(super) async fn append_evicted(
        &self,
        draft: &mut Manifest,
        offsets: Range<Offset>,
    ) -> Result<(), TierError> {
        let source = self.read_source().await?;
        // The source's retention may have gone on after this cluster's volumes were copied.
        let mut from = offsets.start;
        if draft.entries.is_empty() && source.start_offset > from {
            draft.start_offset = source.start_offset.min(offsets.end);
            from = draft.start_offset;
        }
        self.append_from(source, draft, from..offsets.end).await?;
        if draft.end_offset() <= offsets.start {
            let cause =
                format!("the manifest that it continues lacks offset {from}. {STALL_REMEDY}");
            return Err(TierError::damaged(cause));
        }
        // A clipped segment may go on in a leader epoch that this log lacks. An election would then take
        // the bucket for ahead of the log.
        if let Some(last) = draft.entries.last_mut().filter(|last| !last.is_page()) {
            let epoch = self.with_log(|log| log.epoch_at(last.end_offset + -1))?;
            last.last_epoch = epoch.unwrap_or(last.last_epoch);
        }
        Ok(())
    }

    /// Appends the entries for offsets that the leader has itself, as far as they agree with its log.
    pub(super) async fn append_agreeing(
        &self,
        draft: &mut Manifest,
        offsets: Range<Offset>,
    ) -> Result<(), TierError> {
        let (source, from) = (self.read_source().await?, offsets.start);
        if source.start_offset > from {
            return Ok(());
        }
        self.append_from(source, draft, offsets).await?;
        while let Some(&last) = draft.entries.last().filter(|last| last.end_offset > from) {
            if last.is_page() {
                draft.unpack(last, self.access.read_page(self.led.id(), last).await?);
                continue;
            }
            let end_offset = self.agreed_end_offset(last).await?.max(from);
            if end_offset >= last.end_offset {
                break;
            }
            draft.shorten_last(end_offset, self.with_log(|log| log.epoch_at(end_offset + -1))?);
        }
        Ok(())
    }

    async fn agreed_end_offset(&self, segment: Entry) -> Result<Offset, TierError> {
        let end_offset = self.with_log(|log| end_of_same_records(log, segment))?;
        if end_offset < segment.end_offset {
            return Ok(end_offset);
        }
        let (key, range) = (segment.object.key(self.led.id()), segment.index_range());
        let index =
            match self.access.read(&key, Some(range), |bytes| SegmentIndex::decode(&bytes)).await {
                // A damaged object must not hold up the backups. The consumers that need it report it.
                Err(error) if error.is_final() => None,
                index => Some(index?),
            };
        Ok(self.with_log(|log| end_of_same_outcomes(log, segment, index.as_ref()))??)
    }

    async fn read_source(&self) -> Result<Manifest, TierError> {
        let generation =
            self.access.metadata.image().bucket().and_then(|bucket| bucket.source_generation);
        self.access.read_manifest(self.led.id(), generation.unwrap_or_default()).await
    }

    async fn append_from(
        &self,
        mut source: Manifest,
        draft: &mut Manifest,
        mut offsets: Range<Offset>,
    ) -> Result<(), TierError> {
        while let Some(page) = draft.inherit(&source, offsets.start, offsets.end) {
            source.unpack(page, self.access.read_page(self.led.id(), page).await?);
            offsets.start = offsets.start.max(draft.end_offset());
        }
        Ok(())
    }

    fn with_log<T>(&self, read: impl FnOnce(&Log) -> T) -> Result<T, TierError> {
        self.led.replica.with(|replica| Ok(read(replica.serving(Some(self.led.epoch))?.log)))
    }
}
