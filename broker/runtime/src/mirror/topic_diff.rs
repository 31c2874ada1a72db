//! Finds what differs between the source's topics and their copies. It does no I/O.

use std::collections::BTreeMap;
use std::sync::Arc;

use millrace_kafka_client::admin::Settings;
use millrace_kafka_client::{Error, Metadata};
use millrace_metadata::mirror::{Kind, MIRRORED_CONFIG_KEYS, NameFilter, Problem, SourceTopic};
use millrace_metadata::settings::{check_topic_config, describe_topic, is_internal_topic};
use millrace_metadata::{ClusterState, Config, Topic};

use super::source::source_problem;

#[derive(Debug, Default)]
pub(super) struct TopicDiff {
    /// The topics that the coordinator has to create or change.
    pub(super) changes: Vec<SourceTopic>,
    /// The existing copies that have to keep up with the source.
    pub(super) copies: Vec<Arc<Topic>>,
    pub(super) problems: Vec<Problem>,
}

/// Returns the source's topics that the mirror's filter selects. Internal topics are never selected.
pub(super) fn selected_topics<'a>(metadata: &'a Metadata, filter: &NameFilter) -> Vec<&'a str> {
    let ordinary = metadata.topics.iter().filter(|(name, topic)| {
        !is_internal_topic(name) && !topic.as_ref().is_ok_and(|topic| topic.is_internal)
    });
    ordinary.map(|(name, _)| name.as_str()).filter(|name| filter.matches(name)).collect()
}

/// Fails if the source is this cluster, or is not the cluster that the copies came from.
pub(super) fn diff_topics(
    image: &ClusterState,
    mirror: &str,
    filter: &NameFilter,
    metadata: &Metadata,
    selected: &[&str],
    settings: &BTreeMap<String, Result<Settings, Error>>,
) -> Result<TopicDiff, Problem> {
    let cluster_id = metadata.cluster_id.clone().unwrap_or_default();
    if image.id().is_some_and(|own_id| own_id.to_string() == cluster_id) {
        return Err(Kind::Lasting.with_message("the source is this cluster itself"));
    }
    let mut diff = TopicDiff::default();
    let copies = image.topics_mirrored_by(mirror).filter(|(topic, _)| filter.matches(&topic.name));
    for (topic, origin) in copies {
        let (name, expected_id) = (&topic.name, &origin.source_cluster_id);
        if *expected_id != cluster_id {
            return Err(Kind::Lasting.with_message(format!(
                "the source is the cluster {cluster_id:?}, but {name:?} was copied from {expected_id:?}"
            )));
        }
        if !metadata.topics.contains_key(&**name) {
            diff.problems.push(missing_topic_problem(image, mirror, name));
        }
    }
    let defaults = describe_topic(&image.spec().config, &Config::new(), 1);
    let defaults = Config::from_iter(
        defaults.into_iter().map(|setting| (setting.name.to_owned(), setting.value)),
    );
    for &name in selected {
        let wanted = diff.add_copy(image, mirror, metadata, name).and_then(|wanted| {
            let config = match settings.get(name) {
                Some(Ok(source_settings)) => copied_config(source_settings, &defaults),
                Some(Err(error)) => return Err(source_problem(error)),
                None => {
                    let message = format!("the source did not return the settings of {name:?}");
                    return Err(Kind::Passing.with_message(message));
                }
            };
            Ok(SourceTopic { config, ..wanted })
        });
        match wanted {
            Ok(wanted) if is_up_to_date(image, mirror, &wanted) => {}
            Ok(wanted) => diff.changes.push(wanted),
            Err(problem) => diff.problems.push(problem),
        }
    }
    Ok(diff)
}

