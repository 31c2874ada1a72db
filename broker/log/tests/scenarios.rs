//! Random histories in which the disk fills up, the process dies or the power fails at any disk
//! operation.

use std::sync::Arc;
use std::time::Duration;

use millrace_disk::{InjectedFault, MemoryDisk};
use millrace_ids::{LeaderEpoch, Offset, Timestamp};
use millrace_kafka_wire::batch::{BatchBuilder, BatchHeader};
use millrace_log::{AppendError, FlushDepth, FlushJob, Log, LogError};
use proptest::collection::vec;
use proptest::option::weighted;
use proptest::prelude::*;

use crate::fixture::{DIR, NOW, checked, config, records};
use crate::model::{Batch, Model, PRODUCERS};

proptest! {
    #![proptest_config(ProptestConfig { cases: 1_000, failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn the_log_agrees_with_its_model(
        segment_bytes in prop_oneof![1..1_000u64, 1_000..300_000u64],
        steps in vec((action(), weighted(0.3, failure())), 1..50),
    ) {
        let mut world = World::new(segment_bytes);
        for (action, failure) in &steps {
            world.step(action, failure.as_ref());
        }
        world.model.assert_matches(&mut world.log);
    }
}

/// The next process builds on a step that is visible but not durable. Random histories reach this
/// case too rarely.
#[test]
fn the_process_dies_at_each_call_and_the_power_fails_soon_after() {
    let append = |timestamp| {
        Action::Append(BatchShape {
            timestamps: vec![timestamp],
            value_bytes: 10,
            producer: Some(0),
            new_producer_epoch: false,
            new_leader_epoch: false,
        })
    };
    let retain = Action::Retain { before: None, bytes: Some(1), below: 100, run: true };
    for action in [Action::Truncate(20), Action::Restart(0), retain] {
        for (calls, seed) in (0..20).flat_map(|calls| (0..128).map(move |seed| (calls, seed))) {
            let mut world = World::new([300, 1_000][seed as usize % 2]);
            (0..5).for_each(|timestamp| world.step(&append(timestamp), None));
            world.step(&Action::Flush(FlushDepth::Checkpoint, false), None);
            if seed < 32 {
                world.step(&action, Some(&Failure::Crashes(vec![(calls, None)])));
                world.step(&append(9), Some(&Failure::Crashes(vec![(u64::MAX, Some(seed))])));
            } else {
                let crashes = vec![(calls, None), (seed % 3 + 2, Some(seed))];
                world.step(&action, Some(&Failure::Crashes(crashes)));
            }
        }
    }
}

/// Offsets are given as percentages of the log's length.
#[derive(Clone, Debug)]
enum Action {
    Append(BatchShape),
    /// Each batch follows a gap of this many offsets.
    Replicate(Vec<(i64, BatchShape)>),
    /// With `true`, the job runs only after the appends and reads that follow it.
    Flush(FlushDepth, bool),
    Truncate(i64),
    Restart(i64),
    Retain {
        before: Option<i64>,
        bytes: Option<u64>,
        below: i64,
        run: bool,
    },
    Query {
        from: i64,
        below: i64,
        max_bytes: usize,
        target: i64,
    },
}

#[derive(Clone, Debug)]
struct BatchShape {
    timestamps: Vec<i64>,
    value_bytes: usize,
    producer: Option<i64>,
    new_producer_epoch: bool,
    new_leader_epoch: bool,
}

#[derive(Clone, Debug)]
enum Failure {
    Full {
        after_calls: u64,
    },
    FailedFsync {
        after_calls: u64,
        seed: u64,
    },
    /// The process dies after this many disk operations, first in the action and then in each
    /// recovery except the last. With a seed, the power fails too.
    Crashes(Vec<(u64, Option<u64>)>),
}

fn action() -> impl Strategy<Value = Action> {
    let depth = prop_oneof![Just(FlushDepth::Records), Just(FlushDepth::Checkpoint)];
    let gap = prop_oneof![4 => Just(0), 1 => 1..5i64];
    let retain = (weighted(0.5, 0..120i64), weighted(0.5, 0..100_000u64), 0..130i64, any::<bool>());
    let query = (0..105i64, 0..130i64, prop_oneof![0..500usize, 0..100_000usize], 0..105i64);
    prop_oneof![
        24 => shape().prop_map(Action::Append),
        8 => vec((gap, shape()), 1..4).prop_map(Action::Replicate),
        8 => (depth, any::<bool>()).prop_map(|(depth, later)| Action::Flush(depth, later)),
        6 => prop_oneof![-10..105i64, 70..100i64].prop_map(Action::Truncate),
        1 => prop_oneof![Just(0), 0..150i64].prop_map(Action::Restart),
        4 => retain.prop_map(|(before, bytes, below, run)| Action::Retain { before, bytes, below, run }),
        6 => query.prop_map(|(from, below, max_bytes, target)| Action::Query { from, below, max_bytes, target }),
    ]
}

