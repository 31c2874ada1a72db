//! Metadata.

use std::collections::BTreeSet;

use kafka_protocol::ResponseError::*;
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::{MetadataRequest, TopicName};
use uuid::Uuid;

use crate::rig::{Cluster, Connection, by_name, creatable, fresh_name, to_result, versions};

#[test]
fn every_version_describes_the_brokers_and_a_topic() {
    let cluster = Cluster::any();
    let partition = cluster.partition();
    let request = by_name(&partition.topic.name).with_allow_auto_topic_creation(true);
    for version in versions::<MetadataRequest>() {
        let response = cluster.connect().call_in(version, &request);
        let listed =
            response.brokers.iter().map(|broker| format!("{}:{}", broker.host, broker.port));
        let expected = cluster.addresses().map(str::to_owned);
        assert_eq!(BTreeSet::from_iter(listed), BTreeSet::from_iter(expected));
        // Admin clients send their requests to the controller, so it must be one of the brokers.
        let has_controller =
            response.brokers.iter().any(|broker| broker.node_id == response.controller_id);
        assert_eq!(has_controller, version >= 1);
        assert_eq!(response.cluster_id.is_some(), version >= 2);

        let [topic] = &response.topics[..] else { panic!("{response:?}") };
        assert_eq!((to_result(topic.error_code), topic.is_internal), (Ok(()), false));
        assert_eq!(topic.name.as_ref(), Some(&partition.topic.name));
        assert_eq!(topic.topic_id, if version >= 10 { partition.topic.id } else { Uuid::nil() });
        let [found] = &topic.partitions[..] else { panic!("{topic:?}") };
        assert_eq!((to_result(found.error_code), found.leader_id), (Ok(()), partition.leader));
        assert_eq!(found.leader_epoch, if version >= 7 { partition.leader_epoch } else { -1 });
        assert_eq!(BTreeSet::from_iter(&found.replica_nodes).len(), 3);
        assert_eq!(
            BTreeSet::from_iter(&found.isr_nodes),
            BTreeSet::from_iter(&found.replica_nodes)
        );
        assert!(found.offline_replicas.is_empty());
    }
}

#[test]
fn all_brokers_give_the_same_ids_and_none_is_zero() {
    let cluster = Cluster::any();
    let topic = cluster.partition().topic;
    assert!(!topic.id.is_nil());
    let mut cluster_ids = BTreeSet::new();
    for mut broker in cluster.addresses().map(Connection::open) {
        let response = broker.call(&by_name(&topic.name));
        assert_eq!(response.topics[0].topic_id, topic.id);
        cluster_ids.insert(response.cluster_id.unwrap());
    }
    assert_eq!(cluster_ids.iter().map(|id| id.len()).collect::<Vec<_>>(), [22]);
}

#[test]
fn null_means_all_topics_and_so_does_empty_in_version_0() {
    let cluster = Cluster::any();
    let name = Some(cluster.partition().topic.name);
    let is_listed = |version, topics| {
        let request = MetadataRequest::default().with_topics(topics);
        cluster.connect().call_in(version, &request).topics.iter().any(|topic| topic.name == name)
    };
    assert!(is_listed(0, Some(vec![])));
    for version in versions::<MetadataRequest>().skip(1) {
        assert!(is_listed(version, None), "version {version}");
        assert!(!is_listed(version, Some(vec![])), "version {version}");
    }
}

#[test]
fn a_topic_is_found_by_id() {
    let cluster = Cluster::any();
    let topic = cluster.partition().topic;
    let describe_by_id = |id| {
        let wanted = MetadataRequestTopic::default().with_name(None).with_topic_id(id);
        let request = MetadataRequest::default().with_topics(Some(vec![wanted]));
        let found = cluster.connect().call(&request).topics.remove(0);
        (to_result(found.error_code), found.topic_id, found.name)
    };
    assert_eq!(describe_by_id(topic.id), (Ok(()), topic.id, Some(topic.name)));
    let unknown = Uuid::new_v4();
    assert_eq!(describe_by_id(unknown), (Err(UnknownTopicId), unknown, None));
}

#[test]
fn a_topic_requested_twice_is_described_once() {
    let cluster = Cluster::any();
    let topic = cluster.topic(creatable(&fresh_name(), &[]));
    let mut request = by_name(&topic.name);
    request.topics.as_mut().unwrap().extend_from_within(..);
    assert_eq!(cluster.connect().call(&request).topics.len(), 1);
}

#[test]
fn a_missing_topic_is_created_only_if_the_client_allows_it() {
    let cluster = Cluster::any();
    let (rejected, allowed, old) = (fresh_name(), fresh_name(), fresh_name());
    assert_eq!(to_result(cluster.describe(&rejected).error_code), Err(UnknownTopicOrPartition));
    cluster.connect().call(&by_name(&allowed).with_allow_auto_topic_creation(true));
    cluster.connect().call_in(0, &by_name(&old).with_allow_auto_topic_creation(true));
    cluster.wait_for_topic_on_all_brokers(&allowed, Ok(()));
    cluster.wait_for_topic_on_all_brokers(&old, Ok(()));
    assert_eq!(cluster.describe(&allowed).partitions.len(), 1);
    assert_eq!(to_result(cluster.describe(&rejected).error_code), Err(UnknownTopicOrPartition));
}

#[test]
fn an_illegal_name_is_rejected_whether_or_not_it_would_be_created() {
    let cluster = Cluster::any();
    for allow in [false, true] {
        let request = by_name(&TopicName("no spaces".into())).with_allow_auto_topic_creation(allow);
        let response = cluster.connect().call(&request);
        assert_eq!(to_result(response.topics[0].error_code), Err(InvalidTopicException), "{allow}");
    }
}
