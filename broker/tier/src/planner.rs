//! Decides what a partition's leader does next in the bucket.

use std::ops::Range;

use millrace_backup::proto::PartitionBackup;
use millrace_ids::{LeaderEpoch, Offset, Timestamp};
use millrace_log::{Log, has_expired};
use millrace_metadata::object_storage::Tiering;
use millrace_metadata::settings::TopicSettings;

use crate::agreement::end_of_same_records;
use crate::entry::Entry;
use crate::limits::TierLimits;
use crate::manifest::Manifest;

/// No more segments are trimmed while this many objects await deletion.
const MAX_UNLISTED: usize = 4096;

/// What a leader knows at one instant.
#[derive(Clone, Copy, Debug)]
pub struct Leadership<'a> {
    pub log: &'a Log,
    pub epoch: LeaderEpoch,
    pub epoch_start_offset: Offset,
    pub last_stable_offset: Offset,
    pub settings: &'a TopicSettings,
    pub tiering: Tiering,
    /// This is what the last stored catalog has of the partition.
    pub confirmed: &'a PartitionBackup,
    /// The manifest may be continued from that of the source generation.
    pub has_source: bool,
    /// This leader has taken a [`Step::InheritForFollowers`].
    pub has_inherited_for_followers: bool,
    /// The log has this many bytes after the manifest's end.
    pub waiting_bytes: u64,
    /// The records below this offset must be uploaded, however few they are.
    pub required_offset: Offset,
    /// No record at or after this offset has replaced an earlier one in the log.
    pub compaction_horizon: Offset,
    /// This is the earliest that the cluster's time can be.
    pub now: Timestamp,
    pub limits: &'a TierLimits,
}

