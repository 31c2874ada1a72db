//! From subscriptions to the topics that exist.

use std::collections::{BTreeMap, BTreeSet};

use millrace_ids::TopicId;
use millrace_metadata::access::{Operation, PrincipalAcls, ResourceKind};
use millrace_metadata::pattern::{self, Regex};
use millrace_metadata::{ClusterState, MetadataPosition, Topic};

use crate::{GroupError, MemberMetadata};

#[derive(Debug, Default)]
pub(super) struct Topics {
    /// Of all that an assignment depends on besides the members. It is stored, so that a broker that
    /// takes the group over assigns anew only if it must.
    pub(super) hash: i64,
    seen: Option<MetadataPosition>,
    matches: BTreeMap<String, BTreeSet<TopicId>>,
    /// Of the member that spoke last.
    grants: Option<PrincipalAcls>,
    granted_at: Option<MetadataPosition>,
}

impl Topics {
    pub(super) fn with_hash(hash: i64) -> Topics {
        Topics { hash, ..Topics::default() }
    }

    /// As in Kafka, a regular expression matches only what the member who has it resolved may describe.
    pub(super) fn see_with(&mut self, state: &ClusterState, grants: Option<PrincipalAcls>) {
        // The matches may have been renewed since, with the rights of an earlier state.
        let is_newer = self.granted_at.replace(state.position()) != Some(state.position());
        if (is_newer && grants.is_some()) || self.grants.is_some() != grants.is_some() {
            self.seen = None;
        }
        self.grants = grants;
    }

    /// Returns whether the hash has changed.
    pub(super) fn refresh<'a>(
        &mut self,
        state: &ClusterState,
        profiles: impl Iterator<Item = &'a MemberMetadata> + Clone,
        have_changed: bool,
    ) -> bool {
        let is_same_state = self.seen.replace(state.position()) == Some(state.position());
        if is_same_state && !have_changed {
            return false;
        }
        let mut known = std::mem::take(&mut self.matches);
        for regex in regexes(profiles.clone()) {
            let matched = known.remove(regex).filter(|_| is_same_state);
            let is_visible = |topic: &&Topic| {
                let grants = self.grants.as_ref();
                grants.is_none_or(|it| {
                    it.allows(Operation::Describe, ResourceKind::Topic, &topic.name)
                })
            };
            let matched = matched.unwrap_or_else(|| {
                matching(state, regex).filter(is_visible).map(|it| it.id).collect()
            });
            self.matches.insert(regex.to_owned(), matched);
        }
        let named = profiles.flat_map(|it| &it.topics).filter_map(|name| state.topic_by_name(name));
        let named: BTreeSet<_> = named.map(|topic| topic.id).collect();
        let topics =
            self.matches.values().chain([&named]).flatten().filter_map(|&id| state.topic(id));
        // Topic ids are random, so mixing them is hash enough.
        let hash = topics.fold(0_u64, |hash, topic| {
            let own = (topic.id.0 >> 64) as u64 ^ topic.id.0 as u64;
            (hash.rotate_left(29) ^ own)
                .wrapping_mul(0x9e37_79b9_7f4a_7c15)
                .wrapping_add(topic.partitions.len() as u64)
        });
        std::mem::replace(&mut self.hash, hash as i64) != self.hash
    }

    /// After a refresh.
    pub(super) fn of(&self, state: &ClusterState, profile: &MemberMetadata) -> BTreeSet<TopicId> {
        let named = profile.topics.iter().filter_map(|name| Some(state.topic_by_name(name)?.id));
        named.chain(self.matches.get(&profile.regex).into_iter().flatten().copied()).collect()
    }
}

pub(super) fn names<'a>(
    state: &'a ClusterState,
    profiles: impl Iterator<Item = &'a MemberMetadata> + Clone,
) -> BTreeSet<&'a str> {
    let matched = regexes(profiles.clone()).into_iter().flat_map(|regex| matching(state, regex));
    let named = profiles.flat_map(|it| &it.topics).map(String::as_str);
    named.chain(matched.map(|topic| &*topic.name)).collect()
}

pub(super) fn compile(regex: &str) -> Result<Regex, GroupError> {
    pattern::compile_full_match(regex).map_err(GroupError::InvalidRegex)
}

fn regexes<'a>(profiles: impl Iterator<Item = &'a MemberMetadata>) -> BTreeSet<&'a str> {
    profiles.map(|profile| &*profile.regex).filter(|regex| !regex.is_empty()).collect()
}

fn matching<'a>(state: &'a ClusterState, regex: &str) -> impl Iterator<Item = &'a Topic> + use<'a> {
    let regex = compile(regex).ok();
    let topics = state.topics().map(|topic| &**topic);
    topics.filter(move |topic| regex.as_ref().is_some_and(|it| it.is_match(topic.name.as_bytes())))
}
