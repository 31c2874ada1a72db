//! The StreamCluster reconciler.

mod addresses;
mod consultation;
mod deletion;
mod delivery;
mod evictions;
mod exposure;
pub(crate) mod faults;
mod health;
mod images;
#[cfg(test)]
mod listener_tests;
pub(crate) mod losses;
mod moves;
mod omissions;
mod orphans;
mod peers;
pub(crate) mod pods;
pub(crate) mod poll;
mod preflight;
mod racks;
mod reclaim;
mod record;
mod recovery;
mod released;
mod roll;
mod rollout;
mod terms;
#[cfg(test)]
mod tests;
mod trust;
mod upgrade;
#[cfg(test)]
mod upgrade_tests;
mod volumes;

use std::sync::Arc;
use std::time::{Duration, Instant};

use addresses::Addresses;
use consultation::{Consultation, Declaration, consult};
use k8s_openapi::api::apps::v1::{Deployment, StatefulSet};
use k8s_openapi::api::core::v1::PersistentVolumeClaim;
use k8s_openapi::jiff::Timestamp;
use kube::runtime::controller::Action;
use millrace_crds::{StreamCluster, StreamClusterStatus};
use millrace_ids::ClusterId;
use millrace_rpc::proto::DescribeResponse;

use crate::children::Children;
use crate::context::Context;
use crate::identity::Ids;
use crate::link::Link;
use crate::objects::{Component, deployment, disruption_budget, rbac, service, stateful_set};
use crate::verdict::{Interruption, State, Verdict};
use crate::{Versions, confirmation, finalizer, report};
pub(crate) use omissions::Exposure;
use pods::Pods;
use record::Record;
use rollout::Rollout;
use upgrade::Finalization;

/// For what no watch reports: the coordinator's view, nodes' labels, Secrets and roles.
const RECHECK_AFTER: Duration = Duration::from_secs(15);
const RECHECK_MOVES_AFTER: Duration = Duration::from_secs(2);
/// A coordinator forgets the delay with its term, so it is told again this soon.
const RECHECK_FINALIZATION_AFTER: Duration = Duration::from_secs(3);
const RECHECK_ROLLOUT_AFTER: Duration = Duration::from_secs(3);
const RECHECK_CERTIFICATES_AFTER: Duration = Duration::from_secs(1);

/// What exists of a cluster at the start of a pass.
struct Observed {
    running: Option<StatefulSet>,
    coordinators: Option<Deployment>,
    pods: Pods,
    claims: Vec<PersistentVolumeClaim>,
    record: Record,
}

/// A cluster as one pass found it, having applied the spec.
struct Survey {
    name: String,
    brokers: StatefulSet,
    coordinators: Deployment,
    pods: Pods,
    described: Result<DescribeResponse, Verdict>,
    now: Timestamp,
}

pub(crate) async fn reconcile(
    cluster: Arc<StreamCluster>,
    context: Arc<Context>,
) -> kube::Result<Action> {
    let (cluster, context) = (&*cluster, &*context);
    let (mut status, mut pause) = (cluster.status.clone().unwrap_or_default(), RECHECK_AFTER);
    let converging = converge(cluster, context, &mut status, &mut pause);
    let releasing =
        async { deletion::carry_out(cluster, context).await.inspect(|()| context.forget(cluster)) };
    let Some(verdict) = finalizer::around(cluster, context, converging, releasing).await? else {
        return Ok(Action::await_change());
    };
    context.memory(cluster).lock().was_ready = verdict.state == State::Ready;
    rollout::conclude(cluster, context, &mut status, verdict.state == State::Ready);
    let (moves, losses) = (status.moves.clone(), status.losses.clone());
    let pause = if moves.is_some() { pause.min(RECHECK_MOVES_AFTER) } else { pause };
    report::conclude(context, cluster, status, &verdict).await?;
    moves::announce(cluster, context, moves).await;
    losses::announce(cluster, context, &losses).await;
    Ok(verdict.next_pass(pause))
}

