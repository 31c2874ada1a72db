//! Runs the stages of one pass over a live cluster, in the order that their writes require.
//!
//! A paused or invalid spec changes nothing, but a cluster that runs on its last good spec is still
//! maintained: its certificates are renewed, its status is refreshed and its topics are served.

use std::time::Instant;

use k8s_openapi::api::core::v1::Container;
use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;
use millrace_crds::{LossStatus, StreamCluster, VersionsStatus};
use millrace_rpc::proto::DescribeResponse;

use super::addresses::{self, Addresses, ListenerEndpoints};
use super::coordinator_sync::{self, Synced};
use super::object_storage::{self, ObjectStorageFindings};
use super::observed::{self, Observed};
use super::omissions::Exposure;
use super::operator_rollout::{self, Rollout};
use super::readiness::{self, Pending};
use super::restored_mirrors::RestoredMirrors;
use super::status::{self, CoordinatorFindings, Findings, HealthFindings, PodCounts};
use super::upgrade::{self, Finalization};
use super::workloads::{self, ObservedWorkloads, Workloads};
use super::{
    bucket_credentials, certificates, cluster_record, coordinator_objects, effective_spec,
    evictions, faults, garbage_collection, images, listeners, network, preflight, racks, reclaim,
    rolling_restart, sharing_record, volumes,
};
use crate::attachment::is_attached;
use crate::children::Children;
use crate::condition::{Condition, ReconcileError, separate_transient};
use crate::context::Context;
use crate::coordinator_client::CoordinatorClient;
use crate::objects::{Component, ValidatedSpec, disruption_budget};

/// Returns what the completed stages found, and how the pass ended.
pub(super) async fn run(
    declared: &StreamCluster,
    context: &Context,
) -> (Findings, Result<Condition, ReconcileError>) {
    let mut findings = Findings::default();
    let outcome = async {
        let memory = context.memory(declared);
        let children = Children { client: &context.client, parent: declared, memory: &memory };
        let observed = &observed::observe(&children, context).await?;

        // 1. Decide which spec to apply.
        let spec = effective_spec::plan(declared, observed);
        let (cluster, exposure) = (&spec.cluster, spec.exposure.as_ref());
        memory.lock().kept_listeners = spec.kept_listeners;
        let rollout = &operator_rollout::run(cluster, context, observed.brokers.as_ref());
        findings.recorded_cluster_id.clone_from(&observed.record.cluster_id);
        findings.omissions_stall = spec.stall;
        findings.rollout = Some(rollout.clone());
        let children = Children { parent: cluster, ..children };
        let pass = Pass { cluster, context, children, observed, exposure, rollout };

        // 2. Check the spec, and get the addresses that the certificates must name.
        let (validated, endpoints) = match separate_transient(pass.check_spec().await)? {
            Ok((validated, endpoints)) => (Ok(validated), endpoints),
            Err(fault) if observed.brokers.is_some() => (Err(fault), Vec::new()),
            Err(fault) => return Err(fault.into()),
        };

        // 3. Renew the certificates. An address is advertised only once its broker has them.
        let advertised = observed.brokers.as_ref().map(Addresses::recorded).unwrap_or_default();
        let hosts = validated.is_ok().then(|| addresses::hosts(cluster, &endpoints, &advertised));
        let clocks = context.compare_clocks(cluster);
        let now = clocks.time.earliest;
        findings.do_clocks_disagree = Some(clocks.do_clocks_disagree);
        let certificates =
            certificates::run(&pass.children, context, &observed.pods, hosts.as_ref(), clocks)
                .await?;
        findings.certificates = Some(certificates.status);
        findings.are_certificates_changing = certificates.is_changing;
        let coordinator = &certificates.coordinator;
        let address_plan =
            addresses::plan(cluster, &endpoints, &advertised, &certificates.lagging_pods);
        let addresses = &address_plan.addresses;

        // 4. Give the coordinators what they need in order to run.
        pass.prepare_coordinators().await?;
        findings.pod_counts = Some(PodCounts::of_brokers(&observed.pods));

        // 5. Send the spec to the coordinator.
        let (synced, finalization) =
            pass.sync_coordinator(coordinator, validated.as_ref(), addresses, now).await?;
        let described = synced.described.as_ref().ok();
        pass.limit_evictions(described).await?;
        memory.lock().may_place_topics =
            described.is_some_and(|described| synced.racks.cover(described));
        findings.coordinator = Some(CoordinatorFindings::new(described, &observed.pods));
        let inputs = object_storage::Inputs {
            described,
            credentials_fault: certificates.bucket_fault,
            is_delivering: !certificates.lagging_pods.is_empty(),
            now,
        };
        findings.object_storage = Some(ObjectStorageFindings::new(cluster, inputs));

        // 6. Act on the coordinator's description of the cluster.
        if let Some(described) = described {
            let storage_warnings = pass.protect_data(described, validated.is_ok()).await?;
            pass.share_with_attached_resources(described);
            if validated.is_ok() && synced.rejection.is_none() {
                memory.lock().bucket_files_in_use = bucket_credentials::in_use(cluster, described);
                object_storage::confirm(cluster, coordinator, described).await;
            }
            let restored = pass.restored_mirrors(described);
            let update = observed.record.plan_restored_mirrors(restored.as_ref());
            cluster_record::apply(cluster, context, update).await?;
            let mut warnings = pass.warnings(&synced, storage_warnings);
            warnings.extend(restored.iter().flat_map(RestoredMirrors::warnings));
            findings.health = Some(HealthFindings::new(
                cluster,
                validated.as_ref().ok(),
                described,
                finalization,
                warnings,
                now,
            ));
            garbage_collection::run(cluster, context, coordinator, described, restored.as_ref())
                .await?;
        }

        // 7. Apply the network objects. From here on, the spec must be valid and accepted, unless the
        // cluster is new and has to start first.
        let validated = &validated?;
        if let (Some(rejection), Some(_)) = (&synced.rejection, &observed.brokers) {
            return Ok(rejection.clone());
        }
        pass.apply_network(validated, &endpoints).await?;
        findings.listeners = exposure.is_some().then_some(address_plan.statuses);

        // 8. Apply the workloads. They keep their pod templates until a new image is known to be safe.
        let versions = match &findings.health {
            Some(health) => health.versions.as_ref(),
            None => cluster.status.as_ref().and_then(|status| status.versions.as_ref()),
        };
        let image_hold = pass.check_images(validated, versions, described).await?;
        let workloads =
            pass.apply_workloads(validated, &synced, addresses, image_hold.is_some(), now).await?;
        // No broker restarts while `spec.recovery` is rejected: a restart would let the entry take effect.
        if let Some(rejection) = synced.rejection.or(synced.recovery_rejection) {
            return Ok(rejection);
        }

        // 9. Restart outdated brokers, and grow the volumes.
        let losses = findings.health.as_ref().map_or(&[][..], |health| &health.losses);
        let pending = Pending { address: address_plan.awaited, image_hold, ..Pending::default() };
        pass.update_brokers(&workloads, losses, pending).await
    }
    .await;
    (findings, outcome)
}

