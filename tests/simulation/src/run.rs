//! One run, from its seed to its verdict.

use std::cell::RefCell;
use std::rc::Rc;

use millrace_coordinator_core::Request;
use millrace_ids::{BrokerId, PartitionId};

use crate::broker::Node;
use crate::coordinator::{self, Coordinator};
use crate::faults::{self, Fault};
use crate::history::{Check, Violation};
use crate::network::Caller;
use crate::plan::{Plan, TRANSACTIONS, label};
use crate::runtime::{self, Process, dice, ms, now, sleep};
use crate::world::World;
use crate::{audit, clients, healing, logging};

#[derive(Debug)]
pub(crate) struct Outcome {
    pub(crate) verdict: Verdict,
    pub(crate) faults: Vec<Fault>,
    pub(crate) records: usize,
    pub(crate) transactions: usize,
    pub(crate) seconds: u64,
    /// The dice's next number, which any difference between two runs would change.
    pub(crate) fingerprint: u64,
}

#[derive(Debug)]
pub(crate) enum Verdict {
    Kept,
    /// Beyond the budget, the coordinator warned of the loss.
    Reported,
    /// Beyond the budget, a partition was offline until the owner accepted the loss.
    Accepted,
    /// The store and every volume were destroyed, so that nothing knows of the topics.
    Erased,
    Broken(Vec<Violation>),
}

pub(crate) fn run(seed: u64) -> Outcome {
    let outcome = Rc::new(RefCell::new(None));
    let slot = outcome.clone();
    runtime::run(seed, async move { _ = slot.replace(Some(play().await)) });
    outcome.take().expect("the run has ended")
}

async fn play() -> Outcome {
    let world = World::new(Plan::draw());
    tracing::info!("{:?}", world.plan);
    start_servers(&world);
    let caller = Caller { machine: world.client_machines[0], may_echo: false };
    let create = Request::CreateTopics { topics: world.plan.topics(), validate_only: false };
    while !healing::is_whole(&world) {
        assert!(now().0.as_secs() < 30, "the cluster does not start");
        coordinator::ask(&world, caller, &create).await;
        sleep(ms(100)).await;
    }
    let volumes = Vec::from_iter(world.volumes.iter().map(|it| it.borrow().id));
    clients::start(&world);
    let faults = faults::inflict(&world).await;
    sleep(dice::millis(0..2000)).await;
    world.is_winding_down.set(true);
    audit::conclude(&world).await;

    let verdict = match judge(&world, &logging::take_warnings()) {
        _ if world.store.state().topics().next().is_none()
            && world.volumes.iter().zip(&volumes).all(|(now, first)| now.borrow().id != *first) =>
        {
            Verdict::Erased
        }
        verdict => verdict,
    };
    world.dismantle();
    let history = world.history.borrow();
    Outcome {
        verdict,
        faults,
        records: history.partitions.values().map(|told| told.entries.len()).sum(),
        transactions: history.commits.values().filter(|it| it.is_acknowledged).count(),
        seconds: now().0.as_secs(),
        fingerprint: dice::any(),
    }
}

fn start_servers(world: &Rc<World>) {
    let init = Process::new("init".into());
    for nth in 0..world.plan.brokers {
        let world = world.clone();
        init.spawn(async move {
            let start = |process: &Process| Node::start(&world, BrokerId(nth as i32), process);
            world.brokers[nth].supervise(format!("broker {nth}"), start).await;
        });
    }
    for nth in 0..world.plan.coordinators {
        let world = world.clone();
        init.spawn(async move {
            let host = &world.coordinators[nth];
            let start = |process: &Process| Coordinator::start(&world, host.port.machine, process);
            host.supervise(format!("coordinator {nth}"), start).await;
        });
    }
}

fn judge(world: &World, warnings: &[String]) -> Verdict {
    let mut history = world.history.borrow_mut();
    if world.plan.keeps_to_budget
        && let Some(alarm) = warnings.iter().find(|it| it.contains("\" lost committed records"))
    {
        history.breach(Check::FalseAlarm, None, alarm);
    }
    let mut violations = history.violations.clone();
    if violations.is_empty() {
        return Verdict::Kept;
    } else if world.plan.keeps_to_budget {
        return Verdict::Broken(violations);
    }
    let warns_of = |what: &str| {
        warnings.iter().any(|it| {
            it.contains(what)
                && ["lost changes", "lost committed", "lost data", "may be lost"]
                    .iter()
                    .any(|loss| it.contains(loss))
        })
    };
    // A transaction's records depend on its own partition too.
    let is_reported = |id: Option<PartitionId>| {
        ["the store had".into(), id.map(label).unwrap_or_default(), label(TRANSACTIONS)]
            .iter()
            .any(|it| warns_of(it))
    };
    violations.retain(|it| it.check == Check::NotHealed || !is_reported(it.partition));
    match violations[..] {
        [] if warns_of("an administrator accepted") => Verdict::Accepted,
        [] => Verdict::Reported,
        _ => Verdict::Broken(violations),
    }
}