/// Applies the spec together with the access controls that it omits, and says what needs confirming.
async fn converge(
    declared: &StreamCluster,
    context: &Context,
    status: &mut StreamClusterStatus,
    pause: &mut Duration,
) -> Result<Verdict, Interruption> {
    let memory = context.memory(declared);
    let children = Children { client: &context.client, parent: declared, memory: &memory };
    let observed = Observed {
        running: children.get(&Component::Broker.name(declared)).await?,
        coordinators: children.get(&Component::Coordinator.name(declared)).await?,
        pods: Pods::list(declared, context).await?,
        claims: volumes::list(declared, context).await?,
        record: Record::read(&children).await?,
    };
    let baseline = observed.record.baseline(&children, status, observed.running.as_ref());
    let review = omissions::review(declared, baseline.as_ref());
    let listeners = &review.cluster.spec.listeners;
    memory.lock().kept_listeners =
        (*listeners != declared.spec.listeners).then(|| listeners.clone());
    if status.cluster_id.is_none() && status.previous_cluster_id.is_none() {
        status.previous_cluster_id.clone_from(&observed.record.cluster_id);
    }

    let exposure = Some(&review.exposure).filter(|_| baseline.is_some());
    let verdict = apply(&review.cluster, context, observed, exposure, status, pause).await?;
    let mut ids =
        Ids { current: &mut status.cluster_id, previous: &mut status.previous_cluster_id };
    let stall = ids.report_loss(declared, "cluster").or(review.stall);
    Ok(match stall {
        Some(stall) => stall.over(verdict),
        None => verdict,
    })
}