fn shape() -> impl Strategy<Value = BatchShape> {
    // There are few sizes, so that a new batch often lands exactly on an old one.
    let value_bytes = prop_oneof![6 => Just(10), 2 => Just(5_000), 1 => Just(20_000)];
    let rarely = || proptest::bool::weighted(0.15);
    let timestamps = prop_oneof![vec(0..60i64, 1), vec(0..100i64, 1..4)];
    (timestamps, value_bytes, weighted(0.7, 0..PRODUCERS), rarely(), rarely()).prop_map(
        |(timestamps, value_bytes, producer, new_producer_epoch, new_leader_epoch)| BatchShape {
            timestamps,
            value_bytes,
            producer,
            new_producer_epoch,
            new_leader_epoch,
        },
    )
}

fn failure() -> impl Strategy<Value = Failure> {
    let calls = || prop_oneof![0..6u64, 0..30u64];
    prop_oneof![
        2 => calls().prop_map(|after_calls| Failure::Full { after_calls }),
        1 => (calls(), any::<u64>()).prop_map(|(after_calls, seed)| Failure::FailedFsync { after_calls, seed }),
        6 => vec((calls(), any::<Option<u64>>()), 1..3).prop_map(Failure::Crashes),
    ]
}

struct World {
    disk: Arc<MemoryDisk>,
    segment_bytes: u64,
    log: Log,
    model: Model,
    pending_flush: Option<FlushJob>,
    /// No power failure may lower the log end offset below this.
    safe_end: Offset,
    /// No power failure may lower the first stored offset below this.
    safe_start: Offset,
    /// This is the log that a failed truncation would have left.
    intended: Option<Model>,
}

impl World {
    fn new(segment_bytes: u64) -> World {
        let disk = Arc::new(MemoryDisk::new());
        World {
            log: Log::empty(disk.clone(), DIR.into(), config(segment_bytes)),
            disk,
            segment_bytes,
            model: Model::default(),
            pending_flush: None,
            safe_end: Offset(0),
            safe_start: Offset(0),
            intended: None,
        }
    }

    fn step(&mut self, action: &Action, failure: Option<&Failure>) {
        match failure {
            None => {}
            Some(Failure::Full { after_calls }) => {
                self.disk.inject(InjectedFault::Full, *after_calls)
            }
            Some(Failure::FailedFsync { after_calls, .. }) => {
                self.disk.inject(InjectedFault::Fsync, *after_calls);
            }
            Some(Failure::Crashes(crashes)) => self.disk.inject(InjectedFault::Halt, crashes[0].0),
        }
        self.intended = None;
        let result = self.act(action);
        self.disk.clear_fault();
        self.safe_end = self.safe_end.max(self.log.flushed_offset());
        match (failure, result) {
            (Some(Failure::Crashes(crashes)), _) => self.recover(crashes),
            (_, Ok(())) => {}
            (Some(Failure::Full { .. }), Err(LogError::Write(_))) => {
                self.model.assert_matches(&mut self.log);
            }
            (Some(Failure::Full { .. }), Err(LogError::Io(_)))
                if self.intended.as_ref().is_some_and(|model| model.batches.is_empty()) =>
            {
                self.recover(&[(0, None)]);
            }
            (Some(Failure::FailedFsync { seed, .. }), Err(LogError::Io(_))) => {
                self.recover(&[(0, Some(*seed))]);
            }
            (_, Err(error)) => panic!("{error:?} from {action:?} under {failure:?}"),
        }
        assert_eq!(self.log.end_offset(), self.model.end());
    }

    fn act(&mut self, action: &Action) -> Result<(), LogError> {
        if !matches!(action, Action::Append(_) | Action::Replicate(_) | Action::Query { .. }) {
            self.finish_flush()?;
        }
        match *action {
            Action::Append(ref shape) => {
                let (builder, batch) = next_batch(&self.model, 0, shape);
                match self.log.append(checked(&builder), batch.header.leader_epoch, NOW) {
                    Err(AppendError::Log(error)) => return Err(error),
                    result => assert!(result.unwrap().bytes.as_ref() == Some(&batch.bytes)),
                }
                self.model.batches.push(batch);
            }
            Action::Replicate(ref shapes) => {
                let (mut model, mut bytes) = (self.model.clone(), Vec::new());
                for (gap, shape) in shapes {
                    let (_, batch) = next_batch(&model, *gap, shape);
                    bytes.extend_from_slice(&batch.bytes);
                    model.batches.push(batch);
                }
                self.log.append_replicated(&bytes, NOW)?;
                self.model = model;
            }
            Action::Flush(depth, later) => {
                self.pending_flush = self.log.plan_flush(depth);
                if !later {
                    self.finish_flush()?;
                    assert_eq!(self.log.flushed_offset(), self.model.end());
                    assert!(self.log.plan_flush(depth).is_none());
                }
            }
            Action::Truncate(percent) => {
                let (to, mut model) = (self.place(percent), self.model.clone());
                model.truncate(to);
                self.replace(model, |log| log.truncate(to))?;
            }
            Action::Restart(percent) => {
                let start = self.place(percent);
                self.replace(Model::empty_at(start), |log| log.truncate_fully_and_start_at(start))?;
            }
            Action::Retain { before, bytes, below, run } => {
                self.retain(before, bytes, self.place(below), run)?;
            }
            Action::Query { from, below, max_bytes, target } => {
                self.model.assert_read(&self.log, self.place(from), self.place(below), max_bytes);
                self.model.assert_search(&self.log, Timestamp(target), self.place(below));
            }
        }
        Ok(())
    }

