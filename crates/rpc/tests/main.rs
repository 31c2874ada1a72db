#![allow(clippy::unwrap_used, reason = "helpers of tests")]

mod coordinators;
mod replication;
mod rig;
mod security;
mod transport;

use std::time::Duration;

use millrace_ids::{Moment, PartitionId, TopicId};
use millrace_rpc::{Clock, proto, random_u128};

#[test]
fn a_partition_id_survives_the_wire() {
    let id = PartitionId { topic: TopicId(u128::MAX << 64 | 5), index: 7 };
    let sent = proto::PartitionId::from(id);
    assert_eq!((sent.topic_high, sent.topic_low), (u64::MAX, 5));
    assert_eq!(PartitionId::from(sent), id);
}

#[test]
fn no_id_looks_like_a_flag() {
    assert!((0..5000).all(|_| !TopicId(random_u128()).to_string().starts_with('-')));
}

#[tokio::test]
async fn sleeping_until_a_moment_reaches_it() {
    let clock = Clock::start();
    let soon = clock.now() + Duration::from_millis(5);
    tokio::time::sleep_until(clock.instant(soon)).await;
    assert!(clock.now() >= soon);
    assert!(clock.instant(Moment(Duration::MAX)) > clock.instant(soon));
}
