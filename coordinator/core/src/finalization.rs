//! Decides when an upgrade can be finalized, which raises the cluster's format level.

use std::collections::BTreeMap;
use std::time::Duration;

use millrace_ids::Moment;
use millrace_metadata::{ClusterState, FormatLevel};

use crate::queries::{is_live, members};

/// A standby counts as running for this many health check intervals after its last check.
const STANDBY_EXPIRY_INTERVALS: u32 = 20;

#[derive(Debug)]
pub(crate) struct Finalization {
    /// The newest format level that this coordinator supports.
    max_level: FormatLevel,
    /// The releases that standbys run, each with its highest level and the time when it expires.
    standbys: BTreeMap<String, (FormatLevel, Moment)>,
    /// Since when every process has been running, and has supported `max_level`.
    ready_since: Option<Moment>,
}

impl Finalization {
    pub(crate) fn new(max_level: FormatLevel) -> Finalization {
        Finalization { max_level, standbys: BTreeMap::new(), ready_since: None }
    }

    pub(crate) fn max_level(&self) -> FormatLevel {
        self.max_level
    }

    pub(crate) fn standby_versions(&self) -> impl Iterator<Item = &String> {
        self.standbys.keys()
    }

    pub(crate) fn handle_standby(
        &mut self,
        now: Moment,
        check_interval: Duration,
        version: String,
        level: FormatLevel,
    ) {
        self.standbys.insert(version, (level, now + check_interval * STANDBY_EXPIRY_INTERVALS));
    }

    /// Returns whether the cluster is at a lower level than this coordinator supports.
    pub(crate) fn is_pending(&self, state: &ClusterState) -> bool {
        state.id().is_some() && state.format_level() < self.max_level
    }

    /// Starts or resets the delay, and returns whether the upgrade must be finalized now.
    pub(crate) fn poll(
        &mut self,
        now: Moment,
        state: &ClusterState,
        delay: Option<Duration>,
    ) -> bool {
        self.standbys.retain(|_, (_, expiry)| *expiry > now);
        if !self.is_pending(state) || delay.is_none() || self.blocker(state).is_some() {
            self.ready_since = None;
            return false;
        }
        self.ready_since.get_or_insert(now);
        self.remaining(now, delay) == Some(Duration::ZERO)
    }

    /// Returns how much of the delay is left, if it is running.
    pub(crate) fn remaining(&self, now: Moment, delay: Option<Duration>) -> Option<Duration> {
        Some((self.ready_since? + delay?).since(now))
    }

    /// Returns what keeps the upgrade from being finalized automatically. A broker that is down
    /// does, because it may be the very reason to roll back.
    pub(crate) fn blocker(&self, state: &ClusterState) -> Option<String> {
        if let Some(outdated) = self.outdated_process(state) {
            return Some(outdated);
        }
        let absent = members(state).find(|&broker| !is_live(state, broker))?;
        Some(format!("broker {absent} is not running"))
    }

    /// Describes a broker or a standby that does not support the new level.
    pub(crate) fn outdated_process(&self, state: &ClusterState) -> Option<String> {
        let mut brokers = state.brokers().filter(|broker| !state.is_volume_lost(broker.volume));
        if let Some(broker) = brokers.find(|broker| broker.max_format_level < self.max_level) {
            let level = broker.max_format_level;
            return Some(format!("broker {} supports only format level {level}", broker.id));
        }
        let (version, (level, _)) =
            self.standbys.iter().find(|(_, (level, _))| *level < self.max_level)?;
        Some(format!(
            "a standby coordinator of release {version} supports only format level {level}"
        ))
    }
}
