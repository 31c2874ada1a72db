#![allow(clippy::unwrap_used, reason = "helpers of tests")]

mod active_coordinator;
mod replication;
mod rig;
mod security;
mod transport;

use millrace_ids::{PartitionId, TopicId};
use millrace_rpc::proto;

#[test]
fn a_partition_id_survives_the_wire() {
    let id = PartitionId { topic: TopicId(u128::MAX << 64 | 5), index: 7 };
    let sent = proto::PartitionId::from(id);
    assert_eq!((sent.topic_high, sent.topic_low), (u64::MAX, 5));
    assert_eq!(PartitionId::from(sent), id);
}
