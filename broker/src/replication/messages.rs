//! Between the replica's messages and their gRPC form.

use millrace_cluster::{LeaderEpoch, Offset, PartitionEpoch, PartitionId};
use millrace_replica::{Follow, FromLeader, Subscription};
use millrace_rpc::proto::leader_message::{Diverged, Item, Records, item::Kind};
use millrace_rpc::proto::{self, follower_message};

pub(super) fn encode_subscription(
    partition: PartitionId,
    Subscription { leader_epoch, number }: Subscription,
) -> Option<proto::Subscription> {
    Some(proto::Subscription {
        partition: Some(partition.into()),
        leader_epoch: leader_epoch.0,
        number,
    })
}

pub(super) fn decode_subscription(
    message: Option<proto::Subscription>,
) -> Option<(PartitionId, Subscription)> {
    let proto::Subscription { partition, leader_epoch, number } = message?;
    Some((partition?.into(), Subscription { leader_epoch: LeaderEpoch(leader_epoch), number }))
}

pub(super) fn encode_follow(partition: PartitionId, follow: Follow) -> follower_message::Follow {
    follower_message::Follow {
        subscription: encode_subscription(partition, follow.subscription),
        last_epoch: follow.last_epoch.map(|epoch| epoch.0),
        end_offset: follow.end.0,
        acked_offset: follow.acked.0,
        partition_epoch: follow.partition_epoch.0,
    }
}

pub(super) fn decode_follow(message: follower_message::Follow) -> Option<(PartitionId, Follow)> {
    let (partition, subscription) = decode_subscription(message.subscription)?;
    let follow = Follow {
        subscription,
        partition_epoch: PartitionEpoch(message.partition_epoch),
        last_epoch: message.last_epoch.map(LeaderEpoch),
        end: Offset(message.end_offset),
        acked: Offset(message.acked_offset),
    };
    Some((partition, follow))
}

pub(super) fn encode_item(
    partition: PartitionId,
    subscription: Subscription,
    message: FromLeader,
) -> Item {
    let kind = match message {
        FromLeader::Records { high_watermark, batches } => {
            Kind::Records(Records { high_watermark: high_watermark.0, batches })
        }
        FromLeader::Diverged { epoch, end } => {
            Kind::Diverged(Diverged { epoch: epoch.0, end_offset: end.0 })
        }
        FromLeader::RestartAt(start) => Kind::RestartAt(start.0),
    };
    Item { subscription: encode_subscription(partition, subscription), kind: Some(kind) }
}

pub(super) fn decode_item(item: Item) -> Option<(PartitionId, Subscription, FromLeader)> {
    let (partition, subscription) = decode_subscription(item.subscription)?;
    let message = match item.kind? {
        Kind::Records(Records { high_watermark, batches }) => {
            FromLeader::Records { high_watermark: Offset(high_watermark), batches }
        }
        Kind::Diverged(Diverged { epoch, end_offset }) => {
            FromLeader::Diverged { epoch: LeaderEpoch(epoch), end: Offset(end_offset) }
        }
        Kind::RestartAt(start) => FromLeader::RestartAt(Offset(start)),
    };
    Some((partition, subscription, message))
}