    fn place(&self, percent: i64) -> Offset {
        let length = self.model.end() - self.model.start;
        (self.model.start + (length * percent).div_euclid(100)).max(Offset(0))
    }

    fn finish_flush(&mut self) -> Result<(), LogError> {
        if let Some(job) = self.pending_flush.take() {
            self.log.finish_flush(job.run()?);
            self.safe_end = self.safe_end.max(self.log.flushed_offset());
        }
        Ok(())
    }

    fn replace(
        &mut self,
        model: Model,
        change: impl FnOnce(&mut Log) -> Result<(), LogError>,
    ) -> Result<(), LogError> {
        change(&mut self.log).inspect_err(|_| self.intended = Some(model.clone()))?;
        if (model.start, model.end()) != (self.model.start, self.model.end()) {
            (self.safe_start, self.safe_end) = (model.start, model.end());
        }
        self.model = model;
        self.model.assert_matches(&mut self.log);
        Ok(())
    }

    fn retain(
        &mut self,
        before: Option<i64>,
        bytes: Option<u64>,
        below: Offset,
        run: bool,
    ) -> Result<(), LogError> {
        let age = before.map(|before| Duration::from_millis((NOW.0 - before) as u64));
        let job = self.log.plan_retention(age, bytes, below, NOW);
        let (old, new) = (self.model.start, self.log.first_stored_offset());
        assert!(new == old || old < new && new <= below && job.is_some());
        let kept = self.model.batches.iter().filter(|batch| batch.header.end_offset() > old);
        let mut left_bytes = self.log.size_bytes();
        for batch in kept.rev().filter(|batch| batch.header.end_offset() <= new) {
            let expired = before.is_some_and(|before| batch.header.max_timestamp.0 < before);
            assert!(expired || bytes.is_some_and(|bytes| left_bytes >= bytes));
            left_bytes += batch.bytes.len() as u64;
        }
        self.model.start = new;
        if let Some(job) = job.filter(|_| run) {
            job.run()?;
            (self.safe_start, self.safe_end) = (new, self.safe_end.max(new));
        }
        Ok(())
    }

    fn recover(&mut self, crashes: &[(u64, Option<u64>)]) {
        self.pending_flush = None;
        for (number, &(_, seed)) in crashes.iter().enumerate() {
            self.disk.clear_fault();
            seed.into_iter().for_each(|seed| self.disk.crash(seed));
            let open = || Log::open(self.disk.clone(), DIR.into(), config(self.segment_bytes));
            if let Some(&(after_calls, _)) = crashes.get(number + 1) {
                self.disk.inject(InjectedFault::Halt, after_calls);
                assert!(!matches!(open(), Err(LogError::Corrupt { .. })));
            } else {
                self.log = open().unwrap();
            }
        }

        let (start, end) = (self.log.first_stored_offset(), self.log.end_offset());
        let lost_power = crashes.iter().any(|(_, seed)| seed.is_some());
        let mut least_end = if lost_power { self.safe_end } else { self.model.end() };
        if let Some(intended) = self.intended.take() {
            least_end = least_end.min(intended.end());
            let restarted = intended.batches.is_empty() && self.log.last_epoch().is_none();
            if restarted && (start, end) == (intended.start, intended.start) {
                (self.model, self.safe_start) = (intended, start);
            }
        }
        assert!(least_end <= end, "the log ends at {end}, and {least_end} was safe");
        assert!((self.safe_start..=self.model.start).contains(&start), "it starts at {start}");
        self.model.start = start;
        self.model.truncate(end);
        self.safe_end = self.safe_end.min(end).max(self.log.flushed_offset());
        self.model.assert_matches(&mut self.log);
    }
}

fn next_batch(model: &Model, gap: i64, shape: &BatchShape) -> (BatchBuilder, Batch) {
    let mut builder = records(&shape.timestamps, shape.value_bytes);
    if let Some(id) = shape.producer {
        let (epoch, sequence) = model.producer(id).unwrap_or_default();
        let (epoch, sequence) =
            if shape.new_producer_epoch { (epoch + 1, 0) } else { (epoch, sequence) };
        builder.producer(id, epoch, sequence);
    }
    let epoch = model.last_epoch().unwrap_or_default().0 + 2 * i32::from(shape.new_leader_epoch);
    let bytes = builder.build_at(model.end() + gap, LeaderEpoch(epoch));
    let header = BatchHeader::parse(&bytes).unwrap();
    (builder, Batch { header, bytes, timestamps: shape.timestamps.clone() })
}
