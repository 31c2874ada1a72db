//! Decides whether a cluster may write to a bucket, from the bucket's owner record.

use millrace_ids::{ClusterId, Term};
use millrace_metadata::object_storage::{ObjectStorageProblem, ProblemReason};
use millrace_metadata::{ClusterState, FormatLevel};

use crate::proto::{CatalogReference, OwnerRecord};

/// A lost owner record may have named a later generation than any that is known. This many are skipped.
pub const LOST_GENERATIONS: u64 = 10;

/// The cluster that wants to use a bucket.
#[derive(Clone, Copy, Debug)]
pub struct Claimant<'a> {
    /// The cluster is bootstrapped.
    pub state: &'a ClusterState,
    pub deployment: &'a str,
    /// What an administrator has confirmed. It is empty if nothing.
    pub confirmation: &'a str,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Decision {
    /// The record names this cluster and its generation.
    Continue,
    /// This record must replace the stored one, which starts a generation.
    Claim(OwnerRecord),
    /// This deployment has claimed the record's generation, and its state does not show that yet.
    Attach { generation: u64, source_generation: Option<u64> },
    /// The cluster must not write to the bucket.
    Blocked(ObjectStorageProblem),
}

impl Claimant<'_> {
    pub fn decide(&self, owner: Option<&OwnerRecord>) -> Decision {
        let cluster = self.state.id().expect("the cluster is bootstrapped");
        let attached = self.state.bucket();
        let attached_generation = attached.map_or(0, |bucket| bucket.generation);
        let Some(owner) = owner else {
            if attached.is_none() {
                return self.claim(&OwnerRecord::default());
            }
            let generation = attached_generation + LOST_GENERATIONS;
            let lost = OwnerRecord { generation, ..OwnerRecord::default() };
            let cause = "the bucket has no owner record, although this cluster wrote one. Check the \
                         endpoint, or put the object \"owner\" back. Otherwise confirm that the \
                         cluster starts a new backup there";
            return self.claim_if_confirmed(cluster, &lost, cause);
        };
        if owner.cluster() != cluster {
            let message = format!(
                "the bucket belongs to the cluster {}. Choose another URL, or restore that cluster \
                 onto empty volumes or data directories. A cluster that already exists restores nothing",
                owner.cluster()
            );
            return Decision::Blocked(ObjectStorageProblem::new(
                ProblemReason::BucketInUse,
                message,
            ));
        }
        if owner.is_unfinished_claim_of(self.deployment) && owner.generation > attached_generation {
            let source_generation = match attached {
                Some(bucket) => Some(bucket.source_generation.unwrap_or(bucket.generation)),
                None => owner.previous_catalog.map(|previous| previous.generation),
            };
            return Decision::Attach { generation: owner.generation, source_generation };
        }
        let is_behind = Term(owner.term) > self.state.position().term
            || owner.position.is_some_and(|position| !self.state.descends_from(position.into()));
        let cause = if owner.deployment != self.deployment {
            "another deployment of this cluster owns the bucket, so this one neither uploads nor \
             backs up. If this one runs on a copy of the volumes, give it another URL. If the other \
             one is gone for good, or the data directory has only moved, confirm the takeover, \
             which deletes what only that one had written"
        } else if is_behind || (attached.is_some() && owner.generation != attached_generation) {
            "the bucket and the cluster's state do not continue each other, as after one of them was \
             restored from a snapshot, so the cluster neither uploads nor backs up. If the bucket is \
             the newer one, restore a new cluster from it. Otherwise confirm the takeover, which \
             deletes what only the bucket has"
        } else if attached.is_none() {
            return self.claim(owner);
        } else {
            return Decision::Continue;
        };
        self.claim_if_confirmed(cluster, owner, cause)
    }

    fn claim_if_confirmed(&self, cluster: ClusterId, owner: &OwnerRecord, cause: &str) -> Decision {
        let confirmation = takeover_confirmation(cluster, self.last_generation(owner));
        if confirmation == self.confirmation {
            return self.claim(owner);
        }
        let problem = ObjectStorageProblem::new(ProblemReason::NotBucketOwner, cause);
        Decision::Blocked(problem.confirmed_by(confirmation))
    }

    fn claim(&self, owner: &OwnerRecord) -> Decision {
        Decision::Claim(OwnerRecord {
            cluster_id: self.state.id().map(Into::into),
            generation: self.last_generation(owner) + 1,
            format_level: self.state.format_level().0,
            ..owner.taken_over_by(self.deployment)
        })
    }

    fn last_generation(&self, owner: &OwnerRecord) -> u64 {
        owner.generation.max(self.state.bucket().map_or(0, |bucket| bucket.generation))
    }
}

/// Returns the value that confirms a takeover. The takeover ends the generation, so the value
/// confirms no later one.
pub fn takeover_confirmation(cluster: ClusterId, generation: u64) -> String {
    format!("take-over-{cluster}-{generation}")
}

impl OwnerRecord {
    pub fn cluster(&self) -> ClusterId {
        self.cluster_id.unwrap_or_default().into()
    }

    /// Returns the catalog of the last complete backup.
    pub fn restorable_catalog(&self) -> Option<CatalogReference> {
        self.catalog.filter(|catalog| catalog.backup_time_ms.is_some()).or(self.previous_catalog)
    }

    /// Returns the record that starts the next generation. The last complete backup stays restorable.
    pub fn taken_over_by(&self, deployment: &str) -> OwnerRecord {
        OwnerRecord {
            cluster_id: self.cluster_id,
            deployment: deployment.to_owned(),
            generation: self.generation + 1,
            format_level: self.format_level,
            term: 0,
            position: None,
            renewals: self.renewals + 1,
            catalog: None,
            previous_catalog: self.restorable_catalog(),
        }
    }

    /// Whether this deployment has started the generation, and has not used it yet.
    pub fn is_unfinished_claim_of(&self, deployment: &str) -> bool {
        self.deployment == deployment && self.term == 0
    }

    /// Fails if the bucket has objects that this build may not understand.
    pub fn check_format_level(&self) -> Result<(), ObjectStorageProblem> {
        if FormatLevel(self.format_level) <= FormatLevel::NEWEST {
            return Ok(());
        }
        let message = format!(
            "the bucket has format level {}, which only a newer release supports",
            self.format_level
        );
        Err(ObjectStorageProblem::new(ProblemReason::BucketMisconfigured, message))
    }
}
