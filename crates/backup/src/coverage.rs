//! Decides whether the offsets that a round has noted make a consistent backup.

use std::collections::BTreeMap;

use millrace_ids::{LeaderEpoch, Offset, PartitionId};
use millrace_metadata::ClusterState;
use millrace_metadata::settings::TRANSACTIONS_TOPIC;

use crate::Catalog;

/// Where a leader has cut a partition.
#[derive(Clone, Copy, Debug)]
pub struct NotedPartition {
    pub id: PartitionId,
    pub leader_epoch: LeaderEpoch,
    pub end_offset: Offset,
    /// The partition has too much history to upload, so the backup leaves it out.
    pub is_postponed: bool,
}

#[derive(Debug)]
pub struct RoundCut<'a> {
    /// The cluster state when the round began, and after its cut.
    pub prepared: &'a ClusterState,
    pub current: &'a ClusterState,
    pub noted: Vec<NotedPartition>,
    /// The next round is likely to include a leader that has missed this one.
    pub is_patient: bool,
}

impl RoundCut<'_> {
    /// Fails with the reason why the round must be abandoned. Otherwise returns a sentence about a
    /// partition that keeps its earlier cut, if there is one.
    pub fn check(self, catalog: &Catalog) -> Result<Option<String>, String> {
        let noted = BTreeMap::from_iter(self.noted.iter().map(|noted| (noted.id, noted)));
        let transaction_partitions = self.current.topic_by_name(TRANSACTIONS_TOPIC).into_iter();
        let transaction_partitions =
            Vec::from_iter(transaction_partitions.flat_map(|topic| topic.partitions_by_id()));
        let has_new_transactions = transaction_partitions.iter().any(|&(id, _)| {
            let previous_end = Offset(catalog.cut(id).map_or(0, |cut| cut.end_offset));
            noted.get(&id).is_none_or(|noted| noted.end_offset != previous_end)
        });
        let has_transactions = transaction_partitions
            .iter()
            .any(|(id, _)| noted.get(id).is_none_or(|noted| noted.end_offset > Offset(0)));
        // The first backup of a generation ends the use of the previous one, so it must lack nothing.
        let replaces_source = catalog.metadata().is_none()
            && self.current.bucket().is_some_and(|bucket| bucket.source_generation.is_some());
        let mut omission = None;
        for topic in self.current.topics() {
            let is_excluded = self.current.tiering(topic).is_opted_out();
            for (id, partition) in topic.partitions_by_id() {
                let describe =
                    |predicate| format!("partition {} of {:?} {predicate}", id.index, topic.name);
                match noted.get(&id) {
                    Some(noted) if noted.leader_epoch != partition.leader_epoch => {
                        return Err(describe("has changed its leader"));
                    }
                    // A backup without this partition would tear the transactions that wrote to it. If
                    // its topic had opted out, the last backup lacks it too.
                    Some(noted)
                        if noted.is_postponed
                            && (replaces_source
                                || (has_transactions && !catalog.was_excluded(id))) =>
                    {
                        return Err(describe("is still being uploaded"));
                    }
                    Some(_) => {}
                    // The backup would lack this partition even if its leader took part.
                    None if is_excluded && catalog.cut(id).is_none() && !replaces_source => {}
                    None if self.prepared.partition(id).is_none() => {
                        if has_new_transactions {
                            return Err(describe("was created during the round"));
                        }
                    }
                    None => {
                        let (cause, may_join_soon) = match partition.leader {
                            None => ("has no leader", false),
                            Some(_) if partition.restore_point.is_some() => {
                                ("is being restored", false)
                            }
                            Some(_) => (
                                "has a leader that does not respond, or does not know its high watermark",
                                true,
                            ),
                        };
                        if has_new_transactions
                            || replaces_source
                            || (may_join_soon && self.is_patient)
                        {
                            return Err(describe(cause));
                        }
                        omission.get_or_insert_with(|| {
                            describe(cause) + ", so backups lack its newest records"
                        });
                    }
                }
            }
        }
        Ok(omission)
    }
}
