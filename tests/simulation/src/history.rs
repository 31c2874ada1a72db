//! What the clients were told, and the guarantees that were violated.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::{self, Display};
use std::ops::Range;
use std::time::Duration;

use millrace_ids::{Moment, Offset, TopicId};
use millrace_metadata::object_storage::{ObjectStorageStatus, ProblemReason};

use crate::environment::executor::now;
use crate::records::{Entry, RecordId};
use crate::topics::Partition;

/// The numbers of the transactional producers.
pub(crate) const TRANSACTIONAL_PRODUCERS: Range<u8> = 10..12;
/// The numbers of the consumer group's members.
pub(crate) const GROUP_MEMBERS: Range<u8> = 20..22;

/// The ways in which a run can fail. `docs/internals/simulator.md` explains each.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Check {
    Lost,
    Duplicated,
    Reordered,
    TwoValues,
    LatestOffsetFell,
    WrongOffsetForTime,
    AbortedSeen,
    TornTransaction,
    GroupOffsetLost,
    DeletedReturned,
    /// Every replica is in sync, and a client still cannot finish.
    Stuck,
    // A reported loss explains none of the following.
    LostDespiteSoundCopy,
    FalseAlarm,
    NotRecovered,
    WritesDoNotResume,
    VolumeStaysFull,
    AboveFormatLevel,
    IsrFlaps,
    TakenOverByClone,
    ForeignWrite,
    BackupsDoNotResume,
    Orphan,
    NotRestored,
    OffsetPastEnd,
}

/// Where a violation was seen.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Place {
    /// A loss in any partition could explain the violation.
    Cluster,
    Partition(Partition),
    Offset(Partition, Offset),
}

#[derive(Clone, Debug)]
pub(crate) struct Violation {
    pub(crate) check: Check,
    pub(crate) place: Place,
    at: Moment,
    detail: String,
}

/// A transactional producer, and the number of one of its transactions.
pub(crate) type TransactionId = (u8, u16);

#[derive(Default)]
pub(crate) struct History {
    pub(crate) partitions: BTreeMap<Partition, PartitionHistory>,
    /// Each transaction whose commit was requested.
    pub(crate) commits: BTreeMap<TransactionId, Transaction>,
    /// The last value that was written to each key of the table outside transactions.
    pub(crate) table: BTreeMap<u8, Option<RecordId>>,
    /// The writes to the table that were sent, and not acknowledged.
    pub(crate) table_in_doubt: BTreeSet<(u8, Option<RecordId>)>,
    /// The last number that each client has given to a batch, a transaction or an offset commit.
    pub(crate) numbers: BTreeMap<u8, u16>,
    /// What each member of the group has committed.
    pub(crate) offset_commits: BTreeMap<u8, OffsetCommits>,
    /// The partitions that each member of the group owns, according to its latest heartbeat.
    pub(crate) assignments: BTreeMap<u8, Vec<i32>>,
    /// How many writes, transactions or offset commits of each client have succeeded.
    pub(crate) successes: BTreeMap<u8, u32>,
    /// The topics whose deletion was acknowledged.
    pub(crate) deleted_topics: Vec<TopicId>,
    /// How many clients have a request to finish.
    pub(crate) busy_clients: usize,
    /// How many transactional producers are still running.
    pub(crate) transactional_producers: usize,
    /// The offsets that the coordinator has reported as lost, certainly or possibly.
    pub(crate) losses: Vec<(Partition, Range<Offset>)>,
    /// Whether an administrator accepted a loss although a broker might still have come back.
    pub(crate) has_accepted_loss_early: bool,
    pub(crate) was_store_rebuilt: bool,
    /// Whether the store and every volume were destroyed, so that a new cluster was bootstrapped.
    pub(crate) is_erased: bool,
    /// What the coordinator last said about object storage.
    pub(crate) bucket_status: ObjectStorageStatus,
    /// Whether a fault has changed or removed an object in the bucket.
    pub(crate) is_bucket_damaged: bool,
    /// Whether the checks ended early, because the coordinator kept reporting that damage.
    pub(crate) has_reported_damage: bool,
    pub(crate) violations: Vec<Violation>,
}

