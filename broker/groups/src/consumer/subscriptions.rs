//! Resolves the members' subscriptions, by name and by regular expression, to the topics that
//! exist.

use std::collections::{BTreeMap, BTreeSet};

use millrace_ids::TopicId;
use millrace_metadata::access::{Operation, PrincipalAcls, ResourceKind};
use millrace_metadata::pattern::{self, Regex};
use millrace_metadata::{ClusterState, MetadataPosition, Topic};

use crate::{GroupError, MemberMetadata};

#[derive(Debug, Default)]
pub(super) struct Subscriptions {
    /// A hash of the subscribed topics and their partition counts, which is all that an assignment
    /// depends on besides the members. It is stored, so that after a failover the group is
    /// reassigned only if its topics have changed.
    pub(super) hash: i64,
    /// The position of the cluster state at the last refresh, or `None` if a refresh is due.
    refreshed_at: Option<MetadataPosition>,
    /// The topics that each subscribed regular expression matched at the last refresh.
    matches: BTreeMap<String, BTreeSet<TopicId>>,
    /// The ACLs of the member that sent the last heartbeat, or `None` if it is allowed everything.
    acls: Option<PrincipalAcls>,
    /// The position of the cluster state when `acls` was set.
    acls_position: Option<MetadataPosition>,
}

impl Subscriptions {
    pub(super) fn with_hash(hash: i64) -> Subscriptions {
        Subscriptions { hash, ..Subscriptions::default() }
    }

    /// Sets the ACLs with which regular expressions are resolved. As in Kafka, an expression
    /// matches only the topics that the member whose heartbeat resolves it may describe.
    pub(super) fn set_acls(&mut self, state: &ClusterState, acls: Option<PrincipalAcls>) {
        // A refresh at this position may have used the ACLs of an earlier state, so it must be
        // repeated.
        let is_newer = self.acls_position.replace(state.position()) != Some(state.position());
        if (is_newer && acls.is_some()) || self.acls.is_some() != acls.is_some() {
            self.refreshed_at = None;
        }
        self.acls = acls;
    }

    /// Resolves the subscriptions again, if they or the cluster state have changed. Returns whether
    /// the hash has changed.
    pub(super) fn refresh<'a>(
        &mut self,
        state: &ClusterState,
        members: impl Iterator<Item = &'a MemberMetadata> + Clone,
        have_changed: bool,
    ) -> bool {
        let is_same_state = self.refreshed_at.replace(state.position()) == Some(state.position());
        if is_same_state && !have_changed {
            return false;
        }
        let mut previous_matches = std::mem::take(&mut self.matches);
        for regex in regexes(members.clone()) {
            let matched = previous_matches.remove(regex).filter(|_| is_same_state);
            let is_visible = |topic: &&Topic| {
                let acls = self.acls.as_ref();
                acls.is_none_or(|acls| {
                    acls.allows(Operation::Describe, ResourceKind::Topic, &topic.name)
                })
            };
            let matched = matched.unwrap_or_else(|| {
                matching_topics(state, regex).filter(is_visible).map(|topic| topic.id).collect()
            });
            self.matches.insert(regex.to_owned(), matched);
        }
        let subscribed_names = members.flat_map(|member| &member.topics);
        let named: BTreeSet<_> =
            subscribed_names.filter_map(|name| Some(state.topic_by_name(name)?.id)).collect();
        let topics =
            self.matches.values().chain([&named]).flatten().filter_map(|&id| state.topic(id));
        // Topic ids are random, so mixing them is a good enough hash.
        let hash = topics.fold(0_u64, |hash, topic| {
            let id_bits = (topic.id.0 >> 64) as u64 ^ topic.id.0 as u64;
            (hash.rotate_left(29) ^ id_bits)
                .wrapping_mul(0x9e37_79b9_7f4a_7c15)
                .wrapping_add(topic.partitions.len() as u64)
        });
        let has_changed = self.hash != hash as i64;
        self.hash = hash as i64;
        has_changed
    }

    /// Returns the topics that one member subscribes to. Call it after a refresh.
    pub(super) fn topics_of(
        &self,
        state: &ClusterState,
        member: &MemberMetadata,
    ) -> BTreeSet<TopicId> {
        let named = member.topics.iter().filter_map(|name| Some(state.topic_by_name(name)?.id));
        named.chain(self.matches.get(&member.regex).into_iter().flatten().copied()).collect()
    }
}

/// Returns the names of the topics that any member subscribes to, whatever the ACLs.
pub(super) fn topic_names<'a>(
    state: &'a ClusterState,
    members: impl Iterator<Item = &'a MemberMetadata> + Clone,
) -> BTreeSet<&'a str> {
    let matched =
        regexes(members.clone()).into_iter().flat_map(|regex| matching_topics(state, regex));
    let named = members.flat_map(|member| &member.topics).map(String::as_str);
    named.chain(matched.map(|topic| &*topic.name)).collect()
}

pub(super) fn compile(regex: &str) -> Result<Regex, GroupError> {
    pattern::compile_full_match(regex).map_err(GroupError::InvalidRegex)
}

fn regexes<'a>(members: impl Iterator<Item = &'a MemberMetadata>) -> BTreeSet<&'a str> {
    members.map(|member| &*member.regex).filter(|regex| !regex.is_empty()).collect()
}

fn matching_topics<'a>(
    state: &'a ClusterState,
    regex: &str,
) -> impl Iterator<Item = &'a Topic> + use<'a> {
    let regex = compile(regex).ok();
    let topics = state.topics().map(|topic| &**topic);
    topics.filter(move |topic| {
        regex.as_ref().is_some_and(|regex| regex.is_match(topic.name.as_bytes()))
    })
}
