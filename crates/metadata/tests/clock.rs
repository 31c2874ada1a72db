//! The time by which a broker timestamps and expires data.

use std::time::Duration;

use millrace_ids::*;
use millrace_metadata::*;

const START_MS: i64 = 1_800_000_000_000;
const WEEK_S: i64 = 7 * 86_400;
const HOLD: Duration = Duration::from_secs(600);

fn at(seconds: i64) -> Moment {
    Moment(Duration::from_secs(seconds.unsigned_abs()))
}

/// Returns the wall-clock time at `seconds` after the origin of the monotonic clock.
fn time(seconds: i64) -> Timestamp {
    Timestamp(START_MS + seconds * 1000)
}

/// The clocks agree on a time that is `skew_s` ahead of the real one.
fn agree(clock: &mut ClusterClock, now_s: i64, skew_s: i64, basis: TimeBasis) {
    let agreed = AgreedTime { time: ClusterTime::exactly(time(now_s + skew_s)), basis };
    clock.handle_agreed_time(at(now_s), agreed, HOLD);
}

#[test]
fn the_local_clock_counts_only_while_it_agrees() {
    let mut clock = ClusterClock::new(None);
    agree(&mut clock, 0, 0, TimeBasis::SeveralMachines);
    assert_eq!(clock.time(at(50), time(51)), ClusterTime::exactly(time(51)));
    for skew_s in [WEEK_S, -WEEK_S] {
        assert_eq!(clock.time(at(50), time(50 + skew_s)), ClusterTime::exactly(time(50)));
    }
}

#[test]
fn nothing_expires_until_a_clock_is_trusted() {
    let mut clock = ClusterClock::new(None);
    let untrusted = ClusterTime { earliest: Timestamp(0), latest: time(5) };
    assert_eq!(clock.time(at(5), time(5)), untrusted);
    agree(&mut clock, 1, 0, TimeBasis::OnlyMachine);
    assert_eq!(clock.time(at(5), time(5)), untrusted);
    agree(&mut clock, 601, 0, TimeBasis::OnlyMachine);
    assert_eq!(clock.time(at(605), time(605)), ClusterTime::exactly(time(605)));
}

#[test]
fn a_jump_that_several_machines_confirm_is_trusted_at_once() {
    let mut clock = ClusterClock::new(Some(START_MS));
    agree(&mut clock, 1, WEEK_S, TimeBasis::SeveralMachines);
    assert_eq!(clock.time(at(2), time(2)), ClusterTime::exactly(time(2 + WEEK_S)));
}

#[test]
fn a_jump_of_the_only_machine_widens_the_bounds_until_it_has_held() {
    for skew_s in [WEEK_S, -WEEK_S] {
        let mut clock = ClusterClock::new(Some(START_MS));
        for now_s in [1, 600] {
            agree(&mut clock, now_s, skew_s, TimeBasis::OnlyMachine);
            let earliest = time(now_s + skew_s.min(0));
            let latest = time(now_s + skew_s.max(0));
            assert_eq!(
                clock.time(at(now_s), time(now_s + skew_s)),
                ClusterTime { earliest, latest }
            );
            assert!(clock.doubts_agreed_time());
        }
        agree(&mut clock, 601, skew_s, TimeBasis::OnlyMachine);
        let jumped = time(601 + skew_s);
        assert_eq!(clock.time(at(601), jumped), ClusterTime::exactly(jumped));
        assert!(!clock.doubts_agreed_time());
    }
}

#[test]
fn a_jump_that_was_reverted_must_persist_for_the_whole_hold_again() {
    let mut clock = ClusterClock::new(Some(START_MS));
    for (now_s, skew_s) in [(1, WEEK_S), (300, 0), (400, WEEK_S), (700, WEEK_S)] {
        agree(&mut clock, now_s, skew_s, TimeBasis::OnlyMachine);
    }
    assert_eq!(clock.time(at(700), time(700 + WEEK_S)).earliest, time(700));
}

#[test]
fn a_jump_is_never_trusted_while_other_machines_are_silent() {
    let mut clock = ClusterClock::new(Some(START_MS));
    for now_s in [1, 10_000] {
        agree(&mut clock, now_s, WEEK_S, TimeBasis::Unconfirmed);
        assert_eq!(clock.time(at(now_s), time(now_s + WEEK_S)).earliest, time(now_s));
    }
}

#[test]
fn the_earlier_of_two_clocks_does_not_stamp_data_once_the_later_one_is_silent() {
    let mut clock = ClusterClock::new(Some(START_MS));
    let bounds = |now_s| ClusterTime { earliest: time(now_s - WEEK_S), latest: time(now_s) };
    let agreed = AgreedTime { time: bounds(1), basis: TimeBasis::SeveralMachines };
    clock.handle_agreed_time(at(1), agreed, HOLD);
    agree(&mut clock, 2, -WEEK_S, TimeBasis::Unconfirmed);
    assert_eq!(clock.time(at(3), time(3)), bounds(3));
}

#[test]
fn a_broker_whose_clock_is_behind_stamps_data_by_the_coordinators_until_a_time_is_agreed() {
    for trusted_ms in [None, Some(START_MS - WEEK_S * 1000)] {
        let mut clock = ClusterClock::new(trusted_ms);
        agree(&mut clock, 1, 0, TimeBasis::Unconfirmed);
        let ClusterTime { earliest, latest } = clock.time(at(2), time(2 - WEEK_S));
        assert_eq!(latest, time(2));
        assert!(earliest <= time(2 - WEEK_S));
    }
}

#[test]
fn a_rebooted_machine_has_no_confirmed_time_until_another_machine_reports() {
    let mut clock = ClusterClock::new(None);
    agree(&mut clock, 0, -WEEK_S, TimeBasis::Unconfirmed);
    assert!(clock.is_unconfirmed());
    agree(&mut clock, 1, 0, TimeBasis::SeveralMachines);
    assert!(!clock.is_unconfirmed());
    assert!(!ClusterClock::new(Some(START_MS)).is_unconfirmed());
}