/// What every stage after the first one needs. None of it changes during the pass.
struct Pass<'a> {
    /// The resource with its effective spec.
    cluster: &'a StreamCluster,
    context: &'a Context,
    children: Children<'a>,
    observed: &'a Observed,
    /// Absent while clients must be kept away.
    exposure: Option<&'a Exposure>,
    rollout: &'a Rollout,
}

impl<'a> Pass<'a> {
    /// Changes nothing but the advertised Services, and those only after every check has passed.
    async fn check_spec(
        &self,
    ) -> Result<(ValidatedSpec<'a>, Vec<ListenerEndpoints>), ReconcileError> {
        let Self { children, context, observed, .. } = self;
        if let Some(paused) = Condition::paused(self.cluster) {
            return Err(paused.into());
        }
        let mut validated = preflight::run(children, context, observed, self.rollout).await?;
        let found = listeners::observe(children, context, &validated, observed).await?;
        let plan = listeners::plan(&validated, observed, found, self.exposure.is_some())?;
        validated.warnings.extend_from_slice(&plan.warnings);
        Ok((validated, listeners::apply(children, plan).await?))
    }

    async fn prepare_coordinators(&self) -> Result<(), ReconcileError> {
        let Self { cluster, context, .. } = self;
        if Condition::paused(*cluster).is_none() {
            coordinator_objects::apply(&self.children, self.observed).await?;
            let orphans = coordinator_objects::observe_orphaned_states(
                cluster,
                context,
                self.observed.brokers.as_ref(),
            )
            .await?;
            coordinator_objects::adopt_states(cluster, context, &orphans).await?;
        }
        Ok(())
    }

