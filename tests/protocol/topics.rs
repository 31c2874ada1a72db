//! CreateTopics and DeleteTopics.

use kafka_protocol::ResponseError::*;
use kafka_protocol::messages::create_topics_request::{CreatableReplicaAssignment, CreatableTopic};
use kafka_protocol::messages::delete_topics_request::DeleteTopicState;
use kafka_protocol::messages::{BrokerId, CreateTopicsRequest, DeleteTopicsRequest, TopicName};
use uuid::Uuid;

use crate::rig::{Cluster, TIMEOUT, batch, creatable, fresh_name, to_result, versions};

fn default_topic() -> CreatableTopic {
    creatable(&fresh_name(), &[])
}

fn assigned(partitions: &[(i32, &[i32])]) -> CreatableTopic {
    let assignments = partitions.iter().map(|&(index, brokers)| {
        CreatableReplicaAssignment::default()
            .with_partition_index(index)
            .with_broker_ids(brokers.iter().copied().map(BrokerId).collect())
    });
    let topic = default_topic().with_num_partitions(-1).with_replication_factor(-1);
    topic.with_assignments(assignments.collect())
}

fn deletion() -> DeleteTopicsRequest {
    DeleteTopicsRequest::default().with_timeout_ms(TIMEOUT.as_millis() as i32)
}

fn to_delete(name: Option<&TopicName>, id: Uuid) -> DeleteTopicState {
    DeleteTopicState::default().with_name(name.cloned()).with_topic_id(id)
}

#[test]
fn every_version_creates() {
    let cluster = Cluster::any();
    for version in versions::<CreateTopicsRequest>() {
        let name = fresh_name();
        let topic = creatable(&name, &[("retention.ms", "86400000")]);
        let topic = topic.with_num_partitions(4).with_replication_factor(2);
        let request = CreateTopicsRequest::default().with_topics(vec![topic]);
        let created = cluster.connect().call_in(version, &request).topics.remove(0);
        assert_eq!((&created.name, to_result(created.error_code)), (&name, Ok(())));

        cluster.wait_for_topic_on_all_brokers(&name, Ok(()));
        let described = cluster.describe(&name);
        let factors: Vec<_> =
            described.partitions.iter().map(|partition| partition.replica_nodes.len()).collect();
        assert_eq!(factors, [2; 4]);
        if version >= 5 {
            assert_eq!((created.num_partitions, created.replication_factor), (4, 2));
            let configs = created.configs.unwrap_or_default();
            let retention = configs.iter().find(|config| config.name == *"retention.ms");
            let retention = retention.map(|config| (config.value.as_deref(), config.config_source));
            assert_eq!(retention, Some((Some("86400000"), 1)), "set on the topic (KIP-525)");
        }
        assert_eq!(created.topic_id == described.topic_id, version >= 7);
    }
}

#[test]
fn minus_one_means_the_default() {
    let cluster = Cluster::any();
    let created =
        cluster.create(default_topic().with_num_partitions(-1).with_replication_factor(-1));
    assert_eq!((to_result(created.error_code), created.num_partitions), (Ok(()), 1));
    cluster.wait_for_topic_on_all_brokers(&created.name, Ok(()));
    let replicas = &cluster.describe(&created.name).partitions[0].replica_nodes;
    assert_eq!(replicas.len(), created.replication_factor as usize);
}

#[test]
fn replicas_may_be_assigned_by_hand() {
    let cluster = Cluster::any();
    let topic = cluster.topic(assigned(&[(0, &[2, 0]), (1, &[1, 2])]));
    assert_eq!(cluster.open(&topic, 0).replicas, [2, 0]);
    assert_eq!(cluster.open(&topic, 1).replicas, [1, 2]);
}

#[test]
fn a_bad_topic_is_rejected_with_its_cause_and_affects_no_other() {
    let cluster = Cluster::any();
    let existing = cluster.topic(default_topic());
    let named = |name: &str| creatable(&TopicName(name.to_owned().into()), &[]);
    let cases = [
        (creatable(&existing.name, &[]), TopicAlreadyExists),
        (named(""), InvalidTopicException),
        (named(".."), InvalidTopicException),
        (named("a/b"), InvalidTopicException),
        (named(&"x".repeat(250)), InvalidTopicException),
        (default_topic().with_num_partitions(0), InvalidPartitions),
        (default_topic().with_num_partitions(-2), InvalidPartitions),
        (default_topic().with_replication_factor(0), InvalidReplicationFactor),
        (default_topic().with_replication_factor(-2), InvalidReplicationFactor),
        (default_topic().with_replication_factor(4), InvalidReplicationFactor),
        (creatable(&fresh_name(), &[("retention.mss", "1")]), InvalidConfig),
        (creatable(&fresh_name(), &[("retention.ms", "soon")]), InvalidConfig),
        (creatable(&fresh_name(), &[("min.insync.replicas", "0")]), InvalidConfig),
        (assigned(&[(0, &[0, 0])]), InvalidReplicaAssignment),
        (assigned(&[(0, &[99])]), InvalidReplicaAssignment),
        (assigned(&[(0, &[])]), InvalidReplicaAssignment),
        (assigned(&[(1, &[0])]), InvalidReplicaAssignment),
        (assigned(&[(0, &[0]), (1, &[1, 2])]), InvalidReplicaAssignment),
        (assigned(&[(0, &[0])]).with_num_partitions(1), InvalidRequest),
    ];
    for (bad, error) in cases {
        let good = default_topic().with_replication_factor(1);
        let request = CreateTopicsRequest::default().with_topics(vec![bad.clone(), good.clone()]);
        let results = cluster.connect().call(&request).topics;
        let result = |name| results.iter().find(|result| result.name == name).unwrap();
        let rejected = result(bad.name.clone());
        assert_eq!(to_result(rejected.error_code), Err(error), "{bad:?}");
        assert!(rejected.error_message.as_ref().is_some_and(|text| !text.is_empty()), "{bad:?}");
        assert_eq!(to_result(result(good.name.clone()).error_code), Ok(()));

        cluster.wait_for_topic_on_all_brokers(&good.name, Ok(()));
        let exists = cluster.describe(&bad.name).error_code == 0;
        assert_eq!(exists, error == TopicAlreadyExists, "{bad:?}");
    }
}

