//! What a leader decides about its manifest, and about its part of a backup.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use millrace_backup::proto::{Cut, PartitionBackup, RemoteProgress};
use millrace_disk::MemoryDisk;
use millrace_ids::{LeaderEpoch, Offset, Timestamp};
use millrace_kafka_wire::batch::{BatchBuilder, BatchLimits, CheckedBatch};
use millrace_log::{Log, LogConfig};
use millrace_metadata::Config;
use millrace_metadata::object_storage::Tiering;
use millrace_metadata::settings::TopicSettings;
use millrace_tier::*;

const NOW: Timestamp = Timestamp(0);
const ENTRY_BYTES: u64 = 100;
const LIMITS: TierLimits = TierLimits {
    segment_bytes: 1000,
    block_bytes: 100,
    page_entries: 2,
    deletion_grace: Duration::ZERO,
    sweep_interval: Duration::MAX,
};

/// The inputs of the planner that the tests vary.
struct Leader {
    log: Log,
    settings: TopicSettings,
    tiering: Tiering,
    confirmed: PartitionBackup,
    has_source: bool,
    has_inherited_for_followers: bool,
    waiting_bytes: u64,
    required_offset: Offset,
    sweep: Option<CompactionSweep>,
}

impl Leader {
    fn new(epochs: &[i32]) -> Leader {
        Leader {
            log: log(epochs),
            settings: settings(&[]),
            tiering: Tiering::Active,
            confirmed: PartitionBackup::default(),
            has_source: false,
            has_inherited_for_followers: false,
            waiting_bytes: 0,
            required_offset: Offset(0),
            sweep: None,
        }
    }

    fn step(&mut self, manifest: &Manifest) -> Step {
        let leadership = Leadership {
            log: &self.log,
            epoch: LeaderEpoch(9),
            epoch_start_offset: self.log.end_offset(),
            last_stable_offset: self.log.end_offset(),
            settings: &self.settings,
            tiering: self.tiering,
            confirmed: &self.confirmed,
            has_source: self.has_source,
            has_inherited_for_followers: self.has_inherited_for_followers,
            waiting_bytes: self.waiting_bytes,
            required_offset: self.required_offset,
            compaction_horizon: self.log.end_offset(),
            now: NOW,
            limits: &LIMITS,
        };
        next_step(&leadership, manifest, &mut self.sweep)
    }

    fn written(&mut self, manifest: &Manifest) -> Manifest {
        match self.step(manifest) {
            Step::Write(manifest) => manifest,
            step => panic!("{step:?} writes no manifest"),
        }
    }
}

/// Returns a log with one record for each of these leader epochs, each in a segment of its own.
fn log(epochs: &[i32]) -> Log {
    let config = LogConfig { segment_bytes: 1, segment_age: Duration::MAX };
    let mut log = Log::empty(Arc::new(MemoryDisk::new()), "/topic/log".into(), config);
    for &epoch in epochs {
        let batch = BatchBuilder::new().record(NOW, None, Some(b"value")).build();
        let batch = CheckedBatch::check(batch, &BatchLimits::NONE).unwrap();
        log.append(batch, LeaderEpoch(epoch), NOW).unwrap();
    }
    log
}

fn settings(config: &[(&str, &str)]) -> TopicSettings {
    let config = config.iter().map(|&(key, value)| (key.into(), value.into())).collect();
    TopicSettings::resolve(&Config::new(), &config, 3)
}

/// Returns a manifest that starts at offset 0, given each segment's end offset and last epoch.
fn manifest(segments: &[(i64, i32)]) -> Manifest {
    let mut manifest = Manifest::default();
    for &(end_offset, last_epoch) in segments {
        let (base_offset, last_epoch) = (manifest.end_offset(), LeaderEpoch(last_epoch));
        let kind = ObjectKind::Segment;
        manifest.append(Entry {
            object: ObjectId {
                base_offset,
                generation: 1,
                leader_epoch: last_epoch,
                suffix: 0,
                kind,
            },
            base_offset,
            end_offset: Offset(end_offset),
            last_epoch,
            max_timestamp: NOW,
            uploaded_at: NOW,
            size_bytes: ENTRY_BYTES,
            state_bytes: 0,
            index_bytes: 0,
            crc: 0,
            is_clipped: false,
        });
    }
    manifest
}

fn offsets(range: Range<i64>) -> Range<Offset> {
    Offset(range.start)..Offset(range.end)
}

fn noted(last_stable_offset: i64, end_offset: i64) -> NotedOffsets {
    let Range { start, end } = offsets(last_stable_offset..end_offset);
    NotedOffsets { log_start_offset: Offset(0), last_stable_offset: start, end_offset: end }
}

fn backup(tail_offset: i64, end_offset: i64, last_epoch: i32) -> PartitionBackup {
    let cut = Some(Cut { tail_offset, end_offset, last_epoch });
    PartitionBackup { cut, ..PartitionBackup::default() }
}

