//! Copies the committed offsets of the source's groups.

use std::collections::BTreeMap;
use std::time::Duration;

use futures::{StreamExt, stream};
use millrace_ids::{Moment, PartitionId};
use millrace_kafka_client::{Client, Code, CommittedOffset, Error, TopicPartition};
use millrace_metadata::mirror::{Kind, NameFilter, Problem};
use millrace_rpc::proto::copy_offsets_request::Offset as CopiedOffset;
use millrace_runtime::Runtime;

use super::source::{problem_kind, source_problem};
use crate::groups::MirroredOffsets;

const MAX_CONCURRENT_GROUPS: usize = 8;
/// Unchanged offsets are committed again after this long, so that they do not expire here.
const RECOMMIT_INTERVAL: Duration = Duration::from_secs(3600);

/// The id and the high watermark of each copied partition in this cluster.
pub(super) type CopiedPartitions = BTreeMap<TopicPartition, (PartitionId, i64)>;

pub(super) struct GroupOffsetSync<'a> {
    runtime: &'a dyn Runtime,
    destination: &'a MirroredOffsets,
    filter: &'a NameFilter,
    /// A promotion must know whether an open transaction is about to change a group's offsets.
    requires_stable: bool,
    last_commits: BTreeMap<String, Commit>,
    unstable_count: usize,
}

/// The offsets that were committed for a group in this cluster.
#[derive(Clone)]
struct Commit {
    offsets: Vec<CopiedOffset>,
    committed_at: Moment,
}

/// The offsets that a group has in the source.
#[derive(Default)]
struct SourceOffsets {
    offsets: BTreeMap<TopicPartition, CommittedOffset>,
    /// An open transaction has pending offsets for the group.
    is_unstable: bool,
}

impl<'a> GroupOffsetSync<'a> {
    pub(super) fn new(
        runtime: &'a dyn Runtime,
        destination: &'a MirroredOffsets,
        filter: &'a NameFilter,
        requires_stable: bool,
    ) -> Self {
        let (last_commits, unstable_count) = Default::default();
        GroupOffsetSync {
            runtime,
            destination,
            filter,
            requires_stable,
            last_commits,
            unstable_count,
        }
    }

    /// Returns how many groups had pending offsets in the last sync. It is 0 unless `requires_stable` is set.
    pub(super) fn unstable_count(&self) -> usize {
        self.unstable_count
    }

    /// Returns how many groups have offsets in the copied partitions.
    pub(super) async fn sync(
        &mut self,
        client: &Client,
        copied: &CopiedPartitions,
        problems: &mut Vec<Problem>,
    ) -> usize {
        let listed = match client.list_groups().await {
            Ok(listed) => listed,
            Err(error) => {
                problems.push(source_problem(&error));
                return self.last_commits.len();
            }
        };
        let selected =
            Vec::from_iter(listed.into_keys().filter(|group| self.filter.matches(group)));
        let this = &*self;
        let sync_group = |group: String| async move {
            match this.fetch_offsets(client, &group).await {
                Ok(SourceOffsets { offsets, is_unstable }) => {
                    let outcome = this.commit(&group, clamp_to_copied(offsets, copied)).await;
                    (group, outcome, is_unstable)
                }
                Err(error) => (group, Err(source_problem(&error)), false),
            }
        };
        let outcomes: Vec<_> = stream::iter(selected)
            .map(sync_group)
            .buffer_unordered(MAX_CONCURRENT_GROUPS)
            .collect()
            .await;

        self.last_commits.clear();
        self.unstable_count = 0;
        let mut group_count = 0;
        for (group, outcome, is_unstable) in outcomes {
            self.unstable_count += usize::from(is_unstable);
            match outcome {
                Ok(None) => continue,
                Ok(Some(commit)) => _ = self.last_commits.insert(group, commit),
                Err(problem) => problems.push(problem),
            }
            group_count += 1;
        }
        group_count
    }

    async fn fetch_offsets(&self, client: &Client, group: &str) -> Result<SourceOffsets, Error> {
        match client.committed_offsets(group, self.requires_stable).await {
            Ok(offsets) => Ok(SourceOffsets { offsets, is_unstable: false }),
            // The group has been deleted, or is of a type that has no offsets.
            Err(error) if error.code() == Some(Code::GroupIdNotFound) => {
                Ok(SourceOffsets::default())
            }
            Err(error) if error.code() == Some(Code::UnstableOffsetCommit) => {
                let offsets = client.committed_offsets(group, false).await?;
                Ok(SourceOffsets { offsets, is_unstable: true })
            }
            Err(error) => Err(error),
        }
    }

    /// Commits the offsets, unless the same ones were committed recently. Returns `None` if there are none.
    async fn commit(
        &self,
        group: &str,
        offsets: Vec<CopiedOffset>,
    ) -> Result<Option<Commit>, Problem> {
        if offsets.is_empty() {
            return Ok(None);
        }
        if let Some(last) = self.last_commits.get(group)
            && last.offsets == offsets
            && self.runtime.now().since(last.committed_at) < RECOMMIT_INTERVAL
        {
            return Ok(Some(last.clone()));
        }
        match self.destination.commit(group, offsets.clone()).await {
            Ok(()) => Ok(Some(Commit { offsets, committed_at: self.runtime.now() })),
            Err(Code::UnknownMemberId) => Err(Kind::Remark.with_message(format!(
                "the group {group:?} has members here, so its offsets are not copied"
            ))),
            Err(code) => Err(problem_kind(code.is_retriable()).with_message(format!(
                "the offsets of the group {group:?} cannot be committed here: {code:?}"
            ))),
        }
    }
}

/// Keeps the offsets of the copied partitions, and lowers each to its copy's high watermark.
fn clamp_to_copied(
    offsets: BTreeMap<TopicPartition, CommittedOffset>,
    copied: &CopiedPartitions,
) -> Vec<CopiedOffset> {
    let clamped = offsets.into_iter().filter_map(|(name, committed)| {
        let &(id, high_watermark) = copied.get(&name)?;
        // Until something is copied, offset 0 may be one that the copy will never have.
        if high_watermark <= 0 && committed.offset.0 != 0 {
            return None;
        }
        Some(CopiedOffset {
            partition: Some(id.into()),
            offset: committed.offset.0.min(high_watermark),
            metadata: committed.metadata,
        })
    });
    clamped.collect()
}
