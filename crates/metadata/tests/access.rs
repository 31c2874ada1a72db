//! The evaluation of ACLs and quotas, and their stored form.

use std::net::IpAddr;
use std::num::NonZeroU64;

use millrace_credentials::{ScramCredential, ScramMechanism};
use millrace_ids::*;
use millrace_metadata::access::Operation::{
    All, Alter, AlterConfigs, Describe, DescribeConfigs, Read, Write,
};
use millrace_metadata::access::ResourceKind::{Group, Topic};
use millrace_metadata::access::*;
use millrace_metadata::*;

/// Builds a topic ACL from `text`, in which `+` allows and `-` denies. A name that ends in `>` is a
/// prefix.
fn acl(user: &str, operation: Operation, text: &str) -> Acl {
    let effect = if text.starts_with('+') { Effect::Allow } else { Effect::Deny };
    let pattern = if text.ends_with('>') { PatternKind::Prefixed } else { PatternKind::Literal };
    let name = text[1..].trim_end_matches('>').into();
    let rule = AclRule { kind: Topic, name, pattern, operation, effect, host: WILDCARD.into() };
    Acl { principal: principal(user), rule }
}

fn acls_of_client(acls: impl IntoIterator<Item = Acl>) -> PrincipalAcls {
    let mut access = AccessControl::default();
    acls.into_iter().for_each(|acl| access.apply(AccessChange::AddAcl(acl)));
    access.acls_for("User:me", "::ffff:10.0.0.1".parse::<IpAddr>().expect("the address is valid"))
}

#[test]
fn the_prefix_search_agrees_with_a_scan_of_every_rule() {
    let mut names = vec![String::new()];
    for index in 0..13 {
        names.extend(["a", "é", "è"].map(|letter| format!("{}{letter}", names[index])));
    }
    for seed in 0..500_u64 {
        let texts = names[1..].iter().zip(1..).filter_map(|(name, number): (_, u64)| {
            match (seed * 40 + number).wrapping_pow(3).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 60 {
                0 | 1 => Some(format!("+{name}>")),
                2 | 3 => Some(format!("+{name}")),
                4 => Some(format!("-{name}>")),
                5 => Some(format!("-{name}")),
                _ => None,
            }
        });
        let acls: Vec<_> = texts.map(|text| acl("me", Read, &text)).collect();
        let client = acls_of_client(acls.clone());
        for name in &names {
            let has = |effect| {
                acls.iter().any(|acl| acl.rule.effect == effect && acl.rule.matches_resource(name))
            };
            let expected = has(Effect::Allow) && !has(Effect::Deny);
            assert_eq!(client.allows(Read, Topic, name), expected, "{name:?} under {acls:?}");
        }
    }
}

#[test]
fn only_an_allow_rule_implies_other_operations_and_a_deny_rule_wins() {
    let from = |host: &str| {
        let mut acl = acl("me", Read, "+t");
        acl.rule.host = host.into();
        acl
    };
    for (acls, operation, expected) in [
        (vec![], Read, false),
        (vec![acl("other", All, "+*")], Read, false),
        (vec![acl("*", All, "+*")], Read, true),
        (vec![acl("me", Read, "+*>")], Read, false),
        (vec![acl("me", Read, "+t"), acl("*", All, "-*")], Read, false),
        (vec![acl("me", Alter, "+t")], Describe, true),
        (vec![acl("me", Describe, "+t")], Read, false),
        (vec![acl("me", Write, "+t"), acl("me", Read, "-t")], Describe, true),
        (vec![acl("me", AlterConfigs, "+t")], DescribeConfigs, true),
        (vec![acl("me", AlterConfigs, "+t")], Describe, false),
        (vec![from("10.0.0.1")], Read, true),
        (vec![from("10.0.0.2")], Read, false),
    ] {
        let client = acls_of_client(acls.clone());
        assert_eq!(client.allows(operation, Topic, "t"), expected, "{operation:?} under {acls:?}");
        assert!(!client.allows(operation, Group, "t"));
    }
}

#[test]
fn allows_any_needs_a_topic_that_no_deny_rule_covers() {
    for (texts, expected) in [
        ("+ab", true),
        ("+ab -ab", false),
        ("+ab> -ab", true),
        ("+ab> -a>", false),
        ("+* -a>", true),
        ("+* +a> -*", false),
        ("-a", false),
    ] {
        let client = acls_of_client(texts.split(' ').map(|text| acl("me", Write, text)));
        assert_eq!(client.allows_any(Write, Topic), expected, "{texts}");
    }
}

