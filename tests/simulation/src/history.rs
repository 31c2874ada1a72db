//! What the clients were told, and the checks that can be made as they are told it.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::{self, Display};

use millrace_groups::Partitions;
use millrace_ids::{Moment, Offset, PartitionId};

use crate::plan::label;
use crate::records::{Entry, Stamp};
use crate::runtime::now;

/// The promises. Each is named for its breach.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Check {
    Lost,
    Duplicated,
    Reordered,
    TwoValues,
    LatestFell,
    AbortedSeen,
    HalfTransaction,
    GroupOffsetLost,
    DeletedReturned,
    FalseAlarm,
    /// A broker or a replica stays out.
    NotHealed,
    /// They are all in, and a client still cannot finish.
    Stuck,
}

#[derive(Clone, Debug)]
pub(crate) struct Violation {
    pub(crate) check: Check,
    /// Absent if a loss in any partition could explain it.
    pub(crate) partition: Option<PartitionId>,
    at: Moment,
    detail: String,
}

#[derive(Default)]
pub(crate) struct History {
    pub(crate) partitions: BTreeMap<PartitionId, Told>,
    /// By client and number, each transaction whose commit was asked for.
    pub(crate) commits: BTreeMap<(u8, u16), Transaction>,
    /// The last write to each of the table's keys outside transactions.
    pub(crate) table: BTreeMap<u8, Option<Stamp>>,
    /// What each member of the group holds, by its latest heartbeat.
    pub(crate) assignments: BTreeMap<u8, Partitions>,
    /// How many clients have a request to finish.
    pub(crate) busy_clients: usize,
    pub(crate) violations: Vec<Violation>,
}

/// What is known of one partition.
#[derive(Default)]
pub(crate) struct Told {
    /// All that was acknowledged or fetched.
    pub(crate) entries: BTreeMap<Offset, Entry>,
    /// What the `read_committed` reader was given.
    pub(crate) delivered: Vec<(Offset, Entry)>,
    /// Where the `read_uncommitted` reader stands, and the other.
    pub(crate) positions: [Offset; 2],
    /// By writer, its last batch, from which a replica learns its sequence number.
    pub(crate) last_batches: BTreeMap<u8, Offset>,
    pub(crate) deletion_asked: Offset,
    pub(crate) deletion_acknowledged: Offset,
}

#[derive(Clone, Default)]
pub(crate) struct Transaction {
    pub(crate) is_acknowledged: bool,
    pub(crate) records: BTreeSet<(PartitionId, Stamp)>,
    pub(crate) has_offset: bool,
}

impl History {
    pub(crate) fn told(&mut self, id: PartitionId) -> &mut Told {
        self.partitions.entry(id).or_default()
    }

    /// Only the first of each kind in each partition is kept.
    pub(crate) fn breach(
        &mut self,
        check: Check,
        partition: Option<PartitionId>,
        detail: impl ToString,
    ) {
        if !self.violations.iter().any(|it| (it.check, it.partition) == (check, partition)) {
            let violation = Violation { check, partition, at: now(), detail: detail.to_string() };
            tracing::error!("{violation}");
            self.violations.push(violation);
        }
    }

    pub(crate) fn note(&mut self, id: PartitionId, offset: Offset, entry: Entry) {
        let known = *self.told(id).entries.entry(offset).or_insert(entry);
        if known != entry {
            self.breach(
                Check::TwoValues,
                Some(id),
                format!("offset {offset} was {known:?}, and is {entry:?}"),
            );
        }
    }

    /// A `read_committed` consumer was given this.
    pub(crate) fn check_visible(&mut self, id: PartitionId, offset: Offset, entry: Entry) {
        if let Entry::Record { value: Some(stamp), .. } = entry
            && crate::clients::TRANSACTORS.contains(&stamp.client)
            && !self.commits.contains_key(&(stamp.client, stamp.number))
        {
            self.breach(
                Check::AbortedSeen,
                None,
                format!("{stamp:?} at offset {offset} of {}", label(id)),
            );
        }
    }
}

impl Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let place = self.partition.map(|id| format!(" in {}", label(id))).unwrap_or_default();
        write!(f, "{:?}{place} at {:.3} s: {}", self.check, self.at.0.as_secs_f64(), self.detail)
    }
}
