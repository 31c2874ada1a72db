//! Whether the cluster has healed, and its clients have come to rest.

use std::collections::BTreeSet;
use std::time::Duration;

use millrace_ids::{BrokerId, PartitionId};
use millrace_log::Log;
use millrace_metadata::BrokerStatus;

use crate::clients::MEMBERS;
use crate::history::Check;
use crate::plan::{LEDGERS, PARTITIONS, WRITTEN, label};
use crate::runtime::{ms, now, sleep};
use crate::world::World;

/// The coordinator's longest backoff, and some more.
pub(crate) const HEALING_TIME: Duration = Duration::from_secs(400);

/// Every broker is registered, has the stored state, and is in sync.
pub(crate) fn is_whole(world: &World) -> bool {
    flaw(world).is_none()
}

/// Or gives up, with what was still in the way.
pub(crate) async fn await_rest(world: &World) -> Result<(), (Check, String)> {
    let began = now();
    while let Some((check, obstacle)) = (flaw(world).map(|it| (Check::NotHealed, it)))
        .or_else(|| Some((Check::Stuck, unrest(world)?)))
    {
        let mut patience = HEALING_TIME;
        if check == Check::Stuck && !world.history.borrow().violations.is_empty() {
            patience /= 10;
        }
        if now() > began + patience {
            return Err((check, obstacle));
        }
        sleep(ms(250)).await;
    }
    Ok(())
}

fn flaw(world: &World) -> Option<String> {
    let state = world.store.state();
    for (host, id) in world.brokers.iter().zip((0..).map(BrokerId)) {
        let (node, known) = (host.port.server().map(|(_, node)| node), state.broker(id));
        let is_current = node.zip(known).is_some_and(|(node, known)| {
            (known.incarnation, known.status) == (node.incarnation, BrokerStatus::Live)
                && node.state().position() == state.position()
        });
        if !is_current {
            return Some(format!("broker {id} is not live with the stored state"));
        }
    }
    let is_short = |id: &PartitionId| {
        state
            .partition(*id)
            .is_none_or(|it| it.isr.len() < it.replicas.len() || it.reassignment.is_some())
    };
    let id = PARTITIONS.into_iter().find(is_short)?;
    Some(format!("{} is {:?}", label(id), state.partition(id)))
}

/// What has yet to come to rest in a cluster that is whole.
fn unrest(world: &World) -> Option<String> {
    let (state, mut history) = (world.store.state(), world.history.borrow_mut());
    if history.busy_clients > 0 {
        return Some(format!("{} clients get no answer", history.busy_clients));
    }
    for id in WRITTEN {
        let positions = history.told(id).positions;
        let has_lost =
            history.violations.iter().any(|it| (it.check, it.partition) == (Check::Lost, Some(id)));
        for broker in state.partition(id)?.brokers() {
            let end = world.broker(broker).port.server()?.1.with_log(id, Log::end_offset);
            if end.is_none() || (positions.map(Some) != [end; 2] && !has_lost) {
                return Some(format!(
                    "{} ends at {end:?} on broker {broker}, and is read to {positions:?}",
                    label(id)
                ));
            }
        }
    }
    let shares = Vec::from_iter(MEMBERS.filter_map(|member| history.assignments.get(&member)));
    let is_shared = shares.iter().all(|it| it.len() == 1)
        && BTreeSet::from_iter(&shares).len() == LEDGERS.len();
    (!is_shared).then(|| format!("the group's members hold {shares:?}"))
}
