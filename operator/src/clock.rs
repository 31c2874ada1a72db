//! The time by which certificates are issued and dropped. One machine's clock cannot move it.
//!
//! Three clocks are compared: the operator's, the API server's, and the one that a cluster's
//! machines agree on. While they disagree, no certificate is dropped, and a certificate that must
//! be issued is valid by all of them.

use std::time::{Duration, Instant};

use k8s_openapi::jiff::Timestamp;
use k8s_openapi::jiff::fmt::rfc2822::DateTimeParser;
use millrace_metadata::{AgreedTime, TimeBasis};
use parking_lot::Mutex;

/// Clocks that differ by no more than this agree. A reading can be late by some seconds.
const TOLERANCE: Duration = Duration::from_secs(60);
/// A clock jump that no other machine confirms is trusted once the clock has run steadily this
/// long.
const JUMP_HOLD: Duration = Duration::from_secs(10 * 60);
/// A cluster's reading confirms nothing once it is older than this.
const CLUSTER_READING_LIFE: Duration = Duration::from_secs(5 * 60);
/// The year 3000. A later reading would overflow once a certificate's lifetime is added to it.
const LATEST_READING: Timestamp = Timestamp::constant(32_503_680_000, 0);

/// Bounds on the time of day. They differ only while clocks disagree.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Time {
    pub earliest: Timestamp,
    pub latest: Timestamp,
    /// For how long the cluster's own clocks have confirmed this time, if they do. Without
    /// confirmation, a certificate is replaced only if it has expired by every clock.
    pub confirmed_for: Option<Duration>,
}

impl Time {
    /// A time that several machines confirm.
    pub(crate) fn exactly(time: Timestamp) -> Time {
        Time { earliest: time, latest: time, confirmed_for: Some(Duration::MAX) }
    }

    pub(crate) fn is_confirmed(self) -> bool {
        self.confirmed_for.is_some()
    }

    /// Whether a wait of this length, which ends at `deadline`, is certainly over. A machine may
    /// have started with a wrong clock, so the time must first have been confirmed for a while.
    pub(crate) fn has_ended(self, wait: Duration, deadline: Timestamp) -> bool {
        deadline <= self.earliest
            && self.confirmed_for.is_some_and(|held| held >= wait.min(JUMP_HOLD))
    }

    /// Widens the bounds so that they also hold for a clock that reads `time`.
    pub(crate) fn including(self, time: Timestamp) -> Time {
        if agree(time, time.clamp(self.earliest, self.latest)) {
            return self;
        }
        Time {
            earliest: self.earliest.min(time),
            latest: self.latest.max(time),
            confirmed_for: None,
        }
    }
}

/// A clock's time, and the monotonic instant at which it was read.
#[derive(Clone, Copy, Debug)]
struct Reading {
    time: Timestamp,
    at: Instant,
}

impl Reading {
    /// What that clock shows at `now`, unless it has jumped.
    fn advanced_to(self, now: Instant) -> Timestamp {
        let elapsed = now.saturating_duration_since(self.at);
        self.time.clamp(Timestamp::UNIX_EPOCH, LATEST_READING) + elapsed
    }
}

/// A cluster's last response to a request for its description.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ClusterReading {
    /// A coordinator of release 0.1 reports none.
    pub agreed: Option<AgreedTime>,
    pub at: Instant,
}

/// What a pass learns from comparing the clocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Comparison {
    pub time: Time,
    /// The operator's own clock, by which its TLS connections check certificates.
    pub local: Timestamp,
    pub do_clocks_disagree: bool,
}

/// The operator's and the API server's clocks, which all clusters share.
#[derive(Debug, Default)]
pub(crate) struct Clocks(Mutex<Readings>);

impl Clocks {
    /// Takes the `Date` header of a response from the API server.
    pub(crate) fn handle_date(&self, header: &[u8]) {
        if let Ok(time) = DateTimeParser::new().parse_timestamp(header) {
            self.0.lock().api_server = Some(Reading { time, at: Instant::now() });
        }
    }

    pub(crate) fn compare(&self, cluster: Option<ClusterReading>) -> Comparison {
        let mut readings = self.0.lock();
        readings.compare(Reading { time: Timestamp::now(), at: Instant::now() }, cluster)
    }
}

#[derive(Debug, Default)]
struct Readings {
    api_server: Option<Reading>,
    /// The last reading of the operator's clock, and since when that clock has not jumped.
    local: Option<(Reading, Instant)>,
    /// The operator's clock before a jump that is not trusted yet.
    before_jump: Option<Reading>,
}

impl Readings {
    fn compare(&mut self, local: Reading, cluster: Option<ClusterReading>) -> Comparison {
        let now = local.at;
        let steady_for = self.handle_local(local);
        let api_server = self.api_server.map(|reading| reading.advanced_to(now));
        let cluster =
            cluster.filter(|reading| now.duration_since(reading.at) <= CLUSTER_READING_LIFE);
        let agreed = cluster.and_then(|reading| Some((reading.agreed?, reading.at)));
        let cluster_bounds = agreed.iter().flat_map(|&(agreed, at)| {
            [agreed.time.earliest, agreed.time.latest].map(|bound| {
                let time = Timestamp::from_millisecond(bound.0).unwrap_or(Timestamp::UNIX_EPOCH);
                Reading { time, at }.advanced_to(now)
            })
        });
        let cluster_bounds = Vec::from_iter(cluster_bounds);

        let start =
            Time { confirmed_for: cluster.map(|_| steady_for), ..Time::exactly(local.time) };
        let others = cluster_bounds.iter().copied().chain(api_server);
        let by_all = others.fold(start, Time::including);
        // The operator and the API server may share a machine, so they cannot outvote the cluster.
        let is_confirmed_by_several = |time: &Timestamp| {
            agreed.is_some_and(|(agreed, _)| agreed.basis == TimeBasis::SeveralMachines)
                && cluster_bounds.iter().all(|&bound| agree(bound, *time))
        };
        let confirmed = [local.time].into_iter().chain(api_server).find(is_confirmed_by_several);
        let time = match (confirmed, self.before_jump) {
            (Some(time), _) => Time::exactly(time),
            (None, Some(before)) => by_all.including(before.advanced_to(now)),
            (None, None) => by_all,
        };
        let do_clocks_disagree = by_all.earliest < by_all.latest || time.earliest < time.latest;
        Comparison { time, local: local.time, do_clocks_disagree }
    }

