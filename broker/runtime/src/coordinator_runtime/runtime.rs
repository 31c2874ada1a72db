//! Starts a coordinator when this broker becomes the leader of its partition, and finds it for requests.

use std::collections::BTreeMap;
use std::sync::Arc;

use millrace_ids::{BrokerId, LeaderEpoch, PartitionId};
use millrace_metadata::ClusterState;
use parking_lot::Mutex;

use super::error::CoordinatorError;
use super::partition::{CoordinatorPartition, PartitionContext};
use super::state_machine::CoordinatorStateMachine;
use crate::replica::Replicas;

/// All of this broker's coordinators of one kind.
#[derive(Debug)]
pub struct CoordinatorRuntime<M: CoordinatorStateMachine> {
    context: Arc<PartitionContext<M>>,
    replicas: Arc<Replicas>,
    partitions: Mutex<BTreeMap<PartitionId, Arc<CoordinatorPartition<M>>>>,
}

/// Returns the partition of an internal topic that holds a group or a transactional id, once the topic exists.
pub fn partition_for_key(image: &ClusterState, topic: &str, key: &str) -> Option<PartitionId> {
    let topic = image.topic_by_name(topic)?;
    Some(PartitionId {
        topic: topic.id,
        index: millrace_groups::partition_for(key, topic.partitions.len()),
    })
}

/// Returns the broker that is the coordinator for a group or a transactional id, if any is.
pub fn coordinator_for(image: &ClusterState, topic: &str, key: &str) -> Option<BrokerId> {
    image.partition(partition_for_key(image, topic, key)?)?.leader
}

impl<M: CoordinatorStateMachine> CoordinatorRuntime<M> {
    pub(crate) fn new(context: PartitionContext<M>, replicas: Arc<Replicas>) -> Arc<Self> {
        Arc::new(CoordinatorRuntime {
            context: Arc::new(context),
            replicas,
            partitions: Mutex::default(),
        })
    }

    /// Returns the coordinator for a group id or a transactional id.
    pub fn for_key(
        self: &Arc<Self>,
        key: &str,
    ) -> Result<Arc<CoordinatorPartition<M>>, CoordinatorError> {
        let image = self.context.metadata.image();
        let id = partition_for_key(&image, M::TOPIC, key);
        id.and_then(|id| self.for_partition(&image, id)).ok_or(CoordinatorError::NotCoordinator)
    }

    /// Returns a coordinator for each partition that this broker leads.
    pub fn all(self: &Arc<Self>) -> Vec<Arc<CoordinatorPartition<M>>> {
        let image = self.context.metadata.image();
        let partitions =
            image.topic_by_name(M::TOPIC).into_iter().flat_map(|topic| topic.partitions_by_id());
        partitions.filter_map(|(id, _)| self.for_partition(&image, id)).collect()
    }

    /// Returns the partition's coordinator if this broker leads it in `image`, and starts it if necessary.
    pub(crate) fn for_partition(
        self: &Arc<Self>,
        image: &ClusterState,
        id: PartitionId,
    ) -> Option<Arc<CoordinatorPartition<M>>> {
        let (epoch, replica) = (self.leader_epoch(image, id)?, self.replicas.get(id)?);
        let mut partitions = self.partitions.lock();
        if let Some(partition) = partitions.get(&id).filter(|partition| partition.epoch() >= epoch)
        {
            return Some(partition.clone());
        }
        let partition = CoordinatorPartition::new(self.context.clone(), replica, epoch);
        partitions.insert(id, partition.clone());
        self.context.supervisor.spawn(self.clone().run_while_leader(partition.clone()));
        Some(partition)
    }

    /// Loads each coordinator as soon as this broker leads it, because its timers must run without any request.
    pub(crate) async fn load_on_election(self: Arc<Self>) {
        let mut images = self.context.metadata.subscribe();
        loop {
            self.all();
            _ = images.changed().await;
        }
    }

    pub fn state_bytes(&self) -> usize {
        self.context.budget.used_bytes()
    }

    /// Returns the number of partitions that hold a record which this release cannot read.
    pub(crate) fn unreadable_partitions(&self) -> usize {
        self.partitions.lock().values().filter(|partition| partition.is_unreadable()).count()
    }

    async fn run_while_leader(self: Arc<Self>, partition: Arc<CoordinatorPartition<M>>) {
        let (id, epoch) = (partition.replica().id(), partition.epoch());
        tokio::select! {
            biased;
            () = self.context.metadata.wait_for(|image| self.leader_epoch(image, id) != Some(epoch)) => {}
            () = partition.run() => {}
        }
        partition.unload();
        self.partitions.lock().retain(|_, other| !Arc::ptr_eq(other, &partition));
    }

    /// Returns the partition's leader epoch, if this process is its leader in `image`.
    fn leader_epoch(&self, image: &ClusterState, id: PartitionId) -> Option<LeaderEpoch> {
        let metadata = &self.context.metadata;
        metadata.identity_in(image)?;
        let partition = image.partition(id)?;
        (partition.leader == Some(metadata.broker_id())).then_some(partition.leader_epoch)
    }
}
