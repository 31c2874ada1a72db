//! What differs between the source's topics and their copies. It does no I/O.

use std::collections::BTreeMap;
use std::sync::Arc;

use millrace_kafka_client::admin::Settings;
use millrace_kafka_client::{Error, Metadata};
use millrace_metadata::mirror::{Kind, MIRRORED_CONFIG_KEYS, NameFilter, Problem, SourceTopic};
use millrace_metadata::settings::{check_topic_config, describe_topic, is_internal_topic};
use millrace_metadata::{ClusterState, Config, Topic};

use super::source::problem;

const START_OVER: &str = "Delete the topic here to copy it anew, or exclude it";

#[derive(Debug, Default)]
pub(super) struct Survey {
    /// What the coordinator is to make or change.
    pub(super) changes: Vec<SourceTopic>,
    /// The copies that are to keep up.
    pub(super) copies: Vec<Arc<Topic>>,
    pub(super) problems: Vec<Problem>,
}

/// The source's topics that the mirror is for.
pub(super) fn chosen<'a>(metadata: &'a Metadata, filter: &NameFilter) -> Vec<&'a str> {
    let ordinary = metadata.topics.iter().filter(|(name, topic)| {
        !is_internal_topic(name) && !topic.as_ref().is_ok_and(|it| it.is_internal)
    });
    ordinary.map(|(name, _)| name.as_str()).filter(|name| filter.matches(name)).collect()
}

/// Fails if the source is not the cluster that it should be.
pub(super) fn survey(
    state: &ClusterState,
    (mirror, filter): (&str, &NameFilter),
    metadata: &Metadata,
    chosen: &[&str],
    settings: &BTreeMap<String, Result<Settings, Error>>,
) -> Result<Survey, Problem> {
    let cluster = metadata.cluster_id.clone().unwrap_or_default();
    if state.id().is_some_and(|own| own.to_string() == cluster) {
        return Err(Kind::Lasting.with_message("the source is this very cluster"));
    }
    let mut survey = Survey::default();
    for (topic, origin) in
        state.topics_mirrored_by(mirror).filter(|(it, _)| filter.matches(&it.name))
    {
        let (name, expected) = (&topic.name, &origin.source_cluster_id);
        if *expected != cluster {
            return Err(Kind::Lasting.with_message(format!(
                "the source is the cluster {cluster:?}, and {name:?} was copied from {expected:?}"
            )));
        } else if metadata.topics.contains_key(&**name) {
            continue;
        } else if state.mirror(mirror).is_some_and(|it| it.has_begun_promotion()) {
            survey.problems.push(Kind::Lasting.with_message(format!(
                "the source no longer shows the topic {name:?}, so its copy may lack records: restore \
                 the mirror's access to it, or exclude it to promote the copy as it is"
            )));
        } else {
            let message = format!("the source no longer shows the topic {name:?}; its copy stays");
            survey.problems.push(Kind::Remark.with_message(message));
        }
    }
    let ours = describe_topic(&state.spec().config, &Config::new(), 1);
    let ours = Config::from_iter(ours.into_iter().map(|it| (it.name.to_owned(), it.value)));
    for &name in chosen {
        let outcome = survey.add(state, mirror, metadata, name).and_then(|mut wanted| {
            let unanswered =
                || Kind::Passing.with_message(format!("the settings of {name:?} are not known"));
            let theirs = settings.get(name).ok_or_else(unanswered)?.as_ref().map_err(problem)?;
            wanted.config = followed(theirs, &ours);
            let is_in_line = state.topic_by_name(name).is_some_and(|copy| {
                let is_same = |key: &&str| copy.config.get(*key) == wanted.config.get(*key);
                copy.active_mirror().is_some_and(|origin| origin.mirror == mirror)
                    && copy.partitions.len() == wanted.partitions as usize
                    && MIRRORED_CONFIG_KEYS.iter().all(is_same)
            });
            survey.changes.extend((!is_in_line).then_some(wanted));
            Ok(())
        });
        survey.problems.extend(outcome.err());
    }
    Ok(survey)
}

impl Survey {
    /// Returns what the copy should be, but for its settings.
    fn add(
        &mut self,
        state: &ClusterState,
        mirror: &str,
        metadata: &Metadata,
        name: &str,
    ) -> Result<SourceTopic, Problem> {
        let topic = metadata.topic(name).map_err(|error| problem(&error))?;
        let wanted = SourceTopic {
            name: name.to_owned(),
            source_cluster_id: metadata.cluster_id.clone().unwrap_or_default(),
            source_topic_id: topic.id.map(|id| id.to_string()).unwrap_or_default(),
            partitions: topic.partitions.len() as i32,
            config: Config::new(),
        };
        let Some(copy) = state.topic_by_name(name) else { return Ok(wanted) };
        let stop = |why: &str| {
            Err(Kind::Lasting
                .with_message(format!("the topic {name:?} is not copied: {why}. {START_OVER}")))
        };
        match copy.active_mirror() {
            None => stop("another topic has its name here"),
            Some(origin) if origin.mirror != mirror => {
                if state.is_mirrored_topic_orphaned(origin, &wanted.source_cluster_id) {
                    return Ok(wanted);
                }
                Err(Kind::Lasting.with_message(format!(
                    "the topic {name:?} is not copied: it is a copy that the mirror {:?} has made. \
                     If this is that mirror's new name, delete the old one; otherwise exclude the topic",
                    origin.mirror
                )))
            }
            Some(origin) if origin.is_recreated(&wanted.source_topic_id) => {
                stop("it was deleted and made again at the source")
            }
            Some(origin) if let Some(reason) = &origin.stop_reason => stop(reason),
            Some(_) if topic.partitions.len() < copy.partitions.len() => {
                stop("it has fewer partitions at the source")
            }
            Some(_) => {
                self.copies.push(copy.clone());
                Ok(wanted)
            }
        }
    }
}

/// Also what the source's topic only inherits, or our retention could delete what the source keeps.
fn followed(theirs: &Settings, ours: &Config) -> Config {
    let differing = theirs.iter().filter(|(key, it)| {
        MIRRORED_CONFIG_KEYS.contains(&key.as_str())
            && (it.is_topic_override || ours.get(*key) != Some(&it.value))
    });
    let each = differing.map(|(key, it)| (key.clone(), it.value.clone()));
    // Kafka before 4.0 takes segments smaller than we do. No record depends on that.
    let is_usable = |it: &(String, String)| {
        !it.0.starts_with("segment.") || check_topic_config(&Config::from([it.clone()])).is_ok()
    };
    each.filter(is_usable).collect()
}

#[cfg(test)]
mod tests {
    use millrace_kafka_client::admin::Setting;

    use super::*;

    #[test]
    fn a_copy_keeps_what_its_source_keeps_and_our_own_durability() {
        let theirs = [
            ("retention.ms", "-1", false),
            ("retention.bytes", "-1", false),
            ("cleanup.policy", "delete", true),
            ("segment.bytes", "1024", true),
            ("min.insync.replicas", "1", true),
        ];
        let theirs = theirs.map(|(key, it, is_own)| {
            (key.into(), Setting { value: it.into(), is_topic_override: is_own })
        });
        let config =
            |all: &[(&str, &str)]| all.iter().map(|&(a, b)| (a.into(), b.into())).collect();
        let ours = config(&[
            ("retention.ms", "5"),
            ("retention.bytes", "-1"),
            ("cleanup.policy", "delete"),
        ]);
        let expected: Config = config(&[("cleanup.policy", "delete"), ("retention.ms", "-1")]);
        assert_eq!(followed(&theirs.into(), &ours), expected);
    }
}
