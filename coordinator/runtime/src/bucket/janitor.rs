//! Deletes the backup objects that no backup needs, and the directories of deleted topics.

use std::collections::BTreeSet;

use millrace_backup::keys;
use millrace_coordinator_core::{BucketEvent, CommittedCatalog};
use millrace_ids::{Moment, TopicId};
use millrace_metadata::ClusterState;
use millrace_metadata::object_storage::{ObjectStorageProblem, ProblemReason};

use super::backup_loader::load;
use super::context::{JobContext, Outcome, cannot};

const MAX_LISTED_BACKUP_OBJECTS: usize = 200_000;
/// The janitor deletes this many objects of topics between two rounds.
const MAX_DELETIONS: usize = 5000;

pub(super) struct Janitor<'a> {
    context: &'a JobContext,
    next_sweep: Moment,
    /// The objects that the previous sweep found unneeded. A drill may still have been reading them.
    unneeded: BTreeSet<String>,
    /// The topics whose directories remain to be deleted. They were found in an earlier call, so a
    /// renewal of the owner record has since shown that no later owner or coordinator created them.
    obsolete_topics: Vec<TopicId>,
    /// The sweep's search for those topics waits for a complete backup.
    is_topic_sweep_due: bool,
}

impl<'a> Janitor<'a> {
    pub(super) fn new(context: &'a JobContext) -> Janitor<'a> {
        Janitor {
            context,
            next_sweep: context.runtime.now(),
            unneeded: BTreeSet::new(),
            obsolete_topics: Vec::new(),
            is_topic_sweep_due: false,
        }
    }

    /// `backed_up` is the cluster state of the last complete backup, without which no topic is deleted.
    /// This fails if that backup lacks an object. Any other failure only postpones the deletions. The
    /// caller must renew the owner record between two calls.
    pub(super) async fn sweep_if_due(
        &mut self,
        committed: &CommittedCatalog,
        backed_up: Option<&ClusterState>,
    ) -> Outcome<()> {
        let now = self.context.runtime.now();
        let sweep = async {
            let deleted = self.delete_obsolete_topics().await;
            if now >= self.next_sweep {
                self.next_sweep = now + self.context.limits.sweep_interval;
                self.sweep_backups(committed).await?;
                self.is_topic_sweep_due = true;
            }
            if self.is_topic_sweep_due
                && let Some(backed_up) = backed_up
            {
                self.is_topic_sweep_due = false;
                self.find_obsolete_topics(committed.reference.generation, backed_up).await?;
            }
            deleted
        };
        match sweep.await {
            Err(problem) if problem.reason() == ProblemReason::ObjectDamaged => {
                // The new generation may fail to start, and the damage must then be found again.
                self.next_sweep = now;
                return Err(problem);
            }
            Err(problem) => {
                tracing::warn!("{}", problem.message);
                self.obsolete_topics.clear();
            }
            Ok(()) => {}
        }
        Ok(())
    }

    async fn sweep_backups(&mut self, committed: &CommittedCatalog) -> Outcome<()> {
        let (context, generation) = (self.context, committed.reference.generation);
        let Some(catalog_id) = committed.reference.id else { return Ok(()) };
        let started_at = context.runtime.now();
        // An earlier generation's backup needs its objects until this one has a backup.
        let first_generation =
            if committed.reference.backup_time_ms.is_some() { 0 } else { generation };
        // An object of a later round may be part of a commit that has not landed yet.
        let is_settled = |key: &str| {
            keys::generation_and_round(key).is_some_and(|written| {
                ((first_generation, 0)..=(generation, catalog_id.round)).contains(&written)
            })
        };
        let listed =
            context.client.list(keys::BACKUPS, MAX_LISTED_BACKUP_OBJECTS, is_settled).await;
        let mut unneeded = BTreeSet::from_iter(listed.map_err(cannot("list the backups"))?);
        let is_listing_complete = unneeded.len() < MAX_LISTED_BACKUP_OBJECTS;
        let mut needed = committed.catalog.referenced_keys(generation);
        needed.insert(keys::catalog(generation, catalog_id));
        for key in needed {
            if !unneeded.remove(&key) && is_listing_complete {
                return Err(ObjectStorageProblem::new(
                    ProblemReason::ObjectDamaged,
                    format!("{key} is missing"),
                ));
            }
        }
        // Listings do not show corruption. No restore can start without the catalog and the metadata.
        if committed.reference.backup_time_ms.is_some() {
            load(context, committed.reference).await?;
        }
        let due = Vec::from_iter(self.unneeded.intersection(&unneeded).cloned());
        self.unneeded = unneeded;
        // A restore point may name an earlier catalog, and may be on its way to the store.
        if due.is_empty()
            || !context.confirm_term_after(started_at).await
            || is_restoring(&context.state())
        {
            return Ok(());
        }
        context.client.delete(&due).await.map_err(cannot("delete old backups"))
    }

    async fn find_obsolete_topics(
        &mut self,
        generation: u64,
        backed_up: &ClusterState,
    ) -> Outcome<()> {
        let (context, failed) = (self.context, cannot("list the topics in the bucket"));
        let names = context.client.list_directories(keys::TOPICS).await.map_err(&failed)?;
        let state = context.state();
        let is_unknown =
            |&topic: &TopicId| backed_up.topic(topic).is_none() && state.topic(topic).is_none();
        let manifest_suffix = format!("/{}", keys::manifest_name(generation));
        self.obsolete_topics.clear();
        for topic in names.iter().filter_map(|name| name.parse().ok()).filter(is_unknown) {
            // A topic of this generation may be missing only because the store has lost changes. Any
            // other was given up by the restore or the takeover that started the generation.
            let directory = keys::topic_directory(topic);
            let is_manifest = |key: &str| key.ends_with(&manifest_suffix);
            if state.is_topic_deleted(topic)
                || context
                    .client
                    .list(&directory, 1, is_manifest)
                    .await
                    .map_err(&failed)?
                    .is_empty()
            {
                self.obsolete_topics.push(topic);
            }
        }
        let purged =
            backed_up.deleted_topics().iter().filter(|topic| !self.obsolete_topics.contains(topic));
        context.send(BucketEvent::Purged(BTreeSet::from_iter(purged.copied()).into())).await;
        Ok(())
    }

    async fn delete_obsolete_topics(&mut self) -> Outcome<()> {
        let (client, failed) =
            (&self.context.client, cannot("delete the objects of a deleted topic"));
        let mut allowance = MAX_DELETIONS;
        while let Some(&topic) = self.obsolete_topics.last().filter(|_| allowance > 0) {
            let objects = client
                .list(&keys::topic_directory(topic), allowance, |_| true)
                .await
                .map_err(&failed)?;
            client.delete(&objects).await.map_err(&failed)?;
            if objects.len() < allowance {
                self.obsolete_topics.pop();
            }
            // Each topic costs requests, however few objects it has.
            allowance = allowance.saturating_sub(objects.len().max(MAX_DELETIONS / 20));
        }
        Ok(())
    }
}

fn is_restoring(state: &ClusterState) -> bool {
    state
        .topics()
        .flat_map(|topic| &topic.partitions)
        .any(|partition| partition.restore_point.is_some())
}
