//! Between the replica's messages and their gRPC form.

use millrace_ids::{LeaderEpoch, Offset, PartitionEpoch, PartitionId};
use millrace_replica::{Follow, FromLeader, Marks, Standing, Subscription};
use millrace_rpc::proto::leader_message::{Diverged, Item, Records, item::Kind};
use millrace_rpc::proto::{self, follower_message};

pub(super) fn encode_subscription(
    partition: PartitionId,
    Subscription { leader_epoch, number }: Subscription,
) -> Option<proto::ReplicationSession> {
    Some(proto::ReplicationSession {
        partition: Some(partition.into()),
        leader_epoch: leader_epoch.0,
        number,
    })
}

pub(super) fn decode_subscription(
    message: Option<proto::ReplicationSession>,
) -> Option<(PartitionId, Subscription)> {
    let proto::ReplicationSession { partition, leader_epoch, number } = message?;
    Some((partition?.into(), Subscription { leader_epoch: LeaderEpoch(leader_epoch), number }))
}

pub(super) fn encode_follow(partition: PartitionId, follow: Follow) -> follower_message::Follow {
    follower_message::Follow {
        session: encode_subscription(partition, follow.subscription),
        last_epoch: follow.last_epoch.map(|epoch| epoch.0),
        end_offset: follow.end.0,
        acked_offset: follow.acked.0,
        partition_epoch: follow.partition_epoch.0,
        follower_state: encode_standing(follow.standing),
    }
}

pub(super) fn decode_follow(message: follower_message::Follow) -> Option<(PartitionId, Follow)> {
    let (partition, subscription) = decode_subscription(message.session)?;
    let follow = Follow {
        subscription,
        partition_epoch: PartitionEpoch(message.partition_epoch),
        last_epoch: message.last_epoch.map(LeaderEpoch),
        end: Offset(message.end_offset),
        acked: Offset(message.acked_offset),
        standing: decode_standing(message.follower_state),
    };
    Some((partition, follow))
}

pub(super) fn encode_standing(
    Standing { floor, compacted, has_readers }: Standing,
) -> Option<follower_message::FollowerState> {
    Some(follower_message::FollowerState {
        log_start_offset: floor.0,
        compacted_offset: compacted.0,
        has_readers,
    })
}

pub(super) fn decode_standing(message: Option<follower_message::FollowerState>) -> Standing {
    let follower_message::FollowerState {
        log_start_offset: floor,
        compacted_offset: compacted,
        has_readers,
    } = message.unwrap_or_default();
    Standing { floor: Offset(floor), compacted: Offset(compacted), has_readers }
}

pub(super) fn encode_item(
    partition: PartitionId,
    subscription: Subscription,
    message: FromLeader,
) -> Item {
    let kind = match message {
        FromLeader::Records { marks, batches } => Kind::Records(Records {
            high_watermark: marks.high_watermark.0,
            log_start_offset: marks.floor.0,
            compacted_offset: marks.compacted.0,
            batches,
        }),
        FromLeader::Diverged { epoch, end } => {
            Kind::Diverged(Diverged { epoch: epoch.0, end_offset: end.0 })
        }
        FromLeader::RestartAt(start) => Kind::RestartAt(start.0),
    };
    Item { session: encode_subscription(partition, subscription), kind: Some(kind) }
}

pub(super) fn decode_item(item: Item) -> Option<(PartitionId, Subscription, FromLeader)> {
    let (partition, subscription) = decode_subscription(item.session)?;
    let message = match item.kind? {
        Kind::Records(Records {
            high_watermark,
            log_start_offset: floor,
            compacted_offset: compacted,
            batches,
        }) => {
            let [high_watermark, floor, compacted] = [high_watermark, floor, compacted].map(Offset);
            FromLeader::Records { marks: Marks { high_watermark, floor, compacted }, batches }
        }
        Kind::Diverged(Diverged { epoch, end_offset }) => {
            FromLeader::Diverged { epoch: LeaderEpoch(epoch), end: Offset(end_offset) }
        }
        Kind::RestartAt(start) => FromLeader::RestartAt(Offset(start)),
    };
    Some((partition, subscription, message))
}
