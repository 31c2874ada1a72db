//! Failure detection, and the high watermarks that health checks carry.

use std::time::Duration;

use millrace_coordinator_core::*;
use millrace_ids::*;

use crate::harness::*;

type Responded = Option<CheckOutcome<Vec<HighWatermark>>>;

struct Fixture {
    checker: HealthChecker,
    now: Moment,
}

impl Fixture {
    fn new() -> Fixture {
        let mut checker = HealthChecker::new(INTERVAL);
        checker.handle_state(Moment::default(), TestCluster::three_replicas().stored);
        let mut fixture = Fixture { checker, now: Moment::default() };
        assert_eq!(fixture.run(1000, |_| Some(CheckOutcome::Responded(Vec::new()))).len(), 1);
        fixture
    }

    /// Returns each change in the health of broker 0, with the milliseconds that it took.
    fn run(
        &mut self,
        ms: u64,
        mut response: impl FnMut(&HealthCheck) -> Responded,
    ) -> Vec<(u64, BrokerHealth)> {
        let mut reports = Vec::new();
        for elapsed in (0..ms).step_by(10) {
            for check in self.checker.poll_checks(self.now, |_| true) {
                if let Some(outcome) = response(&check) {
                    self.checker.handle_outcome(self.now, &check, outcome);
                }
            }
            let report = self.checker.poll_report();
            reports.extend(report.health.get(&BrokerId(0)).map(|&(_, health)| (elapsed, health)));
            self.now = self.now + Duration::from_millis(10);
        }
        reports
    }
}

#[test]
fn three_misses_in_a_row_are_death() {
    for (response, expected) in [
        (None, [(500, BrokerHealth::Suspect), (1500, BrokerHealth::Unresponsive)]),
        (
            Some(CheckOutcome::Unhealthy),
            [(0, BrokerHealth::Suspect), (1000, BrokerHealth::Unresponsive)],
        ),
        (Some(CheckOutcome::Refused), [(0, BrokerHealth::Suspect), (80, BrokerHealth::Gone)]),
    ] {
        assert_eq!(Fixture::new().run(5000, |_| response.clone()), expected);
    }
}

#[test]
fn a_response_between_misses_starts_the_count_again() {
    let mut checks = 0;
    let reports = Fixture::new().run(20_000, |check| {
        checks += u32::from(check.broker == BrokerId(0));
        (checks % 3 == 0).then_some(CheckOutcome::Responded(Vec::new()))
    });
    assert!(
        reports
            .iter()
            .all(|(_, health)| matches!(health, BrokerHealth::Alive | BrokerHealth::Suspect))
    );
    assert!(reports.len() > 10);
}

#[test]
fn a_coordinator_that_stalls_counts_no_misses() {
    let mut fixture = Fixture::new();
    for _ in 0..10 {
        assert_eq!(fixture.run(10, |_| None), []);
        fixture.now = fixture.now + INTERVAL * 2;
    }
}

#[test]
fn only_the_leaders_high_watermark_reaches_the_followers_and_only_once() {
    let high_watermark = |offset| HighWatermark {
        partition: PARTITION,
        leader_epoch: LeaderEpoch(0),
        offset: Offset(offset),
    };
    let mut sent = Vec::new();
    Fixture::new().run(3000, |check| {
        sent.extend(check.high_watermarks.iter().map(|mark| (check.broker.0, mark.offset.0)));
        Some(CheckOutcome::Responded(vec![high_watermark(if check.broker == BrokerId(0) {
            5
        } else {
            9
        })]))
    });
    assert_eq!(sent, [(1, 5), (2, 5)]);
}
