//! When the ids of deleted topics are forgotten.

use millrace_coordinator_core::*;
use millrace_ids::*;
use millrace_metadata::*;

use crate::harness::*;

/// Creates and deletes a thousand topics.
fn create_and_delete_topics(cluster: &mut TestCluster, round: u128) {
    let ids = round * 1000 + 10..round * 1000 + 1010;
    let topics = ids.clone().map(|id| topic(id, &format!("t{id}"))).collect();
    cluster.request(Request::CreateTopics { topics, validate_only: false }).unwrap();
    cluster.request(Request::DeleteTopics(ids.map(TopicId).collect())).unwrap();
}

fn confirm_purge(cluster: &mut TestCluster, id: i32) {
    let purged = cluster.stored.position().sequence;
    cluster.report(id, BrokerReport { purged_sequence: purged, ..BrokerReport::default() });
}

#[test]
fn deletions_are_forgotten_once_every_broker_has_removed_the_files() {
    let mut cluster = TestCluster::bootstrapped(2);
    confirm_purge(&mut cluster, 1);
    (0..2).for_each(|round| create_and_delete_topics(&mut cluster, round));
    confirm_purge(&mut cluster, 0);
    assert_eq!(cluster.stored.deleted_topics().len(), 2000);
    confirm_purge(&mut cluster, 1);
    assert_eq!(cluster.stored.deleted_topics().len(), 1000);
    assert!(cluster.stored.is_topic_deleted(TopicId(2009)), "the latest are kept");
}

#[test]
fn nothing_is_forgotten_at_level_1() {
    let mut cluster = TestCluster::bootstrapped_at(1, FormatLevel::V1);
    (0..2).for_each(|round| create_and_delete_topics(&mut cluster, round));
    confirm_purge(&mut cluster, 0);
    assert_eq!(cluster.stored.deleted_topics().len(), 2000);
}
