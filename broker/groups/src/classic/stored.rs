//! A classic group is one record, written when it becomes stable or empty.

use millrace_ids::Moment;

use super::{Classic, Member, Phase};
use crate::Protocol;
use crate::record::{Key, StoredClassic, StoredMember, Value};
use crate::step::Step;

impl<W> Classic<W> {
    pub(crate) fn store(&self, step: &mut Step<'_, W>) {
        let members = self.members.iter().map(|(id, member)| StoredMember {
            id: id.clone(),
            instance: member.instance.clone(),
            client: member.client.clone(),
            rebalance_timeout: member.rebalance_timeout,
            session_timeout: member.session_timeout,
            metadata: member.metadata(self.protocol.as_deref().unwrap_or_default()).clone(),
            assignment: member.assignment.clone(),
        });
        let stored = StoredClassic {
            protocol_type: self.protocol_type.clone(),
            generation: self.generation,
            protocol: self.protocol.clone(),
            leader: self.leader.clone(),
            since: self.since,
            members: members.collect(),
            assigned_at: self.assigned_at,
        };
        step.write(Key::Classic, Value::Classic(stored));
    }

    /// Every session starts anew.
    pub(crate) fn restore(stored: StoredClassic, now: Moment) -> Classic<W> {
        let StoredClassic {
            protocol_type,
            generation,
            protocol,
            leader,
            since,
            members,
            assigned_at,
        } = stored;
        let phase = if members.is_empty() { Phase::Empty } else { Phase::Stable };
        let members = members.into_iter().map(|stored| {
            let name = protocol.clone().unwrap_or_default();
            let member = Member {
                instance: stored.instance,
                client: stored.client,
                session_timeout: stored.session_timeout,
                rebalance_timeout: stored.rebalance_timeout,
                protocols: vec![Protocol { name, metadata: stored.metadata }],
                assignment: stored.assignment,
                joining: None,
                syncing: None,
                heard: now,
                sync_deadline: None,
            };
            (stored.id, member)
        });
        let members = members.collect();
        Classic {
            phase,
            generation,
            assigned_at,
            protocol_type,
            protocol,
            leader,
            members,
            ..Classic::new(since)
        }
    }
}
