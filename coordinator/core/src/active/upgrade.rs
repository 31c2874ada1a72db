//! Finalizing an upgrade: raising the format level once every process supports a newer one.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use millrace_ids::Moment;
use millrace_metadata::settings::key_min_level;
use millrace_metadata::{Change, ClusterState, FormatLevel, RELEASE};

use super::ActiveCoordinator;
use crate::draft::is_live;
use crate::placement::members;
use crate::{Rejection, Response, Versions};

/// A standby counts as running for this many health check intervals after its last check.
const STANDBY_INTERVALS: u32 = 20;

#[derive(Debug, Default)]
pub(super) struct Upgrade {
    /// The releases that standbys run, each with its highest level and until when it counts.
    standbys: BTreeMap<String, (FormatLevel, Moment)>,
    /// Since when every process has been running, and has supported the newest level.
    ready_since: Option<Moment>,
}

impl ActiveCoordinator {
    /// A standby that runs this release has checked this coordinator.
    pub fn handle_standby_version(&mut self, now: Moment, version: String, level: FormatLevel) {
        let until = now + self.claim.check_interval * STANDBY_INTERVALS;
        self.upgrade.standbys.insert(version, (level, until));
    }

    /// Finalizes at an administrator's request, without waiting for brokers that are down.
    pub(super) fn finalize_now(&mut self) -> Result<Response, Rejection> {
        if is_pending(&self.draft, self.max_format_level) {
            if let Some(process) = self.upgrade.outdated_process(&self.draft, self.max_format_level)
            {
                return Err(Rejection::Permanent(format!(
                    "the upgrade cannot be finalized: {process}"
                )));
            }
            self.finalize();
        }
        Ok(Response::Done)
    }

    pub(super) fn finalize_when_due(&mut self, now: Moment) {
        self.upgrade.standbys.retain(|_, (_, until)| *until > now);
        let is_wanted =
            is_pending(&self.draft, self.max_format_level) && self.claim.finalize_after.is_some();
        if !is_wanted || self.upgrade.blocker(&self.draft, self.max_format_level).is_some() {
            self.upgrade.ready_since = None;
            return;
        }
        self.upgrade.ready_since.get_or_insert(now);
        if self.finalize_in(now) == Some(Duration::ZERO) {
            self.finalize();
        }
    }

    fn finalize(&mut self) {
        tracing::info!(level = %self.max_format_level, "finalizing the upgrade: a rollback is no longer possible");
        self.draft.change(Change::RaiseFormatLevel(self.max_format_level));
        self.losses.store_waiting(&mut self.draft);
        self.apply_declared_spec();
    }

    fn finalize_in(&self, now: Moment) -> Option<Duration> {
        Some((self.upgrade.ready_since? + self.claim.finalize_after?).since(now))
    }

    pub(super) fn describe_versions(&self, now: Moment) -> Versions {
        let state = self.ledger.stored();
        let standbys = self.upgrade.standbys.keys().cloned();
        let declared_keys = self.claim.spec.iter().flat_map(|spec| spec.config.keys());
        let is_waiting = |key: &&String| {
            is_pending(state, self.max_format_level)
                && !state.format_level().allows(key_min_level(key))
        };
        Versions {
            format_level: state.format_level(),
            max_format_level: self.max_format_level,
            coordinator_versions: BTreeSet::from_iter(standbys.chain([RELEASE.to_owned()])),
            finalize_blocker: self
                .upgrade
                .blocker(state, self.max_format_level)
                .filter(|_| is_pending(state, self.max_format_level)),
            finalize_in: self.finalize_in(now).filter(|_| is_pending(state, self.max_format_level)),
            waiting_settings: declared_keys.filter(is_waiting).cloned().collect(),
        }
    }
}

impl Upgrade {
    /// What keeps the cluster from finalizing by itself. A broker that is down may be the very
    /// reason to roll back.
    fn blocker(&self, state: &ClusterState, target: FormatLevel) -> Option<String> {
        self.outdated_process(state, target).or_else(|| {
            let absent = members(state).find(|&broker| !is_live(state, broker))?;
            Some(format!("broker {absent} is not running"))
        })
    }

    fn outdated_process(&self, state: &ClusterState, target: FormatLevel) -> Option<String> {
        let mut brokers = state.brokers().filter(|broker| !state.is_volume_lost(broker.volume));
        if let Some(broker) = brokers.find(|broker| broker.max_format_level < target) {
            let (id, level) = (broker.id, broker.max_format_level);
            return Some(format!("broker {id} supports only format level {level}"));
        }
        let mut standbys = self.standbys.iter();
        let (version, (level, _)) = standbys.find(|(_, (level, _))| *level < target)?;
        Some(format!(
            "a standby coordinator of release {version} supports only format level {level}"
        ))
    }
}

fn is_pending(state: &ClusterState, target: FormatLevel) -> bool {
    state.id().is_some() && state.format_level() < target
}
