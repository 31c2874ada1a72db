use std::time::Duration;

use millrace_coordinator_core::*;
use millrace_ids::*;

use crate::world::*;

type Responded = Option<CheckOutcome<Vec<HighWatermark>>>;

struct Checker {
    liveness: HealthChecker,
    now: Moment,
}

impl Checker {
    fn new() -> Checker {
        let mut liveness = HealthChecker::new(INTERVAL);
        liveness.handle_state(Moment::default(), World::trio().stored);
        let mut checker = Checker { liveness, now: Moment::default() };
        assert_eq!(checker.run(1000, |_| Some(CheckOutcome::Responded(Vec::new()))).len(), 1);
        checker
    }

    /// Broker 0's verdicts, each with the milliseconds that it took.
    fn run(
        &mut self,
        ms: u64,
        mut answer: impl FnMut(&HealthCheck) -> Responded,
    ) -> Vec<(u64, BrokerHealth)> {
        let mut verdicts = Vec::new();
        for elapsed in (0..ms).step_by(10) {
            for check in self.liveness.poll_checks(self.now, |_| true) {
                if let Some(outcome) = answer(&check) {
                    self.liveness.handle_outcome(self.now, &check, outcome);
                }
            }
            let report = self.liveness.poll_report();
            verdicts.extend(report.health.get(&BrokerId(0)).map(|it| (elapsed, it.1)));
            self.now = self.now + Duration::from_millis(10);
        }
        verdicts
    }
}

#[test]
fn three_misses_in_a_row_are_death() {
    for (answer, expected) in [
        (None, [(500, BrokerHealth::Suspect), (1500, BrokerHealth::Unresponsive)]),
        (
            Some(CheckOutcome::Unhealthy),
            [(0, BrokerHealth::Suspect), (1000, BrokerHealth::Unresponsive)],
        ),
        (Some(CheckOutcome::Refused), [(0, BrokerHealth::Suspect), (80, BrokerHealth::Gone)]),
    ] {
        assert_eq!(Checker::new().run(5000, |_| answer.clone()), expected);
    }
}

#[test]
fn an_answer_between_misses_starts_the_count_again() {
    let mut checks = 0;
    let verdicts = Checker::new().run(20_000, |check| {
        checks += u32::from(check.broker == BrokerId(0));
        (checks % 3 == 0).then_some(CheckOutcome::Responded(Vec::new()))
    });
    assert!(verdicts.iter().all(|it| matches!(it.1, BrokerHealth::Alive | BrokerHealth::Suspect)));
    assert!(verdicts.len() > 10);
}

#[test]
fn a_coordinator_that_stalls_counts_no_misses() {
    let mut checker = Checker::new();
    for _ in 0..10 {
        assert_eq!(checker.run(10, |_| None), []);
        checker.now = checker.now + INTERVAL * 2;
    }
}

#[test]
fn only_the_leaders_committed_offset_reaches_the_followers_and_only_once() {
    let at = |offset| HighWatermark {
        partition: PARTITION,
        leader_epoch: LeaderEpoch(0),
        offset: Offset(offset),
    };
    let mut told = Vec::new();
    Checker::new().run(3000, |check| {
        told.extend(check.high_watermarks.iter().map(|it| (check.broker.0, it.offset.0)));
        Some(CheckOutcome::Responded(vec![at(if check.broker == BrokerId(0) { 5 } else { 9 })]))
    });
    assert_eq!(told, [(1, 5), (2, 5)]);
}
