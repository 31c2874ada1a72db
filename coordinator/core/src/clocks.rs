//! Derives one time of day from the clocks of all machines, so that no single clock decides it.

use std::collections::BTreeMap;
use std::time::Duration;

use millrace_ids::{BrokerId, Moment, Timestamp};
use millrace_metadata::{AgreedTime, ClusterClock, ClusterState, ClusterTime, TimeBasis};

use crate::queries::members;

/// A reading counts for this long, or for three health checks if that is longer.
const MAX_READING_AGE: Duration = Duration::from_secs(5);

/// The time that one process's clock showed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ClockReading {
    /// Processes that share a clock have the same machine id.
    pub machine_id: u64,
    pub time: Timestamp,
}

#[derive(Debug)]
pub struct Clocks {
    max_reading_age: Duration,
    /// Each broker's last reading, and when it arrived. An expired reading still shows which machine
    /// the broker runs on.
    brokers: BTreeMap<BrokerId, (ClockReading, Moment)>,
}

impl Clocks {
    pub fn new(check_interval: Duration) -> Clocks {
        Clocks {
            max_reading_age: MAX_READING_AGE.max(check_interval * 3),
            brokers: BTreeMap::new(),
        }
    }

    pub fn handle_reading(&mut self, now: Moment, broker: BrokerId, reading: ClockReading) {
        self.brokers.insert(broker, (reading, now));
    }

    /// Returns the median time, with one vote for each machine. `own` is the coordinator's reading
    /// at `now`.
    pub fn agreed_time(&self, now: Moment, own: ClockReading, state: &ClusterState) -> AgreedTime {
        let mut machines = BTreeMap::from([(own.machine_id, vec![ClusterTime::exactly(own.time)])]);
        for &(reading, arrival) in self.brokers.values() {
            if now.since(arrival) > self.max_reading_age {
                continue;
            }
            let offset_ms = ClusterClock::offset_ms(reading.time, arrival);
            let time = Timestamp(offset_ms.saturating_add(now.0.as_millis() as i64));
            machines.entry(reading.machine_id).or_default().push(ClusterTime::exactly(time));
        }
        let runs_on_this_machine = |broker| {
            let reading = self.brokers.get(&broker);
            reading.is_some_and(|(reading, _)| reading.machine_id == own.machine_id)
        };
        let basis = if machines.len() > 1 {
            TimeBasis::SeveralMachines
        } else if members(state).all(runs_on_this_machine) {
            TimeBasis::OnlyMachine
        } else {
            TimeBasis::Unconfirmed
        };
        AgreedTime { time: median(machines.into_values().map(median).collect()), basis }
    }
}

/// Returns the narrowest bounds that a majority confirms. `votes` must not be empty.
fn median(mut votes: Vec<ClusterTime>) -> ClusterTime {
    votes.sort_by_key(|vote| vote.earliest);
    let earliest = votes[(votes.len() - 1) / 2].earliest;
    votes.sort_by_key(|vote| vote.latest);
    let latest = votes[votes.len() / 2].latest;
    assert!(earliest <= latest, "the agreed time is a range that is not empty");
    ClusterTime { earliest, latest }
}
