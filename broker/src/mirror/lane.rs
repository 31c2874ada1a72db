//! Copying some partitions from one of the source's brokers.
//!
//! The log's end is the only position there is, so a new leader goes on exactly. A lane first fetches
//! the last offset that the log has, and compares the two: the source may have been truncated and
//! written anew. Its fetches name the source's leader epoch, so any later election fails one, and
//! any failure brings another comparison. Where compaction has left gaps in what it fetches, a lane
//! appends only what [`gaps`] allows.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use millrace_ids::{LeaderEpoch, Moment, Offset, PartitionId};
use millrace_kafka_client::raw::{FetchTarget, FetchedBatches};
use millrace_kafka_client::{Client, Code, Error, IsolationLevel, Metadata, OffsetSpec};
use millrace_kafka_wire::batch::{BatchError, MirroredBatches, first_difference};
use millrace_log::Log;
use millrace_metadata::mirror::Kind;
use millrace_replica::{MirrorFetch, ReplicaError};
use millrace_rpc::proto::inspect_mirror_response::partition::SourceState;
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use super::Running;
use super::gaps;
use super::source::problem;
use crate::disk::Reader;
use crate::hosted::Hosted;
use crate::node::Node;

const LONG_POLL: Duration = Duration::from_millis(500);
const RETRY_PAUSE: Duration = Duration::from_millis(250);
const IDLE_PAUSE: Duration = Duration::from_millis(20);
/// After this, the other partitions go on without one whose followers are slow.
const COMMIT_WAIT: Duration = Duration::from_millis(250);

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Route {
    pub(super) id: PartitionId,
    /// Ours.
    pub(super) epoch: LeaderEpoch,
    pub(super) source: FetchTarget,
}

#[derive(Clone)]
pub(super) struct Lane {
    pub(super) node: Arc<Node>,
    pub(super) running: Arc<Running>,
    pub(super) client: Arc<Client>,
    pub(super) metadata: Arc<Metadata>,
    pub(super) leader: String,
    /// Asks for fresh metadata.
    pub(super) stale: Arc<Notify>,
}

struct Cursor {
    route: Route,
    hosted: Arc<Hosted>,
    /// Where our log ended when the fetch was planned.
    end: Offset,
    source_start: Offset,
    agrees: bool,
    has_diverged: bool,
    retry_at: Moment,
}

type Checked = (FetchedBatches, Result<MirroredBatches, BatchError>);

impl Lane {
    pub(super) async fn run(self, routes: Vec<Route>) {
        let cursors = routes.into_iter().filter_map(|route| {
            Some(Cursor {
                hosted: self.node.replica(route.id)?,
                route,
                end: Offset(0),
                source_start: Offset(0),
                agrees: false,
                has_diverged: false,
                retry_at: Moment::default(),
            })
        });
        let mut cursors = Vec::from_iter(cursors);
        while !cursors.is_empty() {
            // Each gets its turn at the limit in bytes.
            cursors.rotate_left(1);
            let max_bytes = self.running.await_allowance(&self.node).await;
            let due = cursors.iter_mut().filter_map(|it| self.is_due(it).then_some(it));
            match Vec::from_iter(due) {
                none if none.is_empty() => sleep(IDLE_PAUSE).await,
                due => self.fetch(due, max_bytes).await,
            }
            cursors.retain(|it| !it.has_diverged);
        }
    }

    /// No more is fetched until all before is committed, which keeps the followers in sync.
    fn is_due(&self, cursor: &mut Cursor) -> bool {
        let now = self.node.clock.now();
        let extent = cursor.hosted.with(&self.node, |replica| {
            replica.handle_source_start(cursor.source_start, now)?;
            replica.check_min_isr()?;
            let serving = replica.serving(Some(cursor.route.epoch))?;
            Ok::<_, ReplicaError>((serving.high_watermark, serving.log.end_offset()))
        });
        match extent {
            _ if now < cursor.retry_at => false,
            Ok((committed, end)) => {
                cursor.end = end;
                committed == end && !self.running.scans.is_running(&cursor.route)
            }
            Err(error) => {
                self.set_back(cursor, cursor.refused(&error));
                false
            }
        }
    }

