//! Members that use the classic protocol in a consumer group, during an upgrade or a downgrade. The
//! generation of such a member is its member epoch, and it reports its owned partitions by
//! rejoining.

use super::{ConsumerGroup, Member};
use crate::classic::has_common_protocol;
use crate::consumer_protocol::{CONSUMER_PROTOCOL_TYPE, read_subscription, write_assignment};
use crate::reconciliation::MemberState;
use crate::update::{GroupContext, GroupUpdate};
use crate::{
    GroupError, JoinRequest, JoinResponse, MemberIdentity, MemberMetadata, Protocol, SyncRequest,
    SyncResponse,
};

impl ConsumerGroup {
    /// Handles JoinGroup. `id` is the member's id, or the id that a new member is given.
    pub(crate) fn join<W>(
        &mut self,
        update: &mut GroupUpdate<'_, W>,
        id: &str,
        join: JoinRequest,
    ) -> Result<JoinResponse, GroupError> {
        let members_protocols = self.members.values().filter_map(Member::protocols);
        if join.protocol_type != CONSUMER_PROTOCOL_TYPE
            || !has_common_protocol(&join.protocols, members_protocols)
        {
            return Err(GroupError::InconsistentProtocol);
        }
        let protocol = join.protocols[0].name.clone();
        let subscription = read_subscription(&join.protocols[0].metadata, update.state)
            .map_err(|_| GroupError::InconsistentProtocol)?;
        let metadata = MemberMetadata {
            instance_id: join.instance_id,
            rack: subscription.rack,
            client: join.client,
            topics: subscription.topics,
            rebalance_timeout: join.rebalance_timeout,
            classic: Some((join.session_timeout, join.protocols)),
            ..MemberMetadata::default()
        };
        self.reserve(update, id, &metadata)?;
        match (join.member_id.is_empty(), metadata.instance_id.as_deref()) {
            (true, None) if join.requires_known_member_id => {
                return Err(GroupError::MemberIdRequired);
            }
            (false, instance_id @ Some(_)) => _ = self.member(id, instance_id)?,
            (_, instance_id) => self.admit(update, id, instance_id, true)?,
        }
        self.reconcile(update, id, metadata, Some(&subscription.owned));
        let member = self.members.get_mut(id).expect("the member was just reconciled");
        member.rebalance_deadline = Some(update.now + join.rebalance_timeout);
        let generation = member.current.epoch;
        Ok(JoinResponse {
            generation,
            protocol_type: join.protocol_type,
            protocol,
            ..JoinResponse::default()
        })
    }

    /// Handles SyncGroup, which returns the member's current assignment.
    pub(crate) fn sync(
        &mut self,
        context: &GroupContext<'_>,
        sync: &SyncRequest<'_>,
    ) -> Result<SyncResponse, GroupError> {
        let group_epoch = self.epoch;
        let member = self.classic_member(context, sync.from)?;
        let Protocol { name, metadata } =
            member.protocols().expect("the member is classic")[0].clone();
        if sync.protocol_type.is_some_and(|protocol_type| protocol_type != CONSUMER_PROTOCOL_TYPE)
            || sync.protocol.is_some_and(|protocol| protocol != name)
        {
            return Err(GroupError::InconsistentProtocol);
        }
        if group_epoch > member.current.epoch
            && member.current.state != MemberState::UnrevokedPartitions
        {
            return Err(member.require_rejoin(context));
        }
        member.rebalance_deadline = None;
        Ok(SyncResponse {
            protocol_type: sync.protocol_type.map(str::to_owned),
            protocol: sync.protocol.map(str::to_owned),
            assignment: write_assignment(&member.current.assigned, &metadata, context.state),
        })
    }

    /// Handles Heartbeat. It returns `RebalanceInProgress` when the member must rejoin to continue
    /// its reconciliation.
    pub(crate) fn classic_heartbeat<W>(
        &mut self,
        update: &mut GroupUpdate<'_, W>,
        from: MemberIdentity<'_>,
    ) -> Result<(), GroupError> {
        self.classic_member(update, from)?;
        let Member { current, target, .. } = &self.members[from.member_id];
        let must_rejoin = match current.state {
            _ if current.epoch < self.epoch => true,
            MemberState::Stable => false,
            MemberState::UnrevokedPartitions => true,
            MemberState::UnreleasedPartitions => !target
                .difference(&current.assigned)
                .any(|partition| self.owners.contains(partition)),
        };
        if must_rejoin {
            return Err(self.classic_member(update, from)?.require_rejoin(update));
        }
        Ok(())
    }

    /// Handles LeaveGroup. An administrator also uses it to remove members that use the consumer
    /// protocol.
    pub(crate) fn classic_leave<W>(
        &mut self,
        update: &mut GroupUpdate<'_, W>,
        leaving: &[MemberIdentity<'_>],
    ) -> Vec<Result<(), GroupError>> {
        let mut ids = Vec::new();
        let find = |from: &MemberIdentity<'_>| {
            let by_instance =
                self.static_member_id(from.instance_id).filter(|_| from.member_id.is_empty());
            let id = by_instance.unwrap_or(from.member_id);
            self.member(id, from.instance_id)?;
            ids.push(id.to_owned());
            Ok(())
        };
        let results = leaving.iter().map(find).collect();
        self.remove(update, &ids, "a member has left");
        results
    }

    /// Returns the classic member that sent a request, and renews its session.
    fn classic_member(
        &mut self,
        context: &GroupContext<'_>,
        from: MemberIdentity<'_>,
    ) -> Result<&mut Member, GroupError> {
        if self.member(from.member_id, from.instance_id)?.protocols().is_none() {
            return Err(GroupError::UnknownMemberId);
        }
        let member = self.members.get_mut(from.member_id).expect("the member was just found");
        if member.current.epoch != from.epoch {
            return Err(GroupError::IllegalGeneration);
        }
        member.renew_session(context);
        Ok(member)
    }
}

impl Member {
    /// Returns the member's protocols, or `None` if it uses the consumer protocol.
    pub(super) fn protocols(&self) -> Option<&[Protocol]> {
        self.metadata.classic.as_ref().map(|(_, protocols)| &protocols[..])
    }

    /// Starts the member's rebalance timeout, and returns the error that makes it rejoin.
    fn require_rejoin(&mut self, context: &GroupContext<'_>) -> GroupError {
        self.rebalance_deadline.get_or_insert(context.now + self.metadata.rebalance_timeout);
        GroupError::RebalanceInProgress
    }
}
