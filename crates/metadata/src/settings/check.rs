//! Validates the settings that an administrator supplies, before any of them is stored.

use super::Config;
use super::catalog::{KEY_FAMILIES, SETTINGS};
use super::setting::{Kind, Setting, Support};
use super::throttle::is_dynamic;
use crate::FormatLevel;

/// The limit on a key and its value together. Settings are part of the cluster state, which every
/// broker holds in memory and fsyncs.
const MAX_TEXT_BYTES: usize = 4096;
/// The limit on a list of throttled replicas. Kafka's reassignment tool lists every replica that it
/// moves in one protocol string.
const MAX_LIST_BYTES: usize = i16::MAX as usize;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum SettingError {
    #[error("unknown setting {key:?}; the nearest valid key is {nearest:?}")]
    UnknownKey { key: String, nearest: &'static str },
    #[error("{key:?} is a topic's setting; for the whole cluster it is called {instead:?}")]
    TopicKey { key: String, instead: &'static str },
    #[error("{key:?} is a cluster's setting; for one topic it is called {instead:?}")]
    ClusterKey { key: String, instead: &'static str },
    #[error("{key:?} can be set only for the whole cluster, not for one topic")]
    ClusterOnly { key: String },
    #[error("{key:?} cannot be {value:?}: it must be {allowed}")]
    BadValue { key: String, value: String, allowed: String },
    #[error("{key:?} = {value:?} is not supported yet: it can only be {supported}")]
    UnsupportedValue { key: String, value: String, supported: String },
    #[error("{key:?} is not supported yet: {reason}")]
    UnsupportedKey { key: String, reason: &'static str },
    #[error("{key:?} is declared in the StreamCluster, or with --set: change it there")]
    Declared { key: String },
    #[error("the setting that starts {start:?} is longer than {MAX_TEXT_BYTES} bytes")]
    TooLong { start: String },
}

impl SettingError {
    /// Returns the key of the rejected setting, or `None` if the setting is too long to be quoted.
    pub fn key(&self) -> Option<&str> {
        match self {
            Self::UnknownKey { key, .. }
            | Self::TopicKey { key, .. }
            | Self::ClusterKey { key, .. }
            | Self::ClusterOnly { key }
            | Self::BadValue { key, .. }
            | Self::UnsupportedValue { key, .. }
            | Self::UnsupportedKey { key, .. }
            | Self::Declared { key } => Some(key),
            Self::TooLong { .. } => None,
        }
    }
}

/// Validates a topic's config. Returns a warning for each setting that is accepted but has no
/// effect.
pub fn check_topic_config(config: &Config) -> Result<Vec<String>, SettingError> {
    let lag = |key| config.get(key)?.trim().parse::<i64>().ok();
    if let (Some(min), Some(max @ 1..)) =
        (lag("min.compaction.lag.ms"), lag("max.compaction.lag.ms"))
        && min > max
    {
        return Err(SettingError::BadValue {
            key: "min.compaction.lag.ms".to_owned(),
            value: min.to_string(),
            allowed: format!("at most max.compaction.lag.ms, {max}"),
        });
    }
    check_each(config, |key, value| {
        if let Some(setting) = find_by_topic_key(key) {
            return check_value(setting, setting.kind, key, value);
        }
        let key = key.to_owned();
        Err(match find_by_cluster_key(&key).map(|(setting, _)| setting.topic_key) {
            Some(Some(instead)) => SettingError::ClusterKey { key, instead },
            Some(None) => SettingError::ClusterOnly { key },
            None => unknown_key_error(key, SETTINGS.iter().filter_map(|setting| setting.topic_key)),
        })
    })
}

/// Validates the cluster's config. Returns a warning for each setting that is accepted but has no
/// effect.
pub fn check_cluster_config(config: &Config) -> Result<Vec<String>, SettingError> {
    check_each(config, |key, value| {
        if let Some((setting, kind)) = find_by_cluster_key(key) {
            return check_value(setting, kind, key, value);
        }
        let key = key.to_owned();
        if let Some(instead) = find_by_topic_key(&key).and_then(|setting| setting.cluster_key) {
            return Err(SettingError::TopicKey { key, instead });
        }
        match KEY_FAMILIES.iter().find(|family| family.contains(&key)) {
            Some(family) if family.is_accepted => Ok(Some(family.reason)),
            Some(family) => Err(SettingError::UnsupportedKey { key, reason: family.reason }),
            None => {
                let declared = SETTINGS.iter().flat_map(cluster_keys).map(|(key, _)| key);
                let ignored = KEY_FAMILIES
                    .iter()
                    .filter(|family| family.is_accepted)
                    .flat_map(|family| family.keys)
                    .copied();
                Err(unknown_key_error(
                    key,
                    declared.chain(ignored.filter(|key| !key.ends_with('*'))),
                ))
            }
        }
    })
}

/// Validates the dynamic config that an admin client sets on a broker.
pub fn check_broker_config(config: &Config) -> Result<Vec<String>, SettingError> {
    match config.keys().find(|key| !is_dynamic(key)) {
        Some(key) => Err(SettingError::Declared { key: key.clone() }),
        None => check_cluster_config(config),
    }
}

/// The format level that a cluster needs before it may store this key.
pub fn key_min_level(key: &str) -> FormatLevel {
    find(key).map_or(FormatLevel::V1, |(setting, _)| setting.min_level)
}

pub(crate) fn min_level(config: &Config) -> FormatLevel {
    config.keys().map(|key| key_min_level(key)).fold(FormatLevel::V1, FormatLevel::max)
}

/// Rejects a stored value that this build cannot parse, so that no default silently replaces it.
pub(crate) fn check_readable(config: &Config) -> Result<(), SettingError> {
    for (key, value) in config {
        if let Some((_, kind)) = find(key)
            && kind.normalize(value).is_none()
        {
            return Err(SettingError::BadValue {
                key: key.clone(),
                value: value.clone(),
                allowed: kind.to_string(),
            });
        }
    }
    Ok(())
}

fn find(key: &str) -> Option<(&'static Setting, Kind)> {
    let topic_setting = find_by_topic_key(key).map(|setting| (setting, setting.kind));
    topic_setting.or_else(|| find_by_cluster_key(key))
}

/// The result of checking one setting. `Ok(Some(reason))` accepts a setting that has no effect.
type CheckResult = Result<Option<&'static str>, SettingError>;

fn check_each(
    config: &Config,
    check: impl Fn(&str, &str) -> CheckResult,
) -> Result<Vec<String>, SettingError> {
    let mut warnings = Vec::new();
    for (key, value) in config {
        let is_valid_replica_list = |setting: &Setting| {
            matches!(setting.kind, Kind::Replicas)
                && value.len() <= MAX_LIST_BYTES
                && setting.kind.normalize(value).is_some()
        };
        let is_too_long = key.len() + value.len() > MAX_TEXT_BYTES;
        if is_too_long && !find_by_topic_key(key).is_some_and(is_valid_replica_list) {
            return Err(SettingError::TooLong { start: key.chars().take(60).collect() });
        }
        if let Some(reason) = check(key, value)? {
            warnings.push(format!("{key:?} has no effect: {reason}"));
        }
    }
    Ok(warnings)
}

fn check_value(setting: &Setting, kind: Kind, key: &str, value: &str) -> CheckResult {
    let key = key.to_owned();
    let value = value.to_owned();
    let Some(normalized) = kind.normalize(&value) else {
        return Err(SettingError::BadValue { key, value, allowed: kind.to_string() });
    };
    match setting.support {
        Support::Only(values) if !values.contains(&normalized.as_str()) => {
            let names = values.iter().map(|&value| if value.is_empty() { "empty" } else { value });
            let supported = names.collect::<Vec<_>>().join(" or ");
            Err(SettingError::UnsupportedValue { key, value, supported })
        }
        Support::Full | Support::Only(_) => Ok(None),
        Support::NoEffect => Ok(Some(setting.doc)),
    }
}

fn find_by_topic_key(key: &str) -> Option<&'static Setting> {
    SETTINGS.iter().find(|setting| setting.topic_key == Some(key))
}

fn find_by_cluster_key(key: &str) -> Option<(&'static Setting, Kind)> {
    SETTINGS.iter().find_map(|setting| {
        cluster_keys(setting).find(|(name, _)| *name == key).map(|(_, kind)| (setting, kind))
    })
}

/// Returns the setting's cluster key and its aliases, in order of precedence.
pub(super) fn cluster_keys(setting: &Setting) -> impl Iterator<Item = (&'static str, Kind)> {
    let aliases = setting.aliases.iter().map(|alias| (alias.key, alias.kind));
    setting.cluster_key.map(|key| (key, setting.kind)).into_iter().chain(aliases)
}

fn unknown_key_error(key: String, valid: impl Iterator<Item = &'static str>) -> SettingError {
    let lowercase = key.to_ascii_lowercase();
    let nearest = valid.min_by_key(|name| strsim::osa_distance(&lowercase, name));
    SettingError::UnknownKey { key, nearest: nearest.expect("the catalog is not empty") }
}
