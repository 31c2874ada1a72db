//! The stored form of a classic group: one record, which is written when the group becomes stable
//! or empty.

use millrace_ids::Moment;

use super::{ClassicGroup, ClassicState, Member};
use crate::Protocol;
use crate::record::{Key, StoredClassicGroup, StoredMember, Value};
use crate::update::GroupUpdate;

impl<W> ClassicGroup<W> {
    pub(crate) fn store(&self, update: &mut GroupUpdate<'_, W>) {
        let members = self.members.iter().map(|(id, member)| StoredMember {
            id: id.clone(),
            instance_id: member.instance_id.clone(),
            client: member.client.clone(),
            rebalance_timeout: member.rebalance_timeout,
            session_timeout: member.session_timeout,
            metadata: member.metadata(self.protocol.as_deref().unwrap_or_default()).clone(),
            assignment: member.assignment.clone(),
        });
        let stored = StoredClassicGroup {
            protocol_type: self.protocol_type.clone(),
            generation: self.generation,
            protocol: self.protocol.clone(),
            leader: self.leader.clone(),
            state_timestamp: self.state_timestamp,
            members: members.collect(),
            assigned_at: self.assigned_at,
        };
        update.write(Key::ClassicGroup, Value::ClassicGroup(stored));
    }

    /// Rebuilds a group from its record. Every member's session starts again at `now`.
    pub(crate) fn restore(stored: StoredClassicGroup, now: Moment) -> ClassicGroup<W> {
        let StoredClassicGroup {
            protocol_type,
            generation,
            protocol,
            leader,
            state_timestamp,
            members,
            assigned_at,
        } = stored;
        let state = if members.is_empty() { ClassicState::Empty } else { ClassicState::Stable };
        let members = members.into_iter().map(|stored| {
            let name = protocol.clone().unwrap_or_default();
            let member = Member {
                instance_id: stored.instance_id,
                client: stored.client,
                session_timeout: stored.session_timeout,
                rebalance_timeout: stored.rebalance_timeout,
                protocols: vec![Protocol { name, metadata: stored.metadata }],
                assignment: stored.assignment,
                awaiting_join: None,
                awaiting_sync: None,
                last_heartbeat: now,
                sync_deadline: None,
            };
            (stored.id, member)
        });
        let members = members.collect();
        ClassicGroup {
            state,
            generation,
            assigned_at,
            protocol_type,
            protocol,
            leader,
            members,
            ..ClassicGroup::new(state_timestamp)
        }
    }
}
