//! One group: its offsets, and its members under either protocol.

use std::collections::BTreeSet;

use millrace_cluster::{ClusterState, Moment, Timestamp};

use crate::classic::{Classic, Phase};
use crate::consumer::Consumer;
use crate::embedded::CONSUMER;
use crate::offsets::Offsets;
use crate::record::Key;
use crate::step::Step;
use crate::{Answer, Beat, Committed, GroupError, Heartbeat, Join, Listed, Named, Sender};

#[derive(Debug)]
pub(crate) struct Group<W> {
    pub(crate) members: Members<W>,
    pub(crate) offsets: Offsets,
    /// Its place among the shard's timers.
    pub(crate) timer: Option<Moment>,
}

#[derive(Debug)]
pub(crate) enum Members<W> {
    Classic(Classic<W>),
    Consumer(Consumer),
}

impl<W> Group<W> {
    pub(crate) fn new(members: Members<W>) -> Group<W> {
        Group { members, offsets: Offsets::default(), timer: None }
    }

    pub(crate) fn is_empty(&self) -> bool {
        match &self.members {
            Members::Classic(classic) => classic.phase == Phase::Empty,
            Members::Consumer(consumer) => consumer.is_empty(),
        }
    }

    pub(crate) fn listed(&self, id: &str) -> Listed {
        let (protocol_type, state, kind) = match &self.members {
            Members::Classic(it) => (&*it.protocol_type, it.state(), "classic"),
            Members::Consumer(it) => (CONSUMER, it.state(), "consumer"),
        };
        Listed { id: id.to_owned(), protocol_type: protocol_type.to_owned(), state, kind }
    }

    pub(crate) fn join(&mut self, step: &mut Step<'_, W>, join: Join, waiter: W) {
        match &mut self.members {
            Members::Classic(classic) => classic.join(step, join, waiter),
            Members::Consumer(consumer) if !consumer.is_empty() => {
                let is_new = join.member.is_empty();
                let id = if is_new { join.nonce.clone() } else { join.member.clone() };
                let joined = consumer.join(step, &id, join);
                let is_told = matches!(joined, Ok(_) | Err(GroupError::MemberIdRequired));
                step.answer(waiter, Answer::Join(if is_told { id } else { String::new() }, joined));
            }
            Members::Consumer(_) if !join.member.is_empty() => {
                step.refuse_join(waiter, &join.member, GroupError::UnknownMember);
            }
            Members::Consumer(consumer) => {
                consumer.erase(step);
                let mut classic = Classic::new(step.wall);
                classic.store(step);
                classic.join(step, join, waiter);
                self.members = Members::Classic(classic);
            }
        }
    }

    pub(crate) fn consumer_heartbeat(
        &mut self,
        step: &mut Step<'_, W>,
        beat: Heartbeat,
    ) -> Result<Beat, GroupError> {
        if let Members::Classic(classic) = &mut self.members
            && beat.is_joining()
        {
            self.members = Members::Consumer(Consumer::upgrade(step, classic)?);
        }
        match &mut self.members {
            Members::Classic(_) => Err(GroupError::IS_CLASSIC),
            Members::Consumer(consumer) => consumer.heartbeat(step, beat),
        }
    }

    pub(crate) fn check_commit(
        &mut self,
        now: Moment,
        from: Sender<'_>,
        can_state_epoch: bool,
        offsets: &[(Named, Committed)],
    ) -> Result<(), GroupError> {
        match &mut self.members {
            Members::Classic(classic) => classic.check_commit(now, from),
            Members::Consumer(consumer) if from.epoch < 0 && consumer.is_empty() => Ok(()),
            Members::Consumer(consumer) => consumer.check_commit(from, can_state_epoch, offsets),
        }
    }