/// A bad or paused spec changes nothing, but a cluster that runs on its last good one is still looked after:
/// its certificates are renewed and its topics served. `exposure` is absent while clients must be kept away.
async fn apply(
    cluster: &StreamCluster,
    context: &Context,
    observed: Observed,
    exposure: Option<&Exposure>,
    status: &mut StreamClusterStatus,
    pause: &mut Duration,
) -> Result<Verdict, Interruption> {
    let memory = context.memory(cluster);
    let children = Children { client: &context.client, parent: cluster, memory: &memory };
    let paused = Verdict::paused(cluster);
    let rollout = Rollout::decide(cluster, context, observed.running.as_ref(), status);
    if rollout.hold.is_some() {
        *pause = RECHECK_ROLLOUT_AFTER;
    }
    let checked = match &paused {
        Some(paused) => Err(paused.clone().into()),
        None => preflight::check(&children, context, &observed, &rollout, exposure.is_some()).await,
    };
    let Observed { running, coordinators, pods, claims, record } = observed;
    let (plan, sightings) = match checked {
        Ok((plan, sightings)) => (Ok(plan), sightings),
        Err(Interruption::Verdict(fault)) if running.is_some() => (Err(fault), Vec::new()),
        Err(interruption) => return Err(interruption),
    };

    let told = running.as_ref().map(Addresses::recorded).unwrap_or_default();
    let hosts = plan.is_ok().then(|| addresses::hosts(cluster, &sightings, &told));
    let clocks = context.compare_clocks(cluster);
    let now = clocks.time.earliest;
    let clock_warning = clocks.do_clocks_disagree.then(|| trust::CLOCK_WARNING.to_owned());
    // A wrong clock can be the reason why no coordinator responds, so this does not wait for one.
    status.progress.warnings.retain(|warning| warning != trust::CLOCK_WARNING);
    status.progress.warnings.extend(clock_warning.clone());
    let trust = trust::establish(&children, context, &pods, hosts.as_ref(), clocks).await?;
    let (link, settled) =
        (trust.link, addresses::settle(cluster, &sightings, &told, &trust.lagging));
    status.certificates = Some(trust.status);
    if trust.is_moving {
        *pause = RECHECK_CERTIFICATES_AFTER;
    }
    if paused.is_none() {
        apply_surroundings(&children).await?;
        orphans::adopt_store(cluster, context, running.as_ref()).await?;
    }
    status.selector = Some(Component::Broker.selector_text(cluster));
    status.replicas = Some(pods.brokers.len() as i32);
    status.ready_replicas =
        Some(pods.brokers.values().filter(|it| pods::is_ready(it)).count() as i32);

    let unswept = clear_super_users(cluster, context, &link, running.as_ref()).await?;
    let declarable = plan.as_ref().and_then(|plan| unswept.as_ref().map_or(Ok(plan), Err));
    let image_changes =
        plan.iter().flat_map(|plan| images::changes(plan, running.as_ref(), coordinators.as_ref()));
    let image_changes = Vec::from_iter(image_changes);
    let is_rolled_out =
        (running.as_ref().zip(coordinators.as_ref())).is_some_and(|(brokers, coordinators)| {
            upgrade::is_rolled_out(brokers, coordinators, &pods, now)
        });
    let finalization = Finalization::decide(
        declarable.ok().map(|plan| &plan.cluster.spec.upgrade),
        is_rolled_out && image_changes.is_empty(),
    );
    // The level is read after the delay is stopped, so it cannot rise by itself behind a rollback.
    let declaration =
        Declaration { plan: declarable, addresses: &settled.addresses, finalization, exposure };
    let Consultation { racks, replicas, refusal, objection, described } =
        consult(cluster, context, &link, declaration, running.as_ref(), &pods).await?;
    let evictable = evictions::evictable(described.as_ref().ok());
    let protects_unready = evictions::has_unready_server(&pods);
    children.apply(&disruption_budget::brokers(cluster, evictable, protects_unready)).await?;
    memory.lock().may_place_topics = described.as_ref().is_ok_and(|it| racks.cover(it));
    status.active_coordinator =
        described.as_ref().ok().and_then(|it| pods.coordinator_at(&it.coordinator_address));
    status.recovery = described.as_ref().map(recovery::awaited).unwrap_or_default();
    if let Ok(described) = &described {
        if let Some(id) = described.cluster_id {
            let (current, previous) = (&mut status.cluster_id, &mut status.previous_cluster_id);
            Ids { current, previous }.observe(ClusterId::from(id).to_string());
        }
        let stored = record::stored_exposure(described, &Exposure::of(&cluster.spec));
        let learnt = stored.as_ref().filter(|_| exposure.is_none());
        record.update(cluster, context, status.cluster_id.as_ref(), learnt).await?;
        let storage_warnings = reclaim::look_after(
            cluster,
            context,
            &claims,
            status.cluster_id.as_deref(),
            plan.is_ok(),
        )
        .await?;
        let config = plan.as_ref().ok().map(|plan| &plan.config);
        let (versions, before) = (Versions::of(described), status.versions.take());
        if versions.is_rollback_possible && finalization.delay().is_some() {
            *pause = RECHECK_FINALIZATION_AFTER.min(*pause);
        }
        status.versions =
            upgrade::status(versions, finalization, config, before.as_ref(), now).or(before);
        let acknowledged =
            if paused.is_none() { &cluster.spec.recovery.acknowledged_losses[..] } else { &[] };
        status.losses = losses::status(&status.losses, &described.losses, acknowledged);
        if described.waiting_for.is_empty() {
            status.moves = moves::status(described);
        }
        {
            let memory = &mut *memory.lock();
            (memory.served_listeners, memory.do_all_brokers_authenticate) =
                consultation::registered_listeners(described);
            memory.expired_certificate = faults::expired_certificate(described);
        }
        let blind = memory.lock().is_denied_nodes.then(|| racks::BLIND.to_owned());
        let reported = plan.iter().flat_map(|plan| &plan.warnings).chain(&described.warnings);
        status.progress.warnings = faults::warnings(described)
            .chain(reported.cloned())
            .chain(status.versions.iter().flat_map(upgrade::warnings))
            .chain(racks.warnings(cluster, &pods))
            .chain(storage_warnings)
            .chain(rollout.hold.clone())
            .chain(blind)
            .chain(clock_warning)
            .collect();
        released::sweep(cluster, context, &link, described).await?;
    }

    let plan = plan?;
    if let (Some(refusal), Some(_)) = (&refusal, &running) {
        return Ok(refusal.clone());
    }
    if exposure.is_some() {
        record.update(cluster, context, None, exposure).await?;
        exposure::complete(&children, context, &plan, &pods, &sightings).await?;
        status.listeners = settled.statuses;
    } else if running.is_none() {
        exposure::keep_closed(&children, context, &plan).await?;
    }
    let mut brokers = stateful_set::build(&plan, replicas, running.as_ref());
    let mut wanted_coordinators = deployment::build(&plan, coordinators.as_ref());
    let level = upgrade::known_level(status);
    let hold = images::check(&plan, context, &image_changes, level, &pods.image_checks).await?;
    let hold = hold.or_else(|| {
        let described = described.as_ref().ok().filter(|_| !image_changes.is_empty())?;
        upgrade::hold_for_omissions(cluster, context, described)
    });
    if hold.is_some() {
        running.iter().for_each(|it| stateful_set::keep_template(&mut brokers, it));
        coordinators.iter().for_each(|it| deployment::keep_template(&mut wanted_coordinators, it));
    }
    racks.record(&mut brokers);
    rollout.record(&mut brokers);
    terms::record(memory.lock().declared.as_ref(), &mut brokers);
    settled.addresses.record(&mut brokers);
    let survey = Survey {
        name: Component::Broker.name(cluster),
        coordinators: children.apply(&wanted_coordinators).await?,
        brokers: children.apply(&brokers).await?,
        pods,
        described,
        now,
    };
    // No roll under an objection: a restart would let the entry take effect.
    if let Some(refusal) = refusal.or(objection) {
        return Ok(refusal);
    }
    let is_opening = {
        let closed_at = &mut memory.lock().closed_at;
        *closed_at = exposure.map_or(Some(Instant::now()), |_| *closed_at);
        closed_at.is_some_and(|at| at.elapsed() < exposure::SERVICE_PROPAGATION)
    };
    let verdict = match (advance(&children, context, &survey, &claims).await?, settled.awaited) {
        (Verdict { state: State::Ready, .. }, _) if is_opening => {
            let message = "Waiting for the Services and NetworkPolicies to reach the nodes.";
            Verdict::waiting("AwaitingAddresses", message)
        }
        (Verdict { state: State::Ready, .. }, Some(awaited)) => {
            Verdict::waiting("AwaitingAddresses", awaited)
        }
        (verdict, _) => verdict,
    };
    let verdict = match &survey.described {
        Ok(described) => {
            let verdict = faults::explain(verdict, described, &status.losses);
            match confirmation::omitted_settings(&described.omitted_settings) {
                Some(stall) => stall.over(verdict),
                None => verdict,
            }
        }
        Err(_) => verdict,
    };
    Ok(match hold {
        Some(hold) => images::explain(hold, verdict),
        None => images::find_too_old(&survey).unwrap_or(verdict),
    })
}