    async fn fetch(&self, mut due: Vec<&mut Cursor>, max_bytes: i32) {
        let asked = Vec::from_iter(due.iter().map(|it| (&it.route.source, it.position())));
        let isolation = IsolationLevel::ReadUncommitted;
        let fetch = self.client.fetch_raw(&self.leader, &asked, max_bytes, LONG_POLL, isolation);
        let answers = match fetch.await {
            Ok(answers) => answers,
            Err(error) => return due.into_iter().for_each(|it| self.fail(it, &error)),
        };
        let size_bytes = answers.iter().flatten().flatten().map(|it| it.bytes.len()).sum();
        self.running.count_fetched(&self.node, size_bytes);
        // Off the runtime's threads: a batch may inflate a thousandfold.
        let answers = self.node.disk.read(Reader::Other, move || {
            let check = |it: FetchedBatches| {
                let batches = MirroredBatches::check(&it.bytes);
                (FetchedBatches { bytes: Bytes::new(), ..it }, batches)
            };
            Vec::from_iter(answers.into_iter().map(|it| Some(it?.map(check))))
        });
        let (mut outside, mut appended) = (Vec::new(), Vec::new());
        for (cursor, answer) in due.drain(..).zip(answers.await) {
            match answer {
                None => {}
                Some(Err(error)) if error.code() == Some(Code::OffsetOutOfRange) => {
                    outside.push(cursor)
                }
                Some(Err(error)) => self.fail(cursor, &error),
                Some(Ok(checked)) => match self.take(cursor, checked).await {
                    Ok(end) => appended.extend(end.map(|end| (cursor, end))),
                    Err(standing) => self.set_back(cursor, standing),
                },
            }
            tokio::task::consume_budget().await;
        }
        self.relocate(outside).await;
        let commits = async {
            for (cursor, end) in appended {
                _ = cursor.hosted.await_commit(&self.node, cursor.route.epoch, end).await;
            }
        };
        _ = timeout(COMMIT_WAIT, commits).await;
    }

    /// Returns where the log ends, if it may have grown.
    async fn take(
        &self,
        cursor: &mut Cursor,
        (fetched, batches): Checked,
    ) -> Result<Option<Offset>, SourceState> {
        let FetchedBatches { log_start_offset: source_start, high_watermark: source_end, .. } =
            fetched;
        let mut batches = batches.map_err(|error| cursor.unreadable(&error))?;
        let (after, named) = (cursor.end, cursor.route.source.partition.clone());
        let overlap = batches.split_before(after);
        let is_comparing = cursor.position() < after;
        if is_comparing && overlap.is_empty() && batches.base_offset().is_none() {
            // The limit in bytes has left it out, or a new leader does not know yet what is committed.
            return if source_end < after {
                Err(cursor.truncated(Kind::Passing))
            } else {
                Ok(None)
            };
        } else if is_comparing && !overlap.is_empty() {
            self.compare(cursor, overlap.clone()).await?;
        }
        let mut overlapping = millrace_kafka_wire::batch::batches(&overlap).flatten();
        if overlapping.any(|(header, _)| header.end_offset() > after) {
            if !is_comparing {
                let reason = format!(
                    "a batch in {named} of the source spans offset {after}, where the copy ends"
                );
                return Err(SourceState::Diverged(reason));
            }
            // Some brokers make up their batches as they are asked. This one may then do better.
            batches = MirroredBatches::default();
        }
        // No checksum covers these offsets. Kafka's high watermark may also just trail its answer.
        let is_beyond = batches.truncate(source_end) && batches.base_offset().is_none();
        if is_beyond || source_start > source_end {
            let message = format!("the source gives offsets of {named} that lie beyond its end");
            return Err(SourceState::Problem(Kind::Passing.with_message(message)));
        }
        (cursor.agrees, cursor.source_start) = (true, source_start);
        let extent = gaps::Extent { source_start, copy_end: after, source_end };
        let filled = gaps::fill(self, (&cursor.route, &cursor.hosted), extent, batches).await;
        let Some((batches, progress)) = filled.map_err(|error| cursor.unreadable(&error))? else {
            return Ok(None);
        };
        let (size_bytes, is_behind) = (batches.size_bytes(), after < source_start);
        let mut end = None;
        if size_bytes > 0 && !self.node.room.take(size_bytes) {
            let full = format!("the volume of broker {} is full", self.node.id);
            return Err(SourceState::Problem(Kind::Lasting.with_message(full)));
        } else if size_bytes > 0 || is_behind {
            let (copied, clock) = (
                MirrorFetch {
                    fetch_offset: after,
                    batches,
                    source_start_offset: source_start,
                    source_end_offset: source_end,
                },
                &self.node.clock,
            );
            let appended = cursor.hosted.with(&self.node, |replica| {
                replica.serving(Some(cursor.route.epoch))?;
                self.node.disk.append(size_bytes, || {
                    replica.handle_mirror_fetch(copied, clock.now(), clock.wall())
                })?;
                Ok(replica.log().map(Log::end_offset))
            });
            end = appended.map_err(|error| cursor.refused(&error))?;
        }
        self.running.scans.handle_appended(&cursor.route, progress);
        self.running.note(cursor.route.id, SourceState::Agrees(true));
        Ok(end)
    }