impl TopicDiff {
    /// Adds the copy of a source topic, if it has one that can continue. Returns what the copy should be,
    /// except for its settings.
    fn add_copy(
        &mut self,
        image: &ClusterState,
        mirror: &str,
        metadata: &Metadata,
        name: &str,
    ) -> Result<SourceTopic, Problem> {
        let topic = metadata.topic(name).map_err(|error| source_problem(&error))?;
        let wanted = SourceTopic {
            name: name.to_owned(),
            source_cluster_id: metadata.cluster_id.clone().unwrap_or_default(),
            source_topic_id: topic.id.map(|id| id.to_string()).unwrap_or_default(),
            partitions: topic.partitions.len() as i32,
            config: Config::new(),
        };
        let Some(copy) = image.topic_by_name(name) else { return Ok(wanted) };
        let stopped = |reason: &str| {
            Err(Kind::Lasting.with_message(format!(
                "the topic {name:?} is not copied: {reason}. Delete the topic here to copy it again, \
                 or exclude it"
            )))
        };
        match copy.active_mirror() {
            None => stopped("another topic has its name here"),
            Some(origin) if origin.mirror != mirror => {
                if image.is_mirrored_topic_orphaned(origin, &wanted.source_cluster_id) {
                    return Ok(wanted);
                }
                Err(Kind::Lasting.with_message(format!(
                    "the topic {name:?} is not copied: it is a copy that the mirror {:?} has made. \
                     If this is that mirror's new name, delete the old one; otherwise exclude the topic",
                    origin.mirror
                )))
            }
            Some(origin) if origin.is_recreated(&wanted.source_topic_id) => {
                stopped("it was deleted and recreated at the source")
            }
            Some(origin) if let Some(reason) = &origin.stop_reason => stopped(reason),
            Some(_) if topic.partitions.len() < copy.partitions.len() => {
                stopped("it has fewer partitions at the source")
            }
            Some(_) => {
                self.copies.push(copy.clone());
                Ok(wanted)
            }
        }
    }
}

/// A topic that the source has deleted or hides is only a warning, until the promotion begins.
fn missing_topic_problem(image: &ClusterState, mirror: &str, name: &str) -> Problem {
    if image.mirror(mirror).is_some_and(|mirror| mirror.has_begun_promotion()) {
        return Kind::Lasting.with_message(format!(
            "the source no longer shows the topic {name:?}, so its copy may lack records: restore \
             the mirror's access to it, or exclude it to promote the copy as it is"
        ));
    }
    Kind::Remark
        .with_message(format!("the source no longer shows the topic {name:?}; its copy stays"))
}

fn is_up_to_date(image: &ClusterState, mirror: &str, wanted: &SourceTopic) -> bool {
    let Some(copy) = image.topic_by_name(&wanted.name) else { return false };
    copy.active_mirror().is_some_and(|origin| origin.mirror == mirror)
        && copy.partitions.len() == wanted.partitions as usize
        && MIRRORED_CONFIG_KEYS.iter().all(|&key| copy.config.get(key) == wanted.config.get(key))
}

/// Returns the overrides for a copy. They include the values that the source topic only inherits, where
/// this cluster's defaults differ: otherwise retention here could delete what the source keeps.
fn copied_config(source: &Settings, defaults: &Config) -> Config {
    let overrides = source.iter().filter(|(key, setting)| {
        MIRRORED_CONFIG_KEYS.contains(&key.as_str())
            && (setting.is_topic_override || defaults.get(*key) != Some(&setting.value))
    });
    // Kafka before 4.0 accepts smaller segments than Millrace does. No record depends on that.
    let is_usable = |entry @ (key, _): &(String, String)| {
        !key.starts_with("segment.") || check_topic_config(&Config::from([entry.clone()])).is_ok()
    };
    overrides.map(|(key, setting)| (key.clone(), setting.value.clone())).filter(is_usable).collect()
}

#[cfg(test)]
mod tests {
    use millrace_kafka_client::admin::Setting;

    use super::*;

    #[test]
    fn a_copy_takes_the_retention_of_its_source_and_keeps_its_own_durability() {
        let source = [
            ("retention.ms", "-1", false),
            ("retention.bytes", "-1", false),
            ("cleanup.policy", "delete", true),
            ("segment.bytes", "1024", true),
            ("min.insync.replicas", "1", true),
        ];
        let source = source.map(|(key, value, is_topic_override)| {
            (key.into(), Setting { value: value.into(), is_topic_override })
        });
        let config = |entries: &[(&str, &str)]| {
            entries.iter().map(|&(key, value)| (key.into(), value.into())).collect()
        };
        let defaults = config(&[
            ("retention.ms", "5"),
            ("retention.bytes", "-1"),
            ("cleanup.policy", "delete"),
        ]);
        let expected: Config = config(&[("cleanup.policy", "delete"), ("retention.ms", "-1")]);
        assert_eq!(copied_config(&source.into(), &defaults), expected);
    }
}
