use std::collections::BTreeSet;

use super::certificate::DAY;
use super::*;
use crate::fixtures::{authority, between, day, on};

/// `number` is the day, counted from the CA's creation. The overlap is 30 days.
fn advance(
    authority: &CertificateAuthority,
    number: u32,
    request: Option<&str>,
    is_delivered: bool,
) -> CertificateAuthority {
    let request = request.map(str::to_owned);
    let parameters = RotationParameters {
        now: on(number),
        overlap: DAY * 30,
        request: request.as_ref(),
        is_delivered,
    };
    let generate = || new_authority("events", CaPurpose::Clients, on(number));
    authority.clone().advance(parameters, generate).unwrap()
}

/// Each step has a day, a request, and whether everything is delivered. CAs get letters in the
/// order in which they appear: `Ab` trusts both, and `A` signs.
#[track_caller]
fn assert_timeline(steps: &[(u32, Option<&str>, bool, &str)]) {
    let (mut authority, mut seen) = (authority(), Vec::<String>::new());
    seen.push(authority.signer.certificate.clone());
    for &(number, request, is_delivered, expected) in steps {
        authority = advance(&authority, number, request, is_delivered);
        let bundle = authority.bundle();
        let letter = |pem: &str| {
            if !seen.iter().any(|known| known == pem) {
                seen.push(pem.to_owned());
            }
            let first = if pem == authority.signer.certificate { b'A' } else { b'a' };
            char::from(first + seen.iter().position(|known| known == pem).unwrap() as u8)
        };
        let found: String = bundle.split_inclusive("END CERTIFICATE-----\n").map(letter).collect();
        assert_eq!(found, expected, "on day {number}");
    }
}

#[test]
fn each_stage_waits_for_delivery_and_then_for_the_overlap() {
    assert_timeline(&[
        (2900, None, true, "A"),
        (2921, None, true, "Ab"),
        (3000, None, false, "Ab"),
        (3001, None, true, "Ab"),
        (3030, None, true, "Ab"),
        (3031, None, true, "aB"),
        (3100, None, false, "aB"),
        (3101, None, true, "aB"),
        (3131, None, true, "B"),
        (3700, None, true, "B"),
    ]);
}

#[test]
fn each_new_request_is_served_once_and_in_turn() {
    assert_timeline(&[
        (1, Some("x"), true, "Ab"),
        (2, Some("y"), true, "Ab"),
        (32, Some("y"), true, "aB"),
        (33, Some("y"), true, "aB"),
        (63, Some("y"), true, "B"),
        (64, Some("x"), true, "B"),
        (65, None, true, "B"),
        (66, Some("y"), true, "Bc"),
    ]);
}

#[test]
fn an_operator_that_was_away_catches_up() {
    // An expired CA is replaced at once, by its successor if that is still valid.
    assert_timeline(&[(3650, None, false, "B")]);
    assert_timeline(&[(3000, None, false, "Ab"), (4000, None, false, "B")]);
    assert_timeline(&[(3000, None, false, "Ab"), (9000, None, false, "C")]);
    // A stage that nobody was seen to hold is not skipped.
    assert_timeline(&[(1, Some("x"), true, "Ab"), (900, None, true, "Ab")]);
}

#[test]
fn an_overlap_does_not_outlast_the_signer() {
    let trusting = advance(&advance(&authority(), 3640, None, true), 3641, None, true);
    let now = Time::exactly(day(3649) + DAY / 2);
    let parameters =
        RotationParameters { now, overlap: DAY * 30, request: None, is_delivered: true };
    let retiring = trusting.advance(parameters, || unreachable!()).unwrap();
    assert!(matches!(retiring.stage, Stage::Retiring(_)));
    assert!(advance(&retiring, 3650, None, false).stage == Stage::Steady);
}

#[test]
fn a_leaf_stays_until_it_is_old_damaged_short_of_a_name_or_by_another_signer() {
    let (signer, other) = (authority().signer, authority().signer);
    let hosts = |names: &[&str]| BTreeSet::from_iter(names.iter().map(ToString::to_string));
    let all = hosts(&["*.brokers.svc", "10.0.0.1", "fd00::1"]);
    let subject = Subject::Listener(&all);
    let leaf = signer.issue(subject, on(5)).unwrap();
    assert_eq!(
        [2, 5, 100, 130].map(|number| leaf.is_usable_for(subject, &signer, on(number))),
        [false, true, true, false]
    );
    assert!(leaf.is_usable_for(Subject::Listener(&hosts(&["10.0.0.1"])), &signer, on(5)));
    assert!(!leaf.is_usable_for(Subject::Listener(&hosts(&["10.0.0.2"])), &signer, on(5)));
    assert!(!leaf.is_usable_for(Subject::User("alice"), &signer, on(5)));
    assert!(!leaf.is_usable_for(subject, &other, on(5)));
    assert!(!Credential { key: other.key, ..leaf }.is_usable_for(subject, &signer, on(5)));

    let last = signer.issue(subject, on(3640)).unwrap();
    assert_eq!(last.check().unwrap().expires, day(3650));
}

