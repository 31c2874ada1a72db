//! Following the offsets of the source's groups.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use futures::{StreamExt, stream};
use millrace_ids::{Moment, PartitionId};
use millrace_kafka_client::{Client, Code, CommittedOffset, Error, TopicPartition};
use millrace_metadata::mirror::{Kind, Phase, Problem};
use millrace_rpc::proto::copy_offsets_request::Offset;

use super::Running;
use super::source::{kind, problem};
use crate::api::copy_offsets;
use crate::node::Node;

const GROUPS_TOGETHER: usize = 8;
/// Offsets that stand still are committed again, so that they do not expire here.
const REPEAT_AFTER: Duration = Duration::from_secs(3600);

/// Each copied partition, and its high watermark here.
pub(super) type Reach = BTreeMap<TopicPartition, (PartitionId, i64)>;
type Theirs = BTreeMap<TopicPartition, CommittedOffset>;
/// What a group was last given, and when.
type Given = (Vec<Offset>, Moment);

#[derive(Debug, Default)]
pub(super) struct Groups {
    given: HashMap<String, Given>,
    /// During a promotion: how many groups last had offsets that waited for a transaction to end.
    pub(super) unstable: usize,
}

impl Groups {
    /// Returns how many groups have offsets in the copies.
    pub(super) async fn follow(
        &mut self,
        (node, client): (&Node, &Client),
        running: &Running,
        reach: &Reach,
        problems: &mut Vec<Problem>,
    ) -> usize {
        let listed = match client.list_groups().await {
            Ok(listed) => listed,
            Err(error) => {
                problems.push(problem(&error));
                return self.given.len();
            }
        };
        let before = std::mem::take(&mut self.given);
        let minds = running.mirror.phase() == Phase::Promoting;
        let chosen =
            Vec::from_iter(listed.into_keys().filter(|group| running.groups.matches(group)));
        let copies = stream::iter(chosen).map(|group: String| {
            let given = before
                .get(&group)
                .filter(|(_, at)| node.clock.now().since(*at) < REPEAT_AFTER)
                .cloned();
            async move {
                let (outcome, is_unstable) = match read(client, &group, minds).await {
                    Ok((theirs, is_unstable)) => {
                        (give(node, &group, within(reach, theirs), given).await, is_unstable)
                    }
                    Err(error) => (Err(problem(&error)), false),
                };
                (group, outcome, is_unstable)
            }
        });
        let (mut outcomes, mut count) = (copies.buffer_unordered(GROUPS_TOGETHER), 0);
        self.unstable = 0;
        while let Some((group, outcome, is_unstable)) = outcomes.next().await {
            count += usize::from(!matches!(outcome, Ok(None)));
            self.unstable += usize::from(is_unstable);
            match outcome {
                Ok(given) => self.given.extend(given.map(|given| (group, given))),
                Err(problem) => problems.push(problem),
            }
        }
        count
    }
}

/// Also returns whether a transaction is about to change them, if it `minds`.
async fn read(client: &Client, group: &str, minds: bool) -> Result<(Theirs, bool), Error> {
    match client.committed_offsets(group, minds).await {
        Ok(theirs) => Ok((theirs, false)),
        // It has gone, or is of a kind without offsets.
        Err(error) if error.code() == Some(Code::GroupIdNotFound) => Ok(Default::default()),
        Err(error) if error.code() == Some(Code::UnstableOffsetCommit) => {
            Ok((client.committed_offsets(group, false).await?, true))
        }
        Err(error) => Err(error),
    }
}

fn within(reach: &Reach, theirs: Theirs) -> Vec<Offset> {
    let offsets = theirs.into_iter().filter_map(|(named, it)| {
        let &(id, copied) = reach.get(&named)?;
        // Until something is copied, offset 0 may be one that the copy will never have.
        (copied > 0 || it.offset.0 == 0).then_some(())?;
        Some(Offset {
            partition: Some(id.into()),
            offset: it.offset.0.min(copied),
            metadata: it.metadata,
        })
    });
    offsets.collect()
}

async fn give(
    node: &Node,
    group: &str,
    offsets: Vec<Offset>,
    given: Option<Given>,
) -> Result<Option<Given>, Problem> {
    if offsets.is_empty() {
        return Ok(None);
    } else if let Some(given) = given.filter(|(before, _)| *before == offsets) {
        return Ok(Some(given));
    }
    match copy_offsets(node, group, offsets.clone()).await {
        Ok(()) => Ok(Some((offsets, node.clock.now()))),
        Err(Code::UnknownMemberId) => Err(Kind::Remark.with_message(format!(
            "the group {group:?} has members here, so its offsets are not copied"
        ))),
        Err(code) => Err(kind(code.is_retriable())
            .with_message(format!("the group {group:?} does not take its offsets here: {code:?}"))),
    }
}
