use millrace_coordinator_core::*;
use millrace_ids::*;
use millrace_metadata::*;

use crate::world::*;

/// Creates and deletes a thousand topics.
fn churn(world: &mut World, round: u128) {
    let ids = round * 1000 + 10..round * 1000 + 1010;
    let topics = ids.clone().map(|id| topic(id, &format!("t{id}"))).collect();
    world.ask(Request::CreateTopics { topics, validate_only: false }).unwrap();
    world.ask(Request::DeleteTopics(ids.map(TopicId).collect())).unwrap();
}

fn confirm_purge(world: &mut World, id: i32) {
    let purged = world.stored.position().sequence;
    world.report(id, BrokerReport { purged_sequence: purged, ..BrokerReport::default() });
}

#[test]
fn deletions_are_forgotten_once_every_broker_has_removed_the_files() {
    let mut world = World::founded(2);
    confirm_purge(&mut world, 1);
    (0..2).for_each(|round| churn(&mut world, round));
    confirm_purge(&mut world, 0);
    assert_eq!(world.stored.deleted_topics().len(), 2000);
    confirm_purge(&mut world, 1);
    assert_eq!(world.stored.deleted_topics().len(), 1000);
    assert!(world.stored.is_topic_deleted(TopicId(2009)), "the latest are kept");
}

#[test]
fn nothing_is_forgotten_at_level_1() {
    let mut world = World::founded_at(1, FormatLevel::V1);
    (0..2).for_each(|round| churn(&mut world, round));
    confirm_purge(&mut world, 0);
    assert_eq!(world.stored.deleted_topics().len(), 2000);
}
