//! The records of `__consumer_offsets`. They have Kafka's formats, because lag monitors read them.

mod primitives;
mod read;
mod write;

use std::time::Duration;

use bytes::Bytes;
use millrace_ids::{LeaderEpoch, MetadataSequence, Timestamp};
use millrace_metadata::FormatLevel;

pub(crate) use primitives::{Malformed, Reader, Writer};
pub(crate) use read::*;

use crate::reconciliation::CurrentAssignment;
use crate::{ClientInfo, MemberMetadata, OffsetAndMetadata, Partitions};

/// The reason why a stored record cannot be read. The broker must then not serve the record's
/// partition.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum RecordError {
    #[error("the record is of kind {0}, which this release does not know")]
    UnknownKind(i16),
    #[error("the record's value has version {0}, which this release does not know")]
    UnknownVersion(i16),
    #[error("the record is malformed")]
    Malformed,
}

impl From<Malformed> for RecordError {
    fn from(_: Malformed) -> RecordError {
        RecordError::Malformed
    }
}

/// A record to append. A record without a value is a tombstone.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CoordinatorRecord {
    pub key: Vec<u8>,
    pub value: Option<Vec<u8>>,
}

/// The key of a record, without the group id. Each variant names Kafka's record type.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Key<'a> {
    /// `OffsetCommit`, for a topic name and a partition index.
    Offset(&'a str, i32),
    /// `GroupMetadata`, which holds a whole classic group.
    ClassicGroup,
    /// `ConsumerGroupMetadata`.
    GroupEpoch,
    /// `ConsumerGroupMemberMetadata`, for a member id.
    MemberMetadata(&'a str),
    /// `ConsumerGroupTargetAssignmentMetadata`.
    AssignmentEpoch,
    /// `ConsumerGroupTargetAssignmentMember`, for a member id.
    TargetAssignment(&'a str),
    /// `ConsumerGroupCurrentMemberAssignment`, for a member id.
    CurrentAssignment(&'a str),
}

/// The value for the [`Key`] of the same name.
#[derive(Debug)]
pub(crate) enum Value<'a> {
    Offset(&'a StoredOffset),
    ClassicGroup(StoredClassicGroup),
    GroupEpoch(StoredEpoch),
    MemberMetadata(&'a MemberMetadata),
    AssignmentEpoch(i32),
    TargetAssignment(&'a Partitions),
    CurrentAssignment(&'a CurrentAssignment),
}

/// The value of an offset commit record.
#[derive(Clone, Debug)]
pub(crate) struct StoredOffset {
    pub(crate) committed: OffsetAndMetadata,
    /// The leader epoch of the partition's last truncation that the offset takes into account. Only
    /// later truncations can rewind the offset.
    pub(crate) truncation_epoch: Option<LeaderEpoch>,
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct StoredEpoch {
    pub(crate) epoch: i32,
    pub(crate) topics_hash: i64,
    pub(crate) assigned_at: MetadataSequence,
}

#[derive(Debug)]
pub(crate) struct StoredClassicGroup {
    pub(crate) protocol_type: String,
    pub(crate) generation: i32,
    pub(crate) protocol: Option<String>,
    pub(crate) leader: Option<String>,
    pub(crate) state_timestamp: Timestamp,
    pub(crate) members: Vec<StoredMember>,
    pub(crate) assigned_at: MetadataSequence,
}

#[derive(Debug)]
pub(crate) struct StoredMember {
    pub(crate) id: String,
    pub(crate) instance_id: Option<String>,
    pub(crate) client: ClientInfo,
    pub(crate) rebalance_timeout: Duration,
    pub(crate) session_timeout: Duration,
    pub(crate) metadata: Bytes,
    pub(crate) assignment: Bytes,
}

impl Key<'_> {
    /// The format level that a cluster needs before it may store a record of this kind.
    pub(crate) fn min_level(self) -> FormatLevel {
        match self {
            Key::Offset(..)
            | Key::ClassicGroup
            | Key::GroupEpoch
            | Key::MemberMetadata(_)
            | Key::AssignmentEpoch
            | Key::TargetAssignment(_)
            | Key::CurrentAssignment(_) => FormatLevel::V1,
        }
    }
}
