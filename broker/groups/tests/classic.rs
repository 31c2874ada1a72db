//! Groups that use the classic protocol.

use millrace_groups::*;

use crate::rig::*;

/// Returns a stable group in generation 1, with the leader `-a` and the member `-b`.
pub(crate) fn stable_pair() -> Rig {
    let mut rig = Rig::new(4);
    ["a", "b"].into_iter().for_each(|name| rig.join(name, |_| ()));
    rig.wait(SECOND * 3);
    ["-a", "-b"].into_iter().for_each(|member| rig.sync(member, 1));
    assert_eq!(rig.classic(), "Stable: -a -b");
    rig.responses.clear();
    rig
}

#[test]
fn the_first_members_wait_for_others_and_share_one_rebalance() {
    let mut rig = Rig::new(4);
    for name in ["a", "b", "c"] {
        rig.join(name, |_| ());
        rig.wait(SECOND * 2);
    }
    assert_eq!(rig.joined("a"), None);
    rig.wait(SECOND);
    let joined = rig.joined("a").unwrap();
    assert_eq!((joined.generation, &*joined.leader, joined.members.len()), (1, "-a", 3));
    assert_eq!(rig.joined("b").unwrap().members, []);
}

#[test]
fn a_silent_member_is_removed_when_its_session_ends() {
    let mut rig = stable_pair();
    rig.wait(SECOND * 9);
    assert_eq!(rig.heartbeat("-b", 1), Ok(()));
    rig.wait(SECOND);
    assert_eq!(rig.heartbeat("-b", 1), Err(GroupError::RebalanceInProgress));
    rig.join("b", |_| ());
    assert_eq!(rig.joined("b").unwrap().leader, "-b");
}

#[test]
fn a_member_that_only_sends_heartbeats_is_removed_by_the_rebalance_timeout() {
    let mut rig = stable_pair();
    rig.join("a", |_| ());
    for _ in 0..12 {
        assert_eq!(
            (rig.heartbeat("-b", 1), rig.joined("a")),
            (Err(GroupError::RebalanceInProgress), None)
        );
        rig.wait(SECOND * 5);
    }
    assert_eq!(rig.classic(), "CompletingRebalance: -a");
    for _ in 0..12 {
        assert_eq!(rig.heartbeat("-a", 2), Ok(()));
        rig.wait(SECOND * 5);
    }
    assert_eq!(rig.classic(), "Empty:");
}

#[test]
fn a_failover_causes_no_rebalance_and_sessions_still_expire() {
    let mut rig = stable_pair();
    rig.wait(SECOND * 9);
    rig.fail_over();
    rig.wait(SECOND * 9);
    assert_eq!(rig.heartbeat("-a", 1), Ok(()));
    rig.wait(SECOND);
    assert_eq!(rig.classic(), "PreparingRebalance: -a");
}

/// KIP-345.
#[test]
fn a_static_member_restarts_without_a_rebalance_unless_its_topics_have_changed() {
    let mut rig = Rig::new(4);
    let is_static = |join: &mut JoinRequest| join.instance_id = Some("i".into());
    rig.join("a", is_static);
    rig.wait(SECOND * 3);
    rig.sync("i-a", 1);
    rig.join("b", is_static);
    assert!(
        rig.joined("b")
            .is_some_and(|response| response.generation == 1 && response.skip_assignment)
    );
    rig.fail_over();
    assert_eq!(rig.classic(), "Stable: i-b");

    rig.join("c", |join| {
        is_static(join);
        join.protocols[0].metadata = b"\0\0\0\0\0\x01\0\x01u\xff\xff\xff\xff".to_vec().into();
    });
    assert_eq!(rig.joined("c").unwrap().generation, 2);
}

#[test]
fn a_group_migrates_between_the_protocols_across_failovers() {
    let mut rig = stable_pair();
    let mut newcomer = ConsumerClient::new("n", &["t"]);
    newcomer.heartbeat(&mut rig);
    let mixed = rig.consumer();
    rig.fail_over();
    assert_eq!((rig.consumer(), mixed.members.len()), (mixed, 3));
    assert_eq!(rig.heartbeat("-a", 1), Err(GroupError::RebalanceInProgress));

    newcomer.request.member_epoch = -1;
    newcomer.send(&mut rig).unwrap();
    assert_eq!(rig.classic(), "PreparingRebalance: -a -b");
    assert_eq!(rig.log.len(), 1, "no record of the other protocol is left");
}

#[test]
fn pending_member_ids_are_bounded() {
    let mut rig = Rig::new(1);
    let mut request_member_id = |number: usize| {
        rig.join("a", |join| {
            join.nonce = number.to_string();
            join.requires_known_member_id = true;
        });
        let DelayedResponse::Join(_, Err(error)) = rig.responses["a"].clone() else {
            panic!("the member joined")
        };
        error
    };
    (0..5000)
        .for_each(|number| assert_eq!(request_member_id(number), GroupError::MemberIdRequired));
    assert_eq!(request_member_id(5000), GroupError::MaxSizeReached);
}