/// The progress of replacing remote segments with what compaction has left of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CompactionSweep {
    /// The log had been compacted up to this offset when the sweep began.
    pub target_offset: Offset,
    /// The segments below this offset have been compared with the log since then.
    pub next_offset: Offset,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Step {
    /// The manifest continues the log, and needs no change.
    Idle,
    /// The bucket lacks records that the log does not have either. The text says why.
    Stall(&'static str),
    /// Advance the log start offset.
    Expire(Offset),
    /// Store this manifest.
    Write(Manifest),
    /// Read this page, and store the manifest with its entries in its place.
    Unpack(Entry),
    /// Store these entries as a page, and the manifest with the page in their place.
    Pack(Range<usize>),
    /// Append the source generation's entries for these offsets.
    Inherit(Range<Offset>),
    /// Append whichever of the source generation's entries continue the manifest within these offsets,
    /// and agree with the log. Followers may have evicted them, and a topic that is not uploaded has
    /// no other way to keep them.
    InheritForFollowers(Range<Offset>),
    /// Append a segment with the first of these offsets. Unless that is required, it is not worth
    /// a request while the offsets are too few to fill it.
    Upload { offsets: Range<Offset>, is_required: bool },
    /// Compare a segment's worth of these offsets with the log, replace them if they differ, and
    /// advance the sweep.
    Rewrite(Range<Offset>),
}

impl Step {
    /// Whether the manifest is known to hold the log's own records, and all that the log lacks.
    pub fn finds_manifest_sound(&self) -> bool {
        matches!(self, Step::Idle | Step::Pack(_) | Step::Upload { .. } | Step::Rewrite(_))
    }
}

/// Returns the most urgent step. The manifest's leader epoch must not be above the leader's.
pub fn next_step(
    leader: &Leadership<'_>,
    manifest: &Manifest,
    sweep: &mut Option<CompactionSweep>,
) -> Step {
    let repair = leader.replace_outdated(manifest).or_else(|| leader.roll_back(manifest));
    // A sweep needs the pages unpacked, which a topic that is no longer compacted would pack again.
    let is_compacted = leader.settings.compaction.is_some();
    if repair.is_some() || leader.tiering != Tiering::Active || !is_compacted {
        *sweep = None;
    }
    repair
        .or_else(|| leader.apply_deletions(manifest))
        .or_else(|| leader.fill_gap(manifest))
        .or_else(|| leader.expire(manifest))
        .or_else(|| leader.pack(manifest))
        .or_else(|| leader.upload(manifest))
        .or_else(|| leader.follow_compaction(manifest, sweep))
        .unwrap_or(Step::Idle)
}

/// Whether the last complete backup has every record that has replaced another in the log, and the
/// outcome of its transaction. A restore would abort one that is open at the end of the cut.
pub fn may_rewrite(confirmed: &PartitionBackup, compaction_horizon: Offset) -> bool {
    confirmed.cut.is_some_and(|cut| Offset(cut.tail_offset) >= compaction_horizon)
}

impl Leadership<'_> {
    /// Returns the offset below which no backup needs any record.
    fn deleted_offset(&self) -> Offset {
        Offset(self.confirmed.log_start_offset).min(self.log.log_start_offset())
    }

    /// Returns the offset at which the next remote segment starts.
    pub fn upload_offset(&self, manifest: &Manifest) -> Offset {
        if manifest.entries.is_empty() {
            return manifest.start_offset.max(self.deleted_offset());
        }
        manifest.end_offset()
    }

    /// Handles a manifest that is missing, corrupt, or older than one that was confirmed.
    fn replace_outdated(&self, manifest: &Manifest) -> Option<Step> {
        let sequence = self.confirmed.remote?.manifest_sequence;
        if manifest.sequence >= sequence {
            return None;
        }
        if self.log.has_remote_history() && !self.has_source {
            return Some(Step::Stall("its manifest is missing, corrupt or older than it was"));
        }
        Some(Step::Write(Manifest { sequence, ..Manifest::default() }))
    }

    /// Removes the entries at the manifest's end that do not belong there.
    fn roll_back(&self, manifest: &Manifest) -> Option<Step> {
        let log = self.log;
        let has_reused_offsets =
            manifest.leader_epoch < self.epoch && manifest.start_offset > self.epoch_start_offset;
        // This happens if compaction went on while the topic was not uploaded.
        let has_missed_tombstones =
            self.tiering == Tiering::Active && manifest.compacted_offset < log.purged_offset();
        let is_discarded = self.tiering == Tiering::Discarding
            && self.confirmed.cut.is_none()
            && self.confirmed.remote.is_none_or(|remote| remote.end_offset == 0);
        let keeps_nothing = !log.has_remote_history()
            && (has_reused_offsets || has_missed_tombstones || is_discarded);

        let mut draft = None::<Manifest>;
        while let Some(&last) = draft.as_ref().unwrap_or(manifest).entries.last() {
            let end_offset = if keeps_nothing { Offset(0) } else { end_of_same_records(log, last) };
            if end_offset >= last.end_offset {
                break;
            }
            if last.is_page() {
                return Some(draft.map_or(Step::Unpack(last), Step::Write));
            }
            let draft = draft.get_or_insert_with(|| manifest.clone());
            draft.shorten_last(end_offset, log.epoch_at(end_offset + -1));
        }
        if keeps_nothing && (has_reused_offsets || draft.is_some()) {
            draft.get_or_insert_with(|| manifest.clone()).start_offset = Offset(0);
        }
        draft.map(Step::Write)
    }

    fn apply_deletions(&self, manifest: &Manifest) -> Option<Step> {
        // An earlier leader's retention has run ahead of this replica's.
        if manifest.start_offset.min(self.last_stable_offset) > self.log.log_start_offset() {
            return Some(Step::Expire(manifest.start_offset));
        }
        let first = *manifest.entries.first()?;
        if first.is_page() {
            return Some(Step::Unpack(first));
        }
        if first.end_offset > self.deleted_offset() || manifest.unlisted.len() >= MAX_UNLISTED {
            return None;
        }
        let mut draft = manifest.clone();
        draft.trim(self.deleted_offset());
        Some(Step::Write(draft))
    }

    /// Handles offsets that the manifest lacks, and that some replica may lack too.
    fn fill_gap(&self, manifest: &Manifest) -> Option<Step> {
        let log = self.log;
        let from = match manifest.entries.last() {
            Some(last) => last.end_offset,
            None => log.log_start_offset(),
        };
        if !log.has_remote_history() || from >= log.first_stored_offset() {
            let is_due = self.has_source
                && self.tiering == Tiering::Frozen
                && !self.has_inherited_for_followers;
            return (is_due && from < self.last_stable_offset)
                .then_some(Step::InheritForFollowers(from..self.last_stable_offset));
        }
        if self.has_source {
            return Some(Step::Inherit(from..log.first_stored_offset()));
        }
        Some(Step::Stall("its manifest lacks records that the leader has evicted"))
    }

    /// Applies retention within the records that only the bucket has. The log applies it to the rest.
    fn expire(&self, manifest: &Manifest) -> Option<Step> {
        if !self.log.has_remote_history() {
            return None;
        }
        let TopicSettings { retention_age, retention_bytes, .. } = *self.settings;
        let log_start_offset = self.log.log_start_offset();
        let live = manifest.entries.iter().skip_while(|entry| entry.end_offset <= log_start_offset);
        let mut size_bytes =
            self.waiting_bytes + live.clone().map(|entry| entry.size_bytes).sum::<u64>();
        let expired = live.take_while(|entry| {
            size_bytes -= entry.size_bytes;
            let newest =
                if entry.max_timestamp.0 >= 0 { entry.max_timestamp } else { entry.uploaded_at };
            let is_too_old =
                |age| has_expired(Some(newest), Some(entry.uploaded_at), age, self.now);
            entry.end_offset <= self.last_stable_offset
                && (retention_bytes.is_some_and(|limit_bytes| size_bytes >= limit_bytes)
                    || retention_age.is_some_and(is_too_old))
        });
        expired.last().map(|entry| Step::Expire(entry.end_offset))
    }

    /// Keeps the manifest small. The first entry stays, because retention needs it, and so do all
    /// entries of a compacted topic, which are replaced again and again.
    fn pack(&self, manifest: &Manifest) -> Option<Step> {
        let count = self.limits.page_entries;
        let run =
            manifest.entries.iter().skip(1).rev().take_while(|entry| !entry.is_page()).count();
        let start = manifest.entries.len() - run;
        (run >= 2 * count && self.settings.compaction.is_none())
            .then_some(Step::Pack(start..start + count))
    }

    fn upload(&self, manifest: &Manifest) -> Option<Step> {
        let offsets = self.upload_offset(manifest)..self.last_stable_offset;
        // Records that were deleted before their upload leave a gap. A later catalog confirms that
        // no backup needs the records before it.
        let is_stored = offsets.start >= self.log.first_stored_offset();
        if self.tiering != Tiering::Active || offsets.is_empty() || !is_stored {
            return None;
        }
        // A sweep waits for a cut whose tail starts at the compaction horizon.
        let awaits_sweep = manifest.compacted_offset < self.compacted_offset();
        let is_required = self.required_offset.max(self.compacted_offset()) > offsets.start
            || (awaits_sweep && self.compaction_horizon > offsets.start);
        (is_required || self.waiting_bytes >= self.limits.segment_bytes)
            .then_some(Step::Upload { offsets, is_required })
    }

    fn follow_compaction(
        &self,
        manifest: &Manifest,
        sweep: &mut Option<CompactionSweep>,
    ) -> Option<Step> {
        let target_offset = self.compacted_offset();
        if sweep.is_none() && manifest.compacted_offset < target_offset {
            *sweep = Some(CompactionSweep { target_offset, next_offset: Offset(0) });
        }
        let CompactionSweep { target_offset, next_offset } = (*sweep)?;
        let end_offset = target_offset.min(manifest.end_offset());
        let first = manifest.entries.first().map_or(end_offset, |first| first.base_offset);
        let from = next_offset.max(first).max(manifest.start_offset).max(self.deleted_offset());
        if from >= end_offset {
            *sweep = None;
            return Some(Step::Write(Manifest {
                compacted_offset: target_offset,
                ..manifest.clone()
            }));
        }
        if let Some(page) = manifest.entries.iter().find(|entry| entry.is_page()) {
            return Some(Step::Unpack(*page));
        }
        let below = Entry::find(&manifest.entries, end_offset + -1)?.end_offset;
        let is_possible = from >= self.log.first_stored_offset()
            && manifest.entries[0].end_offset > self.deleted_offset()
            && may_rewrite(self.confirmed, self.compaction_horizon);
        is_possible.then_some(Step::Rewrite(from..below))
    }

    /// Returns the offset up to which the bucket should be compacted too. Evicted records cannot be
    /// compacted, so a log with remote history keeps its tombstones instead.
    fn compacted_offset(&self) -> Offset {
        let is_followed = self.tiering == Tiering::Active
            && self.settings.compaction.is_some()
            && !self.log.has_remote_history();
        let offset = self.log.durable_compacted_offset();
        if is_followed && offset > self.log.first_stored_offset() { offset } else { Offset(0) }
    }
}