    /// KIP-447. A producer that names no member is fenced by its transactional id alone.
    pub(crate) fn check_transactional_commit(
        &self,
        from: Sender<'_>,
        offsets: &[(Named, Committed)],
    ) -> Result<(), GroupError> {
        let is_anonymous = from.member.is_empty() && from.instance.is_none();
        match &self.members {
            _ if from.epoch < 0 && (is_anonymous || self.is_empty()) => Ok(()),
            Members::Classic(classic) => classic.check_sender(from),
            Members::Consumer(consumer) => match consumer.check_commit(from, true, offsets) {
                Err(GroupError::StaleEpoch) => Err(GroupError::IllegalGeneration),
                checked => checked,
            },
        }
    }

    pub(crate) fn delete_offsets(
        &mut self,
        step: &mut Step<'_, W>,
        asked: &[Named],
    ) -> Result<Vec<Result<(), GroupError>>, GroupError> {
        if matches!(&self.members, Members::Classic(it) if it.protocol_type != CONSUMER)
            && !self.is_empty()
        {
            return Err(GroupError::NotEmpty);
        }
        let subscribed = self.members.subscribed_topics(step.state);
        let delete = |partition: &Named| {
            if subscribed.as_ref().is_none_or(|topics| topics.contains(&*partition.0)) {
                return Err(GroupError::Subscribed);
            } else if self.offsets.put(partition.clone(), None, None) {
                step.erase(Key::Offset(&partition.0, partition.1));
            }
            Ok(())
        };
        Ok(asked.iter().map(delete).collect())
    }

    /// Drops the offsets of deleted topics, and those that nobody has needed for long (KIP-211,
    /// KIP-496). Returns whether anything is left of the group.
    pub(crate) fn expire(&mut self, step: &mut Step<'_, W>) -> bool {
        let (state, now) = (step.state, step.wall);
        let retention_ms = step.settings.offsets_retention.as_millis() as i64;
        let subscribed = self.members.subscribed_topics(state);
        let (idle_since, is_awaiting) = match &self.members {
            Members::Classic(it) => {
                ((it.phase == Phase::Empty).then_some(it.since), it.has_invited())
            }
            Members::Consumer(it) => (it.emptied_at, false),
        };
        self.offsets.delete_if(step, |partition, committed| {
            let last_needed = committed.at.max(idle_since.unwrap_or(committed.at));
            let expires =
                committed.expires.unwrap_or(Timestamp(last_needed.0.saturating_add(retention_ms)));
            let is_unread =
                subscribed.as_ref().is_some_and(|topics| !topics.contains(&*partition.0));
            committed.is_orphaned(partition, state) || (is_unread && expires <= now)
        });
        !self.is_empty() || is_awaiting || !self.offsets.is_empty()
    }

    pub(crate) fn erase(mut self, step: &mut Step<'_, W>) {
        for ((topic, index), _) in std::mem::take(&mut self.offsets.pending) {
            step.erase(Key::Offset(&topic, index));
        }
        self.offsets.delete_if(step, |_, _| true);
        match &self.members {
            Members::Classic(_) => step.erase(Key::Classic),
            Members::Consumer(consumer) => consumer.erase(step),
        }
    }

    pub(crate) fn handle_timer(&mut self, step: &mut Step<'_, W>) {
        match &mut self.members {
            Members::Classic(classic) => classic.handle_timer(step),
            Members::Consumer(consumer) => consumer.handle_timer(step),
        }
    }

    /// Ends each step, and says when the group is next to be woken.
    pub(crate) fn settle(&mut self, step: &mut Step<'_, W>) -> Option<Moment> {
        if let Members::Consumer(consumer) = &self.members
            && consumer.has_only_classic_members()
        {
            self.members = Members::Classic(consumer.downgrade(step));
        }
        match &self.members {
            Members::Classic(classic) => classic.next_deadline(),
            Members::Consumer(consumer) => consumer.next_deadline(),
        }
    }
}

impl<W> Members<W> {
    /// `None` if it cannot be known.
    fn subscribed_topics<'a>(&'a self, state: &'a ClusterState) -> Option<BTreeSet<&'a str>> {
        match self {
            Members::Classic(classic) => classic.subscribed_topics(),
            Members::Consumer(consumer) => Some(consumer.subscribed_topics(state)),
        }
    }
}