#[test]
fn the_most_specific_quota_applies() {
    let selector = |letter| match letter {
        b'-' => QuotaSelector::Absent,
        b'?' => QuotaSelector::Default,
        _ => QuotaSelector::Named(char::from(letter).into()),
    };
    let entity =
        |text: &[u8; 2]| QuotaEntity { user: selector(text[0]), client_id: selector(text[1]) };
    // The entities go from the lowest precedence of KIP-55 to the highest. Each is paired with the
    // entity that shares its rate.
    let order = [
        (b"-?", b"-c"),
        (b"-c", b"-c"),
        (b"?-", b"u-"),
        (b"??", b"uc"),
        (b"?c", b"uc"),
        (b"u-", b"u-"),
        (b"u?", b"uc"),
        (b"uc", b"uc"),
    ];
    let mut access = AccessControl::default();
    for ((set, sharing), rate) in order.into_iter().zip((1..).filter_map(NonZeroU64::new)) {
        access
            .apply(AccessChange::SetQuota(entity(set), Quota { produce: Some(rate), fetch: None }));
        assert_eq!(access.quota_for(QuotaType::Produce, "u", "c"), Some((rate, entity(sharing))));
        assert_eq!(access.quota_for(QuotaType::Fetch, "u", "c"), None);
    }
}

#[test]
fn users_acls_quotas_and_listeners_survive_encoding_and_no_key_is_printed() {
    let credential = ScramCredential {
        salt: vec![1],
        iterations: 4096,
        stored_key: vec![201; 32],
        server_key: vec![202; 32],
    };
    let user = User {
        since: MetadataSequence(3),
        credentials: [(ScramMechanism::ScramSha256, credential)].into(),
        certificates: [[7; 32]].into(),
        owner: Some(OwningResource::default()),
    };
    let entity = QuotaEntity {
        user: QuotaSelector::Default,
        client_id: QuotaSelector::Named(String::new()),
    };
    let quota = Quota { produce: None, fetch: NonZeroU64::new(5) };
    let address = Address { host: "node".into(), port: 30_000 };
    let spec = ClusterSpec {
        super_users: ["root".to_owned()].into(),
        client_quotas: [(entity.clone(), quota)].into(),
        addresses: [("out".to_owned(), [(BrokerId(0), address.clone())].into())].into(),
        ..ClusterSpec::default()
    };
    let broker = BrokerRegistration {
        id: BrokerId(0),
        epoch: BrokerEpoch(1),
        incarnation: Incarnation(1),
        volume: VolumeId(1),
        listeners: vec![AdvertisedListener {
            name: "out".into(),
            address: None,
            authenticates: true,
        }],
        peer_address: ([127, 0, 0, 1], 1).into(),
        rack: None,
        status: BrokerStatus::Dead,
        max_format_level: FormatLevel::V1,
    };
    let changes = [
        AccessChange::SetUser("me".into(), user.clone()),
        AccessChange::SetUser("gone".into(), user),
        AccessChange::RemoveUser("gone".into()),
        AccessChange::AddAcl(acl("me", Read, "-t>")),
        AccessChange::AddAcl(acl("gone", Read, "+t")),
        AccessChange::RemoveAcl(acl("gone", Read, "+t")),
        AccessChange::SetQuota(entity, quota),
        AccessChange::SetDecoyKey(DecoyKey(u128::MAX - 1)),
    ];
    let mut changes = Vec::from(changes.map(Change::Access));
    changes.extend([Change::SetSpec(spec), Change::SetBroker(broker.clone())]);
    let delta = Delta::new(MetadataPosition::default(), Term(1), Incarnation(1), changes);
    assert_eq!(Delta::decode(delta.encoded().clone()).unwrap(), delta);
    let state = ClusterState::default().apply(&delta).unwrap();
    assert_eq!(ClusterState::decode(&state.encode()).unwrap(), state);
    assert_eq!((state.access().users().len(), state.access().acl_count()), (1, 1));
    assert_eq!(
        ["out", "plain"].map(|listener| state.advertised_address(&broker, listener)),
        [Some(&address), None]
    );
    assert!(state.is_secured(), "ACLs stay enforced while the broker is dead");
    let printed = format!("{:?}", state.access());
    assert!(["201", "202", "34028"].iter().all(|key| !printed.contains(key)), "{printed}");
}

#[test]
fn a_credential_shape_is_listed_until_its_last_user_is_removed() {
    let mut access = AccessControl::default();
    for (name, iterations) in [("a", 4096), ("b", 8192), ("c", 8192)] {
        let credential = ScramCredential {
            salt: vec![200; 64],
            iterations,
            stored_key: vec![],
            server_key: vec![],
        };
        let credentials = [(ScramMechanism::ScramSha256, credential)].into();
        access.apply(AccessChange::SetUser(name.into(), User { credentials, ..User::default() }));
    }
    assert_eq!(access.credential_shapes(ScramMechanism::ScramSha512).count(), 0);
    for (removed, expected) in [("b", &[4096, 8192][..]), ("c", &[4096]), ("a", &[])] {
        access.apply(AccessChange::RemoveUser(removed.into()));
        let iterations =
            access.credential_shapes(ScramMechanism::ScramSha256).map(|shape| shape.iterations);
        assert_eq!(Vec::from_iter(iterations), expected, "without {removed}");
    }
}
