//! Health checks, which run on their own thread and wait for no replica, and noticing their absence.

use std::collections::HashMap;
use std::mem;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Weak};
use std::time::Duration;

use millrace_ids::{LeaderEpoch, MetadataSequence, Moment, Offset, PartitionId};
use millrace_metadata::RELEASE;
use millrace_metadata::settings::ClusterSettings;
use millrace_rpc::proto::broker_health_server::BrokerHealth;
use millrace_rpc::proto::{BrokerReport, CheckRequest, CheckResponse, PartitionHighWatermark};
use millrace_rpc::{PeerRole, authorize};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;
use tonic::{Request, Response, Status};

use super::admit;
use super::client_gate::ClientGate;
use crate::disk_health;
use crate::hosted::Hosted;
use crate::node::Node;

const MISSES_UNTIL_LOST: u32 = 3;
/// How often a leader that is cut off disconnects its clients.
const DISCONNECT_INTERVAL: Duration = Duration::from_secs(3);
const WATCH_INTERVAL: Duration = Duration::from_millis(500);

/// What passes between the check thread and the rest of the broker.
#[derive(Debug, Default)]
pub(crate) struct Contact {
    pub(crate) clients: ClientGate,
    /// When the last check came, and how often they should.
    last_check: Mutex<Option<(Moment, Duration)>>,
    /// What the replicas were last told.
    declared_lost: AtomicBool,
    /// Led replicas whose high watermark has moved since the last check.
    moved: Mutex<HashMap<PartitionId, Weak<Hosted>>>,
    /// High watermarks from other leaders, on their way to our replicas.
    passed_on: Mutex<HashMap<PartitionId, (LeaderEpoch, Offset)>>,
    news: Notify,
    first_check: CancellationToken,
    /// The volume has no files of the topics that were deleted up to this sequence number.
    purged_sequence: AtomicU64,
    /// The last state that was pushed could not be stored, so the broker acts on an outdated one.
    is_state_outdated: AtomicBool,
}

impl Contact {
    /// Since the last check, or the start of the process.
    pub(crate) fn silence(&self, now: Moment) -> Duration {
        now.since(self.last_check.lock().map_or(Moment::default(), |(at, _)| at))
    }

    pub(crate) fn is_lost(&self, now: Moment) -> bool {
        self.last_check.lock().is_none_or(|(at, every)| now.since(at) >= every * MISSES_UNTIL_LOST)
    }

    /// Only a process that a coordinator has admitted is checked.
    pub(crate) async fn await_first_check(&self) {
        self.first_check.cancelled().await;
    }

    /// Whether a health check should have come by now.
    pub(crate) fn is_overdue(&self, now: Moment) -> bool {
        self.last_check.lock().is_none_or(|(at, every)| now.since(at) >= every * 3 / 2)
    }

    pub(super) fn note_purged(&self, sequence: MetadataSequence) {
        self.purged_sequence.store(sequence.0, SeqCst);
    }

    /// Returns the previous value.
    pub(super) fn set_state_outdated(&self, is_outdated: bool) -> bool {
        self.is_state_outdated.swap(is_outdated, SeqCst)
    }

    pub(crate) fn is_declared_lost(&self) -> bool {
        self.declared_lost.load(SeqCst)
    }

    pub(crate) fn note_moved(&self, hosted: &Arc<Hosted>) {
        self.moved.lock().insert(hosted.id(), Arc::downgrade(hosted));
    }
}

#[derive(Debug)]
pub(crate) struct HealthService(pub(crate) Arc<Node>);

