//! Checks what an owner typed, before any of it is stored.

use super::Config;
use super::catalog::{FAMILIES, SETTINGS};
use super::setting::{Kind, Setting, Support};
use super::throttle::is_dynamic;
use crate::FormatLevel;

/// Settings are part of the cluster state, which every broker holds and syncs.
const MAX_TEXT_BYTES: usize = 4096;
/// Kafka's tool lists every replica that it moves, in one string of its protocol.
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

/// Returns a warning for each setting that is accepted but has no effect.
pub fn check_topic_config(config: &Config) -> Result<Vec<String>, SettingError> {
    let lag = |key| config.get(key)?.trim().parse::<i64>().ok();
    if let (Some(min), Some(max @ 1..)) =
        (lag("min.compaction.lag.ms"), lag("max.compaction.lag.ms"))
        && min > max
    {
        let (key, allowed) =
            ("min.compaction.lag.ms".to_owned(), format!("at most max.compaction.lag.ms, {max}"));
        return Err(SettingError::BadValue { key, value: min.to_string(), allowed });
    }
    check_each(config, |key, value| {
        if let Some(setting) = find_by_topic_key(key) {
            return check_value(setting, setting.kind, key, value);
        }
        let key = key.to_owned();
        Err(match find_by_cluster_key(&key).map(|(setting, _)| setting.topic_key) {
            Some(Some(instead)) => SettingError::ClusterKey { key, instead },
            Some(None) => SettingError::ClusterOnly { key },
            None => unknown(key, SETTINGS.iter().filter_map(|setting| setting.topic_key)),
        })
    })
}

/// Returns a warning for each setting that is accepted but has no effect.
pub fn check_cluster_config(config: &Config) -> Result<Vec<String>, SettingError> {
    check_each(config, |key, value| {
        if let Some((setting, kind)) = find_by_cluster_key(key) {
            return check_value(setting, kind, key, value);
        }
        let key = key.to_owned();
        if let Some(instead) = find_by_topic_key(&key).and_then(|setting| setting.cluster_key) {
            return Err(SettingError::TopicKey { key, instead });
        }
        match FAMILIES.iter().find(|family| family.contains(&key)) {
            Some(family) if family.accepted => Ok(Some(family.reason)),
            Some(family) => Err(SettingError::UnsupportedKey { key, reason: family.reason }),
            None => {
                let declared = SETTINGS.iter().flat_map(cluster_keys).map(|(key, _)| key);
                let ignored = FAMILIES.iter().filter(|f| f.accepted).flat_map(|f| f.keys).copied();
                Err(unknown(key, declared.chain(ignored.filter(|key| !key.ends_with('*')))))
            }
        }
    })
}

/// For what an admin client sets on a broker.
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
            let (key, value) = (key.clone(), value.clone());
            return Err(SettingError::BadValue { key, value, allowed: kind.to_string() });
        }
    }
    Ok(())
}

fn find(key: &str) -> Option<(&'static Setting, Kind)> {
    let topic_setting = find_by_topic_key(key).map(|setting| (setting, setting.kind));
    topic_setting.or_else(|| find_by_cluster_key(key))
}

/// For an accepted setting, why it has no effect, if it has none.
type Verdict = Result<Option<&'static str>, SettingError>;

fn check_each(
    config: &Config,
    check: impl Fn(&str, &str) -> Verdict,
) -> Result<Vec<String>, SettingError> {
    let mut warnings = Vec::new();
    for (key, value) in config {
        let is_list = |it: &Setting| {
            matches!(it.kind, Kind::Replicas)
                && value.len() <= MAX_LIST_BYTES
                && it.kind.normalize(value).is_some()
        };
        if key.len() + value.len() > MAX_TEXT_BYTES && !find_by_topic_key(key).is_some_and(is_list)
        {
            return Err(SettingError::TooLong { start: key.chars().take(60).collect() });
        }
        if let Some(reason) = check(key, value)? {
            warnings.push(format!("{key:?} has no effect: {reason}"));
        }
    }
    Ok(warnings)
}

fn check_value(setting: &Setting, kind: Kind, key: &str, value: &str) -> Verdict {
    let (key, value) = (key.to_owned(), value.to_owned());
    let Some(normal) = kind.normalize(&value) else {
        return Err(SettingError::BadValue { key, value, allowed: kind.to_string() });
    };
    match setting.support {
        Support::Only(values) if !values.contains(&normal.as_str()) => {
            let spelled =
                values.iter().map(|&value| if value.is_empty() { "empty" } else { value });
            let supported = spelled.collect::<Vec<_>>().join(" or ");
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

/// In order of precedence.
pub(super) fn cluster_keys(setting: &Setting) -> impl Iterator<Item = (&'static str, Kind)> {
    let aliases = setting.aliases.iter().map(|alias| (alias.key, alias.kind));
    setting.cluster_key.map(|key| (key, setting.kind)).into_iter().chain(aliases)
}

fn unknown(key: String, valid: impl Iterator<Item = &'static str>) -> SettingError {
    let typed = key.to_ascii_lowercase();
    let nearest = valid.min_by_key(|name| strsim::osa_distance(&typed, name));
    SettingError::UnknownKey { key, nearest: nearest.expect("the catalog is not empty") }
}