#[test]
fn only_a_part_has_a_role() {
    let (now, signer) = (on(0), authority().signer);
    let security = |subject| {
        let leaf = signer.issue(subject, now).unwrap();
        Security::from_pem(&signer.certificate, leaf.certificate, leaf.key)
    };
    let broker = security(Subject::Component(PeerRole::Broker)).unwrap();
    assert!(broker.has_role(PeerRole::Broker) && !broker.has_role(PeerRole::Operator));
    assert!(security(Subject::User(PeerRole::Operator.dns_name())).is_err());
}

#[test]
fn the_operators_leaf_follows_the_authority_and_the_calendar() {
    let steady = authority();
    let identity = Identity::new(&steady, on(0)).unwrap();
    assert!(identity.is_current(&steady, on(1)));
    assert!(!identity.is_current(&steady, on(180)));
    assert!(!identity.is_current(&advance(&steady, 1, Some("x"), true), on(1)));
}

#[test]
fn a_key_among_the_certificates_is_left_out() {
    let Credential { certificate, key } = authority().signer;
    let mixed = format!("-----BEGIN CERTIFICATE-----\n{key}{certificate}{key}{certificate}");
    assert_eq!(only_certificates(&mixed), certificate.repeat(2));
}

#[test]
fn a_clock_that_is_ahead_drops_no_authority() {
    let steady = authority();
    let trusting = advance(&advance(&steady, 1, Some("x"), true), 2, None, true);
    let retiring = advance(&advance(&trusting, 32, None, true), 33, None, true);
    assert!(matches!(retiring.stage, Stage::Retiring(_)));
    for before in [steady, trusting, retiring] {
        // The last is a time that the operator and the API server share, and the cluster does not.
        for now in [between(33, 80), between(33, 3000), between(33, 9000), between(80, 80)] {
            let parameters =
                RotationParameters { now, overlap: DAY * 30, request: None, is_delivered: true };
            assert!(before.clone().advance(parameters, || unreachable!()).unwrap() == before);
        }
    }
}

#[test]
fn a_clock_that_is_behind_does_not_shorten_an_overlap() {
    let trusting = advance(&authority(), 100, Some("x"), true);
    let now = between(1, 100);
    let parameters =
        RotationParameters { now, overlap: DAY * 30, request: None, is_delivered: true };
    let doubted = trusting.advance(parameters, || unreachable!()).unwrap();
    assert!(matches!(advance(&doubted, 101, None, true).stage, Stage::Trusting(_)));
}

#[test]
fn what_has_expired_by_every_clock_is_replaced_although_the_cluster_is_silent() {
    let (expired, now) = (authority(), between(4000, 4000));
    let parameters = RotationParameters { now, overlap: DAY, request: None, is_delivered: false };
    let generate = || new_authority("events", CaPurpose::Clients, now);
    assert!(expired.clone().advance(parameters, generate).unwrap().signer != expired.signer);
    let leaf = expired.signer.issue(Subject::User("alice"), on(0)).unwrap();
    assert!(!leaf.is_usable_for(Subject::User("alice"), &expired.signer, between(400, 400)));
}

#[test]
fn while_clocks_disagree_leaves_stay_and_a_new_one_is_valid_by_all() {
    let (signer, subject) = (authority().signer, Subject::User("alice"));
    let held = signer.issue(subject, on(500)).unwrap();
    for now in [between(500, 700), between(500, 3000), between(0, 500)] {
        assert!(held.is_usable_for(subject, &signer, now));
        let issued = signer.issue(subject, now).unwrap();
        assert!(issued.check().unwrap().is_valid_by_every_clock(now));
        assert!(issued.is_usable_for(subject, &signer, now));
        assert!(!issued.is_usable_for(subject, &signer, on(500)), "it is replaced once they agree");
    }
}
