//! Mirrors: which topics they copy, and which settings they copy with them.

use std::sync::Arc;

use crate::pattern::{self, Regex};
pub use crate::proto::mirror::Phase;
pub use crate::proto::mirror_progress::Problem;
pub use crate::proto::mirror_progress::problem::Kind;
pub use crate::proto::mirror_report::{Stop, Topic as SourceTopic};
pub use crate::proto::{
    Mirror, MirrorOrigin, MirrorProgress as Progress, MirrorReport as Report, Patterns,
};
use crate::{BrokerStatus, ClusterState, Topic};
use millrace_ids::BrokerId;

/// The topic settings that a mirror copies from its source. They decide which records a topic
/// accepts and retains. Durability settings are not copied.
pub const MIRRORED_CONFIG_KEYS: [&str; 14] = [
    "cleanup.policy",
    "compression.type",
    "delete.retention.ms",
    "max.compaction.lag.ms",
    "max.message.bytes",
    "message.timestamp.after.max.ms",
    "message.timestamp.before.max.ms",
    "message.timestamp.type",
    "min.cleanable.dirty.ratio",
    "min.compaction.lag.ms",
    "retention.bytes",
    "retention.ms",
    "segment.bytes",
    "segment.ms",
];

const MAX_LISTED_PROBLEMS: usize = 20;
const MAX_PROBLEM_BYTES: usize = 900;

/// The compiled form of [`Patterns`].
#[derive(Clone, Debug, Default)]
pub struct NameFilter {
    include: Vec<Regex>,
    exclude: Vec<Regex>,
}

impl NameFilter {
    /// Compiles the patterns. An error message starts with the name of the invalid field.
    pub fn new(patterns: Option<&Patterns>) -> Result<NameFilter, String> {
        let Some(Patterns { include, exclude }) = patterns else {
            return Ok(NameFilter::default());
        };
        let compile = |field: &str, patterns: &[String]| {
            let compiled = patterns.iter().enumerate().map(|(index, text)| {
                pattern::compile_full_match(text).map_err(|cause| {
                    let cause = cause.trim_start_matches("error: ");
                    format!("{field}[{index}] must be a regular expression, not {text:?}: {cause}")
                })
            });
            compiled.collect::<Result<_, _>>()
        };
        Ok(NameFilter {
            include: compile("include", include)?,
            exclude: compile("exclude", exclude)?,
        })
    }

    pub fn matches(&self, name: &str) -> bool {
        let matches_any =
            |patterns: &[Regex]| patterns.iter().any(|regex| regex.is_match(name.as_bytes()));
        matches_any(&self.include) && !matches_any(&self.exclude)
    }
}

/// The name of the file in which brokers find a mirror's credentials.
pub fn credentials_file(mirror: &str) -> String {
    format!("mirror-{mirror}.properties")
}

impl Mirror {
    /// Whether the mirror is promoting or promoted. Neither can be undone.
    pub fn has_begun_promotion(&self) -> bool {
        self.phase() >= Phase::Promoting
    }
}

impl Phase {
    /// Returns the phase as a status shows it.
    pub fn name(self) -> &'static str {
        match self {
            Phase::Mirroring => "Mirroring",
            Phase::Paused => "Paused",
            Phase::Promoting => "Promoting",
            Phase::Promoted => "Promoted",
        }
    }
}

impl MirrorOrigin {
    /// Whether the source topic with this id differs from the topic that was copied. If either id
    /// is empty, the topics are taken to be the same.
    pub fn is_recreated(&self, id: &str) -> bool {
        !id.is_empty() && !self.source_topic_id.is_empty() && id != self.source_topic_id
    }
}

impl Kind {
    pub fn with_message(self, message: impl ToString) -> Problem {
        let mut message = message.to_string();
        // The message may quote the source cluster, so bound its size and replace control
        // characters.
        message.truncate(message.floor_char_boundary(MAX_PROBLEM_BYTES));
        let message = message.replace(char::is_control, "\u{fffd}");
        Problem { kind: self.into(), message, is_stalled_promotion: false }
    }
}

impl Problem {
    /// `awaited` says in full sentences what the promotion waits for, and how to bring that about.
    pub fn stalled_promotion(timeout_seconds: u64, awaited: &str) -> Problem {
        let mut problem = Kind::Lasting.with_message(format!(
            "the promotion has not finished in {timeout_seconds} s, and goes on waiting. {awaited}"
        ));
        problem.message.push_str(
            " As a last resort, set `promotionTimeoutSeconds: 0` (without Kubernetes, in the \
             manifest for `millrace cluster mirror -f`). That gives up for good whatever is not \
             copied, and may leave a transaction committed in only some partitions.",
        );
        Problem { is_stalled_promotion: true, ..problem }
    }
}

/// `Progress` holds no floating-point number, so its equality is total.
impl Eq for Progress {}

impl Progress {
    /// Sorts the most severe problems first, and replaces those that do not fit in a status with
    /// their count.
    pub fn sort_and_truncate_problems(&mut self) {
        self.problems
            .sort_by(|left, right| (left.kind, &left.message).cmp(&(right.kind, &right.message)));
        self.problems.dedup();
        if let Some(more @ 2..) = self.problems.len().checked_sub(MAX_LISTED_PROBLEMS) {
            self.problems.truncate(MAX_LISTED_PROBLEMS);
            self.problems.push(Kind::Remark.with_message(format!("and {more} more")));
        }
    }
}

impl Topic {
    /// Returns the topic's origin while only a mirror may write to the topic.
    pub fn active_mirror(&self) -> Option<&MirrorOrigin> {
        self.mirror_origin.as_deref().filter(|origin| !origin.is_promoted)
    }
}

impl ClusterState {
    pub fn mirrors(&self) -> impl Iterator<Item = &Arc<Mirror>> {
        self.mirrors.values()
    }

    pub fn mirror(&self, name: &str) -> Option<&Arc<Mirror>> {
        self.mirrors.get(name)
    }

    /// Returns the topics that the mirror of this name copies. They outlive a deleted mirror, and
    /// belong to the next mirror of the same name.
    pub fn topics_mirrored_by<'left>(
        &'left self,
        mirror: &'left str,
    ) -> impl Iterator<Item = (&'left Arc<Topic>, &'left MirrorOrigin)> {
        self.topics().filter_map(move |topic| {
            let origin = topic.active_mirror().filter(|origin| origin.mirror == mirror)?;
            Some((topic, origin))
        })
    }

    /// Whether a mirror of `source_cluster` may adopt the topic, because the topic's own mirror no
    /// longer exists. This lets a renamed mirror continue.
    pub fn is_mirrored_topic_orphaned(&self, origin: &MirrorOrigin, source_cluster: &str) -> bool {
        self.mirror(&origin.mirror).is_none() && origin.source_cluster_id == source_cluster
    }

    /// Returns the broker that tracks the source topics and groups of all mirrors.
    pub fn mirror_supervisor(&self) -> Option<BrokerId> {
        self.brokers().find(|broker| broker.status == BrokerStatus::Live).map(|broker| broker.id)
    }
}
