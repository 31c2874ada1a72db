//! Compares a restored cluster, as clients see it, with what the original's clients were told.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use millrace_ids::{Moment, Offset, Timestamp};

use super::audit::{check_group_offset, check_table, check_transactions};
use super::liveness::RECOVERY_TIME;
use crate::clients::{Client, Failure, GROUP, is_transactional_key};
use crate::cluster::Cluster;
use crate::environment::executor::{now, timeout};
use crate::environment::process::earliest_moment;
use crate::history::{
    Check, GROUP_MEMBERS, History, OffsetCommits, PartitionHistory, Place, TRANSACTIONAL_PRODUCERS,
};
use crate::records::{Entry, LogContent};
use crate::topics::{LEDGERS, OFFSETS, Partition, TABLE, WRITTEN};
use crate::world::World;

/// The backup from which a cluster says that it was restored.
#[derive(Debug)]
pub(crate) struct Origin {
    /// The backup must have all that was acknowledged before this moment.
    backed_up_at: Moment,
    /// From these offsets on, the partitions hold what the restored cluster has written itself.
    end_offsets: BTreeMap<Partition, Offset>,
}

impl Origin {
    /// Returns `None` until the cluster has stored its restored state.
    pub(crate) fn of(cluster: &Cluster) -> Option<Origin> {
        let state = cluster.store.first_state_with_topics()?;
        let end_offset = |partition: Partition| {
            let point = state.partition(partition.id(&state)?)?.restore_point.as_ref()?;
            Some(Offset(point.end_offset))
        };
        let backup_time = Timestamp(state.restore_state().backup_time_ms?);
        Some(Origin {
            backed_up_at: earliest_moment(backup_time),
            end_offsets: WRITTEN.map(|known| (known, end_offset(known).unwrap_or_default())).into(),
        })
    }
}

struct Comparison<'a> {
    original: &'a Rc<World>,
    restored: &'a Cluster,
    origin: &'a Origin,
    /// The part of the original history that the restored cluster has, and the violations.
    history: RefCell<History>,
}

/// Returns the history that the restored cluster continues, with any violations. A commit that was acknowledged
/// after `destroyed_at` was acknowledged by the restored cluster.
pub(crate) async fn check_restored(
    original: &Rc<World>,
    restored: &Cluster,
    origin: &Origin,
    destroyed_at: Option<Moment>,
) -> History {
    tracing::info!(?origin, "the restored cluster is compared with the history");
    let comparison = Comparison { original, restored, origin, history: RefCell::default() };
    let outcome = timeout(RECOVERY_TIME, comparison.compare(destroyed_at)).await;
    let mut history = comparison.history.into_inner();
    match outcome {
        Some(Ok(())) => {}
        Some(Err(failure)) => {
            history.report(Check::NotRestored, Place::Cluster, format!("a client got {failure:?}"))
        }
        None => history.report(Check::NotRestored, Place::Cluster, "a client does not finish"),
    }
    history
}

