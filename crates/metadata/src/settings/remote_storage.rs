//! The settings that say whether a topic uses the cluster's bucket.

use std::borrow::Cow;

use super::catalog::{REMOTE_COPY_DISABLE, REMOTE_DELETE_ON_DISABLE, REMOTE_STORAGE};
use super::{Config, ConfigLayers, ConfigSource};
use crate::ClusterState;

/// What a topic's settings ask of a cluster that has a bucket.
pub(crate) enum RemoteStorage {
    Enabled,
    Disabled,
    /// Remote storage is disabled, and the history in the bucket is to be deleted.
    Deleted,
}

pub(crate) fn remote_storage(cluster: &Config, topic: &Config) -> RemoteStorage {
    let layers = ConfigLayers { cluster, topic, replicas: 0 };
    let is_true = |setting| layers.value(setting).0 == "true";
    let (value, source) = layers.value(&REMOTE_STORAGE);
    let is_enabled = source == ConfigSource::Default || value == "true";
    if is_enabled && !is_true(&REMOTE_COPY_DISABLE) {
        RemoteStorage::Enabled
    } else if !is_enabled && is_true(&REMOTE_DELETE_ON_DISABLE) {
        RemoteStorage::Deleted
    } else {
        RemoteStorage::Disabled
    }
}

/// Returns the key with which a topic's or a cluster's config turns remote storage on, if it does.
pub fn key_that_needs_bucket(config: &Config) -> Option<&'static str> {
    let is_true = |key: &&str| {
        let value = config.get(*key).and_then(|value| REMOTE_STORAGE.kind.normalize(value));
        value.is_some_and(|value| value == "true")
    };
    [REMOTE_STORAGE.topic_key, REMOTE_STORAGE.cluster_key].into_iter().flatten().find(is_true)
}

impl ClusterState {
    /// Returns the cluster's config as DescribeConfigs applies it to topics. A bucket turns remote
    /// storage on, unless the config says otherwise.
    pub fn described_config(&self) -> Cow<'_, Config> {
        let mut config = Cow::Borrowed(&self.spec.config);
        if let Some(key) = REMOTE_STORAGE.cluster_key.filter(|_| self.bucket().is_some()) {
            config.to_mut().entry(key.to_owned()).or_insert_with(|| "true".to_owned());
        }
        config
    }
}