#[test]
fn an_absurd_number_of_partitions_is_rejected() {
    let cluster = Cluster::any();
    let created = cluster.create(default_topic().with_num_partitions(i32::MAX));
    let result = to_result(created.error_code);
    assert!(matches!(result, Err(InvalidPartitions | PolicyViolation)), "{result:?}");
}

#[test]
fn a_name_given_twice_is_rejected() {
    let cluster = Cluster::any();
    let request = CreateTopicsRequest::default().with_topics(vec![default_topic(); 2]);
    let results = cluster.connect().call(&request).topics;
    assert!(!results.is_empty());
    assert!(
        results.iter().all(|result| to_result(result.error_code) == Err(InvalidRequest)),
        "{results:?}"
    );
}

#[test]
fn names_that_differ_only_in_dots_and_underscores_collide() {
    let cluster = Cluster::any();
    let stem = fresh_name();
    let named = |suffix| creatable(&TopicName(format!("{}{suffix}", stem.0).into()), &[]);
    cluster.topic(named(".a"));
    assert_eq!(to_result(cluster.create(named("_a")).error_code), Err(InvalidTopicException));
}

#[test]
fn validating_creates_nothing() {
    let cluster = Cluster::any();
    let validate = |topic| {
        let request = CreateTopicsRequest::default().with_topics(vec![topic]);
        to_result(cluster.connect().call(&request.with_validate_only(true)).topics[0].error_code)
    };
    let topic = default_topic();
    assert_eq!(validate(topic.clone().with_replication_factor(4)), Err(InvalidReplicationFactor));
    assert_eq!(validate(topic.clone()), Ok(()));
    cluster.topic(topic.clone());
    assert_eq!(validate(topic), Err(TopicAlreadyExists));
}

#[test]
fn every_version_deletes() {
    let cluster = Cluster::any();
    for version in versions::<DeleteTopicsRequest>() {
        let name = cluster.topic(default_topic()).name;
        let request = match version {
            ..6 => deletion().with_topic_names(vec![name.clone()]),
            _ => deletion().with_topics(vec![to_delete(Some(&name), Uuid::nil())]),
        };
        for expected in [Ok(()), Err(UnknownTopicOrPartition)] {
            let result = cluster.connect().call_in(version, &request).responses.remove(0);
            assert_eq!((to_result(result.error_code), result.name), (expected, Some(name.clone())));
            cluster.wait_for_topic_on_all_brokers(&name, Err(UnknownTopicOrPartition));
        }
    }
}

#[test]
fn a_topic_is_deleted_by_name_or_by_id_but_not_by_both() {
    let cluster = Cluster::any();
    let topic = cluster.topic(default_topic());
    let delete = |name, id| {
        let request = deletion().with_topics(vec![to_delete(name, id)]);
        let result = cluster.connect().call(&request).responses.remove(0);
        to_result(result.error_code).map(|()| (result.name, result.topic_id))
    };
    assert_eq!(delete(Some(&topic.name), topic.id), Err(InvalidRequest));
    assert_eq!(delete(None, Uuid::nil()), Err(InvalidRequest));
    assert_eq!(delete(None, topic.id), Ok((Some(topic.name.clone()), topic.id)));
    assert_eq!(delete(None, topic.id), Err(UnknownTopicId));
    cluster.wait_for_topic_on_all_brokers(&topic.name, Err(UnknownTopicOrPartition));
}

#[test]
fn a_topic_that_is_recreated_is_empty_and_has_a_new_id() {
    let cluster = Cluster::any();
    let mut old = cluster.partition();
    old.produce(batch(&["old"])).unwrap();
    cluster.delete(&old.topic.name);

    let mut new = cluster.open(&cluster.topic(creatable(&old.topic.name, &[])), 0);
    assert_ne!(new.topic.id, old.topic.id);
    assert_eq!(new.produce(batch(&["new"])), Ok(0));
    assert_eq!(old.produce(batch(&["late"])), Err(UnknownTopicId));
    assert_eq!(to_result(old.fetch(0).error_code), Err(UnknownTopicId));
    assert_eq!(new.contents(), ["new"]);
}