/// Another namespace's user must lose its name before that name becomes a super user's. Returns why
/// that is not done, in which case the spec must wait.
async fn clear_super_users(
    cluster: &StreamCluster,
    context: &Context,
    link: &Link,
    running: Option<&StatefulSet>,
) -> kube::Result<Option<Verdict>> {
    let known = {
        let memory = context.memory(cluster);
        let declared = &mut memory.lock().declared;
        *declared = declared.take().or_else(|| terms::recorded(running?));
        declared.as_ref().map(|it| it.super_users.clone()).unwrap_or_default()
    };
    if cluster.spec.super_users.iter().all(|it| known.contains(it)) {
        return Ok(None);
    }
    match link.describe().await {
        Ok(described) => released::sweep(cluster, context, link, &described).await,
        Err(unanswered) => Ok(Some(unanswered)),
    }
}

/// The objects that do not depend on the spec.
async fn apply_surroundings(children: &Children<'_>) -> Result<(), Interruption> {
    let cluster = children.parent;
    children.apply(&rbac::account(cluster)).await?;
    children.apply(&rbac::role(cluster)).await?;
    children.apply(&rbac::binding(cluster)).await?;
    children.apply(&service::coordinators(cluster)).await?;
    children.apply(&disruption_budget::coordinators(cluster)).await?;
    Ok(())
}

/// Takes the next step of a roll, if there is one, and says where the cluster stands.
async fn advance(
    children: &Children<'_>,
    context: &Context,
    survey: &Survey,
    claims: &[PersistentVolumeClaim],
) -> Result<Verdict, Interruption> {
    let cluster = children.parent;
    let verdict = match roll::next_step(survey) {
        roll::Step::Restart(pods) => roll::restart(children, context, survey, &pods).await?,
        roll::Step::Wait(verdict) => verdict,
        roll::Step::Done => {
            health::check(survey).unwrap_or_else(|| moves::verdict(survey, cluster.spec.replicas))
        }
    };
    Ok(match volumes::resize(cluster, context, &survey.brokers, claims).await? {
        Some(Verdict { state: State::Stalled, reason, message }) => Verdict::stalled(
            reason,
            format!("{message} The rest of the spec is applied. {}", verdict.message),
        ),
        Some(resizing) if verdict.state == State::Ready => resizing,
        _ => verdict,
    })
}
