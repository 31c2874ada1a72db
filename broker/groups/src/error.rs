//! Why a group did not do what was asked.

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum GroupError {
    #[error("a group's id has 1 to 1024 bytes")]
    InvalidGroupId,
    #[error("{0}")]
    InvalidRequest(&'static str),
    #[error(
        "the session timeout is outside group.min.session.timeout.ms to group.max.session.timeout.ms"
    )]
    InvalidSessionTimeout,
    #[error("the regular expression cannot be used: {0}")]
    InvalidRegex(String),
    #[error("there is no assignor {0:?}: there are uniform and range")]
    UnsupportedAssignor(String),
    #[error("{0}")]
    NotFound(&'static str),
    #[error("the group has members")]
    NotEmpty,
    #[error("the group has as many members as it may")]
    MaxSizeReached,
    #[error(
        "its partition of __consumer_offsets has 20,000 groups: delete some, or use another id"
    )]
    TooManyGroups,
    #[error(
        "the broker's memory for group state is used up: delete unused groups, or raise the broker's memory limit"
    )]
    OverBudget,
    #[error("the member has no protocol in common with the group")]
    InconsistentProtocol,
    #[error("join again with this member id")]
    MemberIdRequired,
    #[error("the group has no such member")]
    UnknownMemberId,
    #[error("another member has taken this instance id")]
    FencedInstanceId,
    #[error("the member that has this instance id has not left")]
    UnreleasedInstanceId,
    #[error("the generation is not the group's")]
    IllegalGeneration,
    #[error(
        "the member's epoch is {current}, not {stated}: it must give up its partitions and rejoin"
    )]
    FencedMemberEpoch { stated: i32, current: i32 },
    #[error("the member's epoch has moved on")]
    StaleMemberEpoch,
    #[error("a member of this protocol needs version 9 of OffsetCommit, or later")]
    CommitVersionTooOld,
    #[error("the group is rebalancing")]
    RebalanceInProgress,
    #[error("the metadata is longer than offset.metadata.max.bytes")]
    MetadataTooLarge,
    #[error("the offsets, with their names and metadata, take more than 8 MiB")]
    CommitTooLarge,
    #[error("a member of the group is subscribed to the topic")]
    SubscribedToTopic,
}

impl GroupError {
    pub(crate) const NO_GROUP: GroupError = GroupError::NotFound("there is no such group");
    pub(crate) const IS_CLASSIC: GroupError =
        GroupError::NotFound("the group uses the classic protocol");
}