    async fn compare(&self, cursor: &Cursor, theirs: Bytes) -> Result<(), SourceState> {
        let (node, hosted, last) = (&self.node, &cursor.hosted, cursor.end + -1);
        // Retention may have taken all that there was to compare.
        let read = hosted.with(node, |it| {
            (it.log()?.first_stored_offset() <= last).then(|| it.read(last, cursor.end, 1, true))?
        });
        let Some(read) = read else { return Ok(()) };
        let ours = hosted.finish_read(node, Reader::Other, read).await;
        let Some(ours) = ours.ok().and_then(|mut it| it.chunks.pop()) else {
            return Err(cursor.refused(&ReplicaError::MirrorFetchOutdated));
        };
        match node.disk.read(Reader::Other, move || first_difference(&ours, &theirs)).await {
            Ok(None) => Ok(()),
            Ok(Some(offset)) => Err(SourceState::Diverged(format!(
                "the source has another record at offset {offset} of {}, so it was truncated or made again",
                cursor.route.source.partition
            ))),
            Err(error) => Err(cursor.unreadable(&error)),
        }
    }

    /// The source has deleted the position, or does not reach it.
    async fn relocate(&self, outside: Vec<&mut Cursor>) {
        let named = Vec::from_iter(outside.iter().map(|it| it.route.source.partition.clone()));
        let starts = self
            .client
            .list_offsets(
                &self.metadata,
                &named,
                OffsetSpec::Earliest,
                IsolationLevel::ReadUncommitted,
            )
            .await;
        for cursor in outside {
            match &starts[&cursor.route.source.partition] {
                Ok(start) if *start > cursor.position() => cursor.source_start = *start,
                Ok(_) => self.set_back(cursor, cursor.truncated(Kind::Lasting)),
                Err(error) => self.fail(cursor, error),
            }
        }
    }

    fn fail(&self, cursor: &mut Cursor, error: &Error) {
        self.set_back(cursor, SourceState::Problem(problem(error)));
        self.stale.notify_one();
    }

    fn set_back(&self, cursor: &mut Cursor, standing: SourceState) {
        cursor.has_diverged = matches!(standing, SourceState::Diverged(_));
        (cursor.agrees, cursor.retry_at) = (false, self.node.clock.now() + RETRY_PAUSE);
        self.running.note(cursor.route.id, standing);
    }
}

impl Cursor {
    fn position(&self) -> Offset {
        self.source_start.max(self.end + -i64::from(!self.agrees))
    }

    /// Not for good: a deposed leader would say the same. If the source grows past the copy with
    /// other records, the comparison tells.
    fn truncated(&self, kind: Kind) -> SourceState {
        SourceState::Problem(kind.with_message(format!(
            "{} ends before offset {} at the source, so it was truncated or made again",
            self.route.source.partition, self.end
        )))
    }

    fn unreadable(&self, error: &BatchError) -> SourceState {
        let (named, position) = (&self.route.source.partition, self.position());
        let message = format!("{named} cannot be copied from offset {position}: {error}");
        SourceState::Problem(Kind::Lasting.with_message(message))
    }

    fn refused(&self, error: &ReplicaError) -> SourceState {
        let message = format!("{} takes no copy here: {error}", self.route.source.partition);
        match error {
            ReplicaError::MarkersLost => SourceState::Diverged(message),
            _ => SourceState::Problem(Kind::Passing.with_message(message)),
        }
    }
}
