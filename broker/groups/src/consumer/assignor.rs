//! The server-side assignors, which distribute partitions among the members that subscribe to their
//! topics. They identify a member by its index in the list of subscribers.

use std::collections::{BTreeMap, BTreeSet};

use millrace_ids::{PartitionId, TopicId};
use millrace_metadata::ClusterState;

use crate::{GroupError, Partitions};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Assignor {
    /// Gives the members equal numbers of partitions, and moves as few partitions as it can.
    Uniform,
    /// Gives each member a contiguous range of each topic. Topics with the same partition count are
    /// split alike, which stream joins rely on.
    Range,
}

/// What an assignor knows about one member.
pub(super) struct Subscriber<'a> {
    /// The topics that the member subscribes to.
    pub(super) topics: BTreeSet<TopicId>,
    /// The member's target in the previous assignment epoch.
    pub(super) previous_target: &'a Partitions,
}

/// A topic that at least one member subscribes to.
struct SubscribedTopic {
    partitions: Vec<PartitionId>,
    /// The members that subscribe to the topic.
    ///
    /// Invariant: there is at least one.
    members: Vec<usize>,
}

/// The targets that the uniform assignor is building.
struct UniformAssignment {
    /// The target of each member.
    targets: Vec<Partitions>,
    /// Each member's partition count and index, the least loaded member first.
    ///
    /// Invariant: it has exactly one entry for each of `targets`.
    by_load: BTreeSet<(usize, usize)>,
}

impl Assignor {
    pub(super) fn named(name: &str) -> Result<Assignor, GroupError> {
        let mut assignors = [Assignor::Uniform, Assignor::Range].into_iter();
        let found = assignors.find(|assignor| assignor.name() == name);
        found.ok_or_else(|| GroupError::UnsupportedAssignor(name.to_owned()))
    }

    pub(super) fn name(self) -> &'static str {
        match self {
            Assignor::Uniform => "uniform",
            Assignor::Range => "range",
        }
    }

    /// Returns the target of each subscriber. Every partition of a subscribed topic is in exactly
    /// one target.
    pub(super) fn assign(
        self,
        state: &ClusterState,
        subscribers: &[Subscriber<'_>],
    ) -> Vec<Partitions> {
        let topics = subscribed_topics(state, subscribers);
        let partition_count = topics.iter().map(|topic| topic.partitions.len()).sum();
        let targets = match self {
            Assignor::Uniform => assign_uniformly(state, topics, subscribers),
            Assignor::Range => assign_ranges(topics, subscribers.len()),
        };
        check_invariants(&targets, partition_count);
        targets
    }
}

/// Checks, in debug builds, that each of the subscribed partitions is in exactly one target.
fn check_invariants(targets: &[Partitions], partition_count: usize) {
    let assigned = targets.iter().flatten();
    debug_assert_eq!(
        BTreeSet::from_iter(assigned.clone()).len(),
        partition_count,
        "a partition is in no target"
    );
    debug_assert_eq!(assigned.count(), partition_count, "a partition is in two targets");
}

fn subscribed_topics(state: &ClusterState, subscribers: &[Subscriber<'_>]) -> Vec<SubscribedTopic> {
    let mut members_by_topic = BTreeMap::<TopicId, Vec<usize>>::new();
    for (member, subscriber) in subscribers.iter().enumerate() {
        for &topic in &subscriber.topics {
            members_by_topic.entry(topic).or_default().push(member);
        }
    }
    let topics = members_by_topic.into_iter().filter_map(|(id, members)| {
        let partitions = state.topic(id)?.partitions_by_id().map(|(id, _)| id).collect();
        Some(SubscribedTopic { partitions, members })
    });
    topics.collect()
}

fn assign_ranges(topics: Vec<SubscribedTopic>, member_count: usize) -> Vec<Partitions> {
    let mut targets = vec![Partitions::new(); member_count];
    for SubscribedTopic { partitions, members } in topics {
        let quota = partitions.len() / members.len();
        let members_with_extra = partitions.len() % members.len();
        let mut unassigned = partitions.into_iter();
        for (rank, member) in members.into_iter().enumerate() {
            let count = quota + usize::from(rank < members_with_extra);
            targets[member].extend(unassigned.by_ref().take(count));
        }
    }
    targets
}

fn assign_uniformly(
    state: &ClusterState,
    mut topics: Vec<SubscribedTopic>,
    subscribers: &[Subscriber<'_>],
) -> Vec<Partitions> {
    let mut assignment = UniformAssignment::new(subscribers.len());

    // Each member keeps the partitions of its previous target that it still subscribes to.
    let mut kept = Partitions::new();
    for (member, subscriber) in subscribers.iter().enumerate() {
        for &partition in subscriber.previous_target {
            let is_valid = subscriber.topics.contains(&partition.topic)
                && state.partition(partition).is_some();
            if is_valid && kept.insert(partition) {
                assignment.change_target(member, |target| target.insert(partition));
            }
        }
    }

    // Each other partition goes to its least loaded subscriber. The topics with the fewest
    // subscribers go first, because they leave the least choice.
    topics.sort_by_key(|topic| topic.members.len());
    let partitions = topics.into_iter().flat_map(|topic| topic.partitions);
    for partition in partitions.filter(|partition| !kept.contains(partition)) {
        let mut least_loaded_first = assignment.by_load.iter().map(|&(_, member)| member);
        let member = least_loaded_first
            .find(|&member| subscribers[member].topics.contains(&partition.topic))
            .expect("the topic has a subscriber");
        assignment.change_target(member, |target| target.insert(partition));
    }

    // Each move lowers the sum of the squares of the loads, so this loop terminates.
    while let Some((partition, from, to)) = assignment.next_move(subscribers) {
        assignment.change_target(from, |target| target.remove(&partition));
        assignment.change_target(to, |target| target.insert(partition));
    }
    assignment.targets
}

impl UniformAssignment {
    fn new(member_count: usize) -> UniformAssignment {
        UniformAssignment {
            targets: vec![Partitions::new(); member_count],
            by_load: (0..member_count).map(|member| (0, member)).collect(),
        }
    }

    fn change_target(&mut self, member: usize, change: impl FnOnce(&mut Partitions) -> bool) {
        self.by_load.remove(&(self.targets[member].len(), member));
        change(&mut self.targets[member]);
        self.by_load.insert((self.targets[member].len(), member));
    }

    /// Returns a partition whose move evens out the loads, with the members to move it from and to.
    /// It prefers the most loaded member that can give, and then the least loaded that can take.
    fn next_move(&self, subscribers: &[Subscriber<'_>]) -> Option<(PartitionId, usize, usize)> {
        for &(load, from) in self.by_load.iter().rev() {
            let less_loaded =
                self.by_load.iter().take_while(|(other_load, _)| other_load + 1 < load);
            for &(_, to) in less_loaded {
                let mut shared_topics =
                    subscribers[from].topics.intersection(&subscribers[to].topics);
                if let Some(partition) =
                    shared_topics.find_map(|&topic| self.last_partition(from, topic))
                {
                    return Some((partition, from, to));
                }
            }
        }
        None
    }

    /// Returns the highest partition of `topic` in the member's target.
    fn last_partition(&self, member: usize, topic: TopicId) -> Option<PartitionId> {
        let of_topic = PartitionId { topic, index: 0 }..=PartitionId { topic, index: i32::MAX };
        self.targets[member].range(of_topic).next_back().copied()
    }
}
