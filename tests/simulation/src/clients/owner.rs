//! The owner, who moves replicas, and gives up whatever the coordinator says that it is waiting for.

use millrace_coordinator_core::{AdminOverride, Reassignment, Request, Response};
use millrace_ids::BrokerId;
use millrace_metadata::ClusterSpec;

use super::Client;
use crate::coordinator::ask;
use crate::plan::PARTITIONS;
use crate::runtime::{dice, sleep};

impl Client {
    /// Never to fewer than three replicas, on which the budget of faults rests. Beyond it the
    /// size stays, or a lost store and three new volumes would found another cluster.
    pub(crate) async fn move_replicas(self) {
        let brokers = self.world.plan.brokers;
        while self.goes_on().await {
            let mut ids = Vec::from_iter((0..brokers as i32).map(BrokerId));
            let factor = dice::pick(&[3, 3, 4]).min(brokers);
            let target =
                Vec::from_iter((0..factor).map(|_| ids.swap_remove(dice::below(ids.len()))));
            let reassignment = Reassignment {
                partition: dice::pick(&PARTITIONS),
                target: dice::percent(75).then_some(target),
                allow_replication_factor_change: true,
            };
            let request = match self.world.plan.keeps_to_budget && dice::percent(10) {
                true => Request::ApplySpec(
                    ClusterSpec {
                        broker_count: 3 + dice::below(brokers - 2) as u32,
                        ..self.world.plan.spec()
                    },
                    None,
                ),
                false => Request::Reassign(vec![reassignment]),
            };
            self.busy(async { _ = ask(&self.world, self.caller, &request).await }).await;
            sleep(dice::millis(0..dice::pick(&[10, 2000]))).await;
        }
    }

    pub(crate) async fn accept_losses(self) {
        loop {
            sleep(dice::millis(2000..20_000)).await;
            let reply = ask(&self.world, self.caller, &Request::Describe).await;
            let Some(Response::Description(described)) = reply.map(|it| it.response) else {
                continue;
            };
            if !described.awaited_losses.is_empty() {
                let consent = AdminOverride {
                    accepted_losses: described.awaited_losses,
                    ..AdminOverride::default()
                };
                ask(&self.world, self.caller, &Request::Recover(consent)).await;
            }
        }
    }
}