#[test]
fn a_few_records_are_uploaded_only_if_that_is_required() {
    let (mut leader, manifest) = (Leader::new(&[1; 5]), manifest(&[(2, 1)]));
    assert_eq!(leader.step(&manifest), Step::Idle);
    leader.waiting_bytes = LIMITS.segment_bytes;
    assert_eq!(leader.step(&manifest), Step::Upload { offsets: offsets(2..5), is_required: false });
    (leader.waiting_bytes, leader.required_offset) = (1, Offset(3));
    assert_eq!(leader.step(&manifest), Step::Upload { offsets: offsets(2..5), is_required: true });
    leader.tiering = Tiering::Frozen;
    assert_eq!(leader.step(&manifest), Step::Idle);
}

#[test]
fn an_outdated_manifest_is_replaced_only_by_a_leader_that_has_all_records() {
    let mut leader = Leader::new(&[1; 5]);
    let remote = RemoteProgress { manifest_sequence: 7, ..RemoteProgress::default() };
    leader.confirmed.remote = Some(remote);
    let outdated = Manifest { sequence: 6, ..manifest(&[(3, 1)]) };
    assert_eq!(leader.written(&outdated), Manifest { sequence: 7, ..Manifest::default() });
    leader.log.evict(Offset(2));
    assert!(matches!(leader.step(&outdated), Step::Stall(_)));
}

#[test]
fn segments_that_diverge_from_the_log_leave_the_manifest() {
    let diverged = manifest(&[(2, 1), (4, 1), (6, 2)]);
    let written = Leader::new(&[1, 1, 1, 3, 3, 3]).written(&diverged);
    assert_eq!((written.end_offset(), written.entries[1].is_clipped), (Offset(3), true));
    assert_eq!(written.unlisted, [diverged.entries[2].object]);
}

#[test]
fn deleted_records_stay_in_the_manifest_until_no_backup_needs_them() {
    let (mut leader, manifest) = (Leader::new(&[1; 5]), manifest(&[(2, 1), (4, 1)]));
    leader.log.advance_log_start_offset(Offset(3));
    assert_eq!(leader.step(&manifest), Step::Idle);
    leader.confirmed.log_start_offset = 3;
    let trimmed = leader.written(&manifest);
    assert_eq!((trimmed.start_offset, &trimmed.entries[..]), (Offset(3), &manifest.entries[1..]));
    assert_eq!(Leader::new(&[1; 5]).step(&trimmed), Step::Expire(Offset(3)));
}

#[test]
fn retention_expires_whole_remote_segments() {
    let (mut leader, manifest) = (Leader::new(&[1; 6]), manifest(&[(2, 1), (4, 1), (6, 1)]));
    leader.log.evict(Offset(5));
    leader.settings = settings(&[("retention.bytes", "201")]);
    assert_eq!(leader.step(&manifest), Step::Idle);
    leader.settings = settings(&[("retention.bytes", "101")]);
    assert_eq!(leader.step(&manifest), Step::Expire(Offset(2)));
}

#[test]
fn evicted_records_that_the_manifest_lacks_come_only_from_the_source_generation() {
    let (mut leader, manifest) = (Leader::new(&[1; 5]), manifest(&[(2, 1)]));
    leader.log.evict(Offset(4));
    assert!(matches!(leader.step(&manifest), Step::Stall(_)));
    leader.has_source = true;
    assert_eq!(leader.step(&manifest), Step::Inherit(offsets(2..4)));
}

#[test]
fn a_segment_that_two_leaders_inherit_in_parts_has_one_entry() {
    let (source, mut inherited) = (manifest(&[(4, 1), (6, 1)]), Manifest::default());
    assert_eq!(inherited.inherit(&source, Offset(0), Offset(2)), None);
    assert_eq!(inherited.end_offset(), Offset(2));
    assert_eq!(inherited.inherit(&source, Offset(2), Offset(6)), None);
    assert_eq!(
        inherited.entries,
        [Entry { is_clipped: true, ..source.entries[0] }, source.entries[1]]
    );
}

#[test]
fn a_sweep_ends_when_its_topic_is_no_longer_compacted() {
    let mut leader = Leader::new(&[1; 5]);
    let mut manifest = manifest(&[(1, 1), (2, 1), (3, 1), (4, 1), (5, 1)]);
    leader.sweep = Some(CompactionSweep { target_offset: Offset(5), next_offset: Offset(0) });
    assert_eq!(leader.step(&manifest), Step::Pack(1..3));
    let object = ObjectId { kind: ObjectKind::Page, ..manifest.entries[1].object };
    manifest.pack(1..3, Entry::for_page(object, &manifest.entries[1..3]));
    assert_eq!(leader.step(&manifest), Step::Idle);
}