impl Comparison<'_> {
    async fn compare(&self, destroyed_at: Option<Moment>) -> Result<(), Failure> {
        let client = self.client(0);
        self.compare_topics(&client).await?;
        for partition in LEDGERS {
            let log = client.read_partition(partition).await?;
            self.compare_partition(partition, &log);
        }
        let table = read_table(&client).await?;
        self.compare_partition(TABLE, &table);
        self.adopt_commits(destroyed_at);
        let committed = check_transactions(&mut self.history.borrow_mut());
        self.replay_table(&table);
        check_table(&mut self.history.borrow_mut(), &table, &committed);
        for number in TRANSACTIONAL_PRODUCERS {
            check_group_offset(&self.client(number), number, &self.history, &committed).await;
        }
        self.compare_group_offsets(&client).await?;

        let mut history = self.history.borrow_mut();
        history.numbers = self.original.history.borrow().numbers.clone();
        // A transaction that the restore has left out must never appear.
        history.commits.retain(|id, _| committed.contains(id));
        for commit in history.commits.values_mut() {
            commit.acknowledged_at.get_or_insert(now());
        }
        for known in history.partitions.values_mut() {
            let start_offset = known.requested_start_offset;
            known.positions = [start_offset; 2];
            known.delivered.retain(|(offset, _)| *offset < start_offset);
        }
        Ok(())
    }

    fn client(&self, number: u8) -> Client {
        Client::of(self.original, self.restored, number)
    }

    async fn compare_topics(&self, client: &Client) -> Result<(), Failure> {
        let state = self.original.main.store.oldest_backup();
        for name in [LEDGERS[0].topic, TABLE.topic] {
            let found = client.retry(async |client| client.describe_topic(name).await).await?;
            let expected =
                state.topic_by_name(name).map(|topic| (topic.id, topic.partitions.len()));
            if Some(found) != expected {
                let detail = format!("{name} was {expected:?}, and is {found:?}");
                self.history.borrow_mut().report(Check::NotRestored, Place::Cluster, detail);
            }
        }
        Ok(())
    }

    /// The partition must be a prefix of the original, followed only by the ends of open transactions.
    fn compare_partition(&self, partition: Partition, log: &LogContent) {
        let mut original = self.original.history.borrow_mut();
        let (original, history) = (original.of(partition), &mut *self.history.borrow_mut());
        let (start_offset, end_offset) = (log.start_offset, self.origin.end_offsets[&partition]);
        let place = Place::Partition(partition);
        let backed_up = |marks: &[(Moment, Offset)]| {
            let last = marks.iter().rfind(|(moment, _)| *moment < self.origin.backed_up_at);
            last.map_or(Offset(0), |&(_, offset)| offset)
        };
        let required_end = backed_up(&original.committed_ends);
        if end_offset < required_end {
            let detail = format!("the backup ends at {end_offset}, before {required_end}");
            history.report(Check::Lost, place, detail);
        }
        let required_start = backed_up(&original.acknowledged_start_offsets);
        if start_offset < required_start {
            let detail =
                format!("the restored log starts at {start_offset}, before {required_start}");
            history.report(Check::DeletedReturned, place, detail);
        } else if start_offset > original.requested_start_offset {
            history.report(
                Check::Lost,
                place,
                format!("the restored log starts at {start_offset}"),
            );
        }

        let up_to = |marks: &[(Moment, Offset)], limit: Offset| {
            Vec::from_iter(marks.iter().copied().filter(|&(_, offset)| offset <= limit))
        };
        let deleted = original.delivered.iter().filter(|(offset, _)| *offset < start_offset);
        let mut acknowledged_start_offsets =
            up_to(&original.acknowledged_start_offsets, start_offset);
        acknowledged_start_offsets.push((now(), start_offset));
        *history.of(partition) = PartitionHistory {
            entries: original
                .entries
                .range(..end_offset)
                .map(|(&offset, &entry)| (offset, entry))
                .collect(),
            committed_ends: up_to(&original.committed_ends, end_offset),
            delivered: deleted.chain(&log.committed).copied().collect(),
            requested_start_offset: start_offset,
            acknowledged_start_offsets,
            ..PartitionHistory::default()
        };
        for &(offset, entry) in log.all.iter().chain(&log.committed) {
            history.observe(partition, offset, entry);
            let is_transactional = match entry {
                Entry::Record { key, .. } => is_transactional_key(key),
                Entry::Marker { .. } => true,
            };
            if offset >= end_offset && !is_transactional {
                let detail = format!("{entry:?} is past the end of the backup");
                history.report(Check::TwoValues, Place::Offset(partition, offset), detail);
            }
        }
        let found = BTreeSet::from_iter(log.all.iter().map(|(offset, _)| *offset));
        let mut offsets = (start_offset.0..end_offset.0).map(Offset);
        if let Some(offset) = offsets.find(|offset| partition != TABLE && !found.contains(offset)) {
            let place = Place::Offset(partition, offset);
            history.report(Check::Lost, place, "the restored log lacks the record");
        }
    }

    /// Takes over every commit, and keeps only the acknowledgements that the restored cluster must honour.
    fn adopt_commits(&self, destroyed_at: Option<Moment>) {
        let mut commits = self.original.history.borrow().commits.clone();
        for commit in commits.values_mut() {
            commit.acknowledged_at = commit.acknowledged_at.filter(|&moment| {
                moment < self.origin.backed_up_at || destroyed_at.is_some_and(|end| moment > end)
            });
        }
        self.history.borrow_mut().commits = commits;
    }

    /// Works out the value that each key had at the end of the backup, outside transactions.
    fn replay_table(&self, log: &LogContent) {
        let values = |entries: Vec<Entry>| {
            let records = entries.into_iter().filter_map(|entry| match entry {
                Entry::Record { key, value } if !is_transactional_key(key) => Some((key, value)),
                _ => None,
            });
            BTreeMap::from_iter(records)
        };
        let mut history = self.history.borrow_mut();
        history.table = values(history.of(TABLE).entries.values().copied().collect());
        // Compaction may have removed a tombstone that no client has seen.
        let found = values(log.committed.iter().map(|&(_, entry)| entry).collect());
        let in_doubt = self.original.history.borrow().table_in_doubt.clone();
        for &(key, value) in &in_doubt {
            if value.is_none() && !found.contains_key(&key) {
                history.table.remove(&key);
            }
        }
        history.table_in_doubt = in_doubt;
    }

    async fn compare_group_offsets(&self, client: &Client) -> Result<(), Failure> {
        for number in GROUP_MEMBERS {
            let member = self.client(number);
            let fetched = member.retry(async |member| member.fetch_offset(GROUP).await).await?;
            let commits = self.original.history.borrow().offset_commits.get(&number).cloned();
            let mut history = self.history.borrow_mut();
            if !commits.unwrap_or_default().allows(fetched, self.origin.backed_up_at) {
                let detail = format!("member {number} gets {fetched:?} from the restored group");
                history.report(Check::GroupOffsetLost, Place::Partition(OFFSETS), detail);
            }
            let acknowledged = fetched.map(|counter| (self.origin.backed_up_at, counter));
            let commits =
                OffsetCommits { acknowledged: Vec::from_iter(acknowledged), ..<_>::default() };
            history.offset_commits.insert(number, commits);
        }
        let position = client.retry(Client::fetch_position).await?;
        let end_offset = self.origin.end_offsets[&LEDGERS[0]];
        if position > Some(end_offset) {
            let detail = format!("a group is at {position:?}, and the backup ends at {end_offset}");
            self.history.borrow_mut().report(
                Check::OffsetPastEnd,
                Place::Partition(LEDGERS[0]),
                detail,
            );
        }
        Ok(())
    }
}

/// A consumer that compaction overtakes can miss a tombstone, so this reads until two passes agree.
async fn read_table(client: &Client) -> Result<LogContent, Failure> {
    let mut previous = client.read_partition(TABLE).await?;
    loop {
        let log = client.read_partition(TABLE).await?;
        if log.committed == previous.committed {
            return Ok(log);
        }
        previous = log;
    }
}
