//! Which clients a run has.

use std::rc::Rc;

use super::client::Client;
use super::operator::Operator;
use crate::history::{GROUP_MEMBERS, TRANSACTIONAL_PRODUCERS};
use crate::topics::{LEDGERS, TABLE, WRITTEN};
use crate::world::World;

pub(crate) async fn create_topics(world: &Rc<World>) {
    let client = Client::new(world, 0);
    client.create_topic(LEDGERS[0].topic, LEDGERS.len(), world.plan.topic_config("delete")).await;
    client.create_topic(TABLE.topic, 1, world.plan.topic_config("compact")).await;
    client.create_internal_topics().await;
}

pub(crate) fn start(world: &Rc<World>) {
    let thread = world.thread.named_child("client");
    let client = |number| Client::new(world, number);
    for (number, partition) in (0..).zip([LEDGERS[0], LEDGERS[0], LEDGERS[1], TABLE]) {
        thread.spawn(client(number).keep_producing(partition));
    }
    for partition in WRITTEN {
        thread.spawn(client(0).keep_consuming(partition, false));
        thread.spawn(client(0).keep_consuming(partition, true));
    }
    for number in TRANSACTIONAL_PRODUCERS {
        world.transactional_thread.spawn(client(number).keep_transacting());
    }
    for number in GROUP_MEMBERS {
        thread.spawn(client(number).stay_in_group());
    }
    thread.spawn(client(0).keep_deleting_records(LEDGERS[0]));
    thread.spawn(client(0).watch_latest_offset(LEDGERS[0]));
    if let Some(bucket) = world.plan.bucket {
        thread.spawn(client(0).keep_rereading());
        if let Some(delay) = bucket.declared_after {
            thread.spawn(Operator::new(world, &world.main).declare_bucket(bucket, delay));
        }
        if bucket.restore.is_some() {
            thread.spawn(client(0).keep_committing_position());
        }
    }
    if world.plan.deletes_topics {
        thread.spawn(client(0).create_and_delete_topics());
    }
    if world.plan.backfills {
        thread.spawn(client(0).backfill());
    }
    if world.plan.reassigns {
        thread.spawn(client(0).keep_reassigning());
    }
    if world.plan.reassigns && world.plan.is_within_budget() {
        thread.spawn(Operator::new(world, &world.main).keep_resizing());
    }
    if !world.plan.is_within_budget() {
        thread.spawn(Operator::new(world, &world.main).keep_overriding());
    }
}