#[derive(Default)]
pub(crate) struct PartitionHistory {
    /// Every entry that was acknowledged or fetched.
    pub(crate) entries: BTreeMap<Offset, Entry>,
    /// When the last of these entries changed, and the offset after it.
    pub(crate) committed_ends: Vec<(Moment, Offset)>,
    /// What the `read_committed` consumer has delivered.
    pub(crate) delivered: Vec<(Offset, Entry)>,
    /// The positions of the `read_uncommitted` and of the `read_committed` consumer.
    pub(crate) positions: [Offset; 2],
    pub(crate) has_consumer_failed: bool,
    /// The offset of each idempotent producer's last batch, from which a new replica learns its sequence.
    pub(crate) last_batches: BTreeMap<u8, Offset>,
    pub(crate) requested_start_offset: Offset,
    /// When each DeleteRecords was acknowledged, and its offset.
    pub(crate) acknowledged_start_offsets: Vec<(Moment, Offset)>,
    /// The end of the last reported loss of records whose deletion had been requested.
    pub(crate) dispensable_offset: Offset,
}

#[derive(Clone, Default)]
pub(crate) struct Transaction {
    pub(crate) acknowledged_at: Option<Moment>,
    pub(crate) records: BTreeSet<(Partition, RecordId)>,
    pub(crate) commits_offset: bool,
}

#[derive(Clone, Default)]
pub(crate) struct OffsetCommits {
    /// When each commit was acknowledged, and its counter.
    pub(crate) acknowledged: Vec<(Moment, i64)>,
    /// A commit whose outcome is unknown may take effect at any time.
    pub(crate) in_doubt: BTreeSet<i64>,
}

impl History {
    pub(crate) fn next_number(&mut self, client: u8) -> u16 {
        let number = self.numbers.entry(client).or_default();
        *number += 1;
        *number
    }

    pub(crate) fn has_bucket_problem(&self, reason: ProblemReason) -> bool {
        self.bucket_status.problems.iter().any(|problem| problem.reason() == reason)
    }

    pub(crate) fn of(&mut self, partition: Partition) -> &mut PartitionHistory {
        self.partitions.entry(partition).or_default()
    }

    pub(crate) fn count_success(&mut self, client: u8) {
        *self.successes.entry(client).or_default() += 1;
    }

    /// Keeps only the first violation of each check in each place.
    pub(crate) fn report(&mut self, check: Check, place: Place, detail: impl ToString) {
        if !self.violations.iter().any(|known| (known.check, known.place) == (check, place)) {
            let violation = Violation { check, place, at: now(), detail: detail.to_string() };
            tracing::error!("{violation}");
            self.violations.push(violation);
        }
    }

    /// Records that a client was told what the partition holds at `offset`.
    pub(crate) fn observe(&mut self, partition: Partition, offset: Offset, entry: Entry) {
        let ends = &mut self.of(partition).committed_ends;
        if ends.last().is_none_or(|&(_, end)| end <= offset) {
            ends.push((now(), offset + 1));
        }
        let known = *self.of(partition).entries.entry(offset).or_insert(entry);
        if known != entry {
            let detail = format!("the entry was {known:?}, and is {entry:?}");
            self.report(Check::TwoValues, Place::Offset(partition, offset), detail);
        }
    }

    /// Checks an entry that a `read_committed` consumer can see.
    pub(crate) fn check_visible(&mut self, partition: Partition, offset: Offset, entry: Entry) {
        if let Some(id) = entry.record_id()
            && TRANSACTIONAL_PRODUCERS.contains(&id.client)
            && !self.commits.contains_key(&(id.client, id.number))
        {
            let detail = format!("{id:?} is visible at offset {offset} of {partition}");
            self.report(Check::AbortedSeen, Place::Cluster, detail);
        }
    }
}

impl PartitionHistory {
    /// Returns the log start offset that had been acknowledged at least `age` ago.
    pub(crate) fn acknowledged_start_offset(&self, age: Duration) -> Offset {
        let mut all = self.acknowledged_start_offsets.iter();
        all.rfind(|(moment, _)| now().since(*moment) >= age)
            .map_or(Offset(0), |&(_, offset)| offset)
    }
}

impl OffsetCommits {
    /// Whether a group that has every commit from before `moment` can return `fetched`.
    pub(crate) fn allows(&self, fetched: Option<i64>, moment: Moment) -> bool {
        let required = self.acknowledged.iter().rposition(|&(at, _)| at <= moment);
        let Some(fetched) = fetched else { return required.is_none() };
        let mut possible = self.acknowledged.iter().skip(required.unwrap_or(0));
        self.in_doubt.contains(&fetched) || possible.any(|&(_, counter)| counter == fetched)
    }
}

impl Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}", self.check)?;
        match self.place {
            Place::Cluster => {}
            Place::Partition(partition) => write!(f, " in {partition}")?,
            Place::Offset(partition, offset) => write!(f, " in {partition} at offset {offset}")?,
        }
        write!(f, " after {:.3} s: {}", self.at.0.as_secs_f64(), self.detail)
    }
}
