//! Between the replica's messages and their gRPC form.

use millrace_ids::{LeaderEpoch, Offset, PartitionEpoch, PartitionId};
use millrace_replica::{Follow, FollowerState, FromLeader, LeaderWatermarks, ReplicationSession};
use millrace_rpc::proto::leader_message::{Diverged, Item, Records, item::Kind};
use millrace_rpc::proto::{self, follower_message};

pub(super) fn encode_subscription(
    partition: PartitionId,
    ReplicationSession { leader_epoch, number }: ReplicationSession,
) -> Option<proto::ReplicationSession> {
    Some(proto::ReplicationSession {
        partition: Some(partition.into()),
        leader_epoch: leader_epoch.0,
        number,
    })
}

pub(super) fn decode_subscription(
    message: Option<proto::ReplicationSession>,
) -> Option<(PartitionId, ReplicationSession)> {
    let proto::ReplicationSession { partition, leader_epoch, number } = message?;
    Some((
        partition?.into(),
        ReplicationSession { leader_epoch: LeaderEpoch(leader_epoch), number },
    ))
}

pub(super) fn encode_follow(partition: PartitionId, follow: Follow) -> follower_message::Follow {
    follower_message::Follow {
        session: encode_subscription(partition, follow.session),
        last_epoch: follow.last_epoch.map(|epoch| epoch.0),
        end_offset: follow.end_offset.0,
        acked_offset: follow.acked_offset.0,
        partition_epoch: follow.partition_epoch.0,
        follower_state: encode_standing(follow.follower_state),
    }
}

pub(super) fn decode_follow(message: follower_message::Follow) -> Option<(PartitionId, Follow)> {
    let (partition, subscription) = decode_subscription(message.session)?;
    let follow = Follow {
        session: subscription,
        partition_epoch: PartitionEpoch(message.partition_epoch),
        last_epoch: message.last_epoch.map(LeaderEpoch),
        end_offset: Offset(message.end_offset),
        acked_offset: Offset(message.acked_offset),
        follower_state: decode_standing(message.follower_state),
    };
    Some((partition, follow))
}

pub(super) fn encode_standing(
    FollowerState { log_start_offset: floor, compacted_offset: compacted, has_readers }: FollowerState,
) -> Option<follower_message::FollowerState> {
    Some(follower_message::FollowerState {
        log_start_offset: floor.0,
        compacted_offset: compacted.0,
        has_readers,
    })
}

pub(super) fn decode_standing(message: Option<follower_message::FollowerState>) -> FollowerState {
    let follower_message::FollowerState {
        log_start_offset: floor,
        compacted_offset: compacted,
        has_readers,
    } = message.unwrap_or_default();
    FollowerState {
        log_start_offset: Offset(floor),
        compacted_offset: Offset(compacted),
        has_readers,
    }
}

pub(super) fn encode_item(
    partition: PartitionId,
    subscription: ReplicationSession,
    message: FromLeader,
) -> Item {
    let kind = match message {
        FromLeader::Records { watermarks: marks, batches } => Kind::Records(Records {
            high_watermark: marks.high_watermark.0,
            log_start_offset: marks.log_start_offset.0,
            compacted_offset: marks.compacted_offset.0,
            batches,
        }),
        FromLeader::Diverged { epoch, end_offset: end } => {
            Kind::Diverged(Diverged { epoch: epoch.0, end_offset: end.0 })
        }
        FromLeader::RestartAt(start) => Kind::RestartAt(start.0),
    };
    Item { session: encode_subscription(partition, subscription), kind: Some(kind) }
}

pub(super) fn decode_item(item: Item) -> Option<(PartitionId, ReplicationSession, FromLeader)> {
    let (partition, subscription) = decode_subscription(item.session)?;
    let message = match item.kind? {
        Kind::Records(Records {
            high_watermark,
            log_start_offset: floor,
            compacted_offset: compacted,
            batches,
        }) => {
            let [high_watermark, floor, compacted] = [high_watermark, floor, compacted].map(Offset);
            FromLeader::Records {
                watermarks: LeaderWatermarks {
                    high_watermark,
                    log_start_offset: floor,
                    compacted_offset: compacted,
                },
                batches,
            }
        }
        Kind::Diverged(Diverged { epoch, end_offset }) => {
            FromLeader::Diverged { epoch: LeaderEpoch(epoch), end_offset: Offset(end_offset) }
        }
        Kind::RestartAt(start) => FromLeader::RestartAt(Offset(start)),
    };
    Some((partition, subscription, message))
}
