//! Finds the settings that must keep their values although they are no longer declared.
//!
//! A setting that is dropped from a manifest or a command line normally returns to its default. It
//! does not if that would shorten retention, change the cleanup policy, or weaken durability or
//! access control. Only an explicit value makes such a change.

use std::collections::BTreeSet;
use std::fmt;

use super::catalog::{MIN_ISR, SETTINGS};
use super::check::cluster_keys;
use super::setting::{Risk, Setting};
use super::{Config, ConfigLayers};
use crate::{ClusterSpec, ClusterState};

/// A setting that is no longer declared, and keeps its value.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct OmittedSetting {
    /// The key under which the setting was last declared.
    pub key: String,
    /// The value that the setting keeps.
    pub kept: String,
    /// The setting's main key, which differs from `key` if that is an alias.
    main_key: &'static str,
    /// The value that the omission would have given the setting.
    fallback: String,
}

impl fmt::Display for OmittedSetting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let OmittedSetting { key, kept, main_key, fallback } = self;
        write!(
            f,
            "the setting {key} is no longer declared, but stays {kept:?}: declare it again, or \
             confirm the change by setting {main_key} to {fallback:?}"
        )
    }
}

/// Returns the settings of a topic's config `before` that must be carried over into its config
/// `after`.
pub fn omitted_topic_settings(
    cluster: &Config,
    before: &Config,
    after: &Config,
    replication_factor: usize,
) -> Vec<OmittedSetting> {
    let layers = |topic| ConfigLayers { cluster, topic, replicas: replication_factor };
    let omission = |setting: &Setting| {
        let key = setting.topic_key.filter(|key| !after.contains_key(*key))?;
        let kept = before.get(key)?.clone();
        let fallback = risky_value(setting, &layers(before), &layers(after))?;
        Some(OmittedSetting { key: key.to_owned(), kept, main_key: key, fallback })
    };
    SETTINGS.iter().filter_map(omission).collect()
}

/// Returns the settings of the stored cluster config that must be carried over into the config of
/// `declared`.
pub fn omitted_cluster_settings(
    state: &ClusterState,
    declared: &ClusterSpec,
) -> Vec<OmittedSetting> {
    let before = &state.spec().config;
    let after = &declared.config;
    let no_topic = &Config::new();
    let omission = |setting: &Setting| {
        // A setting may have several keys, and the first one that is present gives its value.
        let keys = || cluster_keys(setting).map(|(key, _)| key);
        let key = keys().find(|key| before.contains_key(*key))?;
        let next_key = keys().find(|key| after.contains_key(*key));
        if next_key.is_some_and(|next| next == key || before.get(next) != after.get(next)) {
            return None;
        }
        // Some defaults depend on the replication factor, so check the factor of every topic that
        // inherits the setting, and that of a topic that may be created later.
        let inheriting = state.topics().filter(|topic| {
            setting.topic_key.is_some_and(|topic_key| !topic.config.contains_key(topic_key))
        });
        let factors = inheriting.map(|topic| topic.replication_factor());
        let factors = BTreeSet::from_iter(factors.chain([declared.broker_count as usize]));
        let fallback = factors.into_iter().rev().find_map(|replicas| {
            let layers = |cluster| ConfigLayers { cluster, topic: no_topic, replicas };
            risky_value(setting, &layers(before), &layers(after))
        })?;
        let kept = before[key].clone();
        let main_key = setting.cluster_key?;
        Some(OmittedSetting { key: key.to_owned(), kept, main_key, fallback })
    };
    SETTINGS.iter().filter_map(omission).collect()
}

/// Returns the setting's value under `after`, if the change from `before` is risky.
fn risky_value(
    setting: &Setting,
    before: &ConfigLayers<'_>,
    after: &ConfigLayers<'_>,
) -> Option<String> {
    let (old, _) = before.value(setting);
    let (new, _) = after.value(setting);
    let rank = |layers: &ConfigLayers<'_>, unlimited: i64| match layers.integer(setting) {
        number if number == unlimited => i64::MAX,
        number if setting.topic_key == MIN_ISR.topic_key => number.min(layers.replicas as i64),
        number => number,
    };
    let is_risky = match setting.risk {
        Risk::None => false,
        Risk::Lower => rank(after, -1) < rank(before, -1),
        Risk::Higher => rank(after, 0) > rank(before, 0),
        Risk::Any => BTreeSet::from_iter(old.split(',')) != BTreeSet::from_iter(new.split(',')),
        Risk::Leaving(value) => old == value && new != value,
    };
    is_risky.then_some(new)
}
