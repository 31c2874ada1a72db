//! The reasons why the group coordinator rejects a request.

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum GroupError {
    #[error("a group id must have 1 to 1024 bytes")]
    InvalidGroupId,
    #[error("{0}")]
    InvalidRequest(&'static str),
    #[error(
        "the session timeout must be between group.min.session.timeout.ms and group.max.session.timeout.ms"
    )]
    InvalidSessionTimeout,
    #[error("the regular expression cannot be used: {0}")]
    InvalidRegex(String),
    #[error("the assignor {0:?} is not supported: use uniform or range")]
    UnsupportedAssignor(String),
    #[error("{0}")]
    NotFound(&'static str),
    #[error("the group has members")]
    NotEmpty,
    #[error("the group has reached its maximum size")]
    MaxSizeReached,
    #[error(
        "the group's partition of __consumer_offsets has 20,000 groups: delete some, or use another id"
    )]
    TooManyGroups,
    #[error(
        "the broker's memory for group state is used up: delete unused groups, or raise the broker's memory limit"
    )]
    OverBudget,
    #[error("the member has no protocol in common with the group")]
    InconsistentProtocol,
    #[error("the member must join again with the member id from this response")]
    MemberIdRequired,
    #[error("the group has no such member")]
    UnknownMemberId,
    /// The sender takes itself for a member, although its epoch is 0. librdkafka would take
    /// `InvalidRequest` for fatal, whereas the error for an unknown member makes it join properly.
    #[error(
        "a joining member must send its rebalance timeout and an empty list of owned partitions"
    )]
    IncompleteJoin,
    #[error("another member has taken over this instance id")]
    FencedInstanceId,
    #[error("the member that has this instance id has not left")]
    UnreleasedInstanceId,
    #[error("the generation is not the group's current generation")]
    IllegalGeneration,
    #[error(
        "the member's epoch is {current}, not {stated}: it must give up its partitions and rejoin"
    )]
    FencedMemberEpoch { stated: i32, current: i32 },
    #[error("the member epoch is stale")]
    StaleMemberEpoch,
    #[error("a member that uses the consumer protocol needs version 9 of OffsetCommit, or later")]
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