    /// Returns for how long the operator's clock has not jumped.
    fn handle_local(&mut self, local: Reading) -> Duration {
        let (last, mut steady_since) = self.local.unwrap_or((local, local.at));
        if !agree(last.advanced_to(local.at), local.time) {
            steady_since = local.at;
            self.before_jump.get_or_insert(last);
        }
        self.local = Some((local, steady_since));
        let steady_for = local.at.duration_since(steady_since);
        self.before_jump.take_if(|_| steady_for >= JUMP_HOLD);
        steady_for
    }
}

fn agree(one: Timestamp, other: Timestamp) -> bool {
    one.duration_since(other).unsigned_abs() <= TOLERANCE
}

#[cfg(test)]
mod tests {
    use millrace_metadata::ClusterTime;

    use super::*;
    use crate::fixtures::day;

    const WAIT: Duration = Duration::from_secs(30 * 24 * 60 * 60);

    /// Each clock is given as the day that it shows.
    fn compare(
        readings: &mut Readings,
        at: Instant,
        (local, api_server): (u32, u32),
        cluster: Option<(u32, TimeBasis)>,
    ) -> Comparison {
        readings.api_server = Some(Reading { time: day(api_server), at });
        let cluster = cluster.map(|(number, basis)| {
            let time = millrace_ids::Timestamp(day(number).as_millisecond());
            let agreed = Some(AgreedTime { time: ClusterTime::exactly(time), basis });
            ClusterReading { agreed, at }
        });
        readings.compare(Reading { time: day(local), at }, cluster)
    }

    #[test]
    fn a_wrong_clock_is_outvoted_by_several_machines_or_leaves_the_time_in_doubt() {
        let (several, only) =
            (Some((50, TimeBasis::SeveralMachines)), Some((50, TimeBasis::OnlyMachine)));
        for (clocks, cluster, (earliest, latest), is_confirmed, do_disagree) in [
            ((50, 50), several, (50, 50), true, false),
            ((50, 50), only, (50, 50), true, false),
            ((50, 50), None, (50, 50), false, false),
            ((4000, 50), several, (50, 50), true, true),
            ((50, 0), several, (50, 50), true, true),
            ((90, 90), several, (50, 90), false, true),
            ((90, 50), only, (50, 90), false, true),
            ((4000, 50), None, (50, 4000), false, true),
            ((0, 50), None, (0, 50), false, true),
        ] {
            let found = compare(&mut Readings::default(), Instant::now(), clocks, cluster);
            let Comparison { time, do_clocks_disagree, .. } = found;
            assert_eq!((time.earliest, time.latest), (day(earliest), day(latest)), "{clocks:?}");
            assert_eq!((time.is_confirmed(), do_clocks_disagree), (is_confirmed, do_disagree));
        }
    }

    #[test]
    fn a_jump_of_the_only_machine_counts_once_it_has_held() {
        let (mut readings, start) = (Readings::default(), Instant::now());
        compare(&mut readings, start, (0, 0), Some((0, TimeBasis::OnlyMachine)));
        let jumped = compare(&mut readings, start, (40, 40), Some((40, TimeBasis::OnlyMachine)));
        assert_eq!((jumped.time.earliest, jumped.time.is_confirmed()), (day(0), false));

        let at = start + JUMP_HOLD;
        let cluster = Some(ClusterReading { agreed: None, at });
        let held = readings.compare(Reading { time: day(40) + JUMP_HOLD, at }, cluster);
        assert!(held.time.has_ended(WAIT, day(30)));
    }

    #[test]
    fn the_only_machine_ends_no_long_wait_just_after_a_start() {
        let cluster = Some((40, TimeBasis::OnlyMachine));
        let time = compare(&mut Readings::default(), Instant::now(), (40, 40), cluster).time;
        assert!(!time.has_ended(WAIT, day(30)));
        assert!(time.has_ended(Duration::ZERO, day(30)));
    }

    #[test]
    fn a_cluster_that_has_gone_silent_confirms_nothing() {
        let at = Instant::now();
        let local = Reading { time: day(0), at: at + CLUSTER_READING_LIFE * 2 };
        let found = Readings::default().compare(local, Some(ClusterReading { agreed: None, at }));
        assert!(!found.time.is_confirmed());
    }

    #[test]
    fn the_api_servers_date_is_read() {
        let clocks = Clocks::default();
        clocks.handle_date(b"Thu, 01 Jan 1970 00:01:40 GMT");
        assert!(clocks.compare(None).time.earliest.as_second() < 1000);
        clocks.handle_date(b"Fri, 01 Jan 9999 00:00:00 GMT");
        assert!(clocks.compare(None).time.latest < LATEST_READING + WAIT);
    }
}