#[test]
fn a_segment_is_compacted_only_once_the_backup_has_the_outcome_of_every_replacement() {
    let mut leader = Leader::new(&[1; 5]);
    leader.settings = settings(&[("cleanup.policy", "compact")]);
    leader.sweep = Some(CompactionSweep { target_offset: Offset(5), next_offset: Offset(0) });
    let manifest = manifest(&[(2, 1), (5, 1)]);
    // A transaction that began at offset 3 may be open at the end of this cut.
    leader.confirmed = backup(3, 5, 1);
    assert_eq!(leader.step(&manifest), Step::Idle);
    leader.confirmed = backup(5, 5, 1);
    assert_eq!(leader.step(&manifest), Step::Rewrite(offsets(0..5)));
}

#[test]
fn a_cut_continues_the_previous_one_only_if_the_log_has_that() {
    let log = log(&[1, 1, 1, 3, 3, 3]);
    let plan = |previous| plan_cut(&log, noted(6, 6), Some(&previous), Some(Offset(2)));
    let continued = plan(backup(2, 4, 3));
    assert_eq!((continued.is_restarted, continued.missing), (false, offsets(4..6)));
    assert_eq!(continued.cut, Cut { tail_offset: 2, end_offset: 6, last_epoch: 3 });
    // These have diverged, are too long, and rely on segments that the manifest no longer has.
    for previous in [backup(2, 4, 2), backup(2, 7, 3), backup(3, 4, 3)] {
        let restarted = plan(previous);
        assert_eq!((restarted.is_restarted, restarted.missing), (true, offsets(2..6)));
    }
}

#[test]
fn the_tail_of_a_cut_includes_every_open_transaction() {
    let mut log = log(&[1; 6]);
    let tail_offset = |log: &Log| plan_cut(log, noted(1, 5), None, Some(Offset(6))).cut.tail_offset;
    assert_eq!(tail_offset(&log), 1);
    // The transaction has ended since the cut, and retention has removed its first records.
    log.plan_retention(None, Some(0), Offset(3), NOW).unwrap().run().unwrap();
    assert_eq!((log.first_stored_offset(), tail_offset(&log)), (Offset(3), 1));
}

#[test]
fn a_topic_that_is_not_uploaded_inherits_what_only_a_follower_may_have_evicted() {
    let mut leader = Leader { tiering: Tiering::Frozen, has_source: true, ..Leader::new(&[1, 1]) };
    assert_eq!(leader.step(&Manifest::default()), Step::InheritForFollowers(Offset(0)..Offset(2)));
    leader.has_inherited_for_followers = true;
    assert_eq!(leader.step(&Manifest::default()), Step::Idle);
}

#[test]
fn history_is_discarded_only_once_no_restore_expects_it() {
    let mut leader = Leader { tiering: Tiering::Discarding, ..Leader::new(&[1, 1]) };
    leader.confirmed.remote = Some(RemoteProgress { end_offset: 2, ..RemoteProgress::default() });
    assert_eq!(leader.step(&manifest(&[(2, 1)])), Step::Idle);
    leader.confirmed.remote = Some(RemoteProgress::default());
    assert_eq!(leader.written(&manifest(&[(2, 1)])).entries, []);
}

#[test]
fn records_behind_an_open_transaction_are_a_backlog_only_after_an_opt_out() {
    let backlog = |log: &Log, was_excluded| {
        let last_stable_offset = log.last_stable_offset(log.end_offset());
        let noted = NotedOffsets { last_stable_offset, ..NotedOffsets::default() };
        let confirmed = PartitionBackup { was_excluded, ..PartitionBackup::default() };
        first_backlog_bytes(log, noted, Some(&confirmed), log.size_bytes())
    };
    let mut log = log(&[1, 1]);
    let stable_bytes = log.size_bytes();
    assert_eq!(backlog(&log, false), stable_bytes);
    for sequence in 0..3 {
        let mut batch = BatchBuilder::new();
        batch.record(NOW, None, Some(b"open")).producer(7, 0, sequence).transactional();
        log.append(CheckedBatch::from_builder(&batch), LeaderEpoch(1), NOW).unwrap();
        assert_eq!(backlog(&log, false), stable_bytes);
        assert_eq!(backlog(&log, true), log.size_bytes());
    }
}

#[test]
fn inheriting_a_dropped_page_again_saves_its_segments_from_deletion() {
    let mut source = manifest(&[(1, 1), (2, 1)]);
    let segments = source.entries.clone();
    let object = ObjectId { kind: ObjectKind::Page, ..segments[0].object };
    let page = Entry::for_page(object, &segments);
    source.pack(0..2, page);
    let mut draft = source.clone();
    draft.unpack(page, segments.clone());
    segments.iter().for_each(|_| draft.shorten_last(Offset(0), None));

    assert_eq!(draft.inherit(&source, Offset(0), Offset(2)), Some(page));
    source.unpack(page, segments.clone());
    assert_eq!(draft.inherit(&source, Offset(0), Offset(2)), None);
    assert_eq!((draft.entries, draft.unlisted), (segments, vec![page.object]));
}
