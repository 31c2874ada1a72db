//! Converts the replica's messages to and from their gRPC form.

use millrace_ids::{LeaderEpoch, Offset, PartitionEpoch, PartitionId};
use millrace_log::RemoteHistory;
use millrace_replica::{Follow, FollowerState, FromLeader, LeaderWatermarks, ReplicationSession};
use millrace_rpc::proto::leader_message::{Diverged, Item, Records, item::Kind};
use millrace_rpc::proto::{self, follower_message, leader_message};

pub(super) fn encode_session(
    partition: PartitionId,
    session: ReplicationSession,
) -> Option<proto::ReplicationSession> {
    Some(proto::ReplicationSession {
        partition: Some(partition.into()),
        leader_epoch: session.leader_epoch.0,
        number: session.number,
    })
}

pub(crate) fn decode_session(
    message: Option<proto::ReplicationSession>,
) -> Option<(PartitionId, ReplicationSession)> {
    let proto::ReplicationSession { partition, leader_epoch, number } = message?;
    let session = ReplicationSession { leader_epoch: LeaderEpoch(leader_epoch), number };
    Some((partition?.into(), session))
}

pub(super) fn encode_follow(partition: PartitionId, follow: Follow) -> follower_message::Follow {
    follower_message::Follow {
        session: encode_session(partition, follow.session),
        last_epoch: follow.last_epoch.map(|epoch| epoch.0),
        end_offset: follow.end_offset.0,
        acked_offset: follow.acked_offset.0,
        purged_offset: follow.purged_offset.map(|offset| offset.0),
        partition_epoch: follow.partition_epoch.0,
        follower_state: encode_follower_state(follow.follower_state),
    }
}

pub(crate) fn decode_follow(message: follower_message::Follow) -> Option<(PartitionId, Follow)> {
    let (partition, session) = decode_session(message.session)?;
    let follow = Follow {
        session,
        partition_epoch: PartitionEpoch(message.partition_epoch),
        last_epoch: message.last_epoch.map(LeaderEpoch),
        end_offset: Offset(message.end_offset),
        acked_offset: Offset(message.acked_offset),
        purged_offset: message.purged_offset.map(Offset),
        follower_state: decode_follower_state(message.follower_state),
    };
    Some((partition, follow))
}

pub(super) fn encode_follower_state(
    state: FollowerState,
) -> Option<follower_message::FollowerState> {
    Some(follower_message::FollowerState {
        log_start_offset: state.log_start_offset.0,
        compacted_offset: state.compacted_offset.0,
        has_readers: state.has_readers,
        first_stored_offset: state.first_stored_offset.0,
    })
}

pub(crate) fn decode_follower_state(
    message: Option<follower_message::FollowerState>,
) -> FollowerState {
    let message = message.unwrap_or_default();
    FollowerState {
        log_start_offset: Offset(message.log_start_offset),
        compacted_offset: Offset(message.compacted_offset),
        has_readers: message.has_readers,
        first_stored_offset: Offset(message.first_stored_offset),
    }
}

pub(crate) fn encode_item(
    partition: PartitionId,
    session: ReplicationSession,
    message: FromLeader,
) -> Item {
    let kind = match message {
        FromLeader::Records { watermarks, batches } => Kind::Records(Records {
            high_watermark: watermarks.high_watermark.0,
            log_start_offset: watermarks.log_start_offset.0,
            compacted_offset: watermarks.compacted_offset.0,
            purged_offset: watermarks.purged_offset.0,
            tiered_offset: watermarks.tiered_offset.0,
            batches,
        }),
        FromLeader::Diverged { epoch, end_offset } => {
            Kind::Diverged(Diverged { epoch: epoch.0, end_offset: end_offset.0 })
        }
        FromLeader::TruncateFullyAndStartAt(offset) => Kind::RestartAt(offset.0),
        FromLeader::TruncateFullyAndStartAfter(history) => {
            Kind::RestartAfter(leader_message::RemoteHistory {
                log_start_offset: history.log_start_offset.0,
                end_offset: history.end_offset.0,
                state: history.state,
            })
        }
    };
    Item { session: encode_session(partition, session), kind: Some(kind) }
}

pub(crate) fn decode_item(item: Item) -> Option<(PartitionId, ReplicationSession, FromLeader)> {
    let (partition, session) = decode_session(item.session)?;
    let message = match item.kind? {
        Kind::Records(records) => {
            let watermarks = LeaderWatermarks {
                high_watermark: Offset(records.high_watermark),
                log_start_offset: Offset(records.log_start_offset),
                compacted_offset: Offset(records.compacted_offset),
                purged_offset: Offset(records.purged_offset),
                tiered_offset: Offset(records.tiered_offset),
            };
            FromLeader::Records { watermarks, batches: records.batches }
        }
        Kind::Diverged(Diverged { epoch, end_offset }) => {
            FromLeader::Diverged { epoch: LeaderEpoch(epoch), end_offset: Offset(end_offset) }
        }
        Kind::RestartAt(offset) => FromLeader::TruncateFullyAndStartAt(Offset(offset)),
        Kind::RestartAfter(history) => FromLeader::TruncateFullyAndStartAfter(RemoteHistory {
            log_start_offset: Offset(history.log_start_offset),
            end_offset: Offset(history.end_offset),
            state: history.state,
        }),
    };
    Some((partition, session, message))
}
