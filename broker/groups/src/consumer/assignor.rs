//! Sharing partitions out among the members that subscribe to their topics.

use std::collections::{BTreeMap, BTreeSet};

use millrace_ids::{PartitionId, TopicId};
use millrace_metadata::ClusterState;

use crate::{GroupError, Partitions};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Assignor {
    /// Even shares, with as few moves as will do.
    Uniform,
    /// A run of each topic, so that topics of equal size are split alike, for joins.
    Range,
}

/// A member's topics, and its last target.
pub(super) type Wish<'a> = (BTreeSet<TopicId>, &'a Partitions);

impl Assignor {
    pub(super) fn named(name: &str) -> Result<Assignor, GroupError> {
        let found = [Assignor::Uniform, Assignor::Range].into_iter().find(|it| it.name() == name);
        found.ok_or_else(|| GroupError::UnsupportedAssignor(name.to_owned()))
    }

    pub(super) fn name(self) -> &'static str {
        match self {
            Assignor::Uniform => "uniform",
            Assignor::Range => "range",
        }
    }

    /// A target for each wish.
    pub(super) fn assign(self, state: &ClusterState, wishes: &[Wish<'_>]) -> Vec<Partitions> {
        let mut subscribers = BTreeMap::<TopicId, Vec<usize>>::new();
        for (member, (topics, _)) in wishes.iter().enumerate() {
            topics.iter().for_each(|&topic| subscribers.entry(topic).or_default().push(member));
        }
        let topics = subscribers.into_iter().filter_map(|(id, members)| {
            Some((state.topic(id)?.partitions_by_id().map(|(id, _)| id).collect(), members))
        });
        match self {
            Assignor::Uniform => uniform(state, topics.collect(), wishes),
            Assignor::Range => range(topics, wishes.len()),
        }
    }
}

/// A topic's partitions, and the members that subscribe to it.
type Offer = (Vec<PartitionId>, Vec<usize>);

fn range(topics: impl Iterator<Item = Offer>, member_count: usize) -> Vec<Partitions> {
    let mut targets = vec![Partitions::new(); member_count];
    for (partitions, members) in topics {
        let (share, larger) = (partitions.len() / members.len(), partitions.len() % members.len());
        let mut rest = partitions.into_iter();
        for (nth, member) in members.into_iter().enumerate() {
            targets[member].extend(rest.by_ref().take(share + usize::from(nth < larger)));
        }
    }
    targets
}

fn uniform(state: &ClusterState, mut topics: Vec<Offer>, wishes: &[Wish<'_>]) -> Vec<Partitions> {
    let mut shares = Shares::new(wishes.len());
    let mut taken = Partitions::new();
    for (member, (topics, last)) in wishes.iter().enumerate() {
        let valid =
            last.iter().filter(|it| topics.contains(&it.topic) && state.partition(**it).is_some());
        valid
            .filter(|it| taken.insert(**it))
            .for_each(|&it| shares.change(member, |own| own.insert(it)));
    }
    // Those with the fewest takers choose first.
    topics.sort_by_key(|(_, members)| members.len());
    for partition in topics.into_iter().flat_map(|it| it.0).filter(|it| !taken.contains(it)) {
        let mut lightest_first = shares.by_load.iter().map(|&(_, member)| member);
        let member = lightest_first.find(|&it| wishes[it].0.contains(&partition.topic));
        shares.change(member.expect("the topic has a subscriber"), |own| own.insert(partition));
    }
    // Each move lowers the sum of the loads' squares, so this ends.
    while let Some((partition, from, to)) = shares.next_move(wishes) {
        shares.change(from, |own| own.remove(&partition));
        shares.change(to, |own| own.insert(partition));
    }
    shares.targets
}

struct Shares {
    targets: Vec<Partitions>,
    by_load: BTreeSet<(usize, usize)>,
}

impl Shares {
    fn new(count: usize) -> Shares {
        Shares {
            targets: vec![Partitions::new(); count],
            by_load: (0..count).map(|it| (0, it)).collect(),
        }
    }

    fn change(&mut self, member: usize, change: impl FnOnce(&mut Partitions) -> bool) {
        self.by_load.remove(&(self.targets[member].len(), member));
        change(&mut self.targets[member]);
        self.by_load.insert((self.targets[member].len(), member));
    }

    /// From the heaviest member that can give, to the lightest that can take.
    fn next_move(&self, wishes: &[Wish<'_>]) -> Option<(PartitionId, usize, usize)> {
        self.by_load.iter().rev().find_map(|&(load, from)| {
            self.by_load.iter().take_while(|(other, _)| other + 1 < load).find_map(|&(_, to)| {
                let of = |&topic| {
                    PartitionId { topic, index: 0 }..=PartitionId { topic, index: i32::MAX }
                };
                let mut shared = wishes[from].0.intersection(&wishes[to].0);
                let partition =
                    shared.find_map(|topic| self.targets[from].range(of(topic)).next_back())?;
                Some((*partition, from, to))
            })
        })
    }
}
