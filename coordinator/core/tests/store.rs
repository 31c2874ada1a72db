//! Replies, retries and resignation when the store is slow, unavailable or changed by another writer.

use millrace_coordinator_core::*;
use millrace_ids::*;
use millrace_metadata::*;

use crate::harness::*;

#[test]
fn no_response_precedes_the_write_not_even_a_rejection() {
    let mut cluster = TestCluster::bootstrapped(3);
    cluster.store = Store::Unavailable;
    let [first, second] = [1, 2].map(|id| cluster.send(create_request(topic(id, "t"))));
    cluster.wait(10_000);
    assert_eq!((cluster.reply(first), cluster.reply(second)), (None, None));
    assert!(matches!(cluster.request(create_request(topic(3, "u"))), Err(Rejection::Retriable(_))));

    cluster.store = Store::Up;
    cluster.wait(1000);
    let [first, second] = [first, second].map(|request_id| match cluster.reply(request_id) {
        Some(Ok(Response::AdminResults(mut results))) => results.remove(0),
        other => panic!("{other:?}"),
    });
    assert_eq!(first.unwrap().id, Some(TopicId(1)));
    assert_eq!(second.unwrap_err().reason, Reason::AlreadyExists);
}

#[test]
fn a_write_that_succeeded_without_a_response_is_not_repeated() {
    let mut cluster = TestCluster::bootstrapped(3);
    let writes = cluster.writes;
    cluster.store = Store::LosingResponses;
    cluster.create(topic(1, "t")).unwrap();
    cluster.wait(10_000);
    assert_eq!((cluster.writes, cluster.has_resigned), (writes + 1, false));
}

#[test]
fn a_death_that_ended_while_the_store_was_unavailable_changes_nothing() {
    let mut cluster = TestCluster::three_replicas();
    cluster.store = Store::Unavailable;
    cluster.wait(3000);
    cluster.report_health(&[0], BrokerHealth::Unresponsive);
    cluster.report_health(&[0], BrokerHealth::Alive);
    cluster.store = Store::Up;
    cluster.wait(1000);
    cluster.expect("leader 0, ISR 0 1 2");
}

#[test]
fn a_replaced_holder_resigns_whether_it_writes_or_is_idle() {
    for writes in [true, false] {
        let mut cluster = TestCluster::three_replicas();
        let successor = TestCluster::claim(cluster.stored.clone(), 3, Vec::new());
        assert_eq!(successor.stored.position().term, Term(2));
        cluster.stored = successor.stored.clone();
        if writes {
            cluster.kill(&[0])
        } else {
            cluster.wait(2000)
        }
        assert!(cluster.has_resigned);
        assert_eq!(cluster.stored, successor.stored);
        assert_eq!(cluster.request(Request::Describe), Err(Rejection::NotActive));
    }
}

#[test]
fn an_image_catches_up_by_deltas_or_else_by_a_snapshot() {
    let mut cluster = TestCluster::three_replicas();
    let image = cluster.stored.clone();
    let catch_up =
        |cluster: &TestCluster, position| cluster.published.as_ref().unwrap().catch_up(position);
    assert_eq!(catch_up(&cluster, Some(image.position())), CatchUp::UpToDate);
    assert_eq!(catch_up(&cluster, None), CatchUp::Snapshot);
    assert_eq!(
        catch_up(&cluster, Some(MetadataPosition { hash: 1, ..image.position() })),
        CatchUp::UnknownHistory
    );

    cluster.kill(&[1, 2]);
    let CatchUp::Deltas(deltas) = catch_up(&cluster, Some(image.position())) else { panic!() };
    let apply = |state: ClusterState, bytes| state.apply(&Delta::decode(bytes).unwrap()).unwrap();
    assert_eq!(deltas.into_iter().fold(ClusterState::clone(&image), apply), *cluster.stored);

    (0..300).for_each(|_| cluster.alter_isr(&[0]));
    assert_eq!(catch_up(&cluster, Some(image.position())), CatchUp::Snapshot);
}

#[test]
fn a_stored_partition_that_violates_an_invariant_does_not_stop_the_coordinator() {
    let valid = TestCluster::three_replicas();
    let partition = Partition { isr: vec![BrokerId(1), BrokerId(2)], ..valid.partition().clone() };
    let position = valid.stored.position();
    let changes = vec![Change::SetPartition(PARTITION, partition)];
    let delta = Delta::new(position, position.term, position.holder, changes);
    let mut cluster = TestCluster::claim(valid.stored.apply(&delta).unwrap().into(), 3, Vec::new());
    cluster.kill(&[2]);
    cluster.expect("leader 0, ISR 1, ELR 2");
}