    /// The format level is read after the coordinator is told whether to finalize. It therefore
    /// cannot rise by itself while this pass goes on to roll back an image.
    async fn sync_coordinator(
        &self,
        coordinator: &CoordinatorClient,
        validated: Result<&ValidatedSpec<'_>, &Condition>,
        addresses: &Addresses,
        now: Timestamp,
    ) -> kube::Result<(Synced, Finalization)> {
        let Observed { brokers, coordinators, pods, .. } = self.observed;
        let obstacle = self.free_super_user_names(coordinator).await?;
        let spec = match (validated, &obstacle) {
            (Ok(_), Some(obstacle)) => Err(obstacle),
            _ => validated,
        };
        let are_pods_final = match (spec, brokers, coordinators) {
            (Ok(validated), Some(brokers), Some(coordinators)) => {
                upgrade::is_rolled_out(brokers, coordinators, pods, now)
                    && self.image_changes(validated).is_empty()
            }
            _ => false,
        };
        let upgrade = spec.is_ok().then_some(&self.cluster.spec.upgrade);
        let finalization = Finalization::decide(upgrade, are_pods_final);
        let inputs =
            coordinator_sync::Inputs { spec, addresses, finalization, exposure: self.exposure };
        let synced =
            coordinator_sync::run(self.cluster, self.context, coordinator, self.observed, inputs)
                .await?;
        Ok((synced, finalization))
    }

    /// Another namespace's user must be revoked before its name becomes a super user's. Returns why
    /// that could not be done, in which case the spec must wait.
    async fn free_super_user_names(
        &self,
        coordinator: &CoordinatorClient,
    ) -> kube::Result<Option<Condition>> {
        let known = {
            let accepted = &mut self.children.memory.lock().accepted_spec;
            if accepted.is_none() {
                *accepted = self.observed.brokers.as_ref().and_then(sharing_record::recorded);
            }
            accepted.as_ref().map(|spec| spec.super_users.clone()).unwrap_or_default()
        };
        if self.cluster.spec.super_users.iter().all(|name| known.contains(name)) {
            return Ok(None);
        }
        match coordinator.describe().await {
            Ok(described) => {
                let (Self { cluster, context, .. }, restored) =
                    (self, self.restored_mirrors(&described));
                garbage_collection::run(
                    cluster,
                    context,
                    coordinator,
                    &described,
                    restored.as_ref(),
                )
                .await
            }
            Err(unavailable) => Ok(Some(unavailable)),
        }
    }

    fn restored_mirrors(&self, described: &DescribeResponse) -> Option<RestoredMirrors> {
        let namespace = self.cluster.namespace().unwrap_or_default();
        let has_resource = |name: &str| {
            let resource = self.context.mirrors.get(&namespace, name);
            resource.is_some_and(|resource| is_attached(&*resource, self.cluster))
        };
        RestoredMirrors::plan(
            self.observed.record.restored_mirrors.as_ref(),
            described,
            has_resource,
        )
    }

    async fn limit_evictions(
        &self,
        described: Option<&DescribeResponse>,
    ) -> Result<(), ReconcileError> {
        let protects_unready = evictions::has_unready_server(&self.observed.pods);
        let budget = disruption_budget::brokers(
            self.cluster,
            evictions::evictable(described),
            protects_unready,
        );
        self.children.apply(&budget).await.map(drop)
    }

    /// Records the cluster's id, and sets the volumes' reclaim policies. Returns warnings about volumes.
    async fn protect_data(
        &self,
        described: &DescribeResponse,
        is_spec_applied: bool,
    ) -> kube::Result<Vec<String>> {
        let Self { cluster, context, observed, .. } = self;
        let cluster_id = status::described_cluster_id(described)
            .or_else(|| cluster.status.as_ref()?.cluster_id.clone());
        // The next pass compares the spec with this exposure, and can then let clients in.
        let stored_exposure =
            cluster_record::stored_exposure(cluster, described).filter(|_| self.exposure.is_none());
        let update = observed.record.plan(cluster_id.as_deref(), stored_exposure);
        cluster_record::apply(cluster, context, update).await?;

        let mut warnings =
            reclaim::leftover_warnings(&reclaim::observe_leftovers(cluster, context).await?);
        if let (Some(id), Some(policy)) =
            (cluster_id, reclaim::policy_in_effect(cluster, is_spec_applied))
        {
            warnings.extend(
                reclaim::follow_policy(cluster, context, &observed.claims, &id, policy).await?,
            );
        }
        Ok(warnings)
    }

    /// Stores what the reconcilers of topics and users need to know about the brokers.
    fn share_with_attached_resources(&self, described: &DescribeResponse) {
        let memory = &mut *self.children.memory.lock();
        (memory.served_listeners, memory.do_all_brokers_authenticate) =
            coordinator_sync::registered_listeners(described);
        memory.expired_certificate = faults::expired_certificate(described);
    }