#[tonic::async_trait]
impl BrokerHealth for HealthService {
    async fn check(
        &self,
        request: Request<CheckRequest>,
    ) -> Result<Response<CheckResponse>, Status> {
        authorize(&request, &[PeerRole::Coordinator])?;
        let (node, contact, check) = (&self.0, &self.0.contact, request.into_inner());
        admit(node, check.header.as_ref())?;
        let now = node.clock.now();
        *contact.last_check.lock() = Some((now, Duration::from_millis(check.interval_ms.into())));
        contact.first_check.cancel();
        let settings = ClusterSettings::resolve(node.state().spec());
        node.clock.handle_agreed(check.time.map(Into::into), &settings);
        if !check.high_watermarks.is_empty() || contact.is_declared_lost() {
            contact.passed_on.lock().extend(check.high_watermarks.iter().filter_map(|it| {
                Some((it.partition?.into(), (LeaderEpoch(it.leader_epoch), Offset(it.offset))))
            }));
            contact.news.notify_one();
        }
        disk_health::handle_peers(node, check.peer_disks);
        if node.disk.is_stuck(now) {
            return Err(Status::unavailable("the disk makes no progress"));
        }
        if contact.is_state_outdated.load(SeqCst) {
            return Err(Status::unavailable("the broker cannot store the cluster state"));
        }
        let moved = mem::take(&mut *contact.moved.lock());
        let reported = if check.report_all {
            node.all_replicas()
        } else {
            moved.values().filter_map(Weak::upgrade).collect()
        };
        let committed = reported.iter().filter_map(|hosted| {
            let (epoch, offset) = hosted.take_committed()?;
            let partition = Some(hosted.id().into());
            Some(PartitionHighWatermark { partition, leader_epoch: epoch.0, offset: offset.0 })
        });
        let (committed, report) = (committed.collect(), Some(report(node)));
        Ok(Response::new(CheckResponse { high_watermarks: committed, report }))
    }
}

fn report(node: &Node) -> BrokerReport {
    BrokerReport {
        version: RELEASE.to_owned(),
        clock_ms: node.clock.local_time().0,
        machine_id: node.clock.machine,
        doubts_agreed_time: node.clock.doubts_agreed_time(),
        disk: Some(disk_health::report(node)),
        corrupt_ranges: node.repairs.corrupt_ranges(),
        expired_listeners: node.certificates.expired_listeners(node.clock.wall()),
        purged_sequence: node.contact.purged_sequence.load(SeqCst),
    }
}

/// Tells the replicas what the checks bring, and when they stop or resume.
pub(crate) async fn watch_contact(node: Arc<Node>) {
    let (contact, mut disconnect_due) = (&node.contact, Moment::default());
    loop {
        _ = tokio::time::timeout(WATCH_INTERVAL, contact.news.notified()).await;
        let passed_on = mem::take(&mut *contact.passed_on.lock());
        for (id, (epoch, offset)) in passed_on {
            if let Some(hosted) = node.replica(id) {
                hosted.with(&node, |replica| replica.handle_high_watermark(epoch, offset));
            }
        }
        let was_ever_checked = contact.last_check.lock().is_some();
        let lost = was_ever_checked && contact.is_lost(node.clock.now());
        if contact.declared_lost.swap(lost, SeqCst) != lost {
            match lost {
                true => tracing::warn!(broker = %node.id, "no word from a coordinator"),
                false => tracing::info!(broker = %node.id, "a coordinator is back"),
            }
            for hosted in node.all_replicas() {
                hosted.with(&node, |replica| replica.handle_coordinator_lost(lost));
            }
        }
        if !lost {
            disconnect_due = node.clock.now() + DISCONNECT_INTERVAL;
        } else if node.clock.now() >= disconnect_due {
            disconnect_due = node.clock.now() + DISCONNECT_INTERVAL;
            disconnect_if_deposed(&node);
        }
    }
}

/// Another broker may have taken a partition over, and this one cannot say which. New connections
/// are still accepted: the coordinator may be down, and then this broker still leads the others.
fn disconnect_if_deposed(node: &Arc<Node>) {
    let is_deposed =
        |hosted: &Arc<Hosted>| hosted.with(node, |replica| replica.has_stopped_leading());
    if node.all_replicas().iter().any(is_deposed) {
        tracing::warn!("disconnecting clients, so that they ask another broker for the leaders");
        node.contact.clients.disconnect_all();
    }
}
