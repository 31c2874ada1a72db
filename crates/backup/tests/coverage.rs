//! Which cuts make a backup.

use millrace_backup::coverage::{NotedPartition, RoundCut};
use millrace_backup::proto::CutReport;
use millrace_backup::{Catalog, CompletedRound};
use millrace_ids::*;
use millrace_metadata::{Change, ClusterState, Config, Partition};

use crate::catalog::back_up;
use crate::fixture::*;

fn noted(id: PartitionId, end_offset: i64) -> NotedPartition {
    NotedPartition {
        id,
        leader_epoch: LeaderEpoch(0),
        end_offset: Offset(end_offset),
        is_postponed: false,
    }
}

/// Checks a cut after a backup in which the transaction state ended at offset 5.
fn check(
    changes: Vec<Change>,
    noted: &[NotedPartition],
    is_patient: bool,
) -> Result<Option<String>, String> {
    let mut catalog = Catalog::default();
    back_up(&mut catalog, 1, &[(DATA, 0, 3), (TRANSACTIONS, 0, 5)]);
    let current = apply(&cluster(), changes);
    RoundCut { prepared: &cluster(), current: &current, noted: noted.to_vec(), is_patient }
        .check(&catalog)
}

#[test]
fn a_partition_keeps_its_earlier_cut_only_while_no_transaction_advances() {
    let offline = || vec![Change::SetPartition(DATA, Partition::default())];
    let omission = check(offline(), &[noted(TRANSACTIONS, 5)], true).unwrap().unwrap();
    assert_eq!(
        omission,
        "partition 0 of \"data\" has no leader, so backups lack its newest records"
    );
    check(offline(), &[noted(TRANSACTIONS, 6)], false).unwrap_err();
    check(Vec::new(), &[noted(DATA, 4)], false).unwrap_err();
}

#[test]
fn an_offline_partition_that_is_not_backed_up_holds_up_no_backup() {
    let check = |is_enabled: &str, cuts: &[_]| {
        let config = Config::from([("remote.storage.enable".into(), is_enabled.into())]);
        let configured = Change::ConfigureTopic { id: DATA.topic, config, owner: None };
        let offline = Change::SetPartition(DATA, Partition::default());
        let state = &apply(&cluster(), vec![attach(1, None), configured, offline]);
        let mut catalog = Catalog::default();
        back_up(&mut catalog, 1, cuts);
        let noted = vec![noted(TRANSACTIONS, 6)];
        RoundCut { prepared: state, current: state, noted, is_patient: true }.check(&catalog)
    };
    assert_eq!(check("false", &[(TRANSACTIONS, 0, 5)]), Ok(None));
    check("true", &[(TRANSACTIONS, 0, 5)]).unwrap_err();
    check("false", &[(DATA, 0, 3), (TRANSACTIONS, 0, 5)]).unwrap_err();
}

#[test]
fn a_silent_leader_is_waited_for_at_first() {
    check(Vec::new(), &[noted(TRANSACTIONS, 5)], true).unwrap_err();
    assert!(check(Vec::new(), &[noted(TRANSACTIONS, 5)], false).unwrap().is_some());
}

#[test]
fn a_change_during_the_round_fails_it_if_it_could_tear_a_transaction() {
    let all = |end_offset| [noted(DATA, 4), noted(TRANSACTIONS, end_offset)];
    let created = || vec![create(PartitionId { topic: TopicId(3), index: 0 }, "new")];
    assert_eq!(
        [check(Vec::new(), &all(6), true), check(created(), &all(5), true)],
        [Ok(None), Ok(None)]
    );
    check(created(), &all(6), false).unwrap_err();
    let elected = Partition {
        leader: Some(BrokerId(1)),
        leader_epoch: LeaderEpoch(1),
        ..Partition::default()
    };
    check(vec![Change::SetPartition(DATA, elected)], &all(5), false).unwrap_err();
}

#[test]
fn the_backup_that_replaces_an_earlier_generation_postpones_nothing() {
    let check = |state: &ClusterState| {
        let noted =
            vec![NotedPartition { is_postponed: true, ..noted(DATA, 4) }, noted(TRANSACTIONS, 0)];
        RoundCut { prepared: state, current: state, noted, is_patient: false }
            .check(&Catalog::default())
    };
    assert_eq!(check(&apply(&cluster(), vec![attach(1, None)])), Ok(None));
    check(&apply(&cluster(), vec![attach(2, Some(1))])).unwrap_err();
}

#[test]
fn a_cluster_with_transactions_postpones_only_a_topic_that_had_opted_out() {
    let attached = apply(&cluster(), vec![attach(1, None)]);
    let check = |is_enabled: &str| {
        let config = Config::from([("remote.storage.enable".into(), is_enabled.into())]);
        let configured = Change::ConfigureTopic { id: DATA.topic, config, owner: None };
        let mut catalog = Catalog::default();
        for state in [&apply(&attached, vec![configured]), &attached] {
            let cuts = vec![CutReport { partition: Some(DATA.into()), ..CutReport::default() }];
            let (metadata, objects) = Default::default();
            catalog.record_backup(CompletedRound { round: 1, state, metadata, cuts, objects });
        }
        let noted =
            vec![NotedPartition { is_postponed: true, ..noted(DATA, 4) }, noted(TRANSACTIONS, 1)];
        RoundCut { prepared: &attached, current: &attached, noted, is_patient: false }
            .check(&catalog)
    };
    assert_eq!(check("true").unwrap_err(), "partition 0 of \"data\" is still being uploaded");
    assert_eq!(check("false"), Ok(None));
}
