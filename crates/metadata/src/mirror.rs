//! Mirrors: which topics they hold, and what they follow of them.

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

/// The settings that say which records a topic keeps and takes. Those of durability stay ours.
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

/// [`Patterns`], compiled.
#[derive(Clone, Debug, Default)]
pub struct NameFilter {
    include: Vec<Regex>,
    exclude: Vec<Regex>,
}

impl NameFilter {
    /// The error starts with the field.
    pub fn new(patterns: Option<&Patterns>) -> Result<NameFilter, String> {
        let Some(Patterns { include, exclude }) = patterns else {
            return Ok(NameFilter::default());
        };
        let compile = |field: &str, all: &[String]| {
            let each = all.iter().enumerate().map(|(index, text)| {
                pattern::compile_full_match(text).map_err(|cause| {
                    let cause = cause.trim_start_matches("error: ");
                    format!("{field}[{index}] must be a regular expression, not {text:?}: {cause}")
                })
            });
            each.collect::<Result<_, _>>()
        };
        Ok(NameFilter {
            include: compile("include", include)?,
            exclude: compile("exclude", exclude)?,
        })
    }

    pub fn matches(&self, name: &str) -> bool {
        let any = |all: &[Regex]| all.iter().any(|it| it.is_match(name.as_bytes()));
        any(&self.include) && !any(&self.exclude)
    }
}

/// The name of the file in which brokers find a mirror's credentials.
pub fn credentials_file(mirror: &str) -> String {
    format!("mirror-{mirror}.properties")
}

impl Mirror {
    /// Whether it is promoted or being so, which cannot be undone.
    pub fn has_begun_promotion(&self) -> bool {
        self.phase() >= Phase::Promoting
    }
}

impl Phase {
    /// As a status shows it.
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
    /// Whether a topic of the source, with this id or none, is another than the one that was copied.
    pub fn is_recreated(&self, id: &str) -> bool {
        !id.is_empty() && !self.source_topic_id.is_empty() && id != self.source_topic_id
    }
}

impl Kind {
    pub fn with_message(self, message: impl ToString) -> Problem {
        let mut message = message.to_string();
        // It may quote the source.
        message.truncate(message.floor_char_boundary(MAX_PROBLEM_BYTES));
        let message = message.replace(char::is_control, "\u{fffd}");
        Problem { kind: self.into(), message, is_stalled_promotion: false }
    }
}

impl Problem {
    /// `awaited` says in whole sentences what the promotion waits for, and how to bring that about.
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

/// It holds no floating-point number.
impl Eq for Progress {}

impl Progress {
    /// Puts the gravest first, and counts what a status has no room for.
    pub fn sort_and_truncate_problems(&mut self) {
        self.problems.sort_by(|a, b| (a.kind, &a.message).cmp(&(b.kind, &b.message)));
        self.problems.dedup();
        if let Some(more @ 2..) = self.problems.len().checked_sub(MAX_LISTED_PROBLEMS) {
            self.problems.truncate(MAX_LISTED_PROBLEMS);
            self.problems.push(Kind::Remark.with_message(format!("and {more} more")));
        }
    }
}

impl Topic {
    /// `Some` while only a mirror may write to it.
    pub fn active_mirror(&self) -> Option<&MirrorOrigin> {
        self.mirror_origin.as_deref().filter(|it| !it.is_promoted)
    }
}

impl ClusterState {
    pub fn mirrors(&self) -> impl Iterator<Item = &Arc<Mirror>> {
        self.mirrors.values()
    }

    pub fn mirror(&self, name: &str) -> Option<&Arc<Mirror>> {
        self.mirrors.get(name)
    }

    /// They outlast their mirror, and belong to the next one of its name.
    pub fn topics_mirrored_by<'a>(
        &'a self,
        mirror: &'a str,
    ) -> impl Iterator<Item = (&'a Arc<Topic>, &'a MirrorOrigin)> {
        self.topics()
            .filter_map(move |it| Some((it, it.active_mirror().filter(|it| it.mirror == mirror)?)))
    }

    /// Whether a mirror of this source may take the copy over, because its own mirror is gone. That
    /// is how a renamed mirror goes on.
    pub fn is_mirrored_topic_orphaned(&self, origin: &MirrorOrigin, source_cluster: &str) -> bool {
        self.mirror(&origin.mirror).is_none() && origin.source_cluster_id == source_cluster
    }

    /// The broker that follows the sources' topics and groups for all.
    pub fn mirror_supervisor(&self) -> Option<BrokerId> {
        self.brokers().find(|it| it.status == BrokerStatus::Live).map(|it| it.id)
    }
}
