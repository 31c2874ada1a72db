//! Keeps the faults that destroy data within the fault budget of `docs/concepts/durability.md`.

use std::collections::{BTreeMap, BTreeSet};

use crate::cluster::Cluster;
use crate::plan::{Damage, Plan};
use crate::random;

/// How a broker loses data.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum DataLoss {
    /// The broker has caught up again once all replicas are in sync.
    Evident,
    /// The damage may stay hidden for the rest of the run.
    Latent,
}

pub(super) struct Budget {
    damage: Damage,
    max_victims: usize,
    /// The brokers that have lost data, and may not have caught up yet.
    victims: BTreeMap<usize, DataLoss>,
    is_store_rolled_back: bool,
    has_corrupt_metadata: bool,
    /// The followers of a restored cluster may not have copied from their leaders yet.
    pub(super) is_restoring: bool,
    /// The brokers on whose disk an error is being injected. A disk has one such fault at a time.
    pub(super) failing_disks: BTreeSet<usize>,
    /// This many crashes have chosen their broker, which still runs and may look healthy.
    pub(super) pending_crashes: usize,
}

impl Budget {
    pub(super) fn new(plan: &Plan) -> Budget {
        let is_limited = plan.damage == Damage::OnFewBrokers;
        Budget {
            damage: plan.damage,
            max_victims: if is_limited { plan.tolerated_data_losses() } else { 0 },
            victims: BTreeMap::new(),
            is_store_rolled_back: false,
            has_corrupt_metadata: false,
            is_restoring: false,
            failing_disks: BTreeSet::new(),
            pending_crashes: 0,
        }
    }

    /// Returns a broker that may lose data now, which is `wanted` if the budget allows that.
    pub(super) fn choose_victim(
        &mut self,
        cluster: &Cluster,
        wanted: usize,
        loss: DataLoss,
    ) -> Option<usize> {
        if self.damage == Damage::BeyondBudget {
            return Some(wanted);
        }
        self.replenish(cluster);
        if self.is_store_rolled_back || self.max_victims == 0 {
            return None;
        }
        let is_allowed =
            self.victims.len() < self.max_victims || self.victims.contains_key(&wanted);
        let victims = Vec::from_iter(self.victims.keys().copied());
        let victim = if is_allowed { wanted } else { random::pick(&victims) };
        let known = self.victims.entry(victim).or_insert(loss);
        *known = loss.max(*known);
        Some(victim)
    }

    /// A store is rebuilt from the brokers' metadata images, so these must all be intact and current.
    pub(super) fn allow_store_rollback(&mut self, cluster: &Cluster) -> bool {
        if self.damage == Damage::BeyondBudget {
            return true;
        }
        let is_allowed =
            self.replenish(cluster) && self.victims.is_empty() && !self.has_corrupt_metadata;
        self.is_store_rolled_back |= is_allowed;
        is_allowed
    }

    /// A restored partition starts with its leader as its only in-sync replica, which it cannot spare.
    pub(super) fn allow_other_volume(&mut self, cluster: &Cluster) -> bool {
        !self.is_restoring || self.replenish(cluster)
    }

    pub(super) fn allow_corrupt_metadata(&mut self, cluster: &Cluster) -> bool {
        self.replenish(cluster);
        self.has_corrupt_metadata |= !self.is_store_rolled_back;
        !self.is_store_rolled_back
    }

    /// Forgets the faults from which the cluster has recovered. Returns whether all replicas are in sync.
    fn replenish(&mut self, cluster: &Cluster) -> bool {
        let is_in_sync = self.failing_disks.is_empty()
            && self.pending_crashes == 0
            && cluster.check_in_sync().is_ok();
        if is_in_sync {
            self.victims.retain(|_, loss| *loss == DataLoss::Latent);
            self.is_store_rolled_back = false;
            self.is_restoring = false;
        }
        is_in_sync
    }
}
