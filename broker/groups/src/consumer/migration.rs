//! Online migration of a group between the classic protocol and the consumer protocol. No member
//! has to revoke a partition for the migration itself.

use super::ConsumerGroup;
use crate::classic::ClassicGroup;
use crate::consumer_protocol::{
    CONSUMER_PROTOCOL_TYPE, read_assignment, read_subscription, write_assignment,
};
use crate::reconciliation::CurrentAssignment;
use crate::record::{Key, StoredClassicGroup, StoredEpoch, StoredMember, Value};
use crate::update::GroupUpdate;
use crate::{GroupError, MemberMetadata};

impl ConsumerGroup {
    /// Converts a classic group when the first member that uses the consumer protocol joins. The
    /// caller then drops `classic`.
    pub(crate) fn upgrade<W>(
        update: &mut GroupUpdate<'_, W>,
        classic: &mut ClassicGroup<W>,
    ) -> Result<ConsumerGroup, GroupError> {
        let not_upgradable = GroupError::NotFound(
            "the group uses the classic protocol, with members or an assignor that cannot be upgraded",
        );
        let epoch = classic.generation;
        let protocol = classic.protocol.as_deref().unwrap_or_default();
        let members = classic.members.iter().map(|(id, member)| {
            if classic.protocol_type != CONSUMER_PROTOCOL_TYPE {
                return None;
            }
            let subscription = read_subscription(member.metadata(protocol), update.state).ok()?;
            let assigned = read_assignment(&member.assignment, update.state)?;
            let metadata = MemberMetadata {
                instance_id: member.instance_id.clone(),
                rack: subscription.rack,
                client: member.client.clone(),
                topics: subscription.topics,
                rebalance_timeout: member.rebalance_timeout,
                classic: Some((member.session_timeout, member.protocols.clone())),
                ..MemberMetadata::default()
            };
            let current = CurrentAssignment {
                epoch,
                previous_epoch: epoch,
                assigned: assigned.clone(),
                ..CurrentAssignment::default()
            };
            Some((id.clone(), metadata, current, assigned))
        });
        let members: Vec<_> = members.collect::<Option<_>>().ok_or(not_upgradable)?;
        if members.len() >= update.settings.consumer_max_size {
            return Err(GroupError::MaxSizeReached);
        }
        let epoch = if members.is_empty() { 0 } else { epoch };
        let stored = StoredEpoch { epoch, topics_hash: 0, assigned_at: classic.assigned_at };
        let mut group = ConsumerGroup::restore(stored, epoch, members.into_iter(), update);
        group.subscriptions.refresh(
            update.state,
            group.members.values().map(|member| &member.metadata),
            true,
        );

        for (id, member) in &mut classic.members {
            member.fail_waiting_requests(update, id, GroupError::RebalanceInProgress);
        }
        update.write_tombstone(Key::ClassicGroup);
        group.store_epoch(update);
        update.write(Key::AssignmentEpoch, Value::AssignmentEpoch(epoch));
        for (id, member) in &group.members {
            member.store(update, id);
        }
        Ok(group)
    }

    pub(crate) fn has_only_classic_members(&self) -> bool {
        !self.is_empty() && self.members.values().all(|member| member.metadata.classic.is_some())
    }

    /// Converts the group to a classic group after the last member that uses the consumer protocol
    /// has left. The remaining members rebalance at once.
    pub(crate) fn downgrade<W>(&self, update: &mut GroupUpdate<'_, W>) -> ClassicGroup<W> {
        let members = self.members.iter().filter_map(|(id, member)| {
            let (session_timeout, protocols) = member.metadata.classic.as_ref()?;
            Some(StoredMember {
                id: id.clone(),
                instance_id: member.metadata.instance_id.clone(),
                client: member.metadata.client.clone(),
                rebalance_timeout: member.metadata.rebalance_timeout,
                session_timeout: *session_timeout,
                metadata: protocols[0].metadata.clone(),
                assignment: write_assignment(
                    &member.current.assigned,
                    &protocols[0].metadata,
                    update.state,
                ),
            })
        });
        let stored = StoredClassicGroup {
            protocol_type: CONSUMER_PROTOCOL_TYPE.to_owned(),
            generation: self.epoch,
            protocol: None,
            leader: self.members.keys().next().cloned(),
            state_timestamp: update.latest,
            members: members.collect(),
            assigned_at: self.assigned_at,
        };
        let mut classic = ClassicGroup::restore(stored, update.now);
        for (member, source) in classic.members.values_mut().zip(self.members.values()) {
            member.protocols = source.protocols().expect("every member is classic").to_vec();
        }
        classic.protocol = classic.select_protocol();
        self.write_tombstones(update);
        classic.store(update);
        classic.advance_rebalance(update, true);
        classic
    }
}
