//! What every task of one coordinator shares.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use millrace_coordinator_core::MAX_MISSED_CHECKS;
use millrace_ids::Moment;
use millrace_rpc::Channel;
use millrace_rpc::{Clock, PeerRole, TrafficClass, dial};
use tokio::task::JoinError;

use crate::{Health, Metrics, Options, OwnProcesses};

#[derive(Debug)]
pub(crate) struct Context {
    pub(crate) options: Options,
    pub(crate) clock: Clock,
    pub(crate) own: Arc<OwnProcesses>,
    pub(crate) health: Health,
    pub(crate) metrics: Arc<Metrics>,
}

impl Context {
    pub(crate) fn now(&self) -> Moment {
        self.clock.now()
    }

    pub(crate) async fn sleep_until(&self, moment: Moment) {
        tokio::time::sleep_until(self.clock.instant(moment)).await;
    }

    pub(crate) fn interval(&self) -> Duration {
        self.options.health_check_interval
    }

    /// A check is a miss after one interval, but a late answer still shows life.
    pub(crate) fn check_timeout(&self) -> Duration {
        self.interval() * MAX_MISSED_CHECKS
    }

    pub(crate) fn dial(&self, address: SocketAddr, peer: PeerRole, lane: TrafficClass) -> Channel {
        dial(address, peer, lane, &self.options.security)
    }
}

/// The result of a task, unless it was aborted. A panic is a broken invariant, and is passed on.
pub(crate) fn joined<T>(result: Result<T, JoinError>) -> Option<T> {
    match result {
        Err(error) if error.is_panic() => std::panic::resume_unwind(error.into_panic()),
        result => result.ok(),
    }
}
