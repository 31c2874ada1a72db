//! The StreamCluster reconciler.
//!
//! A pass is a sequence of stages, because later decisions depend on the results of earlier writes.
//! Each stage has its own module, and observes, plans and applies. `pass` runs the stages in order,
//! and `status` turns their findings into the cluster's status.

mod addresses;
mod bucket_credentials;
mod certificate_delivery;
mod certificates;
mod cluster_record;
mod coordinator_objects;
mod coordinator_sync;
mod deletion;
mod effective_spec;
mod evictions;
pub(crate) mod faults;
mod garbage_collection;
mod health;
mod images;
#[cfg(test)]
mod listener_tests;
mod listeners;
pub(crate) mod losses;
mod moves;
mod network;
mod object_storage;
#[cfg(test)]
mod object_storage_tests;
mod observed;
mod omissions;
mod operator_rollout;
mod pass;
mod peers;
#[cfg(test)]
mod plan_tests;
pub(crate) mod pods;
pub(crate) mod poll;
mod preflight;
mod racks;
mod readiness;
mod reclaim;
mod recovery;
mod restored_mirrors;
mod rolling_restart;
mod sharing_record;
mod status;
#[cfg(test)]
mod tests;
mod upgrade;
#[cfg(test)]
mod upgrade_tests;
mod volumes;
mod workloads;

use std::sync::Arc;

use kube::runtime::controller::Action;
use millrace_crds::StreamCluster;

use crate::condition::{State, TransientError, separate_transient};
use crate::context::Context;
use crate::finalizer::{self, Lifecycle};
use crate::report;
pub(crate) use omissions::Exposure;
use status::Findings;

pub(crate) async fn reconcile(
    cluster: Arc<StreamCluster>,
    context: Arc<Context>,
) -> Result<Action, TransientError> {
    let (cluster, context) = (&*cluster, &*context);
    let (findings, outcome) = match Lifecycle::of(cluster) {
        Lifecycle::New => return finalizer::add(cluster, context).await,
        Lifecycle::Live => pass::run(cluster, context).await,
        Lifecycle::Deleting => match deletion::run(cluster, context).await {
            Ok(()) => {
                context.forget(cluster);
                return finalizer::remove(cluster, context).await;
            }
            Err(error) => (Findings::default(), Err(error)),
        },
        Lifecycle::Finalized => return Ok(Action::await_change()),
    };
    let plan = status::plan(cluster, &context.options, findings, separate_transient(outcome)?);

    context.memory(cluster).lock().was_ready = plan.report.condition.state == State::Ready;
    if plan.ends_rollout_turn {
        operator_rollout::end_turn(cluster, context);
    }
    let action = plan.report.condition.requeue(plan.recheck_after);
    report::write(context, cluster, plan.report).await?;
    for event in plan.events {
        event.publish(context, cluster).await;
    }
    Ok(action)
}