    fn warnings(&self, synced: &Synced, storage_warnings: Vec<String>) -> Vec<String> {
        let mut warnings = synced.racks.warnings(self.cluster, &self.observed.pods);
        warnings.extend(storage_warnings);
        warnings.extend(self.rollout.hold.clone());
        if self.children.memory.lock().are_nodes_forbidden {
            warnings.push(racks::NODES_FORBIDDEN_WARNING.to_owned());
        }
        warnings
    }

    /// The exposure is recorded before any object puts it into effect.
    async fn apply_network(
        &self,
        validated: &ValidatedSpec<'_>,
        endpoints: &[ListenerEndpoints],
    ) -> Result<(), ReconcileError> {
        let Self { cluster, context, observed, .. } = self;
        let operator_namespace = context.client.default_namespace();
        let plan = match (self.exposure, &observed.brokers) {
            (Some(exposure), _) => {
                let update = observed.record.plan(None, Some(exposure.clone()));
                cluster_record::apply(cluster, context, update).await?;
                network::plan_open(validated, operator_namespace, &observed.pods, endpoints)
            }
            (None, None) => network::plan_closed(validated, operator_namespace),
            (None, Some(_)) => return Ok(()),
        };
        network::apply(&self.children, context, plan).await
    }

    fn image_changes(&self, validated: &ValidatedSpec<'_>) -> Vec<(Component, Container)> {
        images::changes(
            validated,
            self.observed.brokers.as_ref(),
            self.observed.coordinators.as_ref(),
        )
    }

    /// Returns why the workloads must keep their pod templates, if they must.
    async fn check_images(
        &self,
        validated: &ValidatedSpec<'_>,
        versions: Option<&VersionsStatus>,
        described: Option<&DescribeResponse>,
    ) -> Result<Option<Condition>, ReconcileError> {
        let Self { cluster, context, observed, .. } = self;
        let (changes, level) = (self.image_changes(validated), upgrade::known_level(versions));
        let may_retry = images::may_retry(cluster, context);
        let plan = images::plan(validated, &changes, level, &observed.pods.image_checks, may_retry);
        let hold = images::apply(cluster, context, plan).await?;
        Ok(match (hold, described) {
            (None, Some(described)) if !changes.is_empty() => upgrade::hold_for_omissions(
                described,
                upgrade::observe_unconfirmed_topic(cluster, context),
            ),
            (hold, _) => hold,
        })
    }

    async fn apply_workloads(
        &self,
        validated: &ValidatedSpec<'_>,
        synced: &Synced,
        addresses: &Addresses,
        keeps_pod_templates: bool,
        now: Timestamp,
    ) -> Result<ObservedWorkloads, ReconcileError> {
        let accepted_spec = self.children.memory.lock().accepted_spec.clone();
        let inputs = workloads::Inputs {
            synced,
            rollout: self.rollout,
            addresses,
            accepted_spec: accepted_spec.as_ref(),
            keeps_pod_templates,
        };
        let planned = workloads::plan(validated, self.observed, &inputs);
        let Workloads { brokers, coordinators } =
            workloads::apply(&self.children, &planned).await?;
        Ok(ObservedWorkloads {
            name: Component::Broker.name(self.cluster),
            brokers,
            coordinators,
            pods: self.observed.pods.clone(),
            described: synced.described.clone(),
            now,
        })
    }

    /// Returns the condition of the cluster afterwards.
    async fn update_brokers(
        &self,
        workloads: &ObservedWorkloads,
        losses: &[LossStatus],
        pending: Pending,
    ) -> Result<Condition, ReconcileError> {
        let Self { cluster, context, children, .. } = self;
        if self.exposure.is_none() {
            children.memory.lock().closed_at = Some(Instant::now());
        }
        let closed_at = children.memory.lock().closed_at;
        let is_opening =
            closed_at.is_some_and(|closed_at| closed_at.elapsed() < listeners::SERVICE_PROPAGATION);

        let step = rolling_restart::plan(workloads);
        let restart = rolling_restart::apply(children, context, workloads, step).await?;
        let step = volumes::plan(&cluster.spec.storage, &workloads.brokers, &self.observed.claims);
        let resize = volumes::apply(cluster, context, step).await?;
        let pending = Pending { restart, resize, is_opening, ..pending };
        Ok(readiness::condition(workloads, cluster.spec.replicas, losses, pending))
    }
}
