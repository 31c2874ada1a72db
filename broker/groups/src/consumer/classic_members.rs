//! Members that speak the classic protocol, in a group that has moved on. Each one's generation is
//! its own epoch, and joining again is how it reports what it owns.

use super::{Consumer, Member, Progress};
use crate::classic::has_common_protocol;
use crate::embedded::{CONSUMER, read_subscription, write_assignment};
use crate::step::{GroupContext, Step};
use crate::{
    GroupError, JoinRequest, JoinResponse, MemberIdentity, MemberMetadata, Protocol, SyncRequest,
    SyncResponse,
};

impl Consumer {
    /// `id` is the member's, or the one that it is to have.
    pub(crate) fn join<W>(
        &mut self,
        step: &mut Step<'_, W>,
        id: &str,
        join: JoinRequest,
    ) -> Result<JoinResponse, GroupError> {
        let theirs = self.members.values().filter_map(Member::protocols);
        if join.protocol_type != CONSUMER || !has_common_protocol(&join.protocols, theirs) {
            return Err(GroupError::InconsistentProtocol);
        }
        let Protocol { name: protocol, metadata } = join.protocols[0].clone();
        let subscription = read_subscription(&metadata, step.state)
            .map_err(|_| GroupError::InconsistentProtocol)?;
        let profile = MemberMetadata {
            instance_id: join.instance_id,
            rack: subscription.rack,
            client: join.client,
            topics: subscription.topics,
            rebalance_timeout: join.rebalance_timeout,
            classic: Some((join.session_timeout, join.protocols)),
            ..MemberMetadata::default()
        };
        self.reserve(step, id, &profile)?;
        match (join.member_id.is_empty(), profile.instance_id.as_deref()) {
            (true, None) if join.requires_known_member_id => {
                return Err(GroupError::MemberIdRequired);
            }
            (false, instance @ Some(_)) => _ = self.member(id, instance)?,
            (_, instance) => self.admit(step, id, instance, true)?,
        }
        self.reconcile(step, id, profile, Some(&subscription.owned));
        let member = self.members.get_mut(id).expect("it was just reconciled");
        member.rebalance_end = Some(step.now + join.rebalance_timeout);
        let generation = member.holding.epoch;
        Ok(JoinResponse {
            generation,
            protocol_type: join.protocol_type,
            protocol,
            ..JoinResponse::default()
        })
    }

    pub(crate) fn sync(
        &mut self,
        around: &GroupContext<'_>,
        sync: &SyncRequest<'_>,
    ) -> Result<SyncResponse, GroupError> {
        let group_epoch = self.epoch;
        let member = self.classic_member(around, sync.from)?;
        let Protocol { name, metadata } = member.protocols().expect("it is classic")[0].clone();
        if sync.protocol_type.is_some_and(|it| it != CONSUMER)
            || sync.protocol.is_some_and(|it| it != name)
        {
            return Err(GroupError::InconsistentProtocol);
        } else if group_epoch > member.holding.epoch
            && member.holding.progress != Progress::Revoking
        {
            return Err(member.call_back(around));
        }
        member.rebalance_end = None;
        Ok(SyncResponse {
            protocol_type: sync.protocol_type.map(str::to_owned),
            protocol: sync.protocol.map(str::to_owned),
            assignment: write_assignment(&member.holding.assigned, &metadata, around.state),
        })
    }

    pub(crate) fn classic_heartbeat<W>(
        &mut self,
        step: &mut Step<'_, W>,
        from: MemberIdentity<'_>,
    ) -> Result<(), GroupError> {
        self.classic_member(step, from)?;
        let Member { holding, target, .. } = &self.members[from.member_id];
        let has_news = match holding.progress {
            _ if holding.epoch < self.epoch => true,
            Progress::Settled => false,
            Progress::Revoking => true,
            Progress::Awaiting => {
                !target.difference(&holding.assigned).any(|it| self.held.contains(it))
            }
        };
        if has_news { Err(self.classic_member(step, from)?.call_back(step)) } else { Ok(()) }
    }

    /// An administrator also removes members of the new protocol this way.
    pub(crate) fn classic_leave<W>(
        &mut self,
        step: &mut Step<'_, W>,
        leaving: &[MemberIdentity<'_>],
    ) -> Vec<Result<(), GroupError>> {
        let mut ids = Vec::new();
        let find = |from: &MemberIdentity<'_>| {
            let id = self
                .holder_of(from.instance_id)
                .filter(|_| from.member_id.is_empty())
                .unwrap_or(from.member_id);
            self.member(id, from.instance_id).map(|_| ids.push(id.to_owned()))
        };
        let results = leaving.iter().map(find).collect();
        self.remove(step, &ids, "a member has left");
        results
    }

    fn classic_member(
        &mut self,
        around: &GroupContext<'_>,
        from: MemberIdentity<'_>,
    ) -> Result<&mut Member, GroupError> {
        self.member(from.member_id, from.instance_id)?
            .protocols()
            .ok_or(GroupError::UnknownMemberId)?;
        let member = self.members.get_mut(from.member_id).expect("it was just found");
        if member.holding.epoch != from.epoch {
            return Err(GroupError::IllegalGeneration);
        }
        member.hear(around);
        Ok(member)
    }
}

impl Member {
    pub(super) fn protocols(&self) -> Option<&[Protocol]> {
        self.profile.classic.as_ref().map(|(_, protocols)| &protocols[..])
    }

    fn call_back(&mut self, around: &GroupContext<'_>) -> GroupError {
        self.rebalance_end.get_or_insert(around.now + self.profile.rebalance_timeout);
        GroupError::RebalanceInProgress
    }
}
