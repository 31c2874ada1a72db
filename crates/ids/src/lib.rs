//! The typed identifiers, counters and times that every part of Millrace shares.

mod ids;
mod time;

pub use ids::{
    BrokerEpoch, BrokerId, ClusterId, Incarnation, LeaderEpoch, MetadataSequence, Offset,
    ParseIdError, PartitionEpoch, PartitionId, Term, TopicId, VolumeId,
};
pub use time::{Moment, Timestamp};
