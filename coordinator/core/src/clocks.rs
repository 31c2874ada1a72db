//! Deriving one time of day from the clocks of all machines, so that no single clock decides it.

use std::collections::BTreeMap;
use std::time::Duration;

use millrace_ids::{BrokerId, Moment, Timestamp};
use millrace_metadata::{AgreedTime, ClusterClock, ClusterState, ClusterTime, TimeBasis};

use crate::placement::members;

/// A reading counts for this long, or for three health checks if that is longer.
const READING_LIFE: Duration = Duration::from_secs(5);

/// What one process's clock showed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ClockReading {
    /// The same for all processes that share a clock.
    pub machine_id: u64,
    pub time: Timestamp,
}

#[derive(Debug)]
pub struct Clocks {
    reading_life: Duration,
    /// Each broker's last reading and when it came. An old one still tells where the broker runs.
    brokers: BTreeMap<BrokerId, (ClockReading, Moment)>,
}

impl Clocks {
    pub fn new(check_interval: Duration) -> Clocks {
        Clocks { reading_life: READING_LIFE.max(check_interval * 3), brokers: BTreeMap::new() }
    }

    pub fn handle_reading(&mut self, now: Moment, broker: BrokerId, reading: ClockReading) {
        self.brokers.insert(broker, (reading, now));
    }

    /// Each machine has one vote. `own` is the coordinator's reading at `now`.
    pub fn agreed_time(&self, now: Moment, own: ClockReading, state: &ClusterState) -> AgreedTime {
        let mut machines = BTreeMap::from([(own.machine_id, vec![ClusterTime::exactly(own.time)])]);
        let readings = self.brokers.values().filter(|(_, at)| now.since(*at) <= self.reading_life);
        for &(reading, at) in readings {
            let offset_ms = ClusterClock::offset_ms(reading.time, at);
            let time = Timestamp(offset_ms.saturating_add(now.0.as_millis() as i64));
            machines.entry(reading.machine_id).or_default().push(ClusterTime::exactly(time));
        }
        let runs_here = |broker| {
            self.brokers
                .get(&broker)
                .is_some_and(|(reading, _)| reading.machine_id == own.machine_id)
        };
        let basis = match machines.len() {
            2.. => TimeBasis::SeveralMachines,
            _ if members(state).all(runs_here) => TimeBasis::OnlyMachine,
            _ => TimeBasis::Unconfirmed,
        };
        AgreedTime { time: median(machines.into_values().map(median).collect()), basis }
    }
}

/// The narrowest bounds that a majority confirms. `votes` is not empty.
fn median(mut votes: Vec<ClusterTime>) -> ClusterTime {
    votes.sort_by_key(|vote| vote.earliest);
    let earliest = votes[(votes.len() - 1) / 2].earliest;
    votes.sort_by_key(|vote| vote.latest);
    ClusterTime { earliest, latest: votes[votes.len() / 2].latest }
}
