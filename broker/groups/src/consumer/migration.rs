//! Moving a live group between the protocols. Nobody gives up a partition for the move itself.

use super::{Consumer, Holding};
use crate::classic::Classic;
use crate::embedded::{CONSUMER, read_assignment, read_subscription, write_assignment};
use crate::record::{Key, StoredClassic, StoredEpoch, StoredMember, Value};
use crate::step::Step;
use crate::{GroupError, MemberMetadata};

impl Consumer {
    /// When the first member of the new protocol comes. The caller then drops `classic`.
    pub(crate) fn upgrade<W>(
        step: &mut Step<'_, W>,
        classic: &mut Classic<W>,
    ) -> Result<Consumer, GroupError> {
        let unfit = GroupError::NotFound(
            "the group uses the classic protocol, with members or an assignor that cannot be carried over",
        );
        let (epoch, protocol) =
            (classic.generation, classic.protocol.as_deref().unwrap_or_default());
        let members = classic.members.iter().map(|(id, member)| {
            let subscription = read_subscription(member.metadata(protocol), step.state).ok()?;
            let assigned = read_assignment(&member.assignment, step.state)?;
            let profile = MemberMetadata {
                instance_id: member.instance.clone(),
                rack: subscription.rack,
                client: member.client.clone(),
                topics: subscription.topics,
                rebalance_timeout: member.rebalance_timeout,
                classic: Some((member.session_timeout, member.protocols.clone())),
                ..MemberMetadata::default()
            };
            let holding = Holding {
                epoch,
                previous_epoch: epoch,
                assigned: assigned.clone(),
                ..Holding::default()
            };
            (classic.protocol_type == CONSUMER).then(|| (id.clone(), profile, holding, assigned))
        });
        let members: Vec<_> = members.collect::<Option<_>>().ok_or(unfit)?;
        if members.len() >= step.settings.consumer_max_size {
            return Err(GroupError::MaxSizeReached);
        }
        let epoch = if members.is_empty() { 0 } else { epoch };
        let stored = StoredEpoch { epoch, topics_hash: 0, assigned_at: classic.assigned_at };
        let mut group = Consumer::restore(stored, epoch, members.into_iter(), step);
        group.topics.refresh(step.state, group.members.values().map(|it| &it.profile), true);

        for (id, member) in &mut classic.members {
            member.dismiss(step, id, GroupError::RebalanceInProgress);
        }
        step.erase(Key::Classic);
        group.store_epoch(step);
        step.write(Key::AssignmentEpoch, Value::AssignmentEpoch(epoch));
        group.members.iter().for_each(|(id, member)| member.store(step, id));
        Ok(group)
    }

    pub(crate) fn has_only_classic_members(&self) -> bool {
        !self.is_empty() && self.members.values().all(|member| member.profile.classic.is_some())
    }

    /// When the last member of the new protocol has gone. The others rebalance at once.
    pub(crate) fn downgrade<W>(&self, step: &mut Step<'_, W>) -> Classic<W> {
        let members = self.members.iter().filter_map(|(id, member)| {
            let (session_timeout, protocols) = member.profile.classic.as_ref()?;
            Some(StoredMember {
                id: id.clone(),
                instance: member.profile.instance_id.clone(),
                client: member.profile.client.clone(),
                rebalance_timeout: member.profile.rebalance_timeout,
                session_timeout: *session_timeout,
                metadata: protocols[0].metadata.clone(),
                assignment: write_assignment(
                    &member.holding.assigned,
                    &protocols[0].metadata,
                    step.state,
                ),
            })
        });
        let stored = StoredClassic {
            protocol_type: CONSUMER.to_owned(),
            generation: self.epoch,
            protocol: None,
            leader: self.members.keys().next().cloned(),
            since: step.latest,
            members: members.collect(),
            assigned_at: self.assigned_at,
        };
        let mut classic = Classic::restore(stored, step.now);
        for (member, ours) in classic.members.values_mut().zip(self.members.values()) {
            member.protocols = ours.protocols().expect("all are classic").to_vec();
        }
        classic.protocol = classic.choose_protocol();
        self.erase(step);
        classic.store(step);
        classic.advance(step, true);
        classic
    }
}
