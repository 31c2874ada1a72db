//! The limit on the memory that all groups of a broker use.

use millrace_groups::*;

use crate::rig::*;

const USED_UP: MemoryHeadroom = MemoryHeadroom { admits_new: false, free_bytes: 0 };

fn commit(
    rig: &mut Rig,
    group: &str,
    kind: CommitKind,
    offsets: &[(i32, usize)],
) -> Result<Vec<Result<(), GroupError>>, GroupError> {
    let offset = |&(index, metadata_bytes): &(i32, usize)| {
        (
            ("t".into(), index),
            OffsetAndMetadata { metadata: "m".repeat(metadata_bytes), ..rig.offset(1) },
        )
    };
    let offsets = offsets.iter().map(offset).collect();
    rig.with(|coordinator, context| {
        coordinator.handle_commit(group, NOT_A_MEMBER, kind, offsets, context)
    })
}

fn size(rig: &mut Rig) -> usize {
    rig.with(|coordinator, _| coordinator.size_bytes())
}

#[test]
fn at_the_limit_offsets_are_replaced_and_none_is_added() {
    let mut rig = Rig::new(4);
    commit(&mut rig, "g", PLAIN, &[(0, 0), (1, 0)]).unwrap();
    rig.headroom = USED_UP;
    assert_eq!(commit(&mut rig, "new", PLAIN, &[(0, 0)]), Err(GroupError::OverBudget));
    let over = || Err(GroupError::OverBudget);
    let outcomes = commit(&mut rig, "g", PLAIN, &[(0, 20), (1, 4000), (2, 0)]);
    assert_eq!(outcomes, Ok(vec![Ok(()), over(), over()]));

    let before = size(&mut rig);
    assert_eq!(commit(&mut rig, "g", CommitKind::InTransaction(7, 0), &[(0, 0)]), Ok(vec![Ok(())]));
    assert_eq!(commit(&mut rig, "g", CommitKind::InTransaction(8, 0), &[(0, 0)]), Ok(vec![over()]));
    assert!(size(&mut rig) > before);
    rig.with(|coordinator, _| coordinator.handle_marker(7, true));
    assert_eq!(size(&mut rig), before);
}

#[test]
fn one_commit_takes_no_more_than_is_free() {
    let mut rig = Rig::new(4);
    commit(&mut rig, "g", PLAIN, &[(0, 0)]).unwrap();
    rig.headroom = MemoryHeadroom { admits_new: false, free_bytes: 9000 };
    let outcomes = commit(&mut rig, "g", PLAIN, &[(1, 4000), (2, 4000), (3, 4000)]);
    assert_eq!(outcomes, Ok(vec![Ok(()), Ok(()), Err(GroupError::OverBudget)]));
}

#[test]
fn a_failover_above_the_limit_keeps_everything_and_the_group_can_rebalance() {
    let mut rig = crate::classic::stable_pair();
    commit(&mut rig, "other", PLAIN, &[(0, 4000)]).unwrap();
    let before = size(&mut rig);
    rig.headroom = USED_UP;
    rig.fail_over();
    assert_eq!((size(&mut rig), rig.classic()), (before, "Stable: -a -b".into()));

    let leaving = [MemberIdentity { member_id: "-b", instance_id: None, epoch: 1 }];
    rig.with(|coordinator, context| coordinator.handle_leave("g", &leaving, context));
    rig.join("c", |join| join.protocols[0].metadata = vec![0; 100].into());
    rig.join("a", |_| ());
    assert_eq!(rig.classic(), "CompletingRebalance: -a -c");

    rig.join("d", |join| join.protocols[0].metadata = vec![0; 10_000].into());
    assert_eq!(
        rig.responses["d"],
        DelayedResponse::Join(String::new(), Err(GroupError::OverBudget))
    );
    let from = MemberIdentity { member_id: "-a", instance_id: None, epoch: 2 };
    let assignments = vec![("-a".into(), vec![0; 10_000].into())];
    let sync = SyncRequest { from, protocol_type: None, protocol: None, assignments };
    rig.with(|coordinator, context| coordinator.handle_sync("g", sync, "sync", context));
    assert_eq!(rig.responses["sync"], DelayedResponse::Sync(Err(GroupError::OverBudget)));
    assert_eq!(size(&mut rig), before);
}

#[test]
fn a_member_of_a_consumer_group_continues_and_cannot_grow() {
    let mut rig = Rig::new(2);
    let mut client = ConsumerClient::new("m", &["t"]);
    client.heartbeat(&mut rig);
    rig.headroom = USED_UP;
    client.heartbeat(&mut rig);
    assert_eq!(ConsumerClient::new("n", &["t"]).send(&mut rig), Err(GroupError::OverBudget));
    client.request.topics = Some((0..100).map(|number| number.to_string()).collect());
    assert_eq!(client.send(&mut rig), Err(GroupError::OverBudget));
    assert_eq!(rig.consumer().members[0].assignment.len(), 2);
}

#[test]
fn deletion_and_expiry_release_all_memory() {
    let mut rig = crate::classic::stable_pair();
    ConsumerClient::new("n", &["t"]).heartbeat(&mut rig);
    let members_bytes = size(&mut rig);
    commit(&mut rig, "other", PLAIN, &[(0, 4000), (1, 10)]).unwrap();
    commit(&mut rig, "other", CommitKind::InTransaction(7, 0), &[(0, 100), (2, 10)]).unwrap();
    commit(&mut rig, "other", CommitKind::InTransaction(8, 0), &[(0, 200), (1, 10)]).unwrap();
    rig.with(|coordinator, _| coordinator.handle_marker(8, true));
    rig.with(|coordinator, _| coordinator.handle_marker(7, false));
    let all = [0, 1].map(|index| ("t".to_owned(), index));
    rig.with(|coordinator, context| coordinator.handle_delete_offsets("other", &all, context))
        .unwrap();
    let emptied_bytes = size(&mut rig);
    rig.with(|coordinator, context| coordinator.handle_delete_group("other", context)).unwrap();
    assert_eq!(size(&mut rig), members_bytes);
    commit(&mut rig, "other", PLAIN, &[]).unwrap();
    assert_eq!(size(&mut rig), emptied_bytes, "the offsets had left nothing behind");
    rig.wait(SECOND * 1200);
    assert_eq!(size(&mut rig), 0);
}
